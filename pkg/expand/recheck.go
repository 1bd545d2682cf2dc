package expand

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/resizestatus"
	"github.com/cleat/cleat/pkg/volume"
)

// ChangeWithdrawn is the reason for a call that is refused because its claim no longer asks for it.
const ChangeWithdrawn volume.Reason = "ChangeWithdrawn"

// Recheck holds a change that is about to be sent against the volume's claim. It refuses one that the claim has withdrawn, which
// the resizer goes on asking for after most errors and after its own restart. For a claim that grows, it returns its volume.CatchUp.
// Any replica may call it.
func (c *Controller) Recheck(ctx context.Context, id volume.ID, change volume.Change) (volume.Change, error) {
	inv := c.config.Inventory
	err := inv.Wait(ctx)
	var claim *corev1.PersistentVolumeClaim
	if err == nil {
		claim, err = boundClaim(ctx, inv, id)
	}
	var more volume.Change
	if claim != nil && grows(claim) {
		// Growth cannot be undone and the classes may take a while to read, so the claim is read last.
		if more, err = c.catchUpOf(ctx, claim); err == nil {
			claim, err = boundClaim(ctx, inv, id)
		}
	}
	if err != nil {
		return volume.Change{}, volume.Unavailable.Errorf("reading the claim of %s, to send only what it still asks for: %w", id, err)
	}
	if claim != nil {
		if err := checkWanted(claim, change); err != nil {
			return volume.Change{}, err
		}
	}
	return more, nil
}

// checkWanted gives the codes after which the resizer marks a request infeasible, and moves on to the claim's present one.
func checkWanted(claim *corev1.PersistentVolumeClaim, change volume.Change) error {
	named, status := ptr.Deref(claim.Spec.VolumeAttributesClassName, ""), claim.Status.ModifyVolumeStatus
	if !change.OnlyGrows() && status != nil && status.TargetVolumeAttributesClassName != named {
		return volume.Invalid.Because(ChangeWithdrawn, "the claim no longer names the VolumeAttributesClass %s, so it is not applied", status.TargetVolumeAttributesClassName)
	}
	p := resizestatus.ProgressOf(claim)
	if p.Allocated > p.Requested && int64(change.SizeGiB-1)*volume.GiB >= p.Requested {
		return volume.OutOfRange.Because(ChangeWithdrawn, "the claim now asks for %s, so the volume does not grow to %d GiB", claim.Spec.Resources.Requests.Storage(), change.SizeGiB)
	}
	return nil
}

func grows(claim *corev1.PersistentVolumeClaim) bool {
	p := resizestatus.ProgressOf(claim)
	return p.Requested > p.Capacity
}

func (c *Controller) catchUpOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (volume.Change, error) {
	attributes, err := c.parameters(ctx, claim, ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, ""))
	if err != nil {
		return volume.Change{}, err
	}
	// The class of a volume that was provisioned by hand says nothing about it.
	name := ptr.Deref(claim.Spec.StorageClassName, "")
	if name == "" || kube.ProvisionerOf(claim) == "" {
		return volume.CatchUp(nil, attributes), nil
	}
	class, err := kube.Get(ctx, c.config.Inventory.API.StorageV1().StorageClasses(), name)
	switch {
	case apierrors.IsNotFound(err), apierrors.IsForbidden(err):
		return volume.CatchUp(nil, attributes), nil
	case err != nil:
		return volume.Change{}, fmt.Errorf("reading the StorageClass %s: %w", name, err)
	}
	return volume.CatchUp(class.Parameters, attributes), nil
}
