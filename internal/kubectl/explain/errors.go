package explain

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// reportedError is an error that an Event or a status reports.
type reportedError struct {
	reason volume.Reason // empty if the error names none
	Evidence
}

const (
	// eventRepeatInterval is an upper bound on the time between two Events about a lasting cause.
	eventRepeatInterval = 12 * time.Minute
	// kubeletRetryInterval is an upper bound on kubelet's back-off.
	kubeletRetryInterval = 5 * time.Minute
)

var (
	leadingReason    = regexp.MustCompile(`(?:^|desc = |: )([A-Z][A-Za-z]+): `)
	rpcWrapping      = regexp.MustCompile(`(?s)^.*rpc error: code = \w+ desc = `)
	refusedAsInvalid = regexp.MustCompile(`code = (InvalidArgument|OutOfRange) desc`)
	timeoutError     = regexp.MustCompile(`(?i)deadline ?exceeded|timed out waiting|context canceled`)
)

// otherWordings maps the messages of Kubernetes and of aws-ebs-csi-driver to Cleat's reasons.
var otherWordings = []struct {
	words  string
	reason volume.Reason
}{
	{"is less than the size", invalidRequest},
	{"must be greater than or equal in size", invalidRequest},
	{"Multi-Attach error", volume.AttachedElsewhere},
	{"Waiting for detach for volume", volume.AttachedElsewhere},
	{"not found in the list of registered CSI drivers", volume.NodeNotRegistered},
	{"does not contain driver", volume.NodeNotRegistered},
	{"RequestLimitExceeded", volume.Throttled},
	{"UnauthorizedOperation", volume.MissingPermission},
	{"InvalidVolume.ZoneMismatch", volume.ZoneMismatch},
	{"InvalidVolume.NotFound", volumeMissing},
	{"does not exist in this account and region", volumeMissing},
	{"AttachmentLimitExceeded", volume.InstanceFull},
	{"VolumeInUse", volume.AttachedElsewhere},
	{"VolumeModificationRateExceeded", volume.ModificationsSpent},
}

func parseError(source string, at time.Time, reason, message string) reportedError {
	e := reportedError{volume.Reason(reason), Evidence{Source: source, Time: at, Message: rpcWrapping.ReplaceAllString(message, "")}}
	if _, known := causes[e.reason]; !known {
		e.reason = reasonIn(e.Message)
	}
	if e.reason == "" && refusedAsInvalid.MatchString(message) {
		e.reason = invalidRequest
	}
	e.Message = strings.TrimPrefix(e.Message, string(e.reason)+": ")
	return e
}

func reasonIn(message string) volume.Reason {
	for _, match := range leadingReason.FindAllStringSubmatch(message, -1) {
		if _, known := causes[volume.Reason(match[1])]; known {
			return volume.Reason(match[1])
		}
	}
	for _, wording := range otherWordings {
		if strings.Contains(message, wording.words) {
			return wording.reason
		}
	}
	return ""
}

func lastSeen(e *corev1.Event) time.Time {
	seen := latest(e.LastTimestamp.Time, e.EventTime.Time)
	if e.Series != nil {
		seen = latest(seen, e.Series.LastObservedTime.Time)
	}
	return seen
}

func eventError(e *corev1.Event) reportedError {
	on := strings.Replace(strings.ToLower(e.InvolvedObject.Kind), "persistentvolumeclaim", "claim", 1)
	return parseError(fmt.Sprintf("Event %s on the %s", e.Reason, on), lastSeen(e), e.Reason, e.Message)
}

// warnings returns the Warnings that have one of the reasons, and were last seen at or after a time.
func warnings(events []*corev1.Event, since time.Time, reasons ...volume.Reason) (errs []reportedError) {
	for _, e := range events {
		if e.Type == corev1.EventTypeWarning && slices.Contains(reasons, volume.Reason(e.Reason)) && !lastSeen(e).Before(since) {
			errs = append(errs, eventError(e))
		}
	}
	return errs
}

// lastEvent is when any of the reasons was last seen, or the zero time.
func lastEvent(events []*corev1.Event, reasons ...string) (last time.Time) {
	for _, e := range events {
		if slices.Contains(reasons, e.Reason) {
			last = latest(last, lastSeen(e))
		}
	}
	return last
}

func filterEvents(events []*corev1.Event, keep func(*corev1.Event) bool) []*corev1.Event {
	return slices.DeleteFunc(slices.Clone(events), func(e *corev1.Event) bool { return !keep(e) })
}

// fromNode returns the Events that a node's plugin put on the claim.
func (vs *volumeState) fromNode(name string) []*corev1.Event {
	return filterEvents(vs.claimEvents, func(e *corev1.Event) bool { return cmp.Or(e.Source.Host, e.ReportingInstance) == name })
}

// aboutVolume returns those of the pod's Events that name this volume.
func (vs *volumeState) aboutVolume() []*corev1.Event {
	return filterEvents(vs.podEvents, vs.isNamedIn)
}

// aboutOtherVolumes returns the pod's Events about volumes that the report does not cover.
func (vs *volumeState) aboutOtherVolumes() []*corev1.Event {
	return filterEvents(vs.podEvents, func(e *corev1.Event) bool {
		return strings.Contains(e.Message, `for volume "`) && !slices.ContainsFunc(vs.siblings, func(sibling *volumeState) bool { return sibling.isNamedIn(e) })
	})
}

func (vs *volumeState) isNamedIn(e *corev1.Event) bool {
	if name := vs.pvName(); name != "" {
		return strings.Contains(e.Message, `"`+name+`"`)
	}
	return vs.id != "" && strings.Contains(e.Message, string(vs.id))
}

func statusError(field string, e *storagev1.VolumeError) []reportedError {
	if e == nil {
		return nil
	}
	return []reportedError{parseError("The VolumeAttachment's "+field, e.Time.Time, "", e.Message)}
}

// currentError returns the newest unresolved error. A plain timeout ranks below a recent error that names a cause.
func (vs *volumeState) currentError(errs ...[]reportedError) (reportedError, bool) {
	live := slices.DeleteFunc(slices.Concat(errs...), vs.resolved)
	if len(live) == 0 {
		return reportedError{}, false
	}
	weight := func(e reportedError) time.Time {
		switch {
		case e.reason != "":
			return e.Time.Add(time.Millisecond) // Events have whole seconds
		case timeoutError.MatchString(e.Message):
			return e.Time.Add(-kubeletRetryInterval)
		}
		return e.Time
	}
	return slices.MaxFunc(live, func(a, b reportedError) int { return weight(a).Compare(weight(b)) }), true
}

// resolved reports whether an error's cause is known to be gone, although the step has not been retried yet.
func (vs *volumeState) resolved(e reportedError) bool {
	switch e.reason {
	case volume.Throttled, volume.StaleReads, volume.Initializing, volume.DeviceNotReady, volume.DeadMount:
		return vs.now.Sub(e.Time) > eventRepeatInterval
	case volume.VolumeBusy, volume.WaitingForDisk:
		return vs.now.Sub(e.Time) > kubeletRetryInterval
	case volume.AttachedElsewhere, volume.DetachBusy:
		return vs.ebs != nil && len(vs.ebs.Attachments) == 0
	case volume.StandbyNotReady:
		return vs.now.Sub(e.Time) > kube.RepeatEventAfter+time.Minute
	case volumeMissing:
		return vs.ebs != nil
	case volume.NodeNotRegistered:
		n := vs.nodes[vs.targetNode()]
		return n != nil && n.object != nil && !n.unregistered
	default:
		return false
	}
}
