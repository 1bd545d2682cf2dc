package deletionhold

import (
	"context"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kube/queue"
)

const (
	reasonInvalid = "InvalidDeletionHold"
	// clockSlack allows for the clock of the replica that the provisioner calls.
	clockSlack = time.Second
)

// The values of the metric's label.
const (
	stateHeld       = "held"
	stateUnreadable = "unreadable"
)

// annotator keeps hold.CopyAnnotation and hold.UntilAnnotation up to date. Only the leader runs it.
type annotator struct {
	holds
	gauge *prometheus.GaugeVec

	// These are new for each run. The queue has one worker, so that 10,000 copies leave room for other requests, and states needs no lock.
	work   *queue.Queue[string]
	states map[string]string
}

func newAnnotator(h holds) *annotator {
	return &annotator{holds: h, gauge: promauto.With(h.Metrics).NewGaugeVec(prometheus.GaugeOpts{
		Name: "cleat_held_volumes", Help: "Volumes of deleted claims that are kept until their hold ends (held), or until it can be read (unreadable).",
	}, []string{"state"})}
}

func (a *annotator) run(ctx context.Context) {
	work := queue.New(queue.Config{Name: hold.Flag, Workers: 1, MaxRetry: time.Minute, Log: a.Log, Metrics: a.Metrics}, a.reconcile)
	a.work, a.states = work, map[string]string{}
	a.gauge.WithLabelValues(stateHeld)
	a.gauge.WithLabelValues(stateUnreadable)
	defer a.gauge.Reset()

	enqueue := func(v *inventory.Volume) {
		if v.Reclaimable != nil || v.ShowsHold || a.classHold(v) != v.ClassHold {
			work.Add(v.Name)
		}
	}
	a.Inventory.Volumes.Watch(ctx, func(before, after *inventory.Volume) {
		if before != nil && before.Reclaimable != nil {
			work.Add(before.Name)
		} else if after != nil {
			enqueue(after)
		}
	})
	a.Inventory.Optional.StorageClasses.Watch(ctx, func(before, after *inventory.MetadataOnly) {
		for v := range a.Inventory.Volumes.All() {
			if before != nil && v.Class == before.Name || after != nil && v.Class == after.Name {
				enqueue(v)
			}
		}
		if after != nil {
			a.warnIfInvalid(after.Name)
		}
	})
	work.Run(ctx)
}

// warnIfInvalid tells of a mistyped hold before any deletion waits for it.
func (a *annotator) warnIfInvalid(name string) {
	if class := a.cachedClass(name); class != nil {
		if _, err := hold.Of(&corev1.PersistentVolume{}, class, 0); err != nil {
			a.Events.Eventf(class, corev1.EventTypeWarning, reasonInvalid, "%v. Until then, none of the class's volumes is deleted", err)
		}
	}
}

func (a *annotator) classHold(v *inventory.Volume) string {
	if class := a.cachedClass(v.Class); class != nil {
		return hold.Copy(v.ClassHold, class, v.Reclaimable != nil)
	}
	return v.ClassHold
}

func (a *annotator) reconcile(ctx context.Context, name string) error {
	v := a.Inventory.Volumes.Get("", name)
	if v == nil {
		a.count(name, "")
		return nil
	}
	var verdict verdict
	var shown, state, until string
	if v.Reclaimable != nil {
		verdict, shown = a.verdictOn(v.Reclaimable, a.cachedClass(v.Class)), v.Reclaimable.Annotations[hold.UntilAnnotation]
	}
	switch {
	case verdict.unreadable != nil:
		state, until = stateUnreadable, hold.UnknownEnd
	case verdict.kept:
		state, until = stateHeld, verdict.Until.Format(time.RFC3339)
		a.work.AddAfter(name, time.Until(verdict.Until)+clockSlack)
	}
	a.count(name, state)
	classHold := a.classHold(v)
	if classHold == v.ClassHold && until == shown && v.ShowsHold == verdict.kept {
		return nil
	}
	pv, err := a.annotate(ctx, v, map[string]string{hold.CopyAnnotation: classHold, hold.UntilAnnotation: until})
	if pv != nil && verdict.kept && until != shown {
		eventType := corev1.EventTypeNormal
		if verdict.unreadable != nil {
			eventType = corev1.EventTypeWarning
		}
		a.Events.Event(pv, eventType, hold.Reason, verdict.message(pv))
	}
	return err
}

// annotate sets the annotations, and removes those that are empty. It returns nil if the cache is behind, whose next event brings the volume back.
func (a *annotator) annotate(ctx context.Context, v *inventory.Volume, annotations map[string]string) (*corev1.PersistentVolume, error) {
	// This client's rate limit is not the attacher's.
	client := a.Inventory.API.CoreV1().PersistentVolumes()
	pv, err := kube.Find(ctx, client, v.Name)
	if pv == nil || pv.ResourceVersion != v.ResourceVersion {
		return nil, err
	}
	pv, err = kube.Patch(ctx, client, pv, func(pv *corev1.PersistentVolume) {
		for key, value := range annotations {
			if value == "" {
				delete(pv.Annotations, key)
			} else {
				metav1.SetMetaDataAnnotation(&pv.ObjectMeta, key, value)
			}
		}
	})
	if err != nil {
		return nil, kube.IgnoreNotFound(fmt.Errorf("noting the hold on the PersistentVolume %s: %w", v.Name, err))
	}
	return pv, nil
}

func (a *annotator) count(name, state string) {
	if was, ok := a.states[name]; ok {
		a.gauge.WithLabelValues(was).Dec()
		delete(a.states, name)
	}
	if state != "" {
		a.gauge.WithLabelValues(state).Inc()
		a.states[name] = state
	}
}
