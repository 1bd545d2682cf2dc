// Package undelete brings back claims whose PersistentVolumes still exist.
//
// Its first write sets a volume to Retain and marks it, and its last puts the policy back and removes the mark.
// Between them each step follows from what the cluster shows, so a second run goes on where the first was killed.
package undelete

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	// markAnnotation is on a PersistentVolume, with a mark as JSON.
	markAnnotation = keys.DriverName + "/undelete"
	markVersion    = 1
	// holdMargin is how much of a hold must be left for no deletion to start before the volume is retained.
	holdMargin = time.Minute
)

// mark says that a volume is being brought back, or with ReplacedBy that it has made way for another.
type mark struct {
	Version       int                                  `json:"version"`
	ReclaimPolicy corev1.PersistentVolumeReclaimPolicy `json:"reclaimPolicy,omitempty"`
	// Labels and Annotations are the claim's, if it was still there.
	Labels      map[string]string `json:"labels,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	ReplacedBy  string            `json:"replacedBy,omitempty"`
}

func markOf(pv *corev1.PersistentVolume) (m mark, err error) {
	text, marked := pv.Annotations[markAnnotation]
	if marked && (json.Unmarshal([]byte(text), &m) != nil || m.Version != markVersion) {
		return m, fmt.Errorf("this version of the plugin cannot read the annotation %s of pv/%s", markAnnotation, pv.Name)
	}
	return m, nil
}

func (m mark) underWay() bool { return m.ReclaimPolicy != "" }

// Request asks for claims, each by its own name or by that of its PersistentVolume.
type Request struct {
	workload.Scope
	Targets []workload.Ref
	Timeout time.Duration
}

// Plan is what `undelete` will do, and its answer.
type Plan struct {
	Namespace       string `json:"namespace"`
	CreateNamespace bool   `json:"createNamespace"`
	Claims          []Item `json:"claims"`
	// DeletePods are the pods that use a claim that is replaced.
	DeletePods []string       `json:"deletePods"`
	DryRun     bool           `json:"dryRun"`
	Notes      workload.Notes `json:"notes,omitempty"`

	request Request
}

// Item is one claim of a plan.
type Item struct {
	Name string `json:"name"`
	// Volume is the PersistentVolume that the claim gets.
	Volume string `json:"volume"`
	// Unchanged is set if the claim is not deleted.
	Unchanged bool         `json:"unchanged"`
	Replaces  *Replacement `json:"replaces,omitempty"`

	pv *corev1.PersistentVolume
	// atRisk is set if the provisioner may have begun to delete the volume.
	atRisk bool
}

// Replacement is a claim that has taken the name. Its volume, if it has one, is kept.
type Replacement struct {
	Created time.Time `json:"created"`
	Volume  string    `json:"volume,omitempty"`
}

// Replaces reports whether the plan needs the user's consent.
func (p *Plan) Replaces() bool {
	return slices.ContainsFunc(p.Claims, func(item Item) bool { return item.Replaces != nil })
}

// Plan reads the cluster, and changes nothing.
func (r Request) Plan(ctx context.Context) (*Plan, error) {
	volumes, err := kubeapi.ByName[*corev1.PersistentVolume](ctx, "PersistentVolumes", r.CoreV1().PersistentVolumes())
	if err != nil {
		return nil, err
	}
	claims, err := r.Claims(ctx)
	if err != nil {
		return nil, err
	}
	pods, err := r.Pods(ctx)
	if err != nil {
		return nil, err
	}
	namespace, err := kube.Get(ctx, r.CoreV1().Namespaces(), r.Namespace)
	if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
		return nil, err
	}
	p := &Plan{Namespace: r.Namespace, DeletePods: []string{}, request: r}
	if p.CreateNamespace = apierrors.IsNotFound(err) || err == nil && namespace.DeletionTimestamp != nil; p.CreateNamespace {
		p.Notes.Add("The namespace %s comes back with only these claims. Apply its manifest again for its labels, quotas and policies.", r.Namespace)
	}
	for _, target := range r.Targets {
		item, err := p.planItem(target, volumes, claims)
		switch i := slices.IndexFunc(p.Claims, func(other Item) bool { return other.Name == item.Name }); {
		case err != nil:
			return nil, err
		case i < 0:
			p.Claims = append(p.Claims, item)
		case p.Claims[i].Volume != item.Volume:
			return nil, fmt.Errorf("pv/%s and pv/%s both belong to the claim %s: name one", p.Claims[i].Volume, item.Volume, item.Name)
		}
		if item.Replaces != nil && item.Replaces.Volume != "" {
			p.addPods(scheduled(pods, item.Name))
		}
	}
	return p, p.checkSiblings(volumes, claims, pods)
}

func (p *Plan) addPods(pods []*corev1.Pod) {
	for _, pod := range pods {
		if !slices.Contains(p.DeletePods, pod.Name) {
			p.DeletePods = append(p.DeletePods, pod.Name)
		}
		if len(pod.OwnerReferences) == 0 {
			p.Notes.Add("No controller owns the pod %s, so you must create it again.", pod.Name)
		}
	}
}

// scheduled returns the pods that keep a deleted claim from going.
func scheduled(pods []*corev1.Pod, claim string) []*corev1.Pod {
	return slices.DeleteFunc(workload.Using(pods, claim), func(pod *corev1.Pod) bool { return pod.Spec.NodeName == "" })
}

// checkSiblings keeps a pod from having one claim undeleted and another lost unnoticed, such as old data with a new log.
func (p *Plan) checkSiblings(volumes map[string]*corev1.PersistentVolume, claims map[string]*corev1.PersistentVolumeClaim, pods []*corev1.Pod) error {
	planned := func(name string) bool {
		return slices.ContainsFunc(p.Claims, func(item Item) bool { return item.Name == name })
	}
	for _, pod := range pods {
		if !slices.ContainsFunc(kube.ClaimsOf(pod), planned) {
			continue
		}
		for _, name := range slices.DeleteFunc(kube.ClaimsOf(pod), planned) {
			deleting := claims[name] != nil && claims[name].DeletionTimestamp != nil
			switch found, _ := p.candidates(name, volumes, claims[name]); {
			case deleting && slices.Contains(p.DeletePods, pod.Name):
				return fmt.Errorf("the pod %s must restart, and its claim %s, which is being deleted, would then go: name pvc/%[2]s too", pod.Name, name)
			case deleting:
				p.Notes.Add("The claim %s is being deleted too, and goes when the pod %s ends. To keep it, undelete pvc/%[1]s as well.", name, pod.Name)
			case len(found) > 0:
				p.Notes.Add("The pod %s also uses the claim %s, which has a deleted volume too. To bring both back together, name pvc/%[2]s as well.", pod.Name, name)
			}
		}
	}
	return nil
}

func (p *Plan) planItem(target workload.Ref, volumes map[string]*corev1.PersistentVolume, claims map[string]*corev1.PersistentVolumeClaim) (Item, error) {
	name, pv, err := p.choose(target, volumes, claims)
	if err != nil {
		return Item{}, err
	}
	item, claim := Item{Name: name, Volume: pv.Name, pv: pv}, claims[name]
	m, err := markOf(pv)
	if err != nil {
		return item, err
	}
	if isOwn(claim, pv) && claim.DeletionTimestamp == nil && !m.underWay() {
		item.Unchanged = true
		p.Notes.Add("The claim %s, made %s ago, is not deleted, and nothing of it is left to bring back.", name, terminal.Age(claim.CreationTimestamp.Time, p.request.Now()))
		return item, nil
	}
	item.atRisk = hold.Reclaimable(pv) && !isHeld(pv, p.request.Now())
	if pv.DeletionTimestamp != nil {
		if item.atRisk {
			return item, fmt.Errorf(`%w. If the controller has not deleted the volume yet, this keeps it in EC2, as %s: kubectl patch pv %s -p '{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}'`,
				tooLate(pv.Name), ptr.Deref(pv.Spec.CSI, corev1.CSIPersistentVolumeSource{}).VolumeHandle, pv.Name)
		}
		// Nothing takes back the deletion of an object, so the volume gets a new one.
		item.Volume = copyName(pv.Name)
	}
	if claim != nil && claim.Spec.VolumeName != item.Volume && (claim.Spec.VolumeName != "" || !m.underWay()) {
		item.Replaces = &Replacement{Created: claim.CreationTimestamp.UTC(), Volume: claim.Spec.VolumeName}
	}
	if claim == nil && !m.underWay() {
		p.Notes.Add("A claim's labels and annotations go with it. Set again any that you need.")
	}
	return item, nil
}

func copyName(pv string) string {
	return strings.TrimRight(fmt.Sprintf("%.240s", pv), ".-") + "-undeleted"
}

func tooLate(pv string) error {
	return fmt.Errorf("it is too late: pv/%s is being deleted, and no hold keeps its volume; look for a backup with kubectl cleat backups", pv)
}

// isHeld goes by the controller's word, since the user may not be able to read its flag.
func isHeld(pv *corev1.PersistentVolume, now time.Time) bool {
	text := pv.Annotations[hold.UntilAnnotation]
	until, err := time.Parse(time.RFC3339, text)
	return text == hold.UnknownEnd || err == nil && until.Sub(now) > holdMargin
}

// isOwn reports whether a claim, which may be nil, is bound to the volume.
func isOwn(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) bool {
	return claim != nil && claim.Spec.VolumeName == pv.Name && kube.Binds(pv, claim)
}

// choose returns the name of a target's claim, and the volume to give it.
func (p *Plan) choose(target workload.Ref, volumes map[string]*corev1.PersistentVolume, claims map[string]*corev1.PersistentVolumeClaim) (string, *corev1.PersistentVolume, error) {
	if target.Kind == workload.Volume {
		pv := volumes[target.Name]
		if pv == nil || pv.DeletionTimestamp != nil {
			pv = cmp.Or(volumes[copyName(target.Name)], pv)
		}
		switch {
		case pv == nil:
			return "", nil, fmt.Errorf("there is no %s", target)
		case pv.Spec.ClaimRef == nil:
			return "", nil, fmt.Errorf("%s names no claim", target)
		case pv.Spec.ClaimRef.Namespace != p.Namespace:
			return "", nil, fmt.Errorf("the claim of %s is in another namespace: pass -n %s", target, pv.Spec.ClaimRef.Namespace)
		}
		return pv.Spec.ClaimRef.Name, pv, nil
	}
	claim := claims[target.Name]
	found, err := p.candidates(target.Name, volumes, claim)
	switch {
	case err != nil:
		return "", nil, err
	case len(found) == 1:
		return target.Name, found[0], nil
	case len(found) > 1:
		var choices []string
		for _, pv := range found {
			choices = append(choices, fmt.Sprintf("pv/%s (made %s ago, %s)", pv.Name, terminal.Age(pv.CreationTimestamp.Time, p.request.Now()), pv.Status.Phase))
		}
		return "", nil, fmt.Errorf("several volumes have belonged to %s, so name one in its place: %s", target, strings.Join(choices, ", "))
	case claim != nil && volumes[claim.Spec.VolumeName] != nil && isOwn(claim, volumes[claim.Spec.VolumeName]):
		return target.Name, volumes[claim.Spec.VolumeName], nil
	}
	return "", nil, fmt.Errorf("no PersistentVolume is left of %s in the namespace %s: see what is held with kubectl cleat volumes -A, or look for a backup with kubectl cleat backups", target, p.Namespace)
}

// candidates returns the volumes whose claim of that name is deleted. One that an earlier run began with is the only one.
func (p *Plan) candidates(name string, volumes map[string]*corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) (found []*corev1.PersistentVolume, err error) {
	for _, key := range slices.Sorted(maps.Keys(volumes)) {
		pv := volumes[key]
		if ref := ptr.Deref(pv.Spec.ClaimRef, corev1.ObjectReference{}); ref.Namespace != p.Namespace || ref.Name != name {
			continue
		}
		switch m, err := markOf(pv); {
		case err != nil:
			return nil, err
		case m.underWay():
			return []*corev1.PersistentVolume{pv}, nil
		case m.ReplacedBy != "", pv.Spec.ClaimRef.UID == "":
		case claim == nil || claim.UID != pv.Spec.ClaimRef.UID || claim.DeletionTimestamp != nil:
			found = append(found, pv)
		}
	}
	return found, nil
}

// PrintPlan says what will happen.
func (p *Plan) PrintPlan(s *terminal.Screen) {
	for _, item := range p.Claims {
		switch replaced := item.Replaces; {
		case item.Unchanged:
			s.Line(terminal.Plain.Textf("persistentvolumeclaim/%s stays as it is", item.Name))
		case replaced == nil:
			s.Line(terminal.Plain.Textf("persistentvolumeclaim/%s comes back with pv/%s", item.Name, item.Volume))
		default:
			fate := "It has no volume yet."
			if replaced.Volume != "" {
				fate = fmt.Sprintf("Its volume pv/%s is set to Retain and kept.", replaced.Volume)
			}
			s.Paragraph(terminal.Plain.Textf("persistentvolumeclaim/%s comes back with pv/%s, and replaces the claim of that name that was made %s ago. %s",
				item.Name, item.Volume, terminal.Age(replaced.Created, p.request.Now()), fate))
		}
	}
	for _, pod := range p.DeletePods {
		s.Line(terminal.Plain.Textf("pod/%s is deleted, to let go of a claim that is replaced", pod))
	}
}

// Print says what has happened.
func (p *Plan) Print(s *terminal.Screen) {
	for _, item := range p.Claims {
		if item.Unchanged {
			s.Line(terminal.Plain.Textf("persistentvolumeclaim/%s unchanged", item.Name))
		} else {
			s.Line(terminal.Plain.Textf("persistentvolumeclaim/%s undeleted, with pv/%s", item.Name, item.Volume))
		}
	}
}
