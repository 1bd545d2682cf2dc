package cloud

import (
	"context"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// Detach returns once the instance does not have the volume. See SetOutOfService for the one exception.
func (c *Cloud) Detach(ctx context.Context, id volume.ID, from volume.InstanceID) error {
	j := operation.Job{Request: "detach " + string(from), Resource: string(id), Urgent: true}
	return operation.Do(ctx, &c.operations, j, func(ctx context.Context) error { return c.detachOrAbandon(ctx, attachmentKey{id, from}) })
}

// DetachAll returns once no instance has the volume.
func (c *Cloud) DetachAll(ctx context.Context, id volume.ID) error {
	return operation.Do(ctx, &c.operations, operation.Job{Request: "detach", Resource: string(id), Urgent: true}, func(ctx context.Context) error {
		operation.WaitingFor(ctx, "waiting for EC2 to show where %s is attached", id)
		o, err := c.volumes.ReadSince(ctx, id, later(c.freshnessFor(ctx, "list", time.Now()), c.inFlightUntil(ctx, attachVolume)))
		for _, a := range o.Value.Attachments {
			if err := c.detach(ctx, attachmentKey{id, a.Instance}); err != nil {
				return err
			}
		}
		return err
	})
}

// detach cannot go by a read that shows no attachment alone: it may be from before the attach. So either the read
// must be too new for that, or a further DetachVolume must find nothing to detach. Nor does it answer while an earlier
// request may be in flight: an attach would undo it, and a detach would take the volume from its next user.
func (c *Cloud) detach(ctx context.Context, key attachmentKey) error {
	return (&detachWatch{Cloud: c, key: key}).run(ctx)
}

func (w *detachWatch) run(ctx context.Context) error {
	for c, key := w.Cloud, w.key; ; {
		sent := time.Now()
		w.send(ctx)
		nothingInFlight := !sent.Before(c.attachmentInFlightUntil(ctx, key))
		switch err := w.refusal; {
		case hasCode(err, codeNoVolume, codeMalformedVolume), provesDetached(err) && w.seenFree && nothingInFlight:
			return c.detached(key)
		case err != nil && (!wasRefused(err) || volume.ReasonOf(err) == volume.BadCredentials):
			return err
		}

		o, err := w.wait(ctx)
		if err != nil {
			return err
		}
		// The read may have shown that the volume is too new for a former leader to have known it.
		inFlightUntil := c.attachmentInFlightUntil(ctx, key)
		switch {
		case w.overdue && w.force:
			return errDetachOverdue
		case w.overdue:
			w.force = true
		case w.free && (gone(o.Value) || (w.readProves(o) && !sent.Before(inFlightUntil))):
			return c.detached(key)
		case w.free:
			w.seenFree = true
			if err := waitForInFlight(ctx, inFlightUntil); err != nil {
				return err
			}
		case volume.KindOf(w.refusal) == volume.NotFound:
			// To the caller, NotFound would mean that there is nothing to detach.
			return volume.Unavailable.Errorf("%w, yet it still shows %s as attached there", w.refusal, key.volume)
		case w.refusal != nil && !hasCode(w.refusal, codeWrongState, codeNoAttachment):
			return w.refusal
		}
	}
}

func (c *Cloud) detached(key attachmentKey) error {
	// A delete that follows at once need not read first.
	c.justDetached.Put(key.volume, struct{}{}, time.Minute)
	c.attachments.release(key)
	c.devices.release(key)
	c.metrics.detaches.done(key)
	return nil
}

// detachWatch sends a detach, and interprets the reads that follow EC2's answer.
type detachWatch struct {
	*Cloud
	key attachmentKey
	// force is set if EC2 will not otherwise undo an attach that is stuck, since nothing has used such a volume,
	// or if a person has said that the instance is out of service.
	force bool
	// overdue is set when the detach of a Multi-AZ volume from such an instance has had its time, counted from outOfServiceSince.
	overdue           bool
	outOfServiceSince time.Time
	// oneAtATime keeps a detach from being repeated while it may be in flight. It is for undoing a stuck attach:
	// the next leader knows nothing of that, and would attach the volume again in time for the late one to take it.
	oneAtATime bool
	// seenFree is set once a read has shown no attachment.
	seenFree bool
	// pause is how long to wait before asking EC2 again, once its reply has contradicted such a read.
	pause time.Duration

	// These are about the last request.
	refusal  error // nil if EC2 accepted
	answered time.Time
	// freshAsOf is the freshness that a read needs for its showing no attachment to count.
	freshAsOf          time.Time
	free, sawAttaching bool
}

func (w *detachWatch) send(ctx context.Context) {
	operation.WaitingFor(ctx, "waiting for EC2 to detach %s from %s", w.key.volume, w.key.instance)
	sent := time.Now()
	var out *ec2.DetachVolumeOutput
	attempt := func(ctx context.Context) (err error) {
		out, err = w.ec2.DetachVolume(ctx, &ec2.DetachVolumeInput{
			VolumeId: new(string(w.key.volume)), InstanceId: new(string(w.key.instance)), Force: optional(w.force),
		})
		return err
	}
	var err error
	if w.oneAtATime {
		err = w.Cloud.send(ctx, detachVolume, w.pacer.Ticket(detachVolume.Action), nil, attempt)
	} else {
		err = w.retry(ctx, detachVolume, attempt)
	}
	w.refusal, w.answered, w.free, w.sawAttaching, w.overdue = err, time.Now(), false, false, false
	switch {
	case err == nil:
		w.attachments.detachAccepted(w.key, volume.Attachment{Device: aws.ToString(out.Device), State: volume.AttachmentState(out.State), Since: aws.ToTime(out.AttachTime)})
		w.freshAsOf = w.attachments.get(w.key).startedBy
		if w.force {
			w.devices.markHeldByGuest(w.key.instance, aws.ToString(out.Device))
		}
	case provesDetached(err):
		w.attachments.ended(w.key, sent)
		w.freshAsOf = time.Time{}
	default:
		w.freshAsOf = w.freshnessFor(ctx, "refused "+string(codeOf(err)), w.answered)
	}
}

// provesAttached reports whether EC2's last reply showed that the instance still had the volume.
func (w *detachWatch) provesAttached() bool {
	return w.refusal == nil || refusedInTransition(w.refusal)
}

// readProves reports whether a read that shows no attachment will do, or EC2 is better asked again.
func (w *detachWatch) readProves(o poll.Observation[volume.Volume]) bool {
	if !w.provesAttached() {
		return o.FreshAsOf(w.freshAsOf)
	}
	// One more call is worth saving only while calls are scarce and reads give no cause for concern.
	saveACall := !w.pacer.HasSpare(detachVolume.Action) && w.lag.Measured() <= w.lag.Floor()/2 && !w.seenFree
	return w.refusal == nil && o.Found && o.FreshAsOf(w.freshAsOf) && (saveACall || o.At.Sub(w.freshAsOf) >= w.lag.WorstCase())
}

func (w *detachWatch) wait(ctx context.Context) (poll.Observation[volume.Volume], error) {
	var expected *poll.Expectation
	var when poll.Schedule = w.volumes.Confirmation(w.freshAsOf, poll.Soon(0))
	switch {
	case w.provesAttached() && w.seenFree:
		w.pause = min(max(2*w.pause, 500*time.Millisecond), 5*time.Second)
		when = poll.Soon(w.pause)
	case w.refusal == nil:
		expected = w.expectMove(&w.detaching, detachVolume, w.key.volume)
		when = expected
	}
	o, err := w.volumes.Watch(ctx, w.key.volume, when, func(o poll.Observation[volume.Volume]) bool { return w.observe(ctx, o) })
	if err == nil && w.free && expected != nil {
		expected.Met(o.At)
	}
	return o, err
}

// observe reports whether the read ends the wait: by showing the volume free, or that the detach must be sent again.
func (w *detachWatch) observe(ctx context.Context, o poll.Observation[volume.Volume]) bool {
	v, waited := o.Value, o.At.Sub(w.answered)
	a, here := v.AttachmentTo(w.key.instance)
	if w.free = !here && (v.State != volume.InUse || len(v.Attachments) > 0); w.free {
		if w.provesAttached() {
			return gone(v) || waited >= w.pause
		}
		return gone(v) || o.FreshAsOf(w.freshAsOf)
	}
	if !here {
		return waited >= w.lag.Floor()
	}
	w.metrics.detaches.saw(w.key, a.State)
	operation.SetWaitReason(ctx, stillDetaching(v.ID, a))
	switch w.overdue = w.isOverdue(v); {
	case w.overdue:
		return true
	case volume.KindOf(w.refusal) == volume.Denied && a.State == volume.Attached:
		return true
	case (a.State == volume.Detaching || a.State == volume.Busy) && !o.Outdated && !provesDetached(w.refusal):
		return false
	case a.State == volume.Attaching && hasCode(w.refusal, codeWrongState) && !provesDetached(w.refusal) && w.mustForce(ctx, o):
		w.force = true
		return true
	case a.State == volume.Attaching:
		w.sawAttaching = true
	case w.sawAttaching && hasCode(w.refusal, codeWrongState):
		return true
	}
	// Asking again does no harm, and the reply is never stale.
	return waited >= w.lag.Floor()
}

// mustForce reports whether the attachment is stuck in attaching. EC2's refusal can show that where a read cannot.
func (w *detachWatch) mustForce(ctx context.Context, o poll.Observation[volume.Volume]) bool {
	known := w.attachments.get(w.key)
	return w.isStuck(ctx, known, o) || (refusedWhileAttaching(w.refusal) && known.attaching() && w.answered.Sub(known.startedBy) >= stuckAfter)
}
