package cli

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/explain"
)

const (
	gp3Class     = "StorageClass gp3"
	notReadyNode = `status: {conditions: [{type: Ready, status: "False", message: PLEG is not healthy}]}`
	fine         = "nothing is wrong"
)

// used makes the node report the volume as working, with these amounts used and available.
func (env *testEnv) used(bytes, freeBytes, inodes, freeInodes int64) {
	env.put(gp3Class, "allowVolumeExpansion: true")
	env.podReplies["node-a/v1/usage"] = fmt.Sprintf(`{"volumes": {"$VOL": {"bytes": {"used": %d, "available": %d}, "inodes": {"used": %d, "available": %d}}}}`,
		bytes, freeBytes, inodes, freeInodes)
}

func (env *testEnv) nodeSees(reason string) {
	env.podReplies["node-a/v1/io"] = `{"volumes": {"$VOL": {"conditions": [{"reason": "` + reason + `", "message": "so says the node", "seconds": 40}]}}}`
}

func (env *testEnv) inEC2(change func(*ec2sim.Volume)) {
	env.ec2.UpdateVolume(env.vars["$VOL"], change)
}

func (env *testEnv) withoutAWS() {
	env.t.Setenv("AWS_ACCESS_KEY_ID", "")
	env.t.Setenv("AWS_SECRET_ACCESS_KEY", "")
}

func TestExplainSpace(t *testing.T) {
	full := func(more func(*testEnv)) func(*testEnv) {
		return func(env *testEnv) { env.used(1<<30, 4096, 1, 999); more(env) }
	}
	runExplain(t, "pod/db", map[string]explainCase{
		"room":                          {func(env *testEnv) { env.used(1, 3, 1, 9) }, exitOK, []string{fine, "at /data, 25% used"}},
		"full":                          {full(func(*testEnv) {}), exitFound, []string{"needs attention (DiskFull)", `kubectl patch pvc -n shop data -p '{"spec":{"resources":{"requests":{"storage":"2Gi"}}}}'`}},
		"a class that allows no growth": {full(func(env *testEnv) { env.put(gp3Class, "allowVolumeExpansion: null") }), exitFound, []string{"patch storageclass gp3", "!patch pvc"}},
		"already growing":               {full(func(env *testEnv) { env.resized("5s") }), exitFound, []string{"(DiskFull)", "already asks for more", "!patch pvc"}},
		"as large as it gets": {full(func(env *testEnv) {
			env.put(claim, "status: {capacity: {storage: 64Ti}}")
		}), exitFound, []string{"as large as its type allows", "!patch pvc"}},
		"read-only": {full(func(env *testEnv) {
			env.put(pod, "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: data, readOnly: true}}]}")
		}), exitOK, []string{fine}},
		"nearly full":            {func(env *testEnv) { env.used(93, 7, 1, 9) }, exitOK, []string{"with 1 warning", "nearly full", "!" + fine}},
		"the last 1% of a large": {func(env *testEnv) { env.used(1<<44, 1<<36, 1, 9) }, exitOK, []string{"nearly full"}},
		"no inodes":              {func(env *testEnv) { env.used(1, 9, 65536, 0) }, exitFound, []string{"(InodesFull)"}},
		"not checked":            {func(env *testEnv) { env.apiErrors["/proxy"] = http.StatusForbidden }, exitOK, []string{"Free space and the state of the mount were not checked"}},
		"modifications left": {full(func(env *testEnv) {
			at := func(ago time.Duration) string { return time.Now().Add(-ago).UTC().Format(time.RFC3339) }
			env.put(claim, `metadata: {annotations: {ebs.csi.aws.com/auto-grow-history: "`+at(30*time.Hour)+","+at(3*time.Hour)+","+at(time.Hour)+`"}}`)
			_, err := env.ec2.Do("ModifyVolume", map[string]string{"VolumeId": env.vars["$VOL"], "Throughput": "200"})
			env.must(err)
		}), exitFound, []string{"at most 1 of the day's 4 modifications left"}},
	})
}

func TestExplainHealth(t *testing.T) {
	performs := func(state ec2sim.State) func(*testEnv) {
		return func(env *testEnv) { env.inEC2(func(v *ec2sim.Volume) { v.Performance = state }) }
	}
	runExplain(t, "pod/db", map[string]explainCase{
		"I/O disabled": {func(env *testEnv) { env.inEC2(func(v *ec2sim.Volume) { v.Impaired = true }); env.nodeSees("DeadMount") },
			exitFound, []string{"(IODisabled)", "aws ec2 enable-volume-io --region us-east-1 --volume-id $VOL", "!delete pod"}},
		"known from an Event": {func(env *testEnv) { env.withoutAWS(); env.warn(claim, "", "1m", "IODisabled", "x") }, exitFound, []string{"(IODisabled)", "enable-volume-io --volume-id"}},
		"which EC2 overrules": {func(env *testEnv) { env.warn(claim, "", "1m", "IODisabled", "x") }, exitOK, []string{fine}},
		"or that has ended": {func(env *testEnv) {
			env.withoutAWS()
			env.warn(claim, "", "2m", "IODisabled", "x")
			env.event("Normal", claim, "", "1m", "VolumeRecovered", "IODisabled has ended")
		}, exitOK, []string{fine}},
		"failed": {func(env *testEnv) {
			env.inEC2(func(v *ec2sim.Volume) { v.State = ec2sim.Errored })
			env.run("volumes").want(exitOK, "a VolumeFailed")
		}, exitFound, []string{"(VolumeMissing)", "cannot recover its data"}},
		"failed, by an Event": {func(env *testEnv) { env.withoutAWS(); env.warn(claim, "", "1m", "VolumeFailed", "x") }, exitFound, []string{"cannot recover its data"}},
		"gone, by an Event":   {func(env *testEnv) { env.withoutAWS(); env.warn(claim, "", "1m", "VolumeMissing", "x") }, exitFound, []string{"(VolumeMissing)", "Recycle Bin"}},
		"though EC2 has it":   {func(env *testEnv) { env.warn(claim, "", "1m", "VolumeMissing", "x") }, exitOK, []string{fine}},
		"worse, and then well": {func(env *testEnv) {
			env.withoutAWS()
			env.warn(claim, "", "5m", "IOPerformanceSeverelyDegraded", "x")
			env.warn(claim, "", "3m", "IOPerformanceStalled", "x")
			env.run("explain", "pod/db").want(exitFound, "(IOPerformanceStalled)")
			env.event("Normal", claim, "", "1m", "VolumeRecovered", "IOPerformanceStalled has ended for $VOL")
		}, exitOK, []string{fine}},
		"stalled in EC2":    {performs(ec2sim.Stalled), exitFound, []string{"(IOPerformanceStalled)", "Do not force"}},
		"severely degraded": {performs(ec2sim.SeverelyDegraded), exitFound, []string{"(IOPerformanceSeverelyDegraded)"}},
		"degraded":          {performs(ec2sim.Degraded), exitOK, []string{"1 warning", "kubectl cleat top -n shop pod/db"}},
		"initializing": {func(env *testEnv) {
			env.inEC2(func(v *ec2sim.Volume) {
				v.Performance, v.Initializing, v.SnapshotID = ec2sim.SeverelyDegraded, true, "snap-0123456789abcdef0"
			})
		}, exitOK, []string{fine, "still fetching its blocks"}},
		"stalled on the node": {func(env *testEnv) { env.nodeSees("IOPerformanceStalled") }, exitFound, []string{"(IOPerformanceStalled)", "so says the node", "(40s)"}},
		"by the node's Event": {func(env *testEnv) { env.warn(claim, "a", "1m", "IOPerformanceStalled", "x") }, exitFound, []string{"(IOPerformanceStalled)"}},
		"which it takes back": {func(env *testEnv) {
			env.warn(claim, "a", "1m", "IOPerformanceStalled", "x")
			env.podReplies["node-a/v1/io"] = `{"volumes": {"$VOL": {}}}`
		}, exitOK, []string{fine}},
		"at a limit":               {func(env *testEnv) { env.nodeSees("InstanceIOPSExceeded") }, exitOK, []string{"the instance's limit", "kubectl cleat top"}},
		"dead, with no Event":      {func(env *testEnv) { env.podReplies["node-a/v1/usage"] = `{"dead": ["$VOL"]}` }, exitFound, []string{"(DeadMount)"}},
		"reattached":               {func(env *testEnv) { env.warn(claim, "", "30m", "Reattaching", "x") }, exitFound, []string{"(Reattaching)", "kubectl delete pod -n shop db"}},
		"and working":              {func(env *testEnv) { env.used(1, 9, 1, 9); env.warn(claim, "", "30m", "Reattaching", "x") }, exitOK, []string{"1 warning", "attached again"}},
		"before the pod began":     {func(env *testEnv) { env.warn(claim, "", "2h", "Reattaching", "x") }, exitOK, []string{fine}},
		"lost, by an Event":        {func(env *testEnv) { env.withoutAWS(); env.warn(claim, "", "1m", "AttachmentLost", "x") }, exitFound, []string{"(AttachmentLost)"}},
		"a node that is not ready": {func(env *testEnv) { env.put("Node a", notReadyNode) }, exitFound, []string{"(NodeNotReady)", "PLEG", "!kubectl taint"}},
		"no node plugin":           {func(env *testEnv) { env.remove("Pod kube-system/node-a") }, exitOK, []string{"1 warning", "node plugin is down"}},
		"one of another DaemonSet": {func(env *testEnv) {
			env.put("Pod kube-system/node-a", "metadata: {labels: {app: ebs-csi-node-big, ebs.csi.aws.com/additional-to: ebs-csi-node}}")
		}, exitOK, []string{fine}},
		"no controller":          {func(env *testEnv) { env.remove(controller) }, exitOK, []string{"1 warning", "no controller is ready"}},
		"no right to the status": {func(env *testEnv) { env.enforceShippedPolicy("ec2:DescribeVolumeStatus") }, exitOK, []string{"1 GiB of gp3", "you need ec2:DescribeVolumeStatus"}},
	})
}

func TestAWarningThatNoStepReadsIsQuoted(t *testing.T) {
	cases := map[string]explainCase{}
	for _, reason := range []string{
		"SuspectParameter", "InvalidTag", "TrimAtNextAttach", "TrimNotSet", "ChangeWithdrawn", "StrayAttachment", "AttachmentAbandoned",
		"FilesystemThawed", "TagsNotUpdated", "ResizeRepairFailed", "AutoGrowTooLate", "OfANewerDriver",
	} {
		cases[reason] = explainCase{func(env *testEnv) {
			env.warn(claim, "", "1m", reason, "what happened")
			env.warn(claim, "", "1m", "AttachFailed", "before it was attached")
			env.warn(claim, "", "1m", "ProvisioningFailed", "before it was made")
		}, exitOK, []string{"with 1 warning", "Event " + reason + " on the claim", "what happened", "!before it was"}}
	}
	runExplain(t, "pod/db", cases)
}

func TestExplainFigures(t *testing.T) {
	runExplain(t, "pvc/data", map[string]explainCase{
		"grown since": {func(env *testEnv) {
			env.put(gp3Class, `parameters: {iops: "6000"}`)
			env.put(pv, "spec: {capacity: {storage: 20Gi}}")
		}, exitOK, []string{"1 warning", "asks for gp3 with 6000 IOPS, but the volume is gp3 with 3000 IOPS"}},
		"capped": {func(env *testEnv) { env.withoutAWS(); env.put(gp3Class, `parameters: {iops: "6000"}`) }, exitOK, []string{"1 warning", "can have at most 3000"}},
		"a class made since": {func(env *testEnv) {
			env.put(gp3Class, `metadata: {creationTimestamp: @ago(1m)}, parameters: {type: gp2}`)
		}, exitOK, []string{fine}},
		"an attributes class": {func(env *testEnv) {
			env.put("VolumeAttributesClass fast", `driverName: ebs.csi.aws.com, parameters: {throughput: "500"}`)
			env.put(claim, "spec: {volumeAttributesClassName: fast}, status: {currentVolumeAttributesClassName: fast}")
		}, exitOK, []string{"VolumeAttributesClass fast asks for gp3 with 3000 IOPS and 500 MiB/s"}},
		"an adaptive type": {func(env *testEnv) {
			env.put(gp3Class, "parameters: {type: gp3a}")
			env.inEC2(func(v *ec2sim.Volume) { v.Type = "gp3a" })
		}, exitOK, []string{fine, "of gp3a"}},
		"an unknown type": {func(env *testEnv) {
			env.put(gp3Class, "parameters: {type: gp9}")
			env.inEC2(func(v *ec2sim.Volume) { v.Type = "gp9" })
			env.run("volumes").want(exitOK, "$VOL gp9")
		}, exitOK, []string{fine, "of gp9"}},
	})
}

func TestAMovingPodDoesNotWaitForItsResize(t *testing.T) {
	env := newTestEnv(t)
	env.moved()
	env.resized("1m")
	env.warn(claim, "", "5s", "ModificationsSpent", spent)
	env.warn(claim, "", "5s", "Throttled", "DescribeVolumesModifications is throttled")
	env.put(attachment, "metadata: {deletionTimestamp: @ago(10s)}")
	env.run("explain", "pod/db").want(exitUnderWay, "db: under way", "EC2 to detach it")
	env.run("explain", "pvc/data").want(exitFound)
}

// released deletes claim data an hour ago, and leaves its PersistentVolume.
func (env *testEnv) released(policy string) {
	env.remove(claim, pod, attachment)
	env.put(pv, "spec: {persistentVolumeReclaimPolicy: "+policy+", claimRef: {uid: old}}, status: {phase: Released, lastPhaseTransitionTime: @ago(1h)}")
}

func (env *testEnv) holdFlag(value string) {
	env.put(controller, driverPod("ebs-csi-controller", "a", "--k8s-tag-cluster-id=prod, --deletion-hold="+value))
}

const undeleteData = "kubectl cleat undelete pvc/data -n shop"

func TestExplainADeletion(t *testing.T) {
	deleting := func(env *testEnv) { env.put(claim, "metadata: {deletionTimestamp: @ago(1m)}") }
	runExplain(t, "pod/db", map[string]explainCase{
		"under a running pod": {deleting, exitFound, []string{"needs attention (ClaimDeleted)", "data are deleted for good", undeleteData}},
		"with a hold":         {func(env *testEnv) { deleting(env); env.holdFlag("7d") }, exitFound, []string{"held for 7d"}},
		"and a dead mount":    {func(env *testEnv) { deleting(env); env.nodeSees("DeadMount") }, exitFound, []string{"End no pod yet", "!delete pod"}},
		"and a dead node":     {func(env *testEnv) { deleting(env); env.put("Node a", unreachableNode) }, exitFound, []string{"End no pod yet", "!kubectl taint"}},
		"a pod without it":    {func(env *testEnv) { env.released("Retain"); env.putPod(pod, "", "") }, exitFound, []string{"(ClaimDeleted)", undeleteData, "!Create the claim"}},
		"a new, empty claim": {func(env *testEnv) {
			env.bind("data", "old", env.addVolume(nil))
			env.put("PersistentVolume old", "spec: {persistentVolumeReclaimPolicy: Retain, claimRef: {uid: old}}, status: {phase: Released}")
			env.bind("data", "pv", "$VOL")
		}, exitOK, []string{"1 warning", "does not have its volume", undeleteData}},
	})
	runExplain(t, "pv/pv", map[string]explainCase{
		"bound":    {func(*testEnv) {}, exitOK, []string{"PersistentVolume pv: " + fine, "in pod db"}},
		"retained": {func(env *testEnv) { env.released("Retain") }, exitOK, []string{"it was shop/data", undeleteData}},
		"held": {func(env *testEnv) {
			env.released("Delete")
			env.holdFlag("3h")
			env.run("explain", "pvc/data").want(exitFound, "(ClaimDeleted)", "is held until", undeleteData)
			env.run("explain", "pvc/other").want(exitFailed, "in namespace shop")
			env.run("volumes").want(exitOK, "HELD-UNTIL", "(data) $VOL", "Held 20", "undelete")
			env.run("orphans").want(exitOK, "!$VOL")
		}, exitFound, []string{"(DeletionHeld)", "which is in 1", undeleteData}},
		"by its class": {func(env *testEnv) {
			env.released("Delete")
			env.put(gp3Class, "metadata: {annotations: {ebs.csi.aws.com/deletion-hold: 2d}}")
		}, exitFound, []string{"(DeletionHeld)"}},
		"unreadably": {func(env *testEnv) {
			env.released("Delete")
			env.put(pv, "metadata: {annotations: {ebs.csi.aws.com/deletion-hold: soon}}")
		}, exitFound, []string{"unreadable", `"soon"`}},
		"not any more": {func(env *testEnv) {
			env.released("Delete")
			env.holdFlag("59m")
			env.run("volumes").want(exitOK, "!Held")
		}, exitUnderWay, []string{"EC2 to delete it"}},
		"by a flag that may not be read": {func(env *testEnv) {
			env.released("Delete")
			env.apiErrors["pods.label"] = http.StatusForbidden
			env.put(pv, `metadata: {annotations: {ebs.csi.aws.com/held-until: "2099-01-01T00:00:00Z"}}`)
		}, exitFound, []string{"held until 2099-01-01"}},
		"not by aws-ebs-csi-driver": {func(env *testEnv) {
			env.released("Delete")
			env.put(pv, "metadata: {annotations: {ebs.csi.aws.com/deletion-hold: 2d}}")
			env.put(controller, "spec: {containers: [{name: ebs-plugin}]}")
		}, exitUnderWay, []string{"!held until"}},
		"a deletion that fails": {func(env *testEnv) {
			env.released("Delete")
			env.warn(pv, "", "1m", "VolumeFailedDelete", "MissingPermission: not authorized to perform: ec2:DeleteVolume")
		}, exitFound, []string{"(MissingPermission)"}},
	})
}

func TestAdviceThatEndsAPodSaysWhatGoesWithIt(t *testing.T) {
	env := newTestEnv(t)
	env.nodeSees("DeadMount")
	env.run("explain", "pvc/data").want(exitFound, "Nothing recreates pod db")
	env.put(pod, `metadata: {ownerReferences: [{kind: StatefulSet, name: db}]}, spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: data}}, {name: wal, ephemeral: {}}]}`)
	env.run("explain", "pvc/data").want(exitFound, "The ephemeral volumes of pod db are deleted with it", "!Nothing recreates")
	env.bind("db-wal", "pv2", "$VOL")
	env.put("PersistentVolumeClaim shop/db-wal", "metadata: {deletionTimestamp: @ago(1m)}")
	env.run("explain", "pvc/data").want(exitFound, "undelete pvc/db-wal", "!delete pod")
}

func TestAdviceNamesTheObjectToCorrect(t *testing.T) {
	const deleteClass = "delete it and create it again under the same name"
	refused := func(code, message string, more ...func(*testEnv)) func(*testEnv) {
		return func(env *testEnv) {
			env.unprovisioned()
			env.warn(claim, "", "1m", "ProvisioningFailed", "rpc error: code = "+code+" desc = "+message)
			for _, f := range more {
				f(env)
			}
		}
	}
	attributes := func(parameters string) func(*testEnv) {
		return func(env *testEnv) {
			env.put("VolumeAttributesClass fast", "driverName: ebs.csi.aws.com, parameters: {"+parameters+"}")
			env.put(claim, "spec: {volumeAttributesClassName: fast}")
		}
	}
	inClass := func(patch string) func(*testEnv) {
		return func(env *testEnv) {
			env.unprovisioned()
			env.put(claim, "metadata: {annotations: null}")
			env.unscheduled("0/2 nodes are available: 2 node(s) didn't find available persistent volumes to bind.")
			env.put(gp3Class, patch)
		}
	}
	zone := func(name string) func(*testEnv) {
		return inClass("allowedTopologies: [{matchLabelExpressions: [{key: topology.kubernetes.io/zone, values: [" + name + "]}]}]")
	}
	runExplain(t, "pvc/data", map[string]explainCase{
		"the class":            {refused("InvalidArgument", `parameter "tpye" is not known`, attributes(`iops: "4000"`)), exitFound, []string{"Correct StorageClass gp3", deleteClass}},
		"the attributes class": {refused("InvalidArgument", `parameter "iosp" is not known`, attributes(`iosp: "4000"`)), exitFound, []string{"under a new name", "!" + deleteClass}},
		"its figure":           {refused("InvalidArgument", `throughput 9000 is not possible`, attributes(`throughput: "9000"`)), exitFound, []string{"under a new name"}},
		"100Ti":                {refused("OutOfRange", "a gp3 volume has 1 to 65536 GiB, not 102400: ask for another size"), exitFound, []string{"It has no data yet", "!" + deleteClass}},
		"ReadWriteMany":        {refused("InvalidArgument", "access_mode X (ReadWriteMany) would corrupt ext4"), exitFound, []string{"It has no data yet", "!" + deleteClass}},
		"a resize": {func(env *testEnv) {
			env.resized("1m")
			env.warn(claim, "", "5s", "VolumeResizeFailed", "rpc error: code = OutOfRange desc = a gp3 volume has 1 to 65536 GiB, not 102400")
		}, exitFound, []string{"more than its present 1Gi. Do not delete it", "!create it again"}},
		"a modification": {func(env *testEnv) {
			attributes(`iosp: "1"`)(env)
			env.warn(claim, "", "5s", "VolumeModifyFailed", `rpc error: code = InvalidArgument desc = parameter "iosp" is not known`)
		}, exitFound, []string{"under a new name, and name that in the claim", "!create it again"}},
		"a mount": {func(env *testEnv) {
			env.unmounted()
			env.warn(pod, "a", "5s", "FailedMount", `for volume "pv" : rpc error: code = InvalidArgument desc = fsType "ntfs" is not supported`)
		}, exitFound, []string{"Correct the PersistentVolume", "Do not delete the claim"}},
		"the provisioner": {inClass("provisioner: ebs.csi.aws.con"), exitFound, []string{"(ClassInvalid)", "did you mean ebs.csi.aws.com?"}},
		"another's":       {inClass("provisioner: efs.csi.aws.com"), exitOK, []string{"no EBS volume"}},
		"a second install": {func(env *testEnv) {
			inClass("provisioner: ebs2.csi.aws.com")(env)
			env.put("CSIDriver ebs2.csi.aws.com", "")
		}, exitOK, []string{"no EBS volume"}},
		"the zone":      {zone("us-east1a"), exitFound, []string{"(ZoneMismatch)", "did you mean us-east-1a?"}},
		"an empty zone": {zone("us-east-1c"), exitFound, []string{"(ZoneMismatch)", "Add a node in us-east-1c"}},
		"one zone for Multi-AZ": {refused("FailedPrecondition", "ZoneMismatch: configurationType multi-az-1 needs two availability zones"),
			exitFound, []string{"needs two availability zones", "!cannot leave"}},
		"a volume that another claim has": {func(env *testEnv) {
			env.put(claim, "status: {phase: Pending}")
			env.put(pv, "spec: {claimRef: {name: theirs}}")
		}, exitFound, []string{"(NoVolumeToBind)", "!kubectl patch"}},
		"or had": {func(env *testEnv) {
			env.put(claim, "status: {phase: Pending}")
			env.put(pv, "spec: {claimRef: {name: theirs}}, status: {phase: Released}")
		}, exitFound, []string{`"persistentVolumeReclaimPolicy":"Retain","claimRef":{"namespace":"shop","name":"data",`}},
	})
}

// multiAZ gives the volume a standby in us-east-1b, where node b then is.
func (env *testEnv) multiAZ(state ec2sim.State) {
	env.inEC2(func(v *ec2sim.Volume) { v.StandbyZone, v.Replication, v.CatchUpPercent = "us-east-1b", state, 40 })
	env.put("Node b", "metadata: {labels: {topology.kubernetes.io/zone: us-east-1b}}")
	term := "{matchExpressions: [{key: topology.kubernetes.io/zone, operator: In, values: [%s]}]}"
	env.put(pv, fmt.Sprintf("spec: {nodeAffinity: {required: {nodeSelectorTerms: ["+term+", "+term+"]}}}", "us-east-1a", "us-east-1b"))
}

func TestMultiAZ(t *testing.T) {
	lost := func(state ec2sim.State) func(*testEnv) {
		return func(env *testEnv) { env.multiAZ(state); env.moved(); env.put("Node a", unreachableNode) }
	}
	const taint = "kubectl taint node a node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
	runExplain(t, "pod/db", map[string]explainCase{
		"in sync": {func(env *testEnv) {
			env.multiAZ(ec2sim.InSync)
			env.run("volumes").want(exitOK, "STATE STANDBY", "us-east-1a,us-east-1b a Attached in-sync,ready")
			env.run("volumes", "--aws=off").want(exitOK, "us-east-1a,us-east-1b a Attached\n")
		}, exitOK, []string{fine, "in us-east-1a, with a standby in us-east-1b that is in-sync and ready"}},
		"catching up": {func(env *testEnv) { env.multiAZ(ec2sim.CatchingUp) }, exitOK, []string{"1 warning", "catching-up (40%)"}},
		"out of sync": {func(env *testEnv) { env.multiAZ(ec2sim.OutOfSync) }, exitFound, []string{"needs attention", "cannot take over"}},
		"by an Event": {func(env *testEnv) { env.withoutAWS(); env.warn(claim, "", "1m", "ReplicationOutOfSync", "x") }, exitFound, []string{"(ReplicationOutOfSync)"}},
		"not ready, which holds up no attach in the active zone": {func(env *testEnv) {
			env.withoutAWS()
			env.multiAZ(ec2sim.InSync)
			env.warn(claim, "", "14m", "StandbyNotReady", "x")
			env.run("explain", "pod/db").want(exitOK, "1 warning", "cannot take over")
			env.putPod(pod, "a", "metadata: {creationTimestamp: @ago(1m)}")
			env.put(attachment, "status: {attached: false}")
		}, exitUnderWay, []string{"!blocked"}},
		"moving": {func(env *testEnv) {
			env.multiAZ(ec2sim.InSync)
			env.moved()
			env.put(attachment, "spec: {nodeName: b}, status: {attached: false}")
			env.run("explain", "pod/db", "--aws=off").want(exitUnderWay)
		}, exitUnderWay, []string{"!ZoneMismatch"}},
		"to a standby that is not ready": {func(env *testEnv) {
			env.multiAZ(ec2sim.CatchingUp)
			env.moved()
			env.put(attachment, `spec: {nodeName: b}, status: {attached: false, attachError: {time: @ago(5s), message: "StandbyNotReady: x"}}`)
		}, exitFound, []string{"blocked (StandbyNotReady)", "run the pod in us-east-1a"}},
		"a moved standby": {func(env *testEnv) {
			env.multiAZ(ec2sim.InSync)
			env.inEC2(func(v *ec2sim.Volume) { v.StandbyZone = "us-east-1c" })
			env.run("volumes").want(exitOK, "us-east-1a,us-east-1c a ZoneMismatch")
		}, exitFound, []string{"(ZoneMismatch)", "sends pods to us-east-1a or us-east-1b", "Retain set first"}},
		"failed over under its pod": {func(env *testEnv) {
			env.multiAZ(ec2sim.InSync)
			env.inEC2(func(v *ec2sim.Volume) { v.Zone, v.StandbyZone = v.StandbyZone, v.Zone })
		}, exitFound, []string{"(AttachedOnStandby)"}},
		"a lost zone":      {lost(ec2sim.InSync), exitFound, []string{"(NodeDead)", "If us-east-1a is lost", "two writers", taint, "!may be missing"}},
		"with a stale one": {lost(ec2sim.OutOfSync), exitFound, []string{"latest writes may be missing"}},
		"whose detach never ends": {func(env *testEnv) {
			lost(ec2sim.InSync)(env)
			env.put(attachment, "metadata: {deletionTimestamp: @ago(5m)}")
		}, exitFound, []string{taint}},
	})
}

func TestExplainAStatefulSet(t *testing.T) {
	env := newTestEnv(t)
	env.put("StatefulSet shop/pg", "spec: {replicas: 1, ordinals: {start: 3}, volumeClaimTemplates: [{metadata: {name: data}}]}")
	env.remove(pod)
	env.putPod("Pod shop/pg-3", "a", ready)
	for _, kind := range []string{"sts", "StatefulSet", "statefulsets.apps", "statefulset.v1.apps"} {
		env.run("explain", kind+"/pg").want(exitOK, "StatefulSet shop/pg: "+fine, "in pod pg-3")
	}
	env.put("StatefulSet shop/pg", "spec: {replicas: 3}")
	env.bind("data-pg-4", "pv4", env.ec2.AddVolume(ec2sim.Volume{Zone: "us-east-1a"}).ID)
	env.run("explain", "sts/pg").want(exitUnderWay, "data-pg-4 asks", "to create pod pg-4", "!pg-5")
	env.warn("StatefulSet shop/pg", "", "1m", "FailedCreate", "exceeded quota: storage")
	env.run("explain", "sts/pg").want(exitFound, "exceeded quota")
}

func TestTheFiveStepsKeepTheirPlacesInJSON(t *testing.T) {
	env := newTestEnv(t)
	env.used(100, 0, 95, 5)
	var report explain.Report
	env.must(json.Unmarshal([]byte(env.run("explain", "pod/db", "-o", "json").want(exitFound).out), &report))
	var steps []string
	for _, step := range report.Volumes[0].Steps {
		steps = append(steps, step.Name+"="+string(step.State))
	}
	if got, want := strings.Join(steps, " "), "claim=Done volume=Done attachment=Done mount=Done resize=Idle space=Blocked"; got != want || report.Reason != "DiskFull" {
		t.Errorf("got %s (%s), want %s", got, report.Reason, want)
	}
}
