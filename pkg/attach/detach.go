package attach

import (
	"context"
	"fmt"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

func (r *reconciler) detach(ctx context.Context, name string) error {
	return r.sync(ctx, name, detaching, r.unpublish)
}

// unpublish runs whatever the status says: an attach that was never reported may still have happened.
func (r *reconciler) unpublish(ctx context.Context, op *operation) error {
	_, source, err := r.sourceOf(ctx, op.va)
	if err != nil {
		return err
	}
	current, err := r.instanceOf(ctx, op.va.Spec.NodeName)
	if err != nil {
		return err
	}
	// They differ when a new instance has taken the node's name, and the volume may be on either.
	instances := slices.Compact([]volume.InstanceID{current, op.summary().Instance})
	if instances = slices.DeleteFunc(instances, func(i volume.InstanceID) bool { return i == "" }); len(instances) == 0 {
		return volume.Blocked.Because(volume.NodeNotRegistered, "neither the CSINode %s nor the annotation %s names the instance to detach from. "+
			"Set that annotation on the VolumeAttachment to the instance's id", op.va.Spec.NodeName, inventory.NodeIDAnnotation)
	}
	for _, instance := range instances {
		if err := r.unpublishFrom(ctx, op, source.CSI.VolumeHandle, instance); err != nil {
			return err
		}
	}

	// Remove the finalizer first, which normally deletes the object. If the status came first, Kubernetes would
	// take it for the end of the detach, and could ask for the next attach while the object's name is still taken.
	va, err := kube.Get(ctx, r.Inventory.Client.Attachments, op.va.Name)
	if err != nil || va.UID != op.va.UID {
		return kube.IgnoreNotFound(err)
	}
	if op.va, err = kube.Patch(ctx, r.Inventory.Client.Attachments, va, func(va *storagev1.VolumeAttachment) { r.removeFinalizer(va) }); err != nil {
		op.va = va
		return fmt.Errorf("removing the finalizer of the VolumeAttachment: %w", err)
	}
	if len(op.va.Finalizers) == 0 {
		return nil
	}
	return op.setStatus(ctx, func(s *storagev1.VolumeAttachmentStatus) {
		s.Attached, s.AttachmentMetadata, s.DetachError = false, nil, nil
	})
}

func (r *reconciler) unpublishFrom(ctx context.Context, op *operation, handle string, instance volume.InstanceID) error {
	// If the instance has rejoined under another node name and has the volume there, it must keep it.
	for other := range r.Inventory.AttachmentsOf(op.summary().VolumeName) {
		if other.Name != op.va.Name && other.Instance == instance && !other.Deleting {
			return nil
		}
	}
	err := op.call(ctx, instance, func(ctx context.Context) error {
		_, err := r.Publisher.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{VolumeId: handle, NodeId: string(instance)})
		return err
	})
	if err == nil {
		r.Log.Info("detached", "volume", handle, "instance", instance, "attachment", op.va.Name)
	}
	return err
}

// finalizerMayGo reports whether the volume's finalizer should go once it has no attachments.
func finalizerMayGo(v inventory.Volume) bool { return v.HasFinalizer && (v.Deleting || v.Unmigrated) }

// removeVolumeFinalizer lets a PersistentVolume go. The lock keeps an attach from relying on the finalizer meanwhile.
func (r *reconciler) removeVolumeFinalizer(ctx context.Context, name string) error {
	unlock, err := r.volumeLocks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	for range r.Inventory.AttachmentsOf(name) {
		return nil
	}
	pv, err := kube.Get(ctx, r.Inventory.Client.Volumes, name)
	if err == nil && finalizerMayGo(r.Inventory.VolumeOf(pv)) {
		_, err = kube.Patch(ctx, r.Inventory.Client.Volumes, pv, func(pv *corev1.PersistentVolume) { r.removeFinalizer(pv) })
	}
	return kube.IgnoreNotFound(err)
}
