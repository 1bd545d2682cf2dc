package history

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	group       rpc = "CreateGroup"
	removeGroup rpc = "DeleteGroup"

	inconsistent violation = "inconsistent group"
	secondGroup  violation = "second group"

	unseenAttachment limit = "(a detached member's attachment that no read of the process showed)"
)

func drawGroupQuirks(d dice, q *ec2sim.Quirks) {
	q.ExcludesOnlyAttached, q.GroupsTakeOnlyAttached, q.DeletedPendingLingers = d.chance(0.5), d.chance(0.5), d.chance(0.5)
}

// startBackups starts claims whose pods run mostly on one node, and groups of them.
func (w *world) startBackups(d dice, wg *sync.WaitGroup) {
	var claims []*claim
	done := make(chan struct{})
	for i := range oneOf(d, 2, 3, 3) {
		c := w.newClaim("pvc-" + strconv.Itoa(i))
		c.backedUp, claims = done, append(claims, c)
		wg.Go(c.live)
	}
	wg.Go(func() {
		defer close(done)
		w.backUp(w.dice("backups"), claims)
	})
}

// serveBackups runs some pods, and mostly keeps the claim until the groups are done with.
func (c *claim) serveBackups(d dice) {
	for rounds := oneOf(d, 0, 3, 3, 3); rounds > 0; rounds-- {
		c.runPods(d, c.nodes[c.zone][oneOf(d, 0, 0, 0, 0, 1)])
	}
	if d.chance(0.9) {
		<-c.backedUp
	}
}

// backUp takes groups of some of the claims, while the pods of all of them come and go.
func (w *world) backUp(d dice, claims []*claim) {
	var volumes []string
	for _, c := range claims[:oneOf(d, 2, len(claims))] {
		if <-c.provisioned; c.volume != "" {
			volumes = append(volumes, c.volume)
		}
	}
	if len(volumes) == 0 {
		return
	}
	sidecar := &claim{world: w}
	for i := range oneOf(d, 1, 1, 2) {
		w.sleep(d.pause() + d.between(0, 8*time.Second))
		name := "groupsnapshot-" + strconv.Itoa(i)
		members := sidecar.takeGroup(d, name, volumes)
		if len(members) == 0 {
			continue
		}
		if d.chance(0.2) { // Velero deletes the members one by one
			sidecar.deleteSnapshot(d, members[0])
		}
		sidecar.retry(d, w.snapshotter, call{rpc: removeGroup, name: name, members: members}, nil, func(ctx context.Context, s csi.ControllerServer, _ *call) error {
			_, err := s.(*controller).groups.DeleteVolumeGroupSnapshot(ctx, &csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: name, SnapshotIds: members})
			return err
		})
	}
}

// takeGroup calls until the group is ready, or the user gives up after a final error. The sidecar keeps the first members that it saves.
func (c *claim) takeGroup(d dice, name string, volumes []string) (members []string) {
	for ready := false; !ready && c.sleep(d.between(0, 4*time.Second)); {
		last := c.retry(d, c.snapshotter, call{rpc: group, name: name, volumes: volumes, recorded: members}, func(failed, _ *call) bool {
			return failed.final() && d.chance(0.4)
		}, func(ctx context.Context, s csi.ControllerServer, record *call) error {
			reply, err := s.(*controller).groups.CreateVolumeGroupSnapshot(ctx, &csi.CreateVolumeGroupSnapshotRequest{
				Name: name, SourceVolumeIds: volumes, Parameters: map[string]string{keys.ParameterGroupContent: name},
			})
			for _, member := range reply.GetGroupSnapshot().GetSnapshots() {
				record.members = append(record.members, member.GetSnapshotId())
			}
			record.ready = reply.GetGroupSnapshot().GetReadyToUse()
			return err
		})
		if last.code != codes.OK {
			break
		}
		// Without Kubernetes nothing tells Cleat what the caller has kept, so that caller takes the latest.
		if ready = last.ready; members == nil || !c.kubernetes {
			members = last.members
		}
		c.mu.Lock()
		c.recordedGroups[name] = members
		c.mu.Unlock()
	}
	return members
}

func (w *world) recordedGroup(_ context.Context, content string) (members []volume.SnapshotID, _ error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, id := range w.recordedGroups[content] {
		members = append(members, volume.SnapshotID(id))
	}
	return members, nil
}

func (k *checker) groupWasTrue(c *call) bool {
	var of []string
	for _, id := range c.members {
		s := last(k.snapshots[id])
		of = append(of, s.VolumeID)
		if !ever(k.snapshots[id], c, func(s ec2sim.Snapshot) bool {
			if c.rpc == removeGroup {
				return s.State == ec2sim.Deleted || s.DeleteWhenDone
			}
			return s.Tags[keys.TagSnapshotName] == c.name && (s.State == ec2sim.Completed || !c.ready)
		}) {
			return false
		}
	}
	return c.rpc == removeGroup || slices.Equal(slices.Sorted(slices.Values(of)), slices.Sorted(slices.Values(c.volumes)))
}

// checkGroup looks for one moment at which every volume held what its snapshot holds.
func (k *checker) checkGroup(c *call) {
	writtenBetween := func(s ec2sim.Snapshot, t time.Time) bool {
		from, to := s.Started, t
		if to.Before(from) {
			from, to = to, from
		}
		return !from.Equal(to) && ever(k.volumes[s.VolumeID], &call{start: from, end: to}, func(v ec2sim.Volume) bool {
			return slices.ContainsFunc(v.Attachments, func(a ec2sim.Attachment) bool { return a.State == ec2sim.Attached })
		})
	}
	if !slices.ContainsFunc(c.members, func(anchor string) bool {
		return !slices.ContainsFunc(c.members, func(id string) bool { return writtenBetween(last(k.snapshots[id]), last(k.snapshots[anchor]).Started) })
	}) {
		k.report(inconsistent, k.limitOfInconsistency(c), c.end, "%s: %v", c, c.members)
	}
	sound := !slices.ContainsFunc(c.recorded, func(id string) bool {
		s, _ := k.snapshots[id].At(c.end)
		return !live(s.State) || s.DeleteWhenDone
	})
	if len(c.recorded) > 0 && sound && !slices.Equal(c.recorded, c.members) {
		k.report(secondGroup, "", c.end, "%s: %v, after %v", c, c.members, c.recorded)
	}
}

// EC2 keeps no record of an attachment that has ended. One can come and go unseen while the group's maker is down, or its reads fail or jump.
func (k *checker) limitOfInconsistency(c *call) limit {
	return limitIf(!slices.ContainsFunc(c.members, func(id string) bool {
		s := last(k.snapshots[id])
		now, _ := k.volumes[s.VolumeID].At(c.end)
		return s.Group == "" && slices.ContainsFunc(now.Attachments, func(a ec2sim.Attachment) bool { return a.State == ec2sim.Attached && a.Started.Before(s.Started) })
	}), unseenAttachment)
}

// checkGroupLeaks counts on the workload, which deletes each group that it was given.
func (k *checker) checkGroupLeaks() {
	for _, id := range sortedKeys(k.snapshots) {
		if s := last(k.snapshots[id]); s.Tags[keys.TagGroupCut] != "" && s.State != ec2sim.Deleted && !s.DeleteWhenDone {
			k.report(leaked, k.limitOfGroupLeak(s), k.began.Add(2*patience), "%s, of the group %s", id, s.Tags[keys.TagSnapshotName])
		}
	}
}

// Another replica's request can arrive when the group is already gone, or has failed for good.
func (k *checker) limitOfGroupLeak(s ec2sim.Snapshot) limit {
	var final *call
	for _, c := range k.calls {
		if c.name == s.Tags[keys.TagSnapshotName] {
			final = c
		}
	}
	return limitIf(slices.ContainsFunc(k.requests, func(r request) bool {
		return r.Applied && r.Names(s.ID) && r.Action != "DeleteSnapshot" && r.process != final.process && r.Handled.After(final.start.Add(-bound))
	}), formerLeader)
}
