package volume

import (
	"context"
	"math"
	"math/bits"
	"regexp"
	"strconv"
	"strings"
)

// pageSize is that of x86, and of the usual kernels for arm64.
const pageSize = 4096

var (
	sizeWithUnit = regexp.MustCompile(`^(\d+) ?(?:([kmgs])(?:i|ib|b)?)?$`)
	unitShift    = map[string]int{"s": 9, "k": 10, "m": 20, "g": 30}
	// mkfsWord is what is safe as an argument of mkfs. A PersistentVolume may hold any such word, and must still mount.
	mkfsWord = regexp.MustCompile(`^[0-9][0-9A-Za-z]{0,19}$`)
)

// parseSize reads 4096, 0x1000, 4k, 4Ki or 8s (sectors). Unlike mkfs, it does not take a leading zero for octal.
func parseSize(text string, takesUnit bool) (int64, bool) {
	if digits, ok := strings.CutPrefix(clean(text), "0x"); ok {
		n, err := strconv.ParseUint(digits, 16, 63)
		return int64(n), err == nil
	}
	match := sizeWithUnit.FindStringSubmatch(clean(text))
	if match == nil || (match[2] != "" && !takesUnit) {
		return 0, false
	}
	n, err := strconv.ParseInt(match[1], 10, 64)
	shift := unitShift[match[2]]
	return n << shift, err == nil && n <= math.MaxInt64>>shift
}

// mkfsNumber stores plain decimal digits, the one form that every option of every mkfs reads alike.
func mkfsNumber(into *string, takesUnit bool) setter {
	return func(value string) error {
		if n, ok := parseSize(value, takesUnit); ok {
			value = strconv.FormatInt(n, 10)
		} else if value != "" && !mkfsWord.MatchString(value) {
			return Invalid.Errorf("use a number as mkfs takes it, such as 4096")
		}
		*into = value
		return nil
	}
}

// CheckValues refuses figures that mkfs would refuse, or would silently turn into others. It is for a volume that is yet
// to be formatted. It warns of a block size that not every kernel can mount.
func (f Format) CheckValues(ctx context.Context, fs Filesystem) error {
	block, ok := parseSize(f.BlockSize, true)
	if !ok {
		block = pageSize
	}
	leastInode, mostInode := int64(128), block
	if fs == XFS {
		leastInode, mostInode = 512, min(2048, block/2)
	}
	for _, o := range []struct {
		key, value  string
		least, most int64
		powerOfTwo  bool
	}{
		{"blockSize", f.BlockSize, 1024, 64 << 10, true},
		{"inodeSize", f.InodeSize, leastInode, mostInode, true},
		{"bytesPerInode", f.BytesPerInode, 1024, 64 << 20, false},
		{keyNumberOfInodes, f.NumberOfInodes, 0, math.MaxUint32, false},
		{"ext4ClusterSize", f.ClusterSize, max(2048, block), 512 << 20, true},
	} {
		n, ok := parseSize(o.value, o.key != keyNumberOfInodes)
		if o.value == "" || (ok && n >= o.least && n <= o.most && (!o.powerOfTwo || bits.OnesCount64(uint64(n)) == 1)) {
			continue
		}
		kind := "whole number"
		if o.powerOfTwo {
			kind = "power of two"
		}
		return Invalid.Errorf("%s: %q is not possible with %s: use a %s from %d to %d", o.key, o.value, fs, kind, o.least, o.most)
	}
	if block > pageSize {
		Warn(ctx, SuspectParameter, "blockSize %d is more than the usual page of %d bytes, so the volume is formatted only on a node whose kernel can mount that, "+
			"and only if --oldest-kernel can", block, pageSize)
	}
	return nil
}
