package cloud

import (
	"context"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/poll"
	"github.com/cleat/cleat/pkg/volume"
)

// Get returns a volume. It reports one as missing only once a stale read cannot be the reason.
func (c *Cloud) Get(ctx context.Context, id volume.ID) (volume.Volume, error) {
	return operation.Run(ctx, &c.operations, operation.Job{Request: "get " + string(id)}, func(ctx context.Context) (volume.Volume, error) {
		o, err := c.find(ctx, id, poll.Soon(0))
		return o.Value, err
	})
}

// Volumes returns those of the volumes that one read shows. The read may be stale.
// Concurrent calls share their reads, which yield to those that pods wait for.
func (c *Cloud) Volumes(ctx context.Context, ids []volume.ID) (map[volume.ID]volume.Volume, error) {
	return c.background.volumes.ReadAll(ctx, ids)
}

// Instances is Volumes for instances.
func (c *Cloud) Instances(ctx context.Context, ids []volume.InstanceID) (map[volume.InstanceID]volume.Instance, error) {
	found, err := c.background.instances.ReadAll(ctx, ids)
	instances := make(map[volume.InstanceID]volume.Instance, len(found))
	for id, i := range found {
		instances[id] = i.Instance
		c.noteTerminated(i.Instance)
	}
	return instances, err
}

// checkVolume holds each read of a volume against what is known.
func (c *Cloud) checkVolume(id volume.ID, o *poll.Observation[volume.Volume]) {
	if o.Found {
		c.sawVolume(o.Value)
	}
	c.attachments.check(id, o)
}

func (c *Cloud) sawVolume(v volume.Volume) {
	c.multiAZ.Put(v.ID, v.MultiAZ(), rememberFacts)
	if c.existence.seen(string(v.ID), v.Created); gone(v) {
		c.existence.deleted(string(v.ID))
	}
}

// find waits for a read that shows the volume, or that proves it gone.
func (c *Cloud) find(ctx context.Context, id volume.ID, first poll.Schedule) (poll.Observation[volume.Volume], error) {
	operation.WaitingFor(ctx, "waiting for EC2 to show volume %s", id)
	o, err := search(ctx, c, c.volumes, id, first)
	if err == nil && (!o.Found || gone(o.Value)) {
		err = noSuchVolume(id)
	}
	return o, err
}

// search reads until a volume or snapshot shows, or its absence proves it gone.
func search[K ~string, V any](ctx context.Context, c *Cloud, p *poll.Poller[K, V], id K, first poll.Schedule) (poll.Observation[V], error) {
	when := p.Confirmation(time.Time{}, first)
	return p.Watch(ctx, id, when, func(o poll.Observation[V]) bool {
		if o.Found {
			return true
		}
		provenFrom := c.existence.missed(ctx, string(id), o.At)
		when.Since = provenFrom.Add(-c.lag.Allowance())
		return !o.At.Before(provenFrom)
	})
}

func gone(v volume.Volume) bool { return v.State == volume.Deleting || v.State == volume.Deleted }

func noSuchVolume(id volume.ID) error {
	return volume.NotFound.Errorf("volume %s does not exist in this account and region", id)
}
