package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"github.com/cleat/cleat/internal/ec2sim"
)

// testEnv is a Kubernetes API, EC2 and a metadata address that never answers, all on loopback.
// The commands are tested through Run, as a user meets them.
type testEnv struct {
	t     testing.TB
	ec2   *ec2sim.Sim
	onEC2 bool
	// vars are replaced in what the test puts into the API, and in what it expects.
	vars          map[string]string
	metadataCalls atomic.Int32
	// apiClockOffset is how far the API server's clock is ahead of the user's. It shifts the Date header and @ago.
	apiClockOffset time.Duration

	mu      sync.Mutex
	objects map[string]map[string]*unstructured.Unstructured // by resource, then by namespace/name
	// apiErrors gives an error status to the requests whose path and query match a pattern.
	apiErrors map[string]int
	requests  []string
	// podReplies holds what the driver's pods answer, by pod/path.
	podReplies map[string]string
}

func newTestEnv(t testing.TB) *testEnv {
	env := &testEnv{
		t: t, ec2: ec2sim.New(ec2sim.Config{Seed: 1}), vars: map[string]string{},
		objects: map[string]map[string]*unstructured.Unstructured{}, apiErrors: map[string]int{}, podReplies: map[string]string{},
	}
	serve := func(h http.Handler) string {
		server := httptest.NewServer(h)
		t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
		return server.URL
	}
	silent := serve(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { env.metadataCalls.Add(1); <-r.Context().Done() }))
	home := t.TempDir()
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") || strings.HasPrefix(name, "KUBERNETES_") {
			t.Setenv(name, "")
		}
	}
	for name, value := range map[string]string{
		"KUBECONFIG": filepath.Join(home, "kubeconfig"), "AWS_CONFIG_FILE": filepath.Join(home, "none"), "AWS_SHARED_CREDENTIALS_FILE": filepath.Join(home, "none"),
		"AWS_ENDPOINT_URL": serve(env.ec2), "AWS_EC2_METADATA_SERVICE_ENDPOINT": silent, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy",
	} {
		t.Setenv(name, value)
	}
	env.must(os.WriteFile(os.Getenv("KUBECONFIG"), fmt.Appendf(nil, `{kind: Config, apiVersion: v1, current-context: shop, clusters: [{name: c, cluster: {server: %q}}],
  contexts: [{name: shop, context: {cluster: c, namespace: shop}}, {name: other, context: {cluster: c, namespace: other}}]}`, serve(env)), 0o600))
	t.Cleanup(func() { env.must(env.ec2.Close()) })
	env.install()
	return env
}

func (env *testEnv) must(err error) {
	env.t.Helper()
	if err != nil {
		env.t.Fatal(err)
	}
}

var agoWord = regexp.MustCompile(`@ago\((\w+)\)`)

func (env *testEnv) expand(text string) string {
	for word, value := range env.vars {
		text = strings.ReplaceAll(text, word, value)
	}
	return agoWord.ReplaceAllStringFunc(text, func(word string) string {
		ago, err := time.ParseDuration(agoWord.FindStringSubmatch(word)[1])
		env.must(err)
		return strconv.Quote(time.Now().Add(env.apiClockOffset - ago).UTC().Format(time.RFC3339))
	})
}

var apiVersions = map[string]string{
	"StorageClass": "storage.k8s.io/v1", "VolumeAttributesClass": "storage.k8s.io/v1", "VolumeAttachment": "storage.k8s.io/v1",
	"CSINode": "storage.k8s.io/v1", "CSIDriver": "storage.k8s.io/v1", "Deployment": "apps/v1", "CronJob": "batch/v1",
	"VolumeSnapshotClass": "snapshot.storage.k8s.io/v1", "VolumeSnapshotContent": "snapshot.storage.k8s.io/v1", "VolumeSnapshot": "snapshot.storage.k8s.io/v1",
	"VolumeGroupSnapshot": "groupsnapshot.storage.k8s.io/v1", "VolumeGroupSnapshotClass": "groupsnapshot.storage.k8s.io/v1",
	"VolumeGroupSnapshotContent": "groupsnapshot.storage.k8s.io/v1", "StatefulSet": "apps/v1", "CustomResourceDefinition": "apiextensions.k8s.io/v1",
}

func identify(object string) (o *unstructured.Unstructured, resource, key string) {
	kind, key, _ := strings.Cut(object, " ")
	o = &unstructured.Unstructured{}
	o.SetKind(kind)
	o.SetAPIVersion(cmp.Or(apiVersions[kind], "v1"))
	namespace, name := filepath.Split(key)
	o.SetNamespace(strings.TrimSuffix(namespace, "/"))
	o.SetName(name)
	plural, _ := meta.UnsafeGuessKindToResource(o.GroupVersionKind())
	return o, plural.Resource, key
}

// put creates an object such as "Pod shop/db", an hour ago and with its name as its UID, or merges YAML into it.
func (env *testEnv) put(object, patch string) {
	env.t.Helper()
	o, resource, key := identify(object)
	o.SetCreationTimestamp(metav1.NewTime(time.Now().Add(env.apiClockOffset - time.Hour)))
	env.must(unstructured.SetNestedField(o.Object, o.GetName(), "metadata", "uid"))
	changes, err := yaml.YAMLToJSON([]byte("{" + env.expand(patch) + "}"))
	env.must(err)
	env.mu.Lock()
	defer env.mu.Unlock()
	before, err := cmp.Or(env.objects[resource][key], o).MarshalJSON()
	env.must(err)
	after, err := jsonpatch.MergePatch(before, changes)
	env.must(cmp.Or(err, o.UnmarshalJSON(after)))
	if env.objects[resource] == nil {
		env.objects[resource] = map[string]*unstructured.Unstructured{}
	}
	env.objects[resource][key] = o
}

func (env *testEnv) remove(objects ...string) {
	env.mu.Lock()
	defer env.mu.Unlock()
	for _, object := range objects {
		_, resource, key := identify(object)
		delete(env.objects[resource], key)
	}
}

var apiPath = regexp.MustCompile(`^/(?:api/v1|apis/([^/]+/v1))(?:/namespaces/([^/]+))?/([a-z]+)(?:/([^/]+))?(?:/proxy(/.*))?$`)

func (env *testEnv) ServeHTTP(rw http.ResponseWriter, r *http.Request) {
	env.mu.Lock()
	defer env.mu.Unlock()
	env.requests = append(env.requests, r.Method+" "+r.URL.RequestURI())
	status, body := env.answer(r)
	rw.Header().Set("Content-Type", "application/json")
	rw.Header().Set("Date", time.Now().Add(env.apiClockOffset).UTC().Format(http.TimeFormat))
	rw.WriteHeader(status)
	if body == nil {
		body, _ = json.Marshal(metav1.Status{
			TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"}, Status: metav1.StatusFailure, Code: int32(status), Message: http.StatusText(status),
		})
	}
	_, _ = rw.Write(body)
}

func (env *testEnv) answer(r *http.Request) (status int, body []byte) {
	for pattern, status := range env.apiErrors {
		if regexp.MustCompile(pattern).MatchString(r.URL.RequestURI()) {
			return status, nil
		}
	}
	_, noSnapshots := env.apiErrors["snapshot.storage"]
	switch r.URL.Path {
	case "/version":
		return http.StatusOK, []byte(`{"gitVersion": "` + cmp.Or(env.vars["$VERSION"], "v1.34.3-eks-1") + `"}`)
	case "/api":
		return http.StatusOK, []byte(`{"versions": ["v1"]}`)
	case "/apis":
		if noSnapshots {
			return http.StatusOK, []byte(`{"groups": []}`)
		}
		groups := `{"name": "snapshot.storage.k8s.io"}, {"name": "velero.io"}`
		if _, noGroups := env.apiErrors["groupsnapshot"]; !noGroups {
			groups += `, {"name": "groupsnapshot.storage.k8s.io", "preferredVersion": {"version": "v1"}}`
		}
		return http.StatusOK, []byte(`{"groups": [` + groups + `]}`)
	}
	path := apiPath.FindStringSubmatch(r.URL.Path)
	if path == nil || r.Method != http.MethodGet {
		return http.StatusMethodNotAllowed, nil
	}
	namespace, resource, name, proxied := path[2], path[3], path[4], path[5]
	switch o := env.objects[resource][strings.TrimPrefix(namespace+"/"+name, "/")]; {
	case proxied != "":
		if text, ok := env.podReplies[strings.Split(name, ":")[1]+proxied]; ok {
			return http.StatusOK, []byte(env.expand(text))
		}
		return http.StatusServiceUnavailable, nil
	case name == "":
		return http.StatusOK, env.page(r, cmp.Or(path[1], "v1"), resource, namespace)
	case o == nil:
		return http.StatusNotFound, nil
	default:
		body, _ = o.MarshalJSON()
		return http.StatusOK, body
	}
}

func (env *testEnv) page(r *http.Request, apiVersion, resource, namespace string) []byte {
	query := r.URL.Query()
	byLabel, _ := labels.Parse(query.Get("labelSelector"))
	byField := fields.ParseSelectorOrDie(query.Get("fieldSelector"))
	limit, _ := strconv.Atoi(query.Get("limit"))
	var list unstructured.UnstructuredList
	if r.Header.Get("Accept") == "application/json" { // typed clients, which also accept protobuf, know the kind that they asked for
		list.SetKind("List")
		list.SetAPIVersion(apiVersion)
	}
	last := ""
	for _, key := range slices.Sorted(maps.Keys(env.objects[resource])) {
		if key <= query.Get("continue") {
			continue
		}
		o := env.objects[resource][key]
		node, _, _ := unstructured.NestedString(o.Object, "spec", "nodeName")
		uid, _, _ := unstructured.NestedString(o.Object, "involvedObject", "uid")
		if (namespace != "" && o.GetNamespace() != namespace) || !byLabel.Matches(labels.Set(o.GetLabels())) ||
			!byField.Matches(fields.Set{"spec.nodeName": node, "involvedObject.uid": uid}) {
			continue
		}
		if limit > 0 && len(list.Items) == limit {
			list.SetContinue(last)
			break
		}
		list.Items, last = append(list.Items, *o), key
	}
	body, _ := list.MarshalJSON()
	return body
}

// result is how a command ended.
type result struct {
	env      *testEnv
	out, err string
	code     int
}

func (env *testEnv) run(args ...string) result { return env.runWith(strings.NewReader(""), args...) }

func (env *testEnv) runWith(in io.Reader, args ...string) result {
	var out, err strings.Builder
	words := []string{"kubectl-cleat"}
	for _, arg := range args {
		words = append(words, env.expand(arg))
	}
	code := Run(env.t.Context(), Process{Args: words, In: in, Out: &out, Err: &err, OnEC2: env.onEC2})
	return result{env, out.String(), err.String(), code}
}

// want checks the exit code, and that either stream has each phrase, or lacks it if it starts with "!". Runs of spaces count as one.
func (r result) want(code int, phrases ...string) result {
	r.env.t.Helper()
	all := regexp.MustCompile(` +`).ReplaceAllString(r.out+r.err, " ")
	if r.code != code {
		r.env.t.Errorf("the exit code is %d, want %d:\n%s%s", r.code, code, r.out, r.err)
	}
	for _, phrase := range phrases {
		if text, absent := strings.CutPrefix(r.env.expand(phrase), "!"); strings.Contains(all, text) == absent {
			r.env.t.Errorf("want %q in:\n%s%s", r.env.expand(phrase), r.out, r.err)
		}
	}
	return r
}
