package verify

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cleat/cleat/internal/sleep"
)

const pollInterval = 500 * time.Millisecond

// poller shares one read among all questions that wait, so that the rate of reads does not grow with their number.
type poller[T any] struct {
	read func(ctx context.Context, ids []string) (observation[T], error)
	lag  *lagRecord
	// turn is a lock that a context can give up on. It guards last and lastIDs.
	turn    chan struct{}
	last    observation[T]
	lastIDs []string

	mu sync.Mutex
	// waiting counts, for each id, the callers that wait for a read of it.
	waiting map[string]int
}

func newPoller[T any](lag *lagRecord, read func(context.Context, []string) (observation[T], error)) *poller[T] {
	return &poller[T]{read: read, lag: lag, turn: make(chan struct{}, 1), waiting: map[string]int{}}
}

// count changes the number of callers that wait for some ids, and returns all the ids that are waited for.
func (p *poller[T]) count(change int, ids ...string) []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, id := range ids {
		if p.waiting[id] += change; p.waiting[id] == 0 {
			delete(p.waiting, id)
		}
	}
	return slices.Sorted(maps.Keys(p.waiting))
}

// next returns a read of some resources that is sent after this call.
func (p *poller[T]) next(ctx context.Context, ids ...string) (observation[T], error) {
	asked := time.Now()
	p.count(+1, ids...)
	defer p.count(-1, ids...)
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
	case <-ctx.Done():
		return observation[T]{}, ctx.Err()
	}
	if p.last.sent.After(asked) && !slices.ContainsFunc(ids, func(id string) bool { return !slices.Contains(p.lastIDs, id) }) {
		return p.last, nil
	}
	if err := sleep.For(ctx, time.Until(p.last.sent.Add(pollInterval))); err != nil {
		return observation[T]{}, err
	}
	ids = p.count(0)
	o, err := p.read(ctx, ids)
	if err == nil {
		p.last, p.lastIDs = o, ids
	}
	return o, err
}

// phase is what a read shows of a change that EC2 has accepted.
type phase int

const (
	notShown phase = iota
	underWay
	finished
	// givenUp ends the wait for a change that has not shown.
	givenUp
)

// await reads until a change has finished. Reads that did not show the change count as lag only once one does,
// since a change that failed also never shows.
func (p *poller[T]) await(ctx context.Context, id string, accepted time.Time, phaseOf func(observation[T]) phase) (observation[T], error) {
	var lag time.Duration
	for {
		o, err := p.next(ctx, id)
		if err != nil {
			return o, err
		}
		switch phaseOf(o) {
		case notShown:
			lag = o.sent.Sub(accepted)
		case underWay:
			p.lag.observe(lag)
		case finished:
			p.lag.observe(lag)
			return o, nil
		case givenUp:
			return o, nil
		}
	}
}

// lagRecord is the evidence on how far reads lag. Each figure is a lower bound.
type lagRecord struct {
	mu       sync.Mutex
	observed bool
	longest  time.Duration
}

func (l *lagRecord) observe(lag time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.observed, l.longest = true, max(l.longest, lag)
}

func (l *lagRecord) get() (longest time.Duration, observed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.longest, l.observed
}
