package usage

import (
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

// IOPath serves an IOReport, on the node plugin's HTTP and health endpoints.
const IOPath = "/v1/io"

// IOReport holds every volume of the driver that is mounted on one node, or whose last stage failed there.
type IOReport struct {
	Volumes map[volume.ID]VolumeIO `json:"volumes"`
}

// VolumeIO is what a node knows of one volume's I/O.
type VolumeIO struct {
	// Device is the whole disk, such as /dev/nvme1n1. It is empty if there is none.
	Device string `json:"device,omitempty"`
	// Counters is nil if there is no disk to read them from.
	Counters *Counters `json:"counters,omitempty"`
	// Conditions is empty for a healthy volume.
	Conditions []Condition `json:"conditions,omitempty"`
}

// Counters count from the attach. Two of them give a rate if they have the same Device and Source, and none has fallen.
type Counters struct {
	// Time is when they were read, by the node's clock. Requests within a second may get the same reading.
	Time   time.Time     `json:"time"`
	Source CounterSource `json:"source"`

	Read  Transfers `json:"read"`
	Write Transfers `json:"write"`
	// QueueLength is the number of requests that wait now.
	QueueLength uint64 `json:"queueLength"`
	// Exceeded is nil unless the Source is EBS.
	Exceeded *Exceeded `json:"exceeded,omitempty"`
}

// CounterSource says who counted.
type CounterSource string

// The kernel's counters stand in where EBS keeps none, as on Xen, and while the disk does not answer.
const (
	FromEBS    CounterSource = "ebs"
	FromKernel CounterSource = "kernel"
)

// Transfers are the completed reads, or the completed writes.
type Transfers struct {
	Ops   uint64 `json:"ops"`
	Bytes uint64 `json:"bytes"`
	// Microseconds is the sum of their latencies.
	Microseconds uint64 `json:"microseconds"`
}

// Exceeded is how many microseconds demand has been over each limit.
type Exceeded struct {
	VolumeIOPS         uint64 `json:"volumeIOPS"`
	VolumeThroughput   uint64 `json:"volumeThroughput"`
	InstanceIOPS       uint64 `json:"instanceIOPS"`
	InstanceThroughput uint64 `json:"instanceThroughput"`
}

// Condition is one thing that is wrong with a volume.
type Condition struct {
	// Reason is also the reason of the Event. It is one of those below, or the cause of a failed stage, such as DiskRefused.
	Reason  volume.Reason `json:"reason"`
	Message string        `json:"message"`
	// Seconds is how long it has lasted, as far as this process has seen.
	Seconds int64 `json:"seconds"`
}

// The reasons of a Condition.
const (
	// Stalled says that requests wait and none completes. aws-ebs-csi-driver has this name for EC2's report of that.
	Stalled   volume.Reason = "IOPerformanceStalled"
	DeadMount               = volume.DeadMount

	AtVolumeIOPS         volume.Reason = "VolumeIOPSExceeded"
	AtVolumeThroughput   volume.Reason = "VolumeThroughputExceeded"
	AtInstanceIOPS       volume.Reason = "InstanceIOPSExceeded"
	AtInstanceThroughput volume.Reason = "InstanceThroughputExceeded"
)

// Recovered is the reason of the Normal Event that follows a Condition's end.
const Recovered volume.Reason = "VolumeRecovered"
