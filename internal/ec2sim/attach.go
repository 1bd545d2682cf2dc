package ec2sim

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"
)

const (
	maxMultiAttach = 16
	// busyInterval is how often a busy detach checks whether the instance still uses the device.
	busyInterval = 50 * time.Millisecond
)

var deviceSyntax = regexp.MustCompile(`^/dev/(sd[a-z]|sda[12]|xvd[a-z]|xvd[a-c][a-z]|xvdd[a-x])$`)

// putAttachment records an attachment on both its volume and its instance. A Detached one is taken out.
func (s *Sim) putAttachment(a Attachment) {
	a.Zone, a.Plugged = s.instance(a.InstanceID).Zone, a.Plugged || a.State == Attached
	replace := func(list []Attachment) []Attachment {
		list = slices.Clone(list)
		i := slices.IndexFunc(list, func(b Attachment) bool { return b.VolumeID == a.VolumeID && b.InstanceID == a.InstanceID })
		switch {
		case i < 0:
			return append(list, a)
		case a.State == Detached:
			return slices.Delete(list, i, i+1)
		}
		list[i] = a
		return list
	}
	v, inst := s.volume(a.VolumeID), s.instance(a.InstanceID)
	v.Attachments, inst.Attachments = replace(v.Attachments), replace(inst.Attachments)
	if v.State == Available || v.State == InUse {
		if v.State = InUse; len(v.Attachments) == 0 {
			v.State = Available
		}
	}
	s.volumes.addToIndex("attachment.instance-id", inst.ID, v.ID)
	s.putVolume(v)
	s.instances.put(inst.ID, s.now, inst)
}

func (s *Sim) endAttachment(a Attachment) {
	s.supersede(a)
	s.disks.unplug(a)
	delete(s.meta[a.VolumeID].unfenced, a.InstanceID)
	if v := s.volume(a.VolumeID); a.Trim && v.GiB == 1 && s.settings.Quirks.TrimmedReadsNoise && len(v.Attachments) == 1 {
		s.disks.fillHoles(v, s.random("noise", v.ID))
	}
	a.State = Detached
	s.putAttachment(a)
}

// supersede cancels the attach or detach under way. The function that it returns reports whether the caller's own work
// has been superseded since.
func (s *Sim) supersede(a Attachment) (superseded func() bool) {
	generations, generation := s.meta[a.VolumeID].generations, s.next()
	generations[a.InstanceID] = generation
	return func() bool { return generations[a.InstanceID] != generation }
}

func (s *Sim) attachVolume(r *request) *Error {
	v, err := s.findVolume(r, "VolumeId")
	if err := cmp.Or(r.require("InstanceId", "Device"), err); err != nil {
		return err
	}
	inst := s.instance(r.get("InstanceId"))
	a := Attachment{VolumeID: v.ID, InstanceID: inst.ID, State: Attaching, Device: r.get("Device"), Card: r.number("EbsCardIndex"), Started: s.now}
	a.Zone, a.Trim = inst.Zone, v.TrimOnAttach
	if err := s.checkAttach(v, inst, a); err != nil {
		return err
	}
	noRoom := s.checkRoom(inst, a.Card)
	full := noRoom != nil
	if full && !s.settings.Quirks.OverLimitStalls {
		return noRoom
	}
	stuck := r.fault.Stall || full || slices.Contains(s.stuckNames[inst.ID], a.Device)
	s.putAttachment(a)
	s.writeAttachment(&r.out, a, false, time.Millisecond)
	superseded := s.supersede(a)
	if stuck {
		return nil
	}
	stalled := func() bool { return s.stalled(WorkAttach, v.ID) || s.isCutOff(a.Zone) }
	s.finishUnless(stalled, s.drawDuration(s.settings.Latency.Attach, WorkAttach, v.ID), func() {
		switch {
		case superseded():
		case r.fault.FailWork || s.keyIsBad(v.KMSKey):
			s.endAttachment(a)
		default:
			a.State = Attached
			s.putAttachment(a)
			s.syncDevices(inst.ID)
			if v := s.volume(v.ID); s.settings.Quirks.AttachFailsOver && a.Zone == v.StandbyZone && len(v.Attachments) == 1 {
				_ = s.failOverUnasked(v.ID) // A volume that cannot fail over stays.
			}
		}
	})
	return nil
}

func (s *Sim) checkAttach(v Volume, inst Instance, a Attachment) *Error {
	kind := s.types[inst.Type]
	switch {
	case v.State == Deleted:
		return notFound(v.ID)
	case inst.State == Deleted:
		return notFound(inst.ID)
	case !deviceSyntax.MatchString(a.Device):
		return invalidValue("Value (%s) for parameter device is invalid. %[1]s is not a valid EBS device name.", a.Device)
	case inst.State != Running && inst.State != Stopped:
		return refuse(s.settings.Quirks.NotRunningCode, "Instance '%s' is not 'running'.", inst.ID)
	case !s.attachableIn(v, inst.Zone) || v.OutpostARN != inst.OutpostARN:
		return refuse("InvalidVolume.ZoneMismatch", "The volume '%s' is not in the same availability zone as instance '%s'", v.ID, inst.ID)
	case v.Attachment(inst.ID).State != Detached, s.takenFor(v, inst.Zone):
		return refuse("VolumeInUse", "%s is already attached to an instance", v.ID)
	case v.State != Available && v.State != InUse:
		return refuse("IncorrectState", "%s is not 'available'.", v.ID)
	case v.MultiAttach && kind.Xen:
		return invalidCombination("Multi-Attach volumes can be attached to Nitro instances only.")
	case len(v.Attachments) >= maxMultiAttach:
		return refuse("AttachmentLimitExceeded", "The volume '%s' is attached to the maximum of %d instances.", v.ID, maxMultiAttach)
	case a.Card >= max(1, kind.Cards):
		return invalidValue("Value (%d) for parameter ebsCardIndex is invalid for instance type %s.", a.Card, inst.Type)
	}
	clashes := func(name string) bool { return name == a.Device || kind.Xen && xenName(name) == xenName(a.Device) }
	if slices.ContainsFunc(inst.HiddenDevices, clashes) || slices.ContainsFunc(inst.Attachments, func(b Attachment) bool { return clashes(b.Device) }) {
		return invalidValue("Invalid value '%s' for unixDevice. Attachment point %[1]s is already in use", a.Device)
	}
	return nil
}

func xenName(device string) string { return strings.Replace(device, "/dev/sd", "/dev/xvd", 1) }

func (s *Sim) checkRoom(inst Instance, card int) *Error {
	kind := s.types[inst.Type]
	slots, used := kind.Attachments/max(1, kind.Cards), 0
	if !kind.Dedicated && !kind.Xen {
		used = inst.NetworkInterfaces - 1
	}
	for _, a := range inst.Attachments {
		if a.Card == card {
			used++
		}
	}
	if used >= slots {
		return refuse("AttachmentLimitExceeded", "You have reached the maximum number of volumes that can be attached to instance %s.", inst.ID)
	}
	return nil
}

func (s *Sim) detachVolume(r *request) *Error {
	v, err := s.findVolume(r, "VolumeId")
	if err != nil {
		return err
	}
	instanceID, force := r.get("InstanceId"), r.flag("Force")
	switch {
	case instanceID != "" && s.instance(instanceID).State == Deleted:
		return notFound(instanceID)
	case len(v.Attachments) == 0:
		return refuse("IncorrectState", "Volume '%s' is in the '%s' state.", v.ID, v.State)
	case instanceID == "" && (v.MultiAttach || len(v.Attachments) > 1):
		return missingParameter("InstanceId")
	}
	a := v.Attachment(cmp.Or(instanceID, v.Attachments[0].InstanceID))
	switch {
	case a.State == Detached:
		return refuse("InvalidAttachment.NotFound", "The volume %s is not attached to instance %s", v.ID, instanceID)
	case r.has("Device") && r.get("Device") != a.Device:
		return refuse("InvalidAttachment.NotFound", "The volume %s is not attached to instance %s as %s", v.ID, a.InstanceID, r.get("Device"))
	case v.Root && s.instance(a.InstanceID).State != Stopped:
		return refuse("IncorrectState", "Unable to detach root volume '%s' from instance '%s'", v.ID, a.InstanceID)
	case a.State != Attached && !force && s.settings.Quirks.StrictDetach:
		return refuse("IncorrectState", "Volume '%s' is in the '%s' state.", v.ID, a.State)
	case (a.State == Detaching || a.State == Busy) && !force:
		r.changedNothing = true
	default:
		a = s.startDetach(a, force, r.fault.Stall)
	}
	s.writeAttachment(&r.out, a, false, time.Second)
	return nil
}

func (s *Sim) startDetach(a Attachment, force, stall bool) Attachment {
	a.State = Detaching
	s.putAttachment(a)
	superseded := s.supersede(a)
	var try func()
	try = func() {
		if superseded() {
			return
		}
		if s.isCutOff(a.Zone) {
			s.stalledWork = append(s.stalledWork, try)
			return
		}
		stalled, inUse := s.stalled(WorkDetach, a.VolumeID), s.disks.inUse(a)
		if force || !stalled && !inUse {
			if stalled || inUse {
				s.stuckNames[a.InstanceID] = append(s.stuckNames[a.InstanceID], a.Device)
			}
			s.endAttachment(a)
			return
		}
		if busy := s.volume(a.VolumeID).Attachment(a.InstanceID); busy.State != Busy {
			busy.State = Busy
			s.putAttachment(busy)
		}
		if stalled {
			s.stalledWork = append(s.stalledWork, try)
		} else {
			s.after(time.Since(s.now)+busyInterval, try)
		}
	}
	if !stall {
		s.after(s.drawDuration(s.settings.Latency.Detach, WorkDetach, a.VolumeID), try)
	}
	return a
}

// syncDevices gives a live instance a device for each volume that is attached, and takes all devices from a halted one.
func (s *Sim) syncDevices(instanceID string) {
	if !s.disks.enabled() {
		return
	}
	inst := s.instance(instanceID)
	for _, a := range inst.Attachments {
		switch v := s.volume(a.VolumeID); {
		case inst.State == Stopped || inst.State == Terminated || inst.State == Deleted || inst.DevDir == "":
			s.disks.unplug(a)
		case a.State == Attached && !v.Root:
			s.disks.plug(a, v, inst.DevDir, s.types[inst.Type].Xen)
			s.syncFences(v)
		}
	}
}

// syncFences makes the I/O of a volume's devices fail where EBS would not take it. The old writer is fenced first.
func (s *Sim) syncFences(v Volume) {
	if !s.disks.enabled() {
		return
	}
	for _, fenced := range []bool{true, false} {
		for _, a := range v.Attachments {
			if s.takesIO(v, a) != fenced {
				s.disks.setFenced(a, fenced)
			}
		}
	}
}
