package usage

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAnAddressIsKeptButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pod := corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": "ebs-csi-node"}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Ports: []corev1.ContainerPort{{Name: PortName, ContainerPort: 9808}}}}},
			Status:     corev1.PodStatus{Phase: corev1.PodRunning, PodIP: "127.0.0.1"},
		}
		nodes := Nodes{Pods: func(context.Context, metav1.ListOptions) (*corev1.PodList, error) {
			return &corev1.PodList{Items: []corev1.Pod{pod}}, nil
		}}
		want := func(address string) {
			t.Helper()
			if got, err := nodes.address(t.Context(), "node"); got != address || err != nil {
				t.Errorf("got %q, %v; want %q", got, err, address)
			}
		}
		want("127.0.0.1:9808")
		pod.Status.PodIP = "::1"
		want("127.0.0.1:9808")
		time.Sleep(addressTTL)
		want("[::1]:9808")

		time.Sleep(addressTTL)
		pod.Labels["app"] = "cleat-trial-node"
		if got, err := nodes.address(t.Context(), "node"); err == nil {
			t.Errorf("another install's pod was found at %s", got)
		}
		pod.Labels = map[string]string{"app": "ebs-csi-node-gpu", "ebs.csi.aws.com/additional-to": "ebs-csi-node"}
		want("[::1]:9808")
	})
}
