package kubeapi

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

const inTreeProvisioner = "kubernetes.io/aws-ebs"

// IsEBSClass reports whether this driver provisions the class's volumes.
func IsEBSClass(class *storagev1.StorageClass) bool {
	return DriverOfClass(class) == volume.DriverName
}

// DriverOfClass is the CSI driver that provisions a class's volumes. Kubernetes sends those of the in-tree EBS plugin to one too.
func DriverOfClass(class *storagev1.StorageClass) string {
	if class.Provisioner == inTreeProvisioner {
		return volume.DriverName
	}
	return class.Provisioner
}

// ClassName is the name of a claim's StorageClass, or "".
func ClassName(claim *corev1.PersistentVolumeClaim) string {
	if name, ok := claim.Annotations[corev1.BetaStorageClassAnnotation]; ok || claim.Spec.StorageClassName == nil {
		return name
	}
	return *claim.Spec.StorageClassName
}

// Parameter is the value of a class's parameter, whose key may be in any letter case.
func Parameter(parameters map[string]string, key string) string {
	for typed, value := range parameters {
		if strings.EqualFold(strings.TrimSpace(typed), key) {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

var zoneKeys = []string{keys.TopologyZone, keys.TopologyLegacyZone, corev1.LabelFailureDomainBetaZone}

// NodeZone is the zone in a node's labels, or "".
func NodeZone(node *corev1.Node) string { return labelledZone(node.Labels) }

func labelledZone(labels map[string]string) string {
	return cmp.Or(labels[zoneKeys[0]], labels[zoneKeys[1]], labels[zoneKeys[2]])
}

// VolumeZone is the one zone to which a PersistentVolume is tied, or "".
func VolumeZone(pv *corev1.PersistentVolume) string {
	if zones := VolumeZones(pv); len(zones) == 1 {
		return zones[0]
	}
	return ""
}

// VolumeZones are the zones in which a PersistentVolume lets its pods run, sorted. A Multi-AZ volume's has two.
func VolumeZones(pv *corev1.PersistentVolume) (zones []string) {
	if affinity := pv.Spec.NodeAffinity; affinity != nil && affinity.Required != nil {
		for _, term := range affinity.Required.NodeSelectorTerms {
			for _, e := range term.MatchExpressions {
				if slices.Contains(zoneKeys, e.Key) && e.Operator == corev1.NodeSelectorOpIn {
					zones = append(zones, e.Values...)
				}
			}
		}
	}
	if zone := labelledZone(pv.Labels); len(zones) == 0 && zone != "" {
		return []string{zone}
	}
	slices.Sort(zones)
	return slices.Compact(zones)
}

// ClassZones are the zones that a class's allowedTopologies name, sorted.
func ClassZones(class *storagev1.StorageClass) (zones []string) {
	for _, term := range class.AllowedTopologies {
		for _, e := range term.MatchLabelExpressions {
			if slices.Contains(zoneKeys, e.Key) {
				zones = append(zones, e.Values...)
			}
		}
	}
	slices.Sort(zones)
	return slices.Compact(zones)
}

// InstanceOf is the EC2 instance in a node's providerID, or "".
func InstanceOf(node *corev1.Node) volume.InstanceID {
	if _, id := kube.Provider(node); id.Valid() {
		return id
	}
	return ""
}

// ReadyCondition is a node's Ready condition. Its status is empty if the node has none.
func ReadyCondition(node *corev1.Node) corev1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition
		}
	}
	return corev1.NodeCondition{}
}
