package cloud

import (
	"cmp"
	"slices"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/lag"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/cloud/internal/ttlcache"
	"github.com/cleat/cleat/pkg/volume"
)

// modificationLog keeps the latest modification of each volume that a reply or a read has shown. Records have
// a start time, so a read that shows an earlier one is stale however long it lags, and says by how much.
type modificationLog struct {
	lag   *lag.Estimator
	clock *ec2Clock
	known ttlcache.Cache[volume.ID, knownModification]
}

// knownModification is all that is known about a volume's modifications. Its own times are on our clock.
type knownModification struct {
	modification
	// sent is zero if another process sent it.
	sent time.Time
	// request is what this process asked for. EC2's target can differ from it.
	request volume.Settings
	// trim is the TrimOnAttach that it sets, by the request or by the record.
	trim volume.Trim
	// It had started by startedBy, and reached its present state by learned.
	startedBy, learned time.Time
	// missed is the last read that showed no record. It counts as stale once another shows that the volume is still there.
	missed time.Time
	// superseded are settings that the volume had before.
	superseded []volume.Settings
	// unanswered is a later request whose outcome is not known.
	unanswered *unansweredModification
}

type unansweredModification struct {
	request volume.Settings
	// notBefore is on EC2's clock: a record that started earlier is not this request's.
	notBefore           time.Time
	sent, inFlightUntil time.Time
}

// matches reports whether a record may be what the request began.
func (u *unansweredModification) matches(m modification) bool {
	return u != nil && notBefore(m.started, u.notBefore) && withSettings(volume.Volume{Settings: m.target}, u.request).Settings == m.target
}

func (k knownModification) exists() bool { return k.volume != "" }

func (l *modificationLog) get(id volume.ID) knownModification {
	k, _ := l.known.Get(id)
	return k
}

func (l *modificationLog) replace(k *knownModification, m modification, sent time.Time) {
	superseded := slices.Concat(k.superseded, []volume.Settings{m.original})
	if k.inEffect() {
		superseded = append(superseded, k.target)
	}
	*k = knownModification{
		modification: m, trim: m.targetTrim, sent: sent, startedBy: l.clock.latest(m.started), learned: time.Now(), missed: k.missed,
		superseded: slices.Compact(superseded), unanswered: k.unanswered,
	}
}

// accepted records the reply to a request.
func (l *modificationLog) accepted(id volume.ID, request volume.Settings, trim volume.Trim, m modification) {
	l.known.Update(id, rememberFacts, func(k *knownModification) {
		l.replace(k, m, time.Now())
		k.volume, k.request, k.trim, k.missed, k.unanswered = id, request, trim, time.Time{}, nil
	})
}

// trimmedAtOnce records a change of TrimOnAttach alone that was complete in the reply, and that reads may never list.
func (l *modificationLog) trimmedAtOnce(id volume.ID) {
	l.known.Update(id, rememberFacts, func(k *knownModification) { k.trim = "" })
}

// withTrim returns v with the TrimOnAttach of a modification that is so recent that any read may have missed it.
func (l *modificationLog) withTrim(v volume.Volume, k knownModification) volume.Volume {
	if k.inEffect() && time.Since(k.startedBy) < l.lag.WorstCase() {
		v.TrimOnAttach = cmp.Or(k.trim, v.TrimOnAttach)
	}
	return v
}

// unanswered records a request whose outcome is not known.
func (l *modificationLog) unanswered(id volume.ID, u *unansweredModification) {
	l.known.Update(id, rememberFacts, func(k *knownModification) { k.unanswered = u })
}

// clearUnanswered records that the request can no longer matter.
func (l *modificationLog) clearUnanswered(id volume.ID, u *unansweredModification) {
	l.known.Update(id, rememberFacts, func(k *knownModification) {
		if k.unanswered == u {
			k.unanswered = nil
		}
	})
}

// check holds a read against what is known, and learns from it. An outdated read gets the known record in place of its own.
func (l *modificationLog) check(id volume.ID, o *poll.Observation[modification]) {
	l.known.Update(id, rememberFacts, func(k *knownModification) {
		if o.At.Sub(k.learned) > lag.Longest && (!o.Found || !o.Value.is(k.modification)) {
			*k = knownModification{unanswered: k.unanswered, missed: k.missed}
		}
		switch m := o.Value; {
		case !o.Found:
			k.missed, o.Outdated = later(k.missed, o.At), k.exists()
			return
		case !k.exists() || m.follows(k.modification):
			l.learn(k, m)
		case !m.is(k.modification):
			l.lag.Record(o.At, k.startedBy)
			o.Outdated = true
		case m.stage() < k.stage():
			l.lag.Record(o.At, k.learned)
			o.Outdated = true
		case m.failed() && !k.failed() && o.At.Sub(k.startedBy) < l.lag.Allowance():
			// Start times are cut to seconds, so this may be the same change that failed a moment before.
			o.Outdated = true
		case m.stage() > k.stage():
			k.modification, k.learned = m, time.Now()
		default:
			k.modification = m
		}
		// EC2 may drop an old record, so a miss says nothing about one of those.
		if k.missed.Before(k.startedBy.Add(lag.Longest)) {
			l.lag.Record(k.missed, k.startedBy)
		}
		o.Value, k.missed = k.modification, time.Time{}
	})
}

// learn takes in a record that is newer than the known one.
func (l *modificationLog) learn(k *knownModification, m modification) {
	if u := k.unanswered; u.matches(m) && !m.failed() {
		l.replace(k, m, u.sent)
		k.unanswered = nil
	} else if k.pending() && m.target == k.target {
		l.replace(k, m, k.sent) // the same one, if reads give a later start than the reply did
	} else {
		l.replace(k, m, time.Time{})
	}
}

// settingsOf returns the volume that a read shows, with the known settings if the read may be older than those.
// disagrees is set if the read is new enough by the allowance, and all the same shows settings that were replaced.
func (l *modificationLog) settingsOf(o poll.Observation[volume.Volume], k knownModification) (v volume.Volume, disagrees bool) {
	if v = l.withTrim(o.Value, k); !k.exists() {
		return v, false
	}
	current := k.now(v)
	if k.inEffect() && v.SizeGiB < current.SizeGiB {
		l.lag.Record(o.At, k.learned)
	}
	if !o.FreshAsOf(k.learned) {
		return current, false
	}
	replaced := slices.ContainsFunc(k.superseded, func(s volume.Settings) bool { return withSettings(v, s).Settings == v.Settings })
	if replaced && current.Settings != v.Settings && o.At.Sub(k.learned) < l.lag.WorstCase() {
		return current, true
	}
	return v, false
}
