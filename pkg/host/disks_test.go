//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

// withSysfs gives the machine a /sys that the test fills, since loop devices have no serials.
func (m *machine) withSysfs() *machine {
	m.must(os.MkdirAll(m.path("sys/dev/block"), 0o755))
	m.restart(func(c *Config) { c.SysDir = m.path("sys") })
	return m
}

// list puts a disk in that /sys, with more files given as name and content.
func (d *disk) list(name string, files ...string) {
	dir := d.m.path("sys/block", name)
	d.m.write(dir+"/dev", d.number.String()+"\n")
	d.m.write(dir+"/size", fmt.Sprintln(smallDisk/sectorBytes))
	for i := 0; i < len(files); i += 2 {
		d.m.write(filepath.Join(dir, files[i]), files[i+1])
	}
	_ = os.Symlink(dir, d.m.path("sys/dev/block", d.number.String())) // A hidden path comes second, and has none.
}

func (d *disk) serial() string { return strings.Replace(string(d.id), "-", "", 1) + "\n" }

func (d *disk) wantMounted() {
	d.m.t.Helper()
	if m, ok := d.m.mountAt(d.staging()); !ok || m.filesystem != d.number {
		d.m.t.Fatalf("the staging path has %+v, want device %s", m, d.number)
	}
}

func devicePath(path string) change { return func(r *PublishRequest) { r.DevicePath = path } }

func TestNeverDestroyData_WrongNamesLeadNowhere(t *testing.T) {
	type pair struct{ ours, other *disk }
	relink := func(p pair) {
		p.ours.m.must(os.Remove(p.ours.link()))
		p.ours.m.must(os.Symlink(p.other.path, p.ours.link()))
	}
	xen := func(p pair) {
		p.ours.m.write(p.ours.m.path("sys/hypervisor/type"), "xen\n")
		p.ours.m.must(os.Remove(p.ours.link()))
	}
	name := func(d *disk, name string) { d.m.must(os.Symlink(d.path, d.m.path("dev", name))) }

	for title, c := range map[string]struct {
		arrange func(pair)
		found   bool
	}{
		"the serial overrules a stale link": {found: true, arrange: func(p pair) {
			p.ours.list("nvme1n1", "device/serial", p.ours.serial())
			p.other.list("nvme2n1", "device/serial", p.other.serial())
			relink(p)
		}},
		"a hidden path has the serial too": {found: true, arrange: func(p pair) {
			p.ours.list("nvme1n1", "device/serial", p.ours.serial(), "hidden", "0\n")
			p.other.list("nvme1c1n1", "device/serial", p.ours.serial(), "hidden", "1\n")
		}},
		"an earlier attachment is on its way out": {found: true, arrange: func(p pair) {
			p.other.list("nvme1n1", "device/serial", p.ours.serial(), "size", "0\n")
			p.ours.list("nvme1n2", "device/serial", p.ours.serial())
		}},
		"two disks have the serial": {arrange: func(p pair) {
			p.other.list("nvme1n1", "device/serial", p.ours.serial())
			p.ours.list("nvme2n1", "device/serial", p.ours.serial())
		}},
		"a link leads to another serial": {arrange: func(p pair) {
			p.other.list("nvme2n1", "device/serial", p.other.serial())
			relink(p)
		}},
		"a link leads to an instance store": {arrange: func(p pair) {
			p.other.list("nvme2n1", "device/serial", "AWS1A2B3C4D5E6F7     \n")
			p.other.m.must(os.Remove(p.other.link()))
			relink(p)
		}},
		"a link leads to a disk whose serial is empty": {arrange: func(p pair) {
			p.other.list("nvme2n1", "device/serial", "")
			p.other.m.must(os.Remove(p.other.link()))
			relink(p)
		}},
		"two volumes link to one disk": {arrange: func(p pair) {
			p.other.list("nvme2n1")
			relink(p)
		}},
		"devicePath is ignored off Xen": {arrange: func(p pair) {
			p.other.list("xvdf")
			p.other.m.must(os.Remove(p.other.link()))
			p.ours.m.must(os.Remove(p.ours.link()))
			name(p.other, "sdf")
		}},
		"devicePath counts on Xen, under the kernel's name": {found: true, arrange: func(p pair) {
			xen(p)
			p.ours.list("xvdf")
			name(p.ours, "xvdf")
		}},
		"devicePath on Xen leads to another serial": {arrange: func(p pair) {
			xen(p)
			p.other.list("nvme2n1", "device/serial", p.other.serial())
			name(p.other, "xvdf")
		}},
	} {
		t.Run(title, func(t *testing.T) {
			m := newMachine(t).withSysfs()
			p := pair{m.newDisk(volume.Ext4, smallDisk), m.newDisk(volume.Ext4, smallDisk)}
			c.arrange(p)
			err := p.other.untouchedBy(func() error { return p.ours.stage(devicePath("/dev/sdf")) })
			if !c.found {
				m.wantError(err, volume.Unavailable, volume.DeviceNotReady, string(p.ours.id))
				return
			}
			m.must(err)
			p.ours.wantMounted()
		})
	}
}

func TestUnmountedMeansUnmounted_OnXenARetryStillKnowsTheDisk(t *testing.T) {
	m := newMachine(t).withSysfs()
	m.write(m.path("sys/hypervisor/type"), "xen\n")
	d := m.newDisk(volume.Ext4, smallDisk)
	d.list("xvdf")
	m.must(os.Remove(d.link()))
	m.run("mkfs.ext4", "-q", d.path)
	m.peerStages(d)

	_, stop := m.bystander("private", "cd "+d.staging())
	for range 2 {
		m.wantError(d.unstage(), volume.Blocked, volume.VolumeBusy)
		m.restart()
	}
	stop()
	m.must(d.unstage())
}

func TestNeverDestroyData_OnXenANameThatPassedToAnotherVolume(t *testing.T) {
	m := newMachine(t).withSysfs()
	m.write(m.path("sys/hypervisor/type"), "xen\n")
	gone, next := m.newDisk("", smallDisk), m.newDisk(volume.Ext4, smallDisk)
	next.list("xvdf")
	m.must(errors.Join(os.Remove(gone.link()), os.Remove(next.link())))
	name := devicePath(next.path)
	m.must(gone.stage(name))
	m.must(next.stage(name))

	m.wantError(gone.publish("a", name), volume.Unavailable, volume.DeviceNotReady, "mounted as "+string(next.id))
	m.must(gone.unstage())
	next.wantMounted()
}

func TestNeverDestroyData_OnXenANameThatPassedToTheOtherDriver(t *testing.T) {
	m := newMachine(t, asTrial).withSysfs()
	m.write(m.path("sys/hypervisor/type"), "xen\n")
	gone, theirs := m.newDisk("", smallDisk), m.newDisk(volume.Ext4, smallDisk)
	theirs.list("xvdf")
	m.must(errors.Join(os.Remove(gone.link()), os.Remove(theirs.link())))
	m.run("mkfs.ext4", "-q", theirs.path)
	m.peerStages(theirs)
	m.wantError(gone.stage(devicePath(theirs.path)), volume.Unavailable, volume.DeviceNotReady, "mounted as "+string(theirs.id))
}

func TestALateDeviceIsWaitedFor(t *testing.T) {
	m := newMachine(t, longDeviceWait)
	d := m.newDisk(volume.Ext4, smallDisk)
	m.must(os.Rename(d.link(), m.path("link")))
	d.resize(0)
	staged := make(chan error)
	go func() { staged <- d.stage() }()
	m.must(os.Rename(m.path("link"), d.link()))
	d.resize(smallDisk)
	m.must(<-staged)
	d.wantMounted()
}

func TestNeverDestroyData_ADiskThatIsNotThere(t *testing.T) {
	forEach(t, []volume.Filesystem{volume.Ext4, ""}, func(_ *testing.T, m *machine, fs volume.Filesystem) {
		d := m.newDisk(fs, 0)
		m.wantError(d.untouchedBy(func() error { return d.stage() }), volume.Unavailable, volume.DeviceNotReady, "size of 0")
		d.detach()
		m.wantError(d.stage(), volume.Unavailable, volume.DeviceNotReady, "no disk")
		m.wantError(d.publish("a"), volume.Unavailable, volume.DeviceNotReady, "no disk")
		m.wantGone(d.target("a"))
		m.must(d.unpublish("a"))
		m.must(d.unstage())
	})
}

func TestAnIDThatCannotBeOne(t *testing.T) {
	m := newMachine(t)
	err := m.Stage(context.Background(), StageRequest{Source: Source{Handle: "../x", ID: "../x"}, StagingPath: m.path("s"), Filesystem: volume.Ext4})
	m.wantError(err, volume.NotFound, "")
	m.must(m.Unstage(context.Background(), "../x", m.path("s")))
}

// withBadBlock returns an empty disk that fails reads of one page. Its image is on a btrfs, where a wrong checksum does that.
func (m *machine) withBadBlock(offset int64) *disk {
	store := m.newDisk(volume.Btrfs, smallDisk).use()
	d := m.newDiskIn(store.staging(), volume.Ext4, gib)
	marker := strings.Repeat("a bad block here", pageBytes/16)
	d.writeAt(offset, []byte(marker))
	d.detach()
	m.eventually("the store is released", func() bool { return store.unstage() == nil })
	for at := int64(0); ; at += 4 * mib {
		if i := strings.Index(string(store.readAt(at, 4*mib)), marker); i >= 0 {
			store.writeAt(at+int64(i), make([]byte, pageBytes))
			break
		}
	}
	store.use()
	d.attach()
	return d
}

func TestNeverDestroyData_OneFailedReadStopsAFormat(t *testing.T) {
	for _, offset := range []int64{0, 64 << 10, 128 * mib, gib - pageBytes} {
		t.Run(fmt.Sprint(offset), func(t *testing.T) {
			m := newMachine(t)
			d := m.withBadBlock(offset)
			var before, after unix.Stat_t
			m.must(unix.Stat(d.image, &before))
			m.wantError(d.stage(), volume.Unavailable, volume.DeviceNotReady, "cannot read", "input/output error")
			m.must(d.loop.Sync())
			m.must(unix.Stat(d.image, &after))
			// The image cannot be read for a checksum.
			if after.Mtim != before.Mtim || after.Blocks != before.Blocks {
				t.Fatal("the disk was written to")
			}
		})
	}
}

// partition gives the disk a table with two partitions of 10 MiB, and nodes for them.
func (d *disk) partition(label string) {
	d.m.write(d.m.path("table"), "label: "+label+"\n,10M\n,10M\n")
	d.m.run("sfdisk", "--version")
	d.m.run("sh", "-c", fmt.Sprintf("sfdisk -q --no-reread --no-tell-kernel --wipe never %s <%s && partx --update %s", d.path, d.m.path("table"), d.loop.Name()))
	for _, dir := range entries(d.m.disks.dir(d.number)) {
		if n, ok := numberIn(dir); ok && attribute(dir, "partition") != "" {
			d.m.must(unix.Mknod(d.path+"p"+attribute(dir, "partition"), unix.S_IFBLK|0o600, int(n)))
		}
	}
}

func partition(n int) change { return func(r *PublishRequest) { r.Partition = n } }

func TestThePartitionAttributeSelectsAPartition(t *testing.T) {
	m := newMachine(t)
	d := m.newDisk(volume.Ext4, smallDisk)
	m.wantError(d.untouchedBy(func() error { return d.stage(partition(1)) }), volume.Unavailable, volume.DeviceNotReady, "no partition 1")
	d.partition("gpt")
	d.withData(partition(2))
	d.wantRefused(saying("gpt partition table", "partition 1 (10 MiB, no filesystem), partition 2 (10 MiB, ext4)", "partition attribute"))
	m.wantError(d.untouchedBy(func() error { return d.stage(partition(3)) }), volume.Unavailable, volume.DeviceNotReady, "no partition 3 (it has [1 2])")
	if !allZero(d.readAt(mib, 10*mib)) {
		t.Fatal("partition 1 was written to")
	}

	m.must(d.stage(partition(2)))
	m.must(d.publish("a", partition(2)))
	d.wantData(d.target("a"))
	m.wantError(d.stage(partition(1)), volume.Exists, "")
	d.resize(gib)
	m.wantError(d.expand(d.target("a"), gib), volume.Blocked, volume.GrowthImpossible, "growpart DEVICE 2")

	m.must(d.unpublish("a"))
	_, stop := m.bystander("private", "cd "+d.staging())
	m.wantError(d.unstage(), volume.Blocked, volume.VolumeBusy)
	stop()
	m.must(d.unstage())

	m.must(d.publish("b", as(""), partition(1)))
	if got := d.usage(d.target("b")).TotalBytes; got != 10*mib {
		t.Fatalf("the block device has %d bytes, want the partition's", got)
	}
}
