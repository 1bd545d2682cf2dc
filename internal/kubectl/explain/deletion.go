package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

const deletionHeld volume.Reason = hold.Reason

// retention says what becomes of a volume without its claim.
type retention struct {
	pv   *corev1.PersistentVolume
	hold hold.Hold
	// holdError is set if the hold is unreadable, which keeps the volume.
	holdError error
}

func (rd *reader) readRetention(ctx context.Context, pv *corev1.PersistentVolume) *retention {
	driver, _, _ := rd.drivers.OfVolume(pv)
	name := hold.ClassName(pv)
	class, missing := get(ctx, rd, "StorageClasses", rd.Cluster.StorageV1().StorageClasses(), name)
	controllers, _ := rd.controllerPods(ctx, driver)
	r := &retention{pv: pv}
	r.hold, r.holdError = kubeapi.HoldOf(pv, class, class != nil || missing || name == "", controllers)
	return r
}

// formerVolume returns the newest volume that a deleted claim of this name has left, or nil.
func (rd *reader) formerVolume(ctx context.Context, claim string) (newest *corev1.PersistentVolume) {
	if rd.released == nil {
		rd.released = []*corev1.PersistentVolume{}
		rd.checkRead("PersistentVolumes", kubeapi.Each(ctx, "PersistentVolumes", rd.Cluster.CoreV1().PersistentVolumes(), kubeapi.Everything, func(pv *corev1.PersistentVolume) {
			if _, _, ours := rd.drivers.OfVolume(pv); ours && pv.Status.Phase == corev1.VolumeReleased && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.Namespace == rd.Namespace {
				rd.released = append(rd.released, pv)
			}
		}))
	}
	for _, pv := range rd.released {
		if pv.Spec.ClaimRef.Name == claim && (newest == nil || releasedAt(pv).After(releasedAt(newest))) {
			newest = pv
		}
	}
	return newest
}

// readDoomed finds the claims, of the pods that use the volume, which only wait for those pods to end.
func (rd *reader) readDoomed(ctx context.Context, vs *volumeState) {
	for _, pod := range vs.users {
		for _, name := range kube.ClaimsOf(pod) {
			if claim, _ := rd.claim(ctx, name); claim != nil && claim.DeletionTimestamp != nil && claim.Spec.VolumeName != "" && !slices.Contains(vs.doomed, name) {
				vs.doomed = append(vs.doomed, name)
			}
		}
	}
}

func releasedAt(pv *corev1.PersistentVolume) time.Time {
	if at := pv.Status.LastPhaseTransitionTime; at != nil {
		return at.Time
	}
	return time.Time{}
}

func (r *retention) retained() bool {
	return r.pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}

func (r *retention) held(now time.Time) bool {
	return hold.Reclaimable(r.pv) && (r.holdError != nil || r.hold.Active(now))
}

// fate ends a sentence about a Released volume.
func (r *retention) fate(now time.Time) string {
	switch {
	case r.retained():
		return "is kept by its reclaim policy"
	case r.holdError != nil:
		return fmt.Sprintf("is kept while its hold is unreadable (%s)", r.holdError)
	case r.held(now):
		return fmt.Sprintf("is held until %s, which is in %s, and then deleted for good", r.hold.Until.UTC().Format(time.RFC3339), terminal.Age(now, r.hold.Until))
	}
	return "is not held, and is about to be deleted for good"
}

func (vs *volumeState) undelete(claim string) string {
	return "kubectl cleat undelete" + shellWords([]string{"pvc/" + claim, "-n", vs.namespace})
}

// deletedClaim is the claim step for a claim that is gone, and whose volume is not.
func (vs *volumeState) deletedClaim() Step {
	step := Step{Detail: vs.claimName + " was deleted", Since: releasedAt(vs.former.pv)}
	return step.blocked(claimDeleted, advice{
		cause:   fmt.Sprintf("Claim %s was deleted. Its PersistentVolume %s %s.", vs.claimName, vs.former.pv.Name, vs.former.fate(vs.now)),
		next:    "A new claim of that name would be empty. To bring the claim back with its data:",
		command: vs.undelete(vs.claimName),
	})
}

// deletionFinding is for a claim that is being deleted.
func (vs *volumeState) deletionFinding() Step {
	if vs.claim == nil || vs.claim.DeletionTimestamp == nil || vs.pvName() == "" {
		return Step{}
	}
	fate := "its volume and data may go with it"
	switch r := vs.retention; {
	case r == nil:
	case r.retained():
		fate = "its volume is kept, but a pod that starts again will not have it"
	case r.holdError != nil:
		fate = "its volume is kept for as long as its hold is unreadable"
	case r.hold.Length > 0:
		fate = fmt.Sprintf("its volume is held for %s, and then deleted for good", duration.HumanDuration(r.hold.Length))
	default:
		fate = "its volume and data are deleted for good"
	}
	step := Step{Detail: "claim " + vs.claimName + " is being deleted", Since: vs.claim.DeletionTimestamp.Time}
	a := advice{
		cause:   fmt.Sprintf("Claim %s was deleted, and lasts only until its pods end. Then %s.", vs.claimName, fate),
		next:    "If the data is wanted, restart no pod yet. This saves it:",
		command: vs.undelete(vs.claimName),
	}
	if slices.ContainsFunc(vs.users, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp == nil }) {
		return step.blocked(claimDeleted, a)
	}
	return step.warned(claimDeleted, a)
}

// formerFinding is for a claim that has taken the name of a deleted one, as a StatefulSet's does.
func (vs *volumeState) formerFinding() Step {
	if vs.claim == nil || vs.former == nil || vs.former.pv.Name == vs.pvName() || (!vs.former.retained() && !vs.former.held(vs.now)) {
		return Step{}
	}
	return Step{Detail: "an earlier claim of this name had another volume", Since: releasedAt(vs.former.pv)}.warned(claimReplaced, advice{
		cause:   fmt.Sprintf("An earlier claim %s was deleted, and this one does not have its volume. That one, %s, %s.", vs.claimName, vs.former.pv.Name, vs.former.fate(vs.now)),
		next:    "If the earlier data is what you want, this shows what it would replace, and asks:",
		command: vs.undelete(vs.claimName),
	})
}

// unclaimedStep is the last step of a PersistentVolume that has no claim.
func (vs *volumeState) unclaimedStep() Step {
	r, ref := vs.retention, vs.pv.Spec.ClaimRef
	switch {
	case vs.pv.Status.Phase == corev1.VolumeFailed:
		e := parseError("The PersistentVolume's status", releasedAt(vs.pv), "", vs.pv.Status.Message)
		return vs.blockedBy(Step{Detail: "failed", Since: e.Time}, e, "")
	case ref == nil || ref.UID == "":
		return idle("not due: it waits for a claim")
	case vs.pv.Status.Phase != corev1.VolumeReleased:
		return waiting(time.Time{}, "Kubernetes to bind or release it")
	}
	a := advice{
		cause:   fmt.Sprintf("Claim %s/%s was deleted. The volume %s.", ref.Namespace, ref.Name, r.fate(vs.now)),
		next:    "To bring the claim back with its data:",
		command: vs.undelete(ref.Name),
	}
	switch {
	case r.retained():
		return Step{Detail: "never: the reclaim policy is Retain"}.warned(claimDeleted, a)
	case r.held(vs.now):
		return Step{Detail: "held", Since: releasedAt(vs.pv)}.blocked(deletionHeld, a)
	}
	step := waiting(latest(releasedAt(vs.pv), r.hold.Until), "EC2 to delete it")
	step.Next, step.Command = "If the data is wanted, this may still be in time:", a.command
	events := filterEvents(vs.pvEvents, func(e *corev1.Event) bool { return !strings.Contains(e.Message, hold.Reason) })
	return vs.controllerStep(step, "", warnings(events, step.Since, append(slices.Clone(ec2Reasons), "VolumeFailedDelete")...))
}

// guardPods amends advice that ends a pod, where that would take more with it than the advice says.
func (vs *volumeState) guardPods(step Step) Step {
	if !step.endsPod {
		return step
	}
	if len(vs.doomed) > 0 {
		step.Next = fmt.Sprintf("End no pod yet: claim %s is being deleted, and would go with it. Save that first, then ask again:", vs.doomed[0])
		step.Command = vs.undelete(vs.doomed[0])
		return step
	}
	var cautions []string
	for _, pod := range vs.users {
		if pod.DeletionTimestamp != nil || (step.Command != "" && !slices.Contains(strings.Fields(step.Command), pod.Name) && !slices.Contains(strings.Fields(step.Command), pod.Spec.NodeName)) {
			continue
		}
		if pod.Spec.NodeName != "" && slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil }) {
			cautions = append(cautions, fmt.Sprintf("The ephemeral volumes of pod %s are deleted with it.", pod.Name))
		}
		if len(pod.OwnerReferences) == 0 && step.Command != "" {
			cautions = append(cautions, fmt.Sprintf("Nothing recreates pod %s, so save its manifest first.", pod.Name))
		}
	}
	step.Next = strings.Join(append(cautions, step.Next), " ")
	return step
}

func formerClaim(pv *corev1.PersistentVolume) string {
	ref := cmp.Or(pv.Spec.ClaimRef, &corev1.ObjectReference{})
	return strings.Trim(ref.Namespace+"/"+ref.Name, "/")
}
