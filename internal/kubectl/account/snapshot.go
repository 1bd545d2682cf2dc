package account

import (
	"context"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/volume"
)

// SnapshotStatus is how far EC2 is with a snapshot.
type SnapshotStatus struct {
	// State is empty if EC2 does not show the snapshot.
	State volume.SnapshotState
	// Progress is a percentage such as "40%". Message says why it failed.
	Progress, Message string
}

// ConfirmedSnapshot returns a snapshot's status. It returns the zero value only if several reads lack the snapshot.
func (a *Account) ConfirmedSnapshot(ctx context.Context, id volume.SnapshotID) (SnapshotStatus, error) {
	for range 1 + confirmingReads {
		out, err := a.EC2().DescribeSnapshots(ctx, &ec2.DescribeSnapshotsInput{Filters: []types.Filter{{Name: new("snapshot-id"), Values: []string{string(id)}}}})
		if err != nil {
			return SnapshotStatus{}, err
		}
		if len(out.Snapshots) > 0 {
			s := out.Snapshots[0]
			return SnapshotStatus{volume.SnapshotState(s.State), aws.ToString(s.Progress), aws.ToString(s.StateMessage)}, nil
		}
	}
	return SnapshotStatus{}, nil
}
