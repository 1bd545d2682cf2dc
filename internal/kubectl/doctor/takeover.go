package doctor

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// checkTakeover looks for what Cleat treats differently from aws-ebs-csi-driver. That matters for a rollback too.
func (ch *checker) checkTakeover(ctx context.Context) {
	before := len(ch.report.Checks)
	for _, p := range ch.allParameters(ctx) {
		if p.kind != groupClass {
			ch.checkSpelling(p)
		}
	}
	ch.checkVolumes()
	ch.checkNodeKinds()
	ch.checkDriverFlags()
	ch.checkModifier()
	ch.checkBetaAttributes()
	if len(ch.report.Checks) == before {
		ch.record("takeover", OK, "Cleat and aws-ebs-csi-driver treat these nodes, volumes and flags alike, and read the valid classes alike.")
	}
}

// checkSpelling finds keys and values that the two drivers read differently. It compares the results of Cleat's
// parsers, so it needs no list of boolean keys.
func (ch *checker) checkSpelling(p parameters) {
	asCleat, err := p.read(p.values)
	if err != nil {
		return // reported with the classes
	}
	for _, key := range slices.Sorted(maps.Keys(p.values)) {
		value := p.values[key]
		tag, tagValue, isTag := strings.Cut(value, "=")
		switch {
		case key != strings.TrimSpace(key) || ((p.caseMatters || isTagSpecification(key)) && !awsDriverAccepts(key)):
			ch.record("class-spelling", Warning, "%s has the key %q, which Cleat accepts and aws-ebs-csi-driver refuses.", p.object, key).Next =
				"Cleat provisions the claims that wait for this class. To keep a rollback possible, spell the key as the reference does."
		case value != "true" && strings.EqualFold(strings.TrimSpace(value), "true"):
			asAWSDriver := maps.Clone(p.values)
			asAWSDriver[key] = "false"
			if read, err := p.read(asAWSDriver); err != nil || !reflect.DeepEqual(read, asCleat) {
				ch.record("class-spelling", Warning, "%s has %s: %q, which Cleat reads as true and aws-ebs-csi-driver as false.", p.object, key, value).Next =
					`Volumes from aws-ebs-csi-driver do not have that setting. Write "true" or "false", whichever you mean.`
			}
		case value != strings.TrimSpace(value) || (isTag && (tag != strings.TrimSpace(tag) || tagValue != strings.TrimSpace(tagValue))):
			ch.record("class-spelling", Warning, "%s has %s: %q, with spaces that Cleat drops and aws-ebs-csi-driver does not.", p.object, key, value).Next = "Remove the spaces."
		}
	}
}

// awsDriverAccepts reports whether aws-ebs-csi-driver accepts this spelling of a tag's or a VolumeAttributesClass's key.
// Its changelog names trimOnAttach, and not which letter cases it takes.
func awsDriverAccepts(key string) bool {
	return slices.Contains([]string{"type", "volumeType", "iops", "throughput", "iopspergb", "allowautoiopsincreaseonmodify"}, key) ||
		strings.HasPrefix(key, "tagSpecification") || strings.HasPrefix(key, "tagDeletion") || strings.EqualFold(key, "trimOnAttach")
}

func (ch *checker) checkVolumes() {
	refused := map[string][]string{}
	for _, pv := range ch.volumes {
		if err := mountError(pv); err != nil {
			refused[err.Error()] = append(refused[err.Error()], pv.Name)
		}
	}
	for _, why := range slices.Sorted(maps.Keys(refused)) {
		ch.recordObjects("volume-attributes", Problem, refused[why], "Cleat will not mount these PersistentVolumes ("+why+")", "Recreate each for the same EBS volume, with Retain set first, or keep aws-ebs-csi-driver.")
	}
}

func mountError(pv *corev1.PersistentVolume) error {
	var fsType string
	if csi := pv.Spec.CSI; csi == nil {
		fsType = pv.Spec.AWSElasticBlockStore.FSType
	} else if _, err := volume.ParseAttributes(csi.VolumeAttributes); err != nil {
		return err
	} else {
		fsType = csi.FSType
	}
	if mode := pv.Spec.VolumeMode; mode != nil && *mode == corev1.PersistentVolumeBlock {
		return nil
	}
	_, err := volume.ParseFilesystem(fsType)
	return err
}

func (ch *checker) checkNodeKinds() {
	for _, kind := range []struct {
		name string
		is   func(*corev1.Node) bool
	}{{"Windows", kubeapi.IsWindows}, {"SageMaker HyperPod", kubeapi.IsHyperPod}} {
		var inUse []string
		for _, node := range ch.nodes {
			if kind.is(node) && ch.registered(node) {
				inUse = append(inUse, node.Name)
			}
		}
		ch.recordObjects("unsupported-nodes", Problem, inUse, "Cleat does not support "+kind.name+", and the driver is registered on such nodes",
			"Keep aws-ebs-csi-driver while pods there need EBS volumes.")
	}
}

func (ch *checker) checkDriverFlags() {
	var windows []string
	for _, pod := range ch.nodePlugins {
		if value := pod.Flag("windows-host-process"); value != "" && !strings.EqualFold(value, "false") {
			windows = append(windows, pod.Name)
		}
	}
	ch.recordObjects("node-flags", Problem, windows, "Cleat refuses the flag --windows-host-process, which these pods have", "Leave it out of Cleat's install.")
	if _, err := ch.tagging(); err != nil {
		ch.record("extra-tags", Problem, "Cleat would not start with the controller's --extra-tags: %s", volume.NoticeOf(err).Message).Next = "Fix the tag, or add --warn-on-invalid-tag."
	}
	if slices.ContainsFunc(ch.nodePlugins, func(pod kubeapi.DriverPod) bool {
		return !pod.IsCleat() && strings.Contains(pod.Flag("metadata-sources"), "metadata-labeler")
	}) {
		ch.record("metadata-labeler", Warning, "The node plugins read labels that aws-ebs-csi-driver's metadata labeler writes. Cleat has no labeler.").Next =
			"Leave metadata-labeler out of --metadata-sources: Cleat counts a node's devices on the node."
	}
}

// checkModifier looks for volume-modifier-for-k8s, which changes volumes by annotations on their claims.
func (ch *checker) checkModifier() {
	const instead = "Move those settings to VolumeAttributesClasses. Changes that were already made stay."
	if slices.ContainsFunc(ch.controllers, func(pod kubeapi.DriverPod) bool { return pod.Container("volumemodifier") != nil }) {
		ch.record("volume-modifier", Problem, "The controller has the sidecar volumemodifier, which Cleat does not support.").Next = instead
	}
	var annotated []string
	for _, claim := range ch.claims {
		if slices.ContainsFunc([]string{"volumeType", "type", "iops", "throughput"}, func(key string) bool {
			return claim.Annotations[volume.DriverName+"/"+key] != ""
		}) {
			annotated = append(annotated, claim.Namespace+"/"+claim.Name)
		}
	}
	ch.recordObjects("modifier-annotations", Warning, annotated, "Cleat ignores the annotations that set a type, IOPS or throughput on these claims", instead)
}

// checkBetaAttributes is for Kubernetes 1.33, where only aws-ebs-csi-driver's own sidecars read the beta API.
func (ch *checker) checkBetaAttributes() {
	var naming []string
	for _, claim := range ch.claims {
		if ptr.Deref(claim.Spec.VolumeAttributesClassName, "") != "" && kube.ProvisionerOf(claim) == ch.driver.String() && !ch.attributesServed {
			naming = append(naming, claim.Namespace+"/"+claim.Name)
		}
	}
	ch.recordObjects("beta-attributes", Problem, naming, "This Kubernetes has VolumeAttributesClasses only in beta, which Cleat ignores, for new volumes too. These claims name one",
		"Upgrade to Kubernetes 1.34 first.")
}
