package cloud

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// CreateSnapshot returns the snapshot of the spec's name, and takes it if there is none. It answers as soon as
// the content is fixed. A snapshot that it returns as completed also has its fast restore and its lock,
// unless it comes with an error.
func (c *Cloud) CreateSnapshot(ctx context.Context, spec volume.SnapshotSpec) (volume.Snapshot, error) {
	j := operation.Job{Request: fmt.Sprintf("snapshot %#v", spec), Resource: "the snapshot named " + spec.Name}
	return operation.Run(ctx, &c.operations, j, func(ctx context.Context) (volume.Snapshot, error) {
		find := c.findOrTake
		if spec.Recorded != "" {
			find = c.findRecorded
		}
		s, err := find(ctx, spec)
		switch {
		case err != nil:
			return s, retryableIfUnverified(err)
		case s.Err() != nil:
			return s, operation.MarkNotApplied(ctx, s.Err())
		case s.State != volume.SnapshotCompleted:
			return s, nil
		}
		const kept = "%w; snapshot %s is kept, and is not ready until that step works"
		switch err := c.applyOptions(ctx, s, spec); {
		case err == nil:
			return s, nil
		case volume.KindOf(err).Final() && spec.Recorded != "":
			// Only after a final error does the sidecar let the user delete the VolumeSnapshot.
			operation.MarkOutcomeKnown(ctx)
			return s, volume.Blocked.Errorf(kept, err, s.ID)
		default:
			// A caller that does not have the id would forget the snapshot.
			return s, volume.Unavailable.Errorf(kept, err, s.ID)
		}
	})
}

// findRecorded never takes a snapshot. The sidecar keeps the first id that it was given, and would
// call that one ready when another had completed: a backup that looks good and cannot be restored.
func (c *Cloud) findRecorded(ctx context.Context, spec volume.SnapshotSpec) (volume.Snapshot, error) {
	id := spec.Recorded
	// It is known to have existed. Unless a read has shown that it is old, it may be new, and is not given up soon.
	if c.existence.get(string(id)).createdBy.IsZero() {
		c.existence.exists(string(id), time.Time{})
	}
	s, err := c.findSnapshot(ctx, id)
	if volume.KindOf(err) == volume.NotFound {
		return s, volume.Blocked.Errorf("snapshot %s was deleted in EC2 before it was ready: delete its VolumeSnapshot and make another", id)
	}
	if err != nil || s.State == volume.SnapshotPending {
		return s, err
	}
	// The search only feeds an Event, and in a large account it is slow.
	searching, cancel := context.WithTimeout(ctx, duplicateSearch)
	defer cancel()
	if named, err := c.snapshotsNamed.Read(searching, spec.Name, time.Now()); err == nil {
		warnOfDuplicates(ctx, spec, s, named.Value)
	}
	return s, nil
}

const duplicateSearch = 5 * time.Second

// errLookAgain ends a try at taking a snapshot, when a later read shows one of that name.
var errLookAgain = errors.New("look again")

// findOrTake has no client token to rely on. It takes a snapshot only when a read shows none, and that
// read is too new to have missed one: ours, or one that the process before this one took.
func (c *Cloud) findOrTake(ctx context.Context, spec volume.SnapshotSpec) (volume.Snapshot, error) {
	operation.WaitingFor(ctx, "waiting to learn whether the snapshot named %q exists", spec.Name)
	var absentSince time.Time
	for refusal := error(nil); ; {
		absentSince = later(absentSince, c.inFlightUntil(ctx, createSnapshot))
		var named []volume.Snapshot
		o, err := c.snapshotsNamed.Watch(ctx, spec.Name, c.snapshotsNamed.Confirmation(absentSince, poll.Soon(0)), func(o poll.Observation[[]volume.Snapshot]) bool {
			named = c.withOwnSnapshot(ctx, spec.Name, o)
			// A failure is final, so it waits for any duplicate that a request with no answer may yet make.
			failed := slices.ContainsFunc(named, func(s volume.Snapshot) bool { return s.Err() != nil })
			return (len(named) > 0 && (!failed || o.FreshAsOf(c.ownInFlightUntil(ctx, createSnapshot)))) || o.FreshAsOf(absentSince)
		})
		switch {
		case err != nil:
			return volume.Snapshot{}, err
		case len(named) > 0:
			return choose(ctx, spec, named)
		case refusal != nil:
			return volume.Snapshot{}, refusal
		}
		if err := c.checkOptions(ctx, spec); err != nil {
			return volume.Snapshot{}, err
		}
		s, err := c.sendSnapshot(ctx, spec, o.At)
		switch {
		case errors.Is(err, errLookAgain):
			absentSince = time.Now()
			continue
		case isTransient(err), hasCode(err, codeSnapshotTooSoon):
			// Too soon after another: which may be this one, taken by the other replica.
			absentSince = time.Now()
		case wasRefused(err) && volume.ReasonOf(err) != volume.BadCredentials && volume.KindOf(err) != volume.Invalid:
			// The other replica may have taken it before the volume went or the quota filled.
			absentSince, refusal = c.freshnessFor(ctx, "refused", operation.Began(ctx)), err
		default:
			return s, err
		}
		operation.WarnOfRefusal(ctx, err)
	}
}

// withOwnSnapshot returns the snapshots that a read shows, and the one that this process took if the read is too old for it.
func (c *Cloud) withOwnSnapshot(ctx context.Context, name string, o poll.Observation[[]volume.Snapshot]) []volume.Snapshot {
	own, taken := c.snapshotsTaken.Get(name)
	shown := slices.ContainsFunc(o.Value, func(s volume.Snapshot) bool { return s.ID == own.ID })
	if !taken || shown || c.existence.missProves(ctx, string(own.ID), o.At) {
		return o.Value
	}
	return append(slices.Clone(o.Value), own)
}

func (c *Cloud) checkSnapshot(id volume.SnapshotID, o *poll.Observation[volume.Snapshot]) {
	if o.Found {
		c.existence.seen(string(id), o.Value.Started)
	}
}

func (c *Cloud) checkNamedSnapshots(_ string, o *poll.Observation[[]volume.Snapshot]) {
	o.Value = slices.DeleteFunc(o.Value, func(s volume.Snapshot) bool {
		c.existence.seen(string(s.ID), s.Started)
		return c.existence.get(string(s.ID)).deleted()
	})
}

// absenceHoldsFor is how old the read may be, when the request's turn is near, that a snapshot is taken on. EC2 refuses
// a second one for 15 s, which must cover this, preparedFor, the lag of the read and the request's way.
const absenceHoldsFor = 500 * time.Millisecond

// sendSnapshot takes a snapshot. noneAt is when a read showed none of that name.
func (c *Cloud) sendSnapshot(ctx context.Context, spec volume.SnapshotSpec, noneAt time.Time) (s volume.Snapshot, err error) {
	stillNone := func(ctx context.Context) error {
		if time.Since(noneAt) <= absenceHoldsFor {
			return nil
		}
		o, err := c.snapshotsNamed.Read(ctx, spec.Name, time.Now())
		if noneAt = o.At; len(o.Value) > 0 {
			return errLookAgain
		}
		return err
	}
	err = c.send(ctx, createSnapshot, c.pacer.Ticket(createSnapshot.Action), stillNone, func(ctx context.Context) error {
		out, err := c.ec2.CreateSnapshot(ctx, &ec2.CreateSnapshotInput{
			VolumeId:          new(string(spec.Volume)),
			Description:       new("Created by Cleat for volume " + string(spec.Volume)),
			OutpostArn:        optional(spec.OutpostARN),
			TagSpecifications: tagsAtCreation(types.ResourceTypeSnapshot, spec.Tags),
		})
		if err != nil {
			return err
		}
		if s = toSnapshot(types.Snapshot{
			SnapshotId: out.SnapshotId, VolumeId: out.VolumeId, State: out.State, StateMessage: out.StateMessage,
			VolumeSize: out.VolumeSize, StartTime: out.StartTime, Tags: out.Tags,
		}); !s.ID.Valid() {
			return errors.New("the reply names no snapshot")
		}
		return nil
	})
	if err == nil {
		c.existence.exists(string(s.ID), s.Started)
		c.snapshotsTaken.Put(spec.Name, s, rememberFacts)
	}
	return s, err
}

// choose picks the oldest snapshot of the volume. Others may be copies that brought the tags along.
func choose(ctx context.Context, spec volume.SnapshotSpec, named []volume.Snapshot) (volume.Snapshot, error) {
	ours := slices.DeleteFunc(slices.Clone(named), func(s volume.Snapshot) bool { return s.Volume != spec.Volume })
	if len(ours) == 0 {
		return volume.Snapshot{}, volume.Exists.Errorf("snapshot %s already has the name %q, but is of volume %s: use another name",
			named[0].ID, spec.Name, named[0].Volume)
	}
	slices.SortFunc(ours, func(a, b volume.Snapshot) int { return cmp.Or(a.Started.Compare(b.Started), cmp.Compare(a.ID, b.ID)) })
	warnOfDuplicates(ctx, spec, ours[0], ours)
	if failure := ours[0].Err(); failure != nil && len(ours) > 1 {
		return ours[0], fmt.Errorf("%w; see also its duplicate %s", failure, ours[1].ID)
	}
	return ours[0], nil
}

func warnOfDuplicates(ctx context.Context, spec volume.SnapshotSpec, used volume.Snapshot, named []volume.Snapshot) {
	for _, s := range named {
		if s.ID != used.ID && s.Volume == spec.Volume {
			volume.Warn(ctx, volume.DuplicateSnapshot, "snapshot %s has the same name, %q, as %s, which is the one in use; delete the duplicate if you do not need it",
				s.ID, spec.Name, used.ID)
		}
	}
}

// GetSnapshot returns a snapshot of this account, or one shared with it.
func (c *Cloud) GetSnapshot(ctx context.Context, id volume.SnapshotID) (volume.Snapshot, error) {
	return operation.Run(ctx, &c.operations, operation.Job{Request: "get " + string(id)}, func(ctx context.Context) (volume.Snapshot, error) {
		return c.findSnapshot(ctx, id)
	})
}

// findSnapshot waits for a read that shows the snapshot, or that proves it gone.
func (c *Cloud) findSnapshot(ctx context.Context, id volume.SnapshotID) (volume.Snapshot, error) {
	operation.WaitingFor(ctx, "waiting for EC2 to show snapshot %s", id)
	s, err := search(ctx, c, c.snapshots, id, poll.Soon(0))
	if err == nil && !s.Found {
		err = volume.NotFound.Errorf("snapshot %s does not exist in this region, or is not shared with this account", id)
	}
	return s.Value, err
}

// DeleteSnapshot deletes a snapshot.
func (c *Cloud) DeleteSnapshot(ctx context.Context, id volume.SnapshotID) error {
	return operation.Do(ctx, &c.operations, operation.Job{Request: "delete", Resource: string(id)}, func(ctx context.Context) error {
		_, err := call(ctx, c, deleteSnapshot, c.ec2.DeleteSnapshot, &ec2.DeleteSnapshotInput{SnapshotId: new(string(id))})
		if hasCode(err, codeUnauthorized) {
			// A policy that goes by tags also refuses a snapshot that is gone, and so has none.
			if _, missing := c.GetSnapshot(ctx, id); volume.KindOf(missing) == volume.NotFound {
				return nil
			}
		}
		if err == nil {
			c.existence.deleted(string(id))
		} else if hasCode(err, codeNoSnapshot, codeMalformedSnapshot) {
			return nil
		}
		return err
	})
}
