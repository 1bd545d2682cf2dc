package backup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/apitest"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

var db = workload.Ref{Kind: workload.StatefulSet, Name: "db"}

// world has the set db, with two replicas of two claims, and a snapshot-controller.
type world struct {
	*apitest.API
	t *testing.T
	// failing is the error of each new group whose name ends so.
	failing  map[string]string
	copyTime time.Duration
}

func newWorld(t *testing.T, driver string) *world {
	w := &world{API: apitest.New(t), t: t, failing: map[string]string{}, copyTime: time.Second}
	w.Put("statefulsets/db", "spec: {replicas: 2, volumeClaimTemplates: [{metadata: {name: data}}, {metadata: {name: wal}}]}")
	for _, name := range []string{"data-db-0", "wal-db-0", "data-db-1", "wal-db-1"} {
		w.claim(name, driver)
	}
	w.Put("storageclasses/fast", "provisioner: %s", driver)
	w.Put("volumegroupsnapshotclasses/groups", "driver: %s", driver)
	w.Put("volumegroupsnapshotclasses/foreign", "driver: other.example.com")
	w.Controllers = w.snapshotController
	return w
}

func inWorld(t *testing.T, name string, test func(*world)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(newWorld(t, keys.DriverName)) }) })
}

func (w *world) claim(name, driver string) {
	w.Put("persistentvolumeclaims/"+name, `metadata: {labels: {app: db}, annotations: {note: mine, volume.kubernetes.io/storage-provisioner: %s}},
		spec: {volumeName: pv-%s, storageClassName: fast, volumeAttributesClassName: quick, accessModes: [ReadWriteOnce]}, status: {phase: Bound, capacity: {storage: 1536Mi}}`, driver, name)
	w.Put("persistentvolumes/pv-"+name, "spec: {csi: {driver: %s}}", driver)
}

func (w *world) snapshotController() {
groups:
	for _, g := range w.All("volumegroupsnapshots") {
		key := "volumegroupsnapshots/" + g.GetName()
		for suffix, message := range w.failing {
			if strings.HasSuffix(key, suffix) && g.Text("status") == "" {
				w.Put(key, "status: {error: {message: %q, time: %q}}", message, time.Now().Format(time.RFC3339))
				continue groups
			}
		}
		if g.Text("status.error") != "" && g.Text("status.retried") == "" || g.Text("status.readyToUse") == "true" {
			continue
		}
		ready := time.Since(g.GetCreationTimestamp().Time) >= w.copyTime
		if !ready && g.Text("status.readyToUse") == "false" {
			continue
		}
		selector, _, _ := unstructured.NestedStringMap(g.Object, "spec", "source", "selector", "matchLabels")
		for _, claim := range w.All("persistentvolumeclaims") {
			if labels.SelectorFromSet(selector).Matches(labels.Set(claim.GetLabels())) {
				w.Put("volumesnapshots/"+g.GetName()+"."+claim.GetName(), `metadata: {ownerReferences: [{uid: %s}]}, spec: {source: {persistentVolumeClaimName: %s}},
					status: {readyToUse: %t, restoreSize: 2Gi}`, g.GetUID(), claim.GetName(), ready)
			}
		}
		w.Put(key, "status: {readyToUse: %t}", ready)
	}
}

func (w *world) request(keep string) Request {
	r := Request{Scope: w.Scope(), Source: db, Wait: true, Timeout: 2 * errorGrace}
	if keep != "" {
		w.Must(r.Keep.Set(keep))
	}
	return r
}

// take takes a backup, lets an hour pass, and forgets the writes.
func (w *world) take(r Request) Result {
	w.t.Helper()
	result, err := r.Take(w.t.Context())
	w.Must(err)
	time.Sleep(time.Hour)
	w.Writes = nil
	return result
}

func (w *world) wantStates(want ...State) {
	w.t.Helper()
	listing, err := List(w.t.Context(), w.Scope(), workload.Ref{})
	w.Must(err)
	var got []State
	for _, b := range listing.Items {
		got = append(got, b.State)
	}
	if !slices.Equal(got, want) {
		w.t.Errorf("the backups are %v, want %v", got, want)
	}
}

// wantMembers checks what a backup's groups selected.
func (w *world) wantMembers(backup string, want ...string) {
	w.t.Helper()
	var got []string
	for _, o := range w.All("volumesnapshots") {
		if member, ok := strings.CutPrefix(o.GetName(), backup+"-"); ok {
			got = append(got, member)
		}
	}
	if !slices.Equal(got, want) {
		w.t.Errorf("%s has the snapshots %q, want %q", backup, got, want)
	}
}

var allMembers = []string{"0.data-db-0", "0.wal-db-0", "1.data-db-1", "1.wal-db-1"}

func TestBackupSurvivesKills(t *testing.T) {
	t.Run("with pruning, under a trial's name", func(t *testing.T) {
		apitest.KillAtEachWrite(t, func(t *testing.T) apitest.Scenario {
			w := newWorld(t, keys.TrialDriverName)
			w.take(w.request(""))
			w.take(w.request(""))
			w.claim("data-db-2", keys.TrialDriverName)
			w.claim("wal-db-2", keys.TrialDriverName)
			w.Put("statefulsets/db", "spec: {replicas: 3}")
			var result Result
			return apitest.Scenario{
				API: w.API,
				Run: func(ctx context.Context) (err error) { result, err = w.request("2").Take(ctx); return err },
				Finished: func() {
					w.wantStates(Ready, Ready)
					w.wantMembers(result.Name, append(allMembers[:4:4], "2.data-db-2", "2.wal-db-2")...)
				},
			}
		})
	})
	t.Run("with a name", func(t *testing.T) {
		apitest.KillAtEachWrite(t, func(t *testing.T) apitest.Scenario {
			w := newWorld(t, keys.DriverName)
			w.copyTime = 15 * time.Second
			r := w.request("")
			r.Name = "mine"
			return apitest.Scenario{
				API:      w.API,
				Run:      func(ctx context.Context) error { _, err := r.Take(ctx); return err },
				Finished: func() { w.wantStates(Ready); w.wantMembers("mine", allMembers...) },
			}
		})
	})
}

func TestWhatABackupHolds(t *testing.T) {
	inWorld(t, "a pod with other drivers' claims", func(w *world) {
		w.claim("uploads", "efs.csi.aws.com")
		w.Put("pods/app", `spec: {volumes: [{persistentVolumeClaim: {claimName: wal-db-0}}, {persistentVolumeClaim: {claimName: uploads}}, {name: tmp, ephemeral: {}}]}`)
		r := w.request("")
		r.Source = workload.Ref{Kind: workload.Pod, Name: "app"}
		result := w.take(r)
		w.wantMembers(result.Name, "0.wal-db-0")
		if !strings.Contains(fmt.Sprint(result.Notes), "uploads is left out, since it belongs to efs.csi.aws.com") {
			w.t.Errorf("the notes are %q", result.Notes)
		}
	})
	inWorld(t, "a claim that was copied with its labels", func(w *world) {
		w.take(w.request(""))
		w.claim("copy", keys.DriverName)
		for key, value := range w.Get("persistentvolumeclaims/data-db-0").GetLabels() {
			w.Put("persistentvolumeclaims/copy", "metadata: {labels: {%s: %q}}", key, value)
		}
		w.wantMembers(w.take(w.request("")).Name, allMembers...)
	})
	inWorld(t, "one claim, while its set is backed up", func(w *world) {
		w.Controllers = func() {}
		whole, one := w.request(""), w.request("")
		whole.Wait, one.Wait, one.Source = false, false, workload.Ref{Kind: workload.Claim, Name: "data-db-0"}
		names := []string{w.take(whole).Name, w.take(one).Name}
		w.snapshotController()
		w.wantMembers(names[0], allMembers...)
		w.wantMembers(names[1], "0.data-db-0")
	})
	inWorld(t, "a set that is scaled to zero", func(w *world) {
		w.Put("statefulsets/db", "spec: {replicas: 0}")
		w.claim("data-db-1-0", keys.DriverName)
		w.wantMembers(w.take(w.request("")).Name, allMembers...)
	})
	inWorld(t, "one replica, with a start and a claim of its own", func(w *world) {
		w.claim("archive", keys.DriverName)
		w.Put("statefulsets/db", "spec: {replicas: 1, ordinals: {start: 1}, template: {spec: {volumes: [{name: a, persistentVolumeClaim: {claimName: archive}}]}}}")
		w.wantMembers(w.take(w.request("")).Name, "1.archive", "1.data-db-1", "1.wal-db-1")
	})
	inWorld(t, "the longest name", func(w *world) {
		r := w.request("")
		r.Source = workload.Ref{Kind: workload.Claim, Name: strings.Repeat("a", 46) + "." + strings.Repeat("b", 200)}
		w.claim(r.Source.Name, keys.DriverName)
		name := w.take(r).Name
		problems := slices.Concat(validation.IsValidLabelValue(name), validation.IsDNS1123Subdomain(name))
		for key := range w.Get("persistentvolumeclaims/" + r.Source.Name).GetLabels() {
			problems = append(problems, validation.IsQualifiedName(key)...)
		}
		if len(problems) > 0 {
			w.t.Errorf("%s: %q", name, problems)
		}
	})
	inWorld(t, "with rights in one namespace", func(w *world) {
		w.Admit = func(request string, _ apitest.Object) error {
			if strings.Contains(request, "classes/") || strings.Contains(request, " persistentvolumes/") || strings.Contains(request, " pods/") {
				return apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("no"))
			}
			return nil
		}
		w.wantMembers(w.take(w.request("1")).Name, allMembers...)
	})
}

func TestBackupRefusals(t *testing.T) {
	for want, edit := range map[string]func(*world, *Request){
		"wal-db-1 is not bound":        func(w *world, _ *Request) { w.Put("persistentvolumeclaims/wal-db-1", "status: {phase: Pending}") },
		"there is no claim data-db-2":  func(w *world, _ *Request) { w.Put("statefulsets/db", "spec: {replicas: 3}") },
		"cannot be snapshotted togeth": func(w *world, _ *Request) { w.claim("wal-db-0", keys.TrialDriverName) },
		"in-tree": func(w *world, _ *Request) {
			w.Put("persistentvolumes/pv-wal-db-0", "spec: {csi: null, awsElasticBlockStore: {}}")
		},
		"has no VolumeGroupSnapshotCl": func(w *world, _ *Request) { w.Delete("volumegroupsnapshotclasses/groups") },
		"ebs.csi.aws.com: groups":      func(_ *world, r *Request) { r.Class = "foreign" },
		"groups, more":                 func(w *world, _ *Request) { w.Put("volumegroupsnapshotclasses/more", "driver: ebs.csi.aws.com") },
		"exists already":               func(w *world, r *Request) { r.Name = "mine"; w.take(*r) },
		"group snapshot CRDs": func(w *world, _ *Request) {
			w.Admit = func(string, apitest.Object) error { return apierrors.NewNotFound(schema.GroupResource{}, "") }
		},
	} {
		inWorld(t, want, func(w *world) {
			r := w.request("")
			edit(w, &r)
			_, err := r.Take(w.t.Context())
			w.WantRefusal(err, want)
		})
	}
}

func TestPruning(t *testing.T) {
	inWorld(t, "failures neither push out good backups nor pile up", func(w *world) {
		w.take(w.request("2"))
		w.take(w.request("2"))
		w.failing["-1"] = "rpc error: code = PermissionDenied desc = ec2:CreateSnapshots"
		for range 4 {
			if _, err := w.request("2").Take(w.t.Context()); err == nil || !strings.Contains(err.Error(), "failed: rpc error") {
				w.t.Fatalf("a backup with one good group and one bad gives %v", err)
			}
		}
		w.wantStates(Ready, Ready, Failed)
		clear(w.failing)
		w.take(w.request("2"))
		w.wantStates(Ready, Ready)
	})
	inWorld(t, "by age, the newest stays", func(w *world) {
		for range 5 {
			w.take(w.request("3h"))
		}
		w.wantStates(Ready, Ready, Ready)
		time.Sleep(24 * time.Hour)
		w.copyTime = 5 * time.Hour
		for range 2 {
			if _, err := w.request("3h").Take(w.t.Context()); !errors.Is(err, workload.ErrUnderWay) {
				w.t.Fatal(err)
			}
		}
		w.wantStates(Ready, Pending, Pending)
	})
	inWorld(t, "each series has its own count", func(w *world) {
		for range 3 {
			for series, keep := range map[string]string{"": "1", "hourly": "2", "daily": "3"} {
				r := w.request(keep)
				r.Series = series
				w.take(r)
			}
		}
		listing, err := List(w.t.Context(), w.Scope(), db)
		w.Must(err)
		counts := map[string]int{}
		for _, b := range listing.Items {
			counts[b.Series]++
		}
		if want := map[string]int{"": 1, "hourly": 2, "daily": 3}; !maps.Equal(counts, want) {
			w.t.Errorf("the series have %v backups, want %v", counts, want)
		}
	})
	inWorld(t, "what is left of the last good backup outlasts failures", func(w *world) {
		w.Delete("volumegroupsnapshots/" + w.take(w.request("2")).Name + "-1")
		w.failing["-0"], w.failing["-1"] = "code = PermissionDenied", "code = PermissionDenied"
		for range 2 {
			if _, err := w.request("2").Take(w.t.Context()); err == nil {
				w.t.Fatal("the backup did not fail")
			}
		}
		w.wantStates(Incomplete, Failed)
	})
	inWorld(t, "only its own", func(w *world) {
		named, other := w.request(""), w.request("")
		named.Name, other.Source = "mine", workload.Ref{Kind: workload.Claim, Name: "data-db-0"}
		w.take(named)
		w.take(other)
		w.Put("volumegroupsnapshots/velero", "")
		w.Put("volumegroupsnapshots/future", `metadata: {labels: {%s: future}, annotations: {%s: '{"version": 2, "source": {"kind": "sts", "name": "db"}, "claims": [{}]}'}}`, NameLabel, recordAnnotation)
		old := w.take(w.request("1")).Name
		dry := w.request("1")
		dry.DryRun = true
		if result, err := dry.Take(w.t.Context()); err != nil || !slices.Equal(result.Pruned, []string{old}) || len(w.Writes) > 0 {
			w.t.Errorf("the dry run would prune %q, and gave %v and the writes %q", result.Pruned, err, w.Writes)
		}
		w.take(w.request("1"))
		if w.wantStates(Ready, Ready, Ready); len(w.All("volumegroupsnapshots")) != 7 {
			w.t.Errorf("%d groups are left", len(w.All("volumegroupsnapshots")))
		}
	})
	for _, text := range []string{"0", "-1", "6m", "6M", "0d", "", "7 backups", "1.5"} {
		if new(Retention).Set(text) == nil {
			t.Errorf("--keep takes %q", text)
		}
	}
}

func TestErrorsThatPass(t *testing.T) {
	for message, lasts := range map[string]time.Duration{"code = Unavailable desc = Throttled": 2 * errorGrace, "the object has been modified": 5 * time.Second} {
		inWorld(t, message, func(w *world) {
			w.failing["-0"], w.copyTime = message, lasts+2*errorGrace
			began := time.Now()
			// As with the real snapshotter, the error stays in the status.
			w.Controllers = func() {
				for _, g := range w.All("volumegroupsnapshots") {
					if time.Since(began) > lasts {
						w.Put("volumegroupsnapshots/"+g.GetName(), "status: {retried: true}")
					}
				}
				w.snapshotController()
			}
			r := w.request("")
			r.Timeout = time.Hour
			w.take(r)
			w.wantStates(Ready)
		})
	}
}

// Someone who looks for a backup from before the damage must not get one that was retried after it.
func TestABackupHasTheTimeOfItsSnapshots(t *testing.T) {
	inWorld(t, "taken late", func(w *world) {
		late, punctual := w.take(w.request("")).Name, w.take(w.request("")).Name
		at := time.Now().UTC().Truncate(time.Second)
		w.Put("volumegroupsnapshots/"+late+"-1", "status: {creationTime: %q}", at.Format(time.RFC3339))
		listing, err := List(w.t.Context(), w.Scope(), db)
		if w.Must(err); listing.Items[0].Name != punctual || !listing.Items[1].Created.Equal(at) {
			w.t.Errorf("the backups are %+v", listing.Items)
		}
	})
}

func TestMembersOfAReadyGroup(t *testing.T) {
	for status, want := range map[string]State{"readyToUse: false": Ready, "readyToUse: false, error: {message: it is gone}": Failed} {
		inWorld(t, status, func(w *world) {
			w.Put("volumesnapshots/"+w.take(w.request("")).Name+"-1.wal-db-1", "status: {%s}", status)
			w.wantStates(want)
		})
	}
}

// TestRecordOfVersion1 holds the stored format. A group that any release wrote must stay restorable.
func TestRecordOfVersion1(t *testing.T) {
	inWorld(t, "written and listed", func(w *world) {
		w.take(w.request(""))
		const want = `{"version":1,"source":{"kind":"sts","name":"db"},"groups":2,"driver":"ebs.csi.aws.com","ordinal":1,"claims":[` +
			`{"name":"data-db-1","labels":{"app":"db"},"annotations":{"note":"mine"},"class":"fast","attributesClass":"quick","accessModes":["ReadWriteOnce"],"size":"1536Mi"},` +
			`{"name":"wal-db-1","labels":{"app":"db"},"annotations":{"note":"mine"},"class":"fast","attributesClass":"quick","accessModes":["ReadWriteOnce"],"size":"1536Mi"}]}`
		w.Want("volumegroupsnapshots/db-20000101-000000-1", "metadata.annotations", "map[ebs.csi.aws.com/backup-record:"+want+"]",
			"metadata.labels", "map[ebs.csi.aws.com/backup:db-20000101-000000]", "spec.volumeGroupSnapshotClassName", "groups")
		listing, err := List(w.t.Context(), w.Scope(), db)
		w.Must(err)
		var out strings.Builder
		listing.Print(terminal.New(&out), false, false)
		if got := strings.Join(strings.Fields(out.String()), " "); got != "db-20000101-000000 sts/db Ready 4/4 8Gi 60m" {
			w.t.Errorf("the listing is %q", got)
		}
	})
}
