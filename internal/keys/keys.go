// Package keys spells the keys that Cleat shares with Kubernetes, the sidecars and aws-ebs-csi-driver.
// Volumes and clusters hold them, so none can ever change.
package keys

import "strings"

// DriverName is the name that Cleat shares with aws-ebs-csi-driver.
const DriverName = "ebs.csi.aws.com"

// Keys of the topology that nodes report and volumes are placed by.
const (
	TopologyZone       = "topology.kubernetes.io/zone"
	TopologyLegacyZone = "topology." + DriverName + "/zone"
	TopologyZoneID     = "topology.k8s.aws/zone-id"
	TopologyOS         = "kubernetes.io/os"
	TopologyPartition  = "topology." + DriverName + "/partition"
	TopologyRegion     = "topology." + DriverName + "/region"
	TopologyAccountID  = "topology." + DriverName + "/account-id"
	TopologyOutpostID  = "topology." + DriverName + "/outpost-id"
)

// Keys of the publish context, which the controller hands to the node.
const (
	PublishDevicePath = "devicePath"
	// PublishVolumeID is the EBS volume behind a node-local handle.
	PublishVolumeID = "volumeID"
	// PublishCopiedFrom is the snapshot or volume that the content came from. It is absent for a volume made empty.
	PublishCopiedFrom = "copiedFrom"
)

// Parameters that the sidecars add to a class's, or keep for themselves.
const (
	SidecarPrefix           = "csi.storage.k8s.io/"
	ParameterFilesystem     = SidecarPrefix + "fstype"
	ParameterClaimName      = SidecarPrefix + "pvc/name"
	ParameterClaimNamespace = SidecarPrefix + "pvc/namespace"
	ParameterPVName         = SidecarPrefix + "pv/name"

	ParameterSnapshotName      = SidecarPrefix + "volumesnapshot/name"
	ParameterSnapshotNamespace = SidecarPrefix + "volumesnapshot/namespace"
	ParameterSnapshotContent   = SidecarPrefix + "volumesnapshotcontent/name"

	ParameterGroupName      = SidecarPrefix + "volumegroupsnapshot/name"
	ParameterGroupNamespace = SidecarPrefix + "volumegroupsnapshot/namespace"
	ParameterGroupContent   = SidecarPrefix + "volumegroupsnapshotcontent/name"
)

// Tags by which volumes and snapshots are found, and IAM policies are scoped.
const (
	TagVolumeName     = "CSIVolumeName"
	TagSnapshotName   = "CSIVolumeSnapshotName"
	TagManaged        = DriverName + "/cluster"
	TagClaimName      = "kubernetes.io/created-for/pvc/name"
	TagClaimNamespace = "kubernetes.io/created-for/pvc/namespace"
	TagPVName         = "kubernetes.io/created-for/pv/name"

	// The members of a group have its name in TagSnapshotName, and these two: which volumes it is of, and which try took them.
	TagGroupVolumes = DriverName + "/group-volumes"
	TagGroupCut     = DriverName + "/group-cut"
	// TagGroupAlone marks a member that was taken by a call of its own, as one of a detached volume is.
	TagGroupAlone = DriverName + "/group-alone"

	// These three name the cluster: the first two in their value, and the last in the rest of its key.
	TagClusterName   = DriverName + "/cluster-name"
	TagLegacyCluster = "KubernetesCluster"
	TagClusterPrefix = "kubernetes.io/cluster/"
)

// The label "app" of the driver's pods.
const (
	AppController = "ebs-csi-controller"
	AppNodePlugin = "ebs-csi-node"
)

// StartupTaint keeps pods off a node until its plugin has registered.
const StartupTaint = DriverName + "/agent-not-ready"

// CleanID trims and lower-cases an id that someone pasted into a manifest.
func CleanID[ID ~string](id string) ID { return ID(strings.ToLower(strings.TrimSpace(id))) }
