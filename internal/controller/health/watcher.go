package health

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// Calls are a minute apart divided by this, or the interval divided by it if that is shorter.
	callsPerInterval = 4
	// deniedPause is how long after a refusal the next try comes.
	deniedPause = 5 * time.Minute
	// eventsPerCall keeps the trouble of a whole zone from overflowing the recorder's queue, which all features share.
	eventsPerCall = 200
)

// watcher makes the leader's rounds, and reports what they find.
type watcher struct {
	env      feature.Env
	checker  *checker
	interval time.Duration

	leading atomic.Bool
	denied  atomic.Pointer[error]
}

func newWatcher(env feature.Env, c *checker, interval time.Duration) *watcher {
	w := &watcher{env: env, checker: c, interval: interval}
	if env.Metrics != nil {
		env.Metrics.MustRegister(collector{w})
	}
	return w
}

func (w *watcher) denial() error {
	if err := w.denied.Load(); err != nil {
		return *err
	}
	return nil
}

func (w *watcher) run(ctx context.Context) {
	w.leading.Store(true)
	defer func() {
		w.leading.Store(false)
		w.checker.watched.Store(false)
		w.denied.Store(nil)
		w.checker.keepOnly(nil) // the next leader reports from here on
	}()
	// The first call waits too: the last leader may just have made one.
	gap := min(w.interval, time.Minute) / callsPerInterval
	turn := func(ctx context.Context) error {
		w.recordEvents(ctx)
		return sleep.For(ctx, gap)
	}
	for {
		next := time.Now().Add(w.interval)
		err := w.checker.round(ctx, turn)
		switch {
		case ctx.Err() != nil:
			return
		case volume.KindOf(err) == volume.Denied:
			w.denied.Store(&err)
			w.checker.watched.Store(false)
			next = time.Now().Add(max(w.interval, deniedPause))
		case err != nil:
			w.env.Log.Warn("some volumes' health could not be read; the next round tries again", "error", err)
		default:
			w.denied.Store(nil)
			w.checker.watched.Store(true)
		}
		for w.recordEvents(ctx); time.Now().Before(next); w.recordEvents(ctx) {
			if sleep.For(ctx, min(gap, time.Until(next))) != nil {
				return
			}
		}
	}
}

func (w *watcher) recordEvents(ctx context.Context) {
	ended, lasting := w.checker.takeDue(eventsPerCall, kube.RepeatEventAfter)
	for _, c := range ended {
		reason := kinds[c.rank].reason
		w.env.Log.Info("a volume has recovered", "volume", c.id, "reason", reason)
		w.recordEvent(ctx, c.id, corev1.EventTypeNormal, volume.Notice{
			Reason: usage.Recovered, Message: fmt.Sprintf("%s has ended for %s, after %s", reason, c.id, c.passing.Sub(c.since).Round(time.Second)),
		})
	}
	for _, c := range lasting {
		w.env.Log.Warn("a volume is unhealthy", "volume", c.id, "reason", kinds[c.rank].reason)
		w.recordEvent(ctx, c.id, corev1.EventTypeWarning, c.describe().Notice)
	}
}

func (w *watcher) recordEvent(ctx context.Context, id volume.ID, eventType string, n volume.Notice) {
	objects, _ := w.env.Inventory.InvolvedObjects(ctx, volume.Subject{Volume: id}) // fails only if the PersistentVolume has gone
	for _, object := range objects {
		w.env.Events.Event(object, eventType, string(n.Reason), n.Message)
	}
}
