package failover

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	tick = 250 * time.Millisecond
	// defaultLeaseDuration is kubelet's default.
	defaultLeaseDuration = 40 * time.Second
	// instancesPerSecond is what fits in one call to EC2, so the monitor makes one a second at most.
	instancesPerSecond = 200
	readTimeout        = 30 * time.Second
	// reportHeldAfter is how long after its last heartbeat a node is worth an Event.
	reportHeldAfter = time.Minute
)

// monitor tracks the nodes' heartbeats, and asks EC2 about all overdue nodes in one batch.
type monitor struct {
	config config
	nodes  *inventory.Cache[inventory.Node]
	leases *inventory.Cache[inventory.NodeLease]
	gauge  *prometheus.GaugeVec
	zones  zones

	mu         sync.Mutex
	heartbeats map[string]*heartbeat
}

// heartbeat is the last renewal of a node's Lease, and what has been learned since. The next renewal replaces all of it.
type heartbeat struct {
	renewed time.Time // as the Lease has it
	seen    time.Time // on this process's clock
	timeout time.Duration
	// observation has no state unless the renewal is overdue and the node has volumes.
	observation observation
	progress    progress
}

// overdueNode is a copy of the state of a node that has missed a heartbeat.
// Its progress is shared. The work queue guards that, by giving a node to one worker at a time.
type overdueNode struct {
	observation
	node, zone     string
	renewed        time.Time
	sinceHeartbeat time.Duration
	dead           bool
	// zoneLost is set for work that rests on --lost-zone-timeout, and not on EC2's answer.
	zoneLost bool
	progress *progress
}

func newMonitor(config config, nodes *inventory.Cache[inventory.Node], leases *inventory.Cache[inventory.NodeLease]) *monitor {
	return &monitor{
		config: config, nodes: nodes, leases: leases, heartbeats: map[string]*heartbeat{}, zones: zones{byName: map[string]zoneHeartbeats{}},
		gauge: promauto.With(config.Metrics).NewGaugeVec(prometheus.GaugeOpts{
			Name: "cleat_failover_silent_nodes", Help: "Nodes that have volumes and do not renew their Lease, by the state of their instance.",
		}, []string{"state"}),
	}
}

// run calls found, again and again, for each node that is dead or has long been overdue.
func (m *monitor) run(ctx context.Context, found func(overdueNode)) {
	m.leases.Watch(ctx, func(_, after *inventory.NodeLease) {
		if after != nil {
			m.observeLease(after.Name, after)
		}
	})
	// A node that was deleted before this process started has no Lease.
	m.config.Inventory.Attachments.Watch(ctx, func(_, after *inventory.Attachment) {
		if after != nil && after.Ours {
			m.observeLease(after.Node, nil)
		}
	})
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	counts := map[volume.InstanceState]float64{}
	// A read runs beside the loop, so that a slow one holds up no node that is known to be dead.
	var reader sync.WaitGroup
	defer reader.Wait()
	answered := make(chan time.Time, 1)
	for nextRead, reading := time.Now(), false; ; {
		select {
		case <-ctx.Done():
			return
		case nextRead = <-answered:
			reading = false
		case <-ticker.C:
		}
		nodes := m.overdueNodes()
		if !reading && !time.Now().Before(nextRead) && slices.ContainsFunc(nodes, func(n overdueNode) bool { return n.readDue(n.sinceHeartbeat) }) {
			reading = true
			reader.Go(func() { answered <- m.read(ctx, slices.Clone(nodes)) })
		}
		for _, n := range nodes {
			counts[n.instanceState]++
			if n.dead || n.sinceHeartbeat >= m.config.reportZoneAfter() {
				found(n)
			}
		}
		for state, count := range counts {
			m.gauge.WithLabelValues(string(state)).Set(count)
			counts[state] = 0
		}
	}
}

// observeLease notes that a node exists, and its renewal if the Lease shows a new one.
func (m *monitor) observeLease(node string, lease *inventory.NodeLease) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if known := m.heartbeats[node]; known != nil && (lease == nil || lease.Renewed.Equal(known.renewed)) {
		return
	}
	if zone := m.zoneOf(node); zone != "" && lease != nil {
		m.zones.observe(zone, cmp.Or(lease.Duration, defaultLeaseDuration))
	}
	lease = cmp.Or(lease, &inventory.NodeLease{})
	// Kubelet renews after a quarter of the duration. Being early costs one read.
	m.heartbeats[node] = &heartbeat{renewed: lease.Renewed, seen: time.Now(), timeout: cmp.Or(lease.Duration, defaultLeaseDuration) * 3 / 10}
}

func (m *monitor) zoneOf(name string) string {
	if node := m.nodes.Get("", name); node != nil {
		return node.Zone
	}
	return ""
}

// overdueNodes returns the nodes that have volumes and are overdue.
func (m *monitor) overdueNodes() (nodes []overdueNode) {
	m.mu.Lock()
	defer m.mu.Unlock()
	inv := m.config.Inventory
	for node, h := range m.heartbeats {
		if time.Since(h.seen) < h.timeout {
			continue
		}
		attachments := slices.Collect(inv.AttachmentsOn(node))
		if len(attachments) == 0 {
			if h.observation = (observation{}); m.leases.Get(corev1.NamespaceNodeLease, node) == nil {
				delete(m.heartbeats, node)
			}
			continue
		}
		switch id, whyUnknown := identify(m.nodes.Get("", node), inv.CSINodes.Get("", node), slices.Values(attachments)); {
		case id == "":
			h.observation = observation{instanceState: unidentified, whyUnknown: whyUnknown}
		case id != h.observation.instance:
			h.observation = observation{instanceState: unread, instance: id}
		}
		nodes = append(nodes, m.copyOf(node, h))
	}
	return nodes
}

// overdueNode returns the node as overdueNodes last left it, or the zero value if it is not overdue.
func (m *monitor) overdueNode(node string) overdueNode {
	m.mu.Lock()
	defer m.mu.Unlock()
	h := m.heartbeats[node]
	if h == nil || h.observation.instanceState == "" {
		return overdueNode{}
	}
	return m.copyOf(node, h)
}

func (m *monitor) copyOf(node string, h *heartbeat) overdueNode {
	return overdueNode{
		observation: h.observation, node: node, zone: m.zoneOf(node), renewed: h.renewed, sinceHeartbeat: time.Since(h.seen),
		dead: h.observation.confirmsDeath(m.config), progress: &h.progress,
	}
}

// read asks EC2 about the nodes whose state can still change, and returns when it may ask again.
func (m *monitor) read(ctx context.Context, nodes []overdueNode) (next time.Time) {
	nodes = slices.DeleteFunc(nodes, func(n overdueNode) bool { return n.final() || n.instanceState == unidentified })
	ids := map[volume.InstanceID]bool{}
	for _, n := range nodes {
		ids[n.instance] = true
	}
	calls := (len(ids) + instancesPerSecond - 1) / instancesPerSecond
	began := time.Now()
	next = began.Add(time.Duration(calls) * time.Second)

	readCtx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	instances, err := m.config.Cloud.Instances(readCtx, slices.Sorted(maps.Keys(ids)))
	if err != nil {
		if ctx.Err() == nil {
			m.config.Log.Warn("cannot ask EC2 about nodes that missed a heartbeat", "nodes", len(nodes), "error", err)
		}
		return next.Add(slowPoll)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, asked := range nodes {
		// If the node has renewed its Lease meanwhile, this read is out of date.
		if h := m.heartbeats[asked.node]; h != nil && h.renewed.Equal(asked.renewed) && h.observation.instance == asked.instance {
			h.observation.add(instances[asked.instance], began, time.Now())
		}
	}
	return next
}
