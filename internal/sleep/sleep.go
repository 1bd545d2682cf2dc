// Package sleep waits in ways that a context can end.
package sleep

import (
	"context"
	"time"
)

// For sleeps for d. It returns the context's error if that ends first.
func For(ctx context.Context, d time.Duration) error { return ForOrUntil(ctx, d, nil) }

// ForOrUntil is For, cut short by a signal.
func ForOrUntil(ctx context.Context, d time.Duration, signal <-chan struct{}) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-signal:
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}
