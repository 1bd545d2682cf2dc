package driver

import (
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/pkg/volume"
)

// access is a VolumeCapability that Cleat supports.
type access struct {
	// filesystem is empty for a block volume.
	filesystem volume.Filesystem
	mountFlags []string
	readOnly   bool
	multiNode  bool
}

func isLocal(handle string) bool { return strings.HasPrefix(handle, volume.LocalPrefix) }

func parseAccess(capability *csi.VolumeCapability) (access, error) {
	return parseAccessTo("", capability)
}

// parseAccessTo also allows a filesystem on many nodes if the handle is node-local, since it names a different disk on each.
func parseAccessTo(handle string, capability *csi.VolumeCapability) (access, error) {
	var a access
	switch {
	case capability == nil:
		return a, missing("volume_capability")
	case capability.GetMount() != nil:
		fs, err := volume.ParseFilesystem(capability.GetMount().GetFsType())
		if err != nil {
			return a, err
		}
		a.filesystem, a.mountFlags = fs, capability.GetMount().GetMountFlags()
	case capability.GetBlock() == nil:
		return a, missing("volume_capability.access_type")
	}

	switch mode := capability.GetAccessMode().GetMode(); mode {
	case csi.VolumeCapability_AccessMode_UNKNOWN:
		return a, missing("volume_capability.access_mode")
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER,
		csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER,
		csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY:
		a.readOnly = true
	case csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:
		if a.filesystem != "" && !isLocal(handle) {
			return a, volume.Invalid.Errorf("access_mode %s (ReadWriteMany) would corrupt %s: use ReadWriteOnce, or volumeMode Block on io2 or io2a", mode, a.filesystem)
		}
		a.multiNode = true
	default:
		return a, volume.Invalid.Errorf("access_mode %s is not supported: use ReadWriteOnce or ReadWriteOncePod", mode)
	}
	return a, nil
}
