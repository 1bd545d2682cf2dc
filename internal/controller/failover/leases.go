package failover

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
)

// releaseLeases releases the Leases of a controller that died with the node, so that another replica can lead at once.
// Waiting for them to expire only protects a holder that still runs. Any replica does this.
func (c *controller) releaseLeases(ctx context.Context, node string) error {
	n := c.monitor.overdueNode(node)
	if !n.dead || c.limiter.Mode != automation.Act {
		return nil
	}
	state, err := c.readNodeState(ctx, n, c.config.Namespace)
	if err != nil || state.mode != automation.Act {
		return ignoreNodeChanged(err)
	}
	driver := c.config.Driver
	return ignoreNodeChanged(c.runSteps(ctx, n, c.releaseLease(state, driver.ControllerLease()), c.releaseLease(state, driver.AttacherLease())))
}

func (c *controller) releaseLease(state *nodeState, name string) step {
	return func(ctx context.Context) error {
		leases := c.config.Inventory.API.CoordinationV1().Leases(c.config.Namespace)
		lease, err := kube.Find(ctx, leases, name)
		if lease == nil {
			return err
		}
		// Cleat's identity is its pod's name and a suffix; external-attacher's is the name alone.
		holder, _, _ := strings.Cut(ptr.Deref(lease.Spec.HolderIdentity, ""), "_")
		if !slices.ContainsFunc(state.pods, func(pod corev1.Pod) bool { return pod.Name == holder }) {
			return nil
		}
		lease.Spec.HolderIdentity = new("")
		if _, err := leases.Update(ctx, lease, metav1.UpdateOptions{}); err != nil {
			return fmt.Errorf("releasing the Lease %s for the dead pod %s: %w", name, holder, err)
		}
		c.steps.WithLabelValues("vacate-lease").Inc()
		c.config.Log.Info("released the Lease of a pod on a dead node", "lease", name, "pod", holder, "node", state.node)
		return nil
	}
}
