// Package resizestatus ends a resize on its claim, with one write. It holds the decision that both plugins
// share and the node plugin's part; package expand has the controller's, which a node must not link.
package resizestatus

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
)

// DefaultRepair returns the default settings of both plugins' writes to a claim.
func DefaultRepair() automation.Settings {
	return automation.Settings{Name: "resize-repair", Mode: automation.Act, PerMinute: 60}
}

// Progress is how far a claim's resize has come. Sizes are bytes, and zero if absent.
type Progress struct {
	Requested, Allocated, Capacity int64
	State                          corev1.ClaimResourceStatus
	// Conditions is set if the claim has any of the four conditions of a resize.
	Conditions bool
}

// ProgressOf reads a claim's progress.
func ProgressOf(claim *corev1.PersistentVolumeClaim) Progress {
	return Progress{
		Requested:  claim.Spec.Resources.Requests.Storage().Value(),
		Allocated:  claim.Status.AllocatedResources.Storage().Value(),
		Capacity:   claim.Status.Capacity.Storage().Value(),
		State:      claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage],
		Conditions: slices.ContainsFunc(claim.Status.Conditions, ofResize),
	}
}

func ofResize(c corev1.PersistentVolumeClaimCondition) bool {
	switch c.Type {
	case corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError:
		return true
	default:
		return false
	}
}

// Step is what a claim needs from Cleat.
type Step uint8

// The steps.
const (
	Leave       Step = iota // nothing, or the next move is the resizer's or kubelet's
	RequestSync             // the controller should have kubelet look at the claim
	Finish                  // the node plugin may record the new capacity, if kubelet does not
	Clear                   // the controller should remove what a finished resize left behind
)

// Decide returns the claim's next step. verified is the size that the caller has seen the filesystem fill, or zero.
func Decide(p Progress, verified int64) Step {
	awaitsNode := p.State == corev1.PersistentVolumeClaimNodeResizePending || p.State == corev1.PersistentVolumeClaimNodeResizeInProgress
	switch {
	case p.Capacity == 0:
		return Leave
	case p.Capacity >= max(p.Requested, p.Allocated):
		if p.Conditions || p.State != "" {
			return Clear
		}
	case p.Allocated != 0 && p.Allocated <= p.Capacity && awaitsNode:
		// The claim has grown again since. Kubelet has nothing to do, and the resizer would wait for it for ever.
		return Clear
	case p.State == corev1.PersistentVolumeClaimNodeResizePending:
		return RequestSync
	case p.State == corev1.PersistentVolumeClaimNodeResizeInProgress && p.Capacity <= p.Allocated && p.Allocated <= verified:
		return Finish
	}
	return Leave
}

// Write takes the step Finish or Clear. It fails with a conflict if the claim has changed since it was read.
func (s Step) Write(ctx context.Context, client *kube.Client, claim *corev1.PersistentVolumeClaim) error {
	_, err := kube.Patch(ctx, client.Claims(claim.Namespace), claim, func(c *corev1.PersistentVolumeClaim) {
		if s == Finish {
			c.Status.Capacity[corev1.ResourceStorage] = c.Status.AllocatedResources[corev1.ResourceStorage]
		}
		c.Status.Conditions = slices.DeleteFunc(c.Status.Conditions, ofResize)
		delete(c.Status.AllocatedResourceStatuses, corev1.ResourceStorage)
	}, "status")
	return err
}
