package volume

import (
	"cmp"
	"context"
	"math"
	"strconv"
)

// Change is a request to modify a volume's size, type, performance or trimOnAttach. The zero value asks for nothing.
type Change struct {
	// SizeGiB is the least size wanted.
	SizeGiB int32

	performance
	keepRatio, dropRatio bool
	// catchUp is what the volume's classes ask for. See CatchUp.
	catchUp performance
}

// CatchUp returns a change that, merged with a larger size, raises IOPS and throughput that the smaller size had capped
// towards what the volume's StorageClass and VolumeAttributesClass name. It asks for nothing by itself.
func CatchUp(storageClass, attributesClass map[string]string) Change {
	var p performance
	if class, err := ParseClass(withoutSidecarKeys(storageClass), nil); err == nil && len(storageClass) > 0 {
		p = class.performance
	}
	if mutation, err := ParseMutation(attributesClass); err == nil {
		p = p.overlay(mutation.performance)
	}
	if p.iops == 0 {
		return Change{}
	}
	return Change{catchUp: performance{Type: p.Type, iops: p.iops, throughput: p.throughput}}
}

// caughtUp returns the change with the figures of catchUp that v lacks only for its size.
// A figure below its cap is one that somebody chose, and stays.
func (c Change) caughtUp(v Volume, l limits, s Settings) Change {
	p := c.catchUp
	atCap := v.IOPS == l.mostIOPS(v.SizeGiB) && p.iops > v.IOPS
	if !atCap || s.SizeGiB == v.SizeGiB || s.Type != v.Type || cmp.Or(p.Type, v.Type) != v.Type || c.wantedIOPS(s.SizeGiB) != 0 {
		return c
	}
	c.iops = min(p.iops, l.mostIOPS(s.SizeGiB))
	if c.throughput == 0 && l.maxThroughput != 0 && v.Throughput == l.mostThroughput(v.IOPS) && p.throughput > v.Throughput {
		c.throughput = min(p.throughput, l.mostThroughput(c.iops))
	}
	return c
}

// OnlyGrows reports whether the change asks for nothing but a size. Volumes never shrink, so such a change stays met.
func (c Change) OnlyGrows() bool { return c.performance == performance{} }

// And returns one change that meets both, or false if they contradict each other.
func (c Change) And(other Change) (Change, bool) {
	both := Change{
		SizeGiB:     max(c.SizeGiB, other.SizeGiB),
		performance: c.overlay(other.performance),
		keepRatio:   c.keepRatio || other.keepRatio,
		dropRatio:   c.dropRatio || other.dropRatio,
		catchUp:     cmp.Or(c.catchUp, other.catchUp),
	}
	return both, both.performance == other.overlay(c.performance) && (!both.keepRatio || !both.dropRatio)
}

// Target returns the settings that v has once the change is made. They equal v's if there is nothing to do.
func (c Change) Target(ctx context.Context, v Volume) (Settings, error) {
	s := v.Settings
	s.Type, s.SizeGiB = cmp.Or(c.Type, s.Type), max(c.SizeGiB, s.SizeGiB)
	l, known := limitsOf(s.Type, v.Placement)
	if !known {
		return c.uncheckedTarget(v, s), nil
	}
	if err := l.checkSize(s); err != nil {
		return s, err
	}
	c = c.caughtUp(v, l, s)
	wanted := c.wantedIOPS(s.SizeGiB)
	if (wanted != 0 && l.maxIOPS == 0) || (c.throughput != 0 && l.maxThroughput == 0) {
		return s, Invalid.Errorf("a %s volume cannot have the iops or throughput that is asked for: remove it, or change the type as well", s.Type)
	}
	if wanted == 0 && s.SizeGiB > v.SizeGiB && l.maxIOPS != 0 {
		wanted = c.iopsByRatio(v, s.SizeGiB)
	}
	if s.Type != v.Type {
		s.IOPS = l.carriedIOPS(v.Settings, s.SizeGiB)
	}
	if wanted != 0 {
		s.IOPS = l.fitIOPS(ctx, s, wanted, c.iops != 0)
	}
	if s.Type != v.Type {
		s.Throughput = l.carriedThroughput(v.Settings, s.IOPS)
	}
	if c.throughput != 0 {
		s.Throughput = l.fitThroughput(ctx, s, c.throughput, wanted)
	}
	if s != v.Settings && s.Throughput != 0 && l.maxThroughput != 0 {
		return s, l.checkThroughput(s)
	}
	return s, nil
}

// uncheckedTarget is for a type whose rules only EC2 knows. s has the type and the size.
func (c Change) uncheckedTarget(v Volume, s Settings) Settings {
	wanted := c.wantedIOPS(s.SizeGiB)
	if s.Type != v.Type {
		s.IOPS, s.Throughput = 0, 0 // the new type may have no such settings
	} else if wanted == 0 && s.SizeGiB > v.SizeGiB {
		wanted = c.iopsByRatio(v, s.SizeGiB)
	}
	s.IOPS, s.Throughput = cmp.Or(int32(min(wanted, math.MaxInt32)), s.IOPS), cmp.Or(c.throughput, s.Throughput)
	return s
}

// iopsByRatio returns the IOPS that keep the ratio in the volume's tags, or 0. Growth never lowers them.
func (c Change) iopsByRatio(v Volume, sizeGiB int32) int64 {
	ratio, err := strconv.ParseInt(clean(v.Tags[tagIOPSPerGiB]), 10, 32)
	keep := c.keepRatio || (!c.dropRatio && clean(v.Tags[tagKeepIOPSRatio]) == "true")
	if err != nil || !keep {
		return 0
	}
	return max(ratio*int64(sizeGiB), int64(v.IOPS))
}

// MetBy reports whether v needs no modification to meet the change.
func (c Change) MetBy(v Volume) bool {
	target, err := c.Target(context.Background(), v)
	return err == nil && target == v.Settings && (c.trim == "" || c.trim == v.TrimOnAttach)
}

// Request returns the settings to send to EC2, for a change that Target accepts. v may be stale, so a setting
// that the change names is sent even if v already has it. The others are sent only if they must change.
func (c Change) Request(v Volume) Settings {
	s, _ := c.Target(context.Background(), v)
	if s.SizeGiB == v.SizeGiB {
		s.SizeGiB = 0
	}
	if s.Type != v.Type {
		return s
	}
	s.Type = c.Type
	if s.IOPS == v.IOPS && c.wantedIOPS(v.SizeGiB) == 0 {
		s.IOPS = 0
	}
	if s.Throughput == v.Throughput && c.throughput == 0 {
		s.Throughput = 0
	}
	return s
}
