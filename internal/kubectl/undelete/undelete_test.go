package undelete

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/cleat/cleat/internal/kubectl/apitest"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	pvs    = "persistentvolumes/"
	pvcs   = "persistentvolumeclaims/"
	policy = "spec.persistentVolumeReclaimPolicy"
)

var bothClaims = []string{"data", "wal"}

// world has the pod db, with the claims data and wal. Its controllers bind, release, provision and delete as Kubernetes does.
type world struct {
	*apitest.API
	t *testing.T
	// held keeps released volumes. remakes is a StatefulSet, which always wins the race for a claim's name.
	held, remakes bool
	// destroyed are the handles that the provisioner has deleted, and started the volumes with which the pod has run.
	destroyed, started []string
	made               int
}

func newWorld(t *testing.T) *world {
	w := &world{API: apitest.New(t), t: t, held: true}
	w.Put("namespaces/shop", "")
	for _, name := range bothClaims {
		w.volume("old-"+name, name, w.Put(pvcs+name, "metadata: {labels: {team: shop}, annotations: {note: mine}}, spec: {volumeName: old-%s}", name))
		w.Put(pvs+"old-"+name, "spec: {volumeAttributesClassName: quick}")
	}
	w.createPod()
	w.Controllers = func() {
		w.syncClaims()
		w.syncPod()
		w.syncVolumes()
	}
	w.settle()
	return w
}

func (w *world) settle() {
	for range 5 {
		w.Controllers()
	}
	w.started = nil
}

func (w *world) volume(name, claim string, owner apitest.Object) {
	w.Put(pvs+name, `metadata: {annotations: {pv.kubernetes.io/provisioned-by: ebs.csi.aws.com}}, spec: {csi: {volumeHandle: %s}, storageClassName: fast,
		capacity: {storage: 5Gi}, persistentVolumeReclaimPolicy: Delete, claimRef: {namespace: shop, name: %s, uid: %s}}`, name, claim, owner.GetUID())
}

func (w *world) createPod() {
	w.Put("pods/db", "spec: {volumes: [{persistentVolumeClaim: {claimName: data}}, {persistentVolumeClaim: {claimName: wal}}]}")
}

func (w *world) syncPod() {
	pod := w.Get("pods/db")
	var volumes []string
	for _, name := range bothClaims {
		if claim := w.Get(pvcs + name); w.remakes && !claim.Exists() && pod.Text("spec.nodeName") == "" {
			w.Put(pvcs+name, "spec: {storageClassName: fast}")
		} else if claim.Text("status.phase") == "Bound" && !claim.Deleting() {
			volumes = append(volumes, claim.Text("spec.volumeName"))
		}
	}
	switch {
	case !pod.Exists() && w.remakes:
		w.createPod()
	case pod.Exists() && pod.Text("spec.nodeName") == "" && len(volumes) == 2:
		w.Put("pods/db", "spec: {nodeName: a}")
		w.started = append(w.started, strings.Join(volumes, "+"))
	}
}

func (w *world) syncClaims() {
	for _, claim := range w.All("persistentvolumeclaims") {
		name, volume := claim.GetName(), claim.Text("spec.volumeName")
		if claim.Deleting() {
			if w.Get("pods/db").Text("spec.nodeName") == "" {
				w.Put(pvcs+name, "metadata: {finalizers: null}")
			}
			continue
		}
		w.Put(pvcs+name, "metadata: {finalizers: [kubernetes.io/pvc-protection]}")
		// The reserved volume does not match, since it has an attributes class.
		if volume == "" && time.Since(claim.GetCreationTimestamp().Time) > 5*time.Second {
			w.made++
			volume = fmt.Sprint("new-", name, w.made)
			w.volume(volume, name, claim)
		}
		if pv := w.Get(pvs + volume); pv.Exists() && slices.Contains([]string{"", string(claim.GetUID())}, pv.Text("spec.claimRef.uid")) {
			w.Put(pvs+volume, "spec: {claimRef: {uid: %s}}, status: {phase: Bound}", claim.GetUID())
			w.Put(pvcs+name, "spec: {volumeName: %s}, status: {phase: Bound}", volume)
		}
	}
}

func (w *world) syncVolumes() {
	for _, pv := range w.All("persistentvolumes") {
		key, uid := pvs+pv.GetName(), pv.Text("spec.claimRef.uid")
		switch {
		case uid == "":
			w.Put(key, "status: {phase: Available}")
		case uid == w.Get(pvcs+pv.Text("spec.claimRef.name")).Text("metadata.uid"):
		case pv.Text(policy) == "Retain":
			w.Put(key, "metadata: {finalizers: null}, status: {phase: Released}")
		case w.held:
			w.Put(key, "metadata: {annotations: {ebs.csi.aws.com/held-until: '2000-01-08T00:00:00Z'}}, status: {phase: Released}")
		default:
			w.destroyed = append(w.destroyed, pv.Text("spec.csi.volumeHandle"))
			w.Put(key, "metadata: {finalizers: null}")
			w.Delete(key)
		}
	}
}

func (w *world) deleteClaims() {
	for _, name := range bothClaims {
		w.Delete(pvcs + name)
	}
}

func (w *world) deleteAll() {
	w.deleteClaims()
	w.Delete("pods/db")
	w.settle()
	time.Sleep(time.Minute)
	w.settle()
}

func (w *world) request(targets ...string) Request {
	r := Request{Scope: w.Scope(), Timeout: time.Minute}
	for _, target := range targets {
		kind, name, _ := strings.Cut(target, "/")
		r.Targets = append(r.Targets, workload.Ref{Kind: workload.Kind(kind), Name: name})
	}
	return r
}

func (w *world) undelete(ctx context.Context, targets ...string) error {
	p, err := w.request(targets...).Plan(ctx)
	if err != nil {
		return err
	}
	return p.Apply(ctx)
}

func TestUndeleteSurvivesKills(t *testing.T) {
	protectVolumes := func(w *world) {
		for _, name := range bothClaims {
			w.Put(pvs+"old-"+name, "metadata: {finalizers: [provisioner]}")
			w.Delete(pvs + "old-" + name)
		}
	}
	for name, c := range map[string]struct {
		happen func(*world)
		// suffix is that of the volumes' names in the end.
		suffix  string
		podRuns bool
	}{
		"held":                                          {happen: (*world).deleteAll},
		"with no namespace":                             {happen: func(w *world) { w.deleteAll(); w.Delete("namespaces/shop") }},
		"under a running pod, with no hold":             {happen: func(w *world) { w.held, w.remakes = false, true; w.deleteClaims() }, podRuns: true},
		"made again by its set":                         {happen: func(w *world) { w.remakes = true; w.deleteAll() }},
		"made again, and still pending":                 {happen: func(w *world) { w.remakes = true; w.deleteClaims(); w.Delete("pods/db"); w.settle() }},
		"with its volume's object":                      {happen: func(w *world) { protectVolumes(w); w.deleteAll() }, suffix: "-undeleted"},
		"with its volume's object, under a running pod": {happen: func(w *world) { w.held, w.remakes = false, true; protectVolumes(w); w.deleteClaims() }, suffix: "-undeleted"},
	} {
		t.Run(name, func(t *testing.T) {
			apitest.KillAtEachWrite(t, func(t *testing.T) apitest.Scenario {
				w := newWorld(t)
				pod := w.Get("pods/db").Text("metadata.uid")
				c.happen(w)
				return apitest.Scenario{API: w.API, Run: func(ctx context.Context) error { return w.undelete(ctx, "pvc/data", "pvc/wal") }, Finished: func() {
					w.held = false
					w.settle()
					for _, name := range bothClaims {
						w.Want(pvcs+name, "spec.volumeName", "old-"+name+c.suffix, "status.phase", "Bound", "metadata.deletionTimestamp", "",
							"spec.storageClassName", "fast", "spec.volumeAttributesClassName", "quick")
						w.Want(pvs+"old-"+name+c.suffix, policy, "Delete", "spec.csi.volumeHandle", "old-"+name)
						if _, marked := w.Get(pvs + "old-" + name + c.suffix).GetAnnotations()[markAnnotation]; marked {
							t.Errorf("the volume of %s is still marked", name)
						}
					}
					if len(w.destroyed) > 0 || !w.Get("namespaces/shop").Exists() {
						t.Errorf("the namespace is gone, or the volumes %q were destroyed; the writes were %q", w.destroyed, w.Writes)
					}
					if c.podRuns {
						w.Want("pods/db", "metadata.uid", pod)
						w.Want(pvcs+"wal", "metadata.labels.team", "shop", "metadata.annotations.note", "mine")
					}
				}}
			})
		})
	}
}

func TestUndelete(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *world){
		"the pod restarts once, with both volumes": func(t *testing.T, w *world) {
			w.remakes = true
			w.deleteAll()
			p, err := w.request("pvc/data", "pvc/wal").Plan(t.Context())
			if w.Must(err); !p.Replaces() || !slices.Equal(p.DeletePods, []string{"db"}) || len(w.Writes) > 0 {
				t.Fatalf("the plan is %+v, and wrote %q", p, w.Writes)
			}
			if w.Must(p.Apply(t.Context())); !slices.Equal(w.started, []string{"old-data+old-wal"}) {
				t.Errorf("the pod started with %q", w.started)
			}
			w.Want(pvs+"new-data1", policy, "Retain", "metadata.annotations", `map[ebs.csi.aws.com/undelete:{"version":1,"replacedBy":"old-data"} pv.kubernetes.io/provisioned-by:ebs.csi.aws.com]`)
		},
		"the stored mark": func(t *testing.T, w *world) {
			w.Put(pvcs+"data", "metadata: {finalizers: [example.com/other], deletionTimestamp: '2000-01-01T00:00:00Z'}")
			if err := w.undelete(t.Context(), "pvc/data"); !errors.Is(err, workload.ErrUnderWay) || !strings.Contains(err.Error(), "example.com/other") {
				t.Errorf("with another's finalizer, the error is %v", err)
			}
			if got := w.Get(pvs + "old-data").GetAnnotations()["ebs.csi.aws.com/undelete"]; got != `{"version":1,"reclaimPolicy":"Delete","labels":{"team":"shop"},"annotations":{"note":"mine"}}` {
				t.Errorf("the mark is %s", got)
			}
		},
		"a retained volume stays so": func(t *testing.T, w *world) {
			w.Put(pvs+"old-data", "spec: {persistentVolumeReclaimPolicy: Retain}")
			w.deleteAll()
			w.Must(w.undelete(t.Context(), "pvc/data"))
			w.Want(pvs+"old-data", policy, "Retain", "status.phase", "Bound")
		},
		"the provisioner's deletion was under way": func(t *testing.T, w *world) {
			w.remakes = true
			w.deleteAll()
			began := time.Now()
			w.Put(pvs+"old-data", "metadata: {annotations: {ebs.csi.aws.com/held-until: null}}")
			w.Controllers = func() {
				if time.Since(began) > 3*time.Second {
					w.Delete(pvs + "old-data")
				}
			}
			if err := w.undelete(t.Context(), "pvc/data"); err == nil || !strings.Contains(err.Error(), "too late") || len(w.Writes) != 1 {
				t.Errorf("got %v, with the writes %q", err, w.Writes)
			}
		},
		"a claim that appears after the plan is not replaced unasked": func(t *testing.T, w *world) {
			w.deleteAll()
			p, err := w.request("pvc/data").Plan(t.Context())
			w.Must(err)
			w.volume("other", "data", w.Put(pvcs+"data", "spec: {volumeName: other}"))
			if err := p.Apply(t.Context()); err == nil || !strings.Contains(err.Error(), "run this again") {
				t.Errorf("got %v", err)
			}
			w.Want(pvcs+"data", "spec.volumeName", "other", "metadata.deletionTimestamp", "")
		},
		"a running pod keeps its claim if no new one may be made": func(t *testing.T, w *world) {
			w.deleteClaims()
			w.Admit = func(request string, _ apitest.Object) error {
				if request == "create "+pvcs+"data" {
					return apierrors.NewForbidden(schema.GroupResource{}, "data", errors.New("no"))
				}
				return nil
			}
			if err := w.undelete(t.Context(), "pvc/data"); !apierrors.IsForbidden(err) || !w.Get(pvcs+"data").Exists() {
				t.Errorf("got %v, with the writes %q", err, w.Writes)
			}
		},
		"a claim deleted twice": func(t *testing.T, w *world) {
			w.remakes = true
			w.deleteAll()
			w.remakes = false
			w.deleteAll()
			w.WantRefusal(w.undelete(t.Context(), "pvc/data"), "pv/new-data1 (made 60s ago, Released), pv/old-data")
			w.Must(w.undelete(t.Context(), "pv/old-data"))
			w.Want(pvcs+"data", "spec.volumeName", "old-data")
		},
		"a restart would destroy the pod's other claim": func(t *testing.T, w *world) {
			w.remakes = true
			w.deleteAll()
			w.Delete(pvcs + "wal")
			w.WantRefusal(w.undelete(t.Context(), "pvc/data"), "name pvc/wal too")
		},
		"the pod's other claim is doomed too": func(t *testing.T, w *world) {
			w.deleteClaims()
			p, err := w.request("pvc/data").Plan(t.Context())
			if w.Must(err); len(p.Notes) != 1 || !strings.Contains(p.Notes[0], "undelete pvc/wal as well") {
				t.Errorf("the notes are %q", p.Notes)
			}
		},
		"nothing is left": func(t *testing.T, w *world) {
			w.held = false
			w.deleteAll()
			w.WantRefusal(w.undelete(t.Context(), "pvc/data"), "no PersistentVolume is left")
		},
		"another namespace's volume": func(t *testing.T, w *world) {
			w.Put(pvs+"theirs", "spec: {claimRef: {namespace: bank, name: ledger}}")
			w.WantRefusal(w.undelete(t.Context(), "pv/theirs"), "pass -n bank")
		},
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, newWorld(t)) }) })
	}
}
