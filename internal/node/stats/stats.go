//go:build linux

// Package stats reports on the mounted volumes: their I/O statistics, their health and how full they are.
package stats

import (
	"context"
	"net/http"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/node"
	"github.com/cleat/cleat/internal/server"
	"github.com/cleat/cleat/pkg/volume"
)

// Feature serves the statistics, and watches the volumes' health.
type Feature struct{}

// AddFlags implements node.Feature.
func (*Feature) AddFlags(*pflag.FlagSet) {}

// Setup implements node.Feature.
func (*Feature) Setup(env node.Env) (node.Parts, error) {
	source := newPages()
	health := newMonitor(env.Host.Disks, source, env.Log, env.Metrics)
	register := func(ctx context.Context) error {
		instance, err := env.Info.WaitForInstance(ctx)
		if err != nil {
			return err
		}
		return env.Metrics.Register(newCollector(instance, health.answering(env.Host.Volumes), source, env.Log))
	}
	tasks := []server.Task{register, health.run}
	if env.Cluster != nil {
		tasks = append(tasks, health.recordEvents(env.Cluster))
	}
	return node.Parts{
		Tasks:    tasks,
		Handlers: map[string]http.Handler{"GET " + usage.Path: usageOf(env.Host), "GET " + usage.IOPath: usage.Handler(health.report)},
		Health:   health,
	}, nil
}

// recordEvents returns the task that puts the monitor's notices on the claims.
func (m *monitor) recordEvents(c *node.Cluster) server.Task {
	notifier := kube.NewNotifier(kube.InvolvedOnNode(c.Client, c.Node), recoveryIsNormal{c.Events}, m.log)
	m.notify = func(handle volume.ID, notice volume.Notice) { notifier.Notify(volume.Subject{Volume: handle}, notice) }
	return notifier.Run
}

// recoveryIsNormal lets a warning and its recovery share one queue, and so keep their order.
type recoveryIsNormal struct{ record.EventRecorder }

func (r recoveryIsNormal) Event(object runtime.Object, eventType, reason, message string) {
	if reason == string(usage.Recovered) {
		eventType = corev1.EventTypeNormal
	}
	r.EventRecorder.Event(object, eventType, reason, message)
}
