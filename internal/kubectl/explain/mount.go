package explain

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/pkg/volume"
)

func (vs *volumeState) mountStep() Step {
	n, fromNode := vs.nodes[vs.targetNode()], vs.fromNode(vs.targetNode())
	began := latest(vs.pod.CreationTimestamp.Time, podCondition(vs.pod, corev1.PodScheduled).LastTransitionTime.Time)
	switch {
	case vs.pod.DeletionTimestamp != nil:
		step := waiting(deletionRequested(vs.pod), "pod %s to stop and %s to unmount it", vs.pod.Name, n.name)
		if n.unregistered {
			return vs.unregistered(step, n)
		}
		return vs.blockedByAny(step, n.name, warnings(fromNode, step.Since, volume.VolumeBusy))
	case started(vs.pod):
		return vs.runningMount(n)
	}

	// Kubelet makes the sandbox only once all volumes are mounted.
	sandbox := lastEvent(vs.podEvents, "FailedCreatePodSandBox")
	// Kubelet records no Event for a mount that works, and repeats the Event of one that fails. So an old error has passed.
	after := latest(began, sandbox.Add(time.Second), vs.now.Add(-eventRepeatInterval))
	kubelet := filterEvents(vs.aboutVolume(), func(e *corev1.Event) bool {
		// The node authorizer may not know a new pod yet. That error passes by itself.
		return !strings.Contains(e.Message, "no relationship found between node")
	})
	errs := slices.Concat(
		warnings(kubelet, after, "FailedMount", "FailedMapVolume"),
		warnings(fromNode, after, volume.DiskRefused, volume.DeviceNotReady, volume.VolumeBusy,
			volume.InvalidMountOption, volume.WaitingForDisk, volume.MemoryLimitTooLow),
	)
	step := waiting(began, "%s to mount it", n.name)
	switch {
	case len(errs) == 0 && !sandbox.IsZero():
		return done("ready for pod %s, whose sandbox fails", vs.pod.Name).warned(sandboxFailed, advice{
			cause: "The volume is mounted, but kubelet cannot start the pod, for a reason other than storage.",
			next:  "The pod's Events say why:", command: fmt.Sprintf("kubectl describe pod -n %s %s", vs.namespace, vs.pod.Name),
		})
	case len(errs) == 0 && n.notReady():
		return notReadyStep(step, n)
	case n.unregistered:
		return vs.unregistered(step, n)
	}
	if other, ok := vs.currentError(warnings(vs.aboutOtherVolumes(), after, "FailedMount", "FailedMapVolume")); ok && len(errs) == 0 {
		step.Evidence = &other.Evidence
		return step.blocked(otherVolume, advice{
			cause: "Another of the pod's volumes cannot be mounted. No error is reported for this one.",
			next:  "Fix the volume that the message names. Kubelet starts the pod once all are mounted.",
		})
	}
	if e, ok := vs.currentError(errs); ok && e.reason == volume.WaitingForDisk {
		step = waiting(began, "%s to finish a format or a check: %s", n.name, e.Message)
		step.Evidence = &e.Evidence
		return step
	}
	return vs.blockedByAny(step, n.name, errs)
}

// mountPath is where the pod's first container that uses the volume has it.
func (vs *volumeState) mountPath() string {
	i := slices.IndexFunc(vs.pod.Spec.Volumes, func(v corev1.Volume) bool { return vs.matches(vs.pod, v) })
	for _, container := range vs.pod.Spec.Containers {
		for _, mount := range container.VolumeMounts {
			if mount.Name == vs.pod.Spec.Volumes[i].Name {
				return mount.MountPath
			}
		}
		for _, device := range container.VolumeDevices {
			if device.Name == vs.pod.Spec.Volumes[i].Name {
				return device.DevicePath
			}
		}
	}
	return ""
}
