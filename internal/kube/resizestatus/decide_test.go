package resizestatus

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"
)

const (
	inController = corev1.PersistentVolumeClaimControllerResizeInProgress
	infeasible   = corev1.PersistentVolumeClaimControllerResizeInfeasible
	pending      = corev1.PersistentVolumeClaimNodeResizePending
	onNode       = corev1.PersistentVolumeClaimNodeResizeInProgress
)

func TestDecide(t *testing.T) {
	for name, c := range map[string]struct {
		Progress // requested, allocated, capacity
		verified int64
		want     Step
	}{
		"never resized":                                 {Progress{1, 0, 1, "", false}, 0, Leave},
		"unbound":                                       {Progress{0, 0, 0, "", true}, 0, Leave},
		"just edited":                                   {Progress{2, 0, 1, "", false}, 2, Leave},
		"with EC2":                                      {Progress{2, 2, 1, inController, true}, 2, Leave},
		"refused by EC2":                                {Progress{2, 9, 1, infeasible, true}, 9, Leave},
		"ready for the node":                            {Progress{2, 2, 1, pending, true}, 0, RequestSync},
		"ready for the node, edited again":              {Progress{3, 2, 1, pending, true}, 0, RequestSync},
		"on the node, seen by the controller":           {Progress{2, 2, 1, onNode, true}, 0, Leave},
		"grown":                                         {Progress{2, 2, 1, onNode, true}, 2, Finish},
		"grown, and rounded up":                         {Progress{2, 2, 1, onNode, true}, 3, Finish},
		"grown, edited again":                           {Progress{3, 2, 1, onNode, true}, 2, Finish},
		"a second resize has reached the node":          {Progress{3, 3, 2, onNode, true}, 2, Leave},
		"capacity is never lowered":                     {Progress{4, 2, 3, onNode, true}, 3, Clear},
		"a stale state, and edited again":               {Progress{3, 2, 2, pending, true}, 0, Clear},
		"a stale state of the node's, and edited again": {Progress{3, 2, 2, onNode, false}, 0, Clear},
		"a stale state that the resizer takes up":       {Progress{3, 2, 2, inController, true}, 0, Leave},
		"finished":                                      {Progress{2, 2, 2, "", false}, 2, Leave},
		"finished, with a condition":                    {Progress{2, 2, 2, "", true}, 0, Clear},
		"finished, with a state":                        {Progress{2, 2, 2, pending, false}, 0, Clear},
		"a condition on a claim never resized":          {Progress{1, 0, 2, "", true}, 0, Clear},
		"a condition, and a request still to do":        {Progress{3, 2, 2, "", true}, 0, Leave},
		"a condition, and more allocated":               {Progress{2, 3, 2, "", true}, 0, Leave},
	} {
		if got := Decide(c.Progress, c.verified); got != c.want {
			t.Errorf("%s: step %d, want %d", name, got, c.want)
		}
	}
}

func TestResizeOnceNothingIsClearedWhileWorkIsPending(t *testing.T) {
	size := rapid.Int64Range(0, 4)
	states := rapid.SampledFrom([]corev1.ClaimResourceStatus{"", inController, infeasible, pending, onNode, corev1.PersistentVolumeClaimNodeResizeInfeasible})
	rapid.Check(t, func(t *rapid.T) {
		p := Progress{size.Draw(t, "requested"), size.Draw(t, "allocated"), size.Draw(t, "capacity"), states.Draw(t, "state"), rapid.Bool().Draw(t, "conditions")}
		verified := size.Draw(t, "verified")
		after := Progress{Requested: p.Requested, Allocated: p.Allocated, Capacity: p.Capacity}
		switch Decide(p, verified) {
		case Clear:
			// A request that is not allocated yet waits for the node's state to go.
			if p.Allocated > p.Capacity || (p.Requested > p.Capacity && p.State != pending && p.State != onNode) {
				t.Fatal("cleared an unfinished resize")
			}
		case Finish:
			if after.Capacity = p.Allocated; after.Capacity > verified || after.Capacity < p.Capacity {
				t.Fatal("recorded a capacity that is untrue or lower")
			}
		default:
			return
		}
		if Decide(after, verified) != Leave {
			t.Fatal("one write calls for another")
		}
	})
}
