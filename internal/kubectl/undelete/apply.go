package undelete

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	protectionFinalizer = "kubernetes.io/pvc-protection"
	// provisionerAnnotation lets the node plugin finish a resize of the claim.
	provisionerAnnotation = "volume.kubernetes.io/storage-provisioner"
	// deletionWindow is how long to watch for the end of a deletion that the provisioner may have begun.
	deletionWindow = 10 * time.Second
)

// rescue is the state of one claim at one step.
type rescue struct {
	*Item
	pv    *corev1.PersistentVolume
	mark  mark
	claim *corev1.PersistentVolumeClaim // nil if there is none
}

type run struct {
	workload.Scope
	plan       *Plan
	items      []*Item
	retainedAt time.Time
}

// Apply carries the plan out.
func (p *Plan) Apply(ctx context.Context) error {
	r := &run{plan: p, Scope: p.request.Scope}
	for i := range p.Claims {
		if !p.Claims[i].Unchanged {
			r.items = append(r.items, &p.Claims[i])
		}
	}
	if err := workload.Wait(ctx, p.request.Timeout, r.retainAll); err != nil {
		return err
	}
	r.retainedAt = time.Now()
	err := workload.Wait(ctx, p.request.Timeout, r.step)
	if errors.Is(err, workload.ErrUnderWay) {
		return fmt.Errorf("%w; the volumes are set to Retain, and the same command goes on from here", err)
	}
	return err
}

// retainAll comes before all else, since a hold may be about to end.
func (r *run) retainAll(ctx context.Context) (string, error) {
	for _, item := range r.items {
		if err := r.retain(ctx, item); err != nil {
			return "", err
		}
	}
	if len(r.items) == 0 {
		return "", nil
	}
	// If an item's volume is a copy, the original could still have the EBS volume deleted.
	volumes, err := kubeapi.All[*corev1.PersistentVolume](ctx, "PersistentVolumes", r.CoreV1().PersistentVolumes(), kubeapi.Everything)
	for _, pv := range volumes {
		if i := slices.IndexFunc(r.items, func(item *Item) bool { return item.Volume == copyName(pv.Name) }); i >= 0 && err == nil {
			err = r.setAside(ctx, pv, r.items[i].Volume)
		}
	}
	return "", err
}

func (r *run) retain(ctx context.Context, item *Item) error {
	pv, err := kube.Find(ctx, r.CoreV1().PersistentVolumes(), item.pv.Name)
	switch {
	case err != nil:
		return err
	case pv == nil || pv.UID != item.pv.UID || pv.DeletionTimestamp != nil && item.Volume == pv.Name:
		return tooLate(item.pv.Name)
	case pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.Namespace != r.Namespace || pv.Spec.ClaimRef.Name != item.Name:
		return fmt.Errorf("pv/%s was given to another claim meanwhile", pv.Name)
	}
	m, err := markOf(pv)
	if err != nil || m.underWay() && item.Volume == pv.Name && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return err
	}
	// The user may have taken a long time to answer.
	item.atRisk = item.atRisk || hold.Reclaimable(pv) && !isHeld(pv, r.Now())
	claim, err := kube.Find(ctx, r.CoreV1().PersistentVolumeClaims(r.Namespace), item.Name)
	if err != nil {
		return err
	}
	if !m.underWay() {
		m = mark{Version: markVersion, ReclaimPolicy: pv.Spec.PersistentVolumeReclaimPolicy}
	}
	if isOwn(claim, pv) {
		m.Labels, m.Annotations = claim.Labels, workload.UserAnnotations(claim)
	}
	if item.Volume == pv.Name {
		return r.markRetained(ctx, pv, m)
	}
	duplicate := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: item.Volume, Labels: pv.Labels, Annotations: maps.Clone(pv.Annotations)}, Spec: *pv.Spec.DeepCopy()}
	duplicate.Spec.ClaimRef = &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: r.Namespace, Name: item.Name}
	m.put(duplicate)
	if duplicate, err = r.CoreV1().PersistentVolumes().Create(ctx, duplicate, metav1.CreateOptions{}); err != nil {
		return fmt.Errorf("making pv/%s anew: %w", pv.Name, err)
	}
	item.pv = duplicate
	return nil
}

// put stores the mark, and sets the volume to Retain.
func (m mark) put(pv *corev1.PersistentVolume) {
	data, _ := json.Marshal(m) // it has only strings
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, markAnnotation, string(data))
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
}

func (r *run) markRetained(ctx context.Context, pv *corev1.PersistentVolume, m mark) error {
	if _, err := kube.Patch(ctx, r.CoreV1().PersistentVolumes(), pv, m.put); err != nil {
		return fmt.Errorf("setting pv/%s to Retain: %w", pv.Name, err)
	}
	return nil
}

// setAside keeps a volume that makes way. Its mark stops a second run from swapping the two back.
func (r *run) setAside(ctx context.Context, pv *corev1.PersistentVolume, replacedBy string) error {
	if pv.DeletionTimestamp == nil {
		r.plan.Notes.Add("pv/%s is kept, with the policy Retain. Once you are sure that you do not need it, set its policy to Delete.", pv.Name)
	}
	if m, _ := markOf(pv); m.ReplacedBy == replacedBy && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return nil
	}
	return r.markRetained(ctx, pv, mark{Version: markVersion, ReplacedBy: replacedBy})
}

// step takes every claim through a stage before any goes on to the next. So no pod restarts with only some of its claims back.
func (r *run) step(ctx context.Context) (waitingFor string, err error) {
	// Pods are read before claims, so that a pod which already has the undeleted claim is never deleted.
	pods, err := r.Pods(ctx)
	if err != nil {
		return "", err
	}
	rescues, err := r.read(ctx)
	if err != nil {
		return "", err
	}
	deletePods := func(ctx context.Context, s rescue) (string, error) { return r.deletePods(ctx, s, pods) }
	for _, stage := range []func(context.Context, rescue) (string, error){r.awaitDeletions, r.ensureNamespace, r.reserve, r.deleteReplacement, deletePods, r.bind, r.finish} {
		for _, s := range rescues {
			what, err := stage(ctx, s)
			if err != nil {
				return "", fmt.Errorf("bringing back the claim %s: %w", s.Name, err)
			}
			waitingFor = cmp.Or(waitingFor, what)
		}
		if waitingFor != "" {
			break
		}
	}
	return waitingFor, nil
}

func (r *run) read(ctx context.Context) (rescues []rescue, err error) {
	for _, item := range r.items {
		s := rescue{Item: item}
		if s.pv, err = kube.Find(ctx, r.CoreV1().PersistentVolumes(), item.Volume); err != nil {
			return nil, err
		} else if s.pv == nil || s.pv.DeletionTimestamp != nil {
			return nil, tooLate(item.Volume)
		}
		if s.mark, err = markOf(s.pv); err != nil {
			return nil, err
		}
		if s.claim, err = kube.Find(ctx, r.CoreV1().PersistentVolumeClaims(r.Namespace), item.Name); err != nil {
			return nil, err
		}
		if s.mark.underWay() {
			rescues = append(rescues, s)
		}
	}
	return rescues, nil
}

// awaitDeletions gives a deletion that was sent before the volume was retained the time to show.
func (r *run) awaitDeletions(_ context.Context, s rescue) (string, error) {
	if !s.atRisk {
		return "", nil
	}
	r.plan.Notes.Add("No hold was seen on pv/%s, so EC2 may already have been asked to delete its volume. Check with kubectl cleat explain pvc/%s.", s.Volume, s.Name)
	if time.Since(r.retainedAt) < deletionWindow {
		return "any deletion of pv/" + s.Volume + " that has already begun", nil
	}
	return "", nil
}

func (r *run) ensureNamespace(ctx context.Context, _ rescue) (string, error) {
	if !r.plan.CreateNamespace {
		return "", nil
	}
	switch namespace, err := kube.Find(ctx, r.CoreV1().Namespaces(), r.Namespace); {
	case err != nil:
		return "", err
	case namespace == nil:
		_, err = r.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: r.Namespace}}, metav1.CreateOptions{})
		return "the namespace " + r.Namespace, ignoreExists(err)
	case namespace.DeletionTimestamp != nil:
		return "the deletion of the namespace " + r.Namespace + " to end", nil
	}
	return "", nil
}

// reserve offers the volume to the next claim of the name, so that one which a StatefulSet makes first takes it too.
func (r *run) reserve(ctx context.Context, s rescue) (string, error) {
	switch ref := s.pv.Spec.ClaimRef; {
	case ref == nil || ref.Namespace != r.Namespace || ref.Name != s.Name:
		return "", fmt.Errorf("pv/%s was given to another claim meanwhile", s.Volume)
	case ref.UID == "" || s.claim != nil && s.claim.UID == ref.UID:
		return "", nil
	}
	_, err := kube.Patch(ctx, r.CoreV1().PersistentVolumes(), s.pv, func(pv *corev1.PersistentVolume) { pv.Spec.ClaimRef.UID, pv.Spec.ClaimRef.ResourceVersion = "", "" })
	return "pv/" + s.Volume + " to be reserved", err
}

// inTheWay reports whether the claim of that name has another volume.
func (s rescue) inTheWay() bool {
	return s.claim != nil && s.claim.Spec.VolumeName != "" && s.claim.Spec.VolumeName != s.Volume
}

func (r *run) deleteReplacement(ctx context.Context, s rescue) (string, error) {
	if !s.inTheWay() {
		return "", nil
	}
	// The consent covers a claim that the StatefulSet makes again, since that too is kept.
	if s.Replaces == nil {
		return "", errors.New("a new claim has taken the name meanwhile; the volume is set to Retain, so run this again to replace that claim")
	}
	other, err := kube.Find(ctx, r.CoreV1().PersistentVolumes(), s.claim.Spec.VolumeName)
	if other != nil && kube.Binds(other, s.claim) {
		err = r.setAside(ctx, other, s.Volume)
	}
	if err != nil || s.claim.DeletionTimestamp != nil {
		return "", err
	}
	return "the claim " + s.Name + " to be deleted", kube.IgnoreNotFound(r.CoreV1().PersistentVolumeClaims(r.Namespace).Delete(ctx, s.Name, workload.Only(s.claim)))
}

func (r *run) deletePods(ctx context.Context, s rescue, pods []*corev1.Pod) (string, error) {
	if !s.inTheWay() {
		return "", nil
	}
	for _, pod := range scheduled(pods, s.Name) {
		if pod.DeletionTimestamp != nil {
			continue
		}
		if err := r.CoreV1().Pods(r.Namespace).Delete(ctx, pod.Name, workload.Only(pod)); kube.IgnoreNotFound(err) != nil {
			return "", err
		}
	}
	return "", nil
}

func (r *run) bind(ctx context.Context, s rescue) (waitingFor string, err error) {
	claims := r.CoreV1().PersistentVolumeClaims(r.Namespace)
	waitingFor = "the claim " + s.Name + " to be bound"
	switch {
	case s.claim == nil:
		_, err = claims.Create(ctx, s.newClaim(), metav1.CreateOptions{})
		if workload.OverQuota(err) {
			return fmt.Sprintf("room for the claim %s (%v)", s.Name, err), nil
		}
		return waitingFor, ignoreExists(err)
	case s.claim.DeletionTimestamp != nil && isOwn(s.claim, s.pv) && slices.Equal(s.claim.Finalizers, []string{protectionFinalizer}):
		// The old object must go for a new one to take its name. Its pod keeps the volume mounted meanwhile.
		if _, err = claims.Create(ctx, s.newClaim(), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}); ignoreExists(err) != nil && !workload.OverQuota(err) {
			return "", err
		}
		_, err = kube.Patch(ctx, claims, s.claim, func(claim *corev1.PersistentVolumeClaim) { claim.Finalizers = nil })
		return waitingFor, kube.IgnoreNotFound(err)
	case s.claim.DeletionTimestamp != nil:
		return fmt.Sprintf("the deleted claim %s to go, which has the finalizers %v", s.Name, s.claim.Finalizers), nil
	case s.claim.Spec.VolumeName == "":
		// Kubernetes would pass the reserved volume over if the claim differs from it, as in its attributes class.
		_, err = kube.Patch(ctx, claims, s.claim, func(claim *corev1.PersistentVolumeClaim) { claim.Spec.VolumeName = s.Volume })
		return waitingFor, err
	case s.claim.Status.Phase != corev1.ClaimBound || s.pv.Status.Phase != corev1.VolumeBound || s.pv.Spec.ClaimRef.UID != s.claim.UID:
		return waitingFor, nil
	}
	return "", nil
}

func (s rescue) newClaim() *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: s.Name}, Spec: corev1.PersistentVolumeClaimSpec{
		VolumeName: s.Volume, StorageClassName: new(hold.ClassName(s.pv)), AccessModes: s.pv.Spec.AccessModes, VolumeMode: s.pv.Spec.VolumeMode,
		Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: *s.pv.Spec.Capacity.Storage()}},
	}}
	s.fillIn(claim)
	return claim
}

// fillIn gives a claim what it had before, whether this command made it or a StatefulSet did.
func (s rescue) fillIn(claim *corev1.PersistentVolumeClaim) {
	for key, value := range s.mark.Labels {
		metav1.SetMetaDataLabel(&claim.ObjectMeta, key, value)
	}
	for key, value := range s.mark.Annotations {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, key, value)
	}
	if driver := kube.ProvisionedBy(s.pv); driver != "" {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, provisionerAnnotation, driver)
	}
	if class := s.pv.Spec.VolumeAttributesClassName; ptr.Deref(class, "") != "" {
		claim.Spec.VolumeAttributesClassName = class
	}
}

// finish puts the reclaim policy back. The patch fails unless the volume is still as it was read: bound to a live claim.
func (r *run) finish(ctx context.Context, s rescue) (string, error) {
	filled := s.claim.DeepCopy()
	if s.fillIn(filled); !reflect.DeepEqual(filled, s.claim) {
		if _, err := kube.Patch(ctx, r.CoreV1().PersistentVolumeClaims(r.Namespace), s.claim, s.fillIn); err != nil {
			return "", err
		}
	}
	_, err := kube.Patch(ctx, r.CoreV1().PersistentVolumes(), s.pv, func(pv *corev1.PersistentVolume) {
		pv.Spec.PersistentVolumeReclaimPolicy = s.mark.ReclaimPolicy
		delete(pv.Annotations, markAnnotation)
	})
	return "", err
}

func ignoreExists(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}
