//go:build linux

package host

import "github.com/cleat/cleat/pkg/volume"

// features are a superblock's feature bits. A kernel that lacks one in roCompat can still mount read-only.
type features struct{ incompat, roCompat uint64 }

// kernelFeatures gives the first Linux that knows each feature newer than 4.14, the oldest that Cleat runs on.
var kernelFeatures = []struct {
	family volume.Filesystem
	name   string
	bits   features
	since  version
}{
	{volume.Ext4, "casefold", features{incompat: 0x20000}, version{5, 2}},
	{volume.Ext4, "verity", features{roCompat: 0x8000}, version{5, 4}},
	{volume.Ext4, "orphan_present", features{roCompat: 0x10000}, version{5, 15}},
	{volume.XFS, "bigtime", features{incompat: 1 << 3}, version{5, 10}},
	{volume.XFS, "inobtcount", features{roCompat: 1 << 3}, version{5, 10}},
	{volume.XFS, "nrext64", features{incompat: 1 << 5}, version{5, 19}},
	{volume.XFS, "exchange", features{incompat: 1 << 6}, version{6, 10}},
	{volume.XFS, "parent", features{incompat: 1 << 7}, version{6, 10}},
	{volume.XFS, "metadir", features{incompat: 1 << 8}, version{6, 13}},
	{volume.Btrfs, "raid1c34", features{incompat: 1 << 11}, version{5, 5}},
	{volume.Btrfs, "block-group-tree", features{roCompat: 1 << 3}, version{6, 1}},
	{volume.Btrfs, "squota", features{incompat: 1 << 16}, version{6, 7}},
}

// featureNewerThan returns a feature of the filesystem that keeps a kernel from mounting it, and the first kernel that has it.
func (sb superblock) featureNewerThan(kernel version, readOnly bool) (name string, since version) {
	for _, f := range kernelFeatures {
		used := sb.features.incompat&f.bits.incompat != 0 || !readOnly && sb.features.roCompat&f.bits.roCompat != 0
		if f.family == sb.family && used && !kernel.atLeast(f.since) {
			return f.name, f.since
		}
	}
	return "", version{}
}
