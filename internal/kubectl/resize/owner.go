package resize

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Owner is an operator or a GitOps tool that would put the set's old template back.
type Owner struct {
	Name string `json:"name"`
	// Advice says what to change there.
	Advice string `json:"advice"`
}

// ownerOf returns the set's owner, or nil. For a set that people apply themselves, it notes what to change in the manifest.
func (p *Plan) ownerOf(set *appsv1.StatefulSet) *Owner {
	var fields []string
	if to := p.Template.To; !p.request.Size.IsZero() {
		fields = append(fields, "resources.requests.storage to "+to.Size.String())
	}
	if class := p.request.AttributesClass; class != "" {
		fields = append(fields, "volumeAttributesClassName to "+class)
	}
	edit := fmt.Sprintf("set %s in the claim template %s", strings.Join(fields, " and "), p.Template.Name)
	gitOps := func(name, where string) *Owner {
		return &Owner{name, fmt.Sprintf("Suspend its sync; in %s, %s; run this again with --ignore-owner; and resume the sync.", where, edit)}
	}
	argo, _, _ := strings.Cut(set.Annotations["argocd.argoproj.io/tracking-id"], ":")
	argo = cmp.Or(argo, set.Labels["argocd.argoproj.io/instance"])
	release, kustomization := set.Labels["helm.toolkit.fluxcd.io/name"], set.Labels["kustomize.toolkit.fluxcd.io/name"]
	switch {
	case len(set.OwnerReferences) > 0:
		owner := cmp.Or(metav1.GetControllerOf(set), &set.OwnerReferences[0])
		return &Owner{owner.Kind + " " + owner.Name, fmt.Sprintf("Change the storage settings in its spec, so that they %s. "+
			"If its operator cannot resize, pause the operator, make that change, and run this again with --ignore-owner.", edit)}
	case argo != "":
		return gitOps("Argo CD's application "+argo, "Git")
	case slices.ContainsFunc(set.ManagedFields, func(f metav1.ManagedFieldsEntry) bool { return strings.HasPrefix(f.Manager, "argocd-") }):
		return gitOps("Argo CD", "Git")
	case release != "":
		return gitOps("Flux's HelmRelease "+release, "its values")
	case kustomization != "":
		return gitOps("Flux's Kustomization "+kustomization, "Git")
	case !p.Template.needed():
	case set.Annotations["meta.helm.sh/release-name"] != "":
		p.Notes.Add("Change the values of the Helm release %s so that they %s, or its next upgrade will be refused.", set.Annotations["meta.helm.sh/release-name"], edit)
	default:
		p.Notes.Add("In your manifest too, %s, or applying it will be refused.", edit)
	}
	return nil
}
