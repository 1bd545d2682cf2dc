package explain

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube/resizestatus"
	"github.com/cleat/cleat/pkg/volume"
)

func (vs *volumeState) resizeStep() Step {
	if vs.claim == nil {
		return idle("")
	}
	p := resizestatus.ProgressOf(vs.claim)
	wanted, has := vs.claim.Spec.Resources.Requests.Storage(), vs.claim.Status.Capacity.Storage()
	class := ptr.Deref(vs.claim.Spec.VolumeAttributesClassName, "")
	requested := vs.lastRequested()
	switch {
	case p.Requested > p.Capacity && strings.HasPrefix(string(p.State), "Node"):
		return vs.growing(waiting(requested, "%s to grow it from %s to %s", vs.targetNode(), has, wanted))
	case p.Requested > p.Capacity:
		step := waiting(requested, "EC2 to grow it from %s to %s", has, wanted)
		if vs.ebs != nil && int64(vs.ebs.SizeGiB)*volume.GiB >= p.Requested {
			return vs.controllerStep(waiting(requested, "the resizer to see that EC2 has grown it to %s", wanted), "",
				warnings(vs.claimEvents, requested, volume.StaleReads))
		}
		return vs.modifying(step, corev1.PersistentVolumeClaimControllerResizeError, "VolumeResizeFailed")
	case class != "" && class != ptr.Deref(vs.claim.Status.CurrentVolumeAttributesClassName, ""):
		step := waiting(requested, "EC2 to apply the attributes of class %s", class)
		if status := vs.claim.Status.ModifyVolumeStatus; status != nil && status.Status == corev1.PersistentVolumeClaimModifyVolumePending {
			return step.blocked(classMissing, advice{
				cause:   fmt.Sprintf("There is no VolumeAttributesClass %s.", class),
				next:    "Create it, or name one of these in the claim:",
				command: "kubectl get volumeattributesclass",
			})
		}
		return vs.modifying(step, corev1.PersistentVolumeClaimVolumeModifyVolumeError, "VolumeModifyFailed")
	case vs.modification.Unfinished:
		return done("EBS is optimizing (%d%%), and allows the next change after that", vs.modification.Percent)
	}
	if vs.modificationsUsed() == dailyModifications {
		return done("none asked for").warned(volume.ModificationsSpent, advice{
			cause: causes[volume.ModificationsSpent].cause,
			next:  "It cannot grow until the first of them is a day old, so watch its free space.",
		})
	}
	return idle("none asked for" + prefixed("; ", vs.allowance(), ""))
}

// lastRequested is when the claim's size or class was last written. Earlier errors are about an earlier request.
func (vs *volumeState) lastRequested() (requested time.Time) {
	for _, fields := range vs.claim.ManagedFields {
		if fields.Subresource != "" || fields.Time == nil || fields.FieldsV1 == nil {
			continue
		}
		owned, _ := fields.FieldsV1.MarshalJSON()
		if bytes.Contains(owned, []byte(`"f:requests"`)) || bytes.Contains(owned, []byte(`"f:volumeAttributesClassName"`)) {
			requested = latest(requested, fields.Time.Time)
		}
	}
	return requested
}

func (vs *volumeState) condition(kind corev1.PersistentVolumeClaimConditionType) []reportedError {
	for _, c := range vs.claim.Status.Conditions {
		if c.Type == kind && c.Status == corev1.ConditionTrue {
			at := latest(c.LastTransitionTime.Time, c.LastProbeTime.Time)
			return []reportedError{parseError(fmt.Sprintf("The claim's condition %s", kind), at, "", c.Message)}
		}
	}
	return nil
}

// modifying is the controller's part of a resize or of a change of attributes class.
func (vs *volumeState) modifying(step Step, condition corev1.PersistentVolumeClaimConditionType, failed volume.Reason) Step {
	succeeded := lastEvent(vs.claimEvents, "FileSystemResizeRequired", "VolumeResizeSuccessful", "VolumeModifySuccessful")
	// The claim also has Events about its attaches and detaches.
	events := filterEvents(vs.claimEvents, func(e *corev1.Event) bool { return !strings.Contains(e.Message, "tachVolume") })
	reasons := slices.Concat(ec2Reasons, []volume.Reason{failed, volume.ModificationWaiting, volume.ModificationsSpent})
	errs := slices.Concat(vs.condition(condition), warnings(events, latest(step.Since, succeeded), reasons...))
	if vs.ebs != nil && !vs.modification.Unfinished {
		errs = slices.DeleteFunc(errs, func(e reportedError) bool { return e.reason == volume.ModificationWaiting })
	}
	step.Name = resizeStep
	return vs.controllerStep(step, "", errs)
}

// growing is the node's part of a resize.
func (vs *volumeState) growing(step Step) Step {
	if vs.targetNode() == "" || !started(vs.pod) {
		return idle("EC2 has grown the volume; the filesystem follows when a pod next mounts it")
	}
	step.Name = resizeStep
	since := latest(step.Since, vs.pod.CreationTimestamp.Time)
	return vs.blockedByAny(step, vs.targetNode(),
		vs.condition(corev1.PersistentVolumeClaimNodeResizeError),
		warnings(vs.aboutVolume(), since, "VolumeResizeFailed", "FileSystemResizeFailed"),
		warnings(vs.fromNode(vs.targetNode()), since, volume.GrowthImpossible, volume.DeviceNotReady))
}
