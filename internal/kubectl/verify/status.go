package verify

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/sleep"
)

// statusTakes is the five minutes between EC2's status checks, and some to spare.
const statusTakes = 5*time.Minute + 30*time.Second

var statusQuestions = []question{{
	id: "status-lag", asks: "How long until the status checks know a new volume, beyond the lag of reads?",
	assumes: "About 5 minutes at most. Until then, no data is no alarm.", ask: askStatusLag,
	follows: consequences{expected: asAssumed, otherwise: warning("What only EC2 knows of a volume's health reaches you that late.")},
}}

func isChecked(item types.VolumeStatusItem) bool {
	return item.VolumeStatus != nil && item.VolumeStatus.Status != types.VolumeStatusInfoStatusInsufficientData
}

func askStatusLag(ctx context.Context, r *run) (answer, error) {
	const interval = 5 * time.Second
	v, err := firstVolume(ctx, r)
	// unchecked is the volume's age at the last read that had no result for it.
	var unchecked time.Duration
	for ; err == nil; err = sleep.For(ctx, interval) {
		age := time.Since(v.answered)
		items, err := r.readStatus(ctx, v.id)
		if err != nil && !hasCode(err, codeNoVolume) {
			return answer{}, err
		}
		if slices.ContainsFunc(items, isChecked) {
			return timeAnswer(statusTakes, max(0, unchecked-r.lagBound(ctx))), nil
		}
		if unchecked = age; age > statusTakes+time.Minute {
			return answer{}, errors.New("the volume still had no status when the run had to end")
		}
	}
	return answer{}, err
}
