package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// A failoverTest has a StatefulSet of one pod whose nodes keep dying. Before each death it adds a line to a file.
type failoverTest struct {
	*cluster.Cluster
	t       testing.TB
	pod     *corev1.Pod
	written string
}

// newFailoverTest starts the pod on the node that does not have the controller's leader.
func newFailoverTest(t testing.TB, c *cluster.Cluster) *failoverTest {
	leading := c.Leader(leader.ControllerLease).Spec.NodeName
	c.Kubectl("cordon", leading)
	c.CreateStatefulSet(cluster.StatefulSet{Name: "db"})
	s := &failoverTest{Cluster: c, t: t, pod: c.WaitReadyOn("db-0", cluster.OtherNode(leading))}
	c.Kubectl("uncordon", leading)
	return s
}

// write syncs a line to the volume, and returns the pod's node.
func (s *failoverTest) write(line string) cluster.Node {
	s.Exec("db-0", "echo "+line+" >>/data/log; sync /data/log /data")
	s.written += line + "\n"
	return s.Node(s.pod.Spec.NodeName)
}

func (s *failoverTest) setState(n cluster.Node, state ec2sim.State) {
	s.EC2.UpdateInstance(n.InstanceID, func(i *ec2sim.Instance) { i.State = state })
}

func (s *failoverTest) waitMoved() {
	s.t.Helper()
	s.pod = s.WaitReadyOn("db-0", cluster.OtherNode(s.pod.Spec.NodeName))
	if got := s.Exec("db-0", "cat /data/log"); strings.TrimSpace(got) != strings.TrimSpace(s.written) {
		s.t.Fatalf("the volume holds %q, want %q", got, s.written)
	}
}

func (s *failoverTest) deleteNode(n cluster.Node) {
	s.Kubectl("delete", "node", n.Name, "--ignore-not-found")
	s.Eventually("the CSINode has gone with its Node", func() error {
		return cluster.Gone(s.Client.StorageV1().CSINodes().Get(s.t.Context(), n.Name, metav1.GetOptions{}))
	})
}

// replace has a new instance join under the name of a dead one, and waits for its plugin and its controller.
func (s *failoverTest) replace(n cluster.Node) {
	s.deleteNode(n)
	for _, pod := range slices.Concat(s.DriverPods(cluster.Controller), s.DriverPods(cluster.NodePlugin)) {
		if pod.Spec.NodeName == n.Name {
			s.Kubectl("delete", "pod", pod.Name, "--namespace="+pod.Namespace, "--force", "--ignore-not-found")
		}
	}
	n.Replace()
	s.WaitDriver()
}

func (s *failoverTest) node(n cluster.Node) *corev1.Node {
	node, err := s.Client.CoreV1().Nodes().Get(s.t.Context(), n.Name, metav1.GetOptions{})
	s.Must(err)
	return node
}

func (s *failoverTest) inService(n cluster.Node) error {
	if slices.ContainsFunc(s.node(n).Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService }) {
		return errors.New("it is out of service")
	}
	return nil
}

// wantNoFailover lets the controllers read the instance several times, and expects nothing to come of it.
func (s *failoverTest) wantNoFailover(n cluster.Node) {
	s.t.Helper()
	id := s.VolumeID("data-db-0")
	reads, detaches := len(s.CallsFor(n.InstanceID, "DescribeInstances")), len(s.CallsFor(id, "DetachVolume"))
	s.Eventually("Cleat has asked EC2 about the unreachable node", func() error {
		if count := len(s.CallsFor(n.InstanceID, "DescribeInstances")) - reads; count < 6 {
			return fmt.Errorf("it has asked %d times", count)
		}
		return nil
	})
	s.Must(s.inService(n))
	if pod := s.WaitPod("db-0", "exists", func(*corev1.Pod) error { return nil }); pod.UID != s.pod.UID || pod.DeletionTimestamp != nil {
		s.t.Fatal("the pod was deleted")
	}
	if len(s.CallsFor(id, "DetachVolume")) != detaches || s.EC2.Volume(id).Attachment(n.InstanceID).State != ec2sim.Attached {
		s.t.Fatal("the volume was detached")
	}
}

// Kubernetes alone would take six minutes at least, which is longer than any step here waits.
func TestFailover(t *testing.T) {
	s := newFailoverTest(t, cluster.Fresh(t, cluster.Options{
		// It is a minute by default, and is the wait that remains when a Node is deleted first.
		ControllerManagerArgs: []string{"--attach-detach-reconcile-sync-period=2s"},
		Install:               cluster.Install{Patches: []string{oneControllerToANode}},
	}))

	t.Log("the instance is terminated")
	n := s.write("terminated")
	n.Terminate()
	s.waitMoved()
	s.WaitEvent(n.Name, "NodeOutOfService: EC2 says that "+n.InstanceID+" is terminated")
	s.WaitEvent("data-db-0", "FailedOver")
	s.replace(n)

	t.Log("the leaders are on the dead node")
	n = s.write("leaders")
	for _, lease := range []string{leader.ControllerLease, leader.AttacherLease, "external-resizer-ebs-csi-aws-com"} {
		if at := s.Leader(lease).Spec.NodeName; at != n.Name {
			t.Fatalf("the Lease %s is held on %s, want it on %s", lease, at, n.Name)
		}
	}
	n.Terminate()
	s.waitMoved()
	s.replace(n)

	t.Log("the Node is deleted first")
	n = s.write("deleted")
	n.Kill()
	s.deleteNode(n)
	s.setState(n, ec2sim.Terminated)
	s.waitMoved()
	s.replace(n)

	t.Log("the node is cut off while its instance runs")
	n = s.write("lingering")
	reconnect := n.Disconnect()
	s.Eventually("the other node has the leader", func() error {
		if s.Leader(leader.ControllerLease).Spec.NodeName == n.Name {
			return errors.New("it has not")
		}
		return nil
	})
	s.wantNoFailover(n)

	t.Log("the instance lingers in shutting-down")
	s.setState(n, ec2sim.ShuttingDown)
	s.wantNoFailover(n)
	n.Terminate()
	s.waitMoved()

	t.Log("a new instance takes over the Node, and renews its Lease")
	if s.inService(n) == nil {
		t.Fatal("the dead node has no taint to remove")
	}
	reconnect()
	n.Replace()
	s.Eventually("the taint is removed", func() error { return s.inService(n) })
	for _, call := range s.EC2.Calls("DetachVolume") {
		if call.Params.Has("Force") {
			t.Errorf("a detach was forced: %v", call.Params)
		}
	}
}

// The out-of-service taint would let Kubernetes delete every pod of the node, also one that is exempt.
func TestFailoverSparesAnExemptPod(t *testing.T) {
	s := newFailoverTest(t, cluster.Fresh(t, cluster.Options{
		ControllerManagerArgs: []string{"--attach-detach-reconcile-sync-period=2s", "--node-monitor-grace-period=35s", "--node-monitor-period=1s"},
	}))
	s.CreateClaim(cluster.Claim{Name: "exempt"})
	exempt := s.RunPod(cluster.Pod{Name: "exempt", Claim: "exempt", Node: s.pod.Spec.NodeName, Edit: func(pod *corev1.Pod) {
		pod.Annotations = map[string]string{"ebs.csi.aws.com/failover": "off"}
	}})

	n := s.write("terminated")
	n.Terminate()
	s.waitMoved()

	s.Must(s.inService(n))
	if pod, err := s.Client.CoreV1().Pods(s.Namespace).Get(t.Context(), exempt.Name, metav1.GetOptions{}); err != nil || pod.DeletionTimestamp != nil {
		t.Errorf("the exempt pod was deleted: %v", err)
	}
	if a := s.Attachments(s.PV("exempt").Name); len(a) != 1 || a[0].DeletionTimestamp != nil {
		t.Errorf("the exempt pod's volume has the VolumeAttachments %+v", a)
	}
}

// With one node left, the scheduler would put both controllers there, and both would die with it.
const oneControllerToANode = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: ebs-csi-controller, namespace: kube-system}
spec:
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: ebs-csi-controller}}}`

// BenchmarkFailover times from EC2's first "terminated" to the pod being ready on the other node.
// The node dies at that same moment, so none of the time that it takes to notice is hidden.
func BenchmarkFailover(b *testing.B) {
	for _, run := range []struct {
		name, mode string
		samples    int
		leader     bool
	}{{"act", "act", 5, false}, {"leader", "act", 5, true}, {"off", "off", 2, false}} {
		b.Run(run.name, func(b *testing.B) {
			s := newFailoverTest(b, cluster.ForBenchmark(b, cluster.Options{
				Install: cluster.Install{ControllerArgs: []string{"--failover=" + run.mode}, Patches: []string{oneControllerToANode}},
			}))
			var took []time.Duration
			for i := range run.samples {
				s.moveTo(run.leader)
				// Deaths are spread over the 10 s between two renewals of the node's Lease.
				n := s.write(fmt.Sprint(i))
				time.Sleep(rand.N(10 * time.Second))
				took = append(took, s.timeFailover(n))
				b.Log(took[i])
				s.replace(n)
			}
			b.ReportMetric(median(took).Seconds(), "median-s")
			b.ReportMetric(slices.Max(took).Seconds(), "max-s")
		})
	}
}

func median(samples []time.Duration) time.Duration {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// moveTo puts the pod on the node that has the leader, or on the other.
func (s *failoverTest) moveTo(withLeader bool) {
	from := s.pod.Spec.NodeName
	if (s.Leader(leader.ControllerLease).Spec.NodeName == from) == withLeader {
		return
	}
	s.Kubectl("cordon", from)
	s.DeletePod("db-0")
	s.pod = s.WaitReadyOn("db-0", cluster.OtherNode(from))
	s.Kubectl("uncordon", from)
}

// timeFailover also does what a cloud controller manager does, and deletes the Node once it is not ready.
// Without that, and without failover, the pod would never move.
func (s *failoverTest) timeFailover(n cluster.Node) time.Duration {
	n.Terminate()
	began := time.Now()
	for deleted := false; time.Since(began) < 15*time.Minute; time.Sleep(250 * time.Millisecond) {
		pod, err := s.Client.CoreV1().Pods(s.Namespace).Get(s.t.Context(), "db-0", metav1.GetOptions{})
		if err == nil && pod.Spec.NodeName != n.Name && cluster.Ready(pod) == nil {
			break
		}
		if !deleted && slices.ContainsFunc(s.node(n).Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue
		}) {
			s.deleteNode(n)
			deleted = true
		}
	}
	took := time.Since(began)
	s.waitMoved()
	return took
}
