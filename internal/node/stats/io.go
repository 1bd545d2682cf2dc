//go:build linux

package stats

import (
	"context"
	"time"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// pageWait is how long a report waits for the log pages, before it gives the kernel's counters in their place.
const pageWait = time.Second

func (m *monitor) report(ctx context.Context) (usage.IOReport, error) {
	all, err := m.disks()
	if err != nil {
		return usage.IOReport{}, err
	}
	listed := time.Now()
	report, readings := usage.IOReport{Volumes: map[volume.ID]usage.VolumeIO{}}, map[volume.ID]*reading{}

	m.mu.Lock()
	for handle, conditions := range m.conditions {
		var v usage.VolumeIO
		for _, c := range conditions {
			v.Conditions = append(v.Conditions, usage.Condition{Reason: c.Reason, Message: c.Message, Seconds: int64(time.Since(c.since).Seconds())})
		}
		report.Volumes[handle] = v
	}
	for _, disk := range all {
		if a, d := (attachment{disk.ID, disk.Device}), m.mounted[disk.Handle]; a.hasPage() && (d == nil || d.answers()) {
			readings[disk.Handle] = m.pages.start(a)
		}
	}
	m.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, pageWait)
	defer cancel()
	for _, disk := range all {
		v := report.Volumes[disk.Handle]
		if v.Device = disk.Device; v.Device != "" {
			v.Counters = kernelCounters(disk.Activity, listed)
		}
		if r := readings[disk.Handle]; r != nil {
			if p, err := r.wait(ctx); err == nil {
				v.Counters = p.counters(r.ended)
			}
		}
		report.Volumes[disk.Handle] = v
	}
	return report, nil
}

func kernelCounters(a host.Activity, at time.Time) *usage.Counters {
	transfers := func(r host.Requests) usage.Transfers {
		return usage.Transfers{Ops: r.Count, Bytes: r.Bytes, Microseconds: uint64(r.Time.Microseconds())}
	}
	return &usage.Counters{Time: at, Source: usage.FromKernel, Read: transfers(a.Reads), Write: transfers(a.Writes), QueueLength: a.InFlight}
}

func (p *page) counters(at time.Time) *usage.Counters {
	return &usage.Counters{
		Time: at, Source: usage.FromEBS, QueueLength: p.QueueLength,
		Read:  usage.Transfers{Ops: p.ReadOps, Bytes: p.ReadBytes, Microseconds: p.ReadTime},
		Write: usage.Transfers{Ops: p.WriteOps, Bytes: p.WriteBytes, Microseconds: p.WriteTime},
		Exceeded: &usage.Exceeded{
			VolumeIOPS: p.OverVolumeIOPS, VolumeThroughput: p.OverVolumeThroughput,
			InstanceIOPS: p.OverInstanceIOPS, InstanceThroughput: p.OverInstanceThroughput,
		},
	}
}
