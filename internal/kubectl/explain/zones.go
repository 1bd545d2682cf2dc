package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// zones are where the volume can be attached. If EC2 was asked, the active zone comes first.
func (vs *volumeState) zones() []string {
	switch {
	case vs.ebs != nil && vs.ebs.MultiAZ():
		return []string{vs.ebs.Zone, vs.ebs.Standby.Zone}
	case vs.ebs != nil:
		return []string{vs.ebs.Zone}
	case vs.pv != nil:
		return kubeapi.VolumeZones(vs.pv)
	}
	return nil
}

// zone puts the zones into a sentence.
func (vs *volumeState) zone() string { return strings.Join(vs.zones(), " or ") }

func (vs *volumeState) multiAZ() bool { return len(vs.zones()) == 2 }

func (vs *volumeState) activeZone() string {
	if vs.ebs == nil {
		return "the active zone"
	}
	return vs.ebs.Zone
}

// placement ends the volume's line.
func (vs *volumeState) placement() string {
	if vs.ebs == nil || !vs.ebs.MultiAZ() {
		return prefixed(" in ", vs.zone(), "")
	}
	return fmt.Sprintf(" in %s, with a standby in %s%s", vs.ebs.Zone, vs.ebs.Standby.Zone, prefixed(" that is ", replicationText(vs.status.Replication), ""))
}

func replicationText(r volume.Replication) string {
	var words []string
	if r.State == volume.CatchingUp {
		words = append(words, fmt.Sprintf("%s (%d%%)", r.State, r.CatchUpPercent))
	} else if r.State != "" {
		words = append(words, string(r.State))
	}
	if r.Readiness != "" {
		words = append(words, string(r.Readiness))
	}
	return strings.Join(words, " and ")
}

// standbyFinding is for a Multi-AZ volume that would not outlive its zone.
func (vs *volumeState) standbyFinding() Step {
	r := vs.status.Replication
	step := Step{Detail: "the standby is " + cmp.Or(replicationText(r), "not ready")}
	a := advice{
		cause: "The standby cannot take over. Writes go on, but only the active zone is sure to have them.",
		next:  "Keep the pod in its zone, and take a backup. EBS brings the standby up to date by itself; if it does not, ask AWS.",
	}
	if r == (volume.Replication{}) {
		if e, reported := vs.lasting(vs.claimEvents, time.Time{}, outOfSync); reported {
			step.Evidence, r.State = &e.Evidence, volume.OutOfSync
		} else if e, reported := vs.lasting(filterEvents(vs.claimEvents, func(e *corev1.Event) bool { return !refusesFailover(e) }), time.Time{}, volume.StandbyNotReady); reported {
			step.Evidence, r.Readiness = &e.Evidence, volume.FailoverNotReady
		}
	}
	switch {
	case r.State == volume.OutOfSync && !vs.status.Initializing:
		return step.blocked(outOfSync, a)
	case r.State == volume.OutOfSync || r.State == volume.CatchingUp || r.Readiness == volume.FailoverNotReady:
		return step.warned(volume.StandbyNotReady, a)
	}
	return Step{}
}

// refusesFailover tells the attacher's StandbyNotReady from the health watch's, which holds up no attach in the active zone.
func refusesFailover(e *corev1.Event) bool {
	return e.Reason == string(volume.StandbyNotReady) && strings.Contains(e.Message, "cannot fail over to")
}

// affinityFinding is for a PersistentVolume that names other zones than its volume has, as after a standby was moved.
func (vs *volumeState) affinityFinding() Step {
	if vs.ebs == nil || vs.pv == nil {
		return Step{}
	}
	named, actual := kubeapi.VolumeZones(vs.pv), vs.zones()
	if len(named) == 0 || slices.Equal(named, slices.Sorted(slices.Values(actual))) {
		return Step{}
	}
	step := Step{Detail: "the PersistentVolume names " + strings.Join(named, " and ")}
	a := advice{
		cause: fmt.Sprintf("The volume is in %s, but its PersistentVolume sends pods to %s.", strings.Join(actual, " and "), strings.Join(named, " or ")),
		next:  `A nodeAffinity cannot be edited. Make the PersistentVolume again with the volume's zones, with Retain set first: docs/refusals.md has the steps, under "Changing a PersistentVolume".`,
	}
	// A pod that is kept out of one of the zones still starts. One that is sent to a wrong zone does not.
	if slices.ContainsFunc(named, func(zone string) bool { return !slices.Contains(actual, zone) }) {
		return step.blocked(volume.ZoneMismatch, a)
	}
	return step.warned(volume.ZoneMismatch, a)
}

// mayBeInLostZone reports whether only a person's word can free a Multi-AZ volume from an unreachable node.
func (vs *volumeState) mayBeInLostZone(n *node) bool {
	return vs.multiAZ() && n.object != nil && n.unreachable() && !n.outOfService()
}

// lostZoneAdvice is for an instance that EC2 does not show to be off, and may never.
func (vs *volumeState) lostZoneAdvice(n *node, instance string) string {
	next := fmt.Sprintf("If only the node has failed, stop or terminate %s first. If %s is lost, EC2 may never do that, and going on is your decision. "+
		"The taint evicts every pod on the node, and fails the volume over while it is still attached there. "+
		"Nothing shows that this stops the old instance from writing: if it still runs, two writers can corrupt the data.",
		instance, cmp.Or(kubeapi.NodeZone(n.object), "its zone"))
	if r := vs.status.Replication; (r.State != "" && r.State != volume.InSync) || r.Readiness == volume.FailoverNotReady {
		next += " The standby is " + replicationText(r) + ", so EC2 may refuse the failover, or the latest writes may be missing."
	}
	return next + " To go on:"
}

// standbyAttachment is for a volume that failed over under its pod.
func (vs *volumeState) standbyAttachment(n *node, changed time.Time) (Step, bool) {
	e, reported := vs.lasting(vs.claimEvents, changed, onStandby)
	if vs.ebs != nil {
		a, _ := vs.ebs.AttachmentTo(n.instance)
		// Just after a move, a stale read shows the zones as they were.
		reported = vs.ebs.OnStandby(a) && (reported || !account.TooRecent(changed, vs.now))
	}
	e.reason = onStandby
	return vs.blockedBy(Step{Detail: "on " + n.name + ", which is in the standby zone"}, e, n.name), reported
}

func (n *node) outOfService() bool {
	return slices.ContainsFunc(n.object.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService })
}

// failoverReasons are those of the Events that say why an unreachable node still has its volumes.
var failoverReasons = []volume.Reason{kube.ReasonFailoverHeld, kube.ReasonFailoverReported, kube.ReasonFailoverFailed, kube.ReasonZoneLost}
