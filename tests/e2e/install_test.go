package e2e

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/cluster"
)

const startupTaint = "ebs.csi.aws.com/agent-not-ready"

// TestInstall runs on nodes as Karpenter makes them: with the start-up taint, and with metadata out of
// a pod's reach. No AWS_REGION is set and there is no snapshot API. Its subtests build on each other.
func TestInstall(t *testing.T) {
	c := cluster.Fresh(t, cluster.Options{
		Instance: ec2sim.Instance{Metadata: ec2sim.MetadataOutOfReach},
		Kubelet:  "registerWithTaints: [{key: other, effect: PreferNoSchedule}, {key: " + startupTaint + ", effect: NoSchedule}]",
		Install:  cluster.Install{Values: "node: {trimInterval: 2s}"},
	})
	c.Run("ready from the Node's data", readyWithoutMetadata)
	c.Run("start-up taint", removesStartupTaint)
	c.Run("registration", registersAgain)
	c.Run("trimming", trimsFreeSpace)
	c.Run("pre-stop hook", preStopWaitsForVolumes)
}

func readyWithoutMetadata(t *testing.T, c *cluster.Cluster) {
	for _, pod := range slices.Concat(c.DriverPods(cluster.Controller), c.DriverPods(cluster.NodePlugin)) {
		for _, container := range pod.Status.ContainerStatuses {
			if container.RestartCount > 0 {
				t.Errorf("%s of %s restarted before it was ready", container.Name, pod.Name)
			}
		}
	}
	for _, name := range []string{cluster.Node1, cluster.Node2} {
		csiNode, err := c.Client.StorageV1().CSINodes().Get(t.Context(), name, metav1.GetOptions{})
		c.Must(err)
		if driver, want := csiNode.Spec.Drivers[0], c.Node(name).InstanceID; driver.NodeID != want || driver.Allocatable == nil {
			t.Errorf("%s registered as %s, want the id %s and an attach limit", name, &driver, want)
		}
	}
}

func removesStartupTaint(t *testing.T, c *cluster.Cluster) {
	removed := func() error {
		nodes, err := c.Client.CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
		c.Must(err)
		for _, node := range nodes.Items {
			if taints := node.Spec.Taints; len(taints) != 1 || taints[0].Key != "other" {
				return fmt.Errorf("%s has the taints %v", node.Name, taints)
			}
		}
		return nil
	}
	c.Eventually("the start-up taint is removed, and no other", removed)
	c.Kubectl("taint", "node", cluster.Node2, startupTaint+":NoSchedule")
	c.Eventually("the start-up taint is removed again", removed)
}

// registersAgain mounts a volume after each fault, since CSINode may go on listing a driver that kubelet has lost.
func registersAgain(t *testing.T, c *cluster.Cluster) {
	node := c.Node(cluster.Node1)
	c.CreateClaim(cluster.Claim{Name: "data"})
	c.RunPod(cluster.Pod{Name: "steady", Claim: "data", Node: node.Name})
	for _, fault := range []struct {
		name   string
		inject func()
	}{
		{"plugin-killed", func() { c.Signal(c.NodePluginPod(node.Name), cluster.Plugin, syscall.SIGKILL) }},
		{"kubelet-killed", node.RestartKubelet},
		{"registration-socket-gone", func() { node.Run("rm /var/lib/kubelet/plugins_registry/ebs.csi.aws.com-reg.sock") }},
		{"csi-socket-gone", func() { node.Run("rm /var/lib/kubelet/plugins/ebs.csi.aws.com/csi.sock") }},
	} {
		fault.inject()
		c.CreatePod(cluster.Pod{Name: fault.name, Claim: "data", Node: node.Name, Script: "touch /data/$HOSTNAME"})
		c.WaitSucceeded(fault.name)
		c.Exec("steady", "test -e /data/"+fault.name)
	}
	c.WaitDriver()
	if pod := c.NodePluginPod(node.Name); pod.Status.ContainerStatuses[0].RestartCount != 1 {
		t.Errorf("the node plugin restarted %d times, want only the kill", pod.Status.ContainerStatuses[0].RestartCount)
	}
}

func preStopWaitsForVolumes(t *testing.T, c *cluster.Cluster) {
	c.CreateClaim(cluster.Claim{Name: "data"})
	c.RunPod(cluster.Pod{Name: "app", Claim: "data", Node: cluster.Node2})
	pods := c.Client.CoreV1().Pods(cluster.DriverNamespace)
	// The grace is longer than the test waits, so a pod goes only when its hook has returned.
	deletePlugin := func() (gone func() error) {
		plugin := c.NodePluginPod(cluster.Node2)
		c.Must(pods.Delete(t.Context(), plugin.Name, *metav1.NewDeleteOptions(3600)))
		return func() error { return cluster.Gone(pods.Get(t.Context(), plugin.Name, metav1.GetOptions{})) }
	}

	c.Eventually("the plugin stops on a node that is not being drained", deletePlugin())
	c.WaitDriver()

	c.Kubectl("cordon", cluster.Node2)
	gone := deletePlugin()
	c.Consistently("the plugin stays while a drained node has a volume", 5*time.Second, func() error {
		if gone() == nil {
			return errors.New("it has stopped")
		}
		return nil
	})
	c.DeletePod("app")
	c.Eventually("the plugin stops once the volume is detached", gone)
	if attachments := c.Attachments(c.PV("data").Name); len(attachments) > 0 {
		t.Errorf("the plugin stopped before %s was detached", attachments[0].Name)
	}
}
