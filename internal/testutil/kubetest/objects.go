package kubetest

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// Namespace holds the claims and pods that this package makes.
const Namespace = "apps"

// AttacherFinalizer is external-attacher's finalizer under the default driver name.
const AttacherFinalizer = "external-attacher/ebs-csi-aws-com"

// Trial returns the driver name that the shipped manifests give a trial.
func Trial() keys.Driver {
	trial, err := keys.ParseDriver(keys.TrialDriverName)
	utilruntime.Must(err)
	return trial
}

// Size is a list of resources with this much storage.
func Size(quantity string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(quantity)}
}

// Bound returns the PersistentVolume pv-NAME and the claim NAME, of 1Gi and bound to each other.
func Bound(name string, id volume.ID) (*corev1.PersistentVolume, *corev1.PersistentVolumeClaim) {
	modes := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: name, UID: types.UID("uid-" + name)},
		Spec:       corev1.PersistentVolumeClaimSpec{AccessModes: modes, VolumeName: "pv-" + name, Resources: corev1.VolumeResourceRequirements{Requests: Size("1Gi")}},
		Status:     corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, Capacity: Size("1Gi")},
	}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: claim.Spec.VolumeName},
		Spec: corev1.PersistentVolumeSpec{
			AccessModes: modes,
			Capacity:    Size("1Gi"),
			ClaimRef:    &corev1.ObjectReference{Namespace: Namespace, Name: name, UID: claim.UID},
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(id), FSType: "ext4"},
			},
		},
	}, claim
}

// Resizing returns a change that puts a claim in the midst of a resize.
func Resizing(requested, allocated string, state corev1.ClaimResourceStatus, conditions ...corev1.PersistentVolumeClaimConditionType) func(*corev1.PersistentVolumeClaim) {
	return func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.Resources.Requests = Size(requested)
		claim.Status.AllocatedResources, claim.Status.AllocatedResourceStatuses, claim.Status.Conditions = nil, nil, nil
		if allocated != "" {
			claim.Status.AllocatedResources = Size(allocated)
		}
		if state != "" {
			claim.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: state}
		}
		for _, condition := range conditions {
			claim.Status.Conditions = append(claim.Status.Conditions, corev1.PersistentVolumeClaimCondition{Type: condition, Status: corev1.ConditionTrue})
		}
	}
}

// Attachment returns the VolumeAttachment that Kubernetes makes for a PersistentVolume and a node.
func Attachment(pv *corev1.PersistentVolume, node string) *storagev1.VolumeAttachment {
	id, _ := kube.VolumeID(keys.Driver{}, &pv.Spec)
	return &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: kube.AttachmentName(keys.Driver{}, id, node)},
		Spec: storagev1.VolumeAttachmentSpec{
			Attacher: volume.DriverName, NodeName: node, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new(pv.Name)},
		},
	}
}

// CSINode returns the CSINode of a node on which the node plugin has registered.
func CSINode(node string, instance volume.InstanceID) *storagev1.CSINode {
	return &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: node},
		Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: volume.DriverName, NodeID: string(instance)}}},
	}
}

// Pod returns a running pod that uses the claims.
func Pod(name, node string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: name},
		Spec:       corev1.PodSpec{NodeName: node},
		Status:     corev1.PodStatus{Phase: corev1.PodRunning},
	}
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
	}
	return pod
}
