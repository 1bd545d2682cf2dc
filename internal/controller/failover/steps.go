package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/pkg/volume"
)

// maxBackoff caps the time between two passes over a dead node, which doubles from a second. There are
// further passes because the scheduler may hear of the taint late, and they slow down because a pod
// that tolerates the taint may come back for ever.
const maxBackoff = 30 * time.Second

// progress is what this process has done since a node's last heartbeat. Losing it only repeats Events and waits.
// Except for leasesQueued, it belongs to the leader's worker for the node.
type progress struct {
	leasesQueued atomic.Bool

	admitted bool // by the cap
	backoff  time.Duration
	next     time.Time
	recorded map[string]time.Time
	// detaching is when each VolumeAttachment was first seen deleted, or last forced.
	detaching map[types.UID]time.Time
	zone      zoneProgress
}

// step is one write. It runs only just after the node's Lease has been read again.
type step func(context.Context) error

func (c *controller) failOver(ctx context.Context, n overdueNode) error {
	p := n.progress
	if time.Now().Before(p.next) {
		return nil
	}
	p.backoff = min(max(2*p.backoff, time.Second), maxBackoff)
	p.next = time.Now().Add(p.backoff)

	state, err := c.readNodeState(ctx, n, metav1.NamespaceAll)
	var plan plan
	if err == nil {
		plan, err = c.plan(ctx, state)
	}
	if ignoreNodeChanged(err) != nil && ctx.Err() == nil {
		c.reportHeld(n, "it cannot read what the node holds; the controller's log says why")
	}
	if err != nil {
		return ignoreNodeChanged(err)
	}
	c.reportPlan(state, plan)
	first, rest := c.stepsFor(state, plan)
	if first == nil && len(rest) == 0 {
		return nil
	}
	// Without some taint, a deleted pod could be put back on the node.
	if first == nil && !state.repelsPods() && plan.hasExemption {
		p.backoff, p.next = 0, time.Now().Add(fastPoll)
		c.reportHeld(n, "an exempt pod or claim rules out the out-of-service taint, and new pods could land on the node until Kubernetes has marked it unreachable")
		return nil
	}
	if !c.admit(state) {
		return nil
	}
	if first != nil {
		if err := c.runSteps(ctx, n, first); err != nil {
			return ignoreNodeChanged(err)
		}
	}
	return ignoreNodeChanged(c.runSteps(ctx, n, rest...))
}

// runSteps goes on after a step that fails, and stops if the node has come back or this replica no longer leads.
func (c *controller) runSteps(ctx context.Context, n overdueNode, steps ...step) (failed error) {
	for _, step := range steps {
		if err := c.checkStillDead(ctx, n); err != nil {
			return err
		}
		if err := handover.CheckFence(ctx); err != nil {
			return err
		}
		stepCtx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
		failed = errors.Join(failed, step(stepCtx))
		cancel()
	}
	return failed
}

func ignoreNodeChanged(err error) error {
	if errors.Is(err, errNodeChanged) {
		return nil
	}
	return err
}

// admit counts the node against the cap, once.
func (c *controller) admit(state *nodeState) bool {
	p := state.progress
	if p.admitted || state.object != nil && slices.ContainsFunc(state.object.Spec.Taints, isOurTaint) {
		return true
	}
	if wait := c.limiter.Take(); wait > 0 {
		p.backoff, p.next = 0, time.Now().Add(wait)
		c.reportHeld(state.overdueNode, "--failover-per-minute allows no more nodes just now")
		return false
	}
	p.admitted = true
	return true
}

func (c *controller) stepsFor(state *nodeState, plan plan) (taint step, rest []step) {
	var inUse []volume.ID
	for _, pod := range plan.pods {
		if pod.mode == automation.Act {
			rest, inUse = append(rest, c.deletePod(state, pod)), append(inUse, pod.volumes...)
		}
	}
	// An out-of-service taint that somebody else has set has the same effect as ours.
	tainted := state.object != nil && len(c.config.Inventory.NodeOf(state.object).OutOfService) > 0
	// The taint would also let Kubernetes force-delete an exempt pod once it is evicted, and detach its volumes.
	byTaint := tainted || state.object != nil && !plan.hasExemption
	stranded := len(rest) > 0
	for _, a := range plan.attachments {
		switch {
		case a.mode != automation.Act:
		case a.Deleting && c.mayForce(state, a):
			rest = append(rest, c.force(state, a))
		case a.Deleting:
		case !byTaint && slices.Contains(inUse, a.volume): // left for the next pass, in case the pod stays
		case !byTaint:
			rest = append(rest, c.deleteAttachment(state, a))
		default:
			stranded = true
		}
	}
	if stranded && byTaint && !tainted {
		taint = c.taint(state)
	}
	return taint, rest
}

func (c *controller) taint(state *nodeState) step {
	return func(ctx context.Context) error {
		if _, err := kube.Patch(ctx, c.config.Inventory.Client.Nodes, state.object, func(n *corev1.Node) {
			n.Spec.Taints = append(n.Spec.Taints, taintFor(state.renewed))
		}); err != nil {
			return kube.Warn(c.config.Events, state.object, kube.ReasonFailoverFailed, fmt.Errorf("marking the node %s out of service: %w", state.node, err))
		}
		message := fmt.Sprintf("EC2 says that %s is %s, so Cleat marked the node out of service", state.instance, state.instanceState)
		if state.zoneLost {
			message = state.cause() + ", so Cleat marked the node out of service, and its Multi-AZ volumes go on in their other zone. " +
				"Its other volumes stay in this zone, and Kubernetes detaches them once it has evicted their pods"
		}
		c.recordStep("taint", corev1.EventTypeWarning, reasonOutOfService, message, state.object)
		return nil
	}
}

func (c *controller) deletePod(state *nodeState, pod strandedPod) step {
	return func(ctx context.Context) error {
		// No kubelet is left to end a grace period.
		err := c.config.Inventory.API.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
			GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &pod.UID},
		})
		switch {
		case apierrors.IsNotFound(err) || apierrors.IsConflict(err):
			return nil
		case err != nil:
			return kube.Warn(c.config.Events, pod.Pod, kube.ReasonFailoverFailed, fmt.Errorf("deleting the pod %s from the dead node %s: %w", pod.Name, state.node, err))
		}
		c.recordStep("delete-pod", corev1.EventTypeWarning, reasonFailedOver,
			fmt.Sprintf("%s, so Cleat deleted the pod %s to free its volumes", state.cause(), pod.Name), append(pod.claims, pod.Pod)...)
		return nil
	}
}

// deleteAttachment is for a Node that cannot be tainted, since it is deleted or has an exemption. Kubernetes would
// wait six minutes for an unmount, but within a minute it notices that the VolumeAttachment is gone.
func (c *controller) deleteAttachment(state *nodeState, a strandedAttachment) step {
	return func(ctx context.Context) error {
		err := c.config.Inventory.API.StorageV1().VolumeAttachments().Delete(ctx, a.Name, metav1.DeleteOptions{
			Preconditions: &metav1.Preconditions{UID: &a.UID, ResourceVersion: &a.ResourceVersion},
		})
		switch {
		case apierrors.IsNotFound(err):
			return nil
		case err != nil:
			return kube.Warn(c.config.Events, a.object(), kube.ReasonFailoverFailed, fmt.Errorf("detaching %s from the dead node %s: %w", a.volume, state.node, err))
		}
		whyNoTaint := "its Node is deleted"
		if state.object != nil {
			whyNoTaint = "an exemption rules out the taint"
		}
		c.recordStep("delete-attachment", corev1.EventTypeWarning, reasonFailedOver,
			fmt.Sprintf("%s and %s, so Cleat deleted the VolumeAttachment of %s. Kubernetes notices that within a minute", state.cause(), whyNoTaint, a.volume),
			append(a.claims, a.object())...)
		return nil
	}
}

// mayForce reports whether --failover-force-detach-after applies. It never does to a stopped instance, which could be started again.
func (c *controller) mayForce(state *nodeState, a strandedAttachment) bool {
	if c.config.ForceAfter == 0 || !state.final() || a.Instance != state.instance || a.volume == "" {
		return false
	}
	p := state.progress
	if p.detaching == nil {
		p.detaching = map[types.UID]time.Time{}
	}
	if p.detaching[a.UID].IsZero() {
		p.detaching[a.UID] = time.Now()
	}
	return time.Since(p.detaching[a.UID]) >= c.config.ForceAfter
}

func (c *controller) force(state *nodeState, a strandedAttachment) step {
	return func(ctx context.Context) error {
		forced, err := c.config.Cloud.ForceDetach(ctx, a.volume, state.instance)
		if err != nil {
			return kube.Warn(c.config.Events, a.object(), kube.ReasonFailoverFailed, fmt.Errorf("forcing the detach of %s: %w", a.volume, err))
		}
		state.progress.detaching[a.UID] = time.Now()
		if forced {
			c.recordStep("force-detach", corev1.EventTypeWarning, reasonForced,
				fmt.Sprintf("%s and has kept %s for %v, so Cleat forced the detach", state.cause(), a.volume, c.config.ForceAfter), append(a.claims, a.object())...)
		}
		return nil
	}
}

func (a strandedAttachment) object() kube.Object {
	return &storagev1.VolumeAttachment{ObjectMeta: a.ObjectMeta()}
}
