package ec2sim

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
)

// volumeMetadata is what EC2 knows of a volume and shows in no reply.
type volumeMetadata struct {
	name          string
	deleted       time.Time
	modifications []time.Time
	lastSnapshot  time.Time
	lastCopy      string
	// reEncryptDenied marks a restore whose caller may not move the data to the volume's key.
	reEncryptDenied bool
	// generations changes, for an instance, with each attach or detach. Older work then knows that it is superseded.
	generations map[string]int
	// unfenced are the instances that a failover left able to write.
	unfenced map[string]bool
}

// tokenUse is a request with a client token, and the volume that it made.
type tokenUse struct{ volumeID, zone, standby, parameters string }

func (s *Sim) registerVolume(v Volume) {
	s.meta[v.ID] = &volumeMetadata{name: cmp.Or(v.Tags["CSIVolumeName"], v.ClientToken, v.ID), generations: map[string]int{}, unfenced: map[string]bool{}}
	s.volumes.indexTags(v.Tags, v.ID)
	s.putVolume(v)
	if source := cmp.Or(v.SnapshotID, v.SourceVolumeID); source != "" {
		s.disks.copy(map[string]string{source: v.ID})
	} else if v.Encrypted && v.GiB == 1 && s.settings.EncryptedNoise {
		s.disks.fillHoles(v, s.random("noise", v.ID))
	}
}

func (s *Sim) putVolume(v Volume) {
	s.usage.count(s.volume(v.ID), -1)
	s.usage.count(v, +1)
	if v.StandbyZone != "" && v.Replication == "" {
		if v.Replication = InSync; s.isCutOff(v.StandbyZone) {
			v.Replication = OutOfSync
		}
	}
	v.Writers = s.writers(v)
	s.volumes.put(v.ID, s.now, v)
	s.syncFences(v)
}

func (s *Sim) removeVolume(id string) {
	for _, a := range s.volume(id).Attachments {
		s.endAttachment(a)
	}
	v := s.volume(id)
	v.State = Deleted
	s.putVolume(v)
	s.meta[id].deleted = s.now
	s.disks.remove(id)
}

// findVolume returns the volume that a mutation names.
func (s *Sim) findVolume(r *request, parameter string) (Volume, *Error) {
	if err := r.require(parameter); err != nil {
		return Volume{}, err
	}
	return find(&s.volumes, r, r.get(parameter), func(v Volume) State { return v.State })
}

func find[T any](st *store[T], r *request, id string, state func(T) State) (T, *Error) {
	if rec, ok := st.byID[id]; ok && state(rec.current()) != Deleted {
		if _, visible := rec.asOf(r.asOf); visible {
			return rec.current(), nil
		}
	}
	var none T
	return none, notFound(id)
}

func requestedShape(r *request) Shape {
	return Shape{
		Type: r.get("VolumeType"), GiB: r.number("Size"), IOPS: r.number("Iops"),
		Throughput: r.number("Throughput"), MultiAttach: r.flag("MultiAttachEnabled"),
		TrimOnAttach: r.get("TrimOnAttach") == enabled(true),
	}
}

func (s *Sim) createVolume(r *request) *Error {
	zone, err := s.requestedZone(r, "AvailabilityZone")
	if err != nil {
		return err
	}
	standby, err := s.requestedStandby(r, zone.Name)
	if err != nil {
		return err
	}
	v, err := s.provision(r, Volume{
		Zone: zone.Name, StandbyZone: standby, OutpostARN: r.get("OutpostArn"), SnapshotID: r.get("SnapshotId"),
		InitializationRate: r.number("VolumeInitializationRate"),
	}, s.fromSnapshot)
	if err == nil {
		s.writeVolume(&r.out, v, time.Second)
	}
	return err
}

func (s *Sim) copyVolumes(r *request) *Error {
	source, err := s.findVolume(r, "SourceVolumeId")
	if err != nil {
		return err
	}
	v, err := s.provision(r, Volume{Zone: source.Zone, SourceVolumeID: source.ID}, s.fromVolume)
	if err != nil {
		return err
	}
	if !r.changedNothing {
		s.meta[source.ID].lastCopy = v.ID
	}
	writeSet(&r.out, "volumeSet", []Volume{v}, func(v Volume) { s.writeVolume(&r.out, v, time.Second) })
	return nil
}

// provision makes a volume, or finds the one that the client token made. inherit adds what comes from the source.
func (s *Sim) provision(r *request, v Volume, inherit func(*request, *Volume) *Error) (Volume, *Error) {
	v.Shape, v.ClientToken = requestedShape(r), r.get("ClientToken")
	v.Type, v.Encrypted, v.KMSKey = cmp.Or(v.Type, "gp2"), r.flag("Encrypted"), r.get("KmsKeyId")
	if !r.has("TrimOnAttach") {
		v.TrimOnAttach = volumeTypes[v.Type].adaptive
	}
	var err *Error
	if v.Tags, err = creationTags(r, "volume"); err != nil {
		return v, err
	}
	use := tokenUse{zone: v.Zone, standby: v.StandbyZone, parameters: tokenParameters(r, v)}
	earlier, err := s.volumeOfToken(v.ClientToken, use)
	if err != nil {
		return v, err
	}
	if earlier.ID != "" {
		// EC2 checks the quota before it looks at the token.
		if err := s.checkQuota(Shape{}, earlier.Shape, "VolumeLimitExceeded"); err != nil {
			return v, err
		}
		r.created, r.changedNothing = earlier.ID, true
		return earlier, nil
	}
	if v.KMSKey != "" && !v.Encrypted && v.SourceVolumeID == "" {
		return v, refuse("InvalidParameterDependency", "The parameter [KmsKeyId] requires the parameter Encrypted to be set.")
	}
	if err := inherit(r, &v); err != nil {
		return v, err
	}
	if err := s.checkNewVolume(v); err != nil {
		return v, err
	}
	v.Shape, v.ID, v.State, v.Created = withDefaults(v.Shape), s.newID("vol"), Creating, s.now
	if v.Encrypted = v.Encrypted || v.KMSKey != "" || s.settings.EncryptByDefault; v.Encrypted {
		v.KMSKey = s.keyARN(cmp.Or(v.KMSKey, DefaultKMSKey))
	}
	s.registerVolume(v)
	if use.volumeID = v.ID; v.ClientToken != "" {
		s.tokens[v.ClientToken] = append(s.tokens[v.ClientToken], use)
	}
	r.created = v.ID
	if snap := s.snapshot(v.SnapshotID); snap.Encrypted {
		s.meta[v.ID].reEncryptDenied = !s.mayReEncrypt(r, s.keyARN(cmp.Or(snap.KMSKey, DefaultKMSKey)), v.KMSKey)
	}
	if !r.fault.Stall {
		s.finishAfter(WorkCreate, v.ID, s.drawDuration(s.settings.Latency.Create, WorkCreate, v.ID), func() { s.completeCreate(v.ID, r.fault.FailWork) })
	}
	return v, nil
}

// tokenParameters is what a retry with the same client token must repeat. An explicit default differs from its omission,
// except for gp3's throughput.
func tokenParameters(r *request, v Volume) string {
	shape := v.Shape
	if shape.Type == "gp3" {
		shape.Throughput = cmp.Or(shape.Throughput, gp3BaseThroughput)
	}
	return fmt.Sprintf("%v %d %q %q", shape, v.InitializationRate,
		[]string{r.get("Encrypted"), r.get("MultiAttachEnabled"), r.get("TrimOnAttach"), v.KMSKey, v.SnapshotID, v.SourceVolumeID, v.OutpostARN}, v.Tags)
}

// volumeOfToken returns the volume that an earlier request with this token made. Its ID is empty if there is none.
func (s *Sim) volumeOfToken(token string, wanted tokenUse) (Volume, *Error) {
	if len(token) > 64 || strings.ContainsFunc(token, func(c rune) bool { return c > unicode.MaxASCII }) {
		return Volume{}, invalidValue("Value (%s) for parameter clientToken is invalid. It must be up to 64 ASCII characters.", token)
	}
	for _, use := range s.tokens[token] {
		v, otherZone := s.volume(use.volumeID), use.zone != wanted.zone
		switch {
		case v.State == Deleted && s.now.Sub(s.meta[v.ID].deleted) >= s.settings.TokenLifetime:
		case use.parameters != wanted.parameters, otherZone && s.settings.Quirks.TokenSpansZones, !otherZone && use.standby != wanted.standby:
			return v, refuse("IdempotentParameterMismatch", "The client token you have provided is associated with a request with different parameters.")
		case otherZone:
		case v.State == Deleted || v.State == Deleting || v.State == Errored:
			return v, refuse("IdempotentParameterMismatch",
				"The client token you have provided is associated with a resource that is already deleted. Please use a different client token.")
		default:
			return v, nil
		}
	}
	return Volume{}, nil
}

func (s *Sim) fromSnapshot(r *request, v *Volume) *Error {
	rate := v.InitializationRate
	if v.SnapshotID == "" {
		if rate != 0 {
			return invalidCombination("The parameter volumeInitializationRate requires a snapshot.")
		}
		if !r.has("Size") {
			return missingParameter("size/snapshot")
		}
		return nil
	}
	snap, err := s.findSnapshot(r, v.SnapshotID)
	v.GiB = cmp.Or(v.GiB, snap.GiB)
	switch {
	case err != nil:
		return err
	case snap.State != Completed:
		return refuse("IncorrectState", "Snapshot is in invalid state - %s", snap.State)
	case v.GiB < snap.GiB:
		return invalidValue("Volume of %d GiB is smaller than snapshot '%s', expect size >= %d GiB", v.GiB, snap.ID, snap.GiB)
	case snap.Encrypted && r.get("Encrypted") == "false":
		return invalidCombination("An unencrypted volume cannot be created from an encrypted snapshot.")
	case rate != 0 && (rate < 100 || rate > 300):
		return invalidValue("Volume initialization rate of %d is invalid; it must be from 100 to 300 MiB/s.", rate)
	case rate != 0 && exceeds(s.settings.Quotas.InitializationRate, s.usage.initializationRate+rate):
		return refuse("VolumeLimitExceeded", "You have exceeded your maximum volume initialization rate of %d MiB/s in this region.", s.settings.Quotas.InitializationRate)
	}
	v.Encrypted, v.KMSKey = v.Encrypted || snap.Encrypted, cmp.Or(v.KMSKey, snap.KMSKey)
	v.FastRestored = rate == 0 && slices.Contains(snap.FastRestoreZones, v.Zone)
	v.Initializing = !v.FastRestored
	return nil
}

func (s *Sim) fromVolume(r *request, v *Volume) *Error {
	source := s.volume(v.SourceVolumeID)
	previous := s.volume(s.meta[source.ID].lastCopy)
	v.GiB = cmp.Or(v.GiB, source.GiB)
	switch {
	case source.State != Available && source.State != InUse:
		return refuse("IncorrectState", "The source volume '%s' is '%s'.", source.ID, source.State)
	case source.Modification.State == Modifying:
		return refuse("IncorrectState", "The source volume '%s' is being modified.", source.ID)
	case source.Initializing && source.SourceVolumeID != "":
		return refuse("IncorrectState", "The source volume '%s' is a copy that is still initializing.", source.ID)
	case source.OutpostARN != "":
		return invalidValue("Volumes on Outposts cannot be copied.")
	case v.GiB < source.GiB:
		return invalidValue("Volume of %d GiB is smaller than the source volume '%s', expect size >= %d GiB", v.GiB, source.ID, source.GiB)
	case source.Encrypted && r.get("Encrypted") == "false":
		return invalidCombination("An unencrypted copy cannot be made of an encrypted volume.")
	case previous.State != Deleted && previous.Initializing:
		return refuse(cmp.Or(s.settings.Quirks.SecondCopyCode, "CopyVolumesLimitExceeded"), "The source volume '%s' already has a copy in progress.", source.ID)
	case exceeds(s.settings.Quotas.Copies, s.usage.copies+1):
		return refuse("CopyVolumesLimitExceeded", "You have reached the limit of %d volume copies in progress in this region.", s.settings.Quotas.Copies)
	}
	v.Encrypted, v.KMSKey, v.Initializing = v.Encrypted || source.Encrypted, cmp.Or(v.KMSKey, source.KMSKey), true
	return nil
}

func (s *Sim) checkNewVolume(v Volume) *Error {
	if err := cmp.Or(s.checkOutpost(v.OutpostARN), s.checkShape(v.Shape, v.OutpostARN != ""), s.checkOffered(v.Type, v.Zone),
		s.checkMultiAZOffered(v.Type, v.StandbyZone, v.OutpostARN)); err != nil {
		return err
	}
	for _, zone := range []string{v.Zone, v.StandbyZone} {
		if s.settings.FullZones[zone] {
			return refuse("InsufficientVolumeCapacity", "There is not enough capacity to fulfill your EBS volume provision request in %s.", zone)
		}
	}
	return s.checkQuota(Shape{}, withDefaults(v.Shape), "VolumeLimitExceeded")
}

func (s *Sim) checkOffered(volumeType, zone string) *Error {
	if slices.Contains(s.settings.MissingTypes[zone], volumeType) {
		return refuse("VolumeTypeNotAvailableInZone", "The volume type %s is not available in %s.", volumeType, zone)
	}
	return nil
}

func (s *Sim) completeCreate(id string, fail bool) {
	v := s.volume(id)
	switch {
	case v.State != Creating:
		return
	case s.keyIsBad(v.KMSKey) || s.meta[id].reEncryptDenied:
		s.removeVolume(id)
		return
	case fail:
		v.State, v.Initializing = Errored, false
	default:
		v.State = Available
	}
	s.putVolume(v)
	if !v.Initializing {
		return
	}
	s.finishAfter(WorkInitialize, id, s.drawDuration(s.settings.Latency.Initialize, WorkInitialize, id), func() {
		if v := s.volume(id); v.State != Deleted {
			v.Initializing = false
			s.putVolume(v)
		}
	})
}

// DefaultKMSKey is the id of the account's default key for EBS.
const DefaultKMSKey = "0a1b2c3d-0000-4000-8000-00000000aeb5"

func (s *Sim) keyARN(key string) string {
	if strings.HasPrefix(key, "arn:") {
		return key
	}
	if !strings.HasPrefix(key, "alias/") {
		key = "key/" + key
	}
	return s.arn("kms", Account, key)
}

func (s *Sim) keyIsBad(arn string) bool {
	for key, bad := range s.settings.BadKMSKeys {
		if bad && s.keyARN(key) == arn {
			return true
		}
	}
	return false
}

func (s *Sim) deleteVolume(r *request) *Error {
	v, err := s.findVolume(r, "VolumeId")
	switch {
	case err != nil:
		return err
	case len(v.Attachments) > 0:
		return refuse("VolumeInUse", "Volume %s is currently attached to %s", v.ID, v.Attachments[0].InstanceID)
	case v.State != Available && v.State != Errored && v.State != Creating:
		return refuse("IncorrectState", "The volume '%s' is '%s'", v.ID, v.State)
	}
	v.State = Deleting
	s.putVolume(v)
	if !r.fault.Stall {
		s.finishAfter(WorkDelete, v.ID, s.drawDuration(s.settings.Latency.Delete, WorkDelete, v.ID), func() { s.removeVolume(v.ID) })
	}
	r.out.flag("return", true)
	return nil
}
