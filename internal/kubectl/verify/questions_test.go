package verify

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/verify/report"
	"github.com/cleat/cleat/pkg/cloud"
)

var unsafeQuestions = []string{"bucket-per-category", "ids-are-unfiltered", "unasked-failover"}

// flip is one of the simulator's unknowns, with the answers to its question before and after it is set to value.
type flip struct {
	value                   any
	question, before, after string
	result                  report.Result
}

var flips = map[string]flip{
	"TokenSpansZones":               {true, "token-spans-zones", no, yes, report.OK},
	"NewValuesEarly":                {true, "new-values-early", no, yes, report.OK},
	"ConvertToBaseline":             {true, "convert-to-baseline", no, yes, report.OK},
	"ShortPages":                    {true, "short-pages", no, yes, report.OK},
	"PagesBeforeFilters":            {true, "pages-before-filters", no, yes, report.OK},
	"RepeatsPageToken":              {true, "page-token-repeats", no, yes, report.Problem},
	"ListsAllModifications":         {true, "all-modifications", no, yes, report.OK},
	"OldRestoresLackInitialization": {true, "old-restore-initialization", yes, no, report.OK},
	"UnissuedIDsAreMalformed":       {true, "made-up-id", "InvalidVolume.NotFound", "InvalidVolumeID.Malformed", report.OK},
	"StaleMutations":                {true, "stale-mutations", no, yes, report.OK},
	"DetachedLingers":               {5 * time.Second, "detached-lingers", no, yes, report.OK},
	"StrictDetach":                  {true, "strict-detach", no, yes, report.OK},
	"OverLimitStalls":               {true, "over-limit-stalls", no, yes, report.OK},
	"ModificationRateCode":          {"IncorrectModificationState", "modification-rate", "VolumeModificationRateExceeded", "IncorrectModificationState", report.OK},
	"NotRunningCode":                {"IncorrectInstanceState", "not-running", "IncorrectState", "IncorrectInstanceState", report.OK},
	"LockedSnapshotCode":            {"OperationNotPermitted", "locked-snapshot", "SnapshotLocked", "OperationNotPermitted", report.OK},
	"SecondCopyCode":                {"IncorrectState", "second-clone", "CopyVolumesLimitExceeded", "IncorrectState", report.Warning},

	"StandbyAttachRefused":   {true, "standby-attach-refused", no, yes, report.OK},
	"AttachesInOneZone":      {true, "attaches-in-one-zone", no, yes, report.Warning},
	"StandbyTakesIO":         {true, "standby-takes-io", no, yes, report.Warning},
	"FailoverDoesNotFence":   {true, "failover-does-not-fence", no, yes, report.Warning},
	"FailoverRepliesLate":    {true, "failover-replies-late", no, yes, report.OK},
	"FailoverShownEarly":     {true, "failover-shown-early", no, yes, report.Warning},
	"AttachFailsOver":        {true, "attach-fails-over", no, yes, report.OK},
	"FailsOverUnaskedAfter":  {time.Minute, "unasked-failover", "", "", report.NotAsked},
	"ConvertsToMultiAZ":      {true, "converts-to-multi-az", no, yes, report.OK},
	"WrongSourceCode":        {"InvalidZone.NotActive", "wrong-source", "InvalidParameterValue", "InvalidZone.NotActive", report.OK},
	"NotReadyCode":           {"FailoverNotReady", "standby-not-ready", "IncorrectState", "FailoverNotReady", report.OK},
	"FailingOverCode":        {"FailoverInProgress", "failing-over", "IncorrectState", "FailoverInProgress", report.OK},
	"GP3aIOPSPerGiB":         {80_000, "gp3a-iops-per-gib", "500", "80000", report.OK},
	"IO2aIOPSPerGiB":         {500, "io2a-iops-per-gib", "1000", "500", report.Warning},
	"TrimChangeIsFree":       {true, "trim-change-is-free", no, yes, report.OK},
	"TrimmedReadsNoise":      {true, "trimmed-reads", "zeros", "noise", report.OK},
	"ExcludesOnlyAttached":   {true, "excludes-only-attached", no, yes, report.OK},
	"AuthorizesExcluded":     {true, "authorizes-excluded", no, yes, report.Warning},
	"GroupsTakeOnlyAttached": {true, "groups-take-only-attached", no, yes, report.OK},
	"DeletedPendingLingers":  {true, "deleted-pending-lingers", no, yes, report.OK},
}

// spelledOut gives the quirks whose zero stands for a default that default, as a report does.
func spelledOut(q ec2sim.Quirks) ec2sim.Quirks {
	q.SecondCopyCode, q.WrongSourceCode = cmp.Or(q.SecondCopyCode, "CopyVolumesLimitExceeded"), cmp.Or(q.WrongSourceCode, "InvalidParameterValue")
	q.NotReadyCode, q.FailingOverCode = cmp.Or(q.NotReadyCode, "IncorrectState"), cmp.Or(q.FailingOverCode, "IncorrectState")
	q.GP3aIOPSPerGiB, q.IO2aIOPSPerGiB = cmp.Or(q.GP3aIOPSPerGiB, 500), cmp.Or(q.IO2aIOPSPerGiB, 1000)
	return q
}

// askEverything lets a run ask all that can be asked, under a lag that StaleMutations can show in.
func (w *world) askEverything() {
	w.options.FillInstance = true
	w.Update(func(s *ec2sim.Settings) {
		s.Staleness, s.Latency.Modify = ec2sim.Fixed(700*time.Millisecond), ec2sim.Fixed(5*time.Second)
		s.Latency.Attach, s.Latency.Failover, s.Latency.Snapshot = s.Latency.Modify, s.Latency.Modify, s.Latency.Modify.Scale(2)
	})
}

func TestAnAccountThatBehavesAsAssumed(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.askEverything()
		w.enforceOwnPolicy()
		began := time.Now()
		f := w.verify()
		for _, found := range f.Findings {
			if want := map[bool]report.Result{true: report.NotAsked, false: report.OK}[slices.Contains(unsafeQuestions, found.ID)]; found.Result != want {
				t.Errorf("%s is %s, want %s: %s", found.ID, found.Result, want, found.Seen)
			}
			if slices.Contains([]string{found.Area, found.Question, found.Assumes, found.Seen, found.Follows}, "") {
				t.Errorf("a part is missing in %+v", found)
			}
		}
		for _, flip := range flips {
			if flip.result != report.NotAsked {
				f.want(flip.question, report.OK, flip.before)
			}
		}
		f.want("modification-allowance", report.OK, "4")
		f.want("reads-go-backwards", report.OK, no)
		f.want("clock-skew", report.OK, "0")
		f.want("multi-az-types", report.OK, "gp3,gp3a,io2,io2a")

		calls := w.Calls()
		if took := calls[len(calls)-1].End.Sub(began); took > 4*time.Minute {
			t.Errorf("the run took %s", took)
		}
		if made, planned := w.applied("CreateVolume")+w.applied("CopyVolumes"), mostVolumes+8; made > planned {
			t.Errorf("the run made %d volumes, and its plan allows %d", made, planned)
		}
	})
}

func TestEachQuirkShowsInTheReport(t *testing.T) {
	skipIfShort(t)
	for field := range reflect.TypeFor[ec2sim.Quirks]().Fields() {
		t.Run(field.Name, func(t *testing.T) {
			flip, ok := flips[field.Name]
			if !ok {
				t.Fatal("this quirk of the simulator has no question")
			}
			simulate(t, func(t *testing.T, w *world) {
				w.askEverything()
				w.enforceOwnPolicy()
				var set ec2sim.Quirks
				w.Update(func(s *ec2sim.Settings) {
					reflect.ValueOf(&s.Quirks).Elem().FieldByIndex(field.Index).Set(reflect.ValueOf(flip.value))
					set = spelledOut(s.Quirks)
				})
				f := w.verify()
				f.want(flip.question, flip.result, flip.after)

				// The report gives a new simulator this quirk, and no other.
				got := spelledOut(f.settings().Quirks)
				got.DetachedLingers = got.DetachedLingers.Round(5 * time.Second)
				set.ShortPages = set.ShortPages || set.PagesBeforeFilters                 // which makes pages short too
				set.FailoverDoesNotFence = set.FailoverDoesNotFence || set.StandbyTakesIO // which the old writer then is
				set.FailsOverUnaskedAfter = 0                                             // which no run can show
				if got != set {
					t.Errorf("the report gives the quirks\n%+v, want\n%+v", got, set)
				}
			})
		})
	}
}

func TestEachThrottleSettingHasAQuestion(t *testing.T) {
	tests := map[string]struct {
		set      func(*ec2sim.Throttle)
		question string
		result   report.Result
		answer   string
	}{
		"Off":       {func(t *ec2sim.Throttle) { t.Scale, t.Off = 0.03, true }, "throttling", report.OK, no},
		"Scale":     {func(t *ec2sim.Throttle) { t.Scale = 0.03 }, "throttling", report.Warning, yes},
		"Neighbour": {func(t *ec2sim.Throttle) { t.Neighbour = 0.95 }, "throttling", report.Warning, yes},
		"Buckets":   {func(t *ec2sim.Throttle) { t.Buckets["CreateVolume"] = ec2sim.Bucket{Burst: 1, Refill: 0.2} }, "throttling", report.Warning, yes},
	}
	for field := range reflect.TypeFor[ec2sim.Throttle]().Fields() {
		t.Run(field.Name, func(t *testing.T) {
			if field.Name == "PerCategory" || field.Name == "IDsAreUnfiltered" {
				return // TestBurstsShowHowReadsShareLimits has these.
			}
			test, ok := tests[field.Name]
			if !ok {
				t.Fatal("this setting of the simulator has no question")
			}
			simulate(t, func(t *testing.T, w *world) {
				w.Update(func(s *ec2sim.Settings) { test.set(&s.Throttle) })
				f := w.verify()
				f.want(test.question, test.result, test.answer)
				if problems := f.with(report.Problem); len(problems) > 0 {
					t.Errorf("throttling passed for the problems %v", problems)
				}
			})
		})
	}
}

func TestARunLeavesMostOfEachRequestLimit(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		w.askEverything()
		w.Update(func(s *ec2sim.Settings) {
			// A tenth of each bucket, and half of its refill.
			for _, action := range cloud.IAMActions() {
				b := s.Throttle.Bucket(action.Name)
				s.Throttle.Buckets[action.Name] = ec2sim.Bucket{Burst: b.Burst / 10, Refill: b.Refill / 2}
			}
		})
		w.verify().want("throttling", report.OK, no)
	})
}

func TestReadLagIsMeasured(t *testing.T) {
	skipIfShort(t)
	for _, test := range []struct {
		name      string
		staleness ec2sim.Distribution
		most      time.Duration
		result    report.Result
		backwards string
	}{
		{"none", nil, 0, report.OK, no},
		{"5s", ec2sim.Fixed(5 * time.Second), 5 * time.Second, report.OK, no},
		{"12s", ec2sim.Fixed(12 * time.Second), 12 * time.Second, report.Warning, no},
		{"up to 7s", ec2sim.Uniform(0, 7*time.Second), 7 * time.Second, report.OK, yes},
		{"30s for some", ec2sim.Bimodal(ec2sim.Fixed(0), ec2sim.Fixed(30*time.Second), 0.3), 30 * time.Second, report.Warning, yes},
		{"120s", ec2sim.Fixed(2 * time.Minute), 2 * time.Minute, report.Warning, no},
		{"330s", ec2sim.Fixed(330 * time.Second), 330 * time.Second, report.Problem, ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				w.Update(func(s *ec2sim.Settings) { s.Staleness = test.staleness })
				began := time.Now()
				f := w.verify()
				lag := f.get("read-lag")
				if lag.Result != test.result || lag.Timing.Max > test.most.Seconds() || lag.Timing.Max < test.most.Seconds()-1.5 {
					t.Errorf("got %s with %+v, want %s with a lag just under %s", lag.Result, lag.Timing, test.result, test.most)
				}
				if got := f.get("reads-go-backwards").Answer; got != test.backwards {
					t.Errorf("reads-go-backwards is %q, want %q", got, test.backwards)
				}
				// Lag may leave a question open, and must not give it a wrong answer.
				for _, flip := range flips {
					if got := f.get(flip.question); got.Answer != "" && got.Answer != flip.before {
						t.Errorf("%s is %s: %s", got.ID, got.Answer, got.Seen)
					}
				}
				if others := slices.DeleteFunc(append(f.with(report.Problem), f.with(report.Warning)...), func(id string) bool {
					return id == "read-lag"
				}); len(others) > 0 {
					t.Errorf("the lag passed for trouble with %v", others)
				}
				calls := w.Calls()
				if took := calls[len(calls)-1].End.Sub(began); took > 10*time.Minute {
					t.Errorf("the run took %s", took)
				}

				staleness, random, longest := f.settings().Staleness, rand.New(rand.NewPCG(1, 1)), time.Duration(0)
				for range 1000 {
					longest = max(longest, staleness(random))
				}
				if longest > test.most || longest < test.most-2*time.Second {
					t.Errorf("with the report the simulator's reads lag up to %s", longest)
				}
			})
		})
	}
}

func TestTimesAndLimitsReachTheSimulator(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		second := func(n time.Duration) ec2sim.Distribution { return ec2sim.Fixed(n * time.Second) }
		w.Update(func(s *ec2sim.Settings) {
			s.Latency.Create, s.Latency.Attach, s.Latency.Detach, s.Latency.Modify, s.Latency.Snapshot = second(6), second(100), second(12), second(15), second(40)
			s.Latency.Request = ec2sim.Fixed(200 * time.Millisecond)
			s.ClockSkew, s.ModificationsPerWindow, s.SnapshotInterval = -85*time.Second, 2, 0
		})
		f := w.verify()
		f.want("attach-time", report.Problem, "")
		f.want("modification-allowance", report.Warning, "2")
		f.want("snapshot-interval", report.Warning, no)
		f.want("one-clock", report.OK, yes)
		s := f.settings()
		if s.ClockSkew != -85*time.Second || s.ModificationsPerWindow != 2 || s.SnapshotInterval != 0 {
			t.Errorf("got the skew %s, %d modifications and the interval %s", s.ClockSkew, s.ModificationsPerWindow, s.SnapshotInterval)
		}
		random := rand.New(rand.NewPCG(1, 1))
		for want, d := range map[float64]ec2sim.Distribution{6: s.Latency.Create, 100: s.Latency.Attach, 12: s.Latency.Detach, 15: s.Latency.Modify, 40: s.Latency.Snapshot} {
			if got := d(random).Seconds(); got < want-0.5 || got > want+1.5 {
				t.Errorf("work of %v s takes %v s", want, got)
			}
		}
		for _, action := range []string{"DescribeVolumes", "AttachVolume"} {
			if got := s.Latency.RequestByAction[action](random); got != 200*time.Millisecond {
				t.Errorf("%s takes %s", action, got)
			}
		}
	})
}

// rewrite changes requests and replies on their way, to make an EC2 that the simulator has no setting for.
func (w *world) rewrite(request func(url.Values), response func(*http.Response)) {
	w.transport = func(r *http.Request) (*http.Response, error) {
		body, _ := io.ReadAll(r.Body)
		params, _ := url.ParseQuery(string(body))
		if request != nil {
			request(params)
		}
		r.Body = io.NopCloser(strings.NewReader(params.Encode()))
		reply, err := w.RoundTrip(r)
		if err == nil && response != nil {
			response(reply)
		}
		return reply, err
	}
}

func reword(old, replacement string) func(*world) {
	return func(w *world) {
		w.rewrite(nil, func(r *http.Response) {
			body, _ := io.ReadAll(r.Body)
			r.Body = io.NopCloser(bytes.NewReader(bytes.ReplaceAll(body, []byte(old), []byte(replacement))))
		})
	}
}

func TestABrokenAssumptionShows(t *testing.T) {
	skipIfShort(t)
	type results = map[string]report.Result
	for name, test := range map[string]struct {
		breakIt func(*world)
		want    results
	}{
		"tokens are ignored": {
			func(w *world) { w.rewrite(func(p url.Values) { p.Del("ClientToken") }, nil) },
			results{"token-replay": report.Problem, "token-mismatch": report.Problem},
		},
		"a request lands late": {
			func(w *world) {
				w.Intercept(func(c ec2sim.Call) ec2sim.Fault {
					if strings.HasSuffix(c.Params.Get("Tag.1.Key"), "abandoned-50") {
						return ec2sim.Fault{Delay: 12 * time.Second, Outlive: true}
					}
					return ec2sim.Fault{}
				})
			},
			results{"late-effect": report.Problem},
		},
		"a mutation is slow": {
			func(w *world) { w.Inject("CreateVolume", ec2sim.Fault{Delay: 10 * time.Second}) },
			results{"mutation-time": report.Warning},
		},
		"no Date": {
			func(w *world) { w.rewrite(nil, func(r *http.Response) { r.Header.Del("Date") }) },
			results{"clock-skew": report.Warning},
		},
		"a proxy's Date": {
			func(w *world) {
				w.rewrite(nil, func(r *http.Response) {
					r.Header.Set("Date", time.Now().Add(time.Minute).UTC().Format(http.TimeFormat))
				})
			},
			results{"one-clock": report.Problem},
		},
		"a filter fails for an unknown id": {
			func(w *world) {
				w.Intercept(func(c ec2sim.Call) ec2sim.Fault {
					if id := c.Params.Get("Filter.1.Value.1"); isVolume(id) && w.VolumeHistory(id) == nil {
						return ec2sim.Fault{Code: codeNoVolume}
					}
					return ec2sim.Fault{}
				})
			},
			results{"unknown-id-in-filter": report.Problem},
		},
		"a lock does not hold": {
			func(w *world) {
				w.Intercept(func(c ec2sim.Call) ec2sim.Fault {
					if c.Action == "DeleteSnapshot" {
						_, _ = w.Do("UnlockSnapshot", map[string]string{"SnapshotId": c.Resources[0]})
					}
					return ec2sim.Fault{}
				})
			},
			results{"locked-snapshot": report.Problem},
		},
		"no initialization": {reword("initialization", "other"), results{"restore-initialization": report.Warning}},
		"a taken name":      {reword("xvdcx is already in use", "xvdcx is taken"), results{"device-name-taken": report.Problem}},
		"a deleted token":   {reword("already deleted", "gone"), results{"token-of-deleted": report.Warning}},
		"not attached":      {reword("available&#39; state", "free&#39; state"), results{"detach-detached": report.Warning}},
		"not running":       {reword("running&#39;.", "up&#39;."), results{"not-running": report.Warning}},
		"still modifying":   {reword("IncorrectModificationState", "Busy"), results{"overlapping-modification": report.Warning}},
		"in use":            {reword("VolumeInUse</Code><Message>vol", "Busy</Code><Message>vol"), results{"attach-attached": report.Problem}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				test.breakIt(w)
				f, got := w.verify(), results{}
				for _, id := range append(f.with(report.Problem), f.with(report.Warning)...) {
					got[id] = f.get(id).Result
				}
				if !maps.Equal(got, test.want) {
					t.Errorf("got %v, want %v", got, test.want)
				}
				if made := w.applied("CreateVolume") + w.applied("CopyVolumes"); made > mostVolumes {
					t.Errorf("the run made %d volumes, and its plan allows %d", made, mostVolumes)
				}
			})
		})
	}
}

func TestAMissingPermissionGivesNotAsked(t *testing.T) {
	skipIfShort(t)
	// Each action has a question that needs it, and perhaps an action that must then not take effect.
	for action, test := range map[string]struct{ question, never string }{
		"AttachVolume":                 {"attach-time", ""},
		"CopyVolumes":                  {"second-clone", ""},
		"CreateSnapshot":               {"snapshot-time", ""},
		"CreateTags":                   {"create-time", "CreateVolume"},
		"CreateVolume":                 {"read-lag", ""},
		"DescribeAvailabilityZones":    {"token-spans-zones", ""},
		"DescribeInstanceTypes":        {"over-limit-stalls", ""},
		"DescribeInstances":            {"attach-time", "AttachVolume"},
		"DescribeSnapshots":            {"snapshot-time", "CreateSnapshot"},
		"DescribeVolumeStatus":         {"restore-initialization", ""},
		"DescribeVolumes":              {"create-time", "CreateVolume"},
		"DescribeVolumesModifications": {"modify-time", ""},
		"DetachVolume":                 {"detach-time", "AttachVolume"},
		"CreateSnapshots":              {"excludes-only-attached", ""},
		"FailoverVolumes":              {"failover-time", ""},
		"LockSnapshot":                 {"locked-snapshot", ""},
		"ModifyVolume":                 {"modification-rate", ""},
		"UnlockSnapshot":               {"locked-snapshot", "LockSnapshot"},
	} {
		t.Run(action, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				w.options.FillInstance = action == "DescribeInstanceTypes"
				w.deny(action)
				f := w.verify()
				f.want(test.question, report.NotAsked, "")
				if seen := f.get(test.question).Seen; !strings.Contains(seen, "ec2:"+action) {
					t.Errorf("the reason is %q", seen)
				}
				if others := slices.Concat(f.with(report.Problem), f.with(report.Warning), f.with(report.Inconclusive)); len(others) > 0 {
					t.Errorf("%v are neither answered nor left out", others)
				}
				if n := w.applied(cmp.Or(test.never, action)); n > 0 {
					t.Errorf("%s took effect %d times", cmp.Or(test.never, action), n)
				}
			})
		})
	}
}

func TestTheReportNamesNoAccountOrResource(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.Inject("CopyVolumes", ec2sim.Fault{Code: "KMS.Disabled", Message: fmt.Sprintf(
			"arn:aws:kms:us-east-1:%[1]s:key/0a1b2c3d-0000-4000-8000-00000000aeb5 of account %[1]s is disabled for %s", ec2sim.Account, w.options.Instance)})
		plan := w.plan()
		text := string(w.findings(plan.Run(t.Context(), quiet)).json())
		if found := regexp.MustCompile(`[0-9a-f]{8}|arn:|` + plan.RunID).FindString(text); found != "" || !strings.Contains(text, "is disabled for") {
			t.Errorf("found %q in %s", found, text)
		}
	})
}

func TestEachQuestionIsDocumentedOnce(t *testing.T) {
	page, err := os.ReadFile("../../../docs/verify.md")
	must(t, err)
	seen := map[string]bool{}
	for _, q := range allQuestions() {
		if seen[q.id] || !bytes.Contains(page, []byte("| `"+q.id+"` |")) {
			t.Errorf("%s is used twice, or has no row in docs/verify.md", q.id)
		}
		seen[q.id] = true
	}
}
