package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/sleep"
)

const (
	// failoverTakes is what Cleat allows for a failover. AWS claims 10 s.
	failoverTakes = 15 * time.Second
	// readyWithin is how long a run waits for EC2 to accept a failover.
	readyWithin = 2 * time.Minute
)

var anyRefusal = consequences{accepted: eitherWay[otherwise], otherwise: asAssumed}

var failoverQuestions = []question{
	{
		id: "multi-az-types", asks: "Which of gp3, gp3a, io2 and io2a can be Multi-AZ here?",
		assumes: "Any or none. Cleat passes on EC2's refusal.", ask: askMultiAZTypes, follows: eitherWay,
	},
	{
		id: "failover-time", asks: "How long after a failover does EC2 accept one back?", assumes: "Under 15 s.", ask: askFailoverTime,
		follows: consequences{expected: asAssumed, otherwise: warning("A pod that changes zones may wait that long for its volume.")},
	},
	{
		id: "failover-replies-late", asks: "Is a failover complete when EC2 answers?",
		assumes: "It may not be. Cleat waits for a read to show it.", ask: askRepliesLate, follows: eitherWay,
	},
	{
		id: "failover-shown-early", asks: "Does a read show the new zone while EC2 still refuses to fail back?",
		assumes: "It does not.", ask: askShownEarly,
		follows: consequences{no: asAssumed, yes: warning("A pod that changes zones may get its disk before that works, and its first mount then fails.")},
	},
	{
		id: "failing-over", asks: "What does a failover get that repeats one under way?", assumes: "Any answer.", ask: askFailingOver, follows: anyRefusal,
	},
	{
		id: "wrong-source", asks: "What does a failover get that repeats a complete one?", assumes: "A refusal, with any code.", ask: askWrongSource,
		follows: consequences{accepted: warning("If that swaps the zones back, a lost reply can take a volume from its pod."), otherwise: asAssumed},
	},
	{
		id: "standby-not-ready", asks: "What does a failover get while the standby moves to another zone?",
		assumes: "A refusal, with any code.", ask: askNotReady, follows: anyRefusal,
	},
	{
		id: "converts-to-multi-az", asks: "Can a modification make a volume Multi-AZ?",
		assumes: "It may. Cleat never asks for that.", ask: askConvertsToMultiAZ, follows: eitherWay,
	},
	{
		id: "unasked-failover", asks: "Does EBS fail over by itself when a zone is lost?",
		assumes: "It may. Cleat reads the active zone at each attach.",
		ask: func(context.Context, *run) (answer, error) {
			return answer{}, &notAsked{"only the loss of a zone would show it", "Cleat is right either way."}
		},
	},
}

// lacksFeature reports whether a refusal is about what was asked for, and not about the caller's rights or the account's room.
func lacksFeature(err error) bool {
	return hasCode(err, "VolumeTypeNotAvailableInZone") || (isAnswer(err) && !hasCode(err, "MaxIOPSLimitExceeded") && !hasCode(err, throttleCodes...))
}

func missingFeature(feature string, cause error) error {
	return &notAsked{fmt.Sprintf("this account or zone does not offer %s: %v", feature, cause), "A class that asks for it fails here."}
}

// notOffered turns EC2's refusal of a feature into the reason why its questions are not asked.
func notOffered(feature string, err error) error {
	if lacksFeature(err) {
		return missingFeature(feature, err)
	}
	return err
}

// volumeOfType is the request for the cheapest volume of a type on SSD.
func (r *run) volumeOfType(kind types.VolumeType) *ec2.CreateVolumeInput {
	request := r.smallVolume()
	if request.VolumeType = kind; kind == types.VolumeTypeIo2 || kind == types.VolumeTypeIo2a {
		request.Size, request.Iops = new(int32(4)), new(int32(100))
	}
	return request
}

func standbyIn(zone string) []types.StandbyVolumeAvailabilityZoneRequest {
	return []types.StandbyVolumeAvailabilityZoneRequest{{AvailabilityZone: &zone}}
}

// multiAZRequest is for a volume that is active in the other zone, with its standby in the run's.
func (r *run) multiAZRequest(kind types.VolumeType) *ec2.CreateVolumeInput {
	request := r.volumeOfType(kind)
	request.AvailabilityZone = &r.otherZone.value
	request.MultiAvailabilityZoneConfiguration = &types.MultiAvailabilityZoneVolumeConfigurationRequest{
		ConfigurationType: types.MultiAzConfigurationTypeMultiAz1, StandbyAvailabilityZones: standbyIn(r.zone),
	}
	return request
}

// multiAZOffer is what EC2 made of a request for a Multi-AZ volume of each type. AWS does not say which can be.
type multiAZOffer struct {
	types []string
	// first is the volume of the first of those, and refusal is why the first other type is not among them.
	first   newVolume
	refusal error
}

var multiAZOffered = once(func(ctx context.Context, r *run) (o multiAZOffer, err error) {
	if _, err := firstVolume(ctx, r); err != nil || r.otherZone.err != nil {
		return o, cmp.Or(r.otherZone.err, err)
	}
	for _, kind := range []types.VolumeType{types.VolumeTypeGp3, types.VolumeTypeGp3a, types.VolumeTypeIo2, types.VolumeTypeIo2a} {
		switch v, err := r.create(ctx, r.multiAZRequest(kind)); {
		case lacksFeature(err):
			o.refusal = cmp.Or(o.refusal, err)
		case err != nil:
			return o, err
		case v.out.MultiAvailabilityZoneConfiguration == nil:
			o.refusal = cmp.Or(o.refusal, errors.New("EC2 made an ordinary volume instead"))
		case o.first.id == "":
			o.types, o.first = append(o.types, string(kind)), v
		default:
			o.types = append(o.types, string(kind))
			_ = r.deleteVolume(ctx, v.id) // If this fails, the cleanup tries again.
		}
	}
	return o, nil
})

func askMultiAZTypes(ctx context.Context, r *run) (answer, error) {
	o, err := multiAZOffered(ctx, r)
	if len(o.types) == 0 {
		return answer{value: "none", seen: fmt.Sprintf("None: %v.", o.refusal)}, err
	}
	return answer{value: strings.Join(o.types, ","), seen: strings.Join(o.types, ", ") + "."}, err
}

var multiAZVolume = once(func(ctx context.Context, r *run) (newVolume, error) {
	o, err := multiAZOffered(ctx, r)
	if o.first.id == "" {
		return o.first, cmp.Or(err, missingFeature("Multi-AZ volumes", o.refusal))
	}
	return r.awaitAvailable(ctx, o.first)
})

func (r *run) failOver(ctx context.Context, id, source string) (exchange, error) {
	sent, err := mutate(ctx, r.client, "FailoverVolumes", r.ec2.FailoverVolumes, &ec2.FailoverVolumesInput{VolumeId: &id, SourceActiveAvailabilityZone: &source})
	return sent.exchange, err
}

// isAnswer reports whether an error is a refusal that says something about the volume.
func isAnswer(err error) bool {
	_, failure := codeAnswer(err, false)
	return err != nil && failure == nil
}

// failOverWhenReady repeats a failover until EC2 accepts it. It calls refused after each refusal.
func (r *run) failOverWhenReady(ctx context.Context, id, source string, refused func(exchange)) (exchange, error) {
	for began := time.Now(); ; {
		sent, err := r.failOver(ctx, id, source)
		if !isAnswer(err) || time.Since(began) > readyWithin {
			return sent, err
		}
		refused(sent)
		if err := sleep.For(ctx, pollInterval); err != nil {
			return sent, err
		}
	}
}

// roundTrip is a failover and one back. No read shows that a failover is under way, so EC2's accepting the second is the
// evidence that the first is complete.
type roundTrip struct {
	id string
	// repeated is the answer to sending the first again at once.
	repeated error
	// took is the time from the first request to the one back that EC2 accepted, and refusals counts those before that.
	took     time.Duration
	refusals int
	// shownEarly is set if EC2 refused to fail back after a read had shown the new zone.
	shownEarly bool
	// oldZone is how long after the reply a read still showed the old zone.
	oldZone time.Duration
}

var failoverAndBack = once(func(ctx context.Context, r *run) (t roundTrip, err error) {
	v, err := multiAZVolume(ctx, r)
	if err != nil {
		return t, err
	}
	t.id, t.oldZone = v.id, -1
	first, err := r.failOverWhenReady(ctx, t.id, r.otherZone.value, func(exchange) {})
	if err != nil {
		return t, err
	}
	_, t.repeated = r.failOver(ctx, t.id, r.otherZone.value)
	newZoneShown := false
	back, err := r.failOverWhenReady(ctx, t.id, r.zone, func(exchange) {
		t.refusals, t.shownEarly = t.refusals+1, newZoneShown
		// A read that fails only leaves failover-shown-early with less to go by.
		o, _ := r.volumes.next(ctx, t.id)
		if shown, found := findVolume(o, t.id); aws.ToString(shown.AvailabilityZone) == r.zone {
			newZoneShown = true
		} else if found {
			t.oldZone = o.sent.Sub(first.answered)
		}
	})
	t.took = back.sent.Sub(first.sent)
	return t, err
})

func askFailoverTime(ctx context.Context, r *run) (answer, error) {
	t, err := failoverAndBack(ctx, r)
	return timeAnswer(failoverTakes, t.took), err
}

func askRepliesLate(ctx context.Context, r *run) (answer, error) {
	t, err := failoverAndBack(ctx, r)
	return yesIf(t.refusals == 0, "EC2 accepted one back at once.", "EC2 refused one back for a while."), err
}

var errCompleteAtOnce = &notAsked{"the failover was complete when EC2 answered", "Nothing."}

func askShownEarly(ctx context.Context, r *run) (answer, error) {
	t, err := failoverAndBack(ctx, r)
	switch {
	case err != nil:
	case t.refusals == 0:
		err = errCompleteAtOnce
	case !t.shownEarly && t.oldZone < r.lagBound(ctx):
		err = errors.New("the failover was too quick to tell this from the lag of reads")
	}
	return yesIf(t.shownEarly, "EC2 refused after a read had shown the new zone.", "Reads showed the old zone for as long as EC2 refused."), err
}

func askFailingOver(ctx context.Context, r *run) (answer, error) {
	t, err := failoverAndBack(ctx, r)
	if err != nil || t.refusals == 0 {
		return answer{}, cmp.Or(err, error(errCompleteAtOnce))
	}
	return codeAnswer(t.repeated, true)
}

var askWrongSource = once(func(ctx context.Context, r *run) (answer, error) {
	t, err := failoverAndBack(ctx, r)
	if err != nil {
		return answer{}, err
	}
	if err := sleep.For(ctx, max(failoverTakes, 2*t.took)); err != nil {
		return answer{}, err
	}
	_, err = r.failOver(ctx, t.id, r.zone)
	return codeAnswer(err, true)
})

func (r *run) setStandby(ctx context.Context, id, zone string) (*types.VolumeModification, error) {
	modified, err := mutate(ctx, r.client, "ModifyVolume", r.ec2.ModifyVolume, &ec2.ModifyVolumeInput{
		VolumeId: &id,
		MultiAvailabilityZoneConfiguration: &types.MultiAvailabilityZoneVolumeConfigurationModifyRequest{
			ConfigurationType: types.MultiAzConfigurationTypeMultiAz1, StandbyAvailabilityZones: standbyIn(zone),
		},
	})
	if err != nil {
		return nil, err
	}
	return cmp.Or(modified.out.VolumeModification, &types.VolumeModification{}), nil
}

func askNotReady(ctx context.Context, r *run) (answer, error) {
	repeated, err := askWrongSource(ctx, r)
	if err := cmp.Or(err, r.thirdZone.err); err != nil {
		return answer{}, err
	}
	if repeated.value == accepted {
		return answer{}, errors.New("it is not known which zone is the active one")
	}
	t, _ := failoverAndBack(ctx, r)
	if _, err := r.setStandby(ctx, t.id, r.thirdZone.value); err != nil {
		return answer{}, err
	}
	_, err = r.failOver(ctx, t.id, r.otherZone.value)
	return codeAnswer(err, true)
}

func askConvertsToMultiAZ(ctx context.Context, r *run) (answer, error) {
	offered, err := multiAZVolume(ctx, r)
	if err != nil {
		return answer{}, err
	}
	v, err := r.createAvailable(ctx, r.volumeOfType(offered.request.VolumeType))
	if err != nil {
		return answer{}, err
	}
	modification, err := r.setStandby(ctx, v.id, r.otherZone.value)
	if err != nil {
		a, err := codeAnswer(err, true)
		a.value = no
		return a, err
	}
	return yesIf(modification.TargetMultiAvailabilityZoneConfiguration != nil, "EC2 accepted the modification.", "EC2 ignored the standby zone."), nil
}
