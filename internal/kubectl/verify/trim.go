package verify

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
)

var trimQuestions = []question{
	{
		id: "gp3a-iops-per-gib", asks: "How many IOPS may a gp3a volume have for each GiB?",
		assumes: "500, as for gp3.", ask: askRatio(types.VolumeTypeGp3a, 500, 80_000), follows: ratioFollows,
	},
	{
		id: "io2a-iops-per-gib", asks: "How many IOPS may an io2a volume have for each GiB?",
		assumes: "1,000, as for io2.", ask: askRatio(types.VolumeTypeIo2a, 1000, 256_000), follows: ratioFollows,
	},
	{
		id: "trim-change-is-free", asks: "Can TrimOnAttach be changed once a volume has had all of its modifications?",
		assumes: "It cannot, since the change counts as one.", ask: askTrimChange, follows: eitherWay,
	},
	{
		id: "trimmed-reads", asks: "What does a trimmed block of an encrypted volume read as at the next attach?",
		assumes: "Anything. Cleat does not take zeros or noise alone for a blank disk.", ask: askTrimmedReads, follows: eitherWay,
	},
}

var ratioFollows = consequences{expected: asAssumed, otherwise: warning("EC2 refuses a small volume with many IOPS that its older type would allow.")}

var ratioLimit = regexp.MustCompile(`(?i)ratio.*maximum is (\d+)`)

// dryRunRatio returns the limit that EC2 names when it refuses so many IOPS for the smallest volume, or 0 if it does not.
// A real volume with those IOPS would cost too much.
func (r *run) dryRunRatio(ctx context.Context, kind types.VolumeType, iops int32) (int, error) {
	request := r.volumeOfType(kind)
	request.Iops, request.DryRun = &iops, new(true)
	_, err := call(ctx, r.client, "CreateVolume", r.ec2.CreateVolume, request)
	if refused, ok := errors.AsType[*refusal](err); ok {
		if match := ratioLimit.FindStringSubmatch(refused.message); match != nil {
			return strconv.Atoi(match[1])
		}
	}
	return 0, allowed(err)
}

func askRatio(kind types.VolumeType, assumed int, mostIOPS int32) step[answer] {
	return func(ctx context.Context, r *run) (answer, error) {
		if _, err := firstVolume(ctx, r); err != nil {
			return answer{}, err
		}
		// A dry run may pass for a type that the zone does not have.
		v, err := r.create(ctx, r.volumeOfType(kind))
		if err != nil {
			return answer{}, notOffered(string(kind), err)
		}
		_ = r.deleteVolume(ctx, v.id) // If this fails, the cleanup tries again.
		ratio, err := r.dryRunRatio(ctx, kind, mostIOPS)
		a := answer{kind: expected, seen: fmt.Sprintf("EC2 names a limit of %d.", ratio)}
		if err == nil && ratio == 0 {
			if ratio, err = r.dryRunRatio(ctx, types.VolumeTypeGp3, 16_000); ratio == 0 {
				return answer{}, cmp.Or(err, errors.New("a dry run does not check the ratio, even of gp3"))
			}
			ratio, a.seen = int(mostIOPS / *v.request.Size), "The smallest volume may have the most IOPS."
		}
		if a.value = strconv.Itoa(ratio); ratio < assumed {
			a.kind = otherwise
		}
		return a, err
	}
}

func askTrimChange(ctx context.Context, r *run) (answer, error) {
	s, err := growths(ctx, r)
	if s.refusal == nil {
		return answer{}, cmp.Or(err, s.failure, errors.New("EC2 refused no modification"))
	}
	id, _ := r.volume(ctx, forModifications)
	_, err = mutate(ctx, r.client, "ModifyVolume", r.ec2.ModifyVolume, &ec2.ModifyVolumeInput{VolumeId: &id, TrimOnAttach: types.TrimOnAttachEnabled})
	if tooOften, _ := errors.AsType[*refusal](s.refusal); err != nil && !hasCode(err, tooOften.code) {
		return answer{}, notOffered("TRIM", err)
	}
	return yesIf(err == nil, "EC2 accepted the change.", "EC2 refused it as one modification too many."), nil
}

var askTrimmedReads = once(func(ctx context.Context, r *run) (answer, error) {
	if r.options.Disks == nil {
		return answer{}, errNoDisks
	}
	if _, err := attachedVolume(ctx, r); err != nil {
		return answer{}, err
	}
	v, err := r.createAvailable(ctx, r.volumeOfType(types.VolumeTypeGp3a))
	if err != nil {
		return answer{}, notOffered("gp3a", err)
	}
	err = r.withDisk(ctx, v.id, func(disks Disks) error {
		if err := disks.Write(v.id, probeData); err != nil {
			return err
		}
		return disks.Trim(v.id, len(probeData))
	})
	if err != nil {
		return answer{}, err
	}
	// The read may outlive its timeout, so it must share no variable.
	read := make(chan []byte, 1)
	if err := r.withDisk(ctx, v.id, func(disks Disks) error {
		data, err := disks.Read(v.id, len(probeData))
		read <- data
		return err
	}); err != nil {
		return answer{}, err
	}
	switch data := <-read; {
	case bytes.Equal(data, probeData):
		return answer{value: "unchanged", seen: "It read as what had been written."}, nil
	case bytes.Count(data, []byte{0}) == len(data):
		return answer{value: "zeros", seen: "It read as zeros."}, nil
	}
	return answer{value: "noise", seen: "It read neither as zeros nor as what had been written."}, nil
})
