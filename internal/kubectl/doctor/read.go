package doctor

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// clusterState is the input of the checks. Every list must succeed, since a result from partial data would mislead.
type clusterState struct {
	version                  string
	driver                   *storagev1.CSIDriver // nil if there is none
	controllers, nodePlugins []kubeapi.DriverPod
	nodes                    []*corev1.Node
	csiNodes                 map[string]*storagev1.CSINode
	classes                  []*storagev1.StorageClass
	attributeClasses         []*storagev1.VolumeAttributesClass
	attributesServed         bool
	volumes                  []*corev1.PersistentVolume
	claims                   []*corev1.PersistentVolumeClaim

	snapshotCRDs    bool
	snapshotClasses []kubeapi.SnapshotClass
	snapshots       []kubeapi.SnapshotContent
}

func read(ctx context.Context, api *kubeapi.Cluster) (*clusterState, error) {
	version, err := api.Discovery().ServerVersionWithContext(ctx)
	if err != nil {
		return nil, fmt.Errorf("reaching the cluster: %w", err)
	}
	c := &clusterState{version: version.GitVersion}
	core, storage := api.CoreV1(), api.StorageV1()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		driver, err := kube.Get(ctx, storage.CSIDrivers(), volume.DriverName)
		if err == nil {
			c.driver = driver
		}
		return kube.IgnoreNotFound(err)
	})
	group.Go(func() (err error) { c.controllers, err = api.DriverPods(ctx, keys.AppController, ""); return err })
	group.Go(func() (err error) { c.nodePlugins, err = api.DriverPods(ctx, keys.AppNodePlugin, ""); return err })
	group.Go(func() (err error) {
		c.csiNodes, err = kubeapi.ByName[*storagev1.CSINode](ctx, "CSINodes", storage.CSINodes())
		return err
	})
	group.Go(func() error { return c.readSnapshots(ctx, api) })
	group.Go(collect(ctx, &c.nodes, "nodes", core.Nodes(), nil))
	group.Go(collect(ctx, &c.claims, "claims", core.PersistentVolumeClaims(""), nil))
	group.Go(collect(ctx, &c.classes, "StorageClasses", storage.StorageClasses(), kubeapi.IsEBSClass))
	group.Go(func() error {
		err := collect(ctx, &c.attributeClasses, "VolumeAttributesClasses", storage.VolumeAttributesClasses(),
			func(class *storagev1.VolumeAttributesClass) bool { return class.DriverName == volume.DriverName })()
		c.attributesServed = err == nil
		return kube.IgnoreNotFound(err)
	})
	group.Go(collect(ctx, &c.volumes, "PersistentVolumes", core.PersistentVolumes(), func(pv *corev1.PersistentVolume) bool {
		_, ours := kube.VolumeID(keys.Driver{}, &pv.Spec)
		return ours
	}))
	return c, group.Wait()
}

// collect lists into a slice the objects that keep accepts, or all if it is nil.
func collect[T, L runtime.Object](ctx context.Context, into *[]T, kind string, client kubeapi.Lister[L], keep func(T) bool) func() error {
	return func() error {
		return kubeapi.Each(ctx, kind, client, kubeapi.Everything, func(object T) {
			if keep == nil || keep(object) {
				*into = append(*into, object)
			}
		})
	}
}

func (c *clusterState) readSnapshots(ctx context.Context, api *kubeapi.Cluster) (err error) {
	if c.snapshotClasses, err = api.SnapshotClasses(ctx); err == nil {
		c.snapshots, err = api.SnapshotContents(ctx)
	}
	c.snapshotCRDs = !apierrors.IsNotFound(err)
	return kube.IgnoreNotFound(err)
}
