package cloud

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// Modify returns once the change is in effect. If that takes a modification, it also makes what alsoWanted returns
// just before it is sent: a change that the caller knows to be wanted too, and does not wait for.
// If alsoWanted fails, nothing is sent.
func (c *Cloud) Modify(ctx context.Context, id volume.ID, change volume.Change, alsoWanted func(context.Context) (volume.Change, error)) error {
	// A modification can be held up for hours, and no detach should wait for that.
	j := operation.Job{Request: fmt.Sprintf("modify %+v", change), Resource: string(id), Alongside: true}
	return operation.Do(ctx, &c.operations, j, func(ctx context.Context) error {
		defer c.pendingChanges.add(id, &pendingChange{change, operation.Of(ctx), alsoWanted})()
		m := &modifier{Cloud: c, id: id, requested: change, alsoWanted: alsoWanted}
		return retryableIfUnverified(m.run(ctx))
	})
}

// modifyState is a step of one Modify call. EBS allows four modifications of a volume a day, has no client token
// for them, and shows new settings before they are in effect. So the steps go by EC2's record of the latest one.
type modifyState int

const (
	finished modifyState = iota
	readingVolume
	planning
	resolvingUnknown
	sending
	awaitingEffect
	checkingRecord
	reportingFailure
)

// modifyStates says what each state does, and where it leads. Any can also end the call with an error.
//
//	readingVolume     Reads the volume.                              → planning
//	planning          An earlier request may be in flight.           → resolvingUnknown
//	                  A modification is under way.                   → awaitingEffect
//	                  A modification has met the change.             → finished
//	                  The volume seems to need nothing.              → checkingRecord
//	                  Otherwise.                                     → sending
//	resolvingUnknown  The record has shown what became of it.        → readingVolume
//	sending           EC2 accepts.                                   → awaitingEffect
//	                  It has set TrimOnAttach at once.               → finished
//	                  EC2 refuses.                                   → checkingRecord
//	                  No answer, or a prerequisite was withdrawn.    → readingVolume
//	awaitingEffect    It has met the change.                         → finished
//	                  It has failed.                                 → reportingFailure
//	                  It was for another change.                     → readingVolume
//	checkingRecord    The change is in effect.                       → finished
//	                  It is not, or what was in the way has ended.   → readingVolume
//	reportingFailure  A later request may carry the change.          → readingVolume
var modifyStates = map[modifyState]struct {
	step func(*modifier, context.Context) (modifyState, error)
	// exclusive states hold the volume's lock, which passes from one to the next. So two calls never both decide to send.
	exclusive bool
}{
	readingVolume:    {step: (*modifier).readVolume},
	planning:         {step: (*modifier).plan, exclusive: true},
	resolvingUnknown: {step: (*modifier).resolveUnknown},
	sending:          {step: (*modifier).send, exclusive: true},
	awaitingEffect:   {step: (*modifier).awaitEffect},
	checkingRecord:   {step: (*modifier).checkRecord},
	reportingFailure: {step: (*modifier).reportFailure, exclusive: true},
}

// modifier sees one change through.
type modifier struct {
	*Cloud
	id         volume.ID
	requested  volume.Change
	alsoWanted func(context.Context) (volume.Change, error)
	// recordFreshAsOf is the freshness of the record that resolveUnknown read, and recordRead when it did.
	recordFreshAsOf, recordRead time.Time

	round
}

// round is what the states pass on to each other, from one readingVolume to the next.
type round struct {
	read poll.Observation[volume.Volume]
	// volume is what the read shows, with the settings that are known to be in effect.
	volume volume.Volume
	// change is the requested one, and the prerequisite if it has one.
	change       volume.Change
	prerequisite *volume.Change
	// expected is set if this call sent the modification that it waits for.
	expected *poll.Expectation
	// refusal is EC2's answer to this call's request, if it refused.
	refusal error
	failed  knownModification
	// trimmedAtOnce is set if the request was for TrimOnAttach alone, and complete in the reply.
	trimmedAtOnce bool
}

func (m *modifier) run(ctx context.Context) (err error) {
	var unlock func()
	defer func() {
		if unlock != nil {
			unlock()
		}
	}()
	for state := readingVolume; state != finished && err == nil; {
		s := modifyStates[state]
		if s.exclusive && unlock == nil {
			if unlock, err = m.lock(ctx); err != nil {
				return err
			}
		} else if !s.exclusive && unlock != nil {
			unlock()
			unlock = nil
		}
		state, err = s.step(m, ctx)
	}
	return err
}

func (m *modifier) lock(ctx context.Context) (unlock func(), err error) {
	// Waiting for the lock is waiting for another call's request, so it has that one's reason.
	defer operation.OverrideWaitReason(ctx, m.queueing(modifyVolume))()
	return m.modifyLocks.Lock(ctx, m.id)
}

func (m *modifier) readVolume(ctx context.Context) (modifyState, error) {
	o, err := m.find(ctx, m.id, m.beforeQueueing(modifyVolume))
	if err == nil && m.requested.TrimOnAttach() != "" {
		o, err = m.readTrim(ctx, o)
	}
	m.round = round{read: o, change: m.requested}
	return planning, err
}

// readTrim replaces a read that may be stale, since only the volume is sure to show its TrimOnAttach.
func (m *modifier) readTrim(ctx context.Context, o poll.Observation[volume.Volume]) (poll.Observation[volume.Volume], error) {
	since := m.freshnessFor(ctx, "trim", operation.Began(ctx))
	if o.FreshAsOf(since) {
		return o, nil
	}
	operation.WaitingFor(ctx, "waiting to confirm the trimOnAttach of %s", m.id)
	if fresh, err := m.volumes.ReadSince(ctx, m.id, since); err != nil || (fresh.Found && !gone(fresh.Value)) {
		return fresh, err
	}
	return m.find(ctx, m.id, poll.Soon(0))
}

func (m *modifier) plan(ctx context.Context) (modifyState, error) {
	known := m.modificationLog.get(m.id)
	v, disagrees := m.modificationLog.settingsOf(m.read, known)
	m.volume = v
	inFlightUntil := m.inFlightUntil(ctx)
	unknown := known.unanswered != nil || (!m.read.FreshAsOf(inFlightUntil) && m.recordFreshAsOf.Before(inFlightUntil))
	// A size stays met, whatever else is in flight.
	grown := m.change.OnlyGrows() && m.change.MetBy(v)
	switch {
	case unknown && !grown, disagrees && m.recordRead.IsZero():
		return resolvingUnknown, nil
	case known.pending():
		return awaitingEffect, nil
	case m.isMetBy(ctx, known):
		return finished, nil
	}
	if err := m.addPrerequisite(ctx); err != nil {
		return finished, err
	}
	if _, err := m.change.Target(ctx, v); err != nil {
		return finished, err
	}
	if m.change.MetBy(v) {
		return checkingRecord, nil
	}
	if asked := withSettings(v, known.request); known.inEffect() && known.now(v).Settings == v.Settings && m.change.MetBy(asked) {
		// The same request would have the same result, and use another of the day's modifications.
		return finished, operation.MarkNotApplied(ctx, volume.Blocked.Errorf(
			"EC2 was asked to give %s the settings %+v, and gave it %+v: ask for those, or for others that EC2 can give", m.id, asked.Settings, v.Settings))
	}
	return sending, nil
}

// isMetBy reports whether a modification proves the change in effect at some moment of this call.
// A size stays met. Other settings may have been changed again since an earlier call.
func (m *modifier) isMetBy(ctx context.Context, known knownModification) bool {
	return known.inEffect() && m.change.MetBy(m.outcomeOf(known)) && (m.change.OnlyGrows() || !known.sent.Before(operation.Began(ctx)))
}

// outcomeOf returns the volume as it is once the modification is in effect.
func (m *modifier) outcomeOf(known knownModification) volume.Volume {
	v := known.done(m.volume)
	v.TrimOnAttach = cmp.Or(known.trim, v.TrimOnAttach)
	return v
}

// addPrerequisite makes what is also wanted a part of the change, if the change is possible only
// with it: a size that needs the new type, or IOPS that need the new size.
func (m *modifier) addPrerequisite(ctx context.Context) error {
	capped := false
	alone, err := m.change.Target(volume.WithListener(context.Background(), func(volume.Notice) { capped = true }), m.volume)
	possibleAlone := err == nil
	if possibleAlone && (!capped || m.change.OnlyGrows()) {
		return nil
	}
	wanted, err := m.alsoWanted(ctx)
	if err != nil {
		return err
	}
	both, compatible := m.change.And(wanted)
	if together, err := both.Target(context.Background(), m.volume); compatible && err == nil && (!possibleAlone || together.IOPS > alone.IOPS) {
		m.change, m.prerequisite = both, &wanted
	}
	return nil
}

// resolveUnknown finds out what became of a request that got no answer, ours or a former leader's.
// The volume does not tell: it can show its old settings while it is being modified.
func (m *modifier) resolveUnknown(ctx context.Context) (modifyState, error) {
	operation.WaitingFor(ctx, "waiting to learn whether an earlier modification of %s reached EC2", m.id)
	if u := m.modificationLog.get(m.id).unanswered; u != nil {
		if err := m.resolveUnanswered(ctx, u); err != nil {
			return finished, err
		}
	}
	since := m.inFlightUntil(ctx)
	o, err := m.modifications.Watch(ctx, m.id, m.modifications.Confirmation(since, poll.Doubling(poll.Soon(0))), func(o poll.Observation[modification]) bool {
		// A volume that is gone has no record any more, which looks like an outdated read.
		return o.FreshAsOf(since) || o.At.Sub(since) >= m.lag.WorstCase()
	})
	m.recordFreshAsOf, m.recordRead = since, o.At
	return readingVolume, err
}

// resolveUnanswered waits for a record of this process's own request. To find none proves nothing while
// reads may lag, and a second request cannot be taken back. So that is believed only after the worst case.
func (m *modifier) resolveUnanswered(ctx context.Context, u *unansweredModification) error {
	_, err := m.modifications.Watch(ctx, m.id, poll.Doubling(poll.Soon(0)), func(o poll.Observation[modification]) bool {
		known := m.modificationLog.get(m.id)
		if known.unanswered != u {
			return true
		}
		// A record that started later has taken the place of ours, if there was one.
		replaced := known.exists() && known.started.After(u.notBefore) && o.FreshAsOf(u.inFlightUntil)
		giveUp := u.inFlightUntil.Add(m.lag.WorstCase())
		if replaced || !o.At.Before(giveUp) {
			m.modificationLog.clearUnanswered(m.id, u)
			return true
		}
		if o.FreshAsOf(u.inFlightUntil) {
			operation.SetWaitReason(ctx, volume.Unavailable.Because(volume.ModificationWaiting,
				"a request to modify %s got no answer, and EC2 shows no record of it so far. EBS allows four modifications a day, "+
					"so Cleat makes sure for another %v before it sends a second", m.id, time.Until(giveUp).Round(time.Second)))
		}
		return false
	})
	return err
}

// awaitEffect waits until the known modification is in effect or has failed.
func (m *modifier) awaitEffect(ctx context.Context) (modifyState, error) {
	if m.modificationLog.get(m.id).pending() {
		when, began := poll.Soon(0), time.Now()
		if m.expected != nil {
			when = m.expected
		}
		operation.WaitingFor(ctx, "waiting for EC2 to modify %s", m.id)
		o, err := m.modifications.Watch(ctx, m.id, when, func(o poll.Observation[modification]) bool {
			// With no record for long, the volume may be gone.
			return !m.modificationLog.get(m.id).pending() || (!o.Found && o.At.Sub(began) >= m.lag.Allowance())
		})
		if err != nil || !o.Found {
			return readingVolume, err
		}
		if m.expected != nil && o.Value.inEffect() {
			m.expected.Met(o.At)
		}
	}
	switch known := m.modificationLog.get(m.id); {
	case m.isMetBy(ctx, known):
		return finished, nil
	case known.sent.Before(operation.Began(ctx)):
		// It is an earlier call's, and the other replica may have made another since.
	case known.failed() && m.change.MetBy(m.outcomeOf(known)) && !m.change.MetBy(known.now(m.volume)):
		m.failed = known
		return reportingFailure, nil
	}
	return readingVolume, nil
}

// reportFailure gives a failed modification as a final error, unless another call has since sent one that may carry this change.
func (m *modifier) reportFailure(ctx context.Context) (modifyState, error) {
	if latest := m.modificationLog.get(m.id); !latest.sent.Equal(m.failed.sent) || latest.unanswered != nil {
		return readingVolume, nil
	}
	return finished, operation.MarkNotApplied(ctx, volume.Blocked.Errorf("EC2 failed to modify %s (%s); the next try starts over", m.id, m.failed.message))
}
