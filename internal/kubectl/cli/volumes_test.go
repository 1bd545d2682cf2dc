package cli

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
)

func TestVolumesStates(t *testing.T) {
	for want, arrange := range map[string]func(*testEnv){
		"$VOL gp3 1Gi - us-east-1a a Attached": func(*testEnv) {},
		"- Detached":                           func(env *testEnv) { env.remove(attachment) },
		"a NotMounted":                         func(env *testEnv) { env.podReplies["node-a/v1/usage"] = "{}" },
		"a DeadMount":                          func(env *testEnv) { env.podReplies["node-a/v1/usage"] = `{"dead": ["$VOL"]}` },
		"a(NotReady) NodeNotReady":             with("Node a", notReadyNode),
		"a(Unreachable) NodeNotReady":          with("Node a", unreachableNode),
		"a(Deleted) NodeNotReady":              func(env *testEnv) { env.remove("Node a") },
		"a Stalled":                            func(env *testEnv) { env.nodeSees("IOPerformanceStalled") },
		"a IODisabled":                         func(env *testEnv) { env.inEC2(func(v *ec2sim.Volume) { v.Impaired = true }) },
		"a Degraded":                           func(env *testEnv) { env.inEC2(func(v *ec2sim.Volume) { v.Performance = ec2sim.Degraded }) },
		"a Attaching":                          (*testEnv).unattached,
		"a AttachFailed":                       func(env *testEnv) { env.put(attachment, "status: {attached: false, attachError: {message: x}}") },
		"a Detaching":                          func(env *testEnv) { env.put(attachment, "metadata: {deletionTimestamp: @ago(1s)}") },
		"1Gi - us-east-1a a Resizing":          func(env *testEnv) { env.resized("1s") },
		"ResizeFailed": func(env *testEnv) {
			env.resized("1s")
			env.put(claim, "status: {conditions: [{type: NodeResizeError}]}")
		},
		"data - gp3 1Gi - - - Pending": (*testEnv).unprovisioned,
		"Lost":                         func(env *testEnv) { env.remove(pv); env.put(claim, "status: {phase: Lost}") },
		"Missing":                      func(env *testEnv) { env.put(pv, "spec: {csi: {volumeHandle: vol-0000000000000dead}}") },
		"a Attached\n": func(env *testEnv) { // too new for EC2 to be sure, though its claim is old
			env.put(pv, "metadata: {creationTimestamp: @ago(2s)}, spec: {csi: {volumeHandle: vol-0000000000000dead}}")
			delete(env.podReplies, "node-a/v1/usage")
		},
		"$VOL io2":                        func(env *testEnv) { env.ec2.UpdateVolume(env.vars["$VOL"], func(v *ec2sim.Volume) { v.Type = "io2" }) },
		"data $VOL":                       func(env *testEnv) { env.put(pv, `spec: {csi: null, awsElasticBlockStore: {volumeID: "aws:///$VOL"}}`) },
		"No EBS volume in namespace shop": func(env *testEnv) { env.put(pv, "spec: {csi: {driver: efs.csi.aws.com}}") },
		"data - gp3 1Gi - - - Bound":      func(env *testEnv) { env.apiErrors["persistentvolumes\\b"] = http.StatusForbidden },
	} {
		t.Run(want, func(t *testing.T) {
			env := newTestEnv(t)
			arrange(env)
			env.run("volumes").want(exitOK, want)
		})
	}
}

func TestVolumesSelectsAndFormats(t *testing.T) {
	env := newTestEnv(t)
	env.bind("gone", "kept", env.addVolume(nil))
	env.remove("PersistentVolumeClaim shop/gone")
	env.put("PersistentVolume kept", "status: {phase: Released}")
	env.run("volumes").want(exitOK, "CLAIM VOLUME TYPE SIZE USE ZONE NODE STATE\n", "!NAMESPACE", "!Released")
	env.run("volumes", "-A", "-o", "wide").want(exitOK, "shop data $VOL", "Attached 3000 125 false gp3 pv 60m", "shop (gone) vol-", "Released 3000 125 false gp3 kept")
	env.run("volumes", "--no-headers").want(exitOK, "!CLAIM")
	env.run("volumes", "-A", "-l", "app=x", "-o", "json").want(exitOK, `"items": []`)

	env.put("VolumeAttributesClass fast", "driverName: ebs.csi.aws.com, parameters: {type: IO2}")
	env.put(claim, "status: {currentVolumeAttributesClassName: fast}")
	env.run("volumes", "--aws=off").want(exitOK, "$VOL io2")
}

func TestVolumesShowsUseWhereANodePluginCanBeAsked(t *testing.T) {
	env := newTestEnv(t)
	delete(env.podReplies, "node-a/v1/usage")
	env.run("volumes").want(exitOK, "1Gi - us-east-1a a Attached", "did not answer on 1 node")
	env.podReplies["node-a/v1/usage"] = `{"volumes": {"$VOL": {"bytes": {"used": 801, "available": 199}}}}`
	env.run("volumes").want(exitOK, "1Gi 81% us-east-1a", "!Note")
	env.apiErrors["/proxy"] = http.StatusForbidden
	env.run("volumes").want(exitOK, "1Gi - us-east-1a", "pods/proxy")
	if slices.ContainsFunc(env.requests, func(r string) bool { return strings.Contains(r, "node-b") || strings.Contains(r, "/nodes/") }) {
		t.Errorf("a node with no volume, or kubelet, was asked: %q", env.requests)
	}
}

// BenchmarkVolumes also counts the time of its API server, which is in this process and speaks JSON.
func BenchmarkVolumes(b *testing.B) {
	env := newTestEnv(b)
	env.addMany(10_000)
	for b.Loop() {
		env.run("volumes", "-A").want(exitOK, "many-9999", "!Kubernetes alone")
	}
}

func (env *testEnv) addMany(count int) {
	for i := range count {
		name := fmt.Sprint("many-", i)
		env.bind(name, name, env.ec2.AddVolume(ec2sim.Volume{}).ID)
		env.put("VolumeAttachment "+name, "spec: {nodeName: b, source: {persistentVolumeName: "+name+"}}, status: {attached: true}")
	}
}

func TestVolumesReadsByPages(t *testing.T) {
	env := newTestEnv(t)
	env.addMany(1100)
	r := env.run("volumes", "--no-headers").want(exitOK, "!Missing")
	if lines := strings.Count(r.out, "\n"); lines != 1101 {
		t.Errorf("%d volumes are listed, want 1101", lines)
	}
	lists := slices.DeleteFunc(env.requests, func(r string) bool { return !strings.Contains(r, "/persistentvolume") })
	if len(lists) != 6 || slices.ContainsFunc(lists, func(r string) bool { return !strings.Contains(r, "limit=500") }) {
		t.Errorf("claims and volumes took the requests %q, want three pages of each", lists)
	}

	env.apiErrors["persistentvolumes.*continue"] = http.StatusGone
	env.run("volumes").want(exitFailed, "listing PersistentVolumes", "!many-")
}
