//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	mount "k8s.io/mount-utils"

	"github.com/cleat/cleat/pkg/volume"
)

// StageRequest asks for a volume's filesystem to be mounted, once for the whole node.
type StageRequest struct {
	Source
	StagingPath string
	// Filesystem is empty for a block volume.
	Filesystem volume.Filesystem
	Format     volume.Format
	// Options are as mount(8) takes them.
	Options []string
	// ReadOnly, like the option "ro", rules out a format, a repair and growth.
	ReadOnly bool
}

func (r StageRequest) clean() (_ StageRequest, err error) {
	if !r.ID.Valid() {
		return r, volume.NotFound.Errorf("%.60q is not the id of an EBS volume", r.ID)
	}
	if r.Options, err = cleanOptions(r.Options); err != nil {
		return r, err
	}
	r.ReadOnly = r.ReadOnly || mountFlags(0).with(r.Options).readOnly()
	r.StagingPath, err = realPath(r.StagingPath)
	return r, err
}

const readOnlyIsNotFormatted = "A read-only volume is never formatted: use it read-write once"

// Stage mounts the volume at the staging path. It formats a disk that is blank, and grows a filesystem
// that is smaller than its disk. For a block volume it only waits for the disk.
func (h *Host) Stage(ctx context.Context, r StageRequest) error {
	return h.withVolumeLock(ctx, r.Handle, func() error {
		r, err := r.clean()
		if err != nil {
			return err
		}
		if err := r.Format.Check(r.Filesystem); err != nil && r.Filesystem != "" {
			return err
		}
		d, err := h.waitForDevice(ctx, r.Source)
		if err != nil {
			return err
		}
		defer d.close()
		if r.Filesystem == "" {
			h.recordMount(r.StagingPath, r.Source, false)
			return nil
		}

		noFormat := ""
		if r.ReadOnly {
			noFormat = readOnlyIsNotFormatted
		}
		m, err := h.stage(ctx, d, r, noFormat)
		if err != nil {
			return err
		}
		if m.flags().readOnly() != r.ReadOnly {
			return volume.Exists.Errorf("%s is already staged at %s as %s: stop its pods to change that", r.ID, m.path, m.flags())
		}
		if !r.ReadOnly {
			if err := growFilesystem(d, m); err != nil {
				h.log.Warn("cannot grow a filesystem", "volume", r.ID, "error", err)
				volume.Warn(ctx, volume.GrowthImpossible, "%s is mounted, but its filesystem is smaller than its disk: %v", r.ID, err)
			}
		}
		return nil
	})
}

// stage returns a live mount of this very device at the staging path, which it makes if there is none.
func (h *Host) stage(ctx context.Context, d *device, r StageRequest, noFormat string) (mountPoint, error) {
	m, mounted, err := h.liveMount(ctx, d, r.Source, r.StagingPath)
	if err != nil {
		return m, err
	}
	if mounted {
		if !mountsAs(m.fsType, r.Filesystem) {
			return m, volume.Exists.Errorf("%s is already staged at %s as %s, not %s", r.ID, m.path, m.fsType, r.Filesystem)
		}
		h.recordMount(r.StagingPath, r.Source, false)
		return m, h.state.deleteFormatRecord(r.Source)
	}

	if err := makeMountPoint(r.StagingPath, false); err != nil {
		return m, err
	}
	sb, err := h.prepare(ctx, d, r, noFormat)
	if err != nil {
		return m, err
	}
	if err := h.refuseBtrfsDuplicate(d, r.Source, sb); err != nil {
		return m, err
	}
	// If the caller has given up, a detach may already be under way.
	if err := ctx.Err(); err != nil {
		return m, err
	}
	h.recordMount(r.StagingPath, r.Source, false)
	if err := h.mountOrExplain(d, r, sb); err != nil {
		return m, err
	}
	// The mount may have joined a filesystem that was left frozen.
	h.thawIfAbandoned(ctx, r.Handle, r.StagingPath)
	// While anything holds a filesystem that has shut down, mounting its disk yields that same filesystem.
	if m, mounted, err = h.liveMount(ctx, d, r.Source, r.StagingPath); err == nil && !mounted {
		err = h.busy(r.ID, "has a dead filesystem that cannot be mounted afresh", d.number)
	}
	return m, err
}

// liveMount returns the mount at a path if it is a working one of this device. It unmounts what an
// earlier attachment or a dead filesystem has left there, and refuses to mount over anything else.
func (h *Host) liveMount(ctx context.Context, d *device, s Source, path string) (mountPoint, bool, error) {
	table, err := readMounts()
	if err != nil {
		return mountPoint{}, false, err
	}
	m, mounted := table.at(path)
	if !mounted {
		return m, false, nil
	}
	if other, ok := h.disks.otherVolume(m, s.ID); ok {
		return m, false, volume.Exists.Errorf("%s is a mount of %s, not of %s, and was left alone: unmount it on the node", path, other, s.ID)
	}
	b, fault := h.disks.backingOf(m), h.disks.fault(table, m)
	if fault == "" && b.number == d.number {
		return m, true, nil
	}
	if fault == "" {
		p, known := h.volumeMountOf(m)
		anotherDisk := b.entire && h.disks.whole(b.number) != h.disks.whole(d.number)
		if !known || p.handle != s.Handle || !anotherDisk {
			return m, false, volume.Exists.Errorf("%s is a mount of %s (%s), not of %s, and was left alone: delete the pod, or unmount it on the node", path, m.source, m.fsType, d.path)
		}
		fault = "it is not of the volume's present disk"
	}
	h.log.Warn("removing a dead mount", "volume", s.ID, "path", path, "cause", fault)
	return m, false, h.unmountAndRemove(ctx, s.ID, path)
}

// makeMountPoint makes a directory, or a file for a device. It refuses a link, which would send the mount elsewhere.
func makeMountPoint(path string, file bool) error {
	info, err := os.Lstat(path)
	switch {
	case err == nil && (file && info.Mode().IsRegular() || !file && info.IsDir()):
		return nil
	case err == nil:
		return volume.Blocked.Errorf("%s cannot be mounted on, since it has mode %s: remove it", path, info.Mode())
	case !errors.Is(err, fs.ErrNotExist):
		return err
	case !file:
		return os.MkdirAll(path, 0o750)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o640)
}

func mountFilesystem(d *device, r StageRequest) error {
	// Without --read-write, mount(8) quietly falls back to read-only.
	flags, options := []string{"--no-mtab", "--internal-only", "--read-write"}, slices.Clone(r.Options)
	if r.Filesystem == volume.XFS {
		options = append(options, "nouuid") // A restored or cloned volume has its source's UUID.
	}
	if r.ReadOnly {
		flags, options = flags[:2], append(options, "ro")
	}
	err := new(mount.Mounter).MountSensitiveWithoutSystemdWithMountFlags(d.path, r.StagingPath, string(r.Filesystem), nil, options, flags)
	if err == nil {
		return nil
	}
	if _, output, _ := strings.Cut(err.Error(), "Output: "); output != "" {
		return errors.New(oneLine(output))
	}
	return volume.Unavailable.Errorf("%s", oneLine(err.Error())) // It was killed, or never ran.
}

// refuseBtrfsDuplicate refuses a copy of a mounted btrfs where the kernel would mistake it for another path to the original.
func (h *Host) refuseBtrfsDuplicate(d *device, s Source, sb superblock) error {
	btrfs := filepath.Join(h.disks.sys, "fs/btrfs")
	if sb.family != volume.Btrfs || attribute(btrfs, "features/temp_fsid") != "" {
		return nil
	}
	var duplicates []string
	for _, dir := range entries(btrfs, sb.uuid, "devices") {
		if n, ok := numberIn(dir); ok && n == d.number {
			return nil
		}
		duplicates = append(duplicates, filepath.Base(dir))
	}
	if len(duplicates) == 0 {
		return nil
	}
	return refuse(s, fmt.Sprintf("is a copy of the btrfs that is mounted from %s, and before Linux 6.7 one node cannot mount both", duplicates[0]),
		"Run the pod on another node, or give the copy its own UUID with `btrfstune -m DEVICE` from a repair pod there")
}
