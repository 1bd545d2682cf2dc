//go:build linux

package lifecycle

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/sleep"
)

const (
	readyCheck            = 100 * time.Millisecond
	firstRetry, lastRetry = 250 * time.Millisecond, 15 * time.Second
	// watchTimeout also bounds how long a connection that went silent can hide the taint.
	watchTimeout = 5 * time.Minute
)

// taintRemover removes the start-up taint, which keeps pods off a node until the scheduler knows its attach limit.
type taintRemover struct {
	Client *kube.Client
	Node   string
	// Ready says why the plugin cannot serve yet. CSINode is not enough: an earlier process may have written it.
	Ready func() error
	// Unlimited is set if the plugin reports no attach limit, so that CSINode will never show a count.
	Unlimited bool
	Log       *slog.Logger
}

// Run removes the taint whenever it appears, until ctx ends.
func (r taintRemover) Run(ctx context.Context) error {
	for delay := firstRetry; ; delay = min(2*delay, lastRetry) {
		err := r.watch(ctx)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case err == nil:
			delay = firstRetry
		default:
			r.Log.Warn("watching the Node for the start-up taint", "error", err)
		}
		_ = sleep.For(ctx, wait.Jitter(delay, 1))
	}
}

// watch names no resource version, so its first event is the Node as it is and nothing can be missed.
func (r taintRemover) watch(ctx context.Context) error {
	life, cancel := context.WithTimeout(ctx, wait.Jitter(watchTimeout, 1))
	defer cancel()
	events, err := r.Client.Nodes.Watch(life, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", r.Node).String()})
	if err != nil {
		return err
	}
	defer events.Stop()
	for {
		select {
		case <-life.Done():
			return nil
		case event, open := <-events.ResultChan():
			switch node, _ := event.Object.(*corev1.Node); {
			case !open || life.Err() != nil:
				return nil
			case event.Type == watch.Error:
				return apierrors.FromObject(event.Object)
			case node != nil && r.tainted(node):
				r.removeWhenReady(ctx)
			}
		}
	}
}

func (r taintRemover) removeWhenReady(ctx context.Context) {
	for delay := firstRetry; ctx.Err() == nil; {
		if r.Ready() != nil {
			_ = sleep.For(ctx, readyCheck)
			continue
		}
		err := r.remove(ctx)
		if err == nil || ctx.Err() != nil {
			return
		}
		r.Log.Warn("the start-up taint stays for now", "error", err)
		_ = sleep.For(ctx, delay)
		delay = min(2*delay, lastRetry)
	}
}

func (r taintRemover) remove(ctx context.Context) error {
	node, err := kube.Get(ctx, r.Client.Nodes, r.Node)
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return err
	case !r.tainted(node):
		return nil
	}
	csiNode, err := kube.Get(ctx, r.Client.CSINodes, r.Node)
	if err != nil {
		return err
	}
	driver := kube.NodeDriver(r.Client.Driver, csiNode)
	if driver == nil || !r.Unlimited && (driver.Allocatable == nil || driver.Allocatable.Count == nil) {
		return errors.New("CSINode does not show the driver's attach limit yet")
	}
	patch, err := removal(node, r.taint())
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
	defer cancel()
	if _, err := r.Client.Nodes.Patch(ctx, r.Node, types.JSONPatchType, patch, metav1.PatchOptions{}); err != nil {
		return fmt.Errorf("patching the Node: %w", err)
	}
	r.Log.Info("removed the start-up taint", "taint", r.taint())
	return nil
}

func (r taintRemover) taint() string { return r.Client.Driver.StartupTaint() }

func (r taintRemover) tainted(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == r.taint() })
}

// removal returns a patch that tests each entry before it removes it, so it fails if the list has changed.
// A resourceVersion guard would also fail on unrelated writes, and a new Node gets many.
func removal(node *corev1.Node, key string) ([]byte, error) {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value string `json:"value,omitempty"`
	}
	patch := []operation{{"test", "/metadata/uid", string(node.UID)}}
	for i, taint := range slices.Backward(node.Spec.Taints) {
		if path := fmt.Sprintf("/spec/taints/%d", i); taint.Key == key {
			patch = append(patch, operation{"test", path + "/key", key}, operation{"remove", path, ""})
		}
	}
	return json.Marshal(patch)
}
