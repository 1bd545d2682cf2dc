//go:build linux

// Package node is what the node plugin's features have in common. Each feature is a package below this one,
// and one line in cmd/node.
package node

import (
	"log/slog"
	"maps"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/record"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/node/info"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// Feature is a job that the node plugin does beside the CSI calls. Features cannot see each other,
// so their order does not matter.
type Feature interface {
	// AddFlags declares the feature's flags, if it has any.
	AddFlags(*pflag.FlagSet)
	// Setup checks the flags and returns what the feature adds to the plugin: nothing if it is off.
	// It must not block. Work that waits belongs in a task.
	Setup(Env) (Parts, error)
}

// Env is what features work with.
type Env struct {
	Driver  keys.Driver
	Log     *slog.Logger
	Metrics prometheus.Registerer
	Host    *host.Host
	Info    *info.Provider
	// Cluster is nil without Kubernetes.
	Cluster *Cluster
}

// Cluster is the plugin's connection to Kubernetes.
type Cluster struct {
	Client *kube.Client
	// Node is the name of the Node that the plugin runs on.
	Node   string
	Events record.EventRecorder
	// Notifier records Warning Events on the claim of a volume.
	Notifier volume.Notifier
}

// Parts are what a feature adds to the plugin. Each is optional.
type Parts struct {
	// Tasks start once the CSI socket listens.
	Tasks []server.Task
	// Handlers are served on both HTTP endpoints, by their patterns.
	Handlers map[string]http.Handler
	// Ready says why the plugin must not count as ready, or nil. It must not block.
	Ready func() error
	// Expanded is called after each successful NodeExpandVolume. It must not block.
	Expanded func(id volume.ID, verifiedBytes int64)
	// Health answers the CSI health calls. Only one feature has it.
	Health driver.NodeHealth
}

// Setup sets up each feature and merges their parts. The result's Ready and Expanded are never nil.
func Setup(env Env, features []Feature) (Parts, error) {
	merged := Parts{Handlers: map[string]http.Handler{}}
	var checks []func() error
	var hooks []func(volume.ID, int64)
	for _, feature := range features {
		parts, err := feature.Setup(env)
		if err != nil {
			return Parts{}, err
		}
		merged.Tasks = append(merged.Tasks, parts.Tasks...)
		maps.Copy(merged.Handlers, parts.Handlers)
		if parts.Health != nil {
			merged.Health = parts.Health
		}
		if parts.Ready != nil {
			checks = append(checks, parts.Ready)
		}
		if parts.Expanded != nil {
			hooks = append(hooks, parts.Expanded)
		}
	}
	merged.Ready = func() error {
		for _, check := range checks {
			if err := check(); err != nil {
				return err
			}
		}
		return nil
	}
	merged.Expanded = func(id volume.ID, verifiedBytes int64) {
		for _, hook := range hooks {
			hook(id, verifiedBytes)
		}
	}
	return merged, nil
}
