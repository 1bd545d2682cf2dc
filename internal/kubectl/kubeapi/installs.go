package kubeapi

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// Drivers are the names under which Cleat may serve a cluster. The default name comes first.
type Drivers []keys.Driver

// Drivers returns the default name, the usual name of a trial, and any other CSIDriver that Cleat's pods serve.
// The first two need not be installed, and are all that a user gets who may not list those objects.
func (c *Cluster) Drivers(ctx context.Context) (Drivers, error) {
	trial, err := keys.ParseDriver(keys.TrialDriverName)
	if err != nil {
		return nil, err
	}
	drivers := Drivers{{}, trial}
	var apps []string
	err = Each(ctx, "CSIDrivers", c.StorageV1().CSIDrivers(), Everything, func(object *storagev1.CSIDriver) {
		if d, err := keys.ParseDriver(object.Name); err == nil && !slices.Contains(drivers, d) {
			apps = append(apps, d.AppController(), d.AppNodePlugin())
		}
	})
	var pods []DriverPod
	if err == nil && len(apps) > 0 {
		pods, err = c.driverPods(ctx, metav1.ListOptions{LabelSelector: "app in (" + strings.Join(apps, ",") + ")"})
	}
	for _, pod := range pods {
		if d, err := keys.ParseDriver(pod.Flag("driver-name")); err == nil && pod.IsCleat() && !slices.Contains(drivers, d) {
			drivers = append(drivers, d)
		}
	}
	if apierrors.IsForbidden(err) {
		return drivers, nil
	}
	return drivers, err
}

// Named returns the driver with a CSI driver name.
func (drivers Drivers) Named(name string) (keys.Driver, bool) {
	for _, d := range drivers {
		if d.String() == name {
			return d, true
		}
	}
	return keys.Driver{}, false
}

// OfClass returns the driver that provisions a class's volumes.
func (drivers Drivers) OfClass(class *storagev1.StorageClass) (keys.Driver, bool) {
	return drivers.Named(DriverOfClass(class))
}

// OfVolume returns the driver of a PersistentVolume, and its EBS volume.
func (drivers Drivers) OfVolume(pv *corev1.PersistentVolume) (keys.Driver, volume.ID, bool) {
	for _, d := range drivers {
		if id, ok := kube.VolumeID(d, &pv.Spec); ok {
			return d, id, true
		}
	}
	return keys.Driver{}, "", false
}

// Serves reports whether Cleat's node plugin can run on a node.
func Serves(node *corev1.Node) bool {
	return !IsWindows(node) && !IsHyperPod(node) && !slices.Contains([]string{"fargate", "auto", "hybrid"}, node.Labels["eks.amazonaws.com/compute-type"])
}

// IsWindows reports whether a node runs Windows.
func IsWindows(node *corev1.Node) bool { return node.Labels[corev1.LabelOSStable] == "windows" }

// IsHyperPod reports whether a node belongs to SageMaker HyperPod.
func IsHyperPod(node *corev1.Node) bool {
	return node.Labels["sagemaker.amazonaws.com/compute-type"] == "hyperpod" || strings.Contains(node.Spec.ProviderID, "/hyperpod-")
}
