package driver_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
)

func TestResizeOnceAnswersWithTheRequestedSize(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.oldVolume()
		for _, mib := range []int64{1536, 1800} {
			reply, err := w.ControllerExpandVolume(w.ctx(), &csi.ControllerExpandVolumeRequest{
				VolumeId: id, CapacityRange: &csi.CapacityRange{RequiredBytes: mib << 20},
			})
			w.ok(err)
			equal(w, "capacity", reply.GetCapacityBytes(), mib<<20)
			equal(w, "size", w.sim.Volume(id).GiB, 2)
		}
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 1)
	})
}

func TestLargerSizeDuringAnExpansion(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.oldVolume()
		w.ok(w.expand(w.ctx(), id, 2))
		w.fails(w.expand(w.ctx(), id, 100), codes.FailedPrecondition, "ModificationWaiting", "optimizing")
		w.wantNotice(volume.ModificationWaiting, id)
		// A held modification holds up nothing else.
		w.together(2, func(i int) error {
			if i == 0 {
				return w.expand(w.within(10*time.Minute), id, 3)
			}
			time.Sleep(time.Second)
			return w.publish(w.within(15*time.Second), id, w.a)
		})
		history := w.sim.VolumeHistory(id)
		allowed, _ := history.When(time.Time{}, func(v ec2sim.Volume) bool { return v.Modification.State == ec2sim.Completed })
		if late := w.sim.Volume(id).Modification.Started.Sub(allowed); late > 15*time.Second {
			t.Errorf("the second modification began %v after it could", late)
		}
		time.Sleep(time.Hour)
		equal(w, "size, with 100 GiB withdrawn", w.sim.Volume(id).GiB, 3)
	})
}

func TestRefusedModificationIsFinalAndNotQueued(t *testing.T) {
	inWorld(t, func(w *world) {
		id := w.oldVolume()
		w.fails(w.expand(w.ctx(), id, 70000), codes.OutOfRange, "65536")
		w.sim.Update(func(s *ec2sim.Settings) { s.Quotas.GiB = map[string]int{"gp3": 100} })
		w.fails(w.expand(w.ctx(), id, 1000), codes.FailedPrecondition, "QuotaExceeded")
		w.sim.Inject("ModifyVolume", ec2sim.Fault{FailWork: true})
		w.fails(w.expand(w.ctx(), id, 20), codes.FailedPrecondition, "failed to modify")
		w.ok(w.expand(w.ctx(), id, 10))
		equal(w, "size", w.sim.Volume(id).GiB, 10)
	})
}

func TestFifthModificationExplainsItself(t *testing.T) {
	inWorld(t, func(w *world) {
		id, first := w.oldVolume(), time.Now()
		for gib := range int64(4) {
			w.ok(w.expand(w.ctx(), id, 2+gib))
			time.Sleep(time.Hour)
		}
		day := first.Add(24 * time.Hour)
		w.fails(w.expand(w.ctx(), id, 6), codes.FailedPrecondition, "ModificationsSpent", "four modifications", day.UTC().Format(time.DateOnly))
		time.Sleep(time.Until(day) + time.Second)
		w.ok(w.expand(w.ctx(), id, 6))
	})
}

func TestModifyThatChangesNothingSpendsNothing(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.mustCreate(createRequest("pvc", 10, map[string]string{"iops": "5000", "tagSpecification_1": "old=x"}))
		w.ok(w.expand(w.ctx(), id, 10))
		w.ok(w.modify(id, map[string]string{"type": "gp3", "iops": "9000", "throughput": "125"})) // capped to 5000
		w.wantNotice(volume.ValueCapped, "5000")
		w.ok(w.modify(id, map[string]string{
			"tagSpecification_1": "team={{ .PVCNamespace }}", "tagDeletion_1": "old", "csi.storage.k8s.io/pvc/namespace": "db",
		}))
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 0)
		equal(w, "tags", w.sim.Volume(id).Tags["team"]+w.sim.Volume(id).Tags["old"], "db")
	})
}

func TestChangesThatArriveTogetherAreOneModification(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.oldVolume()
		w.together(2, func(i int) error {
			if i == 0 {
				return w.expand(w.ctx(), id, 20)
			}
			time.Sleep(10 * time.Millisecond)
			return w.modify(id, map[string]string{"throughput": "250"})
		})
		equal(w, "shape", w.sim.Volume(id).Shape, ec2sim.Shape{Type: "gp3", GiB: 20, IOPS: 3000, Throughput: 250})
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 1)
	})
}

type fixedState volume.DesiredState

func (c fixedState) read(context.Context, volume.ID) (volume.DesiredState, error) {
	return volume.DesiredState(c), nil
}

func TestWholeDesiredStateIsOneModification(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		class := map[string]string{"iops": "8000"}
		w.desiredState = fixedState{SizeBytes: 20 * volume.GiB, Parameters: class}.read
		w.restart()
		sizeFirst, classFirst := w.oldVolume(), w.oldVolume()
		w.ok(w.expand(w.ctx(), sizeFirst, 20))
		w.ok(w.modify(classFirst, class))
		time.Sleep(time.Minute)
		w.ok(w.modify(sizeFirst, class))
		w.ok(w.expand(w.ctx(), classFirst, 20))
		for _, id := range []string{sizeFirst, classFirst} {
			equal(w, "shape", w.sim.Volume(id).Shape, ec2sim.Shape{Type: "gp3", GiB: 20, IOPS: 8000, Throughput: 125})
		}
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 2)
	})
}

func TestAChangeThatIsPossibleOnlyWithTheRestOfTheClaim(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		for _, c := range []struct {
			from, want ec2sim.Shape
			class      map[string]string
		}{
			{ec2sim.Shape{Type: "gp2", GiB: 1000}, ec2sim.Shape{Type: "gp3", GiB: 20000, IOPS: 3000, Throughput: 250}, map[string]string{"type": "gp3"}},
			{ec2sim.Shape{Type: "gp3", GiB: 4}, ec2sim.Shape{Type: "gp3", GiB: 100, IOPS: 8000, Throughput: 125}, map[string]string{"iops": "8000"}},
			{ec2sim.Shape{Type: "gp3", GiB: 4}, ec2sim.Shape{Type: "gp3", GiB: 100, IOPS: 8000, Throughput: 1000}, map[string]string{"iops": "8000", "throughput": "1000"}},
			{ec2sim.Shape{Type: "gp3", GiB: 10}, ec2sim.Shape{Type: "st1", GiB: 125}, map[string]string{"type": "st1"}},
		} {
			size := int64(c.want.GiB)
			w.desiredState = fixedState{SizeBytes: size * volume.GiB, Parameters: c.class}.read
			w.restart()
			sizeFirst, classFirst := w.sim.AddVolume(ec2sim.Volume{Shape: c.from}).ID, w.sim.AddVolume(ec2sim.Volume{Shape: c.from}).ID
			w.ok(w.expand(w.ctx(), sizeFirst, size))
			w.ok(w.modify(classFirst, c.class))
			equal(w, "shape, size first", w.sim.Volume(sizeFirst).Shape, c.want)
			equal(w, "shape, class first", w.sim.Volume(classFirst).Shape, c.want)
		}
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 8)
		equal(w, "notices", len(w.notices), 0)
	})
}

func TestACapThatNoSizeLiftsDoesNotTieAClassToTheSize(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.Quotas.GiB = map[string]int{"gp3": 1000} })
		w.desiredState = fixedState{SizeBytes: 5000 * volume.GiB}.read
		w.restart()
		id := w.sim.AddVolume(ec2sim.Volume{Shape: ec2sim.Shape{Type: "gp3", GiB: 500}}).ID
		w.ok(w.modify(id, map[string]string{"iops": "100000"}))
		equal(w, "shape", w.sim.Volume(id).Shape, ec2sim.Shape{Type: "gp3", GiB: 500, IOPS: 80000, Throughput: 125})
	})
}

func TestAPrerequisiteThatIsWithdrawnIsNotSent(t *testing.T) {
	inWorld(t, func(w *world) {
		size := 125 * volume.GiB
		w.desiredState = func(context.Context, volume.ID) (desired volume.DesiredState, _ error) {
			desired.SizeBytes, size = size, 0
			return desired, nil
		}
		w.restart()
		w.fails(w.modify(w.oldVolume(), map[string]string{"type": "st1"}), codes.InvalidArgument, "125 to")
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 0)
	})
}

func TestARefusalForTheVolumesStateIsFinal(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		w.sim.Inject("ModifyVolume", ec2sim.Fault{Code: "IncorrectState"})
		w.fails(w.expand(w.ctx(), w.oldVolume(), 200), codes.FailedPrecondition, "IncorrectState")
		time.Sleep(time.Minute)
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 1)
	})
}

func TestBadPartOfAClaimDoesNotStopTheGoodOne(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.Quotas.IOPS = map[string]int{"io2": 100} })
		for _, class := range []map[string]string{{"ipos": "1"}, {"throughput": "9999"}, {"type": "io2", "iops": "5000"}, {"throughput": "250", "tagSpecification_1": "aws:x=y"}} {
			w.desiredState = fixedState{Parameters: class}.read
			w.restart()
			id := w.oldVolume()
			w.ok(w.expand(w.ctx(), id, 20))
			equal(w, "shape", w.sim.Volume(id).Shape, ec2sim.Shape{Type: "gp3", GiB: 20, IOPS: 3000, Throughput: 125})
		}
	})
}

func TestResizeKeepsTheIOPSRatio(t *testing.T) {
	inWorld(t, func(w *world) {
		id := w.mustCreate(createRequest("pvc", 10, map[string]string{"type": "io2", "iopsPerGB": "50", "allowAutoIOPSIncreaseOnModify": "true"}))
		w.restart()
		w.ok(w.expand(w.ctx(), id, 30))
		equal(w, "IOPS", w.sim.Volume(id).IOPS, 1500)
	})
}

func TestTypeChangeKeepsPerformance(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.Quirks.ConvertToBaseline = true })
		for _, c := range []struct {
			from             ec2sim.Shape
			asked            string
			iops, throughput int
		}{
			{ec2sim.Shape{Type: "gp2", GiB: 100}, "0", 3000, 125},
			{ec2sim.Shape{Type: "gp2", GiB: 2000}, "0", 6000, 250},
			{ec2sim.Shape{Type: "io1", GiB: 500, IOPS: 16000}, "0", 16000, 500},
			{ec2sim.Shape{Type: "io2", GiB: 500, IOPS: 16000}, "0", 16000, 2000},
			{ec2sim.Shape{Type: "io2", GiB: 500, IOPS: 16000}, "4000", 4000, 1000},
			{ec2sim.Shape{Type: "io2", GiB: 500, IOPS: 100}, "0", 3000, 125},
			{ec2sim.Shape{Type: "st1", GiB: 10240}, "0", 3000, 400},
		} {
			id := w.sim.AddVolume(ec2sim.Volume{Shape: c.from}).ID
			w.ok(w.modify(id, map[string]string{"volumeType": "gp3", "iops": c.asked}))
			equal(w, fmt.Sprint("from ", c.from), w.sim.Volume(id).Shape, ec2sim.Shape{Type: "gp3", GiB: c.from.GiB, IOPS: c.iops, Throughput: c.throughput})
		}
	})
}

// The resizer insists on a class whose outcome it does not know, and would never try the one that the user names next.
func TestRefusedTagDoesNotPinTheClass(t *testing.T) {
	inWorld(t, func(w *world) {
		id, class := w.oldVolume(), map[string]string{"iops": "4000", "tagSpecification_1": "a=b"}
		w.sim.Inject("CreateTags", ec2sim.Fault{Code: "TagLimitExceeded"})
		w.fails(w.modify(id, class), codes.FailedPrecondition, "InvalidTag", "already in effect")
		w.sim.Inject("CreateTags", ec2sim.Fault{Code: "TagLimitExceeded"})
		w.fails(w.modify(id, map[string]string{"tagDeletion_1": "old", "tagSpecification_1": "a=b"}), codes.FailedPrecondition, "already removed")
		defer w.sim.Intercept(func(c ec2sim.Call) ec2sim.Fault { return ec2sim.Fault{Drop: c.Action == "CreateTags"} })()
		w.fails(w.modify(id, class), codes.Unavailable, "already in effect")
	})
}

// The resizer gives a class up only after InvalidArgument.
func TestARefusedClassIsInfeasible(t *testing.T) {
	inWorld(t, func(w *world) {
		id := w.oldVolume()
		w.fails(w.modify(id, map[string]string{"type": "io2", "iops": "400"}), codes.InvalidArgument, "4 to 65536 GiB")
		for code, reason := range map[string]string{
			"MaxIOPSLimitExceeded": "QuotaExceeded", "VolumeTypeNotAvailableInZone": "NoCapacity", "UnauthorizedOperation": "MissingPermission",
		} {
			w.sim.Inject("ModifyVolume", ec2sim.Fault{Code: code})
			w.fails(w.modify(id, map[string]string{"throughput": "250"}), codes.InvalidArgument, reason)
		}
		w.sim.Inject("CreateTags", ec2sim.Fault{Code: "UnauthorizedOperation"})
		w.fails(w.modify(id, map[string]string{"tagSpecification_1": "a=b"}), codes.InvalidArgument, "MissingPermission")
		equal(w, "changes", w.applied("ModifyVolume")+w.applied("CreateTags"), 0)
	})
}

func TestAClassThatIsWithdrawnWhileItsCallWaitsIsNotMergedIntoAResize(t *testing.T) {
	inWorld(t, func(w *world) {
		id := w.oldVolume()
		mutation, err := volume.ParseMutation(map[string]string{"throughput": "250"})
		w.ok(err)
		var withdrawn atomic.Bool
		w.sim.Inject("ModifyVolume", ec2sim.Fault{Code: "MaxIOPSLimitExceeded"})
		w.together(2, func(i int) error {
			if i == 0 {
				_ = w.cloud.Modify(w.ctx(), volume.ID(id), mutation.Change(), func(context.Context) (volume.Change, error) {
					if withdrawn.Load() {
						return volume.Change{}, volume.Invalid.Errorf("withdrawn")
					}
					return volume.Change{}, nil
				})
				return nil
			}
			time.Sleep(2 * time.Second)
			withdrawn.Store(true)
			return w.expand(w.ctx(), id, 4)
		})
		equal(w, "shape", w.sim.Volume(id).Shape, ec2sim.Shape{Type: "gp3", GiB: 4, IOPS: 3000, Throughput: 125})
	})
}

func TestCappedFiguresCatchUpInTheSameModification(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		class := map[string]string{"iops": "6000", "throughput": "1000"}
		id := w.mustCreate(createRequest("pvc", 1, class))
		w.ok(w.cloud.Modify(w.ctx(), volume.ID(id), volume.Change{SizeGiB: 20}, func(context.Context) (volume.Change, error) { return volume.CatchUp(class, nil), nil }))
		equal(w, "shape", w.sim.Volume(id).Shape, ec2sim.Shape{Type: "gp3", GiB: 20, IOPS: 6000, Throughput: 1000})
		equal(w, "ModifyVolume calls", len(w.sim.Calls("ModifyVolume")), 1)
	})
}
