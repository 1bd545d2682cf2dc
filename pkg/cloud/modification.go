package cloud

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/volume"
)

// modification is EC2's record of a volume's latest modification.
type modification struct {
	volume           volume.ID
	state            types.VolumeModificationState
	message          string
	progress         int64
	started          time.Time
	original, target volume.Settings
	// These are empty unless the modification changes TrimOnAttach.
	originalTrim, targetTrim volume.Trim
}

// LastModification returns what one read shows of the volume's latest modification. The read may be stale.
// Concurrent calls share their reads, which yield to those that pods wait for.
func (c *Cloud) LastModification(ctx context.Context, id volume.ID) (volume.Modification, error) {
	o, err := c.background.modifications.Read(ctx, id, time.Now())
	if err != nil || !o.Found {
		return volume.Modification{}, err
	}
	m := o.Value
	return volume.Modification{
		Started: m.started, Age: time.Since(c.clock.latest(m.started)), Unfinished: !m.completed() && !m.failed(), Percent: int(m.progress),
	}, nil
}

func (m modification) failed() bool { return m.state == types.VolumeModificationStateFailed }

func (m modification) completed() bool { return m.state == types.VolumeModificationStateCompleted }

func (m modification) optimizing() bool { return m.state == types.VolumeModificationStateOptimizing }

// pending reports whether the new settings are still to come.
func (m modification) pending() bool { return m.state == types.VolumeModificationStateModifying }

// inEffect reports whether the volume has the new settings. Optimizing only concerns its speed.
func (m modification) inEffect() bool { return m.optimizing() || m.completed() }

// stage orders the states. A modification can fail while it is optimizing.
func (m modification) stage() int {
	return slices.Index([]types.VolumeModificationState{
		types.VolumeModificationStateModifying, types.VolumeModificationStateOptimizing,
		types.VolumeModificationStateFailed, types.VolumeModificationStateCompleted,
	}, m.state)
}

func (m modification) startSecond() time.Time { return m.started.Truncate(time.Second) }

// is reports whether two records are of the same modification.
func (m modification) is(other modification) bool {
	return m.target == other.target && m.startSecond().Equal(other.startSecond())
}

// follows reports whether m is of a later modification. Start times are cut to seconds, so within one the settings must tell.
func (m modification) follows(other modification) bool {
	if m.is(other) || !m.startSecond().Equal(other.startSecond()) {
		return m.startSecond().After(other.startSecond())
	}
	return m.original == other.target || (other.failed() && !m.failed())
}

// done returns v as it is once the modification is in effect.
func (m modification) done(v volume.Volume) volume.Volume {
	v.TrimOnAttach = cmp.Or(m.targetTrim, v.TrimOnAttach)
	return withSettings(v, m.target)
}

// now returns v with the settings that were in effect when the record was read.
// EC2 may keep no record of a change of TrimOnAttach alone, so one that is in effect proves nothing about that.
func (m modification) now(v volume.Volume) volume.Volume {
	if m.inEffect() {
		return withSettings(v, m.target)
	}
	v.TrimOnAttach = cmp.Or(m.originalTrim, v.TrimOnAttach)
	return withSettings(v, m.original)
}

// withSettings takes from v the figures that a record leaves out.
func withSettings(v volume.Volume, s volume.Settings) volume.Volume {
	if s.Type == "" || s.Type == v.Type {
		s.IOPS, s.Throughput = cmp.Or(s.IOPS, v.IOPS), cmp.Or(s.Throughput, v.Throughput)
	}
	s.Type, s.SizeGiB = cmp.Or(s.Type, v.Type), cmp.Or(s.SizeGiB, v.SizeGiB)
	v.Settings = s
	return v
}

// blocking is the error of a change that must wait for m. now is on EC2's clock.
func (m modification) blocking(now time.Time) error {
	until := "that takes from minutes to about 6 hours per TiB"
	if elapsed := now.Sub(m.started); m.progress > 0 && m.progress < 100 && elapsed > 0 {
		end := m.started.Add(elapsed / time.Duration(m.progress) * 100)
		until = "at this pace that is at about " + end.UTC().Format(time.RFC3339)
	}
	return volume.Blocked.Because(volume.ModificationWaiting,
		"the last modification of %s is still %s (%d%%), and EBS allows the next only once it has completed; %s, and the change then goes ahead by itself",
		m.volume, m.state, m.progress, until)
}

var timestamp = regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z`)

// modificationsSpent explains EC2's refusal of a fifth modification in a day.
func modificationsSpent(id volume.ID, refusal error, last modification) error {
	until := "within 24 hours"
	if stated := timestamp.FindString(refusal.Error()); stated != "" {
		until = "at " + stated
	} else if !last.started.IsZero() {
		until = fmt.Sprintf("by %s at the latest", last.started.Add(24*time.Hour).UTC().Format(time.RFC3339))
	}
	return volume.Blocked.Because(volume.ModificationsSpent,
		"EBS allows four modifications of a volume in 24 hours, and %s has had them; the next is possible %s, and the change then goes ahead by itself (%w)",
		id, until, refusal)
}
