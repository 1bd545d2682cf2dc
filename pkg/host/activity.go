//go:build linux

package host

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

// Disk is the disk of a volume that is mounted on this machine.
type Disk struct {
	// Handle is the CSI volume id. It differs from ID only for a node-local volume.
	Handle, ID volume.ID
	// Device is the path of the whole disk. It is empty if the disk is gone, and the fields below are then zero.
	Device   string
	Activity Activity
	// TrimPath is the path to give to Trim. It is empty if the volume cannot be trimmed, or must not be.
	TrimPath string
}

// Activity is what the kernel has counted since a disk appeared.
type Activity struct {
	Reads, Writes, Discards Requests
	Flushes                 uint64
	// InFlight is the number of requests that have not completed.
	InFlight uint64
}

// Requests are the completed requests of one kind, failed ones included.
type Requests struct {
	Count, Bytes uint64
	// Time is the sum of their latencies.
	Time time.Duration
}

// Disks lists the disks of this driver's volumes, in order of handle. Unlike Volumes it sends them nothing, so a hung one cannot delay it.
func (h *Host) Disks() ([]Disk, error) {
	table, err := readMounts()
	if err != nil {
		return nil, err
	}
	found := map[volume.ID]Disk{}
	for _, p := range h.volumeMounts(table) {
		d := found[p.handle]
		if d.Device == "" {
			d = h.diskOf(p)
		}
		if d.Device != "" && h.trimmable(table, p) {
			d.TrimPath = p.path
		}
		found[p.handle] = d
	}
	return slices.SortedFunc(maps.Values(found), func(a, b Disk) int { return strings.Compare(string(a.Handle), string(b.Handle)) }), nil
}

func (h *Host) diskOf(p volumeMount) Disk {
	d, b := Disk{Handle: p.handle, ID: p.id}, h.disks.backingOf(p.mountPoint)
	if _, other := h.disks.otherOwner(b.number, p.id); b.gone || !b.entire || other {
		return d
	}
	if disk, err := h.disks.devNodeOf(h.disks.whole(b.number)); err == nil {
		d.Device, d.Activity = disk.path, h.disks.activity(disk.number)
	}
	return d
}

// activity reads the fields that the kernel's Documentation/block/stat.rst describes. Older kernels lack the last ones.
func (d disks) activity(n devnum) Activity {
	const reads, writes, inFlight, discards, flushes = 0, 4, 8, 11, 15
	var fields [flushes + 1]uint64
	for i, text := range strings.Fields(attribute(d.dir(n), "stat")) {
		if i < len(fields) {
			fields[i], _ = strconv.ParseUint(text, 10, 64)
		}
	}
	requests := func(first int) Requests {
		return Requests{Count: fields[first], Bytes: fields[first+2] * sectorBytes, Time: time.Duration(fields[first+3]) * time.Millisecond}
	}
	return Activity{Reads: requests(reads), Writes: requests(writes), Discards: requests(discards), Flushes: fields[flushes], InFlight: fields[inFlight]}
}

// canDiscard reports whether a disk takes TRIM. EBS settles that for the life of an attachment.
func (d disks) canDiscard(n devnum) bool {
	most := attribute(d.dir(d.whole(n)), "queue/discard_max_bytes")
	return most != "" && most != "0"
}
