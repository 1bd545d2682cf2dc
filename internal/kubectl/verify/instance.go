package verify

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/sleep"
)

// freeNames returns device names that an instance did not have, starting with those that drivers take last.
func freeNames(instance types.Instance) (names []string) {
	for _, span := range []struct {
		prefix string
		last   rune
	}{{"/dev/xvdc", 'z'}, {"/dev/xvdd", 'x'}} {
		for letter := span.last; letter >= 'a'; letter-- {
			names = append(names, span.prefix+string(letter))
		}
	}
	return slices.DeleteFunc(names, func(name string) bool {
		return slices.ContainsFunc(instance.BlockDeviceMappings, func(m types.InstanceBlockDeviceMapping) bool {
			return strings.TrimPrefix(aws.ToString(m.DeviceName), "/dev/") == strings.TrimPrefix(name, "/dev/")
		})
	})
}

func (r *run) attach(ctx context.Context, id, instance, device string) (exchange, error) {
	attached, err := mutate(ctx, r.client, "AttachVolume", r.ec2.AttachVolume, &ec2.AttachVolumeInput{VolumeId: &id, InstanceId: &instance, Device: &device})
	return attached.exchange, err
}

func (r *run) detachFrom(ctx context.Context, id, instance string, dryRun bool) (exchange, error) {
	request := &ec2.DetachVolumeInput{VolumeId: &id, InstanceId: &instance}
	if dryRun {
		request.DryRun = &dryRun
	}
	detached, err := mutate(ctx, r.client, "DetachVolume", r.ec2.DetachVolume, request)
	return detached.exchange, err
}

func nameTaken(err error) bool {
	return (hasCode(err, "InvalidParameterValue") && says(err, "already in use")) || hasCode(err, "InvalidDevice.InUse")
}

// attachmentState is empty if the read shows no attachment.
func attachmentState(o observation[types.Volume], id, instance string) types.VolumeAttachmentState {
	v, _ := findVolume(o, id)
	for _, a := range v.Attachments {
		if aws.ToString(a.InstanceId) == instance {
			return a.State
		}
	}
	return ""
}

// attachment is a volume on one of the user's instances.
type attachment struct {
	id, instance, device string
	// accepted is when EC2 answered the request, and lastAttaching when the last read was sent that showed it attaching.
	accepted, lastAttaching time.Time
	// shown is when a read showed it attached, and took is how long that was after the request.
	shown time.Time
	took  time.Duration
}

// attachUnderFreeName attaches a volume, if a dry run shows that it can be detached.
func (r *run) attachUnderFreeName(ctx context.Context, id string, instance types.Instance) (a attachment, err error) {
	a.id, a.instance = id, aws.ToString(instance.InstanceId)
	if _, err := r.detachFrom(ctx, id, a.instance, true); allowed(err) != nil {
		return a, err
	}
	for _, a.device = range freeNames(instance) {
		if _, tried := r.triedNames.LoadOrStore(a.instance+a.device, true); tried {
			continue
		}
		if sent, err := r.attach(ctx, id, a.instance, a.device); !nameTaken(err) {
			a.accepted = sent.answered
			return a, err
		}
	}
	return a, errors.New("the instance has no free device name")
}

func (r *run) awaitAttached(ctx context.Context, a attachment) (attachment, error) {
	o, err := r.volumes.await(ctx, a.id, a.accepted, func(o observation[types.Volume]) phase {
		switch attachmentState(o, a.id, a.instance) {
		case "", types.VolumeAttachmentStateDetached:
			return notShown
		case types.VolumeAttachmentStateAttached:
			return finished
		default:
			a.lastAttaching = o.sent
			return underWay
		}
	})
	a.shown, a.took = o.answered, o.sent.Sub(a.accepted)
	return a, err
}

func (r *run) attachAndAwait(ctx context.Context, id string, instance types.Instance) (attachment, error) {
	a, err := r.attachUnderFreeName(ctx, id, instance)
	if err != nil {
		return a, err
	}
	return r.awaitAttached(ctx, a)
}

// startDetach first waits until no read can be from before the attach, which would pass for one from after the detach.
func (r *run) startDetach(ctx context.Context, a attachment) (exchange, error) {
	if err := sleep.For(ctx, time.Until(a.shown.Add(r.lagBound(ctx)))); err != nil {
		return exchange{}, err
	}
	return r.detachFrom(ctx, a.id, a.instance, false)
}

func (r *run) awaitDetached(ctx context.Context, a attachment, accepted time.Time) (observation[types.Volume], error) {
	return r.volumes.await(ctx, a.id, accepted, func(o observation[types.Volume]) phase {
		switch attachmentState(o, a.id, a.instance) {
		case types.VolumeAttachmentStateAttached, types.VolumeAttachmentStateAttaching:
			return notShown
		case "", types.VolumeAttachmentStateDetached:
			return finished
		default:
			return underWay
		}
	})
}

// detachAndAwait returns once no read can show the attachment any more.
func (r *run) detachAndAwait(ctx context.Context, a attachment) error {
	sent, err := r.startDetach(ctx, a)
	if err == nil {
		_, err = r.awaitDetached(ctx, a, sent.answered)
	}
	if err != nil {
		return err
	}
	return sleep.For(ctx, r.lagBound(ctx))
}

// instanceIsFree waits for the questions that use the instance side by side, and for their detaches.
func instanceIsFree(ctx context.Context, r *run) error {
	_, err := detachedVolume(ctx, r)
	_, _ = askTrimmedReads(ctx, r)
	return cmp.Or(err, leaveStandby(ctx, r))
}
