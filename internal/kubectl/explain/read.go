package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

// Explainer answers about the objects of one namespace.
type Explainer struct {
	Cluster   *kubeapi.Cluster
	AWS       account.Options
	Namespace string
	// Flags are the kubectl flags that select the cluster. They are added to each suggested command.
	Flags []string
}

// Pod explains each EBS volume of a pod.
func (e Explainer) Pod(ctx context.Context, name string) (Report, error) {
	pod, err := kube.Get(ctx, e.Cluster.CoreV1().Pods(e.Namespace), name)
	if err != nil {
		return Report{}, fmt.Errorf("in namespace %s: %w", e.Namespace, err)
	}
	var all []*volumeState
	for _, v := range pod.Spec.Volumes {
		if name := kube.ClaimBehind(pod, v); name != "" {
			all = append(all, &volumeState{claimName: name, pod: pod})
		} else if inline := v.AWSElasticBlockStore; inline != nil {
			all = append(all, &volumeState{id: kube.HandleID[volume.ID](inline.VolumeID), pod: pod})
		}
	}
	return e.explain(ctx, Report{Kind: "Pod", Name: name}, all)
}

// Claim explains a claim's volume. If several pods use it, it reports on one that is not running yet.
func (e Explainer) Claim(ctx context.Context, name string) (Report, error) {
	claim, err := kube.Get(ctx, e.Cluster.CoreV1().PersistentVolumeClaims(e.Namespace), name)
	if err != nil {
		return Report{}, fmt.Errorf("in namespace %s: %w", e.Namespace, err)
	}
	return e.explain(ctx, Report{Kind: "PersistentVolumeClaim", Name: name}, []*volumeState{{claimName: name, claim: claim}})
}

func (e Explainer) explain(ctx context.Context, report Report, all []*volumeState) (Report, error) {
	report.Namespace, report.State, report.Volumes = e.Namespace, Done, []VolumeReport{}
	rd := &reader{Explainer: e, controllers: map[keys.Driver][]kubeapi.DriverPod{}}
	rd.drivers, rd.err = e.Cluster.Drivers(ctx)
	for _, vs := range all {
		rd.readClaim(ctx, vs)
	}
	if all = slices.DeleteFunc(all, func(vs *volumeState) bool { return !vs.findDriver(rd.drivers) }); len(all) == 0 {
		return report, rd.err
	}
	rd.readRelated(ctx, all)
	if rd.err != nil {
		return report, rd.err
	}
	if len(rd.forbidden) > 0 {
		report.Notes = append(report.Notes, "You may not read "+terminal.Abbreviate(rd.forbidden)+", so a cause may be missed.")
	}
	report.now = rd.Cluster.Now()
	for _, vs := range all {
		vs.now = report.now
	}
	note, err := rd.readEC2(ctx, all)
	if note != "" {
		report.Notes = append(report.Notes, note)
	}
	for _, vs := range all {
		report.add(vs.report())
		report.Notes = append(report.Notes, vs.notes...)
	}
	return report, err
}

// reader reads the objects. What the user may not read stays unknown; any other error fails the command.
type reader struct {
	Explainer
	drivers kubeapi.Drivers
	// controllers has an entry for each driver whose pods could be listed.
	controllers map[keys.Driver][]kubeapi.DriverPod
	forbidden   []string
	err         error
}

// checkRead records a read's error, and reports whether the read gave an answer. NotFound is an answer.
func (rd *reader) checkRead(kind string, err error) bool {
	switch {
	case err == nil || apierrors.IsNotFound(err):
		return true
	case !apierrors.IsForbidden(err):
		rd.err = cmp.Or(rd.err, err)
	case !slices.Contains(rd.forbidden, kind):
		rd.forbidden = append(rd.forbidden, kind)
	}
	return false
}

// get returns an object or nil, and whether it is known not to exist.
func get[T kube.Object](ctx context.Context, rd *reader, kind string, client kube.Getter[T], name string) (object T, missing bool) {
	if name == "" || rd.err != nil {
		return object, false
	}
	found, err := kube.Get(ctx, client, name)
	if err != nil {
		return object, rd.checkRead(kind, err)
	}
	return found, false
}

func (rd *reader) readClaim(ctx context.Context, vs *volumeState) {
	if vs.claim == nil {
		vs.claim, vs.claimMissing = get(ctx, rd, "claims", rd.Cluster.CoreV1().PersistentVolumeClaims(rd.Namespace), vs.claimName)
	}
	if vs.claim == nil {
		return
	}
	vs.class, vs.classMissing = get(ctx, rd, "StorageClasses", rd.Cluster.StorageV1().StorageClasses(), kubeapi.ClassName(vs.claim))
	vs.pv, vs.pvMissing = get(ctx, rd, "PersistentVolumes", rd.Cluster.CoreV1().PersistentVolumes(), vs.claim.Spec.VolumeName)
}

func (rd *reader) readRelated(ctx context.Context, all []*volumeState) {
	rd.readPods(ctx, all)
	err := kubeapi.Each(ctx, "VolumeAttachments", rd.Cluster.StorageV1().VolumeAttachments(), kubeapi.Everything, func(va *storagev1.VolumeAttachment) {
		for _, vs := range all {
			if vs.isAttachedBy(va) {
				vs.attachments = append(vs.attachments, va)
			}
		}
	})
	attachmentsKnown := rd.checkRead("VolumeAttachments", err)
	nodesOf := map[keys.Driver]map[string]*node{}
	for _, vs := range all {
		if nodesOf[vs.driver] == nil {
			nodesOf[vs.driver] = map[string]*node{}
		}
		nodes := nodesOf[vs.driver]
		vs.namespace, vs.attachmentsKnown, vs.controllerDown, vs.nodes, vs.siblings = rd.Namespace, attachmentsKnown, rd.controllerDown(ctx, vs.driver), nodes, all
		vs.kubectlFlags = shellWords(rd.Flags)
		for _, name := range vs.nodeNames() {
			if nodes[name] == nil {
				nodes[name] = rd.readNode(ctx, vs.driver, name)
			}
		}
		for _, va := range vs.attachments {
			// The annotation still names the right instance after the Node is deleted, or a new instance takes its name.
			n := nodes[va.Spec.NodeName]
			n.instance = cmp.Or(kube.TargetOf(vs.driver, va).Instance, n.instance)
		}
		rd.readFailover(ctx, vs)
		if vs.claim != nil {
			vs.claimEvents = rd.readEvents(ctx, vs.claim)
		}
		if vs.pod != nil {
			vs.podEvents = rd.readEvents(ctx, vs.pod)
		}
	}
}

func (rd *reader) readPods(ctx context.Context, all []*volumeState) {
	rd.checkRead("pods", kubeapi.Each(ctx, "pods", rd.Cluster.CoreV1().Pods(rd.Namespace), kubeapi.Everything, func(pod *corev1.Pod) {
		for _, vs := range all {
			if vs.isUsedBy(pod) && !kube.Finished(pod) {
				vs.users = append(vs.users, pod)
			}
		}
	}))
	for _, vs := range all {
		if vs.pod == nil && len(vs.users) > 0 {
			vs.pod = slices.MinFunc(vs.users, func(a, b *corev1.Pod) int { return cmp.Compare(podRank(a), podRank(b)) })
		}
	}
}

// podRank orders the pods of a claim: those that wait first, then terminating ones, then running ones.
func podRank(pod *corev1.Pod) int {
	switch {
	case pod.DeletionTimestamp != nil:
		return 1
	case started(pod):
		return 2
	}
	return 0
}

func (rd *reader) readEvents(ctx context.Context, object metav1.Object) []*corev1.Event {
	// Select by UID, because a StatefulSet reuses its pods' names.
	options := metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(object.GetUID())}
	namespace := cmp.Or(object.GetNamespace(), metav1.NamespaceDefault)
	events, err := kubeapi.All[*corev1.Event](ctx, "Events", rd.Cluster.CoreV1().Events(namespace), options)
	rd.checkRead("the Events in "+namespace, err)
	return events
}

// readFailover reads failover's Events about the volume's unreachable nodes. They are on the Node, or on the VolumeAttachment if the Node is gone.
func (rd *reader) readFailover(ctx context.Context, vs *volumeState) {
	for _, va := range vs.attachments {
		switch n := vs.nodes[va.Spec.NodeName]; {
		case n.gone:
			n.events = append(n.events, rd.readEvents(ctx, va)...)
		case n.unreachable():
			n.events = rd.readEvents(ctx, n.object)
		}
	}
}

func (rd *reader) readNode(ctx context.Context, driver keys.Driver, name string) *node {
	n := &node{name: name}
	n.object, n.gone = get(ctx, rd, "nodes", rd.Cluster.CoreV1().Nodes(), name)
	if n.object != nil {
		n.instance = kubeapi.InstanceOf(n.object)
	}
	csiNode, missing := get(ctx, rd, "CSINodes", rd.Cluster.StorageV1().CSINodes(), name)
	n.unregistered = missing || (csiNode != nil && kube.NodeDriver(driver, csiNode) == nil)
	if n.unregistered && !n.gone {
		pods, err := rd.Cluster.DriverPods(ctx, driver.AppNodePlugin(), name)
		switch {
		case !rd.checkRead("the driver's pods", err):
		case len(pods) == 0:
			n.plugin = &Evidence{Source: "DaemonSet " + driver.AppNodePlugin(), Message: "it has no pod on " + name}
		case !pods[0].Ready():
			n.plugin = rd.notReady(ctx, pods[0])
		}
	}
	return n
}

func (rd *reader) controllerPods(ctx context.Context, driver keys.Driver) (pods []kubeapi.DriverPod, known bool) {
	if pods, known = rd.controllers[driver]; known {
		return pods, true
	}
	pods, err := rd.Cluster.DriverPods(ctx, driver.AppController(), "")
	if known = rd.checkRead("the driver's pods", err); known {
		rd.controllers[driver] = pods
	}
	return pods, known
}

// controllerDown says why no controller is ready, or returns nil if one is.
func (rd *reader) controllerDown(ctx context.Context, driver keys.Driver) *Evidence {
	pods, known := rd.controllerPods(ctx, driver)
	switch {
	case !known || slices.ContainsFunc(pods, kubeapi.DriverPod.PluginReady):
		return nil
	case len(pods) == 0:
		return &Evidence{Source: "Deployment " + driver.AppController(), Message: "it has no pod in any namespace"}
	}
	return rd.notReady(ctx, pods[0])
}

func (rd *reader) notReady(ctx context.Context, pod kubeapi.DriverPod) *Evidence {
	return &Evidence{Source: fmt.Sprintf("Pod %s/%s", pod.Namespace, pod.Name), Message: rd.Cluster.WhyNotReady(ctx, pod)}
}
