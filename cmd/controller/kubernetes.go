package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/group"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
)

const component = "cleat-controller"

// cluster is the controller's place in Kubernetes. It is nil without Kubernetes.
type cluster struct {
	env       feature.Env
	guard     *leader.Guard
	candidate leader.Candidate
}

// findCluster sends no request. Events are written until ctx ends.
func findCluster(ctx context.Context, o options, p *server.Process) (*cluster, error) {
	if o.Driver.IsTrial() && !strings.HasSuffix(o.tagging.ClusterID, keys.TrialClusterID("")) {
		return nil, fmt.Errorf("--driver-name=%s is a trial, whose volumes must not pass for those of the driver beside it: "+
			"set --k8s-tag-cluster-id to %s, or to this cluster's id followed by -%[2]s", o.Driver, keys.TrialClusterID(""))
	}
	config, err := kube.Config(o.Kubeconfig, component)
	if errors.Is(err, kube.ErrAbsent) {
		for _, f := range o.features {
			if essential, ok := f.(feature.Essential); ok && essential.WithoutKubernetes() != nil {
				return nil, fmt.Errorf("%w, and %w", essential.WithoutKubernetes(), err)
			}
		}
		p.Log.Info("running without Kubernetes")
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	namespace, err := ownNamespace()
	if err != nil {
		return nil, err
	}
	// Each client has its own rate limit, so no amount of work delays the renewal of a Lease.
	api, apiErr := kubernetes.NewForConfig(config)
	client, clientErr := kube.NewClient(config)
	leases, leasesErr := coordination.NewForConfig(config)
	if err := cmp.Or(apiErr, clientErr, leasesErr); err != nil {
		return nil, err
	}
	client.Driver = o.Driver

	server.CollectEarly() // the caches are most of the heap
	// The pod's name lets a restarted container carry on at once. The suffix tells it from a sidecar in the same pod.
	identity := cmp.Or(os.Getenv("POD_NAME"), rand.Text()) + "_cleat"
	return &cluster{
		env: feature.Env{
			Driver: o.Driver, Inventory: inventory.New(api, client), Takeovers: &leader.Takeovers{},
			Namespace: namespace, Tagging: o.tagging,
			Events: kube.NewRecorder(ctx, client, corev1.EventSource{Component: component}), Log: p.Log, Metrics: p.Metrics,
		},
		guard:     leader.NewGuard(api, o.Driver, namespace, p.Log, p.Metrics),
		candidate: leader.Candidate{Leases: leases, Namespace: namespace, Identity: identity, Log: p.Log},
	}, nil
}

func ownNamespace() (string, error) {
	mounted, _ := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
	if namespace := cmp.Or(strings.TrimSpace(os.Getenv("POD_NAMESPACE")), strings.TrimSpace(string(mounted))); namespace != "" {
		return namespace, nil
	}
	return "", errors.New("set POD_NAMESPACE to the namespace of the controller's Leases, which is that of its sidecars")
}

func (c *cluster) getNode(ctx context.Context, name string) (*corev1.Node, error) {
	return kube.Get(ctx, c.env.Inventory.Client.Nodes, name)
}

// assemble returns the Controller service with the features added, and the tasks that run them. It completes groups.
func (c *cluster) assemble(o options, config driver.ControllerConfig, groups *driver.GroupConfig, ebs *cloud.Cloud) (csi.ControllerServer, []server.Task) {
	notifier := kube.NewNotifier(c.env.Inventory.InvolvedObjects, c.env.Events, c.env.Log)
	config.Notifier, config.Guard = notifier, c.guard.Check
	groups.Notifier, groups.Guard = notifier, c.guard.Check
	groups.Recorded = group.Recorded(c.env.Inventory.API.Discovery().RESTClient())
	var specs []*feature.Spec
	for _, f := range o.features {
		specs = append(specs, f.Setup(c.env, ebs))
	}
	runner := feature.NewRunner(c.env, config, specs...)
	tasks := []server.Task{notifier.Run, func(ctx context.Context) error {
		runner.Run(ctx, c.lead)
		return nil
	}}
	if o.ignoreOthers {
		c.guard.Disable()
	} else {
		tasks = append(tasks, c.guard.Run)
	}
	return runner.Service, tasks
}

// lead runs work while this replica holds the Lease and no other controller is in the way.
func (c *cluster) lead(ctx context.Context, lease string, work func(context.Context)) {
	c.guard.While(ctx, func(ctx context.Context) { c.candidate.Lead(ctx, leader.LeaseOf(c.env.Driver, lease), work) })
}
