package cloud

import (
	"context"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/cloud/internal/pace"
	"github.com/cleat/cleat/pkg/volume"
)

// Statuses returns what EC2's checks say of the volumes. One that does not exist is left out.
func (c *Cloud) Statuses(ctx context.Context, ids []volume.ID) (map[volume.ID]volume.Status, error) {
	ctx = pace.InBackground(ctx)
	found := map[volume.ID]volume.Status{}
	return found, byIDs(ids, func(ids []string) error {
		out, err := call(ctx, c, describeStatus, c.ec2.DescribeVolumeStatus, &ec2.DescribeVolumeStatusInput{VolumeIds: ids})
		if err != nil {
			return err
		}
		for _, status := range convert(out.VolumeStatuses, toStatus) {
			found[status.ID] = status
		}
		return nil
	})
}

func toStatus(item types.VolumeStatusItem) volume.Status {
	progress := toInitialization(item)
	status := volume.Status{ID: volume.ID(aws.ToString(item.VolumeId)), Initializing: progress.reported && !progress.done}
	if item.VolumeStatus != nil {
		for _, detail := range item.VolumeStatus.Details {
			switch result := aws.ToString(detail.Status); detail.Name {
			case types.VolumeStatusNameIoEnabled:
				status.IO = known[volume.IOState](result)
			case types.VolumeStatusNameIoPerformance:
				status.Performance = known[volume.Performance](result)
			case types.VolumeStatusNameInitializationState: // read above
			}
		}
	}
	if details := item.MultiAvailabilityZoneStatusDetails; details != nil {
		status.Replication = volume.Replication{
			State:          known[volume.ReplicationState](string(details.ReplicationDataState)),
			Readiness:      known[volume.Readiness](string(details.FailoverReadiness)),
			CatchUpPercent: int(aws.ToInt32(details.CatchupProgress)),
		}
	}
	return status
}

// known leaves out the results by which EC2 says that it has none.
func known[Result ~string](result string) Result {
	if result == "insufficient-data" || result == "not-applicable" {
		return ""
	}
	return Result(result)
}
