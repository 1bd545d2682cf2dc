package ec2sim_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/testutil/testenv"
)

type diskWorld struct {
	world
	diskDir string
}

func newDiskWorld(t *testing.T) diskWorld {
	testenv.NeedRoot(t)
	dir := t.TempDir()
	return diskWorld{newWorld(t, ec2sim.Config{DiskDir: dir}), dir}
}

func (w diskWorld) instance() ec2sim.Instance {
	return w.AddInstance(ec2sim.Instance{DevDir: w.t.TempDir()})
}

func link(inst ec2sim.Instance, volume string) string {
	return filepath.Join(inst.DevDir, "disk/by-id/nvme-Amazon_Elastic_Block_Store_vol"+strings.TrimPrefix(volume, "vol-"))
}

func (w diskWorld) open(volume string, inst ec2sim.Instance, flags int) *os.File {
	ok(w.t, w.Attach(volume, inst.ID, "/dev/sdf"))
	device := must(os.OpenFile(link(inst, volume), os.O_RDWR|flags, 0))
	w.t.Cleanup(func() { device.Close() })
	return device
}

func read(device *os.File, offset int64, length int) string {
	data := make([]byte, length)
	must(device.ReadAt(data, offset))
	return string(data)
}

func eventually(t *testing.T, what string, met func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !met(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("still waiting until " + what)
		}
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func TestDisksCarryTheirData(t *testing.T) {
	const offset = 1 << 29
	w := newDiskWorld(t)
	id, first := w.AddVolume(ec2sim.Volume{}).ID, w.instance()
	device := w.open(id, first, 0)
	must(device.WriteAt([]byte("before"), offset))

	restore := gp3("restored")
	restore.SnapshotId, restore.Size = new(must(w.snapshot(id))), new(int32(3))
	must(device.WriteAt([]byte("after!"), offset))
	copied := must(w.ec2.CopyVolumes(t.Context(), &ec2.CopyVolumesInput{SourceVolumeId: &id})).Volumes[0]
	restored := w.open(must(w.create(restore)), w.instance(), 0)
	equal(t, read(restored, offset, 6), "before")
	equal(t, must(restored.Seek(0, io.SeekEnd)), 3<<30)
	equal(t, read(w.open(*copied.VolumeId, w.instance(), 0), offset, 6), "after!")

	equal(t, w.resize(id, 2), "")
	eventually(t, "the device has grown", func() bool { return must(device.Seek(0, io.SeekEnd)) == 2<<30 })
	ok(t, device.Close())
	equal(t, w.detach(id, first.ID, false), "")
	eventually(t, "the link has gone", func() bool { return !exists(link(first, id)) })
	equal(t, read(w.open(id, w.instance(), 0), offset, 6), "after!")
}

func TestAHeldDiskIsBusy(t *testing.T) {
	w := newDiskWorld(t)
	id, inst := w.AddVolume(ec2sim.Volume{}).ID, w.instance()
	holder := w.open(id, inst, os.O_EXCL)
	equal(t, w.detach(id, inst.ID, false), "")
	equal(t, w.shown(id), "in-use busy")
	ok(t, holder.Close())
	eventually(t, "the detach ends", func() bool { return w.shown(id) == "available" })
}

func TestAForcedDetachCutsTheHolderOff(t *testing.T) {
	w := newDiskWorld(t)
	id, inst := w.AddVolume(ec2sim.Volume{}).ID, w.instance()
	holder := w.open(id, inst, os.O_EXCL|os.O_SYNC)
	must(holder.WriteAt([]byte("kept"), 0))
	equal(t, w.detach(id, inst.ID, true), "")
	equal(t, w.shown(id), "available")
	must(holder.WriteAt([]byte("lost"), 0))
	equal(t, read(w.open(id, w.instance(), 0), 0, 4), "kept")
}

func TestEncryptedDisksReadAsNoise(t *testing.T) {
	w := newDiskWorld(t)
	w.Update(func(s *ec2sim.Settings) { s.EncryptedNoise, s.EncryptByDefault = true, true })
	device := must(os.Open(must(w.DiskFile(must(w.create(gp3("a")))))))
	defer device.Close()
	for _, offset := range []int64{0, 1 << 29, 1<<30 - 4096} {
		if zeros := strings.Count(read(device, offset, 4096), "\x00"); zeros > 100 {
			t.Errorf("%d zeros in the block at %d", zeros, offset)
		}
	}
}

func TestCloseReleasesAPartitionedDisk(t *testing.T) {
	testenv.NeedTools(t, "partx")
	w := newDiskWorld(t)
	id, inst := w.AddVolume(ec2sim.Volume{}).ID, w.instance()
	table := make([]byte, 512)
	table[450], table[510], table[511] = 0x83, 0x55, 0xaa
	binary.LittleEndian.PutUint32(table[454:], 2048)
	binary.LittleEndian.PutUint32(table[458:], 2048)
	ok(t, os.WriteFile(must(w.DiskFile(id)), table, 0o600))
	ok(t, w.Attach(id, inst.ID, "/dev/sdf"))
	equal(t, must(os.Readlink(link(inst, id))), "../../nvme1n1")

	loops := func() (mine []string) {
		for _, path := range must(filepath.Glob("/sys/block/loop*/loop/backing_file")) {
			if backing, _ := os.ReadFile(path); bytes.Contains(backing, []byte(w.diskDir)) {
				mine = append(mine, filepath.Dir(filepath.Dir(path)))
			}
		}
		return mine
	}
	equal(t, len(loops()), 1)
	equal(t, must(os.Readlink(link(inst, id)+"-part1")), "../../nvme1n1p1")
	equal(t, exists(filepath.Join(inst.DevDir, "nvme1n1p1")), true)

	ok(t, w.Close())
	eventually(t, "the loop device is free", func() bool { return len(loops()) == 0 })
	equal(t, len(must(os.ReadDir(w.diskDir)))+len(must(filepath.Glob(inst.DevDir+"/nvme*"))), 0)
}

func allocated(t *testing.T, path string) int64 {
	var stat unix.Stat_t
	ok(t, unix.Stat(path, &stat))
	return stat.Blocks * 512
}

func discard(device *os.File, offset, length uint64) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), unix.BLKDISCARD, uintptr(unsafe.Pointer(&[2]uint64{offset, length}))); errno != 0 {
		return errno
	}
	return nil
}

func TestOnlyAnAttachmentWithTrimDiscards(t *testing.T) {
	const mib = 1 << 20
	w := newDiskWorld(t)
	id, inst := w.AddVolume(ec2sim.Volume{}).ID, w.instance()
	device := w.open(id, inst, os.O_SYNC)
	must(device.WriteAt(bytes.Repeat([]byte("data"), mib), 0))
	w.UpdateVolume(id, func(v *ec2sim.Volume) { v.TrimOnAttach = true })
	contains(t, discard(device, mib, 3*mib), "not supported")
	ok(t, device.Close())
	ok(t, w.Detach(id, inst.ID))

	device = w.open(id, inst, 0)
	before := allocated(t, must(w.DiskFile(id)))
	ok(t, discard(device, mib, 3*mib))
	equal(t, before-allocated(t, must(w.DiskFile(id))), 3*mib)
	equal(t, read(device, mib-4, 8), "data\x00\x00\x00\x00")

	w.Update(func(s *ec2sim.Settings) { s.Quirks.TrimmedReadsNoise = true })
	ok(t, device.Close())
	ok(t, w.Detach(id, inst.ID))
	file := must(os.Open(must(w.DiskFile(id))))
	defer file.Close()
	equal(t, read(file, mib-4, 4), "data")
	equal(t, strings.Count(read(file, mib, 4096), "\x00") < 100, true)
}

func TestOnlyTheActiveZoneWrites(t *testing.T) {
	w := newDiskWorld(t)
	id := w.AddVolume(ec2sim.Volume{StandbyZone: zoneB}).ID
	first := w.open(id, w.instance(), os.O_SYNC)
	second := w.open(id, w.AddInstance(ec2sim.Instance{Zone: zoneB, DevDir: t.TempDir()}), os.O_SYNC)
	writes := func(device *os.File, text string) bool {
		_, err := device.WriteAt([]byte(text), 0)
		return err == nil
	}
	equal(t, []bool{writes(first, "first"), writes(second, "early")}, []bool{true, false})
	ok(t, w.FailOver(id))
	equal(t, w.Volume(id).Zone, zoneB)
	equal(t, writes(first, "stale"), false)
	equal(t, read(second, 0, 5), "first")
	equal(t, writes(second, "later"), true)
	w.UpdateVolume(id, func(v *ec2sim.Volume) { v.Impaired = true })
	equal(t, writes(second, "never"), false)
}

// The disks are on a tmpfs, as in the test cluster. That takes a stray write at any offset.
func TestAFenceLosesNoAcknowledgedWrite(t *testing.T) {
	testenv.NeedRoot(t)
	dir := must(os.MkdirTemp("/dev/shm", "disks"))
	t.Cleanup(func() { os.RemoveAll(dir) })
	w := diskWorld{newWorld(t, ec2sim.Config{DiskDir: dir}), dir}
	id := w.AddVolume(ec2sim.Volume{}).ID
	device, block := w.open(id, w.instance(), unix.O_DIRECT), must(unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	var acknowledged atomic.Uint64
	for range 10 {
		before := acknowledged.Load()
		var writer sync.WaitGroup
		writer.Go(func() {
			for t.Context().Err() == nil {
				binary.LittleEndian.PutUint64(block, acknowledged.Load()+1)
				if _, err := device.WriteAt(block, 0); err != nil {
					return
				}
				acknowledged.Add(1)
			}
		})
		eventually(t, "a write is acknowledged", func() bool { return acknowledged.Load() > before })
		w.UpdateVolume(id, func(v *ec2sim.Volume) { v.Impaired = true })
		writer.Wait()
		w.UpdateVolume(id, func(v *ec2sim.Volume) { v.Impaired = false })
		must(device.ReadAt(block, 0))
		equal(t, binary.LittleEndian.Uint64(block), acknowledged.Load())
	}
}

// A writer puts each number on one disk and then on the other, at an offset that was a hole. A snapshot must hold an
// unbroken run of them, and the second disk can be at most one behind.
func TestSnapshotsOfBusyDisksAreCrashConsistent(t *testing.T) {
	const stride, most = 128 << 10, 8000
	w := newDiskWorld(t)
	w.Update(func(s *ec2sim.Settings) { s.SnapshotInterval = 0 })
	inst := w.instance()
	volumes := []string{w.AddVolume(ec2sim.Volume{}).ID, w.AddVolume(ec2sim.Volume{}).ID}
	var devices []*os.File
	for i, id := range volumes {
		ok(t, w.Attach(id, inst.ID, "/dev/sd"+string(rune('f'+i))))
		devices = append(devices, must(os.OpenFile(link(inst, id), os.O_RDWR|unix.O_DIRECT, 0)))
		defer devices[i].Close()
	}
	var written atomic.Int64
	var writer sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer writer.Wait()
	defer stop()
	writer.Go(func() {
		block := must(unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
		for block[0] = 1; ctx.Err() == nil && written.Load() < most; written.Add(1) {
			for _, device := range devices {
				must(device.WriteAt(block, written.Load()*stride))
			}
			time.Sleep(100 * time.Microsecond)
		}
	})
	for range 4 {
		eventually(t, "there is data", func() bool { return written.Load() > 0 })
		acknowledged := written.Load()
		counts := map[string]int64{}
		for _, snap := range must(w.snapshotGroup(inst.ID)) {
			restored := w.AddVolume(ec2sim.Volume{SnapshotID: *snap.SnapshotId}).ID
			file := must(os.Open(must(w.DiskFile(restored))))
			for read(file, counts[*snap.VolumeId]*stride, 1) == "\x01" {
				counts[*snap.VolumeId]++
			}
			if next, err := file.Seek(counts[*snap.VolumeId]*stride, unix.SEEK_DATA); err == nil {
				t.Fatalf("a snapshot lacks write %d, and has write %d", counts[*snap.VolumeId], next/stride)
			}
			ok(t, file.Close())
		}
		if first, second := counts[volumes[0]], counts[volumes[1]]; second < acknowledged || first < second || first > second+1 {
			t.Fatalf("after %d writes to both disks, the snapshots have %d and %d", acknowledged, first, second)
		}
	}
}
