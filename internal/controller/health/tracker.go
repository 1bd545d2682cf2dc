package health

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

// missingAfter is the least time for which reads must miss a volume until it counts as gone. Nobody waits for this answer.
const missingAfter = 2 * time.Minute

// tracker turns reads, any of which may be stale, into conditions. It keeps nothing of a healthy volume in one zone.
type tracker struct {
	allowance func() time.Duration

	mu         sync.Mutex
	conditions map[subject]*condition
	misses     map[volume.ID]miss
	standbys   map[volume.ID]volume.Replication
	// ended holds the conditions that had an Event, until their end has one too.
	ended []condition
}

type subject struct {
	id    volume.ID
	check check
}

type condition struct {
	id volume.ID
	// rank is its place in kinds.
	rank int
	// passing is when the first of an unbroken run of reads found it over.
	since, passing, notified time.Time
	// unconfirmed is set while EC2 has no result.
	unconfirmed bool
}

// miss is the first and the last of an unbroken run of reads that lacked a volume.
type miss struct{ first, last time.Time }

func newTracker(allowance func() time.Duration) *tracker {
	return &tracker{allowance: allowance, conditions: map[subject]*condition{}, misses: map[volume.ID]miss{}, standbys: map[volume.ID]volume.Replication{}}
}

func (c condition) describe() volume.Condition {
	described := kinds[c.rank].of(c.id)
	if c.unconfirmed {
		described.Message += ". EC2 has no newer result that says otherwise"
	}
	return described
}

// observe begins a condition at once. It ends one only after two reads that are too far apart to be both stale.
func (t *tracker) observe(s subject, r result) {
	c := t.conditions[s]
	switch {
	case r.reason != "":
		if c == nil {
			c = &condition{id: s.id, since: time.Now()}
			t.conditions[s] = c
		}
		if rank := slices.IndexFunc(kinds, func(k kind) bool { return k.reason == r.reason }); rank != c.rank {
			c.rank, c.notified = rank, time.Time{}
		}
		c.passing, c.unconfirmed = time.Time{}, false
	case c == nil:
	case !r.known:
		c.passing, c.unconfirmed = time.Time{}, true
	case c.passing.IsZero():
		c.passing, c.unconfirmed = time.Now(), false
	case time.Since(c.passing) >= t.allowance():
		if delete(t.conditions, s); !c.notified.IsZero() {
			t.ended = append(t.ended, *c)
		}
	}
}

// observeStatuses takes a read of the volumes. One that it lacks is only suspected to be gone.
func (t *tracker) observeStatuses(ids []volume.ID, statuses map[volume.ID]volume.Status) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range ids {
		status, exists := statuses[id]
		if !exists {
			if _, suspected := t.misses[id]; !suspected {
				t.misses[id] = miss{first: time.Now()}
			}
			continue
		}
		delete(t.misses, id)
		for check, r := range resultsOf(status) {
			t.observe(subject{id, check}, r)
		}
		if _, known := t.standbys[id]; known || status.Replication != (volume.Replication{}) {
			t.standbys[id] = status.Replication
		}
	}
}

// observeExistence takes a read of suspected volumes.
func (t *tracker) observeExistence(ids []volume.ID, states map[volume.ID]volume.State) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range ids {
		m, suspected := t.misses[id]
		if state, exists := states[id]; !suspected || exists && state != volume.Deleting && state != volume.Deleted {
			delete(t.misses, id)
			continue
		}
		if t.misses[id] = (miss{m.first, time.Now()}); time.Since(m.first) >= max(missingAfter, t.allowance()) {
			for c := existenceCheck + 1; c < checkCount; c++ {
				delete(t.conditions, subject{id, c})
			}
			delete(t.standbys, id)
			t.observe(subject{id, existenceCheck}, found(missing))
		}
	}
}

// observeStates takes a read that shows at least those of the volumes that have failed.
func (t *tracker) observeStates(ids []volume.ID, states map[volume.ID]volume.State) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range ids {
		if _, suspected := t.misses[id]; !suspected || states[id] != "" {
			t.observe(subject{id, stateCheck}, stateResult(states[id]))
		}
	}
}

// split returns the volumes that are thought to exist, and the others with the longest unread first.
func (t *tracker) split(ids []volume.ID) (existing, suspected []volume.ID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range ids {
		if _, missed := t.misses[id]; missed {
			suspected = append(suspected, id)
		} else {
			existing = append(existing, id)
		}
	}
	slices.SortStableFunc(suspected, func(a, b volume.ID) int { return t.misses[a].last.Compare(t.misses[b].last) })
	return existing, suspected
}

// keepOnly forgets all volumes but these, which are sorted.
func (t *tracker) keepOnly(ids []volume.ID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	other := func(id volume.ID) bool { _, kept := slices.BinarySearch(ids, id); return !kept }
	maps.DeleteFunc(t.conditions, func(s subject, _ *condition) bool { return other(s.id) })
	maps.DeleteFunc(t.misses, func(id volume.ID, _ miss) bool { return other(id) })
	maps.DeleteFunc(t.standbys, func(id volume.ID, _ volume.Replication) bool { return other(id) })
	t.ended = slices.DeleteFunc(t.ended, func(c condition) bool { return other(c.id) })
}

func worstFirst(a, b *condition) int {
	return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(a.id, b.id))
}

// all returns the conditions, the worst first.
func (t *tracker) all() []condition {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := make([]condition, 0, len(t.conditions))
	for _, c := range slices.SortedFunc(maps.Values(t.conditions), worstFirst) {
		all = append(all, *c)
	}
	return all
}

func (t *tracker) of(id volume.ID) (described []volume.Condition) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for check := range checkCount {
		if c := t.conditions[subject{id, check}]; c != nil {
			described = append(described, c.describe())
		}
	}
	return described
}

// takeDue returns up to limit conditions that need an Event. Those that have ended come first, since one may have begun again.
func (t *tracker) takeDue(limit int, repeatAfter time.Duration) (ended, lasting []condition) {
	t.mu.Lock()
	defer t.mu.Unlock()
	taken := min(limit, len(t.ended))
	ended, t.ended = t.ended[:taken:taken], t.ended[taken:]
	byNeed := func(a, b *condition) int { return cmp.Or(a.notified.Compare(b.notified), worstFirst(a, b)) }
	for _, c := range slices.SortedFunc(maps.Values(t.conditions), byNeed) {
		if taken+len(lasting) == limit || time.Since(c.notified) < repeatAfter {
			break
		}
		c.notified = time.Now()
		lasting = append(lasting, *c)
	}
	return ended, lasting
}

// countStandbys counts the Multi-AZ volumes by state and readiness.
func (t *tracker) countStandbys() map[volume.Replication]int {
	t.mu.Lock()
	defer t.mu.Unlock()
	counts := map[volume.Replication]int{}
	for _, r := range t.standbys {
		counts[volume.Replication{State: r.State, Readiness: r.Readiness}]++
	}
	return counts
}
