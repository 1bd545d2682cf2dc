package kube_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

const vol volume.ID = "vol-0000000a"

func TestWithoutKubernetes(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	if _, err := kube.Config("", "test"); !errors.Is(err, kube.ErrAbsent) {
		t.Errorf("with nothing: %v", err)
	}
	if _, err := kube.Config(filepath.Join(t.TempDir(), "absent"), "test"); err == nil || !strings.Contains(err.Error(), "--kubeconfig") {
		t.Errorf("with a mistyped path: %v", err)
	}
}

func TestWhatGoesOverTheWire(t *testing.T) {
	var requests []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests = append(requests, strings.TrimSpace(fmt.Sprint(r.Method, " ", r.URL.Path, " ", string(body))))
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"metadata":{"name":"data","uid":"u","resourceVersion":"7","labels":{"kept":"yes"}}}`)
	}))
	defer server.Close()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	must(t, os.WriteFile(path, fmt.Appendf(nil, `{"current-context":"c","contexts":[{"name":"c","context":{"cluster":"c"}}],"clusters":[{"name":"c","cluster":{"server":%q}}]}`, server.URL), 0o600))
	config, err := kube.Config(path, "test")
	must(t, err)
	client, err := kube.NewClient(config)
	must(t, err)

	_, err = kube.Get(t.Context(), client.CSINodes, "a")
	must(t, err)
	claims := client.Claims("apps")
	claim, err := kube.Get(t.Context(), claims, "data")
	must(t, err)
	grow := func(c *corev1.PersistentVolumeClaim) { c.Status.Capacity = kubetest.Size("2Gi") }
	_, err = kube.Patch(t.Context(), claims, claim, grow, "status")
	must(t, err)
	_, err = kube.PatchAnyVersion(t.Context(), claims, claim, grow)
	must(t, err)
	kubetest.Want(t, "requests", requests,
		"GET /apis/storage.k8s.io/v1/csinodes/a",
		"GET /api/v1/namespaces/apps/persistentvolumeclaims/data",
		`PATCH /api/v1/namespaces/apps/persistentvolumeclaims/data/status {"metadata":{"resourceVersion":"7","uid":"u"},"status":{"capacity":{"storage":"2Gi"}}}`,
		`PATCH /api/v1/namespaces/apps/persistentvolumeclaims/data {"metadata":{"uid":"u"},"status":{"capacity":{"storage":"2Gi"}}}`,
	)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestVolumeID(t *testing.T) {
	inTree := func(id string) corev1.PersistentVolumeSource {
		return corev1.PersistentVolumeSource{AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: id}}
	}
	for _, source := range []corev1.PersistentVolumeSource{
		{CSI: &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: " VOL-0000000A"}},
		inTree("vol-0000000a"), inTree("aws:///vol-0000000a"), inTree("aws://us-east-1a/vol-0000000a"),
	} {
		if id, ok := kube.VolumeID(keys.Driver{}, &corev1.PersistentVolumeSpec{PersistentVolumeSource: source}); !ok || id != vol {
			t.Errorf("%v gives %q, %v", source, id, ok)
		}
	}
}

func TestRepeatedEventsHideNoOtherCauseAndStayFresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := kubetest.New(t)
		_, claim := kubetest.Bound("data", vol)
		events := api.Recorder()
		for i := range 100 {
			events.Eventf(claim, corev1.EventTypeWarning, "Throttled", "try %d", i)
			kubetest.Pass(time.Millisecond)
		}
		events.Event(claim, corev1.EventTypeWarning, "QuotaExceeded", "no room")
		kubetest.Pass(31 * time.Second)
		events.Event(claim, corev1.EventTypeWarning, "Throttled", "still")
		synctest.Wait()
		got := api.Events()
		if len(got) > 12 || !slices.Contains(got, "PersistentVolumeClaim/data QuotaExceeded: no room") || !slices.Contains(got, "PersistentVolumeClaim/data Throttled: still") {
			t.Errorf("Events are %q", got)
		}
	})
}

func TestANodesNotices(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*corev1.PersistentVolumeClaim)
		node   string
		want   []string
	}{
		"a claim":       {func(*corev1.PersistentVolumeClaim) {}, "a", []string{"PersistentVolumeClaim/data"}},
		"a namesake":    {func(c *corev1.PersistentVolumeClaim) { c.UID = "another" }, "a", []string{"PersistentVolume/pv-data"}},
		"no attachment": {func(*corev1.PersistentVolumeClaim) {}, "b", nil},
		"a pod's own claim": {func(c *corev1.PersistentVolumeClaim) {
			c.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: "job", Controller: new(true)}}
		}, "a", []string{"PersistentVolumeClaim/data", "Pod/job"}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				pv, claim := kubetest.Bound("data", vol)
				c.change(claim)
				api := kubetest.New(t, pv, claim, kubetest.Attachment(pv, "a"))
				notifier := kube.NewNotifier(kube.InvolvedOnNode(api.Client, c.node), api.Recorder(), kubetest.Log(t))
				notifier.Notify(volume.Subject{Volume: vol}, volume.Notice{Reason: volume.DeadMount, Message: "100% gone"})
				kubetest.StartTask(t, notifier.Run)
				var want []string
				for _, object := range c.want {
					want = append(want, object+" DeadMount: 100% gone")
				}
				kubetest.Want(t, "Events", api.Events(), want...)
			})
		})
	}
}

func TestALeaderThatHasLostItsLeasePatchesNothing(t *testing.T) {
	_, claim := kubetest.Bound("data", vol)
	api, lost := kubetest.New(t, claim), errors.New("the Lease is lost")
	claim, _ = kubetest.Read(api, claim)
	ctx := handover.WithFence(t.Context(), func() error { return lost })
	label := func(c *corev1.PersistentVolumeClaim) { c.Labels = map[string]string{"a": "b"} }
	_, err := kube.Patch(ctx, api.Client.Claims(claim.Namespace), claim, label)
	_, anyVersionErr := kube.PatchAnyVersion(ctx, api.Client.Claims(claim.Namespace), claim, label)
	if !errors.Is(err, lost) || !errors.Is(anyVersionErr, lost) {
		t.Errorf("the errors are %v and %v", err, anyVersionErr)
	}
	kubetest.Want(t, "writes", api.Writes())
}
