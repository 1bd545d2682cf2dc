package verify

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/verify/report"
)

func TestWhatARegionLacksIsNotAsked(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.only = []string{"Multi-AZ", "Adaptive types and TRIM"}
		w.Update(func(s *ec2sim.Settings) { s.MultiAZTypes, s.MissingTypes["us-east-1b"] = nil, []string{"gp3a", "io2a"} })
		f := w.verify()
		f.want("multi-az-types", report.OK, "none")
		if got := f.settings().MultiAZTypes; len(got) > 0 {
			t.Errorf("the report gives the Multi-AZ types %v", got)
		}
		for _, found := range f.Findings {
			reason := map[string]string{"Multi-AZ": "UnsupportedOperation", "Adaptive types and TRIM": "VolumeTypeNotAvailableInZone"}[found.Area]
			if !slices.Contains([]string{"multi-az-types", "unasked-failover", "trim-change-is-free"}, found.ID) &&
				(found.Result != report.NotAsked || !strings.Contains(found.Seen, reason)) {
				t.Errorf("%s is %s: %s", found.ID, found.Result, found.Seen)
			}
		}
	})
}

func TestMultiAZIsAskedWithTheTypeThatHasIt(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		w.only, w.options.Disks, w.options.SecondInstance = []string{"Multi-AZ"}, nil, ""
		w.Update(func(s *ec2sim.Settings) { s.MultiAZTypes = []string{"io2"} })
		f := w.verify()
		f.want("multi-az-types", report.OK, "io2")
		if got := f.settings().MultiAZTypes; !slices.Equal(got, []string{"io2"}) {
			t.Errorf("the report gives the Multi-AZ types %v", got)
		}
		f.want("wrong-source", report.OK, "InvalidParameterValue")
		f.want("attach-fails-over", report.OK, no)
		f.want("failover-does-not-fence", report.NotAsked, "")
		f.want("attaches-in-one-zone", report.NotAsked, "")
	})
}

func TestAFullQuotaIsNoMissingFeature(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		w.only = []string{"multi-az-types"}
		w.Update(func(s *ec2sim.Settings) { s.Quotas.GiB["io2"] = 1 })
		w.verify().want("multi-az-types", report.Inconclusive, "")
	})
}

func TestStatusLagIsMeasured(t *testing.T) {
	for _, lag := range []time.Duration{0, 4 * time.Minute, 6 * time.Minute} {
		simulate(t, func(t *testing.T, w *world) {
			w.only = []string{"status-lag"}
			w.Update(func(s *ec2sim.Settings) { s.StatusLag, s.Staleness = lag, ec2sim.Fixed(7*time.Second) })
			f := w.verify()
			f.want("status-lag", map[bool]report.Result{true: report.OK, false: report.Warning}[lag < statusTakes], "")
			if got := f.settings().StatusLag; got > lag || got < lag-8*time.Second {
				t.Errorf("a lag of %s gives the simulator one of %s", lag, got)
			}
		})
	}
}

func TestBurstsShowHowReadsShareLimits(t *testing.T) {
	for name, test := range map[string]struct {
		set              func(*ec2sim.Settings)
		perCategory, ids string
	}{
		"as documented":  {func(*ec2sim.Settings) {}, no, no},
		"per category":   {func(s *ec2sim.Settings) { s.Throttle.PerCategory = true }, yes, no},
		"ids unfiltered": {func(s *ec2sim.Settings) { s.Throttle.IDsAreUnfiltered = true }, no, yes},
		"both, raised": {func(s *ec2sim.Settings) {
			s.Throttle.PerCategory, s.Throttle.IDsAreUnfiltered, s.Throttle.Scale = true, true, 1.5
		}, yes, yes},
		"no limit":       {func(s *ec2sim.Settings) { s.Throttle.Off = true }, "", ""},
		"a busy account": {func(s *ec2sim.Settings) { s.Throttle.Scale = 0.2 }, "", ""},
		"a slow network": {func(s *ec2sim.Settings) { s.Latency.Request = ec2sim.Fixed(1200 * time.Millisecond) }, "", no},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "per category" {
				skipIfShort(t)
			}
			simulate(t, func(t *testing.T, w *world) {
				w.only, w.options.ExhaustReadLimits = []string{"bucket-per-category", "ids-are-unfiltered", "throttling"}, true
				w.enforceOwnPolicy()
				w.Update(test.set)
				f := w.verify()
				for id, want := range map[string]string{"bucket-per-category": test.perCategory, "ids-are-unfiltered": test.ids} {
					f.want(id, map[bool]report.Result{true: report.Inconclusive, false: report.OK}[want == ""], want)
				}
				f.want("throttling", report.OK, no)
				if test.ids != "" {
					if got := f.settings().Throttle; got.PerCategory != (test.perCategory == yes) || got.IDsAreUnfiltered != (test.ids == yes) {
						t.Errorf("the report gives %+v", got)
					}
				}
				if n := len(w.Calls("DescribeAvailabilityZones")) - 1; n > longestBurst {
					t.Errorf("a burst had %d reads", n)
				}
			})
		})
	}
}

func TestAVolumeAttachedJustThenJoinsNoGroup(t *testing.T) {
	for name, test := range map[string]struct {
		restrict func(*world)
		want     report.Result
	}{
		"under the policy": {(*world).enforceOwnPolicy, report.Inconclusive},
		"with every right": {func(*world) {}, report.NotAsked},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				w.only = []string{"excludes-only-attached"}
				test.restrict(w)
				i := slices.IndexFunc(w.bystanderVolumes, func(v ec2sim.Volume) bool { return len(v.Tags)+len(v.Attachments) == 0 })
				late := w.bystanderVolumes[i].ID
				attach := sync.OnceFunc(func() {
					if err := w.Attach(late, w.options.Instance, "/dev/sdf"); err != nil {
						t.Error(err)
					}
					w.bystanderVolumes[i] = w.Volume(late)
				})
				w.Intercept(func(c ec2sim.Call) ec2sim.Fault {
					if c.Action == "CreateSnapshots" && !c.Params.Has("DryRun") {
						attach()
					}
					return ec2sim.Fault{}
				})
				w.verify().want("excludes-only-attached", test.want, "")
				if n := w.applied("CreateSnapshots"); n > 0 {
					t.Errorf("%d groups were taken", n)
				}
			})
		})
	}
}

// The policy reaches the volumes of every run, so another run's can still join a group.
func TestAStraySnapshotIsRemoved(t *testing.T) {
	for _, fault := range []ec2sim.Fault{{}, {After: true, Drop: true}} {
		simulate(t, func(t *testing.T, w *world) {
			w.only = []string{"excludes-only-attached"}
			w.enforceOwnPolicy()
			late := w.AddVolume(ec2sim.Volume{Zone: "us-east-1b", Tags: map[string]string{runTag: otherRun}}).ID
			attach := sync.OnceValue(func() error { return w.Attach(late, w.options.Instance, "/dev/sdf") })
			w.Intercept(func(c ec2sim.Call) ec2sim.Fault {
				if c.Action == "CreateSnapshots" && !c.Params.Has("DryRun") && attach() == nil {
					return fault
				}
				return ec2sim.Fault{}
			})
			must(t, w.plan().Run(t.Context(), quiet).CleanupFailure)
			if !slices.ContainsFunc(w.Calls("CreateSnapshots"), func(c ec2sim.Call) bool { return c.Applied && slices.Contains(c.Resources, late) }) {
				t.Error("no stray was taken")
			}
			if left := w.left(); !slices.Equal(left, []string{late}) {
				t.Errorf("%v are left, want only %s", left, late)
			}
		})
	}
}
