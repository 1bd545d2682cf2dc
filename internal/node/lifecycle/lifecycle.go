//go:build linux

// Package lifecycle covers the start and the end of the node plugin: it registers with kubelet, removes the
// start-up taint, and waits for a drain before it stops.
package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/node"
	"github.com/cleat/cleat/internal/server"
)

// Feature registers the plugin with kubelet, and then removes the start-up taint.
type Feature struct {
	endpoint  string
	directory string
}

// AddFlags implements node.Feature.
func (f *Feature) AddFlags(fs *pflag.FlagSet) {
	fs.StringVar(&f.endpoint, "kubelet-registration-path", "", "the CSI socket's path on the host; turns on registration with kubelet")
	fs.StringVar(&f.directory, "plugin-registration-path", "/registration", "where kubelet's plugins_registry directory is mounted")
}

// Setup implements node.Feature.
func (f *Feature) Setup(env node.Env) (node.Parts, error) {
	parts := node.Parts{Ready: env.Info.Ready}
	if f.endpoint != "" {
		r, err := newRegistrar(env.Driver, f.directory, cmp.Or(server.SocketPath(f.endpoint), f.endpoint), env.Log, env.Metrics)
		if err != nil {
			return parts, err
		}
		parts.Ready = func() error { return cmp.Or(env.Info.Ready(), r.Ready()) }
		parts.Tasks = append(parts.Tasks, func(ctx context.Context) error {
			// Kubelet calls NodeGetInfo as part of the registration.
			if _, err := env.Info.WaitForInstance(ctx); err != nil {
				return err
			}
			return r.Run(ctx)
		})
	}
	if env.Cluster == nil {
		return parts, nil
	}
	keepTaint, err := boolVariable("DISABLE_TAINT_WATCHER")
	if err != nil || keepTaint {
		return parts, err
	}
	remover := taintRemover{Client: env.Cluster.Client, Node: env.Cluster.Node, Ready: parts.Ready, Unlimited: env.Info.Unlimited(), Log: env.Log}
	parts.Tasks = append(parts.Tasks, remover.Run)
	return parts, nil
}

func boolVariable(name string) (bool, error) {
	text := strings.ToLower(strings.TrimSpace(os.Getenv(name)))
	if text == "" {
		return false, nil
	}
	value, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf("%s is %q: use true or false", name, os.Getenv(name))
	}
	return value, nil
}
