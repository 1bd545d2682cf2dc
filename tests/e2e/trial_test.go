package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/doctor"
	"github.com/cleat/cleat/pkg/volume"
	"github.com/cleat/cleat/tests/internal/cluster"
)

const (
	trialOverlay = "deploy/kubernetes/trial"
	trialClass   = "cleat-trial"
)

// A trialTest has the other driver's claims "app", "theirs", "swap-0" and "last" beside the trial's "ours-N".
type trialTest struct {
	*cluster.Cluster
	t *testing.T
}

func TestTrial(t *testing.T) {
	// Network interfaces leave each instance five slots for volumes.
	c := cluster.Fresh(t, cluster.Options{Predecessor: true, Snapshots: true, Instance: ec2sim.Instance{NetworkInterfaces: 22}})
	var leases []string
	for _, name := range (keys.Driver{}).Leases() {
		holdLease(c, cluster.DriverNamespace, name, time.Hour)
		leases = append(leases, "lease/"+name)
	}
	runTrial(t, c, leases)
}

// runTrial needs a cluster with the other driver. It must leave the given objects of kube-system as they are, too.
func runTrial(t *testing.T, c *cluster.Cluster, kept []string) {
	s, app := trialTest{c, t}, &writer{Cluster: c, pod: "app"}
	c.Apply(predecessorClass)
	startOnNode1(c, cluster.Claim{Name: "app", Class: cluster.XFS}, cluster.Pod{Name: "app", Script: writeForEver})
	c.Provision("swap", 1)
	wantUnwritten := s.makeSwap("swap-0")
	app.wantWriting()
	c.WaitReady("app") // Kubelet may report it only after it has begun to write.
	before := s.theirObjects(kept)

	s.install()
	s.attachTogether()
	s.wantVerdicts()
	wantUnwritten()
	s.runOutOfSlots()
	s.snapshotAndRestore()
	app.wantWriting()

	s.remove()
	if after := s.theirObjects(kept); after != before {
		t.Errorf("the other driver's objects were\n%s\nand are\n%s", before, after)
	}
	for _, claim := range []string{"app", "theirs", "swap-0", "last"} {
		for _, call := range c.CallsFor(c.VolumeID(claim)) {
			if call.AccessKey == cluster.TrialAccessKey && !strings.HasPrefix(call.Action, "Describe") {
				t.Errorf("the trial sent %s for the other driver's volume %s", call.Action, claim)
			}
		}
	}
	app.wantWriting()
	c.RunPod(cluster.Pod{Name: "theirs", Claim: "theirs", Node: cluster.Node1})
	c.Exec("theirs", "grep -x theirs /data/file")
}

// makeSwap gives a claim's volume something that neither driver can mount.
func (s trialTest) makeSwap(claim string) (wantUnwritten func()) {
	disk, err := s.EC2.DiskFile(s.VolumeID(claim))
	s.Must(err)
	_, err = s.Command("", "mkswap", disk)
	s.Must(err)
	// The rest of the file is a hole, so a write there would add blocks.
	content := func() string {
		out, err := s.Command("", "sh", "-ec", `head -c 4096 "$0" | sha256sum; stat --format=%b "$0"`, disk)
		s.Must(err)
		return out
	}
	before := content()
	return func() {
		if after := content(); after != before {
			s.t.Errorf("the disk of %s has changed from %q to %q", claim, before, after)
		}
	}
}

// theirObjects lists what the trial must leave as it is, with the version of each.
func (s trialTest) theirObjects(more []string) string {
	const versions = `--output=jsonpath={range .items[*]}{.kind} {.metadata.name} {.metadata.resourceVersion}{"\n"}{end}`
	pv := s.PV("app").Name
	objects := []string{"get", versions, "--namespace=" + cluster.DriverNamespace, "csidriver/ebs.csi.aws.com", "sc/ebs", "sc/xfs", "sa/ebs-csi-controller-sa", "sa/ebs-csi-node-sa",
		"deployment/ebs-csi-controller", "daemonset/ebs-csi-node", "pv/" + pv, "volumeattachment/" + s.Attachments(pv)[0].Name}
	return s.Kubectl(append(objects, more...)...) + "\n" + s.Kubectl("get", versions, "pvc/app", "pod/app") + "\n" +
		s.Kubectl("get", "nodes", `--output=jsonpath={range .items[*]}{.metadata.labels} {.spec.taints}{"\n"}{end}`)
}

// install also confines Cleat to a trial's IAM policy.
func (s trialTest) install() {
	policy, err := ec2sim.ParsePolicy([]byte(s.Cleat("policy", "trial")))
	s.Must(err)
	s.EC2.Update(func(settings *ec2sim.Settings) {
		settings.Callers[cluster.TrialAccessKey] = ec2sim.Caller{Policy: policy}
	})
	trial, err := keys.ParseDriver(keys.TrialDriverName)
	s.Must(err)
	s.Install(cluster.Install{Base: trialOverlay})
	s.WaitDriverNamed(trial)
}

// attachTogether has both drivers attach at once. The other one takes the first device name that Cleat asks for, just ahead of it.
func (s trialTest) attachTogether() {
	swap, instance := s.PV("swap-0"), s.Node(cluster.Node1).InstanceID
	var first sync.Once
	defer s.EC2.Intercept(func(call ec2sim.Call) ec2sim.Fault {
		if call.Action == "AttachVolume" && call.AccessKey == cluster.TrialAccessKey && !call.Params.Has("DryRun") {
			first.Do(func() { _ = s.EC2.Attach(swap.Spec.CSI.VolumeHandle, instance, call.Params.Get("Device")) }) // if it fails, the name is taken already
		}
		return ec2sim.Fault{}
	})()
	pods := map[string]string{"ours-1": trialClass, "theirs": "ebs", "ours-2": trialClass}
	finish := s.EC2.Stall(ec2sim.WorkAttach, "")
	for name, class := range pods {
		startOnNode1(s.Cluster, cluster.Claim{Name: name, Class: class}, cluster.Pod{Name: name})
	}
	s.Eventually("three attaches are under way", func() error {
		for name := range pods {
			if err := isState(s.EC2.Volume(s.VolumeID(name)).Attachment(instance).State, ec2sim.Attaching); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
		return nil
	})
	finish()
	s.CreatePod(cluster.Pod{Name: "swap", Claim: "swap-0", Node: cluster.Node1})
	for name := range pods {
		s.WaitReady(name)
		s.Exec(name, "echo "+name+" >/data/file; sync /data/file")
	}
	for name, class := range pods {
		s.Exec(name, "grep -x "+name+" /data/file")
		if driver := s.PV(name).Spec.CSI.Driver; (driver == keys.TrialDriverName) != (class == trialClass) {
			s.t.Errorf("%s served the class %s", driver, class)
		}
	}
	if !slices.ContainsFunc(s.EC2.Calls("AttachVolume"), func(call ec2sim.Call) bool {
		return call.AccessKey == cluster.TrialAccessKey && call.Code == "InvalidParameterValue"
	}) {
		s.t.Error("no device name was taken from under Cleat")
	}
	s.WaitAttached(swap.Name)
}

func (s trialTest) wantVerdicts() {
	want := map[doctor.Result]string{doctor.OK: "app theirs", doctor.Problem: "swap-0"}
	s.Eventually("doctor has a verdict on each of the other driver's volumes", func() error {
		out, err := s.TryCleat("", "doctor", "--aws=off", "--output=json")
		var report doctor.Report
		if jsonErr := json.Unmarshal([]byte(out), &report); jsonErr != nil {
			return errors.Join(err, jsonErr)
		}
		checks := slices.DeleteFunc(report.Checks, func(check doctor.Check) bool { return check.ID != "would-mount" })
		if len(checks) != len(want) || slices.ContainsFunc(checks, func(check doctor.Check) bool {
			return strings.ReplaceAll(strings.Join(check.Objects, " "), s.Namespace+"/", "") != want[check.Result]
		}) {
			return fmt.Errorf("it says %+v", checks)
		}
		return nil
	})
}

// runOutOfSlots has the other driver take a slot that the trial had. The scheduler counts each driver's volumes apart, so it sees room.
func (s trialTest) runOutOfSlots() {
	s.DeletePod("ours-2")
	s.WaitDetached(s.PV("ours-2").Name)
	startOnNode1(s.Cluster, cluster.Claim{Name: "last", Class: "ebs"}, cluster.Pod{Name: "last"})
	s.WaitReady("last")
	s.CreatePod(cluster.Pod{Name: "ours-2", Claim: "ours-2", Node: cluster.Node1})
	s.WaitEvent("ours-2", string(volume.InstanceFull))
	s.DeletePod("theirs")
	s.WaitReady("ours-2")
	s.Exec("ours-2", "grep -x ours-2 /data/file")
}

func (s trialTest) snapshotAndRestore() {
	s.Apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: cleat-trial}, driver: ` + keys.TrialDriverName + `, deletionPolicy: Delete}`)
	s.Apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: ours-1}, spec: {volumeSnapshotClassName: cleat-trial, source: {persistentVolumeClaimName: ours-1}}}`)
	waitSnapshot(s.Cluster, "ours-1")
	s.CreateClaim(cluster.Claim{Name: "ours-3", Class: trialClass, Edit: func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new("snapshot.storage.k8s.io"), Kind: "VolumeSnapshot", Name: "ours-1"}
	}})
	s.RunPod(cluster.Pod{Name: "ours-3", Claim: "ours-3", Node: cluster.Node2})
	s.Exec("ours-3", "grep -x ours-1 /data/file")
}

func (s trialTest) remove() {
	s.Kubectl("delete", "pods,pvc", "ours-1", "ours-2", "ours-3", "--wait=false")
	s.Kubectl("delete", "volumesnapshot/ours-1", "volumesnapshotclass/cleat-trial", "--timeout=3m")
	s.wantNoMention("persistentvolumes,volumeattachments,volumesnapshotcontents")
	s.Eventually("EC2 has only the other driver's volumes", func() error {
		if volumes, snapshots := s.EC2.Volumes(), s.EC2.Snapshots(); len(volumes) != 4 || len(snapshots) != 0 {
			return fmt.Errorf("it has %d volumes and %d snapshots", len(volumes), len(snapshots))
		}
		return nil
	})
	s.Kubectl("delete", "--kustomize="+trialOverlay, "--wait=false")
	s.wantNoMention("pods,serviceaccounts,csidrivers,csinodes,storageclasses,clusterroles,clusterrolebindings,roles,rolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings")
}

func (s trialTest) wantNoMention(resources string) {
	s.Eventually("nothing of the trial's is left among "+resources, func() error {
		for line := range strings.Lines(s.Kubectl("get", "--all-namespaces", "--output=yaml", resources)) {
			if strings.Contains(line, "cleat-trial") {
				return fmt.Errorf("one has %s", strings.TrimSpace(line))
			}
		}
		return nil
	})
}
