//go:build linux

// Package trim gives the free space of mounted filesystems back to EBS, which bills adaptive types for the data stored.
package trim

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/node"
	"github.com/cleat/cleat/internal/server"
)

// Feature trims on an interval.
type Feature struct{ interval time.Duration }

// AddFlags implements node.Feature.
func (f *Feature) AddFlags(fs *pflag.FlagSet) {
	fs.DurationVar(&f.interval, "trim-interval", 24*time.Hour, "how often to trim each mounted filesystem whose disk takes TRIM; 0 for never")
}

// Setup implements node.Feature. The metrics are there with trimming off too, since a mount option or a pod can also discard.
func (f *Feature) Setup(env node.Env) (node.Parts, error) {
	if f.interval != 0 && f.interval < time.Second {
		return node.Parts{}, fmt.Errorf("--trim-interval=%s is not valid: use 0 for never, or a time from 1s up, such as 24h", f.interval)
	}
	run := func(ctx context.Context) error {
		instance, err := env.Info.WaitForInstance(ctx)
		if err != nil {
			return err
		}
		t := &trimmer{host: env.Host, interval: f.interval, log: env.Log, metrics: newMetrics(instance, env.Host.Disks)}
		if err := env.Metrics.Register(t.metrics); err != nil || f.interval == 0 {
			return err
		}
		// The process does not wait for a piece when it stops: on a stalled disk that never ends.
		go t.run(ctx)
		return nil
	}
	return node.Parts{Tasks: []server.Task{run}}, nil
}
