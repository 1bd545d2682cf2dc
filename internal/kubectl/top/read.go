package top

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

// plugin names a node plugin. A node has two during a trial.
type plugin struct {
	driver keys.Driver
	node   string
}

// mount is a claim's volume on a node to which it is attached.
type mount struct {
	plugin
	claim volume.Claim
	id    volume.ID
}

func (q Query) claims(ctx context.Context) (claims []*corev1.PersistentVolumeClaim, _ error) {
	client := q.Cluster.CoreV1().PersistentVolumeClaims(q.Namespace)
	names := []string{q.Claim}
	if q.Pod != "" {
		pod, err := q.Cluster.CoreV1().Pods(q.Namespace).Get(ctx, q.Pod, metav1.GetOptions{})
		if err != nil {
			return nil, fmt.Errorf("reading pod %s in namespace %s: %w", q.Pod, q.Namespace, err)
		}
		names = slices.Compact(slices.Sorted(slices.Values(kube.ClaimsOf(pod))))
	} else if q.Claim == "" {
		return kubeapi.All[*corev1.PersistentVolumeClaim](ctx, "claims", client, metav1.ListOptions{LabelSelector: q.Selector})
	}
	for _, name := range names {
		claim, err := client.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, fmt.Errorf("reading claim %s in namespace %s: %w", name, q.Namespace, err)
		}
		claims = append(claims, claim)
	}
	return claims, nil
}

func (q Query) mounts(ctx context.Context) (mounts []mount, _ error) {
	claims, err := q.claims(ctx)
	if err != nil || len(claims) == 0 {
		return nil, err
	}
	drivers, err := q.Cluster.Drivers(ctx)
	if err != nil {
		return nil, err
	}
	byVolume := map[string]*corev1.PersistentVolumeClaim{}
	for _, claim := range claims {
		byVolume[claim.Spec.VolumeName] = claim
	}
	bound := map[string]mount{}
	if err := kubeapi.Each(ctx, "PersistentVolumes", q.Cluster.CoreV1().PersistentVolumes(), kubeapi.Everything, func(pv *corev1.PersistentVolume) {
		driver, id, ours := drivers.OfVolume(pv)
		if claim := byVolume[pv.Name]; ours && claim != nil && kube.Binds(pv, claim) {
			bound[pv.Name] = mount{plugin{driver: driver}, volume.Claim{Namespace: claim.Namespace, Name: claim.Name}, id}
		}
	}); err != nil {
		return nil, err
	}
	err = kubeapi.Each(ctx, "VolumeAttachments", q.Cluster.StorageV1().VolumeAttachments(), kubeapi.Everything, func(va *storagev1.VolumeAttachment) {
		if name := va.Spec.Source.PersistentVolumeName; name != nil && va.Status.Attached {
			if m, wanted := bound[*name]; wanted {
				m.node = va.Spec.NodeName
				mounts = append(mounts, m)
			}
		}
	})
	return mounts, err
}

// plugins returns the pods to ask, by driver.
func (q Query) plugins(ctx context.Context, mounts []mount) (map[keys.Driver][]kubeapi.DriverPod, error) {
	wanted, byDriver := map[plugin]bool{}, map[keys.Driver][]kubeapi.DriverPod{}
	for _, m := range mounts {
		wanted[m.plugin], byDriver[m.driver] = true, nil
	}
	for driver := range byDriver {
		pods, err := q.Cluster.DriverPods(ctx, driver.AppNodePlugin(), "")
		if err != nil {
			return nil, withRights(err)
		}
		byDriver[driver] = slices.DeleteFunc(pods, func(pod kubeapi.DriverPod) bool { return !wanted[plugin{driver, pod.Spec.NodeName}] || !pod.IsCleat() })
	}
	return byDriver, nil
}

func withRights(err error) error {
	if apierrors.IsForbidden(err) {
		return fmt.Errorf("you need list on the node plugin's pods, and get on their pods/proxy: %w", err)
	}
	return err
}

func (q Query) ask(ctx context.Context, plugins map[keys.Driver][]kubeapi.DriverPod) (map[plugin]usage.IOReport, error) {
	terminal.SetProgress(ctx, "Asking the nodes")
	all := map[plugin]usage.IOReport{}
	for driver, pods := range plugins {
		reports, err := kubeapi.AskNodes[usage.IOReport](ctx, q.Cluster, pods, usage.IOPath)
		if err != nil {
			return nil, withRights(err)
		}
		for node, report := range reports {
			all[plugin{driver, node}] = report
		}
	}
	if len(all) == 0 {
		return nil, errNoAnswer
	}
	return all, nil
}

// fromEC2 is empty without AWS credentials.
type fromEC2 struct {
	volumes  map[volume.ID]volume.Volume
	statuses map[volume.ID]volume.Status
	notes    []string
}

func (q Query) readEC2(ctx context.Context, mounts []mount) (read fromEC2, _ error) {
	var ids []volume.ID
	for _, m := range mounts {
		if m.id.Valid() {
			ids = append(ids, m.id)
		}
	}
	if slices.Sort(ids); len(ids) == 0 {
		return read, nil
	}
	ids = slices.Compact(ids)
	note, err := q.AWS.ReadOptional(ctx, q.Cluster, len(ids), func(ctx context.Context, a *account.Account, _ bool) (err error) {
		if read.volumes, err = a.Volumes(ctx, ids); err != nil {
			return err
		}
		// A role that may not read the checks still gives the limits.
		if read.statuses, err = a.Statuses(ctx, ids); volume.ReasonOf(err) == volume.MissingPermission {
			read.notes, err = append(read.notes, "EC2's checks were not read: "+account.ErrorMessage(err)), nil
		}
		return err
	})
	if note != "" {
		read.notes = append(read.notes, note)
	}
	if len(read.volumes) == 0 {
		read.notes = append(read.notes, "The volumes' types and limits come from EC2, and so are not shown.")
	}
	return read, err
}
