package cloud

import (
	"context"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
)

// method is a method of the SDK's client.
type method[In, Out any] func(context.Context, *In, ...func(*ec2.Options)) (*Out, error)

// sdk holds the methods in use, and not their client. Tag templates can call methods by name, so the linker keeps
// every method of a type that a Cloud has: for the client that is hundreds of operations, and a third of the program.
type sdk struct {
	AttachVolume                 method[ec2.AttachVolumeInput, ec2.AttachVolumeOutput]
	CopyVolumes                  method[ec2.CopyVolumesInput, ec2.CopyVolumesOutput]
	CreateSnapshot               method[ec2.CreateSnapshotInput, ec2.CreateSnapshotOutput]
	CreateSnapshots              method[ec2.CreateSnapshotsInput, ec2.CreateSnapshotsOutput]
	CreateTags                   method[ec2.CreateTagsInput, ec2.CreateTagsOutput]
	CreateVolume                 method[ec2.CreateVolumeInput, ec2.CreateVolumeOutput]
	DeleteSnapshot               method[ec2.DeleteSnapshotInput, ec2.DeleteSnapshotOutput]
	DeleteTags                   method[ec2.DeleteTagsInput, ec2.DeleteTagsOutput]
	DeleteVolume                 method[ec2.DeleteVolumeInput, ec2.DeleteVolumeOutput]
	DescribeAvailabilityZones    method[ec2.DescribeAvailabilityZonesInput, ec2.DescribeAvailabilityZonesOutput]
	DescribeInstanceTypes        method[ec2.DescribeInstanceTypesInput, ec2.DescribeInstanceTypesOutput]
	DescribeInstances            method[ec2.DescribeInstancesInput, ec2.DescribeInstancesOutput]
	DescribeLockedSnapshots      method[ec2.DescribeLockedSnapshotsInput, ec2.DescribeLockedSnapshotsOutput]
	DescribeSnapshots            method[ec2.DescribeSnapshotsInput, ec2.DescribeSnapshotsOutput]
	DescribeVolumeStatus         method[ec2.DescribeVolumeStatusInput, ec2.DescribeVolumeStatusOutput]
	DescribeVolumes              method[ec2.DescribeVolumesInput, ec2.DescribeVolumesOutput]
	DescribeVolumesModifications method[ec2.DescribeVolumesModificationsInput, ec2.DescribeVolumesModificationsOutput]
	DetachVolume                 method[ec2.DetachVolumeInput, ec2.DetachVolumeOutput]
	EnableFastSnapshotRestores   method[ec2.EnableFastSnapshotRestoresInput, ec2.EnableFastSnapshotRestoresOutput]
	FailoverVolumes              method[ec2.FailoverVolumesInput, ec2.FailoverVolumesOutput]
	LockSnapshot                 method[ec2.LockSnapshotInput, ec2.LockSnapshotOutput]
	ModifyVolume                 method[ec2.ModifyVolumeInput, ec2.ModifyVolumeOutput]
}

func newSDK(config Config, clock *ec2Clock) sdk {
	client := ec2.NewFromConfig(config.AWS, func(o *ec2.Options) {
		// The pacer is the only retry layer.
		o.Retryer, o.RetryMaxAttempts = aws.NopRetryer{}, 0
		o.HTTPClient = transport{o.HTTPClient, clock}
		if o.Credentials != nil {
			o.Credentials = markedCredentials{o.Credentials}
		}
		if config.Endpoint != "" {
			o.BaseEndpoint = &config.Endpoint
		}
	})
	return sdk{
		AttachVolume:                 client.AttachVolume,
		CopyVolumes:                  client.CopyVolumes,
		CreateSnapshot:               client.CreateSnapshot,
		CreateSnapshots:              client.CreateSnapshots,
		CreateTags:                   client.CreateTags,
		CreateVolume:                 client.CreateVolume,
		DeleteSnapshot:               client.DeleteSnapshot,
		DeleteTags:                   client.DeleteTags,
		DeleteVolume:                 client.DeleteVolume,
		DescribeAvailabilityZones:    client.DescribeAvailabilityZones,
		DescribeInstanceTypes:        client.DescribeInstanceTypes,
		DescribeInstances:            client.DescribeInstances,
		DescribeLockedSnapshots:      client.DescribeLockedSnapshots,
		DescribeSnapshots:            client.DescribeSnapshots,
		DescribeVolumeStatus:         client.DescribeVolumeStatus,
		DescribeVolumes:              client.DescribeVolumes,
		DescribeVolumesModifications: client.DescribeVolumesModifications,
		DetachVolume:                 client.DetachVolume,
		EnableFastSnapshotRestores:   client.EnableFastSnapshotRestores,
		FailoverVolumes:              client.FailoverVolumes,
		LockSnapshot:                 client.LockSnapshot,
		ModifyVolume:                 client.ModifyVolume,
	}
}
