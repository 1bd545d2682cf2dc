package volume

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/keys"
)

// SnapshotState is where a snapshot is in its life.
type SnapshotState string

// The states of a snapshot, as EC2 spells them. It has others for the Recycle Bin.
const (
	SnapshotPending   SnapshotState = "pending"
	SnapshotCompleted SnapshotState = "completed"
	SnapshotFailed    SnapshotState = "error"
)

// Snapshot is an EBS snapshot as one read showed it.
type Snapshot struct {
	ID      SnapshotID
	Volume  ID
	State   SnapshotState
	Message string // why it failed
	SizeGiB int32
	Started time.Time
	Tags    map[string]string
	// KMSKey is empty if the snapshot is not encrypted.
	KMSKey string
}

// Err reports a snapshot that failed.
func (s Snapshot) Err() error {
	if s.State != SnapshotFailed {
		return nil
	}
	return Blocked.Errorf("snapshot %s of %s failed in EC2 (%s): delete its VolumeSnapshot and make another", s.ID, s.Volume, s.Message)
}

// SnapshotSpec is a request for a snapshot, in EC2's terms.
type SnapshotSpec struct {
	Name             string
	Volume           ID
	OutpostARN       string
	FastRestoreZones []string
	Lock             Lock
	Tags             map[string]string
	// Content names the VolumeSnapshotContent. It is empty if the snapshotter did not name one.
	Content string
	// Recorded is the snapshot that an earlier reply gave the caller, if known. When it is set, no other snapshot is taken or returned.
	Recorded SnapshotID
}

// Lock protects a snapshot from deletion. The zero value is no lock.
type Lock struct {
	Mode         string
	Days         int32
	Until        time.Time
	CoolOffHours int32
}

// snapshotOwner names the Kubernetes objects that a snapshot is for. Tag templates see its fields.
type snapshotOwner struct{ VolumeSnapshotName, VolumeSnapshotNamespace, VolumeSnapshotContentName string }

func (s *SnapshotSpec) fields(o *snapshotOwner) []field {
	return []field{
		{keys.ParameterSnapshotName, text(&o.VolumeSnapshotName)},
		{keys.ParameterSnapshotNamespace, text(&o.VolumeSnapshotNamespace)},
		{keys.ParameterSnapshotContent, text(&o.VolumeSnapshotContentName)},
		{"fastSnapshotRestoreAvailabilityZones", func(value string) error {
			zones := strings.Fields(strings.ReplaceAll(clean(value), ",", " "))
			s.FastRestoreZones = slices.Compact(slices.Sorted(slices.Values(zones)))
			return nil
		}},
		{"outpostArn", func(value string) error {
			if s.OutpostARN = value; value != "" && !strings.HasPrefix(value, "arn:") {
				return Invalid.Errorf("use an ARN, such as arn:aws:outposts:REGION:ACCOUNT:outpost/op-ID")
			}
			return nil
		}},
		{"lockMode", func(value string) error {
			if s.Lock.Mode = clean(value); !slices.Contains([]string{"", "governance", "compliance"}, s.Lock.Mode) {
				return Invalid.Errorf("use governance or compliance")
			}
			return nil
		}},
		{"lockDuration", number(&s.Lock.Days)},
		{"lockCoolOffPeriod", number(&s.Lock.CoolOffHours)},
		{"lockExpirationDate", func(value string) (err error) {
			if s.Lock.Until, err = time.Parse(time.RFC3339, strings.ToUpper(value)); err != nil {
				return Invalid.Errorf("use RFC 3339, such as 2030-01-31T00:00:00Z")
			}
			return nil
		}},
	}
}

// ParseSnapshot reads the parameters of a VolumeSnapshotClass.
func ParseSnapshot(ctx context.Context, name string, source ID, parameters map[string]string, tagging Tagging) (SnapshotSpec, error) {
	s := SnapshotSpec{Name: name, Volume: source}
	var o snapshotOwner
	fields, templates := s.fields(&o), tagTemplates{}
	w, err := parseFields(parameters, fields, func(key, value string) error {
		if hasPrefix(key, keyTagSpecification) {
			return templates.add(key, value)
		}
		return unknownKey(key, fields, keyTagSpecification+"_1")
	})
	if err != nil {
		return s, err
	}
	if err := s.Lock.check(); err != nil {
		return s, err
	}
	w.send(ctx)
	users, err := templates.render(ctx, o, tagging.WarnOnInvalid)
	if err != nil {
		return s, err
	}
	s.Tags = tagging.common(keys.TagSnapshotName, name)
	maps.Copy(s.Tags, tagging.forSnapshots(ctx, users))
	maps.Copy(s.Tags, users)
	return s, checkCount(s.Tags)
}

// forSnapshots returns the extra tags as they are typed, since aws-ebs-csi-driver fills in their templates only on volumes.
func (t Tagging) forSnapshots(ctx context.Context, overridden map[string]string) map[string]string {
	// Lenient, so it never fails: a template may be longer than any value that it makes.
	tags, _ := tagTemplates(t.Extra).each(ctx, true, func(literal string) (string, error) { return literal, nil })
	for _, key := range slices.Sorted(maps.Keys(tags)) {
		if _, ok := overridden[key]; !ok && strings.Contains(tags[key], "{{") {
			Warn(ctx, SuspectParameter, "the snapshot's tag %q gets the text %q, since templates in --extra-tags work only on volumes: "+
				"give it a value with a tagSpecification in the VolumeSnapshotClass", key, tags[key])
		}
	}
	return tags
}

// CheckAt says why a snapshot that is taken now could not be locked, or nil.
func (l Lock) CheckAt(now time.Time) error {
	if !l.Until.IsZero() && !l.Until.After(now) {
		return Invalid.Errorf("lockExpirationDate %s has passed: use a class with a later date, or with lockDuration", l.Until.Format(time.RFC3339))
	}
	return nil
}

func (l Lock) check() error {
	switch {
	case l == Lock{}:
	case l.Mode == "":
		return Invalid.Errorf("a lock needs lockMode: governance or compliance")
	case (l.Days == 0) == l.Until.IsZero():
		return Invalid.Errorf("a lock needs one of lockDuration and lockExpirationDate")
	case l.Days > 36500:
		return Invalid.Errorf("lockDuration %d is not possible: use 1 to 36500 days", l.Days)
	case l.CoolOffHours > 72:
		return Invalid.Errorf("lockCoolOffPeriod %d is not possible: use 1 to 72 hours", l.CoolOffHours)
	case l.CoolOffHours != 0 && l.Mode != "compliance":
		return Invalid.Errorf("lockCoolOffPeriod needs lockMode: compliance")
	}
	return nil
}
