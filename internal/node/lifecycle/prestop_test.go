//go:build linux

package lifecycle

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

func namedNode(name, taint string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: taint}}}}
}

func attachment(name, driver, node string) *storagev1.VolumeAttachment {
	return &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: storagev1.VolumeAttachmentSpec{Attacher: driver, NodeName: node}}
}

func startPreStop(t *testing.T, api *kubetest.API) <-chan error {
	done := make(chan error, 1)
	go func() { done <- PreStop(t.Context(), api.Client, "worker", slog.New(slog.DiscardHandler)) }()
	return done
}

func wantWaiting(t *testing.T, done <-chan error, want bool) {
	t.Helper()
	time.Sleep(10 * detachCheck)
	if waiting := len(done) == 0; waiting != want {
		t.Fatalf("waiting = %v, want %v", waiting, want)
	}
}

func TestNodeThatStaysIsNotHeldUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		done := startPreStop(t, kubetest.New(t, namedNode("worker", "gpu"), attachment("a", volume.DriverName, "worker")))
		if err := <-done; err != nil {
			t.Fatal(err)
		}
	})
}

func TestATrialWaitsForItsOwnVolumesAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours := attachment("a", kubetest.Trial().String(), "worker")
		api := kubetest.New(t, namedNode("worker", corev1.TaintNodeUnschedulable), ours, attachment("b", volume.DriverName, "worker"))
		api.Client.Driver = kubetest.Trial()
		done := startPreStop(t, api)
		wantWaiting(t, done, true)
		api.Delete(ours)
		wantWaiting(t, done, false)
	})
}

func TestNodeThatLeavesWaitsForItsVolumes(t *testing.T) {
	for name, n := range map[string]*corev1.Node{
		"drained":       namedNode("worker", "node.kubernetes.io/unschedulable"),
		"autoscaler":    namedNode("worker", "ToBeDeletedByClusterAutoscaler"),
		"Karpenter":     namedNode("worker", "karpenter.sh/disrupted"),
		"old Karpenter": namedNode("worker", "karpenter.sh/disruption"),
		"gone":          namedNode("other", "gpu"),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				first, late := attachment("first", volume.DriverName, "worker"), attachment("late", volume.DriverName, "worker")
				api := kubetest.New(t, n, first, attachment("elsewhere", volume.DriverName, "other"), attachment("foreign", "other.csi", "worker"))
				done := startPreStop(t, api)
				wantWaiting(t, done, true)
				api.Put(late)
				api.Delete(first)
				wantWaiting(t, done, true)
				api.Delete(late)
				wantWaiting(t, done, false)
				if err := <-done; err != nil {
					t.Fatal(err)
				}
			})
		})
	}
}

func TestOutageIsWaitedOutAndRefusalIsNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := kubetest.New(t)
		var forbidden atomic.Bool
		api.PrependReactor("list", "volumeattachments", func(clienttesting.Action) (bool, runtime.Object, error) {
			if forbidden.Load() {
				return true, nil, apierrors.NewForbidden(storagev1.Resource("volumeattachments"), "", errors.New("no role"))
			}
			return true, nil, errors.New("the API is down")
		})
		done := startPreStop(t, api)
		wantWaiting(t, done, true)
		forbidden.Store(true)
		if err := <-done; !apierrors.IsForbidden(err) {
			t.Fatalf("got %v", err)
		}
	})
}

func TestEveryPageIsRead(t *testing.T) {
	api := kubetest.New(t)
	api.PrependReactor("list", "volumeattachments", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if action.(clienttesting.ListActionImpl).ListOptions.Continue == "" {
			return true, &storagev1.VolumeAttachmentList{ListMeta: metav1.ListMeta{Continue: "more"}}, nil
		}
		return true, &storagev1.VolumeAttachmentList{Items: []storagev1.VolumeAttachment{*attachment("last", volume.DriverName, "worker")}}, nil
	})
	if names, err := attachments(t.Context(), api.Client, "worker"); err != nil || len(names) != 1 {
		t.Fatalf("got %v, %v", names, err)
	}
}
