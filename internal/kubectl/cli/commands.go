package cli

import (
	"context"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/cleat/cleat/internal/kubectl/doctor"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/volumes"
)

func (a *app) volumesCommand() *cobra.Command {
	var all, noHeaders bool
	var selector string
	command := &cobra.Command{
		Use: "volumes", Aliases: []string{"volume", "vol"},
		Short: "List claims with their volume, type, size, use, zone, node and state",
		Example: `  kubectl cleat volumes
  kubectl cleat volumes -A -o wide`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		PreRunE: func(*cobra.Command, []string) error { _, err := labels.Parse(selector); return err },
		RunE: a.run(func(ctx context.Context) error {
			cluster, namespace, err := a.connect()
			if err != nil {
				return err
			}
			where := "in namespace " + namespace + "; -A looks in all"
			if all {
				namespace, where = "", "in any namespace"
			}
			listing, err := terminal.WithProgress(ctx, a.err, volumes.Query{Cluster: cluster, AWS: a.aws, Namespace: namespace, Selector: selector}.List)
			if err != nil {
				return err
			}
			a.show(listing, listing.Notes, func(wide bool) {
				if listing.Print(a.out, wide, !noHeaders); len(listing.Items) == 0 {
					a.err.Line(terminal.Plain.Textf("No EBS volume %s.", where))
				}
			})
			return nil
		}),
	}
	command.Flags().BoolVarP(&all, "all-namespaces", "A", false, "List all namespaces, and the volumes that have no claim")
	command.Flags().StringVarP(&selector, "selector", "l", "", "List only the claims with these labels")
	command.Flags().BoolVar(&noHeaders, "no-headers", false, "Leave out the table's header")
	a.addFormat(command)
	return command
}

func (a *app) doctorCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Check the install and the IAM policy, and what a takeover would change",
		Long: `Checks the driver's pods, its registration on every node, the classes and the snapshot CRDs.
It shows how far the controller has seen EC2's reads lag. With AWS credentials it tries each
IAM action by dry run. It also names whatever in this cluster Cleat treats differently
from aws-ebs-csi-driver. With a trial installed, it shows whether Cleat would mount each
of the other driver's volumes. It changes nothing.`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		RunE: a.run(func(ctx context.Context) error {
			cluster, _, err := a.connect()
			if err != nil {
				return err
			}
			report, err := terminal.WithProgress(ctx, a.err, func(ctx context.Context) (doctor.Report, error) { return doctor.Run(ctx, cluster, a.aws) })
			if err != nil {
				return err
			}
			a.show(report, nil, func(wide bool) { report.Print(a.out, wide) })
			if report.Count(doctor.Problem) > 0 {
				a.exit = exitFound
			}
			return nil
		}),
	}
	a.addFormat(command)
	return command
}
