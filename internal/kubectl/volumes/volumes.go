// Package volumes lists EBS claims and volumes, one line each, from a few paged lists.
package volumes

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// State is a volume's state in one word.
type State string

// The states, beside the phases of a PersistentVolume that has no claim: Available, Released and Failed.
const (
	Pending      State = "Pending"
	Bound        State = "Bound" // and no more is known
	Detached     State = "Detached"
	Attaching    State = "Attaching"
	AttachFailed State = "AttachFailed"
	Attached     State = "Attached"
	NotMounted   State = "NotMounted" // attached, and the node says that it has no mount
	DeadMount    State = "DeadMount"
	Detaching    State = "Detaching"
	DetachFailed State = "DetachFailed"
	Resizing     State = "Resizing"
	ResizeFailed State = "ResizeFailed"
	Terminating  State = "Terminating"
	Lost         State = "Lost"    // the claim's PersistentVolume is gone
	Missing      State = "Missing" // EC2 does not have the volume
	Held         State = "Held"    // its claim was deleted, and the volume is kept for a time
	NodeNotReady State = "NodeNotReady"
	ZoneMismatch State = "ZoneMismatch" // the PersistentVolume names a zone that the volume is not in
	VolumeFailed State = "VolumeFailed" // EC2 has it in the state error
	IODisabled   State = "IODisabled"
	Stalled      State = "Stalled"
	Degraded     State = "Degraded"
)

// Row is one volume. What is not known is left out.
type Row struct {
	Namespace        string            `json:"namespace,omitempty"`
	Claim            string            `json:"claim,omitempty"`
	PersistentVolume string            `json:"persistentVolume,omitempty"`
	Driver           string            `json:"driver"`
	Class            string            `json:"storageClass,omitempty"`
	Volume           volume.ID         `json:"volume,omitempty"`
	Type             volume.Type       `json:"type,omitempty"`
	SizeBytes        int64             `json:"sizeBytes"`
	Use              *usage.Filesystem `json:"use,omitempty"`
	IOPS             int32             `json:"iops,omitempty"`
	Throughput       int32             `json:"throughput,omitempty"`
	Encrypted        *bool             `json:"encrypted,omitempty"`
	Zone             string            `json:"zone,omitempty"`
	Nodes            []string          `json:"nodes,omitempty"`
	State            State             `json:"state"`
	Created          time.Time         `json:"created"`

	// FormerClaim is the NAMESPACE/NAME of the deleted claim of a Released or Held volume.
	FormerClaim string `json:"formerClaim,omitempty"`
	// HeldUntil is zero for a Held volume whose hold is unreadable.
	HeldUntil time.Time `json:"heldUntil,omitzero"`
	// Zones are both of a Multi-AZ volume's. If EC2 was asked, the first is the active one, which is also Zone.
	Zones   []string `json:"zones,omitempty"`
	Standby *Standby `json:"standby,omitempty"`
	// NodeStates has those of Nodes that are NotReady, Unreachable or Deleted.
	NodeStates map[string]string `json:"nodeStates,omitempty"`

	driver keys.Driver
	// volumeCreated is when the PersistentVolume was created, which can be long after the claim.
	volumeCreated time.Time
}

// Listing is the result of a query.
type Listing struct {
	Items []Row    `json:"items"`
	Notes []string `json:"notes,omitempty"`

	allNamespaces bool
	now           time.Time // by the API server's clock
}

// Query says what to list.
type Query struct {
	Cluster *kubeapi.Cluster
	AWS     account.Options
	// Namespace is empty for all. Volumes that have no claim are then listed too, unless there is a Selector.
	// For one namespace, only those are that are held after one of its claims.
	Namespace string
	Selector  string
}

// List joins the claims with their volumes.
func (q Query) List(ctx context.Context) (Listing, error) {
	o, err := q.read(ctx)
	if err != nil {
		return Listing{}, err
	}
	l := Listing{Items: []Row{}, Notes: o.notes, allNamespaces: q.Namespace == "", now: q.Cluster.Now()}
	for _, claim := range o.claims {
		if row, ours := o.claimRow(claim); ours {
			l.Items = append(l.Items, row)
		}
	}
	if q.Selector == "" {
		l.Items = append(l.Items, o.unclaimedRows(l.Items, q.Namespace, l.now)...)
	}
	slices.SortFunc(l.Items, func(a, b Row) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Claim, b.Claim), cmp.Compare(a.FormerClaim, b.FormerClaim), cmp.Compare(a.PersistentVolume, b.PersistentVolume))
	})
	if slices.ContainsFunc(l.Items, func(row Row) bool { return row.State == Held }) {
		l.Notes = append(l.Notes, "A Held volume is deleted for good when its hold ends. To bring its claim back: kubectl cleat undelete pvc/NAME -n NAMESPACE")
	}
	l.addUsage(ctx, q.Cluster, o.drivers)
	err = l.addEC2(ctx, q)
	return l, err
}

func (o objects) claimRow(claim *corev1.PersistentVolumeClaim) (row Row, ours bool) {
	class := o.classes[kubeapi.ClassName(claim)]
	if pv := o.volumes[claim.Spec.VolumeName]; pv != nil && kube.Binds(pv, claim) {
		row, ours = o.volumeRow(pv)
	} else {
		row = Row{PersistentVolume: claim.Spec.VolumeName, Class: kubeapi.ClassName(claim), Type: typeOf(class), State: Bound}
		if row.driver, ours = o.drivers.Named(kube.ProvisionerOf(claim)); !ours && class != nil {
			row.driver, ours = o.drivers.OfClass(class)
		}
		row.Driver = row.driver.String()
	}
	row.Namespace, row.Claim, row.Created = claim.Namespace, claim.Name, claim.CreationTimestamp.Time
	requested := claim.Spec.Resources.Requests.Storage().Value()
	row.SizeBytes = cmp.Or(claim.Status.Capacity.Storage().Value(), requested)
	if name := ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, ""); name != "" {
		row.Type = changedType(row.Type, o.attributeClasses[name])
	}
	switch {
	case claim.Status.Phase == corev1.ClaimLost:
		row.State = Lost
	case claim.DeletionTimestamp != nil:
		row.State = Terminating
	case claim.Status.Phase != corev1.ClaimBound:
		row.State = Pending
	case row.State == AttachFailed || row.State == DetachFailed || row.State == NodeNotReady || requested <= row.SizeBytes:
	case slices.ContainsFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == corev1.PersistentVolumeClaimControllerResizeError || c.Type == corev1.PersistentVolumeClaimNodeResizeError
	}):
		row.State = ResizeFailed
	default:
		row.State = Resizing
	}
	return row, ours
}

func (o objects) unclaimedRows(claimed []Row, namespace string, now time.Time) (rows []Row) {
	listed := map[string]bool{}
	for _, row := range claimed {
		listed[row.PersistentVolume] = listed[row.PersistentVolume] || row.Volume != ""
	}
	for _, pv := range o.volumes {
		if listed[pv.Name] {
			continue
		}
		row, ours := o.volumeRow(pv)
		if !ours {
			continue
		}
		row.State = State(pv.Status.Phase)
		if ref := pv.Spec.ClaimRef; ref != nil && (pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed) {
			row.FormerClaim = ref.Namespace + "/" + ref.Name
		}
		h, unreadable := kubeapi.HoldOf(pv, o.classes[hold.ClassName(pv)], o.classes != nil, o.controllers[row.driver])
		if hold.Reclaimable(pv) && (unreadable != nil || h.Active(now)) {
			row.State, row.HeldUntil = Held, h.Until
		}
		if namespace == "" || (row.State == Held && pv.Spec.ClaimRef.Namespace == namespace) {
			rows = append(rows, row)
		}
	}
	return rows
}

func (o objects) volumeRow(pv *corev1.PersistentVolume) (Row, bool) {
	driver, id, ours := o.drivers.OfVolume(pv)
	row := Row{
		Driver: driver.String(), driver: driver,
		PersistentVolume: pv.Name, Class: pv.Spec.StorageClassName, Volume: id, Zone: kubeapi.VolumeZone(pv),
		SizeBytes: pv.Spec.Capacity.Storage().Value(), Created: pv.CreationTimestamp.Time, volumeCreated: pv.CreationTimestamp.Time, State: Detached,
	}
	if zones := kubeapi.VolumeZones(pv); len(zones) > 1 {
		row.Zones = zones
	}
	// A class says nothing about a volume that it did not make.
	if kube.ProvisionedBy(pv) != "" {
		row.Type = typeOf(o.classes[row.Class])
	}
	if o.attachments == nil {
		row.State = Bound
	}
	worst := []State{Detached, Attached, Attaching, Detaching, AttachFailed, DetachFailed}
	for _, va := range o.attachments[pv.Name] {
		row.Nodes = append(row.Nodes, va.Spec.NodeName)
		row.State = worst[max(slices.Index(worst, row.State), slices.Index(worst, stateOf(va)))]
	}
	slices.Sort(row.Nodes)
	for _, node := range row.Nodes {
		if state, ready := o.nodeState(node); !ready {
			if row.NodeStates == nil {
				row.NodeStates = map[string]string{}
			}
			row.NodeStates[node] = state
		}
	}
	if row.State == Attached && row.NodeStates != nil {
		row.State = NodeNotReady
	}
	return row, ours
}

// nodeState takes a node for ready if the user may not list nodes.
func (o objects) nodeState(name string) (state string, ready bool) {
	switch status, exists := o.nodes[name]; {
	case o.nodes == nil || status == corev1.ConditionTrue:
		return "", true
	case !exists:
		return "Deleted", false
	case status == corev1.ConditionUnknown:
		return "Unreachable", false
	}
	return "NotReady", false
}

func stateOf(va *storagev1.VolumeAttachment) State {
	switch {
	case va.DeletionTimestamp != nil && va.Status.DetachError != nil:
		return DetachFailed
	case va.DeletionTimestamp != nil:
		return Detaching
	case va.Status.Attached:
		return Attached
	case va.Status.AttachError != nil:
		return AttachFailed
	}
	return Attaching
}

func typeOf(class *storagev1.StorageClass) volume.Type {
	if class == nil {
		return ""
	}
	if named := strings.ToLower(kubeapi.Parameter(class.Parameters, "type")); named != "" || class.Provisioner != kubeapi.DriverOfClass(class) {
		return volume.Type(named)
	}
	plain, _ := volume.ParseClass(nil, nil)
	return plain.Type
}

func changedType(was volume.Type, class *storagev1.VolumeAttributesClass) volume.Type {
	if class == nil {
		return ""
	}
	mutation, _ := volume.ParseMutation(class.Parameters)
	return cmp.Or(mutation.Type, was)
}
