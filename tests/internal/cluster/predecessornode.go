package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/cleat/cleat/internal/keys"
)

const predecessorSocket = "/var/lib/kubelet/plugins/ebs.csi.aws.com/csi.sock"

// predecessorNode answers kubelet with plain mkfs and mount, and keeps no record.
type predecessorNode struct {
	csi.UnimplementedNodeServer
	registration.UnimplementedRegistrationServer
	node *machine
}

func servePredecessorNode(m *machine) (*grpc.Server, error) {
	plugin, server := predecessorNode{node: m}, grpc.NewServer()
	csi.RegisterNodeServer(server, plugin)
	registration.RegisterRegistrationServer(server, plugin)
	for _, socket := range []string{predecessorSocket, "/var/lib/kubelet/plugins_registry/ebs.csi.aws.com-reg.sock"} {
		socket = m.path(strings.TrimPrefix(socket, "/var"))
		err := errors.Join(os.MkdirAll(filepath.Dir(socket), 0o750), os.RemoveAll(socket))
		listener, listenErr := net.Listen("unix", socket)
		if err = errors.Join(err, listenErr); err != nil {
			server.Stop()
			return nil, err
		}
		go func() { _ = server.Serve(listener) }() // until it is stopped
	}
	return server, nil
}

func (n predecessorNode) shell(ctx context.Context, format string, args ...any) error {
	_, err := n.node.run(n.node.enter(ctx, fmt.Sprintf(format, args...)))
	return err
}

func (predecessorNode) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: keys.DriverName, Endpoint: predecessorSocket, SupportedVersions: []string{"1.0.0"}}, nil
}

func (predecessorNode) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (n predecessorNode) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: n.node.InstanceID, MaxVolumesPerNode: 26, AccessibleTopology: &csi.Topology{Segments: map[string]string{
		corev1.LabelTopologyZone: n.node.Zone, "topology.ebs.csi.aws.com/zone": n.node.Zone, corev1.LabelOSStable: "linux",
	}}}, nil
}

func (predecessorNode) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	stage := &csi.NodeServiceCapability_RPC{Type: csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME}
	return &csi.NodeGetCapabilitiesResponse{Capabilities: []*csi.NodeServiceCapability{{Type: &csi.NodeServiceCapability_Rpc{Rpc: stage}}}}, nil
}

func deviceLink(volumeID string) string {
	return "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_" + strings.ReplaceAll(volumeID, "-", "")
}

func (n predecessorNode) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (_ *csi.NodeStageVolumeResponse, err error) {
	if fsType := req.GetVolumeCapability().GetMount().GetFsType(); fsType != "" {
		options := map[string]string{"xfs": "nouuid", "ext4": "defaults"}[fsType]
		err = n.shell(ctx, "mountpoint -q %[4]s || { blkid -p %[2]s || mkfs.%[1]s -q %[2]s; mount -t %[1]s -o %[3]s %[2]s %[4]s; }",
			fsType, deviceLink(req.GetVolumeId()), options, req.GetStagingTargetPath())
	}
	return &csi.NodeStageVolumeResponse{}, err
}

func (n predecessorNode) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	create, source := "mkdir -p", req.GetStagingTargetPath()
	if req.GetVolumeCapability().GetBlock() != nil {
		create, source = "touch", deviceLink(req.GetVolumeId())
	}
	err := n.shell(ctx, "mountpoint -q %[3]s || { %[1]s %[3]s; mount --bind %[2]s %[3]s; }", create, source, req.GetTargetPath())
	return &csi.NodePublishVolumeResponse{}, err
}

func (n predecessorNode) NodeUnpublishVolume(ctx context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	return &csi.NodeUnpublishVolumeResponse{}, n.shell(ctx, "! mountpoint -q %[1]s || umount %[1]s; rm -df %[1]s", req.GetTargetPath())
}

func (n predecessorNode) NodeUnstageVolume(ctx context.Context, req *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	return &csi.NodeUnstageVolumeResponse{}, n.shell(ctx, "! mountpoint -q %[1]s || umount %[1]s", req.GetStagingTargetPath())
}
