package driver_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// live takes a volume through its life, makes each call by way of try, and checks every OK against EC2's true state.
func (w *world) live(name string, try func(call func(context.Context) error)) {
	id := func() string { return w.sim.VolumesTagged(keys.TagVolumeName, name)[0].ID }
	step := func(what string, call func(context.Context) error, holds func(ec2sim.Volume) bool) {
		try(func(ctx context.Context) error {
			if err := call(ctx); err != nil {
				return err
			}
			if v := w.sim.Volume(id()); !holds(v) {
				w.t.Errorf("%s answered OK, but EC2 has %+v", what, v)
			}
			return nil
		})
	}
	step("create", func(ctx context.Context) error {
		reply, err := w.CreateVolume(ctx, createRequest(name, 1, nil))
		if err == nil {
			equal(w, "id", reply.GetVolume().GetVolumeId(), id())
		}
		return err
	}, func(v ec2sim.Volume) bool { return v.State == ec2sim.Available })
	for i, node := range []string{w.a, w.a, w.b} {
		step("publish", func(ctx context.Context) error { return w.publish(ctx, id(), node) },
			func(v ec2sim.Volume) bool { return v.Attachment(node).State == ec2sim.Attached })
		if i == 2 {
			step("expand", func(ctx context.Context) error { return w.expand(ctx, id(), 2) }, func(v ec2sim.Volume) bool { return v.GiB == 2 })
		}
		step("unpublish", func(ctx context.Context) error { return w.unpublish(ctx, id(), node) },
			func(v ec2sim.Volume) bool { return len(v.Attachments) == 0 })
	}
	step("delete", func(ctx context.Context) error { return w.delete(ctx, id()) },
		func(v ec2sim.Volume) bool { return v.State == ec2sim.Deleting || v.State == ec2sim.Deleted })
}

func (w *world) wantLives(n int) {
	w.t.Helper()
	for action, each := range map[string]int{"CreateVolume": 1, "AttachVolume": 3, "ModifyVolume": 1, "DeleteVolume": 1} {
		equal(w, action+" calls applied", w.applied(action), n*each)
	}
}

func TestRepeatedAndConcurrentCallsActOnce(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		w.live("pvc", func(call func(context.Context) error) {
			w.together(5, func(int) error { return call(w.ctx()) })
			w.ok(call(w.ctx()))
		})
		w.wantLives(1)
	})
}

func TestSurviveRestartsAtAnyPoint(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		cuts := []time.Duration{0, 10, 40, 70, 100, 150, 250, 600, 1500, 3000}
		for _, cut := range cuts {
			w.live(fmt.Sprint("pvc-", cut), func(call func(context.Context) error) {
				_ = call(w.cutAfter(cut * time.Millisecond))
				w.restart()
				w.ok(call(w.ctx()))
			})
		}
		w.wantLives(len(cuts))
	})
}

func TestLostRepliesActOnce(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		for _, action := range []string{"CreateVolume", "AttachVolume", "ModifyVolume", "DetachVolume", "DeleteVolume"} {
			w.sim.Inject(action, ec2sim.Fault{After: true, Drop: true})
		}
		w.live("pvc", func(call func(context.Context) error) { w.ok(call(w.ctx())) })
		w.wantLives(1)
	})
}

func TestOKIsTrueBesideQuestionsAboutAbsentVolumes(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		w.together(20, func(i int) error {
			if i%2 == 0 {
				w.live(fmt.Sprint("pvc-", i), func(call func(context.Context) error) { w.ok(call(w.ctx())) })
				return nil
			}
			for range 3 {
				w.fails(w.expand(w.ctx(), fmt.Sprintf("vol-%017x", i), 2), codes.NotFound)
			}
			return nil
		})
		w.wantLives(10)
	})
}

func TestLiveWithinLimitsNamesThrottling(t *testing.T) {
	inWorld(t, func(w *world) {
		attached, free := w.oldVolume(), w.oldVolume()
		w.ok(w.publish(w.ctx(), attached, w.a))
		for action, call := range map[string]func(context.Context) error{
			"CreateVolume": func(ctx context.Context) error {
				_, err := w.CreateVolume(ctx, createRequest("pvc", 1, nil))
				return err
			},
			"AttachVolume":    func(ctx context.Context) error { return w.publish(ctx, free, w.a) },
			"DetachVolume":    func(ctx context.Context) error { return w.unpublish(ctx, attached, w.a) },
			"ModifyVolume":    func(ctx context.Context) error { return w.expand(ctx, free, 2) },
			"DeleteVolume":    func(ctx context.Context) error { return w.delete(ctx, free) },
			"DescribeVolumes": func(ctx context.Context) error { return w.delete(ctx, free) },
		} {
			w.sim.Update(func(s *ec2sim.Settings) { s.Throttle.Buckets = map[string]ec2sim.Bucket{action: {}} })
			ctx := w.ctx()
			w.fails(call(ctx), codes.Unavailable, "throttled", action)
			deadline, _ := ctx.Deadline()
			if left := time.Until(deadline); left <= 0 || left > 2*time.Second {
				t.Errorf("%s: answered %v before the deadline", action, left)
			}
			w.wantNotice(volume.Throttled, action)
		}
		if testutil.CollectAndCount(w.metrics, "aws_ebs_csi_api_request_throttles_total") != 6 {
			t.Error("not every throttled action was counted")
		}
	})
}

func TestLiveWithinLimitsRetriesInsideTheDeadline(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Drain()
		w.together(100, func(i int) error {
			_, err := w.create(createRequest(fmt.Sprint("pvc-", i), 1, nil))
			return err
		})
		before := len(w.sim.Calls())
		time.Sleep(time.Hour)
		equal(w, "calls while nobody waits", len(w.sim.Calls())-before, 0)
	})
}

func TestMutationIsDroppedWhenItsCallerLeaves(t *testing.T) {
	inWorld(t, func(w *world) {
		id := w.oldVolume()
		w.ok(w.publish(w.ctx(), id, w.a))
		w.sim.Update(func(s *ec2sim.Settings) { s.Throttle.Buckets = map[string]ec2sim.Bucket{"DetachVolume": {}} })
		w.fails(w.unpublish(w.cutAfter(5*time.Second), id, w.a), codes.Canceled)
		w.sim.Update(func(s *ec2sim.Settings) { s.Throttle.Buckets = nil })
		time.Sleep(10 * time.Minute)
		equal(w, "attachment", w.sim.Volume(id).Attachment(w.a).State, ec2sim.Attached)
	})
}

func TestSilentConnectionStallsNobodyForLong(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Inject("DescribeVolumes", ec2sim.Fault{Hang: true})
		_, err := w.CreateVolume(w.within(9*time.Second), createRequest("read hangs", 1, nil))
		w.ok(err)
		w.sim.Inject("CreateVolume", ec2sim.Fault{Hang: true})
		_, err = w.CreateVolume(w.within(20*time.Second), createRequest("mutation hangs", 1, nil))
		w.ok(err)
	})
}

func TestUnknownOutcomeIsNeverFinal(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Inject("CreateVolume", ec2sim.Fault{After: true, Code: "InternalFailure"})
		w.sim.Intercept(func(ec2sim.Call) ec2sim.Fault { return ec2sim.Fault{Code: "UnauthorizedOperation"} })
		_, err := w.create(createRequest("pvc", 1, nil))
		w.fails(err, codes.Unavailable, "MissingPermission")
		equal(w, "volumes", len(w.sim.Volumes()), 1)
	})
}

func TestGuardStopsEveryChange(t *testing.T) {
	inWorld(t, func(w *world) {
		w.config.Guard = func() error { return fmt.Errorf("another controller") }
		w.restart()
		id := w.oldVolume()
		_, create := w.create(createRequest("pvc", 1, nil))
		_, snapshot := w.CreateSnapshot(w.ctx(), &csi.CreateSnapshotRequest{Name: "s", SourceVolumeId: id})
		for _, err := range []error{
			create, snapshot, w.publish(w.ctx(), id, w.a), w.unpublish(w.ctx(), id, w.a),
			w.expand(w.ctx(), id, 2), w.modify(id, map[string]string{"iops": "3000"}), w.delete(w.ctx(), id),
		} {
			w.fails(err, codes.Unavailable, "another controller")
		}
		equal(w, "EC2 calls", len(w.sim.Calls()), 0)
	})
}
