//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

const (
	trimRequest = 0xC0185879 // FITRIM
	trimPiece   = 256 * mib
	// leastTrim is the block of an EBS snapshot. It keeps a piece to some hundred discards, however the free space is split.
	leastTrim = 512 << 10
)

// ErrFrozen is the error of Trim for a filesystem that may be frozen, as for a snapshot. Try again in a second or more.
var ErrFrozen = errors.New("the filesystem is frozen")

// trimmable reports whether a mount is this driver's staging mount of a writable filesystem, on a disk that takes TRIM.
func (h *Host) trimmable(table mountTable, p volumeMount) bool {
	if p.published || p.byPrefix || familyOf(p.fsType) == "" || p.flags().readOnly() || slices.Contains(p.superOptions, "ro") {
		return false
	}
	if b := h.disks.backingOf(p.mountPoint); b.gone || b.block || !b.entire || !h.disks.canDiscard(b.number) {
		return false
	}
	// Kubelet stages a read-only claim as writable, and only its targets show what was asked for.
	for _, m := range table {
		if m.filesystem != p.filesystem {
			continue
		}
		if target, ok := h.volumeMountOf(m); ok && target.published && !m.flags().readOnly() {
			return true
		}
	}
	return false
}

// Trim discards the free space in one piece of the filesystem at a Disk's TrimPath. Start at offset 0, and go on from next
// until that is 0. Another call for the volume waits for this piece alone. The error is NotFound if the volume can no longer be trimmed.
func (h *Host) Trim(ctx context.Context, handle volume.ID, path string, offset int64) (next int64, err error) {
	unlock, err := h.volumes.Lock(ctx, handle)
	if err != nil {
		return 0, err
	}
	defer unlock()
	table, m, err := h.mountOf(handle, path)
	if err != nil {
		return 0, err
	}
	if p, ours := h.volumeMountOf(m); !ours || p.handle != handle || !h.trimmable(table, p) {
		return 0, volume.NotFound.Errorf("%s is not a writable filesystem of %s on a disk that takes TRIM", path, handle)
	}
	if err := refuseFrozen(m); err != nil {
		return 0, err
	}
	length, err := trimLength(m)
	if err != nil {
		return 0, err
	}
	// The last piece is open-ended, since btrfs has addresses beyond its size.
	if next = offset + length; next >= h.disks.size(h.disks.backingOf(m).number) {
		next, length = 0, math.MaxInt64-offset
	}
	span := struct{ start, length, least int64 }{offset, length, leastTrim}
	err = withMount(m, os.O_RDONLY, func(fd int) error {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), trimRequest, uintptr(unsafe.Pointer(&span))); errno != 0 {
			return fmt.Errorf("trim %s at byte %d: %w", handle, offset, errno)
		}
		return nil
	})
	if offset > 0 && errors.Is(err, unix.EINVAL) {
		return 0, nil // The filesystem is smaller than its disk.
	}
	return next, err
}

// trimLength is a whole allocation group for XFS before Linux 6.10. That discards all of each free extent
// that a piece touches, so smaller pieces would be no shorter, and repeat the work.
func trimLength(m mountPoint) (int64, error) {
	if kernel, _ := runningKernel(); familyOf(m.fsType) != volume.XFS || kernel.atLeast(version{6, 10}) {
		return trimPiece, nil
	}
	geometry, err := xfsGeometry(m.path)
	return geometry.groupBytes, err
}

// refuseFrozen is needed since FITRIM goes ahead on a frozen filesystem. Linux has no call that asks, and a write would block
// beyond any signal. But the kernel skips the update of an access time while it is frozen, so this reads the root
// directory, through a copy of the mount that keeps every access time and is attached nowhere.
func refuseFrozen(m mountPoint) error {
	return withMount(m, unix.O_PATH, func(fd int) error {
		tree, err := unix.OpenTree(fd, "", unix.AT_EMPTY_PATH|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err == nil {
			defer unix.Close(tree)
			err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH,
				&unix.MountAttr{Attr_set: unix.MOUNT_ATTR_STRICTATIME, Attr_clr: unix.MOUNT_ATTR__ATIME | unix.MOUNT_ATTR_NODIRATIME})
		}
		if err != nil {
			return fmt.Errorf("cannot tell whether %s is frozen, which takes Linux 5.12 or later: %w", m.path, err)
		}
		return withFile(fmt.Sprintf("/proc/self/fd/%d", tree), os.O_RDONLY|unix.O_DIRECTORY, func(root int) error {
			var before, after unix.Stat_t
			statErr := unix.Fstat(root, &before)
			_, readErr := unix.Getdents(root, make([]byte, pageBytes))
			if err := errors.Join(statErr, readErr, unix.Fstat(root, &after)); err != nil {
				return fmt.Errorf("read %s: %w", m.path, err)
			}
			if after.Atim == before.Atim {
				return ErrFrozen
			}
			return nil
		})
	})
}
