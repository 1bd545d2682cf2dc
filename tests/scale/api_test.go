package scale

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"
)

const (
	nodeLeases = "nodeleases"
	// renewEvery is kubelet's default.
	renewEvery = 10 * time.Second
)

// kind is a template from testdata, and how many objects are made from it.
type kind struct {
	apiVersion, name, template string
	count                      int
}

// api is as much of a Kubernetes API as an idle controller uses. It makes each object when it sends it.
type api struct {
	kinds              map[string]kind
	volumes, instances []string
	streamsLists       bool

	// Closing change makes every watch send a new version of each object, and then count down changed.
	change  chan struct{}
	changed sync.WaitGroup
}

func newAPI(b *testing.B, volumeIDs, instanceIDs []string, streamsLists bool) *api {
	a := &api{volumes: volumeIDs, instances: instanceIDs, streamsLists: streamsLists, change: make(chan struct{})}
	a.kinds = map[string]kind{
		"leases":              {apiVersion: "coordination.k8s.io/v1", name: "Lease"},
		"clusterroles":        {apiVersion: "rbac.authorization.k8s.io/v1", name: "ClusterRole"},
		"storageclasses":      {apiVersion: "storage.k8s.io/v1", name: "StorageClass"},
		"clusterrolebindings": {apiVersion: "rbac.authorization.k8s.io/v1", name: "ClusterRoleBinding"},
	}
	for resource, count := range map[string]int{
		"pods": pods, "persistentvolumeclaims": volumes, "persistentvolumes": volumes, "volumeattachments": volumes, "csinodes": nodes,
		"nodes": nodes, nodeLeases: nodes,
	} {
		text, err := os.ReadFile("testdata/" + resource + ".yaml")
		must(b, err)
		var object unstructured.Unstructured
		must(b, yaml.Unmarshal(text, &object))
		// Managed fields about double an object. What they say does not matter here.
		spec, err := json.Marshal(object.Object)
		must(b, err)
		must(b, unstructured.SetNestedSlice(object.Object, []any{map[string]any{
			"manager": "kube-controller-manager", "operation": "Update", "fieldsType": "FieldsV1", "fieldsV1": map[string]any{"f:" + strings.Repeat("x", len(spec)): map[string]any{}},
		}}, "metadata", "managedFields"))
		template, err := json.Marshal(object.Object)
		must(b, err)
		a.kinds[resource] = kind{object.GetAPIVersion(), object.GetKind(), string(template), count}
		a.changed.Add(1)
	}
	return a
}

func (a *api) object(k kind, i, version int) string {
	template := k.template
	if i >= volumes { // a pod without a claim
		template = strings.Replace(template, `"persistentVolumeClaim":{"claimName":"data-database-$N"}`, `"emptyDir":{}`, 1)
	}
	values := map[string]string{
		"N": fmt.Sprintf("%05d", i), "NODE": fmt.Sprintf("ip-10-0-%d-%d.ec2.internal", i%nodes/250, i%nodes%250), "TEAM": strconv.Itoa(i % 100),
		"VERSION": strconv.Itoa(version), "VOLUME": a.volumes[i%volumes], "INSTANCE": a.instances[i%nodes],
		"NOW": time.Now().UTC().Format(metav1.RFC3339Micro),
	}
	return os.Expand(template, func(name string) string { return values[name] })
}

func (a *api) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	k, listed := a.kinds[path.Base(strings.Replace(r.URL.Path, "kube-node-lease/leases", nodeLeases, 1))]
	switch {
	case path.Base(r.URL.Path) == "selfsubjectaccessreviews":
		fmt.Fprint(w, `{"apiVersion":"authorization.k8s.io/v1","kind":"SelfSubjectAccessReview","status":{"allowed":true}}`)
	case r.Method != http.MethodGet: // a Lease is taken or renewed
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
		_, _ = w.Write(body)
	case !listed:
		http.NotFound(w, r)
	case r.FormValue("watch") == "":
		a.list(w, r, k)
	case r.FormValue("sendInitialEvents") != "" && !a.streamsLists:
		http.Error(w, "sendInitialEvents is forbidden", http.StatusUnprocessableEntity)
	default:
		a.watch(w, r, k)
	}
}

func (a *api) list(w http.ResponseWriter, r *http.Request, k kind) {
	from, _ := strconv.Atoi(r.FormValue("continue"))
	to, next := k.count, ""
	// Like the real one, it ignores the limit of a list that may come from its cache.
	if limit, _ := strconv.Atoi(r.FormValue("limit")); limit > 0 && from+limit < to && r.FormValue("resourceVersion") != "0" {
		to, next = from+limit, strconv.Itoa(from+limit)
	}
	var items []string
	for i := from; i < to; i++ {
		items = append(items, a.object(k, i, 1))
	}
	fmt.Fprintf(w, `{"apiVersion":%q,"kind":"%sList","metadata":{"resourceVersion":"1","continue":%q},"items":[%s]}`, k.apiVersion, k.name, next, strings.Join(items, ","))
}

func (a *api) watch(w http.ResponseWriter, r *http.Request, k kind) {
	send := func(event string, version int) {
		for i := range k.count {
			fmt.Fprintf(w, `{"type":%q,"object":%s}`+"\n", event, a.object(k, i, version))
		}
	}
	if r.FormValue("sendInitialEvents") != "" {
		send("ADDED", 1)
		fmt.Fprintf(w, `{"type":"BOOKMARK","object":{"apiVersion":%q,"kind":%q,"metadata":{"resourceVersion":"1","annotations":{"k8s.io/initial-events-end":"true"}}}}`+"\n", k.apiVersion, k.name)
	}
	var renewals <-chan time.Time
	if k == a.kinds[nodeLeases] {
		renewals = time.Tick(renewEvery)
	}
	for change, version := a.change, 2; ; version++ {
		w.(http.Flusher).Flush()
		select {
		case <-r.Context().Done():
			return
		case <-renewals:
			send("MODIFIED", version)
		case <-change:
			if change = nil; k.count > 0 && r.FormValue("resourceVersion") != "2" {
				send("MODIFIED", version)
				w.(http.Flusher).Flush()
				a.changed.Done()
			}
		}
	}
}
