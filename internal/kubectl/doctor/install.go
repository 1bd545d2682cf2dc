package doctor

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

var (
	// oldestKubernetes is the chart's kubeVersion.
	oldestKubernetes = version.MajorMinor(1, 33)
	// Before mutableLimits the API server drops the CSIDriver's nodeAllocatableUpdatePeriodSeconds, unless a feature gate is set.
	mutableLimits = version.MajorMinor(1, 35)
)

const installAdvice = "Install Cleat: see docs/install.md."

func (ch *checker) checkInstall(ctx context.Context) {
	running, err := version.ParseGeneric(ch.version)
	if err == nil && running.LessThan(oldestKubernetes) {
		ch.record("kubernetes-version", Problem, "Kubernetes %s is older than %s, which Cleat needs.", ch.version, oldestKubernetes).Next = "Upgrade the cluster."
	} else {
		ch.record("kubernetes-version", OK, "Kubernetes %s is supported.", ch.version)
	}
	switch {
	case ch.csiDriver == nil:
		ch.record("csi-driver", Problem, "There is no CSIDriver %s.", ch.driver).Next = installAdvice
	case !ptr.Deref(ch.csiDriver.Spec.AttachRequired, true):
		ch.record("csi-driver", Problem, "The CSIDriver has attachRequired: false, so no volume is ever attached.").Next = "Delete the CSIDriver and apply the install again."
	case err == nil && running.AtLeast(mutableLimits) && ch.csiDriver.Spec.NodeAllocatableUpdatePeriodSeconds == nil:
		ch.record("csi-driver", Warning, "The CSIDriver has no nodeAllocatableUpdatePeriodSeconds, so kubelet never reads a node's attach limit again.").Next =
			"Apply the install again: an older Kubernetes drops that field."
	}
	if len(ch.controllers) == 0 {
		ch.record("controller-pods", Problem, "No namespace has a pod of %s.", ch.driver.AppController()).Next = installAdvice + " If it is installed, scale the Deployment up."
		return
	}
	ch.checkPods(ctx, "controller-pods", "controller", ch.controllers)

	namespaces := map[string]bool{}
	for _, pod := range ch.controllers {
		namespaces[pod.Namespace] = true
	}
	if len(namespaces) > 1 {
		ch.recordObjects("one-controller", Problem, slices.Collect(maps.Keys(namespaces)), "Controllers run in more than one namespace, and Cleat does nothing while they do", "Remove all but one.")
	}
	if pod := ch.controllers[0]; pod.IsCleat() && strings.EqualFold(pod.Flag("attacher"), "false") && pod.Container("csi-attacher") == nil {
		ch.record("attacher", Problem, "The controller has --attacher=false and no csi-attacher beside it, so nothing attaches volumes.").Next = "Remove the flag."
	}
}

// checkPods gives details for only the first few unready pods. The rest usually have the same cause.
func (ch *checker) checkPods(ctx context.Context, id ID, role string, pods []kubeapi.DriverPod) {
	const maxDetailed = 3
	versions := map[string]bool{}
	var unready []kubeapi.DriverPod
	for _, pod := range pods {
		versions[driverVersion(pod)] = true
		if !pod.Ready() {
			unready = append(unready, pod)
		}
	}
	running := strings.Join(slices.Sorted(maps.Keys(versions)), " and ")
	if len(unready) == 0 {
		ch.record(id, OK, "%s ready, running %s.", terminal.Count(len(pods), role+" pod"), running)
		return
	}
	result := Problem
	if role == "controller" && len(unready) < len(pods) {
		result = Warning
	}
	var rest []string
	for i, pod := range unready {
		if i >= maxDetailed {
			rest = append(rest, pod.Name)
			continue
		}
		terminal.SetProgress(ctx, "Asking %s why it is not ready", pod.Name)
		ch.record(id, result, "The %s pod %s is not ready: %s", role, pod.Name, ch.api.WhyNotReady(ctx, pod)).Next =
			"kubectl logs -n " + pod.Namespace + " " + pod.Name + " --all-containers"
	}
	ch.recordObjects(id, result, rest, "More "+role+" pods are not ready", "")
}

func driverVersion(pod kubeapi.DriverPod) string {
	name := "aws-ebs-csi-driver"
	if pod.IsCleat() {
		name = "Cleat"
	}
	image, _, _ := strings.Cut(pod.Plugin().Image, "@")
	if _, tag, ok := strings.Cut(image[strings.LastIndex(image, "/")+1:], ":"); ok {
		return name + " " + tag
	}
	return name
}

func (ch *checker) registered(node *corev1.Node) bool {
	csiNode := ch.csiNodes[node.Name]
	return csiNode != nil && kube.NodeDriver(ch.driver, csiNode) != nil
}

func (ch *checker) checkNodes(ctx context.Context) {
	hasPod := map[string]bool{}
	for _, pod := range ch.nodePlugins {
		hasPod[pod.Spec.NodeName] = true
	}
	var down, withoutPod, unregistered, tainted []string
	healthy, others := 0, 0
	for _, node := range ch.nodes {
		switch {
		case !kubeapi.Serves(node):
			others++
		case kubeapi.ReadyCondition(node).Status != corev1.ConditionTrue:
			down = append(down, node.Name)
		case !hasPod[node.Name]:
			withoutPod = append(withoutPod, node.Name)
		case !ch.registered(node):
			unregistered = append(unregistered, node.Name)
		case slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == ch.driver.StartupTaint() }):
			tainted = append(tainted, node.Name)
		default:
			healthy++
		}
	}
	// A pod on a node that is down says nothing about the install.
	if pods := slices.DeleteFunc(slices.Clone(ch.nodePlugins), func(pod kubeapi.DriverPod) bool {
		return slices.Contains(down, pod.Spec.NodeName)
	}); len(pods) > 0 {
		ch.checkPods(ctx, "node-plugin-pods", "node plugin", pods)
	}
	if healthy > 0 {
		ch.record("node-registration", OK, "The driver is registered with kubelet on %d of %s.", healthy+len(tainted), terminal.Count(len(ch.nodes)-others, "node"))
	}
	ch.recordObjects("node-plugin-coverage", Problem, withoutPod, "No node plugin runs on", "Check the tolerations, nodeSelector and affinity of the DaemonSet "+ch.driver.AppNodePlugin()+".")
	ch.recordObjects("node-registration", Problem, unregistered, "The node plugin has not registered with kubelet on", "Read its log there, and check that --kubelet-registration-path is under kubelet's root directory.")
	ch.recordObjects("startup-taint", Warning, tainted, "The start-up taint is still on", "Read the node plugin's log there; it removes the taint unless DISABLE_TAINT_WATCHER is set.")
	ch.recordObjects("nodes-ready", Warning, down, "Not ready, and so not checked", "kubectl cleat explain shows what a pod there waits for.")
	if others > 0 {
		ch.record("node-kinds", Skipped, "%s of a kind that Cleat does not run on: Fargate, Auto Mode, hybrid, Windows or HyperPod.", terminal.Count(others, "node"))
	}
	if len(ch.nodes) == 0 {
		ch.record("nodes-ready", Warning, "The cluster has no node.")
	}
}

func (ch *checker) checkSnapshots(context.Context) {
	sidecar := slices.ContainsFunc(ch.controllers, func(pod kubeapi.DriverPod) bool { return pod.Container("csi-snapshotter") != nil })
	switch {
	case !ch.snapshotCRDs:
		ch.record("snapshot-crds", Warning, "The snapshot CRDs are not installed, so there are no VolumeSnapshots.").Next =
			"If you want them, install the CRDs and snapshot-controller of kubernetes-csi/external-snapshotter, or the EKS add-on snapshot-controller."
	case !sidecar && len(ch.controllers) > 0:
		result := Warning
		if len(ch.snapshotClasses) > 0 {
			result = Problem
		}
		ch.record("snapshot-sidecar", result, "The snapshot CRDs are there, but the controller has no csi-snapshotter.").Next = "Apply the install again, now that the CRDs exist."
	default:
		ch.record("snapshot-crds", OK, "The snapshot CRDs are installed, with %s for this driver.", terminal.Count(len(ch.snapshotClasses), "VolumeSnapshotClass"))
	}
}

// tagging returns the tag settings of the running controller, and an error if Cleat would reject them.
func (ch *checker) tagging() (t volume.Tagging, err error) {
	if len(ch.controllers) == 0 {
		return t, nil
	}
	pod := ch.controllers[0]
	t = volume.Tagging{ClusterID: pod.Flag("k8s-tag-cluster-id"), WarnOnInvalid: strings.EqualFold(pod.Flag("warn-on-invalid-tag"), "true")}
	if err = cmp.Or(t.AddExtra(pod.Flag("extra-volume-tags")), t.AddExtra(pod.Flag("extra-tags"))); err == nil {
		err = t.Check()
	}
	if err != nil {
		t.Extra = nil
	}
	return t, err
}
