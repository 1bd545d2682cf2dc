package autogrow

import (
	"math"
	"slices"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// EBS allows this many modifications in a window, each only once the last has finished optimizing.
	modificationQuota = 4
	quotaWindow       = 24 * time.Hour
	// AWS's rule of thumb for optimizing, and what to allow for a small volume.
	optimizePerTiB   = 6 * time.Hour
	shortestOptimize = 30 * time.Minute

	// margin allows for a fill rate that rises.
	margin = 1.25
	// clearance keeps a grown volume from sitting right at its threshold.
	clearance = 1.05
)

// history holds when a volume was modified, oldest first.
type history []time.Time

func parseHistory(text string) (h history) {
	for field := range strings.SplitSeq(text, ",") {
		if t, err := time.Parse(time.RFC3339, strings.TrimSpace(field)); err == nil && time.Until(t) < time.Hour {
			h = h.with(t)
		}
	}
	return h
}

func (h history) String() string {
	fields := make([]string, len(h))
	for i, t := range h {
		fields[i] = t.UTC().Format(time.RFC3339)
	}
	return strings.Join(fields, ",")
}

func (h history) with(t time.Time) history {
	all := slices.SortedFunc(slices.Values(append(slices.Clone(h), t)), time.Time.Compare)
	return all[max(0, len(all)-modificationQuota):]
}

// latest is the zero time if there is none.
func (h history) latest() time.Time {
	if len(h) == 0 {
		return time.Time{}
	}
	return h[len(h)-1]
}

// including adds EC2's latest modification, unless it is the one that our last request led to.
func (h history) including(started time.Time) history {
	const lag = 5 * time.Minute
	if started.IsZero() || slices.ContainsFunc(h, func(t time.Time) bool { return started.Sub(t).Abs() < lag }) {
		return h
	}
	return h.with(started)
}

// nextAllowed is when the quota next allows a modification.
func (h history) nextAllowed() time.Time {
	if len(h) < modificationQuota {
		return time.Time{}
	}
	return h[0].Add(quotaWindow)
}

func optimizing(size int64) time.Duration {
	return max(shortestOptimize, time.Duration(float64(optimizePerTiB)*float64(size)/(1<<40)))
}

// situation is the input of a decision.
type situation struct {
	rule rule
	size int64
	now  time.Time
	usage.Filesystem
	// rates follow every burst, and say how soon the volume may be full. Only the sustained ones size a step.
	rates
	sustained rates
	history   history
	last      modification
}

// rates are how fast a volume fills, per second.
type rates struct{ bytesPerSecond, inodesPerSecond float64 }

func (s situation) overThreshold() bool { return s.needed(0, 1) > float64(s.size) }

// needed is the size at which the volume would be under its thresholds now, and not full after the horizon.
// A filesystem's bytes and inodes both grow in proportion to its volume.
func (s situation) needed(horizon time.Duration, slack float64) float64 {
	var most float64
	need := func(a usage.Amount, total float64) {
		most = max(most, float64(s.size)*total/float64(max(1, a.Total())))
	}
	lasting := func(a usage.Amount, perSecond float64) {
		if horizon > 0 {
			need(a, float64(a.Used)+margin*perSecond*horizon.Seconds())
		}
	}
	if t := s.rule.threshold; t.share > 0 {
		need(s.Bytes, slack*float64(s.Bytes.Used)/t.share)
	} else {
		need(s.Bytes, slack*float64(s.Bytes.Used+t.bytes))
	}
	lasting(s.Bytes, s.sustained.bytesPerSecond)
	if s.rule.inodeThreshold > 0 {
		need(s.Inodes, slack*float64(s.Inodes.Used)/s.rule.inodeThreshold)
		lasting(s.Inodes, s.sustained.inodesPerSecond)
	}
	return most
}

// timeUntilFull is how long it takes the volume to fill up, up to a year.
func (s situation) timeUntilFull() time.Duration {
	seconds := (365 * 24 * time.Hour).Seconds()
	if s.Bytes.Available == 0 {
		return 0
	}
	if s.bytesPerSecond > 0 {
		seconds = min(seconds, float64(s.Bytes.Available)/s.bytesPerSecond)
	}
	if s.inodesPerSecond > 0 && s.rule.inodeThreshold > 0 {
		seconds = min(seconds, float64(s.Inodes.Available)/s.inodesPerSecond)
	}
	return time.Duration(seconds) * time.Second
}

// blockedFor is about how long EBS will go on refusing a modification, or zero.
func (s situation) blockedFor() time.Duration {
	wait := max(0, s.history.including(s.last.started).nextAllowed().Sub(s.now))
	if !s.last.unfinished {
		return wait
	}
	var elapsed time.Duration
	if !s.last.started.IsZero() {
		elapsed = s.now.Sub(s.last.started)
	}
	left := optimizing(s.size) - elapsed
	if p := time.Duration(s.last.percent); p > 0 && p < 100 {
		left = elapsed / p * (100 - p)
	}
	return max(wait, left, time.Minute)
}

// target is the size to ask for: one step more, or as much as it takes to last until the next chance. forRate says which.
func (s situation) target() (size int64, forRate bool) {
	stepped := float64(s.size) + s.rule.step.of(s.size)
	least := max(stepped, s.needed(0, clearance))
	untilAllowed := s.history.including(s.last.started).with(s.now).nextAllowed().Sub(s.now)
	// Optimizing moves the blocks that were written, so the space that is added does not prolong it.
	want := max(least, s.needed(max(untilAllowed, optimizing(s.size)), clearance))
	return s.within(want), s.within(want) > s.within(least)
}

// rateMatters reports whether the step would be larger if the present rates lasted.
func (s situation) rateMatters() bool {
	s.sustained = s.rates
	_, forRate := s.target()
	return forRate
}

func (s situation) within(size float64) int64 {
	if s.rule.maxStep != (amount{}) {
		// Whole GiB, and at least one: EBS would round up, and so past the cap.
		gib := float64(volume.GiB)
		size = min(size, gib*max(math.Floor((float64(s.size)+s.rule.maxStep.of(s.size))/gib), float64(s.size/volume.GiB+1)))
	}
	return int64(math.Ceil(min(size, float64(s.rule.limit))/float64(volume.GiB))) * volume.GiB
}
