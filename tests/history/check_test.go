package history

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// violation names an invariant that was broken.
type violation string

const (
	untrueOK       violation = "untrue OK"
	untrueError    violation = "untrue error"
	hiddenChange   violation = "final error hid a change"
	duplicated     violation = "duplicated"
	leaked         violation = "leaked"
	leftAttached   violation = "left attached"
	takenAway      violation = "taken from its node"
	needlessChange violation = "needless modification"
	unaskedChange  violation = "modification that nobody asked for"
	orphanRequest  violation = "mutation with no caller"
	repeatedChange violation = "modification repeated by its process"
	badAdvice      violation = "advice to delete something sound"
	unfinished     violation = "did not finish"
)

// never are the violations that no lag excuses.
var never = []violation{takenAway, repeatedChange, badAdvice}

type finding struct {
	violation violation
	at        time.Time
	detail    string
	// limit is set if this is one of the cases that docs/robustness.md says cannot be prevented.
	limit limit
}

type checker struct {
	*history
	findings []finding
}

// check returns all that is wrong with a history.
func check(h *history) []finding {
	k := &checker{history: h}
	for _, c := range h.calls {
		k.checkAnswer(c)
	}
	for _, r := range h.requests {
		k.checkRequest(r)
	}
	k.checkDuplicates()
	k.checkZones()
	if h.unfinished {
		k.report(unfinished, "", h.began.Add(patience), "the workload was still going after %v", patience)
	} else {
		k.checkLeaks()
		k.checkGroupLeaks()
	}
	slices.SortStableFunc(k.findings, func(a, b finding) int { return a.at.Compare(b.at) })
	return k.findings
}

func (k *checker) report(v violation, l limit, at time.Time, format string, args ...any) {
	k.findings = append(k.findings, finding{v, at, fmt.Sprintf(format, args...), l})
}

// deleteAdvice matches the messages that tell a user to delete a volume or a snapshot because it is broken.
var deleteAdvice = regexp.MustCompile(`((?:vol|snap)-[0-9a-f]+) (?:is in EC2's error state|of \S+ failed in EC2|was deleted in EC2)`)

func (k *checker) checkAdvice(c *call) {
	match := deleteAdvice.FindStringSubmatch(c.message)
	if match == nil {
		return
	}
	v, _ := k.volumes[match[1]].At(c.end)
	s, _ := k.snapshots[match[1]].At(c.end)
	if live(cmp.Or(v.State, s.State)) {
		k.report(badAdvice, "", c.end, "%s: %s", c, c.message)
	}
}

func (k *checker) checkAnswer(c *call) {
	k.checkAdvice(c)
	switch {
	case c.code == codes.OK && c.rpc == unpublish && k.hadWord(c.volume, c.node, c.end):
	case c.code == codes.OK && !k.wasTrue(c):
		k.report(untrueOK, k.limitOfUntrueOK(c), c.end, "%s", c)
	case c.code == codes.OK && c.rpc == publish:
		k.checkKept(c)
		k.checkStaysActive(c)
	case c.code == codes.OK && c.rpc == group:
		k.checkGroup(c)
	case c.code == codes.OK && c.rpc == unpublish:
		k.checkStaysDetached(c)
	case c.code != codes.OK && !k.errorWasTrue(c):
		k.report(untrueError, "", c.end, "%s: %s %s", c, c.code, c.message)
	case c.final():
		for _, r := range k.requests {
			if r.Applied && !r.Start.After(c.end) && k.hides(c, r) {
				k.report(hiddenChange, k.limitOfHiddenChange(c, r), c.end, "%s: %s, despite %s", c, c.code, r)
			}
		}
	}
}

// ever reports whether a condition held at some moment during the call.
func ever[T any](h ec2sim.History[T], c *call, met func(T) bool) bool {
	at, ok := h.When(c.start, met)
	return ok && !at.After(c.end)
}

func exists(v ec2sim.Volume) bool { return v.State != ec2sim.Deleting && v.State != ec2sim.Deleted }

func missing(v ec2sim.Volume) bool { return !exists(v) }

// live leaves out a volume or snapshot that EC2 failed to make: the user is told to delete it, since Cleat never does.
func live(state ec2sim.State) bool {
	return state != ec2sim.Deleting && state != ec2sim.Deleted && state != ec2sim.Errored
}

// meets reports whether a shape has all that is wanted.
func meets(s, want ec2sim.Shape) bool {
	return s.GiB >= want.GiB && s.Type == cmp.Or(want.Type, s.Type) &&
		s.IOPS == cmp.Or(want.IOPS, s.IOPS) && s.Throughput == cmp.Or(want.Throughput, s.Throughput)
}

func last[T any](h ec2sim.History[T]) T { return h[len(h)-1].Value }

func (k *checker) wasTrue(c *call) bool {
	switch c.rpc {
	case snapshot:
		return ever(k.snapshots[c.snapshot], c, func(s ec2sim.Snapshot) bool {
			named := s.Tags[keys.TagSnapshotName] == c.name && s.VolumeID == c.volume
			// "Not ready" promises nothing but that the snapshot was taken.
			return named && (s.State == ec2sim.Completed || !c.ready && s.State != ec2sim.Deleted)
		})
	case removeSnapshot:
		return ever(k.snapshots[c.snapshot], c, func(s ec2sim.Snapshot) bool { return s.State == ec2sim.Deleted || s.DeleteWhenDone })
	case group, removeGroup:
		return k.groupWasTrue(c)
	default:
	}
	return ever(k.volumes[c.volume], c, func(v ec2sim.Volume) bool {
		a := v.Attachment(c.node)
		switch c.rpc {
		case create:
			return v.State == ec2sim.Available && v.Tags[keys.TagVolumeName] == c.name && meets(v.Shape, c.want)
		case remove:
			return missing(v)
		case publish:
			return a.State == ec2sim.Attached && a.Device == c.device && a.Zone == v.Zone
		case unpublish:
			return a.State == ec2sim.Detached
		default:
			return v.State != ec2sim.Deleted && meets(v.Shape, c.want)
		}
	})
}

// errorWasTrue knows that the workload sends nothing malformed, and no name twice.
func (k *checker) errorWasTrue(c *call) bool {
	switch c.code {
	case codes.InvalidArgument: // the only code on which the resizer gives up a class that EC2 has no room for
		return c.rpc == modify && (strings.HasPrefix(c.message, string(volume.QuotaExceeded)) || strings.HasPrefix(c.message, string(volume.NoCapacity)))
	case codes.Internal, codes.Unknown, codes.OutOfRange, codes.AlreadyExists, codes.PermissionDenied:
		return false
	case codes.NotFound:
		return k.unlisted[c.node] || slices.ContainsFunc(append([]string{c.volume, c.source}, c.volumes...), func(id string) bool { return ever(k.volumes[id], c, missing) })
	default:
		return true
	}
}

// hides reports whether a request that was applied is what a call's final error denies, and still stands after it.
func (k *checker) hides(c *call, r request) bool {
	after := latest(c.end, r.Handled)
	switch {
	case c.rpc == create && (r.Action == "CreateVolume" || r.Action == "CopyVolumes"):
		v, _ := k.volumes[r.Resources[0]].At(after)
		return v.Tags[keys.TagVolumeName] == c.name && live(v.State) && k.wasMade(v.ID)
	case c.rpc == snapshot && r.Action == "CreateSnapshot":
		s, _ := k.snapshots[r.Resources[0]].At(after)
		return s.Tags[keys.TagSnapshotName] == c.name && live(s.State)
	case !r.Names(c.volume):
		return false
	}
	v, _ := k.volumes[c.volume].At(after)
	switch {
	case c.rpc == publish && r.Action == "AttachVolume":
		// The attacher unpublishes after any error, so only the call's own attach counts.
		a := v.Attachment(c.node)
		return k.callsBehind(r, c) && a.Started.Equal(r.Handled) && (a.State == ec2sim.Attaching || a.State == ec2sim.Attached)
	case c.rpc == remove && r.Action == "DeleteVolume":
		return k.callsBehind(r, c)
	case (c.rpc == expand || c.rpc == modify) && r.Action == "ModifyVolume":
		m := k.modification(r)
		return exists(v) && v.Modification.Started.Equal(m.Started) && m.State != ec2sim.Failed && meets(m.To, c.want) && !meets(m.From, c.want)
	}
	return false
}

// wasMade reports whether a volume ever became usable.
func (k *checker) wasMade(id string) bool {
	_, ok := k.volumes[id].When(k.began, func(v ec2sim.Volume) bool { return v.State == ec2sim.Available })
	return ok
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// modification returns the one that a request began, as it ended.
func (k *checker) modification(r request) (m ec2sim.Modification) {
	for _, version := range k.volumes[r.Params.Get("VolumeId")] {
		if version.Value.Modification.Started.Equal(r.Handled) {
			m = version.Value.Modification
		}
	}
	return m
}

// next returns the start of the first call of a kind on the same volume and node that began after c, or a time that never comes.
func (k *checker) next(c *call, kind rpc) time.Time {
	for _, later := range k.calls[slices.Index(k.calls, c)+1:] {
		if later.rpc == kind && later.volume == c.volume && later.node == c.node {
			return later.start
		}
	}
	return k.began.Add(2 * patience)
}

// checkKept looks for a detach of what a publish reported, before any unpublish.
func (k *checker) checkKept(c *call) {
	var attached time.Time
	for _, version := range k.volumes[c.volume] {
		if a := version.Value.Attachment(c.node); a.State == ec2sim.Attached && a.Device == c.device && !version.Since.After(c.end) {
			attached = a.Started
		}
	}
	until := k.next(c, unpublish)
	for _, r := range k.requests {
		if r.Action == "DetachVolume" && r.Applied && r.Names(c.volume) && r.Names(c.node) && r.Handled.After(attached) && r.Handled.Before(until) {
			k.report(takenAway, "", r.Handled, "%s, after %s", r, c)
		}
	}
}

// checkStaysDetached looks for an attachment after an unpublish that no later publish asked for.
func (k *checker) checkStaysDetached(c *call) {
	v, _ := k.volumes[c.volume].At(c.end)
	if v.Attachment(c.node).State != ec2sim.Detached {
		k.report(leftAttached, "", c.end, "at the end of %s", c)
	}
	again := k.next(c, publish)
	for _, r := range k.requests {
		if r.Action == "AttachVolume" && r.Applied && r.Names(c.volume) && r.Names(c.node) && r.Handled.After(c.end) && r.Start.Before(again) {
			k.report(leftAttached, "", r.Handled, "%s, after %s", r, c)
		}
	}
}

// mayCause says which calls may send a mutation. A publish may undo its own attach when that is stuck.
var mayCause = map[string][]rpc{
	"CreateVolume": {create}, "CopyVolumes": {create}, "DeleteVolume": {remove},
	"AttachVolume": {publish}, "DetachVolume": {unpublish, publish}, "ModifyVolume": {expand, modify},
	"CreateSnapshot": {snapshot, group}, "DeleteSnapshot": {removeSnapshot, group, removeGroup},
	"CreateSnapshots": {group}, "FailoverVolumes": {publish},
}

// callsBehind reports whether the call was waiting when its process sent the request, and asks for it.
func (k *checker) callsBehind(r request, c *call) bool {
	if c.process != r.process || !c.during(r.Start) || !slices.Contains(mayCause[r.Action], c.rpc) {
		return false
	}
	return c.rpc == create || (c.volume == "" || r.Names(c.volume)) && (c.node == "" || r.Names(c.node) || r.Action == "FailoverVolumes")
}

func (k *checker) checkRequest(r request) {
	if r.isRead() {
		return
	}
	callers := slices.DeleteFunc(slices.Clone(k.calls), func(c *call) bool { return !k.callsBehind(r, c) })
	if len(callers) == 0 {
		k.report(orphanRequest, "", r.Start, "%s", r)
	}
	if r.Action == "ModifyVolume" && r.Applied {
		k.checkModification(r, callers)
	}
}

func (k *checker) checkModification(r request, callers []*call) {
	m := k.modification(r)
	if m.From == m.To && k.isRepeat(r) {
		k.report(repeatedChange, "", r.Handled, "%s", r)
		return
	} else if m.From == m.To {
		k.report(needlessChange, k.limitOfModification(r), r.Handled, "%s changed nothing", r)
		return
	}
	// What the claim asked for a moment ago counts too: reading it and sending are two steps.
	wanted := k.desiredBetween(r.Params.Get("VolumeId"), r.Start.Add(-desiredStateAge), r.Start)
	for _, c := range callers {
		wanted = append(wanted, c.want)
	}
	asked := func(changed bool, has func(ec2sim.Shape) bool) bool {
		return !changed || slices.ContainsFunc(wanted, has)
	}
	sameType := m.From.Type == m.To.Type
	if !asked(m.To.GiB != m.From.GiB, func(s ec2sim.Shape) bool { return s.GiB == m.To.GiB }) ||
		!asked(!sameType, func(s ec2sim.Shape) bool { return s.Type == m.To.Type }) ||
		!asked(sameType && m.To.Type != "gp2" && m.To.IOPS != m.From.IOPS, func(s ec2sim.Shape) bool { return s.IOPS == m.To.IOPS }) ||
		!asked(sameType && m.To.Throughput != m.From.Throughput, func(s ec2sim.Shape) bool { return s.Throughput == m.To.Throughput }) {
		k.report(unaskedChange, k.limitOfModification(r), r.Handled, "%s, from %s", r, shapeText(m.From))
	}
	// One edit is one modification, unless EC2 refused the whole.
	whole := k.desiredBetween(r.Params.Get("VolumeId"), r.Start.Add(-desiredStateAge), r.Start)
	if len(whole) == 1 && !meets(m.To, whole[0]) && !k.followsRefusal(r) {
		k.report(needlessChange, k.limitOfModification(r), r.Handled, "%s left a part of %s for another", r, shapeText(whole[0]))
	}
}

// isRepeat reports whether the last modification that took effect before this one came from the same process.
func (k *checker) isRepeat(r request) bool {
	var previous request
	for _, other := range k.requests {
		if other.Action == r.Action && other.Applied && other.Names(r.Params.Get("VolumeId")) && other.Handled.Before(r.Handled) &&
			other.Handled.After(previous.Handled) && k.modification(other).State != ec2sim.Failed {
			previous = other
		}
	}
	return previous.Applied && previous.process == r.process
}

// desiredStateAge is how old the controller's reading of a claim may be when it sends a modification.
const desiredStateAge = 2 * time.Second

func (k *checker) desiredBetween(id string, from, to time.Time) (shapes []ec2sim.Shape) {
	for _, w := range k.desired {
		switch {
		case w.volume != id || w.since.After(to):
		case w.since.Before(from):
			shapes = []ec2sim.Shape{w.shape}
		default:
			shapes = append(shapes, w.shape)
		}
	}
	return shapes
}

// followsRefusal reports whether the call behind a modification had another one refused first.
func (k *checker) followsRefusal(r request) bool {
	return slices.ContainsFunc(k.requests, func(before request) bool {
		refused := before.Action == r.Action && !before.Applied && before.Code != "RequestLimitExceeded" && before.Start.Before(r.Start)
		return refused && slices.ContainsFunc(k.calls, func(c *call) bool { return k.callsBehind(before, c) && k.callsBehind(r, c) })
	})
}

// made is a volume or snapshot, and the request that made it.
type made struct {
	id, name string
	request  request
	liveAt   func(time.Time) bool
}

func (k *checker) allMade() (all []made) {
	for _, r := range k.requests {
		if !r.Applied || len(r.Resources) == 0 {
			continue
		}
		id := r.Resources[0]
		switch r.Action {
		case "CreateVolume", "CopyVolumes":
			all = append(all, made{id, last(k.volumes[id]).Tags[keys.TagVolumeName], r, func(t time.Time) bool {
				v, ok := k.volumes[id].At(t)
				return ok && live(v.State) && k.wasMade(id)
			}})
		case "CreateSnapshot":
			if last(k.snapshots[id]).Tags[keys.TagGroupCut] != "" {
				continue
			}
			all = append(all, made{id, last(k.snapshots[id]).Tags[keys.TagSnapshotName], r, func(t time.Time) bool {
				s, ok := k.snapshots[id].At(t)
				return ok && s.State != ec2sim.Deleted && !s.DeleteWhenDone
			}})
		}
	}
	slices.SortFunc(all, func(a, b made) int { return a.request.Handled.Compare(b.request.Handled) })
	return all
}

func (k *checker) checkDuplicates() {
	all := k.allMade()
	for i, second := range all {
		for _, first := range all[:i] {
			if at := second.request.Handled; first.name == second.name && first.liveAt(at) && second.liveAt(at) {
				k.report(duplicated, k.limitOfDuplicate(first, second), at, "%s and %s are both %s", first.id, second.id, first.name)
			}
		}
	}
}

// checkLeaks counts on the workload, which deletes all that it was given.
func (k *checker) checkLeaks() {
	end := k.began.Add(2 * patience)
	for _, m := range k.allMade() {
		if s, ok := k.snapshots[m.id]; m.liveAt(end) && (!ok || live(last(s).State)) {
			k.report(leaked, k.limitOfLeak(m), end, "%s, named %s", m.id, m.name)
		}
	}
}

func sortedKeys[K cmp.Ordered, V any](m map[K]V) []K { return slices.Sorted(maps.Keys(m)) }
