package failover

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
)

// The reasons of failover's Events. Package kube has those that the kubectl plugin reads.
const (
	reasonOutOfService = "NodeOutOfService"
	reasonBack         = "NodeBackInService"
	reasonFailedOver   = "FailedOver"
	reasonForced       = "DetachForced"
)

func (n overdueNode) cause() string {
	if n.zoneLost {
		return fmt.Sprintf("no node of the zone %s has renewed its Lease within --lost-zone-timeout", n.zone)
	}
	return fmt.Sprintf("the instance %s of the node %s is %s", n.instance, n.node, n.instanceState)
}

// recordStep counts a step that was taken, and records its Event.
func (c *controller) recordStep(step, eventType, reason, message string, on ...kube.Object) {
	c.steps.WithLabelValues(step).Inc()
	c.recordEvent(eventType, reason, message, on)
}

func (c *controller) recordEvent(eventType, reason, message string, on []kube.Object) {
	c.config.Log.Info("failover", "reason", reason, "message", message)
	for _, object := range on {
		c.config.Events.Event(object, eventType, reason, message)
	}
}

// eventDue reports whether a message has not been recorded lately. If so, the caller must record it.
func (p *progress) eventDue(message string) bool {
	if last, ok := p.recorded[message]; ok && time.Since(last) < kube.RepeatEventAfter {
		return false
	}
	if p.recorded == nil {
		p.recorded = map[string]time.Time{}
	}
	p.recorded[message] = time.Now()
	return true
}

// reportHeld records why an overdue node keeps its volumes. The Event goes on the Node, or on its VolumeAttachments if it is deleted.
func (c *controller) reportHeld(n overdueNode, why string) {
	message := fmt.Sprintf("the node %s does not renew its Lease. Cleat leaves its pods and volumes there, because %s", n.node, why)
	if !n.progress.eventDue(message) {
		return
	}
	var on []kube.Object
	if node := c.nodes.Get("", n.node); node == nil {
		for a := range c.config.Inventory.AttachmentsOn(n.node) {
			on = append(on, &storagev1.VolumeAttachment{ObjectMeta: a.ObjectMeta()})
		}
	} else if c.limiter.ModeFor(node.Object(node.Meta)) != automation.Off {
		on = append(on, &corev1.Node{ObjectMeta: node.ObjectMeta()})
	}
	c.recordEvent(corev1.EventTypeWarning, kube.ReasonFailoverHeld, message, on)
}

// reportPlan records what the mode act would do, and what is exempt.
func (c *controller) reportPlan(state *nodeState, plan plan) {
	record := func(what string, on []kube.Object) {
		if state.object != nil {
			on = append(on, state.object)
		}
		if message := fmt.Sprintf("%s. Cleat would %s, but failover is report", state.cause(), what); state.progress.eventDue(message) {
			c.recordEvent(corev1.EventTypeWarning, kube.ReasonFailoverReported, message, on)
		}
	}
	for _, pod := range plan.pods {
		if pod.mode == automation.Report {
			record(fmt.Sprintf("delete the pod %s/%s", pod.Namespace, pod.Name), []kube.Object{pod.Pod})
		}
	}
	for _, a := range plan.attachments {
		if a.mode == automation.Off && state.mode != automation.Off && !a.Deleting {
			c.reportHeld(state.overdueNode, fmt.Sprintf("the annotation %s on a claim or pod exempts %s; other volumes are still freed", c.limiter.Annotation(), a.volume))
		}
		if a.mode == automation.Report && !a.Deleting {
			record(fmt.Sprintf("detach %s", a.volume), a.claims)
		}
	}
}
