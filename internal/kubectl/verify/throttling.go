package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/cleat/cleat/internal/sleep"
)

const (
	// burstSenders is twice what a bucket of reads gains in a second, and under half of what it holds.
	burstSenders = 40
	longestBurst = 400
	// refillTime is twice what an empty bucket of reads takes to fill.
	refillTime = 10 * time.Second
)

var errNoBursts = &notAsked{
	"only using up a request limit shows it, which throttles the account's other callers for a moment",
	"Cleat is right either way. Pass --exhaust-read-limits to have it asked.",
}

// burstRead is a read that is sent once and unpaced, and that the questions on times and throttling do not count.
type burstRead func(context.Context) (exchange, error)

func burstOf[I, O any](action string, send operation[I, O], in I) burstRead {
	return func(ctx context.Context) (exchange, error) {
		request := in
		sent, err := try(ctx, action, send, &request, requestTimeout)
		return sent.exchange, err
	}
}

// burst counts the answers to reads that are sent side by side.
type burst struct {
	mu       sync.Mutex
	admitted []exchange
	// throttled is when the first read to be throttled was sent.
	throttled time.Time
	err       error
}

// send reports whether the burst may go on.
func (b *burst) send(ctx context.Context, read burstRead) bool {
	e, err := read(ctx)
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case err == nil:
		b.admitted = append(b.admitted, e)
	case hasCode(err, throttleCodes...):
		b.throttled = cmp.Or(b.throttled, e.sent)
	default:
		b.err = cmp.Or(b.err, err)
	}
	return b.throttled.IsZero() && b.err == nil && len(b.admitted) <= longestBurst-burstSenders
}

// sendSideBySide first lets the buckets fill.
func sendSideBySide(ctx context.Context, send func()) error {
	if err := sleep.For(ctx, refillTime); err != nil {
		return err
	}
	var senders sync.WaitGroup
	for range burstSenders {
		senders.Go(send)
	}
	senders.Wait()
	return ctx.Err()
}

// exhaust repeats a read until EC2 throttles it. Each sender then calls next.
func exhaust(ctx context.Context, read burstRead, next func()) (*burst, error) {
	b := new(burst)
	err := sendSideBySide(ctx, func() {
		for goesOn := true; goesOn; {
			goesOn = b.send(ctx, read)
		}
		next()
	})
	if err = cmp.Or(err, b.err); err == nil && b.throttled.IsZero() {
		err = fmt.Errorf("EC2 throttled none of %d reads in a burst", len(b.admitted))
	}
	return b, err
}

var askPerCategory = once(func(ctx context.Context, r *run) (answer, error) {
	if !r.options.ExhaustReadLimits {
		return answer{}, errNoBursts
	}
	v, err := firstVolume(ctx, r)
	if err != nil {
		return answer{}, err
	}
	other := burstOf("DescribeVolumesModifications", r.ec2.DescribeVolumesModifications, ec2.DescribeVolumesModificationsInput{Filters: filter("volume-id", v.id)})
	var before, after burst
	if err := sendSideBySide(ctx, func() { before.send(ctx, other) }); err != nil || before.err != nil {
		return answer{}, cmp.Or(err, before.err)
	}
	if !before.throttled.IsZero() {
		return answer{}, errors.New("EC2 throttled reads before any limit was used up")
	}
	// Few callers need this action often.
	zones := burstOf("DescribeAvailabilityZones", r.ec2.DescribeAvailabilityZones, ec2.DescribeAvailabilityZonesInput{})
	exhausted, err := exhaust(ctx, zones, func() { after.send(ctx, other) })
	if err := cmp.Or(err, after.err); err != nil {
		return answer{}, err
	}
	soon := 0
	for _, e := range after.admitted {
		if e.answered.Sub(exhausted.throttled) <= time.Second {
			soon++
		}
	}
	if after.throttled.IsZero() && soon < burstSenders*3/4 {
		return answer{}, errors.New("reads take so long from here that a shared limit could have recovered")
	}
	seen := fmt.Sprintf("With one action's limit used up, EC2 throttled %d of %d reads of another.", burstSenders-len(after.admitted), burstSenders)
	return yesIf(!after.throttled.IsZero(), seen, seen), nil
})

// askIDsUnfiltered compares two bursts, since AWS may have raised the account's limits. The smaller bucket holds half.
func askIDsUnfiltered(ctx context.Context, r *run) (answer, error) {
	if !r.options.ExhaustReadLimits {
		return answer{}, errNoBursts
	}
	_, _ = askPerCategory(ctx, r) // Bursts must not overlap.
	v, err := firstVolume(ctx, r)
	if err != nil {
		return answer{}, err
	}
	var admitted []int
	for _, request := range []ec2.DescribeVolumesInput{{Filters: filter("volume-id", v.id)}, {VolumeIds: []string{v.id}}} {
		b, err := exhaust(ctx, burstOf("DescribeVolumes", r.ec2.DescribeVolumes, request), func() {})
		if err != nil {
			return answer{}, err
		}
		admitted = append(admitted, len(b.admitted))
	}
	byFilter, byID := admitted[0], admitted[1]
	if byFilter < burstSenders {
		return answer{}, errors.New("too little of the limit was left to compare")
	}
	seen := fmt.Sprintf("In a burst, EC2 admitted %d reads by filter and %d by id.", byFilter, byID)
	return yesIf(4*byID < 3*byFilter, seen, seen), nil
}
