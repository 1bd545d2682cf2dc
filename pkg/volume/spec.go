package volume

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

const defaultSizeGiB = 100

// Request is a request for a new volume.
type Request struct {
	Name     string
	Class    Class
	Capacity Capacity
	// Placements are where the volume may be, the best first. None means anywhere.
	Placements  []Placement
	Source      Source
	MultiAttach bool
}

// Spec is a Request worked out in EC2's terms.
type Spec struct {
	Name string
	// Claim is the claim that the volume is for. It is empty if the provisioner did not name one.
	Claim Claim
	Settings
	Placements         []Placement
	Source             Source
	MultiAttach        bool
	Encrypted          bool
	KMSKey             string
	InitializationRate int32
	Tags               map[string]string
	// MultiAZ asks for a standby replica in one of the Standbys.
	MultiAZ bool
	// TrimOnAttach is empty for the type's default.
	TrimOnAttach Trim

	capacity    Capacity
	unencrypted bool // the class sets encrypted to false, which differs from leaving it out
}

// Spec checks the request against EBS's rules, and works out the volume's figures and tags.
func (r Request) Spec(ctx context.Context, tagging Tagging) (Spec, error) {
	c := r.Class
	s := Spec{
		Name: r.Name, Claim: c.Claim(), Placements: r.Placements, Source: r.Source, MultiAttach: r.MultiAttach,
		KMSKey: c.kmsKey, Encrypted: c.kmsKey != "" || c.encrypted == "true",
		MultiAZ: c.multiAZ, TrimOnAttach: c.trim,
		capacity: r.Capacity, unencrypted: c.encrypted == "false",
	}
	c.warnings.send(ctx)
	l, known := limitsOf(c.Type, Placement{})
	if r.MultiAttach && known && !l.multiAttach {
		return s, Invalid.Errorf("ReadWriteMany needs Multi-Attach, which type %s does not have: use io2 or io2a", c.Type)
	}
	if err := s.checkMultiAZ(ctx); err != nil {
		return s, err
	}
	if rate := c.initializationRate; rate != 0 && (rate < 100 || rate > 300) {
		return s, Invalid.Errorf("volumeInitializationRate %d is not possible: use 100 to 300 MiB/s", rate)
	}
	if r.Source.Snapshot != "" {
		s.InitializationRate = c.initializationRate
	}
	size, err := r.Capacity.GiB(max(defaultSizeGiB, l.minGiB))
	if err != nil {
		return s, err
	}
	if s.Settings, err = c.settings(ctx, size, s.Best()); err != nil {
		return s, err
	}
	s.Tags, err = tagging.forVolume(ctx, r.Name, c)
	return s, err
}

// Best is the preferred placement, which is empty if any will do.
func (s Spec) Best() Placement {
	if len(s.Placements) == 0 {
		return Placement{}
	}
	return s.Placements[0]
}

func (s Spec) allows(p Placement) bool {
	return len(s.Placements) == 0 || slices.ContainsFunc(s.Placements, func(allowed Placement) bool {
		sameZone := allowed.Zone == p.Zone || (allowed.Zone == "" && allowed.ZoneID == p.ZoneID)
		return sameZone && allowed.OutpostARN == p.OutpostARN
	})
}

// otherKey reports whether a volume's key is certainly not the spec's. An alias cannot be compared without KMS.
func (s Spec) otherKey(v Volume) bool {
	return s.KMSKey != "" && !strings.Contains(s.KMSKey, "alias/") && !strings.HasSuffix(v.KMSKey, s.KMSKey)
}

// Accepts says why a volume that already has the spec's name is not what it asks for, or nil.
func (s Spec) Accepts(v Volume) error {
	var differs string
	switch {
	case !s.capacity.contains(v.SizeGiB):
		differs = fmt.Sprintf("it has %d GiB, not %d", v.SizeGiB, s.SizeGiB)
	case v.Type != s.Type:
		differs = fmt.Sprintf("its type is %s, not %s", v.Type, s.Type)
	case s.IOPS != 0 && v.IOPS != s.IOPS:
		differs = fmt.Sprintf("it has %d IOPS, not %d", v.IOPS, s.IOPS)
	case s.Throughput != 0 && v.Throughput != s.Throughput:
		differs = fmt.Sprintf("its throughput is %d MiB/s, not %d", v.Throughput, s.Throughput)
	case s.Encrypted && !v.Encrypted:
		differs = "it is not encrypted"
	case s.otherKey(v):
		differs = "it has the key " + v.KMSKey
	case v.MultiAttach != s.MultiAttach:
		differs = "its Multi-Attach setting differs"
	case v.Source != s.Source:
		differs = "its content has another source"
	case s.Source.Volume == "" && v.MultiAZ() != s.MultiAZ:
		differs = "its configurationType differs"
	case s.Source.Volume == "" && s.TrimOnAttach != "" && v.TrimOnAttach != "" && v.TrimOnAttach != s.TrimOnAttach:
		differs = "its trimOnAttach is " + string(v.TrimOnAttach)
	case !s.allows(v.Placement) && (!v.MultiAZ() || !s.allows(v.Standby)):
		differs = "it is in " + v.Zone
	default:
		return nil
	}
	return Exists.Errorf("volume %s already has the name %q, but %s: use another name, or delete that volume", v.ID, s.Name, differs)
}

// CanClone says why the spec cannot be met by a copy of source, or nil.
func (s Spec) CanClone(source Volume) error {
	switch {
	case !s.allows(source.Placement):
		return Exhausted.Because(ZoneMismatch, "a clone stays in its source's zone, and %s is in %s: run the pod there, or restore a snapshot instead", source.ID, source.Zone)
	case s.SizeGiB < source.SizeGiB:
		return OutOfRange.Errorf("a clone cannot be smaller than its source: ask for at least %d GiB", source.SizeGiB)
	case source.Encrypted && s.unencrypted:
		return Invalid.Errorf(`a clone of the encrypted volume %s is encrypted too: remove encrypted: "false" from the class`, source.ID)
	}
	return nil
}
