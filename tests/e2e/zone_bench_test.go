package e2e

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// The pod goes back and forth between the two other nodes, so the leader never dies with it.
const controllerOnNode2 = "controller: {replicaCount: 1, nodeSelector: {kubernetes.io/hostname: node2}}"

// BenchmarkZone times a Multi-AZ volume's way to the other zone: when its pod is moved, and when its instance is terminated.
func BenchmarkZone(b *testing.B) {
	const samples = 5
	start := func(b *testing.B) *cluster.Cluster {
		c := cluster.ForBenchmark(b, cluster.Options{
			SecondZone: true, Kubelet: cluster.DefaultKubeletTimers,
			Install: cluster.Install{Values: controllerOnNode2, ControllerArgs: []string{cluster.JSONLogs}, NodeArgs: []string{cluster.JSONLogs}},
		})
		c.Apply(multiAZClass)
		c.Kubectl("cordon", cluster.Node2, cluster.Node3)
		c.CreateStatefulSet(cluster.StatefulSet{Name: "db", Claim: cluster.Claim{Class: "multi-az"}})
		c.WaitReadyOn("db-0", cluster.Node1)
		c.Kubectl("uncordon", cluster.Node3)
		b.ReportMetric(0, "ns/op")
		return c
	}

	b.Run("move", func(b *testing.B) {
		c := start(b)
		var moves []shares
		for i, from, to := 0, cluster.Node1, cluster.Node3; i < samples; i, from, to = i+1, to, from {
			time.Sleep(time.Duration(i) * 10 * time.Second / samples) // another point of kubelet's period
			moves = append(moves, timeMove(c, "db", from, to, 0))
			b.Log(moves[i])
		}
		reportShares(b, "move", moves)
	})

	// An instance that is terminated at once leaves the time to miss its heartbeat in the figure. One that first shuts down hides it.
	for name, shuttingDown := range map[string]time.Duration{"terminated": 0, "shut-down": 15 * time.Second} {
		b.Run(name, func(b *testing.B) {
			s := &failoverTest{Cluster: start(b), t: b}
			var totals, lessEC2 []time.Duration
			for i, from, to := 0, cluster.Node1, cluster.Node3; i < samples; i, from, to = i+1, to, from {
				time.Sleep(rand.N(10 * time.Second)) // between two renewals of the node's Lease
				if shuttingDown > 0 {
					s.Node(from).Kill()
					s.setState(s.Node(from), ec2sim.ShuttingDown)
					time.Sleep(shuttingDown + rand.N(5*time.Second)) // between two reads of the instance
				}
				total, ec2 := timeTermination(s.Cluster, from, to)
				totals, lessEC2 = append(totals, total), append(lessEC2, total-ec2)
				b.Logf("%.2f s, of which EC2 %.2f", total.Seconds(), ec2.Seconds())
				s.replace(s.Node(from))
			}
			b.ReportMetric(median(totals).Seconds(), "median-s")
			b.ReportMetric(median(lessEC2).Seconds(), "median-s-less-EC2")
			b.ReportMetric(slices.Max(lessEC2).Seconds(), "max-s-less-EC2")
		})
	}
}

// timeTermination times from EC2's first "terminated" to the pod being ready. EC2's part is the detach, the failover and the attach.
func timeTermination(c *cluster.Cluster, from, to string) (total, ec2 time.Duration) {
	c.Node(from).Terminate()
	l := newTimeline(c, "data-db-0", time.Now(), 0)
	c.WaitReadyOn("db-0", to)
	whole := span{l.since, l.ready("db-0", to)}
	detached, _ := c.EC2.VolumeHistory(l.id).When(l.since, func(v ec2sim.Volume) bool {
		return v.Attachment(c.Node(from).InstanceID).State == ec2sim.Detached
	})
	return whole.length(), whole.covered(append(l.attach(to).ec2, span{l.since, detached}))
}
