package e2e

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/testutil/testenv"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// TestCodes holds the gRPC codes that Cleat gives against what the real sidecars make of them. It runs no pod.
func TestCodes(t *testing.T) {
	c := cluster.Shared(t)
	for name, test := range map[string]func(*testing.T, *cluster.Cluster){
		"create InvalidArgument":    createIsRefused(`{blockSize: "3000"}`, "Retries will be delayed. rpc error: code = InvalidArgument"),
		"create OutOfRange":         createIsRefused(`{type: st1}`, "code = OutOfRange"),
		"create PermissionDenied":   createIsRetried("UnauthorizedOperation", "PermissionDenied"),
		"create FailedPrecondition": createIsRetried("InvalidKMSKey.InvalidState", "FailedPrecondition"),
		"create ResourceExhausted":  createIsRescheduled,
		"create Unavailable":        createIsSeenThrough,

		"expand OutOfRange":         sizeIsWithdrawn("70Ti", "", "OutOfRange"),
		"expand FailedPrecondition": sizeIsWithdrawn("9Gi", "VolumeModificationSizeLimitExceeded", "FailedPrecondition"),
		"expand PermissionDenied":   sizeIsWithdrawn("9Gi", "UnauthorizedOperation", "PermissionDenied"),
		"expand, stale status":      staleStatusIsGrownAgain,
		"expand catches up":         cappedIOPSCatchUp,

		"modify too small":          classIsWithdrawn(`{type: io2, iops: "400"}`, "", "InvalidArgument"),
		"modify over quota":         classIsWithdrawn(`{throughput: "250"}`, "MaxIOPSLimitExceeded", "InvalidArgument"),
		"modify FailedPrecondition": classIsWithdrawn(`{throughput: "250"}`, "IncorrectState", "FailedPrecondition"),
		"modify Unavailable":        classIsSeenThrough,

		"snapshot over quota": refusedSnapshotCanBeDeleted,
	} {
		c.Run(name, func(t *testing.T, c *cluster.Cluster) {
			t.Parallel()
			test(t, c)
		})
	}
}

// claimOfClass makes the claim "data" with a StorageClass of its own.
func claimOfClass(c *cluster.Cluster, parameters, bindingMode string, annotations map[string]string) {
	c.Apply(fmt.Sprintf(`
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: %s}
provisioner: ebs.csi.aws.com
allowVolumeExpansion: true
volumeBindingMode: %s
parameters: %s
`, c.Namespace, bindingMode, parameters))
	c.CreateClaim(cluster.Claim{Name: "data", Class: c.Namespace, Edit: func(claim *corev1.PersistentVolumeClaim) { claim.Annotations = annotations }})
}

func boundVolume(c *cluster.Cluster, parameters string) (id string) {
	claimOfClass(c, parameters, "Immediate", nil)
	id = c.VolumeID("data")
	c.Kubectl("wait", "pvc/data", "--for=jsonpath={.status.phase}=Bound")
	return id
}

// failCalls gives the fault to the calls of an action that have this value among their parameters, until heal is called.
func failCalls(t *testing.T, c *cluster.Cluster, action, value string, fault ec2sim.Fault) (heal func()) {
	heal = c.EC2.Intercept(func(call ec2sim.Call) ec2sim.Fault {
		for _, values := range call.Params {
			if call.Action == action && slices.Contains(values, value) {
				return fault
			}
		}
		return ec2sim.Fault{}
	})
	t.Cleanup(heal)
	return heal
}

// refuseModifications answers the volume's modifications that match with the code, and lists those that were sent.
func refuseModifications(t *testing.T, c *cluster.Cluster, id, code string, match func(url.Values) bool) (sent func() []url.Values) {
	matches := func(call ec2sim.Call) bool {
		return call.Action == "ModifyVolume" && call.Params.Get("VolumeId") == id && match(call.Params)
	}
	t.Cleanup(c.EC2.Intercept(func(call ec2sim.Call) ec2sim.Fault {
		if matches(call) {
			return ec2sim.Fault{Code: code}
		}
		return ec2sim.Fault{}
	}))
	return func() (requests []url.Values) {
		for _, call := range c.EC2.Calls("ModifyVolume") {
			if matches(call) {
				requests = append(requests, call.Params)
			}
		}
		return requests
	}
}

// wantNoRetry takes the requests for a change since its withdrawal. One may have been on its way, with the claim already read.
func wantNoRetry(t *testing.T, requests []url.Values) {
	t.Helper()
	if len(requests) > 1 {
		t.Errorf("a withdrawn change is still sent: %v", requests)
	}
}

func volumesOfNamespace(c *cluster.Cluster) []ec2sim.Volume {
	return slices.DeleteFunc(c.EC2.Volumes(), func(v ec2sim.Volume) bool { return v.Tags["kubernetes.io/created-for/pvc/namespace"] != c.Namespace })
}

func hasValue[T comparable](got, want T) error {
	if got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}

// waitShape also checks that one modification made it.
func waitShape(t *testing.T, c *cluster.Cluster, id string, want ec2sim.Shape) {
	t.Helper()
	c.Eventually("the volume has grown", func() error { return hasValue(c.EC2.Volume(id).GiB, want.GiB) })
	if got, made := c.EC2.Volume(id).Shape, appliedTo(c, id, "ModifyVolume"); got != want || made != 1 {
		t.Errorf("the volume is %+v after %d modifications, want %+v after one", got, made, want)
	}
}

func createIsRefused(parameters, event string) func(*testing.T, *cluster.Cluster) {
	return func(t *testing.T, c *cluster.Cluster) {
		claimOfClass(c, parameters, "Immediate", nil)
		c.WaitEvent("data", event)
		if made := volumesOfNamespace(c); len(made) > 0 {
			t.Errorf("there is a volume: %+v", made)
		}
	}
}

func createIsRetried(ec2Code, code string) func(*testing.T, *cluster.Cluster) {
	return func(t *testing.T, c *cluster.Cluster) {
		heal := failCalls(t, c, "CreateVolume", c.Namespace, ec2sim.Fault{Code: ec2Code})
		claimOfClass(c, "{}", "Immediate", nil)
		c.WaitEvent("data", "code = "+code)
		heal()
		if id, made := c.VolumeID("data"), volumesOfNamespace(c); len(made) != 1 || made[0].ID != id {
			t.Errorf("the claim has %s, of the volumes %+v", id, made)
		}
	}
}

func createIsRescheduled(t *testing.T, c *cluster.Cluster) {
	const selectedNode = "volume.kubernetes.io/selected-node"
	failCalls(t, c, "CreateVolume", c.Namespace, ec2sim.Fault{Code: "InsufficientVolumeCapacity"})
	claimOfClass(c, "{}", "WaitForFirstConsumer", map[string]string{selectedNode: cluster.Node1})
	c.WaitEvent("data", "code = ResourceExhausted")
	c.Eventually("the scheduler may pick another node", func() error { return hasValue(c.Claim("data").Annotations[selectedNode], "") })
}

// createIsSeenThrough deletes a claim whose volume EC2 has made without saying so.
func createIsSeenThrough(t *testing.T, c *cluster.Cluster) {
	heal := failCalls(t, c, "CreateVolume", c.Namespace, ec2sim.Fault{After: true, Code: "InternalFailure"})
	claimOfClass(c, "{}", "Immediate", nil)
	c.WaitEvent("data", "code = Unavailable")
	made := volumesOfNamespace(c)
	if len(made) != 1 {
		t.Fatalf("the volumes are %+v, want one", made)
	}
	c.DeleteClaim("data")
	heal()
	c.Eventually("the volume is deleted", func() error { return hasValue(appliedTo(c, made[0].ID, "DeleteVolume"), 1) })
}

func sizeIsWithdrawn(size, ec2Code, code string) func(*testing.T, *cluster.Cluster) {
	return func(t *testing.T, c *cluster.Cluster) {
		id := boundVolume(c, "{}")
		refused := refuseModifications(t, c, id, ec2Code, func(p url.Values) bool { return p.Get("Size") != "2" })
		c.Resize("data", size)
		c.WaitEvent("data", "code = "+code)
		c.Resize("data", "2Gi")
		before := len(refused())
		waitShape(t, c, id, ec2sim.Shape{Type: "gp3", GiB: 2, IOPS: 3000, Throughput: 125})
		wantNoRetry(t, refused()[before:])
	}
}

func staleStatusIsGrownAgain(t *testing.T, c *cluster.Cluster) {
	id := boundVolume(c, "{}")
	c.Kubectl("annotate", "pvc", "data", "ebs.csi.aws.com/resize-repair=off")
	c.Kubectl("patch", "pvc", "data", "--subresource=status",
		`--patch={"status": {"allocatedResources": {"storage": "1Gi"}, "allocatedResourceStatuses": {"storage": "NodeResizePending"}}}`)
	c.Resize("data", "2Gi")
	c.Kubectl("annotate", "pvc", "data", "ebs.csi.aws.com/resize-repair-")
	waitShape(t, c, id, ec2sim.Shape{Type: "gp3", GiB: 2, IOPS: 3000, Throughput: 125})
}

func cappedIOPSCatchUp(t *testing.T, c *cluster.Cluster) {
	id := boundVolume(c, `{iops: "6000", throughput: "1000"}`)
	c.Resize("data", "20Gi")
	waitShape(t, c, id, ec2sim.Shape{Type: "gp3", GiB: 20, IOPS: 6000, Throughput: 1000})
}

func nameAttributesClass(t *testing.T, c *cluster.Cluster, parameters string) {
	if !strings.Contains(c.Kubectl("get", "--raw=/apis/storage.k8s.io/v1"), `"volumeattributesclasses"`) {
		testenv.Missing(t, "needs VolumeAttributesClasses, which Kubernetes has from 1.34")
	}
	c.Apply(fmt.Sprintf(`
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata: {name: %s}
driverName: ebs.csi.aws.com
parameters: %s
`, c.Namespace, parameters))
	c.Kubectl("patch", "pvc", "data", fmt.Sprintf(`--patch={"spec": {"volumeAttributesClassName": %q}}`, c.Namespace))
}

func classIsWithdrawn(parameters, ec2Code, code string) func(*testing.T, *cluster.Cluster) {
	return func(t *testing.T, c *cluster.Cluster) {
		id := boundVolume(c, "{}")
		refused := refuseModifications(t, c, id, ec2Code, func(p url.Values) bool { return p.Has("Throughput") })
		nameAttributesClass(t, c, parameters)
		c.WaitEvent("data", "code = "+code)
		c.Kubectl("patch", "pvc", "data", `--patch={"spec": {"volumeAttributesClassName": null}}`)
		before := len(refused())
		c.Resize("data", "4Gi")
		c.WaitEvent("data", "VolumeModifyCanceled")
		waitShape(t, c, id, ec2sim.Shape{Type: "gp3", GiB: 4, IOPS: 3000, Throughput: 125})
		wantNoRetry(t, refused()[before:])
		if slices.ContainsFunc(refused(), func(p url.Values) bool { return p.Has("Size") }) {
			t.Errorf("the withdrawn class was sent with the new size: %v", refused())
		}
	}
}

func classIsSeenThrough(t *testing.T, c *cluster.Cluster) {
	id := boundVolume(c, "{}")
	heal := failCalls(t, c, "CreateTags", id, ec2sim.Fault{Code: "InternalFailure"})
	nameAttributesClass(t, c, `{tagSpecification_1: "team=db"}`)
	c.WaitEvent("data", "Still modifying")
	heal()
	c.WaitEvent("data", "VolumeModifySuccessful")
	if tags := c.EC2.Volume(id).Tags; tags["team"] != "db" {
		t.Errorf("the tags are %v", tags)
	}
}

func refusedSnapshotCanBeDeleted(t *testing.T, c *cluster.Cluster) {
	failCalls(t, c, "CreateSnapshot", boundVolume(c, "{}"), ec2sim.Fault{Code: "SnapshotLimitExceeded"})
	takeSnapshot(c, "data")
	c.Eventually("the snapshot is refused", func() error {
		return hasValue(strings.Contains(snapshotStatus(c, "data", "error"), "code = FailedPrecondition"), true)
	})
	c.Kubectl("delete", "volumesnapshot", "data", "--timeout=2m")
}
