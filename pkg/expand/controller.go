// Package expand is the controller's part of a resize in Kubernetes. It asks kubelet to sync a claim's pods
// at once, clears the status that a finished resize left behind, and reads a claim's desired state.
package expand

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/record"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/queue"
	"github.com/cleat/cleat/internal/kube/resizestatus"
	"github.com/cleat/cleat/pkg/volume"
)

// Config is what a Controller needs.
type Config struct {
	Inventory *inventory.Inventory
	Repair    automation.Settings
	Events    record.EventRecorder
	Log       *slog.Logger
	Metrics   prometheus.Registerer
}

// Controller watches the claims of this driver. Only the leader may run it.
type Controller struct {
	config  Config
	limiter *automation.Limiter
}

// New makes a Controller.
func New(config Config) *Controller {
	return &Controller{config: config, limiter: automation.NewLimiter(config.Repair, config.Log, config.Metrics)}
}

// reconciler is the state of one call of Run.
type reconciler struct {
	Config
	limiter *automation.Limiter
	claims  *queue.Queue[volume.Claim]

	mu           sync.Mutex
	syncRequests map[volume.Claim]*syncRequests
}

// Run works until ctx ends. It may be called again, and keeps no state between calls.
func (c *Controller) Run(ctx context.Context) {
	inv := c.config.Inventory
	if inv.Wait(ctx) != nil {
		return
	}
	r := &reconciler{Config: c.config, limiter: c.limiter, syncRequests: map[volume.Claim]*syncRequests{}}
	r.claims = queue.New(queue.Config{Name: "resize", Workers: 16, MaxRetry: time.Minute, Log: r.Log, Metrics: r.Metrics}, r.reconcile)
	inv.Claims.Watch(ctx, func(before, after *inventory.Claim) {
		r.enqueue(before) // so that its sync requests are forgotten
		r.enqueue(after)
	})
	inv.Volumes.Watch(ctx, func(_, after *inventory.Volume) {
		if after != nil {
			r.enqueue(inv.ClaimFor(after))
		}
	})
	inv.Pods.Watch(ctx, func(before, after *inventory.Pod) {
		if after != nil && (before == nil || before.Node != after.Node) {
			for _, name := range after.Claims {
				r.enqueue(inv.Claims.Get(after.Namespace, name))
			}
		}
	})
	r.claims.Run(ctx)
}

func (r *reconciler) enqueue(claim *inventory.Claim) {
	if claim != nil && resizestatus.Decide(claim.Resize, 0) != resizestatus.Leave {
		r.claims.Add(volume.Claim{Namespace: claim.Namespace, Name: claim.Name})
	}
}

func (r *reconciler) reconcile(ctx context.Context, name volume.Claim) error {
	step := resizestatus.Leave
	claim := r.Inventory.Claims.Get(name.Namespace, name.Name)
	if claim != nil && r.Inventory.VolumeFor(claim) != nil {
		step = resizestatus.Decide(claim.Resize, 0)
	}
	if step == resizestatus.RequestSync {
		return r.requestSync(ctx, name, claim)
	}
	r.forgetSyncRequests(name)
	if step == resizestatus.Clear && r.limiter.Mode != automation.Off {
		return r.clear(ctx, name, claim)
	}
	return nil
}

func (r *reconciler) clear(ctx context.Context, name volume.Claim, cached *inventory.Claim) error {
	claim, err := kube.Get(ctx, r.Inventory.Client.Claims(name.Namespace), name.Name)
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return fmt.Errorf("reading the claim: %w", err)
	case claim.UID != cached.UID || resizestatus.Decide(resizestatus.ProgressOf(claim), 0) != resizestatus.Clear:
		return nil
	}
	size := claim.Status.Capacity.Storage()
	switch r.limiter.ModeFor(claim) {
	case automation.Off:
	case automation.Report:
		r.Events.Eventf(claim, corev1.EventTypeWarning, "StaleResizeStatus",
			"The claim has reached %s, yet its status still shows that resize. Cleat leaves that, because %s is report", size, r.limiter.Name)
	case automation.Act:
		if wait := r.limiter.Take(); wait > 0 {
			r.claims.AddAfter(name, wait)
			return nil
		}
		if err := resizestatus.Clear.Write(ctx, r.Inventory.Client, claim); err != nil {
			return kube.Warn(r.Events, claim, "ResizeRepairFailed", fmt.Errorf("clearing the status of a finished resize: %w", err))
		}
		r.Events.Eventf(claim, corev1.EventTypeNormal, "ResizeStatusCleared", "The claim has reached %s, so Cleat removed the resize that its status still showed", size)
	}
	return nil
}
