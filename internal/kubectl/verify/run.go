package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/verify/report"
)

// askFor leaves three of ten minutes for cleaning up.
const askFor = 7 * time.Minute

// Progress is told what a run is doing, whenever that changes. Calls do not overlap.
type Progress func(status string)

// run is the state of a plan that is being carried out.
type run struct {
	*Plan
	created       *inventory
	lag           lagRecord
	volumes       *poller[types.Volume]
	snapshots     *poller[types.Snapshot]
	modifications *poller[types.VolumeModification]
	// steps holds the result of each shared step. See once.
	steps sync.Map
	// triedNames holds each instance and device name that an attach has used.
	triedNames sync.Map
}

// Outcome is how a run ended.
type Outcome struct {
	// Findings has one entry for each question, also after a failure.
	Findings []report.Finding
	// Failure is why there was no volume to ask about.
	Failure error
	// CleanupFailure says what may be left.
	CleanupFailure error
}

// Run asks every question and then removes what it made, also if ctx ends.
func (p *Plan) Run(ctx context.Context, progress Progress) (o Outcome) {
	r := &run{Plan: p, created: newInventory()}
	r.volumes = newPoller(&r.lag, func(ctx context.Context, ids []string) (observation[types.Volume], error) {
		return r.readVolumes(ctx, filter("volume-id", ids...))
	})
	r.modifications = newPoller(&r.lag, func(ctx context.Context, ids []string) (observation[types.VolumeModification], error) {
		return r.readModifications(ctx, filter("volume-id", ids...))
	})
	r.snapshots = newPoller(&r.lag, func(ctx context.Context, _ []string) (observation[types.Snapshot], error) {
		return r.readSnapshots(ctx, r.byRunTag())
	})
	asking, cancel := context.WithTimeout(ctx, askFor)
	defer cancel()
	o.Findings = r.askAll(asking, progress)
	if _, err := firstVolume(asking, r); err != nil {
		o.Failure = fmt.Errorf("most questions got no answer, because %s", explain(err))
	}
	if !r.created.isEmpty() {
		lag, _ := r.lag.get()
		s := sweep{client: r.client, inventory: r.created, runs: []string{p.RunID}, progress: progress}
		s.watchUntil, s.knowsAll = r.created.lastLost.Add(assumedBound+2*lag), r.created.lastLost.IsZero()
		o.CleanupFailure = s.run(context.WithoutCancel(ctx))
	}
	return o
}

func (r *run) byRunTag() []types.Filter { return filter("tag:"+runTag, r.RunID) }

// askAll asks the questions side by side, and then those that sum up the whole run.
func (r *run) askAll(ctx context.Context, progress Progress) []report.Finding {
	questions := r.questions
	findings := make([]report.Finding, len(questions))
	var mu sync.Mutex
	record := func(i int, f report.Finding) {
		mu.Lock()
		defer mu.Unlock()
		findings[i] = f
		var open []string
		for j, q := range questions {
			if findings[j].ID == "" {
				open = append(open, q.id)
			}
		}
		if len(open) > 0 {
			progress(fmt.Sprintf("Asking EC2: %d of %d done; waiting for %s", len(questions)-len(open), len(questions), terminal.Abbreviate(open)))
		}
	}
	for _, last := range []bool{false, true} {
		var asking sync.WaitGroup
		for i, q := range questions {
			if q.last == last {
				asking.Go(func() { record(i, q.finding(q.ask(ctx, r))) })
			}
		}
		asking.Wait()
	}
	return findings
}

// step is work on EC2 that gives a value.
type step[T any] func(context.Context, *run) (T, error)

// once makes a step that several questions share. In each run the first caller does it, and the others get its result.
func once[T any](do step[T]) step[T] {
	type result struct {
		done chan struct{}
		lookup[T]
	}
	key := new(byte)
	return func(ctx context.Context, r *run) (T, error) {
		stored, begun := r.steps.LoadOrStore(key, &result{done: make(chan struct{})})
		res := stored.(*result)
		if !begun {
			res.value, res.err = do(ctx, r)
			close(res.done)
		}
		<-res.done
		return res.value, res.err
	}
}

// notAsked is why a question is left out, and how to have it asked.
type notAsked struct{ reason, way string }

func (n *notAsked) Error() string { return n.reason }

func explain(err error) string {
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Sprintf("EC2 did not get that far within the run's %.0f minutes", askFor.Minutes())
	}
	return err.Error()
}

func (q question) finding(a answer, err error) report.Finding {
	f := report.Finding{ID: q.id, Area: q.area, Question: q.asks, Assumes: q.assumes}
	const untested = "The assumption stays untested."
	if err != nil {
		f.Result, f.Seen, f.Follows = report.Inconclusive, explain(err)+".", untested
		if skipped, ok := errors.AsType[*notAsked](err); ok {
			f.Result, f.Follows = report.NotAsked, cmp.Or(skipped.way, untested)
		} else if hasCode(err, codeUnauthorized) {
			f.Result, f.Follows = report.NotAsked, "`kubectl cleat policy verify` prints a policy that allows it."
		}
		return f
	}
	c, ok := q.follows[cmp.Or(a.kind, a.value)]
	if !ok {
		c = q.follows[otherwise]
	}
	f.Result, f.Answer, f.Timing, f.Seen, f.Follows = c.result, a.value, report.Timed(a.times...), a.seen, c.text
	return f
}
