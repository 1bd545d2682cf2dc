package volumes

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

// objects are the lists that the rows are made of.
type objects struct {
	drivers          kubeapi.Drivers
	claims           []*corev1.PersistentVolumeClaim
	volumes          map[string]*corev1.PersistentVolume
	classes          map[string]*storagev1.StorageClass
	attributeClasses map[string]*storagev1.VolumeAttributesClass
	// attachments is keyed by the name of the PersistentVolume. It is nil if the user may not list VolumeAttachments.
	attachments map[string][]*storagev1.VolumeAttachment
	// nodes has the status of each node's Ready condition. It is nil if the user may not list nodes.
	nodes map[string]corev1.ConditionStatus
	// controllers is read only for the drivers that have a volume which may be held.
	controllers map[keys.Driver][]kubeapi.DriverPod
	notes       []string
}

func (q Query) read(ctx context.Context) (o objects, err error) {
	core, storage := q.Cluster.CoreV1(), q.Cluster.StorageV1()
	outer := ctx
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		o.claims, err = kubeapi.All[*corev1.PersistentVolumeClaim](ctx, "claims", core.PersistentVolumeClaims(q.Namespace), metav1.ListOptions{LabelSelector: q.Selector})
		return err
	})
	group.Go(func() (err error) { o.drivers, err = q.Cluster.Drivers(ctx); return err })

	var mu sync.Mutex
	var forbidden []string
	optional := func(kind string, list func(kind string) error) {
		group.Go(func() error {
			err := list(kind)
			if !apierrors.IsForbidden(err) {
				return kube.IgnoreNotFound(err)
			}
			mu.Lock()
			defer mu.Unlock()
			forbidden = append(forbidden, kind)
			return nil
		})
	}
	optional("PersistentVolumes", func(kind string) (err error) {
		o.volumes, err = kubeapi.ByName[*corev1.PersistentVolume](ctx, kind, core.PersistentVolumes())
		return err
	})
	optional("StorageClasses", func(kind string) (err error) {
		if o.classes, err = kubeapi.ByName[*storagev1.StorageClass](ctx, kind, storage.StorageClasses()); err != nil {
			o.classes = nil
		}
		return err
	})
	optional("nodes", func(kind string) error {
		nodes := map[string]corev1.ConditionStatus{}
		err := kubeapi.Each(ctx, kind, core.Nodes(), kubeapi.Everything, func(node *corev1.Node) { nodes[node.Name] = kubeapi.ReadyCondition(node).Status })
		if err == nil {
			o.nodes = nodes
		}
		return err
	})
	optional("VolumeAttributesClasses", func(kind string) (err error) {
		o.attributeClasses, err = kubeapi.ByName[*storagev1.VolumeAttributesClass](ctx, kind, storage.VolumeAttributesClasses())
		return err
	})
	optional("VolumeAttachments", func(kind string) error {
		byVolume := map[string][]*storagev1.VolumeAttachment{}
		err := kubeapi.Each(ctx, kind, storage.VolumeAttachments(), kubeapi.Everything, func(va *storagev1.VolumeAttachment) {
			if name := va.Spec.Source.PersistentVolumeName; name != nil {
				byVolume[*name] = append(byVolume[*name], va)
			}
		})
		if err == nil {
			o.attachments = byVolume
		}
		return err
	})
	if err = group.Wait(); err == nil {
		err = o.readControllers(outer, q.Cluster)
	}
	if slices.Sort(forbidden); len(forbidden) > 0 {
		o.notes = append(o.notes, "You may not list "+terminal.Abbreviate(forbidden)+", so some columns are empty.")
	}
	return o, err
}

func (o *objects) readControllers(ctx context.Context, cluster *kubeapi.Cluster) error {
	o.controllers = map[keys.Driver][]kubeapi.DriverPod{}
	for _, pv := range o.volumes {
		driver, _, ours := o.drivers.OfVolume(pv)
		if _, read := o.controllers[driver]; read || !ours || !hold.Reclaimable(pv) {
			continue
		}
		pods, err := cluster.DriverPods(ctx, driver.AppController(), "")
		if err != nil && !apierrors.IsForbidden(err) {
			return err
		}
		o.controllers[driver] = pods
	}
	return nil
}

// maxReadByID is the number of volumes above which listing the whole account takes fewer calls than reading by id.
const maxReadByID = 1000

func (l *Listing) addEC2(ctx context.Context, q Query) error {
	var ids []volume.ID
	for _, row := range l.Items {
		if row.Volume.Valid() {
			ids = append(ids, row.Volume)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	note, err := q.AWS.ReadOptional(ctx, q.Cluster, len(ids), func(ctx context.Context, a *account.Account, sameAccount bool) error {
		found, err := describe(ctx, a, ids)
		if err == nil {
			err = a.ConfirmVolumes(ctx, found, ids, func(volume.Volume) bool { return true })
		}
		if err != nil {
			return err
		}
		for i := range l.Items {
			row := &l.Items[i]
			if v, ok := found[row.Volume]; ok {
				row.applyVolume(v)
			} else if sameAccount && row.Volume.Valid() && !account.TooRecent(row.volumeCreated, l.now) {
				row.State = Missing
			}
		}
		return l.addStatuses(ctx, a)
	})
	if note != "" {
		l.Notes = append(l.Notes, note)
	}
	return err
}

// addStatuses reads EC2's checks. In a long listing it does so only for Multi-AZ volumes, since that read is slow.
func (l *Listing) addStatuses(ctx context.Context, a *account.Account) error {
	var ids []volume.ID
	for _, row := range l.Items {
		if found := row.Encrypted != nil; found && (len(l.Items) <= maxReadByID || row.Standby != nil) {
			ids = append(ids, row.Volume)
		}
	}
	statuses, note, err := a.OptionalStatuses(ctx, ids)
	for i, row := range l.Items {
		l.Items[i].applyStatus(statuses[row.Volume])
	}
	if note == "" && len(l.Items) > maxReadByID {
		note = fmt.Sprintf("EC2's health checks are shown for at most %d volumes: narrow the list with -n or -l.", maxReadByID)
	}
	if note != "" {
		l.Notes = append(l.Notes, note)
	}
	return err
}

func describe(ctx context.Context, a *account.Account, ids []volume.ID) (map[volume.ID]volume.Volume, error) {
	if len(ids) <= maxReadByID {
		return a.Volumes(ctx, ids)
	}
	all, _, err := a.ListVolumes(ctx, volume.Page{})
	found := make(map[volume.ID]volume.Volume, len(all))
	for _, v := range all {
		found[v.ID] = v
	}
	return found, err
}
