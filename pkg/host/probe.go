//go:build linux

package host

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/cleat/cleat/pkg/volume"
)

// probeResult says what may be done with a disk that was not refused. Exactly one field is set.
type probeResult struct {
	// mount is the filesystem that is there.
	mount *superblock
	// blank means that every read succeeded and none showed earlier use.
	blank bool
	// redo is this node's own format, which never finished.
	redo *formatRecord
}

// probe decides whether a disk is mounted, formatted or refused. It only reads.
func (h *Host) probe(d *device, s Source, wanted volume.Filesystem) (probeResult, error) {
	head, err := d.read(0, primaryBytes)
	if err != nil {
		return probeResult{}, notReady(s.ID, err)
	}
	sig, err := readSignature(d, head)
	if err != nil {
		return probeResult{}, notReady(s.ID, err)
	}
	primary, hasPrimary := primaryOf(familyOf(sig.content), superblocksIn(head, 0))
	if hasPrimary && !primary.unfinished && sig.table == "" && mountsAs(sig.content, wanted) {
		return probeResult{mount: &primary}, nil
	}

	sampled, err := takeSample(d)
	// A volume that was made empty to hold a filesystem cannot hold raw ciphertext, so look only for the remains of a filesystem.
	if err == nil && sampled.data < 0 && sampled.mixed() && s.Provisioned && s.CopiedFrom == "" {
		err = sampled.addDense(d)
	}
	if err == nil && sampled.looksBlank() && !sampled.dense && (h.disks.canDiscard(d.number) || s.CopiedFrom != "") {
		err = sampled.addGrownXFS(d)
	}
	if err != nil {
		return probeResult{}, notReady(s.ID, err)
	}
	if sig.weak() && sampled.looksBlank() || hasPrimary && primary.unfinished {
		sig.content = ""
	}
	if err := h.refuseBySignature(d, s, sig, wanted); err != nil {
		return probeResult{}, err
	}
	if sig.content == "" {
		if sampled.looksBlank() {
			return h.probeBlank(s, sampled)
		}
		if record, err := h.interruptedFormat(d, s, sampled); err != nil {
			return probeResult{}, notReady(s.ID, err)
		} else if record != nil {
			return probeResult{redo: record}, nil
		}
	}
	return probeResult{}, refuseUsed(s, sampled)
}

func (h *Host) probeBlank(s Source, sampled sample) (probeResult, error) {
	if sampled.allNoise() && s.CopiedFrom != "" && !h.config.FormatCopies {
		return probeResult{}, refuse(s, fmt.Sprintf("was made from %s and reads as noise, as both an empty encrypted volume and ciphertext do", oneLine(s.CopiedFrom)),
			"If it holds no data, run mkfs on it from a repair pod, or start the node plugin with --format-unrecognized-copies")
	}
	return probeResult{blank: true}, nil
}

func refuse(s Source, found, remedy string) error {
	name := string(s.ID)
	if s.Partition != 0 {
		name = fmt.Sprintf("partition %d of %s", s.Partition, s.ID)
	}
	return volume.Blocked.Because(volume.DiskRefused, "%s %s. It was left untouched. %s (see docs/refusals.md)", name, found, remedy)
}

// refuseBySignature refuses a disk whose signature is not that of the wanted filesystem.
func (h *Host) refuseBySignature(d *device, s Source, sig signature, wanted volume.Filesystem) error {
	const eraseStale = "From a repair pod, list them with `wipefs DEVICE` and erase the stale one"
	switch {
	case sig.table != "" && mountsAs(sig.content, wanted):
		return refuse(s, fmt.Sprintf("has %s: %s on the whole disk, and a %s partition table", severalSignatures, sig.content, oneLine(sig.table)), eraseStale)
	case sig.table != "":
		return refuse(s, fmt.Sprintf("has a %s partition table, with %s", oneLine(sig.table), h.describePartitions(d.number)),
			"Choose a partition with the PersistentVolume's partition attribute, or use volumeMode Block")
	case sig.content == "" || mountsAs(sig.content, wanted):
		return nil
	case sig.content == severalSignatures:
		return refuse(s, "has "+severalSignatures, eraseStale)
	case familyOf(sig.content) != "":
		fsType := volume.Filesystem(sig.content)
		if fsType != volume.Ext3 {
			fsType = familyOf(fsType)
		}
		return refuse(s, fmt.Sprintf("holds %s, but %s was asked for", sig.content, wanted), fmt.Sprintf("Use a PersistentVolume with fsType %s", fsType))
	}
	return refuse(s, fmt.Sprintf("holds %s, not %s", sig.describe(), wanted), "Use it with volumeMode Block")
}

// refuseUsed refuses a disk that has nothing to mount and is not blank.
func refuseUsed(s Source, sampled sample) error {
	const ifUnwanted = "run mkfs on it from a repair pod"
	if len(sampled.superblocks) == 0 {
		found := fmt.Sprintf("data at byte %d", sampled.data)
		if sampled.data < 0 {
			found = fmt.Sprintf("zeros at byte %d and noise or ciphertext at byte %d", sampled.zeros, sampled.noise)
		}
		return refuse(s, "has no filesystem but was used before: it has "+found,
			"Restore it from a snapshot, or use it with volumeMode Block. If the data is not wanted, "+ifUnwanted)
	}
	sb := sampled.superblocks[0]
	if sb.primary && sb.unfinished {
		return refuse(s, fmt.Sprintf("holds an unfinished %s that this node has no record of making", sb.family), "If it was never used, "+ifUnwanted)
	}
	return refuse(s, fmt.Sprintf("holds a damaged filesystem: it has a superblock of %s at byte %d, but no sound primary one", sb.family, sb.offset),
		fmt.Sprintf("Take a snapshot, then run `%s` from a repair pod", sb.repairCommand()))
}

// describePartitions gives the user what they need to choose a partition.
func (h *Host) describePartitions(disk devnum) string {
	const maxListed = 8
	partitions := h.disks.partitions(disk)
	if len(partitions) == 0 {
		return "no partition that the kernel has found"
	}
	var list []string
	for _, p := range partitions[:min(len(partitions), maxListed)] {
		list = append(list, fmt.Sprintf("partition %d (%d MiB, %s)", p.index, h.disks.size(p.number)/mib, h.describeContent(p.number)))
	}
	if more := len(partitions) - maxListed; more > 0 {
		list = append(list, fmt.Sprintf("%d more", more))
	}
	return strings.Join(list, ", ")
}

func (h *Host) describeContent(n devnum) string {
	const unreadable = "not readable"
	name, err := h.disks.devNodeOf(n)
	if err != nil {
		return unreadable
	}
	d, err := openNode(name)
	if err != nil {
		return unreadable
	}
	defer d.close()
	head, err := d.read(0, pageBytes)
	if err != nil {
		return unreadable
	}
	sig, err := readSignature(d, head)
	if err != nil {
		return unreadable
	}
	return cmp.Or(sig.describe(), "no filesystem")
}
