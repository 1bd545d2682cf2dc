//go:build linux

// Command node is Cleat's node plugin: it formats, mounts and grows the EBS volumes of one instance.
package main

import (
	"cmp"
	"context"
	"runtime"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/pflag"
	"google.golang.org/grpc"

	"github.com/cleat/cleat/internal/node"
	"github.com/cleat/cleat/internal/node/info"
	"github.com/cleat/cleat/internal/node/lifecycle"
	"github.com/cleat/cleat/internal/node/resize"
	"github.com/cleat/cleat/internal/node/stats"
	"github.com/cleat/cleat/internal/node/trial"
	"github.com/cleat/cleat/internal/node/trim"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/host"
)

const (
	program     = "cleat-node"
	preStopHook = "pre-stop-hook"

	deadMountCheck = 15 * time.Second
)

// features returns what the plugin does beside the CSI calls. The order does not matter.
func features() []node.Feature {
	return []node.Feature{
		new(lifecycle.Feature),
		new(resize.Feature),
		new(stats.Feature),
		new(trial.Feature),
		new(trim.Feature),
	}
}

type options struct {
	server.Options
	host     host.Config
	info     info.Config
	features []node.Feature
}

func (o *options) addFlags(fs *pflag.FlagSet) {
	o.AddFlags(fs)
	addHostFlags(fs, &o.host)
	o.info.AddFlags(fs)
	o.features = features()
	for _, feature := range o.features {
		feature.AddFlags(fs)
	}
	server.Refuse(fs, "windows-host-process", "Cleat does not support Windows nodes")
}

// saveMemory matters since the plugin runs on every node. It mostly waits for the kernel and for other programs,
// so it needs few processors. Go keeps caches for each one, which add up to 15 MiB on a machine with 96.
func saveMemory() {
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 2))
	server.CollectEarly()
}

func main() {
	saveMemory()
	var o options
	fs := pflag.NewFlagSet(program, pflag.ContinueOnError)
	o.addFlags(fs)
	server.Main(fs, "Cleat's node plugin formats, mounts and grows the EBS volumes of this instance.", []string{"node", preStopHook},
		func(ctx context.Context, command string) error { return run(ctx, command, o) })
}

func run(ctx context.Context, command string, o options) error {
	p, err := server.New(o.Options)
	if err != nil {
		return err
	}
	cluster, err := findCluster(o.Options, p)
	if err != nil {
		return err
	}
	if command == preStopHook {
		return cluster.preStop(ctx)
	}
	plugin, err := assemble(ctx, o, p, cluster)
	if err != nil {
		return err
	}
	return p.Run(ctx, plugin)
}

func assemble(ctx context.Context, o options, p *server.Process, cluster *cluster) (_ server.Plugin, err error) {
	env := node.Env{Driver: o.Driver, Log: p.Log, Metrics: p.Metrics}
	if env.Info, err = newInfo(o, p, cluster); err != nil {
		return server.Plugin{}, err
	}
	if env.Host, err = newHost(o, p); err != nil {
		return server.Plugin{}, err
	}
	config := driver.NodeConfig{Host: env.Host, Info: env.Info.Info, Metrics: p.Metrics}
	tasks := []server.Task{env.Info.Run}
	if cluster != nil {
		var recordEvents server.Task
		env.Cluster, recordEvents = cluster.forFeatures(ctx)
		config.Notifier, tasks = env.Cluster.Notifier, append(tasks, recordEvents)
	}
	parts, err := node.Setup(env, o.features)
	if err != nil {
		return server.Plugin{}, err
	}
	config.Expanded, config.Health = parts.Expanded, parts.Health
	service := driver.NewNode(config)
	tasks = append(tasks, func(ctx context.Context) error { return service.WatchMounts(ctx, deadMountCheck) })

	return server.Plugin{
		Ready:    func() error { return cmp.Or(env.Info.Ready(), parts.Ready()) },
		Handlers: parts.Handlers,
		Tasks:    append(tasks, parts.Tasks...),
		Register: func(s grpc.ServiceRegistrar) {
			// Probe ignores the features: a livenessprobe sidecar would restart a plugin that only waits for kubelet.
			csi.RegisterIdentityServer(s, driver.NewNamedIdentity(o.Driver.String(), env.Info.Ready))
			csi.RegisterNodeServer(s, service)
		},
	}, nil
}

func newInfo(o options, p *server.Process, cluster *cluster) (*info.Provider, error) {
	o.info.Instance.Sources, o.info.Log, o.info.Metrics = o.MetadataSources, p.Log, p.Metrics
	o.info.Trial = o.Driver.IsTrial()
	if cluster != nil {
		o.info.Instance.GetNode, o.info.IsAttached, o.info.CountOtherDriver = cluster.getNode, cluster.isAttachedHere, cluster.countOtherDriver
	}
	return info.New(o.info)
}
