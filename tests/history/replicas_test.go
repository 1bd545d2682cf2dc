package history

import (
	"context"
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
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
)

// controller is a running process.
type controller struct {
	csi.ControllerServer
	process
	world *world
	cloud *cloud.Cloud
	alive context.Context
	kill  context.CancelFunc
}

// flight is a request as its sender sees it. The User-Agent carries its number to the simulator's log.
type flight struct {
	sender *controller
	// waiting ends when the sender gives up, and reset breaks the connection.
	waiting context.Context
	reset   context.CancelFunc
	// term ends when the sidecar behind the request stops leading.
	term context.Context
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
	c := &controller{process: p, world: w}
	c.alive, c.kill = context.WithCancel(w.ctx)
	c.cloud = cloud.New(cloud.Config{AWS: aws.Config{Region: w.sim.Region(), HTTPClient: c, APIOptions: []func(*middleware.Stack) error{unsigned}}})
	c.ControllerServer = driver.NewController(driver.ControllerConfig{Cloud: c.cloud, Wish: w.Wish})
	return c
}

// unsigned leaves the SDK its encoding and decoding. Finding the endpoint and signing would double the cost of a history.
func unsigned(stack *middleware.Stack) error {
	stack.Build.Clear()
	stack.Finalize.Clear()
	return nil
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
	return response, err
}

// lease says which replica's copy of a sidecar is at work. The world's mutex guards it.
type lease struct {
	sidecar string
	timeout time.Duration

	leader *controller // nil between two terms
	term   context.Context
	end    context.CancelFunc
	// elected is closed when the next term begins.
	elected chan struct{}
}

// elect begins a term, on the other replica if this one is down.
func (w *world) elect(l *lease, replica int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if l.leader = w.replicas[replica]; l.leader.alive.Err() != nil {
		l.leader = w.replicas[1-replica]
	}
	l.term, l.end = context.WithCancel(l.leader.alive)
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
	l.end()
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
func (w *world) leader(l *lease) (*controller, context.Context) {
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

	ctx, cancel := context.WithTimeout(term, l.timeout)
	defer cancel()
	if limit > 0 {
		defer time.AfterFunc(limit, cancel).Stop()
	}
	answer := status.Convert(send(ctx, leader, &c))
	if ctx.Err() != nil {
		answer = status.FromContextError(ctx.Err())
	}
	c.end, c.code, c.message = time.Now(), answer.Code(), answer.Message()
	return &c
}
