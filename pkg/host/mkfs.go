//go:build linux

package host

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

// version is the major and minor version of the kernel or of a tool.
type version struct{ major, minor int }

func (r version) atLeast(other version) bool {
	return r.major > other.major || r.major == other.major && r.minor >= other.minor
}

var versionPattern = regexp.MustCompile(`(?:^|\s)[vV]?(\d{1,3})\.(\d{1,3})\b`)

// parseVersion reads the first version in a text, such as "5.10" or the output of `uname -r`.
func parseVersion(text string) (version, bool) {
	match := versionPattern.FindStringSubmatch(text)
	if match == nil {
		return version{}, false
	}
	major, _ := strconv.Atoi(match[1])
	minor, _ := strconv.Atoi(match[2])
	return version{major, minor}, true
}

// minKernel returns the older of the given kernel and the running one, which must mount the volume first.
func minKernel(oldest string) (version, error) {
	kernel, ok := parseVersion(oldest)
	if !ok || !kernel.atLeast(version{4, 14}) {
		return version{}, fmt.Errorf("the oldest kernel cannot be %q: use a version from 4.14 on, such as %s", oldest, DefaultOldestKernel)
	}
	if running, ok := runningKernel(); ok && kernel.atLeast(running) {
		return running, nil
	}
	return kernel, nil
}

func runningKernel() (version, bool) {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only on a bad pointer.
	return parseVersion(unix.ByteSliceToString(name.Release[:]))
}

// mkfsCommand returns the command without its device argument. It lists the features, because newer tools
// default to ones that older kernels cannot mount. It passes the force flag, because the disk has already
// been probed. It turns discard off, which would erase the stamp.
func (h *Host) mkfsCommand(fs volume.Filesystem, f volume.Format, uuid string) (tool string, args []string, err error) {
	tool = "mkfs." + string(fs)
	if familyOf(fs) == volume.Ext4 {
		return tool, extArgs(fs, f, uuid), nil
	}
	output, err := run(tool, "-V")
	if err != nil {
		return "", nil, err
	}
	toolVersion, ok := parseVersion(output)
	if !ok {
		return "", nil, fmt.Errorf("%s -V names no version: %s", tool, oneLine(output))
	}
	if fs == volume.XFS {
		return tool, xfsArgs(f, uuid, toolVersion, h.minKernel, h.config.LegacyXFS), nil
	}
	return tool, btrfsArgs(uuid, toolVersion), nil
}

// dryRunMkfs makes mkfs check a user's format parameters without writing.
func dryRunMkfs(r StageRequest, tool string, args []string) error {
	if r.Format == (volume.Format{}) {
		return nil
	}
	dryRun := "-n"
	if r.Filesystem == volume.XFS {
		dryRun = "-N"
	}
	_, err := run(tool, append([]string{dryRun}, args...)...)
	if exitCode(err) > 0 {
		return badFormat(r, err)
	}
	return err
}

// checkFormat refuses what mkfs would accept: a figure that it turns into another, and blocks that a kernel cannot mount.
func (h *Host) checkFormat(r StageRequest) error {
	if err := r.Format.CheckValues(context.Background(), r.Filesystem); err != nil {
		return badFormat(r, err)
	}
	largeBlocks := r.Filesystem == volume.XFS && h.minKernel.atLeast(version{6, 12})
	if block, _ := strconv.Atoi(r.Format.BlockSize); block > os.Getpagesize() && !largeBlocks {
		return badFormat(r, fmt.Errorf("blockSize %d is more than this node's page of %d bytes, which takes XFS, and both its kernel and --oldest-kernel at 6.12 or later",
			block, os.Getpagesize()))
	}
	return nil
}

func badFormat(r StageRequest, cause error) error {
	return volume.Invalid.Errorf("%s cannot be formatted with its parameters: correct them in the StorageClass and make the claim again. %w", r.ID, cause)
}

// extArgs gives features that every supported kernel has.
func extArgs(fs volume.Filesystem, f volume.Format, uuid string) []string {
	features := "none,has_journal,ext_attr,resize_inode,dir_index,filetype,sparse_super,large_file"
	if fs == volume.Ext4 {
		features += ",extent,64bit,flex_bg,huge_file,dir_nlink,extra_isize,metadata_csum"
	}
	if f.BigAlloc {
		features += ",bigalloc"
	}
	if f.Encryption {
		features += ",encrypt"
	}
	args := []string{"-q", "-F", "-m", "0", "-E", "nodiscard", "-U", uuid, "-O", features}
	for _, o := range [][2]string{{"-b", f.BlockSize}, {"-I", f.InodeSize}, {"-i", f.BytesPerInode}, {"-N", f.NumberOfInodes}, {"-C", f.ClusterSize}} {
		if o[1] != "" {
			args = append(args, o[0], o[1])
		}
	}
	return args
}

func xfsArgs(f volume.Format, uuid string, tool, kernel version, legacy bool) []string {
	from := func(major, minor int) bool { return !legacy && kernel.atLeast(version{major, minor}) }
	args := []string{"-q", "-f", "-K", "-m", "uuid=" + uuid}
	for _, feature := range []struct {
		option string
		// known is the first mkfs.xfs that takes the option.
		known version
		on    bool
	}{
		{"-m crc", version{3, 2}, true},
		{"-m finobt", version{3, 2}, true},
		{"-i sparse", version{4, 2}, true},
		{"-m reflink", version{4, 9}, from(4, 16)},
		{"-m bigtime", version{5, 10}, from(5, 10)},
		{"-m inobtcount", version{5, 10}, from(5, 10)},
		{"-i nrext64", version{5, 19}, from(6, 5)},
		{"-m rmapbt", version{4, 8}, false},
		{"-i exchange", version{6, 10}, false},
		{"-n parent", version{6, 10}, false},
		{"-m metadir", version{6, 13}, false},
	} {
		if tool.atLeast(feature.known) {
			value := "=0"
			if feature.on {
				value = "=1"
			}
			args = append(args, strings.Fields(feature.option+value)...)
		}
	}
	if f.BlockSize != "" {
		args = append(args, "-b", "size="+f.BlockSize)
	}
	if f.InodeSize != "" {
		args = append(args, "-i", "size="+f.InodeSize)
	}
	return args
}

// btrfsArgs gives features that every supported kernel has.
func btrfsArgs(uuid string, tool version) []string {
	features := "extref,skinny-metadata,no-holes"
	if tool.atLeast(version{6, 3}) {
		features += ",^block-group-tree"
	}
	return []string{"-q", "-f", "-K", "-U", uuid, "--csum", "crc32c", "-O", features}
}
