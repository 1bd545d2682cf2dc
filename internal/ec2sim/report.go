package ec2sim

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const reportFormat = "cleat-verify/v1"

// Report is how a real account behaves, as `kubectl cleat verify -o json` found it.
type Report struct {
	changes []func(*Settings)
	readLag time.Duration
}

// finding is the part of a report's finding that the simulator reads.
type finding struct {
	ID, Answer string
	Seconds    *struct{ Min, Median, Max float64 }
}

// ParseReport reads a report. It skips the findings that it has no setting for, and those with no answer.
func ParseReport(data []byte) (Report, error) {
	var parsed struct {
		Format   string
		Findings []finding
	}
	if err := json.Unmarshal(data, &parsed); err != nil {
		return Report{}, fmt.Errorf("this is not the output of `kubectl cleat verify -o json`: %w", err)
	}
	if parsed.Format != reportFormat {
		return Report{}, fmt.Errorf("the report's format is %q, not %q: make it with `kubectl cleat verify -o json`", parsed.Format, reportFormat)
	}
	var report Report
	for _, f := range parsed.Findings {
		read, known := reportSettings[f.ID]
		if !known || f.Answer == "" && f.Seconds == nil {
			continue
		}
		change, err := read(f)
		if err != nil {
			return Report{}, fmt.Errorf("the report's finding %s: %w", f.ID, err)
		}
		report.changes = append(report.changes, change)
		if f.ID == "read-lag" {
			report.readLag = seconds(f.Seconds.Max)
		}
	}
	if len(report.changes) == 0 {
		return Report{}, errors.New("the report has no answer from EC2: see what it says was not asked, and why")
	}
	return report, nil
}

// Apply sets what the report has an answer for, and leaves the rest. Pass it to [Sim.Update].
func (r Report) Apply(s *Settings) {
	for _, change := range r.changes {
		change(s)
	}
}

// ReadLag is the longest that a read was seen to lag.
func (r Report) ReadLag() time.Duration { return r.readLag }

// setting checks a finding, and returns the change that it calls for.
type setting func(finding) (func(*Settings), error)

var reportSettings = map[string]setting{
	"token-spans-zones":          yesOrNo(func(s *Settings, yes bool) { s.Quirks.TokenSpansZones = yes }),
	"new-values-early":           yesOrNo(func(s *Settings, yes bool) { s.Quirks.NewValuesEarly = yes }),
	"convert-to-baseline":        yesOrNo(func(s *Settings, yes bool) { s.Quirks.ConvertToBaseline = yes }),
	"short-pages":                yesOrNo(func(s *Settings, yes bool) { s.Quirks.ShortPages = yes }),
	"pages-before-filters":       yesOrNo(func(s *Settings, yes bool) { s.Quirks.PagesBeforeFilters = yes }),
	"page-token-repeats":         yesOrNo(func(s *Settings, yes bool) { s.Quirks.RepeatsPageToken = yes }),
	"all-modifications":          yesOrNo(func(s *Settings, yes bool) { s.Quirks.ListsAllModifications = yes }),
	"old-restore-initialization": yesOrNo(func(s *Settings, yes bool) { s.Quirks.OldRestoresLackInitialization = !yes }),
	"stale-mutations":            yesOrNo(func(s *Settings, yes bool) { s.Quirks.StaleMutations = yes }),
	"strict-detach":              yesOrNo(func(s *Settings, yes bool) { s.Quirks.StrictDetach = yes }),
	"over-limit-stalls":          yesOrNo(func(s *Settings, yes bool) { s.Quirks.OverLimitStalls = yes }),

	"failover-replies-late":     yesOrNo(func(s *Settings, yes bool) { s.Quirks.FailoverRepliesLate = yes }),
	"failover-shown-early":      yesOrNo(func(s *Settings, yes bool) { s.Quirks.FailoverShownEarly = yes }),
	"converts-to-multi-az":      yesOrNo(func(s *Settings, yes bool) { s.Quirks.ConvertsToMultiAZ = yes }),
	"standby-attach-refused":    yesOrNo(func(s *Settings, yes bool) { s.Quirks.StandbyAttachRefused = yes }),
	"attach-fails-over":         yesOrNo(func(s *Settings, yes bool) { s.Quirks.AttachFailsOver = yes }),
	"standby-takes-io":          yesOrNo(func(s *Settings, yes bool) { s.Quirks.StandbyTakesIO = yes }),
	"failover-does-not-fence":   yesOrNo(func(s *Settings, yes bool) { s.Quirks.FailoverDoesNotFence = yes }),
	"attaches-in-one-zone":      yesOrNo(func(s *Settings, yes bool) { s.Quirks.AttachesInOneZone = yes }),
	"trim-change-is-free":       yesOrNo(func(s *Settings, yes bool) { s.Quirks.TrimChangeIsFree = yes }),
	"authorizes-excluded":       yesOrNo(func(s *Settings, yes bool) { s.Quirks.AuthorizesExcluded = yes }),
	"groups-take-only-attached": yesOrNo(func(s *Settings, yes bool) { s.Quirks.GroupsTakeOnlyAttached = yes }),
	"excludes-only-attached":    yesOrNo(func(s *Settings, yes bool) { s.Quirks.ExcludesOnlyAttached = yes }),
	"deleted-pending-lingers":   yesOrNo(func(s *Settings, yes bool) { s.Quirks.DeletedPendingLingers = yes }),
	"bucket-per-category":       yesOrNo(func(s *Settings, yes bool) { s.Throttle.PerCategory = yes }),
	"ids-are-unfiltered":        yesOrNo(func(s *Settings, yes bool) { s.Throttle.IDsAreUnfiltered = yes }),
	"trimmed-reads":             trimmedReads,
	"multi-az-types":            multiAZTypes,

	"failing-over":      errorCode(func(s *Settings, code string) { s.Quirks.FailingOverCode = code }),
	"wrong-source":      errorCode(func(s *Settings, code string) { s.Quirks.WrongSourceCode = code }),
	"standby-not-ready": errorCode(func(s *Settings, code string) { s.Quirks.NotReadyCode = code }),
	"made-up-id":        errorCode(func(s *Settings, code string) { s.Quirks.UnissuedIDsAreMalformed = code == "InvalidVolumeID.Malformed" }),
	"modification-rate": errorCode(func(s *Settings, code string) { s.Quirks.ModificationRateCode = code }),
	"not-running":       errorCode(func(s *Settings, code string) { s.Quirks.NotRunningCode = code }),
	"locked-snapshot":   errorCode(func(s *Settings, code string) { s.Quirks.LockedSnapshotCode = code }),
	"second-clone":      errorCode(func(s *Settings, code string) { s.Quirks.SecondCopyCode = code }),

	"modification-allowance": number(func(s *Settings, n int) { s.ModificationsPerWindow = n }),
	"gp3a-iops-per-gib":      number(func(s *Settings, n int) { s.Quirks.GP3aIOPSPerGiB = n }),
	"io2a-iops-per-gib":      number(func(s *Settings, n int) { s.Quirks.IO2aIOPSPerGiB = n }),
	"clock-skew":             number(func(s *Settings, n int) { s.ClockSkew = time.Duration(n) * time.Second }),
	"snapshot-interval": yesOrNo(func(s *Settings, refused bool) {
		if !refused {
			s.SnapshotInterval = 0
		}
	}),

	"read-lag":         times(func(s *Settings, d Distribution, _ time.Duration) { s.Staleness = d }),
	"detached-lingers": times(func(s *Settings, _ Distribution, most time.Duration) { s.Quirks.DetachedLingers = most }),
	"status-lag":       times(func(s *Settings, _ Distribution, most time.Duration) { s.StatusLag = most }),
	"read-time":        times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.setRequests(d, true) }),
	"mutation-time":    times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.setRequests(d, false) }),
	"create-time":      times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.Create = d }),
	"attach-time":      times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.Attach = d }),
	"detach-time":      times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.Detach = d }),
	"modify-time":      times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.Modify = d }),
	"failover-time":    times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.Failover = d }),
	"snapshot-time":    times(func(s *Settings, d Distribution, _ time.Duration) { s.Latency.Snapshot = d }),
}

func yesOrNo(set func(*Settings, bool)) setting {
	return func(f finding) (func(*Settings), error) {
		if f.Answer != "yes" && f.Answer != "no" {
			return nil, fmt.Errorf("the answer is %q, not yes or no", f.Answer)
		}
		return func(s *Settings) { set(s, f.Answer == "yes") }, nil
	}
}

func trimmedReads(f finding) (func(*Settings), error) {
	if !slices.Contains([]string{"zeros", "unchanged", "noise"}, f.Answer) {
		return nil, fmt.Errorf("the answer is %q, not zeros, unchanged or noise", f.Answer)
	}
	return func(s *Settings) { s.Quirks.TrimmedReadsNoise = f.Answer == "noise" }, nil
}

func multiAZTypes(f finding) (func(*Settings), error) {
	var names []string
	if f.Answer != "none" {
		names = strings.Split(f.Answer, ",")
	}
	for _, name := range names {
		if _, known := volumeTypes[name]; !known {
			return nil, fmt.Errorf("the answer is %q, not none or a list of volume types", f.Answer)
		}
	}
	return func(s *Settings) { s.MultiAZTypes = slices.Clone(names) }, nil
}

var codeSyntax = regexp.MustCompile(`^[A-Z][\w.]*$`)

// errorCode leaves the setting alone if EC2 accepted the call, which the simulator cannot be made to do.
func errorCode(set func(*Settings, string)) setting {
	return func(f finding) (func(*Settings), error) {
		switch {
		case f.Answer == "accepted":
			return func(*Settings) {}, nil
		case !codeSyntax.MatchString(f.Answer):
			return nil, fmt.Errorf("the answer is %q, not an error code", f.Answer)
		}
		return func(s *Settings) { set(s, f.Answer) }, nil
	}
}

func number(set func(*Settings, int)) setting {
	return func(f finding) (func(*Settings), error) {
		n, err := strconv.Atoi(f.Answer)
		if err != nil {
			return nil, fmt.Errorf("the answer is %q, not a whole number", f.Answer)
		}
		return func(s *Settings) { set(s, n) }, nil
	}
}

// times gives a distribution with the finding's least, median and greatest time.
func times(set func(s *Settings, d Distribution, most time.Duration)) setting {
	return func(f finding) (func(*Settings), error) {
		t := f.Seconds
		if t == nil || t.Min < 0 || t.Min > t.Median || t.Median > t.Max || t.Max > time.Hour.Seconds() {
			return nil, errors.New("its seconds must have 0 <= min <= median <= max <= 3600")
		}
		d := Bimodal(Uniform(seconds(t.Min), seconds(t.Median)), Uniform(seconds(t.Median), seconds(t.Max)), 0.5)
		return func(s *Settings) { set(s, d, seconds(t.Max)) }, nil
	}
}

func seconds(n float64) time.Duration { return time.Duration(n * float64(time.Second)) }

// setRequests sets the round trip of all reads, or of all mutations.
func (l *Latency) setRequests(d Distribution, reads bool) {
	byAction := map[string]Distribution{}
	maps.Copy(byAction, l.RequestByAction)
	for action := range actions {
		if isRead(action) == reads {
			byAction[action] = d
		}
	}
	l.RequestByAction = byAction
}
