package deletionhold

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/semaphore"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/tools/pager"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// rememberFor outlasts any call that the provisioner makes for a PersistentVolume that has just gone.
	rememberFor = 5 * time.Minute
	// pageSize bounds how many whole objects are in memory during a listing.
	pageSize = 250
)

type gatedCloud struct {
	driver.Cloud
	gate *gate
}

func (c gatedCloud) Delete(ctx context.Context, id volume.ID) error {
	if _, deleted := c.gate.deleted.Get(id); !deleted {
		if err := c.gate.check(ctx, id); err != nil {
			return err
		}
	}
	err := c.Cloud.Delete(ctx, id)
	if err == nil || volume.KindOf(err) == volume.NotFound {
		c.gate.deleted.Set(id, nil, rememberFor)
	}
	return err
}

// gate decides whether a volume may be deleted. The caches may refuse, but only the API server can allow.
type gate struct {
	holds
	// deleted holds the volumes that this process has lately deleted. The provisioner often asks twice.
	deleted *cache.Expiring
	// unlisted holds the volumes whose PersistentVolume has lately gone.
	unlisted *cache.Expiring
	listing  *semaphore.Weighted
}

func newGate(h holds) *gate {
	return &gate{holds: h, deleted: cache.NewExpiring(), unlisted: cache.NewExpiring(), listing: semaphore.NewWeighted(1)}
}

func (g *gate) run(ctx context.Context) {
	g.Inventory.Volumes.Watch(ctx, func(before, after *inventory.Volume) {
		if after == nil && before.ID != "" {
			g.unlisted.Set(before.ID, nil, rememberFor)
		}
	})
	<-ctx.Done()
}

// check returns why the volume must not be deleted now, or nil.
func (g *gate) check(ctx context.Context, id volume.ID) error {
	select {
	case <-g.Inventory.Volumes.Synced():
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(kube.RequestTimeout):
		return cannotRead(errors.New("the PersistentVolumes have not been listed yet; the controller's log says why"))
	}
	var names []string
	for v := range g.Inventory.VolumesWithID(id) {
		// The provisioner asks again every minute, so this answer costs no request.
		if v.Reclaimable != nil && inventory.IsSynced(g.Inventory.Optional.StorageClasses) {
			if verdict := g.verdictOn(v.Reclaimable, g.cachedClass(v.Class)); verdict.kept {
				return held(verdict.message(v.Reclaimable))
			}
		}
		names = append(names, v.Name)
	}
	pvs, err := g.readVolumes(ctx, id, names)
	if err != nil {
		return cannotRead(err)
	}
	if len(pvs) > 0 {
		return g.checkVolumes(ctx, pvs)
	}
	if _, unlisted := g.unlisted.Get(id); unlisted || len(names) > 0 {
		return volume.Blocked.Errorf("the PersistentVolume of %s has just been removed, and it may have been held or set to Retain, so Cleat leaves the volume alone", id)
	}
	return nil // It never had one: the provisioner is cleaning up after itself.
}

// checkVolumes decides on the PersistentVolumes that name one volume. A restore can leave more than one.
func (g *gate) checkVolumes(ctx context.Context, pvs []*corev1.PersistentVolume) error {
	var kept *corev1.PersistentVolume
	var reclaimed, hadHold bool
	for _, pv := range pvs {
		reclaimable, err := g.reclaimable(ctx, pv)
		if err != nil {
			return cannotRead(err)
		}
		if !reclaimable {
			kept = pv
			continue
		}
		class, err := g.readClass(ctx, pv)
		if err != nil {
			return cannotRead(err)
		}
		verdict := g.verdictOn(pv, class)
		if verdict.kept {
			return held(verdict.message(pv))
		}
		reclaimed, hadHold = true, hadHold || verdict.Length > 0
	}
	// A second PersistentVolume is one way to rescue a held volume.
	if !reclaimed || hadHold && kept != nil {
		return volume.Blocked.Errorf("the volume is not deleted, because the PersistentVolume %s still wants it: it has a claim, awaits one, or is set to Retain", kept.Name)
	}
	return nil
}

// reclaimable also looks for the claim, since the phase follows a new binding only later.
func (g *gate) reclaimable(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	if !hold.Reclaimable(pv) {
		return false, nil
	}
	switch claim, err := g.Inventory.Client.ClaimOf(ctx, pv); {
	case errors.Is(err, kube.ErrNoClaim):
		return true, nil
	case err != nil:
		return false, fmt.Errorf("reading the claim of %s: %w", pv.Name, err)
	default:
		// Kubernetes also releases a volume whose claim was bound to another.
		return claim.Spec.VolumeName != "" && claim.Spec.VolumeName != pv.Name, nil
	}
}

func (g *gate) readClass(ctx context.Context, pv *corev1.PersistentVolume) (*storagev1.StorageClass, error) {
	name := hold.ClassName(pv)
	if _, own := hold.Text(pv); own || name == "" {
		return nil, nil
	}
	class, err := kube.Find(ctx, g.Inventory.API.StorageV1().StorageClasses(), name)
	if err != nil {
		return nil, fmt.Errorf("reading the StorageClass %s: %w", name, err)
	}
	return class, nil
}

// readVolumes reads the PersistentVolumes that the cache names. If it names none it may be behind, so all are listed.
func (g *gate) readVolumes(ctx context.Context, id volume.ID, names []string) (pvs []*corev1.PersistentVolume, _ error) {
	client := g.Inventory.Client.Volumes
	keep := func(pv *corev1.PersistentVolume) {
		if named, _ := kube.VolumeID(g.Inventory.Driver(), &pv.Spec); named == id {
			pvs = append(pvs, pv)
		}
	}
	for _, name := range names {
		if pv, err := kube.Find(ctx, client, name); err != nil {
			return nil, fmt.Errorf("reading the PersistentVolume %s: %w", name, err)
		} else if pv != nil {
			keep(pv)
		}
	}
	if len(names) > 0 {
		return pvs, nil
	}
	if err := g.listing.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer g.listing.Release(1)
	pages := pager.ListPager{PageSize: pageSize, PageFn: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
		defer cancel()
		return client.List(ctx, options)
	}}
	if err := pages.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		keep(object.(*corev1.PersistentVolume))
		return nil
	}); err != nil {
		return nil, fmt.Errorf("listing the PersistentVolumes: %w", err)
	}
	return pvs, nil
}

// held has the reason only in its text. With a volume.Reason, each retry would add an Event to the provisioner's own.
func held(message string) error { return volume.Blocked.Errorf("%s: %s", hold.Reason, message) }

func cannotRead(err error) error {
	return volume.Unavailable.Errorf("%s: the volume is kept until Cleat can check whether it has a hold: %w", hold.Reason, err)
}
