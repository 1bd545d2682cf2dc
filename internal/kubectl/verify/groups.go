package verify

import (
	"cmp"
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

const mostExclusions = 40

var groupQuestions = []question{
	{
		id: "authorizes-excluded", asks: "Does CreateSnapshots need the permission for the volumes that it excludes?",
		assumes: "It does not.", ask: askAuthorizesExcluded,
		follows: consequences{no: asAssumed, yes: warning("Group snapshots need ec2:CreateSnapshots on all of a node's volumes. Give the controller's policy the feature groups-beside-any-volume.")},
	},
	{
		id: "groups-take-only-attached", asks: "Does CreateSnapshots leave out a volume that is still attaching?",
		assumes: "It may. Cleat compares the reply with the request.", ask: askOnlyAttached, follows: eitherWay,
	},
	{
		id: "excludes-only-attached", asks: "Does CreateSnapshots fail if it excludes a volume that the instance does not have?",
		assumes: "It may. Cleat then reads the instance again.", ask: askExcludesOnlyAttached, follows: eitherWay,
	},
	{
		id: "deleted-pending-lingers", asks: "Do reads go on listing a snapshot that was deleted while it was pending?",
		assumes: "They may.", ask: askDeletedPending, follows: eitherWay,
	},
}

// othersVolumes are an instance's volumes that are not the run's.
type othersVolumes struct {
	root string
	data []string
}

func (r *run) readOthersVolumes(ctx context.Context) (v othersVolumes, err error) {
	if r.instance.err != nil {
		return v, r.instance.err
	}
	instance, err := r.readInstance(ctx, "--instance", r.options.Instance, types.InstanceStateNameRunning, types.InstanceStateNameStopped)
	own := r.created.volumeIDs()
	for _, m := range instance.BlockDeviceMappings {
		switch id := aws.ToString(cmp.Or(m.Ebs, &types.EbsInstanceBlockDevice{}).VolumeId); {
		case aws.ToString(m.DeviceName) == aws.ToString(instance.RootDeviceName):
			v.root = id
		case id != "" && !slices.Contains(own, id):
			v.data = append(v.data, id)
		}
	}
	if len(v.data) >= mostExclusions {
		err = &notAsked{"the instance has more volumes than CreateSnapshots can exclude", "Name another with --instance."}
	}
	return v, err
}

func (r *run) groupRequest(excluded []string) *ec2.CreateSnapshotsInput {
	return &ec2.CreateSnapshotsInput{
		InstanceSpecification: &types.InstanceSpecification{InstanceId: &r.options.Instance, ExcludeBootVolume: new(true), ExcludeDataVolumeIds: excluded},
		TagSpecifications:     r.tags(types.ResourceTypeSnapshot),
	}
}

// dryRunGroup returns nil if the credentials may snapshot the instance without some data volumes.
func (r *run) dryRunGroup(ctx context.Context, excludeRoot bool, excluded []string) error {
	request := r.groupRequest(excluded)
	request.DryRun, request.InstanceSpecification.ExcludeBootVolume = new(true), &excludeRoot
	_, err := call(ctx, r.client, "CreateSnapshots", r.ec2.CreateSnapshots, request)
	return allowed(err)
}

var errNotConfined = &notAsked{
	"these credentials may snapshot your own volumes, so one that was attached just then would join the group",
	"Run this under the policy that `kubectl cleat policy verify` prints.",
}

// checkConfined returns nil if the credentials may snapshot the instance, and none of the user's volumes on it.
// CreateSnapshots selects by exclusion, so only IAM can keep out a volume that no read has shown yet.
func (r *run) checkConfined(ctx context.Context, others othersVolumes) error {
	if err := r.dryRunGroup(ctx, true, others.data); err != nil {
		return err
	}
	for _, id := range append([]string{others.root}, others.data...) {
		rest := slices.DeleteFunc(slices.Clone(others.data), func(other string) bool { return other == id })
		if err := r.dryRunGroup(ctx, id != others.root, rest); !hasCode(err, codeUnauthorized) {
			return cmp.Or(err, error(errNotConfined))
		}
	}
	return nil
}

var confinedGroups = once(func(ctx context.Context, r *run) (othersVolumes, error) {
	others, err := r.readOthersVolumes(ctx)
	if err != nil {
		return others, err
	}
	return others, r.checkConfined(ctx, others)
})

func askAuthorizesExcluded(ctx context.Context, r *run) (answer, error) {
	others, err := confinedGroups(ctx, r)
	named := func(id string) bool { return says(err, "volume/"+id) }
	if hasCode(err, codeUnauthorized) && others.root != "" && (named(others.root) || slices.ContainsFunc(others.data, named)) {
		return answer{value: yes, seen: "A dry run was denied for a volume that it excluded."}, nil
	}
	return answer{value: no, seen: "A dry run was denied with the root volume, and allowed without it."}, err
}

// sendGroup snapshots the run's volumes on the instance, and reports whether one of them was a member.
func (r *run) sendGroup(ctx context.Context, id string, excluded []string) (member bool, e exchange, err error) {
	created, err := mutate(ctx, r.client, "CreateSnapshots", r.ec2.CreateSnapshots, r.groupRequest(excluded))
	if err != nil {
		return false, created.exchange, r.created.record("", created.exchange, err)
	}
	for _, s := range created.out.Snapshots {
		member = member || aws.ToString(s.VolumeId) == id
		err = cmp.Or(err, r.created.record(aws.ToString(s.SnapshotId), created.exchange, nil))
	}
	return member, created.exchange, err
}

// groupCalls are the answers to CreateSnapshots for one volume.
type groupCalls struct {
	// tookAttaching is for a call right after the attach. attaching is how long after its reply a read still showed that state.
	tookAttaching bool
	attaching     time.Duration
	// unattached is the answer to a call that excludes an unattached volume.
	unattached error
}

var groupSnapshots = once(func(ctx context.Context, r *run) (g groupCalls, err error) {
	if _, err := confinedGroups(ctx, r); err != nil {
		return g, err
	}
	// The group must have no other member, which is also what lets a cleanup count on finding one snapshot for a lost reply.
	if err := instanceIsFree(ctx, r); err != nil {
		return g, err
	}
	if _, err := firstSnapshot(ctx, r); err != nil {
		return g, err
	}
	v, err := r.createAvailable(ctx, r.smallVolume())
	if err != nil {
		return g, err
	}
	others, err := r.readOthersVolumes(ctx)
	if err != nil {
		return g, err
	}
	a, err := r.attachUnderFreeName(ctx, v.id, r.instance.value)
	if err != nil {
		return g, err
	}
	// With nothing to snapshot, EC2 may refuse. The next call shows whether that was the cause.
	var first exchange
	if g.tookAttaching, first, err = r.sendGroup(ctx, v.id, others.data); isAnswer(err) {
		err = nil
	}
	a, attachErr := r.awaitAttached(ctx, a)
	if g.attaching = a.lastAttaching.Sub(first.answered); attachErr != nil {
		return g, cmp.Or(err, attachErr)
	}
	if err == nil {
		g.unattached, err = r.excludeUnattached(ctx, v.id, others.data, first.answered.Add(snapshotInterval))
	}
	if hasCode(err, codeUnauthorized) {
		err = errors.New("the policy stopped the group, probably because the instance got another volume meanwhile")
	}
	return g, cmp.Or(err, r.detachAndAwait(ctx, a))
})

// excludeUnattached returns EC2's refusal of a call that excludes an unattached volume, if one without that works.
func (r *run) excludeUnattached(ctx context.Context, id string, excluded []string, notBefore time.Time) (refused, err error) {
	unattached, _ := r.volume(ctx, forCounting)
	if err := sleep.For(ctx, time.Until(notBefore)); err != nil {
		return nil, err
	}
	member, _, err := r.sendGroup(ctx, id, append(slices.Clip(excluded), unattached))
	if isAnswer(err) {
		refused = err
		member, _, err = r.sendGroup(ctx, id, excluded)
	}
	if err == nil && !member {
		err = errors.New("CreateSnapshots left out an attached volume")
	}
	return refused, err
}

func askOnlyAttached(ctx context.Context, r *run) (answer, error) {
	g, err := groupSnapshots(ctx, r)
	if err == nil && g.tookAttaching && g.attaching < r.lagBound(ctx) {
		err = errors.New("the attach may have ended before the call")
	}
	return yesIf(!g.tookAttaching, "It took no snapshot of it.", "It took a snapshot of it."), err
}

func askExcludesOnlyAttached(ctx context.Context, r *run) (answer, error) {
	g, err := groupSnapshots(ctx, r)
	if err != nil || g.unattached == nil {
		return answer{value: no, seen: "EC2 accepted the call."}, err
	}
	a, err := codeAnswer(g.unattached, true)
	a.value = yes
	return a, err
}

func askDeletedPending(ctx context.Context, r *run) (answer, error) {
	completed, err := snapshotCompletion(ctx, r)
	if err != nil {
		return answer{}, err
	}
	lag := r.lagBound(ctx)
	if completed.took < 2*lag {
		return answer{}, errSnapshotTooQuick
	}
	s, err := r.sendSnapshot(ctx, forCounting)
	if err != nil {
		return answer{}, err
	}
	deleted, err := mutate(ctx, r.client, "DeleteSnapshot", r.ec2.DeleteSnapshot, &ec2.DeleteSnapshotInput{SnapshotId: &s.id})
	if err != nil {
		return answer{}, err
	}
	r.created.markRemoved(s.id)
	if err := sleep.For(ctx, time.Until(deleted.answered.Add(lag))); err != nil {
		return answer{}, err
	}
	o, err := r.readSnapshots(ctx, filter("snapshot-id", s.id))
	if err == nil && len(o.items) == 0 && o.answered.Sub(s.sent) > completed.took-lag {
		err = errSnapshotTooQuick
	}
	return yesIf(len(o.items) > 0, fmt.Sprintf("A read listed it %.1f s later.", o.sent.Sub(deleted.answered).Seconds()), "It was gone before it would have completed."), err
}

var errSnapshotTooQuick = errors.New("snapshots complete too quickly to tell this from the lag of reads")
