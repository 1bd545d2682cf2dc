package kubeapi

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/net"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
)

// proxyTimeout bounds a request to a pod. A firewall between the API server and the pods drops it without an error.
const proxyTimeout = 3 * time.Second

// diskTimeout is for the one request that reads disks.
const diskTimeout = 12 * time.Second

// AdditionalLabel marks the node plugin pods that have another label app. Its value is the usual one.
const AdditionalLabel = keys.DriverName + "/additional-to"

// DriverPod is a pod of the controller or of the node plugin.
type DriverPod struct{ *corev1.Pod }

// DriverPods lists the pods with the label app, on one node or on all if node is empty. It leaves out terminating and finished pods.
func (c *Cluster) DriverPods(ctx context.Context, app, node string) ([]DriverPod, error) {
	options := metav1.ListOptions{LabelSelector: "app=" + app}
	if node != "" {
		options.FieldSelector = "spec.nodeName=" + node
	}
	pods, err := c.driverPods(ctx, options)
	if err != nil || !strings.HasSuffix(app, "-node") {
		return pods, err
	}
	// The pods of the chart's additionalDaemonSets each have an app of their own.
	options.LabelSelector = AdditionalLabel + "=" + app
	more, err := c.driverPods(ctx, options)
	if apierrors.IsForbidden(err) && len(pods) > 0 {
		return pods, nil
	}
	return append(pods, more...), err
}

func (c *Cluster) driverPods(ctx context.Context, options metav1.ListOptions) (pods []DriverPod, err error) {
	list := func(namespace string) error {
		return Each(ctx, "the driver's pods", c.CoreV1().Pods(namespace), options, func(pod *corev1.Pod) {
			if pod.DeletionTimestamp == nil && !kube.Finished(pod) {
				pods = append(pods, DriverPod{pod})
			}
		})
	}
	err = list(metav1.NamespaceAll)
	// kube-system is only a guess, so an empty list there does not prove that there are no pods.
	if apierrors.IsForbidden(err) && list(metav1.NamespaceSystem) == nil && len(pods) > 0 {
		return pods, nil
	}
	return pods, err
}

// Container returns the named container, or nil.
func (p DriverPod) Container(name string) *corev1.Container {
	if i := slices.IndexFunc(p.Spec.Containers, func(c corev1.Container) bool { return c.Name == name }); i >= 0 {
		return &p.Spec.Containers[i]
	}
	return nil
}

// Plugin is the driver's own container.
func (p DriverPod) Plugin() *corev1.Container {
	return cmp.Or(p.Container("ebs-plugin"), &p.Spec.Containers[0])
}

// IsCleat reports whether the pod runs Cleat, and not aws-ebs-csi-driver.
func (p DriverPod) IsCleat() bool {
	return p.Labels["app.kubernetes.io/part-of"] == "cleat" || strings.Contains(strings.Join(p.Plugin().Command, " "), "cleat-")
}

// Flag returns the value that the plugin's command line gives to a flag: the last one, and "true" if it stands alone.
func (p DriverPod) Flag(name string) (value string) {
	args := slices.Concat(p.Plugin().Command, p.Plugin().Args)
	for i, arg := range args {
		key, given, hasValue := strings.Cut(arg, "=")
		switch {
		case !strings.HasPrefix(key, "-") || strings.TrimLeft(key, "-") != name:
		case hasValue:
			value = given
		case i+1 < len(args) && !strings.HasPrefix(args[i+1], "-"):
			value = args[i+1]
		default:
			value = "true"
		}
	}
	for _, variable := range p.Plugin().Env {
		if variable.ValueFrom == nil {
			value = strings.ReplaceAll(value, "$("+variable.Name+")", variable.Value)
		}
	}
	return strings.TrimSpace(value)
}

// Ready reports whether the pod has the Ready condition.
func (p DriverPod) Ready() bool {
	return slices.ContainsFunc(p.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// PluginReady reports whether the driver's own container is ready, even if a sidecar is not.
func (p DriverPod) PluginReady() bool {
	return p.Ready() || slices.ContainsFunc(p.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool {
		return s.Name == p.Plugin().Name && s.Ready
	})
}

// WhyNotReady says what is wrong with a pod. It prefers the answer of the plugin's /readyz to the pod's status.
func (c *Cluster) WhyNotReady(ctx context.Context, pod DriverPod) string {
	if !pod.PluginReady() && pod.IsCleat() && pod.Status.Phase == corev1.PodRunning {
		if answer, _ := c.GetHealth(ctx, pod, "/readyz"); len(answer) > 0 && answer[0] != '{' && !strings.HasPrefix(string(answer), "ok") {
			return strings.TrimSpace(string(answer))
		}
	}
	for _, s := range pod.Status.ContainerStatuses {
		if waiting := s.State.Waiting; waiting != nil {
			detail := waiting.Message
			if last := s.LastTerminationState.Terminated; last != nil && last.Message != "" {
				lines := strings.Split(strings.TrimSpace(last.Message), "\n")
				detail = lines[len(lines)-1]
			}
			return strings.TrimSuffix(fmt.Sprintf("container %s is in %s: %s", s.Name, waiting.Reason, detail), ": ")
		}
	}
	why := "it is " + cmp.Or(string(pod.Status.Phase), "new")
	for _, condition := range pod.Status.Conditions {
		if condition.Status != corev1.ConditionTrue {
			why = cmp.Or(condition.Message, why)
		}
	}
	return why
}

// ErrNoPort means that a pod does not declare the port of an endpoint.
var ErrNoPort = errors.New("the pod has no port")

// GetHealth gets a path from the plugin's health endpoint. With an HTTP error it also returns the body.
func (c *Cluster) GetHealth(ctx context.Context, pod DriverPod, path string) ([]byte, error) {
	return c.proxyGet(ctx, pod, "http", usage.PortName, path)
}

// GetJSON decodes what a path of the plugin's health endpoint serves.
func (c *Cluster) GetJSON(ctx context.Context, pod DriverPod, path string, into any) error {
	answer, err := c.GetHealth(ctx, pod, path)
	if err != nil {
		return err
	}
	return json.Unmarshal(answer, into)
}

// AskNodes gets a path from several node plugins at once, and returns the answers by node. A plugin that fails is left out.
// The error is set only if the user may not ask.
func AskNodes[Answer any](ctx context.Context, c *Cluster, pods []DriverPod, path string) (map[string]Answer, error) {
	const maxConcurrentRequests = 64
	var mu sync.Mutex
	answers := map[string]Answer{}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentRequests)
	for _, pod := range pods {
		group.Go(func() error {
			var answer Answer
			err := c.GetJSON(ctx, pod, path, &answer)
			if apierrors.IsForbidden(err) {
				return err // the others would be refused too
			} else if err == nil {
				mu.Lock()
				defer mu.Unlock()
				answers[pod.Spec.NodeName] = answer
			}
			return nil
		})
	}
	return answers, group.Wait()
}

// Metrics gets the plugin's metrics, in Prometheus's text format.
func (c *Cluster) Metrics(ctx context.Context, pod DriverPod) ([]byte, error) {
	scheme := "http"
	if pod.Flag("metrics-cert-file") != "" {
		scheme = "https"
	}
	return c.proxyGet(ctx, pod, scheme, "metrics", "/metrics")
}

// proxyGet calls the plugin's container through the API server, which needs get on pods/proxy.
func (c *Cluster) proxyGet(ctx context.Context, pod DriverPod, scheme, portName, path string) ([]byte, error) {
	ports := pod.Plugin().Ports
	i := slices.IndexFunc(ports, func(p corev1.ContainerPort) bool { return p.Name == portName })
	if i < 0 {
		return nil, fmt.Errorf("%w named %s", ErrNoPort, portName)
	}
	timeout := proxyTimeout
	if path == usage.WouldMountPath {
		timeout = diskTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return c.CoreV1().RESTClient().Get().Namespace(pod.Namespace).Resource("pods").SubResource("proxy").
		Name(net.JoinSchemeNamePort(scheme, pod.Name, strconv.Itoa(int(ports[i].ContainerPort)))).Suffix(path).
		SetHeader("Accept", "application/json, */*").DoRaw(ctx)
}
