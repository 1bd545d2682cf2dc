package doctor

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
)

// clusterState is the input of the checks. Every list must succeed, since a result from partial data would mislead.
type clusterState struct {
	version    string
	drivers    kubeapi.Drivers
	installs   []install
	csiDrivers map[string]*storagev1.CSIDriver
	nodes      []*corev1.Node
	csiNodes   map[string]*storagev1.CSINode
	claims     []*corev1.PersistentVolumeClaim
	snapshots  []kubeapi.SnapshotContent
	// all holds the objects of every driver.
	all driverObjects

	attributesServed, snapshotCRDs bool
	// groupAPI is empty without the group snapshot CRDs.
	groupAPI schema.GroupVersion
}

// driverObjects are the objects that name a driver.
type driverObjects struct {
	classes                       []*storagev1.StorageClass
	attributeClasses              []*storagev1.VolumeAttributesClass
	snapshotClasses, groupClasses []kubeapi.SnapshotClass
	volumes                       []*corev1.PersistentVolume
}

// install is what the cluster has under one driver name.
type install struct {
	driver                   keys.Driver
	csiDriver                *storagev1.CSIDriver // nil if there is none
	controllers, nodePlugins []kubeapi.DriverPod
	driverObjects
}

func (in install) present() bool {
	return in.csiDriver != nil || len(in.controllers)+len(in.nodePlugins) > 0
}

func (in install) runsCleat() bool {
	return slices.ContainsFunc(slices.Concat(in.controllers, in.nodePlugins), kubeapi.DriverPod.IsCleat)
}

func read(ctx context.Context, api *kubeapi.Cluster) (*clusterState, error) {
	version, err := api.Discovery().ServerVersionWithContext(ctx)
	if err != nil {
		return nil, fmt.Errorf("reaching the cluster: %w", err)
	}
	c := &clusterState{version: version.GitVersion}
	core, storage := api.CoreV1(), api.StorageV1()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		c.csiDrivers, err = kubeapi.ByName[*storagev1.CSIDriver](ctx, "CSIDrivers", storage.CSIDrivers())
		return err
	})
	group.Go(func() (err error) {
		c.csiNodes, err = kubeapi.ByName[*storagev1.CSINode](ctx, "CSINodes", storage.CSINodes())
		return err
	})
	group.Go(func() error { return c.readPods(ctx, api) })
	group.Go(func() error { return c.readSnapshots(ctx, api) })
	group.Go(collect(ctx, &c.nodes, "nodes", core.Nodes()))
	group.Go(collect(ctx, &c.claims, "claims", core.PersistentVolumeClaims("")))
	group.Go(collect(ctx, &c.all.classes, "StorageClasses", storage.StorageClasses()))
	group.Go(collect(ctx, &c.all.volumes, "PersistentVolumes", core.PersistentVolumes()))
	group.Go(func() error {
		err := collect(ctx, &c.all.attributeClasses, "VolumeAttributesClasses", storage.VolumeAttributesClasses())()
		c.attributesServed = err == nil
		return kube.IgnoreNotFound(err)
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	c.sortOut()
	return c, nil
}

func (c *clusterState) readPods(ctx context.Context, api *kubeapi.Cluster) error {
	drivers, err := api.Drivers(ctx)
	if err != nil {
		return err
	}
	c.drivers = drivers
	for _, driver := range drivers {
		in := install{driver: driver}
		if in.controllers, err = api.DriverPods(ctx, driver.AppController(), ""); err == nil {
			in.nodePlugins, err = api.DriverPods(ctx, driver.AppNodePlugin(), "")
		}
		// Most clusters have no trial, which a user who may list pods only in kube-system cannot prove.
		if err != nil && (!driver.IsTrial() || !apierrors.IsForbidden(err)) {
			return err
		}
		c.installs = append(c.installs, in)
	}
	return nil
}

// sortOut gives each install its objects, and drops those that are absent. With none, the default is what is missing.
func (c *clusterState) sortOut() {
	for i := range c.installs {
		in := &c.installs[i]
		in.csiDriver, in.driverObjects = c.csiDrivers[in.driver.String()], c.all.of(in.driver)
	}
	present := filter(c.installs, install.present)
	if c.installs = c.installs[:1]; len(present) > 0 {
		c.installs = present
	}
}

func (all driverObjects) of(driver keys.Driver) driverObjects {
	name := driver.String()
	named := func(class kubeapi.SnapshotClass) bool { return class.Driver == name }
	return driverObjects{
		classes:          filter(all.classes, func(class *storagev1.StorageClass) bool { return kubeapi.DriverOfClass(class) == name }),
		attributeClasses: filter(all.attributeClasses, func(class *storagev1.VolumeAttributesClass) bool { return class.DriverName == name }),
		snapshotClasses:  filter(all.snapshotClasses, named),
		groupClasses:     filter(all.groupClasses, named),
		volumes:          filter(all.volumes, func(pv *corev1.PersistentVolume) bool { _, ours := kube.VolumeID(driver, &pv.Spec); return ours }),
	}
}

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !keep(item) })
}

func collect[T, L runtime.Object](ctx context.Context, into *[]T, kind string, client kubeapi.Lister[L]) func() error {
	return func() (err error) {
		*into, err = kubeapi.All[T](ctx, kind, client, kubeapi.Everything)
		return err
	}
}

func (c *clusterState) readSnapshots(ctx context.Context, api *kubeapi.Cluster) (err error) {
	if c.all.snapshotClasses, err = api.AllSnapshotClasses(ctx); err == nil {
		c.snapshots, err = api.SnapshotContents(ctx)
	}
	if c.snapshotCRDs = err == nil; err != nil {
		return kube.IgnoreNotFound(err)
	}
	groupAPI, served, err := api.GroupSnapshotAPI(ctx)
	if c.groupAPI = groupAPI; served {
		c.all.groupClasses, err = api.GroupSnapshotClasses(ctx, groupAPI)
	}
	return err
}
