//go:build linux

package driver

import (
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// keyProvisioner is in the context of each volume that external-provisioner made.
const keyProvisioner = "storage.kubernetes.io/csiProvisionerIdentity"

// mountRequest is what a stage and a publish have in common.
type mountRequest interface {
	GetStagingTargetPath() string
	GetVolumeCapability() *csi.VolumeCapability
	GetVolumeContext() map[string]string
	GetPublishContext() map[string]string
}

// ParseStage reads a request as NodeStageVolume does.
func ParseStage(req *csi.NodeStageVolumeRequest) (host.StageRequest, error) {
	return parseStage(keys.CleanID[volume.ID](req.GetVolumeId()), req)
}

func parseStage(handle volume.ID, req mountRequest) (host.StageRequest, error) {
	published := req.GetPublishContext()
	source := host.Source{
		Handle:      handle,
		ID:          handle,
		DevicePath:  published[keys.PublishDevicePath],
		CopiedFrom:  published[keys.PublishCopiedFrom],
		Provisioned: req.GetVolumeContext()[keyProvisioner] != "",
	}
	if isLocal(string(handle)) {
		if source.ID = keys.CleanID[volume.ID](published[keys.PublishVolumeID]); source.ID == "" {
			return host.StageRequest{}, missing("publish_context." + keys.PublishVolumeID + " of a node-local volume")
		}
	}
	a, err := parseAccessTo(string(handle), req.GetVolumeCapability())
	if err != nil {
		return host.StageRequest{}, err
	}
	attributes, err := volume.ParseAttributes(req.GetVolumeContext())
	source.Partition = attributes.Partition
	return host.StageRequest{
		Source:      source,
		StagingPath: req.GetStagingTargetPath(),
		Filesystem:  a.filesystem,
		Format:      attributes.Format,
		Options:     a.mountFlags,
		ReadOnly:    a.readOnly,
	}, err
}

func parsePublish(handle volume.ID, req *csi.NodePublishVolumeRequest) (host.PublishRequest, error) {
	if err := checkMountPath("target_path", req.GetTargetPath()); err != nil {
		return host.PublishRequest{}, err
	}
	stage, err := parseStage(handle, req)
	if err != nil {
		return host.PublishRequest{}, err
	}
	if stage.StagingPath == "" {
		return host.PublishRequest{}, volume.Blocked.Errorf("staging_target_path is required: stage the volume first")
	}
	return host.PublishRequest{
		StageRequest:   stage,
		Target:         req.GetTargetPath(),
		TargetReadOnly: req.GetReadonly(),
		Exclusive:      req.GetVolumeCapability().GetAccessMode().GetMode() == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER,
	}, checkMountPath("staging_target_path", stage.StagingPath)
}

func parseExpand(handle volume.ID, req *csi.NodeExpandVolumeRequest) (host.ExpandRequest, error) {
	required, limit := req.GetCapacityRange().GetRequiredBytes(), req.GetCapacityRange().GetLimitBytes()
	switch {
	case req.GetVolumePath() == "":
		return host.ExpandRequest{}, missing("volume_path")
	case required < 0 || limit < 0:
		return host.ExpandRequest{}, volume.Invalid.Errorf("capacity_range cannot be negative")
	case limit > 0 && required > limit:
		return host.ExpandRequest{}, volume.OutOfRange.Errorf("capacity_range.required_bytes is above its limit_bytes")
	}
	return host.ExpandRequest{
		Handle: handle, Path: req.GetVolumePath(), StagingPath: req.GetStagingTargetPath(), Bytes: required, Block: req.GetVolumeCapability().GetBlock() != nil,
	}, nil
}

// checkMountPath checks a path that a call would mount on or remove.
func checkMountPath(field, path string) error {
	const maxBytes = 4095
	switch {
	case path == "":
		return missing(field)
	case !filepath.IsAbs(path) || filepath.Clean(path) == "/" || len(path) > maxBytes || strings.ContainsRune(path, 0):
		return volume.Invalid.Errorf("%s %.80q is not valid: use an absolute path below /, of at most %d bytes", field, path, maxBytes)
	}
	return nil
}
