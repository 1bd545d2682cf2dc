package autogrow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	reasonGrown      volume.Reason = "AutoGrown"
	reasonWouldGrow  volume.Reason = "AutoGrowReported"
	reasonInvalid    volume.Reason = "AutoGrowInvalid"
	reasonAtLimit    volume.Reason = "AutoGrowAtLimit"
	reasonTooLate    volume.Reason = "AutoGrowTooLate"
	reasonUnmeasured volume.Reason = "AutoGrowUnmeasured"
	reasonFailed     volume.Reason = "AutoGrowFailed"

	// unmeasuredGrace is how long usage may be missing, as it is while a pod starts or the node plugin is replaced.
	unmeasuredGrace = 5 * time.Minute
	// retryRefused keeps claims that a quota or a class holds back from using up the cap that all share.
	retryRefused = 2 * time.Minute

	// maxForUnknownType is how far a volume grows while its type is not known. Only magnetic volumes end earlier.
	maxForUnknownType = 16384 * volume.GiB
)

var problemReasons = []volume.Reason{reasonWouldGrow, reasonInvalid, reasonAtLimit, reasonTooLate, reasonUnmeasured, reasonFailed}

func notice(reason volume.Reason, format string, args ...any) volume.Notice {
	return volume.Notice{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// candidate is a claim that should grow, if EBS allows it.
type candidate struct {
	*claimState
	situation situation
}

// measure takes in one measurement. It returns a candidate if the claim should grow, or else its problem, if it has one.
func (state *claimState) measure(report usage.Report, reportErr error) (_ *candidate, problem volume.Notice) {
	filesystem, ok := report.Volumes[state.id]
	if !ok || filesystem.Bytes.Total() <= 0 {
		if time.Since(state.measured) < unmeasuredGrace {
			return nil, state.reported
		}
		return nil, notice(reasonUnmeasured, "Auto-grow cannot see how full the volume is: %v. The controller must be able to reach the node plugin's health port",
			cmp.Or(reportErr, errors.New("the node plugin reports no working filesystem for it")))
	}
	state.measured = time.Now()
	resize := state.claim.Resize
	s := situation{
		rule: state.rule, size: max(resize.Capacity, resize.Requested), now: state.measured, Filesystem: filesystem,
		history: parseHistory(state.claim.Annotations[keyHistory]),
	}
	state.trend.add(s.now, filesystem)
	s.rates, s.sustained = state.trend.average(), state.trend.sustained(s.history)

	// A state that a finished resize has left behind does not count.
	switch resizing := resize.Requested > resize.Capacity || (resize.State != "" && resize.Allocated > resize.Capacity); {
	case !s.overThreshold():
		return nil, problem
	case resizing && s.timeUntilFull() < shortestOptimize && s.now.Sub(s.history.latest()) > unmeasuredGrace:
		return nil, notice(reasonTooLate, "The volume is %s and will be full in about %v, but its resize to %s has not finished: see the claim's other Events",
			fullness(s), s.timeUntilFull().Round(time.Minute), quantity(resize.Requested))
	case resizing:
		return nil, problem
	case s.size >= s.rule.limit:
		return nil, s.atLimit()
	case filesystem.Bytes.Total() < s.size/2:
		return nil, notice(reasonFailed, "The volume is %s, but its filesystem covers less than half of it, so a larger volume would not help", fullness(s))
	case len(state.trend) == 1:
		return nil, problem // the next measurement gives a rate
	case state.trend.span() < leastSustained && s.timeUntilFull() > 2*leastSustained && s.rateMatters():
		return nil, problem // there is time to see whether the rate lasts
	case state.reported.Reason == reasonFailed && s.now.Sub(state.refused) < retryRefused:
		return nil, state.reported
	}
	return &candidate{state, s}, problem
}

// decision is the size to ask for, or zero. In that case there may be a problem.
type decision struct {
	size    int64
	change  string // in words
	problem volume.Notice
}

// decide goes by what EC2 last said.
func (c candidate) decide() decision {
	s := c.situation
	s.last = c.ec2.last
	// A request made now would be carried out just as late, and be sized on an old rate.
	if wait := s.blockedFor(); wait > s.timeUntilFull() {
		return decision{problem: notice(reasonTooLate,
			"The volume is %s and will be full in about %v, but EBS allows its next modification only in about %v: free some space",
			fullness(s), s.timeUntilFull().Round(time.Minute), wait.Round(time.Minute))}
	} else if wait > 0 {
		return decision{}
	}
	if problem := s.fitTo(c.ec2.volume); problem.Reason != "" {
		return decision{problem: problem}
	}
	size, forRate := s.target()
	change := fmt.Sprintf("from %s to %s, since the volume is %s", quantity(s.size), quantity(size), fullness(s))
	if forRate {
		change += " and at its fill rate one step would not last until EBS allows the next"
	}
	return decision{size: size, change: change}
}

// grow raises the claim's request if it can and may, and returns its problem, if it has one.
func (g *grower) grow(ctx context.Context, c candidate) (problem volume.Notice) {
	d := c.decide()
	switch {
	case d.size == 0:
		return d.problem
	case c.mode == automation.Report:
		return notice(reasonWouldGrow, "Cleat would raise the request %s", d.change)
	case g.limiter.Take() > 0:
		return c.reported
	}
	s := c.situation
	switch err := g.raise(ctx, c.claimState, d.size, s.history.including(c.ec2.last.started).with(s.now)); {
	case err == nil:
		g.recordEvent(c.claimState, corev1.EventTypeNormal, notice(reasonGrown, "Cleat raised the request %s", d.change))
	case !apierrors.IsConflict(err):
		if apierrors.IsForbidden(err) || apierrors.IsInvalid(err) {
			c.refused = s.now
		}
		return notice(reasonFailed, "Cleat could not raise the request %s: %v", d.change, err)
	}
	return problem
}

// fitTo takes in what EC2 shows of the volume, which may be nothing, and says why it cannot grow, if that is so.
func (s *situation) fitTo(v volume.Volume) (problem volume.Notice) {
	// A volume that was grown outside Kubernetes is ahead of its claim, and a step from the claim's size would add nothing.
	if s.Bytes.Total() > s.size {
		s.size = max(s.size, int64(v.SizeGiB)*volume.GiB)
	}
	switch most := int64(v.MaxGiB()) * volume.GiB; {
	case s.size >= s.rule.limit:
		return s.atLimit()
	case v.Type == "" && s.size < maxForUnknownType:
		s.rule.limit = min(s.rule.limit, maxForUnknownType)
	case v.Type == "":
		return notice(reasonFailed, "The volume is %s, but EC2 has not said whether its type can be larger than %s: the controller's log says why", fullness(*s), quantity(s.size))
	case most > s.size:
		// A request past it would be refused whole, and leave the room up to it unused.
		s.rule.limit = min(s.rule.limit, most)
	case most > 0:
		return notice(reasonAtLimit, "The volume is %s, and a %s volume can have no more than %s: free some space, or move to a type that can be larger",
			fullness(*s), v.Type, quantity(most))
	}
	return problem
}

func (s situation) atLimit() volume.Notice {
	return notice(reasonAtLimit, "The volume is %s, and has reached its limit of %s: raise %s, or free some space", fullness(s), quantity(s.rule.limit), keyLimit)
}

// raise writes the request and the history together, and only if the claim has not changed since it was measured.
// So one crossing of the threshold makes one resize.
func (g *grower) raise(ctx context.Context, state *claimState, size int64, h history) error {
	measured := &corev1.PersistentVolumeClaim{ObjectMeta: state.claim.ObjectMeta()}
	_, err := kube.Patch(ctx, g.config.Inventory.Client.Claims(measured.Namespace), measured, func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: *quantity(size)}
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, keyHistory, h.String())
	})
	return err
}

func quantity(bytes int64) *resource.Quantity { return resource.NewQuantity(bytes, resource.BinarySI) }

func fullness(s situation) string {
	percent := func(a usage.Amount) int64 { return 100 * a.Used / max(1, a.Total()) }
	if s.rule.inodeThreshold == 0 {
		return fmt.Sprintf("%d%% full", percent(s.Bytes))
	}
	return fmt.Sprintf("%d%% full (inodes %d%%)", percent(s.Bytes), percent(s.Inodes))
}
