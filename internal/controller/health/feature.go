// Package health finds what is wrong with volumes in EC2's status checks, and reports it as Events, as metrics
// and through the CSI health RPCs. It only reads: whether to enable a volume's I/O again is a person's decision.
package health

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

// turnFunc returns when the next call to EC2 may go. A nil one sets no limit.
type turnFunc = func(context.Context) error

// Cloud has only reads.
type Cloud interface {
	Get(context.Context, volume.ID) (volume.Volume, error)
	ListVolumes(context.Context, volume.Page) ([]volume.Volume, string, error)
	PacedStatuses(context.Context, []volume.ID, turnFunc) (map[volume.ID]volume.Status, error)
	PacedStates(context.Context, []volume.ID, turnFunc) (map[volume.ID]volume.State, error)
	PacedFailures(context.Context, turnFunc) (map[volume.ID]volume.State, error)
	ReadLagAllowance() time.Duration
}

// minInterval allows a call a second.
const minInterval = callsPerInterval * time.Second

// Feature is volume-health.
type Feature[C Cloud] struct{ interval time.Duration }

// AddFlags implements feature.Feature.
func (f *Feature[C]) AddFlags(fs *pflag.FlagSet) {
	fs.DurationVar(&f.interval, "volume-health-interval", time.Minute, "least time between two reads of a volume's status checks; 0 turns them off")
}

// Validate implements feature.Feature.
func (f *Feature[C]) Validate(*pflag.FlagSet) error {
	if f.interval != 0 && f.interval < minInterval {
		return fmt.Errorf("--volume-health-interval=%v is not possible: use %v or more, or 0 to turn it off", f.interval, minInterval)
	}
	return nil
}

// Setup implements feature.Feature. The RPCs are served also while the watch is off.
func (f *Feature[C]) Setup(env feature.Env, cloud C) *feature.Spec {
	c := newChecker(cloud, func(context.Context) ([]volume.ID, error) { return wantedVolumes(env.Inventory) })
	spec := &feature.Spec{Name: "volume-health", Configure: func(config *driver.ControllerConfig) { config.Health = c }}
	if f.interval != 0 {
		w := newWatcher(env, c, f.interval)
		spec.Loops, spec.Denied = []feature.Loop{{Lease: leader.ControllerLease, Run: w.run}}, w.denial
	}
	return spec
}

// wantedVolumes leaves out those that Kubernetes is done with: they are held, or about to go.
func wantedVolumes(inv *inventory.Inventory) (ids []volume.ID, _ error) {
	if err := inv.Ready(); err != nil {
		return nil, volume.Unavailable.Errorf("%w", err)
	}
	for v := range inv.Volumes.All() {
		if v.ID.Valid() && v.Reclaimable == nil && (!v.Deleting || inv.ClaimFor(v) != nil) {
			ids = append(ids, v.ID)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// OfAccount serves the health RPCs without Kubernetes, for all volumes of the account.
func OfAccount(cloud Cloud) driver.ControllerHealth {
	return newChecker(cloud, func(ctx context.Context) (ids []volume.ID, _ error) {
		for page := (volume.Page{Max: statusBatch}); ; {
			volumes, next, err := cloud.ListVolumes(ctx, page)
			for _, v := range volumes {
				ids = append(ids, v.ID)
			}
			if page.Token = next; err != nil || next == "" {
				slices.Sort(ids)
				return slices.Compact(ids), err
			}
		}
	})
}
