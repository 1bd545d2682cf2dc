package history

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
)

// history is all that the checker goes by.
type history struct {
	calls     []*call
	requests  []request
	desired   []desiredState
	volumes   map[string]ec2sim.History[ec2sim.Volume]
	snapshots map[string]ec2sim.History[ec2sim.Snapshot]
	// unlisted are the instances that EC2 had forgotten by the end.
	unlisted map[string]bool
	// zoneOf has each instance's zone, and outOfServiceSince when a person first said that of it.
	zoneOf            map[string]string
	outOfServiceSince map[string]time.Time
	quirks            ec2sim.Quirks
	// unfinished is set if the workload was still going long after the last fault.
	unfinished bool

	began    time.Time
	lagShape string
	events   []event
}

// desiredState is the size and class that a volume's claim asked for, from a moment on.
type desiredState struct {
	volume string
	since  time.Time
	shape  ec2sim.Shape
}

// event is a line of the timeline.
type event struct {
	at   time.Time
	text string
}

type rpc string

const (
	create         rpc = "CreateVolume"
	remove         rpc = "DeleteVolume"
	publish        rpc = "Publish"
	unpublish      rpc = "Unpublish"
	expand         rpc = "Expand"
	modify         rpc = "Modify"
	snapshot       rpc = "CreateSnapshot"
	removeSnapshot rpc = "DeleteSnapshot"
)

// call is one CSI call. The ids and the device are from the request or from the reply, as the RPC has them.
type call struct {
	rpc        rpc
	process    process
	start, end time.Time

	name, zone             string
	volume, node, snapshot string
	source                 string // the volume to clone
	want                   ec2sim.Shape
	// These are of a group: its volumes, its snapshots, and those that the sidecar had saved before the call.
	volumes, members, recorded []string

	code    codes.Code
	message string
	device  string
	ready   bool
}

// process is one run of a replica's controller.
type process struct{ replica, run int }

func (p process) String() string { return fmt.Sprintf("%c%d", 'a'+p.replica, p.run) }

// request is one HTTP request to EC2.
type request struct {
	ec2sim.Call
	process process
}

func (c *call) during(t time.Time) bool { return !t.Before(c.start) && !t.After(c.end) }

// final reports whether the sidecars take the call's error to mean that nothing is under way. The provisioner
// takes ResourceExhausted as leave to try another zone, and kubelet as leave to fail the pod.
func (c *call) final() bool {
	switch c.code {
	case codes.OK, codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.Aborted:
		return false
	case codes.ResourceExhausted:
		return c.rpc == create || c.rpc == publish
	default:
		return true
	}
}

func (c *call) String() string {
	return words(c.process.String(), string(c.rpc), c.name, c.zone, c.volume, c.node, c.snapshot, shapeText(c.want))
}

func (r request) String() string {
	parts := append([]string{r.process.String(), r.Action}, r.Resources...)
	for _, key := range []string{"AvailabilityZone", "SourceActiveAvailabilityZone", "Device", "Force", "Size", "VolumeType", "Iops", "Throughput"} {
		if r.Params.Has(key) {
			parts = append(parts, key+"="+r.Params.Get(key))
		}
	}
	return words(parts...)
}

func (r request) isRead() bool { return strings.HasPrefix(r.Action, "Describe") }

func words(parts ...string) string {
	return strings.Join(strings.Fields(strings.Join(parts, " ")), " ")
}

func shapeText(s ec2sim.Shape) string {
	text := s.Type
	for i, n := range []int{s.GiB, s.IOPS, s.Throughput} {
		if n != 0 {
			text += fmt.Sprintf(" %d%s", n, []string{"GiB", "IOPS", "MiB/s"}[i])
		}
	}
	return words(text)
}

func volumeText(v ec2sim.Volume) string {
	parts := []string{v.ID, string(v.State), shapeText(v.Shape)}
	if v.StandbyZone != "" {
		parts = append(parts, "active in "+v.Zone)
	}
	for _, a := range v.Attachments {
		parts = append(parts, fmt.Sprintf("[%s %s %s]", a.State, a.InstanceID, a.Device))
	}
	if m := v.Modification; m.State != "" {
		parts = append(parts, fmt.Sprintf("[%s %s]", m.State, shapeText(m.To)))
	}
	return words(parts...)
}

// timeline is the history in order of time, for a person to read.
func (h *history) timeline(withReads bool) string {
	events := slices.Clone(h.events)
	add := func(at time.Time, format string, args ...any) {
		events = append(events, event{at, fmt.Sprintf(format, args...)})
	}
	for _, c := range h.calls {
		add(c.start, "call    %s", c)
		add(c.end, "answer  %s: %s", c, words(c.code.String(), c.device, words(c.members...), c.message))
	}
	for _, w := range h.desired {
		add(w.since, "claim   %s wants [%s]", w.volume, shapeText(w.shape))
	}
	for _, r := range h.requests {
		if r.isRead() && !withReads {
			continue
		}
		fate := "never handled"
		if !r.Handled.IsZero() {
			fate = fmt.Sprintf("handled at %.3f", r.Handled.Sub(h.began).Seconds())
		}
		if r.Applied {
			fate += ", applied"
		}
		add(r.Start, "  send  %s: %s", r, words(fate, r.Code))
	}
	for _, id := range slices.Sorted(maps.Keys(h.volumes)) {
		for _, version := range h.volumes[id] {
			add(version.Since, "  truth %s", volumeText(version.Value))
		}
	}
	for _, id := range slices.Sorted(maps.Keys(h.snapshots)) {
		for _, version := range h.snapshots[id] {
			add(version.Since, "  truth %s %s", id, version.Value.State)
		}
	}
	slices.SortStableFunc(events, func(a, b event) int { return a.at.Compare(b.at) })
	var text strings.Builder
	for _, e := range events {
		fmt.Fprintf(&text, "%8.3f %s\n", e.at.Sub(h.began).Seconds(), e.text)
	}
	return text.String()
}
