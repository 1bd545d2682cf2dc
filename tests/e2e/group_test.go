package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/backup"
	"github.com/cleat/cleat/tests/internal/cluster"
)

func TestGroupSnapshots(t *testing.T) {
	c := cluster.Shared(t)
	for name, test := range map[string]func(*testing.T, *cluster.Cluster){"members outlast their group": membersOutlastGroup, "two nodes": groupOnTwoNodes} {
		c.Run(name, func(t *testing.T, c *cluster.Cluster) {
			t.Parallel()
			c.Apply(`{apiVersion: groupsnapshot.storage.k8s.io/v1, kind: VolumeGroupSnapshotClass, metadata: {name: $NAMESPACE}, driver: ebs.csi.aws.com, deletionPolicy: Retain}`)
			for _, claim := range []string{"data", "log"} {
				c.CreateClaim(cluster.Claim{Name: claim, Edit: func(claim *corev1.PersistentVolumeClaim) { claim.Labels = map[string]string{"app": "db"} }})
			}
			test(t, c)
		})
	}
}

// membersOutlastGroup does as Velero does: it keeps only the members' ids, and imports each by itself to restore or delete it.
func membersOutlastGroup(t *testing.T, c *cluster.Cluster) {
	c.RunPod(cluster.Pod{Name: "app", Claim: "data", Node: cluster.Node1, Edit: func(pod *corev1.Pod) {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "log"}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "log", VolumeSource: source})
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: "log", MountPath: "/log"})
	}})
	c.Exec("app", "echo precious >/data/file; sync /data/file /data")
	group, ids := backUpUnevenly(c), map[string]string{}
	contents := []string{"delete", "--timeout=2m", "volumegroupsnapshotcontent/" +
		c.Kubectl("get", "volumegroupsnapshot", group.Name, "--output=jsonpath={.status.boundVolumeGroupSnapshotContentName}")}
	for _, member := range group.Members {
		ids[member.Claim] = waitSnapshot(c, member.Snapshot)
		contents = append(contents, "volumesnapshotcontent/"+snapshotStatus(c, member.Snapshot, "boundVolumeSnapshotContentName"))
	}
	c.Kubectl("delete", "volumegroupsnapshot", group.Name, "--timeout=2m")
	c.Kubectl(contents...)

	importSnapshot(c, "data", ids["data"])
	importSnapshot(c, "log", ids["log"])
	waitSnapshot(c, "data")
	c.CreateClaim(cluster.Claim{Name: "restored", Edit: func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new("snapshot.storage.k8s.io"), Kind: "VolumeSnapshot", Name: "data"}
	}})
	c.CreatePod(cluster.Pod{Name: "reader", Claim: "restored", Script: "cat /data/file"})
	if got := c.WaitSucceeded("reader"); strings.TrimSpace(got) != "precious" {
		t.Errorf("the restored member holds %q", got)
	}
	for _, name := range []string{"data", "log"} {
		waitSnapshot(c, name)
		c.Must(isState(c.EC2.Snapshot(ids[name]).State, ec2sim.Completed))
		c.Kubectl("patch", "volumesnapshotcontent", c.Namespace+"-"+name, "--type=merge", `--patch={"spec": {"deletionPolicy": "Delete"}}`)
		c.Kubectl("delete", "volumesnapshot", name, "--timeout=2m")
		c.Eventually("the member is deleted", func() error { return isState(c.EC2.Snapshot(ids[name]).State, ec2sim.Deleted) })
	}
}

// backUpUnevenly has one member ready before the other, as volumes of different sizes are.
func backUpUnevenly(c *cluster.Cluster) (group backup.Group) {
	waitUntil := func(what string, done func() bool) {
		c.Eventually(what, func() error {
			var listing backup.Listing
			c.Must(json.Unmarshal([]byte(c.Cleat("backups", "--output=json")), &listing))
			if group = listing.Items[0].Groups[0]; !done() {
				return fmt.Errorf("the group is %s, with %+v", group.State, group.Members)
			}
			return nil
		})
	}
	finishLog, finishData := c.EC2.Stall(ec2sim.WorkSnapshot, c.VolumeID("log")), c.EC2.Stall(ec2sim.WorkSnapshot, c.VolumeID("data"))
	c.Cleat("backup", "pod/app", "--class="+c.Namespace, "--wait=false")
	waitUntil("the group has its members", func() bool { return group.State == backup.Pending })
	finishLog()
	waitUntil("only the log is ready", func() bool { return group.State == backup.Pending && group.Members[1].Ready })
	finishData()
	waitUntil("the group is ready", func() bool { return group.State == backup.Ready })
	return group
}

func groupOnTwoNodes(t *testing.T, c *cluster.Cluster) {
	c.CreatePod(cluster.Pod{Name: "data", Claim: "data", Node: cluster.Node1})
	c.RunPod(cluster.Pod{Name: "log", Claim: "log", Node: cluster.Node2})
	c.WaitReady("data")
	c.Apply(`{apiVersion: groupsnapshot.storage.k8s.io/v1, kind: VolumeGroupSnapshot, metadata: {name: both},
  spec: {volumeGroupSnapshotClassName: $NAMESPACE, source: {selector: {matchLabels: {app: db}}}}}`)
	c.Eventually("the group says why it is refused", func() error {
		if got := c.Kubectl("get", "volumegroupsnapshot/both", "--output=jsonpath={.status.error.message}"); !strings.Contains(got, "one group for each pod") {
			return fmt.Errorf("its error is %q", got)
		}
		return nil
	})
	for _, claim := range []string{"data", "log"} {
		if taken := appliedTo(c, c.VolumeID(claim), "CreateSnapshot", "CreateSnapshots"); taken > 0 {
			t.Errorf("EC2 took %d snapshots of %s", taken, claim)
		}
	}
	c.Kubectl("delete", "volumegroupsnapshot/both", "--timeout=2m")
}
