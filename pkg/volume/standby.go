package volume

import (
	"cmp"
	"context"
	"regexp"
	"slices"
)

// multiAZ1 is EC2's name for a volume with one standby replica.
const multiAZ1 = "multi-az-1"

func configurationType(multiAZ *bool) setter {
	return func(value string) error {
		if *multiAZ = clean(value) == multiAZ1; !*multiAZ && value != "" {
			return Invalid.Errorf("use %s, or leave it out for a volume in one zone", multiAZ1)
		}
		return nil
	}
}

func (s Spec) checkMultiAZ(ctx context.Context) error {
	switch {
	case !s.MultiAZ:
	case s.Source.Volume != "":
		return Invalid.Errorf("EC2 cannot make a clone Multi-AZ: take a snapshot of the claim and restore that, or clone through a class with no configurationType")
	case s.Best().OutpostARN != "":
		return Invalid.Errorf("a volume on an Outpost cannot be Multi-AZ: use a class with no configurationType")
	case s.MultiAttach:
		Warn(ctx, ZoneMismatch, "a Multi-AZ volume is active in one zone at a time: keep the pods that share it in one zone, with a podAffinity")
	}
	return nil
}

// edgeZone matches a Local Zone or a Wavelength Zone, such as us-west-2-lax-1a.
var edgeZone = regexp.MustCompile(`\d-`)

// Standbys returns the zones that the request allows for the standby of a volume that is active in the given one, the best first.
// That is the next zone by name, in a ring. So all of a pod's volumes get the same two zones, and can move together.
func (s Spec) Standbys(active Placement) ([]Placement, error) {
	standbys := slices.DeleteFunc(slices.Clone(s.Placements), func(p Placement) bool {
		return !p.inOtherZoneThan(active) || p.OutpostARN != "" || edgeZone.MatchString(p.Zone)
	})
	if len(standbys) == 0 {
		return nil, Blocked.Because(ZoneMismatch, "configurationType %s needs two availability zones, and only %s is on offer: "+
			"run a node in a second zone, and list both if the class has allowedTopologies", multiAZ1, active.zoneName())
	}
	byName := func(a, b Placement) int { return cmp.Compare(a.zoneName(), b.zoneName()) }
	slices.SortFunc(standbys, byName)
	next, _ := slices.BinarySearchFunc(standbys, active, byName)
	return slices.Concat(standbys[next:], standbys[:next]), nil
}

func (p Placement) zoneName() string { return cmp.Or(p.Zone, p.ZoneID) }

// inOtherZoneThan is false for a zone's name against a zone's id, which may be the same zone.
func (p Placement) inOtherZoneThan(other Placement) bool {
	if p.Zone != "" && other.Zone != "" {
		return p.Zone != other.Zone
	}
	return p.ZoneID != "" && other.ZoneID != "" && p.ZoneID != other.ZoneID
}
