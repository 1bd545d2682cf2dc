// Package inventory is the controller's view of the cluster: shared informers that keep a small
// summary of each object. A summary is enough to find work. Whoever then does something that
// cannot be undone reads the object itself first, or guards the write.
package inventory

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// Inventory holds the caches, and the clients for live reads and writes.
type Inventory struct {
	API    kubernetes.Interface
	Client *kube.Client

	// The core caches, which always run.
	Volumes     *Cache[Volume]
	Claims      *Cache[Claim]
	Pods        *Cache[Pod]
	Attachments *Cache[Attachment]
	CSINodes    *Cache[CSINode]

	Optional Optional

	core                []Informer
	keptKeys            []func(key string) bool
	volumesByID         func(string) iter.Seq[*Volume]
	podsByClaim         func(string) iter.Seq[*Pod]
	attachmentsByVolume func(string) iter.Seq[*Attachment]
	attachmentsByNode   func(string) iter.Seq[*Attachment]
}

// Optional holds the caches that run only if a feature needs them. The controller may lack the permission to fill them.
type Optional struct {
	Namespaces     *Cache[MetadataOnly]
	StorageClasses *Cache[MetadataOnly]
	Nodes          *Cache[Node]
	NodeLeases     *Cache[NodeLease]
}

// Needs are what the features ask of the inventory.
type Needs struct {
	// Caches are optional caches. One may be named more than once.
	Caches []Informer
	// Keys select the labels and annotations that summaries keep.
	Keys []func(key string) bool
}

// New makes an inventory, which fills once Run runs.
func New(api kubernetes.Interface, client *kube.Client) *Inventory {
	inv := &Inventory{API: api, Client: client}
	core, storage := api.CoreV1(), api.StorageV1()
	inv.Volumes = newCache(api, core.PersistentVolumes(), &corev1.PersistentVolume{}, inv.VolumeOf)
	inv.Claims = newCache(api, core.PersistentVolumeClaims(""), &corev1.PersistentVolumeClaim{}, inv.claimOf)
	inv.Pods = newCacheOfSome(api, core.Pods(""), &corev1.Pod{}, podOf, func(pod *corev1.Pod) bool { return len(kube.ClaimsOf(pod)) > 0 })
	inv.Attachments = newCache(api, storage.VolumeAttachments(), &storagev1.VolumeAttachment{}, inv.AttachmentOf)
	inv.CSINodes = newCache(api, storage.CSINodes(), &storagev1.CSINode{}, inv.CSINodeOf)
	inv.core = []Informer{inv.Volumes, inv.Claims, inv.Pods, inv.Attachments, inv.CSINodes}
	inv.Optional = Optional{
		Namespaces:     newCache(api, core.Namespaces(), &corev1.Namespace{}, metadataOf[*corev1.Namespace](inv)),
		StorageClasses: newCache(api, storage.StorageClasses(), &storagev1.StorageClass{}, metadataOf[*storagev1.StorageClass](inv)),
		Nodes:          newCache(api, core.Nodes(), &corev1.Node{}, inv.NodeOf),
		NodeLeases:     newCache(api, api.CoordinationV1().Leases(corev1.NamespaceNodeLease), &coordinationv1.Lease{}, NodeLeaseOf),
	}

	inv.volumesByID = inv.Volumes.index("id", func(v *Volume) []string { return unlessEmpty(string(v.ID)) })
	inv.attachmentsByVolume = inv.Attachments.index("volume", func(a *Attachment) []string { return unlessEmpty(a.VolumeName) })
	inv.attachmentsByNode = inv.Attachments.index("node", func(a *Attachment) []string { return unlessEmpty(a.Node) })
	inv.podsByClaim = inv.Pods.index("claim", func(p *Pod) (keys []string) {
		for _, claim := range p.Claims {
			keys = append(keys, p.Namespace+"/"+claim)
		}
		return keys
	})
	return inv
}

// Driver is the install whose volumes and attachments the inventory knows. All others count as another driver's.
func (inv *Inventory) Driver() keys.Driver { return inv.Client.Driver }

func unlessEmpty(key string) []string {
	if key == "" {
		return nil
	}
	return []string{key}
}

// Run keeps the core caches up to date until ctx ends.
func (inv *Inventory) Run(ctx context.Context) error {
	inv.RunWith(ctx, Needs{})
	return nil
}

// RunWith is Run for the core caches and for what the features need.
func (inv *Inventory) RunWith(ctx context.Context, needs Needs) {
	inv.keptKeys = needs.Keys
	var all sync.WaitGroup
	for informer := range sets.New(inv.core...).Insert(needs.Caches...) {
		all.Go(func() { informer.run(ctx) })
	}
	all.Wait()
}

// Ready says whether the core caches have been filled.
func (inv *Inventory) Ready() error {
	var unread []string
	for _, informer := range inv.core {
		if !IsSynced(informer) {
			unread = append(unread, informer.kindName())
		}
	}
	if len(unread) > 0 {
		return fmt.Errorf("still reading from the Kubernetes API: %s. If this lasts, the log says why", strings.Join(unread, ", "))
	}
	return nil
}

// Wait returns once the core caches have been filled, or with the error of ctx.
func (inv *Inventory) Wait(ctx context.Context) error {
	for _, informer := range inv.core {
		select {
		case <-informer.Synced():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// VolumesWithID yields the PersistentVolumes that name an EBS volume. A restore can leave more than one.
func (inv *Inventory) VolumesWithID(id volume.ID) iter.Seq[*Volume] {
	return inv.volumesByID(string(id))
}

// PodsUsing yields the pods that name a claim.
func (inv *Inventory) PodsUsing(claim volume.Claim) iter.Seq[*Pod] {
	return inv.podsByClaim(claim.Namespace + "/" + claim.Name)
}

// AttachmentsOf yields this driver's attachments of a PersistentVolume.
func (inv *Inventory) AttachmentsOf(volumeName string) iter.Seq[*Attachment] {
	return inv.attachmentsByVolume(volumeName)
}

// AttachmentsOn yields this driver's attachments to a node.
func (inv *Inventory) AttachmentsOn(node string) iter.Seq[*Attachment] {
	return inv.attachmentsByNode(node)
}

// VolumeFor returns the PersistentVolume that is bound to a claim, or nil if there is none of this driver's.
func (inv *Inventory) VolumeFor(claim *Claim) *Volume {
	v := inv.Volumes.Get("", claim.VolumeName)
	if v == nil || v.Claim != (volume.Claim{Namespace: claim.Namespace, Name: claim.Name}) {
		return nil
	}
	return v
}

// ClaimFor returns the claim that is bound to a PersistentVolume, or nil.
func (inv *Inventory) ClaimFor(v *Volume) *Claim {
	claim := inv.Claims.Get(v.Claim.Namespace, v.Claim.Name)
	if claim == nil || claim.VolumeName != v.Name {
		return nil
	}
	return claim
}

// InvolvedObjects is the controller's kube.InvolvedObjects: the claim, or the PersistentVolume if the claim is gone.
func (inv *Inventory) InvolvedObjects(ctx context.Context, subject volume.Subject) ([]runtime.Object, error) {
	if named := subject.Claim; named.Name != "" {
		if claim := inv.Claims.Get(named.Namespace, named.Name); claim != nil {
			return []runtime.Object{&corev1.PersistentVolumeClaim{ObjectMeta: claim.ObjectMeta()}}, nil
		}
		switch claim, err := kube.Get(ctx, inv.Client.Claims(named.Namespace), named.Name); {
		case err == nil:
			return []runtime.Object{claim}, nil
		case !apierrors.IsNotFound(err):
			return nil, err
		}
	}
	var objects []runtime.Object
	for v := range inv.VolumesWithID(subject.Volume) {
		if claim := inv.ClaimFor(v); claim != nil {
			objects = append(objects, &corev1.PersistentVolumeClaim{ObjectMeta: claim.ObjectMeta()})
		} else {
			objects = append(objects, &corev1.PersistentVolume{ObjectMeta: v.ObjectMeta()})
		}
	}
	if len(objects) == 0 {
		return nil, errors.New("no claim or PersistentVolume names the volume")
	}
	return objects, nil
}
