package cli

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

const (
	claim      = "PersistentVolumeClaim shop/data"
	pv         = "PersistentVolume pv"
	pod        = "Pod shop/db"
	attachment = "VolumeAttachment va"
	controller = "Pod kube-system/controller"

	ready = `status: {phase: Running, conditions: [{type: Ready, status: "True"}]}`
)

func driverPod(app, node, args string) string {
	return fmt.Sprintf(`metadata: {labels: {app: %s}}, spec: {nodeName: %s, serviceAccountName: sa, containers: [
  {name: ebs-plugin, image: "cleat:v1.0.0", command: [/usr/bin/cleat-x], args: [%s],
   ports: [{name: healthz, containerPort: 9808}, {name: metrics, containerPort: 3302}]}, {name: csi-snapshotter}]}, %s`, app, node, args, ready)
}

func clusterTags(id, name string) map[string]string {
	return map[string]string{
		"CSIVolumeName": name, "ebs.csi.aws.com/cluster": "true", "kubernetes.io/cluster/" + id: "owned",
		"kubernetes.io/created-for/pvc/namespace": "shop", "kubernetes.io/created-for/pvc/name": name,
	}
}

// install makes a healthy cluster with the nodes a and b, in which pod db runs on a with claim data.
func (env *testEnv) install() {
	env.put("CSIDriver ebs.csi.aws.com", "")
	env.put(controller, driverPod("ebs-csi-controller", "a", "--k8s-tag-cluster-id, prod"))
	env.put("StorageClass gp3", "provisioner: ebs.csi.aws.com, volumeBindingMode: WaitForFirstConsumer")
	for node, word := range map[string]string{"a": "$A", "b": "$B"} {
		env.vars[word] = env.ec2.AddInstance(ec2sim.Instance{Tags: map[string]string{"kubernetes.io/cluster/prod": "owned"}}).ID
		env.put("Node "+node, `metadata: {labels: {topology.kubernetes.io/zone: us-east-1a, topology.kubernetes.io/region: us-east-1}},
  spec: {providerID: "aws:///us-east-1a/`+word+`"}, `+ready)
		env.put("CSINode "+node, "spec: {drivers: [{name: ebs.csi.aws.com, nodeID: "+word+"}]}")
		env.put("Pod kube-system/node-"+node, driverPod("ebs-csi-node", node, ""))
	}
	env.vars["$VOL"] = env.addVolume(clusterTags("prod", "data"))
	env.must(env.ec2.Attach(env.vars["$VOL"], env.vars["$A"], "/dev/xvdaa"))
	env.put("Node a", `status: {volumesInUse: ["kubernetes.io/csi/ebs.csi.aws.com^$VOL"]}`)
	env.bind("data", "pv", "$VOL")
	env.put(attachment, "spec: {attacher: ebs.csi.aws.com, nodeName: a, source: {persistentVolumeName: pv}}, status: {attached: true}")
	env.putPod(pod, "a", ready)
	env.podReplies["node-a/v1/usage"], env.podReplies["node-b/v1/usage"] = `{"unmeasured": ["$VOL"]}`, "{}"
	env.podReplies["controller/metrics"] = lagMetrics(0, 8, 8)
}

func (env *testEnv) addVolume(tags map[string]string) string {
	id := env.ec2.AddVolume(ec2sim.Volume{Tags: tags}).ID
	env.ec2.UpdateVolume(id, func(v *ec2sim.Volume) { v.Created = time.Now().Add(-72*time.Hour - time.Minute) })
	return id
}

func (env *testEnv) bind(claim, pv, handle string) {
	env.put("PersistentVolumeClaim shop/"+claim, `spec: {storageClassName: gp3, volumeName: `+pv+`, resources: {requests: {storage: 1Gi}}},
  status: {phase: Bound, capacity: {storage: 1Gi}}`)
	env.put("PersistentVolume "+pv, fmt.Sprintf(`metadata: {annotations: {pv.kubernetes.io/provisioned-by: ebs.csi.aws.com}},
  spec: {storageClassName: gp3, capacity: {storage: 1Gi}, claimRef: {namespace: shop, name: %s}, csi: {driver: ebs.csi.aws.com, volumeHandle: %q},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: topology.kubernetes.io/zone, operator: In, values: [us-east-1a]}]}]}}},
  status: {phase: Bound}`, claim, handle))
}

// putPod recreates a pod that uses claim data.
func (env *testEnv) putPod(object, node, rest string) {
	env.remove(object)
	env.put(object, fmt.Sprintf(`spec: {nodeName: %q, volumes: [{name: v, persistentVolumeClaim: {claimName: data}}],
  containers: [{name: app, volumeMounts: [{name: v, mountPath: /data}]}]}`, node))
	env.put(object, rest)
}

// warn adds a Warning about the claim or a pod, from a node if one is named.
func (env *testEnv) warn(object, node, ago, reason, message string) {
	env.event("Warning", object, node, ago, reason, message)
}

// othersReason matches the reasons of the Events that Kubernetes and the sidecars record.
var othersReason = regexp.MustCompile(`^(Failed|Provisioning|Successful|WaitFor|FileSystem|Volume(Resize|Modify|Failed|Mismatch))`)

func (env *testEnv) event(kind, object, node, ago, reason, message string) {
	o, _, _ := identify(object)
	component := "cleat-controller"
	if othersReason.MatchString(reason) {
		component = "kubernetes"
	}
	quoted := strconv.QuoteToASCII(message)
	env.put(fmt.Sprint("Event ", cmp.Or(o.GetNamespace(), "default"), "/", len(env.objects["events"])), fmt.Sprintf(
		`type: %s, involvedObject: {kind: %s, uid: %s}, source: {component: %s, host: %q}, firstTimestamp: @ago(%s), lastTimestamp: @ago(%[6]s), reason: %s, message: %s`,
		kind, o.GetKind(), o.GetName(), component, node, ago, reason, quoted))
}

// The following take the healthy cluster back to an earlier step.

func (env *testEnv) unmounted() { env.putPod(pod, "a", "status: {phase: Pending}") }

func (env *testEnv) unattached() {
	env.unmounted()
	env.must(env.ec2.Detach(env.vars["$VOL"], env.vars["$A"]))
	env.put(attachment, "status: {attached: false}")
}

func (env *testEnv) unscheduled(why string) {
	env.remove(attachment)
	env.putPod(pod, "", fmt.Sprintf(`status: {conditions: [{type: PodScheduled, status: "False", reason: Unschedulable, message: %q}]}`, why))
}

func (env *testEnv) unprovisioned() {
	env.remove(attachment, pv)
	env.put(claim, "metadata: {annotations: {volume.kubernetes.io/selected-node: a}}, spec: {volumeName: null}, status: {phase: Pending, capacity: null}")
	env.putPod(pod, "", "")
}

// moved leaves the volume on node a, and has the pod wait on node b.
func (env *testEnv) moved() { env.putPod(pod, "b", "metadata: {creationTimestamp: @ago(2m)}") }

func (env *testEnv) resized(ago string) {
	env.put(claim, `spec: {resources: {requests: {storage: 2Gi}}},
  metadata: {managedFields: [{manager: kubectl, time: @ago(`+ago+`), fieldsV1: {"f:spec": {"f:resources": {"f:requests": {}}}}}]}`)
}
