package cli

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
)

// completionTimeout is as long as a shell may hang on a tab.
const completionTimeout = 3 * time.Second

func complete(command *cobra.Command, flag string, with cobra.CompletionFunc) {
	utilruntime.Must(command.RegisterFlagCompletionFunc(flag, with))
}

// namesOf completes the names of a kind. A failure only means fewer suggestions.
func namesOf[L runtime.Object](ctx context.Context, client kubeapi.Lister[L], prefix, typed string) (names []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(ctx, completionTimeout)
	defer cancel()
	_ = kubeapi.Each(ctx, "names", client, kubeapi.Everything, func(object kube.Object) {
		if name := prefix + object.GetName(); strings.HasPrefix(name, typed) {
			names = append(names, name)
		}
	})
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (a *app) completeTargets(command *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	kind, _, hasSlash := strings.Cut(typed, "/")
	prefix := kind + "/"
	switch {
	case len(args) == 0 && !hasSlash:
		var kinds []string
		for _, kind := range explainables {
			kinds = append(kinds, kind.aliases[0]+"/")
		}
		return startingWith(typed, kinds), cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
	case len(args) > 0:
		kind, prefix = strings.Join(args, "/"), ""
	}
	found, ok := findExplainable(kind)
	cluster, namespace, err := a.connect()
	if !ok || err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	ctx, cancel := context.WithTimeout(command.Context(), completionTimeout)
	defer cancel()
	resource := found.resource
	if resource.Version == "" {
		api, _, _ := cluster.GroupSnapshotAPI(ctx)
		resource.Version = api.Version
	}
	if resource.Resource == "persistentvolumes" {
		namespace = ""
	}
	return namesOf(ctx, cluster.Dynamic.Resource(resource).Namespace(namespace), prefix, typed)
}

func (a *app) completeNamespaces(command *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	cluster, _, err := a.connect()
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return namesOf(command.Context(), cluster.CoreV1().Namespaces(), "", typed)
}

func (a *app) completeContexts(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	config, _ := a.kube.ToRawKubeConfigLoader().RawConfig()
	return startingWith(typed, slices.Sorted(maps.Keys(config.Contexts))), cobra.ShellCompDirectiveNoFileComp
}

func startingWith(typed string, words []string) []string {
	return slices.DeleteFunc(words, func(word string) bool { return !strings.HasPrefix(word, typed) })
}
