package verify

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
)

// stuckAfter is when Cleat takes an attach for stuck.
const stuckAfter = 90 * time.Second

var attachmentQuestions = []question{
	{
		id: "attach-time", asks: "How long until a read shows a volume as attached?",
		assumes: "Seconds. After 90 s it is stuck.", ask: askAttachTime,
		follows: consequences{expected: asAssumed, otherwise: problem("Cleat would undo such an attach and start again.")},
	},
	{
		id: "attach-attached", asks: "What does an attach get when the instance has the volume already?",
		assumes: "VolumeInUse or IncorrectState.", ask: attachAgain,
		follows: consequences{expected: asAssumed, accepted: asAssumed, otherwise: problem("An attach whose reply is lost may keep failing.")},
	},
	{
		id: "device-name-taken", asks: "What does an attach get under a device name that is taken?",
		assumes: `InvalidParameterValue with the words "already in use", or InvalidDevice.InUse.`, ask: attachUnderTakenName,
		follows: consequences{expected: asAssumed, otherwise: problem("When something else has taken a name, Cleat does not go on to the next one.")},
	},
	{
		id: "delete-attached", asks: "What does the delete of an attached volume get?",
		assumes: "VolumeInUse.", ask: deleteAttached,
		follows: consequences{
			expected:  asAssumed,
			accepted:  problem("Nothing keeps a volume from being deleted under a node."),
			otherwise: warning("A delete does not wait for the detach. It fails, and is tried again."),
		},
	},
	{
		id: "detach-time", asks: "How long until a read shows a volume as detached?", assumes: "Seconds.", ask: askDetachTime,
		follows: consequences{expected: asAssumed, otherwise: warning("A pod that moves waits that long for its volume.")},
	},
	{
		id: "strict-detach", asks: "Does EC2 refuse a detach while one is under way?",
		assumes: "It may, with IncorrectState and the attachment's state in quotes.", ask: askStrictDetach,
		follows: consequences{no: eitherWay[otherwise], expected: eitherWay[otherwise], otherwise: warning("A repeated detach takes more reads to answer, or fails until the first has ended.")},
	},
	{
		id: "detached-lingers", asks: "How long do reads go on listing an attachment as detached?",
		assumes: "Any time. Cleat takes it for absent.", ask: askLingering, follows: eitherWay,
	},
	{
		id: "detach-detached", asks: "What does a detach get when the volume is not attached?",
		assumes: "IncorrectState with the word 'available', or InvalidAttachment.NotFound.", ask: askDetachDetached,
		follows: consequences{expected: asAssumed, otherwise: warning("A detach takes one more wait for reads, or fails when it is repeated.")},
	},
	{
		id: "not-running", asks: "What does an attach to a terminated instance get?",
		assumes: "IncorrectState with the word 'running', or a code that is not about the volume.", ask: askNotRunning,
		follows: consequences{expected: asAssumed, otherwise: warning("Cleat takes longer to report that the instance is the cause.")},
	},
	{
		id: "over-limit-stalls", asks: "Does EC2 accept an attach to a full instance, and leave it attaching?",
		assumes: "It may. Otherwise it answers AttachmentLimitExceeded.", ask: askOverLimit,
		follows: consequences{
			no:        asAssumed,
			yes:       fine("Cleat undoes such an attach after 90 s."),
			accepted:  fine("The instance takes more volumes than EC2 says."),
			otherwise: warning("Kubernetes is not told that the node is full, and does not move the pod."),
		},
	},
}

var attachedVolume = once(func(ctx context.Context, r *run) (attachment, error) {
	if r.instance.err != nil {
		return attachment{}, r.instance.err
	}
	id, err := r.volume(ctx, forAttaching)
	if err != nil {
		return attachment{}, err
	}
	return r.attachAndAwait(ctx, id, r.instance.value)
})

func askAttachTime(ctx context.Context, r *run) (answer, error) {
	a, err := attachedVolume(ctx, r)
	return timeAnswer(stuckAfter+r.lagBound(ctx), a.took), err
}

// whileAttached makes a question that the detach waits for.
func whileAttached(ask func(context.Context, *run, attachment) (answer, error)) step[answer] {
	return once(func(ctx context.Context, r *run) (answer, error) {
		a, err := attachedVolume(ctx, r)
		if err != nil {
			return answer{}, err
		}
		return ask(ctx, r, a)
	})
}

var attachAgain = whileAttached(func(ctx context.Context, r *run, a attachment) (answer, error) {
	// Cleat may have picked another name by then. The last is the least likely to be the first's.
	names := freeNames(r.instance.value)
	_, err := r.attach(ctx, a.id, r.options.Instance, names[len(names)-1])
	return codeAnswer(err, hasCode(err, codeVolumeInUse, codeWrongState))
})

var attachUnderTakenName = whileAttached(func(ctx context.Context, r *run, a attachment) (answer, error) {
	other, err := r.volume(ctx, forNameClash)
	if err != nil {
		return answer{}, err
	}
	if _, err = r.attach(ctx, other, r.options.Instance, a.device); hasCode(err, codeInstanceFull) {
		return answer{}, err
	}
	return codeAnswer(err, nameTaken(err))
})

var deleteAttached = whileAttached(func(ctx context.Context, r *run, a attachment) (answer, error) {
	// If EC2 accepts this, the others have no volume left to ask about.
	_, _ = attachAgain(ctx, r)
	_, _ = attachUnderTakenName(ctx, r)
	err := r.deleteVolume(ctx, a.id)
	return codeAnswer(err, hasCode(err, codeVolumeInUse))
})

// detachment is how the volume left the instance.
type detachment struct {
	id string
	// repeated is the answer to a second detach, right after the first.
	repeated       error
	took, lingered time.Duration
}

var detachedVolume = once(func(ctx context.Context, r *run) (d detachment, err error) {
	a, err := attachedVolume(ctx, r)
	if err != nil {
		return d, err
	}
	if deleted, _ := deleteAttached(ctx, r); deleted.value == accepted {
		return d, errors.New("EC2 deleted the attached volume")
	}
	d.id = a.id
	sent, err := r.startDetach(ctx, a)
	if err != nil {
		return d, err
	}
	_, d.repeated = r.detachFrom(ctx, d.id, a.instance, false)
	free, err := r.awaitDetached(ctx, a, sent.answered)
	d.took = free.sent.Sub(sent.answered)
	for o := free; err == nil && attachmentState(o, d.id, a.instance) != "" && d.lingered < time.Minute; o, err = r.volumes.next(ctx, d.id) {
		if attachmentState(o, d.id, a.instance) == types.VolumeAttachmentStateDetached {
			d.lingered = o.answered.Sub(free.sent)
		}
	}
	return d, err
})

func askDetachTime(ctx context.Context, r *run) (answer, error) {
	d, err := detachedVolume(ctx, r)
	return timeAnswer(time.Minute+r.lagBound(ctx), d.took), err
}

func provesDetached(err error) bool {
	return (hasCode(err, codeWrongState) && says(err, "'available'")) || hasCode(err, "InvalidAttachment.NotFound")
}

func askStrictDetach(ctx context.Context, r *run) (answer, error) {
	d, err := detachedVolume(ctx, r)
	switch {
	case err != nil:
		return answer{}, err
	case d.repeated == nil:
		return answer{value: no, seen: "EC2 accepted the second."}, nil
	case provesDetached(d.repeated):
		return answer{}, errors.New("the first detach had ended before the second arrived")
	}
	a, err := codeAnswer(d.repeated, hasCode(d.repeated, codeWrongState) && (says(d.repeated, "'detaching'") || says(d.repeated, "'busy'")))
	a.value = yes
	return a, err
}

func askLingering(ctx context.Context, r *run) (answer, error) {
	d, err := detachedVolume(ctx, r)
	a := yesIf(d.lingered > 0, fmt.Sprintf("At least %.1f s.", d.lingered.Seconds()), "No read listed it.")
	a.times = []time.Duration{d.lingered}
	return a, err
}

func askDetachDetached(ctx context.Context, r *run) (answer, error) {
	d, err := detachedVolume(ctx, r)
	if err != nil {
		return answer{}, err
	}
	_, err = r.detachFrom(ctx, d.id, r.options.Instance, false)
	return codeAnswer(err, provesDetached(err))
}

func askNotRunning(ctx context.Context, r *run) (answer, error) {
	if r.terminated.err != nil {
		return answer{}, r.terminated.err
	}
	request := r.smallVolume()
	request.AvailabilityZone = new(zoneOf(r.terminated.value))
	v, err := r.createAvailable(ctx, request)
	if err != nil {
		return answer{}, err
	}
	_, err = r.attach(ctx, v.id, r.options.TerminatedInstance, "/dev/xvdcz")
	blamesVolume := hasCode(err, codeVolumeInUse) || (hasCode(err, codeWrongState) && !says(err, "'running'"))
	return codeAnswer(err, !blamesVolume)
}
