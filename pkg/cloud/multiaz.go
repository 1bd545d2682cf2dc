package cloud

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	codeZoneMismatch code = "InvalidVolume.ZoneMismatch"

	// failoverTakes is allowed for a failover that may or may not have begun. AWS claims 10 s, and no read shows one under way.
	failoverTakes = 15 * time.Second
	// failoverGivenUp is how long one that EC2 accepted is waited for.
	failoverGivenUp = 2 * time.Minute
	// askAgainAfterRefusal is the pause before a refused failover is sent again.
	askAgainAfterRefusal = 5 * time.Second
)

// lastFailover is the latest failover of a volume that this process sent, and that EC2 did not certainly refuse.
type lastFailover struct {
	target   string
	answered time.Time
	accepted bool
	// complete is set once a publish in the target zone has succeeded.
	complete bool
	// overBy is when it is complete or has come to nothing.
	overBy time.Time
}

// attachInActiveZone attaches the volume, after a failover if the instance is in its standby zone. Reads can be stale, so
// the zone is checked again in the read that shows the attachment: that one is at least as new as the attachment.
func (c *Cloud) attachInActiveZone(ctx context.Context, r volume.AttachRequest) (volume.Volume, error) {
	for doubted := (time.Time{}); ; doubted = time.Now() {
		zone, err := c.activate(ctx, r, doubted)
		if err != nil {
			return volume.Volume{}, err
		}
		v, err := c.attach(ctx, r)
		if hasCode(err, codeZoneMismatch) {
			if o, _ := c.find(ctx, r.Volume, poll.Soon(0)); o.Value.MultiAZ() {
				continue
			}
		}
		if err != nil || !v.MultiAZ() {
			return v, err
		}
		if a, _ := v.AttachmentTo(r.Instance); cmp.Or(a.Zone, zone) == v.Zone {
			if last, _ := c.failovers.Get(v.ID); last.target == v.Zone {
				last.complete = true
				c.failovers.Put(v.ID, last, rememberFacts)
			}
			return v, nil
		}
	}
}

// activate returns once the instance's zone is the active one of a Multi-AZ volume, and no other instance is in the way.
// It returns that zone, or "" if it had nothing to do. doubted is when EC2 last contradicted such a read.
func (c *Cloud) activate(ctx context.Context, r volume.AttachRequest, doubted time.Time) (zone string, err error) {
	if multi, err := c.isMultiAZ(ctx, r.Volume); !multi {
		return "", err
	}
	if zone, err = c.zoneOf(ctx, r.Instance); zone == "" {
		return "", err // AttachVolume will say what is wrong with the instance
	}
	m := &zoneMove{Cloud: c, request: r, zone: zone, doubted: doubted, first: poll.Soon(0)}
	for {
		v, err := m.wait(ctx)
		if err != nil || !v.MultiAZ() || gone(v) || v.Zone == zone {
			return zone, err
		}
		if err := m.failOver(ctx, v.Zone); err != nil {
			return zone, err
		}
	}
}

// isMultiAZ reads the volume unless this process has seen it lately. One that is too new to show has had no
// attachment that this process does not know of, so it can be attached first and looked at afterwards.
func (c *Cloud) isMultiAZ(ctx context.Context, id volume.ID) (bool, error) {
	if multi, known := c.multiAZ.Get(id); known {
		return multi, nil
	}
	operation.WaitingFor(ctx, "waiting for EC2 to show volume %s", id)
	o, err := c.volumes.Watch(ctx, id, c.volumes.Confirmation(c.tookOver(), c.beforeQueueing(attachVolume)), func(o poll.Observation[volume.Volume]) bool {
		return o.Found || o.FreshAsOf(c.tookOver())
	})
	return o.Value.MultiAZ(), err
}

func (c *Cloud) checkInstance(id volume.InstanceID, o *poll.Observation[instance]) {
	if o.Found {
		c.instanceZones.Put(id, o.Value.Zone, 24*time.Hour)
	}
}

// zoneOf returns "" for an instance that EC2 does not know.
func (c *Cloud) zoneOf(ctx context.Context, id volume.InstanceID) (string, error) {
	if zone, known := c.instanceZones.Get(id); known {
		return zone, nil
	}
	operation.WaitingFor(ctx, "waiting for EC2 to show instance %s", id)
	since := c.freshnessFor(ctx, "instance", operation.Began(ctx))
	o, err := c.instances.Watch(ctx, id, c.instances.Confirmation(since, poll.Soon(0)), func(o poll.Observation[instance]) bool {
		return o.Found || o.FreshAsOf(since)
	})
	if o.Found {
		c.devices.update(id, o.Value, c.cardsOf(ctx, o.Value.Type)) // which saves the attach a read
	}
	return o.Value.Zone, err
}

// zoneMove brings a Multi-AZ volume to the zone of one instance.
type zoneMove struct {
	*Cloud
	request volume.AttachRequest
	zone    string
	doubted time.Time

	// first is the schedule of the next wait.
	first poll.Schedule
	when  *poll.Confirmation
	// refusal is why EC2 turned the last failover down. It has done so since refusedSince.
	refusal                 error
	refusedSince, refusedAt time.Time
	standby                 volume.Replication
}

// wait returns the volume when it is in the right zone, when a failover is due, or when it is not there to move.
func (m *zoneMove) wait(ctx context.Context) (v volume.Volume, err error) {
	m.when = m.volumes.Confirmation(time.Time{}, m.first)
	err = operation.Preemptible(ctx, func(ctx context.Context) (outcome error) {
		o, err := m.volumes.Watch(ctx, m.request.Volume, m.when, func(o poll.Observation[volume.Volume]) (done bool) {
			done, outcome = m.observe(ctx, o)
			return done
		})
		if expected, ok := m.first.(*poll.Expectation); ok && err == nil && o.Value.Zone == m.zone {
			expected.Met(o.At)
		}
		v = o.Value
		return cmp.Or(err, outcome)
	})
	return v, err
}

// freshAsOf is o.FreshAsOf, and has a read made when one can be.
func (m *zoneMove) freshAsOf(o poll.Observation[volume.Volume], t time.Time) bool {
	m.when.Since = t
	return o.FreshAsOf(t)
}

func (m *zoneMove) observe(ctx context.Context, o poll.Observation[volume.Volume]) (done bool, err error) {
	r, v := m.request, o.Value
	switch {
	case !o.Found:
		return m.existence.missProves(ctx, string(r.Volume), o.At), nil
	case gone(v) || !v.MultiAZ():
		return true, nil
	case m.zone != v.Zone && m.zone != v.Standby.Zone:
		mismatch := volume.Blocked.Because(volume.ZoneMismatch, "volume %s is active in %s with its standby in %s, and instance %s is in %s: "+
			"run the pod in one of the two; if the standby was moved, move it back, or replace the PersistentVolume with one whose nodeAffinity names them",
			v.ID, v.Zone, v.Standby.Zone, r.Instance, m.zone)
		operation.WarnOfRefusal(ctx, mismatch)
		return m.freshAsOf(o, m.freshnessFor(ctx, "zones", operation.Began(ctx))), mismatch
	}
	obstacles := o
	obstacles.Value.Attachments = slices.DeleteFunc(slices.Clone(v.Attachments), func(a volume.Attachment) bool { return m.mayStay(v, a) })
	if len(obstacles.Value.Attachments) > 0 {
		err := m.checkHolders(ctx, obstacles, r.Instance, "it can be attached to "+string(r.Instance)+" in "+m.zone+" once it is detached there")
		return err != nil, err
	}
	// A failover would let a mount from before the zone was lost write again, over all that was written since.
	if a, _ := v.AttachmentTo(r.Instance); v.Zone != m.zone && (a.State == volume.Detaching || a.State == volume.Busy) {
		operation.SetWaitReason(ctx, stillDetaching(v.ID, a))
		return false, nil
	}
	if !m.showsAllAttachments(ctx, o) || !m.oppositeFailoverIsOver(ctx, o) {
		operation.WaitingFor(ctx, "waiting to learn whether an earlier request for %s reached EC2", r.Volume)
		return false, nil
	}

	last, _ := m.failovers.Get(r.Volume)
	ours := last.target == m.zone && last.accepted && last.answered.After(m.tookOver())
	switch {
	case v.Zone == m.zone && ours:
		return m.freshAsOf(o, m.doubted), nil
	case v.Zone == m.zone:
		operation.WaitingFor(ctx, "waiting to learn whether a failover of %s is under way", r.Volume)
		return m.freshAsOf(o, later(m.doubted, m.inheritedUntil(failoverTakes))), nil
	case ours && !last.complete && !o.FreshAsOf(last.overBy):
		operation.WaitingFor(ctx, "waiting for EC2 to fail %s over from %s to %s", r.Volume, v.Zone, m.zone)
		return false, nil
	case m.refusal != nil:
		m.explainRefusal(ctx, o)
	}
	return time.Since(m.refusedAt) >= askAgainAfterRefusal, nil
}

// mayStay reports whether the attachment is no obstacle. Nothing says that a failover fences the old writer,
// so one in the other zone is, unless a person has said that its instance is out of service.
func (m *zoneMove) mayStay(v volume.Volume, a volume.Attachment) bool {
	switch {
	case a.Instance == m.request.Instance:
		return true
	case a.Zone == m.zone:
		return m.request.Shared && v.MultiAttach
	}
	return m.isAbandoned(v, a, m.zone)
}

// inheritedUntil returns until when a former leader's requests for the volume can have an effect, if each lasts so long.
// It is zero if the volume is newer, or was still attached after the takeover: nothing else is sent for it meanwhile.
func (m *zoneMove) inheritedUntil(lasts time.Duration) time.Time {
	tookOver := m.tookOver()
	if m.existence.get(string(m.request.Volume)).createdAfter.After(tookOver) || m.attachments.releasedSince(m.request.Volume, tookOver) {
		return time.Time{}
	}
	return tookOver.Add(m.inFlight.window + lasts)
}

// showsAllAttachments reports whether the read is too new to have missed an attach to another instance.
func (m *zoneMove) showsAllAttachments(ctx context.Context, o poll.Observation[volume.Volume]) bool {
	id := m.request.Volume
	unshown := m.attachments.lastUnshown(id, m.request.Instance, o.Value)
	if unshown.After(m.tookOver()) {
		// No other leader can have ended that one, so a sudden lag is the likelier cause. A failover cannot be taken back.
		unshown = unshown.Add(m.lag.WorstCase() - m.lag.Allowance())
	}
	since := later(m.inheritedUntil(0), unshown)
	if until := m.ownInFlightUntil(ctx, attachVolume); !m.attachments.releasedSince(id, until) {
		since = later(since, until)
	}
	isNew := m.existence.get(string(id)).createdAfter.After(m.tookOver())
	return m.freshAsOf(o, since) && (isNew || time.Since(m.tookOver()) >= m.inFlight.window)
}

// oppositeFailoverIsOver reports whether a failover out of this zone, for a pod that has gone since, can no longer take the volume away.
func (m *zoneMove) oppositeFailoverIsOver(ctx context.Context, o poll.Observation[volume.Volume]) bool {
	last, sent := m.failovers.Get(m.request.Volume)
	switch {
	case !sent || last.target == m.zone:
		return true
	case time.Now().Before(m.ownInFlightUntil(ctx, failoverVolumes)):
		return false
	case last.complete:
		return true
	case o.Value.Zone == last.target:
		return m.freshAsOf(o, last.answered)
	}
	return m.freshAsOf(o, last.overBy)
}

// failOver names as the source the volume's other zone, whatever reads say later. So a repeat is refused, and cannot swap the zones back.
func (m *zoneMove) failOver(ctx context.Context, source string) error {
	id := m.request.Volume
	if m.refusal == nil {
		operation.WaitingFor(ctx, "waiting for EC2 to accept a failover of %s from %s to %s", id, source, m.zone)
	}
	sent := time.Now()
	_, err := call(ctx, m.Cloud, failoverVolumes, m.ec2.FailoverVolumes, &ec2.FailoverVolumesInput{VolumeId: new(string(id)), SourceActiveAvailabilityZone: &source})
	now := time.Now()
	m.first, m.refusal = poll.Soon(0), nil
	switch inFlightUntil := m.ownInFlightUntil(ctx, failoverVolumes); {
	case err == nil:
		m.failovers.Put(id, lastFailover{target: m.zone, answered: now, accepted: true, overBy: now.Add(failoverGivenUp)}, rememberFacts)
		m.log.Info("failing a volume over", "volume", id, "from", source, "to", m.zone)
		m.first = m.expectMove(&m.failingOver, failoverVolumes, id)
		return nil
	case inFlightUntil.After(sent):
		m.failovers.Put(id, lastFailover{target: m.zone, answered: now, overBy: inFlightUntil.Add(failoverTakes)}, rememberFacts)
	}
	if kind := volume.KindOf(err); !wasRefused(err) || kind == volume.Denied || kind == volume.NotFound {
		return err
	}
	m.refusal, m.refusedSince, m.refusedAt = err, earlier(m.refusedSince, now), now
	reading, cancel := context.WithTimeout(ctx, askAgainAfterRefusal)
	defer cancel()
	statuses, _ := m.Statuses(reading, []volume.ID{id}) // it only adds to the message
	m.standby = statuses[id].Replication
	return nil
}

// explainRefusal sets the wait reason. EC2's codes for a standby that is not ready, and for a failover that is done
// or under way, are not documented. So the standby is blamed only on its status, or when the refusal has lasted.
func (m *zoneMove) explainRefusal(ctx context.Context, o poll.Observation[volume.Volume]) {
	if m.standby.Readiness != volume.FailoverNotReady && !o.FreshAsOf(m.refusedSince.Add(failoverTakes)) {
		operation.SetWaitReason(ctx, volume.Unavailable.Errorf("%w; waiting to learn whether one is already under way", m.refusal))
		return
	}
	state := string(m.standby.State)
	if m.standby.State == volume.CatchingUp {
		state = fmt.Sprintf("%s at %d%%", state, m.standby.CatchUpPercent)
	}
	operation.WarnOfRefusal(ctx, volume.Unavailable.Because(volume.StandbyNotReady,
		"volume %s cannot fail over to %s, where its replica is %s: %w; this goes on by itself once the replica is ready, or you can run the pod in %s",
		m.request.Volume, m.zone, cmp.Or(state, "in an unknown state"), m.refusal, o.Value.Zone))
}
