package failover

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

func (f *fixture) beTrial() {
	f.config.Driver, f.api.Client.Driver = kubetest.Trial(), kubetest.Trial()
	kubetest.Edit(f.api, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv-a"}}, func(pv *corev1.PersistentVolume) { pv.Spec.CSI.Driver = keys.TrialDriverName })
	kubetest.Edit(f.api, f.attachment, func(va *storagev1.VolumeAttachment) { va.Spec.Attacher = keys.TrialDriverName })
	kubetest.Edit(f.api, f.csiNode, func(n *storagev1.CSINode) { n.Spec.Drivers[0].Name = keys.TrialDriverName })
}

func TestATrialOnlyReports(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.beTrial()
		f.api.Forbid("patch", "nodes")
		f.api.Forbid("delete", "pods")
		f.set(f.machine, volume.InstanceTerminated)
		f.start()
		f.within(long)
		f.wantEvent("Pod/a FailoverReported", "delete the pod apps/a")
	})
}

func TestATrialLeavesTheTaintOfAnotherInstall(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.beTrial()
		kubetest.Edit(f.api, f.node, func(n *corev1.Node) { n.Spec.Taints = []corev1.Taint{taintFor(f.lease.Spec.RenewTime.Time)} })
		f.start()
		f.renew()
		f.within(long)
	})
}
