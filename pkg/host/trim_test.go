//go:build linux

package host

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

func (d *disk) listed() Disk {
	d.m.t.Helper()
	all, err := d.m.Disks()
	d.m.must(err)
	for _, found := range all {
		if found.Handle == d.id {
			return found
		}
	}
	return Disk{}
}

// trimPiece tries again as a caller must: within one tick of the clock, a filesystem looks frozen.
func (d *disk) trimPiece(offset int64) (next int64, err error) {
	d.m.eventually("the filesystem is not frozen", func() bool {
		next, err = d.m.Trim(d.m.t.Context(), d.id, d.staging(), offset)
		return !errors.Is(err, ErrFrozen)
	})
	return next, err
}

func (d *disk) trim() (pieces int) {
	d.m.t.Helper()
	for offset := int64(0); pieces == 0 || offset != 0; pieces++ {
		var err error
		offset, err = d.trimPiece(offset)
		d.m.must(err)
	}
	return pieces
}

// stored is the size of the backing file, without its holes.
func (d *disk) stored() int64 {
	var stat unix.Stat_t
	d.m.must(unix.Stat(d.image, &stat))
	return stat.Blocks * sectorBytes
}

const garbageBytes = 32 * mib

// withGarbage leaves a staged filesystem with its data, and with the blocks of a deleted file.
func (d *disk) withGarbage(changes ...change) *disk {
	m := d.m
	m.must(d.stage(changes...))
	m.write(filepath.Join(d.staging(), "data"), precious)
	m.write(filepath.Join(d.staging(), "garbage"), strings.Repeat("x", garbageBytes))
	m.run("sync", "-f", d.staging())
	m.must(os.Remove(filepath.Join(d.staging(), "garbage")))
	// XFS frees a deleted file in the background, but before an unmount ends.
	m.must(d.unstage())
	m.must(d.stage(changes...))
	return d
}

func TestATrimShrinksTheDiskAndKeepsTheData(t *testing.T) {
	forEach(t, filesystems, func(t *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, gib).withGarbage(options("noatime", "nodiratime"))
		m.must(d.publish("a"))
		d.resize(2 * gib) // The filesystem has yet to follow.
		before, listed := d.stored(), d.listed()
		if listed.TrimPath != d.staging() {
			t.Fatalf("listed as %+v", listed)
		}
		pieces := d.trim()
		freed, counted := before-d.stored(), d.listed().Activity.Discards.Bytes-listed.Activity.Discards.Bytes
		if pieces < 4 || freed < garbageBytes*9/10 || counted < uint64(freed) {
			t.Errorf("%d pieces freed %d bytes, and the kernel counted %d", pieces, freed, counted)
		}
		m.must(errors.Join(d.unpublish("a"), d.unstage()))
		d.use().wantData(d.staging())
	})
}

func TestWhatIsNeverTrimmed(t *testing.T) {
	for title, mount := range map[string]func(*machine, *disk){
		"read-only":                 func(m *machine, d *disk) { m.must(d.stage(readOnlyStage)) },
		"read-only in its only pod": func(m *machine, d *disk) { m.must(d.use().publish("a", readOnlyTarget)) },
		"in no pod yet":             func(_ *machine, d *disk) { d.use() },
		"turned read-only": func(m *machine, d *disk) {
			m.must(unix.Mount("", d.use("a").staging(), "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		},
		"raw block": func(m *machine, d *disk) { m.must(errors.Join(d.stage(as("")), d.publish("a", as("")))) },
		"the other driver's": func(m *machine, d *disk) {
			m.restart(asTrial)
			m.peerStages(d)
		},
		"known only by the prefix": func(m *machine, d *disk) {
			m.restart(func(c *Config) { c.MountPointPrefix = m.path("kubelet") })
			m.must(os.MkdirAll(d.staging(), 0o755))
			m.run("mount", d.path, d.staging())
		},
		"a disk without TRIM": func(m *machine, d *disk) {
			m.withSysfs()
			d.list("nvme1n1", "queue/discard_max_bytes", "0\n")
			d.use("a")
		},
	} {
		t.Run(title, func(t *testing.T) {
			m := newMachine(t)
			d := m.newDisk(volume.Ext4, tinyDisk).withData()
			mount(m, d)
			if listed := d.listed(); listed.TrimPath != "" {
				t.Errorf("listed as %+v", listed)
			}
			for _, path := range []string{d.staging(), d.target("a")} {
				_, err := m.Trim(t.Context(), d.id, path, 0)
				m.wantError(err, volume.NotFound, "")
			}
		})
	}
}

func TestAFrozenFilesystemIsNeitherTrimmedNorWaitedFor(t *testing.T) {
	forEach(t, filesystems, func(t *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, smallDisk).withGarbage()
		m.must(d.publish("a"))
		d.freeze(d.staging())
		if err := d.untouchedBy(func() error {
			_, err := m.Trim(t.Context(), d.id, d.staging(), 0)
			return err
		}); !errors.Is(err, ErrFrozen) {
			t.Fatalf("got %v", err)
		}
		m.wantFrozen(d.staging(), true)
		m.must(withFile(d.staging(), os.O_RDONLY, func(fd int) error { return unix.IoctlSetInt(fd, thawRequest, 0) }))
		d.trim()
	})
}

func TestAnUnstageDoesNotWaitForATrim(t *testing.T) {
	forEach(t, []volume.Filesystem{volume.Ext4, volume.XFS}, func(t *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, 4*gib).use("a")
		begun, ended := make(chan struct{}, 1), make(chan error)
		go func() {
			// This trim starts over at its end, so only the unstage can stop it.
			for offset := int64(0); ; {
				next, err := m.Trim(t.Context(), d.id, d.staging(), offset)
				if err != nil && !errors.Is(err, ErrFrozen) {
					ended <- err
					return
				}
				if offset = next; err == nil && len(begun) == 0 {
					begun <- struct{}{}
				}
			}
		}()
		<-begun
		m.must(errors.Join(d.unpublish("a"), d.unstage()))
		m.wantError(<-ended, volume.NotFound, "")
	})
}

// fillHoles makes each trimmed block that the blank check looks at read as something else than zeros.
func (d *disk) fillHoles(content func(offset int64) []byte) {
	image, err := os.Open(d.image)
	d.m.must(err)
	defer image.Close()
	d.m.must(d.loop.Sync())
	for _, w := range windows(d.size()) {
		for offset := w.offset; offset < w.offset+int64(w.length); offset += pageBytes {
			if hole, _ := image.Seek(offset, unix.SEEK_HOLE); hole == offset {
				d.writeAt(offset, content(offset))
			}
		}
	}
}

// The sizes are such that no usual place has a superblock of XFS. Before the trim, deleted files would have shown earlier use.
func TestNeverDestroyData_ATrimmedFilesystemWithADamagedSuperblock(t *testing.T) {
	for readsAs, content := range map[string]func(int64) []byte{
		"zeros":    func(int64) []byte { return make([]byte, pageBytes) },
		"ones":     func(int64) []byte { return bytes.Repeat([]byte{0xFF}, pageBytes) },
		"noise":    func(offset int64) []byte { return noise(uint64(offset), pageBytes) },
		"old data": func(int64) []byte { return bytes.Repeat([]byte("row "), pageBytes/4) },
	} {
		for fs, mkfs := range map[volume.Filesystem]string{volume.Ext4: "mkfs.ext4 -q -J size=4 -T largefile4 -E nodiscard", volume.XFS: "mkfs.xfs -q -d agcount=4 -l size=64m"} {
			t.Run(fmt.Sprint(fs, " reads ", readsAs), func(t *testing.T) {
				m := newMachine(t)
				size := map[volume.Filesystem]int64{volume.Ext4: 3 * gib, volume.XFS: 67 * gib}[fs]
				d := m.newDisk(fs, size)
				m.run(append(strings.Fields(mkfs), d.path)...)
				d.withGarbage()
				// One call stands for all the pieces.
				m.run("fstrim", d.staging())
				m.must(d.unstage())
				d.resize(size + 24*gib)
				d.fillHoles(content)
				for _, damaged := range []int64{pageBytes, 5 * mib} {
					for _, with := range []func(int64) []byte{func(int64) []byte { return make([]byte, pageBytes) }, content} {
						d.writeAt(0, bytes.Repeat(with(0), int(damaged/pageBytes)))
						_, err := d.probe()
						m.wantError(err, volume.Blocked, volume.DiskRefused)
					}
				}
			})
		}
	}
}
