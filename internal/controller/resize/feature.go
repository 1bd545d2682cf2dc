// Package resize runs pkg/expand as a feature of the controller.
package resize

import (
	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/resizestatus"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/expand"
)

// Feature follows each resize to its end, and adds to each modification what Kubernetes knows about its claim.
type Feature[C any] struct{ repair automation.Settings }

// AddFlags implements feature.Feature.
func (f *Feature[C]) AddFlags(fs *pflag.FlagSet) {
	f.repair = resizestatus.DefaultRepair()
	f.repair.AddFlags(fs, "clear a resize condition that is left on a finished claim")
}

// Validate implements feature.Feature.
func (*Feature[C]) Validate(*pflag.FlagSet) error { return nil }

// Setup implements feature.Feature.
func (f *Feature[C]) Setup(env feature.Env, _ C) *feature.Spec {
	resizes := expand.New(expand.Config{Inventory: env.Inventory, Repair: f.repair, Events: env.Events, Log: env.Log, Metrics: env.Metrics})
	inherited := &leader.Tracker{Source: claims(env.Inventory), Takeovers: env.Takeovers, Log: env.Log}
	return &feature.Spec{
		Name:  "resize",
		Loops: []feature.Loop{{Lease: leader.ControllerLease, Run: resizes.Run}, {Lease: feature.EveryReplica, Run: inherited.Run}},
		Decorate: func(cloud driver.Cloud) driver.Cloud {
			return takeoverCloud{driver.WithDesiredState(recheckingCloud{cloud, resizes}, env.Tagging, resizes.DesiredState), env.Inventory, inherited}
		},
	}
}
