package upgrade

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/cluster"
)

// writingPod syncs numbered lines all through the upgrade. It would end at the first error, and is never restarted.
func writingPod(u *upgrade) func() {
	u.CreateClaim(cluster.Claim{Name: "writer", Class: cluster.XFS})
	u.RunPod(cluster.Pod{Name: "writer", Claim: "writer", Node: steadyNode,
		Script: `i=0; while [ ! -e /data/stop ]; do i=$((i+1)); echo $i >>/data/log; sync /data/log; sleep 0.2; done; echo $i; sleep 2`})
	id := u.VolumeID("writer")
	return func() {
		u.Resize("writer", "2Gi")
		u.waitCapacity("writer", "2Gi")
		u.want("the pod has over 1.5 GiB", u.Exec("writer", `echo $(($(stat -f -c '%b * %S' /data) > 3 << 29))`), "1")
		u.want("detaches under the writing pod", len(u.CallsFor(id, "DetachVolume")), 0)
		u.Exec("writer", "touch /data/stop")
		lines, err := strconv.Atoi(strings.TrimSpace(u.WaitSucceeded("writer")))
		u.Must(err)
		u.t.Logf("the pod wrote %d lines", lines)

		u.DeletePod("writer")
		u.RunPod(cluster.Pod{Name: "writer", Claim: "writer", Node: stoppedNode})
		u.Exec("writer", fmt.Sprintf("seq %d | cmp - /data/log", lines))
	}
}

func blockVolume(u *upgrade) func() {
	u.run(cluster.Claim{Name: "block", Block: true}, steadyNode)
	u.Exec("block", "echo first | dd of=/dev/data conv=fsync")
	return func() {
		u.DeletePod("block")
		u.RunPod(cluster.Pod{Name: "block", Claim: "block", Node: stoppedNode})
		u.want("the start of the block volume", u.Exec("block", "head -c 5 /dev/data"), "first")
		// Kubelet's loop device would outlive the node's next stop, and keep the disk open.
		u.DeletePod("block")
		u.WaitDetached(u.PV("block").Name)
	}
}

// readOnlyBlock has the new plugin remove the loop device that the old one made, which it knows only by its label.
func readOnlyBlock(u *upgrade) func() {
	u.CreateClaim(cluster.Claim{Name: "read-only", Block: true})
	u.RunPod(cluster.Pod{Name: "read-only", Claim: "read-only", Node: steadyNode, Edit: func(pod *corev1.Pod) {
		pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	}})
	wantReadOnly := func() {
		u.Exec("read-only", "head -c 512 /dev/data >/dev/null")
		_, err := u.TryExec("read-only", "echo written | dd of=/dev/data conv=fsync")
		u.want("a write fails", err != nil, true)
	}
	wantReadOnly()
	return func() {
		wantReadOnly()
		u.DeletePod("read-only")
		u.WaitDetached(u.PV("read-only").Name) // a loop device that is left would keep the disk busy
	}
}

func iopsRatio(u *upgrade) func() {
	u.Apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: ratio}, provisioner: ebs.csi.aws.com, allowVolumeExpansion: true,
  parameters: {type: io2, iopsPerGB: "50", allowAutoIOPSIncreaseOnModify: "true", csi.storage.k8s.io/fstype: xfs}}`)
	id := u.run(cluster.Claim{Name: "ratio", Class: "ratio", Size: "4Gi"}, steadyNode)
	u.want("the volume's IOPS", u.EC2.Volume(id).IOPS, 200)
	return func() {
		u.Resize("ratio", "6Gi")
		u.waitCapacity("ratio", "6Gi")
		u.want("the grown volume's IOPS", u.EC2.Volume(id).IOPS, 300)
	}
}

func attributesClass(u *upgrade) func() {
	id := u.run(cluster.Claim{Name: "fast"}, steadyNode)
	setThroughput := func(throughput int) {
		class := fmt.Sprint("throughput-", throughput)
		u.Apply(fmt.Sprintf(`{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: %s},
  driverName: ebs.csi.aws.com, parameters: {throughput: "%d"}}`, class, throughput))
		u.Kubectl("patch", "pvc", "fast", fmt.Sprintf(`--patch={"spec": {"volumeAttributesClassName": %q}}`, class))
		u.Kubectl("wait", "pvc/fast", "--for=jsonpath={.status.currentVolumeAttributesClassName}="+class, "--timeout=3m")
		u.want("the volume's throughput", u.EC2.Volume(id).Throughput, throughput)
	}
	setThroughput(200)
	return func() { setThroughput(300) }
}

// snapshots has one that is ready before the upgrade, and one that is pending all through it.
func snapshots(u *upgrade) func() {
	u.Apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: ebs}, driver: ebs.csi.aws.com, deletionPolicy: Delete}`)
	names := []string{"ready", "pending"}
	for _, name := range names {
		id := u.run(cluster.Claim{Name: name}, steadyNode)
		u.Exec(name, "echo "+name+" >/data/file; sync /data/file /data")
		field := "{.status.readyToUse}=true"
		if name == "pending" {
			u.releases, field = append(u.releases, u.EC2.Stall(ec2sim.WorkSnapshot, id)), "{.status.creationTime}"
		}
		u.Apply(fmt.Sprintf(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: %s},
  spec: {volumeSnapshotClassName: ebs, source: {persistentVolumeClaimName: %[1]s}}}`, name))
		u.Kubectl("wait", "volumesnapshot/"+name, "--for=jsonpath="+field, "--timeout=3m")
		u.Exec(name, "echo later >/data/file; sync /data/file")
	}
	return func() {
		for _, name := range names {
			u.run(cluster.Claim{Name: "from-" + name, Edit: func(claim *corev1.PersistentVolumeClaim) {
				claim.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new("snapshot.storage.k8s.io"), Kind: "VolumeSnapshot", Name: name}
			}}, steadyNode)
			u.want("the restored file", u.Exec("from-"+name, "cat /data/file"), name)
		}
		u.want("snapshots in EC2", len(u.EC2.Snapshots()), len(names))
	}
}

// syncedTags relies on Cleat removing only the tags that its record lists.
func syncedTags(u *upgrade) func() {
	id := u.run(cluster.Claim{Name: "tagged"}, steadyNode)
	_, err := u.EC2.Do("CreateTags", map[string]string{"ResourceId.1": id, "Tag.1.Key": "cost", "Tag.1.Value": "by-hand"})
	u.Must(err)
	u.Kubectl("label", "pvc", "tagged", "team=db")
	u.waitTags(id, map[string]string{"team": "db"})
	u.want("the record's version", strings.HasPrefix(u.EC2.Volume(id).Tags["ebs.csi.aws.com/synced-tags"], "1:"), true)
	return func() {
		u.Kubectl("label", "pvc", "tagged", "team-")
		u.waitTags(id, map[string]string{"team": "", "cost": "by-hand"})
	}
}

func autoGrowHistory(u *upgrade) func() {
	id := u.run(cluster.Claim{Name: "growing", Class: cluster.XFS}, steadyNode)
	u.Exec("growing", "fallocate -l 500000000 /data/file")
	growTo := func(limit string) []string {
		u.Kubectl("annotate", "--overwrite", "pvc", "growing", "ebs.csi.aws.com/auto-grow-threshold=10%", "ebs.csi.aws.com/auto-grow-limit="+limit)
		u.waitCapacity("growing", limit)
		return strings.Split(u.Claim("growing").Annotations["ebs.csi.aws.com/auto-grow-history"], ",")
	}
	before := growTo("2Gi")
	return func() {
		if after := growTo("3Gi"); len(before) != 1 || len(after) != 2 || !slices.Contains(after, before[0]) {
			u.t.Errorf("the history went from %q to %q, want one time and then a second beside it", before, after)
		}
		u.want("the volume's GiB", u.EC2.Volume(id).GiB, 3)
	}
}

// finalizers deletes a PV while a pod uses it, so that only the finalizers keep the objects and have the volume deleted.
func finalizers(u *upgrade) func() {
	const finalizer = "external-attacher/ebs-csi-aws-com"
	id := u.run(cluster.Claim{Name: "deleted"}, steadyNode)
	pv := u.PV("deleted")
	u.want("the PV has "+finalizer, slices.Contains(pv.Finalizers, finalizer), true)
	u.want("the VolumeAttachment has "+finalizer, slices.Contains(u.Attachments(pv.Name)[0].Finalizers, finalizer), true)
	u.Kubectl("delete", "pv/"+pv.Name, "pvc/deleted", "--wait=false")
	return func() {
		u.Exec("deleted", "touch /data/file; sync /data")
		u.DeletePod("deleted")
		u.WaitDetached(pv.Name)
		u.Kubectl("wait", "pv/"+pv.Name, "--for=delete", "--timeout=3m")
		if state := u.EC2.Volume(id).State; state != ec2sim.Deleting && state != ec2sim.Deleted {
			u.t.Errorf("the PV is gone, and its volume is %s", state)
		}
	}
}

// clientToken leaves a volume that EC2 has accepted and Kubernetes does not know of.
func clientToken(u *upgrade) func() {
	u.CreateClaim(cluster.Claim{Name: "creating"})
	name := "pvc-" + string(u.Claim("creating").UID)
	u.releases = append(u.releases, u.EC2.Stall(ec2sim.WorkCreate, name))
	u.CreatePod(cluster.Pod{Name: "creating", Claim: "creating", Node: steadyNode})
	var id string
	u.Eventually("EC2 is creating "+name, func() error {
		volumes := u.EC2.VolumesTagged("CSIVolumeName", name)
		if len(volumes) == 0 {
			return errors.New("it has no such volume")
		}
		id = volumes[0].ID
		return nil
	})
	return func() {
		u.WaitReady("creating")
		u.want("the claim's volume", u.VolumeID("creating"), id)
		u.want("volumes made for the claim", len(u.EC2.VolumesTagged("CSIVolumeName", name)), 1)
	}
}
