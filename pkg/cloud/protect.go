package cloud

import (
	"context"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/volume"
)

// protect turns on fast restore and locks the snapshot. IAM does not let us read whether that was done, so both are
// just sent. The lock comes last, so that a failing fast restore does not repeat it: EC2 refuses that once it has cooled off.
func (c *Cloud) protect(ctx context.Context, id volume.SnapshotID, spec volume.SnapshotSpec) error {
	if err := c.enableFastRestore(ctx, id, spec); err != nil || spec.Lock.Mode == "" {
		return err
	}
	_, err := call(ctx, c, lockSnapshot, c.ec2.LockSnapshot, &ec2.LockSnapshotInput{
		SnapshotId: new(string(id)), LockMode: types.LockMode(spec.Lock.Mode),
		LockDuration: optional(spec.Lock.Days), ExpirationDate: optional(spec.Lock.Until), CoolOffPeriod: optional(spec.Lock.CoolOffHours),
	})
	return err
}

func (c *Cloud) enableFastRestore(ctx context.Context, id volume.SnapshotID, spec volume.SnapshotSpec) error {
	if len(spec.FastRestoreZones) == 0 {
		return nil
	}
	out, err := call(ctx, c, enableFastRestores, c.ec2.EnableFastSnapshotRestores,
		&ec2.EnableFastSnapshotRestoresInput{SourceSnapshotIds: []string{string(id)}, AvailabilityZones: spec.FastRestoreZones})
	if err != nil {
		return err
	}
	for _, item := range out.Unsuccessful {
		for _, failed := range item.FastSnapshotRestoreStateErrors {
			if failed.Error != nil {
				return volume.Blocked.Errorf("EC2 refused fast restore in %s (%s): %s",
					aws.ToString(failed.AvailabilityZone), aws.ToString(failed.Error.Code), aws.ToString(failed.Error.Message))
			}
		}
	}
	return nil
}
