package cli

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

type explainCase struct {
	arrange func(*testEnv)
	code    int
	want    []string
}

func runExplain(t *testing.T, target string, cases map[string]explainCase) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			env := newTestEnv(t)
			c.arrange(env)
			env.run("explain", target).want(c.code, c.want...)
		})
	}
}

const (
	failedCreate    = `failed to provision volume with StorageClass "gp3": rpc error: code = Unknown desc = `
	failedMount     = `MountVolume.MountDevice failed for volume "pv" : rpc error: code = FailedPrecondition desc = `
	unreachableNode = `status: {conditions: [{type: Ready, status: Unknown, lastTransitionTime: @ago(7m), message: Kubelet stopped posting node status.}]}`
	spent           = "EBS allows four modifications; the next is possible at 2030-01-02T03:04:05Z, and the change then goes ahead"
)

func TestExplainPrintsEveryStep(t *testing.T) {
	env := newTestEnv(t)
	env.put(pod, "metadata: {creationTimestamp: @ago(30m)}, status: null")
	env.warn(claim, "a", "10m", "DiskRefused", "$VOL holds LUKS, not ext4.\nIt was left untouched.")
	want := env.expand(`Pod shop/db: blocked (DiskRefused)

  ✓ claim       data asks for 1Gi of class gp3
  ✓ volume      $VOL, 1 GiB of gp3 in us-east-1a
  ✓ attachment  on a ($A, /dev/xvdaa)
  ✗ mount       waits for a to mount it (30m)
  · resize      none asked for

  Cause  Node a will not format or mount the disk, because that could destroy what is on it.
  Next   Take a snapshot, then do as the message says. docs/refusals.md shows how to repair a volume from a pod.
  Seen   Event DiskRefused on the claim, 10m ago:
         $VOL holds LUKS, not ext4. It was left untouched.
`)
	if got := env.run("explain", "pod/db").want(exitFound); got.out != want || got.err != "" {
		t.Errorf("got:\n%s%s\nwant:\n%s", got.out, got.err, want)
	}
}

func TestExplainBeforeThereIsAVolume(t *testing.T) {
	failing := func(message string) func(*testEnv) {
		return func(env *testEnv) {
			env.unprovisioned()
			env.warn(claim, "", "5s", "ProvisioningFailed", failedCreate+message)
		}
	}
	runExplain(t, "pod/db", map[string]explainCase{
		"no claim": {func(env *testEnv) { env.remove(claim) }, exitFound, []string{"(ClaimMissing)", "has no claim data"}},
		"a leftover claim": {func(env *testEnv) {
			env.bind("db-v", "pv2", "$VOL")
			env.put(pod, "spec: {volumes: [{name: v, ephemeral: {}}]}")
		}, exitFound, []string{"(ClaimMissing)", "not made for this pod"}},
		"no class":                      {func(env *testEnv) { env.unprovisioned(); env.remove("StorageClass gp3") }, exitFound, []string{"no StorageClass gp3"}},
		"no error yet":                  {(*testEnv).unprovisioned, exitUnderWay, []string{"waits for EC2 to create it", "this is slow"}},
		"throttling":                    {failing("Throttled: CreateVolume is throttled"), exitFound, []string{"(Throttled)", "throttling CreateVolume"}},
		"an IAM action":                 {failing("MissingPermission: EC2 refused CreateVolume: not authorized to perform: ec2:CreateTags"), exitFound, []string{"not allowed ec2:CreateTags."}},
		"in aws-ebs-csi-driver's words": {failing("api error UnauthorizedOperation: operation error EC2: CreateVolume"), exitFound, []string{"not allowed ec2:CreateVolume."}},
		"an unnamed one":                {failing(`parameter "tpye" is not known; fix it`), exitFound, []string{"(Failed)", `failed: parameter "tpye" is not known.`}},
		"a snapshot that may not be read": {func(env *testEnv) {
			env.apiErrors["volumesnapshots"] = http.StatusForbidden
			failing("error getting handle for DataSource Type VolumeSnapshot by Name nightly: snapshot nightly is not Ready")(env)
			env.put(claim, "spec: {dataSource: {kind: VolumeSnapshot, name: nightly}}")
		}, exitUnderWay, []string{"waits for its source, VolumeSnapshot nightly", "kubectl cleat explain -n shop volumesnapshot/nightly"}},
		"a typo": {func(env *testEnv) {
			env.unprovisioned()
			env.warn(claim, "", "1m", "ProvisioningFailed", `rpc error: code = InvalidArgument desc = did you mean "type"?`)
		}, exitFound, []string{"(InvalidRequest)", `done: did you mean "type"?` + "\n", "!Seen"}},
		"in a class that was made again": {func(env *testEnv) {
			failing("KMSKeyUnusable: x")(env)
			env.put("StorageClass gp3", "metadata: {creationTimestamp: @ago(0s)}")
		}, exitUnderWay, nil},
		"a key": {func(env *testEnv) {
			env.put("StorageClass gp3", "parameters: {kmskeyid: alias/k}")
			failing("KMSKeyUnusable: EC2 accepted it")(env)
		}, exitFound, []string{"cannot use the KMS key alias/k"}},
		"a timeout hides no cause": {func(env *testEnv) {
			failing("context deadline exceeded")(env)
			env.warn(claim, "", "50s", "Throttled", "CreateVolume is throttled")
		}, exitFound, []string{"(Throttled)"}},
		"the newer cause wins": {func(env *testEnv) {
			failing("QuotaExceeded: too much")(env)
			env.warn(claim, "", "50s", "Throttled", "CreateVolume is throttled")
		}, exitFound, []string{"(QuotaExceeded)", "!hrottl"}},
		"old throttling has passed": {func(env *testEnv) { env.unprovisioned(); env.warn(claim, "", "40m", "Throttled", "x") }, exitUnderWay, []string{"!hrottl"}},
		"an unready controller says why": {func(env *testEnv) {
			failing("Throttled: x")(env)
			env.put(controller, "status: {conditions: null}")
			env.podReplies["controller/readyz"] = "BadCredentials: no AWS credentials for DescribeVolumes"
		}, exitFound, []string{"(BadCredentials)", "Pod kube-system/controller"}},
		"no controller": {func(env *testEnv) { env.unprovisioned(); env.remove(controller) }, exitFound, []string{"(ControllerDown)"}},
		"nodeName": {func(env *testEnv) {
			env.unprovisioned()
			env.put(claim, "metadata: {annotations: null}")
			env.put(pod, "spec: {nodeName: a}")
		}, exitFound, []string{"bypasses the scheduler"}},
		"a reserved volume": {func(env *testEnv) {
			env.put(claim, "status: {phase: Pending}")
			env.put(pv, "spec: {claimRef: {uid: earlier}}")
		}, exitFound, []string{"(NoVolumeToBind)", "kubectl patch pv pv"}},
		"another driver's": {func(env *testEnv) { env.put(pv, "spec: {csi: {driver: efs.csi.aws.com}}") }, exitOK, []string{"no EBS volume"}},
	})
}

func TestExplainTheScheduler(t *testing.T) {
	says := func(why string) func(*testEnv) {
		return func(env *testEnv) { env.unscheduled("0/2 nodes are available: " + why) }
	}
	runExplain(t, "pod/db", map[string]explainCase{
		"full nodes":    {says("2 node(s) exceed max volume count. preemption: none"), exitFound, []string{"(InstanceFull)", "Add a node in us-east-1a", "!preemption"}},
		"zone":          {says("2 node(s) didn't match PersistentVolume's node affinity."), exitFound, []string{"(ZoneMismatch)", "cannot leave us-east-1a"}},
		"not storage":   {says("2 Insufficient cpu."), exitFound, []string{"(Unschedulable)", "for a reason other than this volume"}},
		"another claim": {says("pod has unbound immediate PersistentVolumeClaims."), exitUnderWay, nil},
		"one pod only": {func(env *testEnv) {
			says("2 node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode already in-use")(env)
			env.putPod("Pod shop/first", "a", ready)
		}, exitFound, []string{"pod first has it"}},
		"two zones": {func(env *testEnv) {
			says("2 node(s) didn't match PersistentVolume's node affinity.")(env)
			env.bind("logs", "pv2", env.ec2.AddVolume(ec2sim.Volume{Zone: "us-east-1b"}).ID)
			env.put(pod, "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: data}}, {name: w, persistentVolumeClaim: {claimName: logs}}]}")
		}, exitFound, []string{"is in us-east-1a and another of the pod's is in us-east-1b"}},
	})
}

func TestExplainTheAttachment(t *testing.T) {
	failing := func(message string) func(*testEnv) {
		return func(env *testEnv) {
			env.unattached()
			env.put(attachment, `status: {attachError: {time: @ago(5s), message: "`+message+`"}}`)
		}
	}
	onUnreachableNode := func(state ec2sim.State) func(*testEnv) {
		return func(env *testEnv) {
			env.moved()
			env.put("Node a", unreachableNode)
			env.ec2.UpdateInstance(env.vars["$A"], func(i *ec2sim.Instance) { i.State = state })
		}
	}
	runExplain(t, "pod/db", map[string]explainCase{
		"under way":   {(*testEnv).unattached, exitUnderWay, []string{"waits for EC2 to attach it to a"}},
		"a full node": {failing("InstanceFull: EC2 refused AttachVolume"), exitFound, []string{"Node a has as many volumes", "kubectl delete pod -n shop db"}},
		"a pod that kubelet rejected": {func(env *testEnv) { env.put(pod, "status: {phase: Failed, reason: VolumeAttachmentLimitExceeded}") },
			exitFound, []string{"(InstanceFull)"}},
		"a volume with no tag": {func(env *testEnv) {
			env.ec2.UpdateVolume(env.vars["$VOL"], func(v *ec2sim.Volume) { v.Tags = nil })
			failing("MissingPermission: not authorized to perform: ec2:AttachVolume on resource: volume/$VOL")(env)
		}, exitFound, []string{"lacks the tag", "aws ec2 create-tags --region us-east-1 --resources $VOL"}},
		"a node in another zone": {func(env *testEnv) {
			env.unattached()
			env.put("Node a", "metadata: {labels: {topology.kubernetes.io/zone: us-east-1c}}")
		}, exitFound, []string{"(ZoneMismatch)", "node a is in us-east-1c"}},
		"attached by hand": {func(env *testEnv) {
			failing("AttachedElsewhere: it is attached")(env)
			env.must(env.ec2.Attach(env.vars["$VOL"], env.vars["$B"], "/dev/xvdf"))
		}, exitFound, []string{"attached to instance $B"}},
		"and detached since": {failing("AttachedElsewhere: it is attached to $B"), exitUnderWay, []string{"!Cause"}},
		"no node plugin": {func(env *testEnv) { env.unattached(); env.remove("CSINode a", "Pod kube-system/node-a") },
			exitFound, []string{"(NodeNotRegistered)", "no pod on a"}},
		"which has registered since": {failing("NodeNotRegistered: the CSINode a does not list it"), exitUnderWay, nil},
		"a pod on another node": {func(env *testEnv) { env.moved(); env.putPod("Pod shop/old", "a", ready) },
			exitFound, []string{"(AttachedElsewhere)", "Pod old on a uses"}},
		"which is fine with Multi-Attach": {func(env *testEnv) {
			env.moved()
			env.putPod("Pod shop/old", "a", ready)
			env.put(claim, "status: {accessModes: [ReadWriteMany]}")
		}, exitUnderWay, []string{"Kubernetes to request an attach to b"}},
		"a blocked unstage": {func(env *testEnv) { env.moved(); env.warn(claim, "a", "30s", "VolumeBusy", "in use by tail (pid 7)") },
			exitFound, []string{"(VolumeBusy)", "Node a cannot let go", "tail (pid 7)"}},
		"that has come free": {func(env *testEnv) {
			env.moved()
			env.warn(claim, "a", "30s", "VolumeBusy", "in use")
			env.put("Node a", "status: {volumesInUse: null}")
		}, exitUnderWay, []string{"to request a detach from a"}},
		"a throttled detach": {func(env *testEnv) {
			env.moved()
			env.put(attachment, `metadata: {deletionTimestamp: @ago(1m)}`)
			env.warn(claim, "", "5s", "Throttled", "DetachVolume is throttled")
		}, exitFound, []string{"EC2 to detach it from a", "throttling DetachVolume"}},
		"a detach that failed": {func(env *testEnv) {
			env.moved()
			env.put(attachment, `metadata: {deletionTimestamp: @ago(1m)}, status: {detachError: {time: @ago(5s), message: "Throttled: DetachVolume is throttled"}}`)
		}, exitFound, []string{"EC2 to detach it from a", "throttling DetachVolume"}},
		"an attach that waits": {func(env *testEnv) {
			env.unattached()
			env.warn(claim, "", "5s", "Throttled", "AttachVolume is throttled")
		},
			exitFound, []string{"EC2 to attach it to a", "throttling AttachVolume"}},
		"an earlier wait": {func(env *testEnv) {
			env.unattached()
			env.put(attachment, `metadata: {creationTimestamp: @ago(10s)}`)
			env.warn(claim, "", "1m", "Throttled", "CreateVolume is throttled")
		}, exitUnderWay, []string{"EC2 to attach it to a"}},
		"an unreachable node": {onUnreachableNode(ec2sim.Running), exitFound, []string{"(NodeDead)", "$A is running", "Only once it is off", "(7m"}},
		"a stopped node":      {onUnreachableNode(ec2sim.Stopped), exitFound, []string{"$A is stopped", "Mark the node out of service", "nobody has just started", "kubectl taint node a"}},
		"a hibernating one": {func(env *testEnv) {
			onUnreachableNode(ec2sim.Stopped)(env)
			env.ec2.UpdateInstance(env.vars["$A"], func(i *ec2sim.Instance) { i.Hibernation = true })
		}, exitFound, []string{"may be hibernating", "Only once it is terminated"}},
		"whose name another has taken": {func(env *testEnv) {
			onUnreachableNode(ec2sim.Stopped)(env)
			env.put(attachment, "metadata: {annotations: {csi.alpha.kubernetes.io/node-id: $A}}")
			env.put("Node a", `spec: {providerID: "aws:///us-east-1a/$B"}`)
			env.run("explain", "pod/db", "--aws=off").want(exitFound, "passed to instance $B")
		}, exitFound, []string{"passed to instance $B", "Only once both are off"}},
		"why failover waits": {func(env *testEnv) {
			onUnreachableNode(ec2sim.Stopped)(env)
			env.warn("Node a", "", "40m", "FailoverHeld", "it is running")
			env.warn("Node a", "", "3m", "FailoverHeld", "it is only stopped")
		}, exitFound, []string{"Event FailoverHeld on the node", "it is only stopped"}},
		"a deleted node":   {func(env *testEnv) { env.moved(); env.remove("Node a") }, exitFound, []string{"Node a was deleted", "six minutes", "!kubectl taint"}},
		"the pod's own":    {func(env *testEnv) { env.put("Node a", unreachableNode) }, exitFound, []string{"(NodeDead)"}},
		"detached by hand": {func(env *testEnv) { env.must(env.ec2.Detach(env.vars["$VOL"], env.vars["$A"])) }, exitFound, []string{"(AttachmentLost)"}},
		"deleted by hand":  {func(env *testEnv) { env.put(pv, "spec: {csi: {volumeHandle: vol-0000000000000dead}}") }, exitFound, []string{"(VolumeMissing)"}},
		"too new to be sure": {func(env *testEnv) {
			env.put(pv, "metadata: {creationTimestamp: @ago(2s)}, spec: {csi: {volumeHandle: vol-0000000000000dead}}")
		}, exitOK, nil},
		"inline": {func(env *testEnv) {
			env.put(pod, `spec: {volumes: [{name: v, awsElasticBlockStore: {volumeID: "aws://us-east-1a/$VOL"}}]}`)
			env.put(attachment, "spec: {source: {persistentVolumeName: null, inlineVolumeSpec: {csi: {driver: ebs.csi.aws.com, volumeHandle: $VOL}}}}")
		}, exitOK, []string{"the pod names the volume itself", "in pod db at /data"}},
	})
}

func TestExplainTheMount(t *testing.T) {
	runExplain(t, "pod/db", map[string]explainCase{
		"in kubelet's words": {func(env *testEnv) {
			env.unmounted()
			env.warn(pod, "a", "5s", "FailedMount", failedMount+"DiskRefused: it holds LUKS")
		},
			exitFound, []string{"(DiskRefused)", "!rpc error"}},
		"a bad mount option": {func(env *testEnv) { env.unmounted(); env.warn(claim, "a", "5s", "InvalidMountOption", "not noatim") },
			exitFound, []string{"(InvalidMountOption)", "Correct mountOptions", "not noatim"}},
		"too little memory": {func(env *testEnv) { env.unmounted(); env.warn(claim, "a", "5s", "MemoryLimitTooLow", "x") },
			exitFound, []string{"(MemoryLimitTooLow)", "node.resources.limits.memory"}},
		"a check that outlasts kubelet's call": {func(env *testEnv) {
			env.unmounted()
			env.warn(claim, "a", "20s", "WaitingForDisk", "the check is 40% done")
			env.warn(pod, "a", "5s", "FailedMount", failedMount+"context deadline exceeded")
		}, exitUnderWay, []string{"to finish a format or a check: the check is 40% done"}},
		"a thawed filesystem": {func(env *testEnv) { env.warn(claim, "a", "5s", "FilesystemThawed", "it was left frozen") }, exitOK, []string{"it was left frozen"}},
		"another volume's error": {func(env *testEnv) {
			env.unmounted()
			env.warn(pod, "a", "5s", "FailedMount", `for volume "config" : not found`)
		}, exitFound, []string{"(OtherVolume)", `"config" : not found`}},
		"another EBS volume's": {func(env *testEnv) {
			env.unmounted()
			env.bind("logs", "pv2", "$VOL")
			env.put("VolumeAttachment va2", "spec: {attacher: ebs.csi.aws.com, nodeName: a, source: {persistentVolumeName: pv2}}, status: {attached: true}")
			env.put(pod, "spec: {volumes: [{name: w, persistentVolumeClaim: {claimName: logs}}, {name: v, persistentVolumeClaim: {claimName: data}}]}")
			env.warn(pod, "a", "5s", "FailedMount", failedMount+"DiskRefused: x")
		}, exitFound, []string{"blocked (DiskRefused)"}},
		"an error that is no longer repeated": {func(env *testEnv) { env.unmounted(); env.warn(claim, "a", "20m", "DiskRefused", "x") }, exitUnderWay, nil},
		"an earlier pod's error": {func(env *testEnv) {
			env.putPod(pod, "a", "metadata: {creationTimestamp: @ago(5s)}")
			env.warn(claim, "a", "1m", "DiskRefused", "x")
		}, exitUnderWay, nil},
		"mounted, with no sandbox": {func(env *testEnv) {
			env.unmounted()
			env.warn(pod, "a", "1m", "FailedMount", failedMount+"DiskRefused: x")
			env.warn(pod, "a", "5s", "FailedCreatePodSandBox", "no IP address")
		}, exitOK, []string{"sandbox fails"}},
		"a dead mount": {func(env *testEnv) {
			env.putPod("Pod shop/twin", "a", ready)
			env.warn(claim, "a", "9m", "DeadMount", "its disk is gone")
		},
			exitFound, []string{"(DeadMount)", "kubectl delete pod -n shop db twin"}},
		"and a pod started since": {func(env *testEnv) {
			env.warn(claim, "a", "1m", "DeadMount", "x")
			env.put(pod, `status: {conditions: [{type: PodReadyToStartContainers, status: "True", lastTransitionTime: @ago(30s)}]}`)
		}, exitOK, nil},
		"or one on another node": {func(env *testEnv) { env.warn(claim, "b", "1m", "DeadMount", "x") }, exitOK, nil},
		"a pod that cannot end": {func(env *testEnv) {
			env.put(pod, "metadata: {deletionTimestamp: @ago(2m), deletionGracePeriodSeconds: 30}")
			env.warn(claim, "a", "5s", "VolumeBusy", "cannot be unmounted")
		}, exitFound, []string{"(VolumeBusy)", "db to stop"}},
	})
}

func TestExplainAClaim(t *testing.T) {
	runExplain(t, "pvc/data", map[string]explainCase{
		"every cause has passed": {func(env *testEnv) {
			for _, reason := range []string{"Throttled", "MissingPermission", "KMSKeyUnusable", "DiskRefused", "VolumeBusy", "ModificationsSpent", "ProvisioningFailed"} {
				env.warn(claim, "a", "1s", reason, reason+": it was so")
			}
			env.warn(pod, "", "1s", "FailedAttachVolume", `Multi-Attach error for volume "pv"`)
		}, exitOK, []string{"nothing is wrong", "!it was so"}},
		"a deleted PersistentVolume": {func(env *testEnv) { env.put(pv, "metadata: {deletionTimestamp: @ago(1m)}") }, exitOK, []string{"deleted once the claim is"}},
		"a remark":                   {func(env *testEnv) { env.warn(claim, "", "1m", "ValueCapped", "it gets 3000") }, exitOK, []string{"Also", "it gets 3000"}},
		"no pod yet": {func(env *testEnv) {
			env.unprovisioned()
			env.remove(pod)
			env.put(claim, "metadata: {annotations: null}")
		},
			exitOK, []string{"made when a pod first uses"}},
		"the waiting pod is chosen": {func(env *testEnv) { env.putPod("Pod shop/next", "b", "") }, exitFound, []string{"Pod db on a uses"}},
		"unused, and held":          {func(env *testEnv) { env.remove(pod); env.warn(claim, "a", "1m", "VolumeBusy", "x") }, exitFound, []string{"a to unmount it (6"}},
		"a spent allowance": {func(env *testEnv) { env.resized("1m"); env.warn(claim, "", "5s", "ModificationsSpent", spent) },
			exitFound, []string{"from 1Gi to 2Gi", "four modifications", "by itself at 2030-01-02T03:04:05Z."}},
		"known from the condition alone": {func(env *testEnv) {
			env.resized("5h")
			env.put(claim, `status: {conditions: [{type: ControllerResizeError, status: "True", message: "failed: rpc error: code = X desc = ModificationsSpent: x"}]}`)
		}, exitFound, []string{"(ModificationsSpent)"}},
		"an earlier resize's error": {func(env *testEnv) { env.resized("5s"); env.warn(claim, "", "1m", "ModificationsSpent", spent) }, exitUnderWay, nil},
		"EC2 has grown it since": {func(env *testEnv) {
			env.resized("1m")
			env.warn(claim, "", "5s", "ModificationsSpent", spent)
			env.ec2.UpdateVolume(env.vars["$VOL"], func(v *ec2sim.Volume) { v.GiB = 2 })
		}, exitUnderWay, []string{"EC2 has grown it"}},
		"the node's turn": {func(env *testEnv) {
			env.resized("1m")
			env.warn(claim, "", "30s", "ModificationsSpent", spent)
			env.warn(claim, "a", "40s", "GrowthImpossible", "partition 1 ends")
			env.put(claim, "status: {allocatedResourceStatuses: {storage: NodeResizeInProgress}}")
		}, exitFound, []string{"(GrowthImpossible)"}},
		"offline": {func(env *testEnv) {
			env.resized("1m")
			env.remove(pod, attachment)
			env.put(claim, "status: {allocatedResourceStatuses: {storage: NodeResizePending}}")
		}, exitOK, []string{"when a pod next mounts it"}},
		"no such attributes": {func(env *testEnv) {
			env.put(claim, "spec: {volumeAttributesClassName: fast}, status: {modifyVolumeStatus: {status: Pending}}")
		}, exitFound, []string{"no VolumeAttributesClass fast"}},
		"optimizing": {func(env *testEnv) {
			env.ec2.Update(func(s *ec2sim.Settings) { s.Latency.Optimize = ec2sim.Fixed(time.Hour) })
			_, err := env.ec2.Do("ModifyVolume", map[string]string{"VolumeId": env.vars["$VOL"], "Throughput": "200"})
			env.must(err)
		}, exitOK, []string{"EBS is optimizing"}},
	})
}

func TestExplainWithOneNamespacesRights(t *testing.T) {
	env := newTestEnv(t)
	env.apiErrors[`^/apis/|^/api/v1/(nodes|pods|persistentvolumes|namespaces/kube-system)`] = http.StatusForbidden
	env.run("explain", "pod/db").want(exitOK, "nothing is wrong", "You may not read")
	env.moved()
	env.warn(pod, "", "1m", "FailedAttachVolume", `Multi-Attach error for volume "pv" Volume is already exclusively attached`)
	env.run("explain", "pod/db").want(exitFound, "(AttachedElsewhere)")
	env.warn(pod, "", "30s", "FailedAttachVolume", `Waiting for detach for volume "pv" Volume is already exclusively attached`)
	env.run("explain", "pod/db").want(exitFound, "(AttachedElsewhere)", "Waiting for detach")
	env.warn(claim, "a", "5s", "VolumeBusy", "in use")
	env.run("explain", "pod/db").want(exitFound, "Node a cannot let go")
	env.event("Normal", pod, "", "1s", "SuccessfulAttachVolume", `AttachVolume.Attach succeeded for volume "pv"`)
	env.run("explain", "pod/db").want(exitUnderWay, "waits for b to mount it")
}

func TestExplainTellsScriptsWhenAVolumeIsInUse(t *testing.T) {
	env := newTestEnv(t)
	env.run("explain", "pvc/data", "-o", "yaml").want(exitOK, "kind: PersistentVolumeClaim\n", "\nstate: Done\n")
	env.remove(pod, attachment)
	env.run("explain", "pvc/data", "-o", "yaml").want(exitOK, "\nstate: Idle\n")
}

func TestSuggestedCommandGoesToTheSameCluster(t *testing.T) {
	env := newTestEnv(t)
	env.warn(claim, "a", "1m", "DeadMount", "x")
	kubeconfig := filepath.Join(t.TempDir(), "it's $HOME")
	env.must(os.Rename(os.Getenv("KUBECONFIG"), kubeconfig))
	env.run("explain", "pod/db", "--context", "other", "-n", "shop", "--kubeconfig", kubeconfig, "--token=secret").want(exitFound,
		"kubectl delete pod -n shop db --context=other '--kubeconfig="+filepath.Dir(kubeconfig)+`/it'\''s $HOME'`+"\n", "!secret")
}

func TestExplainDoesNotGuessWhenAReadFails(t *testing.T) {
	env := newTestEnv(t)
	env.apiErrors["volumeattachments"] = http.StatusInternalServerError
	env.run("explain", "pod/db").want(exitFailed, "listing VolumeAttachments", "!claim")
}
