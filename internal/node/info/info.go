//go:build linux

// Package info answers NodeGetInfo: the instance, its topology and its attach limit.
package info

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws/arn"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/server/instance"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

const firstRetry, lastRetry = time.Second, 10 * time.Second

// Config is what a Provider needs. Set the flags with AddFlags.
type Config struct {
	Instance instance.Config
	// IsAttached reports whether a volume has a VolumeAttachment on this node. It is nil without Kubernetes.
	IsAttached func(context.Context, volume.ID) (bool, error)
	// Trial is set if another driver uses the same slots. CountOtherDriver, which is nil without Kubernetes, says how many.
	Trial            bool
	CountOtherDriver func(context.Context) (int, error)
	Log              *slog.Logger
	Metrics          prometheus.Registerer

	limit        limitConfig
	trialVolumes int
}

// AddFlags declares the flags of the attach limit.
func (c *Config) AddFlags(fs *pflag.FlagSet) {
	fs.IntVar(&c.limit.fixed, "volume-attach-limit", unset, "CSI volumes that this node can hold; 0 for no limit, -1 to work it out")
	fs.IntVar(&c.limit.reserved, "reserved-volume-attachments", unset, "attachments kept for the root and other volumes that are not CSI's; -1 to count them")
	fs.IntVar(&c.trialVolumes, "trial-volumes", defaultTrialVolumes, "the most volumes that a trial puts on this node; the other driver does not know of them")
	fs.Func("instance-type-limits", "`TYPE=MAXIMUM[:shared],...` EBS attachments of instance types, in place of the built-in figures", c.limit.types.add)
}

// Provider answers NodeGetInfo once Run has identified the instance.
type Provider struct {
	sources instance.Sources
	counter *counter
	// trial is nil unless this is one.
	trial *trialShare
	log   *slog.Logger
	limit prometheus.Gauge

	tried      chan struct{} // closed after the first attempt
	identified chan struct{} // closed after the successful one
	state      atomic.Pointer[state]
}

type state struct {
	instance instance.Identity
	devices  deviceReader
	topology map[string]string
	err      error
}

// New checks the configuration. It reads nothing yet.
func New(c Config) (*Provider, error) {
	sources, err := instance.NewSources(c.Instance)
	if err != nil {
		return nil, err
	}
	c.limit.sys, c.limit.isOurs, c.limit.log = os.DirFS("/sys"), c.IsAttached, c.Log
	counter, err := newCounter(c.limit)
	if err != nil {
		return nil, err
	}
	if c.trialVolumes < 1 {
		return nil, fmt.Errorf("--trial-volumes=%d is not valid: use 1 or more", c.trialVolumes)
	}
	p := newProvider(sources, counter, c.Log, c.Metrics)
	if c.Trial {
		p.trial = &trialShare{most: c.trialVolumes, countOther: c.CountOtherDriver, log: c.Log}
	}
	return p, nil
}

func newProvider(sources instance.Sources, counter *counter, log *slog.Logger, metrics prometheus.Registerer) *Provider {
	p := &Provider{sources: sources, counter: counter, log: log, tried: make(chan struct{}), identified: make(chan struct{})}
	p.limit = promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
		Name: "cleat_node_attach_limit",
		Help: "CSI volumes that this node can hold, as last reported to kubelet.",
	})
	p.state.Store(&state{err: errors.New("the instance is not known yet")})
	return p
}

// Run asks the sources until one knows the instance, or ctx ends. It never gives up, because a new Node
// may get its providerID late. Mounted volumes are served in the meantime.
func (p *Provider) Run(ctx context.Context) error {
	markTried := sync.OnceFunc(func() { close(p.tried) })
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		self, source, err := p.sources.Identify(ctx)
		s := state{instance: self, err: err}
		if err == nil {
			s.devices = devicesOf(source)
			s.topology, s.err = topology(self)
		}
		p.state.Store(&s)
		markTried()
		switch {
		case s.err == nil:
			p.log.Info("found the instance", "instance", self.ID, "type", self.Type, "zone", self.Zone, "source", source.String())
			if _, fromNode := source.(*instance.Node); fromNode && self.OutpostARN == "" {
				p.log.Warn("only the instance metadata service knows whether this node is on an Outpost. If it is, its volumes are made in the region "+
					"and cannot attach: let the plugin reach that service, or label the Node and restart the plugin",
					"labels", []string{keys.TopologyOutpostID, keys.TopologyAccountID, keys.TopologyPartition})
			}
			close(p.identified)
			return nil
		case ctx.Err() == nil:
			p.log.Warn("looking for the instance again", "error", s.err, "in", delay)
		}
		if err := sleep.For(ctx, delay); err != nil {
			return err
		}
	}
}

// WaitForInstance returns the instance's id once it is known.
func (p *Provider) WaitForInstance(ctx context.Context) (volume.InstanceID, error) {
	select {
	case <-p.identified:
		return p.state.Load().instance.ID, nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// Ready says why the instance is not known, or nil.
func (p *Provider) Ready() error { return p.state.Load().err }

// Unlimited reports whether the operator has turned the attach limit off.
func (p *Provider) Unlimited() bool { return p.counter.config.fixed == 0 && p.trial == nil }

// Info answers NodeGetInfo. It waits only for Run's first attempt.
func (p *Provider) Info(ctx context.Context) (driver.NodeInfo, error) {
	select {
	case <-p.tried:
	case <-ctx.Done():
	}
	s := p.state.Load()
	if s.err != nil {
		return driver.NodeInfo{}, volume.Unavailable.Errorf("%w", s.err)
	}
	limit := p.counter.limit(ctx, s.instance.Type, s.devices)
	if p.trial != nil {
		limit = p.trial.of(ctx, limit)
	}
	p.limit.Set(float64(limit))
	return driver.NodeInfo{Instance: s.instance.ID, Topology: s.topology, MaxVolumes: int64(limit)}, nil
}

// topology has the keys of aws-ebs-csi-driver and no more: the provisioner wants the same keys on every node.
func topology(self instance.Identity) (map[string]string, error) {
	segments := map[string]string{
		keys.TopologyZone:       self.Zone,
		keys.TopologyLegacyZone: self.Zone,
		keys.TopologyOS:         runtime.GOOS,
	}
	if self.OutpostARN == "" {
		return segments, nil
	}
	outpost, err := arn.Parse(self.OutpostARN)
	if err != nil {
		return nil, fmt.Errorf("reading the Outpost %q: %w", self.OutpostARN, err)
	}
	segments[keys.TopologyPartition] = outpost.Partition
	segments[keys.TopologyRegion] = outpost.Region
	segments[keys.TopologyAccountID] = outpost.AccountID
	segments[keys.TopologyOutpostID] = strings.TrimPrefix(outpost.Resource, "outpost/")
	return segments, nil
}
