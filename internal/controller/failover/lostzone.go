package failover

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/pkg/volume"
)

// zoneProgress is the part of progress that concerns a lost zone.
type zoneProgress struct {
	// timedOut is set if the last pass came after --lost-zone-timeout.
	timedOut bool
	backoff  time.Duration
	next     time.Time
	// otherZone holds, for each volume that EC2 has shown, the zone of its replica outside the node's, or "".
	otherZone map[volume.ID]string
	// left is set once the node's Multi-AZ volumes are free to go.
	left bool
}

// survivingZones returns the zones that are well, if the node's own has been lost for d.
// EC2 answers for an instance that it calls stopped or terminated, so those keep to the rules for dead nodes.
func (c *controller) survivingZones(n overdueNode, d time.Duration) []string {
	if n.instance == "" || n.instanceState == volume.InstanceStopped || n.instanceState == volume.InstanceTerminated {
		return nil
	}
	return c.monitor.zones.survivors(n.zone, d)
}

func (c *controller) zoneTimedOut(n overdueNode) bool {
	return c.config.LostZoneTimeout > 0 && len(c.survivingZones(n, c.config.LostZoneTimeout)) > 0
}

// leaveZone lets the Multi-AZ volumes of a node in a lost zone go on in their other zone, or tells a person how to.
func (c *controller) leaveZone(ctx context.Context, n overdueNode) error {
	survivors := c.survivingZones(n, c.config.reportZoneAfter())
	if len(survivors) == 0 {
		return nil
	}
	p := &n.progress.zone
	if n.zoneLost = c.zoneTimedOut(n); n.zoneLost != p.timedOut {
		p.timedOut, p.backoff = n.zoneLost, 0
	} else if time.Now().Before(p.next) {
		return nil
	}
	p.backoff = min(max(2*p.backoff, time.Second), maxBackoff)
	p.next = time.Now().Add(p.backoff)

	replicated, err := c.replicatedIn(ctx, n, survivors)
	if len(replicated) == 0 {
		return err
	}
	state, err := c.readNodeState(ctx, n, metav1.NamespaceAll)
	if err != nil || state.object == nil || state.mode == automation.Off {
		return ignoreNodeChanged(err)
	}
	plan, err := c.plan(ctx, state)
	if err != nil {
		return err
	}
	pods, attachments := plan.movable(replicated)
	if len(attachments) == 0 {
		return nil
	}
	tainted := len(c.config.Inventory.NodeOf(state.object).OutOfService) > 0
	if why := c.whyStay(state, plan); why != "" {
		if p.left = tainted; !tainted {
			c.reportLostZone(state, attachments, why)
		}
		return nil
	}
	if !c.admit(state) {
		return nil
	}
	if !tainted {
		if err := c.runSteps(ctx, n, c.taint(state)); err != nil {
			return ignoreNodeChanged(err)
		}
	}
	p.left = true
	var deletions []step
	for _, pod := range pods {
		if pod.mode == automation.Act {
			deletions = append(deletions, c.deletePod(state, pod))
		}
	}
	return ignoreNodeChanged(c.runSteps(ctx, n, deletions...))
}

// replicatedIn returns those of the node's volumes that have a replica in one of the zones. It asks EC2 once about each.
func (c *controller) replicatedIn(ctx context.Context, n overdueNode, zones []string) (sets.Set[volume.ID], error) {
	inv, p := c.config.Inventory, &n.progress.zone
	var all, unread []volume.ID
	for a := range inv.AttachmentsOn(n.node) {
		if v := inv.Volumes.Get("", a.VolumeName); v != nil && v.ID != "" {
			all = append(all, v.ID)
			if _, read := p.otherZone[v.ID]; !read {
				unread = append(unread, v.ID)
			}
		}
	}
	if len(unread) > 0 {
		ctx, cancel := context.WithTimeout(ctx, readTimeout)
		defer cancel()
		volumes, err := c.config.Cloud.Volumes(ctx, unread)
		if err != nil {
			return nil, fmt.Errorf("asking EC2 which volumes of the node %s, in the lost zone %s, are Multi-AZ: %w", n.node, n.zone, err)
		}
		if p.otherZone == nil {
			p.otherZone = map[volume.ID]string{}
		}
		for id, v := range volumes {
			if p.otherZone[id] = v.Standby.Zone; v.Standby.Zone == n.zone {
				p.otherZone[id] = v.Zone
			}
		}
	}
	return sets.New(slices.DeleteFunc(all, func(id volume.ID) bool { return !slices.Contains(zones, p.otherZone[id]) })...), nil
}

// movable returns what could go on in another zone. A pod that also has a single-zone volume could not, and it keeps all its volumes.
func (p plan) movable(replicated sets.Set[volume.ID]) (pods []strandedPod, attachments []strandedAttachment) {
	free := replicated.Clone()
	for _, pod := range p.pods {
		if !replicated.HasAll(pod.volumes...) {
			free.Delete(pod.volumes...)
		}
	}
	return slices.DeleteFunc(slices.Clone(p.pods), func(pod strandedPod) bool { return !free.HasAll(pod.volumes...) }),
		slices.DeleteFunc(slices.Clone(p.attachments), func(a strandedAttachment) bool { return !free.Has(a.volume) })
}

// whyStay says why Cleat does not taint the node itself, or returns "".
func (c *controller) whyStay(state *nodeState, plan plan) string {
	switch {
	case state.mode != automation.Act:
		return "failover is report"
	case c.config.LostZoneTimeout == 0:
		return "--lost-zone-timeout is not set"
	case plan.hasExemption:
		return fmt.Sprintf("the annotation %s exempts a pod or claim on the node", c.limiter.Annotation())
	case !state.zoneLost:
		return fmt.Sprintf("--lost-zone-timeout=%v has not passed yet", c.config.LostZoneTimeout)
	}
	return ""
}

func (c *controller) reportLostZone(state *nodeState, attachments []strandedAttachment, why string) {
	message := fmt.Sprintf("no node of the zone %s renews its Lease, and %s has Multi-AZ volumes that could go on in their other zone. "+
		"Cleat leaves them, because %s. If you are sure that the node no longer writes, run: kubectl taint node %[2]s %[4]s=nodeshutdown:NoExecute. "+
		"That deletes all its pods; remove the taint when the node is back", state.zone, state.node, why, corev1.TaintNodeOutOfService)
	if !state.progress.eventDue(message) {
		return
	}
	on := []kube.Object{state.object}
	for _, a := range attachments {
		if a.mode != automation.Off {
			on = append(on, a.claims...)
		}
	}
	c.recordEvent(corev1.EventTypeWarning, kube.ReasonZoneLost, message, on)
}
