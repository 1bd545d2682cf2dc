//go:build linux

package host

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"os/exec"

	"github.com/cleat/cleat/pkg/volume"
)

// prepare leaves the device with a filesystem that is fit to mount, and returns its superblock.
// noFormat, if set, says why a disk that has none is refused.
func (h *Host) prepare(ctx context.Context, d *device, r StageRequest, noFormat string) (superblock, error) {
	probe := func() (probeResult, error) {
		v, err := h.probe(d, r.Source, r.Filesystem)
		if err == nil && v.mount == nil && noFormat != "" {
			err = refuse(r.Source, "has no filesystem", noFormat)
		}
		return v, err
	}
	needsCheck := func(sb *superblock) bool { return sb.hasErrors && !r.ReadOnly }

	v, err := probe()
	if err == nil && v.mount != nil && needsCheck(v.mount) {
		err = h.refusePausedCheck(r.Source)
	}
	if err == nil && (v.mount == nil || needsCheck(v.mount)) {
		var waited bool
		if waited, err = h.jobs.acquire(ctx, r.ID); err != nil {
			return superblock{}, err
		}
		defer h.jobs.release()
		if waited {
			v, err = probe() // The wait may have been long, so the disk may have changed.
		}
	}
	if err == nil && v.mount == nil {
		v.mount, err = h.format(ctx, d, r, v.redo)
	}
	if err != nil {
		return superblock{}, err
	}
	// From here on the disk may get data, so no record may remain that would allow another format.
	if err := h.state.deleteFormatRecord(r.Source); err != nil {
		return superblock{}, err
	}
	if needsCheck(v.mount) {
		err = h.check(ctx, d, r.Source)
	}
	return *v.mount, err
}

// format makes the filesystem. Before mkfs writes anything, the filesystem's UUID is synced to the node
// and to the disk. That distinguishes the remains of a killed mkfs from anyone else's data.
func (h *Host) format(ctx context.Context, d *device, r StageRequest, record *formatRecord) (*superblock, error) {
	if held, err := d.heldExclusively(); err != nil {
		return nil, err
	} else if held {
		return nil, h.busy(r.ID, "cannot be formatted", d.number)
	}
	if record == nil {
		// No mkfs writes to this part of a disk: it is short of the 2 MiB that they clear at the end.
		record = &formatRecord{Version: stateVersion, UUID: newUUID(), StampOffset: pageOf(max(d.size-3*mib, d.size/2))}
	}
	tool, args, err := h.mkfsCommand(r.Filesystem, r.Format, record.UUID)
	if err != nil {
		return nil, err
	}
	args = append(args, d.path)
	if err := dryRunMkfs(r, tool, args); err != nil {
		return nil, err
	}
	if err := h.checkFormat(r); err != nil {
		return nil, err
	}
	if err := h.state.saveFormat(r.Source, *record); err != nil {
		return nil, err
	}
	if err := d.writePage(record.StampOffset, record.stamp()); err != nil {
		return nil, err
	}
	h.log.Info("formatting", "volume", r.ID, "device", d.path, "filesystem", r.Filesystem, "uuid", record.UUID)
	if err := h.runMkfs(ctx, d, r.Source, exec.Command(tool, args...)); err != nil {
		if volume.ReasonOf(err) == "" {
			err = fmt.Errorf("format %s: %w", r.ID, err)
		}
		return nil, err
	}
	if err := d.file.Sync(); err != nil {
		return nil, err
	}
	head, err := d.read(0, primaryBytes)
	if err != nil {
		return nil, err
	}
	made, ok := primaryOf(familyOf(r.Filesystem), superblocksIn(head, 0))
	if !ok || made.unfinished || made.uuid != record.UUID {
		return nil, fmt.Errorf("%s succeeded, but %s does not hold the new filesystem", tool, d.path)
	}
	return &made, nil
}

func (h *Host) runMkfs(ctx context.Context, d *device, s Source, cmd *exec.Cmd) error {
	before := h.disks.activity(d.number).Writes.Bytes
	j := &job{id: s.ID, kind: formatJob, progress: func() string {
		return fmt.Sprintf("has written %d MiB", (h.disks.activity(d.number).Writes.Bytes-before)/mib)
	}}
	defer h.jobs.track(ctx, s.Handle, j)()
	return h.runJob(j, cmd)
}

func (r formatRecord) stamp() []byte { return []byte("cleat format " + r.UUID + "\n") }

func newUUID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // It never fails.
	b[6], b[8] = b[6]&0x0F|0x40, b[8]&0x3F|0x80
	return formatUUID(b[:])
}

// interruptedFormat returns this node's record of a format, if the disk holds only that format's remains.
//
// The record alone is not enough. The plugin may have died after mkfs finished, and the volume
// may since have been used on another node and been damaged there.
func (h *Host) interruptedFormat(d *device, s Source, sampled sample) (*formatRecord, error) {
	record, ok := h.state.format(s)
	if !ok || record.StampOffset+pageBytes > d.size {
		return nil, nil
	}
	page, err := d.read(record.StampOffset, pageBytes)
	if err != nil || !bytes.HasPrefix(page, record.stamp()) {
		return nil, err
	}
	for _, sb := range sampled.superblocks {
		primary, hasPrimary := primaryOf(sb.family, sampled.superblocks)
		unused := hasPrimary && primary.unfinished
		if sb.family == volume.Ext4 && !hasPrimary {
			if unused, err = sb.journalUnused(d.size, d.read); err != nil {
				return nil, err
			}
		}
		if !unused || sb.uuid != record.UUID {
			return nil, nil
		}
	}
	return &record, nil
}
