//go:build linux

package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

// devnum is a device number. Disks are compared by it and never by name.
type devnum uint64

func (n devnum) String() string {
	return fmt.Sprintf("%d:%d", unix.Major(uint64(n)), unix.Minor(uint64(n)))
}

// blockNumber returns the number of the block device that a path leads to.
func blockNumber(path string) (devnum, bool) {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFBLK {
		return 0, false
	}
	return devnum(stat.Rdev), true
}

// devNode is a block device's number and a path to it.
type devNode struct {
	number devnum
	path   string
}

// disks answers questions about block devices from sysfs and /dev, with no help from udev.
type disks struct{ dev, sys string }

// attribute reads a sysfs file. One that is missing is empty.
func attribute(path ...string) string {
	content, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(content))
}

// sectors reads a sysfs file that counts 512-byte sectors, in bytes.
func sectors(path ...string) int64 {
	n, _ := strconv.ParseInt(attribute(path...), 10, 64)
	return n * sectorBytes
}

func numberIn(sysDir string) (devnum, bool) {
	var major, minor uint32
	_, err := fmt.Sscanf(attribute(sysDir, "dev"), "%d:%d", &major, &minor)
	return devnum(unix.Mkdev(major, minor)), err == nil
}

// entries lists a directory as paths. One that is missing is empty.
func entries(path ...string) []string {
	dir := filepath.Join(path...)
	list, _ := os.ReadDir(dir)
	paths := make([]string, len(list))
	for i, entry := range list {
		paths[i] = filepath.Join(dir, entry.Name())
	}
	return paths
}

func (d disks) dir(n devnum) string { return filepath.Join(d.sys, "dev/block", n.String()) }

// size is zero for a device that is gone.
func (d disks) size(n devnum) int64 { return sectors(d.dir(n), "size") }

// whole returns the disk that a partition is on, or the device itself.
func (d disks) whole(n devnum) devnum {
	if attribute(d.dir(n), "partition") == "" {
		return n
	}
	if dir, err := filepath.EvalSymlinks(d.dir(n)); err == nil {
		if parent, ok := numberIn(filepath.Dir(dir)); ok {
			return parent
		}
	}
	return n
}

// kernelName is the device's name in sysfs and in the kernel's log, such as nvme1n1. It is "" if the device is gone.
func (d disks) kernelName(n devnum) string {
	target, err := os.Readlink(d.dir(n))
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

// devNodeOf finds a node in /dev for the device.
func (d disks) devNodeOf(n devnum) (devNode, error) {
	matches := func(path string) bool {
		number, ok := blockNumber(path)
		return ok && number == n
	}
	if path := filepath.Join(d.dev, d.kernelName(n)); matches(path) {
		return devNode{n, path}, nil
	}
	list, _ := os.ReadDir(d.dev)
	for _, entry := range list {
		if path := filepath.Join(d.dev, entry.Name()); entry.Type() == fs.ModeDevice && matches(path) {
			return devNode{n, path}, nil
		}
	}
	return devNode{}, fmt.Errorf("device %s has no node in %s", n, d.dev)
}

// idOfSerial returns the volume's id. For a disk that is not EBS, it returns an id that no volume has.
func idOfSerial(serial string) volume.ID {
	if id, ok := volume.IDOfSerial(serial); ok {
		return id
	}
	return volume.ID("serial " + strconv.Quote(serial))
}

var linkName = regexp.MustCompile(`^nvme-Amazon_Elastic_Block_Store_(vol-?[0-9a-f]+)(?:_1|-ns-1)?$`)

// link is one of udev's by-id links to an EBS disk.
type link struct {
	id volume.ID
	devNode
}

func (d disks) links() []link {
	var links []link
	for _, path := range entries(d.dev, "disk/by-id") {
		if match := linkName.FindStringSubmatch(filepath.Base(path)); match != nil {
			if number, ok := blockNumber(path); ok {
				links = append(links, link{idOfSerial(match[1]), devNode{number, path}})
			}
		}
	}
	return links
}

// owners returns the volume that a device's serial names or, if it has no serial, the volumes whose links point to it.
func (d disks) owners(n devnum) []volume.ID {
	n = d.whole(n)
	// Links count only if there is no serial at all, not if reading it failed.
	if serial, err := os.ReadFile(filepath.Join(d.dir(n), "device/serial")); !errors.Is(err, fs.ErrNotExist) {
		return []volume.ID{idOfSerial(strings.TrimSpace(string(serial)))}
	}
	var ids []volume.ID
	for _, l := range d.links() {
		if l.number == n && !slices.Contains(ids, l.id) {
			ids = append(ids, l.id)
		}
	}
	return ids
}

// locate finds the disk, or the partition of it, that the source means.
func (d disks) locate(s Source) (devNode, error) {
	disk, err := d.locateDisk(s)
	if err != nil || s.Partition == 0 {
		return disk, err
	}
	var present []int
	for _, p := range d.partitions(disk.number) {
		if p.index == s.Partition {
			return d.devNodeOf(p.number)
		}
		present = append(present, p.index)
	}
	return devNode{}, fmt.Errorf("%s has no partition %d (it has %v): correct the PersistentVolume's partition attribute", disk.path, s.Partition, present)
}

var errNoDisk = errors.New("no disk on this node has its serial or its by-id link")

func (d disks) locateDisk(s Source) (devNode, error) {
	switch numbers := d.withSerial(s.ID); len(numbers) {
	case 0:
	case 1:
		return d.devNodeOf(numbers[0])
	default:
		return devNode{}, fmt.Errorf("devices %v all have its serial", numbers)
	}
	err := errNoDisk
	for _, candidate := range d.unverifiedNames(s) {
		owners := d.owners(candidate.number)
		switch path, resolveErr := filepath.EvalSymlinks(candidate.path); {
		case resolveErr != nil, d.whole(candidate.number) != candidate.number:
		case slices.ContainsFunc(owners, func(id volume.ID) bool { return id != s.ID }):
			err = fmt.Errorf("%w; %s leads to %v and was left alone", errNoDisk, candidate.path, owners)
		default:
			return devNode{candidate.number, path}, nil
		}
	}
	return devNode{}, err
}

func (d disks) withSerial(id volume.ID) []devnum {
	var numbers []devnum
	for _, dir := range entries(d.sys, "block") {
		// With NVMe multipath, each path is listed too: hidden, and with the disk's serial.
		if idOfSerial(attribute(dir, "device/serial")) != id || attribute(dir, "hidden") == "1" {
			continue
		}
		if number, ok := numberIn(dir); ok {
			numbers = append(numbers, number)
		}
	}
	if len(numbers) > 1 {
		// The disk of an earlier attachment may not have been removed yet.
		numbers = slices.DeleteFunc(numbers, func(n devnum) bool { return d.size(n) == 0 })
	}
	return numbers
}

// unverifiedNames returns the names that should point to the volume, but may be stale.
func (d disks) unverifiedNames(s Source) []devNode {
	var nodes []devNode
	for _, l := range d.links() {
		if l.id == s.ID {
			nodes = append(nodes, l.devNode)
		}
	}
	if s.DevicePath == "" || attribute(d.sys, "hypervisor/type") != "xen" {
		return nodes
	}
	names := []string{filepath.Base(s.DevicePath)}
	if letters, ok := strings.CutPrefix(names[0], "sd"); ok {
		names = []string{"xvd" + letters, names[0]}
	}
	for _, name := range names {
		path := filepath.Join(d.dev, name)
		if number, ok := blockNumber(path); ok {
			nodes = append(nodes, devNode{number, path})
		}
	}
	return nodes
}

// rescan asks an NVMe disk's controllers to read its size again. Other disks update it by themselves.
func (d disks) rescan(disk devnum) {
	device := filepath.Join(d.dir(disk), "device")
	// With multipath, the device is a subsystem that holds the controllers.
	for _, controller := range append(entries(device), device) {
		if f, err := os.OpenFile(filepath.Join(controller, "rescan_controller"), os.O_WRONLY, 0); err == nil {
			_, _ = f.WriteString("1") // The caller watches the size, which tells whether it worked.
			f.Close()
		}
	}
}

// diskPartition is a partition that the kernel has found on a disk.
type diskPartition struct {
	index  int
	number devnum
}

// partitions returns a disk's partitions in order.
func (d disks) partitions(disk devnum) []diskPartition {
	var found []diskPartition
	for _, dir := range entries(d.dir(disk)) {
		index, err := strconv.Atoi(attribute(dir, "partition"))
		if number, ok := numberIn(dir); ok && err == nil {
			found = append(found, diskPartition{index, number})
		}
	}
	slices.SortFunc(found, func(a, b diskPartition) int { return a.index - b.index })
	return found
}

// withPartitions returns the numbers of a disk and of its partitions.
func (d disks) withPartitions(disk devnum) []devnum {
	numbers := []devnum{disk}
	for _, p := range d.partitions(disk) {
		numbers = append(numbers, p.number)
	}
	return numbers
}
