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
		// The requested size. A size rounded up to a GiB makes the resizer and kubelet set and clear the claim's conditions for ever.
		CapacityBytes: cmp.Or(req.GetCapacityRange().GetRequiredBytes(), int64(sizeGiB)*volume.GiB),
		// Also for a block volume, whose resize is done only when its node sees the new size.
		NodeExpansionRequired: true,
	}
	return answer(reply, c.mutate(ctx, volume.Subject{Volume: id}, func(ctx context.Context) error {
		return c.Cloud.Modify(ctx, id, volume.Change{SizeGiB: sizeGiB}, noPendingChanges)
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
	return answer(&csi.ControllerModifyVolumeResponse{}, c.mutate(ctx, subject, func(ctx context.Context) error {
		return c.applyMutation(ctx, id, mutation)
	}))
}

func (c *controller) applyMutation(ctx context.Context, id volume.ID, mutation volume.Mutation) error {
	mutation.Warn(ctx)
	retagging, err := mutation.Retagging(ctx, c.Tagging)
	if err != nil {
		return err
	}
	change, retags := mutation.Change(), len(retagging.Set)+len(retagging.Remove) > 0
	switch {
	case !change.OnlyGrows():
		if err = c.Cloud.Modify(ctx, id, change, noPendingChanges); err == nil && change.TrimOnAttach() != "" {
			v, _ := c.Cloud.Get(ctx, id) // without it, the Event only says less
			change.WarnOfNextAttach(ctx, v)
		}
	case !retags:
		_, err = c.Cloud.Get(ctx, id)
	}
	if err != nil || !retags {
		return infeasibleIfRefused(err)
	}
	// Tags come last, so that a class which EC2 refuses leaves nothing behind.
	switch err := c.Cloud.Retag(ctx, []volume.ID{id}, retagging); {
	case err == nil:
		return nil
	case change.OnlyGrows():
		return infeasibleIfRefused(err)
	case volume.KindOf(err).Final():
		// Invalid would tell the resizer that nothing was applied. A refusal must still be final, or the resizer would try no other class.
		return volume.Blocked.Errorf("%w; the type, IOPS and throughput are already in effect", err)
	default:
		return volume.Unavailable.Errorf("%w; the type, IOPS and throughput are already in effect", err)
	}
}

// infeasibleIfRefused makes InvalidArgument of a refusal that lasts until someone acts, and that has left the volume as it was.
// After any other code the resizer goes on asking for a class that the claim has dropped.
func infeasibleIfRefused(err error) error {
	kind, reason := volume.KindOf(err), volume.ReasonOf(err)
	if kind == volume.OutOfRange || kind == volume.Denied || (kind.Final() && (reason == volume.QuotaExceeded || reason == volume.NoCapacity)) {
		return volume.Invalid.Errorf("%w", err)
	}
	return err
}

// noPendingChanges is what the service itself knows of a claim's other changes. See WithDesiredState.
func noPendingChanges(context.Context) (volume.Change, error) { return volume.Change{}, nil }
