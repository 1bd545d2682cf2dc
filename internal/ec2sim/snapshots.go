package ec2sim

import (
	"cmp"
	"slices"
	"time"
)

func (s *Sim) putSnapshot(snap Snapshot) {
	count := func(snap Snapshot, sign int) {
		if snap.State == Deleted {
			return
		}
		if snap.Owner == Account {
			s.usage.snapshots += sign
		}
		if len(snap.FastRestoreZones) > 0 {
			s.usage.fastRestores += sign
		}
	}
	count(s.snapshot(snap.ID), -1)
	count(snap, +1)
	s.snapshots.put(snap.ID, s.now, snap)
	s.snapshots.indexTags(snap.Tags, snap.ID)
	s.snapshots.addToIndex("volume-id", snap.VolumeID, snap.ID)
	if snap.Group != "" {
		s.snapshots.addToIndex("group", snap.Group, snap.ID)
	}
	if snap.State == Deleted {
		s.disks.remove(snap.ID)
	}
}

func (s *Sim) findSnapshot(r *request, id string) (Snapshot, *Error) {
	return find(&s.snapshots, r, id, func(snap Snapshot) State { return snap.State })
}

// findOwnSnapshot returns the snapshot that a mutation names. For a mutation, another account's snapshot does not exist.
func (s *Sim) findOwnSnapshot(r *request) (Snapshot, *Error) {
	snap, err := s.findSnapshot(r, r.get("SnapshotId"))
	if err == nil && snap.Owner != Account {
		err = notFound(snap.ID)
	}
	return snap, cmp.Or(r.require("SnapshotId"), err)
}

func (s *Sim) createSnapshot(r *request) *Error {
	v, err := s.findVolume(r, "VolumeId")
	if err != nil {
		return err
	}
	tags, err := creationTags(r, "snapshot")
	if err := cmp.Or(err, s.checkSnapshot(r, v, 1)); err != nil {
		return err
	}
	snap := s.newSnapshot(r, v, tags)
	s.cut(r, []Snapshot{snap})
	writeSnapshot(&r.out, snap, "status")
	return nil
}

func (s *Sim) newSnapshot(r *request, v Volume, tags map[string]string) Snapshot {
	return Snapshot{
		ID: s.newID("snap"), State: Pending, VolumeID: v.ID, GiB: v.GiB, Description: r.get("Description"), Owner: Account,
		OutpostARN: r.get("OutpostArn"), Encrypted: v.Encrypted, KMSKey: v.KMSKey, Started: s.now, Tags: tags,
	}
}

// cut takes snapshots at one moment. Each then completes in its own time.
func (s *Sim) cut(r *request, snapshots []Snapshot) {
	copies, pending := map[string]string{}, len(snapshots)
	for _, snap := range snapshots {
		copies[snap.VolumeID] = snap.ID
	}
	s.disks.copy(copies)
	r.created = snapshots[0].ID
	for _, snap := range snapshots {
		s.putSnapshot(snap)
		meta := s.meta[snap.VolumeID]
		meta.lastSnapshot = s.now
		if r.fault.Stall {
			continue
		}
		latency := s.draw(s.settings.Latency.Snapshot, string(WorkSnapshot), cmp.Or(snap.Tags["CSIVolumeSnapshotName"], meta.name))
		s.finishAfter(WorkSnapshot, snap.VolumeID, latency, func() {
			if pending--; pending == 0 && r.fault.FailWork {
				s.failSnapshot(snap)
			} else if snap := s.snapshot(snap.ID); snap.State == Pending {
				s.endSnapshot(snap, Completed)
			}
		})
	}
}

func (s *Sim) endSnapshot(snap Snapshot, state State) {
	if snap.State == Deleted {
		return
	}
	if snap.State = state; snap.DeleteWhenDone {
		snap.State = Deleted
	}
	s.putSnapshot(snap)
}

// checkSnapshot checks one of the snapshots that a call makes, which are count in all.
func (s *Sim) checkSnapshot(r *request, v Volume, count int) *Error {
	unfinished, allowed := 0, 5
	if v.Type == "st1" || v.Type == "sc1" {
		allowed = 1
	}
	for _, id := range s.snapshots.lookUp("volume-id", v.ID) {
		if state := s.snapshot(id).State; state == Pending || state == Errored {
			unfinished++
		}
	}
	switch {
	case v.State != Available && v.State != InUse:
		return refuse("IncorrectState", "The volume '%s' is '%s'", v.ID, v.State)
	case r.has("OutpostArn") && r.get("OutpostArn") != v.OutpostARN:
		return invalidValue("The volume '%s' is not on the Outpost %s.", v.ID, r.get("OutpostArn"))
	case len(r.get("Description")) > 255:
		return invalidValue("Value for parameter description is invalid. It must be up to 255 characters.")
	case s.now.Sub(s.meta[v.ID].lastSnapshot) < s.settings.SnapshotInterval:
		return refuse("SnapshotCreationPerVolumeRateExceeded",
			"The maximum per volume CreateSnapshot request rate has been exceeded. Use an increasing or variable sleep interval between requests.")
	case unfinished >= allowed:
		return refuse("ConcurrentSnapshotLimitExceeded", "Maximum allowed in-progress snapshots for a single volume exceeded.")
	case exceeds(s.settings.Quotas.Snapshots, s.usage.snapshots+count):
		return refuse("SnapshotLimitExceeded", "The maximum number of snapshots has been reached.")
	}
	return nil
}

func (s *Sim) deleteSnapshot(r *request) *Error {
	snap, err := s.findOwnSnapshot(r)
	switch {
	case err != nil:
		return err
	case snap.ImageID != "":
		return refuse("InvalidSnapshot.InUse", "The snapshot %s is currently in use by %s", snap.ID, snap.ImageID)
	case snap.LockedUntil.After(s.now):
		return refuse(s.settings.Quirks.LockedSnapshotCode, "The snapshot %s is locked until %s and cannot be deleted.", snap.ID, r.out.formatTime(snap.LockedUntil))
	case snap.State == Pending && s.settings.Quirks.DeletedPendingLingers:
		r.changedNothing, snap.DeleteWhenDone = snap.DeleteWhenDone, true
	default:
		snap.State = Deleted
	}
	s.putSnapshot(snap)
	r.out.flag("return", true)
	return nil
}

func (s *Sim) lockSnapshot(r *request) *Error {
	snap, err := s.findOwnSnapshot(r)
	if err != nil {
		return err
	}
	until, err := s.lockExpiry(r)
	mode, coolOff := r.get("LockMode"), r.number("CoolOffPeriod")
	binding := snap.lockState(s.now) == "compliance"
	switch {
	case err != nil:
		return err
	case mode != "governance" && mode != "compliance":
		return invalidValue("Value (%s) for parameter lockMode is invalid.", mode)
	case r.has("CoolOffPeriod") && mode != "compliance":
		return invalidCombination("A cooling-off period is supported in compliance mode only.")
	case r.has("CoolOffPeriod") && (coolOff < 1 || coolOff > 72):
		return invalidValue("Value (%d) for parameter coolOffPeriod is invalid. It must be from 1 to 72 hours.", coolOff)
	case snap.State != Pending && snap.State != Completed:
		return refuse("IncorrectState", "Snapshot is in invalid state - %s", snap.State)
	case binding && (mode != "compliance" || coolOff != 0 || until.Before(snap.LockedUntil)):
		return refuse(s.settings.Quirks.LockedSnapshotCode, "The snapshot %s is locked in compliance mode. Its lock can only be extended.", snap.ID)
	}
	snap.LockMode, snap.LockedUntil, snap.CoolOffUntil = mode, until, time.Time{}
	if coolOff != 0 {
		snap.CoolOffUntil = s.now.Add(time.Duration(coolOff) * time.Hour)
	}
	s.putSnapshot(snap)
	r.out.text("snapshotId", snap.ID)
	r.out.text("lockState", snap.lockState(s.now))
	r.out.optionalNumber("lockDuration", r.number("LockDuration"))
	r.out.optionalNumber("coolOffPeriod", coolOff)
	r.out.time("coolOffPeriodExpiresOn", snap.CoolOffUntil)
	r.out.time("lockCreatedOn", s.now)
	r.out.time("lockExpiresOn", until)
	return nil
}

func (s *Sim) unlockSnapshot(r *request) *Error {
	snap, err := s.findOwnSnapshot(r)
	switch {
	case err != nil:
		return err
	case snap.lockState(s.now) == "compliance":
		return refuse(s.settings.Quirks.LockedSnapshotCode, "The snapshot %s is locked in compliance mode and cannot be unlocked.", snap.ID)
	}
	r.changedNothing = snap.LockMode == ""
	snap.LockMode, snap.LockedUntil, snap.CoolOffUntil = "", time.Time{}, time.Time{}
	s.putSnapshot(snap)
	r.out.text("snapshotId", snap.ID)
	return nil
}

func (snap Snapshot) lockState(at time.Time) string {
	switch {
	case !snap.LockedUntil.After(at):
		return "expired"
	case snap.CoolOffUntil.After(at):
		return "compliance-cooloff"
	}
	return snap.LockMode
}

func (s *Sim) lockExpiry(r *request) (time.Time, *Error) {
	const maxDays = 36500
	if r.has("LockDuration") == r.has("ExpirationDate") {
		return time.Time{}, invalidCombination("Specify either lockDuration or expirationDate.")
	}
	until := s.now.AddDate(0, 0, r.number("LockDuration"))
	if r.has("ExpirationDate") {
		var err error
		if until, err = time.Parse(time.RFC3339, r.get("ExpirationDate")); err != nil {
			return until, invalidValue("Value (%s) for parameter expirationDate is invalid.", r.get("ExpirationDate"))
		}
		until = until.Add(-s.settings.ClockSkew)
	}
	if until.Before(s.now.AddDate(0, 0, 1)) || until.After(s.now.AddDate(0, 0, maxDays)) {
		return until, invalidValue("A lock must last from 1 to %d days.", maxDays)
	}
	return until, nil
}

// fastRestore is the outcome for one snapshot in one zone.
type fastRestore struct {
	snapshotID, zone string
	err              *Error
}

func (s *Sim) enableFastRestores(r *request) *Error {
	zones := slices.Concat(r.list("AvailabilityZone"), r.list("AvailabilityZoneId"))
	if len(zones) == 0 {
		return missingParameter("AvailabilityZone")
	}
	if err := r.require("SourceSnapshotId"); err != nil {
		return err
	}
	var enabled, refused []fastRestore
	for _, id := range r.list("SourceSnapshotId") {
		for _, zone := range zones {
			if err := s.enableFastRestore(r, id, zone); err != nil {
				refused = append(refused, fastRestore{id, zone, err})
			} else {
				enabled = append(enabled, fastRestore{id, zone, nil})
			}
		}
	}
	r.changedNothing = len(enabled) == 0
	w := &r.out
	writeSet(w, "successful", enabled, func(f fastRestore) {
		w.text("snapshotId", f.snapshotID)
		s.writeZone(w, f.zone)
		w.text("state", "enabling")
		w.text("ownerId", Account)
		w.time("enablingTime", s.now)
	})
	writeSet(w, "unsuccessful", refused, func(f fastRestore) {
		w.text("snapshotId", f.snapshotID)
		writeSet(w, "fastSnapshotRestoreStateErrorSet", []*Error{f.err}, func(err *Error) {
			w.text("availabilityZone", f.zone)
			w.element("error", func() {
				w.text("code", err.Code)
				w.text("message", err.Message)
			})
		})
	})
	return nil
}

func (s *Sim) enableFastRestore(r *request, id, zoneNameOrID string) *Error {
	snap, err := s.findSnapshot(r, id)
	zone, known := s.zone(zoneNameOrID)
	switch {
	case err != nil:
		return err
	case !known:
		return invalidValue("Invalid availability zone: [%s]", zoneNameOrID)
	case snap.State != Pending && snap.State != Completed:
		return refuse("IncorrectState", "Snapshot is in invalid state - %s", snap.State)
	case snap.GiB > 16384:
		return invalidValue("Fast snapshot restore supports snapshots of up to 16 TiB.")
	case slices.Contains(snap.FastRestoreZones, zone.Name):
		return nil
	case len(snap.FastRestoreZones) == 0 && exceeds(s.settings.Quotas.FastRestores, s.usage.fastRestores+1):
		return refuse("ResourceLimitExceeded", "You have reached the limit of %d snapshots with fast snapshot restore in this region.", s.settings.Quotas.FastRestores)
	}
	snap.FastRestoreZones = append(slices.Clip(snap.FastRestoreZones), zone.Name)
	s.putSnapshot(snap)
	return nil
}
