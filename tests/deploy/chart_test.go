// Package deploy tests the Helm chart, and that the plain manifests are in step with it.
package deploy

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/cleat/cleat/internal/testutil/testenv"
)

const deployDir = "../../deploy"

func helm(t *testing.T) string {
	t.Helper()
	dir, err := exec.Command("../../scripts/helm.sh").Output()
	if err != nil {
		testenv.Missing(t, "needs Helm, which scripts/helm.sh could not install: "+err.Error())
	}
	return filepath.Join(strings.TrimSpace(string(dir)), "helm")
}

// rendered holds the chart's objects by "Kind/name".
type rendered map[string][]byte

func tryRender(t *testing.T, release, values string, flags ...string) (rendered, error) {
	t.Helper()
	cmd := exec.Command(helm(t), append([]string{"template", release, deployDir + "/chart", "--namespace=storage", "--values=-"}, flags...)...)
	var stderr strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(values), &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, errors.New(stderr.String())
	}
	return split(t, out), nil
}

func split(t *testing.T, out []byte) rendered {
	t.Helper()
	objects := rendered{}
	for document := range bytes.SplitSeq(out, []byte("\n---\n")) {
		var object metav1.PartialObjectMetadata
		if err := yaml.Unmarshal(document, &object); err != nil {
			t.Fatalf("%v in\n%s", err, document)
		}
		key := object.Kind + "/" + object.Name
		if objects[key] != nil {
			t.Errorf("%s is there twice", key)
		}
		objects[key] = document
	}
	return objects
}

func render(t *testing.T, release, values string, flags ...string) rendered {
	t.Helper()
	objects, err := tryRender(t, release, values, flags...)
	if err != nil {
		t.Fatal(err)
	}
	return objects
}

func decode[T any](t *testing.T, objects rendered, key string) (object T) {
	t.Helper()
	if objects[key] == nil {
		t.Fatalf("the chart renders no %s", key)
	}
	if err := yaml.UnmarshalStrict(objects[key], &object); err != nil {
		t.Fatalf("%s: %v", key, err)
	}
	return object
}

func workloads(t *testing.T, objects rendered) (controller appsv1.DeploymentSpec, node appsv1.DaemonSetSpec) {
	t.Helper()
	return decode[appsv1.Deployment](t, objects, "Deployment/ebs-csi-controller").Spec, decode[appsv1.DaemonSet](t, objects, "DaemonSet/ebs-csi-node").Spec
}

func wantArgs(t *testing.T, container corev1.Container, args ...string) {
	t.Helper()
	for _, arg := range args {
		if !slices.Contains(container.Args, arg) {
			t.Errorf("%s lacks %s in %q", container.Name, arg, container.Args)
		}
	}
}

func wantEqual[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestManifestsAreInStepWithTheChart(t *testing.T) {
	helm(t)
	fresh := t.TempDir()
	if err := os.CopyFS(fresh, os.DirFS(deployDir)); err != nil {
		t.Fatal(err)
	}
	if out, err := exec.Command("../../scripts/manifests.sh", fresh).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	err := fs.WalkDir(os.DirFS(fresh), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		want, wantErr := os.ReadFile(filepath.Join(fresh, name))
		got, gotErr := os.ReadFile(filepath.Join(deployDir, name))
		if !bytes.Equal(got, want) {
			t.Errorf("deploy/%s is out of date: run `make manifests`", name)
		}
		return errors.Join(wantErr, gotErr)
	})
	if err != nil {
		t.Fatal(err)
	}
}

// Selectors cannot change, so these must stay those of aws-ebs-csi-driver.
func TestSelectorsAllowATakeover(t *testing.T) {
	for release, instance := range map[string]string{"kustomize": "", "ebs": "ebs"} {
		controller, node := workloads(t, render(t, release, "customLabels: {app.kubernetes.io/name: mine, team: storage}"))
		for app, workload := range map[string]struct {
			selector *metav1.LabelSelector
			labels   map[string]string
		}{"ebs-csi-controller": {controller.Selector, controller.Template.Labels}, "ebs-csi-node": {node.Selector, node.Template.Labels}} {
			want := map[string]string{"app": app, "app.kubernetes.io/name": "aws-ebs-csi-driver"}
			if instance != "" {
				want["app.kubernetes.io/instance"] = instance
			}
			wantEqual(t, "the selector of "+app, workload.selector.MatchLabels, want)
			want["app.kubernetes.io/part-of"], want["team"] = "cleat", "storage"
			if instance != "" {
				want["app.kubernetes.io/component"] = "csi-driver"
			}
			wantEqual(t, "the pods' labels of "+app, workload.labels, want)
		}
	}
}

func TestValuesOfThePeerTakeEffect(t *testing.T) {
	values, err := os.ReadFile("testdata/peer-values.yaml")
	if err != nil {
		t.Fatal(err)
	}
	objects := render(t, "ebs", string(values), "--api-versions=snapshot.storage.k8s.io/v1", "--api-versions=monitoring.coreos.com/v1")
	controller, node := workloads(t, objects)

	pod := controller.Template.Spec
	wantArgs(t, pod.Containers[0], "--k8s-tag-cluster-id=prod", "--extra-tags=account=111122223333,owner=a: b #c", "--logging-format=json", "--warn-on-invalid-tag")
	wantArgs(t, pod.Containers[1], "--default-fstype=xfs", "--leader-election-lease-duration=30s", "--timeout=2m")
	wantEqual(t, "the last container", pod.Containers[len(pod.Containers)-1].Name, "csi-snapshotter")
	wantEqual(t, "the image", pod.Containers[0].Image, "example.com/cleat:v1")
	wantEqual(t, "the pull secrets", pod.ImagePullSecrets, []corev1.LocalObjectReference{{Name: "pull"}})
	wantEqual(t, "the node selector", pod.NodeSelector, map[string]string{"kubernetes.io/os": "linux", "pool": "system"})
	wantEqual(t, "the strategy", controller.Strategy, appsv1.DeploymentStrategy{Type: appsv1.RecreateDeploymentStrategyType})
	wantEqual(t, "the resizer's memory limit", pod.Containers[2].Resources.Limits.Memory().String(), "1Gi")
	for _, variable := range []corev1.EnvVar{{Name: "AWS_REGION", Value: "eu-west-1"}, {Name: "HTTPS_PROXY", Value: "http://proxy.example.com:3128"}, {Name: "OWN", Value: "1"}} {
		if !slices.Contains(pod.Containers[0].Env, variable) {
			t.Errorf("the controller lacks %s=%s", variable.Name, variable.Value)
		}
	}
	wantEqual(t, "the account's annotations", decode[corev1.ServiceAccount](t, objects, "ServiceAccount/ebs").Annotations,
		map[string]string{"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/ebs"})
	if !bytes.Contains(objects["ValidatingAdmissionPolicy/cleat-controller-pods"], []byte("'system:serviceaccount:storage:ebs'")) {
		t.Error("the policies do not follow the account's name and namespace")
	}

	pod = node.Template.Spec
	wantArgs(t, pod.Containers[0], "--reserved-volume-attachments=0", "--kubelet-registration-path=/data/kubelet/plugins/ebs.csi.aws.com/csi.sock")
	wantEqual(t, "the first toleration", pod.Tolerations[0].Key, "ebs.csi.aws.com/agent-not-ready")
	wantEqual(t, "seLinuxMount", decode[storagev1.CSIDriver](t, objects, "CSIDriver/ebs.csi.aws.com").Spec.SELinuxMount, new(true))
	class := decode[storagev1.StorageClass](t, objects, "StorageClass/io2")
	wantEqual(t, "the class's binding mode", class.VolumeBindingMode, new(storagev1.VolumeBindingImmediate))
	wantEqual(t, "the class's parameters", class.Parameters, map[string]string{"type": "io2", "tagSpecification_1": "name={{ .PVCName }}"})
	for _, key := range []string{"VolumeSnapshotClass/ebs", "StorageClass/ebs-csi-default-sc", "Service/ebs-csi-controller", "ServiceMonitor/ebs-csi-controller"} {
		if objects[key] == nil {
			t.Errorf("the chart renders no %s", key)
		}
	}
}

// Helm takes a blank value to remove the default, and aws-ebs-csi-driver's values.yaml has many.
func TestBlankValues(t *testing.T) {
	const part = `{logLevel: null, affinity: null, resources: null, updateStrategy: null, tolerations: null, env: null, otelTracing: null, podLabels: null,
		podAnnotations: null, nodeSelector: null, additionalArgs: null, priorityClassName: null, containerSecurityContext: null, `
	_, node := workloads(t, render(t, "ebs", `{nameOverride: null, image: null, customLabels: null, storageClasses: null, awsAccessSecret: null,
		sidecars: {resizer: {additionalArgs: null, securityContext: null}},
		controller: `+part+`topologySpreadConstraints: null}, node: `+part+`volumeAttachLimit: null, reservedVolumeAttachments: null}}`))
	_, usual := workloads(t, render(t, "ebs", ""))
	wantEqual(t, "the flags", node.Template.Spec.Containers[0].Args, usual.Template.Spec.Containers[0].Args)
	wantEqual(t, "the priority class", node.Template.Spec.PriorityClassName, usual.Template.Spec.PriorityClassName)
	wantEqual(t, "the selector", node.Selector, usual.Selector)
}

func TestModesAsPeopleTypeThem(t *testing.T) {
	controller, _ := workloads(t, render(t, "ebs", `controller: {driftRepair: off, resizeRepair: " Report"}`))
	wantArgs(t, controller.Template.Spec.Containers[0], "--drift-repair=off", "--resize-repair=report")
}

func TestTheNodeOnlyReportsWhatItMayNotWrite(t *testing.T) {
	for values, want := range map[string]string{
		`node: {}`:                  "act",
		`node: {resizeRepair: off}`: "off",
		`node: {serviceAccount: {disableMutation: true}}`:                    "report",
		`node: {resizeRepair: off, serviceAccount: {disableMutation: true}}`: "off",
	} {
		_, node := workloads(t, render(t, "ebs", values))
		wantArgs(t, node.Template.Spec.Containers[0], "--resize-repair="+want)
	}
}

func TestDurationsAsPeopleTypeThem(t *testing.T) {
	controller, node := workloads(t, render(t, "ebs", `{controller: {deletionHold: "1D 12h", lostZoneTimeout: 5m}, node: {trimInterval: 0}}`))
	wantArgs(t, controller.Template.Spec.Containers[0], "--deletion-hold=1d12h", "--lost-zone-timeout=5m")
	wantArgs(t, node.Template.Spec.Containers[0], "--trim-interval=0")
}

func TestStraySpacesAreDropped(t *testing.T) {
	controller, node := workloads(t, render(t, "ebs", `{controller: {k8sTagClusterId: " prod "}, node: {kubeletPath: "/data "}}`))
	wantArgs(t, controller.Template.Spec.Containers[0], "--k8s-tag-cluster-id=prod")
	wantArgs(t, node.Template.Spec.Containers[0], "--plugin-registration-path=/data/plugins_registry")
}

func TestASidecarCanSwitchOffPartOfItsSecurityContext(t *testing.T) {
	controller, _ := workloads(t, render(t, "ebs", "sidecars: {provisioner: {securityContext: {readOnlyRootFilesystem: false}}}"))
	for _, c := range controller.Template.Spec.Containers {
		wantEqual(t, c.Name+"'s readOnlyRootFilesystem", c.SecurityContext.ReadOnlyRootFilesystem, new(c.Name != "csi-provisioner"))
		wantEqual(t, c.Name+"'s allowPrivilegeEscalation", c.SecurityContext.AllowPrivilegeEscalation, new(false))
	}
}

func TestExternalAttacherReplacesTheBuiltInOne(t *testing.T) {
	controller, _ := workloads(t, render(t, "ebs", "sidecars: {attacher: {enabled: true}}"))
	containers := controller.Template.Spec.Containers
	wantArgs(t, containers[0], "--attacher=false")
	wantEqual(t, "the last container", containers[len(containers)-1].Name, "csi-attacher")
}

func TestBadValuesAreNamed(t *testing.T) {
	wantRefused(t, map[string][]string{
		"{fips: true, controler: {}}":                                               {"fips is not supported", "controler is not supported"},
		"node: {windowsHostProcess: true}":                                          {"node.windowsHostProcess is not supported: Cleat has no plugin for Windows"},
		"{k8sTagClusterId: prod}":                                                   {"did you mean controller.k8sTagClusterId?"},
		`node: {volumeAttachLimit: "0x1", trimInterval: 7d}`:                        {"node.volumeAttachLimit must be a whole number", "node.trimInterval must be 0 or a duration"},
		"controller: {deletionHold: 3M, lostZoneTimeout: 300}":                      {"controller.deletionHold must be 0 or a duration", "lostZoneTimeout must be 0 or a duration"},
		"controller: {lostZoneTimeout: 5m, failover: off, httpEndpoint: localhost}": {"needs controller.failover", "must be HOST:PORT"},
		"node: {additionalArgs: [--driver-name=a.b]}":                               {"use the value driverName"},
		"controller: {serviceaccount: {name: a}}":                                   {"controller.serviceaccount is not supported: did you mean serviceAccount?"},
		"controller: {volumeModificationFeature: {enabled: true}}":                  {"use a VolumeAttributesClass"},
		"controller: {otelTracing: {endpoint: a}}":                                  {"controller.otelTracing.endpoint is not supported"},
		`node: {selinux: "false"}`:                                                  {"node.selinux must be true or false"},
		"node: {volumeAttachLimit: many}":                                           {"node.volumeAttachLimit must be a whole number"},
		"node: {volumeAttachLimit: 9, reservedVolumeAttachments: 1}":                {"cannot be combined"},
		"node: {env: {A: b}}":                                                       {"node.env must be a list"},
		"controller: {extraVolumeTags: [a]}":                                        {"controller.extraVolumeTags must be a map"},
		`controller: {extraVolumeTags: {a: "b,c=d"}}`:                               {"controller.extraVolumeTags", "has a comma"},
		"controller: {driftRepair: true}":                                           {"controller.driftRepair is true: use off, report or act"},
		"image: {repository: example.com/aws-ebs-csi-driver}":                       {"image.repository names the image of aws-ebs-csi-driver"},
		"image: {tag: 1.10}":                                                        {"image.tag is text, but was read as 1.1: put it in quotes"},
		"controller: {k8sTagClusterId: 111122223333}":                               {"controller.k8sTagClusterId is text"},
		"controller: {extraVolumeTags: {a: 012, b: yes}}":                           {"extraVolumeTags.a is text, but was read as 10", "extraVolumeTags.b is text"},
		"storageClasses: [{parameters: {}}]":                                        {"needs a name"},
	})
}

// wantRefused takes values, and what the error must say of each.
func wantRefused(t *testing.T, cases map[string][]string) {
	t.Helper()
	for values, want := range cases {
		_, err := tryRender(t, "ebs", values)
		for _, text := range want {
			if err == nil || !strings.Contains(err.Error(), text) {
				t.Errorf("%s gave the error %v, want one with %q", values, err, text)
			}
		}
	}
}

// The snapshotter finds out for itself whether the cluster has the CRDs, unless its gate is set or it may not list them.
func TestGroupSnapshotsFollowTheirCRDs(t *testing.T) {
	objects := render(t, "ebs", "", "--api-versions=snapshot.storage.k8s.io/v1")
	if bytes.Contains(objects["Deployment/ebs-csi-controller"], []byte("CSIVolumeGroupSnapshot")) {
		t.Error("the snapshotter's gate is set")
	}
	rules := decode[rbacv1.ClusterRole](t, objects, "ClusterRole/ebs-external-snapshotter-role").Rules
	for _, resource := range []string{"volumegroupsnapshotclasses", "volumegroupsnapshotcontents"} {
		if !slices.ContainsFunc(rules, func(r rbacv1.PolicyRule) bool {
			return slices.Contains(r.Resources, resource) && slices.Contains(r.Verbs, "list")
		}) {
			t.Errorf("the snapshotter may not list %s", resource)
		}
	}
}

func TestValuesCannotTakeAwayWhatTheControllerNeeds(t *testing.T) {
	for mode, tolerates := range map[string]bool{"act": true, "report": true, `"off"`: false} {
		objects := render(t, "cleat", "controller: {tolerations: [], extraCreateMetadata: false, failover: "+mode+"}", "--set=sidecars.snapshotter.forceEnable=true")
		pod := decode[appsv1.Deployment](t, objects, "Deployment/ebs-csi-controller").Spec.Template.Spec
		wantEqual(t, "the toleration of failover's taint in the mode "+mode, slices.ContainsFunc(pod.Tolerations, func(toleration corev1.Toleration) bool {
			return toleration.Key == corev1.TaintNodeOutOfService && toleration.Effect == corev1.TaintEffectNoSchedule
		}), tolerates)
		snapshotter := slices.IndexFunc(pod.Containers, func(c corev1.Container) bool { return c.Name == "csi-snapshotter" })
		wantArgs(t, pod.Containers[snapshotter], "--extra-create-metadata=true")
	}
}
