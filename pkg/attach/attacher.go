// Package attach makes EC2 agree with the cluster's VolumeAttachments. It keeps the finalizers,
// annotation and status of external-attacher, so either can carry on where the other stopped.
package attach

import (
	"context"
	"iter"
	"log/slog"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/tools/record"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/keyed"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/queue"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// callTimeout is what aws-ebs-csi-driver's manifests give external-attacher.
	callTimeout = 6 * time.Minute
	maxRetry    = time.Minute
	// workers is high because a call mostly waits, and EC2's rate limit is kept by the cloud client.
	workers = 500
)

// Publisher is the part of the CSI Controller service that attaches and detaches.
type Publisher interface {
	ControllerPublishVolume(context.Context, *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error)
	ControllerUnpublishVolume(context.Context, *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error)
}

// Cloud reads EC2. An answer can be stale, and leaves out what EC2 does not list.
// If it also has the method ReadLagAllowance() time.Duration, drift repair allows for that much staleness.
type Cloud interface {
	Volumes(context.Context, []volume.ID) (map[volume.ID]volume.Volume, error)
	Instances(context.Context, []volume.InstanceID) (map[volume.InstanceID]volume.Instance, error)
}

// Config is what an Attacher needs.
type Config struct {
	Inventory     *inventory.Inventory
	Publisher     Publisher
	Cloud         Cloud
	DriftRepair   automation.Settings
	DriftInterval time.Duration
	Events        record.EventRecorder
	Log           *slog.Logger
	Metrics       prometheus.Registerer
}

// Attacher attaches and detaches. Only the holder of external-attacher's Lease may run it.
type Attacher struct {
	config Config
	drift  *drift
}

// New makes an Attacher.
func New(config Config) *Attacher {
	return &Attacher{config: config, drift: newDrift(config)}
}

// Run works until ctx ends. It may be called again, and keeps no state between calls.
func (a *Attacher) Run(ctx context.Context) {
	inv := a.config.Inventory
	if inv.Wait(ctx) != nil {
		return
	}
	r := &reconciler{Config: a.config, takeover: newTakeover(ctx, a.config), cancels: map[string]context.CancelFunc{}}
	newQueue := func(name string, reconcile func(context.Context, string) error) *queue.Queue[string] {
		return queue.New(queue.Config{Name: name, Workers: workers, MaxRetry: maxRetry, Log: r.Log, Metrics: r.Metrics}, reconcile)
	}
	// Detaches have a queue of their own, so that waiting attaches cannot block them.
	r.attaches, r.detaches, r.volumeFinalizers = newQueue("attach", r.attach), newQueue("detach", r.detach), newQueue("release", r.removeVolumeFinalizer)
	inv.Attachments.Watch(ctx, r.attachmentChanged)
	inv.Volumes.Watch(ctx, r.volumeChanged)
	inv.CSINodes.Watch(ctx, r.nodeChanged)

	var all sync.WaitGroup
	for _, run := range []func(context.Context){r.takeover.load, r.attaches.Run, r.detaches.Run, r.volumeFinalizers.Run, r.watchTaints, a.drift.run} {
		all.Go(func() { run(ctx) })
	}
	all.Wait()
}

// reconciler is the state of one call of Run.
type reconciler struct {
	Config
	takeover           *takeover
	attaches, detaches *queue.Queue[string] // of VolumeAttachments
	volumeFinalizers   *queue.Queue[string] // of PersistentVolumes whose finalizer may go
	attachmentLocks    keyed.Mutex[string]
	volumeLocks        keyed.Mutex[string]

	mu      sync.Mutex
	cancels map[string]context.CancelFunc // of the attaches under way
}

func (r *reconciler) attachmentChanged(before, after *inventory.Attachment) {
	if after != nil {
		// Our own writes of a finalizer or an error must not count, or they would defeat the backoff.
		if before == nil || before.Deleting != after.Deleting || before.Attached != after.Attached {
			r.enqueue(after)
		}
		return
	}
	if !before.Ours {
		return
	}
	r.cancelAttach(before.Name)
	r.takeover.forget(before.UID)
	// The volume and a slot on the node are free now, which is what a failed attach may be waiting for.
	r.enqueueAll(r.Inventory.AttachmentsOf(before.VolumeName))
	r.enqueueAll(r.Inventory.AttachmentsOn(before.Node))
	if v := r.Inventory.Volumes.Get("", before.VolumeName); v != nil && finalizerMayGo(*v) {
		r.volumeFinalizers.Add(v.Name)
	}
}

func (r *reconciler) volumeChanged(before, after *inventory.Volume) {
	if after == nil {
		return
	}
	if before == nil {
		r.enqueueAll(r.Inventory.AttachmentsOf(after.Name))
	}
	if finalizerMayGo(*after) {
		r.volumeFinalizers.Add(after.Name)
	}
}

func (r *reconciler) nodeChanged(before, after *inventory.CSINode) {
	if after != nil && after.Instance != "" && (before == nil || before.Instance != after.Instance) {
		r.enqueueAll(r.Inventory.AttachmentsOn(after.Name))
	}
}

// watchTaints retries a node's detaches when it is declared out of service, which lets Multi-AZ volumes leave without one.
// Nothing else waits for this cache, which need not be running.
func (r *reconciler) watchTaints(ctx context.Context) {
	r.Inventory.Optional.Nodes.Watch(ctx, func(before, after *inventory.Node) {
		if after == nil || len(after.OutOfService) == 0 || before != nil && len(before.OutOfService) >= len(after.OutOfService) {
			return
		}
		for a := range r.Inventory.AttachmentsOn(after.Name) {
			if a.Deleting {
				r.detaches.Add(a.Name)
			}
		}
	})
}

func (r *reconciler) enqueueAll(attachments iter.Seq[*inventory.Attachment]) {
	for a := range attachments {
		r.enqueue(a)
	}
}

func (r *reconciler) enqueue(a *inventory.Attachment) {
	switch {
	case !a.Ours:
	case a.Deleting:
		r.cancelAttach(a.Name)
		r.detaches.Add(a.Name)
	case !a.Attached:
		r.attaches.Add(a.Name)
	}
}

// cancellable returns a context that cancelAttach ends.
func (r *reconciler) cancellable(ctx context.Context, name string) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cancels[name] = cancel
	return ctx, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.cancels, name)
		cancel()
	}
}

func (r *reconciler) cancelAttach(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if cancel := r.cancels[name]; cancel != nil {
		cancel()
	}
}
