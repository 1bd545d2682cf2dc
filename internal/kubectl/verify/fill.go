package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
)

// askOverLimit attaches one volume more than the instance has room for.
func askOverLimit(ctx context.Context, r *run) (answer, error) {
	if r.freeSlots.err != nil {
		return answer{}, r.freeSlots.err
	}
	if _, err := detachedVolume(ctx, r); err != nil {
		return answer{}, err
	}
	_, _ = groupSnapshots(ctx, r) // It is the last to need a slot.
	volumes, err := r.createMany(ctx, r.freeSlots.value+1)
	if err != nil {
		return answer{}, err
	}
	names := freeNames(r.instance.value)
	for attached := 0; attached < len(volumes); names = names[1:] {
		if len(names) == 0 {
			return answer{}, errors.New("the instance ran out of device names")
		}
		_, err := r.attach(ctx, volumes[attached].id, r.options.Instance, names[0])
		switch {
		case err == nil:
			attached++
		case hasCode(err, codeInstanceFull):
			return answer{value: no, seen: fmt.Sprintf("%s, after %s.", codeInstanceFull, r.slotsTaken(attached))}, nil
		case !nameTaken(err):
			a, err := codeAnswer(err, false)
			a.value = no
			return a, err
		}
	}
	return r.awaitOverLimit(ctx, volumes)
}

func (r *run) slotsTaken(attached int) string {
	return fmt.Sprintf("%d attaches to an instance of the type %s with %d free slots by DescribeInstanceTypes", attached, r.instance.value.InstanceType, r.freeSlots.value)
}

// awaitOverLimit sees what becomes of attaches that EC2 has all accepted.
func (r *run) awaitOverLimit(ctx context.Context, volumes []newVolume) (answer, error) {
	var ids []string
	for _, v := range volumes {
		ids = append(ids, v.id)
	}
	stuck := time.Now().Add(stuckAfter + r.lagBound(ctx))
	for {
		o, err := r.volumes.next(ctx, ids...)
		if err != nil {
			return answer{}, err
		}
		waiting := len(slices.DeleteFunc(slices.Clone(volumes), func(v newVolume) bool {
			return attachmentState(o, v.id, r.options.Instance) == types.VolumeAttachmentStateAttached
		}))
		switch {
		case waiting == 0:
			return answer{kind: accepted, seen: fmt.Sprintf("EC2 completed %s.", r.slotsTaken(len(volumes)))}, nil
		case o.sent.After(stuck):
			return answer{value: yes, seen: fmt.Sprintf("EC2 accepted %s. After 90 s, %d had not attached.", r.slotsTaken(len(volumes)), waiting)}, nil
		}
	}
}
