package cloud

import (
	"context"
	"slices"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// outOfServiceGrace is how long a detach from an instance that is out of service gets, and then a forced one.
const outOfServiceGrace = 5 * time.Second

var errDetachOverdue = volume.Unavailable.Errorf("the detach does not end")

// SetOutOfService gives the Cloud a way to ask whether a person has said that an instance will not write again.
//
// In a zone that is lost, a detach may never end. For a Multi-AZ volume on such an instance, Detach then forces it,
// and returns without waiting for the end. Attach fails the volume over to its other zone in spite of that attachment.
func (c *Cloud) SetOutOfService(isOutOfService func(volume.InstanceID) bool) {
	c.outOfService.Store(&isOutOfService)
}

func (c *Cloud) isOutOfService(id volume.InstanceID) bool {
	ask := c.outOfService.Load()
	return ask != nil && (*ask)(id)
}

func (c *Cloud) detachOrAbandon(ctx context.Context, key attachmentKey) error {
	err := c.detach(ctx, key)
	if volume.KindOf(err) != volume.Unavailable || ctx.Err() != nil {
		return err
	}
	if multi, known := c.multiAZ.Get(key.volume); (known && !multi) || !c.isOutOfService(key.instance) {
		return err
	}
	if o, _ := c.find(ctx, key.volume, poll.Soon(0)); !o.Value.MultiAZ() {
		return err
	}
	// A detach that arrives late could take the volume from the next pod on that node.
	if err := waitForInFlight(ctx, c.attachmentInFlightUntil(ctx, key)); err != nil {
		return err
	}
	volume.Warn(ctx, volume.AttachmentAbandoned, "EC2 has not detached %s from %s (%v). Its node is out of service, so the volume may now be used in its other zone",
		key.volume, key.instance, err)
	c.metrics.detaches.done(key)
	return nil
}

func (w *detachWatch) isOverdue(v volume.Volume) bool {
	// Undoing a stuck attach must end, since the same attach follows.
	if !v.MultiAZ() || w.oneAtATime || !w.isOutOfService(w.key.instance) {
		w.outOfServiceSince = time.Time{}
		return false
	}
	w.outOfServiceSince = earlier(w.outOfServiceSince, time.Now())
	if w.force {
		return time.Since(w.outOfServiceSince) >= 2*outOfServiceGrace
	}
	return time.Since(w.outOfServiceSince) >= outOfServiceGrace
}

// isAbandoned reports whether an attachment in another zone than the user's is no obstacle. That takes a person's word,
// unless the volume has left already and only the detach remains: the Node that bore the word may be deleted by then.
func (c *Cloud) isAbandoned(v volume.Volume, a volume.Attachment, userZone string) bool {
	if a.Zone == "" || a.Zone == userZone {
		return false
	}
	return v.Zone == userZone && a.State == volume.Detaching || c.isOutOfService(a.Instance)
}

// withoutAbandoned leaves out the attachments that are no obstacle to the user.
func (c *Cloud) withoutAbandoned(v volume.Volume, user volume.InstanceID) volume.Volume {
	if zone, _ := c.instanceZones.Get(user); v.MultiAZ() && zone != "" {
		v.Attachments = slices.DeleteFunc(slices.Clone(v.Attachments), func(a volume.Attachment) bool { return c.isAbandoned(v, a, zone) })
	}
	return v
}
