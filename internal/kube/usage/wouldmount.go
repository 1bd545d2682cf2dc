package usage

import "github.com/cleat/cleat/pkg/volume"

// WouldMountPath serves a WouldMountReport. Only a trial's node plugin has it.
const WouldMountPath = "/v1/would-mount"

// WouldMountReport says whether Cleat would mount each volume that the other driver has attached to one node.
type WouldMountReport struct {
	Volumes []WouldMount `json:"volumes"`
	// AgeSeconds is how long ago the check began. One is made in 30 seconds at most.
	AgeSeconds int64 `json:"ageSeconds"`
}

// WouldMount is the verdict on one volume.
type WouldMount struct {
	Volume volume.ID `json:"volume"`
	// PersistentVolume is empty for an inline volume, and Claim, as NAMESPACE/NAME, if there is none.
	PersistentVolume string  `json:"persistentVolume,omitempty"`
	Claim            string  `json:"claim,omitempty"`
	Verdict          Verdict `json:"verdict"`
	// Reason is that of the Event that a stage would give, if it has one.
	Reason volume.Reason `json:"reason,omitempty"`
	// Message gives the cause and the way out. It is empty with Mounts.
	Message string `json:"message,omitempty"`
}

// Verdict is what a stage would do.
type Verdict string

// The values of Verdict.
const (
	// Mounts is also the verdict on a block volume whose device was found.
	Mounts Verdict = "mounts"
	// ChecksFirst says that the filesystem records errors, so e2fsck would run, and may refuse it.
	ChecksFirst Verdict = "checks"
	// Formats says that the disk is blank.
	Formats Verdict = "formats"
	Refuses Verdict = "refuses"
	// Unknown says that the API or the disk did not answer in time. Ask again.
	Unknown Verdict = "unknown"
)
