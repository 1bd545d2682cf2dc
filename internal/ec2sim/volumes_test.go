package ec2sim_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/ec2sim"
)

func TestAVolumesLife(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		start, node := time.Now(), w.AddInstance(ec2sim.Instance{}).ID
		id := must(w.create(gp3("a")))
		passes := func(during, after string) {
			t.Helper()
			equal(t, w.shown(id), during)
			time.Sleep(step)
			equal(t, w.shown(id), after)
		}
		equal(t, w.attach(id, node, "/dev/xvdaa"), "IncorrectState")
		passes("creating", "available")
		v := w.describe(id)
		equal(t, fmt.Sprintln(*v.Size, *v.Iops, *v.Throughput, *v.AvailabilityZoneId, *v.Tags[0].Value), "1 3000 125 use1-az1 a\n")

		equal(t, w.attach(id, node, "/dev/xvdaa"), "")
		passes("in-use attaching", "in-use attached")
		equal(t, w.delete(id), "VolumeInUse")
		equal(t, w.detach(id, node, false), "")
		equal(t, w.delete(id), "VolumeInUse")
		passes("in-use detaching", "available")
		equal(t, w.delete(id), "")
		passes("deleting", "absent")
		equal(t, w.delete(id), "InvalidVolume.NotFound")
		equal(t, len(w.Volumes()), 0)

		attached, _ := w.VolumeHistory(id).When(start, func(v ec2sim.Volume) bool { return v.Attachment(node).State == ec2sim.Attached })
		equal(t, attached.Sub(start), 2*step)
		then, _ := w.VolumeHistory(id).At(start.Add(step / 2))
		equal(t, then.State, ec2sim.Creating)
	})
}

func TestVolumeTypeLimits(t *testing.T) {
	const value, combination = "InvalidParameterValue", "InvalidParameterCombination"
	simulate(t, func(t *testing.T, w world) {
		for _, c := range []struct {
			kind                  types.VolumeType
			gib, iops, throughput int32
			want                  string
		}{
			{"gp3", 65536, 80000, 2000, ""}, {"gp3", 65537, 0, 0, value}, {"gp3", 1, 3000, 750, ""}, {"gp3", 1, 3000, 751, value},
			{"gp3", 7, 3500, 0, ""}, {"gp3", 7, 3501, 0, value}, {"gp3", 100, 99, 0, value}, {"gp3", 1000, 80001, 0, value},
			{"gp2", 16384, 0, 0, ""}, {"gp2", 10, 100, 0, combination}, {"gp2", 10, 0, 125, combination},
			{"io1", 4, 200, 0, ""}, {"io1", 4, 201, 0, value}, {"io1", 3, 100, 0, value}, {"io1", 4, 0, 0, combination},
			{"io2", 256, 256000, 0, ""}, {"io2", 4, 99, 0, value},
			{"gp3a", 1, 1000, 0, ""}, {"gp3a", 1, 999, 0, value}, {"gp3a", 7, 3501, 0, value}, {"gp3a", 65536, 80000, 2000, ""},
			{"io2a", 4, 100, 0, ""}, {"io2a", 4, 0, 0, combination}, {"io2a", 4, 4001, 0, value},
			{"st1", 125, 0, 0, ""}, {"sc1", 124, 0, 0, value}, {"standard", 1025, 0, 0, value}, {"GP3", 1, 0, 0, "UnknownVolumeType"},
		} {
			in := &ec2.CreateVolumeInput{AvailabilityZone: new(zoneA), VolumeType: c.kind, Size: &c.gib, ClientToken: new(fmt.Sprint(c))}
			if c.iops != 0 {
				in.Iops = &c.iops
			}
			if c.throughput != 0 {
				in.Throughput = &c.throughput
			}
			if got := code(w.create(in)); got != c.want {
				t.Errorf("%+v: got %q", c, got)
			}
		}
	})
}

func TestTrimIsFixedForAnAttachment(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		equal(t, w.describe(must(w.create(gp3("plain")))).TrimOnAttach, "disabled")
		in := gp3("adaptive")
		in.VolumeType = "gp3a"
		id, instance := must(w.create(in)), w.AddInstance(ec2sim.Instance{}).ID
		time.Sleep(step)
		ok(t, w.Attach(id, instance, "/dev/sdf"))
		must(w.ec2.ModifyVolume(t.Context(), &ec2.ModifyVolumeInput{VolumeId: &id, TrimOnAttach: "disabled"}))
		time.Sleep(step)
		equal(t, w.describe(id).TrimOnAttach, "disabled")
		equal(t, w.describe(id).Attachments[0].TrimState, "enabled")
		ok(t, w.Detach(id, instance))
		ok(t, w.Attach(id, instance, "/dev/sdf"))
		equal(t, w.describe(id).Attachments[0].TrimState, "disabled")
	})
}

func TestPlacement(t *testing.T) {
	const outpost = "arn:aws:outposts:us-east-1:111122223333:outpost/op-0123456789abcdef0"
	simulate(t, func(t *testing.T, w world) {
		in := gp3("a")
		in.AvailabilityZoneId = new("use1-az2")
		equal(t, code(w.create(in)), "InvalidParameterCombination")
		in.AvailabilityZone = nil
		equal(t, w.Volume(must(w.create(in))).Zone, zoneB)

		in = gp3("b")
		in.OutpostArn, in.Size = new(outpost), new(int32(16385))
		equal(t, code(w.create(in)), "InvalidParameterValue")
		in.Size = new(int32(1))
		equal(t, *w.describe(must(w.create(in))).OutpostArn, outpost)

		w.Update(func(s *ec2sim.Settings) { s.FullZones[zoneA] = true })
		equal(t, code(w.create(gp3("c"))), "InsufficientVolumeCapacity")
		w.Update(func(s *ec2sim.Settings) { s.MissingTypes[zoneA] = []string{"gp3"} })
		equal(t, code(w.create(gp3("c"))), "VolumeTypeNotAvailableInZone")

		zones := must(w.ec2.DescribeAvailabilityZones(t.Context(), &ec2.DescribeAvailabilityZonesInput{ZoneIds: []string{"use1-az2"}}))
		equal(t, *zones.AvailabilityZones[0].ZoneName, zoneB)
	})
}

func TestClientTokens(t *testing.T) {
	const mismatch = "IdempotentParameterMismatch"
	simulate(t, func(t *testing.T, w world) {
		id := must(w.create(gp3("a")))
		equal(t, must(w.create(gp3("a"))), id)
		equal(t, w.Calls()[1].Applied, false)

		larger, elsewhere := gp3("a"), gp3("a")
		larger.Size, elsewhere.AvailabilityZone = new(int32(2)), new(zoneB)
		equal(t, code(w.create(larger)), mismatch)
		w.Update(func(s *ec2sim.Settings) { s.Quirks.TokenSpansZones = true })
		equal(t, code(w.create(elsewhere)), mismatch)
		w.Update(func(s *ec2sim.Settings) { s.Quirks.TokenSpansZones = false })
		must(w.create(elsewhere))
		equal(t, len(w.VolumesTagged("CSIVolumeName", "a")), 2)

		w.Update(func(s *ec2sim.Settings) { s.Quotas.GiB["gp3"] = 2 })
		equal(t, code(w.create(gp3("a"))), "VolumeLimitExceeded")

		time.Sleep(step)
		equal(t, w.delete(id), "")
		time.Sleep(11 * time.Hour)
		equal(t, code(w.create(gp3("a"))), mismatch)
		time.Sleep(2 * time.Hour)
		if must(w.create(gp3("a"))) == id {
			t.Error("an expired token returned its old volume")
		}
	})
}

func TestABadKeyMakesTheVolumeVanish(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		w.Update(func(s *ec2sim.Settings) { s.BadKMSKeys["alias/locked"] = true })
		in := gp3("a")
		in.Encrypted, in.KmsKeyId = new(true), new("alias/locked")
		id := must(w.create(in))
		equal(t, w.shown(id), "creating")
		time.Sleep(step)
		equal(t, w.shown(id), "absent")
		equal(t, code(w.create(in)), "IdempotentParameterMismatch")
	})
}

func TestModifications(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		id := w.AddVolume(ec2sim.Volume{Shape: ec2sim.Shape{GiB: 2}}).ID
		shown := func() string {
			out := must(w.ec2.DescribeVolumesModifications(t.Context(), &ec2.DescribeVolumesModificationsInput{Filters: filter("volume-id", id)}))
			if len(out.VolumesModifications) == 0 {
				return "none"
			}
			m := out.VolumesModifications[0]
			return fmt.Sprintf("%s %d>%d %d%% size %d", m.ModificationState, *m.OriginalSize, *m.TargetSize, *m.Progress, *w.describe(id).Size)
		}
		equal(t, shown(), "none")
		equal(t, code(w.ec2.DescribeVolumesModifications(t.Context(), &ec2.DescribeVolumesModificationsInput{VolumeIds: []string{id}})), "InvalidVolumeModification.NotFound")
		equal(t, w.resize(id, 1), "InvalidParameterValue")

		first := time.Now()
		equal(t, w.resize(id, 3), "")
		equal(t, shown(), "modifying 2>3 0% size 2")
		w.Update(func(s *ec2sim.Settings) { s.Quirks.NewValuesEarly = true })
		equal(t, shown(), "modifying 2>3 0% size 3")
		equal(t, w.Volume(id).GiB, 2)
		time.Sleep(step)
		equal(t, shown(), "optimizing 2>3 50% size 3")
		equal(t, w.resize(id, 4), "IncorrectModificationState")
		time.Sleep(step)
		equal(t, shown(), "completed 2>3 100% size 3")

		for range 3 {
			equal(t, w.resize(id, 3), "") // Changing nothing counts too.
			time.Sleep(time.Hour)
		}
		equal(t, w.resize(id, 4), "VolumeModificationRateExceeded")
		time.Sleep(time.Until(first.Add(24 * time.Hour)))
		w.Inject("ModifyVolume", ec2sim.Fault{FailWork: true})
		equal(t, w.resize(id, 4), "")
		time.Sleep(step)
		equal(t, shown(), "failed 3>4 0% size 3")
	})
}

func TestConvertingToGP3(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		for baseline, want := range map[bool]ec2sim.Shape{
			false: {Type: "gp3", GiB: 2000, IOPS: 6000, Throughput: 250},
			true:  {Type: "gp3", GiB: 2000, IOPS: 3000, Throughput: 125},
		} {
			w.Update(func(s *ec2sim.Settings) { s.Quirks.ConvertToBaseline = baseline })
			id := w.AddVolume(ec2sim.Volume{Shape: ec2sim.Shape{Type: "gp2", GiB: 2000}}).ID
			must(w.Do("ModifyVolume", map[string]string{"VolumeId": id, "VolumeType": "gp3"}))
			time.Sleep(step)
			equal(t, w.Volume(id).Shape, want)
		}
		equal(t, len(w.Calls()), 0)
	})
}

func TestSnapshotsAndRestores(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		volume := w.AddVolume(ec2sim.Volume{Shape: ec2sim.Shape{GiB: 2}}).ID
		snap := must(w.snapshot(volume))
		equal(t, code(w.snapshot(volume)), "SnapshotCreationPerVolumeRateExceeded")
		restore := gp3("restored")
		restore.SnapshotId = &snap
		equal(t, code(w.create(restore)), "IncorrectState")
		time.Sleep(step)
		equal(t, code(w.create(restore)), "InvalidParameterValue")
		restore.Size = nil
		restored := must(w.create(restore))
		equal(t, w.Volume(restored).GiB, 2)
		for _, want := range []string{"warning initializing", "ok completed"} {
			time.Sleep(step)
			status := must(w.ec2.DescribeVolumeStatus(t.Context(), &ec2.DescribeVolumeStatusInput{VolumeIds: []string{restored}})).VolumeStatuses[0].VolumeStatus
			equal(t, string(status.Status)+" "+*status.Details[2].Status, want)
		}

		fast := must(w.ec2.EnableFastSnapshotRestores(t.Context(), &ec2.EnableFastSnapshotRestoresInput{
			SourceSnapshotIds: []string{snap}, AvailabilityZones: []string{zoneA, "nowhere"},
		}))
		equal(t, *fast.Successful[0].AvailabilityZone, zoneA)
		equal(t, *fast.Unsuccessful[0].FastSnapshotRestoreStateErrors[0].Error.Code, "InvalidParameterValue")
		restore.ClientToken = new("fast")
		equal(t, *w.describe(must(w.create(restore))).FastRestored, true)

		lock := must(w.ec2.LockSnapshot(t.Context(), &ec2.LockSnapshotInput{SnapshotId: &snap, LockMode: "compliance", LockDuration: new(int32(1))}))
		equal(t, lock.LockState, "compliance")
		equal(t, code(w.ec2.DeleteSnapshot(t.Context(), &ec2.DeleteSnapshotInput{SnapshotId: &snap})), "SnapshotLocked")
		time.Sleep(24 * time.Hour)
		must(w.ec2.DeleteSnapshot(t.Context(), &ec2.DeleteSnapshotInput{SnapshotId: &snap}))
		equal(t, len(w.Snapshots()), 0)
	})
}

func TestFailedSnapshotsCountAsPending(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		volume := w.AddVolume(ec2sim.Volume{}).ID
		w.Intercept(func(ec2sim.Call) ec2sim.Fault { return ec2sim.Fault{FailWork: true} })
		for range 5 {
			snap := must(w.snapshot(volume))
			time.Sleep(15 * time.Second)
			equal(t, w.Snapshot(snap).State, ec2sim.Errored)
		}
		equal(t, code(w.snapshot(volume)), "ConcurrentSnapshotLimitExceeded")
	})
}

func TestSharedSnapshots(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		w.AddSnapshot(ec2sim.Snapshot{})
		shared := w.AddSnapshot(ec2sim.Snapshot{Owner: "444455556666"}).ID
		equal(t, len(must(w.ec2.DescribeSnapshots(t.Context(), nil)).Snapshots), 2)
		equal(t, len(must(w.ec2.DescribeSnapshots(t.Context(), &ec2.DescribeSnapshotsInput{OwnerIds: []string{"self"}})).Snapshots), 1)
		equal(t, code(w.ec2.DeleteSnapshot(t.Context(), &ec2.DeleteSnapshotInput{SnapshotId: &shared})), "InvalidSnapshot.NotFound")
		restore := gp3("a")
		restore.SnapshotId = &shared
		equal(t, code(w.create(restore)), "")
	})
}

func TestCopies(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		copyOf := func(source, token string) (*ec2.CopyVolumesOutput, error) {
			return w.ec2.CopyVolumes(t.Context(), &ec2.CopyVolumesInput{SourceVolumeId: &source, ClientToken: &token})
		}
		source := w.AddVolume(ec2sim.Volume{Zone: zoneB}).ID
		first := must(copyOf(source, "a")).Volumes[0]
		equal(t, []string{string(first.VolumeType), *first.AvailabilityZone, *first.SourceVolumeId}, []string{"gp2", zoneB, source})
		equal(t, must(copyOf(source, "a")).Volumes[0].VolumeId, first.VolumeId)
		time.Sleep(step)
		equal(t, code(copyOf(source, "b")), "CopyVolumesLimitExceeded")
		equal(t, code(copyOf(*first.VolumeId, "b")), "IncorrectState")
		time.Sleep(step)
		for i := range 5 {
			must(copyOf(w.AddVolume(ec2sim.Volume{}).ID, fmt.Sprint(i)))
		}
		equal(t, code(copyOf(source, "b")), "CopyVolumesLimitExceeded")
		time.Sleep(2 * step)
		equal(t, code(copyOf(source, "b")), "")
	})
}

func TestTags(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		id := w.AddVolume(ec2sim.Volume{}).ID
		set := func(key string, ids ...string) string {
			return code(w.ec2.CreateTags(t.Context(), &ec2.CreateTagsInput{Resources: ids, Tags: []types.Tag{{Key: &key, Value: new("<&>")}}}))
		}
		equal(t, set("aws:mine", id), "InvalidParameterValue")
		equal(t, set("team", id, unknownVolume), "InvalidVolume.NotFound")
		equal(t, len(w.Volume(id).Tags), 0)
		for i := range 50 {
			equal(t, set(fmt.Sprint(i), id), "")
		}
		equal(t, set("51st", id), "TagLimitExceeded")
		equal(t, *w.describe(id).Tags[0].Value, "<&>")
		must(w.ec2.DeleteTags(t.Context(), &ec2.DeleteTagsInput{Resources: []string{id}, Tags: []types.Tag{{Key: new("0")}, {Key: new("1"), Value: new("other")}}}))
		equal(t, len(w.Volume(id).Tags), 49)
	})
}

func TestADryRunChecksTheShapeOfANewVolume(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		in := gp3("a")
		in.DryRun = new(true)
		equal(t, code(w.create(in)), "DryRunOperation")
		in.Iops = new(int32(1_000_000))
		equal(t, code(w.create(in)), "InvalidParameterValue")
		equal(t, len(w.Volumes()), 0)
	})
}
