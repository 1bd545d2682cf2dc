package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/cleat/cleat/internal/kubectl/explain"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// explainable is a kind that `explain` takes.
type explainable struct {
	resource schema.GroupVersionResource
	// aliases are its names beside the plural and the singular. The first is the one that is suggested.
	aliases []string
	explain func(explain.Explainer, context.Context, string) (explain.Report, error)
}

var explainables = []explainable{
	{schema.GroupVersionResource{Version: "v1", Resource: "pods"}, []string{"pod", "po"}, explain.Explainer.Pod},
	{schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumeclaims"}, []string{"pvc", "pvcs", "claim"}, explain.Explainer.Claim},
	{schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumes"}, []string{"pv"}, explain.Explainer.Volume},
	{schema.GroupVersionResource{Group: "apps", Version: "v1", Resource: "statefulsets"}, []string{"sts"}, explain.Explainer.StatefulSet},
	{kubeapi.SnapshotAPI.WithResource("volumesnapshots"), []string{"volumesnapshot", "vs"}, explain.Explainer.Snapshot},
	{schema.GroupVersionResource{Group: "groupsnapshot.storage.k8s.io", Resource: "volumegroupsnapshots"}, []string{"volumegroupsnapshot", "vgs"}, explain.Explainer.GroupSnapshot},
}

const explainForms = "pod/NAME, pvc/NAME, pv/NAME, sts/NAME, volumesnapshot/NAME or volumegroupsnapshot/NAME"

// findExplainable takes the names that kubectl has for a kind, also with its group or its version and group.
func findExplainable(word string) (explainable, bool) {
	withVersion, plain := schema.ParseResourceArg(cleanName(word))
	for _, kind := range explainables {
		plural := kind.resource.Resource
		named := plain.Resource == plural || plain.Resource+"s" == plural || slices.Contains(kind.aliases, plain.Resource)
		if named && (plain.Group == "" || plain.Group == kind.resource.Group || (withVersion != nil && withVersion.Group == kind.resource.Group)) {
			return kind, true
		}
	}
	return explainable{}, false
}

// parseKind is for the commands that take a pod or a claim.
func parseKind(word string) (isPod, ok bool) {
	kind, _ := findExplainable(word)
	isPod = kind.resource.Resource == "pods"
	return isPod, isPod || kind.resource.Resource == "persistentvolumeclaims"
}

func parseExplainArgs(args []string) (kind explainable, name string, err error) {
	words := strings.Split(strings.Join(args, "/"), "/")
	if len(words) != 2 {
		return kind, "", errors.New("name one object, as " + explainForms + "; a namespace goes after -n")
	}
	kind, ok := findExplainable(words[0])
	switch name = cleanName(words[1]); {
	case !ok:
		return kind, "", fmt.Errorf("%.40q is not a kind that can be explained: use %s", words[0], explainForms)
	case len(validation.IsDNS1123Subdomain(name)) > 0:
		return kind, "", fmt.Errorf("%.80q cannot be the name of an object", words[1])
	}
	return kind, name, nil
}

func (a *app) explainCommand() *cobra.Command {
	var kind explainable
	var name string
	command := &cobra.Command{
		Use:   "explain (pod | pvc | pv | sts | volumesnapshot | volumegroupsnapshot)/NAME",
		Short: "Show what a volume or a snapshot waits for, or what is wrong with it, and what to do",
		Example: `  kubectl cleat explain pod/db-0
  kubectl cleat explain sts/db
  kubectl cleat explain pvc/data-db-0 -n shop -o json`,
		Args: func(_ *cobra.Command, args []string) (err error) {
			kind, name, err = parseExplainArgs(args)
			return err
		},
		ValidArgsFunction: a.completeTargets,
		RunE:              a.run(func(ctx context.Context) error { return a.explain(ctx, kind, name) }),
	}
	a.addFormat(command)
	return command
}

func (a *app) explain(ctx context.Context, kind explainable, name string) error {
	cluster, namespace, err := a.connect()
	if err != nil {
		return err
	}
	explainer := explain.Explainer{Cluster: cluster, AWS: a.aws, Namespace: namespace, Flags: a.clusterFlags()}
	report, err := terminal.WithProgress(ctx, a.err, func(ctx context.Context) (explain.Report, error) { return kind.explain(explainer, ctx, name) })
	if err != nil {
		return err
	}
	a.show(report, report.Notes, func(wide bool) { report.Print(a.out, wide) })
	a.exit = map[explain.State]int{explain.Blocked: exitFound, explain.Working: exitUnderWay}[report.State]
	return nil
}
