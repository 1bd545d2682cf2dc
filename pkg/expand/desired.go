package expand

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/resizestatus"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// The resizer has one loop for sizes and one for classes. After an edit of both they race to write
	// the claim's status, and the loser tries again a second later. catchUp allows for losing twice.
	catchUp     = 5 * time.Second
	catchUpPoll = 100 * time.Millisecond
)

// Wish is the old name of DesiredState.
//
// Deprecated: Use DesiredState.
func (c *Controller) Wish(ctx context.Context, id volume.ID) (volume.Wish, error) {
	return c.DesiredState(ctx, id)
}

// DesiredState returns everything that the volume's claim asks for now, so that one modification can apply a new
// size and a new VolumeAttributesClass, whichever call comes first. Any replica may call it.
func (c *Controller) DesiredState(ctx context.Context, id volume.ID) (volume.DesiredState, error) {
	inv := c.config.Inventory
	if err := inv.Wait(ctx); err != nil {
		return volume.DesiredState{}, fmt.Errorf("waiting for the list of PersistentVolumes: %w", err)
	}
	for deadline := time.Now().Add(catchUp); ; {
		claim, err := boundClaim(ctx, inv, id)
		if claim == nil {
			return volume.DesiredState{}, err
		}
		size, class := desiredSize(claim), desiredClass(claim)
		// Wait for the resizer only if there are two changes to merge.
		if mustWait := size.changing && class.wanted() || class.changing && size.wanted(); !mustWait || !time.Now().Before(deadline) {
			parameters, err := c.parameters(ctx, claim, class.value)
			return volume.DesiredState{SizeBytes: size.value, Parameters: parameters}, err
		}
		if err := sleep.For(ctx, catchUpPoll); err != nil {
			return volume.DesiredState{}, err
		}
	}
}

// boundClaim reads the volume's claim from the API server: the resizer's cache can be ahead of ours.
// It returns nil unless there is exactly one.
func boundClaim(ctx context.Context, inv *inventory.Inventory, id volume.ID) (*corev1.PersistentVolumeClaim, error) {
	var bound []*corev1.PersistentVolumeClaim
	for v := range inv.VolumesWithID(id) {
		if v.Claim.Name == "" {
			continue
		}
		switch claim, err := kube.Get(ctx, inv.Client.Claims(v.Claim.Namespace), v.Claim.Name); {
		case apierrors.IsNotFound(err):
		case err != nil:
			return nil, err
		case claim.Spec.VolumeName == v.Name:
			bound = append(bound, claim)
		}
	}
	if len(bound) != 1 {
		return nil, nil
	}
	return bound[0], nil
}

// part is the size or the class that the resizer is going to ask for. changing is set if it is about to switch to another value.
type part[T comparable] struct {
	value    T
	changing bool
}

func (p part[T]) wanted() bool { return p != part[T]{} }

func desiredSize(claim *corev1.PersistentVolumeClaim) (size part[int64]) {
	p := resizestatus.ProgressOf(claim)
	switch p.State {
	case "":
		size.changing = p.Requested > p.Capacity
	case corev1.PersistentVolumeClaimControllerResizeInfeasible:
		size.changing = p.Requested != p.Allocated
	case corev1.PersistentVolumeClaimControllerResizeInProgress:
		// Leave out a size that the user has lowered since, because growing cannot be undone.
		if p.Allocated <= p.Requested {
			size.value = p.Allocated
		}
		// The resizer moves on to another request only after a final error.
		size.changing = p.Requested != p.Allocated && slices.ContainsFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
			return c.Type == corev1.PersistentVolumeClaimControllerResizeError
		})
	default: // EC2's part is done, and a further resize waits until the node's is too.
	}
	return size
}

func desiredClass(claim *corev1.PersistentVolumeClaim) part[string] {
	named, status := ptr.Deref(claim.Spec.VolumeAttributesClassName, ""), claim.Status.ModifyVolumeStatus
	switch {
	case status == nil && named == ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, ""):
		return part[string]{}
	case status == nil:
	case status.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible && status.TargetVolumeAttributesClassName == named:
		return part[string]{}
	case status.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress && status.TargetVolumeAttributesClassName != named:
		// The resizer either drops the earlier class now or insists on it first, and only it knows which.
		return part[string]{changing: named != ""}
	}
	return part[string]{value: named}
}

// parameters returns what the resizer sends for the class. There are none for a class that does not exist,
// which is also the answer of an API server that does not serve the kind.
func (c *Controller) parameters(ctx context.Context, claim *corev1.PersistentVolumeClaim, name string) (map[string]string, error) {
	if name == "" {
		return nil, nil
	}
	class, err := kube.Get(ctx, c.config.Inventory.API.StorageV1().VolumeAttributesClasses(), name)
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("reading the VolumeAttributesClass %s: %w", name, err)
	case class.DriverName != c.config.Inventory.Driver().String():
		return nil, nil
	}
	parameters := map[string]string{
		keys.ParameterClaimName:      claim.Name,
		keys.ParameterClaimNamespace: claim.Namespace,
		keys.ParameterPVName:         claim.Spec.VolumeName,
	}
	maps.Copy(parameters, class.Parameters)
	return parameters, nil
}
