package ec2sim

import (
	"cmp"
	"slices"
	"time"
)

const (
	multiAZConfiguration = "MultiAvailabilityZoneConfiguration"
	configurationType    = multiAZConfiguration + ".ConfigurationType"
	standbyZones         = multiAZConfiguration + ".StandbyAvailabilityZone"
	multiAZ1             = "multi-az-1"
)

// Failover is one swap of a volume's zones.
type Failover struct {
	VolumeID string
	From, To string
	// Unasked marks one that EBS began by itself.
	Unasked bool
	// Ended is zero while it is under way.
	Started, Ended time.Time
	// Failed marks one that ended with the zones as they were.
	Failed bool
	// Writers are the instances that could write when it began.
	Writers []string
}

// Failovers returns the failovers in the order in which they began: all of them, or those of some volumes.
func (s *Sim) Failovers(volumeIDs ...string) []Failover {
	s.lock()
	defer s.unlock()
	return slices.DeleteFunc(slices.Clone(s.failovers), func(f Failover) bool {
		return len(volumeIDs) > 0 && !slices.Contains(volumeIDs, f.VolumeID)
	})
}

// FailOver has EBS begin a failover that nobody asked for. It takes its usual time. An error is an [*Error].
func (s *Sim) FailOver(volumeID string) error {
	s.lock()
	defer s.unlock()
	if err := s.failOverUnasked(volumeID); err != nil {
		return err
	}
	return nil
}

func (s *Sim) failOverUnasked(volumeID string) *Error {
	v := s.volume(volumeID)
	err := s.checkFailover(v, v.Zone)
	if err == nil {
		s.startFailover([]Volume{v}, true, Fault{})
	}
	return err
}

func (r *request) namesMultiAZ() bool { return r.has(configurationType) || r.namesStandby(".1") }

func (r *request) namesStandby(index string) bool {
	return r.has(standbyZones+index+".AvailabilityZone") || r.has(standbyZones+index+".AvailabilityZoneId")
}

// requestedStandby returns the standby zone that a create or a modification names, if any.
func (s *Sim) requestedStandby(r *request, active string) (string, *Error) {
	switch {
	case !r.namesMultiAZ():
		return "", nil
	case r.action == "CreateVolume" && !r.has(configurationType):
		return "", missingParameter(configurationType)
	case r.has(configurationType) && r.get(configurationType) != multiAZ1:
		return "", invalidValue("Value (%s) for parameter configurationType is invalid.", r.get(configurationType))
	case !r.namesStandby(".1") || r.namesStandby(".2"):
		return "", invalidValue("Exactly one standby Availability Zone must be specified.")
	}
	zone, err := s.requestedZone(r, standbyZones+".1.AvailabilityZone")
	if err == nil && zone.Name == active {
		err = invalidCombination("The standby Availability Zone must differ from the active one, %s.", active)
	}
	return zone.Name, err
}

func (s *Sim) checkMultiAZOffered(volumeType, standby, outpost string) *Error {
	switch {
	case standby == "":
		return nil
	case len(s.settings.MultiAZTypes) == 0 || outpost != "":
		return refuse("UnsupportedOperation", "Multi-Availability Zone volumes are not supported in this location.")
	case !slices.Contains(s.settings.MultiAZTypes, volumeType):
		return invalidCombination("A Multi-Availability Zone configuration is not supported for %s volumes.", volumeType)
	}
	return s.checkOffered(volumeType, standby)
}

// targetStandby returns the standby zone that a volume has after a modification.
func (s *Sim) targetStandby(r *request, v Volume) (string, *Error) {
	standby, err := s.requestedStandby(r, v.Zone)
	switch {
	case err != nil || standby == "" || standby == v.StandbyZone:
		return v.StandbyZone, err
	case v.StandbyZone == "" && !s.settings.Quirks.ConvertsToMultiAZ:
		return "", invalidCombination("The volume '%s' is not a Multi-Availability Zone volume.", v.ID)
	case v.FailingOver:
		return "", refuse("IncorrectState", "The volume '%s' is failing over.", v.ID)
	case len(v.attachmentsIn(v.StandbyZone)) > 0 && !r.flag(multiAZConfiguration+".ForceDetachStandby"):
		return "", refuse("VolumeInUse", "The volume '%s' is attached in its standby Availability Zone %s.", v.ID, v.StandbyZone)
	}
	return standby, nil
}

func (v Volume) attachmentsIn(zone string) []Attachment {
	return slices.DeleteFunc(slices.Clone(v.Attachments), func(a Attachment) bool { return a.Zone != zone })
}

func (v Volume) movesStandby() bool {
	return v.Modification.State == Modifying && v.Modification.FromStandby != v.Modification.ToStandby
}

// attachableIn reports whether an instance in a zone can have the volume attached.
func (s *Sim) attachableIn(v Volume, zone string) bool {
	return zone == v.Zone || zone == v.StandbyZone && !v.movesStandby() && !s.settings.Quirks.StandbyAttachRefused
}

// takenFor reports whether a volume's attachments leave no room for one in a zone.
func (s *Sim) takenFor(v Volume, zone string) bool {
	inZone := len(v.attachmentsIn(zone))
	return inZone > 0 && !v.MultiAttach || len(v.Attachments) > inZone && s.settings.Quirks.AttachesInOneZone
}

// writers returns the instances whose writes would reach a volume.
func (s *Sim) writers(v Volume) []string {
	var ids []string
	for _, a := range v.Attachments {
		state := s.instance(a.InstanceID).State
		if a.Plugged && s.takesIO(v, a) && (state == Running || state == Stopping || state == ShuttingDown) {
			ids = append(ids, a.InstanceID)
		}
	}
	return ids
}

func (s *Sim) takesIO(v Volume, a Attachment) bool {
	return !v.Impaired && v.State != Errored && (a.Zone == v.Zone || s.settings.Quirks.StandbyTakesIO || s.meta[v.ID].unfenced[a.InstanceID])
}

func (v Volume) readiness() State {
	if v.Replication == InSync && !v.movesStandby() {
		return cmp.Or(v.Readiness, Ready)
	}
	return cmp.Or(v.Readiness, NotReady)
}

func (s *Sim) failoverVolumes(r *request) *Error {
	source, err := s.requestedZone(r, "SourceActiveAvailabilityZone")
	if err != nil {
		return err
	}
	volumes, err := s.volumesToFailOver(r, source.Name)
	if err != nil {
		return err
	}
	for _, v := range volumes {
		if err := s.checkFailover(v, source.Name); err != nil {
			return err
		}
		if r.has("InstanceId") {
			r.reached = append(r.reached, v.ID)
		}
	}
	if takes := s.startFailover(volumes, false, r.fault); s.settings.Quirks.FailoverRepliesLate {
		r.replyDelay = takes
	}
	w := &r.out
	writeSet(w, "volumeFailoverSet", volumes, func(v Volume) {
		w.text("volumeId", v.ID)
		s.writeFailoverSide(w, "source", v.Zone, v.StandbyZone)
		s.writeFailoverSide(w, "target", v.StandbyZone, v.Zone)
	})
	return nil
}

func (s *Sim) volumesToFailOver(r *request, source string) ([]Volume, *Error) {
	if r.has("VolumeId") == r.has("InstanceId") {
		return nil, invalidCombination("Specify either volumeId or instanceId.")
	}
	if r.has("VolumeId") {
		v, err := s.findVolume(r, "VolumeId")
		return []Volume{v}, err
	}
	inst := s.instance(r.get("InstanceId"))
	volumes := s.activeMultiAZVolumes(inst)
	switch {
	case inst.State == Deleted:
		return nil, notFound(inst.ID)
	case inst.Zone != source:
		return nil, s.wrongSource("The instance '%s' is not in %s.", inst.ID, source)
	case len(volumes) == 0:
		return nil, s.wrongSource("The instance '%s' has no Multi-Availability Zone volume that is active in %s.", inst.ID, source)
	}
	return volumes, nil
}

func (s *Sim) activeMultiAZVolumes(inst Instance) []Volume {
	var volumes []Volume
	for _, a := range inst.Attachments {
		if v := s.volume(a.VolumeID); v.StandbyZone != "" && v.Zone == inst.Zone {
			volumes = append(volumes, v)
		}
	}
	return volumes
}

func (s *Sim) wrongSource(format string, args ...any) *Error {
	return refuse(cmp.Or(s.settings.Quirks.WrongSourceCode, "InvalidParameterValue"), format, args...)
}

func (s *Sim) checkFailover(v Volume, source string) *Error {
	switch {
	case v.State == Deleted:
		return notFound(v.ID)
	case v.StandbyZone == "":
		return invalidValue("The volume '%s' is not a Multi-Availability Zone volume.", v.ID)
	case v.State != Available && v.State != InUse:
		return refuse("IncorrectState", "The volume '%s' is '%s'", v.ID, v.State)
	case v.FailingOver:
		return refuse(cmp.Or(s.settings.Quirks.FailingOverCode, "IncorrectState"), "The volume '%s' is failing over.", v.ID)
	case v.Zone != source:
		return s.wrongSource("The volume '%s' is not active in %s.", v.ID, source)
	case v.Replication != InSync || v.Readiness == NotReady || v.movesStandby() || s.isCutOff(v.StandbyZone):
		return refuse(cmp.Or(s.settings.Quirks.NotReadyCode, "IncorrectState"), "The volume '%s' is not ready to fail over to %s.", v.ID, v.StandbyZone)
	}
	return nil
}

// startFailover begins to fail volumes over, all at the same moment. It returns how long that takes.
func (s *Sim) startFailover(volumes []Volume, unasked bool, fault Fault) time.Duration {
	first := len(s.failovers)
	for _, v := range volumes {
		s.failovers = append(s.failovers, Failover{VolumeID: v.ID, From: v.Zone, To: v.StandbyZone, Unasked: unasked, Started: s.now, Writers: v.Writers})
		v.FailingOver = true
		s.putVolume(v)
	}
	takes := s.drawDuration(s.settings.Latency.Failover, WorkFailover, volumes[0].ID)
	if fault.Stall {
		return takes
	}
	stalled := func() bool {
		return slices.ContainsFunc(volumes, func(v Volume) bool { return s.stalled(WorkFailover, v.ID) })
	}
	s.finishUnless(stalled, takes, func() {
		failed := fault.FailWork || slices.ContainsFunc(volumes, func(v Volume) bool { return s.isCutOff(v.StandbyZone) })
		for i := range volumes {
			s.endFailover(&s.failovers[first+i], failed)
		}
		s.retryStalledWork()
	})
	return takes
}

func (s *Sim) endFailover(f *Failover, failed bool) {
	v := s.volume(f.VolumeID)
	f.Ended, f.Failed = s.now, failed || v.State == Deleted
	if v.State == Deleted {
		return
	}
	v.FailingOver = false
	if !failed {
		for _, a := range v.attachmentsIn(v.Zone) {
			s.meta[v.ID].unfenced[a.InstanceID] = a.Plugged && s.settings.Quirks.FailoverDoesNotFence
		}
		v.Zone, v.StandbyZone = v.StandbyZone, v.Zone
		if s.isCutOff(v.StandbyZone) {
			v.Replication = OutOfSync
		}
	}
	s.putVolume(v)
}

// catchUp copies to a volume's standby what it lacks.
func (s *Sim) catchUp(v Volume) {
	if v.Replication = CatchingUp; s.isCutOff(v.StandbyZone) {
		v.Replication = OutOfSync
	}
	s.putVolume(v)
	s.finishAfter(WorkCatchUp, v.ID, s.drawDuration(s.settings.Latency.CatchUp, WorkCatchUp, v.ID), func() {
		if v := s.volume(v.ID); v.State != Deleted && v.Replication == CatchingUp {
			v.Replication = InSync
			s.putVolume(v)
		}
	})
}

// CutOff makes a zone unreachable until restore is called. Its instances stay running, and go on writing. Their attaches
// and detaches, also forced ones, do not end, and nor does other work on the volumes that are active there. Those can
// fail over, though their status is insufficient-data. Volumes with their standby there are out of sync, and later catch up.
func (s *Sim) CutOff(zone string) (restore func()) {
	s.lock()
	defer s.unlock()
	s.cutOff[zone] = s.now
	withStandbyThere := func(v Volume) bool { return v.State != Deleted && v.StandbyZone == zone }
	for _, v := range s.volumes.all(withStandbyThere) {
		v.Replication = OutOfSync
		s.putVolume(v)
	}
	if wait, since := s.settings.Quirks.FailsOverUnaskedAfter, s.now; wait > 0 {
		s.after(wait, func() {
			for _, v := range s.volumes.all(func(v Volume) bool { return v.Zone == zone && s.cutOff[zone].Equal(since) }) {
				_ = s.failOverUnasked(v.ID) // A volume that cannot fail over stays.
			}
		})
	}
	return func() {
		s.lock()
		defer s.unlock()
		if !s.isCutOff(zone) {
			return
		}
		delete(s.cutOff, zone)
		for _, v := range s.volumes.all(withStandbyThere) {
			s.catchUp(v)
		}
		s.retryStalledWork()
	}
}

func (s *Sim) isCutOff(zone string) bool {
	_, cut := s.cutOff[zone]
	return cut
}

func (s *Sim) writeFailoverSide(w *xmlWriter, side, active, standby string) {
	zone, _ := s.zone(active)
	w.text(side+"ActiveAvailabilityZone", zone.Name)
	w.text(side+"ActiveAvailabilityZoneId", zone.ID)
	writeSet(w, side+"StandbyAvailabilityZoneSet", one(standby), func(zone string) { s.writeZone(w, zone) })
}

func (s *Sim) writeMultiAZ(w *xmlWriter, name, standby string) {
	if standby == "" {
		return
	}
	w.element(name, func() {
		w.text("configurationType", multiAZ1)
		writeSet(w, "standbyAvailabilityZoneSet", one(standby), func(zone string) { s.writeZone(w, zone) })
	})
}
