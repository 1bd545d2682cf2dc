package volume

import (
	"errors"
	"fmt"
)

// Kind says what a caller should make of an error. pkg/driver turns it into a gRPC code.
type Kind uint8

// The kinds.
const (
	Internal    Kind = iota // a bug in Cleat
	Invalid                 // the request is malformed or contradicts itself
	OutOfRange              // a size that cannot be had
	NotFound                // the volume, snapshot, instance or path does not exist
	Exists                  // the name or target is taken by something incompatible
	Blocked                 // something else must change first
	Exhausted               // no room on this instance, in this zone or in the quota
	Denied                  // credentials or permissions are missing
	BadToken                // a paging token that is not, or no longer, valid
	Unavailable             // try again; the outcome may be unknown
)

// Final reports whether the outcome is known: nothing is on its way, and nothing was changed that the error does not name.
func (k Kind) Final() bool { return k != Unavailable && k != Internal }

// Reason names a cause. It starts the error's text and is the reason of the Event that reports it.
type Reason string

// Causes that the controller meets.
const (
	Throttled           Reason = "Throttled"
	MissingPermission   Reason = "MissingPermission"
	BadCredentials      Reason = "BadCredentials"
	KMSKeyUnusable      Reason = "KMSKeyUnusable"
	QuotaExceeded       Reason = "QuotaExceeded"
	NoCapacity          Reason = "NoCapacity"
	ZoneMismatch        Reason = "ZoneMismatch"
	InstanceFull        Reason = "InstanceFull"
	AttachedElsewhere   Reason = "AttachedElsewhere"
	AttachStuck         Reason = "AttachStuck"
	DetachBusy          Reason = "DetachBusy"
	Initializing        Reason = "Initializing"
	ModificationWaiting Reason = "ModificationWaiting"
	ModificationsSpent  Reason = "ModificationsSpent"
	ValueCapped         Reason = "ValueCapped"
	InvalidTag          Reason = "InvalidTag"
	DuplicateSnapshot   Reason = "DuplicateSnapshot"
	NodeNotRegistered   Reason = "NodeNotRegistered"
	AttachmentLost      Reason = "AttachmentLost"
	AnotherController   Reason = "AnotherController"
	StaleReads          Reason = "StaleReads"
	StandbyNotReady     Reason = "StandbyNotReady"
	AttachmentAbandoned Reason = "AttachmentAbandoned"
	GroupInconsistent   Reason = "GroupInconsistent"
	StraySnapshot       Reason = "StraySnapshot"
)

// Causes that the node plugin meets.
const (
	DeviceNotReady     Reason = "DeviceNotReady"
	DiskRefused        Reason = "DiskRefused"
	VolumeBusy         Reason = "VolumeBusy"
	DeadMount          Reason = "DeadMount"
	GrowthImpossible   Reason = "GrowthImpossible"
	InvalidMountOption Reason = "InvalidMountOption"
	WaitingForDisk     Reason = "WaitingForDisk"
	MemoryLimitTooLow  Reason = "MemoryLimitTooLow"
	FilesystemThawed   Reason = "FilesystemThawed"
)

type failure struct {
	kind   Kind
	reason Reason
	err    error
}

func (f *failure) Error() string {
	if f.reason == "" {
		return f.err.Error()
	}
	return string(f.reason) + ": " + f.err.Error()
}

func (f *failure) Unwrap() error { return f.err }

// Errorf makes an error of this kind, as fmt.Errorf does.
func (k Kind) Errorf(format string, args ...any) error {
	return k.Because("", format, args...)
}

// Because makes an error of this kind with a named cause.
func (k Kind) Because(reason Reason, format string, args ...any) error {
	return &failure{kind: k, reason: reason, err: fmt.Errorf(format, args...)}
}

// KindOf returns the outermost kind in err's chain, or Internal if there is none.
func KindOf(err error) Kind {
	if f, ok := errors.AsType[*failure](err); ok {
		return f.kind
	}
	return Internal
}

// ReasonOf returns the outermost reason in err's chain, or "" if there is none.
func ReasonOf(err error) Reason {
	f, ok := errors.AsType[*failure](err)
	switch {
	case !ok:
		return ""
	case f.reason != "":
		return f.reason
	}
	return ReasonOf(f.err)
}
