// Package apitest is a Kubernetes API in memory, for testing the commands that write. It has versions, preconditions,
// finalizers and dry runs, can kill its client at any write, and works inside testing/synctest.
package apitest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

// Namespace is the only one. Objects are known as RESOURCE/NAME, such as "pods/db-0".
const Namespace = "shop"

// Object is a stored object.
type Object struct{ *unstructured.Unstructured }

// Text returns the field at a path with dots, or "". It is empty for an object that does not exist.
func (o Object) Text(path string) string {
	if o.Exists() {
		if value, found, _ := unstructured.NestedFieldNoCopy(o.Object, strings.Split(path, ".")...); found {
			return fmt.Sprint(value)
		}
	}
	return ""
}

// Exists reports whether there is such an object.
func (o Object) Exists() bool { return o.Unstructured != nil }

// Deleting reports whether the object waits for its finalizers.
func (o Object) Deleting() bool { return o.Exists() && o.GetDeletionTimestamp() != nil }

// API is the server. It serves one request at a time.
type API struct {
	// Controllers stands for the rest of the cluster. It runs after each request.
	Controllers func()
	// Admit may refuse a request such as "create pods/db-0", or change the object that it stores.
	Admit func(request string, o Object) error
	// Writes lists the requests that were not dry runs.
	Writes []string

	t       testing.TB
	objects map[string]Object
	// results has what each Put last gave. The controllers repeat themselves after every request, and this makes that cheap.
	results map[string]Object
	version int
	kill    *kill
}

// kill ends the client at a write, before or after that takes effect. An interrupt only cancels its context.
type kill struct {
	at                       int
	applied, interrupt, done bool
	cancel                   context.CancelFunc
}

// New returns an API with no objects.
func New(t testing.TB) *API {
	return &API{t: t, objects: map[string]Object{}, results: map[string]Object{}, Controllers: func() {}, Admit: func(string, Object) error { return nil }}
}

// Scope returns a client.
func (a *API) Scope() workload.Scope {
	cluster, err := kubeapi.New(&rest.Config{Host: "http://api.invalid", Transport: a, ContentConfig: rest.ContentConfig{ContentType: "application/json"}})
	a.Must(err)
	return workload.Scope{Cluster: cluster, Namespace: Namespace}
}

// Must fails the test on an error.
func (a *API) Must(err error) {
	a.t.Helper()
	if err != nil {
		a.t.Fatal(err)
	}
}

// Want checks fields, given as paths and values in turn.
func (a *API) Want(key string, pathsAndValues ...string) {
	a.t.Helper()
	for pair := range slices.Chunk(pathsAndValues, 2) {
		if got := a.Get(key).Text(pair[0]); got != pair[1] {
			a.t.Errorf("%s has %s %q, want %q; the writes were %q", key, pair[0], got, pair[1], a.Writes)
		}
	}
}

// WantRefusal checks that an error has a text, and that nothing was written.
func (a *API) WantRefusal(err error, text string) {
	a.t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) || len(a.Writes) > 0 {
		a.t.Errorf("got the error %v and the writes %q, want %q and none", err, a.Writes, text)
	}
}

// Get returns an object, which need not exist.
func (a *API) Get(key string) Object { return a.objects[key] }

// All returns the objects of a resource, by name.
func (a *API) All(resource string) (all []Object) {
	for _, key := range slices.Sorted(maps.Keys(a.objects)) {
		if strings.HasPrefix(key, resource+"/") {
			all = append(all, a.objects[key])
		}
	}
	return all
}

// Put creates an object, or merges YAML fields into it.
func (a *API) Put(key, format string, args ...any) Object {
	a.t.Helper()
	fields := fmt.Sprintf("{"+format+"}", args...)
	if o := a.objects[key]; o.Exists() && a.results[key+fields] == o {
		return o
	}
	patch, err := yaml.YAMLToJSON([]byte(fields))
	a.Must(err)
	a.results[key+fields] = a.store(key, a.merged(a.objects[key], patch))
	return a.results[key+fields]
}

// Delete deletes an object, as far as its finalizers allow.
func (a *API) Delete(key string) {
	if o := a.objects[key]; o.Exists() && !o.Deleting() {
		a.Put(key, "metadata: {deletionTimestamp: %q}", metav1.Now().UTC().Format(time.RFC3339))
	}
}

func (a *API) merged(o Object, patch []byte) Object {
	before := []byte("{}")
	if o.Exists() {
		before, _ = json.Marshal(o.Object)
	}
	after, err := jsonpatch.MergePatch(before, patch)
	a.Must(err)
	result := Object{&unstructured.Unstructured{}}
	a.Must(utiljson.Unmarshal(after, &result.Object))
	return result
}

func (a *API) store(key string, o Object) Object {
	old := a.objects[key]
	if old.Exists() && reflect.DeepEqual(old.Object, o.Object) {
		return old
	}
	a.version++
	if !old.Exists() {
		resource, name, _ := strings.Cut(key, "/")
		o.SetName(name)
		o.SetUID(types.UID(fmt.Sprint("uid-", a.version)))
		o.SetCreationTimestamp(metav1.Now())
		if !slices.Contains([]string{"persistentvolumes", "nodes", "namespaces"}, resource) {
			o.SetNamespace(Namespace)
		}
	}
	if o.Text("spec") != old.Text("spec") {
		o.SetGeneration(o.GetGeneration() + 1)
	}
	o.SetResourceVersion(fmt.Sprint(a.version))
	if a.objects[key] = o; o.Deleting() && len(o.GetFinalizers()) == 0 {
		delete(a.objects, key)
	}
	return o
}

var (
	apiPath   = regexp.MustCompile(`^/apis?/((?:[^/]+/)?v1)(?:/namespaces/[^/]+)?/([a-z]+)(?:/([^/]+))?(/eviction)?$`)
	errKilled = errors.New("the client was killed")
)

// RoundTrip implements http.RoundTripper.
func (a *API) RoundTrip(r *http.Request) (*http.Response, error) {
	k, writes := a.kill, r.Method != http.MethodGet && !r.URL.Query().Has("dryRun")
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
		writes = writes && !strings.Contains(string(body), `"dryRun"`)
	}
	if k != nil && k.done && !k.interrupt {
		return nil, errKilled
	} else if r.Context().Err() != nil {
		return nil, r.Context().Err()
	}
	dies := k != nil && !k.done && writes && len(a.Writes) == k.at
	if dies {
		k.done = true
		if k.cancel(); !k.applied {
			return nil, errKilled
		}
	}
	answer, err := a.serve(r, body, writes)
	if a.Controllers(); dies && !k.interrupt {
		return nil, errKilled
	}
	reply := httptest.NewRecorder()
	reply.Header().Set("Content-Type", "application/json")
	if failure, ok := errors.AsType[*apierrors.StatusError](err); ok {
		failure.ErrStatus.Kind, failure.ErrStatus.APIVersion = "Status", "v1"
		answer = failure.ErrStatus
		reply.WriteHeader(int(failure.ErrStatus.Code))
	}
	a.Must(json.NewEncoder(reply).Encode(answer))
	return reply.Result(), nil
}

func (a *API) serve(r *http.Request, body []byte, writes bool) (any, error) {
	path := apiPath.FindStringSubmatch(r.URL.Path)
	resource, name := schema.GroupResource{Resource: path[2]}, path[3]
	verb := map[string]string{http.MethodGet: "get", http.MethodPost: "create", http.MethodPatch: "patch", http.MethodDelete: "delete"}[r.Method]
	var sent Object
	var options metav1.DeleteOptions
	switch {
	case path[4] != "":
		verb = "evict"
		a.Must(json.Unmarshal(body, &struct{ DeleteOptions *metav1.DeleteOptions }{&options}))
	case verb == "delete":
		a.Must(json.Unmarshal(body, &options))
	case verb == "create":
		sent = a.merged(Object{}, body)
		name = sent.GetName()
	case verb == "patch":
		sent = a.merged(a.objects[resource.Resource+"/"+name], body)
		options.Preconditions = &metav1.Preconditions{UID: new(sent.GetUID()), ResourceVersion: new(sent.GetResourceVersion())}
	}
	key := resource.Resource + "/" + name
	if err := a.Admit(verb+" "+key, sent); err != nil {
		return nil, err
	}
	stored, wanted := a.objects[key], cmp.Or(options.Preconditions, &metav1.Preconditions{})
	if writes {
		a.Writes = append(a.Writes, verb+" "+key)
	}
	switch {
	case name == "":
		return a.list(r, path[1], resource.Resource), nil
	case verb == "create" && stored.Exists():
		return nil, apierrors.NewAlreadyExists(resource, name)
	case verb != "create" && !stored.Exists():
		return nil, apierrors.NewNotFound(resource, name)
	case wanted.UID != nil && *wanted.UID != stored.GetUID(), wanted.ResourceVersion != nil && *wanted.ResourceVersion != stored.GetResourceVersion():
		return nil, apierrors.NewConflict(resource, name, errors.New("the object has been modified"))
	case verb == "get":
		return stored.Object, nil
	case sent.Exists() && writes:
		return a.store(key, sent).Object, nil
	case sent.Exists():
		return sent.Object, nil
	case writes:
		if ptr.Deref(options.PropagationPolicy, "") == metav1.DeletePropagationOrphan {
			a.Put(key, "metadata: {finalizers: [orphan]}")
		}
		a.Delete(key)
	}
	return map[string]any{"kind": "Status", "apiVersion": "v1", "status": metav1.StatusSuccess}, nil
}

func (a *API) list(r *http.Request, apiVersion, resource string) map[string]any {
	byLabel, err := labels.Parse(r.URL.Query().Get("labelSelector"))
	a.Must(err)
	byField := fields.ParseSelectorOrDie(r.URL.Query().Get("fieldSelector"))
	items := []any{}
	for _, o := range a.All(resource) {
		if byLabel.Matches(labels.Set(o.GetLabels())) && byField.Matches(fields.Set{"spec.nodeName": o.Text("spec.nodeName")}) {
			items = append(items, o.Object)
		}
	}
	// Typed clients know the kind that they asked for.
	if strings.Contains(apiVersion, "snapshot") {
		return map[string]any{"items": items, "kind": "SnapshotList", "apiVersion": apiVersion}
	}
	return map[string]any{"items": items}
}

// A Scenario is a command in a new cluster.
type Scenario struct {
	*API
	Run func(context.Context) error
	// Stopped, if set, checks the cluster just after the command was killed or interrupted. Finished checks it in the end.
	Stopped  func(interrupted bool)
	Finished func()
}

// KillAtEachWrite runs a command undisturbed. Then for each of its writes it runs it again in a new cluster, killed before the write,
// killed after it, or interrupted, and then once more to its end.
func KillAtEachWrite(t *testing.T, setup func(*testing.T) Scenario) {
	var writes []string
	synctest.Test(t, func(t *testing.T) {
		scenario := setup(t)
		scenario.Must(scenario.Run(t.Context()))
		scenario.Finished()
		if writes = scenario.Writes; len(writes) == 0 {
			t.Fatal("the command writes nothing")
		}
	})
	for at, write := range writes {
		for how, k := range map[string]kill{"killed before": {}, "killed after": {applied: true}, "interrupted at": {applied: true, interrupt: true}} {
			t.Run(fmt.Sprint(how, " ", at, " ", write), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					scenario := setup(t)
					var ctx context.Context
					ctx, k.cancel = context.WithCancel(t.Context())
					k.at, scenario.kill = at, &k
					_ = scenario.Run(ctx)
					scenario.kill = nil
					// The cluster does not wait for the second run.
					for range 10 {
						scenario.Controllers()
						time.Sleep(time.Second)
					}
					if scenario.Stopped != nil {
						scenario.Stopped(k.interrupt)
					}
					scenario.Must(scenario.Run(t.Context()))
					scenario.Finished()
				})
			})
		}
	}
}
