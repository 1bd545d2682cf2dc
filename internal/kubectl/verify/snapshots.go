package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/sleep"
)

// snapshotInterval must pass between two snapshots of a volume.
const snapshotInterval = 15 * time.Second

var snapshotQuestions = []question{
	{
		id: "snapshot-time", asks: "How long until a read shows the snapshot of an empty volume as completed?",
		assumes: "Any time. The snapshotter asks again until then.", ask: askSnapshotTime, follows: consequences{otherwise: asAssumed},
	},
	{
		id: "snapshot-interval", asks: "Does EC2 refuse a volume's second snapshot within 15 s?",
		assumes: "It does, with SnapshotCreationPerVolumeRateExceeded.", ask: askSnapshotInterval,
		follows: consequences{
			expected:  asAssumed,
			no:        warning("When the snapshotter changes leader during a snapshot, a second one can be left behind."),
			otherwise: warning("A snapshot that only has to wait is reported as refused."),
		},
	},
	{
		id: "locked-snapshot", asks: "What does the delete of a locked snapshot get?",
		assumes: "A refusal, with any code.", ask: askLockedSnapshot,
		follows: consequences{accepted: problem("A snapshot class's lock does not protect its snapshots."), otherwise: asAssumed},
	},
	{
		id: "restore-initialization", asks: "Does a new restore report its initialization?",
		assumes: "It does, within 5 minutes.", ask: askInitialization,
		follows: consequences{yes: asAssumed, no: warning("With blockAttachUntilInitialized, a pod waits until its volume is an hour old.")},
	},
	{
		id: "old-restore-initialization", asks: "Does a volume restored before July 2025 report its initialization?",
		assumes: "It may not. Cleat does not wait for an old volume that reports none.", ask: askOldInitialization, follows: eitherWay,
	},
	{
		id: "second-clone", asks: "What does a clone get while the source's last clone initializes?",
		assumes: "CopyVolumesLimitExceeded.", ask: askSecondClone,
		follows: consequences{expected: asAssumed, otherwise: warning("A clone that only has to wait is reported as refused. The provisioner still tries again.")},
	},
}

// newSnapshot is a snapshot that EC2 has accepted.
type newSnapshot struct {
	id string
	exchange
}

func (r *run) sendSnapshot(ctx context.Context, of use) (newSnapshot, error) {
	volumeID, err := r.volume(ctx, of)
	if err != nil {
		return newSnapshot{}, err
	}
	created, err := mutate(ctx, r.client, "CreateSnapshot", r.ec2.CreateSnapshot,
		&ec2.CreateSnapshotInput{VolumeId: &volumeID, TagSpecifications: r.tags(types.ResourceTypeSnapshot)})
	s := newSnapshot{exchange: created.exchange}
	if err == nil {
		s.id = aws.ToString(created.out.SnapshotId)
	}
	return s, r.created.record(s.id, created.exchange, err)
}

// firstSnapshot shows that snapshots can be found and deleted, as firstVolume does for volumes.
var firstSnapshot = once(func(ctx context.Context, r *run) (newSnapshot, error) {
	if _, err := r.readSnapshots(ctx, r.byRunTag()); err != nil {
		return newSnapshot{}, err
	}
	s, err := r.sendSnapshot(ctx, forSnapshots)
	if err != nil {
		return s, err
	}
	_, err = mutate(ctx, r.client, "DeleteSnapshot", r.ec2.DeleteSnapshot, &ec2.DeleteSnapshotInput{SnapshotId: &s.id, DryRun: new(true)})
	return s, allowed(err)
})

// completedSnapshot is a snapshot, and the time until a read showed it completed.
type completedSnapshot struct {
	id   string
	took time.Duration
}

var snapshotCompletion = once(func(ctx context.Context, r *run) (completedSnapshot, error) {
	s, err := firstSnapshot(ctx, r)
	if err != nil {
		return completedSnapshot{}, err
	}
	var state types.SnapshotState
	o, err := r.snapshots.await(ctx, s.id, s.answered, func(o observation[types.Snapshot]) phase {
		i := slices.IndexFunc(o.items, func(shown types.Snapshot) bool { return aws.ToString(shown.SnapshotId) == s.id })
		if i < 0 {
			return notShown
		}
		if state = o.items[i].State; state == types.SnapshotStatePending {
			return underWay
		}
		return finished
	})
	if err == nil && state != types.SnapshotStateCompleted {
		err = fmt.Errorf("a snapshot ended in the state %s", state)
	}
	return completedSnapshot{s.id, o.sent.Sub(s.answered)}, err
})

func askSnapshotTime(ctx context.Context, r *run) (answer, error) {
	s, err := snapshotCompletion(ctx, r)
	return timeAnswer(askFor, s.took), err
}

func askSnapshotInterval(ctx context.Context, r *run) (answer, error) {
	first, err := firstSnapshot(ctx, r)
	if err != nil {
		return answer{}, err
	}
	second, err := r.sendSnapshot(ctx, forSnapshots)
	gap := second.answered.Sub(first.sent)
	switch {
	case err == nil && gap >= snapshotInterval:
		return answer{}, errors.New("the second request came too late to tell")
	case err == nil:
		return answer{value: no, seen: fmt.Sprintf("EC2 accepted two within %.1f s.", gap.Seconds())}, nil
	}
	a, err := codeAnswer(err, hasCode(err, "SnapshotCreationPerVolumeRateExceeded"))
	a.value = yes
	return a, err
}

var restoredVolume = once(func(ctx context.Context, r *run) (newVolume, error) {
	s, err := snapshotCompletion(ctx, r)
	if err != nil {
		return newVolume{}, err
	}
	request := r.smallVolume()
	request.SnapshotId = &s.id
	return r.createAvailable(ctx, request)
})

func askLockedSnapshot(ctx context.Context, r *run) (answer, error) {
	s, err := snapshotCompletion(ctx, r)
	if err != nil {
		return answer{}, err
	}
	_, _ = restoredVolume(ctx, r) // It needs the snapshot, which this question may delete.
	_, err = mutate(ctx, r.client, "UnlockSnapshot", r.ec2.UnlockSnapshot, &ec2.UnlockSnapshotInput{SnapshotId: &s.id, DryRun: new(true)})
	if err := allowed(err); err != nil {
		return answer{}, err
	}
	// A governance lock can be removed at any time. One day is the shortest.
	_, err = mutate(ctx, r.client, "LockSnapshot", r.ec2.LockSnapshot,
		&ec2.LockSnapshotInput{SnapshotId: &s.id, LockMode: types.LockModeGovernance, LockDuration: new(int32(1))})
	if err != nil {
		return answer{}, err
	}
	if err := sleep.For(ctx, assumedBound); err != nil {
		return answer{}, err
	}
	_, err = mutate(ctx, r.client, "DeleteSnapshot", r.ec2.DeleteSnapshot, &ec2.DeleteSnapshotInput{SnapshotId: &s.id})
	if err == nil {
		r.created.markRemoved(s.id)
	} else {
		// If this fails, the cleanup tries again.
		_, _ = mutate(ctx, r.client, "UnlockSnapshot", r.ec2.UnlockSnapshot, &ec2.UnlockSnapshotInput{SnapshotId: &s.id})
	}
	return codeAnswer(err, true)
}

func reportsInitialization(item types.VolumeStatusItem) bool {
	isState := func(d types.VolumeStatusDetails) bool { return d.Name == types.VolumeStatusNameInitializationState }
	return item.InitializationStatusDetails != nil || (item.VolumeStatus != nil && slices.ContainsFunc(item.VolumeStatus.Details, isState))
}

func (r *run) readStatus(ctx context.Context, ids ...string) ([]types.VolumeStatusItem, error) {
	status, err := call(ctx, r.client, "DescribeVolumeStatus", r.ec2.DescribeVolumeStatus, &ec2.DescribeVolumeStatusInput{VolumeIds: ids})
	if err != nil {
		return nil, err
	}
	return status.out.VolumeStatuses, nil
}

func askInitialization(ctx context.Context, r *run) (answer, error) {
	const interval = 5 * time.Second
	v, err := restoredVolume(ctx, r)
	for ; err == nil; err = sleep.For(ctx, interval) {
		items, err := r.readStatus(ctx, v.id)
		if err != nil && !hasCode(err, codeNoVolume) {
			return answer{}, err
		}
		age := time.Since(v.answered)
		if reported := slices.ContainsFunc(items, reportsInitialization); reported || age > worstLag {
			return yesIf(reported, fmt.Sprintf("It did after %.0f s.", age.Seconds()), "It did not in 5 minutes."), nil
		}
	}
	return answer{}, err
}

// askOldInitialization reads the status of a few of the account's own volumes, since no run can make an old one.
func askOldInitialization(ctx context.Context, r *run) (answer, error) {
	const most, largestPage = 5, 500
	cutoff := time.Date(2025, time.July, 1, 0, 0, 0, 0, time.UTC)
	restored, err := call(ctx, r.client, "DescribeVolumes", r.ec2.DescribeVolumes,
		&ec2.DescribeVolumesInput{Filters: filter("snapshot-id", "snap-*"), MaxResults: new(int32(largestPage))})
	if err != nil {
		return answer{}, err
	}
	var ids []string
	for _, v := range restored.out.Volumes {
		if _, ofRun := tagValue(v.Tags, runTag); !ofRun && len(ids) < most && aws.ToTime(v.CreateTime).Before(cutoff) {
			ids = append(ids, aws.ToString(v.VolumeId))
		}
	}
	if len(ids) == 0 {
		return answer{}, &notAsked{"the first page of the account's restored volumes has none that old", "Cleat is right either way."}
	}
	items, err := r.readStatus(ctx, ids...)
	if err == nil && len(items) == 0 {
		err = errors.New("EC2 gave no status for them")
	}
	read := len(items)
	silent := len(slices.DeleteFunc(items, reportsInitialization))
	seen := fmt.Sprintf("%d of %d did.", read-silent, read)
	return yesIf(silent == 0, seen, seen), err
}

func (r *run) clone(ctx context.Context, source string) error {
	created, err := mutate(ctx, r.client, "CopyVolumes", r.ec2.CopyVolumes, &ec2.CopyVolumesInput{
		ClientToken: r.newToken(), SourceVolumeId: &source, VolumeType: types.VolumeTypeGp3, TagSpecifications: r.tags(types.ResourceTypeVolume),
	})
	id := ""
	if err == nil && len(created.out.Volumes) > 0 {
		id = aws.ToString(created.out.Volumes[0].VolumeId)
	}
	return r.created.record(id, created.exchange, err)
}

func askSecondClone(ctx context.Context, r *run) (answer, error) {
	source, err := r.volume(ctx, forClones)
	if err != nil {
		return answer{}, err
	}
	if err := r.clone(ctx, source); err != nil {
		return answer{}, err
	}
	if err = r.clone(ctx, source); err == nil {
		return answer{}, errors.New("EC2 accepted the second, and the first may have been initialized by then")
	}
	return codeAnswer(err, hasCode(err, "CopyVolumesLimitExceeded"))
}
