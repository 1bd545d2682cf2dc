package e2e

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	verifycluster "github.com/cleat/cleat/internal/kubectl/verify/cluster"
	"github.com/cleat/cleat/internal/kubectl/verify/report"
	"github.com/cleat/cleat/tests/internal/cluster"
)

const cutRun = "20260101-000000-000c07"

// TestVerify makes one whole run, and beside it one that is cut off after its snapshot. The classes say Retain, which cleanup must overcome.
func TestVerify(t *testing.T) {
	c := cluster.Shared(t)
	c.Apply(`
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: $NAMESPACE}
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: Retain
parameters: {csi.storage.k8s.io/fstype: xfs, tagSpecification_1: test=$NAMESPACE}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {name: $NAMESPACE}
driver: ebs.csi.aws.com
deletionPolicy: Retain
parameters: {tagSpecification_1: test=$NAMESPACE}
`)
	p := pluginTest{Cluster: c, t: t}

	config := rest.CopyConfig(c.Config)
	var claims atomic.Int32
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return cutAtSecondClaim{next, &claims} })
	api := &kubeapi.Cluster{Interface: kubernetes.NewForConfigOrDie(config), Dynamic: dynamic.NewForConfigOrDie(config)}
	cut, err := verifycluster.NewPlan(t.Context(), api, verifycluster.Options{RunID: cutRun, Class: c.Namespace, SnapshotClass: c.Namespace, Size: "1Gi"})
	c.Must(err)
	var other sync.WaitGroup
	other.Go(func() {
		if _, err := cut.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "--cleanup") {
			t.Errorf("the run that was cut off ended with %v", err)
		}
	})
	answer, err := askCleat[report.Report](p, 0, "verify", "--aws=off", "--yes", "--size=1Gi", "--storage-class="+c.Namespace, "--snapshot-class="+c.Namespace)
	other.Wait()
	c.Must(err)
	var passed []string
	for _, f := range answer.Findings {
		if t.Logf("%s: %s %v: %s", f.ID, f.Result, f.Timing, f.Seen); f.Result == report.OK && f.Timing.Max > 0 {
			passed = append(passed, f.ID)
		}
	}
	if want := []string{"cluster-write", "cluster-grow", "cluster-snapshot", "cluster-restore", "cluster-move"}; !slices.Equal(passed, want) {
		t.Errorf("%q passed, want %q", passed, want)
	}

	// A user who deletes the namespace first leaves a retained volume and snapshot, with nothing that refers to them.
	c.Kubectl("delete", "namespace", "cleat-verify-"+cutRun)
	if left := c.Kubectl("get", "persistentvolumes,volumesnapshotcontents"); strings.Count(left, "cleat-verify-"+cutRun) != 2 {
		t.Errorf("the run that was cut off should have left a volume and a snapshot:\n%s", left)
	}
	_, _, err = p.cleat("", "verify", "--aws=off", "--cleanup", "--yes")
	c.Must(err)
	if left := c.Kubectl("get", "namespaces,persistentvolumes,volumesnapshotcontents"); strings.Contains(left, "cleat-verify") {
		t.Errorf("something is left:\n%s", left)
	}
	volumes := c.EC2.VolumesTagged("test", c.Namespace)
	if len(volumes) != 3 || slices.ContainsFunc(volumes, func(v ec2sim.Volume) bool { return v.State != ec2sim.Deleted && v.State != ec2sim.Deleting }) {
		t.Errorf("EC2 has had these volumes, want three deleted ones: %+v", volumes)
	}
	if slices.ContainsFunc(c.EC2.Snapshots(), func(s ec2sim.Snapshot) bool { return s.Tags["test"] == c.Namespace }) {
		t.Error("EC2 still has a snapshot")
	}
}

// cutAtSecondClaim refuses the creation of a second claim, and every request after that.
type cutAtSecondClaim struct {
	next   http.RoundTripper
	claims *atomic.Int32
}

func (c cutAtSecondClaim) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method == http.MethodPost && strings.HasSuffix(request.URL.Path, "/persistentvolumeclaims") {
		c.claims.Add(1)
	}
	if c.claims.Load() < 2 {
		return c.next.RoundTrip(request)
	}
	refusal := httptest.NewRecorder()
	refusal.WriteHeader(http.StatusUnauthorized)
	return refusal.Result(), nil
}
