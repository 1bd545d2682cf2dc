//go:build linux

package driver

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// NodeHealth keeps the conditions of a node's volumes. No method may wait for a disk.
type NodeHealth interface {
	// ObserveStage is told the outcome of each stage, and nil at an unstage.
	ObserveStage(handle volume.ID, err error)
	// ObserveMounts is told what WatchMounts finds.
	ObserveMounts([]host.Mounted)
	// VolumeConditions fails with NotFound if the volume is not mounted, and no recent stage of it has failed.
	VolumeConditions(handle volume.ID) ([]NodeCondition, error)
	// InstanceConditions are those that bear on all volumes of the node.
	InstanceConditions() []NodeCondition
}

// NodeCondition is one thing that is wrong, as seen from a node.
type NodeCondition struct {
	volume.Notice
	// Usable is set if I/O goes on.
	Usable bool
}

// NodeGetVolumeHealth reports what is wrong with a volume on this node.
func (n *Node) NodeGetVolumeHealth(ctx context.Context, req *csi.NodeGetVolumeHealthRequest) (*csi.NodeGetVolumeHealthResponse, error) {
	if n.config.Health == nil {
		return n.UnimplementedNodeServer.NodeGetVolumeHealth(ctx, req)
	}
	handle := keys.CleanID[volume.ID](req.GetVolumeId())
	if handle == "" {
		return nil, toStatus(missing("volume_id"))
	}
	conditions, err := n.config.Health.VolumeConditions(handle)
	if err != nil {
		return nil, toStatus(err)
	}
	health := &csi.VolumeHealth{VolumeId: req.GetVolumeId()}
	for _, c := range conditions {
		entry := &csi.VolumeHealth_VolumeHealthEntry{Status: csi.VolumeHealthErrorType_INACCESSIBLE, Reason: string(c.Reason), Message: c.Message}
		if c.Usable {
			entry.Status = csi.VolumeHealthErrorType_DEGRADED
		}
		health.HealthStatuses = append(health.HealthStatuses, entry)
	}
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: health}, nil
}

// NodeGetStorageHealth reports that the instance is held at its own limits. A node cannot tell that all of EBS is unreachable.
func (n *Node) NodeGetStorageHealth(ctx context.Context, req *csi.NodeGetStorageHealthRequest) (*csi.NodeGetStorageHealthResponse, error) {
	if n.config.Health == nil {
		return n.UnimplementedNodeServer.NodeGetStorageHealth(ctx, req)
	}
	reply := &csi.NodeGetStorageHealthResponse{}
	for _, c := range n.config.Health.InstanceConditions() {
		reply.BackendHealth = append(reply.BackendHealth, &csi.NodeGetStorageHealthResponse_StorageBackendHealth{
			Status: csi.StorageHealthErrorType_STORAGE_DEGRADED, Reason: string(c.Reason), Message: c.Message,
		})
	}
	return reply, nil
}

func (n *Node) observeStage(handle volume.ID, err error) {
	if n.config.Health != nil {
		n.config.Health.ObserveStage(handle, err)
	}
}
