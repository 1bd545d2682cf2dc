package failover

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// confirmTimeout bounds how long a call to the cloud waits for the API server. It asks again later.
const confirmTimeout = 3 * time.Second

// OutOfServiceCloud can give up on an instance that a person has declared out of service.
type OutOfServiceCloud interface {
	SetOutOfService(func(volume.InstanceID) bool)
}

// OutOfService tells the cloud which instances have a Node with the out-of-service taint.
// It runs on every replica, whichever attacher is in use and whether or not failover is on.
type OutOfService[C OutOfServiceCloud] struct{ feature.NoFlags }

// Setup implements feature.Feature.
func (*OutOfService[C]) Setup(env feature.Env, cloud C) *feature.Spec {
	cloud.SetOutOfService(func(id volume.InstanceID) bool {
		name := taintedNodeOf(env.Inventory, id)
		if name == "" {
			return false
		}
		ctx, cancel := context.WithTimeout(context.Background(), confirmTimeout)
		defer cancel()
		confirmed, err := confirmTaint(ctx, env.Inventory, name, id)
		if err != nil {
			env.Log.Warn("cannot confirm that a node is out of service, so its Multi-AZ volumes wait", "node", name, "error", err)
		}
		return confirmed
	})
	return &feature.Spec{Name: "out-of-service", Caches: []inventory.Informer{env.Inventory.Optional.Nodes}}
}

// taintedNodeOf returns the name of the instance's Node if the cache shows it tainted, or "".
func taintedNodeOf(inv *inventory.Inventory, id volume.InstanceID) (name string) {
	for node := range inv.Optional.Nodes.All() {
		switch {
		case instanceOf(inv, node) != id:
		case len(node.OutOfService) == 0:
			return "" // If another Node is tainted, the instance has rejoined under this name.
		default:
			name = node.Name
		}
	}
	return name
}

func instanceOf(inv *inventory.Inventory, node *inventory.Node) volume.InstanceID {
	if node.Instance == "" {
		if registered := inv.CSINodes.Get("", node.Name); registered != nil {
			return registered.Instance
		}
	}
	return node.Instance
}

// confirmTaint asks the API server, since the cache may show a taint that has been removed.
// Failover's own taint ends with the node's next heartbeat, even if no leader has removed it yet.
func confirmTaint(ctx context.Context, inv *inventory.Inventory, name string, id volume.InstanceID) (bool, error) {
	object, err := kube.Find(ctx, inv.Client.Nodes, name)
	if object == nil {
		return false, err
	}
	node := inv.NodeOf(object)
	switch {
	case len(node.OutOfService) == 0 || instanceOf(inv, &node) != id:
		return false, nil
	case slices.ContainsFunc(node.OutOfService, func(t corev1.Taint) bool { return !isOurTaint(t) }):
		return true, nil
	}
	lease, err := readLease(ctx, inv, name)
	return err == nil && !renewedSince(node.OutOfService, lease), err
}
