//go:build linux

package lifecycle

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/sleep"
)

const (
	detachCheck = time.Second
	pageSize    = 500
)

// leavingTaints are what kubectl drain, the cluster autoscaler and Karpenter put on a node.
var leavingTaints = []string{
	corev1.TaintNodeUnschedulable,
	"ToBeDeletedByClusterAutoscaler",
	"karpenter.sh/disrupted",
	"karpenter.sh/disruption",
}

// PreStop keeps the plugin running while its node is drained: without it kubelet cannot unmount, and the volumes
// stay attached for six more minutes. It returns once the node has none of the driver's volumes, or at once if
// the node is not being drained. Kubelet kills it when the pod's grace period is over.
func PreStop(ctx context.Context, client *kube.Client, nodeName string, log *slog.Logger) error {
	node, err := kube.Get(ctx, client.Nodes, nodeName)
	switch {
	case apierrors.IsNotFound(err):
	case err != nil:
		return fmt.Errorf("cannot tell whether the node is being drained: %w", err)
	case !leaving(node):
		log.Info("the node is not being drained")
		return nil
	}

	var waitingFor []string
	for {
		// Attachments cannot be listed by node, so the whole list is read only when the known ones are gone.
		if waitingFor = dropDetached(ctx, client, waitingFor); len(waitingFor) == 0 {
			switch waitingFor, err = attachments(ctx, client, nodeName); {
			case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
				return err
			case err != nil:
				log.Warn("listing VolumeAttachments", "error", err)
			case len(waitingFor) == 0:
				log.Info("no volume is attached to the node")
				return nil
			default:
				log.Info("waiting for volumes to detach", "attachments", waitingFor)
			}
		}
		if err := sleep.For(ctx, detachCheck); err != nil {
			return err
		}
	}
}

func leaving(node *corev1.Node) bool {
	return node.DeletionTimestamp != nil || node.Spec.Unschedulable ||
		slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return slices.Contains(leavingTaints, t.Key) })
}

// dropDetached stops at the first attachment that remains: one is reason enough to wait.
func dropDetached(ctx context.Context, client *kube.Client, names []string) []string {
	for i, name := range names {
		if _, err := kube.Get(ctx, client.Attachments, name); !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
			return names[i:]
		}
	}
	return nil
}

func attachments(ctx context.Context, client *kube.Client, nodeName string) (names []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := client.Attachments.List(ctx, options)
		if err != nil {
			return nil, err
		}
		for _, attachment := range page.Items {
			if attachment.Spec.NodeName == nodeName && attachment.Spec.Attacher == client.Driver.String() {
				names = append(names, attachment.Name)
			}
		}
		if options.Continue = page.Continue; options.Continue == "" {
			return names, nil
		}
	}
}
