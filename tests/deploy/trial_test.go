package deploy

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/cleat/cleat/internal/keys"
)

const trialValues = "driverName: " + keys.TrialDriverName + "\n"

// everything switches on each object that the chart can render.
const everything = `
controller: {enableMetrics: true, labelTags: act, autoGrow: act, serviceMonitor: {forceEnable: true}}
node: {enableMetrics: true, hostNetwork: true, tolerateAllTaints: false, serviceMonitor: {forceEnable: true}}
sidecars: {snapshotter: {forceEnable: true}, attacher: {enabled: true}}
defaultStorageClass: {enabled: true}
additionalDaemonSets: {large: {nodeSelector: {size: large}, volumeAttachLimit: 60}}
backupSchedules: [{name: db, namespace: db, target: sts/db, schedule: "@daily", keep: 7}]
`

func all[T any](t *testing.T, objects rendered, kinds ...string) (found []T) {
	t.Helper()
	for key := range objects {
		if kind, _, _ := strings.Cut(key, "/"); slices.Contains(kinds, kind) {
			found = append(found, decode[T](t, objects, key))
		}
	}
	return found
}

func podsOf(t *testing.T, objects rendered, driver keys.Driver) (controller, node corev1.PodTemplateSpec) {
	t.Helper()
	return decode[appsv1.Deployment](t, objects, "Deployment/"+driver.AppController()).Spec.Template,
		decode[appsv1.DaemonSet](t, objects, "DaemonSet/"+driver.AppNodePlugin()).Spec.Template
}

func parseDriver(t *testing.T, name string) keys.Driver {
	t.Helper()
	driver, err := keys.ParseDriver(name)
	if err != nil {
		t.Fatal(err)
	}
	return driver
}

// uses lists what an install must have to itself. As no object's name is shared, removing one install removes nothing of another.
func uses(t *testing.T, objects rendered, driver keys.Driver) (used []string) {
	t.Helper()
	for key := range objects {
		used = append(used, key)
	}
	for _, binding := range all[rbacv1.RoleBinding](t, objects, "RoleBinding", "ClusterRoleBinding") {
		used = append(used, binding.RoleRef.Kind+"/"+binding.RoleRef.Name, "ServiceAccount/"+binding.Subjects[0].Name)
	}
	for _, policy := range all[admissionv1.ValidatingAdmissionPolicy](t, objects, "ValidatingAdmissionPolicy") {
		used = append(used, policy.Spec.MatchConditions[0].Expression)
	}
	controller, node := podsOf(t, objects, driver)
	for _, pod := range []corev1.PodTemplateSpec{controller, node} {
		used = append(used, "ServiceAccount/"+pod.Spec.ServiceAccountName, "app="+pod.Labels["app"], "name="+pod.Labels["app.kubernetes.io/name"])
		for _, variable := range pod.Spec.Containers[0].Env {
			if from := variable.ValueFrom; from != nil && from.SecretKeyRef != nil {
				used = append(used, "Secret/"+from.SecretKeyRef.Name)
			}
		}
	}
	plugin := node.Spec.Containers[0]
	for _, port := range plugin.Ports {
		used = append(used, fmt.Sprint("host port ", port.ContainerPort))
	}
	for _, arg := range append(plugin.Args, plugin.Env[0].Value) {
		if strings.HasSuffix(arg, ".sock") || strings.Contains(arg, "-endpoint=") {
			used = append(used, arg)
		}
	}
	return append(used, node.Spec.Tolerations[0].Key)
}

func selectors(t *testing.T, objects rendered) (found []labels.Set) {
	t.Helper()
	for _, service := range all[corev1.Service](t, objects, "Service") {
		found = append(found, service.Spec.Selector)
	}
	for _, budget := range all[policyv1.PodDisruptionBudget](t, objects, "PodDisruptionBudget") {
		found = append(found, budget.Spec.Selector.MatchLabels)
	}
	for _, deployment := range all[appsv1.Deployment](t, objects, "Deployment") {
		found = append(found, deployment.Spec.Selector.MatchLabels, deployment.Spec.Template.Spec.TopologySpreadConstraints[0].LabelSelector.MatchLabels)
	}
	for _, set := range all[appsv1.DaemonSet](t, objects, "DaemonSet") {
		found = append(found, set.Spec.Selector.MatchLabels)
	}
	return found
}

// The full install has the names and selectors of aws-ebs-csi-driver, and more. Both are one release in one namespace here.
func TestATrialSharesNothingWithTheOtherDriver(t *testing.T) {
	trial := parseDriver(t, keys.TrialDriverName)
	installs := map[keys.Driver]rendered{{}: render(t, "ebs", everything), trial: render(t, "ebs", trialValues+everything)}
	others := uses(t, installs[keys.Driver{}], keys.Driver{})
	for _, used := range uses(t, installs[trial], trial) {
		if slices.Contains(others, used) {
			t.Errorf("both installs use %s", used)
		}
	}
	for driver, other := range map[keys.Driver]keys.Driver{{}: trial, trial: {}} {
		objects := installs[driver]
		controller, node := podsOf(t, installs[other], other)
		for _, selector := range selectors(t, objects) {
			if s := selector.AsSelector(); s.Matches(labels.Set(controller.Labels)) || s.Matches(labels.Set(node.Labels)) {
				t.Errorf("the selector %s of %s takes pods of %s", selector, driver, other)
			}
		}
		var policies []byte
		for key, object := range objects {
			if strings.HasPrefix(key, "ValidatingAdmissionPolicy/") {
				policies = append(policies, object...)
			}
		}
		for allowed, d := range map[bool]keys.Driver{true: driver, false: other} {
			for _, name := range append(d.Leases(), d.StartupTaint(), d.String()) {
				wantEqual(t, fmt.Sprintf("whether the policies of %s name %s", driver, name), bytes.Contains(policies, []byte("'"+name+"'")), allowed)
			}
		}
	}
}

func TestATrialCannotActOnTheCluster(t *testing.T) {
	objects := render(t, "ebs", trialValues+everything)
	controller, node := podsOf(t, objects, parseDriver(t, keys.TrialDriverName))
	name := "--driver-name=" + keys.TrialDriverName
	wantArgs(t, controller.Spec.Containers[0], name, "--failover=report", "--k8s-tag-cluster-id=cleat-trial")
	wantArgs(t, node.Spec.Containers[0], name)
	wantEqual(t, "the pre-stop hook", node.Spec.Containers[0].Lifecycle.PreStop.Exec.Command[1:], []string{"pre-stop-hook", name})
	wantEqual(t, "the priority classes", controller.Spec.PriorityClassName+node.Spec.PriorityClassName, "")
	if bytes.Contains(objects["DaemonSet/cleat-trial-node-large"], []byte("--volume-attach-limit")) {
		t.Error("a trial reports the whole node's attach limit")
	}
	for _, role := range all[rbacv1.ClusterRole](t, objects, "ClusterRole") {
		for _, rule := range role.Rules {
			may := func(verb, resource string) bool {
				return slices.Contains(rule.Verbs, verb) && slices.Contains(rule.Resources, resource)
			}
			if may("delete", "pods") || may("delete", "volumeattachments") || may("patch", "nodes") && role.Name != "cleat-trial-node-role" {
				t.Errorf("%s has a right that only failover needs: %v", role.Name, rule)
			}
		}
	}
	if bytes.Contains(objects["ValidatingAdmissionPolicy/cleat-trial-controller-volumes"], []byte("awsElasticBlockStore")) {
		t.Error("a trial may write in-tree volumes")
	}
	classes := all[storagev1.StorageClass](t, objects, "StorageClass")
	if len(classes) != 1 || classes[0].Name != "cleat-trial" || classes[0].Provisioner != keys.TrialDriverName || len(classes[0].Annotations) > 0 {
		t.Errorf("want the class cleat-trial alone, and not as the default: %v", classes)
	}
}

func TestATrialsNameAndClusterID(t *testing.T) {
	for id, want := range map[string]string{"prod": "prod-cleat-trial", "prod-cleat-trial": "prod-cleat-trial"} {
		objects := render(t, "ebs", `{driverName: " Try.Example.com", controller: {k8sTagClusterId: `+id+`}}`)
		controller, _ := podsOf(t, objects, parseDriver(t, "try.example.com"))
		wantArgs(t, controller.Spec.Containers[0], "--driver-name=try.example.com", "--k8s-tag-cluster-id="+want)
	}
}

func TestATrialRefusesWhatMayBeTheOtherDrivers(t *testing.T) {
	wantRefused(t, map[string][]string{
		"driverName: trial":             {"driverName must be a domain name"},
		"driverName: ebs-csi.aws.com":   {"the names of the other driver's"},
		"driverName: cleat.example.com": {"the names of the other driver's"},
		trialValues + `controller: {serviceAccount: {create: false, name: ebs}, additionalArgs: [--k8s-tag-cluster-id=prod]}
storageClasses: [{name: gp3}, {name: cleat-trial-io2, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}]
volumeSnapshotClasses: [{name: ebs}]`: {
			"controller.serviceAccount.name is ebs, which may be the other driver's: in a trial, start it with cleat-trial-",
			"cannot set --k8s-tag-cluster-id in a trial", "storageClasses[0].name is gp3", "volumeSnapshotClasses[0].name is ebs",
			"storageClasses[1].annotations would make a trial's class the default",
		},
	})
}
