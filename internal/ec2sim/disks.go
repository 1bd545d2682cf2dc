package ec2sim

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
)

// disks keeps the data of volumes and snapshots in sparse files, and shows attached volumes as devices. Without a
// directory it does nothing. No EC2 reply can carry its errors, so it collects them for Close.
type disks struct {
	dir     string
	files   map[string]bool // By volume or snapshot id. A disk that nobody wrote to has no file.
	devices map[deviceKey]*device
	errs    []error
}

type deviceKey struct{ volumeID, instanceID string }

type device struct {
	loop *loopDevice
	// paths are the nodes and links made for it, its own node first.
	paths              []string
	fenced, everFenced bool
}

func newDisks(dir string) *disks {
	return &disks{dir: dir, files: map[string]bool{}, devices: map[deviceKey]*device{}}
}

func (d *disks) enabled() bool         { return d.dir != "" }
func (d *disks) path(id string) string { return filepath.Join(d.dir, id+".img") }

func (d *disks) report(doing, id string, err error) {
	if err != nil {
		d.errs = append(d.errs, fmt.Errorf("%s %s: %w", doing, id, err))
	}
}

// DiskFile returns the file that holds a volume's data, so that a test can fill or inspect it while it is detached.
func (s *Sim) DiskFile(volumeID string) (string, error) {
	s.lock()
	defer s.unlock()
	v := s.volume(volumeID)
	if !s.disks.enabled() || v.State == Deleted {
		return "", fmt.Errorf("%s has no disk: it does not exist, or Config.DiskDir is not set", volumeID)
	}
	return s.disks.path(volumeID), s.disks.withFile(v, func(*os.File) error { return nil })
}

// withFile gives a volume's file the volume's size, and calls use with it.
func (d *disks) withFile(v Volume, use func(*os.File) error) error {
	file, err := os.OpenFile(d.path(v.ID), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	d.files[v.ID] = true
	if err := file.Truncate(int64(v.GiB) << 30); err != nil {
		return err
	}
	return use(file)
}

// extent is a part of a file.
type extent struct{ start, end int64 }

// fillHoles writes noise wherever a disk holds nothing.
func (d *disks) fillHoles(v Volume, random *rand.Rand) {
	if !d.enabled() {
		return
	}
	var seed [32]byte
	for i := range seed {
		seed[i] = byte(random.Uint32())
	}
	noise := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8(seed).Read(noise)
	d.report("writing noise to", v.ID, d.withFile(v, func(file *os.File) error {
		size, at := int64(v.GiB)<<30, int64(0)
		found, err := extents(file)
		for _, data := range append(found, extent{size, size}) {
			for ; at < data.start && err == nil; at += int64(len(noise)) {
				_, err = file.WriteAt(noise[:min(int64(len(noise)), data.start-at)], at)
			}
			at = data.end
		}
		return err
	}))
}

func (d *disks) devicesOf(volumeID string) []*device {
	var found []*device
	for key, dev := range d.devices {
		if key.volumeID == volumeID {
			found = append(found, dev)
		}
	}
	return found
}

// copy gives each value of copies the data that its key has, all as of one moment.
func (d *disks) copy(copies map[string]string) {
	paths := map[string]string{}
	for from, to := range copies {
		if !d.files[from] {
			continue
		}
		for _, dev := range d.devicesOf(from) {
			d.report("flushing", from, dev.flush())
		}
		paths[d.path(from)], d.files[to] = d.path(to), true
	}
	d.report("copying", "disks", copyFiles(paths))
}

// flush writes out what the instance has cached of the raw device. A fenced one has nowhere to write it.
func (dev *device) flush() error {
	if err := dev.loop.flush(); !dev.everFenced {
		return err
	}
	return nil
}

func (d *disks) setFenced(a Attachment, fenced bool) {
	if dev := d.devices[deviceKey{a.VolumeID, a.InstanceID}]; dev != nil && dev.fenced != fenced {
		dev.fenced, dev.everFenced = fenced, true
		d.report("fencing", a.VolumeID, dev.loop.setFenced(fenced))
	}
}

func (d *disks) grow(v Volume) {
	for _, dev := range d.devicesOf(v.ID) {
		d.report("growing", v.ID, d.withFile(v, func(*os.File) error { return dev.loop.resize() }))
	}
}

func (d *disks) remove(id string) {
	if d.files[id] {
		delete(d.files, id)
		d.report("removing", id, removeIfThere(d.path(id)))
	}
}

func (d *disks) plug(a Attachment, v Volume, devDir string, xen bool) {
	key := deviceKey{a.VolumeID, a.InstanceID}
	if d.devices[key] != nil {
		return
	}
	d.report("attaching", v.ID, d.withFile(v, func(file *os.File) error {
		loop, err := newLoopDevice(file, a.Trim)
		if err != nil {
			return err
		}
		dev := &device{loop: loop}
		d.devices[key] = dev
		if xen {
			return dev.makeNodes(devDir, filepath.Base(xenName(a.Device)), "", "")
		}
		return dev.makeNodes(devDir, freeNVMeName(devDir), "p", "nvme-Amazon_Elastic_Block_Store_"+strings.Replace(v.ID, "-", "", 1))
	}))
}

// freeNVMeName reuses names as the kernel does. nvme0n1 is the root volume's.
func freeNVMeName(devDir string) string {
	for n := 1; ; n++ {
		name := fmt.Sprintf("nvme%dn1", n)
		if _, err := os.Lstat(filepath.Join(devDir, name)); err != nil {
			return name
		}
	}
}

// makeNodes makes the nodes of a disk and its partitions and, if link is set, their by-id links.
func (dev *device) makeNodes(devDir, name, partitionInfix, link string) error {
	numbers, err := dev.loop.numbers()
	if err != nil {
		return err
	}
	byID := filepath.Join(devDir, "disk", "by-id")
	if err := os.MkdirAll(byID, 0o755); err != nil {
		return err
	}
	for _, number := range numbers {
		node, linkPath := name, filepath.Join(byID, link)
		if number.partition != "" {
			node, linkPath = name+partitionInfix+number.partition, linkPath+"-part"+number.partition
		}
		if err := makeNode(filepath.Join(devDir, node), number); err != nil {
			return err
		}
		dev.paths = append(dev.paths, filepath.Join(devDir, node))
		if link == "" {
			continue
		}
		if err := errors.Join(removeIfThere(linkPath), os.Symlink("../../"+node, linkPath)); err != nil {
			return err
		}
		dev.paths = append(dev.paths, linkPath)
	}
	return nil
}

// deviceNumber is that of a disk, or of one of its partitions.
type deviceNumber struct {
	partition    string
	major, minor uint32
}

// inUse reports whether the instance has the device mounted, or open exclusively.
func (d *disks) inUse(a Attachment) bool {
	dev := d.devices[deviceKey{a.VolumeID, a.InstanceID}]
	return dev != nil && dev.loop.inUse()
}

func (d *disks) unplug(a Attachment) {
	key := deviceKey{a.VolumeID, a.InstanceID}
	dev := d.devices[key]
	if dev == nil {
		return
	}
	// A mounted loop device cannot be removed.
	switch {
	case dev.fenced || !dev.loop.inUse():
	case len(d.devicesOf(a.VolumeID)) > 1:
		d.setFenced(a, true)
	default:
		// Its user keeps the old file, and the volume continues in a copy.
		next := a.VolumeID + ".new"
		d.copy(map[string]string{a.VolumeID: next})
		delete(d.files, next)
		d.report("force-detaching", a.VolumeID, os.Rename(d.path(next), d.path(a.VolumeID)))
	}
	d.release(key)
}

func (d *disks) release(key deviceKey) {
	dev := d.devices[key]
	delete(d.devices, key)
	for _, path := range dev.paths {
		// The directory may have gone with the process that it belonged to.
		_ = os.Remove(path)
	}
	d.report("detaching", key.volumeID, errors.Join(dev.flush(), dev.loop.close()))
}

func (d *disks) close() error {
	for key := range d.devices {
		d.release(key)
	}
	for id := range d.files {
		d.remove(id)
	}
	d.dir = ""
	return errors.Join(d.errs...)
}

func removeIfThere(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
