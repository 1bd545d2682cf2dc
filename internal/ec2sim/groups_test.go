package ec2sim_test

import (
	"slices"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

func TestAGroupTakesAllThatIsNotExcluded(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		first, instance := w.attached()
		second, excluded := w.AddVolume(ec2sim.Volume{Tags: map[string]string{"claim": "wal"}}).ID, w.AddVolume(ec2sim.Volume{}).ID
		ok(t, w.Attach(second, instance, "/dev/sdf"))
		ok(t, w.Attach(excluded, instance, "/dev/sdg"))
		attachments := w.Instance(instance).Attachments
		root := attachments[slices.IndexFunc(attachments, func(a ec2sim.Attachment) bool { return w.Volume(a.VolumeID).Root })].VolumeID
		equal(t, code(w.snapshotGroup(instance, root)), "InvalidParameterValue")
		equal(t, code(w.snapshotGroup(instance, first, second, excluded)), "InvalidParameterValue")
		equal(t, code(w.snapshotGroup(instance, slices.Repeat([]string{excluded}, 41)...)), "InvalidParameterValue")
		equal(t, code(w.snapshotGroup(unknownMachine)), "InvalidInstanceID.NotFound")

		tags := map[string]map[string]string{}
		for _, member := range must(w.snapshotGroup(instance, excluded)) {
			equal(t, member.State, "pending")
			tags[*member.VolumeId] = w.Snapshot(*member.SnapshotId).Tags
		}
		equal(t, tags, map[string]map[string]string{first: {"group": "a"}, second: {"group": "a", "claim": "wal"}})

		// Two members are too soon for another, so the third gets none either.
		equal(t, code(w.snapshotGroup(instance)), "SnapshotCreationPerVolumeRateExceeded")
		equal(t, len(w.Snapshots()), 2)
	})
}

func TestOneFailureSpoilsAGroup(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		_, instance := w.attached()
		ok(t, w.Attach(w.AddVolume(ec2sim.Volume{}).ID, instance, "/dev/sdf"))
		other := w.AddSnapshot(ec2sim.Snapshot{}).ID
		w.Inject("CreateSnapshots", ec2sim.Fault{FailWork: true})
		members := must(w.snapshotGroup(instance))
		time.Sleep(step)
		equal(t, []ec2sim.State{w.Snapshot(*members[0].SnapshotId).State, w.Snapshot(*members[1].SnapshotId).State, w.Snapshot(other).State},
			[]ec2sim.State{ec2sim.Errored, ec2sim.Errored, ec2sim.Completed})
	})
}
