package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/doctor"
)

func TestDoctor(t *testing.T) {
	class := func(parameters string) func(*testEnv) {
		return func(env *testEnv) { env.put("StorageClass gp3", "parameters: {"+parameters+"}") }
	}
	zone := func(key, values string) func(*testEnv) {
		return with("StorageClass gp3", "allowedTopologies: [{matchLabelExpressions: [{key: "+key+", values: ["+values+"]}]}]")
	}
	nodeKind := func(label string) func(*testEnv) {
		return func(env *testEnv) { env.put("Node b", "metadata: {labels: {"+label+"}}") }
	}
	for name, c := range map[string]struct {
		arrange func(*testEnv)
		code    int
		want    string
	}{
		"healthy":        {func(*testEnv) {}, exitOK, "1 controller pod ready, running Cleat v1.0.0"},
		"old Kubernetes": {func(env *testEnv) { env.vars["$VERSION"] = "v1.29.1" }, exitFound, "older than"},
		"no CSIDriver":   {func(env *testEnv) { env.remove("CSIDriver ebs.csi.aws.com") }, exitFound, "no CSIDriver"},
		"no controller":  {func(env *testEnv) { env.remove(controller) }, exitFound, "No namespace has a pod"},
		"two installs":   {func(env *testEnv) { env.put("Pod old/c", driverPod("ebs-csi-controller", "b", "")) }, exitFound, "kube-system, old"},
		"no attacher":    {func(env *testEnv) { env.put(controller, driverPod("ebs-csi-controller", "a", "--attacher=false")) }, exitFound, "nothing attaches"},
		"a crash": {func(env *testEnv) {
			env.put(controller, `status: {conditions: null, containerStatuses: [{name: ebs-plugin, state: {waiting: {reason: CrashLoopBackOff}},
  lastState: {terminated: {message: "starting\nset AWS_REGION\n"}}}]}`)
		}, exitFound, "ebs-plugin is in CrashLoopBackOff: set AWS_REGION"},
		"no node plugin": {func(env *testEnv) { env.remove("Pod kube-system/node-b") }, exitFound, "No node plugin runs on: b."},
		"not registered": {func(env *testEnv) { env.put("CSINode b", "spec: {drivers: []}") }, exitFound, "not registered with kubelet on: b."},
		"a node is down": {func(env *testEnv) {
			env.put("Node b", unreachableNode)
			env.put("Pod kube-system/node-b", "status: null")
		}, exitOK, "not checked: b."},
		"the taint":       {func(env *testEnv) { env.put("Node b", "spec: {taints: [{key: ebs.csi.aws.com/agent-not-ready}]}") }, exitOK, "taint is still on: b."},
		"Fargate":         {func(env *testEnv) { nodeKind("eks.amazonaws.com/compute-type: fargate")(env); env.remove("CSINode b") }, exitOK, "on 1 of 1 node."},
		"no snapshot CRD": {func(env *testEnv) { env.apiErrors["snapshot.storage"] = http.StatusNotFound }, exitOK, "CRDs are not installed"},
		"too few rights":  {func(env *testEnv) { env.apiErrors["csinodes"] = http.StatusForbidden }, exitFailed, "listing CSINodes"},

		"an attributes class":   {with("VolumeAttributesClass v", `driverName: ebs.csi.aws.com, parameters: {iosp: "1"}`), exitFound, "under a new name"},
		"a group class":         {with("VolumeGroupSnapshotClass g", `driver: ebs.csi.aws.com, parameters: {lockmod: x}`), exitFound, "refuses VolumeGroupSnapshotClass g"},
		"an unknown type":       {class("type: gp33"), exitOK, " ! StorageClass gp3:"},
		"a block size":          {class(`blockSize: "3000"`), exitFound, "3000"},
		"a provisioner":         {with("StorageClass x", "provisioner: ebs.csi.aws.con"), exitFound, `"ebs.csi.aws.con", which nothing serves: did you mean ebs.csi.aws.com?`},
		"a snapshot driver":     {with("VolumeSnapshotClass x", "driver: EBS.csi.aws.com"), exitFound, "did you mean ebs.csi.aws.com?"},
		"EFS":                   {with("StorageClass x", "provisioner: efs.csi.aws.com"), exitOK, "!did you mean"},
		"Auto Mode":             {with("StorageClass x", "provisioner: ebs.csi.eks.amazonaws.com"), exitOK, "!did you mean"},
		"a zone":                {zone("topology.kubernetes.io/zone", "us-east1a"), exitFound, `"us-east1a", which is no zone of us-east-1: did you mean us-east-1a?`},
		"another region":        {zone("topology.kubernetes.io/zone", "eu-west-1a"), exitFound, "no zone of us-east-1."},
		"a Local Zone":          {zone("topology.kubernetes.io/zone", "us-east-1a, us-east-1-bos-1a"), exitOK, "!zone"},
		"an empty zone":         {zone("topology.kubernetes.io/zone", "us-east-1c"), exitOK, "has no node now"},
		"a topology key":        {zone("topology.kubernetes.io/zones", "us-east-1a"), exitFound, "did you mean topology.kubernetes.io/zone?"},
		"fast restore":          {with("VolumeSnapshotClass s", `driver: ebs.csi.aws.com, parameters: {fastSnapshotRestoreAvailabilityZones: "us-east-1a, us-east1b"}`), exitFound, "us-east1b"},
		"Multi-AZ in one zone":  {class("configurationType: multi-az-1"), exitFound, "only us-east-1a is on offer"},
		"an annotation":         {with(pod, `metadata: {annotations: {ebs.csi.aws.com/failovr: "off"}}`), exitFound, "(did you mean ebs.csi.aws.com/failover?), on: pod shop/db."},
		"its prefix":            {with(claim, `metadata: {annotations: {ebs.csi.aws.con/auto-grow-limit: 1Ti}}`), exitFound, "did you mean ebs.csi.aws.com/auto-grow-limit?"},
		"no prefix":             {with(pv, `metadata: {annotations: {deletion-hold: 7d}}`), exitFound, "did you mean ebs.csi.aws.com/deletion-hold?"},
		"its place":             {with(claim, `metadata: {annotations: {ebs.csi.aws.com/deletion-hold: 7d}}`), exitFound, "does nothing on a claim"},
		"its value":             {with("Node a", `metadata: {annotations: {ebs.csi.aws.com/failover: never}}`), exitFound, `cannot be "never"`},
		"good ones":             {with(claim, `metadata: {annotations: {ebs.csi.aws.com/Failover: "Off", ebs.csi.aws.com/auto-grow-history: x, csi.example.com/failover: x}}`), exitOK, "No annotation"},
		"an auto-grow value":    {with("StorageClass gp3", `metadata: {annotations: {ebs.csi.aws.com/auto-grow-limit: "500"}}`), exitFound, `cannot be "500" (use a size`},
		"one that is near none": {with(claim, `metadata: {annotations: {ebs.csi.aws.com/tagSpecification_1: a=b}}`), exitOK, "The annotation ebs.csi.aws.com/tagSpecification_1 is not known"},
		"the plugin's own": {func(env *testEnv) {
			env.put(claim, "metadata: {annotations: {ebs.csi.aws.com/restoring: x}}")
			env.put(pv, "metadata: {annotations: {ebs.csi.aws.com/undelete: x}}")
		}, exitOK, "No annotation"},
		"no group class":     {func(*testEnv) {}, exitOK, "No VolumeGroupSnapshotClass names ebs.csi.aws.com"},
		"a group without it": {with(group, "spec: {volumeGroupSnapshotClassName: gone}"), exitFound, "have not been taken: shop/both"},
		"another driver's group": {func(env *testEnv) {
			env.put("VolumeGroupSnapshotClass theirs", "driver: other.io")
			env.put(group, "spec: {volumeGroupSnapshotClassName: theirs}")
		}, exitOK, "!have not been taken"},
		"no group CRD": {func(env *testEnv) { env.apiErrors["groupsnapshot"] = http.StatusNotFound }, exitOK, "group snapshot CRDs are not installed"},
		"the group gate": {with(controller, `spec: {containers: [{name: ebs-plugin, command: [cleat-x]}, {name: csi-snapshotter, args: ["--feature-gates=CSIVolumeGroupSnapshot=false"]}]}`),
			exitOK, "gate CSIVolumeGroupSnapshot is off"},
		"late group CRDs": {func(env *testEnv) {
			env.put("VolumeGroupSnapshotClass g", "driver: ebs.csi.aws.com")
			env.put("CustomResourceDefinition volumegroupsnapshots.groupsnapshot.storage.k8s.io", "")
			env.put(controller, "status: {containerStatuses: [{name: csi-snapshotter, state: {running: {startedAt: @ago(2h)}}}]}")
		}, exitFound, "started before their CRDs"},

		"a typo":                 {class("tpye: gp3"), exitFound, `did you mean "type"`},
		"io2 with no IOPS":       {class("type: io2"), exitFound, "needs iops or iopsPerGB"},
		"too much throughput":    {class(`throughput: "5000"`), exitFound, "throughput 5000 is not possible"},
		"fine if large":          {class(`iopsPerGB: "1", throughput: "2000"`), exitOK, "1 class are valid"},
		"a small type":           {class("type: standard"), exitOK, "1 class are valid"},
		"a class's reserved tag": {class(`tagSpecification_1: "aws:x=y"`), exitFound, "is reserved"},
		"a tag key's case":       {class(`tagspecification_1: "a=b"`), exitOK, "which Cleat accepts and aws-ebs-csi-driver refuses"},
		"a class that is gone": {func(env *testEnv) {
			env.put(claim, "metadata: {annotations: {volume.kubernetes.io/storage-provisioner: ebs.csi.aws.com}}, spec: {storageClassName: old}")
		}, exitOK, "their StorageClass is gone: shop/data."},
		"upgraded since": {func(env *testEnv) { env.vars["$VERSION"] = "v1.35.0" }, exitOK, "nodeAllocatableUpdatePeriodSeconds"},
		"beta attributes": {func(env *testEnv) {
			env.apiErrors["volumeattributesclasses"] = http.StatusNotFound
			env.put(claim, "metadata: {annotations: {volume.kubernetes.io/storage-provisioner: ebs.csi.aws.com}}, spec: {volumeAttributesClassName: fast}")
		}, exitFound, "These claims name one: shop/data."},
		"NTFS":            {class("csi.storage.k8s.io/fstype: ntfs"), exitFound, `"ntfs" is not supported`},
		"a Secret's name": {class("csi.storage.k8s.io/node-stage-secret-name: s"), exitOK, "read the valid classes alike"},
		"True":            {class(`encrypted: "True"`), exitOK, "Cleat reads as true and aws-ebs-csi-driver as false"},
		"True, unread":    {class(`blockExpress: "True"`), exitOK, "read the valid classes alike"},
		"yes":             {class(`encrypted: "yes"`), exitFound, `use "true" or "false"`},
		"a spaced tag":    {class(`tagSpecification_1: "team = db"`), exitOK, "with spaces that Cleat drops"},
		"trimOnAttach":    {with("VolumeAttributesClass v", `driverName: ebs.csi.aws.com, parameters: {trimOnAttach: enabled, type: io2a, iops: "400"}`), exitOK, "read the valid classes alike"},
		"a key's case": {func(env *testEnv) {
			env.put("VolumeAttributesClass v", `driverName: ebs.csi.aws.com, parameters: {IOPS: "4000"}`)
		},
			exitOK, `the key "IOPS", which Cleat accepts`},
		"a snapshot class": {func(env *testEnv) {
			env.put("VolumeSnapshotClass s", "driver: ebs.csi.aws.com, parameters: {lockMode: governance}")
		},
			exitFound, "VolumeSnapshotClass s: a lock needs"},
		"a template": {func(env *testEnv) {
			env.put("VolumeSnapshotClass s", `driver: ebs.csi.aws.com, parameters: {tagSpecification_1: 'a={{ .VolumeSnapshotName | field "-" 2 }}'}`)
		}, exitOK, "2 classes are valid"},
		"an ext2 volume": {func(env *testEnv) { env.put(pv, "spec: {csi: {fsType: ext2}}") }, exitFound, "will not mount these PersistentVolumes"},
		"Windows":        {nodeKind("kubernetes.io/os: windows"), exitFound, "does not support Windows"},
		"HyperPod":       {nodeKind("sagemaker.amazonaws.com/compute-type: hyperpod"), exitFound, "does not support SageMaker HyperPod"},
		"a refused flag": {func(env *testEnv) {
			env.put("Pod kube-system/node-b", driverPod("ebs-csi-node", "b", "--windows-host-process"))
		}, exitFound, "refuses the flag"},
		"a reserved tag": {func(env *testEnv) { env.put(controller, driverPod("ebs-csi-controller", "a", "--extra-tags=aws:x=y")) }, exitFound, "is reserved"},
		"the modifier": {func(env *testEnv) {
			env.put(controller, `spec: {containers: [{name: ebs-plugin, image: "ebs:v1.64.0"}, {name: volumemodifier}]}`)
		},
			exitFound, "sidecar volumemodifier"},
		"its annotations": {func(env *testEnv) { env.put(claim, `metadata: {annotations: {ebs.csi.aws.com/iops: "5000"}}`) }, exitOK, "on these claims: shop/data."},
	} {
		t.Run(name, func(t *testing.T) {
			env := newTestEnv(t)
			c.arrange(env)
			env.run("doctor", "--aws=off").want(c.code, c.want)
		})
	}
}

func TestDoctorsIDsNeverChange(t *testing.T) {
	env := newTestEnv(t)
	var report doctor.Report
	env.must(json.Unmarshal([]byte(env.run("doctor", "--aws=off", "-o", "json").want(exitOK).out), &report))
	var ids []string
	for _, check := range report.Checks {
		ids = append(ids, string(check.ID))
	}
	const want = "kubernetes-version controller-pods node-plugin-pods node-registration class-parameters snapshot-crds group-snapshots group-class iam-actions read-lag annotations takeover"
	if got := strings.Join(ids, " "); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOnlyNodesThatCleatServesAreSampled(t *testing.T) {
	env := newTestEnv(t)
	for i := range 25 {
		env.put(fmt.Sprint("Node 0-auto-", i), fmt.Sprintf(`metadata: {labels: {eks.amazonaws.com/compute-type: auto}}, spec: {providerID: "aws:///us-east-1a/i-%017x"}`, i))
	}
	env.run("doctor", "--aws=on").want(exitOK, "actions are allowed", "!another account")
}

func TestDoctorKnowsTheChartsOldestKubernetes(t *testing.T) {
	env := newTestEnv(t)
	chart, err := os.ReadFile("../../../deploy/chart/Chart.yaml")
	env.must(err)
	env.vars["$VERSION"] = "v1.20.0"
	env.run("doctor", "--aws=off").want(exitFound, "older than "+regexp.MustCompile(`kubeVersion: \D*(\d+\.\d+)`).FindStringSubmatch(string(chart))[1]+",")
}

func (env *testEnv) enforceShippedPolicy(without ...string) {
	document, err := os.ReadFile("../../../deploy/iam/policy.json")
	env.must(err)
	text := string(document)
	for _, action := range without {
		text = strings.ReplaceAll(text, `"`+action+`"`, `"ec2:Nothing"`)
	}
	policy, err := ec2sim.ParsePolicy([]byte(text))
	env.must(err)
	env.ec2.Update(func(s *ec2sim.Settings) { s.Policy = policy })
}

func TestDoctorTriesEveryActionOfThePolicyAndChangesNothing(t *testing.T) {
	env := newTestEnv(t)
	env.enforceShippedPolicy()
	env.run("doctor").want(exitOK, "as arn:aws:sts::111122223333:assumed-role/ebs-csi/dummy", "only if it has the same policy", "for lack of a snapshot: ec2:CreateVolume from a snapshot, ec2:DeleteSnapshot")

	env.vars["$SNAP"] = env.ec2.AddSnapshot(ec2sim.Snapshot{GiB: 1, Tags: clusterTags("prod", "s")}).ID
	env.put("VolumeSnapshotContent s", "spec: {driver: ebs.csi.aws.com}, status: {snapshotHandle: $SNAP}")
	document, err := os.ReadFile("../../../deploy/iam/policy.json")
	env.must(err)
	actions := regexp.MustCompile(`ec2:[A-Z]\w+`).FindAllString(strings.ReplaceAll(string(document), "ec2:CreateAction", ""), -1)
	env.run("doctor", "-o", "wide").want(exitOK, actions...).want(exitOK, "ec2:CreateVolume from a snapshot", "!Not allowed", "!Not tried", "!skipped")
	for _, call := range env.ec2.Calls() {
		if call.Applied {
			t.Errorf("%s changed something", call.Action)
		}
	}
}

func TestDoctorNamesWhatIsDeniedAndToWhom(t *testing.T) {
	env := newTestEnv(t)
	env.enforceShippedPolicy("ec2:DetachVolume", "ec2:DescribeInstances", "ec2:CopyVolumes")
	env.run("doctor").want(exitOK, "Not allowed: ec2:DescribeInstances", "!✗")
	env.run("doctor", "--aws=on").want(exitFound, "✗ Not allowed: ec2:DescribeInstances, ec2:DetachVolume.", "ec2:CopyVolumes (for clones)")
	env.put("ServiceAccount kube-system/sa", `metadata: {annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/path/ebs-csi"}}`)
	env.run("doctor").want(exitFound, "which is the controller's role")
	env.put("ServiceAccount kube-system/sa", `metadata: {annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/ebs"}}`)
	env.run("doctor").want(exitOK, "The controller has another role", "Not allowed: ec2:DescribeInstances")
}

func TestAFeaturesActionIsNeededOnceTheClusterUsesIt(t *testing.T) {
	for action, use := range map[string]func(*testEnv){
		"ec2:CreateSnapshots": with("VolumeGroupSnapshotClass g", "driver: ebs.csi.aws.com"),
		"ec2:FailoverVolumes": func(env *testEnv) { env.multiAZ(ec2sim.InSync) },
	} {
		t.Run(action, func(t *testing.T) {
			env := newTestEnv(t)
			env.enforceShippedPolicy(action)
			env.run("doctor", "--aws=on").want(exitOK, action+" (for ")
			use(env)
			env.run("doctor", "--aws=on").want(exitFound, "✗ Not allowed: "+action+".")
		})
	}
}

func TestDoctorSendsNoMutationToAnEndpointThatIgnoresDryRun(t *testing.T) {
	env := newTestEnv(t)
	ignoresDryRun := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(strings.ReplaceAll(string(body), "DryRun=true", "DryRun=false")))
		env.ec2.ServeHTTP(rw, r)
	}))
	defer ignoresDryRun.Close()
	t.Setenv("AWS_ENDPOINT_URL", ignoresDryRun.URL)
	env.run("doctor", "--aws=on").want(exitFailed, "marked as a dry run")
	for _, call := range env.ec2.Calls() {
		if !strings.HasPrefix(call.Action, "Describe") && call.Action != "GetCallerIdentity" {
			t.Errorf("%s was sent", call.Action)
		}
	}
}
