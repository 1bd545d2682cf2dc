// Package feature is the interface between the controller and its features in Kubernetes.
//
// A feature is one package and one line in cmd/controller. It starts nothing itself: it describes its caches
// and loops in a Spec, and the Runner starts them in the right order.
package feature

import (
	"context"
	"log/slog"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/record"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

// Feature is one job of the controller. C is the type of the cloud client. A feature constrains C to
// the calls that it makes, so it need not import pkg/cloud, and the compiler checks the wiring.
type Feature[C any] interface {
	// AddFlags declares the feature's flags.
	AddFlags(*pflag.FlagSet)
	// Validate checks the parsed flags. It is called with or without Kubernetes.
	Validate(*pflag.FlagSet) error
	// Setup describes the feature, or returns nil if its flags turn it off. It sends no request.
	Setup(Env, C) *Spec
}

// Essential is a Feature with a flag that it would be harmful to ignore.
type Essential interface {
	// WithoutKubernetes returns why the controller must not start without the Kubernetes API, or nil.
	WithoutKubernetes() error
}

// Env is what all features share.
type Env struct {
	// Driver is the install, and the same as the Inventory's.
	Driver    keys.Driver
	Inventory *inventory.Inventory
	// Takeovers announces when this replica becomes the attacher, which shows that another replica may have stopped.
	Takeovers *leader.Takeovers
	// Namespace holds the driver's pods and Leases.
	Namespace string
	Tagging   volume.Tagging
	Events    record.EventRecorder
	Log       *slog.Logger
	Metrics   prometheus.Registerer
}

// Spec is what a feature needs and what it does. Only Name is required.
type Spec struct {
	// Name identifies the feature in logs and metrics.
	Name string

	// Caches are the optional caches that the feature reads. The core caches are always there.
	Caches []inventory.Informer
	// Permissions are those that the feature needs, beyond reading its caches.
	Permissions []Permission
	// Denied returns AWS's refusal of a call that the feature needs, or nil. The loops go on, since only they can try again.
	Denied func() error
	// KeepsKey selects the labels and annotations that the caches must keep for the feature.
	KeepsKey func(key string) bool

	// Loops run while the feature has all that it needs. They are stopped when it does not.
	Loops []Loop
	// ServiceLoops returns more loops, for a feature that calls the CSI Controller service.
	ServiceLoops func(csi.ControllerServer) []Loop

	// Decorate wraps the cloud that the Controller service calls. The service does not wait for caches, so the
	// wrapper must cope with ones that are still empty. A later feature's wrapper is outside an earlier one's.
	Decorate func(driver.Cloud) driver.Cloud
	// Configure gives the Controller service a way to look something up in Kubernetes.
	Configure func(*driver.ControllerConfig)
}

// Loop is background work.
type Loop struct {
	// Lease is the one of package leader that a replica must hold to run the loop, or is EveryReplica. A trial holds its own of that kind.
	Lease string
	// Run works until its context ends, and may then be called again.
	Run func(context.Context)
}

// EveryReplica is the Lease of a loop that needs none.
const EveryReplica = ""

// NoFlags is embedded by a feature that has no flags.
type NoFlags struct{}

// AddFlags adds none.
func (NoFlags) AddFlags(*pflag.FlagSet) {}

// Validate has nothing to check.
func (NoFlags) Validate(*pflag.FlagSet) error { return nil }
