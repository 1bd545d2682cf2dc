package doctor

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
)

// checkDriverNames finds the objects that were meant for Cleat, and that no driver will ever serve.
func (ch *checker) checkDriverNames() {
	check := func(kind, object, name, next string) {
		if meant, mistyped := ch.drivers.Mistyped(name); mistyped && ch.csiDrivers[name] == nil {
			c := ch.record("driver-name", Problem, "%s %s names the driver %q, which nothing serves: did you mean %s?", kind, object, name, meant)
			c.Next, c.Objects = next, []string{object}
		}
	}
	for _, class := range ch.all.classes {
		check(storageClass, class.Name, class.Provisioner, corrections[storageClass])
	}
	for _, class := range ch.all.attributeClasses {
		check(attributesClass, class.Name, class.DriverName, corrections[attributesClass])
	}
	for _, class := range ch.all.snapshotClasses {
		check(snapshotClass, class.Name, class.Driver, corrections[snapshotClass])
	}
	for _, class := range ch.all.groupClasses {
		check(groupClass, class.Name, class.Driver, corrections[groupClass])
	}
	for _, pv := range ch.all.volumes {
		if pv.Spec.CSI != nil {
			check("PersistentVolume", pv.Name, pv.Spec.CSI.Driver, "Create it again with the right name, with Retain set first.")
		}
	}
}

// nodeZones are the zones that have a node which Cleat serves.
func (ch *checker) nodeZones() []string {
	zones := map[string]bool{}
	for _, node := range ch.nodes {
		if zone := kubeapi.NodeZone(node); zone != "" && kubeapi.Serves(node) {
			zones[zone] = true
		}
	}
	return slices.Sorted(maps.Keys(zones))
}

func isMultiAZ(class *storagev1.StorageClass) bool {
	return kubeapi.Parameter(class.Parameters, "configurationType") != ""
}

const zonesCheck = "class-zones"

func (ch *checker) checkZones() {
	zones := ch.nodeZones()
	for _, class := range ch.classes {
		allowed := kubeapi.ClassZones(class)
		ch.checkTopologyKeys(class)
		if !ch.checkZoneNames(storageClass, class.Name, allowed, zones) || len(zones) == 0 {
			continue
		}
		onOffer := filter(zones, func(zone string) bool { return len(allowed) == 0 || slices.Contains(allowed, zone) })
		if len(onOffer) == 0 {
			ch.record(zonesCheck, Warning, "StorageClass %s allows only %s, where the cluster has no node now.", class.Name, strings.Join(allowed, " and "))
		} else if len(onOffer) == 1 && isMultiAZ(class) {
			ch.record(zonesCheck, Problem, "StorageClass %s is Multi-AZ, which needs two zones, and only %s is on offer.", class.Name, onOffer[0]).Next =
				"Run a node in a second zone, and list both if the class has allowedTopologies."
		}
	}
	for kind, classes := range [][]kubeapi.SnapshotClass{ch.snapshotClasses, ch.groupClasses} {
		for _, class := range classes {
			named := strings.Fields(strings.ToLower(strings.ReplaceAll(kubeapi.Parameter(class.Parameters, "fastSnapshotRestoreAvailabilityZones"), ",", " ")))
			ch.checkZoneNames([]string{snapshotClass, groupClass}[kind], class.Name, named, zones)
		}
	}
	for _, pv := range ch.volumes {
		for _, zone := range kubeapi.VolumeZones(pv) {
			if !kubeapi.IsZone(zone) && !slices.Contains(zones, zone) {
				ch.record("volume-zones", Problem, "PersistentVolume %s is tied to %q, which is no zone%s", pv.Name, zone, kubeapi.Suggest(zone, zones)).Next =
					"Create it again with the volume's zone, with Retain set first."
			}
		}
	}
}

// checkZoneNames reports the names that cannot be zones of the cluster's region, and returns true if there is none.
func (ch *checker) checkZoneNames(kind, class string, named, zones []string) bool {
	region := ""
	for _, node := range ch.nodes {
		region = cmp.Or(region, node.Labels[corev1.LabelTopologyRegion])
	}
	wrong := filter(named, func(zone string) bool {
		return !slices.Contains(zones, zone) && (!kubeapi.IsZone(zone) || !strings.HasPrefix(zone, region))
	})
	for _, zone := range wrong {
		ch.record(zonesCheck, Problem, "%s %s names %q, which is no zone of %s%s", kind, class, zone, cmp.Or(region, "AWS"), kubeapi.Suggest(zone, zones)).Next = corrections[kind]
	}
	return len(wrong) == 0
}

func (ch *checker) checkTopologyKeys(class *storagev1.StorageClass) {
	known := []string{keys.TopologyZone, keys.TopologyLegacyZone, keys.TopologyZoneID, corev1.LabelFailureDomainBetaZone}
	for _, term := range class.AllowedTopologies {
		for _, e := range term.MatchLabelExpressions {
			labelled := slices.ContainsFunc(ch.nodes, func(node *corev1.Node) bool { _, has := node.Labels[e.Key]; return has })
			if nearest, near := kubeapi.Nearest(e.Key, known, 3); near && nearest != e.Key && !labelled {
				ch.record(zonesCheck, Problem, "StorageClass %s has the topology key %q, which no node has: did you mean %s?", class.Name, e.Key, nearest).Next = corrections[storageClass]
			}
		}
	}
}
