package driver_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
)

func trimming(value string) map[string]string { return map[string]string{"trimOnAttach": value} }

// whetherOrNotTrimIsFree runs the test where a change of trimOnAttach spends a modification, and where it does not.
func whetherOrNotTrimIsFree(t *testing.T, test func(w *world)) {
	t.Helper()
	t.Parallel()
	for _, free := range []bool{false, true} {
		t.Run(fmt.Sprint("free=", free), func(t *testing.T) {
			inStaleWorlds(t, func(w *world) {
				w.sim.Update(func(s *ec2sim.Settings) { s.Quirks.TrimChangeIsFree = free })
				test(w)
			})
		})
	}
}

func TestTrimAtCreation(t *testing.T) {
	inWorld(t, func(w *world) {
		for value, want := range map[string]bool{"enabled": true, "True": true, "disabled": false, "false": false} {
			for _, kind := range []string{"gp3", "gp3a"} {
				req := createRequest(value+kind, 1, map[string]string{"type": kind})
				req.MutableParameters = trimming(value)
				equal(w, value+" "+kind, w.sim.Volume(w.mustCreate(req)).TrimOnAttach, want)
			}
			equal(w, value, w.sim.Volume(w.mustCreate(createRequest(value, 1, trimming(value)))).TrimOnAttach, want)
		}
		equal(w, "a clone", w.sim.Volume(w.mustCreate(cloneOf(w.oldVolume(), "clone", 1, trimming("enabled")))).TrimOnAttach, true)

		w.sim.Inject("ModifyVolume", ec2sim.Fault{Code: "IncorrectState"})
		id := w.mustCreate(cloneOf(w.oldVolume(), "refused", 1, trimming("enabled")))
		w.wantNotice(volume.TrimNotSet, id)
	})
}

func TestTrimChangeIsOneRequestAndSaysWhenItTakesEffect(t *testing.T) {
	whetherOrNotTrimIsFree(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.Latency.Optimize = ec2sim.Fixed(time.Second) })
		id := w.oldVolume()
		w.ok(w.publish(w.ctx(), id, w.a))
		for i, value := range []string{"enabled", "disabled", "enabled"} {
			for _, restart := range []bool{false, false, true} {
				if restart {
					w.restart()
				}
				w.ok(w.modify(id, trimming(value)))
				equal(w, "setting", w.sim.Volume(id).TrimOnAttach, value == "enabled")
			}
			equal(w, "modifications", w.applied("ModifyVolume"), i+1)
		}
		w.wantNotice(volume.TrimAtNextAttach, "move the pod")
		w.ok(w.expand(w.ctx(), id, 2))
		equal(w, "after a resize", w.sim.Volume(id).TrimOnAttach, true)
	})
}

func TestTrimChangeWithALostReply(t *testing.T) {
	whetherOrNotTrimIsFree(t, func(w *world) {
		id := w.oldVolume()
		w.sim.Inject("ModifyVolume", ec2sim.Fault{After: true, Drop: true})
		_, err := w.ControllerModifyVolume(w.within(time.Hour), &csi.ControllerModifyVolumeRequest{VolumeId: id, MutableParameters: trimming("true")})
		w.ok(err)
		equal(w, "setting and modifications", fmt.Sprint(w.sim.Volume(id).TrimOnAttach, w.applied("ModifyVolume")), "true 1")
	})
}

func TestTrimGoesWithAResize(t *testing.T) {
	whetherOrNotTrimIsFree(t, func(w *world) {
		w.desiredState = fixedState{SizeBytes: 2 * volume.GiB, Parameters: trimming("enabled")}.read
		w.restart()
		id := w.oldVolume()
		w.ok(w.expand(w.ctx(), id, 2))
		w.ok(w.modify(id, trimming("enabled")))
		equal(w, "setting and requests", fmt.Sprint(w.sim.Volume(id).TrimOnAttach, len(w.sim.Calls("ModifyVolume"))), "true 1")

		// Back again while that one is optimizing, which may have to wait.
		_, err := w.ControllerModifyVolume(w.within(time.Hour), &csi.ControllerModifyVolumeRequest{VolumeId: id, MutableParameters: trimming("disabled")})
		w.ok(err)
		w.restart()
		w.ok(w.modify(id, trimming("disabled")))
		equal(w, "setting and modifications", fmt.Sprint(w.sim.Volume(id).TrimOnAttach, w.applied("ModifyVolume")), "false 2")
	})
}

func TestAFailedTrimChangeIsNotTakenForDone(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.oldVolume()
		w.sim.Inject("ModifyVolume", ec2sim.Fault{FailWork: true})
		w.fails(w.modify(id, trimming("enabled")), codes.FailedPrecondition, "failed to modify")
		w.ok(w.modify(id, trimming("enabled")))
		equal(w, "setting", w.sim.Volume(id).TrimOnAttach, true)
	})
}
