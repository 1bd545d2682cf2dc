package explain

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// nearlyFull is the percentage from which a filesystem gets a warning.
const nearlyFull = 90

// filesystem returns how full the volume is, and false unless the node has just seen it working.
func (vs *volumeState) filesystem() (filesystem usage.Filesystem, working bool) {
	if n := vs.nodes[vs.targetNode()]; n != nil && n.usage != nil {
		filesystem, working = n.usage.Volumes[vs.id]
	}
	return filesystem, working
}

// percent rounds up, as df does.
func percent(a usage.Amount) int64 {
	if a.Total() <= 0 {
		return 0
	}
	return (100*a.Used + a.Total() - 1) / a.Total()
}

func (vs *volumeState) spaceFinding() Step {
	f, measured := vs.filesystem()
	if !measured || !vs.inUse() || vs.readOnly() {
		return Step{}
	}
	// Writes fail before the last block or inode is taken. But 1% of a large volume is plenty.
	const fewBytes, fewInodes = volume.GiB, 1000
	bytes, inodes := percent(f.Bytes), percent(f.Inodes)
	step := Step{Detail: fmt.Sprintf("%d%% of its bytes and %d%% of its inodes are used", bytes, inodes)}
	switch {
	case bytes == 100 && f.Bytes.Available < fewBytes:
		return step.blocked(diskFull, vs.growAdvice("The filesystem is full, so writes fail."))
	case inodes == 100 && f.Inodes.Available < fewInodes:
		return step.blocked(inodesFull, vs.growAdvice("The filesystem has no inode left, so no file can be created. A larger volume has more."))
	case bytes >= nearlyFull:
		return step.warned(diskFull, vs.growAdvice("The filesystem is nearly full."))
	case inodes >= nearlyFull:
		return step.warned(inodesFull, vs.growAdvice("The filesystem has few inodes left. A larger volume has more."))
	}
	return Step{}
}

func (vs *volumeState) readOnly() bool {
	return slices.ContainsFunc(vs.pod.Spec.Volumes, func(v corev1.Volume) bool {
		return vs.matches(vs.pod, v) && v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ReadOnly
	})
}

// growAdvice never advises deleting files by hand: what fills a database's volume is often its log, which it needs.
func (vs *volumeState) growAdvice(cause string) advice {
	const freeSpace = "have the application free some space"
	a := advice{cause: cause}
	if vs.claim == nil {
		a.next = "A volume with no claim cannot be grown through Kubernetes: " + freeSpace + "."
		return a
	}
	has := vs.claim.Status.Capacity.Storage().Value()
	gib := (has + has/2 + volume.GiB - 1) / volume.GiB
	if vs.ebs != nil && vs.ebs.MaxGiB() > 0 {
		gib = min(gib, int64(vs.ebs.MaxGiB()))
	}
	switch {
	case vs.claim.Spec.Resources.Requests.Storage().Value() > has:
		a.next = "The claim already asks for more: see the resize. Until then, " + freeSpace + "."
	case gib*volume.GiB <= has:
		a.next = "The volume is as large as its type allows: " + freeSpace + ", or change the type with a VolumeAttributesClass."
	case vs.classMissing || kubeapi.ClassName(vs.claim) == "":
		a.next = "A claim can grow only if it names a StorageClass that exists and has allowVolumeExpansion: true. Create that if it names one, or " + freeSpace + "."
	case vs.class != nil && !ptr.Deref(vs.class.AllowVolumeExpansion, false):
		a.next = "Its StorageClass does not let claims grow. Allow that, then ask again:"
		a.command = fmt.Sprintf(`kubectl patch storageclass %s -p '{"allowVolumeExpansion":true}'`, vs.class.Name)
	default:
		a.next = "Grow the claim, which needs no restart. A volume never shrinks, and EBS allows four changes in 24 hours" + prefixed(": ", vs.allowance(), "") + ". For half as much again:"
		a.command = fmt.Sprintf(`kubectl patch pvc -n %s %s -p '{"spec":{"resources":{"requests":{"storage":"%dGi"}}}}'`, vs.namespace, vs.claimName, gib)
	}
	return a
}
