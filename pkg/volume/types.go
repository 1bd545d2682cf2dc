package volume

import (
	"cmp"
	"context"
	"maps"
	"regexp"
	"slices"
)

// limits are what EBS allows a volume type. A type with no maxIOPS or maxThroughput has no such setting.
type limits struct {
	minGiB, maxGiB   int32
	minIOPS, maxIOPS int32
	// baselineIOPS is what a volume of any size gets unasked. A type with IOPS and no baseline must be given a figure.
	baselineIOPS  int32
	iopsPerGiB    int32
	maxThroughput int32
	multiAttach   bool
}

const (
	gp2  Type = "gp2"
	gp3  Type = "gp3"
	gp3a Type = "gp3a"
	io1  Type = "io1"
	io2  Type = "io2"
	io2a Type = "io2a"
	st1  Type = "st1"
	sc1  Type = "sc1"

	gp3Baseline = 125 // MiB/s
)

// AWS gives no ratio of IOPS to size for gp3a and io2a, so they have that of gp3 and io2.
var typeLimits = map[Type]limits{
	gp3:        {minGiB: 1, maxGiB: 65536, minIOPS: 3000, maxIOPS: 80000, baselineIOPS: 3000, iopsPerGiB: 500, maxThroughput: 2000},
	gp3a:       {minGiB: 1, maxGiB: 65536, minIOPS: 1000, maxIOPS: 80000, baselineIOPS: 3000, iopsPerGiB: 500, maxThroughput: 2000},
	gp2:        {minGiB: 1, maxGiB: 16384},
	io1:        {minGiB: 4, maxGiB: 16384, minIOPS: 100, maxIOPS: 64000, iopsPerGiB: 50},
	io2:        {minGiB: 4, maxGiB: 65536, minIOPS: 100, maxIOPS: 256000, iopsPerGiB: 1000, multiAttach: true},
	io2a:       {minGiB: 4, maxGiB: 65536, minIOPS: 100, maxIOPS: 256000, iopsPerGiB: 1000, multiAttach: true},
	st1:        {minGiB: 125, maxGiB: 16384},
	sc1:        {minGiB: 125, maxGiB: 16384},
	"standard": {minGiB: 1, maxGiB: 1024},
}

var gp3OnOutposts = limits{minGiB: 1, maxGiB: 16384, minIOPS: 3000, maxIOPS: 16000, baselineIOPS: 3000, iopsPerGiB: 500, maxThroughput: 1000}

// limitsOf returns false for a type newer than this table, whose rules are left to EC2.
func limitsOf(t Type, p Placement) (limits, bool) {
	if t == gp3 && p.OutpostARN != "" {
		return gp3OnOutposts, true
	}
	l, ok := typeLimits[t]
	return l, ok
}

// MaxGiB is the largest size to which the volume can grow. It is 0 for a type whose rules are not known.
func (v Volume) MaxGiB() int32 {
	l, _ := limitsOf(v.Type, v.Placement)
	return l.maxGiB
}

var typeName = regexp.MustCompile(`^[a-z][a-z0-9-]{0,31}$`)

// volumeType leaves a type that is not in the table to EC2, which may have gained it since.
func volumeType(into *Type) setter {
	return func(value string) error {
		*into = Type(clean(value))
		if _, ok := typeLimits[*into]; ok || value == "" {
			return nil
		}
		known := slices.Sorted(maps.Keys(typeLimits))
		if !typeName.MatchString(string(*into)) {
			return Invalid.Errorf("use one of %v", known)
		}
		return suspectf("is none of the types that this version of Cleat knows, %v, so EC2 decides whether it is possible", known)
	}
}

func (l limits) checkSize(s Settings) error {
	if s.SizeGiB < l.minGiB || s.SizeGiB > l.maxGiB {
		return OutOfRange.Errorf("a %s volume has %d to %d GiB, not %d: ask for another size or type", s.Type, l.minGiB, l.maxGiB, s.SizeGiB)
	}
	return nil
}

func (l limits) needsIOPS() bool { return l.maxIOPS != 0 && l.baselineIOPS == 0 }

func (l limits) mostIOPS(sizeGiB int32) int32 {
	return max(l.minIOPS, l.baselineIOPS, min(l.maxIOPS, l.iopsPerGiB*sizeGiB))
}

// mostThroughput takes 0 for the baseline's IOPS.
func (l limits) mostThroughput(iops int32) int32 {
	return min(l.maxThroughput, max(cmp.Or(iops, l.baselineIOPS), l.minIOPS)/4)
}

// fitIOPS brings the wanted IOPS into what the type and size allow, and says so.
// A ratio is expected to fall short on a small volume, so that is said only of a figure that was named.
func (l limits) fitIOPS(ctx context.Context, s Settings, wanted int64, named bool) int32 {
	most := l.mostIOPS(s.SizeGiB)
	switch {
	case wanted > int64(most):
		Warn(ctx, ValueCapped, "%d IOPS were asked for, but a %s volume of %d GiB can have at most %d, so it gets %d", wanted, s.Type, s.SizeGiB, most, most)
		return most
	case wanted >= int64(l.minIOPS):
		return int32(wanted)
	case named:
		Warn(ctx, ValueCapped, "%d IOPS were asked for, but a %s volume has at least %d, so it gets %d", wanted, s.Type, l.minIOPS, l.minIOPS)
	}
	return l.minIOPS
}

// fitThroughput raises a figure under the baseline, as EC2 does, and lowers one that only the cap on IOPS rules out.
func (l limits) fitThroughput(ctx context.Context, s Settings, wanted int32, wantedIOPS int64) int32 {
	most := l.mostThroughput(s.IOPS)
	switch {
	case wanted < gp3Baseline:
		Warn(ctx, ValueCapped, "%d MiB/s were asked for, but a %s volume has at least %d, so it gets %d", wanted, s.Type, gp3Baseline, gp3Baseline)
		return gp3Baseline
	case wanted > most && wanted <= l.maxThroughput && int64(wanted) <= wantedIOPS/4:
		Warn(ctx, ValueCapped, "%d MiB/s were asked for, but a %s volume with %d IOPS can have at most %d, so it gets %d", wanted, s.Type, s.IOPS, most, most)
		return most
	}
	return wanted
}

func (l limits) checkThroughput(s Settings) error {
	if most := l.mostThroughput(s.IOPS); s.Throughput > most {
		return Invalid.Errorf("throughput %d is not possible: this %s volume can have %d to %d MiB/s (a quarter of its IOPS, up to %d)",
			s.Throughput, s.Type, gp3Baseline, most, l.maxThroughput)
	}
	return nil
}

// carriedIOPS and carriedThroughput keep a volume as fast as it was when its type changes, as far as the
// new type allows. EC2's own choice may be the baseline, and a correction would cost another modification.
func (l limits) carriedIOPS(old Settings, sizeGiB int32) int32 {
	return max(l.minIOPS, l.baselineIOPS, min(old.IOPS, l.mostIOPS(sizeGiB)))
}

func (l limits) carriedThroughput(old Settings, iops int32) int32 {
	return min(max(gp3Baseline, min(impliedThroughput(old), iops/4)), l.maxThroughput)
}

// impliedThroughput is the MiB/s that a volume can sustain, also when its type has no throughput setting.
// It may be 0 if that is about gp3's baseline or less.
func impliedThroughput(s Settings) int32 {
	switch {
	case s.Type == gp2 && s.SizeGiB > 170:
		return 250
	case s.Type == io1:
		return max(min(s.IOPS/4, 500), s.IOPS/64)
	case s.Type == io2 || s.Type == io2a:
		return s.IOPS / 4
	case s.Type == st1:
		return min(40*s.SizeGiB/1024, 500)
	case s.Type == sc1:
		return 12 * s.SizeGiB / 1024
	}
	return s.Throughput
}
