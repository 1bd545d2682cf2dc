package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// TestUndelete runs its cases together, so each also meets the controller's restart at some step.
func TestUndelete(t *testing.T) {
	c := cluster.Fresh(t, cluster.Options{})
	c.Apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: held, annotations: {ebs.csi.aws.com/deletion-hold: 1h}},
  provisioner: ebs.csi.aws.com, volumeBindingMode: WaitForFirstConsumer, allowVolumeExpansion: true, parameters: {csi.storage.k8s.io/fstype: xfs}}`)
	c.Apply(`{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: quick}, driverName: ebs.csi.aws.com, parameters: {throughput: "200"}}`)

	for name, test := range map[string]func(*testing.T, *cluster.Cluster){
		"claim": undeleteClaim, "namespace": undeleteNamespace, "running pod": undeleteUnderPod, "statefulset": undeleteInSet,
		"volume deleted too": undeleteWithVolumeObject, "restart and expiry": holdAcrossRestart,
	} {
		c.Run(name, func(t *testing.T, c *cluster.Cluster) {
			t.Parallel()
			test(t, c)
		})
	}
}

var heldClaim = cluster.Claim{Name: "data", Class: "held", Edit: func(claim *corev1.PersistentVolumeClaim) {
	claim.Labels, claim.Spec.VolumeAttributesClassName = map[string]string{"team": "shop"}, new("quick")
}}

// writePrecious makes the claim "data", with a file that names the test's namespace, and leaves the pod "app" running.
func writePrecious(c *cluster.Cluster) *corev1.PersistentVolume {
	c.CreateClaim(heldClaim)
	c.RunPod(cluster.Pod{Name: "app", Claim: "data"})
	c.Exec("app", "echo "+c.Namespace+" >/data/file; sync")
	return c.PV("data")
}

func waitHeld(t testing.TB, c *cluster.Cluster, name string) (until time.Time) {
	c.Eventually("the PV "+name+" is held", func() error {
		pv, err := c.Client.CoreV1().PersistentVolumes().Get(t.Context(), name, metav1.GetOptions{})
		if err == nil {
			until, err = time.Parse(time.RFC3339, pv.Annotations[hold.UntilAnnotation])
		}
		return err
	})
	return until
}

// wantBack checks that a claim is as it was, and that a pod reads its file.
func wantBack(t *testing.T, c *cluster.Cluster, name, pod string, before *corev1.PersistentVolume) {
	t.Helper()
	claim, pv := c.Claim(name), c.PV(name)
	if claim.DeletionTimestamp != nil || *claim.Spec.StorageClassName != "held" || ptr.Deref(claim.Spec.VolumeAttributesClassName, "") != "quick" {
		t.Errorf("the claim came back as %+v", claim)
	}
	if id := before.Spec.CSI.VolumeHandle; pv.Spec.CSI.VolumeHandle != id || pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
		t.Errorf("the claim has the volume %+v, want %s with the policy Delete", pv.Spec, id)
	}
	if calls := c.CallsFor(before.Spec.CSI.VolumeHandle, "DeleteVolume"); len(calls) > 0 {
		t.Errorf("EC2 was asked to delete the volume: %+v", calls)
	}
	if got := c.Exec(pod, "cat /data/file"); got != c.Namespace {
		t.Errorf("the volume holds %q", got)
	}
}

func undeleteClaim(t *testing.T, c *cluster.Cluster) {
	pv := writePrecious(c)
	c.DeletePod("app")
	c.DeleteClaim("data")
	until := waitHeld(t, c, pv.Name)
	c.WaitEvent(pv.Name, hold.Reason)
	if listing := c.Cleat("volumes"); !strings.Contains(listing, "Held") || !strings.Contains(listing, until.Format(time.RFC3339)) {
		t.Errorf("the volume is held until %s, and the listing is\n%s", until, listing)
	}
	c.Cleat("undelete", "pvc/data")
	c.RunPod(cluster.Pod{Name: "app", Claim: "data"})
	wantBack(t, c, "data", "app", pv)

	// The claim is a whole one again: it grows, and a second deletion is held too.
	c.Resize("data", "2Gi")
	c.Eventually("the claim has grown", func() error {
		if status := c.Claim("data").Status; status.Capacity.Storage().String() != "2Gi" {
			return fmt.Errorf("it has the status %+v", status)
		}
		return nil
	})
	c.DeletePod("app")
	c.DeleteClaim("data")
	waitHeld(t, c, pv.Name)
}

func undeleteNamespace(t *testing.T, c *cluster.Cluster) {
	pv := writePrecious(c)
	c.Kubectl("delete", "namespace", c.Namespace)
	waitHeld(t, c, pv.Name)
	c.Cleat("undelete", "pvc/data")
	c.Eventually("the namespace has its account", func() error {
		_, err := c.Client.CoreV1().ServiceAccounts(c.Namespace).Get(t.Context(), "default", metav1.GetOptions{})
		return err
	})
	c.RunPod(cluster.Pod{Name: "app", Claim: "data"})
	wantBack(t, c, "data", "app", pv)
}

func undeleteUnderPod(t *testing.T, c *cluster.Cluster) {
	pv := writePrecious(c)
	pod := c.WaitReady("app")
	c.DeleteClaim("data")
	c.Cleat("undelete", "pvc/data")
	wantBack(t, c, "data", "app", pv)
	if now := c.WaitReady("app"); now.UID != pod.UID || now.Status.ContainerStatuses[0].RestartCount > 0 || c.Claim("data").Labels["team"] != "shop" {
		t.Errorf("the pod restarted, or the claim lost its labels: %+v, %v", now.Status, c.Claim("data").Labels)
	}
	if calls := c.CallsFor(pv.Spec.CSI.VolumeHandle, "DetachVolume"); len(calls) > 0 {
		t.Errorf("the volume was detached: %+v", calls)
	}
	// This is the restart that would have destroyed the data.
	c.DeletePod("app")
	c.RunPod(cluster.Pod{Name: "app", Claim: "data"})
	wantBack(t, c, "data", "app", pv)
}

func undeleteInSet(t *testing.T, c *cluster.Cluster) {
	c.CreateStatefulSet(cluster.StatefulSet{Name: "db", Claim: heldClaim})
	c.WaitReady("db-0")
	c.Exec("db-0", "echo "+c.Namespace+" >/data/file; sync")
	pv := c.PV("data-db-0")
	c.DeleteClaim("data-db-0")
	c.DeletePod("db-0")
	waitHeld(t, c, pv.Name)
	c.WaitReady("db-0")
	empty := c.PV("data-db-0")

	if _, err := c.TryCleat("no\n", "undelete", "pvc/data-db-0"); err == nil || !strings.Contains(err.Error(), empty.Name) || c.PV("data-db-0").Name != empty.Name {
		t.Fatalf("without a yes, the command must name %s and leave it: %v", empty.Name, err)
	}
	_, err := c.TryCleat("yes\n", "undelete", "pvc/data-db-0")
	c.Must(err)
	c.Cleat("undelete", "pvc/data-db-0", "--yes")
	c.WaitReady("db-0")
	wantBack(t, c, "data-db-0", "db-0", pv)
	if policy := c.Kubectl("get", "pv", empty.Name, "--output=jsonpath={.spec.persistentVolumeReclaimPolicy}"); policy != "Retain" {
		t.Errorf("the replaced volume has the policy %s", policy)
	}
}

func undeleteWithVolumeObject(t *testing.T, c *cluster.Cluster) {
	pv := writePrecious(c)
	c.DeletePod("app")
	c.Kubectl("delete", "pvc/data", "pv/"+pv.Name, "--wait=false")
	waitHeld(t, c, pv.Name)
	c.Cleat("undelete", "pvc/data")
	c.RunPod(cluster.Pod{Name: "app", Claim: "data"})
	wantBack(t, c, "data", "app", pv)
}

func holdAcrossRestart(t *testing.T, c *cluster.Cluster) {
	kept := writePrecious(c)
	brief := c.Provision("brief", 1)[0]
	briefID := c.VolumeID("brief-0")
	c.Kubectl("annotate", "pv", brief, hold.Annotation+"=30s")
	c.DeletePod("app")
	c.DeleteClaim("data")
	c.DeleteClaim("brief-0")
	waitHeld(t, c, kept.Name)
	until := waitHeld(t, c, brief)
	c.KillContainers(cluster.Controller, cluster.Plugin)

	// The brief hold's end shows that the restarted controller deletes, and so that it has chosen to keep the other volume.
	c.Eventually("the briefly held volume is deleted", func() error {
		asked := len(c.CallsFor(briefID, "DeleteVolume")) > 0
		if asked && time.Now().Before(until) {
			t.Fatalf("EC2 was asked to delete the volume before %s", until)
		}
		if state := c.EC2.Volume(briefID).State; state != ec2sim.Deleted {
			return fmt.Errorf("it is %s", state)
		}
		return cluster.Gone(c.Client.CoreV1().PersistentVolumes().Get(t.Context(), brief, metav1.GetOptions{}))
	})
	if _, err := c.TryCleat("", "undelete", "pvc/brief-0"); err == nil || !strings.Contains(err.Error(), "no PersistentVolume is left") {
		t.Errorf("after the hold, undelete says %v", err)
	}
	c.Cleat("undelete", "pvc/data")
	c.RunPod(cluster.Pod{Name: "app", Claim: "data"})
	wantBack(t, c, "data", "app", kept)
}
