package cloud

import (
	"maps"
	"slices"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/volume"
)

// optional leaves a zero value out of a request.
func optional[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}

func convert[From, To any](items []From, f func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = f(item)
	}
	return converted
}

func toVolume(v types.Volume) volume.Volume {
	converted := volume.Volume{
		ID:    volume.ID(aws.ToString(v.VolumeId)),
		State: volume.State(v.State),
		Placement: volume.Placement{
			Zone: aws.ToString(v.AvailabilityZone), ZoneID: aws.ToString(v.AvailabilityZoneId), OutpostARN: aws.ToString(v.OutpostArn),
		},
		Settings:    toSettings(v.VolumeType, v.Size, v.Iops, v.Throughput),
		Encrypted:   aws.ToBool(v.Encrypted),
		KMSKey:      aws.ToString(v.KmsKeyId),
		MultiAttach: aws.ToBool(v.MultiAttachEnabled),
		Source:      volume.Source{Volume: volume.ID(aws.ToString(v.SourceVolumeId))},
		Created:     aws.ToTime(v.CreateTime),
		Tags:        toTags(v.Tags),

		TrimOnAttach: volume.Trim(v.TrimOnAttach),
	}
	if multi := v.MultiAvailabilityZoneConfiguration; multi != nil && len(multi.StandbyAvailabilityZones) > 0 {
		standby := multi.StandbyAvailabilityZones[0]
		converted.Standby = volume.Placement{Zone: aws.ToString(standby.AvailabilityZone), ZoneID: aws.ToString(standby.AvailabilityZoneId)}
	}
	if converted.Source.Volume == "" {
		converted.Source.Snapshot = volume.SnapshotID(aws.ToString(v.SnapshotId))
	}
	for _, a := range v.Attachments {
		if a.State != types.VolumeAttachmentStateDetached {
			converted.Attachments = append(converted.Attachments, volume.Attachment{
				Instance: volume.InstanceID(aws.ToString(a.InstanceId)),
				Device:   aws.ToString(a.Device),
				State:    volume.AttachmentState(a.State),
				Since:    aws.ToTime(a.AttachTime),
				Zone:     aws.ToString(a.AvailabilityZone),
				Trim:     volume.Trim(a.TrimState),
			})
		}
	}
	return converted
}

func toSettings(t types.VolumeType, size, iops, throughput *int32) volume.Settings {
	return volume.Settings{Type: volume.Type(t), SizeGiB: aws.ToInt32(size), IOPS: aws.ToInt32(iops), Throughput: aws.ToInt32(throughput)}
}

func toSnapshot(s types.Snapshot) volume.Snapshot {
	return volume.Snapshot{
		ID:      volume.SnapshotID(aws.ToString(s.SnapshotId)),
		Volume:  volume.ID(aws.ToString(s.VolumeId)),
		State:   volume.SnapshotState(s.State),
		Message: aws.ToString(s.StateMessage),
		SizeGiB: aws.ToInt32(s.VolumeSize),
		Started: aws.ToTime(s.StartTime),
		Tags:    toTags(s.Tags),
		KMSKey:  aws.ToString(s.KmsKeyId),
	}
}

func toModification(m types.VolumeModification) modification {
	converted := modification{
		volume:   volume.ID(aws.ToString(m.VolumeId)),
		state:    m.ModificationState,
		message:  aws.ToString(m.StatusMessage),
		progress: aws.ToInt64(m.Progress),
		started:  aws.ToTime(m.StartTime),
		original: toSettings(m.OriginalVolumeType, m.OriginalSize, m.OriginalIops, m.OriginalThroughput),
		target:   toSettings(m.TargetVolumeType, m.TargetSize, m.TargetIops, m.TargetThroughput),
	}
	if m.TargetTrimOnAttach != m.OriginalTrimOnAttach {
		converted.originalTrim, converted.targetTrim = volume.Trim(m.OriginalTrimOnAttach), volume.Trim(m.TargetTrimOnAttach)
	}
	return converted
}

func toInstance(i types.Instance) instance {
	converted := instance{cards: map[string]int32{}, Instance: volume.Instance{
		ID:           volume.InstanceID(aws.ToString(i.InstanceId)),
		Type:         string(i.InstanceType),
		MayHibernate: i.HibernationOptions != nil && aws.ToBool(i.HibernationOptions.Configured),
		Devices:      map[string]volume.ID{},
	}}
	converted.rootDevice = devicePath(aws.ToString(i.RootDeviceName))
	if i.Placement != nil {
		converted.Zone = aws.ToString(i.Placement.AvailabilityZone)
	}
	if i.State != nil {
		converted.State = volume.InstanceState(i.State.Name)
	}
	for _, mapping := range i.BlockDeviceMappings {
		if mapping.Ebs != nil {
			name := devicePath(aws.ToString(mapping.DeviceName))
			converted.Devices[name] = volume.ID(aws.ToString(mapping.Ebs.VolumeId))
			converted.cards[name] = aws.ToInt32(mapping.Ebs.EbsCardIndex)
			if s := mapping.Ebs.Status; s == types.AttachmentStatusAttaching || s == types.AttachmentStatusDetaching {
				converted.inTransition = append(converted.inTransition, converted.Devices[name])
			}
		}
	}
	return converted
}

func toTags(tags []types.Tag) map[string]string {
	converted := make(map[string]string, len(tags))
	for _, tag := range tags {
		converted[aws.ToString(tag.Key)] = aws.ToString(tag.Value)
	}
	return converted
}

func fromTags(tags map[string]string) []types.Tag {
	return convert(slices.Sorted(maps.Keys(tags)), func(key string) types.Tag {
		return types.Tag{Key: &key, Value: new(tags[key])}
	})
}

func tagsAtCreation(resource types.ResourceType, tags map[string]string) []types.TagSpecification {
	if len(tags) == 0 {
		return nil
	}
	return []types.TagSpecification{{ResourceType: resource, Tags: fromTags(tags)}}
}
