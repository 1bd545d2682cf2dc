package expand

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

func TestRecheck(t *testing.T) {
	const inProgress = corev1.PersistentVolumeClaimModifyVolumeInProgress
	mutation, _ := volume.ParseMutation(map[string]string{"type": "io2"})
	var (
		newClass, twoGiB = mutation.Change(), volume.Change{SizeGiB: 2}
		figures          = map[string]string{"iops": "9000", "csi.storage.k8s.io/provisioner-secret-name": "x"}

		growing     = kubetest.Resizing("2Gi", "2Gi", inController)
		hasFast     = func(c *corev1.PersistentVolumeClaim) { c.Status.CurrentVolumeAttributesClassName = new("fast") }
		ofClass     = func(c *corev1.PersistentVolumeClaim) { c.Spec.StorageClassName = new("figures") }
		provisioned = func(c *corev1.PersistentVolumeClaim) {
			c.Annotations = map[string]string{"volume.kubernetes.io/storage-provisioner": volume.DriverName}
		}
	)
	for name, c := range map[string]struct {
		claim        []edit
		change, want volume.Change
		refused      volume.Kind
	}{
		"a class":                         {claim: []edit{naming("fast"), modifying("fast", inProgress)}, change: newClass},
		"a withdrawn class":               {claim: []edit{growing, modifying("fast", inProgress)}, change: newClass, refused: volume.Invalid},
		"a replaced class":                {claim: []edit{naming("slow"), modifying("fast", inProgress)}, change: newClass, refused: volume.Invalid},
		"a size beside a withdrawn class": {claim: []edit{growing, modifying("fast", inProgress)}, change: twoGiB},
		"a withdrawn size":                {claim: []edit{kubetest.Resizing("2Gi", "3Gi", inController)}, change: volume.Change{SizeGiB: 3}, refused: volume.OutOfRange},
		"a size lowered within its GiB":   {claim: []edit{kubetest.Resizing("1500Mi", "2Gi", inController)}, change: twoGiB},
		"a class beside a withdrawn size": {claim: []edit{kubetest.Resizing("2Gi", "3Gi", inController), naming("fast"), modifying("fast", inProgress)}, change: newClass},

		"the StorageClass's figures":     {claim: []edit{growing, ofClass, provisioned}, change: twoGiB, want: volume.CatchUp(map[string]string{"iops": "9000"}, nil)},
		"the attributes class's figures": {claim: []edit{growing, ofClass, provisioned, hasFast}, change: twoGiB, want: volume.CatchUp(map[string]string{"iops": "6000"}, nil)},
		"a volume made by hand":          {claim: []edit{growing, ofClass}, change: twoGiB},
		"a StorageClass that is gone":    {claim: []edit{growing, provisioned, func(c *corev1.PersistentVolumeClaim) { c.Spec.StorageClassName = new("gone") }}, change: twoGiB},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.start(r.pv, r.claim, class("fast", volume.DriverName), &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "figures"}, Parameters: figures})
				r.Lag("persistentvolumeclaims")
				r.edit(c.claim...)
				got, err := r.controller.Recheck(t.Context(), vol, c.change)
				if withdrawn := volume.ReasonOf(err) == ChangeWithdrawn; got != c.want || volume.KindOf(err) != c.refused || withdrawn != (err != nil) {
					t.Errorf("got %+v, %v", got, err)
				}
			})
		})
	}
}

func TestASizeThatIsWithdrawnWhileTheClassIsReadIsRefused(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.start(r.pv, r.claim, class("fast", volume.DriverName))
		r.edit(kubetest.Resizing("9Gi", "9Gi", inController), func(c *corev1.PersistentVolumeClaim) { c.Status.CurrentVolumeAttributesClassName = new("fast") })
		classIsRead := false
		r.PrependReactor("get", "volumeattributesclasses", func(clienttesting.Action) (bool, runtime.Object, error) {
			classIsRead = true
			return false, nil, nil
		})
		lowered := r.claim.DeepCopy()
		kubetest.Resizing("2Gi", "9Gi", inController)(lowered)
		r.PrependReactor("get", "persistentvolumeclaims", func(clienttesting.Action) (bool, runtime.Object, error) { return classIsRead, lowered, nil })
		if _, err := r.controller.Recheck(t.Context(), vol, volume.Change{SizeGiB: 9}); volume.ReasonOf(err) != ChangeWithdrawn {
			t.Errorf("got %v", err)
		}
	})
}
