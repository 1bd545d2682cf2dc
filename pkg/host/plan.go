//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

// Plan is what a stage would do to a disk before it mounts it.
type Plan struct {
	// Format is set if the disk is blank, and Check if its filesystem records errors.
	Format, Check bool
}

// PlanStage says what Stage would do if the volume were not mounted, or returns the error that it would give.
// The volume may be in use by another driver, so it writes nothing, mounts nothing and never opens the disk exclusively.
func (h *Host) PlanStage(ctx context.Context, r StageRequest) (Plan, error) {
	// Callers share one attempt, so a hung disk blocks only one thread.
	answers := h.plans.DoChan(fmt.Sprint(r), func() (any, error) { return h.planStage(r) })
	select {
	case answer := <-answers:
		plan, _ := answer.Val.(Plan)
		return plan, answer.Err
	case <-ctx.Done():
		return Plan{}, fmt.Errorf("the disk of %s does not answer: %w", r.ID, ctx.Err())
	}
}

func (h *Host) planStage(r StageRequest) (Plan, error) {
	r, err := r.clean()
	if err != nil {
		return Plan{}, err
	}
	if err := r.Format.Check(r.Filesystem); err != nil && r.Filesystem != "" {
		return Plan{}, err
	}
	d, err := h.openDevice(r.Source)
	if err != nil {
		return Plan{}, notReady(r.ID, err)
	}
	defer d.close()
	if r.Filesystem == "" {
		return Plan{}, nil
	}
	found, err := h.probe(d, r.Source, r.Filesystem)
	switch {
	case err != nil:
		return Plan{}, err
	case found.mount == nil && r.ReadOnly:
		return Plan{}, refuse(r.Source, "has no filesystem", readOnlyIsNotFormatted)
	case !kernelHas(r.Filesystem):
		return Plan{}, refuse(r.Source, fmt.Sprintf("needs %s, which this node's kernel lacks", r.Filesystem), "Run the pod on a node that has it")
	}
	if name, bad := unparsableOption(r.Filesystem, filesystemOptions(r.Options)); bad {
		return Plan{}, refuseOption(r, name, "")
	}
	if found.mount == nil {
		return Plan{Format: true}, h.checkFormat(r)
	}
	return h.planMount(d, r, *found.mount)
}

func (h *Host) planMount(d *device, r StageRequest, sb superblock) (Plan, error) {
	table, err := readMounts()
	if err != nil {
		return Plan{}, err
	}
	mounted := slices.ContainsFunc(table, func(m mountPoint) bool { return familyOf(m.fsType) != "" && h.disks.backingOf(m).number == d.number })
	// A mount is proof that the kernel has the features, whatever its version says.
	if kernel, known := runningKernel(); known && !mounted {
		if name, since := sb.featureNewerThan(kernel, r.ReadOnly); name != "" {
			return Plan{}, refuse(r.Source, fmt.Sprintf("has the %s feature %s, which came with Linux %d.%d", sb.family, name, since.major, since.minor),
				"Run the pod on a node with a newer kernel")
		}
	}
	needsCheck := sb.hasErrors && (!mounted || !sb.onlyUnclean)
	return Plan{Check: needsCheck && !r.ReadOnly}, h.refuseBtrfsDuplicate(d, r.Source, sb)
}

// kernelHas is true in doubt: a kernel before 5.2 cannot be asked.
func kernelHas(fs volume.Filesystem) bool {
	fd, err := unix.Fsopen(string(fs), unix.FSOPEN_CLOEXEC)
	if err == nil {
		_ = unix.Close(fd)
	}
	return !errors.Is(err, unix.ENODEV)
}
