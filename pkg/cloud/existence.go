package cloud

import (
	"context"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/lag"
	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/ttlcache"
	"github.com/cleat/cleat/pkg/volume"
)

// rememberFacts is how long what a reply or a read established is held against later reads. It outlasts the widest allowance.
const rememberFacts = 30 * time.Minute

// existenceLog tells a volume or snapshot that is gone from one that is too new to show. Its keys are their ids.
type existenceLog struct {
	lag   *lag.Estimator
	clock *ec2Clock
	known ttlcache.Cache[string, existence]
}

// existence is what is known about one resource. All times are on our clock.
type existence struct {
	// It was created between these two. createdBy is zero if it is not known to have existed.
	createdAfter, createdBy time.Time
	// seen is set once a read has shown it.
	seen bool
	// While it cannot be found, missingSince is when the first call asked for it, and lastMissed is the latest miss.
	missingSince, lastMissed time.Time
	deletedBy                time.Time
}

func (e existence) deleted() bool { return !e.deletedBy.IsZero() }

// exists records a reply that shows the resource to exist. created is on EC2's clock, and zero if the reply has none.
func (l *existenceLog) exists(id string, created time.Time) { l.record(id, created, false) }

// seen is exists for a read.
func (l *existenceLog) seen(id string, created time.Time) { l.record(id, created, true) }

func (l *existenceLog) record(id string, created time.Time, byRead bool) {
	l.known.Update(id, rememberFacts, func(e *existence) {
		// A snapshot that is new to this process may be another account's, and have been missing only until it was shared.
		mayBeShared := e.createdBy.IsZero() && volume.SnapshotID(id).Valid()
		e.createdAfter, e.createdBy = later(e.createdAfter, l.clock.earliest(created)), earlier(e.createdBy, l.clock.latest(created))
		// A miss counts only now: until here, the resource might have been deleted.
		// If reads had shown it before, the miss may be right and this read the stale one. A later read tells.
		if mayHaveVanished := byRead && e.seen && time.Since(e.lastMissed) < l.lag.Allowance(); !mayHaveVanished {
			if !e.deleted() && !mayBeShared {
				l.lag.Record(e.lastMissed, e.createdBy)
			}
			e.lastMissed = time.Time{}
		}
		if time.Since(e.deletedBy) > lag.Longest {
			e.deletedBy = time.Time{} // the Recycle Bin has brought it back
		}
		e.seen, e.missingSince = e.seen || byRead, time.Time{}
	})
}

// creating records a reply, to a request sent at that time, which shows that nobody can have used the volume yet.
func (l *existenceLog) creating(id string, sent time.Time) {
	l.known.Update(id, rememberFacts, func(e *existence) { e.createdAfter = later(e.createdAfter, sent) })
}

// deleted records a resource that is certainly gone. EC2 is still asked about it, since
// the Recycle Bin can bring it back, but is believed at once when it does not find it.
func (l *existenceLog) deleted(id string) {
	l.known.Update(id, rememberFacts, func(e *existence) { e.deletedBy = earlier(e.deletedBy, time.Now()) })
}

func (l *existenceLog) get(id string) existence {
	e, _ := l.known.Get(id)
	return e
}

// missed records that a request which began at t did not find the resource, and returns from when on a miss proves it gone.
// The wait belongs to the resource, so a retry carries it on.
func (l *existenceLog) missed(ctx context.Context, id string, t time.Time) (provenFrom time.Time) {
	l.known.Update(id, rememberFacts, func(e *existence) {
		e.missingSince, e.lastMissed = earlier(e.missingSince, operation.Began(ctx)), later(e.lastMissed, t)
		if provenFrom = e.missingSince.Add(l.lag.Allowance()); e.deleted() {
			provenFrom = time.Time{}
		} else if !e.createdBy.IsZero() {
			// For a resource that is known to be new, a sudden lag is likelier than a deletion.
			provenFrom = later(provenFrom, e.createdBy.Add(l.lag.WorstCase()))
		}
	})
	return provenFrom
}

// mayBeHidden reports whether the resource is so new that reads may not show it, and none has.
func (l *existenceLog) mayBeHidden(id string) bool {
	e := l.get(id)
	return !e.seen && time.Since(e.createdBy) < l.lag.WorstCase()
}

// missProves is missed for a caller that only wants to know whether the resource is gone.
func (l *existenceLog) missProves(ctx context.Context, id string, t time.Time) bool {
	return !t.Before(l.missed(ctx, id, t))
}
