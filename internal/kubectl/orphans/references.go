package orphans

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
)

// references holds the volumes and snapshots that a cluster refers to, each with one object that does.
type references struct {
	byID map[string]string
	// pending holds the volumes and snapshots that are being created, whose ids are not in the cluster yet.
	pending map[request]string
	// groups holds the live group snapshots, by their UID and by their handle.
	groups map[string]string

	drivers   kubeapi.Drivers
	retaining []string
	velero    bool
}

var anyUID = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)

// request identifies a volume or snapshot by the UID of the object that asked for it. Its name tag ends with that UID.
type request struct{ kind, uid string }

// referrer returns an object that references o, or "".
func (refs references) referrer(o Orphan) string {
	tag := keys.TagVolumeName
	if o.Kind == kindSnapshot {
		tag = keys.TagSnapshotName
	}
	const uidLength = 36
	name := o.Tags[tag]
	by := cmp.Or(refs.byID[o.ID], refs.pending[request{o.Kind, name[max(0, len(name)-uidLength):]}])
	if o.Kind == kindSnapshot {
		// EC2 has no groups, so a member has its group's name in a tag.
		for _, value := range o.Tags {
			for _, uid := range anyUID.FindAllString(value, -1) {
				by = cmp.Or(by, refs.groups[uid])
			}
			by = cmp.Or(by, refs.groups[value])
		}
	}
	return by
}

func describe(kind string, object metav1.Object) string {
	return kind + " " + strings.TrimPrefix(object.GetNamespace()+"/"+object.GetName(), "/")
}

func (refs references) add(handle, by string) {
	// A handle that the driver would reject, such as an ARN, still counts as a reference.
	if id := path.Base(kube.HandleID[string](handle)); handle != "" {
		refs.byID[id] = cmp.Or(refs.byID[id], by)
	}
}

// addVolume accepts the handle of any driver, because EKS Auto Mode uses the same volumes and tags under another driver name.
func (refs references) addVolume(spec *corev1.PersistentVolumeSpec, by string) {
	switch {
	case spec == nil:
	case spec.CSI != nil:
		refs.add(spec.CSI.VolumeHandle, by)
	case spec.AWSElasticBlockStore != nil:
		refs.add(spec.AWSElasticBlockStore.VolumeID, by)
	}
}

func readReferences(ctx context.Context, c *kubeapi.Cluster, drivers kubeapi.Drivers) (references, error) {
	refs := references{drivers: drivers, byID: map[string]string{}, pending: map[request]string{}, groups: map[string]string{}}
	// Read claims before PersistentVolumes, so that a claim that is bound in between shows in at least one list.
	for _, read := range []func(context.Context, *kubeapi.Cluster) error{refs.readClaims, refs.readVolumes, refs.readInline, refs.readGroups, refs.readSnapshots, refs.readClasses} {
		if err := read(ctx, c); err != nil {
			return refs, err
		}
	}
	return refs, nil
}

func (refs *references) readClaims(ctx context.Context, c *kubeapi.Cluster) error {
	return kubeapi.Each(ctx, "claims", c.CoreV1().PersistentVolumeClaims(""), kubeapi.Everything, func(claim *corev1.PersistentVolumeClaim) {
		if claim.Status.Phase != corev1.ClaimBound && claim.UID != "" {
			refs.pending[request{kindVolume, string(claim.UID)}] = describe("claim", claim)
		}
	})
}

func (refs *references) readVolumes(ctx context.Context, c *kubeapi.Cluster) error {
	if err := kubeapi.Each(ctx, "PersistentVolumes", c.CoreV1().PersistentVolumes(), kubeapi.Everything, func(pv *corev1.PersistentVolume) {
		refs.addVolume(&pv.Spec, describe("PersistentVolume", pv))
	}); err != nil {
		return err
	}
	return kubeapi.Each(ctx, "VolumeAttachments", c.StorageV1().VolumeAttachments(), kubeapi.Everything, func(va *storagev1.VolumeAttachment) {
		refs.addVolume(va.Spec.Source.InlineVolumeSpec, describe("VolumeAttachment", va))
	})
}

// readInline finds the inline volumes of pods, and of workloads that have no pod at the moment.
func (refs *references) readInline(ctx context.Context, c *kubeapi.Cluster) error {
	core, apps, batch := c.CoreV1(), c.AppsV1(), c.BatchV1()
	for _, read := range []func() error{
		inline(ctx, refs, "pod", core.Pods(""), func(o *corev1.Pod) *corev1.PodSpec { return &o.Spec }),
		inline(ctx, refs, "Deployment", apps.Deployments(""), func(o *appsv1.Deployment) *corev1.PodSpec { return &o.Spec.Template.Spec }),
		inline(ctx, refs, "StatefulSet", apps.StatefulSets(""), func(o *appsv1.StatefulSet) *corev1.PodSpec { return &o.Spec.Template.Spec }),
		inline(ctx, refs, "DaemonSet", apps.DaemonSets(""), func(o *appsv1.DaemonSet) *corev1.PodSpec { return &o.Spec.Template.Spec }),
		inline(ctx, refs, "ReplicaSet", apps.ReplicaSets(""), func(o *appsv1.ReplicaSet) *corev1.PodSpec { return &o.Spec.Template.Spec }),
		inline(ctx, refs, "Job", batch.Jobs(""), func(o *batchv1.Job) *corev1.PodSpec { return &o.Spec.Template.Spec }),
		inline(ctx, refs, "CronJob", batch.CronJobs(""), func(o *batchv1.CronJob) *corev1.PodSpec { return &o.Spec.JobTemplate.Spec.Template.Spec }),
		inline(ctx, refs, "ReplicationController", core.ReplicationControllers(""), func(o *corev1.ReplicationController) *corev1.PodSpec {
			return &cmp.Or(o.Spec.Template, &corev1.PodTemplateSpec{}).Spec
		}),
	} {
		if err := read(); err != nil {
			return err
		}
	}
	return nil
}

func inline[T kube.Object, L runtime.Object](ctx context.Context, refs *references, kind string, client kubeapi.Lister[L], specOf func(T) *corev1.PodSpec) func() error {
	return func() error {
		return kubeapi.Each(ctx, kind+"s", client, kubeapi.Everything, func(object T) {
			for _, v := range specOf(object).Volumes {
				if v.AWSElasticBlockStore != nil {
					refs.add(v.AWSElasticBlockStore.VolumeID, describe(kind, object))
				}
			}
		})
	}
}

// anySnapshot finds a group's members in its content, where each version of the API has them at another path.
var anySnapshot = regexp.MustCompile(`(?i)snap-[0-9a-f]{8,32}`)

// readGroups covers the members that have no VolumeSnapshotContent of their own yet, or no longer.
func (refs *references) readGroups(ctx context.Context, c *kubeapi.Cluster) error {
	api, served, err := c.GroupSnapshotAPI(ctx)
	if err != nil || !served {
		return err
	}
	client := c.Dynamic.Resource(api.WithResource("volumegroupsnapshotcontents"))
	return kubeapi.Each(ctx, "VolumeGroupSnapshotContents", client, kubeapi.Everything, func(o *unstructured.Unstructured) {
		by := describe("VolumeGroupSnapshotContent", o)
		for _, id := range anySnapshot.FindAllString(fmt.Sprint(o.Object["spec"], o.Object["status"]), -1) {
			refs.add(id, by)
		}
		for _, key := range []string{
			kubeapi.Text(o, "spec", "volumeGroupSnapshotRef", "uid"), kubeapi.Text(o, "status", "volumeGroupSnapshotHandle"),
			kubeapi.Text(o, "spec", "source", "groupSnapshotHandles", "volumeGroupSnapshotHandle"),
		} {
			if key != "" {
				refs.groups[key] = by
			}
		}
	})
}

func (refs *references) readSnapshots(ctx context.Context, c *kubeapi.Cluster) error {
	groups, err := c.Discovery().ServerGroupsWithContext(ctx)
	if err != nil {
		return fmt.Errorf("listing the cluster's APIs: %w", err)
	}
	serves := func(name string) bool {
		return slices.ContainsFunc(groups.Groups, func(g metav1.APIGroup) bool { return g.Name == name })
	}
	// Check for the API group. A NotFound from the list could also mean that the CRDs serve only an older version.
	if refs.velero = serves("velero.io"); !serves(kubeapi.SnapshotAPI.Group) {
		return nil
	}
	contents, err := c.SnapshotContents(ctx)
	if err != nil {
		return err
	}
	for _, content := range contents {
		by := "VolumeSnapshotContent " + content.Name
		refs.add(string(content.SourceHandle), by)
		refs.add(string(content.Handle), by)
		if content.Handle+content.SourceHandle == "" && content.SnapshotUID != "" {
			refs.pending[request{kindSnapshot, content.SnapshotUID}] = by
		}
	}
	classes, err := c.AllSnapshotClasses(ctx)
	for _, class := range classes {
		if _, ours := refs.drivers.Named(class.Driver); ours && class.Retains {
			refs.retaining = append(refs.retaining, class.Name)
		}
	}
	return err
}

func (refs *references) readClasses(ctx context.Context, c *kubeapi.Cluster) error {
	return kubeapi.Each(ctx, "StorageClasses", c.StorageV1().StorageClasses(), kubeapi.Everything, func(class *storagev1.StorageClass) {
		_, ours := refs.drivers.OfClass(class)
		if policy := class.ReclaimPolicy; ours && policy != nil && *policy == corev1.PersistentVolumeReclaimRetain {
			refs.retaining = append(refs.retaining, class.Name)
		}
	})
}
