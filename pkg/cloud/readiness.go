package cloud

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/volume"
)

// Readiness is whether an authenticated EC2 call has ever succeeded. A later outage does not take that back.
type Readiness struct {
	cloud *Cloud
	err   atomic.Pointer[error]
}

// NewReadiness returns a Readiness that is not ready until Run has made it so.
func (c *Cloud) NewReadiness() *Readiness {
	r := &Readiness{cloud: c}
	r.err.Store(new(volume.Unavailable.Errorf("no EC2 call has succeeded yet")))
	return r
}

// Err says why no call has succeeded, or nil.
func (r *Readiness) Err() error { return *r.err.Load() }

// Run calls EC2 until a call succeeds.
func (r *Readiness) Run(ctx context.Context) error {
	for pause := 500 * time.Millisecond; ; pause = min(2*pause, 5*time.Second) {
		_, err := r.cloud.fetchVolumes(ctx, []volume.ID{"vol-00000000000000000"})
		if ctx.Err() != nil {
			return ctx.Err()
		}
		r.err.Store(&err)
		if err == nil {
			r.cloud.log.Info("EC2 answered; ready")
			return nil
		}
		r.cloud.log.Error("not ready", "error", err)
		if err := sleep.For(ctx, pause); err != nil {
			return err
		}
	}
}
