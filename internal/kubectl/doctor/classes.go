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

// parameters holds the parameters of one class of any kind, and the driver's parser for them.
type parameters struct {
	object string
	values map[string]string
	// caseMatters is set where aws-ebs-csi-driver knows a key in one spelling only.
	caseMatters bool
	read        func(map[string]string) (parsed, error)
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
			all = append(all, parameters{object: "StorageClass " + class.Name, values: class.Parameters, read: readClass})
		}
	}
	for _, class := range ch.attributeClasses {
		all = append(all, parameters{object: "VolumeAttributesClass " + class.Name, values: class.Parameters, caseMatters: true,
			read: func(values map[string]string) (r parsed, err error) {
				r.mutation, err = volume.ParseMutation(values)
				return r, err
			}})
	}
	for _, class := range ch.snapshotClasses {
		all = append(all, parameters{object: "VolumeSnapshotClass " + class.Name, values: class.Parameters,
			read: func(values map[string]string) (r parsed, err error) {
				// Tag templates need a real snapshot's names, so their errors are ignored here.
				tagging.WarnOnInvalid = true
				r.snapshot, err = volume.ParseSnapshot(ctx, "snapshot", "", withoutSidecarKeys(values), tagging)
				return r, err
			}})
	}
	return all
}

func readClass(values map[string]string) (r parsed, err error) {
	if r.class, err = volume.ParseClass(withoutSidecarKeys(values), nil); err != nil {
		return r, err
	}
	filesystem, err := volume.ParseFilesystem(values[keys.ParameterFilesystem])
	if err != nil {
		return r, err
	}
	return r, r.class.Attributes.Check(filesystem)
}

// withoutSidecarKeys drops what the sidecars keep for themselves, such as the names of Secrets.
func withoutSidecarKeys(values map[string]string) map[string]string {
	values = maps.Clone(values)
	maps.DeleteFunc(values, func(key, _ string) bool { return strings.HasPrefix(key, keys.SidecarPrefix) })
	return values
}

// validate returns an error if the class would fail for every claim or snapshot.
func (ch *checker) validate(ctx context.Context, p parameters) error {
	r, err := p.read(p.values)
	if err != nil {
		return err
	}
	// A template's result depends on the claim, so only its key and its syntax can be checked.
	tagging, _ := ch.tagging()
	tagging.Extra = map[string]string{}
	for key, value := range p.values {
		if tag, template, _ := strings.Cut(value, "="); isTagSpecification(key) {
			tagging.Extra[strings.TrimSpace(tag)] = template
		}
	}
	if err := tagging.Check(); err != nil || r.class.Type == "" {
		return err
	}
	// The valid IOPS and throughput depend on the size, so more than one size is tried.
	for _, gib := range []int64{16384, 1024} {
		request := volume.Request{Class: r.class, Capacity: volume.Capacity{Required: gib * volume.GiB}}
		if _, err = request.Spec(ctx, volume.Tagging{WarnOnInvalid: true}); volume.KindOf(err) != volume.OutOfRange {
			break
		}
	}
	return err
}

func isTagSpecification(key string) bool {
	return strings.HasPrefix(strings.ToLower(strings.TrimSpace(key)), "tagspecification")
}

func (ch *checker) checkClasses(ctx context.Context) {
	all, valid := ch.allParameters(ctx), 0
	for _, p := range all {
		if err := ch.validate(ctx, p); err != nil {
			ch.record("class-parameters", Problem, "Cleat refuses %s: %s", p.object, volume.NoticeOf(err).Message).Next =
				"Parameters cannot be edited: delete the class and create it again. Existing volumes are not affected."
		} else {
			valid++
		}
	}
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
