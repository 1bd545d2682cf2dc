//go:build linux

// Package trial says whether Cleat would mount the volumes of the driver that a trial runs beside.
package trial

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/node"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/pkg/volume"
)

// Feature serves the verdicts. It is off unless the plugin is a trial's.
type Feature struct{}

// AddFlags implements node.Feature.
func (*Feature) AddFlags(*pflag.FlagSet) {}

// Setup implements node.Feature.
func (*Feature) Setup(env node.Env) (node.Parts, error) {
	if !env.Driver.IsTrial() || env.Cluster == nil {
		return node.Parts{}, nil
	}
	c := newChecker(env.Cluster.Client, env.Cluster.Node, env.Host.PlanStage)
	return node.Parts{
		Tasks:    []server.Task{c.run},
		Handlers: map[string]http.Handler{"GET " + usage.WouldMountPath: usage.Handler(c.report)},
	}, nil
}

// OtherVolumes returns the handles that the other driver has attached to a node, in order.
// It reads them from the Node, since VolumeAttachments cannot be listed by node.
func OtherVolumes(ctx context.Context, client *kube.Client, nodeName string) ([]volume.ID, error) {
	n, err := kube.Get(ctx, client.Nodes, nodeName)
	if err != nil {
		return nil, err
	}
	var handles []volume.ID
	for _, attached := range n.Status.VolumesAttached {
		if handle, ok := strings.CutPrefix(string(attached.Name), "kubernetes.io/csi/"+keys.DriverName+"^"); ok {
			handles = append(handles, volume.ID(handle))
		}
	}
	slices.Sort(handles)
	return handles, nil
}
