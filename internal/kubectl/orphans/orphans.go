// Package orphans finds a cluster's EBS volumes and snapshots that no Kubernetes object references, and deletes those that a user lists.
//
// If any list of objects cannot be read in full, the search fails: a missed reference would make a volume in use look like an orphan.
package orphans

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// listingTimeout ends a listing that EC2 keeps throttling.
	listingTimeout = 10 * time.Minute
	// recentAge is how long a backup or restore tool may take to create the object that references its new resource.
	recentAge = 15 * time.Minute
)

// Orphan is a volume or a snapshot.
type Orphan struct {
	ID        string    `json:"id"`
	Kind      string    `json:"kind"`
	SizeBytes int64     `json:"sizeBytes"`
	Created   time.Time `json:"created"`
	State     string    `json:"state"`
	// Was is the claim that its tags name, or the volume of a snapshot.
	Was string `json:"was,omitempty"`
	// MadeBy is the backup tool whose tags it has.
	MadeBy     string            `json:"madeBy,omitempty"`
	AttachedTo []string          `json:"attachedTo,omitempty"`
	Zone       string            `json:"zone,omitempty"`
	Type       volume.Type       `json:"type,omitempty"`
	Tags       map[string]string `json:"tags"`
}

const (
	kindVolume   = "volume"
	kindSnapshot = "snapshot"
)

// Listing is the result of a search.
type Listing struct {
	ClusterID string   `json:"clusterID,omitempty"`
	Region    string   `json:"region"`
	Items     []Orphan `json:"items"`
	// Notes say why some of the items may be wanted.
	Notes []string `json:"notes,omitempty"`

	references   references
	ownerWarning string
	now          time.Time // by EC2's clock
}

// Search says whose orphans to look for.
type Search struct {
	// Cluster is nil only if Gone is set.
	Cluster *kubeapi.Cluster
	// ClusterID defaults to the controller's --k8s-tag-cluster-id.
	ClusterID string
	// Gone says that the cluster with that id no longer exists. References in Cluster still count, since it may have taken volumes over.
	Gone bool
	// DialError says why Cluster is nil although there is a context.
	DialError string
	// TrustContext allows deleting though the cluster does not confirm that nothing uses them.
	TrustContext bool
	Account      *account.Account
}

// Find lists the orphans.
func (s Search) Find(ctx context.Context) (_ Listing, err error) {
	var drivers kubeapi.Drivers
	if s.Cluster != nil {
		if drivers, err = s.Cluster.Drivers(ctx); err != nil {
			return Listing{}, err
		}
	}
	own, err := s.findOwner(ctx, drivers)
	if err != nil {
		return Listing{}, err
	}
	// Read EC2 before Kubernetes. A resource that is created in between is then either not listed or already referenced.
	all, err := s.candidates(ctx, own.id)
	if err != nil {
		return Listing{}, fmt.Errorf("the listing of EC2 is incomplete: %s", account.ErrorMessage(err))
	}
	l := Listing{ClusterID: own.id, Region: s.Account.Region, ownerWarning: own.warning, now: s.Account.Now()}
	if s.Cluster != nil {
		if l.references, err = readReferences(ctx, s.Cluster, drivers); err != nil {
			return Listing{}, fmt.Errorf("the cluster's objects could not all be read, so orphans cannot be identified: %w", err)
		}
	}
	tagged := len(all)
	l.Items = slices.DeleteFunc(all, func(o Orphan) bool { return l.references.referrer(o) != "" })
	slices.SortFunc(l.Items, func(a, b Orphan) int {
		return cmp.Or(cmp.Compare(b.Kind, a.Kind), a.Created.Compare(b.Created), cmp.Compare(a.ID, b.ID))
	})
	l.Notes = s.cautions(l, tagged)
	for _, id := range own.others {
		l.Notes = append(l.Notes, "Another install in this cluster has tags of its own. To list its orphans, pass --cluster-id="+id+".")
	}
	return l, nil
}

// candidates are all volumes and snapshots that have the cluster's tags.
func (s Search) candidates(ctx context.Context, clusterID string) ([]Orphan, error) {
	ctx, cancel := context.WithTimeout(ctx, listingTimeout)
	defer cancel()
	all := []Orphan{}
	terminal.SetProgress(ctx, "Reading the volumes in %s", s.Account.Region)
	volumes, _, err := s.Account.ListVolumes(ctx, volume.Page{})
	if err != nil {
		return nil, err
	}
	for _, v := range volumes {
		if taggedFor(v.Tags, clusterID) {
			all = append(all, ofVolume(v))
		}
	}
	terminal.SetProgress(ctx, "Reading the snapshots in %s", s.Account.Region)
	snapshots, _, err := s.Account.ListSnapshots(ctx, "", volume.Page{})
	for _, snapshot := range snapshots {
		if taggedFor(snapshot.Tags, clusterID) {
			all = append(all, ofSnapshot(snapshot))
		}
	}
	return all, err
}

func ofVolume(v volume.Volume) Orphan {
	o := Orphan{
		ID: string(v.ID), Kind: kindVolume, SizeBytes: int64(v.SizeGiB) * volume.GiB, Created: v.Created, State: string(v.State),
		Was: claimIn(v.Tags), MadeBy: backupTool(v.Tags), Zone: v.Zone, Type: v.Type, Tags: v.Tags,
	}
	for _, a := range v.Attachments {
		o.AttachedTo = append(o.AttachedTo, string(a.Instance))
	}
	return o
}

func ofSnapshot(s volume.Snapshot) Orphan {
	return Orphan{
		ID: string(s.ID), Kind: kindSnapshot, SizeBytes: int64(s.SizeGiB) * volume.GiB, Created: s.Started, State: string(s.State),
		Was: cmp.Or(claimIn(s.Tags), string(s.Volume)), MadeBy: backupTool(s.Tags), Tags: s.Tags,
	}
}

// cautions lists the reasons why an unreferenced resource may still be wanted.
func (s Search) cautions(l Listing, tagged int) (notes []string) {
	has := func(test func(Orphan) bool) bool { return slices.ContainsFunc(l.Items, test) }
	switch {
	case tagged == 0 && l.ClusterID != "":
		return []string{fmt.Sprintf("Nothing in %s is tagged for cluster %q. Check the id, the region and the account.", l.Region, l.ClusterID)}
	case len(l.Items) == 0:
		return nil
	case l.ownerWarning != "":
		notes = append(notes, l.ownerWarning)
	case !s.Gone && tagged == len(l.Items):
		notes = append(notes, fmt.Sprintf("This cluster references nothing that is tagged for %q. Make sure that the context leads to that cluster.", l.ClusterID))
	}
	retain := "Whatever had the policy Retain was kept on purpose when its object was deleted, and EC2 does not record that."
	if len(l.references.retaining) > 0 {
		retain += " These classes have Retain: " + terminal.Abbreviate(l.references.retaining) + "."
	}
	notes = append(notes, retain)
	if has(func(o Orphan) bool { return o.MadeBy != "" }) {
		notes = append(notes, "Backup tools copy a volume's tags. Let the tool expire what it made: deleting it breaks that backup.")
	}
	if l.references.velero && has(func(o Orphan) bool { return o.Kind == kindSnapshot && o.MadeBy == "" }) {
		notes = append(notes, "Velero is installed. Its CSI backups keep snapshots that have no object here and no tag of Velero's.")
	}
	return notes
}
