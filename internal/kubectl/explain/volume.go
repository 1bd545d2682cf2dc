package explain

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/pkg/volume"
)

func (vs *volumeState) volumeStep() Step {
	switch {
	case vs.claim != nil && vs.pvName() == "":
		return vs.provisioning()
	case vs.pvMissing || (vs.claim != nil && vs.claim.Status.Phase != corev1.ClaimBound):
		return vs.binding()
	case vs.unclaimed && vs.ebsMissing && hold.Reclaimable(vs.pv) && !vs.retention.held(vs.now):
		return done("%s is deleted", vs.id)
	case vs.ebsMissing || (vs.ebs != nil && (vs.ebs.State == volume.Deleting || vs.ebs.State == volume.Deleted)):
		return vs.blockedBy(Step{Detail: fmt.Sprintf("EC2 does not have %s", vs.id)}, reportedError{reason: volumeMissing}, "")
	case vs.ebs != nil && vs.ebs.State == volume.Failed:
		return vs.failedStep(nil)
	}
	if e, reported := vs.lasting(vs.claimEvents, time.Time{}, volumeFailed); reported && vs.ebs == nil {
		return vs.failedStep(&e.Evidence)
	}
	if e, reported := vs.lasting(vs.claimEvents, time.Time{}, volumeMissing); reported {
		return vs.blockedBy(Step{Detail: fmt.Sprintf("EC2 does not have %s", vs.id)}, e, "")
	}
	if step, disabled := vs.ioDisabledStep(); disabled {
		return step
	}
	if vs.ebs != nil {
		return done("%s, %d GiB of %s%s", vs.id, vs.ebs.SizeGiB, vs.ebs.Type, vs.placement())
	}
	return done("%s%s", cmp.Or(string(vs.id), vs.pvName(), "not known"), vs.placement())
}

func (vs *volumeState) failedStep(evidence *Evidence) Step {
	return Step{Detail: fmt.Sprintf("%s is in the state error", vs.id), Evidence: evidence}.blocked(volumeMissing, advice{
		cause: fmt.Sprintf("The hardware under %s has failed, and EBS cannot recover its data.", vs.id),
		next:  "Restore a snapshot into a new claim.",
	})
}

// binding is for a claim that names its PersistentVolume, and does not have it.
func (vs *volumeState) binding() Step {
	step := waiting(vs.claim.CreationTimestamp.Time, "Kubernetes to bind PersistentVolume %s", vs.pvName())
	switch {
	case vs.pvMissing:
		return step.blocked(noVolumeToBind, advice{
			cause: fmt.Sprintf("The claim names the PersistentVolume %s, which does not exist.", vs.pvName()),
			next:  "Create it, with the EBS volume's id as its volumeHandle and the reclaim policy Retain. Do not delete the claim. If it was deleted and the volume is still there, this finds the id:", command: "kubectl cleat orphans",
		})
	case vs.pv != nil && vs.pv.Spec.ClaimRef != nil && !kube.Binds(vs.pv, vs.claim):
		return step.blocked(noVolumeToBind, vs.reservedAdvice())
	}
	return vs.blockedByAny(step, "", warnings(vs.claimEvents, time.Time{}, "VolumeMismatch", "FailedBinding", "ClaimMisbound"))
}

// reservedAdvice never frees the volume, which any pending claim could then take, nor takes it from a claim that has it.
func (vs *volumeState) reservedAdvice() advice {
	ref := vs.pv.Spec.ClaimRef
	a := advice{cause: fmt.Sprintf("PersistentVolume %s is reserved for another claim, %s/%s, or an earlier one of that name.", vs.pvName(), ref.Namespace, ref.Name)}
	switch sameName := ref.Namespace == vs.namespace && ref.Name == vs.claimName; {
	case !sameName && vs.pv.Status.Phase != corev1.VolumeReleased:
		a.next = "That claim has the volume, or is to get it. For a copy of its data, make this claim again from a snapshot of it."
	case vs.pv.DeletionTimestamp != nil:
		a.next = "The PersistentVolume is itself being deleted, so it cannot be bound. To bring its claim back with the data:"
		a.command = "kubectl cleat undelete" + shellWords([]string{"pvc/" + ref.Name, "-n", ref.Namespace})
	default:
		a.next = "That claim is gone. If this one should have its data, keep the volume and reserve it for this claim:"
		a.command = fmt.Sprintf(`kubectl patch pv %s -p '{"spec":{"persistentVolumeReclaimPolicy":"Retain","claimRef":{"namespace":%q,"name":%q,"uid":null,"resourceVersion":null}}}'`,
			vs.pvName(), vs.namespace, vs.claimName)
	}
	return a
}

// ec2Reasons are the causes that can block any EC2 call of the controller.
var ec2Reasons = []volume.Reason{volume.Throttled, volume.StaleReads, volume.MissingPermission, volume.BadCredentials, volume.QuotaExceeded}

// sourceNotReady matches the provisioner's errors that only mean that it waits for the data source.
var sourceNotReady = regexp.MustCompile(`snapshot \S+ (is not Ready|not bound)|claim in dataSource not bound`)

func (vs *volumeState) provisioning() Step {
	since := vs.claim.CreationTimestamp.Time
	if step, mistyped := vs.mistypedClass(); mistyped {
		return step
	}
	if step, pending := vs.restoring(); pending {
		return step
	}
	if vs.waitsForNode() {
		switch {
		case vs.pod == nil:
			return idle("made when a pod first uses the claim")
		case vs.targetNode() != "":
			return waiting(vs.pod.CreationTimestamp.Time, "the scheduler to choose a zone").blocked(unschedulable, advice{
				cause: "The pod sets nodeName and so bypasses the scheduler, which must choose the zone of a WaitForFirstConsumer claim.",
				next:  "Use a nodeSelector for " + corev1.LabelHostname + " in place of nodeName.",
			})
		}
		if step := vs.scheduling(); step.State == Blocked {
			return step
		}
	}
	if vs.pod != nil && vs.class != nil && waitsForConsumer(vs.class) {
		since = latest(since, vs.pod.CreationTimestamp.Time)
	}
	reasons := slices.Concat(ec2Reasons, []volume.Reason{"ProvisioningFailed", volume.KMSKeyUnusable, volume.NoCapacity, volume.ZoneMismatch})
	after := lastEvent(vs.claimEvents, "ProvisioningSucceeded").Add(time.Second)
	if vs.class != nil {
		after = latest(after, vs.class.CreationTimestamp.Time) // errors from before the class was recreated no longer apply
	}
	errs := warnings(vs.claimEvents, after, reasons...)
	if vs.waitsForNode() && len(errs) == 0 {
		return vs.scheduling()
	}
	if e, ok := vs.currentError(errs); ok && sourceNotReady.MatchString(e.Message) && vs.claim.Spec.DataSource != nil {
		kind, name := vs.claim.Spec.DataSource.Kind, vs.claim.Spec.DataSource.Name
		step := waiting(since, "its source, %s %s, to be ready", kind, name)
		step.Next = "Wait, unless the source has an error:"
		step.Command = "kubectl cleat explain" + shellWords([]string{"-n", vs.namespace, strings.ToLower(kind) + "/" + name})
		return step
	}
	return vs.controllerStep(waiting(since, "EC2 to create it"), "", errs)
}

func waitsForConsumer(class *storagev1.StorageClass) bool {
	return class.VolumeBindingMode != nil && *class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer
}

// waitsForNode reports whether the provisioner waits for the scheduler to select a node.
func (vs *volumeState) waitsForNode() bool {
	if vs.claim.Annotations["volume.kubernetes.io/selected-node"] != "" {
		return false
	}
	if vs.class == nil {
		return !lastEvent(vs.claimEvents, "WaitForFirstConsumer", "WaitForPodScheduled").IsZero()
	}
	return waitsForConsumer(vs.class)
}
