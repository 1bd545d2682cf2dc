package attacher

import (
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

// zonalWorld is a world whose volume is Multi-AZ. Each zone has a node of the zone's name.
type zonalWorld struct {
	*world
	pv                     *corev1.PersistentVolume
	active, standby, third string
}

func inZones(t *testing.T, readiness ec2sim.State, test func(*testing.T, *zonalWorld)) {
	inWorld(t, func(t *testing.T, base *world) {
		zones := base.sim.Zones()
		w := &zonalWorld{world: base, active: zones[0].Name, standby: zones[1].Name, third: zones[2].Name}
		for _, zone := range []string{w.active, w.standby, w.third} {
			id := w.sim.AddInstance(ec2sim.Instance{Zone: zone}).ID
			w.Put(kubetest.CSINode(zone, volume.InstanceID(id)))
			w.Put(&corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: zone}, Spec: corev1.NodeSpec{ProviderID: "aws:///" + zone + "/" + id},
				Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
			})
		}
		w.volume = w.sim.AddVolume(ec2sim.Volume{Zone: w.active, StandbyZone: w.standby, Readiness: readiness}).ID
		w.pv, w.claim = kubetest.Bound("multi", volume.ID(w.volume))
		w.Put(w.pv)
		w.Put(w.claim)
		test(t, w)
	})
}

func (w *zonalWorld) askFor(node string) {
	w.va = kubetest.Attachment(w.pv, node)
	w.Put(w.va)
}

func (w *zonalWorld) untilClaimHas(reason string) {
	w.t.Helper()
	w.until("the Event "+reason, func() bool {
		return slices.ContainsFunc(w.Events(), func(e string) bool { return strings.HasPrefix(e, "PersistentVolumeClaim/multi "+reason+":") })
	})
}

func (w *zonalWorld) wantActive(zone string, failovers int) {
	w.t.Helper()
	if got, n := w.sim.Volume(w.volume).Zone, len(w.sim.Failovers(w.volume)); got != zone || n != failovers {
		w.t.Fatalf("active in %s after %d failovers, want %s after %d", got, n, zone, failovers)
	}
}

func TestAVolumeLeavesALostZoneOnlyAfterTheTaint(t *testing.T) {
	inZones(t, "", func(t *testing.T, w *zonalWorld) {
		w.askFor(w.active)
		w.until("attached", w.attached)
		defer w.sim.CutOff(w.active)()
		w.Delete(w.va)
		kubetest.Pass(10 * time.Minute)
		if w.detached() {
			t.Fatal("the VolumeAttachment went while its instance could write")
		}
		w.wantActive(w.active, 0)

		kubetest.Edit(w.API, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: w.active}}, func(n *corev1.Node) {
			n.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Value: "nodeshutdown", Effect: corev1.TaintEffectNoExecute}}
		})
		if took := w.until("detached", w.detached); took > 30*time.Second {
			t.Errorf("the detach went on for %v after the taint", took)
		}
		w.askFor(w.standby)
		w.until("attached in the other zone", w.attached)
		kubetest.Pass(5 * time.Minute)
		w.wantActive(w.standby, 1)
	})
}

func TestDriftRepairFailsBack(t *testing.T) {
	inZones(t, "", func(t *testing.T, w *zonalWorld) {
		w.askFor(w.active)
		w.until("attached", w.attached)
		if err := w.sim.FailOver(w.volume); err != nil {
			t.Fatal(err)
		}
		kubetest.Pass(5 * time.Minute)
		w.untilClaimHas("FailingBack")
		w.until("attached again", w.attached)
		w.wantActive(w.active, 2)
	})
}

func TestTheClaimSaysWhyAVolumeCannotFollowItsPod(t *testing.T) {
	inZones(t, ec2sim.NotReady, func(_ *testing.T, w *zonalWorld) {
		w.askFor(w.third)
		w.untilClaimHas("ZoneMismatch")
		w.Delete(w.va)
		w.until("detached", w.detached)
		w.askFor(w.standby)
		w.untilClaimHas("StandbyNotReady")
		w.wantActive(w.active, 0)
	})
}
