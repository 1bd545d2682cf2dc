package cloud

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// creation is the last attempt to make a volume of some name.
type creation struct {
	// usedTokens is how many of the name's tokens went to volumes that are gone.
	usedTokens int
	place      volume.Placement
	// fullZones counts the refusals for capacity, after each of which a Multi-AZ volume tries its next standby zone.
	fullZones int
	sent      time.Time
	// id is set if EC2 accepted it, and unanswered if it may have.
	id         volume.ID
	unanswered bool
	// unfinished is the volume as EC2 accepted it, until a caller has heard what became of it.
	unfinished *volume.Volume
}

const rememberCreation = time.Hour

// token derives the client token from the name as aws-ebs-csi-driver does, so that either finishes what the other began.
func token(name string, used int) string {
	if used > 0 {
		name = fmt.Sprintf("%s-%d", name, used+1)
	}
	sum := sha256.Sum256([]byte(name))
	return hex.EncodeToString(sum[:])
}

// Create returns the usable volume of the spec's name, and makes it if there is none.
func (c *Cloud) Create(ctx context.Context, spec volume.Spec) (volume.Volume, error) {
	j := operation.Job{Request: fmt.Sprintf("create %#v", spec), Resource: "the volume named " + spec.Name}
	return operation.Run(ctx, &c.operations, j, func(ctx context.Context) (volume.Volume, error) {
		v, err := c.create(ctx, spec)
		if err == nil || volume.KindOf(err).Final() {
			c.creations.Update(spec.Name, rememberCreation, func(a *creation) { a.unfinished = nil })
		}
		return v, retryableIfUnverified(err)
	})
}

func (c *Cloud) create(ctx context.Context, spec volume.Spec) (volume.Volume, error) {
	attempt, _ := c.creations.Get(spec.Name)
	if attempt.id != "" && spec.Source.Volume != "" {
		// EC2 cannot repeat a clone whose source has gone since.
		if v, found, err := c.adopt(ctx, spec, time.Time{}); found || err != nil {
			return v, err
		}
	}
	if spec.MultiAZ && len(spec.Placements) == 0 {
		zones, err := c.regionZones(ctx)
		if err != nil {
			return volume.Volume{}, err
		}
		spec.Placements = convert(zones, func(zone string) volume.Placement { return volume.Placement{Zone: zone} })
	}
	if spec.MultiAZ {
		// A token may hold for one pair of zones only, and the process before this one may have been offered them in another order.
		if v, found, err := c.adopt(ctx, spec, c.inFlightUntil(ctx, createVolume)); found || err != nil {
			return v, err
		}
	}
	place, err := c.place(ctx, spec)
	if err != nil {
		return c.adoptOr(ctx, spec, err)
	}
	// A token may hold within one zone only. So a retry stays where an earlier try may have made the volume, if it can.
	if !attempt.sent.IsZero() && attempt.place != place {
		mayExist := attempt.unanswered || (attempt.id != "" && !c.existence.get(string(attempt.id)).deleted())
		if mayExist && slices.Contains(spec.Placements, attempt.place) {
			place = attempt.place
		} else if v, found, err := c.adopt(ctx, spec, later(attempt.sent, c.ownInFlightUntil(ctx, createVolume, copyVolumes))); found || err != nil {
			return v, err
		}
	}
	for attempt.place = place; ; attempt.usedTokens++ {
		unfinished := attempt.unfinished
		v, err := c.sendCreate(ctx, spec, &attempt)
		switch {
		case unfinished != nil && (tokenOfDeletedVolume(err) || (gone(v) && v.ID == unfinished.ID)):
			// The call that made it ran out of time before it could tell.
			return c.reportVanished(ctx, spec, attempt, *unfinished)
		case err == nil && gone(v):
			continue
		case err == nil:
			return c.awaitCreated(ctx, spec, &attempt, v)
		case !hasCode(err, codeTokenMismatch):
			return c.adoptOr(ctx, spec, err)
		}
		// The token's volume is another request's, or is gone. Taking it for gone too early would make a second.
		var absentSince time.Time
		if !tokenOfDeletedVolume(err) {
			absentSince = c.freshnessFor(ctx, fmt.Sprint("token ", attempt.usedTokens), time.Now())
		}
		if v, found, err := c.adopt(ctx, spec, absentSince); found || err != nil {
			return v, err
		}
	}
}

// place returns where the volume will be.
func (c *Cloud) place(ctx context.Context, spec volume.Spec) (volume.Placement, error) {
	if spec.Source.Volume != "" {
		source, err := c.find(ctx, spec.Source.Volume, poll.Soon(0))
		if err != nil {
			return volume.Placement{}, err
		}
		return source.Value.Placement, spec.CanClone(source.Value)
	}
	if len(spec.Placements) > 0 {
		return spec.Best(), nil
	}
	zone, err := c.defaultZone(ctx)
	return volume.Placement{Zone: zone}, err
}

// defaultZone is the same for every replica, so that a retry lands where the first try did.
func (c *Cloud) defaultZone(ctx context.Context) (string, error) {
	if zone, ok := c.zones.Get(struct{}{}); ok {
		return zone, nil
	}
	zones, err := c.regionZones(ctx)
	if err != nil {
		return "", err
	}
	c.zones.Put(struct{}{}, zones[0], time.Hour)
	return zones[0], nil
}

// regionZones returns the names of the region's availability zones, sorted. There is at least one.
func (c *Cloud) regionZones(ctx context.Context) ([]string, error) {
	out, err := call(ctx, c, describeZones, c.ec2.DescribeAvailabilityZones, &ec2.DescribeAvailabilityZonesInput{})
	if err != nil {
		return nil, err
	}
	var names []string
	for _, zone := range out.AvailabilityZones {
		if cmp.Or(aws.ToString(zone.ZoneType), "availability-zone") == "availability-zone" {
			names = append(names, aws.ToString(zone.ZoneName))
		}
	}
	if len(names) == 0 {
		return nil, volume.Blocked.Errorf("EC2 lists no availability zone: name one in accessibility_requirements")
	}
	slices.Sort(names)
	return names, nil
}

// sendCreate sends an attempt, or repeats it, and records what EC2 made of it.
func (c *Cloud) sendCreate(ctx context.Context, spec volume.Spec, attempt *creation) (volume.Volume, error) {
	operation.WaitingFor(ctx, "waiting for EC2 to accept the volume named %q", spec.Name)
	send, sent := c.sendNew, time.Now()
	if spec.Source.Volume != "" {
		send = c.sendCopy
	}
	v, err := send(ctx, spec, *attempt)
	if err == nil && !v.ID.Valid() {
		err = volume.Unavailable.Errorf("EC2 accepted the volume named %q, but its reply has no id", spec.Name)
	}
	switch {
	case err == nil:
		attempt.id, attempt.unanswered, attempt.unfinished = v.ID, false, nil
		if c.existence.exists(string(v.ID), v.Created); v.State == volume.Creating {
			c.existence.creating(string(v.ID), sent)
			attempt.unfinished = &volume.Volume{ID: v.ID, Encrypted: v.Encrypted, KMSKey: v.KMSKey}
		}
	case tokenOfDeletedVolume(err):
		attempt.id, attempt.unanswered, attempt.unfinished = "", false, nil
	default:
		if hasCode(err, codeNoCapacity) {
			attempt.fullZones++
		}
		// A refusal for a zone's capacity comes after the look at the token, so there is no volume. One for the quota can come before.
		attempt.unanswered = c.ownInFlightUntil(ctx, createVolume, copyVolumes).After(sent) || (attempt.unanswered && !hasCode(err, codeNoCapacity))
	}
	attempt.sent = time.Now()
	c.creations.Put(spec.Name, *attempt, rememberCreation)
	return v, err
}

func (c *Cloud) sendNew(ctx context.Context, spec volume.Spec, attempt creation) (volume.Volume, error) {
	input := &ec2.CreateVolumeInput{
		ClientToken:              new(token(spec.Name, attempt.usedTokens)),
		AvailabilityZone:         optional(attempt.place.Zone),
		OutpostArn:               optional(attempt.place.OutpostARN),
		VolumeType:               types.VolumeType(spec.Type),
		Size:                     &spec.SizeGiB,
		Iops:                     optional(spec.IOPS),
		Throughput:               optional(spec.Throughput),
		Encrypted:                encryptedParameter(spec),
		KmsKeyId:                 optional(spec.KMSKey),
		MultiAttachEnabled:       &spec.MultiAttach,
		SnapshotId:               optional(string(spec.Source.Snapshot)),
		VolumeInitializationRate: optional(spec.InitializationRate),
		TagSpecifications:        tagsAtCreation(types.ResourceTypeVolume, spec.Tags),
		TrimOnAttach:             types.TrimOnAttach(spec.TrimOnAttach),
	}
	if spec.MultiAZ {
		standbys, err := spec.Standbys(attempt.place)
		if err != nil {
			return volume.Volume{}, err
		}
		input.MultiAvailabilityZoneConfiguration = standbyIn(standbys[attempt.fullZones%len(standbys)])
	}
	if attempt.place.Zone == "" {
		input.AvailabilityZoneId = &attempt.place.ZoneID
	}
	out, err := call(ctx, c, createVolume, c.ec2.CreateVolume, input)
	if err != nil {
		return volume.Volume{}, err
	}
	return toVolume(types.Volume{
		VolumeId: out.VolumeId, State: out.State, CreateTime: out.CreateTime, Tags: out.Tags, SnapshotId: out.SnapshotId,
		AvailabilityZone: out.AvailabilityZone, AvailabilityZoneId: out.AvailabilityZoneId, OutpostArn: out.OutpostArn,
		VolumeType: out.VolumeType, Size: out.Size, Iops: out.Iops, Throughput: out.Throughput,
		Encrypted: out.Encrypted, KmsKeyId: out.KmsKeyId, MultiAttachEnabled: out.MultiAttachEnabled,
		MultiAvailabilityZoneConfiguration: out.MultiAvailabilityZoneConfiguration, TrimOnAttach: out.TrimOnAttach,
	}), nil
}

func standbyIn(p volume.Placement) *types.MultiAvailabilityZoneVolumeConfigurationRequest {
	standby := types.StandbyVolumeAvailabilityZoneRequest{AvailabilityZone: optional(p.Zone)}
	if p.Zone == "" {
		standby.AvailabilityZoneId = &p.ZoneID
	}
	return &types.MultiAvailabilityZoneVolumeConfigurationRequest{
		ConfigurationType: types.MultiAzConfigurationTypeMultiAz1, StandbyAvailabilityZones: []types.StandbyVolumeAvailabilityZoneRequest{standby},
	}
}

// encryptedParameter is explicit for a blank volume, as in aws-ebs-csi-driver, since a token matches only if that is the same.
// A restore inherits its snapshot's encryption, and EC2 refuses an explicit false there.
func encryptedParameter(spec volume.Spec) *bool {
	if spec.Source.Snapshot != "" {
		return optional(spec.Encrypted)
	}
	return &spec.Encrypted
}

func (c *Cloud) sendCopy(ctx context.Context, spec volume.Spec, attempt creation) (volume.Volume, error) {
	out, err := call(ctx, c, copyVolumes, c.ec2.CopyVolumes, &ec2.CopyVolumesInput{
		ClientToken:        new(token(spec.Name, attempt.usedTokens)),
		SourceVolumeId:     new(string(spec.Source.Volume)),
		VolumeType:         types.VolumeType(spec.Type),
		Size:               &spec.SizeGiB,
		Iops:               optional(spec.IOPS),
		Throughput:         optional(spec.Throughput),
		Encrypted:          optional(spec.Encrypted),
		KmsKeyId:           optional(spec.KMSKey),
		MultiAttachEnabled: &spec.MultiAttach,
		TagSpecifications:  tagsAtCreation(types.ResourceTypeVolume, spec.Tags),
	})
	if err != nil {
		return volume.Volume{}, err
	}
	if len(out.Volumes) != 1 {
		return volume.Volume{}, volume.Unavailable.Errorf("EC2 answered CopyVolumes with %d volumes", len(out.Volumes))
	}
	return toVolume(out.Volumes[0]), nil
}

// awaitCreated follows a volume that EC2 has accepted until it is usable, and shows in reads: the next call may go to the other replica.
func (c *Cloud) awaitCreated(ctx context.Context, spec volume.Spec, attempt *creation, v volume.Volume) (volume.Volume, error) {
	forecast := &c.creating
	if spec.Source != (volume.Source{}) {
		forecast = &c.restoring
	}
	var expected *poll.Expectation
	when, id := poll.Soon(0), string(v.ID)
	if v.State == volume.Creating {
		expected = c.expect(forecast, createVolume)
		when = expected
	}
	for v.State == volume.Creating || (!gone(v) && c.existence.mayBeHidden(id)) {
		answered := time.Now()
		operation.WaitingFor(ctx, "waiting for EC2 to finish creating %s", v.ID)
		o, err := c.volumes.Watch(ctx, v.ID, when, func(o poll.Observation[volume.Volume]) bool {
			if !o.Found {
				c.existence.missed(ctx, id, o.At)
				return o.FreshAsOf(answered)
			}
			return o.Value.State != volume.Creating || v.State != volume.Creating
		})
		if err != nil {
			return v, err
		}
		if o.Found {
			if expected != nil {
				expected.Met(o.At)
				expected = nil
			}
			if o.Value.State != volume.Creating {
				v = o.Value
			}
			break
		}
		// Either reads lag or the volume has vanished. The token tells which.
		again, err := c.sendCreate(ctx, spec, attempt)
		if hasCode(err, codeTokenMismatch) {
			v.State = volume.Deleted
		} else if v = again; err != nil {
			return v, err
		}
	}
	if gone(v) {
		return c.reportVanished(ctx, spec, *attempt, v)
	}
	if err := usable(v); err != nil {
		return c.adoptOr(ctx, spec, err)
	}
	return v, nil
}

// reportVanished moves on to the next token, and explains why the attempt's volume is gone.
func (c *Cloud) reportVanished(ctx context.Context, spec volume.Spec, attempt creation, v volume.Volume) (volume.Volume, error) {
	c.existence.deleted(string(v.ID))
	c.creations.Put(spec.Name, creation{usedTokens: attempt.usedTokens + 1, place: attempt.place, sent: attempt.sent}, rememberCreation)
	return c.adoptOr(ctx, spec, operation.MarkNotApplied(ctx, vanished(v, c.reEncryptAdvice(ctx, spec.Source, v))))
}

// sourceKeyRead bounds a read that only words an error.
const sourceKeyRead = 3 * time.Second

// reEncryptAdvice names the permissions that v needs because its source has another key. It is empty if it needs none.
func (c *Cloud) reEncryptAdvice(ctx context.Context, source volume.Source, v volume.Volume) string {
	if source == (volume.Source{}) || !v.Encrypted {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, sourceKeyRead)
	defer cancel()
	name, key, found := string(source.Snapshot), "", false
	if source.Snapshot != "" {
		o, _ := c.snapshots.Read(ctx, source.Snapshot, time.Now())
		key, found = o.Value.KMSKey, o.Found
	} else {
		o, _ := c.volumes.Read(ctx, source.Volume, time.Now())
		name, key, found = string(source.Volume), o.Value.KMSKey, o.Found
	}
	if found && (key == "" || key == v.KMSKey) {
		return ""
	}
	return fmt.Sprintf("a change of key needs kms:ReEncrypt* on both keys: kms:ReEncryptFrom on %s of %s, and kms:ReEncryptTo on the new one; also ",
		strings.TrimSpace("the key "+key), name)
}

func vanished(v volume.Volume, reEncryptAdvice string) error {
	if !v.Encrypted {
		return volume.Unavailable.Errorf("volume %s vanished while it was being created; the next try makes another", v.ID)
	}
	return volume.Blocked.Because(volume.KMSKeyUnusable, "EC2 accepted volume %s and then removed it, as it does when it cannot use %s: %s%s",
		v.ID, keyOf(v), reEncryptAdvice, kmsAdvice)
}

func keyOf(v volume.Volume) string {
	if v.KMSKey == "" {
		return "the account's default KMS key for EBS"
	}
	return "the KMS key " + v.KMSKey
}

func usable(v volume.Volume) error {
	if v.State == volume.Failed {
		return volume.Blocked.Errorf("volume %s is in EC2's error state: delete it, and the next try makes another", v.ID)
	}
	return nil
}
