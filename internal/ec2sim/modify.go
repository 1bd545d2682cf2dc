package ec2sim

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

func (s *Sim) modifyVolume(r *request) *Error {
	v, err := s.findVolume(r, "VolumeId")
	if err != nil {
		return err
	}
	if err := cmp.Or(checkNamesAChange(r), s.checkModifiable(r, v)); err != nil {
		return err
	}
	to := s.targetShape(r, v.Shape)
	switch {
	case v.MultiAttach && v.Type == "io1":
		return invalidValue("io1 volumes with Multi-Attach enabled do not support modify-volume actions.")
	case to.GiB < v.GiB:
		return invalidValue("New size cannot be smaller than existing size")
	case v.MultiAttach && to.MultiAttach && to.Type != v.Type:
		return invalidCombination("The type of a Multi-Attach enabled volume cannot be modified.")
	case to.MultiAttach != v.MultiAttach && len(v.Attachments) > 0:
		return refuse("IncorrectState", "Multi-Attach cannot be changed while the volume '%s' is attached.", v.ID)
	}
	standby, err := s.targetStandby(r, v)
	if err := cmp.Or(err, s.checkShape(to, v.OutpostARN != ""), s.checkOffered(to.Type, v.Zone), s.checkMultiAZOffered(to.Type, standby, v.OutpostARN)); err != nil {
		return err
	}
	to = withDefaults(to)
	if err := s.checkQuota(v.Shape, to, "VolumeModificationSizeLimitExceeded"); err != nil {
		return err
	}
	if standby != v.StandbyZone {
		for _, a := range v.attachmentsIn(v.StandbyZone) {
			s.endAttachment(a)
		}
		v = s.volume(v.ID)
	}
	v.Modification = Modification{State: Modifying, From: v.Shape, To: to, FromStandby: v.StandbyZone, ToStandby: standby, Started: s.now}
	s.putVolume(v)
	if s.spendsModification(r) {
		s.meta[v.ID].modifications = append(s.meta[v.ID].modifications, s.now)
	}
	if !r.fault.Stall {
		s.finishAfter(WorkModify, v.ID, s.drawDuration(s.settings.Latency.Modify, WorkModify, v.ID), func() { s.applyModification(v.ID, r.fault.FailWork) })
	}
	r.out.element("volumeModification", func() { s.writeModification(&r.out, v, s.now) })
	return nil
}

func (s *Sim) spendsModification(r *request) bool {
	return r.changesMoreThanTrim() || !s.settings.Quirks.TrimChangeIsFree
}

func (s *Sim) checkModifiable(r *request, v Volume) *Error {
	if v.State != Available && v.State != InUse {
		return refuse("IncorrectState", "The volume '%s' is '%s'", v.ID, v.State)
	}
	if state := v.Modification.State; state == Modifying || state == Optimizing {
		return refuse("IncorrectModificationState", "Cannot modify volume '%s' in modification state %s", v.ID, strings.ToUpper(string(state)))
	}
	window := s.settings.ModificationWindow
	recent := slices.DeleteFunc(slices.Clone(s.meta[v.ID].modifications), func(t time.Time) bool { return s.now.Sub(t) >= window })
	if allowed := s.settings.ModificationsPerWindow; exceeds(allowed, len(recent)+1) && s.spendsModification(r) {
		return refuse(s.settings.Quirks.ModificationRateCode,
			"You've reached the maximum modification rate per volume limit. Wait until %s before you can issue the next modification request for this volume.",
			r.out.formatTime(recent[len(recent)-allowed].Add(window)))
	}
	return nil
}

// targetShape is what the request sets, plus the figures that carry over from the present shape.
func (s *Sim) targetShape(r *request, from Shape) Shape {
	to := requestedShape(r)
	to.Type, to.GiB = cmp.Or(to.Type, from.Type), cmp.Or(to.GiB, from.GiB)
	if !r.has("MultiAttachEnabled") {
		to.MultiAttach = from.MultiAttach
	}
	if !r.has("TrimOnAttach") {
		to.TrimOnAttach = from.TrimOnAttach
	}
	if volumeTypes[from.Type].general && volumeTypes[to.Type].general {
		to.Throughput = cmp.Or(to.Throughput, from.Throughput)
	}
	switch {
	case volumeTypes[to.Type].maxIOPS == 0:
	case to.Type == from.Type:
		to.IOPS = cmp.Or(to.IOPS, from.IOPS)
	case !volumeTypes[to.Type].general:
		if volumeTypes[from.Type].maxIOPS != 0 {
			to.IOPS = cmp.Or(to.IOPS, from.IOPS)
		}
	case !s.settings.Quirks.ConvertToBaseline:
		to.IOPS = cmp.Or(to.IOPS, max(from.IOPS, gp3BaseIOPS))
		if from.Type == "gp2" && from.GiB > 170 {
			to.Throughput = cmp.Or(to.Throughput, 250)
		}
	}
	return to
}

func (s *Sim) applyModification(id string, fail bool) {
	v := s.volume(id)
	if v.State == Deleted || v.Modification.State != Modifying {
		return
	}
	if fail {
		v.Modification.State, v.Modification.Ends = Failed, s.now
		s.putVolume(v)
		return
	}
	moved := v.movesStandby()
	v.Shape = v.Modification.To
	optimizing := s.drawDuration(s.settings.Latency.Optimize, WorkOptimize, id) + s.settings.OptimizePerTiB/1024*time.Duration(v.GiB)
	v.Modification.State, v.Modification.Ends = Optimizing, s.now.Add(optimizing)
	if moved {
		v.StandbyZone = v.Modification.ToStandby
		s.catchUp(v)
	} else {
		s.putVolume(v)
	}
	s.disks.grow(v)
	started := v.Modification.Started
	s.finishAfter(WorkOptimize, id, optimizing, func() {
		if v := s.volume(id); v.State != Deleted && v.Modification.State == Optimizing && v.Modification.Started.Equal(started) {
			v.Modification.State, v.Modification.Ends = Completed, s.now
			s.putVolume(v)
		}
	})
}
