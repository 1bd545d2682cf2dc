package cloud

import (
	"context"
	"slices"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/iam"
	"github.com/cleat/cleat/pkg/cloud/internal/pace"
)

// action is all that Cleat knows about one of EC2's actions.
type action struct {
	// Action has the name and the token bucket that AWS documents.
	pace.Action
	// statements are those of an IAM policy that allow it.
	statements []iam.Sid
	// usedBy is the feature without which a policy leaves the action out. It is empty if every cluster needs it.
	usedBy  iam.Feature
	dryRuns []dryRun
}

// dryRun tests the permission for one use of an action.
type dryRun struct {
	// variant tells a second use from the first.
	variant string
	// feature is what needs the permission, if a cluster can do without it.
	feature string
	needs   prerequisite
	send    func(context.Context, sdk, dryRunInput) error
}

// actions lists every action below, in their order.
var actions []*action

func define(a pace.Action, statements []iam.Sid, dryRuns ...dryRun) *action {
	actions = append(actions, &action{Action: a, statements: statements, dryRuns: dryRuns})
	return actions[len(actions)-1]
}

func (a *action) onlyFor(feature iam.Feature) *action {
	a.usedBy = feature
	return a
}

// IAMActions lists the actions that the controller sends, for building its IAM policy.
func IAMActions() []iam.Action {
	return convert(actions, func(a *action) iam.Action {
		return iam.Action{Name: a.Name, Feature: a.usedBy, Statements: slices.Clone(a.statements)}
	})
}

func read(name, feature string, send func(context.Context, sdk, dryRunInput) error) *action {
	return define(pace.Action{Name: name, Kind: pace.Read, Burst: 100, PerSecond: 20}, []iam.Sid{iam.Read}, dryRun{feature: feature, send: send})
}

func mutation(name string, burst, perSecond float64) pace.Action {
	return pace.Action{Name: name, Kind: pace.Mutation, Burst: burst, PerSecond: perSecond}
}

func errOf[Out any](_ *Out, err error) error { return err }

var dry = new(true)

// The reads.
var (
	describeVolumes = read("DescribeVolumes", "", func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeVolumes(ctx, &ec2.DescribeVolumesInput{DryRun: dry}))
	})
	describeModifications = read("DescribeVolumesModifications", "", func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeVolumesModifications(ctx, &ec2.DescribeVolumesModificationsInput{DryRun: dry}))
	})
	describeStatus = read("DescribeVolumeStatus", "volume health and blockAttachUntilInitialized", func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeVolumeStatus(ctx, &ec2.DescribeVolumeStatusInput{DryRun: dry}))
	}).onlyFor(iam.Initialization)
	describeInstances = read("DescribeInstances", "", func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeInstances(ctx, &ec2.DescribeInstancesInput{DryRun: dry}))
	})
	describeInstanceTypes = read("DescribeInstanceTypes", "spreading volumes over an instance's EBS cards", func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeInstanceTypes(ctx, &ec2.DescribeInstanceTypesInput{DryRun: dry}))
	})
	describeSnapshots = read("DescribeSnapshots", string(iam.Snapshots), func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeSnapshots(ctx, &ec2.DescribeSnapshotsInput{DryRun: dry, OwnerIds: []string{"self"}}))
	}).onlyFor(iam.Snapshots)
	describeLocks = read("DescribeLockedSnapshots", "retrying a compliance lock", func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeLockedSnapshots(ctx, &ec2.DescribeLockedSnapshotsInput{DryRun: dry}))
	}).onlyFor(iam.SnapshotLocks)
	describeZones = read("DescribeAvailabilityZones", "", func(ctx context.Context, s sdk, _ dryRunInput) error {
		return errOf(s.DescribeAvailabilityZones(ctx, &ec2.DescribeAvailabilityZonesInput{DryRun: dry}))
	})
)

// The mutations of volumes.
var (
	createVolume = define(mutation("CreateVolume", 100, 5), []iam.Sid{iam.CreateTaggedVolumes, iam.RestoreAnySnapshot, iam.RestoreOwnSnapshots},
		dryRun{needs: needsZone, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.CreateVolume(ctx, &ec2.CreateVolumeInput{
				DryRun: dry, AvailabilityZone: in.zone, VolumeType: types.VolumeTypeGp3, Size: new(int32(1)), TagSpecifications: in.volumeTags,
			}))
		}},
		// A policy can allow new volumes and not the snapshots that they are made from.
		dryRun{variant: " from a snapshot", feature: "restores", needs: needsSnapshot, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.CreateVolume(ctx, &ec2.CreateVolumeInput{
				DryRun: dry, AvailabilityZone: in.zone, VolumeType: types.VolumeTypeGp3, SnapshotId: in.snapshot, TagSpecifications: in.volumeTags,
			}))
		}})
	copyVolumes = define(mutation("CopyVolumes", 50, 5), []iam.Sid{iam.CreateTaggedVolumes, iam.ManageOwnVolumes, iam.ManageInTreeVolumes},
		dryRun{feature: "clones", needs: needsVolume, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.CopyVolumes(ctx, &ec2.CopyVolumesInput{DryRun: dry, SourceVolumeId: in.volume, TagSpecifications: in.volumeTags}))
		}}).onlyFor(iam.Clones)
	attachVolume = define(mutation("AttachVolume", 50, 5), []iam.Sid{iam.AttachToAnyInstance, iam.AttachToOwnInstances, iam.ManageOwnVolumes, iam.ManageInTreeVolumes},
		dryRun{needs: needsVolumeAndInstance, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.AttachVolume(ctx, &ec2.AttachVolumeInput{DryRun: dry, VolumeId: in.volume, InstanceId: in.instance, Device: new("/dev/xvdaa")}))
		}})
	// A detach goes ahead of the others, since a pod elsewhere may be waiting for it.
	detachVolume = define(pace.Action{Name: "DetachVolume", Kind: pace.Urgent, Burst: 50, PerSecond: 5},
		[]iam.Sid{iam.AttachToAnyInstance, iam.AttachToOwnInstances, iam.ManageOwnVolumes, iam.ManageInTreeVolumes},
		dryRun{needs: needsVolumeAndInstance, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.DetachVolume(ctx, &ec2.DetachVolumeInput{DryRun: dry, VolumeId: in.volume, InstanceId: in.instance}))
		}})
	// AWS documents neither a bucket nor an IAM action for a failover, so these are those of an attach.
	failoverVolumes = define(mutation("FailoverVolumes", 50, 5), []iam.Sid{iam.ManageOwnVolumes},
		dryRun{feature: "Multi-AZ volumes", needs: needsVolume, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.FailoverVolumes(ctx, &ec2.FailoverVolumesInput{DryRun: dry, VolumeId: in.volume, SourceActiveAvailabilityZone: in.zone}))
		}}).onlyFor(iam.MultiAZ)
	modifyVolume = define(mutation("ModifyVolume", 50, 5), []iam.Sid{iam.ManageOwnVolumes, iam.ManageInTreeVolumes},
		dryRun{needs: needsVolume, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.ModifyVolume(ctx, &ec2.ModifyVolumeInput{DryRun: dry, VolumeId: in.volume, VolumeType: in.volumeType}))
		}})
	deleteVolume = define(mutation("DeleteVolume", 100, 5), []iam.Sid{iam.ManageOwnVolumes, iam.ManageInTreeVolumes},
		dryRun{needs: needsVolume, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.DeleteVolume(ctx, &ec2.DeleteVolumeInput{DryRun: dry, VolumeId: in.volume}))
		}})
	createTags = define(mutation("CreateTags", 100, 10), []iam.Sid{iam.TagAtCreation, iam.RetagOwnVolumes},
		dryRun{feature: "changing a volume's tags", needs: needsVolume, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.CreateTags(ctx, &ec2.CreateTagsInput{DryRun: dry, Resources: []string{*in.volume}, Tags: in.testTag}))
		}})
	deleteTags = define(mutation("DeleteTags", 100, 10), []iam.Sid{iam.RetagOwnVolumes},
		dryRun{feature: "removing a volume's tags", needs: needsVolume, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.DeleteTags(ctx, &ec2.DeleteTagsInput{DryRun: dry, Resources: []string{*in.volume}, Tags: in.testTag}))
		}}).onlyFor(iam.Tags)
)

// The mutations of snapshots.
var (
	createSnapshot = define(mutation("CreateSnapshot", 100, 5), []iam.Sid{iam.CreateTaggedSnapshots, iam.ManageOwnVolumes},
		dryRun{feature: string(iam.Snapshots), needs: needsVolume, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.CreateSnapshot(ctx, &ec2.CreateSnapshotInput{DryRun: dry, VolumeId: in.volume, TagSpecifications: in.snapshotTags}))
		}}).onlyFor(iam.Snapshots)
	createSnapshots = define(mutation("CreateSnapshots", 50, 5),
		[]iam.Sid{iam.CreateTaggedSnapshots, iam.ManageOwnVolumes, iam.AttachToAnyInstance, iam.AttachToOwnInstances, iam.ExcludeAnyVolume},
		dryRun{feature: "group snapshots", needs: needsVolumeAndInstance, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.CreateSnapshots(ctx, &ec2.CreateSnapshotsInput{
				DryRun: dry, InstanceSpecification: &types.InstanceSpecification{InstanceId: in.instance, ExcludeBootVolume: new(true)}, TagSpecifications: in.snapshotTags,
			}))
		}}).onlyFor(iam.GroupSnapshots)
	deleteSnapshot = define(mutation("DeleteSnapshot", 100, 5), []iam.Sid{iam.ManageOwnSnapshots},
		dryRun{feature: string(iam.Snapshots), needs: needsSnapshot, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.DeleteSnapshot(ctx, &ec2.DeleteSnapshotInput{DryRun: dry, SnapshotId: in.snapshot}))
		}}).onlyFor(iam.Snapshots)
	lockSnapshot = define(mutation("LockSnapshot", 50, 5), []iam.Sid{iam.ManageOwnSnapshots},
		dryRun{feature: "snapshot locks", needs: needsSnapshot, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.LockSnapshot(ctx, &ec2.LockSnapshotInput{
				DryRun: dry, SnapshotId: in.snapshot, LockMode: types.LockModeGovernance, LockDuration: new(int32(1)),
			}))
		}}).onlyFor(iam.SnapshotLocks)
	enableFastRestores = define(mutation("EnableFastSnapshotRestores", 50, 5), []iam.Sid{iam.ManageOwnSnapshots},
		dryRun{feature: "fast snapshot restore", needs: needsSnapshot, send: func(ctx context.Context, s sdk, in dryRunInput) error {
			return errOf(s.EnableFastSnapshotRestores(ctx, &ec2.EnableFastSnapshotRestoresInput{
				DryRun: dry, SourceSnapshotIds: []string{*in.snapshot}, AvailabilityZones: []string{*in.zone},
			}))
		}}).onlyFor(iam.FastRestore)
)
