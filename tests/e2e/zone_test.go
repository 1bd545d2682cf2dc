package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
	"github.com/cleat/cleat/tests/internal/cluster"
)

const (
	multiAZClass = `{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: multi-az}, provisioner: ebs.csi.aws.com,
		volumeBindingMode: WaitForFirstConsumer, parameters: {configurationType: multi-az-1}}`
	// A record is acknowledged on the node once it is synced, so that the node's end does not lose the acknowledgement.
	writeRecords = `trap "exit 0" TERM; touch /data/log; sync /data; i=$(wc -l </data/log)
		while :; do i=$((i+1)); echo $i $POD >>/data/log; sync /data/log; echo $i $POD >>/node/$HOSTNAME.acks; sleep 0.2; done`
	outOfService = corev1.TaintNodeOutOfService + "=nodeshutdown:NoExecute"
)

var allNodes = []string{cluster.Node1, cluster.Node2, cluster.Node3}

// A zoneWriter is a StatefulSet of one pod that keeps writing records to a Multi-AZ volume.
type zoneWriter struct {
	*cluster.Cluster
	t          *testing.T
	pod, claim string
	// current is the pod after the last move.
	current *corev1.Pod
	moves   int
}

func zoneCluster(t *testing.T, controllerArgs ...string) *cluster.Cluster {
	c := cluster.Fresh(t, cluster.Options{
		SecondZone:            true,
		ControllerManagerArgs: []string{"--attach-detach-reconcile-sync-period=2s", "--node-monitor-grace-period=35s", "--node-monitor-period=1s"},
		Install:               cluster.Install{ControllerArgs: controllerArgs, Patches: []string{oneControllerToANode}},
	})
	c.Apply(multiAZClass)
	return c
}

// startZoneWriter starts the pod on the one node of the second zone.
func startZoneWriter(t *testing.T, c *cluster.Cluster, name string) *zoneWriter {
	c.Kubectl("cordon", cluster.Node1, cluster.Node2)
	c.CreateStatefulSet(cluster.StatefulSet{Name: name, Claim: cluster.Claim{Class: "multi-az"}, Pod: cluster.Pod{Edit: func(pod *corev1.Pod) {
		app := &pod.Spec.Containers[0]
		app.Command = []string{"sh", "-ec", writeRecords}
		app.Env = []corev1.EnvVar{{Name: "POD", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}}}}
		app.VolumeMounts = append(app.VolumeMounts, corev1.VolumeMount{Name: "node", MountPath: "/node"})
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "node", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/var/log"}}})
	}}})
	w := &zoneWriter{Cluster: c, t: t, pod: name + "-0", claim: "data-" + name + "-0"}
	w.current = c.WaitReadyOn(w.pod, cluster.Node3)
	c.Kubectl("uncordon", cluster.Node1, cluster.Node2)
	w.wantIntact()
	return w
}

func (w *zoneWriter) node() cluster.Node { return w.Node(w.current.Spec.NodeName) }

func (w *zoneWriter) volume() ec2sim.Volume { return w.EC2.Volume(w.VolumeID(w.claim)) }

func (w *zoneWriter) acknowledged() (records []string) {
	for _, name := range allNodes {
		records = slices.AppendSeq(records, strings.Lines(w.Node(name).Log(w.pod+".acks")))
	}
	return records
}

// wantWriting needs no API, so it also works on a node that is cut off.
func (w *zoneWriter) wantWriting() {
	w.t.Helper()
	count := func() int { return strings.Count(w.node().Log(w.pod+".acks"), string(w.current.UID)) }
	before := count()
	w.Eventually("the pod "+w.pod+" goes on writing", func() error {
		if count() == before {
			return fmt.Errorf("it stands at %d records", before)
		}
		return nil
	})
}

// wantIntact checks the whole history: the records, the failovers, and who could write.
func (w *zoneWriter) wantIntact() {
	w.t.Helper()
	w.wantWriting()
	acknowledged := w.acknowledged()
	stored := slices.Collect(strings.Lines(w.Exec(w.pod, countLines+" >/dev/null; cat /data/log") + "\n"))
	for _, record := range acknowledged {
		if !slices.Contains(stored, record) {
			w.t.Fatalf("%s has lost the synced record %q", w.claim, record)
		}
	}
	v := w.volume()
	if failovers := w.EC2.Failovers(v.ID); len(failovers) != w.moves || v.Zone != w.node().Zone {
		w.t.Fatalf("after %d moves %s is active in %s, its pod is in %s, and its failovers are %+v", w.moves, w.claim, v.Zone, w.node().Zone, failovers)
	}
	for _, version := range w.EC2.VolumeHistory(v.ID) {
		if writers := version.Value.Writers; len(writers) > 1 {
			w.t.Fatalf("at %s, %v could all write to %s", version.Since, writers, w.claim)
		}
	}
}

func (w *zoneWriter) waitMoved() {
	w.t.Helper()
	from := w.node().Zone
	w.current = w.WaitPod(w.pod, "is ready outside "+from, func(pod *corev1.Pod) error {
		if pod.Spec.NodeName == "" || w.Node(pod.Spec.NodeName).Zone == from {
			return fmt.Errorf("it is on node %q", pod.Spec.NodeName)
		}
		return cluster.Ready(pod)
	})
	w.moves++
	w.wantIntact()
}

// wantRecovered waits until nothing is left of a lost zone's hold on the volume.
func (w *zoneWriter) wantRecovered() {
	w.t.Helper()
	w.Eventually(w.claim+" is attached only where its pod is, and in sync", func() error {
		if v := w.volume(); len(v.Attachments) != 1 || v.Replication != ec2sim.InSync {
			return fmt.Errorf("it is %s, and has the attachments %+v", v.Replication, v.Attachments)
		}
		return nil
	})
	w.WaitAttached(w.PV(w.claim).Name)
	w.Eventually("the node that was cut off has let go of "+w.claim, func() error {
		if inUse := w.Kubectl("get", "node", cluster.Node3, "--output=jsonpath={.status.volumesInUse}"); strings.Contains(inUse, w.volume().ID) {
			return errors.New("kubelet has it in use")
		}
		return nil
	})
	if pod := w.WaitReady(w.pod); pod.UID != w.current.UID || pod.Status.ContainerStatuses[0].RestartCount > 0 {
		w.t.Errorf("the zone's return disturbed the pod %s", w.pod)
	}
	w.wantIntact()
}

// waitInSync returns once no read can show a standby as behind. A read that shows it in sync can be followed by a staler one.
func waitInSync(c *cluster.Cluster, claims ...string) {
	for _, claim := range claims {
		c.Eventually("the standby of "+claim+" is in sync", func() error {
			return isState(c.EC2.Volume(c.VolumeID(claim)).Replication, ec2sim.InSync)
		})
	}
	time.Sleep(cluster.MaxReadLag)
}

// setFencing says whether EBS stops the I/O of an attachment outside the active zone. Without that, only Cleat keeps two writers apart.
func setFencing(c *cluster.Cluster, fences bool) {
	c.EC2.Update(func(s *ec2sim.Settings) { s.Quirks.FailoverDoesNotFence, s.Quirks.StandbyTakesIO = !fences, !fences })
}

func TestZoneFailover(t *testing.T) {
	c := zoneCluster(t)
	setFencing(c, false)
	db := startZoneWriter(t, c, "db")

	t.Log("a drain, with the reply to the failover lost")
	c.EC2.Inject("FailoverVolumes", ec2sim.Fault{After: true, Drop: true})
	c.Kubectl("drain", cluster.Node3, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=3m")
	db.waitMoved()
	c.WaitDriver()
	c.Kubectl("uncordon", cluster.Node3)

	t.Log("the instance is terminated")
	dead := db.node()
	c.Kubectl("cordon", cluster.OtherNode(dead.Name))
	dead.Terminate()
	db.waitMoved()

	t.Log("the zone is cut off")
	evicted := startZoneWriter(t, c, "evicted")
	setFencing(c, true)
	restore := c.CutOffZone(cluster.Zone2)
	wantNothingMoves(db, evicted)

	t.Log("a person says that its node is out of service")
	c.Kubectl("taint", "node", cluster.Node3, outOfService)
	db.waitMoved()
	evicted.waitMoved()

	t.Log("the zone returns")
	restore()
	db.wantRecovered()
	evicted.wantRecovered()
	c.Kubectl("taint", "node", cluster.Node3, outOfService+"-")

	t.Log("a drill takes the pod back, past the device names that the forced detaches left unusable")
	setFencing(c, false)
	waitInSync(c, db.claim)
	c.Eventually("a drill can succeed", func() error {
		_, err := c.TryCleat("", "failover", "pvc/"+db.claim, "--dry-run")
		return err
	})
	c.Cleat("failover", "pvc/"+db.claim, "--yes")
	db.waitMoved()
	for _, event := range c.Events(db.claim) {
		if event.Reason == string(volume.AttachStuck) {
			t.Error(event.Message)
		}
	}
}

// wantNothingMoves leaves one pod alone. To the other it does what Kubernetes or an operator does some minutes later.
func wantNothingMoves(left, evicted *zoneWriter) {
	c := left.Cluster
	c.Kubectl("delete", "pod", evicted.pod, "--force")
	c.Kubectl("delete", "volumeattachment", c.Attachments(c.PV(evicted.claim).Name)[0].Name, "--wait=false")
	c.WaitEvent(left.claim, "ZoneLost")
	c.Kubectl("wait", "node/"+cluster.Node3, "--for=condition=Ready=Unknown", "--timeout=3m")
	c.Consistently("nothing moves without a person's word", 3*time.Second, func() error {
		for _, w := range []*zoneWriter{left, evicted} {
			if v := w.volume(); len(c.EC2.Failovers(v.ID)) != w.moves || len(v.Attachments) != 1 {
				return fmt.Errorf("%s has the failovers %+v and the attachments %+v", w.claim, c.EC2.Failovers(v.ID), v.Attachments)
			}
		}
		return nil
	})
	pod, err := c.Client.CoreV1().Pods(c.Namespace).Get(left.t.Context(), left.pod, metav1.GetOptions{})
	if c.Must(err); pod.UID != left.current.UID || pod.DeletionTimestamp != nil {
		left.t.Fatal("the pod was deleted")
	}
	left.wantWriting()
	evicted.wantWriting()
}

// With the word given in advance, the pod outlives its zone with nobody awake.
func TestLostZoneTimeout(t *testing.T) {
	c := zoneCluster(t, "--lost-zone-timeout=45s")
	db := startZoneWriter(t, c, "db")
	restore := c.CutOffZone(cluster.Zone2)
	db.waitMoved()
	c.WaitEvent(cluster.Node3, "NodeOutOfService")

	restore()
	db.wantRecovered()
	c.Eventually("the taint is removed", func() error {
		if taints := c.Kubectl("get", "node", cluster.Node3, "--output=jsonpath={.spec.taints}"); strings.Contains(taints, corev1.TaintNodeOutOfService) {
			return fmt.Errorf("the node has %s", taints)
		}
		return nil
	})
}
