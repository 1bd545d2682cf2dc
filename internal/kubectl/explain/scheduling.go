package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// scheduling is for a pod with no node. The scheduler rewrites the pod's condition on every attempt, so the condition is current.
func (vs *volumeState) scheduling() Step {
	step := waiting(vs.pod.CreationTimestamp.Time, "the scheduler to find a node for pod %s", vs.pod.Name)
	c := podCondition(vs.pod, corev1.PodScheduled)
	says := func(phrases ...string) bool {
		return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(c.Message, phrase) })
	}
	if c.Status != corev1.ConditionFalse || c.Reason != corev1.PodReasonUnschedulable || says("unbound immediate", `persistentvolumeclaim "`) {
		return step // the fault, if any, is another claim's
	}
	message, _, _ := strings.Cut(c.Message, " preemption:")
	step.Evidence = &Evidence{Source: "The scheduler", Message: strings.TrimSuffix(message, " no new claims to deallocate,")}
	holder := slices.IndexFunc(vs.users, func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
	switch {
	case says("ReadWriteOncePod") && holder >= 0:
		return step.blocked(volume.AttachedElsewhere, advice{
			cause: fmt.Sprintf("The claim is ReadWriteOncePod, and pod %s has it.", vs.users[holder].Name),
			next:  "Stop that pod, or give this one a claim of its own.", endsPod: true,
		})
	case vs.otherZone() != "":
		return step.blocked(volume.ZoneMismatch, advice{
			cause: fmt.Sprintf("This volume is in %s and another of the pod's is in %s, so no node can have both.", vs.zone(), vs.otherZone()),
			next:  "Take a snapshot of one while no pod writes to it, and restore that into a new claim, with a class that has volumeBindingMode: WaitForFirstConsumer.",
		})
	case vs.pvName() == "" && vs.allowedZonesEmpty():
		zones := strings.Join(kubeapi.ClassZones(vs.class), " or ")
		return step.blocked(volume.ZoneMismatch, advice{
			cause: fmt.Sprintf("StorageClass %s allows only %s, and the nodes are in %s.", vs.class.Name, zones, strings.Join(vs.clusterZones, " and ")),
			next:  fmt.Sprintf("Add a node in %s, or create the class again with other allowedTopologies.", zones),
		})
	case says("max volume count"):
		return step.blocked(volume.InstanceFull, advice{
			cause: "Every node that could run the pod already has as many volumes as it can take.",
			next:  "Add a node" + prefixed(" in ", vs.zone(), "") + ", or use an instance type with more attachments.",
		})
	case vs.pvName() != "" && says("PersistentVolume's node affinity", "volume node affinity conflict", "no available volume zone"):
		zone := cmp.Or(vs.zone(), "its zone")
		return step.blocked(volume.ZoneMismatch, advice{
			cause: fmt.Sprintf("The volume cannot leave %s, and no node there can run the pod.", zone),
			next:  fmt.Sprintf("Add a node in %s, or make room for the pod there. To move the data, take a snapshot now that nothing writes, and restore it into a new claim.", zone),
		})
	}
	if says("find available persistent volumes to bind") && vs.pvName() == "" {
		return step.blocked(noVolumeToBind, advice{
			cause: "The scheduler finds no node that could run the pod and that the class of a new volume allows.",
			next:  "Compare the class's allowedTopologies with the labels of the nodes. To check every class:", command: doctor,
		})
	}
	return step.blocked(unschedulable, advice{
		cause: "The scheduler finds no node for the pod, for a reason other than this volume.",
		next:  "Fix what the scheduler names; the volume follows once the pod has a node.",
	})
}

// otherZone is the zone of another of the pod's volumes, if the two have none in common.
func (vs *volumeState) otherZone() string {
	for _, sibling := range vs.siblings {
		shared := slices.ContainsFunc(sibling.zones(), func(zone string) bool { return slices.Contains(vs.zones(), zone) })
		if !shared && sibling.zone() != "" && vs.zone() != "" {
			return sibling.zone()
		}
	}
	return ""
}
