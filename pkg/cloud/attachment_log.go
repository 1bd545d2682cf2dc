package cloud

import (
	"maps"
	"slices"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/lag"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/cloud/internal/ttlcache"
	"github.com/cleat/cleat/pkg/volume"
)

// attachmentKey is a volume on an instance.
type attachmentKey struct {
	volume   volume.ID
	instance volume.InstanceID
}

// attachmentLog keeps the latest attachment of a volume to each instance. An attachment only moves forward, so
// a read that shows an earlier state is stale, and says by how much.
type attachmentLog struct {
	lag   *lag.Estimator
	clock *ec2Clock
	// The inner maps are replaced and never changed.
	known ttlcache.Cache[volume.ID, map[volume.InstanceID]knownAttachment]
}

// knownAttachment has the furthest that an attachment is known to have come.
type knownAttachment struct {
	device string
	since  time.Time // on EC2's clock
	// The times, on our clock, by which it had reached each state. They are zero for a state that it is not known to have reached.
	startedBy, attachedBy, detachingBy, endedBy time.Time
	// sent is when this process asked for it. It is zero if another did, or if the reply was lost.
	sent time.Time
	// These are the last reads that did not show it, and that did not show its detach. EC2 can undo either, so they
	// count as stale only once a later reply or read shows that it has not.
	missed, detachMissed time.Time
	// shown is the last read that showed it, and released is when a detach was answered as done.
	shown, released time.Time
}

// exists reports whether anything is known.
func (k knownAttachment) exists() bool { return !k.startedBy.IsZero() }

// attaching reports whether it has not been seen to get any further.
func (k knownAttachment) attaching() bool {
	return k.exists() && k.attachedBy.IsZero() && k.detachingBy.IsZero() && k.endedBy.IsZero()
}

func (k knownAttachment) lastChange() time.Time {
	return later(later(k.startedBy, k.attachedBy), later(k.detachingBy, k.endedBy))
}

// is tells the attachment from one before or after it.
func (k knownAttachment) is(a volume.Attachment) bool {
	// The reply to an attach may give an earlier time than reads do.
	sameTime := a.Since.Truncate(time.Second).Equal(k.since.Truncate(time.Second)) || (k.attaching() && a.Since.After(k.since))
	return k.exists() && devicePath(a.Device) == k.device && sameTime
}

func (l *attachmentLog) get(key attachmentKey) knownAttachment {
	all, _ := l.known.Get(key.volume)
	return all[key.instance]
}

func (l *attachmentLog) updateAll(id volume.ID, change func(map[volume.InstanceID]knownAttachment)) {
	l.known.Update(id, rememberFacts, func(all *map[volume.InstanceID]knownAttachment) {
		next := map[volume.InstanceID]knownAttachment{}
		maps.Copy(next, *all)
		change(next)
		*all = next
	})
}

func (l *attachmentLog) update(key attachmentKey, change func(*knownAttachment)) {
	l.updateAll(key.volume, func(all map[volume.InstanceID]knownAttachment) {
		k := all[key.instance]
		if change(&k); k.exists() {
			all[key.instance] = k
		}
	})
}

func (l *attachmentLog) learn(a volume.Attachment) knownAttachment {
	return knownAttachment{device: devicePath(a.Device), since: a.Since, startedBy: l.clock.latest(a.Since)}
}

// attachAccepted records the reply to an attach that was sent at that time.
func (l *attachmentLog) attachAccepted(key attachmentKey, a volume.Attachment, sent time.Time) {
	l.update(key, func(k *knownAttachment) {
		*k = l.learn(a)
		k.sent = sent
	})
}

// stillExists records a reply which shows that the attachment has not ended.
func (l *attachmentLog) stillExists(key attachmentKey) { l.update(key, l.countMiss) }

func (l *attachmentLog) countMiss(k *knownAttachment) {
	l.lag.Record(k.missed, k.startedBy)
	k.missed = time.Time{}
}

// detachAccepted records the reply to a detach.
func (l *attachmentLog) detachAccepted(key attachmentKey, a volume.Attachment) {
	l.update(key, func(k *knownAttachment) {
		if !k.is(a) {
			*k = l.learn(a)
		}
		// If reads have not shown an earlier detach, EC2 may have undone it, so only this one counts.
		if k.detachingBy.IsZero() || !k.detachMissed.IsZero() {
			k.detachingBy = time.Now()
		}
		k.since, k.endedBy, k.missed, k.detachMissed = a.Since, time.Time{}, time.Time{}, time.Time{}
	})
}

// ended records a reply which proves that the instance did not have the volume at some moment after sent.
func (l *attachmentLog) ended(key attachmentKey, sent time.Time) {
	l.update(key, func(k *knownAttachment) {
		if k.startedBy.Before(sent) {
			l.lag.Record(k.detachMissed, k.detachingBy)
			k.endedBy, k.missed, k.detachMissed = earlier(k.endedBy, time.Now()), time.Time{}, time.Time{}
		}
	})
}

// release records that a detach was answered as done.
func (l *attachmentLog) release(key attachmentKey) {
	l.update(key, func(k *knownAttachment) { k.released = time.Now() })
}

// releasedSince reports whether the volume had an attachment after t, which this process has detached.
func (l *attachmentLog) releasedSince(id volume.ID, t time.Time) bool {
	all, _ := l.known.Get(id)
	for _, k := range all {
		if !k.released.IsZero() && k.detachingBy.After(t) {
			return true
		}
	}
	return false
}

// lastUnshown returns when the latest attachment began that is not known to have ended, and that a read does not show.
func (l *attachmentLog) lastUnshown(id volume.ID, except volume.InstanceID, read volume.Volume) (t time.Time) {
	all, _ := l.known.Get(id)
	for instance, k := range all {
		if _, shown := read.AttachmentTo(instance); instance != except && !shown && k.released.IsZero() && k.endedBy.IsZero() {
			t = later(t, k.startedBy)
		}
	}
	return t
}

// overlapping returns an instance that may have had the volume between the two times. An attachment that another
// process ended is still in the log, so one counts only if it began, or a read showed it, about then.
func (l *attachmentLog) overlapping(id volume.ID, from, to time.Time) (volume.InstanceID, bool) {
	all, _ := l.known.Get(id)
	for instance, k := range all {
		stopped := earlier(k.detachingBy, k.endedBy)
		recent := later(k.shown, k.startedBy).After(from.Add(-l.lag.Allowance()))
		if recent && !l.clock.earliest(k.since).After(to) && (stopped.IsZero() || stopped.After(from)) {
			return instance, true
		}
	}
	return "", false
}

// check holds a read against what is known, and learns from it. It brings the attachments that the read shows up to date.
func (l *attachmentLog) check(id volume.ID, o *poll.Observation[volume.Volume]) {
	if _, known := l.known.Get(id); !known && len(o.Value.Attachments) == 0 {
		return
	}
	l.updateAll(id, func(all map[volume.InstanceID]knownAttachment) {
		for instance, k := range all {
			if _, shown := o.Value.AttachmentTo(instance); !shown && k.detachingBy.IsZero() && k.endedBy.IsZero() {
				k.missed = later(k.missed, o.At)
				all[instance] = k
			}
		}
		for i, a := range o.Value.Attachments {
			k := all[a.Instance]
			state, outdated := l.compare(&k, a, o.At)
			if state != "" {
				k.shown = later(k.shown, o.At)
			}
			all[a.Instance], o.Value.Attachments[i].State, o.Outdated = k, state, o.Outdated || outdated
		}
	})
	o.Value.Attachments = slices.DeleteFunc(o.Value.Attachments, func(a volume.Attachment) bool { return a.State == "" })
	if o.Outdated && len(o.Value.Attachments) == 0 && o.Value.State == volume.InUse {
		o.Value.State = volume.Available
	}
}

// compare returns the state that an attachment has reached, or "" if it has ended, given a read that began at t.
func (l *attachmentLog) compare(k *knownAttachment, a volume.Attachment, t time.Time) (_ volume.AttachmentState, outdated bool) {
	if t.Sub(k.lastChange()) > lag.Longest && (!k.is(a) || !k.attaching()) {
		*k = knownAttachment{}
	}
	if !k.is(a) {
		switch age := k.since.Sub(a.Since); {
		case !k.exists() || a.Since.After(k.since):
			*k = l.learn(a)
		case age > 2*time.Second || (!k.sent.IsZero() && devicePath(a.Device) != k.device):
			l.lag.Record(t, k.startedBy)
			return "", true
		default:
			return a.State, false // too close to tell which came first
		}
	}
	if k.since = a.Since; !k.endedBy.IsZero() {
		l.lag.Record(t, k.endedBy)
		if a.State == volume.Attaching || a.State == volume.Attached {
			l.lag.Record(t, k.detachingBy)
		}
		return "", true
	}
	switch a.State {
	case volume.Attaching, volume.Attached:
		if k.detachingBy.IsZero() {
			l.countMiss(k)
		} else {
			k.detachMissed = later(k.detachMissed, t)
			return volume.Detaching, true
		}
		if a.State == volume.Attached {
			k.attachedBy = earlier(k.attachedBy, time.Now())
		} else if !k.attachedBy.IsZero() {
			l.lag.Record(t, k.attachedBy)
			return volume.Attached, true
		}
	case volume.Detaching, volume.Busy:
		l.lag.Record(k.detachMissed, k.detachingBy)
		k.detachingBy, k.detachMissed = earlier(k.detachingBy, time.Now()), time.Time{}
	}
	return a.State, false
}
