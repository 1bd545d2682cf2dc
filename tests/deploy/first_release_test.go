package deploy

import (
	"testing"

	storagev1 "k8s.io/api/storage/v1"
)

// An upgrade with --reuse-values gives the chart every value of the release before, and none of its own.
func TestEveryValueOfTheFirstRelease(t *testing.T) {
	controller, node := workloads(t, render(t, "ebs", "", "--values=testdata/first-release-values.yaml"))
	usualController, usualNode := workloads(t, render(t, "ebs", ""))
	wantEqual(t, "the controller's flags", controller.Template.Spec.Containers[0].Args, usualController.Template.Spec.Containers[0].Args)
	wantEqual(t, "the node plugin's flags", node.Template.Spec.Containers[0].Args, usualNode.Template.Spec.Containers[0].Args)
}

// aws-ebs-csi-driver's chart reads each of these otherwise, so the notes say what it means here.
func TestValuesKeepTheMeaningOfTheFirstRelease(t *testing.T) {
	const values = `
awsAccessSecret: null
storageClasses: [{name: outer, metadata: {name: inner, labels: {team: disks}}}]
node: {volumeAttachLimit: 0, priorityClassName: ""}
controller:
  podAnnotations: {field: "{{ .Data.key }}", consul: '{{ key "a/b" }}', vault: '{{- $db := secret "db" }}'}`
	objects := render(t, "ebs", values)
	controller, node := workloads(t, objects)
	wantArgs(t, node.Template.Spec.Containers[0], "--volume-attach-limit=0")
	wantEqual(t, "the priority class", node.Template.Spec.PriorityClassName, "")
	wantText(t, "the controller", string(objects["Deployment/ebs-csi-controller"]), `name: "aws-secret"`)
	wantEqual(t, "the class's label", decode[storagev1.StorageClass](t, objects, "StorageClass/outer").Labels["team"], "disks")
	got := controller.Template.Annotations
	wantEqual(t, "the annotations", []string{got["field"], got["consul"], got["vault"]}, []string{"{{ .Data.key }}", `{{ key "a/b" }}`, `{{- $db := secret "db" }}`})
	wantText(t, "the notes", notes(t, values), "awsAccessSecret is blank", "storageClasses[0].metadata.name has no effect",
		"node.volumeAttachLimit is 0", "node.priorityClassName is empty", "controller.podAnnotations.field does not look like")
}

func TestSwitchesOfTheFirstRelease(t *testing.T) {
	wantEqual(t, "the objects", render(t, "ebs", `{debugLogs: "", nodeComponentOnly: 0, additionalDaemonSets: [],
		controller: {httpEndpoint: false}, node: {namespaceOverride: false, enableLinux: "true"}}`), render(t, "ebs", ""))
}

func TestALeadingZeroIsNotOctal(t *testing.T) {
	controller, node := workloads(t, render(t, "ebs", `{controller: {replicaCount: "09"}, node: {volumeAttachLimit: "010"}}`))
	wantEqual(t, "the replicas", controller.Replicas, new(int32(9)))
	wantArgs(t, node.Template.Spec.Containers[0], "--volume-attach-limit=10")
}

// A cluster may be able to pull from that registry alone.
func TestARetiredRepositorysImageStaysIfItWorks(t *testing.T) {
	const repository, tag = "public.ecr.aws/eks-distro/kubernetes-csi/external-resizer", "v1.14.0-eks-1-34-1"
	controller, _ := workloads(t, render(t, "ebs", "sidecars: {resizer: {image: {repository: "+repository+", tag: "+tag+"}}}"))
	wantEqual(t, "the image", controller.Template.Spec.Containers[2].Image, repository+":"+tag)
}
