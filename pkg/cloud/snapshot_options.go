package cloud

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/volume"
)

// checkOptions refuses, before a snapshot is taken, what applyOptions could only fail at.
func (c *Cloud) checkOptions(ctx context.Context, spec volume.SnapshotSpec) error {
	if err := spec.Lock.CheckAt(c.clock.now()); err != nil || len(spec.FastRestoreZones) == 0 {
		return err
	}
	// A backup matters more than this check, so it goes ahead if the zones cannot be read.
	zones, _ := c.regionZones(ctx)
	for _, zone := range spec.FastRestoreZones {
		if len(zones) > 0 && !slices.Contains(zones, zone) {
			return volume.Invalid.Errorf("fastSnapshotRestoreAvailabilityZones: %.80q is not a zone of this region: use some of %s", zone, strings.Join(zones, ","))
		}
	}
	return nil
}

// applyOptions turns on fast restore and locks the snapshot. aws-ebs-csi-driver's IAM policy does not let us read whether that was
// done, so both are just sent. The lock comes last, so that a failing fast restore does not repeat it.
func (c *Cloud) applyOptions(ctx context.Context, s volume.Snapshot, spec volume.SnapshotSpec) error {
	if err := c.enableFastRestore(ctx, s.ID, spec); err != nil || spec.Lock.Mode == "" {
		return err
	}
	_, err := call(ctx, c, lockSnapshot, c.ec2.LockSnapshot, &ec2.LockSnapshotInput{
		SnapshotId: new(string(s.ID)), LockMode: types.LockMode(spec.Lock.Mode),
		LockDuration: optional(spec.Lock.Days), ExpirationDate: optional(spec.Lock.Until), CoolOffPeriod: optional(spec.Lock.CoolOffHours),
	})
	if !wasRefused(err) || spec.Lock.Mode != string(types.LockModeCompliance) {
		return err
	}
	switch inForce, readErr := c.lockIsInForce(ctx, s, spec.Lock); {
	case inForce:
		return nil
	case readErr != nil:
		// The read's kind decides, since a lock that may be there is no certain failure.
		return volume.KindOf(readErr).Errorf("%w; and asking whether the lock is already there: %w", err, readErr)
	}
	return err
}

// lockIsInForce reports whether an earlier try's compliance lock has cooled off, after which EC2 refuses the same request.
// Asking again without the cool-off would not tell: on a snapshot that has no lock, that makes one which nobody can undo.
func (c *Cloud) lockIsInForce(ctx context.Context, s volume.Snapshot, lock volume.Lock) (bool, error) {
	out, err := call(ctx, c, describeLocks, c.ec2.DescribeLockedSnapshots, &ec2.DescribeLockedSnapshotsInput{SnapshotIds: []string{string(s.ID)}})
	if err != nil {
		return false, err
	}
	least := later(lock.Until, s.Started.AddDate(0, 0, int(lock.Days))).Truncate(time.Second)
	return slices.ContainsFunc(out.Snapshots, func(l types.LockedSnapshotsInfo) bool {
		return l.LockState == types.LockStateCompliance && !aws.ToTime(l.LockExpiresOn).Before(least)
	}), nil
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
