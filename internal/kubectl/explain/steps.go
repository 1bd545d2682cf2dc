package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// slowAfter is how long a step may take with no error before the report calls it slow.
const slowAfter = 3 * time.Minute

// check gives the step of a name.
type check struct {
	name string
	step func() Step
}

func (vs *volumeState) report() VolumeReport {
	vr := VolumeReport{Claim: vs.claimName, Volume: vs.id, Pod: vs.podName(), Node: vs.targetNode()}
	reached := true
	for _, c := range []check{{"claim", vs.claimStep}, {"volume", vs.volumeStep}, {"attachment", vs.attachmentStep}, {"mount", vs.mountStep}, {resizeStep, vs.resizeStep}} {
		step := Step{State: Idle}
		// A resize needs only the volume.
		if reached || (c.name == resizeStep && vr.Steps[1].State == Done) {
			step = c.step()
		}
		step.Name = c.name
		vr.Steps, reached = append(vr.Steps, vs.finish(step)), reached && step.State == Done
	}
	for _, c := range vs.findings(vr.Steps[1].State == Done) {
		step := c.step()
		if step.Name, step.finding = c.name, true; step.State != "" && !vr.blockedBy(step.Reason, "claim") {
			vr.Steps = append(vr.Steps, vs.finish(step))
		}
	}
	vr.Remarks = vs.remarks(vs.claimEvents, vr.Steps)
	return vr
}

// findings are the checks beyond the usual steps. Each gives the zero Step if it has nothing to say.
func (vs *volumeState) findings(hasVolume bool) []check {
	checks := []check{{"deletion", vs.deletionFinding}, {"deletion", vs.formerFinding}}
	if vs.unclaimed {
		checks = []check{{"deletion", vs.unclaimedStep}}
	}
	if !hasVolume {
		return checks
	}
	return append(checks, check{"health", vs.performanceFinding}, check{"space", vs.spaceFinding}, check{"node", vs.nodeFinding},
		check{"zones", vs.affinityFinding}, check{"standby", vs.standbyFinding}, check{"figures", vs.figuresFinding})
}

func (vr VolumeReport) blockedBy(reason volume.Reason, name string) bool {
	return slices.ContainsFunc(vr.Steps, func(step Step) bool { return step.Name == name && step.State == Blocked && step.Reason == reason })
}

// finish completes a step's advice.
func (vs *volumeState) finish(step Step) Step {
	if step.State == Working && !step.Since.IsZero() && vs.now.Sub(step.Since) > slowAfter && step.Next == "" {
		step.Next, step.Command = "No error has been reported, but this is slow. Check the install, then the driver's logs:", doctor
	}
	if step = vs.guardPods(step); strings.HasPrefix(step.Command, "kubectl ") {
		step.Command += vs.kubectlFlags
	}
	return step
}

func done(format string, args ...any) Step {
	return Step{State: Done, Detail: fmt.Sprintf(format, args...)}
}

func idle(detail string) Step { return Step{State: Idle, Detail: detail} }

func waiting(since time.Time, format string, args ...any) Step {
	return Step{State: Working, Since: since, Detail: "waits for " + fmt.Sprintf(format, args...)}
}

// controllerStep marks a step that the controller performs as blocked, if no controller is ready or an error is current.
func (vs *volumeState) controllerStep(step Step, node string, errs ...[]reportedError) Step {
	if down := vs.controllerDown; down != nil {
		// An unready controller says why, and errors from before it went down no longer matter.
		e := parseError(down.Source, down.Time, "", down.Message)
		e.reason = cmp.Or(e.reason, controllerDown)
		return vs.blockedBy(step, e, node)
	}
	return vs.blockedByAny(step, node, errs...)
}

func (vs *volumeState) blockedByAny(step Step, node string, errs ...[]reportedError) Step {
	if e, ok := vs.currentError(errs...); ok {
		return vs.blockedBy(step, e, node)
	}
	return step
}

// readBySteps reports whether a step reads the Events of this reason, and so knows when their cause has gone.
func readBySteps(reason volume.Reason) bool {
	_, hasAdvice := causes[reason]
	// A tag that is only left out blocks nothing.
	return (hasAdvice && reason != volume.InvalidTag) || slices.Contains(atLimit, reason) || slices.Contains(failoverReasons, reason) ||
		slices.Contains([]volume.Reason{"AttachFailed", "DetachFailed", volume.AttachmentLost, outOfSync, volumeFailed, deletionHeld}, reason)
}

// remarks returns Cleat's recent Warnings that no step reads or has named, so also those of a driver that is newer than this plugin.
func (vs *volumeState) remarks(events []*corev1.Event, steps []Step) (remarks []Evidence) {
	for _, e := range events {
		reason := volume.Reason(e.Reason)
		fromCleat := strings.HasPrefix(cmp.Or(e.Source.Component, e.ReportingController), "cleat")
		named := slices.ContainsFunc(steps, func(step Step) bool { return step.Reason == reason })
		if fromCleat && !readBySteps(reason) && !named && e.Type == corev1.EventTypeWarning && vs.now.Sub(lastSeen(e)) < kube.RepeatEventAfter+time.Minute {
			remarks = append(remarks, eventError(e).Evidence)
		}
	}
	return remarks
}
