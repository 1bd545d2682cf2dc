//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

// ExpandRequest asks for a volume that EBS has enlarged to be usable at its new size.
type ExpandRequest struct {
	Handle volume.ID
	// Path is where the volume is staged or published.
	Path string
	// StagingPath may be empty. On Xen, only its record names the disk of a block volume that no pod has.
	StagingPath string
	// Bytes is the size that the disk must have. Zero takes the size that it has.
	Bytes int64
	// Block is set for a volume that is known to have no filesystem to grow. Its path need not be mounted.
	Block bool
}

// Expand waits for the disk to have the size, grows the filesystem to fill it, and returns the disk's size.
func (h *Host) Expand(ctx context.Context, r ExpandRequest) (size int64, err error) {
	err = h.withVolumeLock(ctx, r.Handle, func() error {
		table, m, err := h.mountOf(r.Handle, r.Path)
		var b backing
		if err == nil {
			if fault := h.disks.fault(table, m); fault != "" {
				return deadMount(r.Handle, fault)
			}
			b = h.disks.backingOf(m)
		} else if disk, findErr := h.stagedDisk(r); r.Block && findErr == nil {
			// kubelet may give the path of a pod that has gone.
			b = backing{number: disk.number, block: true}
		} else {
			return err
		}
		if size, err = h.waitForSize(ctx, r, h.disks.whole(b.number)); err != nil {
			return err
		}
		if b.block || r.Block {
			err = h.disks.resizeReadOnlyLoops(h.disks.whole(b.number))
		} else {
			err = h.growMount(r.Handle, table, m, b.number)
		}
		if err != nil {
			return err
		}
		return h.checkPartition(r, b.number)
	})
	return size, err
}

func (h *Host) stagedDisk(r ExpandRequest) (devNode, error) {
	path, _ := realPath(r.StagingPath) // on failure, the volume is looked up by its handle
	source := h.sourceAt(r.Handle, path)
	disk, err := h.disks.locate(source)
	if err != nil {
		return disk, err
	}
	return disk, h.checkNotOtherVolume(disk, source.ID)
}

func deadMount(id volume.ID, fault string) error {
	return volume.Blocked.Because(volume.DeadMount, "%s", DeadMountMessage(id, fault))
}

// DeadMountMessage tells the user of a volume what Mounted.Dead means for them.
func DeadMountMessage(id volume.ID, fault string) string {
	return fmt.Sprintf("the mount of %s is dead: %s. The pod must restart: delete all pods that use the volume on this node, so that it is mounted afresh", id, fault)
}

func (h *Host) waitForSize(ctx context.Context, r ExpandRequest, disk devnum) (int64, error) {
	if r.Bytes == 0 || h.disks.size(disk) < r.Bytes {
		h.disks.rescan(disk)
	}
	var size int64
	err := poll(ctx, h.config.DeviceWait, func() error {
		if size = h.disks.size(disk); size < max(r.Bytes, 1) {
			return volume.Unavailable.Because(volume.DeviceNotReady, "the disk of %s has %d of the %d bytes asked for, even after a rescan. "+
				"If this lasts, check the volume's modification in EC2", r.Handle, size, r.Bytes)
		}
		return nil
	})
	return size, err
}

// checkPartition fails if the new space lies beyond the partition in use. Cleat never rewrites a partition table.
func (h *Host) checkPartition(r ExpandRequest, n devnum) error {
	const slack = 64 * mib // alignment, and the second GPT
	dir := h.disks.dir(n)
	index := attribute(dir, "partition")
	if end := sectors(dir, "start") + h.disks.size(n); index != "" && end+slack < r.Bytes {
		return volume.Blocked.Because(volume.GrowthImpossible, "partition %s of %s ends at byte %d of the %d asked for. "+
			"Enlarge it with `growpart DEVICE %s`, then delete the pod: kubelet does not try again before the next mount", index, r.Handle, end, r.Bytes, index)
	}
	return nil
}

func (h *Host) growMount(id volume.ID, table mountTable, m mountPoint, n devnum) error {
	name, err := h.disks.devNodeOf(n)
	if err != nil {
		return err
	}
	d, err := openNode(name)
	if err != nil {
		return err
	}
	defer d.close()
	if writable, ok := table.writable(m); ok {
		m = writable
	}
	err = growFilesystem(d, m)
	if errors.Is(err, errCannotGrow) {
		return volume.Blocked.Because(volume.GrowthImpossible, "%s: %w. The data is intact at the old size, and kubelet tries again at the next mount (see docs/refusals.md)", id, err)
	}
	return err
}

var errCannotGrow = errors.New("the filesystem cannot grow")

// growFilesystem makes a mounted filesystem fill its device as far as its geometry allows.
// It checks the resulting size, because the tool can exit with 0 and not have grown it.
func growFilesystem(d *device, m mountPoint) error {
	var command []string
	switch familyOf(m.fsType) {
	case volume.Ext4:
		command = []string{"resize2fs", d.path}
	case volume.XFS:
		command = []string{"xfs_growfs", "-d", m.path}
	case volume.Btrfs:
		command = []string{"btrfs", "filesystem", "resize", "max", m.path}
	default:
		return fmt.Errorf("%w: Cleat does not grow %s", errCannotGrow, m.fsType)
	}
	switch missing, err := unusedBytes(d, m); {
	case err != nil || missing == 0:
		return err
	case m.flags().readOnly():
		return fmt.Errorf("%w while it is mounted read-only", errCannotGrow)
	}
	if _, err := run(command[0], command[1:]...); exitCode(err) > 0 {
		return fmt.Errorf("%w: %w", errCannotGrow, err)
	} else if err != nil {
		return err
	}
	missing, err := unusedBytes(d, m)
	if err == nil && missing > 0 {
		return fmt.Errorf("%w: %s left %d bytes of the disk unused", errCannotGrow, command[0], missing)
	}
	return err
}

// unusedBytes returns how much of its device a mounted filesystem could use and does not.
func unusedBytes(d *device, m mountPoint) (int64, error) {
	sb, err := liveSuperblock(d, m)
	if err != nil || d.size-sb.size <= sb.slack {
		return 0, err
	}
	return d.size - sb.size, nil
}

func liveSuperblock(d *device, m mountPoint) (sb superblock, err error) {
	var head []byte
	switch familyOf(m.fsType) {
	case volume.XFS:
		return xfsGeometry(m.path)
	case volume.Ext4:
		// ext4 keeps its live superblock in the device's page cache; the one on the disk lags.
		head = make([]byte, pageBytes)
		err = withFile(d.self(), os.O_RDONLY, func(fd int) error {
			_, err := unix.Pread(fd, head, 0)
			return err
		})
	default:
		head, err = d.read(0, primaryBytes)
	}
	if err != nil {
		return sb, err
	}
	sb, ok := primaryOf(familyOf(m.fsType), superblocksIn(head, 0))
	if !ok {
		return sb, fmt.Errorf("%s has no superblock of %s", d.path, m.fsType)
	}
	return sb, nil
}

func xfsGeometry(path string) (superblock, error) {
	const (
		getGeometry    = 0x80705864 // XFS_IOC_FSGEOMETRY_V1
		minGroupBlocks = 64
	)
	var geometry struct {
		blockBytes  uint32
		_           uint32
		groupBlocks uint32
		_           [5]uint32
		dataBlocks  uint64
		_           [72]byte
	}
	err := withFile(path, os.O_RDONLY, func(fd int) error {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), getGeometry, uintptr(unsafe.Pointer(&geometry))); errno != 0 {
			return fmt.Errorf("geometry of %s: %w", path, errno)
		}
		return nil
	})
	block := int64(geometry.blockBytes)
	return superblock{size: int64(geometry.dataBlocks) * block, slack: minGroupBlocks * block, groupBytes: int64(geometry.groupBlocks) * block}, err
}
