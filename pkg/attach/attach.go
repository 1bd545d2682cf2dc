package attach

import (
	"context"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

func (r *reconciler) attach(ctx context.Context, name string) error {
	// Register before reading the object, so that a deletion either shows in the read or cancels the attach.
	ctx, done := r.cancellable(ctx, name)
	defer done()
	err := r.sync(ctx, name, attaching, r.publish)
	if ctx.Err() != nil {
		return nil // The detach, or the next leader, takes over.
	}
	return err
}

// publish calls EC2 last, so that a detach can undo it from any point. The PersistentVolume's finalizer keeps
// the volume id, the VolumeAttachment's finalizer ensures a detach, and its annotation names the instance.
func (r *reconciler) publish(ctx context.Context, op *operation) error {
	if !op.summary().HasFinalizer {
		// Every attacher adds the finalizer before it calls EC2.
		r.takeover.markUntouched(op.va.UID)
	}
	instance, err := r.instanceOf(ctx, op.va.Spec.NodeName)
	if err != nil {
		return err
	}
	if instance == "" {
		return volume.Blocked.Because(volume.NodeNotRegistered, "the CSINode %s does not list %s, so its instance is not known. "+
			"The attach goes on once the node plugin runs there", op.va.Spec.NodeName, r.Inventory.Driver())
	}
	request, err := r.addVolumeFinalizer(ctx, op.va)
	if err != nil {
		return err
	}
	request.NodeId = string(instance)

	// A new instance has taken the node's name. An earlier try may have reached the old one, whose id is about to be overwritten.
	if earlier := op.summary().Instance; earlier != "" && earlier != instance {
		if err := r.unpublishFrom(ctx, op, request.VolumeId, earlier); err != nil {
			return err
		}
	}
	if err := r.addAttachmentFinalizer(ctx, op, instance); err != nil {
		return err
	}

	var response *csi.ControllerPublishVolumeResponse
	if err := op.call(ctx, instance, func(ctx context.Context) (err error) {
		response, err = r.Publisher.ControllerPublishVolume(ctx, request)
		return err
	}); err != nil {
		return err
	}
	// A publish succeeds only once a former leader's requests have ended.
	r.takeover.markUntouched(op.va.UID)
	r.Log.Info("attached", "volume", request.VolumeId, "instance", instance, "attachment", op.va.Name)
	return op.setStatus(ctx, func(s *storagev1.VolumeAttachmentStatus) {
		s.Attached, s.AttachmentMetadata, s.AttachError = true, response.GetPublishContext(), nil
	})
}

// addVolumeFinalizer puts the finalizer on the attachment's PersistentVolume, if it has one, and returns what to publish.
func (r *reconciler) addVolumeFinalizer(ctx context.Context, va *storagev1.VolumeAttachment) (*csi.ControllerPublishVolumeRequest, error) {
	unlock, err := r.volumeLocks.Lock(ctx, r.Inventory.AttachmentOf(va).VolumeName)
	if err != nil {
		return nil, err
	}
	defer unlock()
	pv, source, err := r.sourceOf(ctx, va)
	if err != nil {
		return nil, err
	}
	request, err := publishRequest(source)
	switch {
	case err != nil || pv == nil:
		return request, err
	case pv.DeletionTimestamp != nil:
		return nil, volume.Blocked.Errorf("the PersistentVolume %s is being deleted, so it is not attached again", pv.Name)
	case r.Inventory.VolumeOf(pv).HasFinalizer:
		return request, nil
	}
	if _, err := kube.Patch(ctx, r.Inventory.Client.Volumes, pv, func(pv *corev1.PersistentVolume) { r.addFinalizer(pv) }); err != nil {
		return nil, fmt.Errorf("adding a finalizer to the PersistentVolume %s: %w", pv.Name, err)
	}
	return request, nil
}

func (r *reconciler) addAttachmentFinalizer(ctx context.Context, op *operation, instance volume.InstanceID) error {
	if a := op.summary(); a.HasFinalizer && a.Instance == instance {
		return nil
	}
	patched, err := kube.Patch(ctx, r.Inventory.Client.Attachments, op.va, func(va *storagev1.VolumeAttachment) {
		r.addFinalizer(va)
		metav1.SetMetaDataAnnotation(&va.ObjectMeta, inventory.NodeIDAnnotation, string(instance))
	})
	if err != nil {
		return fmt.Errorf("adding a finalizer to the VolumeAttachment: %w", err)
	}
	op.va = patched
	return nil
}
