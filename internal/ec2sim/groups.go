package ec2sim

import (
	"cmp"
	"maps"
	"slices"
)

const (
	groupInstance   = "InstanceSpecification.InstanceId"
	groupExclusions = "InstanceSpecification.ExcludeDataVolumeId"
	maxExclusions   = 40
)

// groupMembers returns the volumes that a CreateSnapshots call selects.
func (s *Sim) groupMembers(r *request) []Volume {
	excluded := r.list(groupExclusions)
	var members []Volume
	for _, a := range s.instance(r.get(groupInstance)).Attachments {
		switch v := s.volume(a.VolumeID); {
		case slices.Contains(excluded, v.ID), v.Root && r.flag("InstanceSpecification.ExcludeBootVolume"):
		case a.State != Attached && s.settings.Quirks.GroupsTakeOnlyAttached:
		default:
			members = append(members, v)
		}
	}
	return members
}

func (s *Sim) checkGroup(r *request) *Error {
	inst, excluded := s.instance(r.get(groupInstance)), r.list(groupExclusions)
	switch {
	case inst.ID == "":
		return missingParameter(groupInstance)
	case inst.State == Deleted:
		return notFound(inst.ID)
	case inst.State == Terminated:
		return refuse("IncorrectInstanceState", "The instance '%s' is terminated.", inst.ID)
	case len(excluded) > maxExclusions:
		return invalidValue("At most %d data volumes can be excluded.", maxExclusions)
	case r.has("CopyTagsFromSource") && r.get("CopyTagsFromSource") != "volume":
		return invalidValue("Value (%s) for parameter copyTagsFromSource is invalid.", r.get("CopyTagsFromSource"))
	}
	for _, id := range excluded {
		v := s.volume(id)
		switch attached := v.Attachment(inst.ID).State != Detached; {
		case !idSyntax.MatchString(id):
			return refuse("InvalidVolumeID.Malformed", "Invalid id: %q", id)
		case attached && v.Root:
			return invalidValue("The volume '%s' is the root volume. To exclude it, use ExcludeBootVolume.", id)
		case !attached && s.settings.Quirks.ExcludesOnlyAttached:
			return invalidValue("The volume '%s' is not attached to the instance '%s'.", id, inst.ID)
		}
	}
	return nil
}

func (s *Sim) createSnapshots(r *request) *Error {
	tags, err := creationTags(r, "snapshot")
	if err := cmp.Or(s.checkGroup(r), err); err != nil {
		return err
	}
	members := s.groupMembers(r)
	if len(members) == 0 {
		return invalidValue("The instance '%s' has no volume to snapshot.", r.get(groupInstance))
	}
	group, snapshots := s.newID("group"), make([]Snapshot, len(members))
	for i, v := range members {
		snapshots[i] = s.newSnapshot(r, v, tags)
		snapshots[i].Group = group
		if r.has("CopyTagsFromSource") {
			copied := cloneTags(v.Tags)
			maps.DeleteFunc(copied, func(key, _ string) bool { return reservedTag(key) })
			snapshots[i].Tags, err = withTags(copied, r.tags())
		}
		if err := cmp.Or(err, s.checkSnapshot(r, v, len(members))); err != nil {
			return err
		}
	}
	s.cut(r, snapshots)
	for _, snap := range snapshots[1:] {
		r.reached = append(r.reached, snap.ID)
	}
	for _, v := range members {
		r.reached = append(r.reached, v.ID)
	}
	s.random("order", r.action).Shuffle(len(snapshots), func(i, j int) { snapshots[i], snapshots[j] = snapshots[j], snapshots[i] })
	writeSet(&r.out, "snapshotSet", snapshots, func(snap Snapshot) { writeSnapshot(&r.out, snap, "state") })
	return nil
}

// FailSnapshot puts a snapshot in error, and with it all of its group, also those that have completed.
func (s *Sim) FailSnapshot(id string) {
	s.lock()
	defer s.unlock()
	s.failSnapshot(s.snapshot(id))
}

func (s *Sim) failSnapshot(failed Snapshot) {
	for _, snap := range s.snapshots.records(append(s.snapshots.lookUp("group", failed.Group), failed.ID)) {
		s.endSnapshot(snap.current(), Errored)
	}
}
