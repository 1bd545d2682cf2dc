package cloud

import (
	"context"
	"maps"
	"slices"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/cloud/internal/pace"
	"github.com/cleat/cleat/pkg/volume"
)

// The most ids that EC2 takes in one call, by id and by filter.
const (
	maxIDs          = 1000
	maxFilterValues = 200
)

// Statuses returns what EC2's checks say of the volumes. One that does not exist is left out.
func (c *Cloud) Statuses(ctx context.Context, ids []volume.ID) (map[volume.ID]volume.Status, error) {
	return c.PacedStatuses(ctx, ids, nil)
}

// PacedStatuses is Statuses for a caller with a budget of calls. Each call waits for turn, and is tried once.
// With a nil turn they go as any background read does.
func (c *Cloud) PacedStatuses(ctx context.Context, ids []volume.ID, turn func(context.Context) error) (map[volume.ID]volume.Status, error) {
	found, r := make(map[volume.ID]volume.Status, len(ids)), pacedReader{c, turn}
	for batch := range slices.Chunk(ids, maxIDs) {
		if err := r.statuses(ctx, batch, found); err != nil {
			return found, err
		}
	}
	return found, nil
}

// PacedStates returns the state of each of the volumes that a read shows. It takes turn as PacedStatuses does.
func (c *Cloud) PacedStates(ctx context.Context, ids []volume.ID, turn func(context.Context) error) (map[volume.ID]volume.State, error) {
	return pacedReader{c, turn}.statesOf(ctx, ids)
}

// PacedFailures returns the account's volumes in the state error, which no status shows. It takes turn as PacedStatuses does.
func (c *Cloud) PacedFailures(ctx context.Context, turn func(context.Context) error) (map[volume.ID]volume.State, error) {
	failed := map[volume.ID]volume.State{}
	return failed, pacedReader{c, turn}.states(ctx, filter("status", volume.Failed), failed)
}

type pacedReader struct {
	*Cloud
	turn func(context.Context) error
}

func (r pacedReader) read(ctx context.Context, a *action, attempt func(context.Context) error) error {
	if ctx = pace.InBackground(ctx); r.turn == nil {
		return r.retry(ctx, a, attempt)
	}
	if err := r.turn(ctx); err != nil {
		return err
	}
	t := r.pacer.Ticket(a.Action)
	if err := r.awaitTurn(ctx, a, t, nil); err != nil {
		return err
	}
	err := r.attempt(ctx, a, attempt)
	r.pacer.Finish(t, outcomeOf(err))
	return err
}

// statuses goes by ids: DescribeVolumeStatus has no filter for them, and a listing would cost as much as the account is large.
// One unknown id fails the call, and the refusal need not name them all. So after a second refusal, a read by filter sorts them out.
func (r pacedReader) statuses(ctx context.Context, ids []volume.ID, into map[volume.ID]volume.Status) error {
	read := func(ids []string) error {
		return r.read(ctx, describeStatus, func(ctx context.Context) error {
			out, err := r.ec2.DescribeVolumeStatus(ctx, &ec2.DescribeVolumeStatusInput{VolumeIds: ids})
			if err != nil {
				return err
			}
			for _, item := range out.VolumeStatuses {
				status := toStatus(item)
				into[status.ID] = status
			}
			return nil
		})
	}
	rest := convert(ids, func(id volume.ID) string { return string(id) })
	for range 2 {
		refusal := read(rest)
		if refusal == nil {
			return nil
		}
		again, err := withoutUnknown(rest, refusal)
		if err != nil {
			return err
		}
		if rest = slices.Concat(again...); len(rest) == 0 {
			return nil
		}
	}
	existing, err := r.statesOf(ctx, convert(rest, func(id string) volume.ID { return volume.ID(id) }))
	if err != nil {
		return err
	}
	return byIDs(slices.Sorted(maps.Keys(existing)), read)
}

func (r pacedReader) statesOf(ctx context.Context, ids []volume.ID) (map[volume.ID]volume.State, error) {
	found := map[volume.ID]volume.State{}
	for batch := range slices.Chunk(ids, maxFilterValues) {
		if err := r.states(ctx, filter("volume-id", batch...), found); err != nil {
			return nil, err
		}
	}
	return found, nil
}

func (r pacedReader) states(ctx context.Context, filters []types.Filter, into map[volume.ID]volume.State) error {
	page := func(ctx context.Context, token string, _ int32) (volumes []types.Volume, next string, err error) {
		err = r.read(ctx, describeVolumes, func(ctx context.Context) error {
			out, err := r.ec2.DescribeVolumes(ctx, &ec2.DescribeVolumesInput{Filters: filters, NextToken: optional(token)})
			if err == nil {
				volumes, next = out.Volumes, aws.ToString(out.NextToken)
			}
			return err
		})
		return volumes, next, err
	}
	all, err := pager[types.Volume](page).all(ctx)
	for _, v := range all {
		into[volume.ID(aws.ToString(v.VolumeId))] = volume.State(v.State)
	}
	return err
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
