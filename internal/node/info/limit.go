//go:build linux

package info

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"regexp"
	"sync"
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

// unset is the value of a flag that was not given.
const unset = -1

const (
	// lookupTimeout bounds each lookup for one NodeGetInfo, which kubelet calls every ten seconds.
	lookupTimeout = 2 * time.Second
	// ownerTTL is how long the owner of an attached volume is cached.
	ownerTTL = 5 * time.Minute
)

// limitConfig says how the limit is found.
type limitConfig struct {
	// fixed is --volume-attach-limit, and reserved is --reserved-volume-attachments.
	fixed, reserved int
	// types replaces the built-in figures.
	types typeLimits
	// sys is the machine's /sys.
	sys fs.FS
	// isOurs reports whether a volume has a VolumeAttachment on this node. It is nil without Kubernetes.
	isOurs func(context.Context, volume.ID) (bool, error)
	log    *slog.Logger
}

// counter works out how many CSI volumes this instance can hold: what its type allows, less the network
// interfaces and other volumes that it has now. The scheduler counts the CSI volumes itself.
type counter struct {
	config limitConfig

	mu      sync.Mutex
	owners  map[volume.ID]owner
	devices devices // the metadata source's last answer
	last    int
}

type owner struct {
	ours     bool
	cachedAt time.Time
}

// newCounter checks the flags.
func newCounter(c limitConfig) (*counter, error) {
	switch {
	case c.fixed < unset:
		return nil, fmt.Errorf("--volume-attach-limit=%d is not valid: give a count, or -1 to have it worked out", c.fixed)
	case c.reserved < unset:
		return nil, fmt.Errorf("--reserved-volume-attachments=%d is not valid: give a count, or -1 to have it worked out", c.reserved)
	case c.fixed != unset && c.reserved != unset:
		return nil, errors.New("--volume-attach-limit and --reserved-volume-attachments exclude each other: set one")
	}
	return &counter{config: c}, nil
}

// limit is at least 1, since CSI reads 0 as no limit. It calls read only for what the kernel does not show.
// If that fails or times out, it uses the last answer.
func (c *counter) limit(ctx context.Context, instanceType string, read deviceReader) int {
	if c.config.fixed != unset {
		return c.config.fixed
	}
	c.mu.Lock()
	defer c.mu.Unlock()

	local := readHardware(c.config.sys)
	metadata := sync.OnceValue(func() devices { return c.readDevices(ctx, read) })
	capacity, given := c.config.types[instanceType]
	if !given {
		capacity = capacityOf(instanceType, local.instanceStore)
	}
	if capacity.estimated && c.last == 0 {
		c.config.log.Warn("this build does not know the instance type, so its attach limit is an estimate; give the real one in --instance-type-limits",
			"type", instanceType, "estimate", capacity.volumes,
			"lookup", "aws ec2 describe-instance-types --query 'InstanceTypes[].EbsInfo.[MaximumEbsAttachments,AttachmentLimitType]' --instance-types "+instanceType)
	}
	reserved := c.config.reserved
	if reserved == unset {
		reserved = c.otherVolumes(ctx, local, metadata)
	}
	extraInterfaces := 0
	if capacity.shared {
		if local.interfaces == 0 {
			local.interfaces = metadata().interfaces
		}
		extraInterfaces = max(local.interfaces-1, 0)
	}

	limit := max(capacity.volumes-reserved-extraInterfaces, 1)
	if limit != c.last {
		c.last = limit
		c.config.log.Info("attach limit", "limit", limit, "type", instanceType,
			"maximum", capacity.volumes, "reserved", reserved, "extraInterfaces", extraInterfaces)
	}
	return limit
}

func (c *counter) readDevices(ctx context.Context, read deviceReader) devices {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	if now, err := read(ctx); err != nil {
		c.config.log.Warn("the attach limit uses older metadata", "error", err)
	} else {
		c.devices = now
	}
	return c.devices
}

// otherVolumes counts the volumes that are not the driver's, the root among them.
func (c *counter) otherVolumes(ctx context.Context, local hardware, metadata func() devices) int {
	switch {
	case len(local.xenDisks) > 0:
		return max(countOtherNames(local.xenDisks), 1)
	case len(local.volumes) > 0 && c.config.isOurs != nil:
		return max(c.countOtherIDs(ctx, local.volumes), 1)
	}
	return 1 + metadata().otherVolumes + countOtherNames(metadata().bootVolumes)
}

// countOtherIDs skips a volume whose owner is unknown. If it is the driver's, the scheduler already counts it.
func (c *counter) countOtherIDs(ctx context.Context, ids []volume.ID) (others int) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	owners := make(map[volume.ID]owner, len(ids))
	var failure error
	for _, id := range ids {
		o, known := c.owners[id]
		if !known || time.Since(o.cachedAt) >= ownerTTL {
			if ours, err := c.config.isOurs(ctx, id); err != nil {
				failure = err
			} else {
				o, known = owner{ours: ours, cachedAt: time.Now()}, true
			}
		}
		if !known {
			continue
		}
		owners[id] = o
		if !o.ours {
			others++
		}
	}
	c.owners = owners
	if failure != nil {
		c.config.log.Warn("the attach limit may miss a volume that was attached by hand", "error", failure)
	}
	return others
}

// csiName matches the device names that Cleat and aws-ebs-csi-driver hand out first. Images and launch templates use shorter ones.
var csiName = regexp.MustCompile(`^(/dev/)?xvd[a-d][a-z]$`)

func countOtherNames(names []string) (others int) {
	for _, name := range names {
		if !csiName.MatchString(name) {
			others++
		}
	}
	return others
}
