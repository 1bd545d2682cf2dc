// Command controller is Cleat's controller plugin: it creates, attaches, modifies, snapshots and deletes EBS volumes.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/pflag"
	"google.golang.org/grpc"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/health"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/internal/server/instance"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

// The range of --max-reads-per-second. With fewer reads, calls would time out while they wait for their turn.
const (
	minReadsPerSecond = 0.5
	maxReadsPerSecond = 1000
)

type options struct {
	server.Options
	features          []feature.Feature[*cloud.Cloud]
	ignoreOthers      bool
	tagging           volume.Tagging
	userAgentExtra    string
	sdkDebugLog       bool
	deprecatedMetrics bool
	nodeLocalVolumes  bool
	readsPerSecond    float64
	maxStaleness      time.Duration
}

func (o *options) addFlags(fs *pflag.FlagSet) {
	o.AddFlags(fs)
	for _, f := range o.features {
		f.AddFlags(fs)
	}
	fs.BoolVar(&o.ignoreOthers, "ignore-other-controllers", false, "act even while this driver's Leases are held in another namespace")
	fs.Func("extra-tags", "`key=value,...` tags for every volume and snapshot", o.tagging.AddExtra)
	fs.Func("extra-volume-tags", "the old name of --extra-tags, for `key=value,...`", o.tagging.AddExtra)
	fs.StringVar(&o.tagging.ClusterID, "k8s-tag-cluster-id", "", "id with which to tag this cluster's volumes and snapshots")
	fs.BoolVar(&o.tagging.WarnOnInvalid, "warn-on-invalid-tag", false, "leave out a tag that cannot be set, with an Event, and do not fail the request")
	fs.StringVar(&o.userAgentExtra, "user-agent-extra", "", "text to add to the User-Agent of EC2 calls")
	fs.BoolVar(&o.sdkDebugLog, "aws-sdk-debug-log", false, "log every EC2 request and reply, without credentials")
	fs.BoolVar(&o.deprecatedMetrics, "deprecated-metrics", false, "also emit the cloudprovider_aws_* metrics")
	fs.BoolVar(&o.nodeLocalVolumes, "enable-node-local-volumes", false, "allow local-ebs:// volume handles")
	fs.DurationVar(&o.maxStaleness, "max-read-staleness", cloud.DefaultMaxStaleness, "the least lag of EC2's reads that Cleat allows for; it allows for more when it measures more")
	fs.Float64Var(&o.readsPerSecond, "max-reads-per-second", cloud.DefaultReadsPerSecond, "most Describe calls a second to EC2, all together")
	fs.Bool("batching", true, "no effect: reads are always shared")
	fs.Duration("modify-volume-request-handler-timeout", 2*time.Second, "no effect: changes are merged without a waiting time")
}

func main() {
	o := options{features: newFeatures()}
	fs := pflag.NewFlagSet("cleat-controller", pflag.ContinueOnError)
	o.addFlags(fs)
	server.Main(fs, "Cleat's controller creates, attaches, modifies, snapshots and deletes EBS volumes.", []string{"controller"},
		func(ctx context.Context, _ string) error {
			if err := o.validate(fs); err != nil {
				return err
			}
			return run(ctx, o)
		})
}

func (o *options) validate(fs *pflag.FlagSet) error {
	if o.maxStaleness <= 0 {
		return errors.New("--max-read-staleness must be more than zero")
	}
	if !(o.readsPerSecond >= minReadsPerSecond && o.readsPerSecond <= maxReadsPerSecond) { // also refuses NaN
		return fmt.Errorf("--max-reads-per-second=%v is not possible: use %v to %v", o.readsPerSecond, minReadsPerSecond, maxReadsPerSecond)
	}
	o.tagging.ClusterID = strings.TrimSpace(o.tagging.ClusterID)
	if err := o.tagging.Check(); err != nil {
		return fmt.Errorf("--extra-tags or --k8s-tag-cluster-id: %w", err)
	}
	for _, f := range o.features {
		if err := f.Validate(fs); err != nil {
			return err
		}
	}
	return nil
}

func run(ctx context.Context, o options) error {
	p, err := server.New(o.Options)
	if err != nil {
		return err
	}
	cluster, err := findCluster(ctx, o, p)
	if err != nil {
		return err
	}
	ebs, err := connect(ctx, o, p, cluster)
	if err != nil {
		return err
	}

	config := driver.ControllerConfig{Cloud: ebs, Tagging: o.tagging, NodeLocalVolumes: o.nodeLocalVolumes}
	readiness := ebs.NewReadiness()
	plugin := server.Plugin{Ready: readiness.Err}
	groups := driver.GroupConfig{Cloud: ebs, Tagging: o.tagging}
	var service csi.ControllerServer
	if cluster == nil {
		config.Health = health.OfAccount(ebs)
		service = driver.NewController(config)
	} else {
		service, plugin.Tasks = cluster.assemble(o, config, &groups, ebs)
		plugin.Ready = func() error { return cmp.Or(readiness.Err(), cluster.env.Inventory.Ready()) }
	}
	plugin.Tasks = append(plugin.Tasks, readiness.Run)
	plugin.Register = func(s grpc.ServiceRegistrar) {
		csi.RegisterIdentityServer(s, driver.NewNamedIdentity(o.Driver.String(), readiness.Err))
		csi.RegisterControllerServer(s, service)
		csi.RegisterGroupControllerServer(s, driver.NewGroupController(groups))
	}
	return p.Run(ctx, plugin)
}

func connect(ctx context.Context, o options, p *server.Process, cluster *cluster) (*cloud.Cloud, error) {
	where := instance.Config{Sources: o.MetadataSources}
	if cluster != nil {
		where.GetNode = cluster.getNode
	}
	connection := cloud.Connection{
		Region:         func(ctx context.Context) (string, error) { return instance.Region(ctx, where) },
		UserAgentExtra: o.userAgentExtra,
	}
	if o.sdkDebugLog {
		connection.DebugLog = p.Log
	}
	config, err := connection.Load(ctx)
	if err != nil {
		return nil, err
	}
	config.MaxStaleness, config.ReadsPerSecond = o.maxStaleness, o.readsPerSecond
	config.Log, config.Metrics, config.DeprecatedMetrics = p.Log, p.Metrics, o.deprecatedMetrics
	return cloud.New(config), nil
}
