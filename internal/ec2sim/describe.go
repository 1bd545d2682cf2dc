package ec2sim

import (
	"slices"
	"strconv"
	"time"
)

func attachmentField(field func(Attachment) string) func(Volume) []string {
	return func(v Volume) []string {
		values := make([]string, len(v.Attachments))
		for i, a := range v.Attachments {
			values[i] = field(a)
		}
		return values
	}
}

var volumeFields = fields[Volume]{
	"volume-id":              func(v Volume) []string { return one(v.ID) },
	"status":                 func(v Volume) []string { return one(v.State) },
	"availability-zone":      func(v Volume) []string { return one(v.Zone) },
	"volume-type":            func(v Volume) []string { return one(v.Type) },
	"snapshot-id":            func(v Volume) []string { return one(v.SnapshotID) },
	"size":                   func(v Volume) []string { return one(strconv.Itoa(v.GiB)) },
	"encrypted":              func(v Volume) []string { return one(strconv.FormatBool(v.Encrypted)) },
	"multi-attach-enabled":   func(v Volume) []string { return one(strconv.FormatBool(v.MultiAttach)) },
	"attachment.instance-id": attachmentField(func(a Attachment) string { return a.InstanceID }),
	"attachment.status":      attachmentField(func(a Attachment) string { return string(a.State) }),
	"attachment.device":      attachmentField(func(a Attachment) string { return a.Device }),
}

func (s *Sim) volumeListing(pageCap int, known fields[Volume]) listing[Volume] {
	return listing[Volume]{
		store: &s.volumes, idParameter: "VolumeId", idFilter: "volume-id", indexed: "attachment.instance-id",
		pageCap: pageCap, fields: known, exists: func(v Volume) bool { return v.State != Deleted },
	}
}

func (s *Sim) describeVolumes(r *request) *Error {
	l := s.volumeListing(500, volumeFields)
	l.tags = func(v Volume) map[string]string { return v.Tags }
	volumes, err := l.list(s, r, r.asOf)
	writeSet(&r.out, "volumeSet", volumes, func(v Volume) { s.writeVolume(&r.out, s.withQuirks(v, r.asOf), time.Millisecond) })
	return err
}

func (s *Sim) withQuirks(v Volume, at time.Time) Volume {
	if s.settings.Quirks.NewValuesEarly && v.Modification.State == Modifying {
		v.Shape = v.Modification.To
	}
	if s.settings.Quirks.FailoverShownEarly && v.FailingOver {
		v.Zone, v.StandbyZone = v.StandbyZone, v.Zone
	}
	lingers := s.settings.Quirks.DetachedLingers
	if lingers == 0 {
		return v
	}
	history := s.volumes.history(v.ID)
	for i := len(history) - 1; i > 0 && at.Sub(history[i].Since) < lingers; i-- {
		for _, a := range history[i-1].Value.Attachments {
			listed := slices.ContainsFunc(v.Attachments, func(b Attachment) bool { return b.InstanceID == a.InstanceID })
			if !listed && !history[i].Since.After(at) {
				a.State = Detached
				v.Attachments = append(slices.Clip(v.Attachments), a)
			}
		}
	}
	return v
}

func (s *Sim) writeVolume(w *xmlWriter, v Volume, createTimePrecision time.Duration) {
	w.text("volumeId", v.ID)
	w.number("size", v.GiB)
	w.text("snapshotId", v.SnapshotID)
	w.optionalText("sourceVolumeId", v.SourceVolumeID)
	s.writeZone(w, v.Zone)
	w.optionalText("outpostArn", v.OutpostARN)
	w.text("status", string(v.State))
	w.truncatedTime("createTime", v.Created, createTimePrecision)
	w.text("volumeType", v.Type)
	w.optionalNumber("iops", v.IOPS)
	w.optionalNumber("throughput", v.Throughput)
	w.optionalNumber("volumeInitializationRate", v.InitializationRate)
	w.flag("encrypted", v.Encrypted)
	w.optionalText("kmsKeyId", v.KMSKey)
	w.flag("multiAttachEnabled", v.MultiAttach)
	w.text("trimOnAttach", enabled(v.TrimOnAttach))
	s.writeMultiAZ(w, "multiAvailabilityZoneConfiguration", v.StandbyZone)
	if v.FastRestored {
		w.flag("fastRestored", true)
	}
	writeSet(w, "attachmentSet", v.Attachments, func(a Attachment) { s.writeAttachment(w, a, v.Root, time.Second) })
	w.tags(v.Tags)
}

func (s *Sim) writeAttachment(w *xmlWriter, a Attachment, root bool, precision time.Duration) {
	w.text("instanceId", a.InstanceID)
	w.text("device", a.Device)
	s.writeZone(w, a.Zone)
	writeAttachedVolume(w, a, root, precision)
}

func writeAttachedVolume(w *xmlWriter, a Attachment, root bool, precision time.Duration) {
	w.text("volumeId", a.VolumeID)
	w.text("status", string(a.State))
	w.truncatedTime("attachTime", a.Started, precision)
	w.flag("deleteOnTermination", root)
	w.number("ebsCardIndex", a.Card)
	w.text("trimState", enabled(a.Trim))
}

var modificationFields = fields[Volume]{
	"volume-id":          volumeFields["volume-id"],
	"modification-state": func(v Volume) []string { return one(v.Modification.State) },
	"target-size":        func(v Volume) []string { return one(strconv.Itoa(v.Modification.To.GiB)) },
}

func (s *Sim) describeModifications(r *request) *Error {
	l := s.volumeListing(500, modificationFields)
	l.keep = func(v Volume) bool { return v.Modification.State != "" }
	if s.settings.Quirks.ListsAllModifications && len(r.list("VolumeId")) == 0 {
		return s.describeAllModifications(r, l)
	}
	volumes, err := l.list(s, r, r.asOf)
	if err != nil {
		return err
	}
	for _, id := range r.list("VolumeId") {
		if v, _ := s.volumes.byID[id].asOf(r.asOf); !l.keep(v) {
			return refuse("InvalidVolumeModification.NotFound", "Modification for volume '%s' does not exist.", id)
		}
	}
	writeSet(&r.out, "volumeModificationSet", volumes, func(v Volume) { s.writeModification(&r.out, v, r.asOf) })
	return nil
}

// describeAllModifications pages by volume, and gives each of a volume's modifications that matches the filters.
func (s *Sim) describeAllModifications(r *request, l listing[Volume]) *Error {
	matches, err := matcher(r, modificationFields, nil)
	if err != nil {
		return err
	}
	l.fields = fields[Volume]{}
	for name, field := range modificationFields {
		l.fields[name] = func(v Volume) (values []string) {
			for _, version := range s.modificationsOf(v, r.asOf) {
				values = append(values, field(version)...)
			}
			return values
		}
	}
	volumes, err := l.list(s, r, r.asOf)
	var records []Volume
	for _, v := range volumes {
		records = append(records, slices.DeleteFunc(s.modificationsOf(v, r.asOf), func(v Volume) bool { return !matches(v) })...)
	}
	s.random("order", r.action).Shuffle(len(records), func(i, j int) { records[i], records[j] = records[j], records[i] })
	writeSet(&r.out, "volumeModificationSet", records, func(v Volume) { s.writeModification(&r.out, v, r.asOf) })
	return err
}

// modificationsOf returns, for each modification of a volume until a time, the last version of the volume that shows it.
func (s *Sim) modificationsOf(v Volume, at time.Time) []Volume {
	var versions []Volume
	history := s.volumes.history(v.ID)
	for i := 1; i < len(history) && !history[i].Since.After(at); i++ {
		before, after := history[i-1].Value.Modification, history[i].Value.Modification
		replaced := !before.Started.Equal(after.Started) || before.State != Modifying && after.State == Modifying
		if before.State != "" && replaced {
			versions = append(versions, history[i-1].Value)
		}
	}
	if v.Modification.State != "" {
		versions = append(versions, v)
	}
	return versions
}

func (s *Sim) writeModification(w *xmlWriter, v Volume, at time.Time) {
	m := v.Modification
	w.text("volumeId", v.ID)
	w.text("modificationState", string(m.State))
	w.truncatedTime("startTime", m.Started, time.Second)
	progress := 0
	switch m.State {
	case Optimizing:
		progress = int(min(99, 100*float64(at.Sub(m.Started))/float64(max(1, m.Ends.Sub(m.Started)))))
	case Completed:
		progress = 100
		w.time("endTime", m.Ends)
	case Failed:
		w.text("statusMessage", "The modification failed because of an internal error.")
		w.time("endTime", m.Ends)
	default:
	}
	w.number("progress", progress)
	writeShape(w, "original", m.From)
	writeShape(w, "target", m.To)
	s.writeMultiAZ(w, "original"+multiAZConfiguration, m.FromStandby)
	s.writeMultiAZ(w, "target"+multiAZConfiguration, m.ToStandby)
}

func writeShape(w *xmlWriter, prefix string, shape Shape) {
	w.number(prefix+"Size", shape.GiB)
	w.text(prefix+"VolumeType", shape.Type)
	w.optionalNumber(prefix+"Iops", shape.IOPS)
	w.optionalNumber(prefix+"Throughput", shape.Throughput)
	w.flag(prefix+"MultiAttachEnabled", shape.MultiAttach)
	w.text(prefix+"TrimOnAttach", enabled(shape.TrimOnAttach))
}

var snapshotFields = fields[Snapshot]{
	"snapshot-id": func(s Snapshot) []string { return one(s.ID) },
	"volume-id":   func(s Snapshot) []string { return one(s.VolumeID) },
	"status":      func(s Snapshot) []string { return one(s.State) },
	"owner-id":    func(s Snapshot) []string { return one(s.Owner) },
	"description": func(s Snapshot) []string { return one(s.Description) },
	"encrypted":   func(s Snapshot) []string { return one(strconv.FormatBool(s.Encrypted)) },
	"volume-size": func(s Snapshot) []string { return one(strconv.Itoa(s.GiB)) },
}

func (s *Sim) describeSnapshots(r *request) *Error {
	owners := r.list("Owner")
	snapshots, err := listing[Snapshot]{
		store: &s.snapshots, idParameter: "SnapshotId", idFilter: "snapshot-id", indexed: "volume-id", pageCap: 1000,
		fields: snapshotFields,
		tags:   func(snap Snapshot) map[string]string { return snap.Tags },
		exists: func(snap Snapshot) bool { return snap.State != Deleted },
		keep: func(snap Snapshot) bool {
			return len(owners) == 0 || slices.Contains(owners, snap.Owner) || snap.Owner == Account && slices.Contains(owners, "self")
		},
	}.list(s, r, r.asOf)
	writeSet(&r.out, "snapshotSet", snapshots, func(snap Snapshot) { writeSnapshot(&r.out, snap, "status") })
	return err
}

func (s *Sim) describeLocks(r *request) *Error {
	snapshots, err := listing[Snapshot]{
		store: &s.snapshots, idParameter: "SnapshotId", pageCap: 1000,
		exists: func(snap Snapshot) bool { return snap.State != Deleted },
		keep:   func(snap Snapshot) bool { return snap.LockMode != "" },
	}.list(s, r, r.asOf)
	writeSet(&r.out, "snapshotSet", snapshots, func(snap Snapshot) {
		r.out.text("snapshotId", snap.ID)
		r.out.text("lockState", snap.lockState(r.asOf))
		r.out.time("lockExpiresOn", snap.LockedUntil)
	})
	return err
}

// writeSnapshot takes the name of the state's element, which CreateSnapshots spells differently.
func writeSnapshot(w *xmlWriter, snap Snapshot, state string) {
	w.text("snapshotId", snap.ID)
	w.text("volumeId", snap.VolumeID)
	w.text(state, string(snap.State))
	progress := "0%"
	if snap.State == Completed {
		progress = "100%"
	}
	w.text("progress", progress)
	if snap.State == Errored {
		w.text("statusMessage", "The snapshot failed because of an internal error.")
	}
	w.time("startTime", snap.Started)
	w.text("ownerId", snap.Owner)
	w.number("volumeSize", snap.GiB)
	w.text("description", snap.Description)
	w.flag("encrypted", snap.Encrypted)
	w.optionalText("kmsKeyId", snap.KMSKey)
	w.optionalText("outpostArn", snap.OutpostARN)
	w.text("storageTier", "standard")
	w.tags(snap.Tags)
}
