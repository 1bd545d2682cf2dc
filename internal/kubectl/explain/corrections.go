package explain

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// aboutClaim matches the refusals that a claim's own size, access mode or source brings about.
var aboutClaim = regexp.MustCompile(`(?i)\d GiB, not \d|at least \d+ GiB|ReadWriteMany|ReadOnlyMany|access.mode|capacity|volume size|in size to|volumeMode`)

// remakeClaim is only for a claim that has no volume yet.
func (vs *volumeState) remakeClaim(how string) string {
	next := fmt.Sprintf("A pending claim cannot be edited. It has no data yet, so delete it and create it again %s.", how)
	if vs.pod != nil && len(vs.pod.OwnerReferences) > 0 && vs.pod.OwnerReferences[0].Kind == kindStatefulSet {
		next += fmt.Sprintf(" Correct StatefulSet %s too, deleting it with --cascade=orphan so that its other pods and claims stay.", vs.pod.OwnerReferences[0].Name)
	}
	return next
}

// correction says which object to correct after a refusal, and how. That depends on how far the volume has come:
// a class in use cannot be deleted, and deleting a bound claim deletes its data.
func (vs *volumeState) correction(step Step, message string) string {
	const newName = "Its parameters cannot be edited, and deleting it hangs while a claim names it."
	attributes := ""
	if vs.claim != nil {
		attributes = ptr.Deref(vs.claim.Spec.VolumeAttributesClassName, "")
	}
	switch {
	case step.Name == snapshotStep || step.Name == groupStep:
		return "Create a corrected class under a new name, and take a new snapshot with it. This one holds no data."
	case step.Name == resizeStep && vs.claim.Spec.Resources.Requests.Storage().Cmp(*vs.claim.Status.Capacity.Storage()) > 0:
		return fmt.Sprintf("Edit the claim to ask for a size that is possible, and more than its present %s. Do not delete it: that deletes its data.", vs.claim.Status.Capacity.Storage())
	case step.Name == resizeStep:
		return fmt.Sprintf("Create a corrected VolumeAttributesClass under a new name, and name that in the claim in place of %s. %s", attributes, newName)
	case vs.claim == nil || vs.pvName() != "":
		return `Correct the PersistentVolume, as docs/refusals.md shows under "Changing a PersistentVolume". Do not delete the claim: that deletes its data.`
	case aboutClaim.MatchString(message):
		return vs.remakeClaim("with what the message asks for")
	case vs.attributesAtFault(message):
		return fmt.Sprintf("Create a corrected VolumeAttributesClass under a new name, in place of %s. %s %s", attributes, newName, vs.remakeClaim("with that name"))
	}
	return fmt.Sprintf("Correct StorageClass %s. Its parameters cannot be edited: delete it and create it again under the same name. "+
		"Its volumes are not affected, and the claim is retried by itself.", kubeapi.ClassName(vs.claim))
}

// attributesAtFault reports whether a refusal to create the volume is about the claim's VolumeAttributesClass.
func (vs *volumeState) attributesAtFault(message string) bool {
	if vs.attributes == nil {
		return false
	}
	if _, err := volume.ParseClass(nil, vs.attributes.Parameters); err != nil {
		return true
	}
	words := strings.FieldsFunc(strings.ToLower(message), func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
	for key, value := range vs.attributes.Parameters {
		tag, _, isTag := strings.Cut(value, "=")
		if slices.Contains(words, strings.ToLower(strings.TrimSpace(key))) || (isTag && strings.Contains(message, `"`+strings.TrimSpace(tag)+`"`)) {
			return true
		}
	}
	return false
}

// mistypedClass is for a claim whose class names a provisioner or a zone that does not exist.
func (vs *volumeState) mistypedClass() (Step, bool) {
	if vs.class == nil {
		return Step{}, false
	}
	step := waiting(vs.claim.CreationTimestamp.Time, "its StorageClass to be corrected")
	a := advice{next: fmt.Sprintf("Delete StorageClass %s and create it again, corrected, under the same name. Its volumes are not affected.", vs.class.Name)}
	if vs.provisionerMistyped {
		a.cause = fmt.Sprintf("StorageClass %s names the provisioner %q, which nothing serves: did you mean %s?", vs.class.Name, vs.class.Provisioner, vs.driver)
		return step.blocked(classInvalid, a), true
	}
	allowed := kubeapi.ClassZones(vs.class)
	if len(allowed) == 0 || slices.ContainsFunc(allowed, func(zone string) bool { return kubeapi.IsZone(zone) || slices.Contains(vs.clusterZones, zone) }) {
		return Step{}, false
	}
	a.cause = fmt.Sprintf("StorageClass %s allows only %q, which is no zone%s", vs.class.Name, allowed[0], kubeapi.Suggest(allowed[0], vs.clusterZones))
	return step.blocked(volume.ZoneMismatch, a), true
}

// allowedZonesEmpty reports whether the class allows only zones that have no node.
func (vs *volumeState) allowedZonesEmpty() bool {
	if vs.class == nil || len(vs.clusterZones) == 0 {
		return false
	}
	allowed := kubeapi.ClassZones(vs.class)
	return len(allowed) > 0 && !slices.ContainsFunc(allowed, func(zone string) bool { return slices.Contains(vs.clusterZones, zone) })
}

func (rd *reader) readClusterZones(ctx context.Context) (zones []string) {
	rd.checkRead("nodes", kubeapi.Each(ctx, "nodes", rd.Cluster.CoreV1().Nodes(), kubeapi.Everything, func(node *corev1.Node) {
		if zone := kubeapi.NodeZone(node); zone != "" && !slices.Contains(zones, zone) {
			zones = append(zones, zone)
		}
	}))
	return zones
}
