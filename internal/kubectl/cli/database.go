package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

// databaseCommands are the jobs that change a user's claims and snapshots.
func (a *app) databaseCommands() []*cobra.Command {
	return []*cobra.Command{a.backupCommand(), a.backupsCommand(), a.restoreCommand(), a.undeleteCommand(), a.resizeCommand(), a.failoverCommand()}
}

// kinds are the kinds of object that a command takes.
type kinds []workload.Kind

func (k kinds) String() string {
	var forms []string
	for _, kind := range k {
		forms = append(forms, string(kind)+"/NAME")
	}
	return strings.Join(forms, " or ")
}

// named takes the names that kubectl has for a kind.
func (k kinds) named(word string) (workload.Kind, bool) {
	var kind workload.Kind
	switch isPod, ok := parseKind(word); {
	case ok && isPod:
		kind = workload.Pod
	case ok:
		kind = workload.Claim
	case slices.Contains([]string{"sts", "statefulset", "statefulsets"}, strings.TrimSuffix(cleanName(word), ".apps")):
		kind = workload.StatefulSet
	case slices.Contains([]string{"pv", "persistentvolume", "persistentvolumes"}, cleanName(word)):
		kind = workload.Volume
	}
	return kind, slices.Contains(k, kind)
}

// parse takes TYPE/NAME... or TYPE NAME..., as kubectl does.
func (k kinds) parse(args []string) (refs []workload.Ref, err error) {
	if len(args) > 1 && !strings.Contains(args[0], "/") {
		kind := args[0]
		args = slices.Clone(args[1:])
		for i := range args {
			args[i] = kind + "/" + args[i]
		}
	}
	for _, arg := range args {
		word, name, hasSlash := strings.Cut(arg, "/")
		kind, ok := k.named(word)
		if !hasSlash || !ok || strings.Contains(name, "/") {
			return nil, fmt.Errorf("%.80q is not %s; a namespace goes after -n", arg, k)
		}
		if name, err = objectName(name); err != nil {
			return nil, err
		}
		refs = append(refs, workload.Ref{Kind: kind, Name: name})
	}
	if len(refs) == 0 {
		return nil, fmt.Errorf("name %s", k)
	}
	return refs, nil
}

func (k kinds) parseOne(args []string) (workload.Ref, error) {
	refs, err := k.parse(args)
	if err != nil {
		return workload.Ref{}, err
	} else if len(refs) > 1 {
		return workload.Ref{}, fmt.Errorf("name only one %s", k)
	}
	return refs[0], nil
}

func objectName(typed string) (string, error) {
	if name := cleanName(typed); len(validation.IsDNS1123Subdomain(name)) == 0 {
		return name, nil
	}
	return "", fmt.Errorf("%.80q cannot be the name of an object", typed)
}

// nameFlag is a flag whose value is the name of an object or a zone.
type nameFlag struct{ value *string }

func (f nameFlag) String() string { return *f.value }

func (nameFlag) Type() string { return "name" }

func (f nameFlag) Set(typed string) (err error) {
	*f.value, err = objectName(typed)
	return err
}

// addName adds a flag that takes a name. names completes it, and may be nil.
func (a *app) addName(command *cobra.Command, value *string, name, usage string, names func(context.Context, workload.Scope, string) ([]string, cobra.ShellCompDirective)) {
	command.Flags().Var(nameFlag{value}, name, usage)
	complete(command, name, func(command *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		scope, err := a.scope()
		if err != nil || names == nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return names(command.Context(), scope, typed)
	})
}

func (a *app) completeKinds(k kinds) cobra.CompletionFunc {
	return func(command *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		word, _, hasSlash := strings.Cut(typed, "/")
		prefix := word + "/"
		if len(args) > 0 && !strings.Contains(args[0], "/") {
			word, prefix = args[0], ""
		} else if !hasSlash {
			var forms []string
			for _, kind := range k {
				forms = append(forms, string(kind)+"/")
			}
			return startingWith(typed, forms), cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
		}
		kind, ok := k.named(word)
		s, err := a.scope()
		switch ctx := command.Context(); {
		case !ok || err != nil:
			return nil, cobra.ShellCompDirectiveNoFileComp
		case kind == workload.StatefulSet:
			return namesOf(ctx, s.AppsV1().StatefulSets(s.Namespace), prefix, typed)
		case kind == workload.Pod:
			return namesOf(ctx, s.CoreV1().Pods(s.Namespace), prefix, typed)
		case kind == workload.Volume:
			return namesOf(ctx, s.CoreV1().PersistentVolumes(), prefix, typed)
		case slices.Contains(k, workload.Volume):
			return formerClaims(ctx, s, prefix, typed)
		default:
			return namesOf(ctx, s.CoreV1().PersistentVolumeClaims(s.Namespace), prefix, typed)
		}
	}
}

func (a *app) scope() (workload.Scope, error) {
	cluster, namespace, err := a.connect()
	return workload.Scope{Cluster: cluster, Namespace: namespace}, err
}

// dryRun is the value of --dry-run. It takes kubectl's words, and either kind asks the API server what it can.
type dryRun string

func (d dryRun) on() bool { return d != "" && d != "none" }

func addDryRun(command *cobra.Command, value *dryRun) {
	addChoice(command, command.Flags(), value, "dry-run", "", "Show what would be done, and change nothing", "none", "client", "server")
	command.Flags().Lookup("dry-run").NoOptDefVal = "server"
}

// addTimeout adds --timeout, and its check.
func addTimeout(command *cobra.Command, value *time.Duration, usual time.Duration) {
	command.Flags().DurationVar(value, "timeout", usual, "How long to wait; after that the exit code is 4")
	command.PreRunE = func(*cobra.Command, []string) error {
		if *value <= 0 {
			return errors.New("--timeout must be more than zero")
		}
		return nil
	}
}

// consent holds the flags of a command that shows a plan before it acts.
type consent struct {
	dryRun dryRun
	yes    bool
}

func (c *consent) addFlags(command *cobra.Command) {
	addDryRun(command, &c.dryRun)
	command.Flags().BoolVar(&c.yes, "yes", false, "Confirm without being asked")
}

// plan is what a command will do. It is also the command's answer.
type plan interface {
	PrintPlan(*terminal.Screen)
	Apply(context.Context) error
	Print(*terminal.Screen)
}

// carryOut shows a plan, asks the question unless it is empty, and applies the plan. notes are the plan's, which grow as it is applied.
func (a *app) carryOut(ctx context.Context, p plan, notes *workload.Notes, c consent, question string) error {
	if c.dryRun.on() {
		a.show(p, *notes, func(bool) { p.PrintPlan(a.out) })
		return nil
	}
	shown := 0
	if question != "" {
		p.PrintPlan(a.err)
		a.showNotes(*notes)
		a.err.Line()
		if shown = len(*notes); !c.yes && !a.confirm(ctx, question) {
			return errors.New(`nothing was changed: answer "yes", or pass --yes`)
		}
	}
	if _, err := terminal.WithProgress(ctx, a.err, func(ctx context.Context) (struct{}, error) { return struct{}{}, p.Apply(ctx) }); err != nil {
		a.showNotes((*notes)[shown:])
		return a.underWay(ctx, err)
	}
	a.show(p, (*notes)[shown:], func(bool) { p.Print(a.out) })
	return nil
}

// underWay gives a timeout its own exit code. It prints an error that came after Ctrl-C, which may say what is left to clean up.
func (a *app) underWay(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil && err != nil && !errors.Is(err, context.Canceled):
		a.printError(err)
	case errors.Is(err, workload.ErrUnderWay):
		a.printError(err)
		a.exit = exitUnderWay
		return nil
	}
	return err
}
