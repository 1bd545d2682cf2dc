package explain

import (
	"context"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// The kinds of a Report.
const (
	kindPod         = "Pod"
	kindClaim       = "PersistentVolumeClaim"
	kindVolume      = "PersistentVolume"
	kindStatefulSet = "StatefulSet"
	kindSnapshot    = "VolumeSnapshot"
	kindGroup       = "VolumeGroupSnapshot"
)

// Explainer answers about the objects of one namespace.
type Explainer struct {
	Cluster   *kubeapi.Cluster
	AWS       account.Options
	Namespace string
	// Flags are the kubectl flags that select the cluster. They are added to each suggested command.
	Flags []string
}

func (e Explainer) inNamespace(err error) error {
	return fmt.Errorf("in namespace %s: %w", e.Namespace, err)
}

// Pod explains each EBS volume of a pod.
func (e Explainer) Pod(ctx context.Context, name string) (Report, error) {
	pod, err := kube.Get(ctx, e.Cluster.CoreV1().Pods(e.Namespace), name)
	if err != nil {
		return Report{}, e.inNamespace(err)
	}
	return e.newReader(ctx).explain(ctx, Report{Kind: kindPod, Name: name}, volumesOf(pod))
}

func volumesOf(pod *corev1.Pod) (all []*volumeState) {
	for _, v := range pod.Spec.Volumes {
		if name := kube.ClaimBehind(pod, v); name != "" {
			all = append(all, &volumeState{claimName: name, pod: pod})
		} else if inline := v.AWSElasticBlockStore; inline != nil {
			all = append(all, &volumeState{id: kube.HandleID[volume.ID](inline.VolumeID), pod: pod})
		}
	}
	return all
}

// Claim explains a claim's volume. If several pods use it, it reports on one that is not running yet.
// For a claim that was deleted, it reports on the volume that is left.
func (e Explainer) Claim(ctx context.Context, name string) (Report, error) {
	rd, vs := e.newReader(ctx), &volumeState{claimName: name}
	claim, err := kube.Get(ctx, e.Cluster.CoreV1().PersistentVolumeClaims(e.Namespace), name)
	switch {
	case err == nil:
		vs.claim = claim
	case !apierrors.IsNotFound(err) || rd.formerVolume(ctx, name) == nil:
		return Report{}, e.inNamespace(err)
	}
	return rd.explain(ctx, Report{Kind: kindClaim, Name: name}, []*volumeState{vs})
}

// Volume explains a PersistentVolume: as its claim if it has one, whatever the namespace.
func (e Explainer) Volume(ctx context.Context, name string) (Report, error) {
	pv, err := kube.Get(ctx, e.Cluster.CoreV1().PersistentVolumes(), name)
	if err != nil {
		return Report{}, err
	}
	vs := &volumeState{pv: pv, unclaimed: true}
	if ref := pv.Spec.ClaimRef; ref != nil {
		e.Namespace = ref.Namespace
		claim, err := kube.Find(ctx, e.Cluster.CoreV1().PersistentVolumeClaims(ref.Namespace), ref.Name)
		if err != nil {
			return Report{}, e.inNamespace(err)
		}
		if claim != nil && kube.Binds(pv, claim) && claim.Spec.VolumeName == name {
			vs = &volumeState{claimName: ref.Name, claim: claim}
		}
	}
	report, err := e.newReader(ctx).explain(ctx, Report{Kind: kindVolume, Name: name}, []*volumeState{vs})
	report.Namespace = ""
	return report, err
}

// StatefulSet explains the volumes of each replica.
func (e Explainer) StatefulSet(ctx context.Context, name string) (Report, error) {
	set, err := kube.Get(ctx, e.Cluster.AppsV1().StatefulSets(e.Namespace), name)
	if err != nil {
		return Report{}, e.inNamespace(err)
	}
	rd := e.newReader(ctx)
	pods, err := rd.pods(ctx)
	if err != nil {
		return Report{}, e.inNamespace(err)
	}
	var all []*volumeState
	var absent []string
	first := ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start
	for ordinal := range ptr.Deref(set.Spec.Replicas, 1) {
		podName := fmt.Sprint(name, "-", first+ordinal)
		if i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return pod.Name == podName }); i >= 0 {
			all = append(all, volumesOf(pods[i])...)
			continue
		}
		absent = append(absent, podName)
		for _, template := range set.Spec.VolumeClaimTemplates {
			vs := &volumeState{claimName: template.Name + "-" + podName}
			// The StatefulSet makes a claim together with its pod.
			if rd.readClaim(ctx, vs); vs.claim != nil || vs.former != nil {
				all = append(all, vs)
			}
		}
	}
	report, err := rd.explain(ctx, Report{Kind: kindStatefulSet, Name: name}, all)
	if err == nil && len(absent) > 0 {
		report.Volumes = append(report.Volumes, VolumeReport{Pod: absent[0], Steps: []Step{rd.absentPodStep(ctx, set, absent[0])}})
		report.conclude()
		err = rd.err
	}
	return report, err
}

// absentPodStep is for the first replica that has no pod. The later ones usually wait for it.
func (rd *reader) absentPodStep(ctx context.Context, set *appsv1.StatefulSet, name string) Step {
	vs := &volumeState{now: rd.Cluster.Now()}
	step := waiting(time.Time{}, "the StatefulSet to create pod %s", name)
	step.Name = "pod"
	events := rd.readEvents(ctx, set)
	since := latest(lastEvent(events, "SuccessfulCreate"), vs.now.Add(-kube.RepeatEventAfter-kubeletRetryInterval))
	return vs.blockedByAny(step, "", warnings(events, since, "FailedCreate"))
}
