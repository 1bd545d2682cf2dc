package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cleat/cleat/internal/sleep"
)

var requestQuestions = []question{
	{
		id: "late-effect", asks: "How late can a request take effect after its sender gave up?",
		assumes: "Within 8 s.", ask: askLateEffect,
		follows: consequences{
			expected:  asAssumed,
			otherwise: problem("A late detach could take a volume from its next user. Set the controller's --max-read-staleness above this time."),
		},
	},
	{
		id: "read-time", asks: "How long does a read take?", assumes: "Under 8 s.", last: true,
		ask:     func(_ context.Context, r *run) (answer, error) { return requestTimes(r.tally().readTimes) },
		follows: consequences{expected: asAssumed, otherwise: warning("Every wait for EC2 is longer. Run this again from the cluster's network.")},
	},
	{
		id: "mutation-time", asks: "How long does a mutation take to be answered?", assumes: "Under 8 s.", last: true,
		ask: func(_ context.Context, r *run) (answer, error) { return requestTimes(r.tally().mutationTimes) },
		follows: consequences{
			expected:  asAssumed,
			otherwise: warning("Such a request could take effect over 8 s after a controller died. Set --max-read-staleness above the longest time."),
		},
	},
	{
		id: "clock-skew", asks: "What time does the Date header of a reply give?",
		assumes: "Replies have one. It need not agree with our clock.", ask: askSkew, last: true,
		follows: consequences{no: warning("Cleat cannot tell how old a resource is, and waits longer. A proxy may be removing the header."), otherwise: asAssumed},
	},
	{
		id: "one-clock", asks: "Are the Date header and a resource's times on the same clock?",
		assumes: "They are.", ask: askOneClock,
		follows: consequences{yes: asAssumed, no: problem("Cleat would misjudge the age of an attachment, and could believe a stale read. A proxy may be setting the header.")},
	},
	{
		id: "throttling", asks: "Does EC2 throttle a few calls a second?",
		assumes: "It may, since the account's callers share the limits.", ask: askThrottling, last: true,
		follows: consequences{no: asAssumed, yes: warning("Cleat will slow down and say so. Find what else calls EC2, or ask AWS for a higher limit.")},
	},
	{
		id: "bucket-per-category", asks: "Do the actions of a category share one request limit?",
		assumes: "They may. Cleat slows down when EC2 refuses.", ask: askPerCategory, last: true, follows: eitherWay,
	},
	{
		id: "ids-are-unfiltered", asks: "Does a read with only ids count against the smaller limit of unfiltered reads?",
		assumes: "It may. Cleat reads volumes, snapshots and instances by filter.", ask: askIDsUnfiltered, last: true, follows: eitherWay,
	},
}

func requestTimes(times []time.Duration) (answer, error) {
	if len(times) == 0 {
		return answer{}, &notAsked{reason: "no such call succeeded"}
	}
	return timeAnswer(assumedBound, times...), nil
}

func askSkew(_ context.Context, r *run) (answer, error) {
	skew, known := r.skew()
	if !known {
		return answer{kind: no, seen: "No reply had a Date."}, nil
	}
	seconds := int(skew.Round(time.Second).Seconds())
	return answer{value: strconv.Itoa(seconds), seen: fmt.Sprintf("EC2's clock minus this machine's is %d s.", seconds)}, nil
}

func askOneClock(ctx context.Context, r *run) (answer, error) {
	volumes, err := standingVolumes(ctx, r)
	if err != nil {
		return answer{}, err
	}
	// A retry shows the time of the first try.
	i := slices.IndexFunc(volumes, func(v newVolume) bool { return !v.lost && !v.date.IsZero() && v.out.CreateTime != nil })
	if i < 0 {
		return answer{}, errors.New("no reply to a create had both times")
	}
	v := volumes[i]
	// Both times are cut to seconds.
	age := v.date.Sub(*v.out.CreateTime)
	agree := age >= -time.Second && age <= v.answered.Sub(v.sent)+time.Second
	return yesIf(agree, "A volume's create time lay within its request, by the Date.", fmt.Sprintf("The Date minus a new volume's create time was %.0f s.", age.Seconds())), nil
}

func askThrottling(_ context.Context, r *run) (answer, error) {
	t := r.tally()
	calls := t.throttled + len(t.readTimes) + len(t.mutationTimes)
	return yesIf(t.throttled > 0, fmt.Sprintf("It throttled %d of over %d calls.", t.throttled, calls), fmt.Sprintf("It throttled none of over %d calls.", calls)), nil
}

// lateEffectWatch is how long to look for the effect of a request that was given up.
const lateEffectWatch = 45 * time.Second

// abandonTags breaks off requests for tags partway, and returns when it gave up on each key.
func (r *run) abandonTags(ctx context.Context, id string) (map[string]time.Time, error) {
	gaveUp := map[string]time.Time{}
	for _, percent := range []int{30, 50, 70, 90} {
		key := fmt.Sprintf("%s-abandoned-%d", runTag, percent)
		// This leaves a connection open, and tells how long a request takes.
		whole, err := mutate(ctx, r.client, "CreateTags", r.ec2.CreateTags, tagRequest(id, runTag+"-whole", key))
		if err != nil {
			return nil, err
		}
		if err := r.pace(ctx, "CreateTags"); err != nil {
			return nil, err
		}
		cut, err := try(ctx, "CreateTags", r.ec2.CreateTags, tagRequest(id, key, ""), whole.answered.Sub(whole.sent)*time.Duration(percent)/100)
		if err != nil && !isRefusal(err) {
			gaveUp[key] = cut.answered
		}
		if err := sleep.For(ctx, time.Second); err != nil {
			return nil, err
		}
	}
	if len(gaveUp) == 0 {
		return nil, errors.New("EC2 answered each request before it could be given up")
	}
	return gaveUp, nil
}

func askLateEffect(ctx context.Context, r *run) (answer, error) {
	id, err := r.volume(ctx, forNameClash)
	if err != nil {
		return answer{}, err
	}
	gaveUp, err := r.abandonTags(ctx, id)
	if err != nil {
		return answer{}, err
	}
	// missing holds how long after giving up a read still lacked the key, and landed the keys that then showed.
	missing, landed := map[string]time.Duration{}, map[string]bool{}
	for began := time.Now(); len(landed) < len(gaveUp); {
		if lag, _ := r.lag.get(); time.Since(began) > lateEffectWatch+lag {
			break
		}
		o, err := r.volumes.next(ctx, id)
		if err != nil {
			return answer{}, err
		}
		v, _ := findVolume(o, id)
		for key, at := range gaveUp {
			if _, shown := tagValue(v.Tags, key); shown {
				landed[key] = true
			} else if !landed[key] {
				missing[key] = o.sent.Sub(at)
			}
		}
	}
	lag, latest := r.lagBound(ctx), time.Duration(0)
	for key := range landed {
		latest = max(latest, missing[key]-lag)
	}
	a := timeAnswer(assumedBound, latest)
	a.seen = fmt.Sprintf("Of %d requests that were given up, %d took effect. Beyond the lag of reads, the latest was %.1f s late.", len(gaveUp), len(landed), latest.Seconds())
	return a, nil
}
