//go:build linux

package host

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// volumeMount is a mount that belongs to this driver.
type volumeMount struct {
	mountPoint
	handle volume.ID
	// id is empty for a node-local volume that is known only from kubelet's vol_data.json.
	id        volume.ID
	published bool
	// recorded is set if Cleat made the mount, or has taken it over.
	recorded bool
	// byPrefix is set if only Config.MountPointPrefix claims the mount, which may then be anyone's.
	byPrefix bool
}

func (h *Host) volumeMounts(table mountTable) []volumeMount {
	var all []volumeMount
	for _, m := range table {
		if p, ok := h.volumeMountOf(m); ok {
			all = append(all, p)
		}
	}
	return all
}

// ifOrphaned is advice about a block target. Kubelet forgets one if it restarts between its own teardown and the unpublish.
const ifOrphaned = "If that pod no longer exists, unmount the path on the node"

// targetsOf returns the paths at which a pod can still reach the volume.
func (h *Host) targetsOf(table mountTable, handle volume.ID) (paths []string) {
	for _, p := range h.volumeMounts(table) {
		if !p.published || p.handle != handle {
			continue
		}
		// A block target opens by number, which the volume may get again at its next attach.
		if b := h.disks.backingOf(p.mountPoint); !b.gone || b.block && slices.Contains(h.disks.owners(b.number), p.id) {
			paths = append(paths, p.path)
		}
	}
	return paths
}

// volumeMountOf finds a mount's volume: by Cleat's record, else by kubelet's, else by the configured prefix.
// Only the prefix claims a mount that kubelet has made through another driver, and never for a trial.
func (h *Host) volumeMountOf(m mountPoint) (volumeMount, bool) {
	data, byKubelet := readVolData(m.path)
	switch record, recorded := h.state.mount(m.path); {
	case byKubelet && data.Driver != h.config.DriverName:
		if h.config.DriverName != volume.DriverName {
			return volumeMount{}, false
		}
	case recorded:
		return volumeMount{mountPoint: m, handle: record.Handle, id: record.ID, published: record.Published, recorded: true}, true
	case byKubelet:
		return volumeMount{mountPoint: m, handle: data.Handle, id: h.sourceAt(data.Handle, m.path).ID, published: data.published}, true
	}
	if prefix := h.config.MountPointPrefix; prefix != "" && strings.HasPrefix(m.path, prefix) && (m.root == "/" || m.fsType == "devtmpfs") {
		if owners := h.disks.owners(h.disks.backingOf(m).number); len(owners) == 1 && owners[0].Valid() {
			return volumeMount{mountPoint: m, handle: owners[0], id: owners[0], byPrefix: true}, true
		}
	}
	return volumeMount{}, false
}

// volData is the file that kubelet keeps beside each CSI mount, whichever driver made it.
type volData struct {
	Driver    string    `json:"driverName"`
	Handle    volume.ID `json:"volumeHandle"`
	published bool
}

func readVolData(path string) (data volData, ok bool) {
	dir, name := filepath.Dir(path), filepath.Base(path)
	if devices, pv, isBlock := strings.Cut(dir, "/volumeDevices/publish/"); isBlock {
		dir = filepath.Join(devices, "volumeDevices", pv, "data")
	} else if name != "globalmount" && name != "mount" {
		return data, false
	}
	ok = load(filepath.Join(dir, "vol_data.json"), &data) && data.Driver != ""
	data.Handle, data.published = keys.CleanID[volume.ID](string(data.Handle)), name != "globalmount"
	return data, ok
}

// checkNotOtherVolume checks a disk that was found only by its Xen name. The next volume to be
// attached may get the same name, and only that volume's mounts reveal this.
func (h *Host) checkNotOtherVolume(disk devNode, id volume.ID) error {
	if len(h.disks.owners(disk.number)) > 0 {
		return nil
	}
	table, err := readMounts()
	if err != nil {
		return err
	}
	for _, m := range table {
		mounted := h.volumeAt(m)
		if mounted == "" || mounted == id {
			continue
		}
		if b := h.disks.backingOf(m); b.entire && !b.gone && h.disks.whole(b.number) == h.disks.whole(disk.number) {
			return fmt.Errorf("%w; %s is mounted as %s and was left alone", errNoDisk, disk.path, mounted)
		}
	}
	return nil
}

// volumeAt returns the EBS volume of a mount, whichever driver made it, or "". Two drivers share a node's device names.
func (h *Host) volumeAt(m mountPoint) volume.ID {
	if p, ok := h.volumeMountOf(m); ok {
		return p.id
	}
	if data, ok := readVolData(m.path); ok && data.Handle.Valid() {
		return data.Handle
	}
	return ""
}

// mountOf returns the volume's mount at a path, or NotFound.
func (h *Host) mountOf(handle volume.ID, path string) (mountTable, mountPoint, error) {
	resolved, err := realPath(path)
	if err != nil {
		return nil, mountPoint{}, volume.NotFound.Errorf("%.60q is not mounted at %q: %w", handle, path, err)
	}
	table, err := readMounts()
	if err != nil {
		return nil, mountPoint{}, err
	}
	m, mounted := table.at(resolved)
	if mounted {
		// Unlike an unmount, this also rejects a directory of another disk: its size is not the volume's.
		b := h.disks.backingOf(m)
		_, other := h.disks.otherOwner(b.number, h.sourceAt(handle, resolved).ID)
		if b.gone || b.number != 0 && !other {
			return table, m, nil
		}
	}
	return nil, m, volume.NotFound.Errorf("%.60q is not mounted at %q", handle, path)
}
