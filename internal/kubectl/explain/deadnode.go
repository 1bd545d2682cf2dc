package explain

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// deadNode is the step for a volume on an unreachable node. It never advises a detach while the instance may still write.
func (vs *volumeState) deadNode(step Step, n *node) Step {
	instance := prefixed("instance ", string(n.instance), "its instance")
	a := advice{cause: fmt.Sprintf("Node %s has the volume and has stopped reporting", n.name)}
	if n.gone {
		a.cause = fmt.Sprintf("Node %s was deleted while it had the volume", n.name)
	} else {
		ready := kubeapi.ReadyCondition(n.object)
		step.Since = ready.LastTransitionTime.Time
		step.Evidence = &Evidence{Source: "The Ready condition of " + n.name, Time: step.Since, Message: ready.Message}
	}
	// Failover repeats its Event within this time while the node stays unreachable.
	recent := vs.now.Add(-kube.RepeatEventAfter - time.Minute)
	if e, ok := vs.currentError(warnings(n.events, recent, failoverReasons...)); ok {
		step.Evidence = &e.Evidence
	}
	if n.ec2.State != "" {
		a.cause += fmt.Sprintf("; EC2 says that %s is %s", instance, n.ec2.State)
	}
	a.cause += "."
	a.next, a.command = vs.deadNodeAdvice(n, instance)
	a.endsPod = a.command != ""
	return step.blocked(nodeDead, a)
}

func (vs *volumeState) deadNodeAdvice(n *node, instance string) (next, command string) {
	if n.gone {
		return fmt.Sprintf("Kubernetes detaches the volume by itself after six minutes. Make sure that %s is off by then, or it may lose writes.", instance), ""
	}
	taint := fmt.Sprintf("kubectl taint node %s %s=nodeshutdown:NoExecute", n.name, corev1.TaintNodeOutOfService)
	switch current := kubeapi.InstanceOf(n.object); {
	case n.outOfService():
		return "Wait: the node is marked out of service, so Kubernetes removes its pods and detaches their volumes. Remove the taint only once they have all left it.", ""
	case current != "" && current != n.instance:
		return fmt.Sprintf("The node's name has passed to instance %s, which may still be writing. Only once both are off, free their volumes:", current), taint
	case n.ec2.State == volume.InstanceStopped && n.ec2.MayHibernate:
		return "It may be hibernating, with writes in its memory. Start it again, or terminate it. Only once it is terminated, free its volumes:", taint
	case n.ec2.State == volume.InstanceStopped:
		return "Mark the node out of service, which frees its volumes. First make sure that nobody has just started the instance, since EC2's reads can lag:", taint
	case n.ec2.State == volume.InstanceTerminated:
		return "Mark the node out of service, which frees its volumes:", taint
	case vs.multiAZ():
		return vs.lostZoneAdvice(n, instance), taint
	}
	return fmt.Sprintf("Bring the node back, or stop or terminate %s. Only once it is off, since it may still be writing, free its volumes:", instance), taint
}
