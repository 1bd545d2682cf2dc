package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/sleep"
)

const (
	allowance = 4
	// convertedGiB is the least at which gp2 always has 250 MiB/s, which is more than gp3's baseline.
	convertedGiB       = 334
	baselineThroughput = 125
)

var modificationQuestions = []question{
	{
		id: "modify-time", asks: "How long until a read shows that a new size is usable?", assumes: "Seconds.", ask: askModifyTime,
		follows: consequences{expected: asAssumed, otherwise: warning("The resizer's call may time out, and is then repeated.")},
	},
	{
		id: "new-values-early", asks: "Does a volume show its new size before that is usable?",
		assumes: "It may. Cleat goes by the modification's state.", ask: askNewValuesEarly, follows: eitherWay,
	},
	{
		id: "all-modifications", asks: "Does a read by filter give a volume's earlier modifications too?",
		assumes: "It may. Cleat takes the newest.", ask: askAllModifications, follows: eitherWay,
	},
	{
		id: "overlapping-modification", asks: "What does a modification get while another is under way?",
		assumes: "IncorrectModificationState or IncorrectState.", ask: askOverlap,
		follows: consequences{expected: asAssumed, otherwise: warning("A change that only has to wait is reported as refused.")},
	},
	{
		id: "modification-allowance", asks: "How many modifications may a volume have in a row?",
		assumes: "Four in 24 hours.", ask: askAllowance,
		follows: consequences{expected: asAssumed, otherwise: warning("A resize waits sooner than Cleat's messages and auto-grow expect.")},
	},
	{
		id: "modification-rate", asks: "What does one modification too many get?",
		assumes: `VolumeModificationRateExceeded, or the words "modification rate".`, ask: askModificationRate,
		follows: consequences{expected: asAssumed, otherwise: warning("The error does not say when the next modification is possible.")},
	},
	{
		id: "convert-to-baseline", asks: "Does a gp2 volume that becomes gp3 lose throughput, if the request names none?",
		assumes: "It may. Cleat sends explicit figures.", ask: askConversion, follows: eitherWay,
	},
}

// growth is one modification by a GiB, with the reads that followed it.
type growth struct {
	// usable is the time until a read showed the new size in effect, and zero if none did.
	usable time.Duration
	// oldSize is how long after the request a read still showed the old size. early is how long after a read had
	// shown the new size another still showed modifying. They are negative if there was no such read.
	oldSize, early time.Duration
	// records is how many modifications of the volume the last read gave.
	records int
}

// growthSeries is as many modifications of one volume as EC2 allows, up to one more than Cleat assumes.
type growthSeries struct {
	accepted []growth
	// refusal is EC2's answer to the one after those, and failure is what else ended the series.
	refusal, failure error
}

var growths = once(func(ctx context.Context, r *run) (s growthSeries, err error) {
	id, err := r.volume(ctx, forModifications)
	if err != nil {
		return s, err
	}
	for size := int32(2); len(s.accepted) <= allowance && s.failure == nil; size++ {
		sent, err := r.grow(ctx, id, size)
		if len(s.accepted) > 0 && isRefusal(err) && !modifiedTooOften(err) && sleep.For(ctx, assumedBound) == nil {
			// The read that showed the last one completed may have been ahead of the rest of EC2.
			sent, err = r.grow(ctx, id, size)
		}
		if err != nil && len(s.accepted) == 0 {
			return s, err
		} else if err != nil {
			if _, s.failure = codeAnswer(err, false); s.failure == nil {
				s.refusal = err
			}
			return s, nil
		}
		var g growth
		g, s.failure = r.followGrowth(ctx, id, size, sent.answered)
		s.accepted = append(s.accepted, g)
	}
	return s, nil
})

func (r *run) grow(ctx context.Context, id string, size int32) (reply[ec2.ModifyVolumeOutput], error) {
	return mutate(ctx, r.client, "ModifyVolume", r.ec2.ModifyVolume, &ec2.ModifyVolumeInput{VolumeId: &id, Size: &size})
}

func modifiedTooOften(err error) bool {
	return hasCode(err, "VolumeModificationRateExceeded") || says(err, "modification rate")
}

func modificationsOf(o observation[types.VolumeModification], id string) []types.VolumeModification {
	return slices.DeleteFunc(slices.Clone(o.items), func(m types.VolumeModification) bool { return aws.ToString(m.VolumeId) != id })
}

// followGrowth reads the volume and its modification in turn, until that has completed.
func (r *run) followGrowth(ctx context.Context, id string, size int32, sent time.Time) (g growth, err error) {
	g.oldSize, g.early = -1, -1
	var newSizeShown time.Time
	readSize := func() {
		// A read that fails only leaves new-values-early with less to go by.
		o, _ := r.volumes.next(ctx, id)
		if v, found := findVolume(o, id); found && aws.ToInt32(v.Size) < size {
			g.oldSize = o.sent.Sub(sent)
		} else if found && newSizeShown.IsZero() {
			newSizeShown = o.answered
		}
	}
	readSize()
	var state types.VolumeModificationState
	_, err = r.modifications.await(ctx, id, sent, func(o observation[types.VolumeModification]) phase {
		records := modificationsOf(o, id)
		i := slices.IndexFunc(records, func(m types.VolumeModification) bool { return aws.ToInt32(m.TargetSize) == size })
		if i < 0 {
			return notShown
		}
		if state, g.records = records[i].ModificationState, len(records); state == types.VolumeModificationStateModifying {
			if !newSizeShown.IsZero() {
				g.early = o.sent.Sub(newSizeShown)
			}
			readSize()
			return underWay
		}
		if state != types.VolumeModificationStateFailed {
			g.usable = cmp.Or(g.usable, o.answered.Sub(sent))
		}
		if state == types.VolumeModificationStateOptimizing {
			return underWay
		}
		return finished
	})
	if err == nil && state != types.VolumeModificationStateCompleted {
		err = fmt.Errorf("a modification ended in the state %s", state)
	}
	return g, err
}

func askModifyTime(ctx context.Context, r *run) (answer, error) {
	s, err := growths(ctx, r)
	var times []time.Duration
	for _, g := range s.accepted {
		if g.usable > 0 {
			times = append(times, g.usable)
		}
	}
	if len(times) == 0 {
		return answer{}, cmp.Or(err, s.failure)
	}
	return timeAnswer(time.Minute+r.lagBound(ctx), times...), nil
}

func askNewValuesEarly(ctx context.Context, r *run) (answer, error) {
	s, err := growths(ctx, r)
	lag := r.lagBound(ctx)
	early := slices.ContainsFunc(s.accepted, func(g growth) bool { return g.early >= lag })
	if !early && !slices.ContainsFunc(s.accepted, func(g growth) bool { return g.oldSize >= lag }) {
		return answer{}, cmp.Or(err, s.failure, errors.New("the modifications were too quick to tell this from the lag of reads"))
	}
	return yesIf(early, "It showed the new size while it was still modifying.", "It showed the old size after the modification had begun."), nil
}

func askAllModifications(ctx context.Context, r *run) (answer, error) {
	s, err := growths(ctx, r)
	if len(s.accepted) < 2 || s.accepted[1].records == 0 {
		return answer{}, cmp.Or(err, s.failure, s.refusal)
	}
	return yesIf(s.accepted[1].records > 1, "After two modifications it gave both.", "After two modifications it gave the latest."), nil
}

func askAllowance(ctx context.Context, r *run) (answer, error) {
	s, err := growths(ctx, r)
	n := len(s.accepted)
	switch {
	case n > allowance:
		return answer{kind: expected, seen: fmt.Sprintf("EC2 accepted all %d.", n)}, nil
	case s.refusal == nil:
		return answer{}, cmp.Or(err, s.failure)
	}
	a := answer{value: strconv.Itoa(n), seen: fmt.Sprintf("EC2 accepted %d, and refused the next.", n)}
	if n == allowance {
		a.kind = expected
	}
	return a, nil
}

func askModificationRate(ctx context.Context, r *run) (answer, error) {
	s, err := growths(ctx, r)
	if s.refusal == nil {
		return answer{}, cmp.Or(err, s.failure, errors.New("EC2 refused no modification"))
	}
	return codeAnswer(s.refusal, modifiedTooOften(s.refusal))
}

func askOverlap(ctx context.Context, r *run) (answer, error) {
	id, err := r.volume(ctx, forOverlappingModifications)
	if err != nil {
		return answer{}, err
	}
	if _, err := r.grow(ctx, id, 2); err != nil {
		return answer{}, err
	}
	if _, err = r.grow(ctx, id, 3); err == nil {
		return answer{}, errors.New("EC2 accepted the second, and the first may have completed by then")
	}
	return codeAnswer(err, hasCode(err, "IncorrectModificationState", codeWrongState))
}

func askConversion(ctx context.Context, r *run) (answer, error) {
	// The one volume that is not small is made only if it can be modified.
	if _, err := growths(ctx, r); err != nil {
		return answer{}, err
	}
	request := r.smallVolume()
	request.VolumeType, request.Size = types.VolumeTypeGp2, new(int32(convertedGiB))
	v, err := r.createAvailable(ctx, request)
	if err != nil {
		return answer{}, err
	}
	converted, err := mutate(ctx, r.client, "ModifyVolume", r.ec2.ModifyVolume, &ec2.ModifyVolumeInput{VolumeId: &v.id, VolumeType: types.VolumeTypeGp3})
	_ = r.deleteVolume(ctx, v.id) // If this fails, the cleanup tries again.
	if err != nil {
		return answer{}, err
	}
	throughput := aws.ToInt32(cmp.Or(converted.out.VolumeModification, &types.VolumeModification{}).TargetThroughput)
	if throughput == 0 {
		return answer{}, errors.New("EC2's reply named no throughput")
	}
	seen := fmt.Sprintf("A volume with 250 MiB/s was given %d.", throughput)
	return yesIf(throughput == baselineThroughput, seen, seen), nil
}
