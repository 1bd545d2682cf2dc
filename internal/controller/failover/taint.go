package failover

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
)

const valuePrefix = "cleat-"

// taintFor stores the node's last heartbeat in the taint's value. A restarted controller can then tell that there has been
// another, without comparing clocks. NoSchedule is enough for Kubernetes to detach at once, and it evicts no pod.
func taintFor(renewed time.Time) corev1.Taint {
	return corev1.Taint{
		Key:    corev1.TaintNodeOutOfService,
		Value:  fmt.Sprint(valuePrefix, max(renewed.UnixMicro(), 0)),
		Effect: corev1.TaintEffectNoSchedule,
	}
}

func isOurTaint(t corev1.Taint) bool {
	return t.Key == corev1.TaintNodeOutOfService && t.Effect == corev1.TaintEffectNoSchedule && strings.HasPrefix(t.Value, valuePrefix)
}

// renewedSince reports whether the taints hold one of ours that is older than the Lease's renewal.
func renewedSince(taints []corev1.Taint, lease *inventory.NodeLease) bool {
	return lease != nil && slices.ContainsFunc(taints, func(t corev1.Taint) bool { return isOurTaint(t) && t.Value != taintFor(lease.Renewed).Value })
}

// hasStaleTaint reports whether the caches show our taint on a node that has renewed its Lease since.
// A trial sets no taint, so any that it sees is another install's.
func (c *controller) hasStaleTaint(name string) bool {
	node := c.nodes.Get("", name)
	return node != nil && !c.config.Driver.IsTrial() && renewedSince(node.OutOfService, c.leases.Get(corev1.NamespaceNodeLease, name))
}

// removeTaint removes our taint from a node that has renewed its Lease. It does so in any mode, and beyond the cap.
func (c *controller) removeTaint(ctx context.Context, name string) error {
	nodes := c.config.Inventory.Client.Nodes
	node, err := kube.Find(ctx, nodes, name)
	if node == nil {
		return err
	}
	lease, err := readLease(ctx, c.config.Inventory, name)
	if !renewedSince(node.Spec.Taints, lease) {
		return err
	}
	if _, err := kube.Patch(ctx, nodes, node, func(n *corev1.Node) { n.Spec.Taints = slices.DeleteFunc(n.Spec.Taints, isOurTaint) }); err != nil {
		return kube.Warn(c.config.Events, node, kube.ReasonFailoverFailed, fmt.Errorf("removing the taint %s: %w", corev1.TaintNodeOutOfService, err))
	}
	c.recordStep("untaint", corev1.EventTypeNormal, reasonBack, "the node has renewed its Lease, so Cleat removed its out-of-service taint", node)
	return nil
}

// readLease returns nil for a Lease that does not exist.
func readLease(ctx context.Context, inv *inventory.Inventory, node string) (*inventory.NodeLease, error) {
	lease, err := kube.Find(ctx, inv.API.CoordinationV1().Leases(corev1.NamespaceNodeLease), node)
	if err != nil {
		return nil, fmt.Errorf("reading the Lease of the node %s: %w", node, err)
	}
	if lease == nil {
		return nil, nil
	}
	return new(inventory.NodeLeaseOf(lease)), nil
}
