package driver_test

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

func tokenOf(name string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(name))) }

func TestCreateEveryType(t *testing.T) {
	inWorld(t, func(w *world) {
		for _, kind := range []string{"gp2", "gp3", "gp3a", "io1", "io2", "io2a", ec2sim.FutureType, "st1", "sc1", "standard"} {
			v := w.sim.Volume(w.mustCreate(createRequest(kind, 200, map[string]string{"type": kind, "iopsPerGB": "20"})))
			equal(w, "type", v.Type, kind)
			equal(w, "token", v.ClientToken, tokenOf(kind))
			if kind == ec2sim.FutureType || strings.HasPrefix(kind, "gp3") || strings.HasPrefix(kind, "io") {
				equal(w, kind+" IOPS", v.IOPS, 4000)
			}
		}
	})
}

func TestNewerTypesWorkWhereverATypeDoes(t *testing.T) {
	inWorld(t, func(w *world) {
		for _, kind := range []string{"gp3a", "io2a", ec2sim.FutureType} {
			class := map[string]string{"type": kind, "iops": "4000"}
			id := w.oldVolume()
			w.ok(w.expand(w.ctx(), id, 10))
			for _, step := range []func() error{
				func() error { return w.modify(id, class) },
				func() error { return w.expand(w.ctx(), id, 20) },
				func() error { return w.modify(id, map[string]string{"iops": "5000"}) },
			} {
				time.Sleep(time.Hour)
				w.ok(step())
			}
			v := w.sim.Volume(id)
			equal(w, "volume", fmt.Sprint(v.Type, v.GiB, v.IOPS), fmt.Sprint(kind, 20, 5000))
			_, err := w.CreateSnapshot(w.ctx(), &csi.CreateSnapshotRequest{Name: kind, SourceVolumeId: id})
			w.ok(err)
			equal(w, "clone", w.sim.Volume(w.mustCreate(cloneOf(id, kind, 20, class))).Type, kind)
		}
		shared := createRequest("shared", 4, map[string]string{"type": "io2a", "iops": "100"})
		shared.VolumeCapabilities = []*csi.VolumeCapability{accessAs(csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER, "block")}
		equal(w, "Multi-Attach", w.sim.Volume(w.mustCreate(shared)).MultiAttach, true)

		_, err := w.create(createRequest("typo", 1, map[string]string{"type": "gp33"}))
		w.fails(err, codes.InvalidArgument, "gp33")
		w.wantNotice(volume.SuspectParameter, "gp33")
	})
}

func TestAMistakeIsFoundBeforeTheVolumeOrSnapshotExists(t *testing.T) {
	inWorld(t, func(w *world) {
		_, err := w.create(createRequest("pvc", 1, map[string]string{"blockSize": "3000"}))
		w.fails(err, codes.InvalidArgument, "power of two")
		take := func(name string, class map[string]string) error {
			_, err := w.CreateSnapshot(w.ctx(), &csi.CreateSnapshotRequest{Name: name, SourceVolumeId: w.oldVolume(), Parameters: class})
			return err
		}
		yesterday := time.Now().AddDate(0, 0, -1).Format(time.RFC3339)
		w.fails(take("locked", map[string]string{"lockMode": "governance", "lockExpirationDate": yesterday}), codes.InvalidArgument, "has passed")
		w.fails(take("fast", map[string]string{"fastSnapshotRestoreAvailabilityZones": "us-east1a"}), codes.InvalidArgument, "us-east1a", zoneA)
		equal(w, "requests", len(w.sim.Calls("CreateVolume"))+len(w.sim.Calls("CreateSnapshot")), 0)

		// The snapshotter would take ResourceExhausted for a snapshot that may exist.
		w.sim.Inject("CreateSnapshot", ec2sim.Fault{Code: "SnapshotLimitExceeded"})
		w.fails(take("one too many", nil), codes.FailedPrecondition, "QuotaExceeded")
	})
}

func TestAFigureForMkfsDoesNotStopARestoreOrAClone(t *testing.T) {
	inWorld(t, func(w *world) {
		class := map[string]string{"blockSize": "3000"}
		w.mustCreate(restoreOf(w.sim.AddSnapshot(ec2sim.Snapshot{GiB: 1}).ID, "restored", 1, class))
		w.wantNotice(volume.SuspectParameter, "power of two")
		w.mustCreate(cloneOf(w.oldVolume(), "clone", 1, class))
	})
}

func TestARestoreToAnotherKeyNamesThePermissionOnBothKeys(t *testing.T) {
	const prefix = "arn:aws:kms:us-east-1:111122223333:key/1234abcd-12ab-34cd-56ef-1234567890a"
	const oldKey, newKey = prefix + "0", prefix + "1"
	inWorld(t, func(w *world) {
		source := w.mustCreate(createRequest("source", 1, map[string]string{"kmsKeyId": oldKey}))
		snapshot := w.byHand("CreateSnapshot", map[string]string{"VolumeId": source})
		time.Sleep(time.Hour)
		w.sim.Update(func(s *ec2sim.Settings) { s.BadKMSKeys[newKey] = true })
		_, err := w.create(restoreOf(snapshot, "restored", 1, map[string]string{"kmsKeyId": newKey}))
		w.fails(err, codes.FailedPrecondition, "KMSKeyUnusable", "kms:ReEncryptFrom on the key "+oldKey, "kms:ReEncryptTo", newKey)
	})
}

func TestCreatePlacesByTopology(t *testing.T) {
	const arn = "arn:aws:outposts:us-east-1:111122223333:outpost/op-0123456789abcdef0"
	inWorld(t, func(w *world) {
		for name, c := range map[string]struct {
			preferred     map[string]string
			zone, outpost string
		}{
			"no topology": {nil, zoneA, ""},
			"zone":        {map[string]string{keys.TopologyZone: zoneB, keys.TopologyOS: "linux"}, zoneB, ""},
			"legacy key":  {map[string]string{keys.TopologyLegacyZone: zoneB}, zoneB, ""},
			"zone id":     {map[string]string{keys.TopologyZoneID: w.sim.Zones()[1].ID}, zoneB, ""},
			"outpost": {map[string]string{
				keys.TopologyZone: zoneB, keys.TopologyPartition: "aws", keys.TopologyRegion: "us-east-1",
				keys.TopologyAccountID: "111122223333", keys.TopologyOutpostID: "op-0123456789abcdef0",
			}, zoneB, arn},
		} {
			req := createRequest(name, 1, nil)
			if req.AccessibilityRequirements.Preferred = []*csi.Topology{{Segments: c.preferred}}; c.preferred == nil {
				req.AccessibilityRequirements = nil
			}
			reply, err := w.CreateVolume(w.ctx(), req)
			w.ok(err)
			v, segments := w.sim.Volume(reply.GetVolume().GetVolumeId()), reply.GetVolume().GetAccessibleTopology()[0].GetSegments()
			equal(w, name, [3]string{v.Zone, v.OutpostARN, segments[keys.TopologyZone]}, [3]string{c.zone, c.outpost, c.zone})
			equal(w, name, segments[keys.TopologyOutpostID], c.preferred[keys.TopologyOutpostID])
		}
	})
}

func TestCreateWithASpentToken(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		const name = `pvc-*?\`
		w.mustCreate(createRequest("pvc-decoy", 2, nil))
		first := w.mustCreate(createRequest(name, 2, nil))

		w.restart()
		equal(w, "compatible request", w.mustCreate(createRequest(name, 2, map[string]string{"tagSpecification_1": "a=b"})), first)
		for _, other := range []*csi.CreateVolumeRequest{
			createRequest(name, 3, nil),
			createRequest(name, 2, map[string]string{"type": "gp2"}),
			createRequest(name, 2, map[string]string{"encrypted": "true"}),
		} {
			_, err := w.create(other)
			w.fails(err, codes.AlreadyExists, first)
		}
		equal(w, "volumes", len(w.sim.Volumes()), 2)

		w.ok(w.delete(w.ctx(), first))
		w.restart()
		second := w.sim.Volume(w.mustCreate(createRequest(name, 2, nil)))
		equal(w, "token after a delete", second.ClientToken, tokenOf(name+"-2"))
		equal(w, "state", second.State, ec2sim.Available)
		equal(w, "deletes", len(w.sim.Calls("DeleteVolume")), 1)
	})
}

func TestCreateRetriedForAnotherZone(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		req := createRequest("pvc", 1, nil)
		_, _ = w.CreateVolume(w.cutAfter(200*time.Millisecond), req)
		req.AccessibilityRequirements = inZones(zoneB, zoneA)
		equal(w, "zone", w.sim.Volume(w.mustCreate(req)).Zone, zoneA)
		req.AccessibilityRequirements = inZones(zoneB)
		_, err := w.create(req)
		w.fails(err, codes.AlreadyExists, zoneA)
		equal(w, "volumes", len(w.sim.Volumes()), 1)
	})
}

func TestCreateThatFilledTheQuotaIsFound(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.Quotas.GiB = map[string]int{"gp3": 10} })
		_, _ = w.CreateVolume(w.cutAfter(200*time.Millisecond), createRequest("pvc", 10, nil))
		w.restart()
		equal(w, "id", w.mustCreate(createRequest("pvc", 10, nil)), w.sim.Volumes()[0].ID)
		_, err := w.create(createRequest("another", 10, nil))
		w.fails(err, codes.ResourceExhausted, "QuotaExceeded", "Service Quotas")
		w.wantNotice(volume.QuotaExceeded, "VolumeLimitExceeded")
	})
}

func TestCreateWithAnUnusableKey(t *testing.T) {
	const key = "arn:aws:kms:us-east-1:111122223333:key/1234abcd-12ab-34cd-56ef-1234567890ab"
	inStaleWorlds(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.BadKMSKeys[key] = true })
		req := createRequest("pvc", 1, map[string]string{"kmsKeyId": key})
		for range 2 {
			_, err := w.create(req)
			w.fails(err, codes.FailedPrecondition, "KMSKeyUnusable", key, "kms:CreateGrant")
		}
		w.wantNotice(volume.KMSKeyUnusable, key)
		w.sim.Update(func(s *ec2sim.Settings) { clear(s.BadKMSKeys) })
		w.restart()
		equal(w, "key once it works", w.sim.Volume(w.mustCreate(req)).KMSKey, key)
		equal(w, "volumes", len(w.sim.Volumes()), 1)
	})
}

func TestCreateExplainsRefusals(t *testing.T) {
	for name, c := range map[string]struct {
		cause  func(*world)
		code   codes.Code
		reason volume.Reason
		says   string
	}{
		"no capacity": {func(w *world) { w.sim.Update(func(s *ec2sim.Settings) { s.FullZones[zoneA] = true }) },
			codes.ResourceExhausted, volume.NoCapacity, "another zone"},
		// With no way to read, Cleat cannot rule out that an earlier try made the volume.
		"expired credentials": {func(w *world) {
			w.sim.Update(func(s *ec2sim.Settings) { s.Callers["*"] = ec2sim.Caller{Expired: true} })
		},
			codes.Unavailable, volume.BadCredentials, "service account"},
		"missing action": {func(w *world) {
			w.enforce(`{"Statement":[{"Effect":"Allow","Action":["ec2:CreateVolume","ec2:Describe*"],"Resource":"*"}]}`)
		}, codes.PermissionDenied, volume.MissingPermission, "allow ec2:CreateTags"},
		// This policy refuses reads too.
		"missing tag": {func(w *world) {
			w.enforce(`{"Statement":[{"Effect":"Allow","Action":"ec2:*","Resource":"*",
				"Condition":{"StringEquals":{"aws:RequestTag/ebs.csi.aws.com/cluster-name":"prod"}}}]}`)
		}, codes.Unavailable, volume.MissingPermission, keys.TagClusterName},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				c.cause(w)
				_, err := w.create(createRequest("pvc", 1, nil))
				w.fails(err, c.code, string(c.reason), c.says)
				w.wantNotice(c.reason, c.says)
			})
		})
	}
}

func TestCreateNeverDeletesAFailedVolume(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Inject("CreateVolume", ec2sim.Fault{FailWork: true})
		_, _ = w.create(createRequest("pvc", 1, nil))
		_, err := w.create(createRequest("pvc", 1, nil))
		w.fails(err, codes.FailedPrecondition, "error state", w.sim.Volumes()[0].ID)
		equal(w, "volumes and deletes", [2]int{len(w.sim.Volumes()), len(w.sim.Calls("DeleteVolume"))}, [2]int{1, 0})
	})
}

func cloneOf(source, name string, gib int64, parameters map[string]string) *csi.CreateVolumeRequest {
	req := createRequest(name, gib, parameters)
	req.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
		Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: source},
	}}
	return req
}

func TestClone(t *testing.T) {
	inWorld(t, func(w *world) {
		source := w.mustCreate(createRequest("source", 5, map[string]string{"encrypted": "true"}))
		_, err := w.create(cloneOf(source, "small", 4, nil))
		w.fails(err, codes.OutOfRange, "at least 5 GiB")
		_, err = w.create(cloneOf(source, "plain", 5, map[string]string{"encrypted": "false"}))
		w.fails(err, codes.InvalidArgument, "encrypted")
		elsewhere := cloneOf(source, "elsewhere", 5, nil)
		elsewhere.AccessibilityRequirements = inZones(zoneB)
		_, err = w.create(elsewhere)
		w.fails(err, codes.ResourceExhausted, "ZoneMismatch", zoneA)

		clone := w.sim.Volume(w.mustCreate(cloneOf(source, "clone", 6, nil)))
		equal(w, "clone", fmt.Sprint(clone.SourceVolumeID, clone.Type, clone.GiB, clone.Encrypted), fmt.Sprint(source, "gp3", 6, true))
		w.sim.UpdateVolume(source, func(v *ec2sim.Volume) { v.State = ec2sim.Deleted })
		equal(w, "a retry once the source is gone", w.mustCreate(cloneOf(source, "clone", 6, nil)), clone.ID)
	})
}

func TestDeleteWaitsForADetach(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.oldVolume()
		w.ok(w.publish(w.ctx(), id, w.a))
		time.Sleep(time.Minute)
		w.fails(w.delete(w.ctx(), id), codes.FailedPrecondition, w.a)
		w.fails(w.delete(w.within(time.Second), id), codes.FailedPrecondition, w.a)

		w.byHand("DetachVolume", map[string]string{"VolumeId": id})
		w.ok(w.delete(w.ctx(), id))
		equal(w, "deletes and detaches", [2]int{len(w.sim.Calls("DeleteVolume")), len(w.sim.Calls("DetachVolume"))}, [2]int{1, 0})
		equal(w, "deletes applied", w.applied("DeleteVolume"), 1)
	})
}

func TestDeleteOfAVolumeThatReadsDoNotShowYet(t *testing.T) {
	inWorld(t, func(w *world) {
		id := w.mustCreate(createRequest("pvc", 1, nil))
		w.sim.Update(func(s *ec2sim.Settings) { s.Staleness = ec2sim.Fixed(7 * time.Second) })
		w.ok(w.delete(w.ctx(), id))
		equal(w, "deletes applied", w.applied("DeleteVolume"), 1)
	})
}
