package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"syscall"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/smithy-go/middleware"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

// controller is a running process.
type controller struct {
	csi.ControllerServer
	process
	world  *world
	cloud  *cloud.Cloud
	groups csi.GroupControllerServer
	alive  context.Context
	kill   context.CancelFunc
	// resumed is closed, unless the process is paused. The world's mutex guards it.
	resumed chan struct{}
}

// flight is a request as its sender sees it. The User-Agent carries its number to the simulator's log.
type flight struct {
	sender *controller
	// waiting ends when the sender gives up, and reset breaks the connection.
	waiting context.Context
	reset   context.CancelFunc
	// term is that of the sidecar behind the request.
	term *term
}

func flightNumber(c ec2sim.Call) int {
	n, _ := strconv.Atoi(c.UserAgent)
	return n
}

func (w *world) startReplicas(d dice) {
	for replica := range w.replicas {
		w.replicas[replica] = w.start(process{replica: replica})
	}
	newLease := func(sidecar string, timeouts ...time.Duration) *lease {
		l := &lease{sidecar: sidecar, timeout: oneOf(d, timeouts...), elected: make(chan struct{})}
		w.elect(l, d.IntN(2))
		return l
	}
	// The timeouts are those of the manifests, and each sidecar's default.
	w.provisioner = newLease("provisioner", time.Minute, time.Minute, 10*time.Second)
	w.attacher = newLease("attacher", 6*time.Minute, time.Minute, 15*time.Second)
	w.resizer = newLease("resizer", time.Minute, time.Minute, 10*time.Second)
	w.snapshotter = newLease("snapshotter", time.Minute)
}

func (w *world) start(p process) *controller {
	c := &controller{process: p, world: w, resumed: make(chan struct{})}
	close(c.resumed)
	c.alive, c.kill = context.WithCancel(w.ctx)
	c.cloud = cloud.New(cloud.Config{AWS: aws.Config{Region: w.sim.Region(), HTTPClient: c, APIOptions: []func(*middleware.Stack) error{c.unsigned}}})
	decorated := driver.WithDesiredState(c.cloud, volume.Tagging{}, w.desiredState)
	groups := driver.GroupConfig{Cloud: c.cloud}
	if w.kubernetes {
		decorated, groups.Recorded = driver.WithRecordedSnapshots(decorated, w.recordedSnapshot), w.recordedGroup
		c.cloud.SetOutOfService(w.isOutOfService)
	}
	c.groups = driver.NewGroupController(groups)
	c.ControllerServer = driver.NewController(driver.ControllerConfig{Cloud: decorated})
	return c
}

// unsigned leaves the SDK its encoding and decoding. Finding the endpoint and signing would double the cost of a history.
// In their place a request waits out a pause, so that the process resumes at the worst moment: with the request all but sent.
func (c *controller) unsigned(stack *middleware.Stack) error {
	stack.Build.Clear()
	stack.Finalize.Clear()
	return stack.Finalize.Add(middleware.FinalizeMiddlewareFunc("pause",
		func(ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler) (middleware.FinalizeOutput, middleware.Metadata, error) {
			c.awaitResume()
			return next.HandleFinalize(ctx, in)
		}), middleware.After)
}

func (c *controller) awaitResume() {
	c.world.mu.Lock()
	resumed := c.resumed
	c.world.mu.Unlock()
	select {
	case <-resumed:
	case <-c.alive.Done():
	}
}

// Do is the process's way to EC2.
func (c *controller) Do(req *http.Request) (*http.Response, error) {
	broken := &net.OpError{Op: "read", Net: "tcp", Err: syscall.ECONNRESET}
	if c.alive.Err() != nil {
		return nil, broken
	}
	waiting, reset := context.WithCancel(req.Context())
	defer reset()
	defer context.AfterFunc(c.alive, reset)()
	req.Header.Set("Authorization", "AWS4-HMAC-SHA256 Credential=HISTORIES/")
	w := c.world
	w.mu.Lock()
	req.Header.Set("User-Agent", strconv.Itoa(len(w.flights)))
	w.flights = append(w.flights, flight{sender: c, waiting: waiting, reset: reset})
	w.mu.Unlock()

	response, err := w.sim.RoundTrip(req.WithContext(waiting))
	if err != nil && req.Context().Err() == nil {
		err = broken
	}
	c.awaitResume()
	return response, err
}

// lease says which replica's copy of a sidecar is at work. The world's mutex guards it.
type lease struct {
	sidecar string
	timeout time.Duration

	leader *controller // nil between two terms
	term   *term
	// elected is closed when the next term begins.
	elected chan struct{}
}

// term is one leader's time. Its context ends when the leader learns that it is over, which a paused one does late.
type term struct {
	context.Context
	end context.CancelFunc
	// fenced ends once the leader cannot be sure of its Lease.
	fenced context.Context
	fence  context.CancelFunc
	// replaced is closed when the next term begins.
	replaced chan struct{}
}

func (t *term) checkFence() error {
	if t.fenced.Err() != nil {
		return errors.New("the Lease may have expired")
	}
	return nil
}

// elect begins a term, on the other replica if this one is down.
func (w *world) elect(l *lease, replica int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l.leader = w.replicas[replica]; l.leader.alive.Err() != nil {
		l.leader = w.replicas[1-replica]
	}
	if l.term != nil {
		close(l.term.replaced)
	}
	l.term = &term{replaced: make(chan struct{})}
	l.term.Context, l.term.end = context.WithCancel(l.leader.alive)
	l.term.fenced, l.term.fence = context.WithCancel(context.Background())
	if l.sidecar == "attacher" {
		l.leader.cloud.TakeOver()
	}
	close(l.elected)
}

// depose ends the term of a sidecar, if it runs beside this process.
func (w *world) depose(l *lease, c *controller) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l.leader != c {
		return false
	}
	l.term.end()
	l.leader, l.elected = nil, make(chan struct{})
	return true
}

// expiry is when another replica takes a Lease that was not released: it lasts 15 s, and is renewed and polled every 5.
func (d dice) expiry() time.Duration { return d.between(10*time.Second, 20*time.Second) }

// moveLease gives a sidecar's work to the other replica. After a release, or if the old leader went on
// until its renew deadline, the new one can begin at once.
func (w *world) moveLease(d dice, l *lease, from *controller) {
	if w.depose(l, from) {
		w.note("the %s beside %s stops leading", l.sidecar, from.process)
		w.after(oneOf(d, d.expiry(), d.between(time.Millisecond, 3*time.Second)), func() { w.elect(l, 1-from.replica) })
	}
}

// pause stops a process for a while, as a starved or frozen container does. Its sidecars go on, and call in vain. If its
// attacher leads and the Lease runs out, the other replica takes over, and this one learns of it only a while after it has resumed.
func (w *world) pause(d dice, c *controller) {
	lasts, resumed := oneOf(d, d.between(time.Second, 5*time.Second), d.between(20*time.Second, 90*time.Second)), make(chan struct{})
	l := w.attacher
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.paused {
		return
	}
	w.paused, c.resumed = true, resumed
	w.history.events = append(w.history.events, event{time.Now(), fmt.Sprintf("fault   %s is paused for %v", c.process, lasts)})
	w.after(lasts, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.paused = false
		close(resumed)
	})
	if l.leader != c || lasts < 20*time.Second {
		return
	}
	// The last renewal was up to 2 s ago, and holds for 10.
	old := l.term
	w.after(d.between(8*time.Second, 10*time.Second), old.fence)
	w.after(lasts+d.between(0, 10*time.Second), old.end)
	l.leader, l.elected = nil, make(chan struct{})
	w.after(d.between(13*time.Second, 18*time.Second), func() { w.elect(l, 1-c.replica) })
}

// crash kills a process. Its sidecars go on beside its successor if that starts before their Leases expire.
func (w *world) crash(d dice, c *controller) {
	w.mu.Lock()
	bothUp := w.replicas[0].alive.Err() == nil && w.replicas[1].alive.Err() == nil && c.alive.Err() == nil
	if bothUp {
		c.kill()
	}
	w.mu.Unlock()
	if !bothUp {
		return
	}
	w.note("%s is killed", c.process)
	down := oneOf(d, d.between(100*time.Millisecond, 2*time.Second), d.between(2*time.Second, 30*time.Second))
	w.after(down, func() {
		next := w.start(process{c.replica, c.run + 1})
		w.mu.Lock()
		defer w.mu.Unlock()
		w.replicas[c.replica] = next
	})
	for _, l := range []*lease{w.provisioner, w.attacher, w.resizer, w.snapshotter} {
		gap, replica := d.expiry(), 1-c.replica
		if back := down + d.between(time.Millisecond, time.Second); back < gap {
			gap, replica = back, c.replica
		}
		if w.depose(l, c) {
			w.after(gap, func() { w.elect(l, replica) })
		}
	}
}

// leader waits until a copy of the sidecar is at work. It returns nil if the history has ended.
func (w *world) leader(l *lease) (*controller, *term) {
	for w.ctx.Err() == nil {
		w.mu.Lock()
		leader, term, elected := l.leader, l.term, l.elected
		w.mu.Unlock()
		if leader != nil {
			return leader, term
		}
		select {
		case <-elected:
		case <-w.ctx.Done():
		}
	}
	return nil, nil
}

// try makes one call as the sidecar does, and records it. send fills in what the reply says.
func (w *world) try(l *lease, d dice, c call, limit time.Duration, send func(context.Context, csi.ControllerServer, *call) error) *call {
	leader, term := w.leader(l)
	if leader == nil {
		c.code = codes.Canceled
		return &c
	}
	c.process, c.start = leader.process, time.Now()
	w.mu.Lock()
	w.history.calls = append(w.history.calls, &c)
	w.mu.Unlock()
	w.beforeCall(d, l, leader)

	ctx, cancel := context.WithTimeout(handover.WithFence(term.Context, term.checkFence), l.timeout)
	defer func() { cancel() }()
	if limit > 0 {
		defer time.AfterFunc(limit, cancel).Stop()
	}
	// The next leader does not wait for one that is paused.
	answered, handled := make(chan *status.Status, 1), c
	go func() {
		leader.awaitResume()
		answer := status.Convert(send(ctx, leader, &handled))
		leader.awaitResume()
		answered <- answer
	}()
	answer := status.New(codes.Canceled, "")
	select {
	case answer = <-answered:
		c = handled
	case <-ctx.Done():
	case <-term.replaced:
		context.AfterFunc(term.Context, cancel)
		cancel = func() {}
	}
	if err := cmp.Or(ctx.Err(), handover.CheckFence(ctx)); err != nil {
		answer = status.New(cmp.Or(status.FromContextError(ctx.Err()).Code(), codes.Canceled), err.Error())
	}
	c.end, c.code, c.message = time.Now(), answer.Code(), answer.Message()
	return &c
}
