package driver_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

const groupName = "groupsnapshot-1"

func (w *world) groups(recorded ...string) csi.GroupControllerServer {
	return driver.NewGroupController(driver.GroupConfig{
		Cloud: w.cloud, Notifier: w,
		Recorded: func(context.Context, string) (ids []volume.SnapshotID, _ error) {
			for _, id := range recorded {
				ids = append(ids, volume.SnapshotID(id))
			}
			return ids, nil
		},
	})
}

func membersOf(g *csi.VolumeGroupSnapshot) (ids []string) {
	for _, s := range g.GetSnapshots() {
		ids = append(ids, s.GetSnapshotId())
	}
	return ids
}

func (w *world) createGroup(ctx context.Context, volumes []string, recorded ...string) (*csi.VolumeGroupSnapshot, error) {
	reply, err := w.groups(recorded...).CreateVolumeGroupSnapshot(ctx, &csi.CreateVolumeGroupSnapshotRequest{
		Name: groupName, SourceVolumeIds: volumes, Parameters: map[string]string{keys.ParameterGroupContent: "content"},
	})
	return reply.GetGroupSnapshot(), err
}

// mustGroup takes the group, and needs its members to be the only snapshots in the end.
func (w *world) mustGroup(volumes []string) []string {
	w.t.Helper()
	first, err := w.createGroup(w.ctx(), volumes)
	w.ok(err)
	time.Sleep(time.Minute)
	g, err := w.createGroup(w.ctx(), volumes)
	w.ok(err)
	equal(w, "members", fmt.Sprint(membersOf(g)), fmt.Sprint(membersOf(first)))
	equal(w, "ready", g.GetReadyToUse(), true)
	equal(w, "snapshots in EC2", len(w.sim.Snapshots()), len(volumes))
	for _, s := range g.GetSnapshots() {
		equal(w, "is of a volume of the group", slices.Contains(volumes, w.sim.Snapshot(s.GetSnapshotId()).VolumeID), true)
	}
	return membersOf(g)
}

func (w *world) deleteGroup(members []string) error {
	_, err := w.groups().DeleteVolumeGroupSnapshot(w.ctx(), &csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: groupName, SnapshotIds: members})
	return err
}

// volumesOn returns volumes that have long been attached to the instance, or detached if that is "".
func (w *world) volumesOn(instance string, n int) (ids []string) {
	for i := range n {
		id := w.sim.AddVolume(ec2sim.Volume{Tags: map[string]string{keys.TagClaimName: fmt.Sprint("claim-", i)}}).ID
		if ids = append(ids, id); instance != "" {
			w.ok(w.publish(w.ctx(), id, instance))
		}
	}
	time.Sleep(time.Minute)
	return ids
}

// whenSending runs change while the next request of the action is on its way, and gives it time to take effect.
func (w *world) whenSending(action string, change func() error) {
	arrived := w.sim.Inject(action, ec2sim.Fault{Delay: 6 * time.Second})
	go func() {
		<-arrived
		if err := change(); err != nil {
			w.t.Error(err)
		}
	}()
}

func TestGroupIsOneCallThatLeavesOtherVolumesOut(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		volumes := w.volumesOn(w.a, 4)[:2]
		members := w.mustGroup(volumes)
		equal(w, "calls", w.applied("CreateSnapshots")+w.applied("CreateSnapshot")+w.applied("DeleteSnapshot"), 1)
		for _, id := range members {
			s := w.sim.Snapshot(id)
			equal(w, "claim", s.Tags[keys.TagClaimName], w.sim.Volume(s.VolumeID).Tags[keys.TagClaimName])
		}
		w.restart()
		equal(w, "members after a restart", fmt.Sprint(w.mustGroup([]string{volumes[1], volumes[0]})), fmt.Sprint(members))
		_, err := w.createGroup(w.ctx(), volumes[:1])
		w.fails(err, codes.AlreadyExists)
	})
}

func TestGroupOfDetachedAndAttachedVolumes(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		for _, id := range w.mustGroup(append(w.volumesOn(w.a, 2), w.volumesOn("", 2)...)) {
			equal(w, "names its claim", w.sim.Snapshot(id).Tags[keys.TagClaimName] != "", true)
		}
	})
}

func TestGroupThatSpansNodesIsRefused(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		volumes := append(w.volumesOn(w.a, 1), w.volumesOn(w.b, 1)...)
		_, err := w.createGroup(w.ctx(), volumes)
		w.fails(err, codes.FailedPrecondition, w.a, w.b, "one group for each pod")
		equal(w, "snapshots", len(w.sim.Snapshots()), 0)
	})
}

func TestAGroupThatItsMakerDeletedIsNotAdopted(t *testing.T) {
	inWorld(t, func(w *world) {
		volumes := []string{w.oldVolume(), w.oldVolume()}
		w.mustGroup(volumes)
		time.Sleep(time.Minute)
		w.sim.Update(func(s *ec2sim.Settings) { s.Staleness = ec2sim.Fixed(3 * time.Second) })
		for _, s := range w.sim.Snapshots() {
			_, err := w.sim.Do("DeleteSnapshot", map[string]string{"SnapshotId": s.ID})
			w.ok(err)
		}
		w.restart()
		_, err := w.createGroup(w.ctx(), volumes)
		w.fails(err, codes.Unavailable, "has been deleted")
	})
}

func TestGroupIsTakenWhileAZoneIsLost(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		data, standby := w.twoZones()
		wal, _ := w.twoZones()
		w.leaveLostZone(standby, data, wal)
		w.mustGroup([]string{data, wal})
		equal(w, "groups taken", w.applied("CreateSnapshots"), 1)
	})
}

func TestGroupOfOneVolumeIsTakenWhereverItIs(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.sim.AddVolume(ec2sim.Volume{Shape: ec2sim.Shape{Type: "io2", GiB: 4, IOPS: 100, MultiAttach: true}}).ID
		w.ok(w.sim.Attach(id, w.a, "/dev/xvdz"))
		w.ok(w.sim.Attach(id, w.b, "/dev/xvdz"))
		time.Sleep(time.Minute)
		w.mustGroup([]string{id})
	})
}

func TestVolumeAttachedMeanwhileDoesNotSlipIntoAGroup(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		volumes, late := w.volumesOn(w.a, 2), w.oldVolume()
		w.whenSending("CreateSnapshots", func() error { return w.sim.Attach(late, w.a, "/dev/xvdz") })
		w.mustGroup(volumes)
		equal(w, "strays deleted", w.applied("DeleteSnapshot"), 1)
		w.wantNotice(volume.StraySnapshot, late)
	})
}

func TestMemberThatMovesMeanwhileFailsTheTry(t *testing.T) {
	t.Run("detached", func(t *testing.T) {
		inStaleWorlds(t, func(w *world) {
			volumes := w.volumesOn(w.a, 2)
			w.whenSending("CreateSnapshots", func() error { return w.sim.Detach(volumes[1], w.a) })
			_, err := w.createGroup(w.ctx(), volumes)
			w.fails(err, codes.FailedPrecondition, "GroupInconsistent", volumes[1])
			equal(w, "snapshots", len(w.sim.Snapshots()), 0)
			w.mustGroup(volumes)
		})
	})
	t.Run("attached", func(t *testing.T) {
		inStaleWorlds(t, func(w *world) {
			volumes := w.volumesOn("", 2)
			w.whenSending("CreateSnapshot", func() error { return w.sim.Attach(volumes[1], w.b, "/dev/xvdz") })
			_, err := w.createGroup(w.ctx(), volumes)
			w.fails(err, codes.FailedPrecondition, "GroupInconsistent", volumes[1], w.b)
			equal(w, "snapshots", len(w.sim.Snapshots()), 0)
		})
	})
}

func TestLostReplyAndRestartMakeNoSecondGroup(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		volumes, late := w.volumesOn(w.a, 2), w.oldVolume()
		w.ok(w.sim.Attach(late, w.a, "/dev/xvdz"))
		w.sim.Inject("DescribeInstances", ec2sim.Fault{Stale: 5 * time.Second})
		w.sim.Inject("CreateSnapshots", ec2sim.Fault{After: true, Hang: true})
		_, err := w.createGroup(w.cutAfter(3*time.Second), volumes)
		w.fails(err, codes.Canceled)
		w.restart()
		w.mustGroup(volumes)
		equal(w, "groups taken", w.applied("CreateSnapshots"), 1)
	})
}

func TestGroupOnAnInstanceWithMoreVolumesThanEC2CanExclude(t *testing.T) {
	inWorld(t, func(w *world) {
		w.mustGroup(w.volumesOn(w.sim.AddInstance(ec2sim.Instance{Type: "m7i.48xlarge"}).ID, 45)[:2])
		equal(w, "strays deleted", w.applied("DeleteSnapshot"), 3)
		w.wantNotice(volume.StraySnapshot, "43 other volumes")
	})
}

func TestRecordedGroupThatFailsIsNeverReplaced(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		volumes := w.volumesOn(w.a, 2)
		w.sim.Inject("CreateSnapshots", ec2sim.Fault{FailWork: true})
		g, err := w.createGroup(w.ctx(), volumes)
		w.ok(err)
		time.Sleep(time.Minute)
		_, err = w.createGroup(w.ctx(), volumes, membersOf(g)...)
		w.fails(err, codes.FailedPrecondition, "failed in EC2", "delete the VolumeGroupSnapshot")
		equal(w, "groups taken", w.applied("CreateSnapshots"), 1)
		w.ok(w.deleteGroup(membersOf(g)))
		equal(w, "snapshots", len(w.sim.Snapshots()), 0)
	})
}

func TestGroupIsGotAndDeletedOnlyByItsOwnMembers(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		members := w.mustGroup(w.volumesOn(w.a, 3))
		tags := w.sim.Snapshot(members[0]).Tags
		copied := w.sim.AddSnapshot(ec2sim.Snapshot{VolumeID: "vol-ffffffff", Tags: tags}).ID
		foreign := w.sim.AddSnapshot(ec2sim.Snapshot{}).ID
		get := func(ids []string) error {
			_, err := w.groups().GetVolumeGroupSnapshot(w.ctx(), &csi.GetVolumeGroupSnapshotRequest{GroupSnapshotId: groupName, SnapshotIds: ids})
			return err
		}
		w.ok(get(members))
		for _, wrong := range [][]string{nil, members[:2], append(members[:3:3], foreign), {"snap-zz"}} {
			w.fails(get(wrong), codes.InvalidArgument)
			w.fails(w.deleteGroup(wrong), codes.InvalidArgument)
		}
		equal(w, "deleted", w.applied("DeleteSnapshot"), 0)

		// Velero deletes members one by one.
		_, err := w.DeleteSnapshot(w.ctx(), &csi.DeleteSnapshotRequest{SnapshotId: members[0]})
		w.ok(err)
		w.ok(w.deleteGroup(members))
		w.ok(w.deleteGroup(members))
		time.Sleep(time.Minute)
		w.fails(get(members), codes.NotFound)
		equal(w, "what is left", len(w.sim.Snapshots()), 2)
		equal(w, "the copy", w.sim.Snapshot(copied).State, ec2sim.Completed)
	})
}

func TestGroupWithoutItsPermissionNamesIt(t *testing.T) {
	inWorld(t, func(w *world) {
		volumes := w.volumesOn(w.a, 2)
		w.enforce(`{"Statement": [{"Effect": "Allow", "Action": ["ec2:Describe*", "ec2:CreateSnapshot", "ec2:CreateTags"], "Resource": "*"}]}`)
		_, err := w.createGroup(w.ctx(), volumes)
		w.fails(err, codes.PermissionDenied, "ec2:CreateSnapshots", "group-snapshots")
		_, err = w.CreateSnapshot(w.ctx(), &csi.CreateSnapshotRequest{Name: "single", SourceVolumeId: volumes[0]})
		w.ok(err)
	})
}
