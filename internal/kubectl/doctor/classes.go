package doctor

import (
	"context"
	"maps"
	"slices"
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	storageClass    = "StorageClass"
	attributesClass = "VolumeAttributesClass"
	snapshotClass   = "VolumeSnapshotClass"
	groupClass      = "VolumeGroupSnapshotClass"
)

// corrections say how each kind of class is put right.
var corrections = map[string]string{
	storageClass:    "It cannot be edited: delete the class and create it again. Existing volumes are not affected.",
	attributesClass: "It cannot be edited, and deleting it hangs while a claim names it. Create a corrected class under a new name, and name that in the claims.",
	snapshotClass:   "Correct the class. Existing snapshots are not affected.",
	groupClass:      "Create a corrected class, and take new snapshots with it. Existing ones are not affected.",
}

// parameters holds the parameters of one class of any kind, and the driver's parser for them.
type parameters struct {
	kind, object string
	values       map[string]string
	// caseMatters is set where aws-ebs-csi-driver knows a key in one spelling only.
	caseMatters bool
	read        func(map[string]string) (parsed, error)
	// check is what the controller would say when a claim or a snapshot uses the class.
	check func(map[string]string, volume.Tagging) ([]volume.Notice, error)
}

// parsed is the result of parsing a class's parameters. One field is set.
type parsed struct {
	class    volume.Class
	mutation volume.Mutation
	snapshot volume.SnapshotSpec
}

// allParameters leaves out in-tree classes, because CSI migration rewrites their parameters before the driver sees them.
func (ch *checker) allParameters(ctx context.Context) (all []parameters) {
	tagging, _ := ch.tagging()
	for _, class := range ch.classes {
		if class.Provisioner == ch.driver.String() {
			all = append(all, parameters{kind: storageClass, object: storageClass + " " + class.Name, values: class.Parameters, read: readClass, check: volume.CheckStorageClass})
		}
	}
	for _, class := range ch.attributeClasses {
		all = append(all, parameters{kind: attributesClass, object: attributesClass + " " + class.Name, values: class.Parameters, caseMatters: true, check: volume.CheckAttributesClass,
			read: func(values map[string]string) (r parsed, err error) {
				r.mutation, err = volume.ParseMutation(values)
				return r, err
			}})
	}
	ofSnapshots := func(kind string, class kubeapi.SnapshotClass) parameters {
		return parameters{kind: kind, object: kind + " " + class.Name, values: class.Parameters,
			check: func(values map[string]string, tagging volume.Tagging) ([]volume.Notice, error) {
				return volume.CheckSnapshotClass(values, tagging, ch.api.Now())
			},
			read: func(values map[string]string) (r parsed, err error) {
				// Tag templates need a real snapshot's names, so their errors are ignored here.
				tagging.WarnOnInvalid = true
				r.snapshot, err = volume.ParseSnapshot(ctx, "snapshot", "", withoutSidecarKeys(values), tagging)
				return r, err
			}}
	}
	for _, class := range ch.snapshotClasses {
		all = append(all, ofSnapshots(snapshotClass, class))
	}
	for _, class := range ch.groupClasses {
		all = append(all, ofSnapshots(groupClass, class))
	}
	return all
}

func readClass(values map[string]string) (r parsed, err error) {
	r.class, err = volume.ParseClass(withoutSidecarKeys(values), nil)
	return r, err
}

// withoutSidecarKeys drops what the sidecars keep for themselves, such as the names of Secrets.
func withoutSidecarKeys(values map[string]string) map[string]string {
	values = maps.Clone(values)
	maps.DeleteFunc(values, func(key, _ string) bool { return strings.HasPrefix(key, keys.SidecarPrefix) })
	return values
}

func isTagSpecification(key string) bool {
	return strings.HasPrefix(strings.ToLower(strings.TrimSpace(key)), "tagspecification")
}

func (ch *checker) checkClasses(ctx context.Context) {
	tagging, _ := ch.tagging()
	valid := 0
	for _, p := range ch.allParameters(ctx) {
		notices, err := p.check(p.values, tagging)
		if err != nil {
			c := ch.record("class-parameters", Problem, "Cleat refuses %s: %s", p.object, volume.NoticeOf(err).Message)
			c.Next, c.Objects = corrections[p.kind], []string{p.object}
			continue
		}
		valid++
		for _, notice := range slices.Compact(notices) {
			ch.record("class-warnings", Warning, "%s: %s", p.object, notice.Message).Objects = []string{p.object}
		}
	}
	ch.checkZones()
	if valid > 0 {
		ch.record("class-parameters", OK, "The parameters of %s are valid.", terminal.Count(valid, "class"))
	}
	if len(ch.classes) == 0 {
		ch.record("class-exists", Warning, "No StorageClass names %s.", ch.driver).Next = "Create one, unless all your volumes are pre-provisioned."
	}

	var classless []string
	for _, claim := range ch.claims {
		named := func(class *storagev1.StorageClass) bool { return class.Name == kubeapi.ClassName(claim) }
		if kube.ProvisionerOf(claim) == ch.driver.String() && !slices.ContainsFunc(ch.classes, named) {
			classless = append(classless, claim.Namespace+"/"+claim.Name)
		}
	}
	ch.recordObjects("claim-class", Warning, classless, "These claims cannot grow, because their StorageClass is gone", "Create it again, with allowVolumeExpansion: true.")

	zones := map[string]bool{}
	for _, node := range ch.nodes {
		zones[kubeapi.NodeZone(node)] = true
	}
	var immediate []string
	for _, class := range ch.classes {
		if ptr.Deref(class.VolumeBindingMode, storagev1.VolumeBindingImmediate) == storagev1.VolumeBindingImmediate && len(class.AllowedTopologies) == 0 && len(zones) > 1 {
			immediate = append(immediate, class.Name)
		}
	}
	ch.recordObjects("binding-mode", Warning, immediate, "These StorageClasses pick a zone before any pod is scheduled", "Create them again with volumeBindingMode: WaitForFirstConsumer.")
}
