package kubeapi

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// SnapshotAPI is the group and version of the snapshot CRDs.
var SnapshotAPI = schema.GroupVersion{Group: "snapshot.storage.k8s.io", Version: "v1"}

// GroupSnapshotAPI returns the version in which the cluster serves the group snapshot CRDs, and false if it has none.
func (c *Cluster) GroupSnapshotAPI(ctx context.Context) (schema.GroupVersion, bool, error) {
	groups, err := c.Discovery().ServerGroupsWithContext(ctx)
	if err != nil {
		return schema.GroupVersion{}, false, fmt.Errorf("listing the cluster's APIs: %w", err)
	}
	for _, group := range groups.Groups {
		if group.Name == "groupsnapshot.storage.k8s.io" {
			return schema.GroupVersion{Group: group.Name, Version: group.PreferredVersion.Version}, true, nil
		}
	}
	return schema.GroupVersion{}, false, nil
}

// SnapshotClass is a VolumeSnapshotClass or a VolumeGroupSnapshotClass.
type SnapshotClass struct {
	Name       string
	Parameters map[string]string
	Retains    bool
	Driver     string
}

// SnapshotClasses lists the VolumeSnapshotClasses of the default driver name. It returns NotFound if the CRDs are not installed.
func (c *Cluster) SnapshotClasses(ctx context.Context) ([]SnapshotClass, error) {
	classes, err := c.AllSnapshotClasses(ctx)
	return slices.DeleteFunc(classes, func(class SnapshotClass) bool { return class.Driver != volume.DriverName }), err
}

// AllSnapshotClasses lists the VolumeSnapshotClasses of all drivers. It returns NotFound if the CRDs are not installed.
func (c *Cluster) AllSnapshotClasses(ctx context.Context) ([]SnapshotClass, error) {
	return c.snapshotClasses(ctx, "VolumeSnapshotClasses", SnapshotAPI)
}

// GroupSnapshotClasses lists the VolumeGroupSnapshotClasses of all drivers.
func (c *Cluster) GroupSnapshotClasses(ctx context.Context, api schema.GroupVersion) ([]SnapshotClass, error) {
	return c.snapshotClasses(ctx, "VolumeGroupSnapshotClasses", api)
}

func (c *Cluster) snapshotClasses(ctx context.Context, kind string, api schema.GroupVersion) (classes []SnapshotClass, err error) {
	err = Each(ctx, kind, c.Dynamic.Resource(api.WithResource(strings.ToLower(kind))), Everything, func(o *unstructured.Unstructured) {
		parameters, _, _ := unstructured.NestedStringMap(o.Object, "parameters")
		classes = append(classes, SnapshotClass{o.GetName(), parameters, Text(o, "deletionPolicy") == "Retain", Text(o, "driver")})
	})
	return classes, err
}

// SnapshotContent is a VolumeSnapshotContent of any driver.
type SnapshotContent struct {
	Name, Driver string
	// SourceHandle is set in the spec of a pre-provisioned content. Handle is the one in the status.
	SourceHandle, Handle volume.SnapshotID
	// SnapshotUID is the UID of its VolumeSnapshot.
	SnapshotUID string
}

// SnapshotContents lists the VolumeSnapshotContents of all drivers. It returns NotFound if the CRDs are not installed.
func (c *Cluster) SnapshotContents(ctx context.Context) (contents []SnapshotContent, err error) {
	client := c.Dynamic.Resource(SnapshotAPI.WithResource("volumesnapshotcontents"))
	err = Each(ctx, "VolumeSnapshotContents", client, Everything, func(o *unstructured.Unstructured) {
		contents = append(contents, SnapshotContent{
			Name: o.GetName(), Driver: Text(o, "spec", "driver"), SnapshotUID: Text(o, "spec", "volumeSnapshotRef", "uid"),
			SourceHandle: kube.HandleID[volume.SnapshotID](Text(o, "spec", "source", "snapshotHandle")),
			Handle:       kube.HandleID[volume.SnapshotID](Text(o, "status", "snapshotHandle")),
		})
	})
	return contents, err
}

// Text is the string at a path in an object, or "".
func Text(o *unstructured.Unstructured, path ...string) string {
	value, _, _ := unstructured.NestedString(o.Object, path...)
	return value
}
