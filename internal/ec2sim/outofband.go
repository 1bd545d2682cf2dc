package ec2sim

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
)

// AddVolume makes an available volume that even the stalest read shows. It defaults to 1 GiB of gp3 in the first zone.
// TrimOnAttach is as given, whatever the type.
func (s *Sim) AddVolume(v Volume) Volume {
	s.lock()
	defer s.unlock()
	return s.addVolume(v)
}

func (s *Sim) addVolume(v Volume) Volume {
	if v.ID == "" {
		v.ID = s.newID("vol")
	}
	v.State, v.Zone = cmp.Or(v.State, Available), cmp.Or(v.Zone, s.config.Zones[0].Name)
	v.Type, v.GiB = cmp.Or(v.Type, "gp3"), cmp.Or(v.GiB, 1)
	v.Shape = withDefaults(v.Shape)
	v.Tags, v.Attachments = maps.Clone(v.Tags), nil
	if v.Created.IsZero() {
		v.Created = s.now
	}
	s.registerVolume(v)
	s.volumes.markConsistent(v.ID)
	return v
}

// UpdateVolume changes a volume at once. The state Deleted makes it vanish, attached or not. Leave its attachments to
// [Sim.Attach] and [Sim.Detach]. The function must not call the simulator.
func (s *Sim) UpdateVolume(id string, change func(*Volume)) {
	s.lock()
	defer s.unlock()
	v := s.volume(id)
	if v.State == Deleted {
		return
	}
	v.Tags = cloneTags(v.Tags)
	change(&v)
	if v.State == Deleted {
		s.removeVolume(id)
		return
	}
	s.volumes.indexTags(v.Tags, id)
	s.putVolume(v)
	s.disks.grow(v)
}

// AddSnapshot makes a completed snapshot that even the stalest read shows. If VolumeID names a volume, the snapshot has
// its size and data.
func (s *Sim) AddSnapshot(snap Snapshot) Snapshot {
	s.lock()
	defer s.unlock()
	if snap.ID == "" {
		snap.ID = s.newID("snap")
	}
	snap.GiB = cmp.Or(snap.GiB, s.volume(snap.VolumeID).GiB, 1)
	snap.State, snap.Owner = cmp.Or(snap.State, Completed), cmp.Or(snap.Owner, Account)
	snap.VolumeID, snap.Tags = cmp.Or(snap.VolumeID, "vol-ffffffff"), maps.Clone(snap.Tags)
	if snap.Started.IsZero() {
		snap.Started = s.now
	}
	s.disks.copy(map[string]string{snap.VolumeID: snap.ID})
	s.putSnapshot(snap)
	s.snapshots.markConsistent(snap.ID)
	return snap
}

// Attach attaches a volume at once, if EC2's rules allow it.
func (s *Sim) Attach(volumeID, instanceID, device string) error {
	s.lock()
	defer s.unlock()
	v, inst := s.volume(volumeID), s.instance(instanceID)
	a := Attachment{VolumeID: volumeID, InstanceID: instanceID, Device: device, State: Attached, Started: s.now, Trim: v.TrimOnAttach}
	if err := cmp.Or(s.checkAttach(v, inst, a), s.checkRoom(inst, a.Card)); err != nil {
		return err
	}
	s.putAttachment(a)
	s.syncDevices(instanceID)
	return nil
}

// Detach detaches a volume at once, and by force if the instance still holds it.
func (s *Sim) Detach(volumeID, instanceID string) error {
	s.lock()
	defer s.unlock()
	a := s.volume(volumeID).Attachment(instanceID)
	if a.State == Detached {
		return fmt.Errorf("%s is not attached to %s", volumeID, instanceID)
	}
	s.endAttachment(a)
	return nil
}

// Do makes a call as somebody else in the account would, with parameters as they are on the wire:
//
//	sim.Do("ModifyVolume", map[string]string{"VolumeId": id, "Size": "8"})
//
// The work takes its usual time, but the call meets no policy, bucket or hook and is not logged. Do returns the id of
// what the call created, if anything. An error is an [*Error].
func (s *Sim) Do(action string, params map[string]string) (created string, err error) {
	s.lock()
	defer s.unlock()
	r := &request{action: action, params: url.Values{}, asOf: s.now, out: xmlWriter{skew: s.settings.ClockSkew}}
	for name, value := range params {
		r.params.Set(name, value)
	}
	r.filters = parseFilters(r)
	handler, ok := actions[action]
	if !ok {
		return "", invalidAction(action)
	}
	if err := s.checkSyntax(r); err != nil {
		return "", err
	}
	if err := handler(s, r); err != nil {
		return "", err
	}
	return r.created, nil
}
