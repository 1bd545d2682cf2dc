package poll

import "time"

// Schedule says when a waiter wants its reads. It also gets any that others ask for meanwhile.
type Schedule interface {
	// Next is when to read, given the start of the last read, which is zero at first.
	Next(last time.Time) time.Time
}

// backoff reads at a first time, and then ever more rarely. It is for waits of which nothing can be learned.
type backoff struct {
	start, first time.Time
	longest      time.Duration
}

// Soon returns a schedule whose first read comes within patience.
func Soon(patience time.Duration) Schedule {
	now := time.Now()
	return backoff{start: now, first: now.Add(patience), longest: 5 * time.Second}
}

// Slowly returns the schedule of a wait that may take hours.
func Slowly() Schedule { return backoff{start: time.Now(), longest: 30 * time.Second} }

func (b backoff) Next(last time.Time) time.Time {
	if last.IsZero() {
		return b.first
	}
	return last.Add(min(max(last.Sub(b.start)/4, 400*time.Millisecond), b.longest))
}

type doubling struct {
	first Schedule
	start time.Time
}

// Doubling returns the schedule of a search for something that is probably not there.
func Doubling(first Schedule) Schedule { return doubling{first, time.Now()} }

func (d doubling) Next(last time.Time) time.Time {
	if last.IsZero() {
		return d.first.Next(last)
	}
	return last.Add(min(max(last.Sub(d.start), time.Second), 5*time.Second))
}

// Confirmation is the schedule of a wait that a read can end once it is fresh as of some time.
// That read is made at the first possible moment, since a sidecar may give a call little more than that.
type Confirmation struct {
	Since time.Time
	// Idle is set while no earlier read could tell anything new.
	Idle bool

	meanwhile Schedule
	allowance func() time.Duration
}

// Idling sets Idle.
func (c *Confirmation) Idling() *Confirmation {
	c.Idle = true
	return c
}

// Next implements Schedule.
func (c *Confirmation) Next(last time.Time) time.Time {
	next, due := c.meanwhile.Next(last), c.Since.Add(c.allowance())
	if !last.IsZero() && last.Before(due) && (c.Idle || due.Before(next)) {
		return due
	}
	return next
}

// Expectation is the schedule for work that this process just began. It teaches the forecast when the work ends.
type Expectation struct {
	forecast *Forecast
	began    time.Time
	backlog  func() time.Duration
	notYet   time.Duration
	// Urgent work is read more often, except behind a backlog.
	Urgent bool
}

// Expect starts the clock on work that EC2 has just accepted. backlog is how long more of the kind would queue.
func (f *Forecast) Expect(backlog func() time.Duration) *Expectation {
	return &Expectation{forecast: f, began: time.Now(), backlog: backlog}
}

// Next implements Schedule.
func (e *Expectation) Next(last time.Time) time.Time {
	if !last.IsZero() {
		e.notYet = last.Sub(e.began)
	}
	return e.began.Add(e.forecast.next(e.notYet, e.backlog(), e.Urgent))
}

// Met records that the read which began at this time showed the work done.
func (e *Expectation) Met(read time.Time) { e.forecast.observe(e.notYet, read.Sub(e.began)) }
