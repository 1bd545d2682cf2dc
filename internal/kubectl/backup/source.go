package backup

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const defaultClassAnnotation = "groupsnapshot.storage.kubernetes.io/is-default-class"

// podClaims are the claims of one pod, which need not exist.
type podClaims struct {
	ordinal int
	claims  []string
	// shared are claims that other replicas use too.
	shared []string
}

func (t *taking) podsOfSource(ctx context.Context) ([]podClaims, error) {
	switch t.Source.Kind {
	case workload.StatefulSet:
		set, err := kube.Get(ctx, t.AppsV1().StatefulSets(t.Namespace), t.Source.Name)
		if err != nil {
			return nil, err
		}
		return podsOfSet(set, t.claims), nil
	case workload.Pod:
		pod, err := kube.Get(ctx, t.CoreV1().Pods(t.Namespace), t.Source.Name)
		if err != nil {
			return nil, err
		}
		return []podClaims{{claims: persistentClaims(pod.Spec.Volumes)}}, nil
	default:
		return []podClaims{{claims: []string{t.Source.Name}}}, nil
	}
}

// persistentClaims leaves out ephemeral volumes, which end with their pod.
func persistentClaims(volumes []corev1.Volume) (claims []string) {
	for _, v := range volumes {
		if source := v.PersistentVolumeClaim; source != nil && !slices.Contains(claims, source.ClaimName) {
			claims = append(claims, source.ClaimName)
		}
	}
	return claims
}

func podsOfSet(set *appsv1.StatefulSet, claims map[string]*corev1.PersistentVolumeClaim) (pods []podClaims) {
	templates, ordinals := set.Spec.VolumeClaimTemplates, workload.Ordinals(set)
	// A set that is scaled to zero is backed up cold, with the claims that it has left.
	if len(ordinals) == 0 && len(templates) > 0 {
		ordinals = workload.ClaimedOrdinals(claims, set.Name, templates[0].Name)
	} else if len(ordinals) == 0 {
		ordinals = []int{0}
	}
	// A template replaces the pod's volume of the same name.
	direct := persistentClaims(slices.DeleteFunc(slices.Clone(set.Spec.Template.Spec.Volumes), func(v corev1.Volume) bool {
		return slices.ContainsFunc(templates, func(t corev1.PersistentVolumeClaim) bool { return t.Name == v.Name })
	}))
	for _, ordinal := range ordinals {
		pod := podClaims{ordinal: ordinal}
		for _, template := range templates {
			pod.claims = append(pod.claims, workload.ClaimName(template.Name, workload.PodName(set.Name, ordinal)))
		}
		if len(ordinals) == 1 {
			pod.claims = append(pod.claims, direct...)
		} else {
			pod.shared = direct
		}
		pods = append(pods, pod)
	}
	return pods
}

// records describes the groups to take.
func (t *taking) records(ctx context.Context) (records []record, err error) {
	pods, err := t.podsOfSource(ctx)
	if err != nil {
		return nil, err
	}
	drivers, err := t.Drivers(ctx)
	if err != nil {
		return nil, err
	}
	for _, pod := range pods {
		r := record{Version: recordVersion, Source: t.Source, Groups: len(pods), Named: t.Name != "", Series: t.Series, Ordinal: pod.ordinal, Omitted: slices.Clone(pod.shared)}
		for _, name := range pod.shared {
			t.notes.Add("The claim %s is left out, since all replicas share it. Back it up as pvc/%[1]s.", name)
		}
		for _, name := range slices.Sorted(slices.Values(pod.claims)) {
			driver, err := t.driverOf(ctx, name)
			// A trial's pods may be hidden from the user, so its name counts too.
			_, isCleat := drivers.Named(driver)
			switch {
			case err != nil:
				return nil, err
			case !isCleat && !strings.HasSuffix(driver, "."+keys.DriverName):
				r.Omitted = append(r.Omitted, name)
				t.notes.Add("The claim %s is left out, since it belongs to %s.", name, cmp.Or(driver, "no CSI driver"))
			case r.Driver != "" && r.Driver != driver:
				return nil, fmt.Errorf("the claim %s belongs to %s and %s to %s, so they cannot be snapshotted together: back up each as pvc/NAME", r.Claims[0].Name, r.Driver, name, driver)
			default:
				r.Driver, r.Claims = driver, append(r.Claims, recordOf(t.claims[name]))
			}
		}
		if len(r.Claims) == 0 {
			return nil, fmt.Errorf("%s has no claim of an EBS volume to back up", t.Source)
		}
		records = append(records, r)
	}
	if len(records) == 0 {
		return nil, fmt.Errorf("%s has no replicas and no claims", t.Source)
	}
	return records, nil
}

// driverOf returns the CSI driver of a bound claim, or "" if it has none.
func (t *taking) driverOf(ctx context.Context, name string) (string, error) {
	claim := t.claims[name]
	switch {
	case claim == nil:
		return "", fmt.Errorf("there is no claim %s in the namespace %s, so %s cannot be backed up whole", name, t.Namespace, t.Source)
	case claim.Status.Phase != corev1.ClaimBound:
		return "", fmt.Errorf("the claim %s is not bound, so %s cannot be backed up whole: see kubectl cleat explain pvc/%[1]s", name, t.Source)
	}
	pv, err := kube.Get(ctx, t.CoreV1().PersistentVolumes(), claim.Spec.VolumeName)
	switch {
	// A user with rights in one namespace may not read volumes.
	case apierrors.IsForbidden(err) && kube.ProvisionerOf(claim) != "":
		return kube.ProvisionerOf(claim), nil
	case apierrors.IsForbidden(err):
		return "", fmt.Errorf("the claim %s was bound by hand, so only its PersistentVolume names its driver: let this account get persistentvolumes/%s: %w", name, claim.Spec.VolumeName, err)
	case err != nil:
		return "", fmt.Errorf("finding the driver of the claim %s: %w", name, err)
	case pv.Spec.AWSElasticBlockStore != nil:
		return "", fmt.Errorf("the claim %s has an in-tree EBS volume, and Kubernetes snapshots only CSI volumes", name)
	case pv.Spec.CSI == nil:
		return "", nil
	}
	return pv.Spec.CSI.Driver, nil
}

func recordOf(claim *corev1.PersistentVolumeClaim) claimRecord {
	labels := maps.Clone(claim.Labels)
	maps.DeleteFunc(labels, func(key, _ string) bool { return strings.HasPrefix(key, memberLabelPrefix) })
	annotations := workload.UserAnnotations(claim)
	delete(annotations, restoringAnnotation)
	return claimRecord{
		Name: claim.Name, Labels: labels, Annotations: annotations, Class: kubeapi.ClassName(claim), AttributesClass: claim.Spec.VolumeAttributesClassName,
		AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode, Size: *claim.Status.Capacity.Storage(),
	}
}

// classOf returns the VolumeGroupSnapshotClass for a driver: the user's, or the default, or the only one.
// It is empty if the user may not list classes and names none, and snapshot-controller then takes the default.
func (t *taking) classOf(ctx context.Context, driver string) (string, error) {
	all, err := kubeapi.All[*unstructured.Unstructured](ctx, "VolumeGroupSnapshotClasses", t.Dynamic.Resource(Classes), kubeapi.Everything)
	if apierrors.IsForbidden(err) {
		return t.Class, nil
	} else if err != nil {
		return "", err
	}
	var names []string
	var chosen []*unstructured.Unstructured
	all = slices.DeleteFunc(all, func(class *unstructured.Unstructured) bool { return kubeapi.Text(class, "driver") != driver })
	for _, class := range all {
		names = append(names, class.GetName())
		if class.GetName() == t.Class || t.Class == "" && (len(all) == 1 || class.GetAnnotations()[defaultClassAnnotation] == "true") {
			chosen = append(chosen, class)
		}
	}
	switch {
	case len(all) == 0:
		return "", fmt.Errorf("%s has no VolumeGroupSnapshotClass: create one, as examples/postgres.yaml does", driver)
	case len(chosen) != 1:
		return "", fmt.Errorf("pass --class with one of the VolumeGroupSnapshotClasses of %s: %s", driver, strings.Join(names, ", "))
	case t.Keep != Retention{} && kubeapi.Text(chosen[0], "deletionPolicy") == "Retain":
		t.notes.Add("The class %s has the policy Retain, so the snapshots of a pruned backup stay in EC2.", chosen[0].GetName())
	}
	return chosen[0].GetName(), nil
}
