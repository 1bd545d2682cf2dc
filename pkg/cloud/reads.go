package cloud

import (
	"context"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/pace"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

type fetcher[K comparable, V any] func(context.Context, []K) (map[K]V, error)

// newPoller returns a poller for reads that a pod or a claim waits for.
func newPoller[K comparable, V any](c *Cloud, a *action, fetch fetcher[K, V]) *poll.Poller[K, V] {
	return poll.New(poll.Config{Allowance: c.lag.Allowance, Reserve: c.pacer.ReserveRead, Throttled: c.queueing(a), Log: c.log}, fetch)
}

// newBackgroundPoller returns one whose reads yield to those, and whose callers handle failures themselves.
func newBackgroundPoller[K comparable, V any](c *Cloud, a *action, fetch fetcher[K, V]) *poll.Poller[K, V] {
	reserve := func(ctx context.Context) (context.Context, error) { return c.pacer.ReserveRead(pace.InBackground(ctx)) }
	return poll.New(poll.Config{Allowance: c.lag.Allowance, Reserve: reserve, Throttled: c.queueing(a), FailFast: true, Log: c.log}, fetch)
}

// queueing returns a function that says why calls of the action have to queue, or nil if they do not.
func (c *Cloud) queueing(a *action) func() error {
	return func() error {
		if c.pacer.Backlog(a.Action) > 0 {
			return throttledError(a)
		}
		return nil
	}
}

// expect is the schedule for the work of a call that EC2 has just accepted.
func (c *Cloud) expect(f *poll.Forecast, a *action) *poll.Expectation {
	return f.Expect(func() time.Duration { return c.pacer.Backlog(a.Action) })
}

// expectMove is expect for a step of a volume's way between nodes. A Multi-AZ volume has three such steps
// in a row while its database is down, so they are worth more reads.
func (c *Cloud) expectMove(f *poll.Forecast, a *action, id volume.ID) *poll.Expectation {
	e := c.expect(f, a)
	e.Urgent, _ = c.multiAZ.Get(id)
	return e
}

// beforeQueueing is the schedule of a read that comes ahead of a mutation. While that mutation has a
// queue the read is in no hurry, and one can serve many.
func (c *Cloud) beforeQueueing(a *action) poll.Schedule {
	return poll.Soon(min(c.pacer.Backlog(a.Action)/8, 2*time.Second))
}

// ReadLagAllowance is how old a change must be before a read is trusted to show it.
// It is at least Config.MaxStaleness, and grows while reads are seen to lag.
func (c *Cloud) ReadLagAllowance() time.Duration { return c.lag.Allowance() }

// waitBegan returns when the operation's named wait began, which is start unless an earlier try began it and ran out of time.
// A takeover starts it again, and so does a mutation of the resource.
func (c *Cloud) waitBegan(ctx context.Context, name string, start time.Time) time.Time {
	changed, _ := c.lastMutation.Get(operation.Of(ctx).Resource)
	return operation.WaitBegan(ctx, name, start, later(changed, c.tookOver()))
}

// freshnessFor returns the time as of which a read must be fresh to end the named wait. For a first call that is start.
// The allowance can be longer than a sidecar's timeout, so a retry is credited with the time that the calls before it waited.
// It still waits for --max-read-staleness itself, or for as much of that as its own timeout allows.
func (c *Cloud) freshnessFor(ctx context.Context, name string, start time.Time) time.Time {
	const lastRead = time.Second
	ownWait := min(c.lag.Floor(), operation.AnswerBy(ctx).Sub(start)-lastRead)
	return earlier(start, later(c.waitBegan(ctx, name, start), start.Add(ownWait-c.lag.Allowance())))
}

// mentionLag adds to what an operation waits for that reads are slow to show it.
func (c *Cloud) mentionLag(reason error) error {
	if !c.lag.Exceeded() {
		return reason
	}
	named := volume.ReasonOf(reason)
	if named != "" {
		return volume.KindOf(reason).Errorf("%w; also, EC2's reads lag by up to %v", reason, c.lag.Measured().Round(time.Second))
	}
	return volume.Unavailable.Because(volume.StaleReads, "%w; EC2's reads lag by up to %v, so this takes longer, and goes on by itself",
		reason, c.lag.Measured().Round(time.Second))
}
