package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	// restoringAnnotation is on a restored claim until all of the backup's claims exist. Without it, a claim that was restored
	// earlier and has been written to since could be paired with one that is restored now.
	restoringAnnotation = keys.DriverName + "/restoring"
	// selectedNodeAnnotation makes the provisioner create the volume at once, in that node's zone.
	selectedNodeAnnotation = "volume.kubernetes.io/selected-node"
)

// Restore asks for the claims of a backup.
type Restore struct {
	workload.Scope
	// Backup names it. If that is empty, it is the newest ready backup of Source.
	Backup string
	Source workload.Ref
	// To takes the source's place in the claims' names. It, Zone and StorageClass are optional.
	To                 workload.Ref
	Zone, StorageClass string
	DryRun             bool
}

// Restored is the answer of `restore`.
type Restored struct {
	Backup string `json:"backup"`
	// For is the object that will take the claims up.
	For    workload.Ref    `json:"for"`
	Claims []RestoredClaim `json:"claims"`
	DryRun bool            `json:"dryRun"`
	Notes  workload.Notes  `json:"notes,omitempty"`
}

// RestoredClaim is one claim of a restore.
type RestoredClaim struct {
	Name     string            `json:"name"`
	Snapshot string            `json:"snapshot"`
	Size     resource.Quantity `json:"size"`
	// Existed is set if an earlier run made the claim.
	Existed bool `json:"existed"`

	object *corev1.PersistentVolumeClaim
}

// Run creates the claims. It creates none if any of their names is taken by another claim.
func (r Restore) Run(ctx context.Context) (Restored, error) {
	b, err := r.choose(ctx)
	if err != nil {
		return Restored{}, err
	}
	result := Restored{Backup: b.Name, For: b.Source, DryRun: r.DryRun}
	if r.To.Kind != "" && r.To.Kind != b.Source.Kind {
		return result, fmt.Errorf("%s is a backup of %s, so it cannot be restored to %s", b.Name, b.Source, r.To)
	} else if r.To.Name != "" {
		result.For.Name = r.To.Name
	}
	if err := r.describe(ctx, b, &result); err != nil {
		return result, err
	}
	if err := r.checkNames(ctx, b, &result); err != nil {
		return result, err
	}
	// The dry run finds a refusal before the first claim exists.
	if err := r.create(ctx, result.Claims, metav1.DryRunAll); err != nil || r.DryRun {
		return result, err
	}
	if err := r.create(ctx, result.Claims); err != nil {
		return result, err
	}
	for _, c := range result.Claims {
		if !metav1.HasAnnotation(c.object.ObjectMeta, restoringAnnotation) {
			continue
		}
		// The patch names the one key, since the provisioner adds annotations meanwhile.
		patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: null}}}`, restoringAnnotation)
		if _, err := r.CoreV1().PersistentVolumeClaims(r.Namespace).Patch(ctx, c.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return result, fmt.Errorf("marking the claim %s as restored: %w", c.Name, err)
		}
	}
	return result, nil
}

func (r Restore) choose(ctx context.Context) (*Backup, error) {
	if r.Backup == "" {
		listing, err := List(ctx, r.Scope, r.Source)
		if err != nil {
			return nil, err
		}
		for _, b := range slices.Backward(listing.Items) {
			if b.State == Ready {
				return &b, nil
			}
		}
		return nil, fmt.Errorf("%s has no ready backup in the namespace %s: see kubectl cleat backups", r.Source, r.Namespace)
	}
	switch b, err := find(ctx, r.Scope, r.Backup); {
	case err != nil:
		return nil, err
	case b == nil:
		return nil, fmt.Errorf("there is no backup %s in the namespace %s: see kubectl cleat backups", r.Backup, r.Namespace)
	case b.State != Ready:
		return nil, fmt.Errorf("the backup %s is not ready (%s)", b.Name, b.status())
	default:
		return b, nil
	}
}

func (r Restore) describe(ctx context.Context, b *Backup, result *Restored) error {
	nodes, err := r.nodesOfZone(ctx)
	if err != nil {
		return err
	}
	for _, g := range b.Groups {
		for _, name := range g.record.Omitted {
			result.Notes.Add("The backup does not hold the claim %s.", name)
		}
		i := slices.IndexFunc(nodes, func(node *storagev1.CSINode) bool {
			return slices.ContainsFunc(node.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == g.record.Driver })
		})
		if r.Zone != "" && i < 0 {
			return fmt.Errorf("no ready node in the zone %s runs %s", r.Zone, g.record.Driver)
		}
		for j, member := range g.Members {
			claim := r.claimObject(g.record, g.record.Claims[j], member, result.For)
			if b.Source.Kind != workload.Claim && claim.Name == result.For.Name+"-"+member.Claim {
				result.Notes.Add("The pod names the claim %s directly. Change its claimName to %s, or the copy would use the original's volume.", member.Claim, claim.Name)
			}
			if r.Zone != "" {
				metav1.SetMetaDataAnnotation(&claim.ObjectMeta, selectedNodeAnnotation, nodes[i].Name)
			}
			if len(validation.IsDNS1123Subdomain(claim.Name)) > 0 {
				return fmt.Errorf("%q cannot be the name of a claim: choose a shorter name for --to", claim.Name)
			}
			if err := r.checkClass(ctx, *claim.Spec.StorageClassName, g.record.Driver); err != nil {
				return err
			}
			result.Claims = append(result.Claims, RestoredClaim{Name: claim.Name, Snapshot: member.Snapshot, Size: member.Size, object: claim})
		}
	}
	return nil
}

func (r Restore) claimObject(group record, c claimRecord, member Member, to workload.Ref) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: c.Name, Labels: c.Labels, Annotations: maps.Clone(c.Annotations)},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: new(cmp.Or(r.StorageClass, c.Class)), VolumeAttributesClassName: c.AttributesClass, AccessModes: c.AccessModes, VolumeMode: c.VolumeMode,
			Resources:  corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: member.Size}},
			DataSource: &corev1.TypedLocalObjectReference{APIGroup: &kubeapi.SnapshotAPI.Group, Kind: "VolumeSnapshot", Name: member.Snapshot},
		},
	}
	// With the source's labels, a copy would be selected, and deleted, along with the source's claims.
	if to != group.Source {
		claim.Name, claim.Labels = renamed(c.Name, group, to.Name), nil
	}
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, restoringAnnotation, "true")
	return claim
}

// renamed is a claim's name for another owner. One that is not named after its pod gets the new name in front.
func renamed(claim string, group record, to string) string {
	oldPod, newPod := group.Source.Name, to
	switch group.Source.Kind {
	case workload.Claim:
		return to
	case workload.StatefulSet:
		oldPod, newPod = workload.PodName(oldPod, group.Ordinal), workload.PodName(to, group.Ordinal)
	default:
	}
	if template, ok := strings.CutSuffix(claim, "-"+oldPod); ok {
		return workload.ClaimName(template, newPod)
	}
	return to + "-" + claim
}

// nodesOfZone returns the CSINodes of the zone's ready nodes. The provisioner takes the zone from one.
func (r Restore) nodesOfZone(ctx context.Context) ([]*storagev1.CSINode, error) {
	if r.Zone == "" {
		return nil, nil
	}
	nodes, err := kubeapi.ByName[*corev1.Node](ctx, "nodes", r.CoreV1().Nodes())
	if err != nil {
		return nil, err
	}
	all, err := kubeapi.All[*storagev1.CSINode](ctx, "CSINodes", r.StorageV1().CSINodes(), kubeapi.Everything)
	return slices.DeleteFunc(all, func(csi *storagev1.CSINode) bool {
		node := nodes[csi.Name]
		return node == nil || kubeapi.NodeZone(node) != r.Zone || node.Spec.Unschedulable || kubeapi.ReadyCondition(node).Status != corev1.ConditionTrue
	}), err
}

// checkClass refuses a class under which the claim would stay pending for ever.
func (r Restore) checkClass(ctx context.Context, name, driver string) error {
	if name == "" {
		return errors.New("a claim of the backup had no StorageClass: pass --storage-class")
	}
	switch class, err := kube.Get(ctx, r.StorageV1().StorageClasses(), name); {
	case apierrors.IsForbidden(err):
		return nil
	case apierrors.IsNotFound(err):
		return fmt.Errorf("there is no StorageClass %s: create it, or pass --storage-class", name)
	case err != nil:
		return err
	case kubeapi.DriverOfClass(class) != driver:
		return fmt.Errorf("the StorageClass %s belongs to %s and the backup to %s: pass another --storage-class", name, class.Provisioner, driver)
	}
	return nil
}

// checkNames finds the claims that an earlier run made, and refuses any other claim of a wanted name.
func (r Restore) checkNames(ctx context.Context, b *Backup, result *Restored) error {
	existing, err := r.Claims(ctx)
	if err != nil {
		return err
	}
	missing := slices.ContainsFunc(result.Claims, func(c RestoredClaim) bool { return existing[c.Name] == nil })
	var taken []string
	for i, c := range result.Claims {
		switch claim := existing[c.Name]; {
		case claim == nil:
		case claim.DeletionTimestamp != nil || claim.Spec.DataSource == nil || claim.Spec.DataSource.Name != c.Snapshot,
			missing && !metav1.HasAnnotation(claim.ObjectMeta, restoringAnnotation):
			taken = append(taken, c.Name)
		default:
			result.Claims[i].Existed, result.Claims[i].object = true, claim
		}
	}
	if len(taken) > 0 {
		return fmt.Errorf("nothing was restored from %s, since a restore never overwrites a claim, and these exist: %s; restore beside them with --to NAME, "+
			"or stop their pods and delete them", b.Name, terminal.Abbreviate(taken))
	}
	if !missing {
		result.Notes.Add("These claims were restored from this backup before. They keep whatever has been written to them since.")
	}
	if !missing || result.For.Kind != workload.StatefulSet {
		return nil
	}
	set, err := kube.Find(ctx, r.AppsV1().StatefulSets(r.Namespace), result.For.Name)
	if set != nil && len(workload.Ordinals(set)) > 0 {
		return fmt.Errorf("%s could make empty claims of these names meanwhile: first run kubectl scale %[1]s --replicas=0 -n %s", result.For, r.Namespace)
	}
	return err
}

func (r Restore) create(ctx context.Context, claims []RestoredClaim, dryRun ...string) error {
	for _, c := range claims {
		if c.Existed {
			continue
		}
		if _, err := r.CoreV1().PersistentVolumeClaims(r.Namespace).Create(ctx, c.object, metav1.CreateOptions{DryRun: dryRun}); err != nil {
			return fmt.Errorf("creating the claim %s: %w", c.Name, err)
		}
	}
	return nil
}
