//go:build linux

package info

import (
	"context"
	"log/slog"
	"sync/atomic"
)

// defaultTrialVolumes is enough for a volume and its restore.
const defaultTrialVolumes = 2

// trialShare is the part of a node's attach slots that a trial offers to the scheduler.
//
// The scheduler counts each driver's volumes against that driver's own limit, and the other driver offers every
// slot. So the trial offers only a few, and fewer as the other driver fills the node.
type trialShare struct {
	most       int
	countOther func(context.Context) (int, error)
	log        *slog.Logger
	// other is countOther's last answer.
	other atomic.Int64
}

// of takes the slots for CSI volumes, or 0 if they have no limit. It returns at least 1, since CSI reads 0 as no limit.
// On a full node it is then the trial's own attach that fails.
func (s *trialShare) of(ctx context.Context, slots int) int {
	if slots == 0 {
		return s.most
	}
	if s.countOther != nil {
		ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
		defer cancel()
		if other, err := s.countOther(ctx); err != nil {
			s.log.Warn("the attach limit uses an older count of the other driver's volumes", "error", err)
		} else {
			s.other.Store(int64(other))
		}
	}
	return max(min(slots-int(s.other.Load()), s.most), 1)
}
