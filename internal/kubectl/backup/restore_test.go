package backup

import (
	"context"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/apitest"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

func (w *world) loseSet() {
	w.Delete("statefulsets/db")
	for _, claim := range w.All("persistentvolumeclaims") {
		w.Delete("persistentvolumeclaims/" + claim.GetName())
	}
}

func (w *world) restore(r Restore) {
	w.t.Helper()
	r.Scope = w.Scope()
	_, err := r.Run(w.t.Context())
	w.Must(err)
	w.Writes = nil
}

func TestRestoreSurvivesKills(t *testing.T) {
	apitest.KillAtEachWrite(t, func(t *testing.T) apitest.Scenario {
		w := newWorld(t, keys.DriverName)
		w.take(w.request(""))
		name := w.take(w.request("")).Name
		w.loseSet()
		return apitest.Scenario{
			API: w.API,
			Run: func(ctx context.Context) error { _, err := Restore{Scope: w.Scope(), Source: db}.Run(ctx); return err },
			Finished: func() {
				for _, member := range allMembers {
					w.Want("persistentvolumeclaims/"+member[2:], "spec.dataSource.name", name+"-"+member, "spec.resources.requests.storage", "2Gi", "spec.storageClassName", "fast",
						"spec.volumeAttributesClassName", "quick", "metadata.labels", "map[app:db]", "metadata.annotations", "map[note:mine]", "spec.volumeName", "")
				}
			},
		}
	})
}

func TestRestoreElsewhere(t *testing.T) {
	inWorld(t, "under another name, in another zone", func(w *world) {
		for node, zone := range map[string]string{"a": "one", "b": "two", "c": "two"} {
			w.Put("nodes/"+node, "metadata: {labels: {topology.kubernetes.io/zone: %s}}, status: {conditions: [{type: Ready, status: 'True'}]}", zone)
			w.Put("csinodes/"+node, "spec: {drivers: [{name: ebs.csi.aws.com}]}")
		}
		w.Put("nodes/b", "spec: {unschedulable: true}")
		name := w.take(w.request("")).Name
		w.restore(Restore{Backup: name, To: workload.Ref{Name: "db-copy"}, Zone: "two"})
		w.Want("persistentvolumeclaims/wal-db-copy-1", "spec.dataSource.name", name+"-1.wal-db-1", "metadata.labels", "",
			"metadata.annotations", "map[note:mine volume.kubernetes.io/selected-node:c]")
	})
	inWorld(t, "with a claim that the pod names directly", func(w *world) {
		w.claim("archive", keys.DriverName)
		w.Put("statefulsets/db", "spec: {replicas: 1, template: {spec: {volumes: [{name: archive, persistentVolumeClaim: {claimName: archive}}]}}}")
		result, err := Restore{Scope: w.Scope(), Backup: w.take(w.request("")).Name, To: workload.Ref{Name: "copy"}}.Run(w.t.Context())
		if w.Must(err); len(result.Notes) != 1 || !strings.Contains(result.Notes[0], "claimName to copy-archive") {
			w.t.Errorf("the notes are %q", result.Notes)
		}
	})
	for _, c := range []struct {
		source      workload.Ref
		claim, want string
	}{
		{db, "archive", "new-archive"},
		{workload.Ref{Kind: workload.Pod, Name: "db-0"}, "data-db-0", "data-new"},
		{workload.Ref{Kind: workload.Claim, Name: "data-db-0"}, "data-db-0", "new"},
	} {
		if got := renamed(c.claim, record{Source: c.source}, "new"); got != c.want {
			t.Errorf("%s of %s becomes %s, want %s", c.claim, c.source, got, c.want)
		}
	}
}

func TestRestoreRefusals(t *testing.T) {
	for want, edit := range map[string]func(*world, *Restore){
		"these exist: wal-db-1;": func(w *world, _ *Restore) { w.claim("wal-db-1", keys.DriverName) },
		// The others may have been written to since, and would not match the one that is restored now.
		"these exist: data-db-0, data-db-1, wal-db-1;": func(w *world, r *Restore) { w.restore(*r); w.Delete("persistentvolumeclaims/wal-db-0") },
		"--replicas=0":                  func(w *world, _ *Restore) { w.Put("statefulsets/db", "spec: {replicas: 1}") },
		"no StorageClass fast":          func(w *world, _ *Restore) { w.Delete("storageclasses/fast") },
		"no ready node in the zone":     func(_ *world, r *Restore) { r.Zone = "nowhere" },
		"cannot be restored to pvc/x":   func(_ *world, r *Restore) { r.To = workload.Ref{Kind: workload.Claim, Name: "x"} },
		"it has 1 of its 2 groups":      func(w *world, r *Restore) { w.Delete("volumegroupsnapshots/" + r.Backup + "-1") },
		"it has no snapshot of wal-db-": func(w *world, r *Restore) { w.Delete("volumesnapshots/" + r.Backup + "-1.wal-db-1") },
		"there is no backup other":      func(_ *world, r *Restore) { r.Backup = "other" },
	} {
		inWorld(t, want, func(w *world) {
			r := Restore{Scope: w.Scope(), Backup: w.take(w.request("")).Name}
			w.loseSet()
			edit(w, &r)
			_, err := r.Run(w.t.Context())
			w.WantRefusal(err, want)
		})
	}
}
