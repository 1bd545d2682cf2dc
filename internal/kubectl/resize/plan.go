// Package resize changes the size or the attributes class of all of a StatefulSet's claims of one template, and of the template.
package resize

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

// Settings are what a resize changes. In a request, a zero field stays as it is.
type Settings struct {
	Size            resource.Quantity `json:"size"`
	AttributesClass string            `json:"attributesClass,omitempty"`
}

func settingsOf(spec corev1.PersistentVolumeClaimSpec) Settings {
	return Settings{*spec.Resources.Requests.Storage(), ptr.Deref(spec.VolumeAttributesClassName, "")}
}

func (s Settings) equal(other Settings) bool {
	return s.Size.Equal(other.Size) && s.AttributesClass == other.AttributesClass
}

func (s Settings) with(wanted Settings) Settings {
	if !wanted.Size.IsZero() {
		s.Size = wanted.Size
	}
	s.AttributesClass = cmp.Or(wanted.AttributesClass, s.AttributesClass)
	return s
}

// Request asks for a resize.
type Request struct {
	workload.Scope
	AWS account.Options
	Set string
	// Template may be empty if the set has only one.
	Template string
	Settings
	IgnoreOwner, Wait bool
	Timeout           time.Duration
}

// Change is that of a claim, or of the template.
type Change struct {
	Name string   `json:"name"`
	From Settings `json:"from"`
	To   Settings `json:"to"`
	// ModificationsLeft is the most that EBS still allows the claim's volume today, before this one.
	ModificationsLeft *int `json:"modificationsLeft,omitempty"`

	claim *corev1.PersistentVolumeClaim
}

func (c Change) needed() bool { return !c.From.equal(c.To) }

// Plan is what `resize` will do, and its answer.
type Plan struct {
	Set      string   `json:"statefulSet"`
	Template Change   `json:"template"`
	Claims   []Change `json:"claims"`
	// Owner is set if another tool manages the set. Unless the request ignores that, nothing is changed.
	Owner  *Owner         `json:"owner,omitempty"`
	DryRun bool           `json:"dryRun"`
	Notes  workload.Notes `json:"notes,omitempty"`

	request Request
	// missing is set if a killed run has deleted the set and not made it again.
	missing bool
}

// Changes reports whether the plan needs the user's consent.
func (p *Plan) Changes() bool {
	return p.missing || p.Template.needed() || slices.ContainsFunc(p.Claims, Change.needed)
}

// Blocked reports whether the change must be made in the set's owner.
func (p *Plan) Blocked() bool {
	return p.Owner != nil && !p.request.IgnoreOwner && !p.missing && p.Changes()
}

// Plan reads the cluster, and tries each write as a dry run.
func (r Request) Plan(ctx context.Context) (*Plan, error) {
	state, err := r.readSet(ctx)
	if err != nil {
		return nil, err
	}
	set, err := state.typed()
	if err != nil {
		return nil, err
	}
	template, err := r.chooseTemplate(set)
	if err != nil {
		return nil, err
	}
	r.Template = template.Name
	from := settingsOf(template.Spec)
	p := &Plan{Set: r.Set, Template: Change{Name: template.Name, From: from, To: from.with(r.Settings)}, request: r, missing: state.missing()}
	if p.missing {
		p.Notes.Add("An earlier resize deleted the StatefulSet and was stopped. This run makes it again from the ConfigMap %s.", r.savedName())
	}
	if err := p.planClaims(ctx); err != nil {
		return nil, err
	}
	if p.Owner = p.ownerOf(set); p.Blocked() {
		return p, nil
	}
	if err := p.checkAttributesClass(ctx); err != nil {
		return nil, err
	}
	if err := p.countModifications(ctx); err != nil {
		return nil, err
	}
	for _, c := range p.Claims {
		if err := r.patchClaim(ctx, c, dryRun); err != nil {
			return nil, err
		}
	}
	if p.Template.needed() && !p.missing {
		return p, cmp.Or(checkReplaceable(set), r.tryReplacing(ctx, state))
	}
	return p, nil
}

func (r Request) chooseTemplate(set *appsv1.StatefulSet) (*corev1.PersistentVolumeClaim, error) {
	var names []string
	templates := set.Spec.VolumeClaimTemplates
	for i, template := range templates {
		if template.Name == r.Template || r.Template == "" && len(templates) == 1 {
			return &templates[i], nil
		}
		names = append(names, template.Name)
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("sts/%s has no volumeClaimTemplates: edit its claims with kubectl edit pvc", r.Set)
	}
	return nil, fmt.Errorf("pass --claim-template with one of the templates of sts/%s: %s", r.Set, strings.Join(names, ", "))
}

// planClaims covers the claims of replicas that were scaled away too, since those come back when the set grows.
func (p *Plan) planClaims(ctx context.Context) error {
	r := p.request
	claims, err := r.Claims(ctx)
	if err != nil {
		return err
	}
	p.Claims = []Change{}
	for _, ordinal := range workload.ClaimedOrdinals(claims, r.Set, r.Template) {
		claim := claims[workload.ClaimName(r.Template, workload.PodName(r.Set, ordinal))]
		from, capacity := settingsOf(claim.Spec), claim.Status.Capacity.Storage()
		c := Change{Name: claim.Name, From: from, To: from.with(r.Settings), claim: claim}
		switch {
		case claim.DeletionTimestamp != nil:
			continue
		case claim.Status.Phase != corev1.ClaimBound && c.needed():
			p.Notes.Add("The claim %s cannot be changed until it is bound. Run this again then.", claim.Name)
			continue
		case r.Size.IsZero() || r.Size.Cmp(from.Size) >= 0 || r.Size.Cmp(*capacity) > 0:
		case r.Size.Cmp(p.Template.From.Size) < 0:
			return fmt.Errorf("the claim %s has %s, and an EBS volume cannot shrink to %s", claim.Name, capacity, &r.Size)
		default:
			c.To.Size = from.Size
			p.Notes.Add("The claim %s keeps its size, since it asks for %s already.", claim.Name, &from.Size)
		}
		p.Claims = append(p.Claims, c)
	}
	return nil
}

// checkAttributesClass refuses a name that Kubernetes would accept, and then wait for.
func (p *Plan) checkAttributesClass(ctx context.Context) error {
	name := p.request.AttributesClass
	if name == "" {
		return nil
	}
	class, err := kube.Get(ctx, p.request.StorageV1().VolumeAttributesClasses(), name)
	switch {
	case apierrors.IsForbidden(err):
		return nil
	case apierrors.IsNotFound(err):
		return fmt.Errorf("there is no VolumeAttributesClass %s: see kubectl get volumeattributesclass", name)
	case err != nil:
		return err
	}
	for _, c := range p.Claims {
		if driver := kube.ProvisionerOf(c.claim); driver != "" && driver != class.DriverName {
			return fmt.Errorf("the VolumeAttributesClass %s belongs to %s, and the claim %s to %s", name, class.DriverName, c.Name, driver)
		}
	}
	return nil
}

// checkReplaceable refuses a set that would not come back as it is.
func checkReplaceable(set *appsv1.StatefulSet) error {
	status := set.Status
	switch {
	case set.DeletionTimestamp != nil:
		return fmt.Errorf("sts/%s is being deleted", set.Name)
	case len(set.Finalizers) > 0:
		return fmt.Errorf("sts/%s has the finalizers %v, whose owners may clean up after it when it is deleted to change its template", set.Name, set.Finalizers)
	// A new set knows only the newest revision, so it could not hold pods at the old one.
	case set.Spec.UpdateStrategy.Type != appsv1.OnDeleteStatefulSetStrategyType && status.UpdatedReplicas < status.Replicas:
		return errors.New("sts/" + set.Name + " is in the middle of a rolling update: let that finish, or undo it")
	}
	return nil
}

// PrintPlan prints what will change, as a table.
func (p *Plan) PrintPlan(s *terminal.Screen) {
	arrow := func(from, to string) terminal.Span {
		if from == to {
			return terminal.Plain.Text(from)
		}
		return terminal.Bold.Textf("%s -> %s", cmp.Or(from, "none"), to)
	}
	row := func(name string, c Change) []terminal.Span {
		left := ""
		if c.ModificationsLeft != nil {
			left = fmt.Sprintf("at most %d of %d", *c.ModificationsLeft, modificationsPerDay)
		}
		return []terminal.Span{terminal.Plain.Text(name), arrow(c.From.Size.String(), c.To.Size.String()), arrow(c.From.AttributesClass, c.To.AttributesClass), terminal.Plain.Text(left)}
	}
	var rows [][]terminal.Span
	for _, c := range p.Claims {
		rows = append(rows, row("pvc/"+c.Name, c))
	}
	s.Table([]string{"NAME", "SIZE", "ATTRIBUTES CLASS", "MODIFICATIONS LEFT TODAY"}, append(rows, row("template "+p.Template.Name, p.Template)))
	if p.Blocked() {
		s.Line()
		s.Paragraph(terminal.Yellow.Text("Nothing was changed: "), terminal.Plain.Textf("%s manages sts/%s. %s", p.Owner.Name, p.Set, p.Owner.Advice))
	}
}

// Print prints what has changed, as kubectl does.
func (p *Plan) Print(s *terminal.Screen) {
	outcome := map[bool]string{true: "resized", false: "unchanged"}
	for _, c := range p.Claims {
		s.Line(terminal.Plain.Textf("persistentvolumeclaim/%s %s", c.Name, outcome[c.needed()]))
	}
	s.Line(terminal.Plain.Textf("statefulset.apps/%s %s", p.Set, outcome[p.Template.needed() || p.missing]))
}
