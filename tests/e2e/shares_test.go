package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// A span is a stretch of time. The API server, the plugins and the simulator all read one machine's clock.
type span struct{ start, end time.Time }

func (s span) length() time.Duration { return max(0, s.end.Sub(s.start)) }

func (s span) overlap(other span) span {
	if other.start.After(s.start) {
		s.start = other.start
	}
	if other.end.Before(s.end) {
		s.end = other.end
	}
	return s
}

// covered returns how much of the span lies within any of the parts.
func (s span) covered(parts []span) (total time.Duration) {
	for _, part := range slices.SortedFunc(slices.Values(parts), func(a, b span) int { return a.start.Compare(b.start) }) {
		if part = part.overlap(s); part.length() > 0 {
			total, s.start = total+part.length(), part.end
		}
	}
	return total
}

// A request is one that Cleat served: from its first arrival to its success, so with any failed tries and their back-off.
type request struct {
	name string
	span
	// ec2 has the parts in which EC2 did the work, if it had any.
	ec2 []span
}

// shares say where the time of something that a user waited for went.
type shares struct {
	ec2, kubernetes, cleat time.Duration
	// byRequest breaks Cleat's share down.
	byRequest []string
}

// split gives Cleat the time of its requests, less EC2's part of each, and Kubernetes the time between them.
func split(whole span, requests ...request) shares {
	s := shares{kubernetes: whole.length()}
	for _, r := range requests {
		served := r.overlap(whole)
		ec2 := served.covered(r.ec2)
		s.ec2 += ec2
		s.cleat += served.length() - ec2
		s.kubernetes -= served.length()
		s.byRequest = append(s.byRequest, fmt.Sprintf("%s %.2f", r.name, (served.length()-ec2).Seconds()))
	}
	return s
}

func (s shares) total() time.Duration { return s.ec2 + s.kubernetes + s.cleat }

func (s shares) String() string {
	return fmt.Sprintf("%.2f s: EC2 %.2f, Kubernetes %.2f, Cleat %.2f (%s)",
		s.total().Seconds(), s.ec2.Seconds(), s.kubernetes.Seconds(), s.cleat.Seconds(), strings.Join(s.byRequest, ", "))
}

// mean is used in place of a median because the means of the shares add up to that of the total.
func mean(samples []shares) (m shares) {
	n := time.Duration(len(samples))
	for _, s := range samples {
		m = shares{ec2: m.ec2 + s.ec2/n, kubernetes: m.kubernetes + s.kubernetes/n, cleat: m.cleat + s.cleat/n}
	}
	return m
}

func TestSplit(t *testing.T) {
	between := func(start, end int64) span { return span{time.Unix(start, 0), time.Unix(end, 0)} }
	got := split(between(0, 100),
		request{"create", between(10, 20), []span{between(14, 18), between(11, 16)}},
		request{"detach", between(30, 40), []span{between(32, 45)}}, // answered before lagging reads would show the work done
		request{name: "stage", span: between(50, 54)},
		request{name: "publish", span: between(99, 105)},
	)
	if want := "100.00 s: EC2 15.00, Kubernetes 75.00, Cleat 10.00 (create 3.00, detach 2.00, stage 4.00, publish 1.00)"; got.String() != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

// A timeline finds what happened to a volume from some moment on: in the audit log, the plugins' logs and the simulator.
type timeline struct {
	*cluster.Cluster
	since  time.Time
	pv, id string
	// lag is how late every read shows EC2's work. That time counts as EC2's.
	lag time.Duration
}

func newTimeline(c *cluster.Cluster, claim string, since time.Time, lag time.Duration) timeline {
	pv := c.PV(claim)
	return timeline{c, since, pv.Name, pv.Spec.CSI.VolumeHandle, lag}
}

// firstWrite waits for the first successful write to a resource that a function picks by its verb and the stored object.
func firstWrite[T any](l timeline, resource, name string, picks func(verb string, object *T) bool) (found cluster.Write) {
	l.Eventually(fmt.Sprintf("the audit log has the write to %s %s", resource, name), func() error {
		for _, found = range l.Writes(resource, name) {
			if found.Received.Before(l.since) || found.Code >= http.StatusMultipleChoices {
				continue
			}
			var object T
			if json.Unmarshal(found.Response, &object) == nil && picks(found.Verb, &object) {
				return nil
			}
		}
		return errors.New("it has not")
	})
	return found
}

// rpc spans the calls of a method up to the first that succeeded. Its subject is the id or the name in the request.
func (l timeline) rpc(workload, method, subject string) (s span) {
	l.Eventually(fmt.Sprintf("%s has logged %s of %s", workload, method, subject), func() error {
		var calls []cluster.CSICall
		for _, pod := range l.DriverPods(workload) {
			calls = append(calls, l.CSICalls(pod)...)
		}
		calls = slices.DeleteFunc(calls, func(call cluster.CSICall) bool {
			return call.Method != method || call.Start.Before(l.since) || call.Volume != subject && call.Name != subject
		})
		slices.SortFunc(calls, func(a, b cluster.CSICall) int { return a.Start.Compare(b.Start) })
		succeeded := slices.IndexFunc(calls, func(call cluster.CSICall) bool { return call.Code == "" })
		if succeeded < 0 {
			return fmt.Errorf("it has the calls %v", calls)
		}
		s = span{calls[0].Start, calls[succeeded].End}
		return nil
	})
	return s
}

// mutation returns the call of an action that EC2 acted on.
func (l timeline) mutation(action string) ec2sim.Call {
	calls := slices.DeleteFunc(l.CallsFor(l.id, action), func(call ec2sim.Call) bool { return !call.Applied || call.Start.Before(l.since) })
	if len(calls) != 1 {
		l.Must(fmt.Errorf("%s of %s took effect %d times", action, l.id, len(calls)))
	}
	return calls[0]
}

// work spans from a mutation's arrival at EC2 until reads show the volume as done.
func (l timeline) work(action string, done func(ec2sim.Volume) bool) []span {
	call := l.mutation(action)
	end, ok := l.EC2.VolumeHistory(l.id).When(call.Handled, done)
	if !ok {
		l.Must(fmt.Errorf("%s of %s was answered, but EC2 has not done it", action, l.id))
	}
	return []span{{call.Start, end.Add(l.lag)}}
}

func (l timeline) onNode(method string) request {
	return request{name: method, span: l.rpc(cluster.NodePlugin, method, l.id)}
}

func (l timeline) create() request {
	return request{"create", l.rpc(cluster.Controller, "CreateVolume", l.pv), l.work("CreateVolume", isAvailable)}
}

func isAvailable(v ec2sim.Volume) bool { return v.State == ec2sim.Available }

// attach and detach go by the VolumeAttachment, since the attacher is part of Cleat.
func (l timeline) attach(node string) request {
	asked := l.attachmentWrite(node, func(verb string, _ *storagev1.VolumeAttachment) bool { return verb == "create" })
	done := l.attachmentWrite(node, func(_ string, va *storagev1.VolumeAttachment) bool { return va.Status.Attached })
	to := l.Node(node)
	ec2 := l.work("AttachVolume", func(v ec2sim.Volume) bool { return v.Attachment(to.InstanceID).State == ec2sim.Attached })
	if before, existed := l.EC2.VolumeHistory(l.id).At(l.since); existed && before.Zone != to.Zone {
		ec2 = append(ec2, l.work("FailoverVolumes", func(v ec2sim.Volume) bool { return v.Zone == to.Zone })...)
	}
	return request{"attach", span{asked.Received, done.Time}, ec2}
}

func (l timeline) detach(node string) request {
	asked := l.attachmentWrite(node, func(verb string, _ *storagev1.VolumeAttachment) bool { return verb == "delete" })
	done := l.attachmentWrite(node, func(verb string, va *storagev1.VolumeAttachment) bool {
		return verb != "delete" && va.DeletionTimestamp != nil && len(va.Finalizers) == 0
	})
	return request{"detach", span{asked.Received, done.Time}, l.work("DetachVolume", isAvailable)}
}

func (l timeline) attachmentWrite(node string, picks func(verb string, va *storagev1.VolumeAttachment) bool) cluster.Write {
	return firstWrite(l, "volumeattachments", "", func(verb string, va *storagev1.VolumeAttachment) bool {
		return ptr.Deref(va.Spec.Source.PersistentVolumeName, "") == l.pv && va.Spec.NodeName == node && picks(verb, va)
	})
}
