// Package failover frees the pods and volumes of a node whose instance is dead.
//
// A missed heartbeat only makes it ask EC2, and it acts only on EC2's answer. Every replica monitors the nodes,
// so one that takes over from a dead leader already knows. Only the leader taints and deletes.
//
// In a lost zone EC2 may never answer. There it acts only with --lost-zone-timeout, and only for Multi-AZ volumes.
package failover

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/queue"
	"github.com/cleat/cleat/pkg/volume"
)

const workers = 16

// Cloud is EC2.
type Cloud interface {
	// Instances can be stale, and leaves out what EC2 does not list.
	Instances(context.Context, []volume.InstanceID) (map[volume.InstanceID]volume.Instance, error)
	// Volumes is Instances for volumes.
	Volumes(context.Context, []volume.ID) (map[volume.ID]volume.Volume, error)
	// ForceDetach reports whether the instance still had the volume.
	ForceDetach(context.Context, volume.ID, volume.InstanceID) (bool, error)
	// ReadLagAllowance is how far reads are now taken to lag. It grows when they lag more.
	ReadLagAllowance() time.Duration
}

type config struct {
	feature.Env
	Settings automation.Settings
	// Stopped also counts a stopped instance as dead, unless it can hibernate.
	Stopped bool
	// ForceAfter is how long a detach from a terminated instance may take before it is forced. Zero means that none is forced.
	ForceAfter time.Duration
	// LostZoneTimeout is how long a whole zone may be silent before its Multi-AZ volumes leave it. Zero means never.
	LostZoneTimeout time.Duration
	Cloud           Cloud
}

// reportZoneAfter is how long a zone may be silent before it is looked into.
func (c config) reportZoneAfter() time.Duration {
	return min(cmp.Or(c.LostZoneTimeout, reportHeldAfter), reportHeldAfter)
}

// defaultSettings leave the feature off. An action is the failover of one node.
func defaultSettings() automation.Settings {
	return automation.Settings{Name: "failover", Mode: automation.Off, PerMinute: 30}
}

// controller watches the nodes that have this driver's volumes.
type controller struct {
	config  config
	limiter *automation.Limiter
	nodes   *inventory.Cache[inventory.Node]
	leases  *inventory.Cache[inventory.NodeLease]
	monitor *monitor
	steps   *prometheus.CounterVec
	// leaderQueue is the queue of node names while this replica leads.
	leaderQueue atomic.Pointer[queue.Queue[string]]
}

func newController(config config) *controller {
	if config.Driver.IsTrial() && config.Settings.Mode == automation.Act {
		config.Log.Warn("a trial's failover only reports, whatever --failover says: a taint or a deleted pod would also affect the other driver's volumes")
		config.Settings.Mode = automation.Report
	}
	c := &controller{
		config:  config,
		limiter: automation.NewLimiter(config.Settings, config.Log, config.Metrics),
		steps: promauto.With(config.Metrics).NewCounterVec(prometheus.CounterOpts{
			Name: "cleat_failover_steps_total", Help: "Steps that failover has taken.",
		}, []string{"step"}),
	}
	c.nodes, c.leases = config.Inventory.Optional.Nodes, config.Inventory.Optional.NodeLeases
	c.monitor = newMonitor(config, c.nodes, c.leases)
	return c
}

func (c *controller) spec() *feature.Spec {
	permissions := []feature.Permission{
		{Verb: "get", Group: coordinationv1.GroupName, Resource: "leases", Namespace: corev1.NamespaceNodeLease},
	}
	// The mode report still removes a taint that the mode act has left.
	if !c.config.Driver.IsTrial() {
		permissions = append(permissions, feature.Permission{Verb: "patch", Resource: "nodes"})
	}
	if c.config.Settings.Mode == automation.Act {
		permissions = append(permissions,
			feature.Permission{Verb: "delete", Resource: "pods"},
			feature.Permission{Verb: "delete", Group: storagev1.GroupName, Resource: "volumeattachments"})
	}
	return &feature.Spec{
		Name:        c.config.Settings.Name,
		Caches:      []inventory.Informer{c.nodes, c.leases},
		Permissions: permissions,
		KeepsKey:    c.config.Settings.IsAnnotation,
		Loops:       []feature.Loop{{Lease: feature.EveryReplica, Run: c.run}, {Lease: leader.ControllerLease, Run: c.lead}},
	}
}

// run monitors the nodes until ctx ends. Every replica runs it.
func (c *controller) run(ctx context.Context) {
	leaseReleases := c.newQueue("failover-leases", c.releaseLeases)
	var working sync.WaitGroup
	defer working.Wait()
	working.Go(func() { leaseReleases.Run(ctx) })
	c.monitor.run(ctx, func(n overdueNode) {
		if n.dead && !n.progress.leasesQueued.Swap(true) {
			leaseReleases.Add(n.node)
		}
		if work := c.leaderQueue.Load(); work != nil {
			work.Add(n.node)
		}
	})
}

// lead acts on what the monitor finds, until ctx ends. Only the leader runs it.
func (c *controller) lead(ctx context.Context) {
	work := c.newQueue("failover", c.reconcile)
	c.leaderQueue.Store(work)
	defer c.leaderQueue.Store(nil)
	enqueueIfBack := func(node string) {
		if c.hasStaleTaint(node) {
			work.Add(node)
		}
	}
	c.nodes.Watch(ctx, func(_, after *inventory.Node) {
		if after != nil {
			enqueueIfBack(after.Name)
		}
	})
	c.leases.Watch(ctx, func(_, after *inventory.NodeLease) {
		if after != nil {
			enqueueIfBack(after.Name)
		}
	})
	work.Run(ctx)
}

func (c *controller) newQueue(name string, work func(context.Context, string) error) *queue.Queue[string] {
	return queue.New(queue.Config{Name: name, Workers: workers, MaxRetry: maxBackoff, Log: c.config.Log, Metrics: c.config.Metrics}, work)
}

func (c *controller) reconcile(ctx context.Context, node string) error {
	if c.hasStaleTaint(node) {
		return c.removeTaint(ctx, node)
	}
	n := c.monitor.overdueNode(node)
	if n.dead {
		return c.failOver(ctx, n)
	}
	err := c.leaveZone(ctx, n)
	if why := n.whyNotDead(c.config); n.sinceHeartbeat >= reportHeldAfter && why != "" && !n.progress.zone.left {
		c.reportHeld(n, why)
	}
	return err
}
