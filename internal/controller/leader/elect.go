// Package leader decides whether this replica may act: by election among the replicas, and by
// keeping out of the way of a controller that was installed in another namespace.
// It also finds out which work a former leader may have left in flight.
package leader

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/internal/keys"
)

// The Leases that Cleat itself takes, by their names under the default driver name. LeaseOf gives those of any install.
const (
	// AttacherLease is external-attacher's, so that it and the built-in attacher never act at once.
	AttacherLease = "external-attacher-leader-ebs-csi-aws-com"
	// ControllerLease is for all other loops, which also run when external-attacher holds the first.
	ControllerLease = "cleat-controller"
)

// LeaseOf returns an install's own name for AttacherLease or ControllerLease.
func LeaseOf(driver keys.Driver, lease string) string {
	if lease == AttacherLease {
		return driver.AttacherLease()
	}
	return driver.ControllerLease()
}

const (
	leaseDuration = 15 * time.Second
	renewDeadline = 10 * time.Second
	retryPeriod   = 2 * time.Second
	// fenceAfter is how long a leader may act after it sent its last successful renewal.
	// It is less than leaseDuration, so the leader stops before another may start.
	fenceAfter = retryPeriod + renewDeadline
)

// Work runs until its context ends, and can be started again.
type Work func(context.Context)

// Candidate is this replica.
type Candidate struct {
	Leases    coordination.LeasesGetter
	Namespace string
	// Identity must differ from that of every other process that runs at the same time.
	Identity string
	Log      *slog.Logger
}

// Lead runs work whenever this replica holds the Lease, until ctx ends. Losing the Lease ends the work,
// not the process: the sidecars have leaders of their own and still need it.
//
// The work's context carries a fence (see package handover) that fails once the Lease may be another's.
func (c Candidate) Lead(ctx context.Context, lease string, work Work) {
	quiesced := false
	for ctx.Err() == nil {
		quiesced = c.leadOnce(ctx, lease, work)
	}
	// The library's own release does not wait for the work to stop.
	if err := c.release(ctx, lease, quiesced); err != nil {
		c.Log.Warn("the next leader must wait for the Lease to expire", "lease", lease, "error", err)
	}
}

// leadOnce waits for the Lease, and runs work until the Lease is lost or ctx ends. It returns what work passed to SetQuiesced.
func (c Candidate) leadOnce(ctx context.Context, lease string, work Work) (quiesced bool) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	l := &leadership{LeaseInterface: c.Leases.Leases(c.Namespace), identity: c.Identity, stop: stop}
	elected, over := make(chan context.Context, 1), make(chan struct{})
	go leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta:  metav1.ObjectMeta{Namespace: c.Namespace, Name: lease},
			Client:     l,
			LockConfig: resourcelock.ResourceLockConfig{Identity: c.Identity},
		},
		LeaseDuration: leaseDuration,
		RenewDeadline: renewDeadline,
		RetryPeriod:   retryPeriod,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(leading context.Context) { elected <- leading },
			OnStoppedLeading: func() { close(over) },
		},
	})
	select {
	case leading := <-elected:
		work(handover.WithFence(context.WithValue(leading, leadershipKey{}, l), l.checkFence))
		<-over
	case <-over:
	}
	return l.quiesced.Load()
}

// release gives up the Lease, if this replica holds it.
func (c Candidate) release(ctx context.Context, name string, quiesced bool) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), retryPeriod)
	defer cancel()
	leases := c.Leases.Leases(c.Namespace)
	// A renewal that was cancelled can still reach the API server.
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		lease, err := leases.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("reading it: %w", err)
		}
		if ptr.Deref(lease.Spec.HolderIdentity, "") != c.Identity {
			return nil
		}
		lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = new(""), new(int32(1))
		if quiesced {
			metav1.SetMetaDataAnnotation(&lease.ObjectMeta, quiescedAnnotation, quiescedValue(lease))
		}
		_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		return err
	})
}
