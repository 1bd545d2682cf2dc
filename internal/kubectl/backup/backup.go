// Package backup takes, lists, prunes and restores backups. A backup is one VolumeGroupSnapshot for each pod.
// The groups are all that is stored: each has the backup's name as a label, and what a restore needs as an annotation.
package backup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	// NameLabel is on each group of a backup, with the backup's name.
	NameLabel = keys.DriverName + "/backup"
	// recordAnnotation is on each group, with its record as JSON.
	recordAnnotation = keys.DriverName + "/backup-record"
	recordVersion    = 1
)

var (
	// groupAPI is the version that snapshot-controller and the snapshotter use.
	groupAPI  = schema.GroupVersion{Group: "groupsnapshot.storage.k8s.io", Version: "v1"}
	groups    = groupAPI.WithResource("volumegroupsnapshots")
	snapshots = kubeapi.SnapshotAPI.WithResource("volumesnapshots")
	// Classes is the resource of VolumeGroupSnapshotClasses.
	Classes = groupAPI.WithResource("volumegroupsnapshotclasses")

	errNoGroupAPI = errors.New("this cluster does not serve " + groupAPI.String() + ": backups need the three group snapshot CRDs and snapshot-controller, of v8.6.0 or later")
)

// record is what a group stores. It is enough to restore the group when its claims and their StatefulSet are gone.
type record struct {
	Version int          `json:"version"`
	Source  workload.Ref `json:"source"`
	// Groups is how many groups the whole backup has.
	Groups int `json:"groups"`
	// Named is set if the user chose the backup's name. Such a backup is never pruned.
	Named bool `json:"named,omitempty"`
	// Series is that of --series. A run prunes only its own series.
	Series  string        `json:"series,omitempty"`
	Driver  string        `json:"driver"`
	Ordinal int           `json:"ordinal"`
	Claims  []claimRecord `json:"claims"`
	// Omitted are the pod's claims that are not in the group.
	Omitted []string `json:"omitted,omitempty"`
}

type claimRecord struct {
	Name            string                              `json:"name"`
	Labels          map[string]string                   `json:"labels,omitempty"`
	Annotations     map[string]string                   `json:"annotations,omitempty"`
	Class           string                              `json:"class"`
	AttributesClass *string                             `json:"attributesClass,omitempty"`
	AccessModes     []corev1.PersistentVolumeAccessMode `json:"accessModes"`
	VolumeMode      *corev1.PersistentVolumeMode        `json:"volumeMode,omitempty"`
	Size            resource.Quantity                   `json:"size"`
}

// State says whether a backup can be restored.
type State string

// The states. That of a backup is the last in this order that any of its groups has.
const (
	Ready State = "Ready"
	// Pending is a backup whose snapshots EC2 is still copying.
	Pending State = "Pending"
	// Starting is a backup with a group that has no snapshots yet.
	Starting State = "Starting"
	// Incomplete is a backup that lacks a group.
	Incomplete State = "Incomplete"
	// Failed is a backup with a group that has an error. The snapshotter keeps trying.
	Failed   State = "Failed"
	Deleting State = "Deleting"
)

var stateOrder = []State{Ready, Pending, Starting, Incomplete, Failed, Deleting}

// Backup is the groups that one run of the command took.
type Backup struct {
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	Source    workload.Ref `json:"source"`
	Series    string       `json:"series,omitempty"`
	// Created is when the last of its groups was taken, or asked for if it has not been.
	Created time.Time `json:"created"`
	State   State     `json:"state"`
	Message string    `json:"message,omitempty"`
	// Named is set if the user chose the name, so that --keep leaves the backup alone.
	Named  bool    `json:"named"`
	Groups []Group `json:"groups"`

	wantGroups int
}

// Group is the VolumeGroupSnapshot of one pod's claims.
type Group struct {
	Name    string   `json:"name"`
	State   State    `json:"state"`
	Message string   `json:"message,omitempty"`
	Members []Member `json:"members"`

	object *unstructured.Unstructured
	record record
}

// Member is one claim of a group. Snapshot names its VolumeSnapshot, once there is one.
type Member struct {
	Claim    string            `json:"claim"`
	Snapshot string            `json:"snapshot,omitempty"`
	Size     resource.Quantity `json:"size"`
	Ready    bool              `json:"ready"`
}

// Listing is the answer of `backups`, oldest first.
type Listing struct {
	Items []Backup       `json:"items"`
	Notes workload.Notes `json:"notes,omitempty"`

	now           time.Time
	allNamespaces bool
}

// List returns the backups of a namespace, or of all if that is empty. With a source, it returns only that object's.
func List(ctx context.Context, scope workload.Scope, source workload.Ref) (Listing, error) {
	listing, err := read(ctx, scope, NameLabel)
	listing.Items = slices.DeleteFunc(listing.Items, func(b Backup) bool { return source.Name != "" && b.Source != source })
	return listing, err
}

// find returns the backup of a name, or nil.
func find(ctx context.Context, scope workload.Scope, name string) (*Backup, error) {
	listing, err := read(ctx, scope, NameLabel+"="+name)
	switch {
	case err != nil:
		return nil, err
	case len(listing.Notes) > 0:
		return nil, errors.New(strings.TrimSuffix(listing.Notes[0], "."))
	case len(listing.Items) > 1:
		return nil, fmt.Errorf("both %s and %s have a backup named %s: delete the VolumeGroupSnapshots of one", listing.Items[0].Source, listing.Items[1].Source, name)
	case len(listing.Items) == 0:
		return nil, nil
	}
	return &listing.Items[0], nil
}

func read(ctx context.Context, scope workload.Scope, selector string) (Listing, error) {
	listing := Listing{Items: []Backup{}, allNamespaces: scope.Namespace == ""}
	objects, err := kubeapi.All[*unstructured.Unstructured](ctx, "VolumeGroupSnapshots",
		scope.Dynamic.Resource(groups).Namespace(scope.Namespace), metav1.ListOptions{LabelSelector: selector})
	if apierrors.IsNotFound(err) {
		return listing, errNoGroupAPI
	} else if err != nil || len(objects) == 0 {
		return listing, err
	}
	members := map[types.UID][]*unstructured.Unstructured{}
	err = kubeapi.Each(ctx, "VolumeSnapshots", scope.Dynamic.Resource(snapshots).Namespace(scope.Namespace), kubeapi.Everything, func(o *unstructured.Unstructured) {
		for _, owner := range o.GetOwnerReferences() {
			members[owner.UID] = append(members[owner.UID], o)
		}
	})
	if err != nil {
		return listing, err
	}
	for _, o := range objects {
		var r record
		if err := json.Unmarshal([]byte(o.GetAnnotations()[recordAnnotation]), &r); err != nil || r.Version != recordVersion || len(r.Claims) == 0 {
			listing.Notes.Add("The VolumeGroupSnapshot %s/%s has the label of a backup, but no record that this version of the plugin can read.", o.GetNamespace(), o.GetName())
			continue
		}
		listing.add(newGroup(o, r, members[o.GetUID()]))
	}
	for i := range listing.Items {
		listing.Items[i].summarize()
	}
	slices.SortFunc(listing.Items, func(a, b Backup) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), a.Created.Compare(b.Created), cmp.Compare(a.Name, b.Name))
	})
	listing.now = scope.Now()
	return listing, nil
}

func (l *Listing) add(g Group) {
	namespace, name, created := g.object.GetNamespace(), g.object.GetLabels()[NameLabel], takenAt(g.object)
	i := slices.IndexFunc(l.Items, func(b Backup) bool { return b.Namespace == namespace && b.Name == name && b.Source == g.record.Source })
	if i < 0 {
		i = len(l.Items)
		l.Items = append(l.Items, Backup{Namespace: namespace, Name: name, Source: g.record.Source, Series: g.record.Series, Named: g.record.Named})
	}
	b := &l.Items[i]
	b.Groups, b.wantGroups = append(b.Groups, g), max(b.wantGroups, g.record.Groups)
	if created.After(b.Created) {
		b.Created = created
	}
}

// takenAt can be hours after the group was asked for, since the snapshotter retries a failed one until it works.
func takenAt(group *unstructured.Unstructured) time.Time {
	asked := group.GetCreationTimestamp().Time
	if taken, err := time.Parse(time.RFC3339, kubeapi.Text(group, "status", "creationTime")); err == nil && taken.After(asked) {
		return taken.UTC()
	}
	return asked.UTC()
}

func (b *Backup) summarize() {
	slices.SortFunc(b.Groups, func(x, y Group) int { return cmp.Compare(x.record.Ordinal, y.record.Ordinal) })
	if b.State = Ready; len(b.Groups) < b.wantGroups {
		b.State, b.Message = Incomplete, fmt.Sprintf("it has %d of its %d groups", len(b.Groups), b.wantGroups)
	}
	for _, g := range b.Groups {
		if slices.Index(stateOrder, g.State) > slices.Index(stateOrder, b.State) {
			b.State, b.Message = g.State, g.Message
		}
	}
}

func newGroup(o *unstructured.Unstructured, r record, snapshots []*unstructured.Unstructured) Group {
	g := Group{Name: o.GetName(), object: o, record: r}
	for _, claim := range r.Claims {
		g.Members = append(g.Members, Member{Claim: claim.Name, Size: claim.Size})
	}
	failure := currentError(o, snapshots)
	for _, snapshot := range snapshots {
		claim := kubeapi.Text(snapshot, "spec", "source", "persistentVolumeClaimName")
		i := slices.IndexFunc(g.Members, func(m Member) bool { return m.Claim == claim })
		if i < 0 {
			continue
		}
		m := &g.Members[i]
		// snapshot-controller resets the members' status as their group becomes ready, until the snapshotter next resyncs.
		memberError := kubeapi.Text(snapshot, "status", "error", "message")
		m.Snapshot, m.Ready = snapshot.GetName(), (isReady(snapshot) || isReady(o) && memberError == "") && snapshot.GetDeletionTimestamp() == nil
		if size, err := resource.ParseQuantity(kubeapi.Text(snapshot, "status", "restoreSize")); err == nil && size.Cmp(m.Size) > 0 {
			m.Size = size
		}
		if snapshot.GetDeletionTimestamp() != nil {
			failure = "the snapshot of " + claim + " is being deleted"
		} else if !m.Ready {
			failure = cmp.Or(failure, memberError)
		}
	}
	// snapshot-controller makes every member before it calls the group ready.
	if i := slices.IndexFunc(g.Members, func(m Member) bool { return m.Snapshot == "" }); i >= 0 && isReady(o) {
		failure = "it has no snapshot of " + g.Members[i].Claim
	}
	switch {
	case o.GetDeletionTimestamp() != nil:
		g.State = Deleting
	case failure != "":
		g.State, g.Message = Failed, failure
	case len(snapshots) == 0:
		g.State = Starting
	case isReady(o) && !slices.ContainsFunc(g.Members, func(m Member) bool { return !m.Ready }):
		g.State = Ready
	default:
		g.State = Pending
	}
	return g
}

// currentError is a group's error, unless its snapshots were taken since. The snapshotter clears it only once they are ready.
func currentError(group *unstructured.Unstructured, snapshots []*unstructured.Unstructured) string {
	at, err := time.Parse(time.RFC3339, kubeapi.Text(group, "status", "error", "time"))
	if isReady(group) || err == nil && len(snapshots) > 0 && !at.After(snapshots[0].GetCreationTimestamp().Time) {
		return ""
	}
	return kubeapi.Text(group, "status", "error", "message")
}

func isReady(o *unstructured.Unstructured) bool {
	ready, _, _ := unstructured.NestedBool(o.Object, "status", "readyToUse")
	return ready
}

func (b Backup) members() (members []Member) {
	for _, g := range b.Groups {
		members = append(members, g.Members...)
	}
	return members
}

func (b Backup) readyMembers() int {
	return len(slices.DeleteFunc(b.members(), func(m Member) bool { return !m.Ready }))
}

// status is the state, with its cause if there is one.
func (b Backup) status() string {
	return strings.TrimSuffix(fmt.Sprintf("%s: %s", b.State, b.Message), ": ")
}
