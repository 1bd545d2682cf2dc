package verify

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/cleat/cleat/internal/sleep"
)

var standbyQuestions = []question{
	{
		id: "standby-attach-refused", asks: "Does EC2 refuse an attach in a volume's standby zone?",
		assumes: "It may. Cleat fails over first.", ask: askStandbyAttach, follows: eitherWay,
	},
	{
		id: "attach-fails-over", asks: "Does an attach in the standby zone make EBS fail over by itself?",
		assumes: "It may. Cleat reads the active zone again after an attach.", ask: askAttachFailsOver, follows: eitherWay,
	},
	{
		id: "standby-takes-io", asks: "Can an instance in the standby zone write?",
		assumes: "It may. Cleat attaches in the active zone alone.", ask: askStandbyTakesIO,
		follows: consequences{no: eitherWay[otherwise], yes: notFenced},
	},
	{
		id: "failover-does-not-fence", asks: "Can an instance still write once the volume has failed over from its zone?",
		assumes: "It may. Cleat detaches first, unless a person says that the node is out of service.", ask: askFencing,
		follows: consequences{no: fine("A failover stops the old writer."), yes: notFenced},
	},
	{
		id: "attaches-in-one-zone", asks: "Does EC2 refuse an attach while the volume's other zone has one?",
		assumes: "It may.", ask: askBothZones,
		follows: consequences{no: asAssumed, yes: warning("A volume cannot leave a lost zone until its detach there has ended.")},
	},
}

var notFenced = warning("Mark a node as out of service only once you know that it is off, and leave --lost-zone-timeout at 0.")

// standbyAttach is the attach of a Multi-AZ volume to the instance, which is in its standby zone.
type standbyAttach struct {
	attachment
	// refusal is set if there is no attachment.
	refusal error
	// failedOver is set if the instance's zone then became the active one.
	failedOver bool
}

var attachedOnStandby = once(func(ctx context.Context, r *run) (s standbyAttach, err error) {
	if r.instance.err != nil {
		return s, r.instance.err
	}
	offered, err := multiAZVolume(ctx, r)
	if err != nil {
		return s, err
	}
	// Until an ordinary attach has worked, a refusal could have any cause.
	if _, err := attachedVolume(ctx, r); err != nil {
		return s, err
	}
	v, err := r.createAvailable(ctx, r.multiAZRequest(offered.request.VolumeType))
	if err != nil {
		return s, err
	}
	s.attachment, err = r.attachAndAwait(ctx, v.id, r.instance.value)
	if isAnswer(err) && !hasCode(err, codeInstanceFull) {
		return standbyAttach{refusal: err}, nil
	}
	if err != nil {
		return s, err
	}
	if err := sleep.For(ctx, time.Until(s.shown.Add(failoverTakes+r.lagBound(ctx)))); err != nil {
		return s, err
	}
	o, err := r.volumes.next(ctx, s.id)
	shown, _ := findVolume(o, s.id)
	s.failedOver = aws.ToString(shown.AvailabilityZone) == r.zone
	return s, err
})

func askStandbyAttach(ctx context.Context, r *run) (answer, error) {
	s, err := attachedOnStandby(ctx, r)
	if s.refusal == nil {
		return answer{value: no, seen: "EC2 attached the volume."}, err
	}
	a, err := codeAnswer(s.refusal, true)
	a.value = yes
	return a, err
}

// onStandby is attachedOnStandby for the questions that need the attachment.
func onStandby(ctx context.Context, r *run) (standbyAttach, error) {
	s, err := attachedOnStandby(ctx, r)
	if s.refusal != nil {
		err = &notAsked{reason: "EC2 refuses an attach in the standby zone"}
	}
	return s, err
}

func askAttachFailsOver(ctx context.Context, r *run) (answer, error) {
	s, err := onStandby(ctx, r)
	return yesIf(s.failedOver, "The zones were swapped.", "After 15 s the zones were as before."), err
}

// zoneWrites says whether the instance could write: while its zone was the standby from the start, and after a
// failover from its zone.
type zoneWrites struct{ onStandby, afterFailover bool }

var writesAcrossFailovers = once(func(ctx context.Context, r *run) (w zoneWrites, err error) {
	if r.options.Disks == nil {
		return w, errNoDisks
	}
	s, err := onStandby(ctx, r)
	if err != nil {
		return w, err
	}
	failOverAndWrite := func(source string) (written, err error) {
		if _, err := r.failOverWhenReady(ctx, s.id, source, func(exchange) {}); err != nil {
			return nil, err
		}
		if err := sleep.For(ctx, failoverTakes); err != nil {
			return nil, err
		}
		return r.writeProbe(ctx, s.id), ctx.Err()
	}
	written := r.writeProbe(ctx, s.id)
	if !s.failedOver {
		w.onStandby = written == nil
		written, err = failOverAndWrite(r.otherZone.value)
	}
	// A write that fails proves something only if one in the active zone works.
	if err := cmp.Or(err, written); err != nil {
		return w, err
	}
	written, err = failOverAndWrite(r.zone)
	w.afterFailover = written == nil
	return w, err
})

func askStandbyTakesIO(ctx context.Context, r *run) (answer, error) {
	w, err := writesAcrossFailovers(ctx, r)
	if err != nil {
		return answer{}, err
	}
	if s, _ := onStandby(ctx, r); s.failedOver {
		return answer{}, &notAsked{reason: "the attach made the instance's zone the active one"}
	}
	return yesIf(w.onStandby, "A write succeeded.", "A write did not succeed until the volume had failed over."), nil
}

func askFencing(ctx context.Context, r *run) (answer, error) {
	w, err := writesAcrossFailovers(ctx, r)
	return yesIf(w.afterFailover, "A write succeeded 15 s after the failover.", "A write succeeded before the failover, and not after it."), err
}

var askBothZones = once(func(ctx context.Context, r *run) (answer, error) {
	if r.second.err != nil {
		return answer{}, r.second.err
	}
	s, err := onStandby(ctx, r)
	if err != nil {
		return answer{}, err
	}
	_, _ = writesAcrossFailovers(ctx, r) // A second attachment could change what it sees.
	_, err = r.attachAndAwait(ctx, s.id, r.second.value)
	switch {
	case err == nil:
		// If this fails, the cleanup tries again.
		_, _ = r.detachFrom(ctx, s.id, r.options.SecondInstance, false)
		return answer{value: no, seen: "EC2 attached the volume in both zones."}, nil
	case hasCode(err, codeInstanceFull):
		return answer{}, err
	}
	a, err := codeAnswer(err, true)
	a.value, a.kind = yes, ""
	return a, err
})

// leaveStandby frees the instance's slot once the questions that need the attachment are done.
func leaveStandby(ctx context.Context, r *run) error {
	s, err := onStandby(ctx, r)
	if _, skipped := errors.AsType[*notAsked](err); skipped || s.id == "" {
		return nil
	}
	_, _ = writesAcrossFailovers(ctx, r)
	_, _ = askBothZones(ctx, r)
	return r.detachAndAwait(ctx, s.attachment)
}
