package e2e

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// BenchmarkPod times what a user waits for: from a new claim to its pod being ready, and the pod's move to the other node.
// One pod is under way at a time, so none profits from reads that were made for another.
func BenchmarkPod(b *testing.B) {
	for name, lag := range map[string]time.Duration{"current-reads": 0, "lagging-reads": time.Second} {
		b.Run(name, func(b *testing.B) {
			c := cluster.ForBenchmark(b, cluster.Options{
				Kubelet: cluster.DefaultKubeletTimers,
				Install: cluster.Install{ControllerArgs: []string{cluster.JSONLogs}, NodeArgs: []string{cluster.JSONLogs}},
				EC2:     func(s *ec2sim.Settings) { s.Staleness = ec2sim.Fixed(lag) },
			})
			const samples = 5
			var starts, moves []shares
			for i := range samples {
				// Each step ends just after kubelet's status update. The next begins at another point of its 10 s period.
				pause := time.Duration(i) * 10 * time.Second / samples
				set := fmt.Sprint("db", i)
				time.Sleep(pause)
				starts = append(starts, timeStart(c, set, lag))
				time.Sleep(pause)
				moves = append(moves, timeMove(c, set, cluster.Node1, cluster.Node2, lag))
				b.Log("start", starts[i])
				b.Log("move", moves[i])
			}
			reportShares(b, "start", starts)
			reportShares(b, "move", moves)
			b.ReportMetric(0, "ns/op")
		})
	}
}

func reportShares(b *testing.B, name string, samples []shares) {
	m, worst := mean(samples), slices.MaxFunc(samples, func(a, b shares) int { return cmp.Compare(a.cleat, b.cleat) })
	for unit, d := range map[string]time.Duration{"total": m.total(), "EC2": m.ec2, "Kubernetes": m.kubernetes, "Cleat": m.cleat, "Cleat-longest": worst.cleat} {
		b.ReportMetric(d.Seconds(), name+"-s-"+unit)
	}
}

func timeStart(c *cluster.Cluster, set string, lag time.Duration) shares {
	pod, claim, since := set+"-0", "data-"+set+"-0", time.Now()
	c.CreateStatefulSet(cluster.StatefulSet{Name: set, Pod: cluster.Pod{Node: cluster.Node1}})
	c.WaitReadyOn(pod, cluster.Node1)

	l := newTimeline(c, claim, since, lag)
	created := firstWrite(l, "persistentvolumeclaims", claim, func(verb string, _ *corev1.PersistentVolumeClaim) bool { return verb == "create" })
	return split(span{created.Received, l.ready(pod, cluster.Node1)},
		l.create(), l.attach(cluster.Node1), l.onNode("NodeStageVolume"), l.onNode("NodePublishVolume"))
}

func timeMove(c *cluster.Cluster, set, from, to string, lag time.Duration) shares {
	pod, since := set+"-0", time.Now()
	c.MoveStatefulSet(set, to)
	c.WaitReadyOn(pod, to)

	l := newTimeline(c, "data-"+pod, since, lag)
	deleted := firstWrite(l, "pods", pod, func(verb string, _ *corev1.Pod) bool { return verb == "delete" })
	return split(span{deleted.Received, l.ready(pod, to)},
		l.onNode("NodeUnpublishVolume"), l.onNode("NodeUnstageVolume"), l.detach(from),
		l.attach(to), l.onNode("NodeStageVolume"), l.onNode("NodePublishVolume"))
}

func (l timeline) ready(name, node string) time.Time {
	return firstWrite(l, "pods", name, func(_ string, pod *corev1.Pod) bool { return pod.Spec.NodeName == node && cluster.Ready(pod) == nil }).Time
}
