//go:build linux

package host

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/cleat/cleat/pkg/volume"
)

var (
	le = binary.LittleEndian
	be = binary.BigEndian
)

// Where each family keeps its primary superblock. XFS has it at the very start.
const (
	extOffset   = 1 << 10
	btrfsOffset = 64 << 10
	// primaryBytes is the start of a disk that holds them all.
	primaryBytes = btrfsOffset + pageBytes
)

// maxFilesystemBytes caps the size that a superblock claims, so that sums with it cannot overflow.
const maxFilesystemBytes = 1 << 60

// superblock is what Cleat needs from a primary superblock or a copy of one.
type superblock struct {
	// family is Ext4 for ext2 and ext3 too.
	family  volume.Filesystem
	offset  int64
	primary bool
	uuid    string
	// unfinished is the mark that mkfs sets first and clears last. ext has none: its primary is written last.
	unfinished bool
	// size is how much of the device the filesystem covers, and slack how much more it may be unable to use.
	size, slack int64

	// groupBytes is the size of an allocation group. Only a mounted XFS gives it.
	groupBytes int64
	// features are those that a kernel must know in order to mount the filesystem read-write.
	features features

	// The rest is for ext alone.
	blockBytes int64
	hasErrors  bool
	// onlyUnclean says that hasErrors has no other cause than the mark of a mounted filesystem with no journal.
	onlyUnclean bool
	// journalMap is the journal inode's block map or extent tree.
	journalMap []byte
}

// familyOf returns the family of a filesystem type as blkid or the kernel names it, or "".
func familyOf[Name ~string](fsType Name) volume.Filesystem {
	switch fsType {
	case "ext2", "ext3", "ext4", "ext4dev":
		return volume.Ext4
	case "xfs":
		return volume.XFS
	case "btrfs":
		return volume.Btrfs
	}
	return ""
}

// mountsAs reports whether the kernel mounts a filesystem of that type when it is asked for as wanted.
func mountsAs(fsType string, wanted volume.Filesystem) bool {
	return fsType == string(wanted) || familyOf(fsType) == wanted
}

// superblocksIn returns the superblocks in a piece of a disk, at the places where filesystems keep them.
func superblocksIn(piece []byte, offset int64) []superblock {
	var found []superblock
	for _, place := range []struct {
		parse func([]byte) (superblock, bool)
		at    int64
		first bool
	}{
		{parseXFS, 0, true},
		{parseExt, extOffset, true},
		{parseBtrfs, btrfsOffset, true},
		{parseExt, 0, false},
		{parseBtrfs, 0, false},
	} {
		if int64(len(piece)) < place.at+1024 {
			continue
		}
		if sb, ok := place.parse(piece[place.at:]); ok {
			sb.offset, sb.primary = offset+place.at, place.first && offset == 0
			found = append(found, sb)
		}
	}
	return found
}

func primaryOf(family volume.Filesystem, found []superblock) (superblock, bool) {
	for _, sb := range found {
		if sb.primary && sb.family == family {
			return sb, true
		}
	}
	return superblock{}, false
}

// parseExt reads struct ext4_super_block. Its magic is two bytes, so noise has it once in 65,536 disks.
func parseExt(b []byte) (superblock, bool) {
	const (
		stateClean, stateErrors = 1, 2
		incompat64Bit           = 0x80
	)
	logBlock, blocksPerGroup, inodesPerGroup := le.Uint32(b[0x18:]), int64(le.Uint32(b[0x20:])), int64(le.Uint32(b[0x28:]))
	if le.Uint16(b[0x38:]) != 0xEF53 || logBlock > 6 || le.Uint32(b[0x4C:]) > 1 || blocksPerGroup == 0 || inodesPerGroup == 0 {
		return superblock{}, false
	}
	blockBytes, blocks := int64(1024)<<logBlock, uint64(le.Uint32(b[0x04:]))
	if le.Uint32(b[0x60:])&incompat64Bit != 0 {
		blocks |= uint64(le.Uint32(b[0x150:])) << 32
	}
	blocks = min(blocks, maxFilesystemBytes/uint64(blockBytes))
	// A last group is left out if it has little room beyond its inode table, descriptors and bitmaps.
	inodeTable, descriptors := inodesPerGroup*int64(le.Uint16(b[0x58:])), (int64(blocks)/blocksPerGroup+1)*64
	reserved := int64(le.Uint16(b[0xCE:])) * blockBytes
	return superblock{
		family:      volume.Ext4,
		uuid:        formatUUID(b[0x68:]),
		size:        int64(blocks) * blockBytes,
		slack:       inodeTable + descriptors + reserved + mib,
		blockBytes:  blockBytes,
		hasErrors:   le.Uint16(b[0x3A:])&(stateClean|stateErrors) != stateClean,
		onlyUnclean: le.Uint16(b[0x3A:])&(stateClean|stateErrors) == 0,
		features:    features{incompat: uint64(le.Uint32(b[0x60:])), roCompat: uint64(le.Uint32(b[0x64:]))},
		journalMap:  b[0x10C : 0x10C+60],
	}, true
}

// parseXFS reads struct xfs_dsb. Its size lags behind a mounted filesystem's, so it is left out.
func parseXFS(b []byte) (superblock, bool) {
	if string(b[:4]) != "XFSB" || b[120] > 16 || be.Uint32(b[4:]) != 1<<b[120] {
		return superblock{}, false
	}
	sb := superblock{family: volume.XFS, uuid: formatUUID(b[32:]), unfinished: b[126] != 0}
	if be.Uint16(b[100:])&0xF == 5 { // Version 4 has no such fields.
		sb.features = features{incompat: uint64(be.Uint32(b[216:])), roCompat: uint64(be.Uint32(b[212:]))}
	}
	return sb, true
}

// parseBtrfs reads struct btrfs_super_block.
func parseBtrfs(b []byte) (superblock, bool) {
	magic := string(b[0x40:0x48])
	if magic != "_BHRfS_M" && magic != "!BHRfS_M" {
		return superblock{}, false
	}
	return superblock{
		family:     volume.Btrfs,
		uuid:       formatUUID(b[0x20:]),
		unfinished: magic[0] == '!',
		size:       int64(min(le.Uint64(b[0xD1:]), maxFilesystemBytes)),
		slack:      mib,
		features:   features{incompat: le.Uint64(b[0xBC:]), roCompat: le.Uint64(b[0xB4:])},
	}, true
}

func formatUUID(b []byte) string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:16])
}

// journalUnused reports whether an ext filesystem's journal has yet to see its first transaction.
func (sb superblock) journalUnused(diskBytes int64, read func(offset int64, length int) ([]byte, error)) (bool, error) {
	const extentMagic, journalMagic, maxDepth = 0xF30A, 0xC03B3998, 5
	block := sb.journalMap
	for range maxDepth {
		next, leaf := int64(le.Uint32(block)), true
		if le.Uint16(block) == extentMagic {
			if leaf = le.Uint16(block[6:]) == 0; leaf {
				next = int64(le.Uint16(block[18:]))<<32 | int64(le.Uint32(block[20:]))
			} else {
				next = int64(le.Uint16(block[20:]))<<32 | int64(le.Uint32(block[16:]))
			}
		}
		if next == 0 || next >= pageOf(diskBytes)/sb.blockBytes {
			break
		}
		offset := next * sb.blockBytes
		page, err := read(pageOf(offset), pageBytes)
		if err != nil {
			return false, err
		}
		block = page[offset%pageBytes:]
		if leaf {
			// It is zero if a second mkfs was killed while it cleared the first one's journal.
			sequence, start := be.Uint32(block[0x18:]), be.Uint32(block[0x1C:])
			return allZero(block[:1024]) || be.Uint32(block) == journalMagic && sequence == 1 && start == 0, nil
		}
	}
	return false, nil
}

func allZero(b []byte) bool { return bytes.Count(b, []byte{0}) == len(b) }

// repairCommand is the command that rebuilds the primary superblock from this copy.
func (sb superblock) repairCommand() string {
	switch {
	case sb.family == volume.XFS:
		return "xfs_repair DEVICE"
	case sb.family == volume.Btrfs && sb.primary:
		return "btrfs check DEVICE"
	case sb.family == volume.Btrfs:
		return "btrfs rescue super-recover DEVICE"
	case sb.primary:
		return "e2fsck -f DEVICE"
	}
	return fmt.Sprintf("e2fsck -b %d -B %d DEVICE", sb.offset/sb.blockBytes, sb.blockBytes)
}
