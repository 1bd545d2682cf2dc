package leader

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	coordinationinformers "k8s.io/client-go/informers/coordination/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// Guard watches for a second controller. Leases elect a leader within one namespace only,
// so controllers in two namespaces would both act on every volume.
//
// Anyone who may edit a namespace can write a Lease there. So a Lease counts only in a namespace
// that has the cluster-wide rights of a storage controller.
type Guard struct {
	api       kubernetes.Interface
	driver    keys.Driver
	namespace string
	writers   *inventory.VolumeWriters
	log       *slog.Logger

	mu      sync.Mutex
	synced  bool
	foreign map[string]foreignLease
	changed chan struct{} // closed, and replaced, on every change
}

// foreignLease is a held Lease, with one of the driver's names, in another namespace.
type foreignLease struct {
	namespace, lease, holder string
	until                    time.Time
}

// NewGuard makes the guard of a controller in the namespace. It refuses until Run has read the Leases.
func NewGuard(api kubernetes.Interface, driver keys.Driver, namespace string, log *slog.Logger, metrics prometheus.Registerer) *Guard {
	g := &Guard{
		api: api, driver: driver, namespace: namespace, writers: inventory.NewVolumeWriters(api), log: log,
		foreign: map[string]foreignLease{}, changed: make(chan struct{}),
	}
	metrics.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "cleat_another_controller",
		Help: "1 while Cleat refuses to act because a controller for its driver name runs in another namespace.",
	}, func() float64 {
		if volume.ReasonOf(g.Check()) == volume.AnotherController {
			return 1
		}
		return 0
	}))
	return g
}

// Disable lets Cleat act whatever Leases there are. Call it in place of Run.
func (g *Guard) Disable() { g.change(func() { g.synced = true }) }

// Check returns why Cleat must not act now, or nil.
func (g *Guard) Check() error { return g.state().refusal }

// While runs work whenever Check allows it, until ctx ends.
func (g *Guard) While(ctx context.Context, work Work) {
	for g.await(ctx, true) {
		allowed, stop := context.WithCancel(ctx)
		var running sync.WaitGroup
		running.Go(func() { work(allowed) })
		g.await(ctx, false)
		stop()
		running.Wait()
	}
}

// Run watches the Leases until ctx ends.
func (g *Guard) Run(ctx context.Context) error {
	var informers sync.WaitGroup
	defer informers.Wait()
	informers.Go(func() { g.writers.Run(ctx, func() { g.change(func() {}) }) })
	if err := g.writers.Wait(ctx); err != nil && ctx.Err() == nil {
		g.log.Warn("until this is fixed, anyone who can write a Lease can pass for a second controller", "error", err)
	}
	var filled []cache.DoneChecker
	for _, name := range g.driver.Leases() {
		// Watching by name leaves out the Leases of all the nodes.
		informer := coordinationinformers.NewFilteredLeaseInformer(g.api, "", 0, nil, func(o *metav1.ListOptions) {
			o.FieldSelector = fields.OneTermEqualSelector("metadata.name", name).String()
		})
		handler, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: g.added, UpdateFunc: g.updated, DeleteFunc: g.deleted})
		if err != nil {
			return err
		}
		filled = append(filled, handler.HasSyncedChecker())
		informers.Go(func() { informer.RunWithContext(ctx) })
	}
	if !cache.WaitFor(ctx, "", filled...) {
		return nil
	}
	g.change(func() { g.synced = true })
	for g.await(ctx, false) {
		g.log.Error("refusing to act", "error", g.Check())
		if g.await(ctx, true) {
			g.log.Info("acting again: the other controller's Leases have ended")
		}
	}
	return nil
}

// added has only the holder's clock to tell a live Lease from one left behind. If that clock is slow,
// the next renewal corrects the mistake, since it is timed on ours.
func (g *Guard) added(object any) {
	lease := object.(*coordinationv1.Lease)
	if renewed := lease.Spec.RenewTime; renewed != nil {
		g.renewed(lease, max(time.Since(renewed.Time), 0))
	}
}

func (g *Guard) updated(from, to any) {
	before, after := from.(*coordinationv1.Lease), to.(*coordinationv1.Lease)
	if !after.Spec.RenewTime.Equal(before.Spec.RenewTime) || !ptr.Equal(before.Spec.HolderIdentity, after.Spec.HolderIdentity) {
		g.renewed(after, 0)
	}
}

func (g *Guard) deleted(object any) {
	if key, err := cache.DeletionHandlingMetaNamespaceKeyFunc(object); err == nil {
		g.change(func() { delete(g.foreign, key) })
	}
}

func (g *Guard) renewed(lease *coordinationv1.Lease, ago time.Duration) {
	holder := ptr.Deref(lease.Spec.HolderIdentity, "")
	switch {
	case lease.Namespace == g.namespace || !slices.Contains(g.driver.Leases(), lease.Name):
	case holder == "":
		g.deleted(lease)
	default:
		duration := time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second
		key := cache.MetaObjectToName(lease).String()
		g.change(func() {
			_, known := g.foreign[key]
			if writes, err := g.writers.In(lease.Namespace); !known && !writes && err == nil && ago < duration {
				g.log.Warn("ignoring a Lease: no service account of its namespace may write PersistentVolumes, so no controller runs there", "lease", key)
			}
			g.foreign[key] = foreignLease{lease.Namespace, lease.Name, holder, time.Now().Add(duration - ago)}
		})
	}
}

func (g *Guard) change(apply func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	apply()
	close(g.changed)
	g.changed = make(chan struct{})
}

// guardState is valid until changed is closed, and no longer than until, if that is set.
type guardState struct {
	refusal error
	until   time.Time
	changed <-chan struct{}
}

func (g *Guard) state() guardState {
	g.mu.Lock()
	defer g.mu.Unlock()
	v := guardState{changed: g.changed}
	if !g.synced {
		v.refusal = volume.Unavailable.Errorf("Cleat has not yet been able to check that it is the only controller for %s; "+
			"if this lasts, let its service account list and watch Leases in all namespaces", g.driver)
		return v
	}
	for _, key := range slices.Sorted(maps.Keys(g.foreign)) {
		r := g.foreign[key]
		if !time.Now().Before(r.until) {
			continue
		}
		// While the rights are unknown, the Lease counts: two controllers at once are worse than none.
		var caveat string
		if writes, err := g.writers.In(r.namespace); err != nil {
			caveat = fmt.Sprintf(". It could not check that this is a real controller: %v", err)
		} else if !writes {
			continue
		}
		v.until = r.until
		v.refusal = volume.Unavailable.Because(volume.AnotherController, "another controller for %s runs in namespace %s, where %q holds the Lease %s. "+
			"Cleat, in namespace %s, does nothing until that one has been removed or scaled to zero%s", g.driver, r.namespace, r.holder, r.lease, g.namespace, caveat)
		break
	}
	return v
}

// await waits until acting is allowed, or until it is not. It returns false if ctx ended first.
func (g *Guard) await(ctx context.Context, allowed bool) bool {
	for ctx.Err() == nil {
		v := g.state()
		if (v.refusal == nil) == allowed {
			return true
		}
		var expired <-chan time.Time
		if !v.until.IsZero() {
			expired = time.After(time.Until(v.until))
		}
		select {
		case <-ctx.Done():
		case <-v.changed:
		case <-expired:
		}
	}
	return false
}
