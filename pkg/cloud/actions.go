package cloud

import "github.com/cleat/cleat/pkg/cloud/internal/pace"

type action = pace.Action

// The actions that Cleat calls, with the buckets that AWS documents for them.
var (
	createVolume       = mutation("CreateVolume", 100, 5)
	copyVolumes        = mutation("CopyVolumes", 50, 5)
	deleteVolume       = mutation("DeleteVolume", 100, 5)
	attachVolume       = mutation("AttachVolume", 50, 5)
	modifyVolume       = mutation("ModifyVolume", 50, 5)
	createSnapshot     = mutation("CreateSnapshot", 100, 5)
	deleteSnapshot     = mutation("DeleteSnapshot", 100, 5)
	enableFastRestores = mutation("EnableFastSnapshotRestores", 50, 5)
	lockSnapshot       = mutation("LockSnapshot", 50, 5)
	createTags         = mutation("CreateTags", 100, 10)
	deleteTags         = mutation("DeleteTags", 100, 10)

	// A detach goes ahead of the others, since a pod elsewhere may be waiting for it.
	detachVolume = action{Name: "DetachVolume", Kind: pace.Urgent, Burst: 50, PerSecond: 5}

	describeVolumes       = description("DescribeVolumes")
	describeModifications = description("DescribeVolumesModifications")
	describeStatus        = description("DescribeVolumeStatus")
	describeInstances     = description("DescribeInstances")
	describeInstanceTypes = description("DescribeInstanceTypes")
	describeSnapshots     = description("DescribeSnapshots")
	describeLocks         = description("DescribeLockedSnapshots")
	describeZones         = description("DescribeAvailabilityZones")
)

func mutation(name string, burst, perSecond float64) action {
	return action{Name: name, Kind: pace.Mutation, Burst: burst, PerSecond: perSecond}
}

func description(name string) action {
	return action{Name: name, Kind: pace.Read, Burst: 100, PerSecond: 20}
}
