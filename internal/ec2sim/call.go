package ec2sim

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Call is one HTTP request to EC2 or STS.
type Call struct {
	Action    string
	AccessKey string
	UserAgent string
	// Params are as on the wire, such as "VolumeId" or "Filter.1.Value.2".
	Params url.Values
	// Resources are the ids that the call names, in parameters or filters. The id of what it created comes first,
	// and the volumes that it selected by instance come last.
	Resources []string
	// Start is its arrival and End its answer, zero while in flight. Handled is when EC2 acted on it or refused it.
	Start, Handled, End time.Time
	// Code is the error code that the caller got, empty for success, NoReply or ProxyReply.
	Code string
	// Applied says that the call changed something, whatever the caller was told.
	Applied bool
}

// NoReply is the Code of a call whose connection broke or whose caller left.
const NoReply = "NoReply"

// ProxyReply is the Code of a call that was answered with [Fault.Body].
const ProxyReply = "ProxyReply"

// Names reports whether the call names a resource.
func (c Call) Names(id string) bool { return slices.Contains(c.Resources, id) }

// Fault is what goes wrong with one call. The zero value is nothing.
type Fault struct {
	// Code answers with this error. Message is optional, and Status defaults to what EC2 uses for the code.
	Code    string
	Message string
	Status  int
	// Body answers in EC2's place, as a proxy would: with this body, no request id, and Status, which defaults to 200.
	Body *string
	// Drop breaks the connection in place of an answer.
	Drop bool
	// Hang never answers.
	Hang bool
	// Delay and Until pause the call: for a time, and until the channel is closed.
	Delay time.Duration
	Until <-chan struct{}
	// After lets the call take effect before any of the above happens. Fault{After: true, Drop: true} is a lost reply.
	After bool
	// Outlive lets a call take effect even if its caller has left by then, as a request held up in the network does.
	Outlive bool

	// Stale is added to the age of this read.
	Stale time.Duration
	// Stall leaves the work that this call starts unfinished for ever. A stalled attach can still be detached.
	Stall bool
	// FailWork makes the work that this call starts fail: a volume or snapshot ends in error, a modification in failed,
	// and an attach or a failover comes undone. Of a group of snapshots, the last to finish fails.
	FailWork bool
}

type hook struct{ decide func(Call) Fault }

// Intercept has decide called as each call arrives, until remove is called. Of several hooks, the first one to return a
// fault wins. Hooks run concurrently, on the caller's goroutine; they may use the simulator.
func (s *Sim) Intercept(decide func(Call) Fault) (remove func()) {
	s.lock()
	defer s.unlock()
	added := &hook{decide}
	s.hooks = append(slices.Clip(s.hooks), added)
	return func() {
		s.lock()
		defer s.unlock()
		s.hooks = slices.DeleteFunc(slices.Clone(s.hooks), func(h *hook) bool { return h == added })
	}
}

// Inject gives the next call of an action a fault. The channel is closed when that call arrives.
func (s *Sim) Inject(action string, fault Fault) <-chan struct{} {
	arrived, unused := make(chan struct{}), make(chan struct{}, 1)
	unused <- struct{}{}
	s.Intercept(func(c Call) Fault {
		if c.Action != action {
			return Fault{}
		}
		select {
		case <-unused:
			close(arrived)
			return fault
		default:
			return Fault{}
		}
	})
	return arrived
}

// RoundTrip serves EC2 and STS in memory, whatever host the request names.
func (s *Sim) RoundTrip(req *http.Request) (*http.Response, error) {
	answer, ok := s.serve(req)
	if !ok {
		if err := req.Context().Err(); err != nil {
			return nil, err
		}
		return nil, &net.OpError{Op: "read", Net: "tcp", Err: syscall.ECONNRESET}
	}
	return &http.Response{
		Status: fmt.Sprintf("%d %s", answer.status, http.StatusText(answer.status)), StatusCode: answer.status,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header:        s.header(answer),
		Body:          io.NopCloser(bytes.NewReader(answer.body)),
		ContentLength: int64(len(answer.body)),
		Request:       req,
	}, nil
}

// ServeHTTP serves EC2 and STS.
func (s *Sim) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	answer, ok := s.serve(req)
	if !ok {
		panic(http.ErrAbortHandler)
	}
	maps.Copy(w.Header(), s.header(answer))
	w.WriteHeader(answer.status)
	_, _ = w.Write(answer.body)
}

func (s *Sim) header(answer reply) http.Header {
	if answer.fromProxy {
		return http.Header{"Content-Type": {http.DetectContentType(answer.body)}, "Date": {s.dateHeader()}}
	}
	return http.Header{"Content-Type": {contentType}, "X-Amzn-Requestid": {answer.requestID}, "Date": {s.dateHeader()}}
}

const (
	contentType = "text/xml;charset=UTF-8"
	maxBody     = 1 << 20
)

// serve takes a call from arrival to answer. It returns false if there is no answer.
func (s *Sim) serve(req *http.Request) (reply, bool) {
	r, err := parseRequest(req)
	if err != nil {
		return r.reply(refuse("MalformedQueryString", "%v", err)), true
	}
	call, hooks, latency, open := s.arrive(r, req.UserAgent())
	if !open {
		return reply{}, false
	}
	defer s.inFlight.Done()
	for _, h := range hooks {
		if r.fault = h.decide(call); r.fault != (Fault{}) {
			break
		}
	}
	if !r.fault.Outlive {
		return s.process(req.Context(), r, latency)
	}
	var answer reply
	answered := make(chan bool, 1)
	s.inFlight.Go(func() {
		var ok bool
		answer, ok = s.process(req.Context(), r, latency)
		answered <- ok
	})
	select {
	case ok := <-answered:
		return answer, ok
	case <-req.Context().Done():
		return reply{}, false
	}
}

func (s *Sim) arrive(r *request, userAgent string) (call Call, hooks []*hook, latency time.Duration, open bool) {
	s.lock()
	defer s.unlock()
	if s.isClosed() {
		return call, nil, 0, false
	}
	s.inFlight.Add(1)
	call = Call{Action: r.action, AccessKey: r.accessKey, UserAgent: userAgent, Params: r.params, Resources: r.resources(), Start: s.now}
	r.serial = len(s.calls)
	s.calls = append(s.calls, call)
	return call, s.hooks, s.draw(s.settings.Latency.request(r.action), r.action, s.subject(r)), true
}

// subject names the volume that a mutation is about, so that its latency can depend on that name.
func (s *Sim) subject(r *request) string {
	if meta, ok := s.meta[r.get("VolumeId")]; ok {
		return meta.name
	}
	return r.get("ClientToken")
}

func (s *Sim) process(ctx context.Context, r *request, latency time.Duration) (answer reply, ok bool) {
	code := NoReply
	defer func() {
		s.lock()
		defer s.unlock()
		s.calls[r.serial].Code, s.calls[r.serial].End = code, s.now
	}()
	inbound, fault := ctx, r.fault
	if fault.Outlive {
		inbound = context.WithoutCancel(ctx)
	}
	if !s.sleep(inbound, latency/2) || !fault.After && !s.applyFault(inbound, fault) {
		return reply{}, false
	}
	var err *Error
	if fault.After || fault.Code == "" && fault.Body == nil {
		err = s.handle(r)
	}
	if fault.After && !s.applyFault(ctx, fault) || !s.sleep(ctx, r.replyDelay+latency-latency/2) {
		return reply{}, false
	}
	if fault.Body != nil {
		code = ProxyReply
		return reply{status: cmp.Or(fault.Status, http.StatusOK), body: []byte(*fault.Body), fromProxy: true}, true
	}
	if fault.Code != "" {
		err = &Error{Code: fault.Code, Message: cmp.Or(fault.Message, "The simulator was told to fail this call."), status: fault.Status}
	}
	if code = ""; err != nil {
		code = err.Code
	}
	return r.reply(err), true
}

// applyFault waits out a fault's pauses, and reports whether the connection is still open.
func (s *Sim) applyFault(ctx context.Context, fault Fault) bool {
	if !s.sleep(ctx, fault.Delay) {
		return false
	}
	if fault.Until != nil && !await(ctx, s.closed, fault.Until) {
		return false
	}
	if fault.Hang {
		return await[struct{}](ctx, s.closed, nil)
	}
	return !fault.Drop
}

func (s *Sim) sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return ctx.Err() == nil
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	return await(ctx, s.closed, timer.C)
}

func await[T any](ctx context.Context, closed <-chan struct{}, ready <-chan T) bool {
	select {
	case <-ready:
		return true
	case <-ctx.Done():
		return false
	case <-closed:
		return false
	}
}

var actions = map[string]func(*Sim, *request) *Error{
	"AttachVolume":                 (*Sim).attachVolume,
	"CopyVolumes":                  (*Sim).copyVolumes,
	"CreateSnapshot":               (*Sim).createSnapshot,
	"CreateSnapshots":              (*Sim).createSnapshots,
	"CreateTags":                   (*Sim).createTags,
	"CreateVolume":                 (*Sim).createVolume,
	"DeleteSnapshot":               (*Sim).deleteSnapshot,
	"DeleteTags":                   (*Sim).deleteTags,
	"DeleteVolume":                 (*Sim).deleteVolume,
	"DescribeAvailabilityZones":    (*Sim).describeZones,
	"DescribeInstanceTypes":        (*Sim).describeInstanceTypes,
	"DescribeInstances":            (*Sim).describeInstances,
	"DescribeLockedSnapshots":      (*Sim).describeLocks,
	"DescribeSnapshots":            (*Sim).describeSnapshots,
	"DescribeVolumeStatus":         (*Sim).describeVolumeStatus,
	"DescribeVolumes":              (*Sim).describeVolumes,
	"DescribeVolumesModifications": (*Sim).describeModifications,
	"DetachVolume":                 (*Sim).detachVolume,
	"EnableFastSnapshotRestores":   (*Sim).enableFastRestores,
	"FailoverVolumes":              (*Sim).failoverVolumes,
	"LockSnapshot":                 (*Sim).lockSnapshot,
	"ModifyVolume":                 (*Sim).modifyVolume,
	"UnlockSnapshot":               (*Sim).unlockSnapshot,
}

func (s *Sim) handle(r *request) *Error {
	s.lock()
	defer s.unlock()
	r.out.skew = s.settings.ClockSkew
	err := s.dispatch(r)
	call := &s.calls[r.serial]
	call.Handled, call.Applied = s.now, err == nil && !isRead(r.action) && !r.changedNothing
	call.Resources = append(slices.Clip(call.Resources), r.reached...)
	if r.created != "" {
		call.Resources = append([]string{r.created}, call.Resources...)
	}
	return err
}

func (s *Sim) dispatch(r *request) *Error {
	if err := s.authenticate(r); err != nil {
		return err
	}
	if r.action == getCallerIdentity {
		writeIdentity(r)
		return nil
	}
	handler, ok := actions[r.action]
	if !ok {
		return invalidAction(r.action)
	}
	if !s.admit(r) {
		return refuse("RequestLimitExceeded", "Request limit exceeded.")
	}
	if err := cmp.Or(s.checkSyntax(r), s.authorize(r)); err != nil {
		return err
	}
	if r.flag("DryRun") {
		return cmp.Or(s.checkDryRun(r), refuse("DryRunOperation", "Request would have succeeded, but DryRun flag is set."))
	}
	r.asOf = s.now
	if isRead(r.action) || s.settings.Quirks.StaleMutations {
		r.asOf = s.now.Add(-r.fault.Stale - s.draw(s.settings.Staleness, "staleness", r.action))
	}
	return handler(s, r)
}

func isRead(action string) bool {
	return strings.HasPrefix(action, "Describe") || action == getCallerIdentity
}
