package autogrow

import (
	"slices"
	"time"

	"github.com/cleat/cleat/internal/kube/usage"
)

// A rate is the higher of two: the long one remembers a steady fill, and the short one sees a new load.
const (
	longTrend  = time.Hour
	shortTrend = 10 * time.Minute
	// leastSustained is how long a rate must have lasted to size a step. A volume never shrinks, so a burst must not.
	leastSustained = 5 * time.Minute

	// These thin what is kept, to about twenty samples a volume.
	shortGap = time.Minute
	longGap  = 5 * time.Minute
)

type sample struct {
	at            time.Time
	bytes, inodes int64
	full          bool
	// stalled adds up the time for which the volume was full, which says nothing of how fast it would fill.
	stalled time.Duration
}

// ratesTo returns the average rates until a later sample, as if that were at least so much later.
func (s sample) ratesTo(later sample, atLeast time.Duration) rates {
	seconds := max(later.at.Sub(s.at)-(later.stalled-s.stalled), atLeast, time.Millisecond).Seconds()
	return rates{float64(later.bytes-s.bytes) / seconds, float64(later.inodes-s.inodes) / seconds}
}

func (r rates) max(other rates) rates {
	return rates{max(r.bytesPerSecond, other.bytesPerSecond), max(r.inodesPerSecond, other.inodesPerSecond)}
}

func (r rates) min(other rates) rates {
	return rates{min(r.bytesPerSecond, other.bytesPerSecond), min(r.inodesPerSecond, other.inodesPerSecond)}
}

// trend holds a volume's usage, oldest first. The last sample is the latest measurement.
type trend []sample

func (t *trend) add(now time.Time, f usage.Filesystem) {
	next := sample{at: now, bytes: f.Bytes.Used, inodes: f.Inodes.Used, full: f.Bytes.Available <= f.Bytes.Total()/200}
	if len(*t) > 0 {
		last := t.latest()
		if next.stalled = last.stalled; last.full && next.bytes <= last.bytes {
			next.stalled += now.Sub(last.at)
		}
	}
	kept := (*t)[:0]
	for _, s := range *t {
		age, gap := now.Sub(s.at), shortGap
		if age > shortTrend {
			gap = longGap
		}
		if age <= longTrend && (len(kept) == 0 || s.at.Sub(kept[len(kept)-1].at) >= gap) {
			kept = append(kept, s)
		}
	}
	kept = append(kept, next)
	*t = kept
}

func (t trend) latest() sample { return t[len(t)-1] }

func (t trend) span() time.Duration { return t.latest().at.Sub(t[0].at) }

// last returns the samples of the last period.
func (t trend) last(period time.Duration) trend {
	return t[slices.IndexFunc(t, func(s sample) bool { return t.latest().at.Sub(s.at) <= period }):]
}

func (t trend) average() (r rates) {
	for _, period := range []time.Duration{longTrend, shortTrend} {
		r = r.max(t.last(period)[0].ratesTo(t.latest(), 0))
	}
	return r
}

// sustained returns the rates that have lasted: through each third of a period, which one burst cannot fill.
// A volume that keeps filling up may not run for that long at a stretch, so the rate since it was grown counts too.
func (t trend) sustained(grown history) (r rates) {
	for _, period := range []time.Duration{longTrend, shortTrend, leastSustained + shortGap} {
		if p := t.last(period); p.span() >= leastSustained {
			second, third := p.last(2 * p.span() / 3)[0], p.last(p.span() / 3)[0]
			r = r.max(p[0].ratesTo(second, 0).min(second.ratesTo(third, 0)).min(third.ratesTo(p.latest(), 0)))
		}
	}
	now := t.latest().at
	recent := slices.DeleteFunc(slices.Clone(grown), func(at time.Time) bool { return at.After(now) || now.Sub(at) > longTrend })
	if len(recent) > 1 || (len(recent) == 1 && now.Sub(recent[0]) >= leastSustained) {
		r = r.max(t.last(now.Sub(recent[0]))[0].ratesTo(t.latest(), leastSustained))
	}
	return r
}
