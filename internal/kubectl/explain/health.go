package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

// The reasons of the controller's Events about a volume in use.
const (
	ioDisabled       volume.Reason = "IODisabled"
	degraded         volume.Reason = "IOPerformanceDegraded"
	severelyDegraded volume.Reason = "IOPerformanceSeverelyDegraded"
	reattached       volume.Reason = "Reattaching"
	failedBack       volume.Reason = "FailingBack"
	onStandby        volume.Reason = "AttachedOnStandby"
	volumeFailed     volume.Reason = "VolumeFailed"
	outOfSync        volume.Reason = "ReplicationOutOfSync"
)

// persistentVolumeMissing is the attacher's reason for a VolumeAttachment that has outlived its PersistentVolume.
const persistentVolumeMissing volume.Reason = "PersistentVolumeMissing"

var atLimit = []volume.Reason{usage.AtVolumeIOPS, usage.AtVolumeThroughput, usage.AtInstanceIOPS, usage.AtInstanceThroughput}

// inUse reports whether the pod is running on a node that can be asked.
func (vs *volumeState) inUse() bool {
	return vs.targetNode() != "" && started(vs.pod) && vs.pod.DeletionTimestamp == nil && !kube.Finished(vs.pod) && !vs.nodes[vs.targetNode()].unreachable()
}

// readMounts asks the node plugin under each running pod for what it sees. It returns a note if one did not answer.
func (rd *reader) readMounts(ctx context.Context, all []*volumeState) (note string) {
	var requests sync.WaitGroup
	var asked []*node
	for _, vs := range all {
		n := vs.nodes[vs.targetNode()]
		if !vs.inUse() || slices.Contains(asked, n) {
			continue
		}
		asked = append(asked, n)
		pods, err := rd.Cluster.DriverPods(ctx, vs.driver.AppNodePlugin(), n.name)
		if n.askError = err; !rd.checkRead("the driver's pods", err) {
			continue
		}
		if n.plugin = rd.pluginDown(ctx, vs.driver, n.name, pods); len(pods) == 0 || !pods[0].IsCleat() {
			continue
		}
		terminal.SetProgress(ctx, "Asking the node plugin on %s", n.name)
		requests.Go(func() { n.usage, n.askError = ask[usage.Report](ctx, rd.Cluster, pods[0], usage.Path) })
		// An older plugin has no such report. Its Events stand in.
		requests.Go(func() { n.io, _ = ask[usage.IOReport](ctx, rd.Cluster, pods[0], usage.IOPath) })
	}
	requests.Wait()
	const unchecked = "Free space and the state of the mount were not checked: "
	for _, n := range asked {
		switch {
		case apierrors.IsForbidden(n.askError):
			return unchecked + "you need list on the node plugin's pods, and get on their pods/proxy."
		case n.usage == nil:
			note = unchecked + "Cleat's node plugin did not answer on " + n.name + "."
		}
	}
	return note
}

func ask[Answer any](ctx context.Context, cluster *kubeapi.Cluster, pod kubeapi.DriverPod, path string) (*Answer, error) {
	answer := new(Answer)
	if err := cluster.GetJSON(ctx, pod, path, answer); err != nil {
		return nil, err
	}
	return answer, nil
}

// mountedSince is when the running pod got its mount, by the node's clock.
func (vs *volumeState) mountedSince() time.Time {
	return latest(vs.pod.CreationTimestamp.Time, podCondition(vs.pod, corev1.PodScheduled).LastTransitionTime.Time,
		podCondition(vs.pod, corev1.PodReadyToStartContainers).LastTransitionTime.Time)
}

// lasting returns the newest Warning about a state that has not been reported to be over, and is still being repeated.
func (vs *volumeState) lasting(events []*corev1.Event, since time.Time, reasons ...volume.Reason) (reportedError, bool) {
	since = latest(since, vs.now.Add(-kube.RepeatEventAfter-time.Minute))
	var errs []reportedError
	for _, reason := range reasons {
		ended := lastEvent(filterEvents(events, func(e *corev1.Event) bool { return strings.Contains(e.Message, string(reason)) }), string(usage.Recovered))
		for _, e := range warnings(events, latest(since, ended.Add(time.Second)), reason) {
			e.reason = reason
			errs = append(errs, e)
		}
	}
	return vs.currentError(errs)
}

// nodeCondition returns what the node plugin says now, or else what its Events last said, and since when.
func (vs *volumeState) nodeCondition(reasons ...volume.Reason) (e reportedError, since time.Time, found bool) {
	n := vs.nodes[vs.targetNode()]
	if n.io != nil {
		if io, known := n.io.Volumes[vs.id]; known {
			for _, c := range io.Conditions {
				if slices.Contains(reasons, c.Reason) {
					return reportedError{c.Reason, Evidence{Source: "The node plugin on " + n.name, Message: c.Message}}, vs.now.Add(-time.Duration(c.Seconds) * time.Second), true
				}
			}
			return e, since, false
		}
	}
	e, found = vs.lasting(vs.fromNode(n.name), vs.mountedSince(), reasons...)
	return e, firstSeen(vs.fromNode(n.name), vs.mountedSince(), e.reason), found
}

// runningMount is the mount step of a pod that has started.
func (vs *volumeState) runningMount(n *node) Step {
	e, since, dead := vs.nodeCondition(volume.DeadMount)
	if !dead && n.usage != nil && slices.Contains(n.usage.Dead, vs.id) {
		e, dead = reportedError{reason: volume.DeadMount}, true
	}
	if dead {
		return vs.blockedBy(Step{Detail: "dead under pod " + vs.pod.Name, Since: since}, e, n.name)
	}
	step := done("in pod %s%s", vs.pod.Name, prefixed(" at ", vs.mountPath(), ""))
	filesystem, working := vs.filesystem()
	if working {
		step.Detail += fmt.Sprintf(", %d%% used", percent(filesystem.Bytes))
	}
	errs := warnings(vs.claimEvents, vs.mountedSince(), reattached, failedBack)
	if e, ok := vs.currentError(errs); ok {
		step.Since = e.Time
		if step = vs.blockedBy(step, e, n.name); working {
			return step.warned(e.reason, advice{
				cause: "The volume was attached again while the pod ran. The node finds its mount working.",
				next:  "Look in the pod's log for I/O errors from that time, and restart the pod if there are any.", endsPod: true,
			})
		}
	}
	return step
}

// ioDisabledStep replaces the volume's step, since no pod can use it until a person decides.
func (vs *volumeState) ioDisabledStep() (Step, bool) {
	e, reported := vs.lasting(vs.claimEvents, time.Time{}, ioDisabled)
	if vs.status.IO == volume.IOEnabled || (vs.status.IO != volume.IODisabled && !reported) {
		return Step{}, false
	}
	e.reason = ioDisabled
	return vs.blockedBy(Step{Detail: fmt.Sprintf("EBS has disabled I/O on %s", vs.id)}, e, ""), true
}

// performanceFinding takes the worst of what the node and EC2 say.
func (vs *volumeState) performanceFinding() Step {
	if !vs.inUse() {
		return Step{}
	}
	node := vs.targetNode()
	if e, since, stalled := vs.nodeCondition(usage.Stalled); stalled {
		return vs.blockedBy(Step{Detail: "I/O is stalled", Since: since}, e, node)
	}
	switch e := vs.ec2Performance(); {
	case e.reason == usage.Stalled:
		return vs.blockedBy(Step{Detail: "I/O is stalled"}, e, node)
	case vs.status.Initializing:
		return done("still fetching its blocks, so a first read of each is slow")
	case e.reason == severelyDegraded:
		return vs.blockedBy(Step{Detail: "I/O is severely degraded"}, e, node)
	case e.reason == degraded:
		return vs.blockedBy(Step{Detail: "I/O is degraded"}, e, node).asWarning()
	}
	if e, since, limited := vs.nodeCondition(atLimit...); limited {
		limit := "the volume's"
		if strings.HasPrefix(string(e.reason), "Instance") {
			limit = "the instance's"
		}
		return Step{Detail: "I/O is held at a limit", Since: since, Evidence: &e.Evidence}.warned(e.reason, advice{
			cause: fmt.Sprintf("The pod asks for more I/O than %s limit allows.", limit),
			next:  "To see the figures, and the change that would help:", command: "kubectl cleat top -n " + vs.namespace + " pod/" + vs.pod.Name,
		})
	}
	return Step{}
}

// ec2Performance is the result of EC2's check: as read now, or else from the controller's Events.
func (vs *volumeState) ec2Performance() reportedError {
	if result := vs.status.Performance; result != "" {
		reason := map[volume.Performance]volume.Reason{
			volume.PerformanceStalled: usage.Stalled, volume.PerformanceSeverelyDegraded: severelyDegraded, volume.PerformanceDegraded: degraded,
		}[result]
		return reportedError{reason, Evidence{Source: "EC2's status check", Message: "io-performance is " + string(result)}}
	}
	fromController := filterEvents(vs.claimEvents, func(e *corev1.Event) bool { return vs.nodes[cmp.Or(e.Source.Host, e.ReportingInstance)] == nil })
	// One result gives way to another with no Event of recovery, so the end of any is the end of all.
	ended := lastEvent(filterEvents(fromController, func(e *corev1.Event) bool { return strings.Contains(e.Message, "IOPerformance") }), string(usage.Recovered))
	e, _ := vs.lasting(fromController, ended.Add(time.Second), usage.Stalled, severelyDegraded, degraded)
	return e
}

// nodeFinding is for what a running pod does not notice until it must move, grow or restart.
func (vs *volumeState) nodeFinding() Step {
	if !vs.inUse() {
		return Step{}
	}
	n := vs.nodes[vs.targetNode()]
	switch {
	case n.notReady():
		return notReadyStep(Step{Detail: n.name + " is not ready"}, n)
	case n.plugin != nil:
		return Step{Detail: "the node plugin is down on " + n.name, Evidence: n.plugin}.warned(volume.NodeNotRegistered, advice{
			cause: "The volume works, but it cannot be grown, unmounted or mounted again on " + n.name + ".",
			next:  "Get the node plugin running before the pod restarts. To check every node:", command: doctor,
		})
	case vs.controllerDown != nil:
		return Step{Detail: "no controller is ready", Evidence: vs.controllerDown}.warned(controllerDown, advice{
			cause: "The volume works, but it cannot be resized, or follow its pod to another node.",
			next:  "Get a controller running before the pod restarts. To check the install:", command: doctor,
		})
	}
	return Step{}
}

func notReadyStep(step Step, n *node) Step {
	ready := kubeapi.ReadyCondition(n.object)
	step.Since = ready.LastTransitionTime.Time
	step.Evidence = &Evidence{Source: "The Ready condition of " + n.name, Time: step.Since, Message: ready.Message}
	return step.blocked(nodeNotReady, advice{
		cause: fmt.Sprintf("Node %s reports that it is not ready. It is running, so it may still write to the volume.", n.name),
		next:  "Fix what its kubelet names, or drain the node. Do not mark it out of service while its instance runs.", endsPod: true,
	})
}
