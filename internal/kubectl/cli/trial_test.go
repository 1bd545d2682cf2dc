package cli

import (
	"net/http"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/keys"
)

const trialController = "Pod trial/controller"

// installTrial puts a trial beside aws-ebs-csi-driver. Pod try runs on node a with its claim try.
func (env *testEnv) installTrial(name, clusterID string) {
	prefix, _, _ := strings.Cut(name, ".")
	const theirs = `spec: {containers: [{name: ebs-plugin, image: "ebs:v1.64.0", args: [--k8s-tag-cluster-id=prod]}]}`
	const ours = "metadata: {labels: {app.kubernetes.io/part-of: cleat}}"
	env.put(controller, theirs)
	env.put("CSIDriver "+name, "")
	env.put(trialController, driverPod(prefix+"-controller", "a", "--driver-name="+name+", --k8s-tag-cluster-id="+clusterID))
	env.put(trialController, ours)
	for _, node := range []string{"a", "b"} {
		env.put("Pod kube-system/node-"+node, theirs)
		env.put("Pod trial/trial-"+node, driverPod(prefix+"-node", node, "--driver-name="+name))
		env.put("Pod trial/trial-"+node, ours)
		env.put("CSINode "+node, "spec: {drivers: [{name: ebs.csi.aws.com}, {name: "+name+"}]}")
		env.podReplies["trial-"+node+"/v1/would-mount"] = "{}"
	}
	env.put("StorageClass trial", "provisioner: "+name+", volumeBindingMode: WaitForFirstConsumer")
	env.vars["$TRY"] = env.addVolume(clusterTags(clusterID, "try"))
	env.must(env.ec2.Attach(env.vars["$TRY"], env.vars["$A"], "/dev/xvdab"))
	env.bind("try", "pv-try", "$TRY")
	env.put("PersistentVolumeClaim shop/try", "spec: {storageClassName: trial}")
	env.put("PersistentVolume pv-try", "spec: {storageClassName: trial, csi: {driver: "+name+"}}")
	env.put("VolumeAttachment va-try", "spec: {attacher: "+name+", nodeName: a, source: {persistentVolumeName: pv-try}}, status: {attached: true}")
	env.putPod("Pod shop/try", "a", ready)
	env.put("Pod shop/try", "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: try}}]}")
	env.podReplies["trial-a/v1/usage"] = `{"volumes": {"$TRY": {"bytes": {"used": 1, "available": 3}}}}`
}

func TestExplainAndVolumesFindATrialUnderAnyName(t *testing.T) {
	for _, name := range []string{keys.TrialDriverName, "try.example.com"} {
		t.Run(name, func(t *testing.T) {
			env := newTestEnv(t)
			env.installTrial(name, "prod-cleat-trial")
			env.run("explain", "pod/try").want(exitOK, "$TRY", "in pod try at /data")
			env.run("volumes", "-o", "wide").want(exitOK, "data $VOL", "try $TRY gp3 1Gi 25%", name)

			env.put("VolumeAttachment va-try", "status: {attached: false}")
			env.remove(controller)
			env.run("explain", "pod/try").want(exitUnderWay, "EC2 to attach it")
			env.remove(trialController)
			env.run("explain", "pod/try").want(exitFound, "(ControllerDown)", "!ebs-csi-controller")
			env.put("CSINode a", "spec: {drivers: [{name: ebs.csi.aws.com}]}")
			env.run("explain", "pod/try").want(exitFound, "(NodeNotRegistered)")
			env.run("explain", "pod/db").want(exitOK)
		})
	}
}

func TestDoctorWithATrial(t *testing.T) {
	env := newTestEnv(t)
	env.installTrial(keys.TrialDriverName, "prod-cleat-trial")
	env.podReplies["trial-a/v1/would-mount"] = `{"volumes": [{"volume": "$VOL", "claim": "shop/data", "verdict": "mounts"}]}`
	env.run("doctor").want(exitOK, "Install ("+keys.TrialDriverName+")", "!Install (ebs", "Takeover (ebs", "would mount 1 of the other driver's 1 attached", "!✗", "!did not answer")

	env.podReplies["trial-b/v1/would-mount"] = `{"volumes": [{"volume": "vol-1", "claim": "shop/x", "verdict": "refuses", "message": "it holds \u001b[2J"},
  {"volume": "vol-2", "verdict": "checks"}, {"volume": "vol-3", "verdict": "formats"}, {"volume": "vol-4", "verdict": "newer"}]}`
	env.run("doctor").want(exitFound, `would not mount shop/x (vol-1 on b): it holds \u001b`, "before it mounts vol-2", "would format vol-3", "no verdict yet on vol-4", "1 of the other driver's 5")
	delete(env.podReplies, "trial-b/v1/would-mount")
	env.run("doctor").want(exitOK, "did not answer: b.")
	env.apiErrors["/proxy"] = http.StatusForbidden
	env.run("doctor").want(exitOK, "pods/proxy in namespace trial")

	env.remove(controller, "Pod kube-system/node-a", "Pod kube-system/node-b", "CSIDriver ebs.csi.aws.com")
	env.run("doctor").want(exitOK, "!(ebs.csi.aws.com)")
	env.remove(trialController)
	env.run("doctor").want(exitFound, "No namespace has a pod of cleat-trial-controller")
}

func TestEachInstallHasItsOwnOrphans(t *testing.T) {
	env := newTestEnv(t)
	env.installTrial(keys.TrialDriverName, "prod-cleat-trial")
	env.vars["$MAIN"], env.vars["$LEFT"] = env.addVolume(clusterTags("prod", "x")), env.addVolume(clusterTags("prod-cleat-trial", "y"))
	env.run("orphans").want(exitFound, "$MAIN", "!$LEFT", "!$TRY", "--cluster-id=prod-cleat-trial")
	env.run("orphans", "--cluster-id=prod-cleat-trial").want(exitFound, "$LEFT", "!$MAIN", "!$TRY", "!$VOL")
	env.run("orphans", "--cluster-id=prod-cleat-trial", "--cluster-gone").want(exitFailed, "is not gone")
	env.run("orphans", "--cluster-id=test-cleat-trial").want(exitFailed, "does not know what")
	env.run("orphans", "delete", "--yes", "$LEFT").want(exitFailed, "not among")
	env.remove(trialController)
	env.run("orphans", "--cluster-id=prod-cleat-trial").want(exitFound, "$LEFT", "!$TRY")
}

func TestATrialWithNoClusterIDMayShareItsTags(t *testing.T) {
	env := newTestEnv(t)
	env.installTrial(keys.TrialDriverName, "cleat-trial")
	env.remove(controller)
	env.vars["$LEFT"] = env.addVolume(clusterTags("cleat-trial", "y"))
	env.run("orphans").want(exitFound, "$LEFT", "another cluster's trial")
	env.run("orphans", "delete", "--yes", "$LEFT").want(exitFailed, "--trust-context")
}
