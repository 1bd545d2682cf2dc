package inventory

import (
	"cmp"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// Node summarises a Node.
type Node struct {
	Meta
	LabelsAndAnnotations
	// Instance is the one that its providerID names, if any.
	Instance volume.InstanceID
	// Zone is that of its label, else of its providerID.
	Zone string
	// OutOfService are its taints with that key, of which each effect can have one.
	OutOfService []corev1.Taint
}

// NodeOf summarises a Node.
func (inv *Inventory) NodeOf(node *corev1.Node) Node {
	n := Node{Meta: metaOf(node), LabelsAndAnnotations: inv.keptOf(node)}
	n.Zone, n.Instance = kube.Provider(node)
	n.Zone = cmp.Or(node.Labels[corev1.LabelTopologyZone], n.Zone)
	for _, taint := range node.Spec.Taints {
		if taint.Key == corev1.TaintNodeOutOfService {
			n.OutOfService = append(n.OutOfService, taint)
		}
	}
	return n
}

// NodeLease summarises the Lease that a kubelet renews. It has its Node's name.
type NodeLease struct {
	Meta
	// Renewed is by the node's clock, so it only tells one renewal from another.
	Renewed  time.Time
	Duration time.Duration
}

// NodeLeaseOf summarises a node's Lease.
func NodeLeaseOf(lease *coordinationv1.Lease) NodeLease {
	l := NodeLease{Meta: metaOf(lease), Duration: time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second}
	if lease.Spec.RenewTime != nil {
		l.Renewed = lease.Spec.RenewTime.Time
	}
	return l
}
