package feature

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/sleep"
)

// checkEvery is how often a feature's caches are checked for errors, which sends no request.
const checkEvery = time.Second

// monitor tracks whether one feature has what it needs, and reports when it does not.
type monitor struct {
	caches      []inventory.Informer
	permissions permissionCheck
	denied      func() error
	log         *slog.Logger
	stopped     prometheus.Gauge

	mu      sync.Mutex
	ready   bool
	changed chan struct{} // closed and replaced when ready changes
}

func newMonitor(env Env, spec *Spec, stopped prometheus.Gauge) *monitor {
	log := env.Log.With("feature", spec.Name)
	return &monitor{
		caches: spec.Caches, denied: spec.Denied, log: log, stopped: stopped, changed: make(chan struct{}),
		permissions: permissionCheck{reviews: env.Inventory.API.AuthorizationV1().SelfSubjectAccessReviews(), needed: spec.Permissions, log: log},
	}
}

func (m *monitor) run(ctx context.Context) {
	for reported := false; ctx.Err() == nil; {
		missing := m.permissions.check(ctx)
		filling, err := checkCaches(m.caches)
		err = errors.Join(err, missing)
		m.setReady(err == nil && filling == nil)
		advice := "If it lacks a permission, turn it on with the chart's value: its flag alone grants none"
		if err == nil && m.denied != nil {
			err, advice = m.denied(), "It resumes by itself once AWS allows the call"
		}
		switch {
		case err != nil && !reported:
			reported = true
			m.stopped.Set(1)
			m.log.Error("this feature is stopped, and all others go on. "+advice, "error", err)
		case err == nil && filling == nil && reported:
			reported = false
			m.stopped.Set(0)
			m.log.Info("this feature has what it needs again")
		}
		_ = sleep.ForOrUntil(ctx, checkEvery, filling)
	}
}

// checkCaches returns the caches' errors. If one is not filled yet, it also returns a channel that is closed when it is.
func checkCaches(caches []inventory.Informer) (filling <-chan struct{}, err error) {
	for _, c := range caches {
		if !inventory.IsSynced(c) {
			filling = c.Synced()
		}
		err = errors.Join(err, c.Err())
	}
	return filling, err
}

func (m *monitor) setReady(ready bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if ready != m.ready {
		close(m.changed)
		m.ready, m.changed = ready, make(chan struct{})
	}
}

// whileReady runs loop whenever the feature is ready, until ctx ends.
func (m *monitor) whileReady(ctx context.Context, loop func(context.Context)) {
	for ctx.Err() == nil {
		m.mu.Lock()
		ready, changed := m.ready, m.changed
		m.mu.Unlock()

		loopCtx, stop := context.WithCancel(ctx)
		var running sync.WaitGroup
		if ready {
			running.Go(func() { loop(loopCtx) })
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
		stop()
		running.Wait()
	}
}
