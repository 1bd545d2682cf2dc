//go:build linux

package main

import (
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/node"
	"github.com/cleat/cleat/internal/node/lifecycle"
	"github.com/cleat/cleat/internal/node/trial"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/internal/server/instance"
	"github.com/cleat/cleat/pkg/volume"
)

// cluster is the plugin's connection to Kubernetes. It is nil without Kubernetes.
type cluster struct {
	*server.Process
	client *kube.Client
	node   string
}

func findCluster(o server.Options, p *server.Process) (*cluster, error) {
	config, err := kube.Config(o.Kubeconfig, program)
	switch {
	case errors.Is(err, kube.ErrAbsent):
		p.Log.Info("running without Kubernetes")
		return nil, nil
	case err != nil:
		return nil, err
	case instance.NodeName() == "":
		p.Log.Warn("running without Kubernetes, as CSI_NODE_NAME is not set: no Events, no taint removal, no resize repair")
		return nil, nil
	}
	client, err := kube.NewClient(config)
	if err != nil {
		return nil, err
	}
	client.Driver = o.Driver
	return &cluster{Process: p, client: client, node: instance.NodeName()}, nil
}

func (c *cluster) getNode(ctx context.Context, name string) (*corev1.Node, error) {
	return kube.Get(ctx, c.client.Nodes, name)
}

// isAttachedHere also counts the other driver's volumes during a trial, since countOtherDriver allows for them.
func (c *cluster) isAttachedHere(ctx context.Context, id volume.ID) (bool, error) {
	for _, driver := range slices.Compact([]keys.Driver{c.client.Driver, {}}) {
		attachment, err := kube.Find(ctx, c.client.Attachments, kube.AttachmentName(driver, id, c.node))
		if attachment != nil || err != nil {
			return attachment != nil, err
		}
	}
	return false, nil
}

func (c *cluster) countOtherDriver(ctx context.Context) (int, error) {
	handles, err := trial.OtherVolumes(ctx, c.client, c.node)
	// A node-local volume came with the instance, and is among those that are reserved.
	return len(slices.DeleteFunc(handles, func(h volume.ID) bool { return strings.HasPrefix(string(h), volume.LocalPrefix) })), err
}

func (c *cluster) preStop(ctx context.Context) error {
	if c == nil {
		return errors.New("the pre-stop hook needs the Kubernetes API and CSI_NODE_NAME")
	}
	return lifecycle.PreStop(ctx, c.client, c.node, c.Log)
}

// forFeatures returns the cluster as features see it, and the task that records their Events.
func (c *cluster) forFeatures(ctx context.Context) (*node.Cluster, server.Task) {
	events := kube.NewRecorder(ctx, c.client, corev1.EventSource{Component: program, Host: c.node})
	notifier := kube.NewNotifier(kube.InvolvedOnNode(c.client, c.node), events, c.Log)
	return &node.Cluster{Client: c.client, Node: c.node, Events: events, Notifier: notifier}, notifier.Run
}
