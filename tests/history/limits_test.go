package history

import (
	"slices"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

// limit names a case that no use of EC2's API rules out, short of slowing every call. Each is drawn as narrowly
// as docs/robustness.md states it. A history that meets one is counted, and does not fail.
type limit string

const (
	justDeleted     limit = "(a volume deleted just before the call)"
	formerLeader    limit = "(a former leader's request that outlived the handover)"
	shortOptimizing limit = "(another process's modification that completed within the bound)"
	otherZone       limit = "(a retry in another zone, by another process)"
	slowSnapshot    limit = "(another replica's snapshot, and a request that took over 5 s)"
)

func limitIf(holds bool, l limit) limit {
	if holds {
		return l
	}
	return ""
}

// A size that was reached is answered for at once, without proof that the volume is still there.
func (k *checker) limitOfUntrueOK(c *call) limit {
	if c.rpc == publish && k.quirks.FailoverShownEarly {
		return limitIf(ever(k.volumes[c.volume], c, func(v ec2sim.Volume) bool { return v.FailingOver && v.Attachment(c.node).State == ec2sim.Attached }), shownEarly)
	}
	earlier := *c
	earlier.start = c.start.Add(-bound)
	return limitIf(c.rpc == expand && k.wasTrue(&earlier), justDeleted)
}

// outlivedHandover reports whether the other replica sent a request before the call, and EC2 handled it only after the call began.
func outlivedHandover(r request, c *call) bool {
	return r.process.replica != c.process.replica && r.Start.Before(c.start) && r.Handled.After(c.start)
}

func (k *checker) limitOfHiddenChange(c *call, r request) limit {
	// The error of a failed snapshot must at least name the duplicate.
	if r.Action == "CreateSnapshot" && strings.Contains(c.message, "duplicate "+r.Resources[0]) {
		return slowSnapshot
	}
	return limitIf(outlivedHandover(r, c), formerLeader)
}

// EC2 refuses a modification while the last one is optimizing, which is all that makes up for the lack of a token.
func (k *checker) limitOfModification(r request) limit {
	for _, other := range k.requests {
		if other.Action != r.Action || !other.Applied || !other.Names(r.Params.Get("VolumeId")) || !other.Handled.Before(r.Handled) || other.process == r.process {
			continue
		}
		if other.Start.After(r.Start) {
			return formerLeader
		}
		inEffect, _ := k.volumes[r.Params.Get("VolumeId")].When(other.Handled, func(v ec2sim.Volume) bool { return v.Modification.State != ec2sim.Modifying })
		if slices.ContainsFunc(k.calls, func(c *call) bool { return k.callsBehind(r, c) && inEffect.After(c.start.Add(-bound)) }) {
			return shortOptimizing
		}
	}
	return ""
}

func (k *checker) limitOfDuplicate(first, second made) limit {
	a, b := first.request, second.request
	if a.Action == "CreateSnapshot" {
		slow := max(a.Handled.Sub(a.Start), b.Handled.Sub(b.Start)) > 5*time.Second
		return limitIf(a.process.replica != b.process.replica && slow, slowSnapshot)
	}
	return limitIf(a.process != b.process && a.Params.Get("AvailabilityZone") != b.Params.Get("AvailabilityZone"), otherZone)
}

// What a limit lets through may then be left behind.
func (k *checker) limitOfLeak(m made) limit {
	for _, f := range k.findings {
		if f.limit != "" && strings.Contains(f.detail, m.id) {
			return f.limit
		}
	}
	// The second snapshot can be so late that the first is gone by then.
	for _, first := range k.allMade() {
		if m.request.Action == "CreateSnapshot" && first.name == m.name && first.request.Handled.Before(m.request.Handled) {
			return k.limitOfDuplicate(first, m)
		}
	}
	return ""
}
