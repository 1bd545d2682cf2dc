package cli

import (
	"net/http"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
)

const (
	nightly        = "VolumeSnapshot shop/nightly"
	nightlyContent = "VolumeSnapshotContent c"
	group          = "VolumeGroupSnapshot shop/both"
)

func (env *testEnv) snapshot(state ec2sim.State) {
	env.vars["$SNAP"] = env.ec2.AddSnapshot(ec2sim.Snapshot{GiB: 1, State: state, Tags: clusterTags("prod", "s")}).ID
	env.put(nightlyContent, "spec: {driver: ebs.csi.aws.com}, status: {snapshotHandle: $SNAP}")
	env.put(nightly, "spec: {source: {persistentVolumeClaimName: data}}, status: {boundVolumeSnapshotContentName: c, restoreSize: 1Gi}")
	if state == ec2sim.Completed {
		env.put(nightly, "status: {readyToUse: true}")
	}
}

func snapshotIn(state ec2sim.State, more ...func(*testEnv)) func(*testEnv) {
	return func(env *testEnv) {
		env.snapshot(state)
		for _, f := range more {
			f(env)
		}
	}
}

func with(object, patch string) func(*testEnv) { return func(env *testEnv) { env.put(object, patch) } }

var failedInEC2 = with(nightly, `status: {error: {time: @ago(1m), message: "rpc error: code = FailedPrecondition desc = snapshot s of v failed in EC2 (x): delete it"}}`)

func TestExplainASnapshot(t *testing.T) {
	runExplain(t, "vs.snapshot.storage.k8s.io/nightly", map[string]explainCase{
		"ready":            {snapshotIn(ec2sim.Completed), exitOK, []string{"VolumeSnapshot shop/nightly: " + fine, "$SNAP is ready"}},
		"pending":          {snapshotIn(ec2sim.Pending), exitUnderWay, []string{"can take hours", "!this is slow"}},
		"failed":           {snapshotIn(ec2sim.Errored), exitFound, []string{"(SnapshotUnusable)", "never be ready"}},
		"by its status":    {snapshotIn(ec2sim.Errored, failedInEC2, (*testEnv).withoutAWS), exitFound, []string{"(SnapshotUnusable)"}},
		"ready, and gone":  {snapshotIn(ec2sim.Completed, with(nightlyContent, "status: {snapshotHandle: snap-0000000000000dead}")), exitFound, []string{"EC2 does not have"}},
		"another driver's": {snapshotIn(ec2sim.Pending, with(nightlyContent, "spec: {driver: other.io}")), exitOK, []string{"no EBS"}},
		"just made":        {with(nightly, "metadata: {creationTimestamp: @ago(5s)}"), exitUnderWay, []string{"snapshot-controller"}},
		"ignored":          {with(nightly, ""), exitFound, []string{"(SnapshotNotStarted)"}},
		"a bad class":      {with(nightly, `status: {error: {message: "rpc error: code = InvalidArgument desc = a lock needs a date"}}`), exitFound, []string{"(InvalidRequest)", "new snapshot"}},
	})
}

func TestExplainARestore(t *testing.T) {
	restore := func(env *testEnv) {
		env.unprovisioned()
		env.put(claim, "spec: {dataSource: {kind: VolumeSnapshot, name: nightly}}")
		env.warn(claim, "", "5s", "ProvisioningFailed", "error getting handle for DataSource Type VolumeSnapshot by Name nightly: snapshot nightly is not Ready")
	}
	runExplain(t, "pvc/data", map[string]explainCase{
		"pending":       {snapshotIn(ec2sim.Pending, restore), exitUnderWay, []string{"waits for its source, VolumeSnapshot nightly", "Wait"}},
		"failed":        {snapshotIn(ec2sim.Errored, restore), exitFound, []string{"cannot succeed", "failed in EC2", "!Wait"}},
		"by its status": {snapshotIn(ec2sim.Errored, restore, failedInEC2, (*testEnv).withoutAWS), exitFound, []string{"cannot succeed", "!Wait"}},
		"too small":     {snapshotIn(ec2sim.Pending, restore, with(nightly, "status: {restoreSize: 20Gi}")), exitFound, []string{"asks for 1Gi, and the snapshot needs 20Gi", "!Wait"}},
		"missing":       {restore, exitFound, []string{"has no VolumeSnapshot nightly"}},
		"a trial's":     {snapshotIn(ec2sim.Completed, restore, with(nightlyContent, "spec: {driver: cleat-trial.ebs.csi.aws.com}")), exitFound, []string{"belongs to the driver cleat-trial"}},
	})
}

func TestExplainAGroup(t *testing.T) {
	bound := func(env *testEnv) {
		env.put(group, "status: {boundVolumeGroupSnapshotContentName: g}")
		env.put("VolumeGroupSnapshotContent g", "spec: {driver: ebs.csi.aws.com}")
	}
	runExplain(t, "vgs/both", map[string]explainCase{
		"no CRDs": {func(env *testEnv) { env.apiErrors["groupsnapshot"] = http.StatusNotFound }, exitFailed, []string{"install the CRDs"}},
		"ignored": {func(env *testEnv) {
			env.put(group, "")
			env.put("VolumeGroupSnapshotClass g", "driver: ebs.csi.aws.com")
			env.run("doctor", "--aws=off").want(exitFound, "have not been taken: shop/both")
		}, exitFound, []string{"(SnapshotNotStarted)", "CSIVolumeGroupSnapshot=true"}},
		"by the sidecar": {bound, exitFound, []string{"csi-snapshotter has not", "only when it starts"}},
		"not allowed": {func(env *testEnv) {
			bound(env)
			env.put("VolumeGroupSnapshotContent g", `status: {error: {message: "desc = MissingPermission: not authorized to perform: ec2:CreateSnapshots"}}`)
		}, exitFound, []string{"not allowed ec2:CreateSnapshots."}},
		"on two nodes": {func(env *testEnv) {
			bound(env)
			env.put("VolumeGroupSnapshotContent g", `status: {error: {message: "desc = GroupInconsistent: the group's volumes are in use on both i-1 and i-2"}}`)
		}, exitFound, []string{"(GroupInconsistent)", "both i-1 and i-2", "one for each pod"}},
		"a stray": {func(env *testEnv) {
			bound(env)
			env.put(group, "status: {readyToUse: true}")
			env.warn(group, "", "1m", "StraySnapshot", "snap-1 is deleted again")
		}, exitOK, []string{"1 warning", "snap-1 is deleted again"}},
		"no class": {with(group, `status: {error: {message: "failed to get group snapshot class gone"}}`), exitFound, []string{"snapshot class gone"}},
		"a failed member": {snapshotIn(ec2sim.Errored, bound, with(group, "status: {creationTime: @ago(1h)}"), with(nightly, "metadata: {ownerReferences: [{uid: both}]}")),
			exitFound, []string{"(SnapshotUnusable)", "nightly", "$SNAP failed"}},
	})
}

func TestAMemberOfALiveGroupIsNoOrphan(t *testing.T) {
	const uid = "11111111-2222-3333-4444-555555555555"
	env := newTestEnv(t)
	tags := clusterTags("prod", "s")
	env.vars["$LISTED"] = env.ec2.AddSnapshot(ec2sim.Snapshot{GiB: 1, Tags: tags}).ID
	tags["CSIVolumeSnapshotName"] = "groupsnapshot-" + uid + "/vol"
	env.vars["$TAGGED"] = env.ec2.AddSnapshot(ec2sim.Snapshot{GiB: 1, Tags: tags}).ID
	env.run("orphans").want(exitFound, "$LISTED", "$TAGGED")
	env.put("VolumeGroupSnapshotContent cut", "status: {volumeSnapshotInfoList: [{snapshotHandle: $LISTED}]}")
	env.put("VolumeGroupSnapshotContent begun", "spec: {volumeGroupSnapshotRef: {uid: "+uid+"}}")
	env.run("orphans").want(exitOK, "No orphan")
	env.apiErrors["volumegroupsnapshotcontents"] = http.StatusForbidden
	env.run("orphans").want(exitFailed, "cannot be identified")
}
