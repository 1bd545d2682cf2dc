//go:build linux

package guest

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
	"github.com/cleat/cleat/tests/internal/rig"
)

// shortDeadline gives a call a short deadline. The plugin answers just before it, if it can.
func (m *machine) shortDeadline(call func(context.Context, *rig.Node) error) (err error) {
	for timeout := time.Second; ; timeout *= 2 {
		ctx, cancel := context.WithTimeout(m.t.Context(), timeout)
		err = call(ctx, m.node)
		if cancel(); status.Code(err) != codes.DeadlineExceeded {
			return err
		}
	}
}

// sectorsWritten is the kernel's count of writes and discards.
func sectorsWritten(name string) string {
	fields := strings.Fields(read("/sys/block/" + name + "/stat"))
	return fields[6] + "+" + fields[13]
}

func TestNeverDestroyData_DisksAreFoundBySerialThoughNamesAreReused(t *testing.T) {
	m := start(t, longDeviceWait)
	first, second := m.newDisk("ext4"), m.newDisk("ext4")
	second.ID = "vol-0123abcd" // An old, short id is padded with spaces.

	m.must(first.plug().mount())
	name := first.write().name()
	m.must(first.unmount())
	first.unplug()

	if got := second.plug().name(); got != name {
		t.Fatalf("the second disk is %s, so the name %s was not reused and this shows nothing", got, name)
	}
	m.must(os.MkdirAll("/dev/disk/by-id", 0o755))
	m.must(os.Symlink("../../"+name, "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_"+first.serial()))
	defer os.RemoveAll("/dev/disk")
	m.wantError(m.shortDeadline(first.Stage), codes.Unavailable, second.ID)
	if written := sectorsWritten(name); written != "0+0" {
		t.Fatalf("%s sectors of the other volume were written", written)
	}

	m.must(first.plug().mount())
	m.must(second.mount())
	second.write().wantData()
	first.wantData()
	m.must(first.unmount())
	m.must(second.unmount())
}

func TestUnmountedMeansUnmounted_ADiskPulledFromUnderAPod(t *testing.T) {
	m := start(t, longDeviceWait)
	volumes := []*disk{m.newDisk("ext4").plug(), m.newDisk("xfs").plug()}
	for _, d := range volumes {
		m.must(d.mount())
		m.set(d.write().file()+".unsynced", "lost")
		d.unplug()
		_, err := d.Size(t.Context(), m.node)
		m.wantError(err, codes.FailedPrecondition, "DeadMount")
	}

	m.node.Kill()
	m.must(m.node.Run(t.Context()))
	for _, d := range volumes {
		m.eventually("the metric says that the pod must restart", func() bool {
			_, metrics := m.node.Get(t.Context(), "/metrics")
			return strings.Contains(metrics, fmt.Sprintf("cleat_dead_mount{volume_id=%q} 1", d.ID))
		})
	}

	// One is released while its disk is gone. The other comes back, under a new name, with its dead mounts still there.
	m.must(volumes[0].unmount())
	for _, d := range volumes {
		m.must(d.plug().mount())
		d.wantData()
		m.must(d.unmount())
	}
}

func TestNeverDestroyData_AnUnreadableDiskIsNotTakenForABlankOne(t *testing.T) {
	m := start(t, longDeviceWait)
	d := m.newDisk("ext4").plug()
	m.must(d.mount())
	name := d.write().name()
	m.human("drive_del %s-drive", d.device)

	_, err := d.Size(t.Context(), m.node)
	m.wantError(err, codes.FailedPrecondition, "DeadMount")
	m.must(d.unmount())
	before := sectorsWritten(name)
	m.wantError(m.shortDeadline(d.Stage), codes.Unavailable, "cannot read")
	if after := sectorsWritten(name); after != before {
		t.Fatalf("the count of written sectors went from %s to %s", before, after)
	}

	d.unplug()
	m.must(d.plug().mount())
	d.wantData()
	m.must(d.unmount())
}

func TestAnUnreadableBlockVolumeIsDeadAndIsNotPublishedAgain(t *testing.T) {
	m := start(t, longDeviceWait)
	d := m.newDisk("").plug()
	m.must(d.mount())
	m.human("drive_del %s-drive", d.device)

	_, err := d.Size(t.Context(), m.node)
	m.wantError(err, codes.FailedPrecondition, "its disk fails reads")
	m.must(d.unmount())
	m.wantError(m.shortDeadline(d.Mount), codes.Unavailable, "cannot read")
	d.unplug()
}

func (d *disk) conditions() (reasons []string) {
	reply, err := d.m.node.NodeGetVolumeHealth(d.m.t.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: d.ID})
	d.m.must(err)
	for _, entry := range reply.GetVolumeHealth().GetHealthStatuses() {
		reasons = append(reasons, entry.GetReason())
	}
	return reasons
}

func TestAStalledDiskIsReportedUntilItAnswersAgain(t *testing.T) {
	m := start(t, longDeviceWait)
	d := m.newDisk("ext4").plug()
	m.must(d.mount())
	m.set(d.file(), d.ID) // Making the file reads the disk, so only its sync can be left to stall.
	// At a byte a second, the first request is the last that completes.
	m.human("block_set_io_throttle %s-drive 1 0 0 0 0 0", d.device)
	began, synced := time.Now(), make(chan struct{})
	go func() {
		defer close(synced)
		unix.Sync()
	}()
	m.eventually("the stall is reported", func() bool {
		time.Sleep(time.Second)
		return slices.Equal(d.conditions(), []string{"IOPerformanceStalled"})
	})
	t.Logf("reported after %v", time.Since(began).Round(time.Second))
	var report usage.IOReport
	_, body := m.node.Get(t.Context(), usage.IOPath)
	m.must(json.Unmarshal([]byte(body), &report))
	if c := report.Volumes[volume.ID(d.ID)].Counters; c == nil || c.QueueLength == 0 || c.Write.Bytes == 0 {
		t.Errorf("the report is %s", body)
	}

	m.human("block_set_io_throttle %s-drive 0 0 0 0 0 0", d.device)
	<-synced
	m.eventually("the stall has ended", func() bool { return len(d.conditions()) == 0 })
	d.wantData()
	m.must(d.unmount())
}

// This kernel's XFS is trimmed an allocation group at a time.
func TestMountedFilesystemsAreTrimmed(t *testing.T) {
	m := start(t, longDeviceWait, "--trim-interval=2s")
	for _, filesystem := range []string{"ext4", "xfs"} {
		d := m.newDisk(filesystem)
		m.must(d.plugAs("nvme", d.serial(), ",discard=unmap").mount())
		d.write()
		// From 100 MB up, the figure has an exponent.
		trimmed := regexp.MustCompile(`cleat_node_trimmed_bytes_total{.*` + d.ID + `"} \S+e\+(08|09)`)
		m.eventually("a trim has ended", func() bool { return strings.Contains(m.node.Log(), "msg=trimmed volume="+d.ID) })
		if _, metrics := m.node.Get(t.Context(), "/metrics"); !trimmed.MatchString(metrics) {
			t.Errorf("%s: the metrics are %s", filesystem, metrics)
		}
		m.must(d.unmount())
		m.must(d.mount())
		d.wantData()
		m.must(d.unmount())
	}
}

// The guest is never told of the new size, so only the plugin's rescan can find it.
func TestResizeOnce_AMountedFilesystemGrowsOnAMultipathDisk(t *testing.T) {
	m := start(t, longDeviceWait)
	for _, filesystem := range []string{"ext4", "xfs"} {
		d := m.newDisk(filesystem).plugOverTCP()
		m.must(d.mount())
		if !slices.ContainsFunc(entries("device/serial", d.serial()), func(dir string) bool { return read(dir+"/hidden") == "1" }) {
			t.Fatal("no hidden entry has the disk's serial, so this shows nothing")
		}
		d.write().wantGiB(1)

		d.Bytes = 2 * rig.GiB
		m.wantError(m.shortDeadline(d.Grow), codes.Unavailable, "DeviceNotReady")
		m.qemu("block_resize", arguments{"device": d.device + "-drive", "size": d.Bytes})
		m.eventually("the backing disk has grown", func() bool { return read(entries("serial", d.image)[0]+"/size") == fmt.Sprint(d.Bytes/512) })
		for range 2 {
			m.must(d.Grow(t.Context(), m.node))
			d.wantGiB(2)
		}
		d.wantData()
		m.must(d.unmount())
	}
}

func TestExtGrowsAtStage(t *testing.T) {
	m := start(t, longDeviceWait)
	for _, filesystem := range []string{"ext4", "ext3"} {
		d := m.newDisk(filesystem)
		m.must(d.plugAs("nvme", d.serial(), ",size=536870912").mount())
		m.must(d.write().unmount())
		d.unplug()
		m.must(d.plug().mount())
		d.wantGiB(1)
		d.wantData()
		m.must(d.unmount())
	}
}

func TestABtrfsCopyIsRefusedWhereTheKernelWouldConfuseIt(t *testing.T) {
	m := start(t, longDeviceWait)
	source, clone := m.newDisk("btrfs"), m.newDisk("btrfs")
	source.image, clone.image = "btrfs", "btrfs-copy"
	m.must(source.plug().mount())
	source.write()
	if err := clone.plug().mount(); unix.Access("/sys/fs/btrfs/features/temp_fsid", unix.F_OK) != nil {
		m.wantError(err, codes.FailedPrecondition, "is a copy of the btrfs that is mounted from "+source.name())
		if written := sectorsWritten(clone.name()); written != "0+0" {
			t.Fatalf("%s sectors of the copy were written", written)
		}
	}
	source.wantData()
	m.must(source.unmount())

	m.must(clone.mount())
	if got := read(clone.file()); got != "" {
		t.Fatalf("the copy shows its source's later data: %q", got)
	}
	m.must(clone.unmount())
}
