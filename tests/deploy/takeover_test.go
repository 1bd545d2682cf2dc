package deploy

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

const snapshotAPI = "--api-versions=snapshot.storage.k8s.io/v1"

// notes returns what Helm prints after an install.
func notes(t *testing.T, values string) string {
	t.Helper()
	cmd := exec.Command(helm(t), "install", "ebs", deployDir+"/chart", "--dry-run=client", "--values=-")
	cmd.Stdin, cmd.Env = strings.NewReader(values), append(os.Environ(), "KUBECONFIG="+os.DevNull)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	_, text, _ := strings.Cut(string(out), "\nNOTES:")
	return text
}

func wantText(t *testing.T, what, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%s lacks %q:\n%s", what, part, text)
		}
	}
}

func TestValuesForWhatCleatLacksChangeNothing(t *testing.T) {
	const values = `
enabled: true
fullnameOverride: disks
enableVolumeResizing: true
fips: false
helmTester: {enabled: true, image: example.com/tester}
image: {repository: public.ecr.aws/ebs-csi-driver/aws-ebs-csi-driver, tag: v1.50.0}
controller: {volumeModificationFeature: {enabled: false}, socketDirVolume: {emptyDir: null}, podDisruptionBudget: {minAvailable: 0}}
node: {enableWindows: true, probeDirVolume: {emptyDir: {}}, priorityClassName: null}
sidecars:
  livenessProbe: {image: {tag: v2}}
  nodeDriverRegistrar: {healthPort: 1234}
  volumemodifier: {logLevel: 4}
  metadataLabeler: {enabled: true}
  resizer: {leaderElection: {enabled: false}, image: {repository: public.ecr.aws/eks-distro/kubernetes-csi/external-resizer, tag: v1.8.0-eks-1-27-3}}
`
	wantEqual(t, "the objects", render(t, "ebs", values), render(t, "ebs", ""))
	wantText(t, "the notes", notes(t, values), "image names the image of aws-ebs-csi-driver", "node.enableWindows has no effect",
		"sidecars.livenessProbe has no effect", "sidecars.resizer.leaderElection.enabled has no effect")
}

func TestWhatWouldChangeUnnoticedIsRefused(t *testing.T) {
	wantRefused(t, map[string][]string{
		"fips: true": {"not built with a validated FIPS 140 module", "GODEBUG=fips140=on"},
		"additionalDaemonSets: {a: {nodeselector: {}}}": {"additionalDaemonSets.a.nodeselector is not supported: did you mean nodeSelector?"},
		`{sidecars: {metadataLabeler: {enabled: true}}, node: {metadataSources: metadata-labeler}, storageClasses: [{name: a, reclaimpolicy: Retain}],
			controller: {podDisruptionBudget: {minAvailable: 1, maxUnavailable: 1}}}`: {
			"labels that nobody updates", "storageClasses[0].reclaimpolicy is no field of a class: did you mean reclaimPolicy?", "cannot be combined with minAvailable",
		},
	})
}

func TestAnUpgradeDoesNotStrandWindowsNodes(t *testing.T) {
	answers := map[string]string{
		"/version":      `{"gitVersion": "v1.34.0", "major": "1", "minor": "34"}`,
		"/api":          `{"versions": []}`,
		"/apis":         `{"groups": [{"name": "apps", "versions": [{"groupVersion": "apps/v1", "version": "v1"}]}]}`,
		"/apis/apps/v1": `{"groupVersion": "apps/v1", "resources": [{"name": "daemonsets", "kind": "DaemonSet", "namespaced": true, "verbs": ["get"]}]}`,
		"/apis/apps/v1/namespaces/storage/daemonsets/ebs-csi-node-windows": `{"apiVersion": "apps/v1", "kind": "DaemonSet", "status": {"desiredNumberScheduled": 3}}`,
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if answers[r.URL.Path] == "" {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write([]byte(answers[r.URL.Path]))
	}))
	defer server.Close()
	t.Setenv("KUBECACHEDIR", t.TempDir())
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	config := fmt.Sprintf("{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", server.URL)
	if err := os.WriteFile(kubeconfig, []byte("# YAML\n"+config), 0o600); err != nil {
		t.Fatal(err)
	}
	const stranded = "the upgrade would remove it from 3"
	for values, want := range map[string]bool{"": true, "node: {enableWindows: false}": false} {
		// Past the templates Helm fails anyway, since this server knows no other kind.
		_, err := tryRender(t, "ebs", values, "--is-upgrade", "--dry-run=server", "--kubeconfig="+kubeconfig)
		wantEqual(t, fmt.Sprintf("whether %q is refused: %v", values, err), strings.Contains(fmt.Sprint(err), stranded), want)
	}
}

func TestTemplatesInValues(t *testing.T) {
	const vault = `{{ with secret "db" }}{{ .Data.key }}{{ end }}`
	objects := render(t, "ebs", `
global: {cluster: prod}
controller:
  k8sTagClusterId: "{{ .Values.global.cluster }}"
  podAnnotations: {release: "{{ .Release.Name }}", vault: '`+vault+`', escaped: '{{ "{{" }} with secret "a" }}'}
  serviceAccount: {annotations: {role: "ebs-{{ .Values.global.cluster }}"}}
  additionalArgs: ['"--extra-tags=a=b: c"']
node: {podAnnotations: {plain: "{{ .Release.Name }}"}}`)
	controller, node := workloads(t, objects)
	wantArgs(t, controller.Template.Spec.Containers[0], "--k8s-tag-cluster-id=prod", "--extra-tags=a=b: c")
	got := controller.Template.Annotations
	wantEqual(t, "the annotations", []string{got["release"], got["vault"], got["escaped"], node.Template.Annotations["plain"]},
		[]string{"ebs", vault, `{{ with secret "a" }}`, "{{ .Release.Name }}"})
	wantEqual(t, "the account's annotation", decode[corev1.ServiceAccount](t, objects, "ServiceAccount/ebs-csi-controller-sa").Annotations["role"], "ebs-prod")
}

func TestTheControllersPodIsAsItsValuesSay(t *testing.T) {
	objects := render(t, "ebs", `
debugLogs: true
awsAccessSecret: {name: ""}
image: {containerRegistry: mirror.example/, tag: v1.40.0}
proxy: {http_proxy: "http://proxy.example:3128"}
sidecars: {provisioner: {image: {tag: v6.0.0-eksbuild.1}}, resizer: {env: [{name: NO_PROXY, value: mine}]}}
controller:
  env: [{name: POD_NAME, value: mine}]
  envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: keys}}]
  socketDirVolume: {emptyDir: {medium: Memory}}
  serviceAccount: {automountServiceAccountToken: false}
  podDisruptionBudget: {minAvailable: 50%, unhealthyPodEvictionPolicy: IfHealthyBudget}
  topologySpreadConstraints: [{topologyKey: zone, labelSelector: {matchLabels: {team: disks}}}]`, "--api-versions=storage.k8s.io/v1beta1/VolumeAttributesClass")
	controller, node := workloads(t, objects)
	pod := controller.Template.Spec
	plugin, provisioner := pod.Containers[0], pod.Containers[1]
	wantArgs(t, plugin, "--aws-sdk-debug-log")
	for _, c := range pod.Containers {
		wantArgs(t, c, "--v=7")
		wantEqual(t, c.Name+"'s envFrom", len(c.EnvFrom), 2)
		wantEqual(t, c.Name+"'s proxy", slices.Contains(c.Env, corev1.EnvVar{Name: "HTTPS_PROXY", Value: "http://proxy.example:3128"}), true)
	}
	wantEqual(t, "the resizer's variables after the two proxies", pod.Containers[2].Env[2:], []corev1.EnvVar{{Name: "NO_PROXY", Value: "mine"}})
	wantEqual(t, "the node plugin's envFrom", node.Template.Spec.Containers[0].EnvFrom, plugin.EnvFrom[:1])
	wantText(t, "the image", plugin.Image, "mirror.example/", "/cleat:v0.")
	wantEqual(t, "the provisioner's image", provisioner.Image, "mirror.example/public.ecr.aws/csi-components/csi-provisioner:v6.0.0-eksbuild.1")
	wantEqual(t, "the fallback to the beta API", slices.Contains(provisioner.Env, corev1.EnvVar{Name: "ENABLE_VAC_FALLBACK", Value: "true"}), true)
	for name, want := range map[string]int{"POD_NAME": 1, "AWS_ACCESS_KEY_ID": 0} {
		wantEqual(t, "how often the plugin has "+name, bytes.Count(objects["Deployment/ebs-csi-controller"], []byte("name: "+name+"\n"))+
			bytes.Count(objects["Deployment/ebs-csi-controller"], []byte("name: "+name+",")), want)
	}
	wantEqual(t, "the socket's medium", pod.Volumes[0].EmptyDir.Medium, corev1.StorageMediumMemory)
	wantEqual(t, "the token", pod.AutomountServiceAccountToken, new(true))
	wantEqual(t, "the pods that are spread", pod.TopologySpreadConstraints[0].LabelSelector.MatchLabels, map[string]string{"app": "ebs-csi-controller", "team": "disks"})
	wantEqual(t, "the budget", decode[policyv1.PodDisruptionBudget](t, objects, "PodDisruptionBudget/ebs-csi-controller").Spec, policyv1.PodDisruptionBudgetSpec{
		MinAvailable: new(intstr.FromString("50%")), Selector: controller.Selector, UnhealthyPodEvictionPolicy: new(policyv1.IfHealthyBudget),
	})
}

func TestNodePluginsOfTheirOwn(t *testing.T) {
	objects := render(t, "ebs", `
nodeComponentOnly: true
defaultStorageClass: {enabled: true}
node:
  namespaceOverride: nodes
  tolerateAllTaints: false
  serviceAccount: {disableMutation: true}
  initContainers: [{name: clean, volumeMounts: [{name: plugin-dir, mountPath: /csi}]}]
additionalDaemonSets:
  large: {nodeSelector: {size: large}, volumeAttachLimit: 60}`)
	wantEqual(t, "the objects", slices.DeleteFunc(slices.Sorted(maps.Keys(objects)), func(key string) bool { return strings.Contains(key, "/cleat-node-") }), []string{
		"ClusterRole/ebs-csi-node-role", "ClusterRoleBinding/ebs-csi-node-getter-binding", "DaemonSet/ebs-csi-node", "DaemonSet/ebs-csi-node-large", "ServiceAccount/ebs-csi-node-sa",
	})
	large := decode[appsv1.DaemonSet](t, objects, "DaemonSet/ebs-csi-node-large")
	wantEqual(t, "the namespaces", []string{
		large.Namespace, decode[corev1.ServiceAccount](t, objects, "ServiceAccount/ebs-csi-node-sa").Namespace,
		decode[rbacv1.ClusterRoleBinding](t, objects, "ClusterRoleBinding/ebs-csi-node-getter-binding").Subjects[0].Namespace,
	}, []string{"nodes", "nodes", "nodes"})
	wantText(t, "the policy", string(objects["ValidatingAdmissionPolicy/cleat-node-nodes"]), "'system:serviceaccount:nodes:ebs-csi-node-sa'")
	wantEqual(t, "the selector", large.Spec.Selector.MatchLabels["app"], "ebs-csi-node-large")
	wantEqual(t, "the label by which Cleat finds the pods", large.Spec.Template.Labels["ebs.csi.aws.com/additional-to"], "ebs-csi-node")
	pod := large.Spec.Template.Spec
	wantArgs(t, pod.Containers[0], "--volume-attach-limit=60")
	wantEqual(t, "the taint watcher is off", slices.Contains(pod.Containers[0].Env, corev1.EnvVar{Name: "DISABLE_TAINT_WATCHER", Value: "true"}), true)
	wantEqual(t, "the last volume", pod.Volumes[len(pod.Volumes)-1].HostPath.Path, "/var/lib/kubelet/plugins/ebs.csi.aws.com")
	for _, key := range []string{"karpenter.sh/disrupted", "karpenter.sh/disruption", "ToBeDeletedByClusterAutoscaler"} {
		wantEqual(t, "the toleration of "+key, slices.Contains(pod.Tolerations, corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists}), true)
	}
	if bytes.Contains(objects["DaemonSet/ebs-csi-node"], []byte("large")) {
		t.Error("the values of one DaemonSet reach another")
	}
	if render(t, "ebs", "node: {enableLinux: false}")["DaemonSet/ebs-csi-node"] != nil {
		t.Error("the DaemonSet is there with enableLinux false")
	}
}

func TestEachContainersMetricsAreScraped(t *testing.T) {
	objects := render(t, "ebs", `controller: {enableMetrics: true, httpEndpoint: "0.0.0.0:9000", serviceMonitor: {relabelings: [{action: labeldrop}]}}`,
		snapshotAPI, "--api-versions=monitoring.coreos.com/v1/ServiceMonitor")
	controller, _ := workloads(t, objects)
	for i, want := range []struct {
		suffix, host string
		port         int32
	}{{"", "0.0.0.0", 9000}, {"-provisioner", "", 3302}, {"-resizer", "", 3304}, {"-snapshotter", "", 3306}} {
		wantArgs(t, controller.Template.Spec.Containers[i], fmt.Sprintf("--http-endpoint=%s:%d", want.host, want.port))
		name := "ebs-csi-controller" + want.suffix
		wantEqual(t, name+"'s port", decode[corev1.Service](t, objects, "Service/"+name).Spec.Ports[0].Port, want.port)
		wantText(t, name+"'s monitor", string(objects["ServiceMonitor/"+name]), "action: labeldrop")
	}
}

func TestClassEntries(t *testing.T) {
	const values = `
storageClasses: [{metadata: {name: fast, annotations: {team: disks}}}, {name: cleat-gp3, reclaimPolicy: Retain}]
volumeSnapshotClasses: [{name: nightly, deletionPolicy: Retain, encrypted: true}]`
	objects := render(t, "ebs", values)
	wantEqual(t, "the annotations", decode[storagev1.StorageClass](t, objects, "StorageClass/fast").Annotations, map[string]string{"team": "disks"})
	wantEqual(t, "the reclaim policy", decode[storagev1.StorageClass](t, objects, "StorageClass/cleat-gp3").ReclaimPolicy, new(corev1.PersistentVolumeReclaimRetain))
	if objects["VolumeSnapshotClass/nightly"] != nil {
		t.Error("a VolumeSnapshotClass is rendered for a cluster without its API")
	}
	if class := render(t, "ebs", values, snapshotAPI)["VolumeSnapshotClass/nightly"]; class == nil || bytes.Contains(class, []byte("encrypted")) {
		t.Errorf("want the VolumeSnapshotClass without the stray field: %s", class)
	}
	wantText(t, "the notes", notes(t, values), "volumeSnapshotClasses[0].encrypted is no field of a class", "volumeSnapshotClasses are left out")
}

// Both plugins write Nodes and the status of claims, and each one's policy would deny what the other needs.
func TestOneAccountForBothPlugins(t *testing.T) {
	objects := render(t, "ebs", "{controller: {serviceAccount: {name: ebs}}, node: {serviceAccount: {name: ebs}}}")
	got := map[string]string{}
	for _, policy := range all[admissionv1.ValidatingAdmissionPolicy](t, objects, "ValidatingAdmissionPolicy") {
		for _, condition := range policy.Spec.MatchConditions[1:] {
			wantText(t, policy.Name, condition.Expression, "pod.startsWith('ebs-csi-controller-')")
			got[policy.Name], _, _ = strings.Cut(condition.Expression, ".")
		}
	}
	wantEqual(t, "the policies that look at the pod", got, map[string]string{"cleat-controller-nodes": "request", "cleat-node-nodes": "!request", "cleat-node-claims": "!request"})
}
