package cloud

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// EC2 has neither an id nor a client token for a group. The name, in a tag, serves as both.

func groupJob(request, name string) operation.Job {
	return operation.Job{Request: request, Resource: "the snapshot named " + name}
}

// CreateGroup returns the members of the group of the spec's name, in the order of its volumes, and takes them if there are none.
// They are crash-consistent with each other. Any other snapshot that a try at the group made is deleted.
func (c *Cloud) CreateGroup(ctx context.Context, spec volume.GroupSpec) ([]volume.Snapshot, error) {
	return operation.Run(ctx, &c.operations, groupJob(fmt.Sprintf("group %#v", spec), spec.Member.Name), func(ctx context.Context) ([]volume.Snapshot, error) {
		g := &groupTaker{Cloud: c, spec: spec}
		find := g.findOrTake
		if len(spec.Recorded) > 0 {
			find = g.findRecorded
		}
		members, err := find(ctx)
		if err != nil {
			return nil, retryableIfUnverified(err)
		}
		return members, g.finish(ctx, members)
	})
}

// groupTaker is one call's work on a group.
type groupTaker struct {
	*Cloud
	spec volume.GroupSpec
	// named is all that has the group's name, as of the last read.
	named []volume.Snapshot
}

// finish removes what is not a member, and gives completed members their options.
func (g *groupTaker) finish(ctx context.Context, members []volume.Snapshot) error {
	if err := g.sweep(ctx, g.named, members); err != nil {
		// A final error would let the sidecar forget the members.
		return volume.Unavailable.Errorf("removing a snapshot that is not part of the group: %w", err)
	}
	if slices.ContainsFunc(members, func(s volume.Snapshot) bool { return s.State != volume.SnapshotCompleted }) {
		return nil
	}
	for _, s := range members {
		const kept = "%w; the group is kept, and is not ready until that step works for %s"
		switch err := g.applyOptions(ctx, s, g.spec.Member); {
		case err == nil:
		case volume.KindOf(err).Final() && len(g.spec.Recorded) > 0:
			return operation.MarkNotApplied(ctx, volume.Blocked.Errorf(kept, err, s.ID))
		default:
			return volume.Unavailable.Errorf(kept, err, s.ID)
		}
	}
	return nil
}

// findRecorded never takes a snapshot: the sidecar keeps the first members that it was given.
func (g *groupTaker) findRecorded(ctx context.Context) (members []volume.Snapshot, err error) {
	o, err := g.snapshotsNamed.Read(ctx, g.spec.Member.Name, time.Now())
	if err != nil {
		return nil, err
	}
	g.named = o.Value
	for _, id := range g.spec.Recorded {
		s, err := g.findMember(ctx, id)
		if err == nil {
			err = memberErr(s)
		}
		if err != nil {
			return nil, err
		}
		members = append(members, s)
	}
	return byVolume(members), nil
}

func (g *groupTaker) findMember(ctx context.Context, id volume.SnapshotID) (volume.Snapshot, error) {
	if i := slices.IndexFunc(g.named, func(s volume.Snapshot) bool { return s.ID == id }); i >= 0 {
		return g.named[i], nil
	}
	// It is known to have existed. Unless a read has shown that it is old, it may be new, and is not given up soon.
	if g.existence.get(string(id)).createdBy.IsZero() {
		g.existence.exists(string(id), time.Time{})
	}
	s, err := g.findSnapshot(ctx, id)
	if volume.KindOf(err) == volume.NotFound {
		err = volume.Blocked.Errorf("snapshot %s was deleted in EC2 before its group was ready: delete the VolumeGroupSnapshot and make another", id)
	}
	return s, err
}

func memberErr(s volume.Snapshot) error {
	if s.State != volume.SnapshotFailed {
		return nil
	}
	return volume.Blocked.Errorf("snapshot %s of %s failed in EC2 (%s), which spoils its group: delete the VolumeGroupSnapshot and make another", s.ID, s.Volume, s.Message)
}

func byVolume(members []volume.Snapshot) []volume.Snapshot {
	return slices.SortedFunc(slices.Values(members), func(a, b volume.Snapshot) int { return cmp.Compare(a.Volume, b.Volume) })
}

// findOrTake takes the group only when a read shows no whole cut, and is too new to have missed one.
// It makes at most one cut that EC2 accepts, so that a cause which lasts does not make snapshots without end.
func (g *groupTaker) findOrTake(ctx context.Context) ([]volume.Snapshot, error) {
	var absentSince time.Time
	var failure error
	for {
		whole, at, err := g.look(ctx, absentSince)
		if err != nil {
			return nil, err
		}
		for _, cut := range whole {
			err := g.verify(ctx, cut)
			if err == nil || !volume.KindOf(err).Final() {
				return cut.members, err
			}
			failure = err
		}
		if err := g.sweep(ctx, g.named, nil); err != nil {
			return nil, volume.Unavailable.Errorf("removing the snapshots of an earlier try: %w", err)
		}
		if failure != nil && !g.mustLookAgain(ctx, at) {
			return nil, operation.MarkNotApplied(ctx, failure)
		} else if failure != nil {
			continue
		}

		switch members, err := g.take(ctx, at); {
		case err == nil:
			return members, nil
		case ctx.Err() != nil:
			return nil, err
		case errors.Is(err, errLookAgain):
			absentSince = time.Now()
		case isTransient(err), hasCode(err, codeSnapshotTooSoon):
			// Too soon after another: which may be this group, taken by the other replica.
			absentSince = time.Now()
			operation.WarnOfRefusal(ctx, err)
		default:
			// The other replica may have taken it before the volume moved or the quota filled.
			absentSince, failure = g.freshnessFor(ctx, "refused", operation.Began(ctx)), err
			operation.WarnOfRefusal(ctx, err)
		}
	}
}

// mustLookAgain reports whether a request with no answer may have made snapshots that the read at that time did not show.
func (g *groupTaker) mustLookAgain(ctx context.Context, at time.Time) bool {
	until := g.ownInFlightUntil(ctx, createSnapshots, createSnapshot)
	return !until.IsZero() && at.Sub(until) < g.lag.Allowance()
}

// look returns the whole cuts that have the group's name, oldest first. If it returns none, no read is going to show one.
func (g *groupTaker) look(ctx context.Context, absentSince time.Time) (whole []cut, at time.Time, err error) {
	name := g.spec.Member.Name
	operation.WaitingFor(ctx, "waiting to learn whether the group snapshot named %q exists", name)
	when := g.snapshotsNamed.Confirmation(later(absentSince, g.inFlightUntil(ctx, createSnapshots, createSnapshot)), poll.Soon(0))
	var taken error
	o, err := g.snapshotsNamed.Watch(ctx, name, when, func(o poll.Observation[[]volume.Snapshot]) bool {
		g.named = g.withOwnCut(ctx, o)
		if taken = g.checkName(); taken != nil {
			return true
		}
		var partial bool
		if whole, partial = g.cutsOf(g.named); partial {
			// The rest of it may not show yet, and the other replica may still be taking it.
			when.Since = later(when.Since, g.waitBegan(ctx, "partial", o.At).Add(g.inFlight.window))
		}
		return len(whole) > 0 || o.FreshAsOf(when.Since)
	})
	return whole, o.At, cmp.Or(err, taken)
}

func (g *groupTaker) checkName() error {
	for _, s := range g.named {
		if s.Tags[keys.TagGroupVolumes] != g.spec.Member.Tags[keys.TagGroupVolumes] {
			return volume.Exists.Errorf("snapshot %s already has the name %q, but is not of this group of volumes: use another name", s.ID, g.spec.Member.Name)
		}
	}
	return nil
}

// withOwnCut returns the snapshots that a read shows, and those that this process took if the read is too old for them.
func (g *groupTaker) withOwnCut(ctx context.Context, o poll.Observation[[]volume.Snapshot]) []volume.Snapshot {
	all := slices.Clone(o.Value)
	own, _ := g.cuts.Get(g.spec.Member.Name)
	for _, taken := range own.snapshots {
		shown := slices.ContainsFunc(o.Value, func(s volume.Snapshot) bool { return s.ID == taken.ID })
		if !shown && !g.existence.missProves(ctx, string(taken.ID), o.At) {
			all = append(all, taken)
		}
	}
	return all
}

// cutsOf sorts snapshots by the try that took them. partial is set if one lacks a member, and is not known to have failed.
func (g *groupTaker) cutsOf(named []volume.Snapshot) (whole []cut, partial bool) {
	own, _ := g.cuts.Get(g.spec.Member.Name)
	members := map[cutID][]volume.Snapshot{}
	for _, s := range named {
		if id := cutOf(s); id != "" && slices.Contains(g.spec.Volumes, s.Volume) && (id != own.id || !own.discarded) {
			members[id] = append(members[id], s)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(members)) {
		switch c := (cut{id, byVolume(members[id])}); {
		case !slices.EqualFunc(c.members, g.spec.Volumes, func(s volume.Snapshot, id volume.ID) bool { return s.Volume == id }):
			partial = true
		case id == own.id && own.verified:
			whole = slices.Insert(whole, 0, c) // a caller may have it already
		default:
			whole = append(whole, c)
		}
	}
	return whole, partial
}

// sweep deletes the snapshots that a try at the group took, other than those to keep. Copies that brought the tags along stay.
func (c *Cloud) sweep(ctx context.Context, named, keep []volume.Snapshot) error {
	for _, s := range named {
		if cutOf(s) == "" || slices.ContainsFunc(keep, func(member volume.Snapshot) bool { return member.ID == s.ID }) {
			continue
		}
		operation.WaitingFor(ctx, "waiting for EC2 to delete snapshot %s", s.ID)
		if err := c.DeleteSnapshot(ctx, s.ID); err != nil {
			return err
		}
		c.existence.deleted(string(s.ID))
	}
	return nil
}

// GetGroup returns the members of a group, given their ids.
func (c *Cloud) GetGroup(ctx context.Context, name string, ids []volume.SnapshotID) ([]volume.Snapshot, error) {
	return operation.Run(ctx, &c.operations, operation.Job{Request: fmt.Sprintf("get group %q %v", name, ids)}, func(ctx context.Context) (members []volume.Snapshot, _ error) {
		if len(ids) == 0 {
			return nil, cmp.Or(c.checkNoGroup(ctx, name), volume.NotFound.Errorf("there is no group snapshot named %.80q in this account and region", name))
		}
		found, err := c.snapshots.ReadAll(ctx, ids)
		for _, id := range ids {
			s, shown := found[id]
			if err == nil && !shown {
				s, err = c.findSnapshot(ctx, id)
			}
			if err = cmp.Or(err, memberErr(s)); err != nil {
				return nil, err
			}
			members = append(members, s)
		}
		return byVolume(members), checkMembers(name, members, len(ids))
	})
}

// DeleteGroup deletes the members of a group, given their ids, and anything else that a try at it left.
func (c *Cloud) DeleteGroup(ctx context.Context, name string, ids []volume.SnapshotID) error {
	return operation.Do(ctx, &c.operations, groupJob(fmt.Sprintf("delete group %v", ids), name), func(ctx context.Context) error {
		if len(ids) == 0 {
			return c.checkNoGroup(ctx, name)
		}
		operation.WaitingFor(ctx, "waiting for EC2 to show the snapshots of the group %q", name)
		found, err := c.snapshots.ReadAll(ctx, ids)
		if err = cmp.Or(err, checkMembers(name, slices.Collect(maps.Values(found)), len(ids))); err != nil {
			return err
		}
		o, err := c.snapshotsNamed.ReadSince(ctx, name, c.ownInFlightUntil(ctx, createSnapshots, createSnapshot))
		if err != nil {
			return err
		}
		// The others go first. Once the members are gone, a caller has no reason to try again.
		if err := c.sweep(ctx, o.Value, convert(ids, func(id volume.SnapshotID) volume.Snapshot { return volume.Snapshot{ID: id} })); err != nil {
			return err
		}
		for _, id := range ids {
			if err := c.DeleteSnapshot(ctx, id); err != nil {
				return err
			}
		}
		c.cuts.Delete(name)
		return nil
	})
}

// checkNoGroup is for a request that lists no members, which is right only for a group that does not exist.
func (c *Cloud) checkNoGroup(ctx context.Context, name string) error {
	operation.WaitingFor(ctx, "waiting to learn whether the group snapshot named %q exists", name)
	since := c.freshnessFor(ctx, "no group", operation.Began(ctx))
	o, err := c.snapshotsNamed.Watch(ctx, name, c.snapshotsNamed.Confirmation(since, poll.Soon(0)).Idling(), func(o poll.Observation[[]volume.Snapshot]) bool {
		return o.FreshAsOf(since)
	})
	if i := slices.IndexFunc(o.Value, func(s volume.Snapshot) bool { return cutOf(s) != "" }); i >= 0 {
		return volume.Invalid.Errorf("snapshot_ids is empty, but the group %.80q has members, such as %s: list them all", name, o.Value[i].ID)
	}
	return err
}

// checkMembers refuses snapshots that are not the group. found may lack some of those listed, which were deleted.
func checkMembers(name string, found []volume.Snapshot, listed int) error {
	for _, s := range found {
		if s.Tags[keys.TagSnapshotName] != name || s.Tags[keys.TagGroupCut] == "" || s.Tags[keys.TagGroupCut] != found[0].Tags[keys.TagGroupCut] {
			return volume.Invalid.Errorf("snapshot %s was not taken with the others as part of the group %.80q: correct the list of members", s.ID, name)
		}
	}
	digest := volume.GroupDigest(convert(found, func(s volume.Snapshot) volume.ID { return s.Volume }))
	if len(found) == listed && cutOf(found[0]) != "" && found[0].Tags[keys.TagGroupVolumes] != digest {
		return volume.Invalid.Errorf("the snapshots that are listed are not all the members of the group %.80q: list them all", name)
	}
	return nil
}
