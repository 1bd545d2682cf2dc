package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/pkg/volume"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// BenchmarkHeldVolumes times a claim's deletion until EC2 is asked: alone, and while the provisioner retries 1,000 held volumes.
func BenchmarkHeldVolumes(b *testing.B) {
	const held, samples = 1000, 10
	c := cluster.ForBenchmark(b, cluster.Options{})
	b.ReportMetric(0, "ns/op")
	timeDeletions := func(name string, pause time.Duration) {
		var times []time.Duration
		for i := range samples {
			claim := fmt.Sprint(name, "-", i)
			id, began := c.VolumeID(claim), time.Now()
			c.DeleteClaim(claim)
			c.Eventually("the volume is deleted", func() error { return isState(c.EC2.Volume(id).State, ec2sim.Deleted) })
			times = append(times, c.CallsFor(id, "DeleteVolume")[0].Start.Sub(began))
			time.Sleep(time.Until(began.Add(pause)))
		}
		b.Log(name, times)
		b.ReportMetric(median(times).Seconds(), "median-s-"+name)
		b.ReportMetric(slices.Max(times).Seconds(), "max-s-"+name)
	}
	c.Provision("alone", samples)
	c.Provision("beside", samples)
	timeDeletions("alone", 0)

	isHeld, last := map[string]bool{}, ""
	for i := range held {
		id := c.EC2.AddVolume(ec2sim.Volume{}).ID
		isHeld[id], last = true, fmt.Sprint("held-", i)
		_, err := c.Client.CoreV1().PersistentVolumes().Create(b.Context(), heldVolume(last, id), metav1.CreateOptions{})
		c.Must(err)
	}
	waitHeld(b, c, last)
	c.WaitEvent(last, hold.Reason)
	since := time.Now()
	// The samples span a whole round of the provisioner's retries.
	timeDeletions("beside", time.Minute/samples)

	for _, call := range c.EC2.Calls() {
		if call.Start.After(since) && slices.ContainsFunc(call.Resources, func(id string) bool { return isHeld[id] }) {
			b.Errorf("%s names a held volume", call.Action)
		}
	}
	if left := len(c.EC2.Volumes()); left != held {
		b.Errorf("EC2 has %d volumes, want the %d that are held", left, held)
	}
	c.WaitEvent(last, "VolumeFailedDelete")
}

// heldVolume is a provisioned volume whose claim is gone.
func heldVolume(name, id string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": volume.DriverName, hold.Annotation: "7d"}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
			AccessModes:                   []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: id}},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			ClaimRef:                      &corev1.ObjectReference{Namespace: metav1.NamespaceDefault, Name: name, UID: "gone"},
		},
	}
}
