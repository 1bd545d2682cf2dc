package ec2sim

import (
	"slices"
	"time"
)

// State is the state of a volume, attachment, modification, snapshot or instance, spelled as EC2 spells it.
type State string

// The states of a volume. EC2 does not list a Deleted one.
const (
	Creating  State = "creating"
	Available State = "available"
	InUse     State = "in-use"
	Deleting  State = "deleting"
	Deleted   State = "deleted"
	Errored   State = "error"
)

// The states of an attachment. A Detached one is absent from [Volume.Attachments].
const (
	Attaching State = "attaching"
	Attached  State = "attached"
	Detaching State = "detaching"
	Busy      State = "busy"
	Detached  State = "detached"
)

// The states of a modification.
const (
	Modifying  State = "modifying"
	Optimizing State = "optimizing"
	Completed  State = "completed"
	Failed     State = "failed"
)

// Pending is the first state of a snapshot, before Completed or Errored, and of an instance.
const Pending State = "pending"

// The other states of an instance. A Deleted one has dropped from the listing.
const (
	Running      State = "running"
	Stopping     State = "stopping"
	Stopped      State = "stopped"
	ShuttingDown State = "shutting-down"
	Terminated   State = "terminated"
)

// The states of a Multi-AZ volume's replication, and of its readiness to fail over.
const (
	InSync     State = "in-sync"
	CatchingUp State = "catching-up"
	OutOfSync  State = "out-of-sync"
	Ready      State = "ready"
	NotReady   State = "not-ready"
)

// The bad results of the check io-performance.
const (
	Degraded         State = "degraded"
	SeverelyDegraded State = "severely-degraded"
	Stalled          State = "stalled"
)

// InsufficientData is the result of any status check that has none.
const InsufficientData State = "insufficient-data"

// Shape is what a modification can change.
type Shape struct {
	Type        string
	GiB         int
	IOPS        int
	Throughput  int // MiB/s
	MultiAttach bool
	// TrimOnAttach becomes the Trim of later attachments.
	TrimOnAttach bool
}

// Volume is an EBS volume as it truly is. Its Shape is the usable one, which changes when a modification leaves Modifying.
type Volume struct {
	ID    string
	State State
	Shape
	// Zone is the active one. Only a Multi-AZ volume has a StandbyZone.
	Zone, StandbyZone  string
	OutpostARN         string
	Encrypted          bool
	KMSKey             string
	SnapshotID         string
	SourceVolumeID     string
	InitializationRate int
	Initializing       bool
	FastRestored       bool
	// Impaired disables I/O.
	Impaired bool
	// Performance, if set, is the result of the check io-performance, which only attached volumes of types with IOPS have.
	Performance State
	// Replication is the state of the standby. A failover needs InSync.
	Replication    State
	CatchUpPercent int
	// Readiness, if set, replaces what the status would say. NotReady also refuses a failover; Ready allows none by itself.
	Readiness State
	// FailingOver is set until the zones swap. The simulator keeps it.
	FailingOver bool
	// Writers are the instances whose writes would reach the volume. The simulator keeps them.
	Writers []string
	// Root marks an instance's boot volume.
	Root        bool
	ClientToken string
	Created     time.Time
	Tags        map[string]string
	Attachments []Attachment
	// Modification is the latest one. Its State is empty if there was none.
	Modification Modification
}

// Attachment returns the volume's attachment to an instance. Its State is Detached if there is none.
func (v Volume) Attachment(instanceID string) Attachment {
	if i := slices.IndexFunc(v.Attachments, func(a Attachment) bool { return a.InstanceID == instanceID }); i >= 0 {
		return v.Attachments[i]
	}
	return Attachment{VolumeID: v.ID, InstanceID: instanceID, State: Detached}
}

// Attachment joins a volume to an instance.
type Attachment struct {
	VolumeID   string
	InstanceID string
	State      State
	Device     string
	Card       int
	Started    time.Time
	// Zone is the instance's.
	Zone string
	Trim bool
	// Plugged says that it has been Attached, so the instance has the device.
	Plugged bool
}

// Modification is a change of a volume's shape.
type Modification struct {
	State    State
	From, To Shape
	// FromStandby and ToStandby differ if it moves the standby.
	FromStandby, ToStandby string
	Started                time.Time
	// Ends is when it ended or, while it is Optimizing, is due to end.
	Ends time.Time
}

// Snapshot is an EBS snapshot.
type Snapshot struct {
	ID          string
	State       State
	VolumeID    string
	GiB         int
	Description string
	// Owner is an account. Another account's snapshot counts as shared with this one: it can be listed and restored.
	Owner      string
	OutpostARN string
	Encrypted  bool
	KMSKey     string
	// Started is the moment whose data it holds.
	Started time.Time
	// Group is the same for the snapshots of one CreateSnapshots call. No reply shows it.
	Group string
	// DeleteWhenDone marks a pending snapshot that was deleted. See Quirks.DeletedPendingLingers.
	DeleteWhenDone bool
	Tags           map[string]string
	// FastRestoreZones are the names of the zones in which fast restore is on.
	FastRestoreZones []string
	LockMode         string
	LockedUntil      time.Time
	CoolOffUntil     time.Time
	// ImageID names an AMI that keeps the snapshot from being deleted.
	ImageID string
}

// Instance is an EC2 instance.
type Instance struct {
	ID    string
	State State
	// Type defaults to m5.large, which shares 27 slots between volumes and further network interfaces. Also built in:
	// m5d.large (26), g4dn.xlarge (25), g5.48xlarge (9), d3.8xlarge (3); m7i.large (32), m7i.48xlarge (128),
	// m7i.metal-24xl (39) and r8gb.48xlarge (128 on two cards) with dedicated slots; m4.large and t2.medium (40) on Xen.
	Type       string
	Zone       string
	OutpostARN string
	Tags       map[string]string
	// NetworkInterfaces is their number, at least 1.
	NetworkInterfaces int
	// Hibernation says that the instance is configured for it.
	Hibernation bool
	// StateReason is a code such as Client.UserInitiatedHibernate or Server.SpotInstanceTermination.
	// It defaults to Client.UserInitiatedShutdown when the instance stops running.
	StateReason string
	// HiddenDevices are names that the AMI holds and that DescribeInstances does not show.
	HiddenDevices []string
	// DevDir is the instance's /dev, such as /proc/PID/root/dev. See [Config.DiskDir].
	DevDir string
	// Metadata says how [Sim.IMDS] answers.
	Metadata MetadataMode

	// The simulator keeps the rest.
	Launched time.Time
	// Attachments include the root volume's, which comes first.
	Attachments []Attachment
	// BootDevices are the names that were attached at the last start, apart from the root's. IMDS shows these.
	BootDevices []string
}

// MetadataMode is how an instance's metadata service behaves.
type MetadataMode int

// The modes of a metadata service.
const (
	MetadataEnabled MetadataMode = iota
	// MetadataDisabled answers 403.
	MetadataDisabled
	// MetadataOutOfReach never answers a request for a token, which is what a pod sees at a hop limit of 1.
	MetadataOutOfReach
)
