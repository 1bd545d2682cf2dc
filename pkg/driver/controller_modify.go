package driver

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/pkg/volume"
)

func (c *controller) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	id, sizeGiB, err := parseResize(req)
	if err != nil {
		return nil, toStatus(err)
	}
	reply := &csi.ControllerExpandVolumeResponse{
		// The size as it was asked for: rounded up, it makes the resizer and kubelet set and clear the claim's conditions for ever.
		CapacityBytes: cmp.Or(req.GetCapacityRange().GetRequiredBytes(), int64(sizeGiB)*volume.GiB),
		// A block volume too is only done once its node sees the size.
		NodeExpansionRequired: true,
	}
	return answer(reply, c.act(ctx, volume.Subject{Volume: id}, func(ctx context.Context) error {
		return c.modify(ctx, id, volume.Change{SizeGiB: sizeGiB})
	}))
}

func parseResize(req *csi.ControllerExpandVolumeRequest) (id volume.ID, sizeGiB int32, err error) {
	capacity := toCapacity(req.GetCapacityRange())
	switch {
	case req.GetVolumeId() == "":
		return "", 0, missing("volume_id")
	case capacity == volume.Capacity{}:
		return "", 0, missing("capacity_range")
	}
	if sizeGiB, err = capacity.GiB(1); err != nil {
		return "", 0, err
	}
	id, err = existingID[volume.ID]("volume_id", req.GetVolumeId())
	return id, sizeGiB, err
}

func (c *controller) ControllerModifyVolume(ctx context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	mutation, err := volume.ParseMutation(req.GetMutableParameters())
	if err != nil {
		return nil, toStatus(err)
	}
	id, err := existingID[volume.ID]("volume_id", req.GetVolumeId())
	if err != nil {
		return nil, toStatus(err)
	}
	subject := volume.Subject{Volume: id, Claim: mutation.Claim()}
	return answer(&csi.ControllerModifyVolumeResponse{}, c.act(ctx, subject, func(ctx context.Context) error {
		return c.mutate(ctx, id, mutation)
	}))
}

func (c *controller) mutate(ctx context.Context, id volume.ID, mutation volume.Mutation) error {
	retagging, err := mutation.Retagging(ctx, c.Tagging)
	if err != nil {
		return err
	}
	change, retags := mutation.Change(), len(retagging.Set)+len(retagging.Remove) > 0
	switch {
	case !change.OnlyGrows():
		err = c.modify(ctx, id, change)
	case !retags:
		_, err = c.Cloud.Get(ctx, id)
	}
	if err != nil || !retags {
		return err
	}
	// Tags come last, so that a class which EC2 refuses leaves nothing behind.
	err = c.Cloud.Retag(ctx, []volume.ID{id}, retagging)
	if err == nil || change.OnlyGrows() {
		return err
	}
	// Never Invalid, which says that nothing was applied. And a refusal is final, or the resizer would try no other class.
	kind := volume.Blocked
	if !volume.KindOf(err).Final() {
		kind = volume.Unavailable
	}
	return kind.Errorf("%w; the type, IOPS and throughput are already in effect", err)
}

// modify makes the change, and with it the rest of what the claim asks for, since EBS allows few modifications.
func (c *controller) modify(ctx context.Context, id volume.ID, change volume.Change) error {
	return c.Cloud.Modify(ctx, id, change, func(ctx context.Context) (along volume.Change, _ error) {
		if c.Wish == nil {
			return along, nil
		}
		wish, err := c.Wish(ctx, id)
		if err != nil {
			return along, volume.Unavailable.Errorf("reading the claim of %s, to meet all of it with one modification: %w", id, err)
		}
		// A part that is not valid is left for its own call to refuse.
		if mutation, err := volume.ParseMutation(wish.Parameters); err == nil && change.OnlyGrows() {
			if _, err := mutation.Retagging(context.Background(), c.Tagging); err == nil {
				along = mutation.Change()
			}
		}
		if size, err := (volume.Capacity{Required: wish.SizeBytes}).GiB(0); err == nil && change.SizeGiB == 0 {
			along.SizeGiB = size
		}
		return along, nil
	})
}
