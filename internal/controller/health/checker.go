package health

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cleat/cleat/pkg/volume"
)

const (
	// Each is what one call can read.
	statusBatch, existenceBatch = 1000, 200
	// listedFor is how long the round of one listing serves others, such as its next page.
	listedFor = time.Minute
	// listTimeout bounds that round. It outlives its caller, so that a retry finds it done.
	listTimeout = 5 * time.Minute
)

// checker reads EC2 into a tracker. It implements driver.ControllerHealth.
type checker struct {
	*tracker
	cloud Cloud
	// volumes returns the ids to check, sorted.
	volumes func(context.Context) ([]volume.ID, error)

	// watched is set while a watcher keeps the tracker up to date.
	watched atomic.Bool
	listing singleflight.Group
	listed  time.Time
}

func newChecker(cloud Cloud, volumes func(context.Context) ([]volume.ID, error)) *checker {
	return &checker{tracker: newTracker(cloud.ReadLagAllowance), cloud: cloud, volumes: volumes}
}

// round reads every volume once. A read that fails does not keep the others back, unless they would all be refused.
func (c *checker) round(ctx context.Context, turn turnFunc) error {
	ids, err := c.volumes(ctx)
	if err != nil {
		return err
	}
	if c.keepOnly(ids); len(ids) == 0 {
		return nil
	}
	// A missing volume would cost its batch a second call in each round.
	existing, suspected := c.split(ids)
	var errs []error
	for batch := range slices.Chunk(existing, statusBatch) {
		switch statuses, err := c.cloud.PacedStatuses(ctx, batch, turn); {
		case err == nil:
			c.observeStatuses(batch, statuses)
		case volume.KindOf(err) == volume.Denied || ctx.Err() != nil:
			return err
		default:
			errs = append(errs, err)
		}
	}
	suspected = suspected[:min(len(suspected), existenceBatch)]
	states, existenceErr := c.cloud.PacedStates(ctx, suspected, turn)
	if existenceErr == nil {
		c.observeExistence(suspected, states)
	}
	failures, failuresErr := c.cloud.PacedFailures(ctx, turn)
	if failuresErr == nil {
		c.observeStates(ids, failures)
	}
	return errors.Join(append(errs, existenceErr, failuresErr)...)
}

// Conditions implements driver.ControllerHealth.
func (c *checker) Conditions(ctx context.Context, id volume.ID) ([]volume.Condition, error) {
	v, err := c.cloud.Get(ctx, id)
	if err != nil {
		return nil, err
	}
	ids := []volume.ID{id}
	statuses, err := c.cloud.PacedStatuses(ctx, ids, nil)
	if err != nil {
		return nil, err
	}
	c.observeStatuses(ids, statuses)
	c.observeStates(ids, map[volume.ID]volume.State{id: v.State})
	return c.of(id), nil
}

// Unhealthy implements driver.ControllerHealth.
func (c *checker) Unhealthy(ctx context.Context) (map[volume.ID][]volume.Condition, error) {
	if !c.watched.Load() {
		if err := c.roundOnDemand(ctx); err != nil {
			return nil, err
		}
	}
	unhealthy := map[volume.ID][]volume.Condition{}
	for _, condition := range c.all() {
		unhealthy[condition.id] = append(unhealthy[condition.id], condition.describe())
	}
	return unhealthy, nil
}

func (c *checker) roundOnDemand(ctx context.Context) error {
	done := c.listing.DoChan("", func() (_ any, err error) {
		if time.Since(c.listed) >= listedFor {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), listTimeout)
			defer cancel()
			if err = c.round(ctx, nil); err == nil {
				c.listed = time.Now()
			}
		}
		return nil, err
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}
