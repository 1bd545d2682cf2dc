package e2e

import (
	"fmt"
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

// By default a sidecar's Lease must expire in a rollout, and that wait would hide any of the controller's.
// With groups on, the snapshotter never stops its group workers, and so never releases its Lease.
const sidecarsHandOverAtOnce = `
sidecars:
  resizer:
    additionalArgs: [--feature-gates=ReleaseLeaderElectionOnExit=true]
    leaderElection: {retryPeriod: 1s}
  snapshotter:
    additionalArgs: ["--feature-gates=ReleaseLeaderElectionOnExit=true,CSIVolumeGroupSnapshot=false"]
    leaderElection: {retryPeriod: 1s}
`

// An operation is a kind of work. Each round has its own claim for it, named like "resize-0".
type operation struct {
	name string
	// lease is held by the container that takes the work up.
	lease string
	ask   func(c *cluster.Cluster, claim string)
	// wait returns once the work is done.
	wait func(l timeline, claim string) shares
}

var operations = []operation{
	{"detach", leader.AttacherLease, func(c *cluster.Cluster, claim string) { c.DeleteAttachment(c.PV(claim).Name) }, timeDetach},
	{"resize", "external-resizer-ebs-csi-aws-com", func(c *cluster.Cluster, claim string) { c.Resize(claim, "2Gi") }, timeResize},
	{"snapshot", "external-snapshotter-leader-ebs-csi-aws-com", takeSnapshot, timeSnapshot},
}

// BenchmarkRestart compares the first detach, resize and snapshot after a crash or a rollout of the controller with
// the same work on one that has run for long. The claims have no pods, so kubelet's timers delay no request.
func BenchmarkRestart(b *testing.B) {
	c := cluster.ForBenchmark(b, cluster.Options{
		Snapshots: true, Kubelet: cluster.DefaultKubeletTimers,
		Install: cluster.Install{Values: sidecarsHandOverAtOnce, ControllerArgs: []string{cluster.JSONLogs}},
	})
	const steady, crash, rollout = "steady", "crash", "rollout"
	// Crashes alternate with rollouts, since kubelet restarts a container at once only the first time.
	rounds := []string{steady, steady, steady, steady, crash, rollout, crash, rollout, crash, rollout}
	// One at a time, which takes long enough for the first controller to be past any wait that follows its start.
	for _, pv := range c.Provision("detach", len(rounds)) {
		c.CreateAttachment(pv, cluster.Node1)
		c.WaitAttached(pv)
	}
	c.Provision("resize", len(rounds))
	c.Provision("snapshot", len(rounds))

	samples := map[[2]string][]shares{}
	for round, kind := range rounds {
		var former []string
		if kind != steady {
			former = pluginIDs(c)
		}
		switch kind {
		case crash:
			c.KillContainers(cluster.Controller, cluster.Plugin)
		case rollout:
			c.Kubectl("rollout", "restart", "--namespace="+cluster.DriverNamespace, "deployment/"+cluster.Controller)
		}
		asked := askWhenLeading(b, c, round, former)
		for _, op := range operations {
			claim := fmt.Sprint(op.name, "-", round)
			s := op.wait(newTimeline(c, claim, asked[op.name].end, 0), claim)
			samples[[2]string{kind, op.name}] = append(samples[[2]string{kind, op.name}], s)
			b.Logf("%s: %s, asked %.0f s after the plugin's start, took %v", kind, op.name, asked[op.name].length().Seconds(), s)
		}
		c.WaitDriver()
	}
	for key, s := range samples {
		kind, name := key[0], key[1]
		got, usual := mean(s), mean(samples[[2]string{steady, name}])
		if kind == steady {
			b.ReportMetric(got.cleat.Seconds(), name+"-steady-s-Cleat")
			continue
		}
		b.ReportMetric((got.cleat - usual.cleat).Seconds(), name+"-"+kind+"-s-more-Cleat")
		b.ReportMetric((got.kubernetes - usual.kubernetes).Seconds(), name+"-"+kind+"-s-more-Kubernetes")
	}
	b.ReportMetric(0, "ns/op")
}

func pluginStatus(pod corev1.Pod) corev1.ContainerStatus {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == cluster.Plugin {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

func pluginIDs(c *cluster.Cluster) (ids []string) {
	for _, pod := range c.DriverPods(cluster.Controller) {
		ids = append(ids, pluginStatus(pod).ContainerID)
	}
	return ids
}

// askWhenLeading asks for each operation as soon as its Lease is renewed in a pod whose plugin is ready, and is not
// among the former ones. It returns, by operation, the span from that plugin's start to the asking.
func askWhenLeading(b *testing.B, c *cluster.Cluster, round int, former []string) map[string]span {
	since, asked := time.Now(), map[string]span{}
	c.Eventually("every Lease has a leader at work", func() (err error) {
		pods := c.DriverPods(cluster.Controller)
		for _, op := range operations {
			if _, done := asked[op.name]; done {
				continue
			}
			lease, getErr := c.Client.CoordinationV1().Leases(cluster.DriverNamespace).Get(b.Context(), op.lease, metav1.GetOptions{})
			if getErr != nil {
				return getErr
			}
			i := slices.IndexFunc(pods, func(pod corev1.Pod) bool {
				plugin := pluginStatus(pod)
				return strings.Contains(*lease.Spec.HolderIdentity, pod.Name) && plugin.Ready && !slices.Contains(former, plugin.ContainerID)
			})
			if i < 0 || len(former) > 0 && lease.Spec.RenewTime.Time.Before(since) {
				err = fmt.Errorf("%s is %s", op.lease, &lease.Spec)
				continue
			}
			asked[op.name] = span{pluginStatus(pods[i]).State.Running.StartedAt.Time, time.Now()}
			op.ask(c, fmt.Sprint(op.name, "-", round))
		}
		return err
	})
	return asked
}

func timeDetach(l timeline, _ string) shares {
	l.WaitDetached(l.pv)
	detach := l.detach(cluster.Node1)
	return split(detach.span, detach)
}

// timeResize ends where the controller's part does: the claim waits for a pod.
func timeResize(l timeline, claim string) shares {
	write := func(shows func(*corev1.PersistentVolumeClaim) bool) cluster.Write {
		return firstWrite(l, "persistentvolumeclaims", claim, func(_ string, claim *corev1.PersistentVolumeClaim) bool { return shows(claim) })
	}
	asked := write(func(claim *corev1.PersistentVolumeClaim) bool {
		return claim.Spec.Resources.Requests.Storage().String() == "2Gi"
	})
	done := write(func(claim *corev1.PersistentVolumeClaim) bool {
		return claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] == corev1.PersistentVolumeClaimNodeResizePending
	})
	return split(span{asked.Received, done.Time},
		request{"expand", l.rpc(cluster.Controller, "ControllerExpandVolume", l.id), l.work("ModifyVolume", func(v ec2sim.Volume) bool { return v.GiB == 2 })})
}

// timeSnapshot ends when the VolumeSnapshot shows that its content is fixed, which is when its source may be written again.
func timeSnapshot(l timeline, name string) shares {
	type snapshot struct {
		Metadata metav1.ObjectMeta
		Status   struct{ CreationTime string }
	}
	var uid string
	asked := firstWrite(l, "volumesnapshots", name, func(verb string, s *snapshot) bool {
		uid = string(s.Metadata.UID)
		return verb == "create"
	})
	done := firstWrite(l, "volumesnapshots", name, func(_ string, s *snapshot) bool { return s.Status.CreationTime != "" })
	call := l.mutation("CreateSnapshot")
	return split(span{asked.Received, done.Time}, request{"snapshot", l.rpc(cluster.Controller, "CreateSnapshot", "snapshot-"+uid), []span{{call.Start, call.End}}})
}
