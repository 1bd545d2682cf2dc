package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

// A machine is the node NAME on the instance i-NAME, whose pod NAME uses the claim NAME and the volume vol-NAME.
type machine struct {
	instance   volume.InstanceID
	node       *corev1.Node
	csiNode    *storagev1.CSINode
	lease      *coordinationv1.Lease
	pod        *corev1.Pod
	claim      *corev1.PersistentVolumeClaim
	attachment *storagev1.VolumeAttachment
}

// fixture is a cluster with the machine "a". No Lease is renewed unless the test does it.
type fixture struct {
	*testing.T
	machine
	api     *kubetest.API
	config  config
	metrics *prometheus.Registry
	stop    func()

	mu           sync.Mutex
	instances    map[volume.InstanceID]volume.Instance
	volumes      map[volume.ID]volume.Volume
	script       []volume.InstanceState // what the next reads show of "a"
	outage       bool
	queueing     time.Duration // before the next read is sent
	calls        int
	lagAllowance time.Duration
	steps        []string
	after        func(step string)
	fence        func() error
}

func withFixture(t *testing.T, test func(f *fixture)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t, api: kubetest.New(t), instances: map[volume.InstanceID]volume.Instance{}, lagAllowance: 8 * time.Second, stop: func() {}, after: func(string) {}}
		f.fence = func() error { return nil }
		f.machine = f.add("a")
		f.config = config{Settings: defaultSettings(), Cloud: f, Env: feature.Env{
			Namespace: "kube-system", Events: f.api.Recorder(), Log: kubetest.Log(t),
		}}
		f.config.Settings.Mode = automation.Act
		f.api.PrependReactor("delete", "*", f.delete)
		f.api.PrependReactor("patch", "nodes", func(action clienttesting.Action) (bool, runtime.Object, error) {
			patch, step := action.(clienttesting.PatchAction), "untaint "
			if strings.Contains(string(patch.GetPatch()), valuePrefix) {
				step = "taint "
			}
			f.record(step + patch.GetName())
			return false, nil, nil
		})
		test(f)
	})
}

func (f *fixture) add(name string) machine {
	m := machine{instance: volume.InstanceID("i-" + name), pod: kubetest.Pod(name, name, name)}
	m.node = &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.NodeSpec{ProviderID: "aws:///us-east-1a/i-" + name}}
	m.csiNode = kubetest.CSINode(name, m.instance)
	// The node's clock is a day behind.
	m.lease = &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Namespace: corev1.NamespaceNodeLease, Name: name},
		Spec:       coordinationv1.LeaseSpec{LeaseDurationSeconds: new(int32(40)), RenewTime: &metav1.MicroTime{Time: time.Now().Add(-24 * time.Hour)}},
	}
	var pv *corev1.PersistentVolume
	pv, m.claim = kubetest.Bound(name, volume.ID("vol-"+name))
	m.attachment = kubetest.Attachment(pv, name)
	m.attachment.Name, m.attachment.Finalizers, m.attachment.Status.Attached = name, []string{kubetest.AttacherFinalizer}, true
	m.attachment.Annotations = map[string]string{inventory.NodeIDAnnotation: string(m.instance)}
	for _, object := range []kube.Object{m.node, m.csiNode, m.lease, m.pod, pv, m.claim, m.attachment} {
		f.api.Put(object)
	}
	f.set(m, volume.InstanceRunning)
	return m
}

// follow starts a new process, and returns how to make it the leader.
func (f *fixture) follow() (lead func()) {
	f.stop()
	f.metrics = prometheus.NewRegistry()
	f.config.Inventory, f.config.Metrics = inventory.New(f.api, f.api.Client), f.metrics
	runner, elected := feature.NewRunner(f.config.Env, driver.ControllerConfig{}, newController(f.config).spec()), make(chan struct{})
	f.stop = kubetest.Start(f, func(ctx context.Context) {
		runner.Run(ctx, func(ctx context.Context, _ string, work func(context.Context)) {
			select {
			case <-elected:
				work(handover.WithFence(ctx, f.fence))
			case <-ctx.Done():
			}
		})
	})
	return func() {
		close(elected)
		synctest.Wait()
	}
}

func (f *fixture) start() { f.follow()() }

func (f *fixture) set(m machine, state volume.InstanceState) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.instances[m.instance] = volume.Instance{ID: m.instance, State: state}
}

func (f *fixture) renew() {
	kubetest.Edit(f.api, f.lease, func(l *coordinationv1.Lease) { l.Spec.RenewTime.Time = l.Spec.RenewTime.Add(10 * time.Second) })
}

func (f *fixture) deleteNode() {
	f.api.Delete(f.node)
	f.api.Delete(f.csiNode)
	f.api.Delete(f.lease)
}

func annotate[T kube.Object](f *fixture, object T, key, value string) {
	kubetest.Edit(f.api, object, func(o T) { o.SetAnnotations(map[string]string{key: value}) })
}

func (f *fixture) delayNextRead(d time.Duration) (was time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	was, f.queueing = f.queueing, d
	return was
}

func (f *fixture) Instances(ctx context.Context, ids []volume.InstanceID) (map[volume.InstanceID]volume.Instance, error) {
	if err := sleep.For(ctx, f.delayNextRead(0)); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.calls += (len(ids) + 199) / 200
	if f.outage {
		return nil, errors.New("EC2 is down")
	}
	found := map[volume.InstanceID]volume.Instance{}
	for _, id := range ids {
		if instance, ok := f.instances[id]; ok {
			found[id] = instance
		}
	}
	if len(f.script) > 0 {
		found[f.instance], f.script = volume.Instance{ID: f.instance, State: f.script[0]}, f.script[1:]
	}
	return found, nil
}

func (f *fixture) Volumes(context.Context, []volume.ID) (map[volume.ID]volume.Volume, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.volumes, nil
}

func (f *fixture) ForceDetach(_ context.Context, id volume.ID, from volume.InstanceID) (bool, error) {
	f.record(fmt.Sprintf("force %s %s", id, from))
	return true, nil
}

func (f *fixture) ReadLagAllowance() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.lagAllowance
}

func (f *fixture) ec2Calls() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.calls
}

// delete keeps preconditions and finalizers, which the fake does not.
func (f *fixture) delete(action clienttesting.Action) (bool, runtime.Object, error) {
	request := action.(clienttesting.DeleteAction)
	stored, err := f.api.Tracker().Get(action.GetResource(), action.GetNamespace(), request.GetName())
	if err != nil {
		return true, nil, err
	}
	object, options := stored.(kube.Object), request.GetDeleteOptions()
	if *options.Preconditions.UID != object.GetUID() {
		return true, nil, apierrors.NewConflict(action.GetResource().GroupResource(), object.GetName(), errors.New("another has the name"))
	}
	if _, isPod := object.(*corev1.Pod); isPod && *options.GracePeriodSeconds != 0 {
		f.Error("a pod was given a grace period, which nobody would end")
	}
	kubetest.Edit(f.api, object, func(o kube.Object) {
		o.SetDeletionTimestamp(new(metav1.Now()))
		o.SetDeletionGracePeriodSeconds(new(int64(0)))
	})
	f.record("delete " + action.GetResource().Resource + "/" + object.GetName())
	return true, nil, nil
}

func (f *fixture) record(step string) {
	f.mu.Lock()
	f.steps = append(f.steps, step)
	f.mu.Unlock()
	f.after(step)
}

// taken lets time pass, and returns the steps since it was last called.
func (f *fixture) taken(d time.Duration) []string {
	kubetest.Pass(d)
	f.mu.Lock()
	defer f.mu.Unlock()
	steps := f.steps
	f.steps = nil
	return steps
}

func (f *fixture) within(d time.Duration, steps ...string) {
	f.Helper()
	kubetest.Want(f, "steps", f.taken(d), steps...)
}

func (f *fixture) wantEvent(start, text string) {
	f.Helper()
	events := f.api.Events()
	if !slices.ContainsFunc(events, func(e string) bool { return strings.HasPrefix(e, start) && strings.Contains(e, text) }) {
		f.Errorf("no Event %q holds %q: %q", start, text, events)
	}
}

func (f *fixture) taints() (taints []string) {
	node, _ := kubetest.Read(f.api, f.node)
	for _, t := range node.Spec.Taints {
		taints = append(taints, t.ToString())
	}
	return taints
}

// overdueNodes lists the gauge's states that are not zero.
func (f *fixture) overdueNodes() (states []string) {
	families, err := f.metrics.Gather()
	if err != nil {
		f.Fatal(err)
	}
	for _, family := range families {
		for _, m := range family.Metric {
			if family.GetName() == "cleat_failover_silent_nodes" && m.GetGauge().GetValue() != 0 {
				states = append(states, fmt.Sprint(m.Label[0].GetValue(), " ", m.GetGauge().GetValue()))
			}
		}
	}
	return states
}
