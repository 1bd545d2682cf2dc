package resize

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/apitest"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	set       = "statefulsets/db"
	pvcs      = "persistentvolumeclaims/"
	size      = "spec.resources.requests.storage"
	retention = "spec.persistentVolumeClaimRetentionPolicy.whenDeleted"
)

// world has the set db, which owns its pod and its claims. Its controller lags two seconds behind the API, and the garbage collector does not.
type world struct {
	*apitest.API
	// seen is the set in the controller's cache.
	seen   apitest.Object
	seenAt time.Time
	stuck  bool
}

func newWorld(t *testing.T) *world {
	w := &world{API: apitest.New(t)}
	w.Put(set, `kind: StatefulSet, apiVersion: apps/v1, metadata: {annotations: {note: mine}}, spec: {replicas: 1, fromTheFuture: kept, persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete},
		template: {metadata: {labels: {app: db}}}, volumeClaimTemplates: [
		{metadata: {name: data}, spec: {resources: {requests: {storage: 10Gi}}}}, {metadata: {name: wal}, spec: {resources: {requests: {storage: 10Gi}}}}]}`)
	w.Put("pods/db-0", "spec: {nodeName: a, volumes: [{persistentVolumeClaim: {claimName: data-db-0}}]}")
	w.Put("volumeattributesclasses/quick", "driverName: ebs.csi.aws.com")
	for _, name := range []string{"data-db-0", "data-db-1", "wal-db-0", "data-db-1-0"} {
		w.claim(name, "10Gi")
	}
	w.Controllers = func() {
		w.collectGarbage()
		w.syncSet()
		w.resizeClaims()
	}
	w.Controllers()
	return w
}

func (w *world) claim(name, size string) {
	w.Put(pvcs+name, "spec: {resources: {requests: {storage: %s}}}, status: {phase: Bound, capacity: {storage: %[1]s}}", size)
}

var dependents = []string{"pods/db-0", pvcs + "data-db-0", pvcs + "wal-db-0"}

func (w *world) collectGarbage() {
	live := w.Get(set)
	for _, key := range dependents {
		if o := w.Get(key); !o.Exists() || len(o.GetOwnerReferences()) == 0 {
			continue
		} else if live.Deleting() {
			w.Put(key, "metadata: {ownerReferences: null}")
		} else if string(o.GetOwnerReferences()[0].UID) != live.Text("metadata.uid") {
			w.Delete(key)
		}
	}
	if live.Deleting() {
		w.Put(set, "metadata: {finalizers: null}")
	}
}

func (w *world) syncSet() {
	if time.Since(w.seenAt) > 2*time.Second {
		if w.seen, w.seenAt = w.Get(set), time.Now(); w.seen.Exists() {
			w.Put(set, "status: {observedGeneration: %d}", w.seen.GetGeneration())
		}
	}
	for _, key := range dependents {
		// It asks the API server before it adopts a pod, but not before it takes a claim.
		isPod := key == "pods/db-0"
		switch {
		case !w.seen.Exists() || !w.Get(key).Exists() || isPod && w.Get(set).Text("metadata.uid") != w.seen.Text("metadata.uid"):
		case isPod || w.seen.Text(retention) == "Delete":
			w.Put(key, "metadata: {ownerReferences: [{uid: %s}]}", w.seen.GetUID())
		default:
			w.Put(key, "metadata: {ownerReferences: null}")
		}
	}
}

func (w *world) resizeClaims() {
	for _, claim := range w.All("persistentvolumeclaims") {
		key, wanted := pvcs+claim.GetName(), claim.Text(size)
		if w.stuck || claim.Text("status.phase") != "Bound" {
			continue
		}
		w.Put(key, "status: {allocatedResources: {storage: %s}, currentVolumeAttributesClassName: %q}", wanted, claim.Text("spec.volumeAttributesClassName"))
		switch {
		case wanted == "60Ti":
			w.Put(key, "status: {allocatedResourceStatuses: {storage: ControllerResizeInfeasible}, conditions: [{type: ControllerResizeError, message: too large}]}")
		case claim.GetName() == "data-db-0":
			w.Put(key, "status: {allocatedResourceStatuses: null, capacity: {storage: %s}}", wanted)
		default:
			w.Put(key, "status: {allocatedResourceStatuses: {storage: NodeResizePending}}")
		}
	}
}

func (w *world) request(size string) Request {
	return Request{Scope: w.Scope(), AWS: account.Options{Mode: account.Off}, Set: "db", Template: "data", Settings: Settings{Size: resource.MustParse(size)}, Wait: true, Timeout: time.Minute}
}

func run(ctx context.Context, r Request) error {
	p, err := r.Plan(ctx)
	if err != nil {
		return err
	}
	return p.Apply(ctx)
}

func (w *world) wantTemplate(data string) {
	w.Want(set, "spec.volumeClaimTemplates", fmt.Sprintf("[map[metadata:map[name:data] spec:map[resources:map[requests:map[storage:%s]] "+
		"map[metadata:map[name:wal] spec:map[resources:map[requests:map[storage:10Gi]]]]]", data))
}

func TestResizeSurvivesKills(t *testing.T) {
	apitest.KillAtEachWrite(t, func(t *testing.T) apitest.Scenario {
		w := newWorld(t)
		r := w.request("20Gi")
		r.AttributesClass = "quick"
		return apitest.Scenario{
			API: w.API,
			Run: func(ctx context.Context) error { return run(ctx, r) },
			Stopped: func(interrupted bool) {
				if interrupted {
					w.Want(set, retention, "Delete")
				}
			},
			Finished: func() {
				time.Sleep(time.Minute)
				w.Controllers()
				w.Controllers()
				w.wantTemplate("20Gi]] volumeAttributesClassName:quick")
				w.Want(set, retention, "Delete", "spec.fromTheFuture", "kept", "metadata.annotations.note", "mine", "metadata.deletionTimestamp", "")
				w.Want("pods/db-0", "spec.nodeName", "a")
				w.Want("configmaps/cleat-resize-db", "metadata.name", "")
				for name, want := range map[string]string{"data-db-0": "20Gi", "data-db-1": "20Gi", "wal-db-0": "10Gi", "data-db-1-0": "10Gi"} {
					w.Want(pvcs+name, size, want)
				}
				if n := strings.Count(fmt.Sprint(w.Writes), "patch "+pvcs+"data-db-0"); n != 1 {
					t.Errorf("the claim was written %d times, and each costs a modification", n)
				}
			},
		}
	})
}

func TestResize(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *world){
		"the plan": func(t *testing.T, w *world) {
			w.claim("data-db-1", "50Gi")
			w.Put(pvcs+"data-db-0", "metadata: {annotations: {ebs.csi.aws.com/auto-grow-history: '1999-12-29T00:00:00Z,1999-12-31T12:00:00Z'}}")
			p, err := w.request("20Gi").Plan(t.Context())
			w.Must(err)
			var out strings.Builder
			p.PrintPlan(terminal.New(&out))
			const want = "pvc/data-db-0 10Gi -> 20Gi - at most 3 of 4 pvc/data-db-1 50Gi - at most 4 of 4 template data 10Gi -> 20Gi - -"
			if got := strings.Join(strings.Fields(out.String()), " "); !strings.HasSuffix(got, want) || len(w.Writes) > 0 {
				t.Errorf("the plan is %q, and wrote %q", got, w.Writes)
			}
			w.Must(p.Apply(t.Context()))
			w.Want(pvcs+"data-db-0", "metadata.annotations", "map[ebs.csi.aws.com/auto-grow-history:1999-12-31T12:00:00Z,2000-01-01T00:00:00Z]")
			w.Want(pvcs+"data-db-1", size, "50Gi")
		},
		"a size that EBS refuses does not reach the template, and can be taken back": func(t *testing.T, w *world) {
			if err := run(t.Context(), w.request("60Ti")); err == nil || !strings.Contains(err.Error(), "too large") {
				t.Errorf("got %v", err)
			}
			w.wantTemplate("10Gi]]")
			w.Must(run(t.Context(), w.request("60Gi")))
			w.wantTemplate("60Gi]]")
		},
		"claims that take long": func(t *testing.T, w *world) {
			w.stuck = true
			if err := run(t.Context(), w.request("20Gi")); !errors.Is(err, workload.ErrUnderWay) {
				t.Errorf("got %v", err)
			}
			w.wantTemplate("10Gi]]")
		},
		"the set is scaled meanwhile": func(t *testing.T, w *world) {
			w.Admit = func(request string, _ apitest.Object) error {
				if request == "delete "+set && len(w.Writes) > 0 && !w.Get(pvcs+"data-db-2").Exists() {
					w.Put(set, "spec: {replicas: 3}")
					w.claim("data-db-2", "10Gi")
				}
				return nil
			}
			w.Must(run(t.Context(), w.request("20Gi")))
			w.Want(set, "spec.replicas", "3", retention, "Delete")
			w.Want(pvcs+"data-db-2", size, "20Gi")
		},
		"a set saved by version 1": func(t *testing.T, w *world) {
			saved, err := w.Get(set).MarshalJSON()
			w.Must(err)
			w.Put("configmaps/cleat-resize-db", "metadata: {labels: {ebs.csi.aws.com/resize: '1'}}, data: {statefulset.json: %q}", saved)
			w.Put(set, "metadata: {finalizers: [orphan]}, spec: {persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain}}")
			w.Delete(set)
			w.seen = apitest.Object{}
			w.Must(run(t.Context(), w.request("30Gi")))
			w.wantTemplate("30Gi]]")
			w.Want(set, retention, "Delete")
		},
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, newWorld(t)) }) })
	}
}

func TestResizeRefusals(t *testing.T) {
	forbid := func(prefix string) func(*world, *Request) {
		return func(w *world, _ *Request) {
			w.Admit = func(request string, _ apitest.Object) error {
				if strings.HasPrefix(request, prefix) {
					return apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("no"))
				}
				return nil
			}
		}
	}
	for want, edit := range map[string]func(*world, *Request){
		"cannot shrink to 5Gi":          func(_ *world, r *Request) { r.Size = resource.MustParse("5Gi") },
		"sts/db: data, wal":             func(_ *world, r *Request) { r.Template = "" },
		"no VolumeAttributesClass slow": func(_ *world, r *Request) { r.AttributesClass = "slow" },
		"no StatefulSet other":          func(_ *world, r *Request) { r.Set = "other" },
		"rolling update":                func(w *world, _ *Request) { w.Put(set, "status: {replicas: 2, updatedReplicas: 1}") },
		"finalizers [example.com/mine]": func(w *world, _ *Request) { w.Put(set, "metadata: {finalizers: [example.com/mine]}") },
		"needs its name":                func(w *world, _ *Request) { w.Put("configmaps/cleat-resize-db", "") },
		"could not be created again":    forbid("create statefulsets"),
		"saving the set":                forbid("create configmaps"),
		"changing the claim data-db-1":  forbid("patch " + pvcs + "data-db-1"),
		"would restart its pods": func(w *world, _ *Request) {
			w.Admit = func(request string, o apitest.Object) error {
				if strings.HasPrefix(request, "create statefulsets") {
					return unstructured.SetNestedField(o.Object, "injected", "spec", "template", "metadata", "labels", "mesh")
				}
				return nil
			}
		},
	} {
		t.Run(want, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t)
				r := w.request("20Gi")
				edit(w, &r)
				w.WantRefusal(run(t.Context(), r), want)
			})
		})
	}
}

func TestOwners(t *testing.T) {
	for metadata, want := range map[string]string{
		"ownerReferences: [{kind: Prometheus, name: main, controller: true}]":    "Prometheus main",
		"annotations: {argocd.argoproj.io/tracking-id: 'shop:apps/StatefulSet'}": "Argo CD's application shop",
		"managedFields: [{manager: argocd-controller}]":                          "Argo CD",
		"labels: {helm.toolkit.fluxcd.io/name: shop}":                            "Flux's HelmRelease shop",
		"labels: {kustomize.toolkit.fluxcd.io/name: shop}":                       "Flux's Kustomization shop",
	} {
		w := newWorld(t)
		w.Put(set, "metadata: {%s}", metadata)
		r := w.request("20Gi")
		p, err := r.Plan(t.Context())
		if w.Must(err); !p.Blocked() || p.Owner.Name != want || !strings.Contains(p.Owner.Advice, "resources.requests.storage to 20Gi in the claim template data") {
			t.Errorf("with %s the owner is %+v", metadata, p.Owner)
		}
		r.IgnoreOwner = true
		if p, err = r.Plan(t.Context()); err != nil || p.Blocked() {
			t.Errorf("with %s the owner cannot be ignored: %v", metadata, err)
		}
	}
}
