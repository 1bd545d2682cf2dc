// Package volume is Cleat's domain: volumes, snapshots, their parameters, and the errors
// that working with them can meet. It knows nothing of the AWS SDK, CSI or Kubernetes.
package volume

import (
	"regexp"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/keys"
)

// DriverName is the name that Cleat shares with aws-ebs-csi-driver.
const DriverName = keys.DriverName

// GiB is the unit in which EBS sizes volumes.
const GiB int64 = 1 << 30

// LocalPrefix starts the handle of a volume that is attached when its node is launched: local-ebs://dev/xvdbz.
const LocalPrefix = "local-ebs://"

// ID names an EBS volume.
type ID string

// InstanceID names an EC2 instance. It is also the CSI node id.
type InstanceID string

// SnapshotID names an EBS snapshot.
type SnapshotID string

var (
	volumeID   = regexp.MustCompile(`^vol-[0-9a-f]{8,32}$`)
	instanceID = regexp.MustCompile(`^i-[0-9a-f]{8,32}$`)
	snapshotID = regexp.MustCompile(`^snap-[0-9a-f]{8,32}$`)
)

// Valid reports whether EC2 could have issued the id.
func (id ID) Valid() bool { return volumeID.MatchString(string(id)) }

// Valid reports whether EC2 could have issued the id.
func (id InstanceID) Valid() bool { return instanceID.MatchString(string(id)) }

// Valid reports whether EC2 could have issued the id.
func (id SnapshotID) Valid() bool { return snapshotID.MatchString(string(id)) }

// IDOfSerial undoes what EBS does to fit a volume id into an NVMe serial. It returns false for any other disk's.
func IDOfSerial(serial string) (ID, bool) {
	digits, ok := strings.CutPrefix(serial, "vol")
	id := ID("vol-" + strings.TrimPrefix(digits, "-"))
	return id, ok && id.Valid()
}

// State is where a volume is in its life.
type State string

// The states of a volume, as EC2 spells them.
const (
	Creating  State = "creating"
	Available State = "available"
	InUse     State = "in-use"
	Deleting  State = "deleting"
	Deleted   State = "deleted"
	Failed    State = "error"
)

// AttachmentState is where an attachment is in its life.
type AttachmentState string

// The states of an attachment, as EC2 spells them. One that is detached is not listed.
const (
	Attaching AttachmentState = "attaching"
	Attached  AttachmentState = "attached"
	Detaching AttachmentState = "detaching"
	Busy      AttachmentState = "busy"
)

// Volume is an EBS volume as one read showed it.
type Volume struct {
	ID    ID
	State State
	Placement
	Settings
	Encrypted   bool
	KMSKey      string
	MultiAttach bool
	Source      Source
	Created     time.Time
	Attachments []Attachment
	Tags        map[string]string
	// Standby is the zone of a Multi-AZ volume's second replica. Placement is then the active one's, and a failover swaps the two.
	Standby Placement
	// TrimOnAttach is what the next attachment will get. It is empty if EC2 does not say.
	TrimOnAttach Trim
}

// MultiAZ reports whether the volume has a standby replica in another zone.
func (v Volume) MultiAZ() bool { return v.Standby != Placement{} }

// Trim says whether a disk takes discards, as EC2 spells it.
type Trim string

// The values of Trim.
const (
	TrimEnabled  Trim = "enabled"
	TrimDisabled Trim = "disabled"
)

// Placement is where a volume lives.
type Placement struct {
	Zone       string
	ZoneID     string
	OutpostARN string
}

// Settings are what a modification can change. In a request, zero means "not asked for".
type Settings struct {
	Type       Type
	SizeGiB    int32
	IOPS       int32
	Throughput int32 // MiB/s
}

// Type is an EBS volume type, such as gp3.
type Type string

// Source is where a volume's first content came from. At most one field is set.
type Source struct {
	Snapshot SnapshotID
	Volume   ID
}

// Attachment ties a volume to an instance.
type Attachment struct {
	Instance InstanceID
	Device   string
	State    AttachmentState
	Since    time.Time
	// Zone is the instance's. It is empty if EC2 does not say.
	Zone string
	// Trim is fixed for the life of the attachment.
	Trim Trim
}

// OnStandby reports whether the attachment is in the volume's standby zone, where EBS does not say that I/O works.
func (v Volume) OnStandby(a Attachment) bool { return a.Zone != "" && a.Zone == v.Standby.Zone }

// AttachmentTo returns the volume's attachment to the instance.
func (v Volume) AttachmentTo(instance InstanceID) (Attachment, bool) {
	for _, a := range v.Attachments {
		if a.Instance == instance {
			return a, true
		}
	}
	return Attachment{}, false
}

// InstanceState is where an instance is in its life.
type InstanceState string

// The states of an instance, as EC2 spells them.
const (
	InstancePending      InstanceState = "pending"
	InstanceRunning      InstanceState = "running"
	InstanceShuttingDown InstanceState = "shutting-down"
	InstanceTerminated   InstanceState = "terminated"
	InstanceStopping     InstanceState = "stopping"
	InstanceStopped      InstanceState = "stopped"
)

// Instance is an EC2 instance as one read showed it.
type Instance struct {
	ID    InstanceID
	State InstanceState
	Type  string
	Zone  string
	// MayHibernate is set if the instance was launched able to hibernate, so that a stop may keep its memory.
	MayHibernate bool
	// Devices maps each device name in use to its volume.
	Devices map[string]ID
}

// Modification is how far a volume's latest modification has come. It is the zero value if there was none.
type Modification struct {
	Started time.Time
	// Age is how long ago it started, on EC2's clock. It is zero if unknown.
	Age time.Duration
	// Unfinished is set while it is modifying or optimizing, when EBS allows no other.
	Unfinished bool
	Percent    int
}

// Wish is the old name of DesiredState.
//
// Deprecated: Use DesiredState.
type Wish = DesiredState

// DesiredState is everything that a claim asks of its volume.
type DesiredState struct {
	// SizeBytes is never more than the claim's allocatedResources. It is zero if no resize is under way.
	SizeBytes int64
	// Parameters are those of a VolumeAttributesClass that the claim names and does not have yet.
	Parameters map[string]string
}

// AttachRequest asks for a volume on an instance.
type AttachRequest struct {
	Volume   ID
	Instance InstanceID
	// Shared allows other instances to have the volume too.
	Shared bool
	// WaitForInitialization waits until a restored volume has all its blocks.
	WaitForInitialization bool
}

// Page asks for part of a list. The zero value asks for all of it.
type Page struct {
	Token string
	Max   int
}
