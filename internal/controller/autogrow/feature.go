package autogrow

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
)

// Cloud is what auto-grow reads of EC2.
type Cloud interface {
	LastModification(context.Context, volume.ID) (volume.Modification, error)
	Volumes(context.Context, []volume.ID) (map[volume.ID]volume.Volume, error)
}

// Feature is auto-grow.
type Feature[C Cloud] struct {
	settings automation.Settings
	interval time.Duration
}

// AddFlags implements feature.Feature.
func (f *Feature[C]) AddFlags(fs *pflag.FlagSet) {
	f.settings = defaultSettings()
	f.settings.AddFlags(fs, "raise the request of an annotated claim that fills up")
	fs.DurationVar(&f.interval, "auto-grow-interval", 15*time.Second, "how often the usage of such claims is measured")
}

// Validate implements feature.Feature.
func (f *Feature[C]) Validate(*pflag.FlagSet) error {
	if f.interval < time.Second || f.interval > 5*time.Minute {
		return fmt.Errorf("--auto-grow-interval=%s is not possible: use 1s to 5m", f.interval)
	}
	return nil
}

// Setup implements feature.Feature.
func (f *Feature[C]) Setup(env feature.Env, cloud C) *feature.Spec {
	if f.settings.Mode == automation.Off {
		return nil
	}
	nodes := &usage.Nodes{Driver: env.Driver, Pods: env.Inventory.API.CoreV1().Pods(env.Namespace).List}
	return newGrower(config{Env: env, Settings: f.settings, Interval: f.interval, Usage: nodes.Report, Cloud: cloud}).spec()
}
