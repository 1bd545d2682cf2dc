package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

func (vs *volumeState) attachmentStep() Step {
	switch {
	case vs.pod != nil && vs.pod.Status.Reason == "VolumeAttachmentLimitExceeded":
		evidence := Evidence{Source: "The pod's status", Message: vs.pod.Status.Message}
		return vs.blockedBy(Step{Detail: "kubelet has rejected the pod"}, reportedError{volume.InstanceFull, evidence}, vs.targetNode())
	case vs.pod == nil || kube.Finished(vs.pod):
		return vs.unused()
	case vs.targetNode() == "":
		return vs.scheduling()
	}
	n := vs.nodes[vs.targetNode()]
	since := latest(vs.pod.CreationTimestamp.Time, podCondition(vs.pod, corev1.PodScheduled).LastTransitionTime.Time)
	if n.unreachable() {
		return vs.deadNode(Step{Detail: "on " + n.name + ", which is unreachable"}, n)
	}
	if !vs.attachmentsKnown {
		return vs.attachmentByEvents(since)
	}
	var own *storagev1.VolumeAttachment
	for _, va := range vs.attachments {
		if va.Spec.NodeName == n.name {
			own = va
		}
	}
	switch {
	case own != nil && own.DeletionTimestamp != nil:
		return vs.waitForDetach(own, since)
	case own != nil && own.Status.Attached:
		return vs.attached(own, n)
	case vs.pod.DeletionTimestamp != nil:
		return idle("not needed: the pod is being deleted")
	}
	for _, va := range vs.attachments {
		if va != own && !vs.multiAttach() {
			return vs.waitForDetach(va, since)
		}
	}
	return vs.attaching(own, n, since)
}

// unused is the step for a volume whose pod has finished, or that has no pod.
func (vs *volumeState) unused() Step {
	for _, va := range vs.attachments {
		if len(vs.usersOn(va.Spec.NodeName)) == 0 {
			return vs.waitForDetach(va, time.Time{})
		}
	}
	if vs.pod != nil {
		return idle("not needed: the pod has finished")
	}
	return idle("not needed: no pod uses the claim")
}

func (vs *volumeState) attached(va *storagev1.VolumeAttachment, n *node) Step {
	changed := va.CreationTimestamp.Time
	for _, fields := range va.ManagedFields {
		if fields.Time != nil {
			changed = latest(changed, fields.Time.Time)
		}
	}
	if step, failedOver := vs.standbyAttachment(n, changed); failedOver {
		return step
	}
	step, read := done("on %s", n.name), vs.ebs != nil && n.instance != ""
	if read {
		if a, ok := vs.ebs.AttachmentTo(n.instance); ok {
			return done("on %s (%s, %s)", n.name, n.instance, a.Device)
		}
	}
	if e, ok := vs.lasting(vs.claimEvents, changed, volume.AttachmentLost); ok {
		step.Evidence = &e.Evidence
	} else if !read {
		return step
	} else if account.TooRecent(changed, vs.now) {
		vs.noteUnconfirmed(fmt.Sprintf("the attachment of %s to %s", vs.id, n.instance))
		return step
	}
	step.Detail = fmt.Sprintf("on %s, says Kubernetes, but EC2 disagrees", n.name)
	return step.blocked(volume.AttachmentLost, advice{
		cause:   fmt.Sprintf("The volume was detached from %s outside Kubernetes.", cmp.Or(string(n.instance), n.name)),
		next:    "Find out who detached it, and why. With --drift-repair=act Cleat attaches it again once it is free. Then restart the pod:",
		command: fmt.Sprintf("kubectl delete pod -n %s %s", vs.namespace, vs.pod.Name),
		endsPod: true,
	})
}

// attaching is for a volume that no other node holds. Its VolumeAttachment is nil until Kubernetes has made it.
func (vs *volumeState) attaching(va *storagev1.VolumeAttachment, n *node, since time.Time) Step {
	step := waiting(since, "EC2 to attach it to %s", n.name)
	if n.object != nil {
		if zone := kubeapi.NodeZone(n.object); zone != "" && vs.zone() != "" && !slices.Contains(vs.zones(), zone) {
			step = vs.blockedBy(step, reportedError{reason: volume.ZoneMismatch}, n.name)
			step.Cause = fmt.Sprintf("The volume is in %s and cannot leave it, but node %s is in %s.", vs.zone(), n.name, zone)
			return step
		}
	}
	switch {
	case n.unregistered:
		return vs.unregistered(step, n)
	case n.notReady() && va == nil:
		return notReadyStep(step, n)
	case va == nil:
		return waiting(since, "Kubernetes to request an attach to %s", n.name)
	}
	return vs.controllerStep(step, n.name, statusError("attachError", va.Status.AttachError), vs.waitErrors(va.CreationTimestamp.Time))
}

// waitErrors returns the Events that an attach or a detach records while it waits. Those are not in the VolumeAttachment's status.
func (vs *volumeState) waitErrors(since time.Time) []reportedError {
	// The claim also has Events about its resizes and its health.
	events := filterEvents(vs.claimEvents, func(e *corev1.Event) bool {
		return !strings.Contains(e.Message, "Modif") && (e.Reason != string(volume.StandbyNotReady) || refusesFailover(e))
	})
	return warnings(events, since, volume.Throttled, volume.StaleReads, volume.Initializing, volume.AttachStuck, volume.DetachBusy, volume.AttachedElsewhere, volume.StandbyNotReady)
}

func (vs *volumeState) unregistered(step Step, n *node) Step {
	step.Evidence = n.plugin
	return vs.blockedBy(step, reportedError{reason: volume.NodeNotRegistered}, n.name)
}

// attachmentByEvents is for a user who may not read VolumeAttachments.
func (vs *volumeState) attachmentByEvents(since time.Time) Step {
	events := vs.aboutVolume()
	succeeded := lastEvent(events, "SuccessfulAttachVolume")
	failures := warnings(events, succeeded.Add(time.Second), "FailedAttachVolume")
	// A volume that is already on the node gets no Event.
	mounting := len(failures) == 0 && !latest(succeeded, lastEvent(events, "FailedMount", "FailedMapVolume")).IsZero()
	if started(vs.pod) || mounting || vs.pod.DeletionTimestamp != nil {
		return done("on %s", vs.targetNode())
	}
	step := vs.blockedByAny(waiting(since, "it to be attached to %s", vs.targetNode()), vs.targetNode(), failures, vs.waitErrors(since))
	if step.Reason == volume.AttachedElsewhere {
		for _, event := range vs.claimEvents {
			if e, ok := vs.currentError(warnings([]*corev1.Event{event}, time.Time{}, volume.VolumeBusy)); ok {
				return vs.blockedBy(step, e, cmp.Or(event.Source.Host, event.ReportingInstance))
			}
		}
	}
	return step
}

// waitForDetach is the step for a volume that must first leave the node of va.
func (vs *volumeState) waitForDetach(va *storagev1.VolumeAttachment, since time.Time) Step {
	n := vs.nodes[va.Spec.NodeName]
	if va.DeletionTimestamp != nil {
		step := waiting(va.DeletionTimestamp.Time, "EC2 to detach it from %s", n.name)
		if vs.mayBeInLostZone(n) && n.ec2.State != volume.InstanceTerminated && vs.now.Sub(step.Since) > time.Minute {
			return vs.deadNode(step, n)
		}
		return vs.controllerStep(step, n.name, statusError("detachError", va.Status.DetachError), vs.waitErrors(va.DeletionTimestamp.Time))
	}
	step := waiting(since, "%s to unmount it", n.name)
	if n.unreachable() {
		return vs.deadNode(waiting(since, "%s to release it", n.name), n)
	}
	if users := vs.usersOn(n.name); len(users) > 0 {
		return waiting(since, "%s to release it", n.name).blocked(volume.AttachedElsewhere, advice{
			cause: fmt.Sprintf("Pod %s on %s uses the volume, which can be on only one node at a time.", terminal.Abbreviate(users), n.name),
			next:  "Stop that pod, or run both on one node. A Deployment with a volume needs the strategy Recreate.", endsPod: true,
		})
	}
	if n.object != nil && vs.id != "" && !slices.ContainsFunc(n.object.Status.VolumesInUse, func(name corev1.UniqueVolumeName) bool {
		return strings.Contains(strings.ToLower(string(name)), string(vs.id))
	}) {
		return waiting(since, "Kubernetes to request a detach from %s", n.name)
	}
	if n.unregistered {
		return vs.unregistered(step, n)
	}
	busy := warnings(vs.fromNode(n.name), va.CreationTimestamp.Time, volume.VolumeBusy)
	if step.Since.IsZero() {
		step.Since = firstSeen(vs.fromNode(n.name), va.CreationTimestamp.Time, volume.VolumeBusy)
	}
	return vs.blockedByAny(step, n.name, busy)
}

// firstSeen is when a cause was first reported, at or after a time.
func firstSeen(events []*corev1.Event, since time.Time, reason volume.Reason) (first time.Time) {
	for _, e := range events {
		if at := e.FirstTimestamp.Time; e.Reason == string(reason) && !at.Before(since) && (first.IsZero() || at.Before(first)) {
			first = at
		}
	}
	return first
}
