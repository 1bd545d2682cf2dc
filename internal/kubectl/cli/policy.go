package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cleat/cleat/internal/iam"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/cloud"
)

const aboutPolicy = `Prints the IAM policy of the controller's role. It calls neither the cluster nor AWS.

With --cluster-id the role reaches only the volumes and snapshots of the cluster whose
controller has that --k8s-tag-cluster-id. Without, it reaches those of every cluster.

Features, beyond creating, attaching, modifying and deleting volumes:
  snapshots        Take, restore and delete snapshots
  any-snapshot     Restore snapshots that others made; not a default with --cluster-id
  snapshot-locks   lockMode in a VolumeSnapshotClass
  fast-restore     fastSnapshotRestoreAvailabilityZones in a VolumeSnapshotClass
  clones           Claims whose data source is a claim
  tags             Change the tags of a volume that exists
  initialization   blockAttachUntilInitialized in a StorageClass
  health           Watch the status of volumes
  multi-az         Fail Multi-AZ volumes over
  group-snapshots  VolumeGroupSnapshots, and 'kubectl cleat backup'
  in-tree          Use the volumes of the in-tree plugin

Not a default, since it lets the role take a snapshot of any volume:
  groups-beside-any-volume  Only if 'kubectl cleat verify' finds that EC2 checks
                            the volumes that a group snapshot leaves out`

func (a *app) policyCommand() *cobra.Command {
	var c iam.Controller
	command := &cobra.Command{
		Use: "policy", Short: "Print the IAM policy for the controller, a trial or verify", Long: aboutPolicy,
		Example: `  kubectl cleat policy --cluster-id=prod
  kubectl cleat policy --cluster-id=prod --features=snapshots,clones --partition=aws-us-gov
  kubectl cleat policy --cluster-id=prod --features=default,any-snapshot`,
	}
	addControllerFlags(command, &c)
	a.printsPolicy(command, &c.Partition, func() (iam.Document, string, error) {
		document, err := iam.ForController(cloud.IAMActions(), c)
		if c.ClusterID == "" {
			return document, "This policy reaches the volumes of every cluster in the account. --cluster-id limits it to one.", err
		}
		return document, "The controller must run with --k8s-tag-cluster-id=" + strings.TrimSpace(c.ClusterID) + ". The policy goes by the tag that this sets.", err
	})
	command.AddCommand(a.trialPolicyCommand(), a.verifyPolicyCommand())
	return command
}

func (a *app) trialPolicyCommand() *cobra.Command {
	var c iam.Controller
	command := &cobra.Command{
		Use: "trial", Short: "Print the policy for a trial beside the present driver, which reaches only what the trial made",
		Example: "  kubectl cleat policy trial\n  kubectl cleat policy trial --cluster-id=prod",
	}
	addControllerFlags(command, &c)
	a.printsPolicy(command, &c.Partition, func() (iam.Document, string, error) {
		document, err := iam.ForTrial(cloud.IAMActions(), c)
		return document, "The trial's controller must run with --k8s-tag-cluster-id=" + keys.TrialClusterID(c.ClusterID) + ". The chart and the overlay set that.", err
	})
	return command
}

func (a *app) verifyPolicyCommand() *cobra.Command {
	var v iam.Verify
	command := &cobra.Command{
		Use: "verify", Short: "Print the policy for 'kubectl cleat verify', which reaches only what a run made",
		Example: "  kubectl cleat policy verify --instance=i-0123456789abcdef0",
	}
	command.Flags().StringSliceVar(&v.Instances, "instance", nil, "An instance that a run may attach its volumes to; may be repeated")
	a.printsPolicy(command, &v.Partition, func() (iam.Document, string, error) {
		document, err := iam.ForVerify(cloud.IAMActions(), v)
		if len(v.Instances) == 0 {
			return document, "This policy allows no attach, so those questions will not be asked. --instance allows them on one instance.", err
		}
		return document, "", err
	})
	return command
}

func addControllerFlags(command *cobra.Command, c *iam.Controller) {
	flags := command.Flags()
	flags.StringVar(&c.ClusterID, "cluster-id", "", "The controller's --k8s-tag-cluster-id")
	flags.StringSliceVar(&c.Features, "features", nil, `The features in use, which 'policy --help' lists; also "default" or "none"`)
	flags.StringVar(&c.InstanceTag, "instance-tag", "", "Attach only to instances with this tag, as KEY=VALUE")
	flags.StringSliceVar(&c.KMSKeys, "kms-key", nil, "The ARN of a KMS key that a class names; may be repeated")
	complete(command, "features", cobra.FixedCompletions(iam.FeatureWords(), cobra.ShellCompDirectiveNoFileComp))
}

// printsPolicy makes a command print the policy that build returns, and its note. An error from build is a usage error.
func (a *app) printsPolicy(command *cobra.Command, partition *string, build func() (_ iam.Document, note string, _ error)) {
	command.Flags().StringVar(partition, "partition", iam.Partitions[0], "The AWS partition, such as aws-cn or aws-us-gov")
	complete(command, "partition", cobra.FixedCompletions(iam.Partitions, cobra.ShellCompDirectiveNoFileComp))
	var document iam.Document
	var note string
	command.Args, command.ValidArgsFunction = cobra.NoArgs, cobra.NoFileCompletions
	command.PreRunE = func(*cobra.Command, []string) (err error) {
		if err = refuseBlank(command.Flags(), "cluster-id", "instance-tag", "partition"); err == nil {
			document, note, err = build()
		}
		return err
	}
	command.RunE = a.run(func(context.Context) error {
		text, err := json.MarshalIndent(document, "", "  ")
		for line := range strings.Lines(string(text)) {
			a.out.Line(terminal.Plain.Text(strings.TrimSuffix(line, "\n")))
		}
		if note != "" {
			a.err.Note(note)
		}
		return err
	})
}

// refuseBlank refuses flags that were given no value, as by an unset shell variable. Their defaults reach more than was meant.
func refuseBlank(flags *pflag.FlagSet, names ...string) (err error) {
	flags.Visit(func(f *pflag.Flag) {
		if slices.Contains(names, f.Name) && strings.TrimSpace(f.Value.String()) == "" {
			err = fmt.Errorf("--%s is empty: give it a value, or leave it out", f.Name)
		}
	})
	return err
}
