package kube

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// VolumeID returns the volume that a PersistentVolume names, if it is one of the driver's.
// Kubernetes hands in-tree EBS volumes to keys.DriverName, so they are never a trial's.
func VolumeID(driver keys.Driver, spec *corev1.PersistentVolumeSpec) (volume.ID, bool) {
	switch {
	case spec.CSI != nil && spec.CSI.Driver == driver.String():
		return HandleID[volume.ID](spec.CSI.VolumeHandle), true
	case spec.AWSElasticBlockStore != nil && !driver.IsTrial():
		return HandleID[volume.ID](spec.AWSElasticBlockStore.VolumeID), true
	}
	return "", false
}

// HandleID reads the id of a volume or snapshot: in any letter case, with stray spaces, or in the in-tree form aws://ZONE/ID.
func HandleID[ID ~string](handle string) ID {
	handle = keys.CleanID[string](handle)
	if strings.HasPrefix(handle, "aws://") {
		handle = path.Base(handle)
	}
	return ID(handle)
}

// ProvisionerOf returns the provisioner that Kubernetes has asked for a claim's volume, or "".
func ProvisionerOf(claim *corev1.PersistentVolumeClaim) string {
	return claim.Annotations["volume.kubernetes.io/storage-provisioner"]
}

// ProvisionedBy returns the provisioner that made a PersistentVolume, or "" for one that was written by hand.
func ProvisionedBy(pv *corev1.PersistentVolume) string {
	return pv.Annotations["pv.kubernetes.io/provisioned-by"]
}

// NodeDriver returns what kubelet has recorded of the driver on a node, or nil.
func NodeDriver(driver keys.Driver, node *storagev1.CSINode) *storagev1.CSINodeDriver {
	for i, registered := range node.Spec.Drivers {
		if registered.Name == driver.String() {
			return &node.Spec.Drivers[i]
		}
	}
	return nil
}

// AttachmentName is the name that Kubernetes gives the VolumeAttachment of a volume and a node.
func AttachmentName(driver keys.Driver, id volume.ID, node string) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(string(id)+driver.String()+node)))
}

// NodeIDAnnotation is where an attacher records, on a VolumeAttachment, the instance that it last tried to attach to.
const NodeIDAnnotation = "csi.alpha.kubernetes.io/node-id"

// AttachmentTarget is what a VolumeAttachment attaches, and where.
type AttachmentTarget struct {
	// Instance is the one that an attach was last tried on.
	Instance volume.InstanceID
	// One of VolumeName, which names a PersistentVolume, and Inline is set.
	VolumeName string
	Inline     volume.ID
}

// TargetOf returns the target of a VolumeAttachment, or the zero value for another driver's.
func TargetOf(driver keys.Driver, va *storagev1.VolumeAttachment) (target AttachmentTarget) {
	if va.Spec.Attacher != driver.String() {
		return target
	}
	target.Instance = volume.InstanceID(va.Annotations[NodeIDAnnotation])
	switch source := va.Spec.Source; {
	case source.PersistentVolumeName != nil:
		target.VolumeName = *source.PersistentVolumeName
	case source.InlineVolumeSpec != nil:
		target.Inline, _ = VolumeID(driver, source.InlineVolumeSpec)
	}
	return target
}

// ErrNoClaim says that no claim is bound to a volume.
var ErrNoClaim = errors.New("the volume has no claim")

// Binds reports whether the claim is the one that the PersistentVolume is bound to, and not another of the same name.
func Binds(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	ref := pv.Spec.ClaimRef
	return ref != nil && ref.Namespace == claim.Namespace && ref.Name == claim.Name && (ref.UID == "" || ref.UID == claim.UID)
}

// AttachedVolume finds the PersistentVolume of a volume that is attached to the node, by gets alone.
// It returns ErrNoClaim if there is none.
func (c *Client) AttachedVolume(ctx context.Context, id volume.ID, node string) (*corev1.PersistentVolume, error) {
	attachment, err := Get(ctx, c.Attachments, AttachmentName(c.Driver, id, node))
	if err != nil {
		return nil, noClaim(err)
	}
	name := attachment.Spec.Source.PersistentVolumeName
	if name == nil {
		return nil, ErrNoClaim
	}
	pv, err := Get(ctx, c.Volumes, *name)
	if err != nil {
		return nil, noClaim(err)
	}
	return pv, nil
}

// ClaimOf reads the claim that is bound to a PersistentVolume. It returns ErrNoClaim if there is none.
func (c *Client) ClaimOf(ctx context.Context, pv *corev1.PersistentVolume) (*corev1.PersistentVolumeClaim, error) {
	ref := pv.Spec.ClaimRef
	if ref == nil {
		return nil, ErrNoClaim
	}
	claim, err := Get(ctx, c.Claims(ref.Namespace), ref.Name)
	switch {
	case err != nil:
		return nil, noClaim(err)
	case !Binds(pv, claim):
		return nil, ErrNoClaim
	}
	return claim, nil
}

func noClaim(err error) error {
	if apierrors.IsNotFound(err) {
		return ErrNoClaim
	}
	return err
}
