// Package explain reports how far volumes have come, from claim to mount, what blocks them, and what is wrong with those in use.
// It does the same for snapshots.
//
// The state of the objects decides which step is pending. Only the errors of that step's current attempt are read,
// because Events remain for an hour after their cause has gone.
package explain

import (
	"slices"
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

// State is the state of a step, or the worst state of several.
type State string

// The states, from best to worst.
const (
	Done    State = "Done"
	Idle    State = "Idle" // not due: nothing asks for it, or an earlier step is pending
	Working State = "Working"
	Blocked State = "Blocked"
)

func worse(a, b State) State {
	order := []State{Done, Idle, Working, Blocked}
	return order[max(slices.Index(order, a), slices.Index(order, b))]
}

// Report is the answer about one object.
type Report struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	State     State  `json:"state"`
	// Reason is that of the first step that is blocked.
	Reason  volume.Reason  `json:"reason,omitempty"`
	Volumes []VolumeReport `json:"volumes"`
	// Notes say what could not be checked.
	Notes []string `json:"notes,omitempty"`

	// byFinding is set if Reason is that of a finding.
	byFinding bool
	now       time.Time // by the API server's clock
}

// VolumeReport holds the steps of one volume.
type VolumeReport struct {
	Snapshot string     `json:"snapshot,omitempty"`
	Claim    string     `json:"claim,omitempty"`
	Volume   volume.ID  `json:"volume,omitempty"`
	Pod      string     `json:"pod,omitempty"`
	Node     string     `json:"node,omitempty"`
	Steps    []Step     `json:"steps"`
	Remarks  []Evidence `json:"remarks,omitempty"`
}

const resizeStep = "resize"

// Step is one of claim, volume, attachment, mount and resize, in that order. Findings about a volume in use follow them, as further steps.
type Step struct {
	Name  string `json:"name"`
	State State  `json:"state"`
	// Warning marks a step that is Done, and has a Reason that should be looked into.
	Warning bool `json:"warning,omitempty"`
	// Detail describes the step's result, or what it waits for.
	Detail   string        `json:"detail,omitempty"`
	Since    time.Time     `json:"since,omitzero"`
	Reason   volume.Reason `json:"reason,omitempty"`
	Cause    string        `json:"cause,omitempty"`
	Next     string        `json:"next,omitempty"`
	Command  string        `json:"command,omitempty"`
	Evidence *Evidence     `json:"evidence,omitempty"`

	// finding is set for all but the usual steps. endsPod is set if following the advice ends a pod.
	finding, endsPod bool
}

// Evidence quotes an Event, a condition or a status.
type Evidence struct {
	Source  string    `json:"source"`
	Time    time.Time `json:"time,omitzero"`
	Message string    `json:"message"`
}

// conclude sets the report's state and reason from its steps: from those that a pod waits for, then the findings, then the resizes.
func (r *Report) conclude() {
	var usual, findings, resizes []Step
	for _, vr := range r.Volumes {
		for _, step := range vr.Steps {
			switch {
			case step.finding:
				findings = append(findings, step)
			case step.Name != resizeStep:
				usual = append(usual, step)
			case step.State != Idle: // a volume that is in use and needs no resize is done
				resizes = append(resizes, step)
			}
		}
	}
	// A pod that is on its way does not wait for a resize.
	if r.Kind == kindPod && slices.ContainsFunc(usual, func(step Step) bool { return step.State == Working }) {
		resizes = nil
	}
	r.State, r.Reason, r.byFinding = Done, "", false
	for _, step := range slices.Concat(usual, findings, resizes) {
		if r.State = worse(r.State, step.State); step.State == Blocked && r.Reason == "" {
			r.Reason, r.byFinding = step.Reason, step.finding
		}
	}
}

// warnings counts what should be looked into, though nothing is blocked by it.
func (r Report) warnings() (n int) {
	for _, vr := range r.Volumes {
		n += len(vr.Remarks)
		for _, step := range vr.Steps {
			if step.Warning {
				n++
			}
		}
	}
	return n
}
