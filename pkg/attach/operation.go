package attach

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// maxMessage is the longest error, in bytes, that the API server accepts in a VolumeAttachment's status.
const maxMessage = 1024

// direction is what differs between attaching and detaching.
type direction struct {
	needed       func(inventory.Attachment) bool
	failedReason string // the Event's reason, if the error names none
	setError     func(*storagev1.VolumeAttachmentStatus, storagev1.VolumeError)
}

var (
	attaching = direction{
		needed:       func(a inventory.Attachment) bool { return a.Ours && !a.Deleting && !a.Attached },
		failedReason: "AttachFailed",
		setError:     func(s *storagev1.VolumeAttachmentStatus, e storagev1.VolumeError) { s.AttachError = &e },
	}
	detaching = direction{
		needed:       func(a inventory.Attachment) bool { return a.Deleting && a.HasFinalizer },
		failedReason: "DetachFailed",
		setError: func(s *storagev1.VolumeAttachmentStatus, e storagev1.VolumeError) {
			e.ErrorCode = nil
			s.DetachError = &e
		},
	}
)

// operation is one try at attaching or detaching.
type operation struct {
	direction
	reconciler *reconciler
	va         *storagev1.VolumeAttachment // the newest that is known
}

func (op *operation) summary() inventory.Attachment {
	return op.reconciler.Inventory.AttachmentOf(op.va)
}

// sync reads the VolumeAttachment from the API server, runs work if it is needed, and reports a failure on the object.
func (r *reconciler) sync(ctx context.Context, name string, d direction, work func(context.Context, *operation) error) error {
	unlock, err := r.attachmentLocks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	// Others write to a new PersistentVolume too, and a pod should not wait out a backoff for that.
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		va, err := kube.Get(ctx, r.Inventory.Client.Attachments, name)
		if err != nil || !d.needed(r.Inventory.AttachmentOf(va)) {
			return kube.IgnoreNotFound(err)
		}
		op := &operation{direction: d, reconciler: r, va: va}
		err = kube.IgnoreNotFound(work(ctx, op))
		if err != nil && handover.CheckFence(ctx) == nil && ctx.Err() == nil && !apierrors.IsConflict(err) {
			op.reportError(ctx, err)
		}
		return err
	})
}

// call makes a CSI call for the instance, and records its warnings as Events. They stay out of the status,
// because Kubernetes takes any error there for a failure and backs off for up to two minutes.
func (op *operation) call(ctx context.Context, instance volume.InstanceID, rpc func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	va, a := op.va, op.summary()
	ctx = handover.WithUntouchedAt(ctx, op.reconciler.takeover.untouchedAt(ctx, a, instance))
	return rpc(volume.WithListener(ctx, func(n volume.Notice) {
		op.reconciler.Events.Event(va, corev1.EventTypeWarning, string(n.Reason), n.Message)
		for _, pod := range op.reconciler.podsWaitingFor(a) {
			op.reconciler.Events.Eventf(pod, corev1.EventTypeWarning, string(n.Reason), "Volume %q: %s", a.VolumeName, n.Message)
		}
	}))
}

// podsWaitingFor returns the pods that need the attachment's volume on its node.
func (r *reconciler) podsWaitingFor(a inventory.Attachment) (pods []*corev1.Pod) {
	v := r.Inventory.Volumes.Get("", a.VolumeName)
	if v == nil {
		return nil
	}
	for pod := range r.Inventory.PodsUsing(v.Claim) {
		if pod.Node == a.Node && !pod.Finished && !pod.Deleting {
			pods = append(pods, &corev1.Pod{ObjectMeta: pod.ObjectMeta()})
		}
	}
	return pods
}

// reportError records an Event, and sets the status error, which Kubernetes repeats in an Event on the pod.
func (op *operation) reportError(ctx context.Context, err error) {
	s, fromRPC := status.FromError(err)
	failure := storagev1.VolumeError{Message: s.Message()}
	if fromRPC {
		failure.ErrorCode = new(int32(s.Code()))
	}
	reason := cmp.Or(string(volume.ReasonOf(err)), op.failedReason)
	op.reconciler.Events.Event(op.va, corev1.EventTypeWarning, reason, failure.Message)
	failure.Time = metav1.Now()
	failure.Message = strings.ToValidUTF8(failure.Message[:min(len(failure.Message), maxMessage)], "")
	err = op.setStatus(ctx, func(s *storagev1.VolumeAttachmentStatus) { op.setError(s, failure) })
	if err != nil && ctx.Err() == nil {
		op.reconciler.Log.Warn("an error could not be written to the status", "attachment", op.va.Name, "message", failure.Message, "error", err)
	}
}

// setStatus writes only over a version that it has read. So a leader that was paused just before the
// write cannot overwrite its successor's status: it gets a conflict, and its next try fails at the fence.
func (op *operation) setStatus(ctx context.Context, change func(*storagev1.VolumeAttachmentStatus)) error {
	client, outdated := op.reconciler.Inventory.Client.Attachments, false
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if outdated {
			va, err := kube.Get(ctx, client, op.va.Name)
			if err != nil || va.UID != op.va.UID {
				return err
			}
			op.va = va
		}
		outdated = true
		va, err := kube.Patch(ctx, client, op.va, func(va *storagev1.VolumeAttachment) { change(&va.Status) }, "status")
		if err == nil {
			op.va = va
		}
		return err
	})
	if kube.IgnoreNotFound(err) != nil {
		return fmt.Errorf("writing the status of the VolumeAttachment: %w", err)
	}
	return nil
}
