package top

import (
	"math"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
)

// Rates are means over the time between two readings.
type Rates struct {
	Seconds float64             `json:"seconds"`
	Source  usage.CounterSource `json:"source"`
	Total   Flow                `json:"total"`
	Read    Flow                `json:"read"`
	Write   Flow                `json:"write"`
	// Exceeded is the share of the time, from 0 to 1, for which demand was over each limit. Only EBS counts that.
	Exceeded map[volume.Reason]float64 `json:"exceeded,omitempty"`
}

// Flow is reads, writes or both.
type Flow struct {
	IOPS float64 `json:"iops"`
	// Throughput is in MiB/s.
	Throughput float64 `json:"throughput"`
	// LatencyMillis is 0 if no request completed.
	LatencyMillis float64 `json:"latencyMillis"`
}

// ratesBetween returns nil unless both readings are of one attachment, by one source.
func ratesBetween(first, last usage.VolumeIO) *Rates {
	a, b := first.Counters, last.Counters
	if a == nil || b == nil || first.Device != last.Device || a.Source != b.Source || !b.Time.After(a.Time) {
		return nil
	}
	fell := false
	rise := func(from, to uint64) float64 {
		fell = fell || to < from
		return float64(to - from)
	}
	seconds := b.Time.Sub(a.Time).Seconds()
	flow := func(from, to usage.Transfers) Flow {
		ops := rise(from.Ops, to.Ops)
		return Flow{round(ops / seconds), round(rise(from.Bytes, to.Bytes) / (1 << 20) / seconds), round(rise(from.Microseconds, to.Microseconds) / 1e3 / max(1, ops))}
	}
	r := &Rates{Seconds: round(seconds), Source: b.Source, Total: flow(both(a), both(b)), Read: flow(a.Read, b.Read), Write: flow(a.Write, b.Write)}
	if from, to := a.Exceeded, b.Exceeded; from != nil && to != nil {
		share := func(from, to uint64) float64 { return round(min(1, rise(from, to)/1e6/seconds)) }
		r.Exceeded = map[volume.Reason]float64{
			usage.AtVolumeIOPS: share(from.VolumeIOPS, to.VolumeIOPS), usage.AtVolumeThroughput: share(from.VolumeThroughput, to.VolumeThroughput),
			usage.AtInstanceIOPS: share(from.InstanceIOPS, to.InstanceIOPS), usage.AtInstanceThroughput: share(from.InstanceThroughput, to.InstanceThroughput),
		}
	}
	if fell {
		return nil
	}
	return r
}

func both(c *usage.Counters) usage.Transfers {
	return usage.Transfers{Ops: c.Read.Ops + c.Write.Ops, Bytes: c.Read.Bytes + c.Write.Bytes, Microseconds: c.Read.Microseconds + c.Write.Microseconds}
}

func round(x float64) float64 { return math.Round(x*1e3) / 1e3 }

// total adds up the IOPS and throughput of all the driver's volumes on a node.
func total(first, last usage.IOReport) (sum Flow) {
	for id, io := range last.Volumes {
		if r := ratesBetween(first.Volumes[id], io); r != nil {
			sum.IOPS, sum.Throughput = sum.IOPS+r.Total.IOPS, sum.Throughput+r.Total.Throughput
		}
	}
	return sum
}
