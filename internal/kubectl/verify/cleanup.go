package verify

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/sleep"
)

const (
	// DefaultWait is how long a cleanup goes on looking for what reads do not show yet.
	DefaultWait = worstLag

	removeFor     = 3 * time.Minute
	sweepInterval = 2 * time.Second
	watchInterval = 5 * time.Second
	// insistFor is how long a refusal must last before it is believed: a denial, or that of detaching a stuck attach.
	insistFor = 30 * time.Second
)

// Leftover is a volume or a snapshot that a run made.
type Leftover struct {
	ID, Run, State string
	attachments    []types.VolumeAttachment
}

// list reads what has the tag of one of the runs, or of any run if there are none. It checks each tag itself.
func (c *client) list(ctx context.Context, runs []string) (found []Leftover, err error) {
	filters := filter("tag-key", runTag)
	if len(runs) > 0 {
		filters = filter("tag:"+runTag, runs...)
	}
	add := func(l Leftover, tags []types.Tag) {
		l.Run, _ = tagValue(tags, runTag)
		if runID.MatchString(l.Run) && (len(runs) == 0 || slices.Contains(runs, l.Run)) {
			found = append(found, l)
		}
	}
	volumes, err := c.readVolumes(ctx, filters)
	if err != nil {
		return nil, err
	}
	for _, v := range volumes.items {
		add(Leftover{ID: aws.ToString(v.VolumeId), State: string(v.State), attachments: v.Attachments}, v.Tags)
	}
	// A run takes no snapshot with credentials that cannot list them.
	snapshots, err := c.readSnapshots(ctx, filters)
	if err != nil && !hasCode(err, codeUnauthorized) {
		return nil, err
	}
	for _, s := range snapshots.items {
		add(Leftover{ID: aws.ToString(s.SnapshotId), State: string(s.State)}, s.Tags)
	}
	return found, nil
}

func (l Leftover) going() bool {
	return l.State == string(types.VolumeStateDeleting) || l.State == string(types.VolumeStateDeleted)
}

// Cleaner removes what killed runs left.
type Cleaner struct {
	*client
	began time.Time
	wait  time.Duration
}

// NewCleaner returns a cleaner that keeps looking until wait has passed, since reads may not show a resource yet.
func NewCleaner(api *ec2.Client, wait time.Duration) *Cleaner {
	return &Cleaner{client: newClient(api), began: time.Now(), wait: wait}
}

// watchUntil is when reads must show all that the runs made. For runs that ended long ago, that has passed.
func (c *Cleaner) watchUntil(runs []string) time.Time {
	recent := func(run string) bool {
		start, err := time.Parse(runTimeLayout, run[:len(runTimeLayout)])
		return err != nil || c.now().Sub(start) < PlanLifetime+askFor+worstLag
	}
	if len(runs) == 0 || slices.ContainsFunc(runs, recent) {
		return c.began.Add(c.wait)
	}
	return c.began
}

// Find returns what some runs left, or any run if there are none, as soon as a read shows something.
func (c *Cleaner) Find(ctx context.Context, runs []string, progress Progress) ([]Leftover, error) {
	for {
		asked := time.Now()
		found, err := c.list(ctx, runs)
		found = slices.DeleteFunc(found, Leftover.going)
		until := c.watchUntil(runs)
		if err != nil || len(found) > 0 || !asked.Before(until) {
			slices.SortFunc(found, func(a, b Leftover) int { return cmp.Or(cmp.Compare(a.Run, b.Run), cmp.Compare(a.ID, b.ID)) })
			return found, err
		}
		progress(watching(until))
		if err := sleep.For(ctx, watchInterval); err != nil {
			return nil, err
		}
	}
}

// Remove removes all that bears the tag of one of the runs.
func (c *Cleaner) Remove(ctx context.Context, runs []string, progress Progress) error {
	if len(runs) == 0 {
		return nil
	}
	s := sweep{client: c.client, inventory: newInventory(), runs: runs, progress: progress, watchUntil: c.watchUntil(runs)}
	return s.run(ctx)
}

func watching(until time.Time) string {
	return fmt.Sprintf("EC2 shows nothing left; looking for %s more, since its reads can lag", max(time.Until(until), 0).Round(time.Second))
}

// sweep removes resources. It goes by EC2's answers to its mutations, and uses reads only to learn of more.
// It has the inventory to itself.
type sweep struct {
	*client
	inventory *inventory
	runs      []string
	progress  Progress
	// watchUntil is when a read must show every resource of the runs, apart from those that are unaccounted for.
	watchUntil time.Time
	// knowsAll is set if every create was answered, so that the inventory is complete without a read.
	knowsAll bool
}

func (s *sweep) run(ctx context.Context) error {
	// This bounds the calls that EC2 keeps throttling. Each resource has its own, earlier, bound.
	bounded, cancel := context.WithTimeout(ctx, max(time.Until(s.lookUntil()), worstLag)+removeFor)
	defer cancel()
	for {
		asked := time.Now()
		shown, listErr := s.discover(bounded)
		pause := sweepInterval
		if left := s.left(); len(left) > 0 {
			s.progress("Cleaning up: " + terminal.Count(len(left), "resource") + " left")
		} else if asked.Before(s.lookUntil()) {
			s.progress(watching(s.lookUntil()))
			pause = watchInterval
		}
		trying := false
		for _, r := range s.left() {
			l, isShown := shown[r.id]
			s.remove(bounded, r, l.attachments)
			// A policy that goes by tags denies the delete of what is gone, and so has none.
			missing := hasCode(r.err, codeNoVolume, codeNoSnapshot) || (hasCode(r.err, codeUnauthorized) && listErr == nil && !isShown)
			r.removed = r.removed || (missing && asked.After(r.knownBy))
			patience := removeFor
			if hasCode(r.err, codeUnauthorized) || hasCode(r.err, credentialCodes...) {
				patience = insistFor
			}
			trying = trying || (!r.removed && (missing || time.Since(r.firstTry) < patience))
		}
		looked := !asked.Before(s.lookUntil())
		if (!trying && (looked || isRefusal(listErr))) || sleep.For(bounded, pause) != nil {
			return cmp.Or(ctx.Err(), s.failure(looked, listErr))
		}
	}
}

func (s *sweep) lookUntil() time.Time {
	if s.inventory.unaccounted > 0 {
		return s.inventory.lastLost.Add(assumedBound + worstLag)
	}
	return s.watchUntil
}

// discover adds what a read shows to the inventory.
func (s *sweep) discover(ctx context.Context) (map[string]Leftover, error) {
	found, err := s.list(ctx, s.runs)
	shown := map[string]Leftover{}
	for _, l := range found {
		if s.inventory.resources[l.ID] == nil {
			s.inventory.resources[l.ID] = &resource{id: l.ID, knownBy: s.lookUntil()}
			s.inventory.unaccounted--
		}
		if shown[l.ID] = l; l.going() {
			s.inventory.resources[l.ID].removed = true
		}
	}
	return shown, err
}

func (s *sweep) left() []*resource {
	left := slices.DeleteFunc(slices.Collect(maps.Values(s.inventory.resources)), func(r *resource) bool { return r.removed })
	slices.SortFunc(left, func(a, b *resource) int { return cmp.Compare(a.id, b.id) })
	return left
}

// remove makes one try. If the resource is attached or locked it undoes that, for the next try.
func (s *sweep) remove(ctx context.Context, r *resource, shown []types.VolumeAttachment) {
	if r.firstTry.IsZero() {
		r.firstTry = time.Now()
	}
	var err error
	if isVolume(r.id) {
		_, err = call(ctx, s.client, "DeleteVolume", s.ec2.DeleteVolume, &ec2.DeleteVolumeInput{VolumeId: &r.id})
		if hasCode(err, codeVolumeInUse) {
			s.detach(ctx, r, shown)
		}
	} else {
		_, err = call(ctx, s.client, "DeleteSnapshot", s.ec2.DeleteSnapshot, &ec2.DeleteSnapshotInput{SnapshotId: &r.id})
		// The code for a locked snapshot is not known.
		if isRefusal(err) && !hasCode(err, codeNoSnapshot) {
			_, _ = call(ctx, s.client, "UnlockSnapshot", s.ec2.UnlockSnapshot, &ec2.UnlockSnapshotInput{SnapshotId: &r.id})
		}
	}
	if err == nil {
		r.removed = true
	} else if ctx.Err() == nil || r.err == nil {
		r.err = err
	}
}

// detach forces only an attach that is stuck, since nothing can have used such a volume. The next delete shows the outcome.
func (s *sweep) detach(ctx context.Context, r *resource, shown []types.VolumeAttachment) {
	// A read can be stale, so the instance is named only where EC2 needs it: for a volume with several.
	attachments := shown
	if len(shown) < 2 {
		attachments = []types.VolumeAttachment{{}}
	}
	attaching := slices.ContainsFunc(shown, func(a types.VolumeAttachment) bool { return a.State == types.VolumeAttachmentStateAttaching })
	for _, a := range attachments {
		request := ec2.DetachVolumeInput{VolumeId: &r.id, InstanceId: a.InstanceId}
		_, err := call(ctx, s.client, "DetachVolume", s.ec2.DetachVolume, &request)
		stuck := attaching && (a.InstanceId == nil || a.State == types.VolumeAttachmentStateAttaching)
		if hasCode(err, codeWrongState) && stuck && time.Since(r.firstTry) > insistFor {
			request.Force = new(true)
			_, _ = call(ctx, s.client, "DetachVolume", s.ec2.DetachVolume, &request)
		}
	}
}

func (s *sweep) failure(looked bool, listErr error) error {
	left := s.left()
	switch {
	case len(left) == 0 && (s.knowsAll || (looked && listErr == nil)):
		return nil
	case len(left) == 0:
		return fmt.Errorf("something may be left, because %w", cmp.Or(listErr, context.DeadlineExceeded))
	}
	var ids []string
	for _, r := range left {
		ids = append(ids, r.id)
	}
	return fmt.Errorf("could not remove %s: %w", strings.Join(ids, ", "), cmp.Or(left[0].err, context.DeadlineExceeded))
}
