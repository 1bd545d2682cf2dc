package explain

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/kubectl/kubeapi"
)

func (vs *volumeState) claimStep() Step {
	switch {
	case vs.unclaimed && vs.pv.Status.Phase == corev1.VolumeReleased:
		return done("none: it was %s", formerClaim(vs.pv))
	case vs.unclaimed:
		return done("none%s", prefixed(": it is reserved for ", formerClaim(vs.pv), ""))
	case vs.claimName == "":
		return done("none: the pod names the volume itself")
	case vs.claimMissing && vs.former != nil:
		return vs.deletedClaim()
	case vs.claimMissing:
		return waiting(vs.pod.CreationTimestamp.Time, "claim %s", vs.claimName).blocked(claimMissing, advice{
			cause: fmt.Sprintf("Namespace %s has no claim %s.", vs.namespace, vs.claimName),
			next:  "Create the claim, or correct its name in the pod. The pod's Events say so if Kubernetes should have made it and could not.",
		})
	case vs.claim == nil:
		return done("%s, which you may not read", vs.claimName)
	case vs.ephemeralNameTaken():
		return waiting(vs.pod.CreationTimestamp.Time, "a claim of its own").blocked(claimMissing, advice{
			cause: fmt.Sprintf("The pod's ephemeral volume needs the name %s, which a claim has that was not made for this pod.", vs.claimName),
			next:  "Give the pod's volume another name. Deleting that claim would also do, but deletes its data.",
		})
	case vs.claim.DeletionTimestamp != nil && vs.pvName() != "" && vs.pod != nil && vs.pod.DeletionTimestamp == nil && vs.targetNode() == "":
		return waiting(vs.claim.DeletionTimestamp.Time, "%s to be deleted", vs.claimName).blocked(claimDeleted, advice{
			cause: fmt.Sprintf("Claim %s is being deleted, so no new pod may use it.", vs.claimName),
			next:  "It goes, and its data with it, once the pods that still use it end. To keep both:", command: vs.undelete(vs.claimName),
		})
	case vs.pvName() == "" && vs.attributesMissing:
		return waiting(vs.claim.CreationTimestamp.Time, "its VolumeAttributesClass").blocked(classMissing, advice{
			cause:   fmt.Sprintf("There is no VolumeAttributesClass %s.", *vs.claim.Spec.VolumeAttributesClassName),
			next:    "Create the class, or make the claim again with one of these:",
			command: "kubectl get volumeattributesclass",
		})
	case vs.pvName() == "" && vs.classMissing:
		return waiting(vs.claim.CreationTimestamp.Time, "its StorageClass").blocked(classMissing, advice{
			cause:   fmt.Sprintf("There is no StorageClass %s, and no PersistentVolume of that class fits the claim.", kubeapi.ClassName(vs.claim)),
			next:    "Create the class, or make the claim again with one of these:",
			command: "kubectl get storageclass",
		})
	case vs.pvName() == "" && kubeapi.ClassName(vs.claim) == "":
		return waiting(vs.claim.CreationTimestamp.Time, "a PersistentVolume").blocked(noVolumeToBind, advice{
			cause: "The claim has no StorageClass, and no PersistentVolume fits it.",
			next:  "Make the claim again with a storageClassName, or mark a class as the default.",
		})
	}
	step := done("%s asks for %s", vs.claimName, vs.claim.Spec.Resources.Requests.Storage())
	step.Detail += prefixed(" of class ", kubeapi.ClassName(vs.claim), "")
	if vs.claim.DeletionTimestamp != nil {
		step.Detail += ", and is deleted once no pod uses it"
	}
	if vs.pv != nil && vs.pv.DeletionTimestamp != nil {
		step.Detail += "; its PersistentVolume is deleted once the claim is"
	}
	return step
}
