package kubeapi

import (
	"context"
	"fmt"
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

// Drivers returns the default name, the usual name of a trial, and any other that Cleat's pods have.
// The first two need not be installed, and are all that a user gets who may not list pods.
func (c *Cluster) Drivers(ctx context.Context) (Drivers, error) {
	var usual keys.Driver
	trial, err := keys.ParseDriver(keys.TrialDriverName)
	if err != nil {
		return nil, err
	}
	drivers := Drivers{usual, trial}
	options := metav1.ListOptions{LabelSelector: fmt.Sprintf("%s=cleat,app notin (%s,%s,%s,%s)",
		partOfLabel, usual.AppController(), usual.AppNodePlugin(), trial.AppController(), trial.AppNodePlugin())}
	pods, err := c.driverPods(ctx, options)
	for _, pod := range pods {
		if d, err := keys.ParseDriver(pod.Flag("driver-name")); err == nil && !slices.Contains(drivers, d) {
			drivers = append(drivers, d)
		}
	}
	slices.SortFunc(drivers[1:], func(a, b keys.Driver) int { return strings.Compare(a.String(), b.String()) })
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
