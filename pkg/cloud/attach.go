package cloud

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// errAttachAgain ends one try of an attach, when the way is clear for the next, or only EC2's reply can tell more.
var errAttachAgain = errors.New("attach again")

// Attach returns the volume once it is attached to the instance. A Multi-AZ volume is then active in the instance's zone.
func (c *Cloud) Attach(ctx context.Context, r volume.AttachRequest) (volume.Volume, error) {
	j := operation.Job{Request: fmt.Sprintf("attach %v", r), Resource: string(r.Volume)}
	return operation.Run(ctx, &c.operations, j, func(ctx context.Context) (volume.Volume, error) {
		v, err := c.attachInActiveZone(ctx, r)
		if err != nil {
			return v, err
		}
		// Once an attach has succeeded, the next leader assumes that no AttachVolume is in flight.
		if err := c.waitBeforeAttached(ctx, attachVolume); err != nil {
			return v, err
		}
		if r.WaitForInitialization && v.Source != (volume.Source{}) {
			err = operation.Preemptible(ctx, func(ctx context.Context) error { return c.awaitInitialized(ctx, v) })
		}
		return v, err
	})
}

func (c *Cloud) attach(ctx context.Context, r volume.AttachRequest) (volume.Volume, error) {
	v, err := c.tryAttach(ctx, r, volume.Volume{})
	for errors.Is(err, errAttachAgain) {
		if _, err := c.activate(ctx, r, time.Time{}); err != nil {
			return v, err
		}
		v, err = c.tryAttach(ctx, r, v)
	}
	return v, err
}

// waitBeforeAttached waits for this process's unanswered requests of the action. It also waits for a former leader's,
// if the caller says that one has worked on this attachment. If the caller cannot tell, the next detach waits instead.
func (c *Cloud) waitBeforeAttached(ctx context.Context, a *action) error {
	if _, known := handover.UntouchedAt(ctx); known {
		return waitForInFlight(ctx, c.inFlightUntil(ctx, a))
	}
	return waitForInFlight(ctx, c.ownInFlightUntil(ctx, a))
}

// tryAttach sends one attach and follows it. last is the volume as the try before saw it.
func (c *Cloud) tryAttach(ctx context.Context, r volume.AttachRequest, last volume.Volume) (volume.Volume, error) {
	key := attachmentKey{r.Volume, r.Instance}
	if err := c.waitBeforeAttached(ctx, detachVolume); err != nil {
		return last, err
	}
	if err := c.backOffAfterStuck(ctx, key); err != nil {
		return last, err
	}
	before := c.attachments.get(key)
	err := c.sendAttach(ctx, key)
	w := &attachWatch{Cloud: c, request: r, refusal: err, answered: time.Now()}
	switch {
	case err == nil && c.isOwn(before) && before.attaching() && !before.missed.IsZero():
		// EC2 accepts a second attach only if the first has ended, so no stale read can be the reason.
		if before.sent.Before(operation.Began(ctx)) {
			w.earlierVanished = true
		} else {
			return last, attachVanished(r, last)
		}
	case err == nil:
	case hasCode(err, codeVolumeInUse):
		if c.isOwn(before) && before.attaching() {
			c.attachments.stillExists(key)
		}
	case !wasRefused(err) || volume.KindOf(err) == volume.NotFound || volume.KindOf(err) == volume.Denied:
		return last, err
	}

	v, err := w.wait(ctx)
	if volume.ReasonOf(err) == volume.AttachStuck {
		volume.NoticeOf(err).Send(ctx)
		return v, c.undoStuckAttach(ctx, key)
	}
	return v, err
}

// isOwn reports whether this process made the attachment, and no other can have worked on it since.
func (c *Cloud) isOwn(k knownAttachment) bool { return k.exists() && !k.sent.Before(c.tookOver()) }

func attachVanished(r volume.AttachRequest, v volume.Volume) error {
	if v.Encrypted {
		return volume.Unavailable.Because(volume.KMSKeyUnusable,
			"EC2 accepted attaching %s and then gave up, as it does when it cannot use %s: %s", r.Volume, keyOf(v), kmsAdvice)
	}
	return volume.Unavailable.Errorf("the attachment of %s to %s vanished before it was complete", r.Volume, r.Instance)
}

func (c *Cloud) sendAttach(ctx context.Context, key attachmentKey) error {
	for {
		slot, err := c.reserveDevice(ctx, key)
		if err != nil {
			return err
		}
		operation.WaitingFor(ctx, "waiting for EC2 to accept attaching %s to %s", key.volume, key.instance)
		sent := time.Now()
		out, err := call(ctx, c, attachVolume, c.ec2.AttachVolume, &ec2.AttachVolumeInput{
			VolumeId: new(string(key.volume)), InstanceId: new(string(key.instance)), Device: &slot.name, EbsCardIndex: optional(slot.card),
		})
		switch {
		case err == nil:
			c.attachments.attachAccepted(key, volume.Attachment{Device: slot.name, Since: aws.ToTime(out.AttachTime)}, sent)
		case deviceNameTaken(err):
			c.devices.quarantine(key.instance, slot.name)
			continue
		case volume.ReasonOf(err) == volume.InstanceFull:
			// Another driver may have filled this EBS card, and left room on the next.
			c.devices.reread(key.instance)
		}
		if err != nil && !slot.reused && c.ownInFlightUntil(ctx, attachVolume).Before(sent) {
			c.devices.unreserve(key.instance, slot.name)
		}
		return err
	}
}

// attachWatch interprets the reads that follow EC2's answer to an attach.
type attachWatch struct {
	*Cloud
	request  volume.AttachRequest
	refusal  error // nil if EC2 accepted
	answered time.Time
	// earlierVanished is set if the attachment of an earlier call is known to have come undone.
	earlierVanished bool

	when *poll.Confirmation
	// sawInUse is set once a read has shown the reason for a refusal.
	sawInUse bool
}

func (w *attachWatch) key() attachmentKey { return attachmentKey{w.request.Volume, w.request.Instance} }

func (w *attachWatch) wait(ctx context.Context) (v volume.Volume, err error) {
	operation.WaitingFor(ctx, "waiting for EC2 to attach %s to %s", w.request.Volume, w.request.Instance)
	watch := func(ctx context.Context, when poll.Schedule) (o poll.Observation[volume.Volume], outcome error) {
		o, err := w.volumes.Watch(ctx, w.request.Volume, when, func(o poll.Observation[volume.Volume]) (done bool) {
			done, outcome = w.observe(ctx, o)
			return done
		})
		return o, cmp.Or(err, outcome)
	}
	if w.refusal != nil {
		w.when = w.volumes.Confirmation(w.freshnessFor(ctx, "refused "+string(codeOf(w.refusal)), w.answered), poll.Soon(0))
		// It may be waiting for a detach elsewhere.
		err = operation.Preemptible(ctx, func(ctx context.Context) error {
			o, err := watch(ctx, w.when)
			v = o.Value
			return err
		})
		return v, err
	}
	w.when = w.volumes.Confirmation(w.answered, nil)
	expected := w.expectMove(&w.attaching, attachVolume, w.key().volume)
	o, err := watch(ctx, expected)
	if err == nil {
		expected.Met(o.At)
	}
	return o.Value, err
}

func (w *attachWatch) observe(ctx context.Context, o poll.Observation[volume.Volume]) (done bool, err error) {
	r, v := w.request, o.Value
	a, here := v.AttachmentTo(r.Instance)
	fresh := o.FreshAsOf(w.when.Since)
	w.when.Idle = false
	if w.earlierVanished && o.Found {
		w.earlierVanished = false
		operation.WarnOfRefusal(ctx, attachVanished(r, v))
	}
	switch {
	case gone(v) || (!o.Found && w.existence.missProves(ctx, string(r.Volume), o.At)):
		return true, operation.MarkNotApplied(ctx, noSuchVolume(r.Volume))
	case w.refusal != nil && !here && !refusedForVolumeState(w.refusal):
		return true, w.refusal
	}

	if here || w.refusal == nil {
		o.Value = w.withoutAbandoned(v, r.Instance)
	}
	others := len(o.Value.Attachments) > 1 || (len(o.Value.Attachments) == 1 && !here)
	if others && (!r.Shared || !v.MultiAttach) && (w.refusal != nil || here || fresh) {
		w.sawInUse = true
		err := w.checkHolders(ctx, o, r.Instance, "it can be attached to "+string(r.Instance)+" once it is detached there")
		return err != nil, err
	}
	known := w.attachments.get(w.key())
	switch {
	case a.State == volume.Attached:
		// Unless it is the one that this process made, it may be an earlier attachment, which has ended since.
		w.when.Idle = true
		if inFlightUntil := w.inFlightUntil(ctx, detachVolume); !w.isOwn(known) && w.tookOver().Sub(known.startedBy) >= stuckAfter-time.Second {
			// It is old enough for a former leader to have taken it for stuck, and sent a detach.
			w.when.Since = later(w.when.Since, inFlightUntil)
		}
		return o.FreshAsOf(w.when.Since) || (w.isRecentAndOwn(known) && known.is(a)), nil
	case a.State == volume.Attaching && w.isStuck(ctx, known, o):
		return true, volume.Unavailable.Because(volume.AttachStuck,
			"%s has been attaching to %s as %s for over %v; it is detached, and tried under another name", v.ID, a.Instance, a.Device, stuckAfter)
	case a.State == volume.Attaching:
	case here:
		w.sawInUse = true
		operation.SetWaitReason(ctx, stillDetaching(v.ID, a))
	case w.refusal == nil || (w.isOwn(known) && known.attaching()):
		// Either reads lag or the attachment has come undone. Another attach tells which.
		return !o.At.Before(w.answered.Add(w.lag.Allowance())), errAttachAgain
	case usable(v) != nil:
		return true, usable(v)
	case v.State == volume.Creating:
		w.sawInUse = true
	case o.Found && w.sawInUse:
		return true, errAttachAgain
	case o.Found && fresh:
		// No read explains the refusal. The next try may, and if it fares the same the caller should hear EC2's words.
		return true, volume.Unavailable.Errorf("%w, though it shows %s as free", w.refusal, v.ID)
	}
	return false, nil
}

// isRecentAndOwn reports whether an attachment needs no fresh read to be believed: this process made it, and saw it complete a moment ago.
func (w *attachWatch) isRecentAndOwn(k knownAttachment) bool {
	return (w.refusal == nil || (hasCode(w.refusal, codeVolumeInUse) && w.isOwn(k))) && time.Since(k.attachedBy) < w.lag.Floor()
}

// stuckAfter is how long an attachment may stay in attaching before it is undone.
const stuckAfter = 90 * time.Second

// isStuck reports whether an attachment that a read shows as attaching will never be complete, and was never reported as attached.
// This process knows that of its own. Another may have reported one that it made, which a read can hide for as long as it lags.
func (c *Cloud) isStuck(ctx context.Context, k knownAttachment, o poll.Observation[volume.Volume]) bool {
	if !k.attaching() {
		return false
	}
	trusted := c.isOwn(k) || o.At.Sub(c.waitBegan(ctx, "attaching", o.At)) >= c.lag.WorstCase()
	return trusted && o.FreshAsOf(k.startedBy.Add(stuckAfter))
}

func (c *Cloud) undoStuckAttach(ctx context.Context, key attachmentKey) error {
	c.devices.markHeldByGuest(key.instance, c.attachments.get(key).device)
	c.wasStuck.Put(key, struct{}{}, 2*stuckAfter)
	if err := (&detachWatch{Cloud: c, key: key, oneAtATime: true}).run(ctx); err != nil {
		return err
	}
	return errAttachAgain
}

// backOffAfterStuck delays the retry of a stuck attach while others to the instance are unfinished. Beyond the
// instance's limit attaches can stick, and they would keep each other out for ever if each came back at once.
func (c *Cloud) backOffAfterStuck(ctx context.Context, key attachmentKey) error {
	wasStuck := func() bool {
		_, ok := c.wasStuck.Get(key)
		return ok
	}
	if !wasStuck() {
		return nil
	}
	operation.SetWaitReason(ctx, volume.Unavailable.Because(volume.AttachStuck,
		"the attach of %s was stuck, and waits until others to %s have ended; if this recurs, the instance is full: raise --reserved-volume-attachments", key.volume, key.instance))
	_, err := c.instances.Watch(ctx, key.instance, poll.Soon(0), func(o poll.Observation[instance]) bool {
		return !wasStuck() || !slices.ContainsFunc(o.Value.inTransition, func(id volume.ID) bool { return id != key.volume })
	})
	return err
}
