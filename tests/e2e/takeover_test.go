package e2e

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// The page's command, whichever way the cluster goes.
const deleteWorkloads = "kubectl -n kube-system delete deployment/ebs-csi-controller daemonset/ebs-csi-node --cascade=foreground"

type takeover struct {
	*cluster.Cluster
	t *testing.T
	// volumes are the ids in EC2, by claim.
	volumes map[string]string
	writer  *writer
}

// TestTakeover follows docs/migration.md for an install whose selectors differ from Cleat's.
// Like most clusters, this one lacks the CRDs of group snapshots, and plain snapshots must work without them.
func TestTakeover(t *testing.T) {
	c := cluster.Fresh(t, cluster.Options{Predecessor: true, Snapshots: true, NoGroupSnapshots: true})
	o := &takeover{c, t, map[string]string{}, &writer{Cluster: c, pod: "app"}}
	c.Apply(predecessorClass)
	startOnNode1(c, cluster.Claim{Name: "data", Class: cluster.XFS}, cluster.Pod{Name: "app", Script: writeForEver})
	startOnNode1(c, cluster.Claim{Name: "ext4", Class: "ebs"}, cluster.Pod{Name: "ext4"})
	startOnNode1(c, cluster.Claim{Name: "block", Class: "ebs", Block: true}, cluster.Pod{Name: "block"})
	paths := map[string]string{"ext4": cluster.MountPath + "/file", "block": cluster.DevicePath}
	for name, path := range paths {
		c.WaitReady(name)
		c.Exec(name, "echo "+name+" >"+path)
	}
	c.WaitReady("app")
	o.writer.wantWriting()
	for _, claim := range []string{"data", "ext4", "block"} {
		o.volumes[claim] = c.VolumeID(claim)
	}
	finishCreate := o.beginCreate("begun")
	kept := o.keptObjects()

	// A Lease counts only where a provisioner could run.
	c.Kubectl("create", "clusterrolebinding", "second-controller", "--clusterrole=system:persistent-volume-provisioner", "--serviceaccount="+c.Namespace+":default")
	holdLease(o.Cluster, c.Namespace, "ebs-csi-aws-com", time.Hour)
	o.switchToCleat(finishCreate)
	o.refusesBesideAnother()
	c.WaitReady("begun")
	if made := c.EC2.VolumesTagged("kubernetes.io/created-for/pvc/name", "begun"); len(made) != 1 || c.VolumeID("begun") != o.volumes["begun"] {
		t.Errorf("the create that began with %s ended with %s, and made %+v", o.volumes["begun"], c.VolumeID("begun"), made)
	}
	if changes := appliedTo(c, o.volumes["data"]); changes > 0 {
		t.Errorf("the takeover made %d changes to the writer's volume", changes)
	}

	c.Resize("data", "2Gi")
	r := resizeTest{c, t, o.volumes["data"]}
	r.waitResized("2Gi")
	r.wantSpace("2Gi")
	o.writer.wantWriting()

	if crds := c.Kubectl("get", "crds"); strings.Contains(crds, "groupsnapshot") {
		t.Errorf("the cluster has group snapshots:\n%s", crds)
	}
	takeSnapshot(c, "data")
	c.Kubectl("delete", "pod", "app", "ext4")
	for _, name := range []string{"data", "ext4", "block"} {
		c.CreatePod(cluster.Pod{Name: name, Claim: name, Node: cluster.Node2})
	}
	for name, path := range paths {
		c.WaitReady(name)
		c.Exec(name, fmt.Sprintf(`test "$(head -c %d %s)" = %s`, len(name), path, name))
	}
	c.WaitReady("data")
	if lines, _ := strconv.Atoi(c.Exec("data", countLines)); lines < o.writer.lines {
		t.Errorf("the moved volume has %d of %d lines", lines, o.writer.lines)
	}
	snapshot := waitSnapshot(c, "data")

	c.Kubectl("delete", "pods,pvc,volumesnapshots", "--all", "--wait=false")
	c.WaitNothingLeft()
	c.Eventually("the snapshot is deleted", func() error { return isState(c.EC2.Snapshot(snapshot).State, ec2sim.Deleted) })

	o.switchBack()
	if now := o.keptObjects(); now != kept {
		t.Errorf("the objects that must be kept were\n%s\nand are\n%s", kept, now)
	}
}

// follow runs commands, each of which must be on the migration page.
func (o *takeover) follow(commands ...string) {
	o.t.Helper()
	for _, command := range commands {
		if _, err := o.Command("", "grep", "-qF", command, "docs/migration.md"); err != nil {
			o.t.Fatalf("docs/migration.md does not have the step %q", command)
		}
		o.Kubectl(strings.Fields(command)[1:]...)
	}
}

func (o *takeover) keptObjects() string {
	return o.Kubectl("get", "--namespace="+cluster.DriverNamespace, "csidriver/ebs.csi.aws.com", "sc/ebs", "sc/xfs", "sa/ebs-csi-controller-sa", "sa/ebs-csi-node-sa",
		`--output=jsonpath={range .items[*]}{.metadata.name} {.metadata.uid} {.metadata.annotations.eks\.amazonaws\.com/role-arn}{"\n"}{end}`)
}

// beginCreate has the other driver ask EC2 for a claim's volume, which stays in creating until finish is called.
func (o *takeover) beginCreate(claim string) (finish func()) {
	finish = o.EC2.Stall(ec2sim.WorkCreate, "")
	startOnNode1(o.Cluster, cluster.Claim{Name: claim, Class: "ebs"}, cluster.Pod{Name: claim})
	o.Eventually("the other driver has begun a create", func() error {
		made := o.EC2.VolumesTagged("kubernetes.io/created-for/pvc/name", claim)
		if len(made) == 0 {
			return errors.New("EC2 has no volume for it")
		}
		o.volumes[claim] = made[0].ID
		return nil
	})
	return finish
}

func (o *takeover) switchToCleat(finishCreate func()) {
	_, err := o.TryKubectl("", "apply", "--server-side", "--force-conflicts", "--dry-run=server", "--kustomize=deploy/kubernetes")
	if err == nil || !strings.Contains(err.Error(), "field is immutable") {
		o.t.Fatalf("an apply over the workloads gives %v, want a refusal of their selectors", err)
	}
	o.follow(deleteWorkloads)
	finishCreate()
	holdLease(o.Cluster, cluster.DriverNamespace, leader.AttacherLease, 15*time.Second)
	o.writer.wantWriting()
	o.Install(cluster.Install{})
	o.WaitDriver()
	o.writer.wantWriting()
}

// refusesBesideAnother gives both a sidecar and the attacher work to do, and then ends the other controller.
func (o *takeover) refusesBesideAnother() {
	o.DeletePod("block")
	if event := o.WaitEvent("begun", string(volume.AnotherController)); !strings.Contains(event.Message, "namespace "+o.Namespace) {
		o.t.Errorf("the refusal does not name the other's namespace: %s", event.Message)
	}
	pv := o.PV("block").Name
	o.Eventually("Kubernetes asks for a detach", func() error {
		if attachments := o.Attachments(pv); len(attachments) != 1 || attachments[0].DeletionTimestamp == nil {
			return fmt.Errorf("the VolumeAttachments are %v", attachments)
		}
		return nil
	})
	o.Consistently("Cleat changes nothing", 3*time.Second, func() error {
		for claim, id := range o.volumes {
			if calls := o.CallsFor(id, "CreateVolume", "AttachVolume", "DetachVolume"); len(calls) > 0 {
				return fmt.Errorf("it sent %s for the claim %s", calls[0].Action, claim)
			}
		}
		return nil
	})
	o.Kubectl("delete", "lease", "ebs-csi-aws-com")
	o.WaitDetached(pv)

	// Without the binding, anyone who may edit the namespace could have written this Lease. The rest of the test runs beside it.
	o.Kubectl("delete", "clusterrolebinding", "second-controller")
	holdLease(o.Cluster, o.Namespace, "ebs-csi-aws-com", time.Hour)
}

func (o *takeover) switchBack() {
	o.follow(
		deleteWorkloads,
		"kubectl delete validatingadmissionpolicybinding,validatingadmissionpolicy -l app.kubernetes.io/part-of=cleat",
		"kubectl delete clusterrolebinding,clusterrole -l app.kubernetes.io/part-of=cleat",
		"kubectl -n kube-system delete lease cleat-controller",
	)
	if left := o.Kubectl("get", "--all-namespaces", "--output=name",
		"validatingadmissionpolicybindings,validatingadmissionpolicies,clusterrolebindings,clusterroles,rolebindings,roles,leases"); strings.Contains(left, "cleat") {
		o.t.Errorf("something of Cleat's is left among\n%s", left)
	}
	o.Kubectl("apply", "--server-side", "--field-manager=eks", "--force-conflicts", "--filename="+cluster.PredecessorManifest)
}

const predecessorClass = `{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: ebs}, provisioner: ebs.csi.aws.com, volumeBindingMode: WaitForFirstConsumer}`

// startOnNode1 makes a claim and its pod, and does not wait.
func startOnNode1(c *cluster.Cluster, claim cluster.Claim, pod cluster.Pod) {
	pod.Claim, pod.Node = claim.Name, cluster.Node1
	c.CreateClaim(claim)
	c.CreatePod(pod)
}

// holdLease writes a Lease as the other driver's controller would.
func holdLease(c *cluster.Cluster, namespace, name string, duration time.Duration) {
	c.Apply(fmt.Sprintf(`
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: %s, namespace: %s}
spec: {holderIdentity: ebs-csi-controller-old, leaseDurationSeconds: %.0f, renewTime: %q}
`, name, namespace, duration.Seconds(), time.Now().UTC().Format(metav1.RFC3339Micro)))
}
