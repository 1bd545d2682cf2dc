//go:build linux

package driver

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// NodeInfo is what NodeGetInfo reports.
type NodeInfo struct {
	Instance   volume.InstanceID
	Topology   map[string]string
	MaxVolumes int64
}

// NodeConfig is what the Node service works with. Host and Info are required.
type NodeConfig struct {
	Host *host.Host
	Info func(context.Context) (NodeInfo, error)
	// Notifier receives the warnings about a volume, such as a refused disk, a busy unstage or a dead mount.
	Notifier volume.Notifier
	// Expanded is called after each successful NodeExpandVolume with the size that the device has.
	// It must not block.
	Expanded func(id volume.ID, verifiedBytes int64)
	// Health, if set, turns on the health calls.
	Health  NodeHealth
	Metrics prometheus.Registerer
}

// Node is the CSI Node service.
type Node struct {
	csi.UnimplementedNodeServer
	config     NodeConfig
	deadMounts *prometheus.GaugeVec
}

// NewNode returns the Node service. The caller runs its WatchMounts.
func NewNode(config NodeConfig) *Node {
	return &Node{config: config, deadMounts: newDeadMountGauge(config.Metrics)}
}

// NodeGetInfo reports the instance, its topology and its attach limit.
func (n *Node) NodeGetInfo(ctx context.Context, _ *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	info, err := n.config.Info(ctx)
	if err != nil {
		return nil, toStatus(err)
	}
	return &csi.NodeGetInfoResponse{
		NodeId:             string(info.Instance),
		MaxVolumesPerNode:  info.MaxVolumes,
		AccessibleTopology: &csi.Topology{Segments: info.Topology},
	}, nil
}

// NodeGetCapabilities lists the optional calls that are served.
func (n *Node) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	types := []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	}
	if n.config.Health != nil {
		types = append(types, csi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH, csi.NodeServiceCapability_RPC_GET_STORAGE_HEALTH)
	}
	reply := &csi.NodeGetCapabilitiesResponse{}
	for _, t := range types {
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: t}},
		})
	}
	return reply, nil
}

// NodeStageVolume formats the volume if it is blank, and mounts it for the node.
func (n *Node) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	if err := n.serve(ctx, req.GetVolumeId(), func(ctx context.Context, handle volume.ID) error {
		stage, err := parseStage(handle, req)
		if err != nil {
			return err
		}
		if err := checkMountPath("staging_target_path", stage.StagingPath); err != nil {
			return err
		}
		err = n.config.Host.Stage(ctx, stage)
		n.observeStage(handle, err)
		return err
	}); err != nil {
		return nil, err
	}
	return &csi.NodeStageVolumeResponse{}, nil
}

// NodeUnstageVolume succeeds once the volume can be detached safely.
func (n *Node) NodeUnstageVolume(ctx context.Context, req *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	if err := n.serve(ctx, req.GetVolumeId(), func(ctx context.Context, handle volume.ID) error {
		if err := checkMountPath("staging_target_path", req.GetStagingTargetPath()); err != nil {
			return err
		}
		n.observeStage(handle, nil)
		return n.config.Host.Unstage(ctx, handle, req.GetStagingTargetPath())
	}); err != nil {
		return nil, err
	}
	return &csi.NodeUnstageVolumeResponse{}, nil
}

// NodePublishVolume gives the volume to one pod.
func (n *Node) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	if err := n.serve(ctx, req.GetVolumeId(), func(ctx context.Context, handle volume.ID) error {
		publish, err := parsePublish(handle, req)
		if err != nil {
			return err
		}
		return n.config.Host.Publish(ctx, publish)
	}); err != nil {
		return nil, err
	}
	return &csi.NodePublishVolumeResponse{}, nil
}

// NodeUnpublishVolume takes the volume from one pod.
func (n *Node) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if err := n.serve(ctx, req.GetVolumeId(), func(ctx context.Context, handle volume.ID) error {
		if err := checkMountPath("target_path", req.GetTargetPath()); err != nil {
			return err
		}
		return n.config.Host.Unpublish(ctx, handle, req.GetTargetPath())
	}); err != nil {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

// NodeExpandVolume succeeds once the device has the size and the filesystem fills it.
func (n *Node) NodeExpandVolume(ctx context.Context, req *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	var size int64
	if err := n.serve(ctx, req.GetVolumeId(), func(ctx context.Context, handle volume.ID) error {
		expand, err := parseExpand(handle, req)
		if err != nil {
			return err
		}
		if size, err = n.config.Host.Expand(ctx, expand); err == nil && n.config.Expanded != nil {
			n.config.Expanded(handle, size)
		}
		return err
	}); err != nil {
		return nil, err
	}
	return &csi.NodeExpandVolumeResponse{CapacityBytes: size}, nil
}

// NodeGetVolumeStats reports how full the volume is.
func (n *Node) NodeGetVolumeStats(ctx context.Context, req *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	handle := keys.CleanID[volume.ID](req.GetVolumeId())
	switch {
	case handle == "":
		return nil, toStatus(missing("volume_id"))
	case req.GetVolumePath() == "":
		return nil, toStatus(missing("volume_path"))
	}
	v, err := n.config.Host.Stat(ctx, handle, req.GetVolumePath())
	if err != nil {
		return nil, toStatus(err)
	}
	u := v.Usage
	usage := []*csi.VolumeUsage{{Unit: csi.VolumeUsage_BYTES, Total: u.TotalBytes, Used: u.UsedBytes, Available: u.AvailableBytes}}
	if !v.Block {
		usage = append(usage, &csi.VolumeUsage{Unit: csi.VolumeUsage_INODES, Total: u.TotalInodes, Used: u.UsedInodes, Available: u.AvailableInodes})
	}
	return &csi.NodeGetVolumeStatsResponse{Usage: usage}, nil
}

// serve runs a call for one volume. Its notices, and a failure with a named cause, go to the notifier.
func (n *Node) serve(ctx context.Context, id string, call func(context.Context, volume.ID) error) error {
	handle := keys.CleanID[volume.ID](id)
	if handle == "" {
		return toStatus(missing("volume_id"))
	}
	err := call(volume.WithListener(ctx, func(notice volume.Notice) { n.notify(handle, notice) }), handle)
	if volume.ReasonOf(err) != "" {
		n.notify(handle, volume.NoticeOf(err))
	}
	return toStatus(err)
}

func (n *Node) notify(handle volume.ID, notice volume.Notice) {
	if n.config.Notifier != nil {
		n.config.Notifier.Notify(volume.Subject{Volume: handle}, notice)
	}
}
