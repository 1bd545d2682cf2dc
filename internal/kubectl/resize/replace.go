package resize

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	// savedLabel is on the ConfigMap that holds a set while it is replaced. Its value is the version of the format.
	savedLabel   = keys.DriverName + "/resize"
	savedVersion = "1"
	// savedKey holds the set as it was, but for its new template.
	savedKey     = "statefulset.json"
	fieldManager = "kubectl-cleat-resize"
	// replaceTimeout bounds a replacement, which Ctrl-C does not stop.
	replaceTimeout = 2 * time.Minute
)

var whenDeleted = []string{"spec", "persistentVolumeClaimRetentionPolicy", "whenDeleted"}

// setState is a set, and the copy that a replacement has saved. Either may be nil.
// Both are unstructured, so that fields which this program does not know survive.
type setState struct {
	live, saved *unstructured.Unstructured
	configMap   *corev1.ConfigMap
}

func (r Request) sets() dynamic.ResourceInterface {
	return r.Dynamic.Resource(appsv1.SchemeGroupVersion.WithResource("statefulsets")).Namespace(r.Namespace)
}

func (r Request) savedName() string { return "cleat-resize-" + r.Set }

func (r Request) readSet(ctx context.Context) (s setState, err error) {
	if s.live, err = r.sets().Get(ctx, r.Set, metav1.GetOptions{}); kube.IgnoreNotFound(err) != nil {
		return s, err
	}
	if s.configMap, err = kube.Find(ctx, r.CoreV1().ConfigMaps(r.Namespace), r.savedName()); err != nil {
		return s, err
	}
	switch {
	case s.configMap != nil:
		s.saved = &unstructured.Unstructured{}
		if s.configMap.Labels[savedLabel] != savedVersion || s.saved.UnmarshalJSON([]byte(s.configMap.Data[savedKey])) != nil ||
			s.saved.GetKind() != "StatefulSet" || s.saved.GetName() != r.Set {
			return s, fmt.Errorf("the ConfigMap %s is not one that this version of the plugin wrote, and a resize needs its name", r.savedName())
		}
	case s.live == nil:
		return s, fmt.Errorf("there is no StatefulSet %s in the namespace %s", r.Set, r.Namespace)
	}
	return s, nil
}

// begun reports whether the live set is the one that was saved.
func (s setState) begun() bool {
	return s.live != nil && s.saved != nil && s.live.GetUID() == s.saved.GetUID()
}

// missing reports whether a replacement has deleted the set.
func (s setState) missing() bool {
	return s.live == nil || s.begun() && s.live.GetDeletionTimestamp() != nil
}

// current is the set as its user wants it. While it is replaced, only the copy has its retention policy.
func (s setState) current() (*unstructured.Unstructured, error) {
	if s.missing() {
		return s.saved.DeepCopy(), nil
	}
	set := s.live.DeepCopy()
	if s.begun() && deletesClaims(s.saved) {
		return set, unstructured.SetNestedField(set.Object, string(appsv1.DeletePersistentVolumeClaimRetentionPolicyType), whenDeleted...)
	}
	return set, nil
}

func deletesClaims(set *unstructured.Unstructured) bool {
	policy, _, _ := unstructured.NestedString(set.Object, whenDeleted...)
	return policy == string(appsv1.DeletePersistentVolumeClaimRetentionPolicyType)
}

func (s setState) typed() (*appsv1.StatefulSet, error) {
	var set appsv1.StatefulSet
	current, err := s.current()
	if err == nil {
		err = runtime.DefaultUnstructuredConverter.FromUnstructured(current.Object, &set)
	}
	return &set, err
}

// desired is the set with the settings in its template.
func (s setState) desired(template string, settings Settings) (*unstructured.Unstructured, error) {
	set, err := s.current()
	if err != nil {
		return nil, err
	}
	field, _, _ := unstructured.NestedFieldNoCopy(set.Object, "spec", "volumeClaimTemplates")
	templates, _ := field.([]any)
	for _, item := range templates {
		fields, _ := item.(map[string]any)
		if name, _, _ := unstructured.NestedString(fields, "metadata", "name"); name != template {
			continue
		}
		if !settings.Size.IsZero() {
			err = unstructured.SetNestedField(fields, settings.Size.String(), "spec", "resources", "requests", "storage")
		}
		if settings.AttributesClass != "" {
			err = errors.Join(err, unstructured.SetNestedField(fields, settings.AttributesClass, "spec", "volumeAttributesClassName"))
		}
	}
	return set, err
}

// forCreation is a set without what the API server assigns.
func forCreation(set *unstructured.Unstructured) *unstructured.Unstructured {
	set = set.DeepCopy()
	for _, field := range []string{"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"} {
		unstructured.RemoveNestedField(set.Object, "metadata", field)
	}
	unstructured.RemoveNestedField(set.Object, "status")
	return set
}

func (r Request) configMapOf(set *unstructured.Unstructured) (*corev1.ConfigMap, error) {
	data, err := set.MarshalJSON()
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: r.savedName(), Labels: map[string]string{savedLabel: savedVersion}}, Data: map[string]string{savedKey: string(data)},
	}, err
}

// tryReplacing makes sure, by dry runs, that the set can be deleted and will come back with the same pods.
func (r Request) tryReplacing(ctx context.Context, s setState) error {
	desired, err := s.desired(r.Template, r.Settings)
	if err != nil {
		return err
	}
	configMap, err := r.configMapOf(desired)
	if err == nil && s.configMap == nil {
		_, err = r.CoreV1().ConfigMaps(r.Namespace).Create(ctx, configMap, metav1.CreateOptions{DryRun: dryRun})
	}
	if err == nil {
		err = r.sets().Delete(ctx, r.Set, metav1.DeleteOptions{DryRun: dryRun, PropagationPolicy: new(metav1.DeletePropagationOrphan)})
	}
	if err != nil {
		return fmt.Errorf("a template changes only by saving the set in a ConfigMap, deleting it and creating it again, but: %w", err)
	}
	// Under its own name, the dry run would answer only that the set exists.
	probe := forCreation(desired)
	probe.SetName("cleat-resize-" + workload.Digest(r.Set))
	switch admitted, err := r.sets().Create(ctx, probe, metav1.CreateOptions{DryRun: dryRun}); {
	case workload.OverQuota(err):
	case err != nil:
		return fmt.Errorf("sts/%s could not be created again: %w", r.Set, err)
	case !reflect.DeepEqual(podTemplate(admitted), podTemplate(probe)):
		return fmt.Errorf("an admission webhook would change the pod template of sts/%s when it is created again, which would restart its pods", r.Set)
	}
	return nil
}

func podTemplate(set *unstructured.Unstructured) any {
	template, _, _ := unstructured.NestedFieldNoCopy(set.Object, "spec", "template")
	return template
}

// replaceSet gives the set's template the settings, and finishes what a killed run left.
func (r Request) replaceSet(ctx context.Context, settings Settings) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	err := workload.Wait(context.WithoutCancel(ctx), replaceTimeout, func(ctx context.Context) (string, error) {
		s, err := r.readSet(ctx)
		switch {
		case err != nil:
			return "", err
		case s.live == nil:
			_, err = r.sets().Create(ctx, forCreation(s.saved), metav1.CreateOptions{FieldManager: fieldManager})
			if workload.OverQuota(err) || apierrors.IsAlreadyExists(err) {
				return fmt.Sprintf("room for the new StatefulSet (%v)", err), nil
			}
			return "the new StatefulSet", err
		case s.missing():
			return "the old StatefulSet to let go of its pods", nil
		case s.saved != nil && !s.begun():
			return "the new StatefulSet", r.cleanUp(ctx, s)
		}
		return r.deleteSet(ctx, s, settings)
	})
	if err != nil {
		return fmt.Errorf("replacing sts/%s: %w; its pods run on, and the same command goes on from here", r.Set, err)
	}
	return nil
}

// deleteSet takes the next step towards deleting the set alone. It waits for nothing if the template needs no change.
func (r Request) deleteSet(ctx context.Context, s setState, settings Settings) (waitingFor string, err error) {
	desired, err := s.desired(r.Template, settings)
	if err != nil || s.saved == nil && reflect.DeepEqual(desired.Object["spec"], s.live.Object["spec"]) {
		return "", err
	}
	set, err := s.typed()
	if err = cmp.Or(err, checkReplaceable(set)); err != nil {
		return "", err
	}
	if s.saved == nil || !sameManifest(s.saved, desired) {
		return "the StatefulSet to be saved", r.save(ctx, s, desired)
	}
	// Orphaning takes the set off its claims' owners, but a controller that has not yet seen the deletion would put it back,
	// and the claims would go with the set. So first it must have seen Retain.
	if deletesClaims(s.live) {
		patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "spec": {"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}}}`, s.live.GetResourceVersion())
		_, err = r.sets().Patch(ctx, r.Set, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: fieldManager})
		return "the StatefulSet to retain its claims", err
	}
	if set.Status.ObservedGeneration < set.Generation {
		return "Kubernetes to see the StatefulSet's last change", nil
	}
	return "the old StatefulSet to be deleted", r.sets().Delete(ctx, r.Set, metav1.DeleteOptions{
		PropagationPolicy: new(metav1.DeletePropagationOrphan), Preconditions: &metav1.Preconditions{UID: &set.UID, ResourceVersion: &set.ResourceVersion},
	})
}

func sameManifest(a, b *unstructured.Unstructured) bool {
	return reflect.DeepEqual(forCreation(a).Object, forCreation(b).Object)
}

func (r Request) save(ctx context.Context, s setState, desired *unstructured.Unstructured) error {
	configMap, err := r.configMapOf(desired)
	switch {
	case err != nil:
	case s.configMap == nil:
		_, err = r.CoreV1().ConfigMaps(r.Namespace).Create(ctx, configMap, metav1.CreateOptions{})
	default:
		_, err = kube.Patch(ctx, r.CoreV1().ConfigMaps(r.Namespace), s.configMap, func(c *corev1.ConfigMap) { c.Data = configMap.Data })
	}
	return err
}

// cleanUp gives the new set's fields back to their managers, whose next server-side apply would otherwise conflict, and deletes the copy.
func (r Request) cleanUp(ctx context.Context, s setState) error {
	ours := func(f metav1.ManagedFieldsEntry) bool { return f.Manager == fieldManager }
	if managers := slices.DeleteFunc(s.saved.GetManagedFields(), ours); len(managers) > 0 && slices.ContainsFunc(s.live.GetManagedFields(), ours) {
		patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"uid": s.live.GetUID(), "managedFields": managers}})
		if err == nil {
			_, err = r.sets().Patch(ctx, r.Set, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: fieldManager})
		}
		if err != nil {
			return err
		}
	}
	return kube.IgnoreNotFound(r.CoreV1().ConfigMaps(r.Namespace).Delete(ctx, r.savedName(), workload.Only(s.configMap)))
}
