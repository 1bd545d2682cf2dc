package drill

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/apitest"
)

const (
	pod      = "pods/db-0"
	ownTaint = "[map[effect:PreferNoSchedule key:mine]]"
)

// world has the pod db-0 on a1, and the nodes a2, b1 and c1. Its scheduler prefers the zone that the pod has left.
type world struct {
	*apitest.API
	nodes []string
}

func newWorld(t *testing.T) *world {
	w := &world{API: apitest.New(t), nodes: []string{"a1", "a2", "b1"}}
	for _, node := range append(w.nodes, "c1") {
		w.addNode(node)
	}
	w.Put("nodes/a2", "spec: {taints: [{key: mine, effect: PreferNoSchedule}]}")
	w.addClaim("data", "[a, b]")
	w.addClaim("wal", "[a, b]")
	w.Controllers = w.sync
	w.sync()
	w.sync()
	w.Put(pod, "status: {conditions: [{type: Ready, status: 'True'}]}")
	return w
}

func (w *world) addNode(name string) {
	w.Put("nodes/"+name, "metadata: {labels: {topology.kubernetes.io/zone: %.1s}}, status: {allocatable: {memory: 4Gi}, conditions: [{type: Ready, status: 'True'}]}", name)
	w.Put("csinodes/"+name, "spec: {drivers: [{name: cleat-trial.ebs.csi.aws.com}]}")
}

func (w *world) addClaim(name, zones string) {
	w.Put("persistentvolumeclaims/"+name, "spec: {volumeName: %s}, status: {phase: Bound}", name)
	w.Put("persistentvolumes/"+name, `spec: {claimRef: {name: %s}, csi: {driver: cleat-trial.ebs.csi.aws.com, volumeHandle: vol-1},
		nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: topology.kubernetes.io/zone, operator: In, values: %s}]}]}}}`, name, zones)
}

func (w *world) sync() {
	switch p := w.Get(pod); {
	case !p.Exists():
		w.Put(pod, `metadata: {finalizers: [kubelet], ownerReferences: [{kind: StatefulSet, controller: true}]}, spec: {containers: [{resources: {requests: {memory: 1Gi}}}],
			volumes: [{persistentVolumeClaim: {claimName: data}}, {persistentVolumeClaim: {claimName: wal}}]}`)
	case p.Deleting():
		if time.Since(p.GetDeletionTimestamp().Time) > 2*time.Second {
			w.Put(pod, "metadata: {finalizers: null}")
		}
	case p.Text("spec.nodeName") == "":
		w.Put(pod, "status: {conditions: [{type: PodScheduled, reason: Unschedulable, message: no room}]}")
		for _, node := range w.nodes {
			if !strings.Contains(w.Get("nodes/"+node).Text("spec.taints"), "effect:NoSchedule") {
				w.Put(pod, "spec: {nodeName: %s}, status: {conditions: null}", node)
				break
			}
		}
	case time.Since(p.GetCreationTimestamp().Time) > 3*time.Second:
		w.Put(pod, "status: {conditions: [{type: Ready, status: 'True'}]}")
	}
}

func (w *world) request() Request {
	return Request{Scope: w.Scope(), AWS: account.Options{Mode: account.Off}, Claim: "data", Timeout: 5 * time.Minute}
}

func run(ctx context.Context, r Request) error {
	p, err := r.Plan(ctx)
	if err != nil {
		return err
	}
	return p.Apply(ctx)
}

func (w *world) wantNoTrace() {
	for _, node := range w.All("nodes") {
		w.Want("nodes/"+node.GetName(), "spec.taints", map[string]string{"a2": ownTaint}[node.GetName()], "spec.unschedulable", "")
	}
}

func TestDrillSurvivesKills(t *testing.T) {
	apitest.KillAtEachWrite(t, func(t *testing.T) apitest.Scenario {
		w := newWorld(t)
		r := w.request()
		return apitest.Scenario{
			API: w.API,
			Run: func(ctx context.Context) error { return run(ctx, r) },
			Stopped: func(interrupted bool) {
				if interrupted {
					w.wantNoTrace()
				}
				// With no taint left to tell of the first run, only --zone keeps the second from being a new drill.
				if !strings.Contains(fmt.Sprint(w.Get("nodes/a1").Text("spec"), w.Get("nodes/a2").Text("spec")), taintPrefix) {
					r.Zone = "b"
				}
			},
			Finished: func() {
				w.Want(pod, "spec.nodeName", "b1", "status.conditions", "[map[status:True type:Ready]]")
				if w.wantNoTrace(); strings.Contains(fmt.Sprint(w.Writes), "c1") {
					t.Error("a node was tainted to which the pod could not go")
				}
			},
		}
	})
}

func TestDrill(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *world){
		"the scheduler finds no node": func(t *testing.T, w *world) {
			w.nodes = w.nodes[:2]
			if err := run(t.Context(), w.request()); err == nil || !strings.Contains(err.Error(), "may now go back to a: no room") {
				t.Errorf("got %v", err)
			}
			w.wantNoTrace()
		},
		"a node joins while the pod stops": func(t *testing.T, w *world) {
			w.Controllers = func() {
				if w.sync(); w.Get(pod).Deleting() && len(w.nodes) == 3 {
					w.addNode("a0")
					w.nodes = append([]string{"a0"}, w.nodes...)
				}
			}
			w.Must(run(t.Context(), w.request()))
			w.Want(pod, "spec.nodeName", "b1")
			w.wantNoTrace()
		},
		"another claim's taint goes only once it has expired": func(t *testing.T, w *world) {
			w.Put("nodes/c1", "spec: {taints: [{key: failover.ebs.csi.aws.com/other, value: until-%d, effect: NoSchedule}]}", time.Now().Add(time.Hour).Unix())
			if w.Must(run(t.Context(), w.request())); w.Get("nodes/c1").Text("spec.taints") == "" {
				t.Error("the taint of a drill that may be running is gone")
			}
			time.Sleep(2 * time.Hour)
			dry := w.request()
			dry.DryRun, w.Writes = true, nil
			if _, err := dry.Plan(t.Context()); err != nil || len(w.Writes) > 0 {
				t.Errorf("the dry run gave %v, and wrote %q", err, w.Writes)
			}
			w.Must(run(t.Context(), w.request()))
			w.Want(pod, "spec.nodeName", "a1")
			w.wantNoTrace()
		},
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, newWorld(t)) }) })
	}
}

func TestDrillRefusals(t *testing.T) {
	put := func(key, fields string) func(*world) { return func(w *world) { w.Put(key, "%s", fields) } }
	for want, edit := range map[string]func(*world){
		"no Multi-AZ volume":                 func(w *world) { w.addClaim("data", "[a]") },
		"cannot reach the volume of pvc/wal": func(w *world) { w.addClaim("wal", "[a]") },
		"no node in b":                       func(w *world) { w.Delete("nodes/b1") },
		"b1 does not run cleat-trial":        func(w *world) { w.Delete("csinodes/b1") },
		"b1 is cordoned":                     put("nodes/b1", "spec: {unschedulable: true}"),
		"b1 is not ready":                    put("nodes/b1", "status: {conditions: null}"),
		"b1 has the taint gpu":               put("nodes/b1", "spec: {taints: [{key: gpu, effect: NoSchedule}]}"),
		"b1 has too little memory":           put("pods/other", "spec: {nodeName: b1, containers: [{resources: {requests: {memory: 3500Mi}}}]}"),
		"node selector":                      put(pod, "spec: {nodeSelector: {topology.kubernetes.io/zone: a}}"),
		"tolerates every taint":              put(pod, "spec: {tolerations: [{operator: Exists}]}"),
		"needs a controller":                 put(pod, "metadata: {ownerReferences: null}"),
		"db-0 is not ready":                  put(pod, "status: {conditions: null}"),
		"2 pods use":                         put("pods/other", "spec: {volumes: [{persistentVolumeClaim: {claimName: data}}]}"),
		"undelete pvc/wal":                   put("persistentvolumeclaims/wal", "metadata: {finalizers: [x], deletionTimestamp: '2000-01-01T00:00:00Z'}"),
		"may not be evicted now: it needs 1": func(w *world) {
			w.Admit = func(request string, _ apitest.Object) error {
				if request != "evict "+pod {
					return nil
				}
				err := apierrors.NewTooManyRequests("no", 0)
				err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: policyv1.DisruptionBudgetCause, Message: "it needs 1 healthy pod"}}
				return err
			}
		},
	} {
		t.Run(want, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t)
				edit(w)
				w.WantRefusal(run(t.Context(), w.request()), want)
			})
		})
	}
}
