package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/pkg/volume"
)

// errNodeChanged ends the work on a node that has come back, or is now another instance.
var errNodeChanged = errors.New("the node has changed")

// nodeState is a dead node as the API server has it now.
type nodeState struct {
	overdueNode
	object      *corev1.Node // nil if it is deleted
	mode        automation.Mode
	pods        []corev1.Pod
	attachments []*inventory.Attachment
}

// readNodeState reads the node and its pods in a namespace, or in all. The pods come first, so that none
// of them can belong to an instance that takes the node's name later.
func (c *controller) readNodeState(ctx context.Context, n overdueNode, namespace string) (*nodeState, error) {
	inv := c.config.Inventory
	listCtx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	pods, err := inv.API.CoreV1().Pods(namespace).List(listCtx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", n.node).String()})
	if err != nil {
		return nil, fmt.Errorf("listing the pods of the node %s: %w", n.node, err)
	}
	node, nodeErr := kube.Find(ctx, inv.Client.Nodes, n.node)
	csiNode, csiErr := kube.Find(ctx, inv.Client.CSINodes, n.node)
	if err := errors.Join(nodeErr, csiErr); err != nil {
		return nil, fmt.Errorf("reading the node %s: %w", n.node, err)
	}

	state := &nodeState{overdueNode: n, object: node, mode: c.limiter.Mode, attachments: slices.Collect(inv.AttachmentsOn(n.node))}
	state.pods = slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return pod.Spec.NodeName != n.node })
	var summary *inventory.Node
	var registered *inventory.CSINode
	if node != nil {
		summary, state.mode = new(inv.NodeOf(node)), c.limiter.ModeFor(node)
	}
	if csiNode != nil {
		registered = new(inv.CSINodeOf(csiNode))
	}
	if id, _ := identify(summary, registered, slices.Values(state.attachments)); id != n.instance {
		return nil, errNodeChanged
	}
	return state, nil
}

// repelsPods reports whether the scheduler has stopped placing pods on the node.
func (s *nodeState) repelsPods() bool {
	return s.object == nil || slices.ContainsFunc(s.object.Spec.Taints, func(t corev1.Taint) bool {
		return t.Key == corev1.TaintNodeUnreachable || t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeOutOfService
	})
}

// checkStillDead returns errNodeChanged unless the node is still dead, or its zone still lost. It is called before every step.
func (c *controller) checkStillDead(ctx context.Context, n overdueNode) error {
	lease, err := readLease(ctx, c.config.Inventory, n.node)
	if err != nil {
		return err
	}
	if lease != nil && !lease.Renewed.Equal(n.renewed) {
		return errNodeChanged
	}
	if n.final() {
		return nil
	}
	if now := c.monitor.overdueNode(n.node); now.instance == n.instance && (now.dead || n.zoneLost && c.zoneTimedOut(now)) {
		return nil
	}
	return errNodeChanged
}

// plan is what a dead node still holds, each object with the mode that its annotations allow.
type plan struct {
	pods        []strandedPod
	attachments []strandedAttachment
	// hasExemption is set if an annotation exempts any pod or volume on the node.
	hasExemption bool
}

type strandedPod struct {
	*corev1.Pod
	volumes []volume.ID
	claims  []kube.Object
	mode    automation.Mode
}

type strandedAttachment struct {
	*inventory.Attachment
	volume volume.ID
	claims []kube.Object // one at most
	mode   automation.Mode
}

func (c *controller) plan(ctx context.Context, state *nodeState) (p plan, err error) {
	// A volume is exempt if a pod that uses it is.
	podModes := map[volume.ID]automation.Mode{}
	for i := range state.pods {
		pod := &state.pods[i]
		ids, claims, err := c.volumesOf(ctx, pod)
		if err != nil {
			return p, err
		}
		mode := min(state.mode, c.modeFor(claims), c.limiter.ModeFor(pod))
		p.hasExemption = p.hasExemption || mode < state.mode && !kube.Finished(pod)
		for _, id := range ids {
			if podMode, ok := podModes[id]; !ok || mode < podMode {
				podModes[id] = mode
			}
		}
		// A pod with no grace period left is only kept by a finalizer, so deleting it again would change nothing.
		if grace := pod.DeletionGracePeriodSeconds; len(ids) > 0 && (grace == nil || *grace > 0) {
			p.pods = append(p.pods, strandedPod{pod, ids, claims, mode})
		}
	}
	for _, a := range state.attachments {
		stranded := strandedAttachment{Attachment: a, volume: a.Inline}
		if v := c.config.Inventory.Volumes.Get("", a.VolumeName); v != nil {
			stranded.volume = v.ID
			if _, stranded.claims, err = c.readClaims(ctx, v.Claim.Namespace, v.Claim.Name); err != nil {
				return p, err
			}
		}
		stranded.mode = min(state.mode, c.modeFor(stranded.claims))
		if podMode, ok := podModes[stranded.volume]; ok {
			stranded.mode = min(stranded.mode, podMode)
		}
		p.hasExemption = p.hasExemption || stranded.mode < state.mode && !a.Deleting
		p.attachments = append(p.attachments, stranded)
	}
	return p, nil
}

// volumesOf returns this driver's volumes that a pod holds. A finished pod holds none, unless it is being
// deleted: kubelet ends that only after the unmount, and until then no successor can have the name.
func (c *controller) volumesOf(ctx context.Context, pod *corev1.Pod) (ids []volume.ID, claims []kube.Object, err error) {
	if kube.Finished(pod) && pod.DeletionTimestamp == nil {
		return nil, nil, nil
	}
	ids, claims, err = c.readClaims(ctx, pod.Namespace, kube.ClaimsOf(pod)...)
	for _, v := range pod.Spec.Volumes {
		if inline := v.AWSElasticBlockStore; inline != nil && !c.config.Driver.IsTrial() {
			ids = append(ids, kube.HandleID[volume.ID](inline.VolumeID))
		}
	}
	return ids, claims, err
}

// readClaims returns those of the claims that are bound to this driver's volumes.
func (c *controller) readClaims(ctx context.Context, namespace string, names ...string) (ids []volume.ID, claims []kube.Object, _ error) {
	inv := c.config.Inventory
	for _, name := range names {
		cached := inv.Claims.Get(namespace, name)
		if cached == nil {
			continue
		}
		v := inv.VolumeFor(cached)
		if v == nil {
			continue
		}
		claim, err := kube.Find(ctx, inv.Client.Claims(namespace), name)
		if err != nil {
			return nil, nil, fmt.Errorf("reading the claim %s/%s: %w", namespace, name, err)
		}
		if claim != nil && claim.UID == cached.UID {
			ids, claims = append(ids, v.ID), append(claims, claim)
		}
	}
	return ids, claims, nil
}

func (c *controller) modeFor(objects []kube.Object) automation.Mode {
	mode := c.limiter.Mode
	for _, object := range objects {
		mode = min(mode, c.limiter.ModeFor(object))
	}
	return mode
}
