package driver

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// parsePlacements returns where a new volume may be, the best first.
func parsePlacements(requirement *csi.TopologyRequirement) ([]volume.Placement, error) {
	var placements []volume.Placement
	for _, topology := range slices.Concat(requirement.GetPreferred(), requirement.GetRequisite()) {
		p, err := parsePlacement(topology.GetSegments())
		if err != nil {
			return nil, err
		}
		if (p.Zone != "" || p.ZoneID != "") && !slices.Contains(placements, p) {
			placements = append(placements, p)
		}
	}
	if len(placements) == 0 && len(requirement.GetRequisite()) > 0 {
		return nil, volume.Invalid.Errorf("accessibility_requirements name no zone: use the key %s or %s", keys.TopologyZone, keys.TopologyZoneID)
	}
	return placements, nil
}

func parsePlacement(segments map[string]string) (volume.Placement, error) {
	get := func(key string) string { return strings.ToLower(strings.TrimSpace(segments[key])) }
	p := volume.Placement{Zone: cmp.Or(get(keys.TopologyZone), get(keys.TopologyLegacyZone)), ZoneID: get(keys.TopologyZoneID)}
	if legacy := get(keys.TopologyLegacyZone); legacy != "" && legacy != p.Zone {
		return p, volume.Invalid.Errorf("accessibility_requirements name both %q and %q as one topology's zone", p.Zone, legacy)
	}
	if outpost := get(keys.TopologyOutpostID); outpost != "" {
		partition, region, account := get(keys.TopologyPartition), get(keys.TopologyRegion), get(keys.TopologyAccountID)
		if partition == "" || region == "" || account == "" {
			return p, volume.Invalid.Errorf("accessibility_requirements name an Outpost without %s, %s and %s",
				keys.TopologyPartition, keys.TopologyRegion, keys.TopologyAccountID)
		}
		p.OutpostARN = fmt.Sprintf("arn:%s:outposts:%s:%s:outpost/%s", partition, region, account, outpost)
	}
	return p, nil
}

// toTopologies returns where the volume's pod may run: for a Multi-AZ volume, in either zone.
func toTopologies(v volume.Volume) []*csi.Topology {
	if v.MultiAZ() {
		return []*csi.Topology{toTopology(v.Placement), toTopology(v.Standby)}
	}
	return []*csi.Topology{toTopology(v.Placement)}
}

func toTopology(p volume.Placement) *csi.Topology {
	segments := map[string]string{keys.TopologyZone: p.Zone}
	if arn := strings.Split(p.OutpostARN, ":"); len(arn) == 6 {
		segments[keys.TopologyPartition], segments[keys.TopologyRegion], segments[keys.TopologyAccountID] = arn[1], arn[3], arn[4]
		segments[keys.TopologyOutpostID] = strings.TrimPrefix(arn[5], "outpost/")
	}
	return &csi.Topology{Segments: segments}
}
