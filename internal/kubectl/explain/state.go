package explain

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// volumeState is all that is known about one volume. An object that is nil and not marked as missing could not be read.
type volumeState struct {
	namespace string
	claimName string // empty for a volume that is written into its pod
	id        volume.ID
	driver    keys.Driver
	// kubectlFlags and region go into the commands that are suggested.
	kubectlFlags, region string
	// now is the time by the API server's clock, which the nodes are taken to share.
	now   time.Time
	notes []string

	claim                                                      *corev1.PersistentVolumeClaim
	class                                                      *storagev1.StorageClass
	pv                                                         *corev1.PersistentVolume
	claimMissing, classMissing, pvMissing                      bool
	attributes                                                 *storagev1.VolumeAttributesClass
	attributesMissing, provisionerMissing, provisionerMistyped bool
	// source and clusterZones are read only for a claim that has no volume yet.
	source       *snapshotState
	clusterZones []string

	// unclaimed is set if the report is about a PersistentVolume that has no claim.
	unclaimed bool
	// retention is read only once the claim is being deleted. former is for the volume of an earlier claim of this name.
	retention, former *retention
	// doomed are the claims that go when the volume's pods end.
	doomed []string

	// pod is the pod that the report is about, if any. users are all pods that need the volume.
	pod   *corev1.Pod
	users []*corev1.Pod
	// siblings are the pod's volumes, this one included.
	siblings []*volumeState

	attachments                      []*storagev1.VolumeAttachment
	attachmentsKnown                 bool
	nodes                            map[string]*node
	claimEvents, podEvents, pvEvents []*corev1.Event
	controllerDown                   *Evidence

	ebs          *volume.Volume
	ebsMissing   bool
	modification volume.Modification
	status       volume.Status
}

type node struct {
	name               string
	object             *corev1.Node
	gone, unregistered bool
	// plugin says why the node plugin is not ready.
	plugin   *Evidence
	instance volume.InstanceID
	ec2      volume.Instance // zero unless EC2 showed it
	// events are read only for an unreachable node.
	events []*corev1.Event
	// usage and io are nil unless the node plugin has answered.
	usage    *usage.Report
	io       *usage.IOReport
	askError error
}

// findDriver sets the volume's driver and id. It returns false if the volume is known to be none of these drivers'.
func (vs *volumeState) findDriver(drivers kubeapi.Drivers) (ours bool) {
	switch {
	case vs.pv != nil:
		vs.driver, vs.id, ours = drivers.OfVolume(vs.pv)
	case vs.class != nil:
		if vs.driver, ours = drivers.OfClass(vs.class); !ours && vs.pvName() == "" && vs.provisionerMissing {
			vs.driver, vs.provisionerMistyped = drivers.Mistyped(vs.class.Provisioner)
			ours = vs.provisionerMistyped
		}
	case vs.claim != nil && kube.ProvisionerOf(vs.claim) != "":
		vs.driver, ours = drivers.Named(kube.ProvisionerOf(vs.claim))
	default:
		ours = true
	}
	return ours
}

// matches reports whether one of a pod's volumes is this one.
func (vs *volumeState) matches(pod *corev1.Pod, v corev1.Volume) bool {
	if inline := v.AWSElasticBlockStore; inline != nil {
		return kube.HandleID[volume.ID](inline.VolumeID) == vs.id
	}
	return vs.claimName != "" && kube.ClaimBehind(pod, v) == vs.claimName
}

// ephemeralNameTaken reports whether the claim has the name that the pod's ephemeral volume needs, but another owner.
func (vs *volumeState) ephemeralNameTaken() bool {
	return vs.pod != nil && !metav1.IsControlledBy(vs.claim, vs.pod) &&
		slices.ContainsFunc(vs.pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil && vs.matches(vs.pod, v) })
}

func (vs *volumeState) isUsedBy(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return vs.matches(pod, v) })
}

func (vs *volumeState) isAttachedBy(va *storagev1.VolumeAttachment) bool {
	a := kube.TargetOf(vs.driver, va)
	return (a.Inline != "" && a.Inline == vs.id) || (a.VolumeName != "" && a.VolumeName == vs.pvName())
}

func (vs *volumeState) pvName() string {
	switch {
	case vs.unclaimed:
		return vs.pv.Name
	case vs.claim == nil:
		return ""
	}
	return vs.claim.Spec.VolumeName
}

// targetNode is the node that the volume should be on, or "".
func (vs *volumeState) targetNode() string {
	if vs.pod == nil {
		return ""
	}
	return vs.pod.Spec.NodeName
}

func (vs *volumeState) nodeNames() (names []string) {
	if vs.targetNode() != "" {
		names = append(names, vs.targetNode())
	}
	for _, va := range vs.attachments {
		names = append(names, va.Spec.NodeName)
	}
	return names
}

// multiAttach reports whether several nodes may have the volume at once.
func (vs *volumeState) multiAttach() bool {
	return vs.claim != nil && slices.ContainsFunc(vs.claim.Status.AccessModes, func(mode corev1.PersistentVolumeAccessMode) bool {
		return mode == corev1.ReadWriteMany || mode == corev1.ReadOnlyMany
	})
}

// unreachable reports whether the node's kubelet has stopped posting status. Such a node unmounts nothing.
func (n *node) unreachable() bool {
	return n.gone || (n.object != nil && kubeapi.ReadyCondition(n.object).Status == corev1.ConditionUnknown)
}

// notReady reports whether the node's kubelet itself says that it is not ready.
func (n *node) notReady() bool {
	return n.object != nil && kubeapi.ReadyCondition(n.object).Status == corev1.ConditionFalse
}

// started reports whether kubelet is past mounting the pod's volumes.
func started(pod *corev1.Pod) bool {
	if c := podCondition(pod, corev1.PodReadyToStartContainers); c.Status != "" {
		return c.Status == corev1.ConditionTrue
	}
	return pod.Status.Phase == corev1.PodRunning
}

func podCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

// deletionRequested is when the pod's deletion was requested. Its deletionTimestamp is the end of the grace period.
func deletionRequested(pod *corev1.Pod) time.Time {
	at := pod.DeletionTimestamp.Time
	if grace := pod.DeletionGracePeriodSeconds; grace != nil {
		at = at.Add(-time.Duration(*grace) * time.Second)
	}
	return at
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }
