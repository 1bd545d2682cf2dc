package inventory

import (
	"slices"
	"unique"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kube/resizestatus"
	"github.com/cleat/cleat/pkg/volume"
)

// NodeIDAnnotation is the annotation that external-attacher writes, and so Cleat too.
const NodeIDAnnotation = kube.NodeIDAnnotation

// Volume summarises a PersistentVolume. Of another driver's it has only the Meta.
type Volume struct {
	Meta
	ID    volume.ID
	Claim volume.Claim
	// HasFinalizer is set while it has the attacher's finalizer.
	HasFinalizer bool
	// Unmigrated is set for an in-tree volume that Kubernetes has not marked as handed to this driver.
	Unmigrated bool
	// ShowsHold is set while it has hold.UntilAnnotation.
	ShowsHold bool
	// ClassHold is its hold.CopyAnnotation.
	Class, ClassHold string
	// Reclaimable is set while Kubernetes wants the volume deleted. It has only what package hold reads.
	Reclaimable *corev1.PersistentVolume
}

// VolumeOf summarises a PersistentVolume.
func (inv *Inventory) VolumeOf(pv *corev1.PersistentVolume) Volume {
	v := Volume{Meta: metaOf(pv)}
	var ours bool
	if v.ID, ours = kube.VolumeID(inv.Driver(), &pv.Spec); !ours {
		return v
	}
	if ref := pv.Spec.ClaimRef; ref != nil {
		v.Claim = volume.Claim{Namespace: intern(ref.Namespace), Name: ref.Name}
	}
	v.HasFinalizer = slices.Contains(pv.Finalizers, inv.Driver().AttacherFinalizer())
	v.Unmigrated = pv.Spec.CSI == nil && pv.Annotations["pv.kubernetes.io/migrated-to"] != volume.DriverName
	v.Class, v.ClassHold = intern(hold.ClassName(pv)), intern(pv.Annotations[hold.CopyAnnotation])
	_, v.ShowsHold = pv.Annotations[hold.UntilAnnotation]
	if hold.Reclaimable(pv) {
		v.Reclaimable = hold.Trim(pv)
	}
	return v
}

// intern lets the summaries share a string that many objects have. The table is weak, so a
// garbage collection empties it, and there is then one copy for each collection.
func intern(s string) string { return unique.Make(s).Value() }

// Claim summarises a PersistentVolumeClaim of any driver.
type Claim struct {
	Meta
	LabelsAndAnnotations
	VolumeName string
	Class      string
	Block      bool
	Resize     resizestatus.Progress
}

func (inv *Inventory) claimOf(claim *corev1.PersistentVolumeClaim) Claim {
	return Claim{
		Meta: metaOf(claim), LabelsAndAnnotations: inv.keptOf(claim), VolumeName: claim.Spec.VolumeName, Resize: resizestatus.ProgressOf(claim),
		Class: intern(ptr.Deref(claim.Spec.StorageClassName, "")), Block: ptr.Deref(claim.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock,
	}
}

// Pod summarises a pod that has claims. Other pods are not kept.
type Pod struct {
	Meta
	Node   string
	Claims []string
	// Finished is set once all its containers have ended for good.
	Finished bool
}

func podOf(pod *corev1.Pod) Pod {
	return Pod{Meta: metaOf(pod), Node: pod.Spec.NodeName, Claims: kube.ClaimsOf(pod), Finished: kube.Finished(pod)}
}

// Attachment summarises a VolumeAttachment. Of another driver's it has only the Meta.
type Attachment struct {
	Meta
	Ours     bool
	Attached bool
	// HasFinalizer is set while it has the attacher's finalizer.
	HasFinalizer bool
	Node         string
	// Instance is the one that an attach was last tried on.
	Instance volume.InstanceID
	// One of VolumeName, which names a PersistentVolume, and Inline is set.
	VolumeName string
	Inline     volume.ID
}

// AttachmentOf summarises a VolumeAttachment.
func (inv *Inventory) AttachmentOf(va *storagev1.VolumeAttachment) Attachment {
	a := Attachment{Meta: metaOf(va), Ours: va.Spec.Attacher == inv.Driver().String()}
	if !a.Ours {
		return a
	}
	a.Attached, a.HasFinalizer = va.Status.Attached, slices.Contains(va.Finalizers, inv.Driver().AttacherFinalizer())
	target := kube.TargetOf(inv.Driver(), va)
	a.Node, a.Instance, a.VolumeName, a.Inline = va.Spec.NodeName, target.Instance, target.VolumeName, target.Inline
	return a
}

// CSINode summarises a CSINode.
type CSINode struct {
	Meta
	// Instance is empty while the node plugin is not registered.
	Instance volume.InstanceID
}

// CSINodeOf summarises a CSINode.
func (inv *Inventory) CSINodeOf(node *storagev1.CSINode) CSINode {
	n := CSINode{Meta: metaOf(node)}
	if driver := kube.NodeDriver(inv.Driver(), node); driver != nil {
		n.Instance = volume.InstanceID(driver.NodeID)
	}
	return n
}
