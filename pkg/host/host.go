//go:build linux

package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cleat/cleat/internal/keyed"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/volume"
)

// Config says how a Host works. Only StateDir is required.
type Config struct {
	// StateDir keeps the records of unfinished work. It must outlive the process and a reboot.
	StateDir string
	Log      *slog.Logger
	// DriverName is the CSI driver whose mounts these are. The default is volume.DriverName.
	DriverName string
	// OldestKernel is the oldest Linux, such as "5.10", that must mount what is formatted here.
	OldestKernel string
	// LegacyXFS formats XFS for kernels older than 5.10, as aws-ebs-csi-driver's flag does.
	LegacyXFS bool
	// MaxFormats caps the formats and checks that run at once.
	MaxFormats int
	// FormatCopies allows formatting a restored or cloned volume whose content looks like noise.
	FormatCopies bool
	// MountPointPrefix makes Volumes also list each EBS disk that is mounted at a path with this prefix.
	MountPointPrefix string
	// DeviceWait is how long a call waits for a disk to appear or to grow.
	DeviceWait time.Duration
	// DevDir and SysDir are where the machine's /dev and /sys are mounted.
	DevDir, SysDir string
}

// The defaults of Config.
const (
	DefaultOldestKernel = "5.10"
	DefaultMaxFormats   = 2
	DefaultDeviceWait   = 5 * time.Second
)

// Host is this machine's disks and mounts. Calls for one volume run one at a time, in order of arrival.
type Host struct {
	config Config
	log    *slog.Logger
	disks  disks
	state  state
	// minKernel is the kernel whose features mkfs may use.
	minKernel version
	// memoryLimit is the container's, or 0 if it has none. It can change while the plugin runs.
	memoryLimit func() int64

	volumes                    keyed.Mutex[volume.ID]
	jobs                       *jobs
	healthChecks, thaws, plans singleflight.Group
	// unpublishing holds the targets, as kubelet names them, from their first Unpublish until one succeeds.
	unpublishing sync.Map
}

// New checks the configuration and makes the state directory.
func New(c Config) (*Host, error) {
	switch {
	case c.StateDir == "":
		return nil, errors.New("a state directory is required")
	case c.MaxFormats < 0:
		return nil, fmt.Errorf("the cap on concurrent formats is %d: use 1 or more", c.MaxFormats)
	case c.DeviceWait < 0:
		return nil, fmt.Errorf("the wait for a device is %s: use a positive time", c.DeviceWait)
	}
	c.DeviceWait, c.DriverName = cmp.Or(c.DeviceWait, DefaultDeviceWait), cmp.Or(c.DriverName, volume.DriverName)
	kernel, err := minKernel(cmp.Or(c.OldestKernel, DefaultOldestKernel))
	if err != nil {
		return nil, err
	}
	state, err := openState(c.StateDir)
	if err != nil {
		return nil, fmt.Errorf("state directory: %w", err)
	}
	log := cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	if err := state.makeDirs(); err != nil {
		log.Warn("no volume can be formatted until the state directory is writable", "error", err)
	}
	return &Host{
		config:    c,
		log:       log,
		disks:     disks{dev: cmp.Or(c.DevDir, "/dev"), sys: cmp.Or(c.SysDir, "/sys")},
		state:     state,
		minKernel: kernel,
		jobs:      newJobs(cmp.Or(c.MaxFormats, DefaultMaxFormats)),
		memoryLimit: func() int64 {
			return cgroupMemoryLimit(filepath.Join(cmp.Or(c.SysDir, "/sys"), "fs/cgroup"), attribute("/proc/self/cgroup"))
		},
	}, nil
}

// Source says which disk a request means.
type Source struct {
	// Handle is the CSI volume id. It differs from ID only for a node-local volume.
	Handle volume.ID
	ID     volume.ID
	// DevicePath is the name under which EC2 attached the volume. Only Xen guests use that name.
	DevicePath string
	// Partition is the partition to use, or 0 for the whole disk.
	Partition int
	// CopiedFrom is the snapshot or volume that the content came from, if there is one.
	CopiedFrom string
	// Provisioned is set if the volume was made for its claim, and so was never used in another volumeMode.
	Provisioned bool
}

// withVolumeLock runs work once the volume's earlier calls have ended.
func (h *Host) withVolumeLock(ctx context.Context, handle volume.ID, work func() error) error {
	var unlock func()
	if err := waitAndReport(ctx, func(ctx context.Context) (err error) {
		unlock, err = h.volumes.Lock(ctx, handle)
		return err
	}, func() string { return h.jobs.describeEarlierCall(handle) }); err != nil {
		return err
	}
	defer unlock()
	return retryable(work())
}

// retryable marks an operating system error as Unavailable: the work may be half done, so the caller must retry.
func retryable(err error) error {
	if err == nil || volume.KindOf(err) != volume.Internal || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return volume.Unavailable.Errorf("%w", err)
}

const (
	pollInterval = 10 * time.Millisecond
	// failedReadInterval is longer because the kernel logs each read that fails.
	failedReadInterval = 250 * time.Millisecond
)

// shortOf returns how long a call may wait, so that its error still reaches the caller before the deadline.
func shortOf(deadline time.Time) time.Duration { return time.Until(deadline) * 9 / 10 }

// poll repeats try until it succeeds or the time is up, and returns its last error.
func poll(ctx context.Context, limit time.Duration, try func() error) error {
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, shortOf(deadline))
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for {
		err := try()
		if err == nil {
			return nil
		}
		interval := pollInterval
		if errors.Is(err, errUnreadable) {
			interval = failedReadInterval
		}
		if sleep.For(ctx, interval) != nil {
			return err
		}
	}
}
