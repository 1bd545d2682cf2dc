package resize

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/workload"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	modificationsPerDay = 4
	// sameModification is how far EC2's time for a modification may be from the time at which it was asked for.
	sameModification = 5 * time.Minute
)

// recentModifications returns the times of the last 24 hours that the claim records.
func recentModifications(claim *corev1.PersistentVolumeClaim, now time.Time) (times []time.Time) {
	for text := range strings.SplitSeq(claim.Annotations[workload.HistoryAnnotation], ",") {
		if at, err := time.Parse(time.RFC3339, strings.TrimSpace(text)); err == nil && now.Sub(at) < 24*time.Hour {
			times = append(times, at)
		}
	}
	return times
}

// historyWith is the claim's record with one more modification.
func historyWith(claim *corev1.PersistentVolumeClaim, now time.Time) string {
	var texts []string
	for _, at := range append(recentModifications(claim, now), now) {
		texts = append(texts, at.UTC().Format(time.RFC3339))
	}
	return strings.Join(texts[max(0, len(texts)-modificationsPerDay):], ",")
}

// countModifications can give only an upper bound: the claim records what Cleat asked for, and EC2 shows only the latest.
func (p *Plan) countModifications(ctx context.Context) error {
	r := p.request
	latest := make([]volume.Modification, len(p.Claims))
	note, err := r.AWS.ReadOptional(ctx, r.Cluster, len(p.Claims), func(ctx context.Context, a *account.Account, _ bool) error {
		drivers, err := r.Drivers(ctx)
		if err != nil {
			return err
		}
		var reads errgroup.Group
		for i, c := range p.Claims {
			reads.Go(func() error {
				if c.claim.Spec.VolumeName == "" {
					return nil
				}
				pv, err := kube.Get(ctx, r.CoreV1().PersistentVolumes(), c.claim.Spec.VolumeName)
				if err != nil {
					return err
				}
				if _, id, ok := drivers.OfVolume(pv); ok {
					latest[i], err = a.LastModification(ctx, id)
				}
				return err
			})
		}
		return reads.Wait()
	})
	if note != "" {
		p.Notes.Add("%s", note)
	}
	for i, c := range p.Claims {
		times, last := recentModifications(c.claim, r.Now()), latest[i]
		if !last.Started.IsZero() && last.Age < 24*time.Hour && !slices.ContainsFunc(times, func(at time.Time) bool { return last.Started.Sub(at).Abs() < sameModification }) {
			times = append(times, last.Started)
		}
		left := max(0, modificationsPerDay-len(times))
		p.Claims[i].ModificationsLeft = &left
		switch {
		case !c.needed():
		case left == 0:
			p.Notes.Add("The volume of %s has had the day's modifications, so its change will wait for up to 24 hours.", c.Name)
		case last.Unfinished:
			p.Notes.Add("EBS is still optimizing the volume of %s (%d%%), so its change will wait for that.", c.Name, last.Percent)
		}
	}
	return err
}
