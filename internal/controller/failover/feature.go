package failover

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/kube/automation"
)

const (
	minForceAfter = 10 * time.Second
	// minLostZoneTimeout is what zones.survivors needs with kubelet's default Lease.
	minLostZoneTimeout = defaultLeaseDuration * 9 / 8
)

// Feature is failover.
type Feature[C Cloud] struct {
	settings        automation.Settings
	stopped         bool
	forceAfter      time.Duration
	lostZoneTimeout time.Duration
}

// AddFlags implements feature.Feature.
func (f *Feature[C]) AddFlags(fs *pflag.FlagSet) {
	f.settings = defaultSettings()
	f.settings.AddFlags(fs, "free the pods and volumes of a node whose instance is terminated")
	fs.BoolVar(&f.stopped, "failover-stopped", false, "also fail over from a stopped instance, unless it can hibernate")
	fs.DurationVar(&f.forceAfter, "failover-force-detach-after", 0, "force a detach from a terminated instance that takes this long; 0 is never")
	fs.DurationVar(&f.lostZoneTimeout, "lost-zone-timeout", 0, "move Multi-AZ volumes out of a zone whose nodes have all been silent this long; 0 is never")
}

// Validate implements feature.Feature.
func (f *Feature[C]) Validate(fs *pflag.FlagSet) error {
	if f.forceAfter != 0 && f.forceAfter < minForceAfter {
		return fmt.Errorf("--failover-force-detach-after=%s is not possible: use %s or more, or 0 for never", f.forceAfter, minForceAfter)
	}
	if f.lostZoneTimeout != 0 && f.lostZoneTimeout < minLostZoneTimeout {
		return fmt.Errorf("--lost-zone-timeout=%s is not possible: use %s or more, or 0 for never", f.lostZoneTimeout, minLostZoneTimeout)
	}
	if f.lostZoneTimeout != 0 && !fs.Changed(f.settings.Name) {
		return errors.New("--lost-zone-timeout does nothing alone: also set --failover=act")
	}
	if (f.stopped || f.forceAfter != 0) && !fs.Changed(f.settings.Name) {
		return errors.New("--failover-stopped and --failover-force-detach-after do nothing alone: also set --failover=act")
	}
	return nil
}

// Setup implements feature.Feature.
func (f *Feature[C]) Setup(env feature.Env, cloud C) *feature.Spec {
	if f.settings.Mode == automation.Off {
		return nil
	}
	return newController(config{Env: env, Settings: f.settings, Stopped: f.stopped, ForceAfter: f.forceAfter, LostZoneTimeout: f.lostZoneTimeout, Cloud: cloud}).spec()
}
