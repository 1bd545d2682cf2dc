//go:build linux

package stats

import (
	"fmt"
	"time"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// stallAfter is how long requests wait, with none completing, until that is a stall.
	stallAfter = 15 * time.Second
	// A volume is held at a limit after sustained windows in a row with demand over it for heldShare of the time,
	// and no longer after as many below freeShare.
	limitWindow, sustained = 30 * time.Second, 2
	heldShare, freeShare   = 0.5, 0.1
)

// limits are the four that the log page counts, each with what helps.
var limits = [...]struct {
	reason       volume.Reason
	microseconds func(*page) uint64
	name, advice string
}{
	{usage.AtVolumeIOPS, func(p *page) uint64 { return p.OverVolumeIOPS }, "its IOPS", "Raise its iops with a VolumeAttributesClass; gp2 gains IOPS with size"},
	{usage.AtVolumeThroughput, func(p *page) uint64 { return p.OverVolumeThroughput }, "its throughput", "Raise its throughput with a VolumeAttributesClass, which may take another type"},
	{usage.AtInstanceIOPS, func(p *page) uint64 { return p.OverInstanceIOPS }, "the instance's IOPS for EBS", instanceAdvice},
	{usage.AtInstanceThroughput, func(p *page) uint64 { return p.OverInstanceThroughput }, "the instance's throughput for EBS", instanceAdvice},
}

const instanceAdvice = "A faster volume will not help: use a larger instance type, or run fewer busy pods on this node"

// diskHealth finds the conditions of one attachment in its counters.
type diskHealth struct {
	attachment

	completed uint64
	// waitingSince is when requests were first seen waiting, with none completed since. It is zero otherwise.
	waitingSince time.Time
	stalled      bool

	// reading is the log page that ends the present window, and windowStart the one that began it.
	reading, windowStart *reading
	limits               [len(limits)]limitState
}

type limitState struct {
	held bool
	// against counts the windows in a row that contradict held.
	against int
}

// observe takes the kernel's counters. Only a completion ends a stall: the queue also looks empty while the controller is reset.
func (d *diskHealth) observe(a host.Activity) {
	if completed := a.Reads.Count + a.Writes.Count + a.Discards.Count + a.Flushes; completed != d.completed {
		d.completed, d.waitingSince, d.stalled = completed, time.Time{}, false
	}
	switch {
	case a.InFlight == 0 && !d.stalled:
		d.waitingSince = time.Time{}
	case d.waitingSince.IsZero():
		d.waitingSince = time.Now()
	case time.Since(d.waitingSince) >= stallAfter:
		d.stalled = true
	}
}

// answers is false for a disk that has completed nothing since the sample before.
// Its log page is left alone: a command that times out makes the kernel reset the controller.
func (d *diskHealth) answers() bool {
	return d.waitingSince.IsZero() || time.Since(d.waitingSince) < sampleInterval
}

// followLimits ends a window if its page has come, and asks for the next when that is due. It never waits.
func (d *diskHealth) followLimits(source *pages) {
	if r := d.reading; r != nil && r != d.windowStart && r.answered() {
		if d.windowStart != nil {
			d.endWindow(d.windowStart, r)
		}
		d.windowStart = r
	}
	due := d.reading == nil || d.reading == d.windowStart && time.Since(d.reading.started) >= limitWindow
	if due && d.hasPage() && d.answers() {
		d.reading = source.start(d.attachment)
	}
}

func (d *diskHealth) endWindow(first, last *reading) {
	if first.err != nil || last.err != nil {
		return
	}
	for i, limit := range limits {
		// Counters that have fallen give a share below zero.
		over := float64(limit.microseconds(last.page)) - float64(limit.microseconds(first.page))
		share, state := over/float64(last.ended.Sub(first.ended).Microseconds()), &d.limits[i]
		if state.against++; state.held && share >= freeShare || !state.held && share < heldShare {
			state.against = 0
		}
		if state.against >= sustained {
			*state = limitState{held: !state.held}
		}
	}
}

func (d *diskHealth) conditions() (found []volume.Notice) {
	if d.stalled {
		found = append(found, volume.Notice{Reason: usage.Stalled, Message: fmt.Sprintf(
			"%s has requests waiting on %s, and has completed none for %s or more. Its pods hang in their I/O. Check the volume's status in EC2, and the node's dmesg",
			d.id, d.device, stallAfter)})
	}
	for i, limit := range limits {
		if d.limits[i].held {
			found = append(found, volume.Notice{Reason: limit.reason, Message: fmt.Sprintf(
				"%s is slowed: its demand has been over %s for most of a minute or more. %s", d.id, limit.name, limit.advice)})
		}
	}
	return found
}
