package verify

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cleat/cleat/internal/kubectl/verify/report"
)

const (
	// assumedBound is the least that Cleat allows for a read to lag, and for a request to take effect after it was given up.
	assumedBound = 8 * time.Second
	// worstLag is the most that Cleat allows for.
	worstLag = 5 * time.Minute
)

// question is one row of the report.
type question struct {
	// id never changes, since scripts and the simulator go by it.
	id, area      string
	asks, assumes string
	ask           step[answer]
	// last is set if the answer sums up what the other questions saw, or if asking would disturb them.
	last    bool
	follows consequences
}

// allQuestions returns the questions in the order of the report.
func allQuestions() (all []question) {
	for _, area := range []struct {
		name      string
		questions []question
	}{
		{"Reads", readQuestions}, {"Requests", requestQuestions}, {"Volumes", volumeQuestions},
		{"Modifications", modificationQuestions}, {"Snapshots and clones", snapshotQuestions}, {"Attachments", attachmentQuestions},
		{"Multi-AZ", slices.Concat(failoverQuestions, standbyQuestions)}, {"Adaptive types and TRIM", trimQuestions},
		{"Volume status", statusQuestions}, {"Group snapshots", groupQuestions},
	} {
		for _, q := range area.questions {
			q.area = area.name
			all = append(all, q)
		}
	}
	return all
}

// answer is what was seen.
type answer struct {
	// value is for programs. kind picks the consequence where the value alone does not.
	value, kind string
	seen        string
	times       []time.Duration
}

// The values and kinds that many answers have.
const (
	yes       = "yes"
	no        = "no"
	accepted  = "accepted"
	expected  = "expected"
	otherwise = "otherwise"
)

// consequences say what follows from each kind of answer. The entry otherwise covers the kinds that have none.
type consequences map[string]consequence

type consequence struct {
	result report.Result
	text   string
}

func fine(text string) consequence    { return consequence{report.OK, text} }
func warning(text string) consequence { return consequence{report.Warning, text} }
func problem(text string) consequence { return consequence{report.Problem, text} }

var (
	asAssumed = fine("Nothing.")
	eitherWay = consequences{otherwise: fine("Cleat is right either way.")}
)

func yesIf(condition bool, seenIfYes, seenIfNo string) answer {
	if condition {
		return answer{value: yes, seen: seenIfYes}
	}
	return answer{value: no, seen: seenIfNo}
}

// codeAnswer is the answer to "which error does this call get?". known says that Cleat recognizes the error.
// A call that failed for the caller's rights or the account's room, or had no answer, says nothing about that.
func codeAnswer(err error, known bool) (answer, error) {
	r, refused := errors.AsType[*refusal](err)
	switch {
	case err == nil:
		return answer{value: accepted, seen: "EC2 accepted the call."}, nil
	case !refused || r.code == codeUnauthorized || hasCode(err, credentialCodes...) || hasCode(err, capacityCodes...):
		return answer{}, err
	}
	a := answer{value: r.code, kind: otherwise, seen: fmt.Sprintf("%s: %s.", r.code, r.message)}
	if known {
		a.kind = expected
	}
	return a, nil
}

// timeAnswer is the answer to "how long does this take?". Its kind is expected if no time is over the limit.
func timeAnswer(limit time.Duration, times ...time.Duration) answer {
	a, t := answer{kind: expected, times: times}, report.Timed(times...)
	if slices.Max(times) > limit {
		a.kind = otherwise
	}
	if a.seen = fmt.Sprintf("%.2f s.", t.Max); len(times) > 1 {
		a.seen = fmt.Sprintf("%.2f to %.2f s, with a median of %.2f s in %d samples.", t.Min, t.Max, t.Median, t.Samples)
	}
	return a
}
