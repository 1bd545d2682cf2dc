package verify

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/verify/report"
)

// beUnkind makes reads lag beyond what Cleat first allows for and go backwards, and mutations miss what is new.
func (w *world) beUnkind() {
	w.Update(func(s *ec2sim.Settings) {
		s.Staleness = ec2sim.Bimodal(ec2sim.Uniform(0, 2*time.Second), ec2sim.Fixed(15*time.Second), 0.6)
		s.Quirks.StaleMutations, s.Quirks.StrictDetach, s.Quirks.DetachedLingers = true, true, 3*time.Second
	})
}

// atEachStep runs a test with a fault at a run's first step, then at its second, and so on until a run has no more.
// A step is the first try at a request, apart from reads, dry runs and tags.
// The test calls arm with the fault, and gets a channel that is closed when it strikes.
func atEachStep(t *testing.T, test func(t *testing.T, w *world, arm func(ec2sim.Fault) <-chan struct{})) {
	skipIfShort(t)
	const fewestSteps = 40
	for n, struck := int32(1), true; struck; n++ {
		struck = false
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				w.beUnkind()
				w.enforceOwnPolicy()
				var steps atomic.Int32
				var tried sync.Map
				test(t, w, func(fault ec2sim.Fault) <-chan struct{} {
					strikes := make(chan struct{})
					w.Intercept(func(c ec2sim.Call) ec2sim.Fault {
						if isRead(c.Action) || c.Action == "CreateTags" || c.Params.Has("DryRun") {
							return ec2sim.Fault{}
						}
						if _, retry := tried.LoadOrStore(c.Params.Encode(), true); retry || steps.Add(1) != n {
							return ec2sim.Fault{}
						}
						close(strikes)
						return fault
					})
					return strikes
				})
				w.wantNothingLeft()
				struck = steps.Load() >= n
				if groups, failovers := w.applied("CreateSnapshots"), w.applied("FailoverVolumes"); !struck && (n < fewestSteps || groups == 0 || failovers == 0) {
					t.Errorf("a run has only %d steps, with %d groups and %d failovers", n, groups, failovers)
				}
			})
		})
	}
}

func TestCleanupAfterAKillAtEachStep(t *testing.T) {
	atEachStep(t, func(t *testing.T, w *world, arm func(ec2sim.Fault) <-chan struct{}) {
		// The last request is held up in the network, and takes effect when the cleanup has begun.
		killed := arm(ec2sim.Fault{Delay: 3 * time.Second, Outlive: true})
		w.transport = func(r *http.Request) (*http.Response, error) {
			select {
			case <-killed:
				<-r.Context().Done()
				return nil, errors.New("killed")
			default:
				return w.RoundTrip(r)
			}
		}
		ctx, cancel := context.WithCancel(t.Context())
		plan, ended := w.plan(), make(chan struct{})
		go func() { plan.Run(ctx, quiet); close(ended) }()
		defer func() { <-ended }()
		select {
		case <-killed:
		case <-ended:
		}
		cancel()
		w.transport = w.RoundTrip
		must(t, w.cleanUp(t.Context(), plan.RunID))
	})
}

func TestARunCleansUpAfterCtrlCAndALostReplyAtEachStep(t *testing.T) {
	atEachStep(t, func(t *testing.T, w *world, arm func(ec2sim.Fault) <-chan struct{}) {
		interrupted := arm(ec2sim.Fault{After: true, Drop: true})
		ctx, cancel := context.WithCancel(t.Context())
		var watching sync.WaitGroup
		defer watching.Wait()
		defer cancel()
		watching.Go(func() {
			select {
			case <-interrupted:
				cancel()
			case <-ctx.Done():
			}
		})
		must(t, w.plan().Run(ctx, quiet).CleanupFailure)
	})
}

func TestCtrlCEndsARunSoon(t *testing.T) {
	for _, after := range []time.Duration{time.Second, 10 * time.Second, 30 * time.Second} {
		simulate(t, func(t *testing.T, w *world) {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(after, cancel)
			began := time.Now()
			must(t, w.plan().Run(ctx, quiet).CleanupFailure)
			if took := time.Since(began) - after; took > 20*time.Second {
				t.Errorf("Ctrl-C after %s took %s", after, took)
			}
			w.wantNothingLeft()
		})
	}
}

func TestAFaultIsNoFinding(t *testing.T) {
	skipIfShort(t)
	for name, test := range map[string]struct {
		fault   ec2sim.Fault
		actions []string
	}{
		"a lost reply":   {ec2sim.Fault{After: true, Drop: true}, []string{"CreateVolume", "CopyVolumes", "CreateSnapshot", "ModifyVolume", "AttachVolume", "LockSnapshot"}},
		"a 500":          {ec2sim.Fault{Code: "InternalFailure"}, []string{"CreateSnapshot"}},
		"silence":        {ec2sim.Fault{After: true, Hang: true}, []string{"CreateVolume"}},
		"a proxy's page": {ec2sim.Fault{Body: new("<html>Sign in</html>")}, []string{"CreateVolume", "DeleteVolume"}},
		"failed work":    {ec2sim.Fault{FailWork: true}, []string{"CreateVolume", "CreateSnapshot", "ModifyVolume", "AttachVolume"}},
	} {
		for _, action := range test.actions {
			t.Run(name+" at "+action, func(t *testing.T) {
				simulate(t, func(t *testing.T, w *world) {
					var calls atomic.Int32
					w.Intercept(func(c ec2sim.Call) ec2sim.Fault {
						// The instance holds the first device name, and the first delete is a dry run.
						second := action == "AttachVolume" || action == "DeleteVolume"
						if c.Action == action && calls.Add(1) == map[bool]int32{false: 1, true: 2}[second] {
							return test.fault
						}
						return ec2sim.Fault{}
					})
					f := w.verify()
					if wrong := append(f.with(report.Problem), f.with(report.Warning)...); len(wrong) > 0 {
						t.Errorf("the fault passed for trouble with %v: %s", wrong, f.get(wrong[0]).Seen)
					}
				})
			})
		}
	}
}

func TestStalledWorkEndsWithinTenMinutes(t *testing.T) {
	for work, question := range map[ec2sim.Work]string{
		ec2sim.WorkCreate: "create-time", ec2sim.WorkAttach: "attach-time", ec2sim.WorkOptimize: "modification-rate", ec2sim.WorkSnapshot: "snapshot-time",
		ec2sim.WorkFailover: "failover-time",
	} {
		t.Run(string(work), func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				w.Update(func(s *ec2sim.Settings) { s.Quirks.StrictDetach = true })
				w.enforceOwnPolicy()
				w.Stall(work, "")
				began := time.Now()
				outcome := w.plan().Run(t.Context(), quiet)
				if took := time.Since(began); took > 10*time.Minute {
					t.Errorf("the run took %s", took)
				}
				w.findings(outcome).want(question, report.Inconclusive, "")
				must(t, outcome.CleanupFailure)
				w.wantNothingLeft()
			})
		})
	}
}

func TestAVolumeInUseIsNamedAndNotForced(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.Update(func(s *ec2sim.Settings) { s.Quirks.StrictDetach = true })
		w.only = []string{"detach-time"}
		release := w.Stall(ec2sim.WorkDetach, "")
		plan := w.plan()
		err := plan.Run(t.Context(), quiet).CleanupFailure
		if left := w.left(); len(left) != 1 || err == nil || !strings.Contains(err.Error(), left[0]) {
			t.Fatalf("%v are left, and the error is %v", left, err)
		}
		release()
		must(t, w.cleanUp(t.Context(), plan.RunID))
		w.wantNothingLeft()
	})
}

func TestWithoutTheRightToDeleteARunStopsAtOne(t *testing.T) {
	for _, action := range []string{"DeleteVolume", "DeleteSnapshot"} {
		simulate(t, func(t *testing.T, w *world) {
			w.deny(action)
			err := w.plan().Run(t.Context(), quiet).CleanupFailure
			if left := w.left(); len(left) != 1 || err == nil || !strings.Contains(err.Error(), left[0]) || !strings.Contains(err.Error(), action) {
				t.Errorf("without %s, %v are left, and the error is %v", action, left, err)
			}
		})
	}
}

func TestAnUnusableDefaultKeyIsNamedSoon(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.Update(func(s *ec2sim.Settings) { s.BadKMSKeys["0a1b2c3d-0000-4000-8000-00000000aeb5"] = true })
		began := time.Now()
		outcome := w.plan().Run(t.Context(), quiet)
		if outcome.Failure == nil || !strings.Contains(outcome.Failure.Error(), "KMS key") || time.Since(began) > time.Minute {
			t.Errorf("got %v after %s", outcome.Failure, time.Since(began))
		}
		must(t, outcome.CleanupFailure)
	})
}

func TestFindWaitsForReadsOnlyAfterARecentRun(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.Update(func(s *ec2sim.Settings) { s.Staleness, s.ClockSkew = ec2sim.Fixed(4*time.Minute), -3*time.Hour })
		run := w.plan().RunID
		id, err := w.Do("CreateVolume", map[string]string{
			"AvailabilityZone": "us-east-1a", "Size": "1", "TagSpecification.1.ResourceType": "volume",
			"TagSpecification.1.Tag.1.Key": runTag, "TagSpecification.1.Tag.1.Value": run,
		})
		must(t, err)
		find := func(runs ...string) (ids []string) {
			found, err := NewCleaner(w.client(), DefaultWait).Find(t.Context(), runs, quiet)
			must(t, err)
			for _, l := range found {
				ids = append(ids, l.Run+" "+l.ID[:3])
			}
			return ids
		}
		if got := find(run); !slices.Equal(got, []string{run + " vol"}) {
			t.Errorf("found %v, want %s", got, id)
		}
		if got, want := find(), []string{run + " vol", otherRun + " sna", otherRun + " vol"}; !slices.Equal(got, want) {
			t.Errorf("found %v of any run, want %v", got, want)
		}
		must(t, w.cleanUp(t.Context(), run))
		time.Sleep(time.Hour)
		if began, got := time.Now(), find(run); len(got) > 0 || time.Since(began) > time.Second {
			t.Errorf("an hour later it found %v, in %s", got, time.Since(began))
		}
	})
}
