//go:build linux

package trial

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// attachedVolume is what kubelet makes a NodeStageVolume from.
type attachedVolume struct {
	handle volume.ID
	// name is the PersistentVolume's, and empty for an inline volume.
	name           string
	spec           *corev1.PersistentVolumeSpec
	publishContext map[string]string
}

func (c *checker) lookUp(ctx context.Context, handle volume.ID) (attachedVolume, error) {
	va, err := kube.Get(ctx, c.client.Attachments, kube.AttachmentName(keys.Driver{}, handle, c.node))
	if err != nil {
		return attachedVolume{}, fmt.Errorf("reading its VolumeAttachment: %w", err)
	}
	a := attachedVolume{handle: handle, spec: va.Spec.Source.InlineVolumeSpec, publishContext: va.Status.AttachmentMetadata}
	if name := va.Spec.Source.PersistentVolumeName; name != nil {
		pv, err := kube.Get(ctx, c.client.Volumes, *name)
		if err != nil {
			return a, fmt.Errorf("reading its PersistentVolume: %w", err)
		}
		a.name, a.spec = pv.Name, &pv.Spec
	}
	if a.spec == nil || !va.Status.Attached || va.DeletionTimestamp != nil {
		return a, errors.New("it is being attached or detached: ask again")
	}
	return a, nil
}

// Kubelet goes by the first access mode alone.
var accessModes = map[corev1.PersistentVolumeAccessMode]csi.VolumeCapability_AccessMode_Mode{
	corev1.ReadWriteOnce:    csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER,
	corev1.ReadWriteOncePod: csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER,
	corev1.ReadOnlyMany:     csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
	corev1.ReadWriteMany:    csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER,
}

func (a attachedVolume) stageRequest() (host.StageRequest, error) {
	mount, attributes := &csi.VolumeCapability_MountVolume{MountFlags: a.spec.MountOptions}, map[string]string(nil)
	if source := a.spec.CSI; source != nil {
		mount.FsType, attributes = source.FSType, source.VolumeAttributes
	} else if source := a.spec.AWSElasticBlockStore; source != nil {
		mount.FsType, attributes = source.FSType, map[string]string{"partition": strconv.Itoa(int(source.Partition))}
	}
	mode := corev1.ReadWriteOnce
	if len(a.spec.AccessModes) > 0 {
		mode = a.spec.AccessModes[0]
	}
	capability := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: accessModes[mode]},
		AccessType: &csi.VolumeCapability_Mount{Mount: mount},
	}
	if a.spec.VolumeMode != nil && *a.spec.VolumeMode == corev1.PersistentVolumeBlock {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return driver.ParseStage(&csi.NodeStageVolumeRequest{
		VolumeId: string(a.handle), VolumeCapability: capability, VolumeContext: attributes, PublishContext: a.publishContext,
	})
}
