// Package cli is the command line of `kubectl cleat`: its commands, flags, completion and exit codes.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/server/version"
)

// The exit codes.
const (
	exitOK          = 0
	exitFailed      = 1
	exitUsage       = 2
	exitFound       = 3
	exitUnderWay    = 4
	exitInterrupted = 130
)

const about = `Shows the state of Amazon EBS volumes in a cluster, and why one is stuck.

It needs only access to Kubernetes, and says more when it has AWS credentials.

Exit codes: 0 all is well, 1 the command failed, 2 it was mistyped,
3 something is blocked, wrong or orphaned, 4 a volume is still under way.`

// completer is the name under which kubectl looks for the program that completes this plugin's arguments.
const completer = "kubectl_complete-cleat"

// Process holds the program's arguments, streams and environment.
type Process struct {
	// Args start with the program's own name.
	Args     []string
	In       io.Reader
	Out, Err io.Writer
	OnEC2    bool
}

// app holds the state of one run.
type app struct {
	in       io.Reader
	out, err *terminal.Screen
	kube     *genericclioptions.ConfigFlags
	aws      account.Options
	format   format
	// argsValid is set once the command line has been parsed and checked.
	argsValid bool
	exit      int
}

// Run runs a command line, and returns the exit code.
func Run(ctx context.Context, p Process) int {
	a := &app{
		in: p.In, out: terminal.New(p.Out), err: terminal.New(p.Err),
		kube: genericclioptions.NewConfigFlags(true), aws: account.Options{Mode: account.Auto, OnEC2: p.OnEC2},
	}
	args := append([]string{}, p.Args[1:]...)
	if strings.TrimSuffix(filepath.Base(p.Args[0]), ".exe") == completer {
		args = slices.Insert(args, 0, cobra.ShellCompRequestCmd)
	}
	root := a.rootCommand()
	root.SetArgs(args)
	root.SetOut(p.Out)
	root.SetErr(p.Err)
	command, err := root.ExecuteContextC(ctx)
	if err == nil {
		err = a.out.Err()
	}
	switch {
	case err == nil:
		return a.exit
	case ctx.Err() != nil:
		a.err.Line()
		return exitInterrupted
	case !a.argsValid:
		// Cobra's suggestions come on lines of their own.
		a.printError(errors.New(strings.Join(strings.Fields(err.Error()), " ")))
		a.err.Line(terminal.Plain.Textf("See '%s --help'.", command.CommandPath()))
		return exitUsage
	}
	a.printError(err)
	return exitFailed
}

func (a *app) printError(err error) {
	a.err.Paragraph(terminal.Red.Text("error: "), terminal.Plain.Text(err.Error()))
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use: "kubectl-cleat", Long: about, Version: version.String(),
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl cleat"},
		SilenceErrors: true, SilenceUsage: true,
	}
	root.SetVersionTemplate("kubectl-cleat {{.Version}}\n")
	flags := root.PersistentFlags()
	a.kube.AddFlags(flags)
	// All of kubectl's flags work. Help shows only those that people type.
	flags.VisitAll(func(f *pflag.Flag) {
		f.Hidden = !slices.Contains([]string{"kubeconfig", "context", "namespace"}, f.Name)
	})
	flags.StringVar(&a.aws.Region, "region", "", "The AWS region (default: that of the nodes)")
	addChoice(root, flags, &a.aws.Mode, "aws", "", "Whether to ask AWS", account.Auto, account.On, account.Off)
	complete(root, "namespace", a.completeNamespaces)
	complete(root, "context", a.completeContexts)
	root.AddCommand(a.explainCommand(), a.volumesCommand(), a.doctorCommand(), a.orphansCommand())
	root.AddCommand(a.topCommand(), a.policyCommand(), a.verifyCommand())
	root.AddCommand(a.databaseCommands()...)
	return root
}

// run wraps the body of a command. An error from the body is not a usage error.
func (a *app) run(body func(ctx context.Context) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, _ []string) error {
		a.argsValid = true
		return body(command.Context())
	}
}

var errNoKubeconfig = errors.New("no cluster is configured: set KUBECONFIG, or pass --kubeconfig")

// connect returns the cluster and the namespace of the kubeconfig and the flags.
func (a *app) connect() (*kubeapi.Cluster, string, error) {
	loader := a.kube.ToRawKubeConfigLoader()
	// With no kubeconfig at all, the loader would try localhost:8080.
	if raw, err := loader.RawConfig(); err == nil && len(raw.Clusters) == 0 && *a.kube.APIServer == "" && os.Getenv("KUBERNETES_SERVICE_HOST") == "" {
		return nil, "", errNoKubeconfig
	}
	config, err := a.kube.ToRESTConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errNoKubeconfig
	} else if err != nil {
		return nil, "", fmt.Errorf("reading the kubeconfig: %w", err)
	}
	namespace, _, err := loader.Namespace()
	if err != nil {
		return nil, "", fmt.Errorf("reading the kubeconfig: %w", err)
	}
	cluster, err := kubeapi.New(config)
	return cluster, cleanName(namespace), err
}

// clusterFlags are those of the user's flags that choose the cluster. None of them holds a secret.
func (a *app) clusterFlags() (flags []string) {
	for name, value := range map[string]*string{"kubeconfig": a.kube.KubeConfig, "context": a.kube.Context, "cluster": a.kube.ClusterName, "server": a.kube.APIServer} {
		if *value != "" {
			flags = append(flags, "--"+name+"="+*value)
		}
	}
	slices.Sort(flags)
	return flags
}

// cleanName removes capitals and surrounding spaces, which no name of a namespace, pod or claim has.
func cleanName(name string) string { return strings.ToLower(strings.TrimSpace(name)) }
