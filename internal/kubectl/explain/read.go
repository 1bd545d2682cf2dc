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
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// reader reads the objects. What the user may not read stays unknown; any other error fails the command.
type reader struct {
	Explainer
	drivers kubeapi.Drivers
	// controllers has an entry for each driver whose pods could be listed.
	controllers map[keys.Driver][]kubeapi.DriverPod
	claims      map[string]*corev1.PersistentVolumeClaim
	// podList and released are nil until they are read. released are the volumes of the namespace's deleted claims.
	podList  []*corev1.Pod
	released []*corev1.PersistentVolume

	forbidden []string
	err       error
}

func (e Explainer) newReader(ctx context.Context) *reader {
	rd := &reader{Explainer: e, controllers: map[keys.Driver][]kubeapi.DriverPod{}, claims: map[string]*corev1.PersistentVolumeClaim{}}
	rd.drivers, rd.err = e.Cluster.Drivers(ctx)
	return rd
}

func (rd *reader) explain(ctx context.Context, report Report, all []*volumeState) (Report, error) {
	report.Namespace, report.State, report.Volumes = rd.Namespace, Done, []VolumeReport{}
	for _, vs := range all {
		rd.readClaim(ctx, vs)
	}
	if all = slices.DeleteFunc(all, func(vs *volumeState) bool { return !vs.findDriver(rd.drivers) }); len(all) == 0 {
		return report, rd.err
	}
	rd.readRelated(ctx, all)
	mountsNote := rd.readMounts(ctx, all)
	if rd.err != nil {
		return report, rd.err
	}
	report.now = rd.Cluster.Now()
	var sources []*snapshotState
	for _, vs := range all {
		if vs.now = report.now; vs.source != nil {
			sources = append(sources, vs.source)
		}
	}
	ec2Note, err := rd.readEC2(ctx, all, sources)
	report.Notes = rd.notes(mountsNote, ec2Note)
	for _, vs := range all {
		report.Volumes = append(report.Volumes, vs.report())
		report.Notes = append(report.Notes, vs.notes...)
	}
	report.conclude()
	return report, err
}

// notes says what the user may not read, and adds those of more that are not empty.
func (rd *reader) notes(more ...string) (notes []string) {
	if len(rd.forbidden) > 0 {
		notes = append(notes, "You may not read "+terminal.Abbreviate(rd.forbidden)+", so a cause may be missed.")
	}
	return append(notes, slices.DeleteFunc(more, func(note string) bool { return note == "" })...)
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

func (rd *reader) claim(ctx context.Context, name string) (claim *corev1.PersistentVolumeClaim, missing bool) {
	if claim = rd.claims[name]; claim == nil {
		claim, missing = get(ctx, rd, "claims", rd.Cluster.CoreV1().PersistentVolumeClaims(rd.Namespace), name)
		rd.claims[name] = claim
	}
	return claim, missing
}

func (rd *reader) readClaim(ctx context.Context, vs *volumeState) {
	if vs.claimName == "" {
		return
	}
	if vs.claim == nil {
		vs.claim, vs.claimMissing = rd.claim(ctx, vs.claimName)
	}
	if pv := rd.formerVolume(ctx, vs.claimName); pv != nil {
		vs.former = rd.readRetention(ctx, pv)
	}
	if vs.claim == nil {
		return
	}
	storage := rd.Cluster.StorageV1()
	vs.class, vs.classMissing = get(ctx, rd, "StorageClasses", storage.StorageClasses(), kubeapi.ClassName(vs.claim))
	vs.pv, vs.pvMissing = get(ctx, rd, "PersistentVolumes", rd.Cluster.CoreV1().PersistentVolumes(), vs.claim.Spec.VolumeName)
	vs.attributes, vs.attributesMissing = get(ctx, rd, "VolumeAttributesClasses", storage.VolumeAttributesClasses(), ptr.Deref(vs.claim.Spec.VolumeAttributesClassName, ""))
	if vs.pvName() == "" {
		rd.readSource(ctx, vs)
		if vs.class != nil {
			if _, mistyped := rd.drivers.Mistyped(vs.class.Provisioner); mistyped {
				csiDrivers, err := kubeapi.ByName[*storagev1.CSIDriver](ctx, "CSIDrivers", storage.CSIDrivers())
				rd.checkRead("CSIDrivers", err)
				vs.provisionerMissing = csiDrivers[vs.class.Provisioner] == nil
			}
		}
		if vs.class != nil && len(vs.class.AllowedTopologies) > 0 {
			vs.clusterZones = rd.readClusterZones(ctx)
		}
	}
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
		vs.namespace, vs.attachmentsKnown, vs.controllerDown, vs.nodes = rd.Namespace, attachmentsKnown, rd.controllerDown(ctx, vs.driver), nodes
		vs.siblings = slices.DeleteFunc(slices.Clone(all), func(other *volumeState) bool { return other.podName() != vs.podName() })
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
		rd.readDoomed(ctx, vs)
		if vs.pv != nil && (vs.unclaimed || vs.claim.DeletionTimestamp != nil) {
			vs.retention = rd.readRetention(ctx, vs.pv)
		}
		if vs.unclaimed {
			vs.pvEvents = rd.readEvents(ctx, vs.pv)
		}
		if vs.claim != nil {
			vs.claimEvents = rd.readEvents(ctx, vs.claim)
		}
		if vs.pod != nil {
			vs.podEvents = rd.readEvents(ctx, vs.pod)
		}
	}
}

func (rd *reader) pods(ctx context.Context) (_ []*corev1.Pod, err error) {
	if rd.podList == nil {
		rd.podList, err = kubeapi.All[*corev1.Pod](ctx, "pods", rd.Cluster.CoreV1().Pods(rd.Namespace), kubeapi.Everything)
	}
	return rd.podList, err
}

func (rd *reader) readPods(ctx context.Context, all []*volumeState) {
	pods, err := rd.pods(ctx)
	rd.checkRead("pods", err)
	for _, pod := range pods {
		for _, vs := range all {
			if vs.isUsedBy(pod) && !kube.Finished(pod) {
				vs.users = append(vs.users, pod)
			}
		}
	}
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
		if rd.checkRead("the driver's pods", err) {
			n.plugin = rd.pluginDown(ctx, driver, name, pods)
		}
	}
	return n
}

// pluginDown says why a node has no ready node plugin, or returns nil if it has one.
func (rd *reader) pluginDown(ctx context.Context, driver keys.Driver, node string, pods []kubeapi.DriverPod) *Evidence {
	switch {
	case len(pods) == 0:
		return &Evidence{Source: "DaemonSet " + driver.AppNodePlugin(), Message: "it has no pod on " + node}
	case !pods[0].Ready():
		return rd.notReady(ctx, pods[0])
	}
	return nil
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
