package usage

import (
	"context"
	"fmt"
	"maps"
	"net"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
)

// addressTTL is how long a pod's address is cached. It may pass to the plugin of another node, which would answer too.
const addressTTL = 2 * time.Minute

// additionalTo is on the pods of the chart's additionalDaemonSets. It holds the label "app" of the main one.
const additionalTo = keys.DriverName + "/additional-to"

type lookup struct {
	address string
	at      time.Time
}

// Nodes asks the node plugins by their pods' addresses, which needs no right to proxy.
type Nodes struct {
	// Driver is the install whose plugins are asked.
	Driver keys.Driver
	// Pods lists the pods of the driver's namespace.
	Pods func(context.Context, metav1.ListOptions) (*corev1.PodList, error)

	mu        sync.Mutex
	addresses map[string]lookup
}

// Report returns what the plugin on a node reports.
func (n *Nodes) Report(ctx context.Context, node string) (Report, error) {
	address, err := n.address(ctx, node)
	if err != nil {
		return Report{}, err
	}
	report, err := fetch(ctx, address)
	// An address that reports no volume may have passed to another node's pod.
	if err != nil || len(report.Volumes) == 0 {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.addresses, node)
	}
	return report, err
}

func (n *Nodes) address(ctx context.Context, node string) (string, error) {
	n.mu.Lock()
	maps.DeleteFunc(n.addresses, func(_ string, l lookup) bool { return time.Since(l.at) >= addressTTL })
	last, known := n.addresses[node]
	n.mu.Unlock()
	if known {
		return last.address, nil
	}
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	app := n.Driver.AppNodePlugin()
	pods, err := n.Pods(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String(), ResourceVersion: "0"})
	if err != nil {
		return "", err
	}
	for _, pod := range pods.Items {
		if address := addressOf(pod); address != "" && (pod.Labels["app"] == app || pod.Labels[additionalTo] == app) {
			n.mu.Lock()
			defer n.mu.Unlock()
			if n.addresses == nil {
				n.addresses = map[string]lookup{}
			}
			n.addresses[node] = lookup{address, time.Now()}
			return address, nil
		}
	}
	return "", fmt.Errorf("no pod with the label app=%s and a port named %s runs on %s", app, PortName, node)
}

func addressOf(pod corev1.Pod) string {
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == PortName && pod.Status.Phase == corev1.PodRunning && pod.Status.PodIP != "" {
				return net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(int(port.ContainerPort)))
			}
		}
	}
	return ""
}
