package cloud

import (
	"context"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// checkRecord goes by EC2's record of the latest modification, after a refusal or when the volume seems to need nothing.
// The volume shows new settings before they are in effect, and the modification in the way may be this very change.
func (m *modifier) checkRecord(ctx context.Context) (modifyState, error) {
	switch {
	case m.refusal == nil:
		operation.WaitingFor(ctx, "waiting to confirm that the settings of %s are in effect", m.id)
	case mustWait(m.refusal):
		operation.SetWaitReason(ctx, volume.Unavailable.Errorf("%w", m.refusal))
	default:
		operation.WarnOfRefusal(ctx, m.refusal)
	}
	wait := "record after " + string(codeOf(m.refusal))
	since := m.freshnessFor(ctx, wait, time.Now())
	w := &recordWatch{modifier: m, began: time.Now(), when: m.modifications.Confirmation(since, poll.Soon(0))}
	var next modifyState
	var outcome error
	o, err := m.modifications.Watch(ctx, m.id, w.when, func(o poll.Observation[modification]) bool {
		next, outcome = w.observe(ctx, o)
		return next != checkingRecord
	})
	if err != nil {
		return finished, err
	}
	if next != finished || outcome != nil || (o.Found && m.change.TrimOnAttach() == "") {
		operation.EndWait(ctx, wait)
		return next, outcome
	}
	// A volume with no record was never modified, or is gone. And no record proves its TrimOnAttach.
	now, err := m.volumes.ReadSince(ctx, m.id, since)
	if !now.Found || gone(now.Value) || !m.change.MetBy(now.Value) {
		return readingVolume, err
	}
	return finished, err
}

// recordWatch interprets the reads of checkRecord.
type recordWatch struct {
	*modifier
	began   time.Time
	when    *poll.Confirmation
	sawBusy bool
}

// observe returns the next state, which is checkingRecord to read on.
func (w *recordWatch) observe(ctx context.Context, o poll.Observation[modification]) (modifyState, error) {
	record, fresh := o.Value, o.FreshAsOf(w.when.Since)
	now := w.modificationLog.withTrim(record.now(w.volume), w.modificationLog.get(w.id))
	busy := record.pending() || record.optimizing()
	// onceFresh is for an outcome that no further read could change, unless this one is stale.
	onceFresh := func(next modifyState, err error) (modifyState, error) {
		if w.when.Idle = true; fresh {
			return next, err
		}
		return checkingRecord, nil
	}
	w.when.Idle = false
	switch {
	case !o.Found && o.Outdated && o.At.Sub(w.began) >= w.lag.Allowance():
		return readingVolume, nil // which may be gone
	case o.Found && w.change.MetBy(now) && w.change.OnlyGrows():
		return finished, nil
	case o.Found && w.change.MetBy(now), w.refusal == nil && !o.Found:
		return onceFresh(finished, nil)
	case record.pending() && w.change.MetBy(record.done(w.volume)):
		operation.WaitingFor(ctx, "waiting for EC2 to modify %s", w.id)
		return checkingRecord, nil
	case w.refusal == nil:
	case !mustWait(w.refusal):
		return onceFresh(finished, w.refusal)
	case busy:
		// EC2 has refused the change, so the error is final once the record is known to be current.
		blocked := record.blocking(w.clock.now())
		if w.sawBusy = true; !fresh {
			blocked = volume.Unavailable.Errorf("%w", blocked)
		}
		operation.SetWaitReason(ctx, blocked)
		return checkingRecord, nil
	case w.sawBusy:
		return readingVolume, nil
	case hasCode(w.refusal, codeWrongState):
		return onceFresh(finished, w.refusal)
	case modifiedTooOften(w.refusal):
		spent := modificationsSpent(w.id, w.refusal, record)
		operation.SetWaitReason(ctx, volume.Unavailable.Errorf("%w", spent))
		return onceFresh(finished, spent)
	}
	if fresh {
		return readingVolume, nil
	}
	return checkingRecord, nil
}
