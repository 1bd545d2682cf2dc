package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/growth"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
)

const (
	onClaim     = "claim"
	onVolume    = "PersistentVolume"
	onClass     = "StorageClass"
	onNode      = "node"
	onPod       = "pod"
	onNamespace = "namespace"

	annotationPrefix  = keys.DriverName + "/"
	unknownAnnotation = " is not known"
)

// annotation is one that people write: the kinds on which it counts, and the check of its value.
type annotation struct {
	kinds []string
	check func(value string) error
}

func checkMode(value string) error { return new(automation.Mode).Set(value) }

func checkHold(value string) error { _, err := hold.ParseDuration(value); return err }

func growthAnnotation(key string) annotation {
	return annotation{[]string{onClaim, onClass}, func(value string) error { _, err := growth.Parse(key, value); return err }}
}

var annotations = map[string]annotation{
	annotationPrefix + "auto-grow":     {[]string{onClaim, onClass}, checkMode},
	growth.Limit:                       growthAnnotation(growth.Limit),
	growth.Threshold:                   growthAnnotation(growth.Threshold),
	growth.InodeThreshold:              growthAnnotation(growth.InodeThreshold),
	growth.Step:                        growthAnnotation(growth.Step),
	growth.MaxStep:                     growthAnnotation(growth.MaxStep),
	annotationPrefix + "drift-repair":  {[]string{onClaim, onVolume}, checkMode},
	annotationPrefix + "failover":      {[]string{onNode, onPod, onClaim}, checkMode},
	annotationPrefix + "label-tags":    {[]string{onClaim, onNamespace}, checkMode},
	annotationPrefix + "resize-repair": {[]string{onClaim}, checkMode},
	hold.Annotation:                    {[]string{onVolume, onClass}, checkHold},
}

// writtenByPrograms are the names, after the prefix, that Cleat writes itself, and those of volume-modifier-for-k8s, which have a check of their own.
var writtenByPrograms = []string{
	"auto-grow-history", "resize-requested", "class-deletion-hold", "held-until", "restoring", "undelete", "volumetype", "type", "iops", "throughput",
}

// annotationFault says why an annotation does nothing, or returns "" if it works or is not meant for Cleat.
func annotationFault(kind, key, value string) string {
	lower := strings.ToLower(key)
	name, ours := strings.CutPrefix(lower, annotationPrefix)
	if known, ok := annotations[lower]; ok {
		if !slices.Contains(known.kinds, kind) {
			return fmt.Sprintf("The annotation %s does nothing on a %s, since it belongs on a %s", key, kind, strings.Join(known.kinds, " or a "))
		}
		if err := known.check(value); err != nil {
			return fmt.Sprintf("The annotation %s cannot be %.40q (%s)", key, value, err)
		}
		return ""
	}
	if ours && (slices.Contains(writtenByPrograms, name) || strings.HasSuffix(name, "-status")) {
		return ""
	}
	edits := 3
	switch _, bare := annotations[annotationPrefix+lower]; {
	case bare && strings.Contains(lower, "-"): // failover alone could be anyone's
		lower = annotationPrefix + lower
	case ours:
		edits = 5
	case !strings.Contains(lower, "csi") && !strings.Contains(lower, "ebs"):
		return "" // spares most keys the comparison
	}
	if nearest, ok := kubeapi.Nearest(lower, slices.Sorted(maps.Keys(annotations)), edits); ok {
		return fmt.Sprintf("The annotation %s is not known (did you mean %s?)", key, nearest)
	} else if ours {
		return "The annotation " + key + unknownAnnotation
	}
	return ""
}

// checkAnnotations looks at the whole cluster, since annotations do not follow the driver's name.
func (ch *checker) checkAnnotations(ctx context.Context) {
	const id = "annotations"
	faults := map[string][]string{}
	visit := func(kind string, object metav1.Object) {
		for key, value := range object.GetAnnotations() {
			if fault := annotationFault(kind, key, value); fault != "" {
				faults[fault] = append(faults[fault], kind+" "+strings.TrimPrefix(object.GetNamespace()+"/"+object.GetName(), "/"))
			}
		}
	}
	visitAll(onClaim, ch.claims, visit)
	visitAll(onVolume, ch.all.volumes, visit)
	visitAll(onClass, ch.all.classes, visit)
	visitAll(onNode, ch.nodes, visit)
	core := ch.api.CoreV1()
	for _, err := range []error{
		kubeapi.Each(ctx, "pods", core.Pods(""), kubeapi.Everything, func(o kube.Object) { visit(onPod, o) }),
		kubeapi.Each(ctx, "namespaces", core.Namespaces(), kubeapi.Everything, func(o kube.Object) { visit(onNamespace, o) }),
		kubeapi.Each(ctx, "StatefulSets", ch.api.AppsV1().StatefulSets(""), kubeapi.Everything, func(o kube.Object) { visit("StatefulSet", o) }),
	} {
		if apierrors.IsForbidden(err) {
			ch.record(id, Skipped, "Some annotations were not checked: %s.", err)
		} else if err != nil {
			ch.failure = err
		}
	}
	for _, fault := range slices.Sorted(maps.Keys(faults)) {
		result := Problem
		if strings.HasSuffix(fault, unknownAnnotation) {
			result = Warning // it may be another tool's, or a newer Cleat's
		}
		ch.recordObjects(id, result, faults[fault], fault+", on", "Correct it there, and in any template that it comes from.")
	}
	if len(faults) == 0 {
		ch.record(id, OK, "No annotation for Cleat is mistyped or misplaced.")
	}
}

func visitAll[T metav1.Object](kind string, objects []T, visit func(string, metav1.Object)) {
	for _, object := range objects {
		visit(kind, object)
	}
}
