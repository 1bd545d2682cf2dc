package e2e

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/doctor"
	"github.com/cleat/cleat/internal/kubectl/explain"
	"github.com/cleat/cleat/internal/kubectl/orphans"
	"github.com/cleat/cleat/internal/kubectl/volumes"
	"github.com/cleat/cleat/pkg/volume"
	"github.com/cleat/cleat/tests/internal/cluster"
)

const (
	pluginClusterID   = "e2e"
	pluginAttachLimit = 12
	pluginBadKey      = "alias/revoked"
)

// pluginTest runs `kubectl cleat` as a user does: through kubectl, which finds it on the PATH.
type pluginTest struct {
	*cluster.Cluster
	t *testing.T
}

// TestKubectlPlugin starts all causes at once and then visits them, so that their waits overlap.
// Everything that must outlast node 2 is on node 1.
func TestKubectlPlugin(t *testing.T) {
	c := cluster.Fresh(t, cluster.Options{
		Snapshots: true,
		Install: cluster.Install{
			Values:         "controller: {replicaCount: 1, nodeSelector: {kubernetes.io/hostname: node1}}",
			ControllerArgs: []string{"--k8s-tag-cluster-id=" + pluginClusterID, "--max-read-staleness=" + cluster.MaxReadLag.String()},
			NodeArgs:       []string{fmt.Sprint("--volume-attach-limit=", pluginAttachLimit)},
		},
		ControllerManagerArgs: []string{"--node-monitor-grace-period=35s", "--node-monitor-period=1s"},
		EC2:                   func(s *ec2sim.Settings) { s.BadKMSKeys[pluginBadKey] = true },
	})
	p := pluginTest{c, t}

	for name, node := range map[string]string{"held": cluster.Node1, "busy": cluster.Node1, "dead": cluster.Node1, "spent": cluster.Node1, "lost": cluster.Node2} {
		c.CreateClaim(cluster.Claim{Name: name, Class: cluster.XFS})
		c.CreatePod(cluster.Pod{Name: name, Claim: name, Node: node})
	}
	p.startStuckPods()
	for _, name := range []string{"held", "busy", "dead", "spent", "lost"} {
		c.WaitReady(name)
	}
	p.wantFine("pod/dead")
	c.Node(cluster.Node1).Run("xfs_io -x -c shutdown " + p.stagingPath("dead"))
	p.spendModifications("spent")

	p.causesOnTwoNodes()
	p.doctorFindsNoProblem()
	c.Node(cluster.Node2).Kill()
	c.CreatePod(cluster.Pod{Name: "heir", Claim: "lost", Node: cluster.Node1})

	p.wantCause("pod/kms", volume.KMSKeyUnusable, "volume", pluginBadKey)
	p.wantCause("pod/untagged", volume.MissingPermission, "attachment", "ec2:AttachVolume", "lacks the tag")
	p.wantCause("pod/far", volume.ZoneMismatch, "attachment", "no node there can run the pod")
	p.wantCause("pod/far-unmarked", volume.ZoneMismatch, "attachment", "us-east-1b")
	p.wantCause("pvc/greedy-0", volume.InstanceFull, "volume", "as many volumes as it can take")
	p.wantCause("pod/refused", volume.DiskRefused, "mount", "node1", "was used before")
	p.wantCause("pvc/spent", volume.ModificationsSpent, "resize", "four modifications")
	p.transientCauses()
	p.listsVolumes()
	p.findsAndDeletesOrphans()
	p.findingsInUse()

	p.wantCause("pod/heir", "NodeDead", "attachment", "node2", "is running", "may still be writing")
	c.EC2.UpdateInstance(c.Node(cluster.Node2).InstanceID, func(i *ec2sim.Instance) { i.State = ec2sim.Stopped })
	p.wantCause("pod/heir", "NodeDead", "attachment", "is stopped", "kubectl taint node node2")
}

// cleat returns the standard output and the exit code. The error has the standard error too.
func (p pluginTest) cleat(stdin string, args ...string) (out string, code int, err error) {
	out, err = p.TryCleat(stdin, append([]string{"--namespace=" + p.Namespace}, args...)...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
	}
	return out, code, err
}

func askCleat[T any](p pluginTest, wantCode int, args ...string) (answer T, err error) {
	out, code, err := p.cleat("", append(args, "-o", "json")...)
	if code != wantCode {
		return answer, errors.Join(fmt.Errorf("the exit code is %d, want %d: %s", code, wantCode, out), err)
	}
	return answer, json.Unmarshal([]byte(out), &answer)
}

// wantCause waits for a diagnosis, and wants the same from Kubernetes alone.
func (p pluginTest) wantCause(subject string, reason volume.Reason, stepName string, words ...string) {
	p.t.Helper()
	check := func(words []string, args ...string) error {
		report, err := askCleat[explain.Report](p, 3, append(args, "explain", subject)...)
		if err != nil {
			return err
		}
		steps := report.Volumes[0].Steps
		step := steps[slices.IndexFunc(steps, func(s explain.Step) bool { return s.State == explain.Blocked })]
		text, _ := json.Marshal(step)
		if report.Reason != reason || step.Name != stepName || step.Since.IsZero() || step.Next == "" ||
			slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(string(text), word) }) {
			return fmt.Errorf("it says %s", text)
		}
		return nil
	}
	what := fmt.Sprintf("%s is explained by %s at the step %s, with %q", subject, reason, stepName, words)
	p.Eventually(what, func() error { return check(words, "--aws=on") })
	p.Eventually(what+", also without AWS", func() error { return check(nil, "--aws=off") })
	out, _, _ := p.cleat("", "explain", subject)
	p.t.Logf("kubectl cleat explain %s\n%s", subject, out)
}

// wantFine does not wait: once the pod runs, the Events of what delayed it are history.
func (p pluginTest) wantFine(subject string) {
	p.t.Helper()
	_, err := askCleat[explain.Report](p, 0, "explain", subject)
	p.Must(err)
}

func (p pluginTest) stagingPath(claim string) string {
	return fmt.Sprintf("/var/lib/kubelet/plugins/kubernetes.io/csi/ebs.csi.aws.com/%x/globalmount", sha256.Sum256([]byte(p.VolumeID(claim))))
}

func (p pluginTest) startStuckPods() {
	p.Apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: kms}, provisioner: ebs.csi.aws.com,
  volumeBindingMode: WaitForFirstConsumer, parameters: {kmsKeyId: ` + pluginBadKey + `}}`)
	p.CreateClaim(cluster.Claim{Name: "kms", Class: "kms"})
	p.CreatePod(cluster.Pod{Name: "kms", Claim: "kms", Node: cluster.Node1})

	managed := map[string]string{keys.TagManaged: "true"}
	p.podWithStaticVolume("untagged", p.EC2.AddVolume(ec2sim.Volume{}), false)
	p.podWithStaticVolume("far", p.EC2.AddVolume(ec2sim.Volume{Zone: "us-east-1b", Tags: managed}), true)
	p.podWithStaticVolume("far-unmarked", p.EC2.AddVolume(ec2sim.Volume{Zone: "us-east-1b", Tags: managed}), false)

	used := p.EC2.AddVolume(ec2sim.Volume{Tags: managed})
	name, err := p.EC2.DiskFile(used.ID)
	p.Must(err)
	disk, err := os.OpenFile(name, os.O_WRONLY, 0)
	p.Must(err)
	_, err = disk.WriteString(strings.Repeat("somebody's only copy\n", 4096))
	p.Must(errors.Join(err, disk.Close()))
	p.podWithStaticVolume("refused", used, true)

	var tooMany []corev1.Volume
	for i := range pluginAttachLimit + 1 {
		name := fmt.Sprint("greedy-", i)
		p.CreateClaim(cluster.Claim{Name: name})
		tooMany = append(tooMany, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}})
	}
	p.CreatePod(cluster.Pod{Name: "greedy", Edit: func(pod *corev1.Pod) { pod.Spec.Volumes = tooMany }})
}

func (p pluginTest) podWithStaticVolume(name string, v ec2sim.Volume, affinity bool) {
	where := ""
	if affinity {
		where = fmt.Sprintf("nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: %s, operator: In, values: [%s]}]}]}},", keys.TopologyZone, v.Zone)
	}
	p.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: %s}, spec: {storageClassName: static, %s
  capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], csi: {driver: ebs.csi.aws.com, volumeHandle: %s}}}`, name, where, v.ID))
	p.CreateClaim(cluster.Claim{Name: name, Class: "static", Edit: func(claim *corev1.PersistentVolumeClaim) { claim.Spec.VolumeName = name }})
	p.PV(name)
	p.CreatePod(cluster.Pod{Name: name, Claim: name, Node: cluster.Node1})
}

func (p pluginTest) spendModifications(claim string) {
	id := p.VolumeID(claim)
	for i := range 4 {
		_, err := p.EC2.Do("ModifyVolume", map[string]string{"VolumeId": id, "Throughput": strconv.Itoa(126 + i)})
		p.Must(err)
		p.Eventually("the modification has completed", func() error {
			if state := p.EC2.Volume(id).Modification.State; state != ec2sim.Completed {
				return fmt.Errorf("it is %s", state)
			}
			return nil
		})
	}
	p.Resize(claim, "2Gi")
}

func (p pluginTest) causesOnTwoNodes() {
	p.CreatePod(cluster.Pod{Name: "rival", Claim: "held", Node: cluster.Node2})
	kill := p.Node(cluster.Node1).Spawn(fmt.Sprintf("exec sh -ec 'exec 3>%s/file; echo holding; exec sleep infinity'", p.stagingPath("busy")))
	p.DeletePod("busy")
	p.CreatePod(cluster.Pod{Name: "successor", Claim: "busy", Node: cluster.Node2})

	p.wantCause("pod/successor", volume.VolumeBusy, "attachment", "node1 cannot let go")
	kill()
	p.wantCause("pod/rival", volume.AttachedElsewhere, "attachment", "Pod held on node1")
	p.wantFine("pod/held")
	p.WaitReady("successor")
	p.wantFine("pod/successor")
}

func (p pluginTest) transientCauses() {
	p.wantCause("pod/dead", volume.DeadMount, "mount", "shut down", "kubectl delete pod -n "+p.Namespace+" dead")
	p.wantStates(map[string]volumes.State{"dead": volumes.DeadMount})
	p.DeletePod("dead")
	p.CreatePod(cluster.Pod{Name: "dead", Claim: "dead", Node: cluster.Node1})

	stopThrottling := p.EC2.Intercept(func(call ec2sim.Call) (fault ec2sim.Fault) {
		if call.Action == "CreateVolume" {
			fault.Code = throttledCode
		}
		return fault
	})
	p.CreateClaim(cluster.Claim{Name: "throttled"})
	p.CreatePod(cluster.Pod{Name: "throttled", Claim: "throttled", Node: cluster.Node1})
	p.wantCause("pod/throttled", volume.Throttled, "volume", "throttling CreateVolume")
	stopThrottling()

	for _, pod := range []string{"dead", "throttled"} {
		p.WaitReady(pod)
		p.wantFine("pod/" + pod)
	}
}

// findingsInUse leaves the claim held full, and being deleted under its pod.
func (p pluginTest) findingsInUse() {
	p.wantFine("pv/" + p.PV("throttled").Name)
	staging := p.stagingPath("held")
	p.Node(cluster.Node1).Run(fmt.Sprintf("fallocate -l $(( $(df -B1 --output=avail %s | tail -1) - 2097152 )) %[1]s/ballast", staging))
	p.Eventually("the full disk is named", func() error {
		report, err := askCleat[explain.Report](p, 3, "explain", "pod/held")
		if err == nil && report.Reason != "DiskFull" {
			return fmt.Errorf("it says %+v", report)
		}
		return err
	})
	p.Kubectl("delete", "pvc", "held", "--wait=false", "--namespace="+p.Namespace)
	p.wantCause("pod/held", "ClaimDeleted", "deletion", "kubectl cleat undelete pvc/held")
}

func (p pluginTest) doctorFindsNoProblem() {
	p.t.Helper()
	find := func(report doctor.Report, result doctor.Result, words string) {
		p.t.Helper()
		if !slices.ContainsFunc(report.Checks, func(c doctor.Check) bool { return c.Result == result && strings.Contains(c.Message, words) }) {
			p.t.Errorf("doctor has no %s with %q: %+v", result, words, report.Checks)
		}
	}
	report, err := askCleat[doctor.Report](p, 0, "doctor")
	p.Must(err)
	find(report, doctor.OK, "registered with kubelet on 2 of 2 nodes")
	find(report, doctor.OK, "assumed-role/ebs-csi/dummy")
	find(report, doctor.OK, "19 of 23 actions are allowed")
	find(report, doctor.OK, "The snapshot CRDs are installed")
	if !slices.ContainsFunc(report.Checks, func(c doctor.Check) bool { return c.Area == "EC2" && c.Result != doctor.Skipped }) {
		p.t.Errorf("doctor did not read the lag from the controller: %+v", report.Checks)
	}
	out, _, _ := p.cleat("", "doctor")
	p.t.Logf("kubectl cleat doctor\n%s", out)

	p.Apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: typo}, provisioner: ebs.csi.aws.com, parameters: {tpye: gp3}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: capital}, provisioner: ebs.csi.aws.com, parameters: {encrypted: "True"}}`)
	report, err = askCleat[doctor.Report](p, 3, "doctor")
	p.Must(err)
	find(report, doctor.Problem, `StorageClass typo: parameter "tpye" is not known: did you mean "type"?`)
	find(report, doctor.Warning, `StorageClass capital has encrypted: "True"`)
}

// wantStates returns all rows, by claim.
func (p pluginTest) wantStates(states map[string]volumes.State) map[string]volumes.Row {
	p.t.Helper()
	listing, err := askCleat[volumes.Listing](p, 0, "volumes")
	p.Must(err)
	rows := map[string]volumes.Row{}
	for _, row := range listing.Items {
		rows[row.Claim] = row
	}
	for claim, want := range states {
		if got := rows[claim].State; got != want {
			p.t.Errorf("%s is listed as %s, want %s", claim, got, want)
		}
	}
	return rows
}

func (p pluginTest) listsVolumes() {
	rows := p.wantStates(map[string]volumes.State{
		"held": volumes.Attached, "kms": volumes.Pending, "untagged": volumes.AttachFailed, "far": volumes.Detached, "refused": volumes.NotMounted,
	})
	if row := rows["held"]; string(row.Volume) != p.VolumeID("held") || row.Type != "gp3" || row.SizeBytes != volume.GiB ||
		row.Zone != cluster.Zone || !slices.Equal(row.Nodes, []string{cluster.Node1}) || row.IOPS != 3000 || row.Use == nil || row.Use.Bytes.Used == 0 {
		p.t.Errorf("held is listed as %+v", row)
	}
	out, _, _ := p.cleat("", "volumes")
	p.t.Logf("kubectl cleat volumes\n%s", out)
}

func (p pluginTest) findsAndDeletesOrphans() {
	named := p.VolumeID("held")
	tags := p.EC2.Volume(named).Tags
	orphan := p.EC2.AddVolume(ec2sim.Volume{Tags: tags})
	backupTags := map[string]string{"velero.io/backup": "nightly"}
	maps.Copy(backupTags, tags)
	backup := p.EC2.AddSnapshot(ec2sim.Snapshot{GiB: 1, Tags: backupTags})

	listing, err := askCleat[orphans.Listing](p, 3, "orphans")
	p.Must(err)
	if got := listing.Items; len(got) != 2 || got[0].ID != orphan.ID || got[1].ID != backup.ID || got[1].MadeBy != "Velero" {
		p.t.Errorf("the orphans are %+v, want %s and Velero's %s", got, orphan.ID, backup.ID)
	}
	if _, code, err := p.cleat("yes\n", "orphans", "delete", orphan.ID, named); code != 1 || !strings.Contains(err.Error(), "is named by PersistentVolume") {
		p.t.Errorf("deleting a volume that is in use ended with %d: %v", code, err)
	}
	if calls := p.CallsFor(orphan.ID, "DeleteVolume"); len(calls) > 0 {
		p.t.Errorf("%s was deleted along with a volume that is in use", orphan.ID)
	}
	_, _, err = p.cleat("yes\n", "orphans", "delete", orphan.ID)
	p.Must(err)
	if state := p.EC2.Volume(orphan.ID).State; state != ec2sim.Deleting && state != ec2sim.Deleted {
		p.t.Errorf("the orphan is %s", state)
	}
	if state := p.EC2.Snapshot(backup.ID).State; state != ec2sim.Completed {
		p.t.Errorf("the snapshot, which was not listed, is %s", state)
	}
}
