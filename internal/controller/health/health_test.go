package health

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/pflag"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

type counts = map[string]float64

func (f *fixture) wantSeries(r replica, name string, want counts) {
	f.t.Helper()
	if got := f.series(r, name); !maps.Equal(got, want) {
		f.t.Errorf("%s is %v, want %v", name, got, want)
	}
}

func impair(v *ec2sim.Volume) { v.Impaired = true }

func TestEachConditionBeginsLastsAndEnds(t *testing.T) {
	for reason, c := range map[string]struct {
		status string
		begin  func(*ec2sim.Volume)
	}{
		"IODisabled":                    {"INACCESSIBLE", impair},
		"IOPerformanceStalled":          {"INACCESSIBLE", func(v *ec2sim.Volume) { v.Performance = ec2sim.Stalled }},
		"IOPerformanceSeverelyDegraded": {"DEGRADED", func(v *ec2sim.Volume) { v.Performance = ec2sim.SeverelyDegraded }},
		"IOPerformanceDegraded":         {"DEGRADED", func(v *ec2sim.Volume) { v.Performance = ec2sim.Degraded }},
		"ReplicationOutOfSync":          {"DEGRADED", func(v *ec2sim.Volume) { v.Replication, v.Readiness = ec2sim.OutOfSync, ec2sim.InsufficientData }},
		"StandbyNotReady":               {"DEGRADED", func(v *ec2sim.Volume) { v.Readiness = ec2sim.NotReady }},
		"VolumeFailed":                  {"DATA_LOSS", func(v *ec2sim.Volume) { v.State = ec2sim.Errored }},
	} {
		t.Run(reason, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				id := f.addMultiAZ("data")
				f.add("other", ec2sim.Volume{})
				f.sim.UpdateVolume(f.sim.AddVolume(ec2sim.Volume{}).ID, c.begin) // not this cluster's
				healthy, r := f.sim.Volume(id), f.start(time.Minute)
				f.wantEvents(3 * time.Minute)

				f.sim.UpdateVolume(id, c.begin)
				f.wantEvents(time.Minute, "data Warning "+reason+": ")
				f.wantSeries(r, "cleat_unhealthy_volumes", counts{reason: 1})
				f.wantSeries(r, "cleat_volume_condition", counts{"data " + kubetest.Namespace + " " + reason + " " + id: 1})
				kubetest.Want(f.t, "the list", f.list(r), id+" "+c.status+" "+reason)
				reply, err := r.ControllerGetVolumeHealth(f.t.Context(), &csi.ControllerGetVolumeHealthRequest{VolumeId: id})
				f.must(err)
				kubetest.Want(f.t, "its health", describeHealth(reply.GetVolumeHealth()), id+" "+c.status+" "+reason)
				f.wantEvents(13 * time.Minute)
				f.wantEvents(3*time.Minute, "data Warning "+reason+": ")

				f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { *v = healthy })
				f.wantEvents(2*time.Minute, "data Normal VolumeRecovered: "+reason+" has ended for "+id)
				f.wantSeries(r, "cleat_unhealthy_volumes", counts{})
				kubetest.Want(f.t, "the list", f.list(r))
				for _, call := range f.sim.Calls() {
					if !strings.HasPrefix(call.Action, "Describe") {
						f.t.Errorf("it called %s", call.Action)
					}
				}
			})
		})
	}
}

func TestInitializingIsNoAlarm(t *testing.T) {
	withFixture(t, func(f *fixture) {
		id := f.addMultiAZ("data")
		f.sim.UpdateVolume(id, func(v *ec2sim.Volume) {
			v.Initializing, v.Performance, v.Replication = true, ec2sim.SeverelyDegraded, ec2sim.CatchingUp
		})
		r := f.start(time.Minute)
		f.wantEvents(20 * time.Minute)
		f.wantSeries(r, "cleat_multi_az_volumes", counts{"not-ready catching-up": 1})
		f.sim.UpdateVolume(id, impair)
		f.wantEvents(time.Minute, "data Warning IODisabled")
	})
}

func TestWhatIsNoRecovery(t *testing.T) {
	for name, change := range map[string]func(f *fixture, id string){
		"insufficient data": func(f *fixture, id string) {
			f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.Performance = ec2sim.InsufficientData })
		},
		"a detach":          func(f *fixture, id string) { f.must(f.sim.Detach(id, f.sim.Volume(id).Attachments[0].InstanceID)) },
		"a zone is cut off": func(f *fixture, id string) { f.sim.CutOff(f.sim.Volume(id).Zone) },
		"failing reads": func(f *fixture, _ string) {
			f.sim.Intercept(func(ec2sim.Call) ec2sim.Fault { return ec2sim.Fault{Code: "InternalError"} })
		},
		"every other read is stale": func(f *fixture, _ string) {
			var reads atomic.Int64
			f.sim.Intercept(func(c ec2sim.Call) ec2sim.Fault {
				if c.Action == "DescribeVolumeStatus" && reads.Add(1)%2 == 0 {
					return ec2sim.Fault{Stale: 30 * time.Minute}
				}
				return ec2sim.Fault{}
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				id := f.add("data", ec2sim.Volume{})
				kubetest.Pass(time.Hour)
				f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.Performance = ec2sim.Stalled })
				r := f.start(time.Minute)
				f.wantEvents(time.Minute, "data Warning IOPerformanceStalled")
				change(f, id)
				f.wantEvents(10 * time.Minute)
				f.wantSeries(r, "cleat_unhealthy_volumes", counts{"IOPerformanceStalled": 1})
			})
		})
	}
}

func TestAChangeOfDegreeIsNoRecovery(t *testing.T) {
	withFixture(t, func(f *fixture) {
		id := f.add("data", ec2sim.Volume{Performance: ec2sim.Degraded})
		r := f.start(time.Minute)
		f.wantEvents(time.Minute, "data Warning IOPerformanceDegraded")
		f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.Performance = ec2sim.Stalled })
		f.wantEvents(5*time.Minute, "data Warning IOPerformanceStalled")
		f.wantSeries(r, "cleat_unhealthy_volumes", counts{"IOPerformanceStalled": 1})
	})
}

func TestReplicationShowsOnTheLeaderAlone(t *testing.T) {
	withFixture(t, func(f *fixture) {
		id := f.addMultiAZ("data")
		f.addMultiAZ("wal")
		f.add("plain", ec2sim.Volume{})
		first, second := f.start(time.Minute), f.start(time.Minute)
		f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.Replication = ec2sim.OutOfSync })
		f.wantEvents(time.Minute, "data Warning ReplicationOutOfSync", "data Warning StandbyNotReady")
		f.wantSeries(first, "cleat_multi_az_volumes", counts{"ready in-sync": 1, "not-ready out-of-sync": 1})
		f.wantSeries(second, "cleat_multi_az_volumes", counts{})

		first.stop()
		f.wantEvents(time.Minute, "data Warning ReplicationOutOfSync", "data Warning StandbyNotReady")
		f.wantSeries(first, "cleat_unhealthy_volumes", counts{})
		f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.Replication = ec2sim.CatchingUp })
		f.wantEvents(5 * time.Minute)
		f.wantSeries(second, "cleat_multi_az_volumes", counts{"ready in-sync": 1, "not-ready catching-up": 1})
		f.sim.CutOff(f.sim.Volume(id).Zone)
		f.wantEvents(2 * time.Minute)
		f.wantSeries(second, "cleat_multi_az_volumes", counts{"unknown unknown": 2})
	})
}

func (f *fixture) delete(id string) {
	f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.State, v.Attachments = ec2sim.Deleted, nil })
}

func TestAMissingVolume(t *testing.T) {
	withFixture(t, func(f *fixture) {
		id, other := f.add("data", ec2sim.Volume{Impaired: true}), f.add("other", ec2sim.Volume{})
		r := f.start(time.Minute)
		f.wantEvents(time.Minute, "data Warning IODisabled")
		f.delete(id)
		f.sim.UpdateVolume(other, impair)
		f.wantEvents(2*time.Minute, "other Warning IODisabled")
		f.wantEvents(2*time.Minute, "data Warning VolumeMissing")
		f.wantSeries(r, "cleat_unhealthy_volumes", counts{"IODisabled": 1, "VolumeMissing": 1})
		if _, err := r.ControllerGetVolumeHealth(f.t.Context(), &csi.ControllerGetVolumeHealthRequest{VolumeId: id}); status.Code(err) != codes.NotFound {
			f.t.Errorf("its health is %v, want NotFound", err)
		}
	})
}

// addHidden makes a claim with a new volume, which the reads that stale selects do not show yet.
func (f *fixture) addHidden(stale func(c ec2sim.Call, age time.Duration) bool) {
	id, err := f.sim.Do("CreateVolume", map[string]string{"AvailabilityZone": f.sim.Zones()[0].Name, "Size": "1"})
	f.must(err)
	f.bind("data", id)
	created := time.Now()
	f.sim.Intercept(func(c ec2sim.Call) ec2sim.Fault {
		if stale(c, time.Since(created)) {
			return ec2sim.Fault{Stale: time.Hour}
		}
		return ec2sim.Fault{}
	})
}

func TestStaleReadsDoNotMakeAVolumeMissing(t *testing.T) {
	for name, stale := range map[string]func(ec2sim.Call, time.Duration) bool{
		"all reads for 100 s": func(_ ec2sim.Call, age time.Duration) bool { return age < 100*time.Second },
		"every status":        func(c ec2sim.Call, _ time.Duration) bool { return c.Action == "DescribeVolumeStatus" },
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				f.addHidden(stale)
				f.start(time.Minute)
				f.wantEvents(15 * time.Minute)
				if code := f.sim.Calls("DescribeVolumeStatus")[0].Code; code != "InvalidVolume.NotFound" {
					f.t.Errorf("the first read got %q, so it was not stale", code)
				}
			})
		})
	}
}

func TestAMissingVolumeCanComeBack(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.addHidden(func(_ ec2sim.Call, age time.Duration) bool { return age < 5*time.Minute })
		f.start(time.Minute)
		f.wantEvents(10*time.Minute, "data Warning VolumeMissing", "data Normal VolumeRecovered: VolumeMissing has ended")
	})
}

func TestAHeldVolumeCostsNoCall(t *testing.T) {
	withFixture(t, func(f *fixture) {
		pv, claim := f.bind("data", f.sim.AddVolume(ec2sim.Volume{Impaired: true}).ID)
		r := f.start(time.Minute)
		f.wantEvents(time.Minute, "data Warning IODisabled")
		f.api.Delete(claim)
		kubetest.Edit(f.api, pv, func(pv *corev1.PersistentVolume) {
			pv.Status.Phase, pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.ClaimRef.UID = corev1.VolumeReleased, corev1.PersistentVolumeReclaimDelete, "uid"
		})
		kubetest.Pass(time.Minute)
		before := len(f.sim.Calls())
		f.wantEvents(20 * time.Minute)
		f.wantSeries(r, "cleat_unhealthy_volumes", counts{})
		if calls := f.sim.Calls()[before:]; len(calls) > 0 {
			f.t.Errorf("it made %d calls", len(calls))
		}
	})
}

func TestAMissingPermissionStopsOnlyThisFeature(t *testing.T) {
	withFixture(t, func(f *fixture) {
		id := f.add("data", ec2sim.Volume{Impaired: true})
		policy, err := ec2sim.ParsePolicy([]byte(`{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "ec2:DescribeVolumes", "Resource": "*"}]}`))
		f.must(err)
		f.sim.Update(func(s *ec2sim.Settings) { s.Policy = policy })
		r := f.start(time.Minute)
		f.wantEvents(20 * time.Minute)
		f.wantSeries(r, "cleat_feature_stopped", counts{"volume-health": 1})
		if log, calls := f.log.take(), f.sim.Calls(); len(log) != 1 || !strings.Contains(log[0], "ec2:DescribeVolumeStatus") || len(calls) > 5 {
			f.t.Errorf("after %d calls, the log is %q", len(calls), log)
		}
		_, err = r.ControllerGetVolume(f.t.Context(), &csi.ControllerGetVolumeRequest{VolumeId: id})
		f.must(err)
		if _, err := r.ControllerListVolumeHealth(f.t.Context(), &csi.ControllerListVolumeHealthRequest{}); status.Code(err) != codes.PermissionDenied {
			f.t.Errorf("the list gives %v, want PermissionDenied", err)
		}

		f.sim.Update(func(s *ec2sim.Settings) { s.Policy = nil })
		f.wantEvents(6*time.Minute, "data Warning IODisabled")
		f.wantSeries(r, "cleat_feature_stopped", counts{})
	})
}

func TestTenThousandVolumesCostFiveCallsAMinute(t *testing.T) {
	withFixture(t, func(f *fixture) {
		const ours, others, impaired, deleted = 10_000, 20_000, 1_200, 250
		var ids []string
		for i := range ours + others {
			if id := f.sim.AddVolume(ec2sim.Volume{}).ID; i%3 == 0 {
				pv, _ := kubetest.Bound(fmt.Sprint("data-", i), volume.ID(id))
				f.api.Put(pv)
				ids = append(ids, id)
			}
		}
		first, second := f.start(time.Minute), f.start(time.Minute)
		f.sim.UpdateVolume(slices.Max(ids), impair)
		f.wantEvents(3*time.Minute, "pv-data-")

		for _, id := range ids[:impaired] {
			f.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.State = ec2sim.Errored })
		}
		for _, id := range ids[impaired:][:deleted] {
			f.delete(id)
		}
		var calls atomic.Int64
		stopFaults := f.sim.Intercept(func(ec2sim.Call) ec2sim.Fault {
			return ec2sim.Fault{Code: []string{"", "RequestLimitExceeded", "InternalError"}[calls.Add(1)%3]}
		})
		kubetest.Pass(2*time.Minute + time.Second)
		stopFaults()
		first.stop()
		kubetest.Pass(13 * time.Minute)

		got := f.series(second, "cleat_unhealthy_volumes")
		if got["VolumeFailed"] != impaired || got["VolumeMissing"] != deleted || len(f.series(second, "cleat_volume_condition")) != maxSeries {
			f.t.Errorf("it found %v, in %d series", got, len(f.series(second, "cleat_volume_condition")))
		}
		if events := slices.Compact(slices.Sorted(slices.Values(f.events.take()))); len(events) < impaired+deleted {
			f.t.Errorf("there are only %d Events", len(events))
		}
		for all, i := f.sim.Calls(), 5; i < len(all); i++ {
			if span := all[i].Start.Sub(all[i-5].Start); span <= time.Minute {
				f.t.Fatalf("six calls came within %v, the last at %v", span, all[i].Start)
			}
		}
	})
}

func TestTheRPCsNeedNoWatch(t *testing.T) {
	for name, serve := range map[string]func(f *fixture) csi.ControllerServer{
		"turned off":  func(f *fixture) csi.ControllerServer { return f.start(0) },
		"not leading": func(f *fixture) csi.ControllerServer { f.lease <- struct{}{}; return f.start(time.Minute) },
		"without Kubernetes": func(f *fixture) csi.ControllerServer {
			ebs := f.cloud()
			return driver.NewController(driver.ControllerConfig{Cloud: ebs, Health: OfAccount(ebs)})
		},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				var want, got []string
				for i := range 5 {
					want = append(want, f.add(fmt.Sprint("data-", i), ec2sim.Volume{Impaired: true})+" INACCESSIBLE IODisabled")
				}
				f.add("healthy", ec2sim.Volume{})
				service := serve(f)
				if f.wantEvents(10 * time.Minute); len(f.sim.Calls()) > 0 {
					f.t.Error("it called EC2 unasked")
				}
				for request := (&csi.ControllerListVolumeHealthRequest{MaxEntries: 2}); ; {
					reply, err := service.ControllerListVolumeHealth(f.t.Context(), request)
					if f.must(err); len(reply.GetEntries()) > 2 {
						f.t.Errorf("a page has %d entries", len(reply.GetEntries()))
					}
					if got, request.StartingToken = append(got, describeHealth(reply.GetEntries()...)...), reply.GetNextToken(); request.StartingToken == "" {
						break
					}
				}
				kubetest.Want(f.t, "the pages", got, slices.Sorted(slices.Values(want))...)
				if reads := len(f.sim.Calls("DescribeVolumeStatus")); reads != 1 {
					f.t.Errorf("three pages took %d reads", reads)
				}
			})
		})
	}
}

func TestBadRequests(t *testing.T) {
	withFixture(t, func(f *fixture) {
		r, ctx := f.start(0), f.t.Context()
		code := func(_ fmt.Stringer, err error) string { return status.Code(err).String() }
		kubetest.Want(f.t, "the codes", []string{
			code(r.ControllerGetVolumeHealth(ctx, &csi.ControllerGetVolumeHealthRequest{})),
			code(r.ControllerGetVolumeHealth(ctx, &csi.ControllerGetVolumeHealthRequest{VolumeId: "vol-*"})),
			code(r.ControllerListVolumeHealth(ctx, &csi.ControllerListVolumeHealthRequest{StartingToken: "x"})),
			code(r.ControllerListVolumeHealth(ctx, &csi.ControllerListVolumeHealthRequest{MaxEntries: -1})),
		}, "InvalidArgument", "NotFound", "Aborted", "InvalidArgument")
	})
}

func TestTheInterval(t *testing.T) {
	for value, valid := range map[string]bool{"0": true, "4s": true, "1h": true, "3s": false, "-1m": false} {
		f, fs := &Feature[*cloud.Cloud]{}, pflag.NewFlagSet("", pflag.ContinueOnError)
		f.AddFlags(fs)
		if err := fs.Set("volume-health-interval", value); err != nil || (f.Validate(fs) == nil) != valid {
			t.Errorf("%s: %v, %v", value, err, f.Validate(fs))
		}
	}
}
