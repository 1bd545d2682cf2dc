package cloud

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// A cut is one try at a group. One CreateSnapshots takes the members that an instance has, all at one moment.
// Each detached member gets a CreateSnapshot of its own, which is as good if it stays detached until the last is taken.

const (
	// maxExclusions is the most that CreateSnapshots takes.
	maxExclusions = 40
	// copiedVolume is the volume id that EC2 gives a copy of a snapshot.
	copiedVolume volume.ID = "vol-ffffffff"
	// watchEvery is the pause between the reads which show that detached members stay so. An attach and a detach take longer.
	watchEvery = 400 * time.Millisecond
	// settleWithin is how long a group waits for a member's attach or detach to end.
	settleWithin = 20 * time.Second
)

// cutID is the value of keys.TagGroupCut: the time on EC2's clock in Unix seconds, a hyphen, and random letters.
type cutID string

func (c *Cloud) newCutID() cutID {
	return cutID(fmt.Sprintf("%d-%.8s", c.clock.now().Unix(), rand.Text()))
}

// cutOf returns the cut that took the snapshot, or "" for any other snapshot, such as a later copy with the same tags.
func cutOf(s volume.Snapshot) cutID {
	id := s.Tags[keys.TagGroupCut]
	digits, _, _ := strings.Cut(id, "-")
	seconds, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || s.Volume == copiedVolume || s.Started.Sub(time.Unix(seconds, 0)) > operation.LongestCall+time.Minute {
		return ""
	}
	return cutID(id)
}

// cut has one member for each of the group's volumes, in their order.
type cut struct {
	id      cutID
	members []volume.Snapshot
}

// ownCut is the latest cut of a group that this process made or verified.
type ownCut struct {
	id cutID
	// snapshots are all that replies have shown, strays too.
	snapshots           []volume.Snapshot
	verified, discarded bool
}

// plan says how a group can be taken.
type plan struct {
	instance           volume.InstanceID
	attached, detached []volume.Volume
	exclude            []string
}

// take makes a cut. noneAt is when a read showed none.
func (g *groupTaker) take(ctx context.Context, noneAt time.Time) ([]volume.Snapshot, error) {
	p, err := g.plan(ctx)
	if err != nil {
		return nil, err
	}
	own, severalCalls := ownCut{id: g.newCutID()}, len(p.detached) > 0 && len(g.spec.Volumes) > 1
	tags := maps.Clone(g.spec.Member.Tags)
	tags[keys.TagGroupCut] = string(own.id)
	began := time.Now()
	err = g.sendCut(ctx, p, tags, noneAt, &own)
	if err == nil && severalCalls {
		err = g.staysDetached(ctx, p.detached, began)
	}
	// What one request with no answer has made is whole or not, and the next read tells. A caller that left may come back.
	own.verified = err == nil
	own.discarded = err != nil && ctx.Err() == nil && (severalCalls || len(own.snapshots) > 0)
	if own.discarded || len(own.snapshots) > 0 {
		g.cuts.Put(g.spec.Member.Name, own, rememberFacts)
	}
	if err != nil {
		return nil, err
	}
	g.named = own.snapshots
	return byVolume(slices.DeleteFunc(slices.Clone(own.snapshots), func(s volume.Snapshot) bool { return !slices.Contains(g.spec.Volumes, s.Volume) })), nil
}

// plan waits for a read by which the volumes can go together. It refuses only on one that is fresh.
func (g *groupTaker) plan(ctx context.Context) (p plan, _ error) {
	for start := g.waitBegan(ctx, "plan", time.Now()); ; {
		at := time.Now()
		volumes, err := g.readMembers(ctx)
		if err != nil {
			return p, err
		}
		p, err = planFor(volumes)
		if err == nil {
			return p, g.chooseExclusions(ctx, &p)
		}
		operation.SetWaitReason(ctx, volume.Unavailable.Errorf("%w", err))
		if waited := at.Sub(start) - g.lag.Allowance(); waited >= settleWithin || (waited >= 0 && !errors.Is(err, errInTransition)) {
			return p, err
		}
		if err := sleep.For(ctx, time.Second); err != nil {
			return p, err
		}
	}
}

func (g *groupTaker) readMembers(ctx context.Context) ([]volume.Volume, error) {
	operation.WaitingFor(ctx, "waiting for EC2 to show where the group's volumes are attached")
	found, err := g.volumes.ReadAll(ctx, g.spec.Volumes)
	volumes := make([]volume.Volume, len(g.spec.Volumes))
	for i, id := range g.spec.Volumes {
		v, shown := found[id]
		if err == nil && (!shown || gone(v)) {
			var o poll.Observation[volume.Volume]
			o, err = g.find(ctx, id, poll.Soon(0))
			v = o.Value
		}
		volumes[i] = v
	}
	return volumes, err
}

var errInTransition = errors.New("try again when that is over")

func planFor(volumes []volume.Volume) (p plan, _ error) {
	if len(volumes) == 1 {
		return plan{detached: volumes}, nil // one snapshot is consistent with itself, and has no strays
	}
	for _, v := range volumes {
		// A lost zone may never finish a detach, and backups must go on in the other.
		users := slices.DeleteFunc(slices.Clone(v.Attachments), func(a volume.Attachment) bool { return a.State == volume.Detaching && v.OnStandby(a) })
		if len(users) == 0 {
			p.detached = append(p.detached, v)
			continue
		}
		for _, a := range users {
			if a.State != volume.Attached {
				return p, volume.Blocked.Because(volume.GroupInconsistent, "volume %s is %s on instance %s, so EC2 may leave it out: %w", v.ID, a.State, a.Instance, errInTransition)
			}
			if p.instance = cmp.Or(p.instance, a.Instance); a.Instance != p.instance {
				return p, volume.Blocked.Because(volume.GroupInconsistent, "the group's volumes are in use on both %s and %s (%s), and EC2 takes "+
					"consistent snapshots of only one instance's volumes: take one group for each pod, as `kubectl cleat backup` does", p.instance, a.Instance, v.ID)
			}
		}
		p.attached = append(p.attached, v)
	}
	return p, nil
}

// chooseExclusions lists the instance's other data volumes, since CreateSnapshots takes all that it is not told to leave out.
func (g *groupTaker) chooseExclusions(ctx context.Context, p *plan) error {
	if p.instance == "" {
		return nil
	}
	operation.WaitingFor(ctx, "waiting for EC2 to show instance %s", p.instance)
	o, err := g.instances.Watch(ctx, p.instance, poll.Soon(0), func(o poll.Observation[instance]) bool {
		return o.Found || o.FreshAsOf(operation.Began(ctx))
	})
	for name, id := range o.Value.Devices {
		if name != o.Value.rootDevice && !slices.ContainsFunc(p.attached, func(v volume.Volume) bool { return v.ID == id }) {
			p.exclude = append(p.exclude, string(id))
		}
	}
	if slices.Sort(p.exclude); len(p.exclude) > maxExclusions {
		volume.Warn(ctx, volume.StraySnapshot, "instance %s has %d other volumes, and EC2 can leave only %d out of a group snapshot; the snapshots of the rest are deleted again",
			p.instance, len(p.exclude), maxExclusions)
		p.exclude = p.exclude[:maxExclusions]
	}
	return err
}

// sendCut sends each request once, since a repeat would take other snapshots. It adds what the replies show to own.
func (g *groupTaker) sendCut(ctx context.Context, p plan, tags map[string]string, noneAt time.Time, own *ownCut) error {
	stillNone := func(ctx context.Context) error {
		if len(own.snapshots) > 0 || time.Since(noneAt) <= absenceHoldsFor {
			return nil
		}
		o, err := g.snapshotsNamed.Read(ctx, g.spec.Member.Name, time.Now())
		if noneAt = o.At; slices.ContainsFunc(o.Value, func(s volume.Snapshot) bool { return cutOf(s) != "" }) {
			return errLookAgain
		}
		return err
	}
	send := func(a *action, attempt func(context.Context) ([]volume.Snapshot, error)) error {
		return g.send(ctx, a, g.pacer.Ticket(a.Action), stillNone, func(ctx context.Context) error {
			taken, err := attempt(ctx)
			for _, s := range taken {
				if !s.ID.Valid() {
					return errors.New("the reply names no snapshot")
				}
				g.existence.exists(string(s.ID), s.Started)
				own.snapshots = append(own.snapshots, s)
			}
			return err
		})
	}
	operation.WaitingFor(ctx, "waiting for EC2 to take the group snapshot named %q", g.spec.Member.Name)
	if p.instance != "" {
		err := send(createSnapshots, func(ctx context.Context) ([]volume.Snapshot, error) { return g.snapshotInstance(ctx, p, tags) })
		if err = cmp.Or(explainGroupRefusal(err), checkReply(ctx, p, own.snapshots)); err != nil {
			return err
		}
	}
	for _, v := range p.detached {
		if err := send(createSnapshot, func(ctx context.Context) ([]volume.Snapshot, error) { return g.snapshotVolume(ctx, v, tags) }); err != nil {
			return err
		}
	}
	return nil
}

func (g *groupTaker) description() *string {
	return new(fmt.Sprintf("Created by Cleat for group %.200s", g.spec.Member.Name))
}

// snapshotInstance has the volumes' tags copied, which is the only way for each snapshot to name its own claim.
func (g *groupTaker) snapshotInstance(ctx context.Context, p plan, tags map[string]string) ([]volume.Snapshot, error) {
	out, err := g.ec2.CreateSnapshots(ctx, &ec2.CreateSnapshotsInput{
		InstanceSpecification: &types.InstanceSpecification{InstanceId: new(string(p.instance)), ExcludeBootVolume: new(true), ExcludeDataVolumeIds: p.exclude},
		CopyTagsFromSource:    types.CopyTagsFromSourceVolume, TagSpecifications: tagsAtCreation(types.ResourceTypeSnapshot, tags),
		Description: g.description(), OutpostArn: optional(g.spec.Member.OutpostARN),
	})
	if err != nil {
		return nil, err
	}
	return convert(out.Snapshots, func(s types.SnapshotInfo) volume.Snapshot {
		return toSnapshot(types.Snapshot{SnapshotId: s.SnapshotId, VolumeId: s.VolumeId, State: s.State, VolumeSize: s.VolumeSize, StartTime: s.StartTime, Tags: fromTags(tags)})
	}), nil
}

func (g *groupTaker) snapshotVolume(ctx context.Context, v volume.Volume, tags map[string]string) ([]volume.Snapshot, error) {
	tags = maps.Clone(tags)
	tags[keys.TagGroupAlone] = "true"
	for _, key := range []string{keys.TagClaimName, keys.TagClaimNamespace, keys.TagPVName} {
		if value, ok := v.Tags[key]; ok {
			tags[key] = value
		}
	}
	s, err := g.ec2.CreateSnapshot(ctx, &ec2.CreateSnapshotInput{
		VolumeId: new(string(v.ID)), TagSpecifications: tagsAtCreation(types.ResourceTypeSnapshot, tags),
		Description: g.description(), OutpostArn: optional(g.spec.Member.OutpostARN),
	})
	if err != nil {
		return nil, err
	}
	return []volume.Snapshot{toSnapshot(types.Snapshot{SnapshotId: s.SnapshotId, VolumeId: s.VolumeId, State: s.State, VolumeSize: s.VolumeSize, StartTime: s.StartTime, Tags: fromTags(tags)})}, nil
}

// explainGroupRefusal keeps a refusal that a change on the instance may have caused from looking like a mistake in the request.
func explainGroupRefusal(err error) error {
	switch kind := volume.KindOf(err); {
	case hasCode(err, codeUnauthorized):
		return fmt.Errorf("%w; `kubectl cleat policy` has it, in the feature group-snapshots. If the role has that, "+
			"EC2 may also be checking the instance's other volumes, which the feature groups-beside-any-volume allows", err)
	case wasRefused(err) && (kind == volume.Invalid || kind == volume.NotFound) && volume.ReasonOf(err) == "":
		return volume.Blocked.Errorf("%w; if a volume was attached or detached meanwhile, the next try will work", err)
	}
	return err
}

// checkReply compares what CreateSnapshots took with what was meant. Only the reply shows what the instance had at that moment.
func checkReply(ctx context.Context, p plan, taken []volume.Snapshot) error {
	for _, s := range taken {
		is := func(v volume.Volume) bool { return v.ID == s.Volume }
		if slices.ContainsFunc(p.detached, is) {
			return attachedMeanwhile(s.Volume, p.instance)
		} else if !slices.ContainsFunc(p.attached, is) && len(p.exclude) < maxExclusions {
			volume.Warn(ctx, volume.StraySnapshot, "volume %s had just been attached to %s, so EC2 took %s of it with the group; that snapshot is deleted again", s.Volume, p.instance, s.ID)
		}
	}
	for _, v := range p.attached {
		if !slices.ContainsFunc(taken, func(s volume.Snapshot) bool { return s.Volume == v.ID }) {
			return volume.Blocked.Because(volume.GroupInconsistent, "EC2 left volume %s out of the group, as it does if the volume has just left instance %s; "+
				"the other snapshots are deleted, and the next try takes them all again", v.ID, p.instance)
		}
	}
	return nil
}

func attachedMeanwhile(id volume.ID, to volume.InstanceID) error {
	return volume.Blocked.Because(volume.GroupInconsistent, "volume %s was attached to %s while the group was being taken, so the snapshots may not agree; "+
		"they are deleted, and the next try takes them all again", id, to)
}

// staysDetached watches the volumes from just after a cut, until reads must have shown all that happened during it.
func (g *groupTaker) staysDetached(ctx context.Context, volumes []volume.Volume, began time.Time) error {
	ended := time.Now()
	operation.WaitingFor(ctx, "waiting for EC2 to show that no volume was attached while the group was being taken")
	ids := convert(volumes, func(v volume.Volume) volume.ID { return v.ID })
	for {
		at := time.Now()
		if _, err := g.volumes.ReadAll(ctx, ids); err != nil {
			return err
		}
		// The log has what each read showed, and this process's own attaches.
		for _, id := range ids {
			if instance, ok := g.attachments.overlapping(id, began, ended); ok {
				return attachedMeanwhile(id, instance)
			}
		}
		if at.Sub(ended) >= g.lag.Allowance() {
			return nil
		}
		if err := sleep.For(ctx, time.Until(at.Add(watchEvery))); err != nil {
			return err
		}
	}
}

// verify checks a whole cut that a read has shown. A final error says that it must not be used.
func (g *groupTaker) verify(ctx context.Context, c cut) error {
	own, _ := g.cuts.Get(g.spec.Member.Name)
	if own.id != c.id {
		own = ownCut{id: c.id, snapshots: c.members}
	}
	var err error
	if i := slices.IndexFunc(c.members, func(s volume.Snapshot) bool { return s.State == volume.SnapshotFailed }); i >= 0 {
		err = volume.Blocked.Errorf("snapshot %s of %s failed in EC2 (%s); the group's snapshots are deleted, and the next try takes them all again",
			c.members[i].ID, c.members[i].Volume, c.members[i].Message)
	} else if !own.verified && len(c.members) > 1 {
		if err = g.verifyAfterwards(ctx, c); err != nil && volume.ReasonOf(err) != volume.GroupInconsistent {
			return volume.Unavailable.Errorf("%w", err)
		}
	}
	own.verified, own.discarded = err == nil, err != nil
	g.cuts.Put(g.spec.Member.Name, own, rememberFacts)
	return err
}

// verifyAfterwards is for a cut whose maker stopped before it had made sure. EC2 keeps no record of attachments that have ended,
// so it goes by those that last.
func (g *groupTaker) verifyAfterwards(ctx context.Context, c cut) error {
	started := convert(c.members, func(s volume.Snapshot) time.Time { return s.Started })
	first, last := slices.MinFunc(started, time.Time.Compare), slices.MaxFunc(started, time.Time.Compare)
	operation.WaitingFor(ctx, "waiting for EC2 to show that no volume was attached while the group was being taken")
	for _, s := range c.members {
		if s.Tags[keys.TagGroupAlone] == "" {
			continue
		}
		if _, err := g.volumes.ReadSince(ctx, s.Volume, g.clock.latest(last)); err != nil {
			return err
		}
		if instance, ok := g.attachments.overlapping(s.Volume, g.clock.earliest(first), g.clock.latest(last)); ok {
			return attachedMeanwhile(s.Volume, instance)
		}
	}
	if slices.ContainsFunc(c.members, func(s volume.Snapshot) bool { return s.Tags[keys.TagGroupAlone] != "" }) {
		return g.checkNotDiscarded(ctx, c)
	}
	return nil
}

// checkNotDiscarded makes sure that no stale read has shown a cut which its maker found inconsistent, and deleted.
func (g *groupTaker) checkNotDiscarded(ctx context.Context, c cut) error {
	operation.WaitingFor(ctx, "waiting for EC2 to show that the group's snapshots still exist")
	o, err := g.snapshotsNamed.ReadSince(ctx, g.spec.Member.Name, g.freshnessFor(ctx, "cut "+string(c.id), time.Now()))
	if err != nil {
		return err
	}
	for _, member := range c.members {
		if !slices.ContainsFunc(o.Value, func(s volume.Snapshot) bool { return s.ID == member.ID }) {
			return fmt.Errorf("snapshot %s of an earlier try has been deleted, so the next try takes the group again", member.ID)
		}
	}
	return nil
}
