package doctor

import (
	"context"
	"regexp"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

const (
	groupsCheck = "group-snapshots"
	// groupStartsWithin is ample time for a group to be cut. Its members take longer to be ready.
	groupStartsWithin = 3 * time.Minute
)

var groupGateOff = regexp.MustCompile(`(?i)CSIVolumeGroupSnapshot=(false|f|0)\b`)

// checkGroups looks for the reasons why a VolumeGroupSnapshot hangs with no error. The IAM action is tried with the others.
func (ch *checker) checkGroups(ctx context.Context) {
	if !ch.runsCleat() || !ch.snapshotCRDs {
		return
	}
	if ch.groupAPI.Empty() {
		ch.record(groupsCheck, Warning, "The group snapshot CRDs are not installed, so a pod's volumes cannot be backed up at one moment.").Next =
			"If you want that, install the CRDs of groupsnapshot.storage.k8s.io from kubernetes-csi/external-snapshotter, then restart snapshot-controller and the controller."
		return
	}
	result := Warning
	if len(ch.groupClasses) > 0 {
		result = Problem
	}
	var gated, early []string
	installed := ch.groupCRDsInstalled(ctx)
	for _, pod := range ch.controllers {
		if sidecar := pod.Container("csi-snapshotter"); sidecar != nil && slices.ContainsFunc(sidecar.Args, groupGateOff.MatchString) {
			gated = append(gated, pod.Name)
		}
		for _, s := range pod.Status.ContainerStatuses {
			if s.Name == "csi-snapshotter" && s.State.Running != nil && s.State.Running.StartedAt.Time.Before(installed) {
				early = append(early, pod.Name)
			}
		}
	}
	ch.recordObjects(groupsCheck, result, gated, "csi-snapshotter ignores VolumeGroupSnapshots, because its gate CSIVolumeGroupSnapshot is off in", "Remove that argument, or apply the install again.")
	ch.recordObjects(groupsCheck, result, early, "csi-snapshotter ignores VolumeGroupSnapshots, because it started before their CRDs were installed, in", "Restart the controller's pods.")
	if len(gated)+len(early) == 0 {
		ch.record(groupsCheck, OK, "The group snapshot CRDs are installed, with %s for this driver.", terminal.Count(len(ch.groupClasses), groupClass))
	}
	if len(ch.groupClasses) == 0 {
		ch.record("group-class", Warning, "No %s names %s, so no group snapshot or backup can be taken.", groupClass, ch.driver).Next =
			"If you want those, create one, as examples/postgres.yaml does."
	}
	ch.checkHangingGroups(ctx)
}

// groupCRDsInstalled is when the CRDs were installed, or zero if the user may not read them.
func (ch *checker) groupCRDsInstalled(ctx context.Context) time.Time {
	crds := ch.api.Dynamic.Resource(schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"})
	crd, err := crds.Get(ctx, "volumegroupsnapshots."+ch.groupAPI.Group, metav1.GetOptions{})
	if err != nil {
		return time.Time{}
	}
	return crd.GetCreationTimestamp().Time
}

func (ch *checker) checkHangingGroups(ctx context.Context) {
	var hanging []string
	client := ch.api.Dynamic.Resource(ch.groupAPI.WithResource("volumegroupsnapshots"))
	err := kubeapi.Each(ctx, "VolumeGroupSnapshots", client, kubeapi.Everything, func(o *unstructured.Unstructured) {
		class := kubeapi.Text(o, "spec", "volumeGroupSnapshotClassName")
		named := func(c kubeapi.SnapshotClass) bool { return class == c.Name || class == "" }
		// A group whose class does not exist is nobody's, and hangs too.
		ours := slices.ContainsFunc(ch.groupClasses, named) || !slices.ContainsFunc(ch.all.groupClasses, named)
		ready, _, _ := unstructured.NestedBool(o.Object, "status", "readyToUse")
		if ours && !ready && kubeapi.Text(o, "status", "creationTime") == "" && ch.api.Now().Sub(o.GetCreationTimestamp().Time) > groupStartsWithin {
			hanging = append(hanging, o.GetNamespace()+"/"+o.GetName())
		}
	})
	if err != nil {
		ch.record("hanging-groups", Skipped, "No VolumeGroupSnapshot was checked: %s.", err)
	}
	ch.recordObjects("hanging-groups", Problem, hanging, "These VolumeGroupSnapshots have not been taken", "kubectl cleat explain volumegroupsnapshot/NAME says why.")
}
