//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

func TestEveryCallCanBeRepeatedAtOnceAndAfterARestart(t *testing.T) {
	forEach(t, append(slices.Clone(filesystems), ""), func(t *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, smallDisk)
		m.restart(longDeviceWait)
		repeat := func(call func() error) {
			t.Helper()
			errs := make([]error, 3)
			var group sync.WaitGroup
			for i := range errs {
				group.Go(func() { errs[i] = call() })
			}
			group.Wait()
			m.restart()
			m.must(errors.Join(append(errs, call())...))
		}
		repeat(func() error { return d.stage() })
		repeat(func() error { return d.publish("a") })
		table, _ := readMounts()
		if n := len(slices.DeleteFunc(table, func(p mountPoint) bool { return p.path != d.target("a") })); n != 1 {
			t.Fatalf("the target is mounted %d times", n)
		}
		file := d.target("a")
		if fs != "" {
			file += "/data"
		}
		m.must(os.WriteFile(file, []byte(precious), 0o600))
		repeat(func() error { return d.unpublish("a") })
		m.wantGone(d.target("a"))
		repeat(d.unstage)
		m.wantGone(d.staging())
		d.wantNothingLeft()
	})
}

func TestTheStateDirectoryCanBeRemovedAtAnyTime(t *testing.T) {
	forEach(t, []volume.Filesystem{volume.Ext4, ""}, func(_ *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, smallDisk)
		for _, step := range []func() error{
			func() error { return d.stage() }, func() error { return d.stage() }, func() error { return d.publish("a", options("noexec")) },
			func() error { return d.unpublish("a") }, d.unstage,
		} {
			m.must(os.RemoveAll(filepath.Dir(m.state.formats)))
			m.must(step())
		}
	})
}

func TestAStateDirectoryThatTakesNoWritesStopsOnlyFormats(t *testing.T) {
	for title, script := range map[string]string{
		"read-only":           "mount --bind -o ro $state $state",
		"read-only and empty": "mount -t tmpfs -o ro tmpfs $state",
		"full":                "mount -t tmpfs -o nr_inodes=1 tmpfs $state",
	} {
		t.Run(title, func(t *testing.T) {
			m := newMachine(t)
			d, block, blank := m.newDisk(volume.Ext4, smallDisk).withData(), m.newDisk("", smallDisk), m.newDisk(volume.Ext4, smallDisk)
			m.run("sh", "-c", "state="+m.config.StateDir+"; "+script)
			m.restart()

			block.use("a")
			d.use("a").wantData(d.target("a"))
			m.must(d.publish("b", readOnlyTarget))
			if err := os.WriteFile(d.target("b")+"/data", nil, 0o600); !errors.Is(err, unix.EROFS) {
				t.Fatalf("a write to the read-only target gave %v", err)
			}
			m.wantGone(scratchBeside(d.target("b")))
			m.must(errors.Join(d.unpublish("a"), d.unpublish("b"), d.unstage(), block.unpublish("a"), block.unstage()))

			m.wantError(blank.untouchedBy(func() error { return blank.stage() }), volume.Unavailable, "", "--state-dir")
			m.run("umount", m.config.StateDir)
			blank.use()
		})
	}
}

func (m *machine) wantMatches(text string, patterns ...string) {
	m.t.Helper()
	for _, pattern := range patterns {
		absent, negated := strings.CutPrefix(pattern, "!")
		if regexp.MustCompile(absent).MatchString(text) == negated {
			m.t.Fatalf("want %q in:\n%s", pattern, text)
		}
	}
}

func TestFormatsHaveThePinnedFeaturesAndTheParameters(t *testing.T) {
	oldest := func(kernel string) func(*Config) { return func(c *Config) { c.OldestKernel = kernel } }
	for title, c := range map[string]struct {
		fs     volume.Filesystem
		format volume.Format
		config func(*Config)
		want   []string
	}{
		"ext4": {volume.Ext4, volume.Format{}, oldest(""), saying(`Reserved block count: +0\n`, `Filesystem features: +has_journal ext_attr resize_inode `+
			`dir_index filetype extent 64bit flex_bg sparse_super large_file huge_file dir_nlink extra_isize metadata_csum\n`)},
		"ext3": {volume.Ext3, volume.Format{NumberOfInodes: "2048"}, oldest(""), saying(`Reserved block count: +0\n`, "!extent", `Inode count: +2048\n`)},
		"ext4 with sizes": {volume.Ext4, volume.Format{BlockSize: "2048", InodeSize: "512", BytesPerInode: "65536"}, oldest(""),
			saying(`Block size: +2048`, `Inode size:\s+512`, `Inode count: +16384`)},
		"ext4 with bigalloc": {volume.Ext4, volume.Format{BigAlloc: true, ClusterSize: "16384", Encryption: true}, oldest(""),
			saying("bigalloc", "encrypt", `Cluster size: +16384`)},
		"xfs":            {volume.XFS, volume.Format{}, oldest(""), saying("reflink=1", "bigtime=1", "inobtcount=1", "rmapbt=0", "!nrext64=1")},
		"xfs with sizes": {volume.XFS, volume.Format{BlockSize: "2k", InodeSize: "1024"}, oldest(""), saying("isize=1024", "bsize=2048")},
		"xfs for 5.4":    {volume.XFS, volume.Format{}, oldest(" v5.4.0 "), saying("reflink=1", "bigtime=0", "inobtcount=0")},
		"xfs for 4.14":   {volume.XFS, volume.Format{}, oldest("4.14"), saying("reflink=0", "bigtime=0")},
		"legacy xfs":     {volume.XFS, volume.Format{}, func(c *Config) { c.LegacyXFS = true }, saying("reflink=0", "bigtime=0", "inobtcount=0")},
		"btrfs":          {volume.Btrfs, volume.Format{}, oldest(""), saying("NO_HOLES", "crc32c", "!BLOCK_GROUP_TREE")},
	} {
		t.Run(title, func(t *testing.T) {
			m := newMachine(t, c.config)
			// A newer e2fsprogs has such defaults.
			m.write(m.path("mke2fs.conf"), "[defaults]\nbase_features = fast_commit\n[fs_types]\next3 = {\n}\next4 = {\nfeatures = metadata_csum_seed,inline_data\n}\n")
			t.Setenv("MKE2FS_CONFIG", m.path("mke2fs.conf"))
			d := m.newDisk(c.fs, gib).withData(func(r *PublishRequest) { r.Format = c.format })
			m.wantMatches(m.run(append(map[volume.Filesystem][]string{
				volume.Ext4: {"dumpe2fs", "-h"}, volume.XFS: {"xfs_db", "-r", "-c", "info"}, volume.Btrfs: {"btrfs", "inspect-internal", "dump-super"},
			}[familyOf(c.fs)], d.path)...), c.want...)
		})
	}
}

func TestTheLargestVolumeCanBeFormatted(t *testing.T) {
	m := newMachine(t)
	m.run(slices.Concat([]string{"mkfs.ext4", "-n"}, extArgs(volume.Ext4, volume.Format{}, newUUID()), []string{m.newDisk(volume.Ext4, 64<<40).path})...)
}

func TestNewerToolsUseOnlyFeaturesOfTheOldestKernel(t *testing.T) {
	m := &machine{t: t}
	xfs := func(tool, kernel version) string {
		return strings.Join(xfsArgs(volume.Format{}, "u", tool, kernel, false), " ")
	}
	m.wantMatches(xfs(version{6, 18}, version{5, 10}), "nrext64=0", "exchange=0", "parent=0", "metadir=0")
	m.wantMatches(xfs(version{6, 18}, version{6, 12}), "nrext64=1")
	m.wantMatches(xfs(version{5, 0}, version{5, 10}), "!bigtime", "!nrext64")
	m.wantMatches(strings.Join(btrfsArgs("u", version{6, 19}), " "), `\^block-group-tree`)
	if kernel, err := minKernel("99.1"); err != nil || kernel.major == 99 {
		t.Errorf("the oldest kernel is %v (%v), want the running kernel", kernel, err)
	}
	for _, bad := range []string{"5", "latest", "3.10", "5,10"} {
		if _, err := minKernel(bad); err == nil {
			t.Errorf("%q was taken for a kernel", bad)
		}
	}
}

func TestBadFormatParametersWriteNothing(t *testing.T) {
	m := newMachine(t)
	d := m.newDisk(volume.Ext4, smallDisk)
	for _, fs := range []volume.Filesystem{volume.Ext4, volume.XFS} {
		err := d.untouchedBy(func() error { return d.stage(as(fs), func(r *PublishRequest) { r.Format.InodeSize = "3" }) })
		m.wantError(err, volume.Invalid, "", "StorageClass", "mkfs."+string(fs))
	}
	m.wantError(d.stage(as(volume.Btrfs), func(r *PublishRequest) { r.Format.BlockSize = "4k" }), volume.Invalid, "", "blockSize")
	d.use()
}

func TestWhatMkfsWouldMisreadOrNoKernelMountIsNotFormatted(t *testing.T) {
	m := newMachine(t)
	d := m.newDisk(volume.Ext4, smallDisk)
	with := func(f volume.Format) change { return func(r *PublishRequest) { r.Format = f } }
	refused := func(phrase string, changes ...change) {
		t.Helper()
		m.wantError(d.untouchedBy(func() error { return d.stage(changes...) }), volume.Invalid, "", "StorageClass", phrase)
	}
	refused("blockSize", with(volume.Format{BlockSize: "3000"}))
	refused("bytesPerInode", with(volume.Format{BytesPerInode: "4294971392"}))
	if os.Getpagesize() < 64<<10 {
		refused("--oldest-kernel", with(volume.Format{BlockSize: "65536"}))
		refused("--oldest-kernel", with(volume.Format{BlockSize: "65536"}), as(volume.XFS))
	}
	// A volume that has its filesystem mounts whatever they say.
	m.must(d.withData().stage(with(volume.Format{BlockSize: "3000"})))
}

func TestNeverDestroyData_ADiskInUseIsNotFormatted(t *testing.T) {
	m := newMachine(t)
	d := m.newDisk(volume.Ext4, smallDisk)
	claim, err := os.OpenFile(d.path, os.O_RDONLY|os.O_EXCL, 0)
	m.must(err)
	defer claim.Close()
	m.wantError(d.untouchedBy(func() error { return d.stage() }), volume.Blocked, volume.VolumeBusy, "cannot be formatted")
}

func TestADirtyJournalIsReplayedByMounting(t *testing.T) {
	forEach(t, []volume.Filesystem{volume.Ext4, volume.Ext3, volume.XFS}, func(_ *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, smallDisk).use()
		m.write(d.staging()+"/data", precious)
		m.must(syncPath(d.staging() + "/data"))
		m.shutDown(d.staging())
		crashed := d.snapshot()
		for _, tool := range []string{"e2fsck", "xfs_repair"} {
			m.wrap(tool, "touch "+m.path("repaired"))
		}
		crashed.use().wantData(crashed.staging())
		m.wantGone(m.path("repaired"))
	})
}

func TestRecordedErrorsGetTheSafeCheck(t *testing.T) {
	m := newMachine(t)
	d := m.newDisk(volume.Ext4, smallDisk).withData()
	m.run("debugfs", "-w", "-R", "set_inode_field data links_count 5", d.path)
	m.run("debugfs", "-w", "-R", "ssv state 3", d.path)

	m.must(d.untouchedBy(func() error { return d.stage(readOnlyStage) }))
	m.must(d.unstage())

	d.use().wantData(d.staging())
	m.must(d.unstage())
	d.wantSound()
}

func TestNeverDestroyData_NoRiskyRepairRunsUnasked(t *testing.T) {
	t.Run("ext4", func(t *testing.T) {
		m := newMachine(t)
		d := m.newDisk(volume.Ext4, smallDisk).withData()
		m.run("debugfs", "-w", "-R", "clri <2>", d.path)
		m.run("debugfs", "-w", "-R", "ssv state 3", d.path)
		// The check notes in the superblock that it gave up. Nothing else may change.
		superblock := d.readAt(extOffset, 1024)
		m.wantError(d.untouchedBy(func() error {
			defer d.writeAt(extOffset, superblock)
			return d.stage()
		}), volume.Blocked, volume.DiskRefused, "e2fsck -f DEVICE")
	})
	t.Run("xfs", func(t *testing.T) {
		m := newMachine(t)
		d := m.newDisk(volume.XFS, smallDisk).withData()
		d.writeAt(200, []byte("breaks the checksum"))
		d.wantRefused(saying("would not mount", "xfs_repair DEVICE"))
		d.wantRefused(saying("would not mount", "xfs_repair DEVICE"), options("noatime", "discard", "nofail", "x-systemd.automount", "logbufs=8"))
	})
}

func TestAReadOnlyStageNeitherFormatsNorGrows(t *testing.T) {
	forEach(t, filesystems, func(t *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, smallDisk)
		d.wantRefused(saying("never formatted"), readOnlyStage)
		d.wantRefused(saying("never formatted"), options("noatime, RO "))
		d.withData().resize(gib)

		m.must(d.stage(readOnlyStage))
		m.must(d.publish("a", readOnlyStage))
		d.wantData(d.target("a"))
		if size := d.usage(d.staging()).TotalBytes; size > smallDisk {
			t.Fatalf("it grew to %d bytes", size)
		}
		m.wantError(d.untouchedBy(func() error { return d.expand(d.target("a"), gib) }), volume.Blocked, volume.GrowthImpossible, "read-only")
		m.wantError(d.stage(), volume.Exists, "")
		m.wantError(d.publish("b"), volume.Blocked, "", "staged read-only")
	})
}

func TestAWriteProtectedDiskIsNotQuietlyMountedReadOnly(t *testing.T) {
	m := newMachine(t)
	d := m.newDisk(volume.Ext4, smallDisk).withData()
	m.must(unix.IoctlSetPointerInt(int(d.loop.Fd()), unix.BLKROSET, 1))
	defer func() { m.must(unix.IoctlSetPointerInt(int(d.loop.Fd()), unix.BLKROSET, 0)) }()
	d.wantRefused(saying("would not mount"))
}

func TestACopyMountsBesideItsSource(t *testing.T) {
	forEach(t, filesystems, func(_ *testing.T, m *machine, fs volume.Filesystem) {
		source := m.newDisk(fs, smallDisk).withData()
		clone := source.snapshot()
		source.use("a")
		if fs == volume.Btrfs && attribute("/sys/fs/btrfs/features/temp_fsid") == "" {
			clone.wantRefused(saying("before Linux 6.7"), copiedFrom)
			return
		}
		clone.use("b").wantData(clone.target("b"))
		m.write(clone.target("b")+"/data", "changed in the copy")
		source.wantData(source.target("a"))
		m.must(errors.Join(clone.unpublish("b"), clone.unstage()))
	})
}

func TestMountOptions(t *testing.T) {
	m := newMachine(t)
	d := m.newDisk(volume.Ext4, smallDisk).withData()
	for _, bad := range []string{"bind", "noatime,Loop", "offset=4096", `context="a,b`, strings.Repeat("x", 5000)} {
		m.wantError(d.untouchedBy(func() error { return d.stage(options(bad)) }), volume.Invalid, volume.InvalidMountOption)
	}
	err := d.untouchedBy(func() error { return d.stage(options("password=hunter2")) })
	m.wantError(err, volume.Invalid, volume.InvalidMountOption, `"password"`)
	m.wantMatches(err.Error(), "!hunter2")

	typed := options(" NoAtime ", "", "nodev,commit = 17")
	m.must(d.stage(typed))
	m.must(d.publish("a", typed))
	target, _ := m.mountAt(d.target("a"))
	m.wantMatches(fmt.Sprint(target.options, target.superOptions), "noatime", "nodev", "commit=17")
	m.wantError(d.stage(as(volume.XFS)), volume.Exists, "", "as ext4")
}

// No SELinux policy is loaded here, so mount(8) drops the option: the test follows it that far.
func TestAnSELinuxContextSurvivesEveryCall(t *testing.T) {
	const label = `context="system_u:object_r:container_file_t:s0:c12,ro,C34"`
	m := newMachine(t)
	d := m.newDisk(volume.XFS, smallDisk)
	m.wrap("mount", fmt.Sprintf(`echo "$@" >>%s; exec $real -t xfs %s %s`, m.path("calls"), d.path, d.staging()))
	for range 2 {
		m.must(d.stage(options("noatime", label)))
		m.must(d.publish("a", options("noatime", label)))
		m.must(d.publish("b", options("noatime", label), readOnlyTarget))
	}
	m.write(d.target("a")+"/data", precious)
	if calls := attribute(m.path("calls")); strings.Count(calls, " -o noatime,"+label+",nouuid ") != 1 {
		t.Fatalf("mount was called with: %s", calls)
	}
	table, err := parseMounts([]byte(`1 0 259:1 / /a\040b rw,relatime - xfs /dev/nvme1n1 rw,` + label + ",nouuid\n"))
	if mount, ok := table.at("/a b"); err != nil || !ok || !slices.Equal(mount.superOptions, []string{"rw", label, "nouuid"}) {
		t.Fatalf("the mount table reads as %+v (%v)", table, err)
	}
}

// gate makes a tool wait, for the given disks, until the test opens it. arrived counts the calls that came to it.
func (m *machine) gate(tool string, disks ...*disk) (arrived func() int, open func()) {
	var patterns []string
	for _, d := range disks {
		patterns = append(patterns, "*"+d.path+"*")
	}
	m.wrap(tool, fmt.Sprintf(`case "$*" in %s) touch %[2]s/$$; until [ -e %[2]s.open ] || [ ! -d %[2]s ]; do sleep 0.02; done;; esac; exec $real "$@"`,
		strings.Join(patterns, "|"), m.path("gate")))
	m.must(os.Mkdir(m.path("gate"), 0o755))
	return func() int { return len(entries(m.path("gate"))) }, func() { m.write(m.path("gate.open"), "") }
}

func TestOneHungMountBlocksNoOtherVolume(t *testing.T) {
	m := newMachine(t, func(c *Config) { c.MaxFormats = 1 })
	hung, other := m.newDisk(volume.Ext4, smallDisk), m.newDisk(volume.Ext4, smallDisk)
	arrived, open := m.gate("mount", hung)
	staged := make(chan error, 1)
	go func() { staged <- hung.stage() }()
	m.eventually("the mount hangs", func() bool { return arrived() == 1 })

	other.withData().use("a").wantData(other.target("a"))
	if volumes, err := m.Volumes(t.Context()); err != nil || len(volumes) != 1 {
		t.Fatalf("listed %v (%v)", volumes, err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if err := m.Unstage(ctx, hung.id, hung.staging()); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("an unstage overtook the stage: %v", err)
	}
	open()
	m.must(<-staged)
}

func TestFormatsAndChecksAreCapped(t *testing.T) {
	m := newMachine(t)
	formatted, faulty := m.newDisk(volume.Ext4, smallDisk).withData(), m.newDisk(volume.Ext4, smallDisk).withData()
	m.run("debugfs", "-w", "-R", "ssv state 3", faulty.path)
	blank := []*disk{m.newDisk(volume.Ext4, smallDisk), m.newDisk(volume.Ext4, smallDisk), m.newDisk(volume.Ext4, smallDisk)}
	arrived, open := m.gate("mkfs.ext4", blank...)
	staged := make(chan error, len(blank))
	// A format goes on when its caller leaves, so that a slow one is not begun again by every retry.
	left, leave := context.WithCancel(t.Context())
	for _, d := range blank[:DefaultMaxFormats] {
		go func() { staged <- m.Stage(left, d.request("").StageRequest) }()
	}
	m.eventually("the formats run", func() bool { return arrived() == DefaultMaxFormats })
	leave()

	formatted.use()
	for _, d := range []*disk{blank[2], faulty} {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		if err := d.untouchedBy(func() error { return m.Stage(ctx, d.request("").StageRequest) }); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("it did not wait for its turn: %v", err)
		}
		cancel()
	}
	open()
	for range DefaultMaxFormats {
		if err := <-staged; !errors.Is(err, context.Canceled) {
			t.Fatalf("a stage went on to mount for a caller that had left: %v", err)
		}
	}
	for _, d := range blank {
		d.use()
	}
	if arrived() != len(blank) {
		t.Fatalf("%d formats for %d disks", arrived(), len(blank))
	}
}

func TestPathsAreFollowedAsTheKernelSpellsThem(t *testing.T) {
	m := newMachine(t)
	m.must(os.Mkdir(m.path("the real kubelet"), 0o755))
	m.must(os.Symlink(m.path("the real kubelet"), m.path("kubelet")))
	d := m.newDisk(volume.Ext4, smallDisk).use("a").use("a")
	d.usage(d.target("a") + "/")

	m.must(os.MkdirAll(filepath.Dir(d.target("b")), 0o755))
	m.must(os.Symlink(m.path("state"), d.target("b")))
	m.wantError(d.publish("b"), volume.Blocked, "", "cannot be mounted on")
	m.must(errors.Join(d.unpublish("a"), d.unstage()))
}
