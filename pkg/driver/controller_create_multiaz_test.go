package driver_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

const thirdZone = "us-east-1c"

// replicatedIn asks for a Multi-AZ volume, and prefers the first of the zones.
func replicatedIn(name string, zones ...string) *csi.CreateVolumeRequest {
	req := createRequest(name, 4, map[string]string{"configurationType": "multi-az-1"})
	req.AccessibilityRequirements = inZones(slices.Sorted(slices.Values(zones))...)
	req.AccessibilityRequirements.Preferred = inZones(zones...).GetRequisite()
	return req
}

func topologyZones(v *csi.Volume) (zones []string) {
	for _, topology := range v.GetAccessibleTopology() {
		zones = append(zones, topology.GetSegments()[keys.TopologyZone])
	}
	return zones
}

func TestCreateMultiAZ(t *testing.T) {
	inWorld(t, func(w *world) {
		// A pod can leave its zone only if its volumes share their standby zone, whatever their names and the order of the offer.
		ring := []string{zoneA, zoneB, thirdZone}
		for i := range 12 {
			active, standby, other := ring[i%3], ring[(i+1)%3], ring[(i+2)%3]
			offer := [][]string{{active, standby, other}, {active, other, standby}}[i%2]
			reply, err := w.CreateVolume(w.ctx(), replicatedIn(fmt.Sprint("pvc-", i), offer...))
			w.ok(err)
			v := w.sim.Volume(reply.GetVolume().GetVolumeId())
			equal(w, "topology", fmt.Sprint(topologyZones(reply.GetVolume())), fmt.Sprint([]string{active, standby}))
			equal(w, "zones", [2]string{v.Zone, v.StandbyZone}, [2]string{active, standby})
		}

		byID := replicatedIn("by id")
		for _, zone := range w.sim.Zones()[:2] {
			byID.AccessibilityRequirements.Requisite = append(byID.AccessibilityRequirements.Requisite, &csi.Topology{Segments: map[string]string{keys.TopologyZoneID: zone.ID}})
		}
		equal(w, "standby by zone id", w.sim.Volume(w.mustCreate(byID)).StandbyZone, zoneB)
		equal(w, "a standby with no topology", w.sim.Volume(w.mustCreate(replicatedIn("anywhere"))).StandbyZone != "", true)

		for _, zones := range [][]string{{zoneA}, {zoneA, "us-east-1-bos-1a"}} {
			_, err := w.create(replicatedIn("lonely", zones...))
			w.fails(err, codes.FailedPrecondition, "needs two availability zones", "only "+zoneA)
		}
		_, err := w.create(createRequest("pvc-0", 4, nil))
		w.fails(err, codes.AlreadyExists, "configurationType")
	})
}

func TestMultiAZRetryFindsTheSameVolume(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		for i, retry := range [][]string{{zoneA, thirdZone, zoneB}, {zoneB, zoneA, thirdZone}, {thirdZone, zoneB, zoneA}, {zoneA}} {
			for _, restart := range []bool{false, true} {
				name, before := fmt.Sprint("pvc-", i, restart), len(w.sim.Volumes())
				time.Sleep(time.Minute)
				_, _ = w.CreateVolume(w.cutAfter(time.Second), replicatedIn(name, zoneA, zoneB, thirdZone))
				equal(w, "volumes after the first try", len(w.sim.Volumes()), before+1)
				if restart {
					w.restart()
				}
				equal(w, "active zone", w.sim.Volume(w.mustCreate(replicatedIn(name, retry...))).Zone, zoneA)
				equal(w, "volumes", len(w.sim.Volumes()), before+1)
			}
		}
	})
}

func TestMultiAZMovesOnFromAFullStandbyZone(t *testing.T) {
	inWorld(t, func(w *world) {
		for full, want := range map[string]string{zoneB: thirdZone, thirdZone: zoneB} {
			w.sim.Update(func(s *ec2sim.Settings) { s.FullZones = map[string]bool{full: true} })
			for i := range 4 {
				req := replicatedIn(fmt.Sprint(full, i), zoneA, zoneB, thirdZone)
				_, _ = w.create(req)
				equal(w, "standby", w.sim.Volume(w.mustCreate(req)).StandbyZone, want)
			}
		}
	})
}

func TestMultiAZWithASource(t *testing.T) {
	inWorld(t, func(w *world) {
		source := w.mustCreate(replicatedIn("source", zoneA, zoneB))
		w.ok(w.expand(w.ctx(), source, 5))
		snapshot, err := w.CreateSnapshot(w.ctx(), &csi.CreateSnapshotRequest{Name: "snapshot", SourceVolumeId: source})
		w.ok(err)
		time.Sleep(time.Hour)
		restore := replicatedIn("restored", zoneB, thirdZone)
		restore.CapacityRange.RequiredBytes = 5 * volume.GiB
		restore.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: snapshot.GetSnapshot().GetSnapshotId()},
		}}
		restored := w.sim.Volume(w.mustCreate(restore))
		equal(w, "restored", [3]string{restored.Zone, restored.StandbyZone, restored.SnapshotID}, [3]string{zoneB, thirdZone, snapshot.GetSnapshot().GetSnapshotId()})

		_, err = w.create(cloneOf(source, "replicated clone", 5, restore.GetParameters()))
		w.fails(err, codes.InvalidArgument, "cannot make a clone Multi-AZ", "snapshot")
		clone, err := w.CreateVolume(w.ctx(), cloneOf(source, "plain clone", 5, nil))
		w.ok(err)
		equal(w, "a plain clone's topology", fmt.Sprint(topologyZones(clone.GetVolume())), "["+zoneA+"]")
	})
}

func TestAMultiAZVolumeMadeByHandWorksAsAStaticVolume(t *testing.T) {
	inWorld(t, func(w *world) {
		id, _ := w.twoZones()
		w.ok(w.expand(w.ctx(), id, 4))
		v := w.sim.Volume(id)
		equal(w, "the volume", fmt.Sprint(v.GiB, v.Zone, v.StandbyZone), fmt.Sprint(4, zoneA, zoneB))

		reply, err := w.CreateSnapshot(w.ctx(), &csi.CreateSnapshotRequest{Name: "snapshot", SourceVolumeId: id})
		w.ok(err)
		time.Sleep(time.Hour)
		snapshot := reply.GetSnapshot().GetSnapshotId()
		for standby, req := range map[string]*csi.CreateVolumeRequest{"": createRequest("plain", 4, nil), thirdZone: replicatedIn("replicated", zoneB, thirdZone)} {
			req.VolumeContentSource = restoreOf(snapshot, "", 0, nil).GetVolumeContentSource()
			restored := w.sim.Volume(w.mustCreate(req))
			equal(w, req.GetName(), [2]string{restored.SnapshotID, restored.StandbyZone}, [2]string{snapshot, standby})
		}
	})
}
