package volumes

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cleat/cleat/pkg/volume"
)

// Standby is a Multi-AZ volume's second replica, as EC2 shows it.
type Standby struct {
	Zone           string                  `json:"zone"`
	Replication    volume.ReplicationState `json:"replication,omitempty"`
	CatchUpPercent int                     `json:"catchUpPercent,omitempty"`
	Readiness      volume.Readiness        `json:"readiness,omitempty"`
}

// inUseStates are those that a fault of the disk or the node replaces.
var inUseStates = []State{Attached, Resizing, ResizeFailed}

func (r *Row) applyVolume(v volume.Volume) {
	named := r.Zones
	if r.Zone != "" {
		named = []string{r.Zone}
	}
	r.Type, r.Zone, r.Zones, r.IOPS, r.Throughput, r.Encrypted = v.Type, v.Zone, nil, v.IOPS, v.Throughput, &v.Encrypted
	if v.MultiAZ() {
		r.Zones, r.Standby = []string{v.Zone, v.Standby.Zone}, &Standby{Zone: v.Standby.Zone}
	}
	wrong := slices.ContainsFunc(named, func(zone string) bool { return zone != v.Zone && zone != v.Standby.Zone })
	if wrong && (r.State == Attached || r.State == Detached) {
		r.State = ZoneMismatch
	}
	if v.State == volume.Failed {
		r.State = VolumeFailed
	}
}

func (r *Row) applyStatus(s volume.Status) {
	if r.Standby != nil {
		r.Standby.Replication, r.Standby.Readiness = s.Replication.State, s.Replication.Readiness
		if s.Replication.State == volume.CatchingUp {
			r.Standby.CatchUpPercent = s.Replication.CatchUpPercent
		}
	}
	switch inUse := slices.Contains(inUseStates, r.State); {
	case s.IO == volume.IODisabled && (inUse || r.State == Detached || r.State == DeadMount || r.State == Stalled):
		r.State = IODisabled
	case !inUse:
	case s.Performance == volume.PerformanceStalled:
		r.State = Stalled
	case !s.Initializing && r.State == Attached && (s.Performance == volume.PerformanceDegraded || s.Performance == volume.PerformanceSeverelyDegraded):
		r.State = Degraded
	}
}

// text has no space, so that awk can count.
func (s *Standby) text() string {
	if s == nil {
		return ""
	}
	state := string(s.Replication)
	if s.Replication == volume.CatchingUp {
		state += fmt.Sprintf("(%d%%)", s.CatchUpPercent)
	}
	return strings.Trim(state+","+string(s.Readiness), ",")
}
