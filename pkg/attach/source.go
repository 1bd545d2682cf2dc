package attach

import (
	"context"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/accessmodes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/csi-translation-lib/plugins"
	"k8s.io/klog/v2"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

const volumeUnknown volume.Reason = "PersistentVolumeMissing"

// sourceOf returns the attachment's PersistentVolume, which is nil for an inline volume, and the volume in CSI's terms.
func (r *reconciler) sourceOf(ctx context.Context, va *storagev1.VolumeAttachment) (pv *corev1.PersistentVolume, source *corev1.PersistentVolumeSpec, err error) {
	source = va.Spec.Source.InlineVolumeSpec
	if name := va.Spec.Source.PersistentVolumeName; name != nil {
		pv, err = kube.Get(ctx, r.Inventory.Client.Volumes, *name)
		switch {
		case apierrors.IsNotFound(err):
			return nil, nil, volume.Blocked.Because(volumeUnknown, "the PersistentVolume %s does not exist, and only it names the EBS volume. "+
				"The work goes on once it is created again", *name)
		case err != nil:
			return nil, nil, fmt.Errorf("reading the PersistentVolume %s: %w", *name, err)
		}
		source = &pv.Spec
		if source.AWSElasticBlockStore != nil && !r.Inventory.Driver().IsTrial() {
			translated, err := plugins.NewAWSElasticBlockStoreCSITranslator().TranslateInTreePVToCSI(klog.FromContext(ctx), pv.DeepCopy())
			if err != nil {
				return nil, nil, volume.Invalid.Errorf("reading the in-tree PersistentVolume %s: %w", *name, err)
			}
			source = &translated.Spec
		}
	}
	if source == nil || source.CSI == nil || source.CSI.Driver != r.Inventory.Driver().String() {
		return nil, nil, volume.Invalid.Errorf("the VolumeAttachment's source is not a volume of %s", r.Inventory.Driver())
	}
	return pv, source, nil
}

// publishRequest never asks for read-only, which EBS cannot attach, and passes no secret, since Publish uses none.
func publishRequest(source *corev1.PersistentVolumeSpec) (*csi.ControllerPublishVolumeRequest, error) {
	mode, err := accessmodes.ToCSIAccessMode(source.AccessModes, false)
	if err != nil {
		return nil, volume.Invalid.Errorf("the volume's accessModes: %w", err)
	}
	capability := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode}}
	if source.VolumeMode != nil && *source.VolumeMode == corev1.PersistentVolumeBlock {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	} else {
		capability.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: source.CSI.FSType, MountFlags: source.MountOptions}}
	}
	return &csi.ControllerPublishVolumeRequest{VolumeId: source.CSI.VolumeHandle, VolumeCapability: capability, VolumeContext: source.CSI.VolumeAttributes}, nil
}

// instanceOf returns the instance that is registered as the node, or "".
func (r *reconciler) instanceOf(ctx context.Context, node string) (volume.InstanceID, error) {
	csiNode, err := kube.Get(ctx, r.Inventory.Client.CSINodes, node)
	switch {
	case apierrors.IsNotFound(err):
		return "", nil
	case err != nil:
		return "", fmt.Errorf("reading the CSINode %s: %w", node, err)
	}
	return r.Inventory.CSINodeOf(csiNode).Instance, nil
}

func (r *reconciler) addFinalizer(object kube.Object) {
	if ours, all := r.Inventory.Driver().AttacherFinalizer(), object.GetFinalizers(); !slices.Contains(all, ours) {
		object.SetFinalizers(append(all, ours))
	}
}

func (r *reconciler) removeFinalizer(object kube.Object) {
	ours := r.Inventory.Driver().AttacherFinalizer()
	object.SetFinalizers(slices.DeleteFunc(object.GetFinalizers(), func(f string) bool { return f == ours }))
}
