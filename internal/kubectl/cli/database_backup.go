package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/cleat/cleat/internal/kubectl/backup"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

var backupSources = kinds{workload.StatefulSet, workload.Pod, workload.Claim}

func checkBackupName(name string) error {
	if len(validation.IsValidLabelValue(name)) > 0 {
		return fmt.Errorf("%.80q cannot be the name of a backup, which has at most 63 characters", name)
	}
	return nil
}

func (a *app) backupCommand() *cobra.Command {
	var r backup.Request
	var dry dryRun
	command := &cobra.Command{
		Use:   "backup (sts/NAME | pod/NAME | pvc/NAME)",
		Short: "Snapshot each pod's volumes at one instant, and wait until the backup is ready",
		Long: `Takes one VolumeGroupSnapshot for each pod. A pod's volumes are crash-consistent with each other,
but two pods are not. Claims of other drivers are left out, with a note.

--keep deletes older backups of the same object and --series. Only ready backups count, and the newest always stays.
A backup that you gave a --name is never pruned: delete it with kubectl delete volumegroupsnapshot -l ` + backup.NameLabel + `=NAME.`,
		Example: `  kubectl cleat backup sts/postgres --keep=7
  kubectl cleat backup sts/postgres --name=before-upgrade`,
		Args: func(_ *cobra.Command, args []string) (err error) {
			if r.Name != "" && r.Keep != (backup.Retention{}) {
				return errors.New("a backup with a --name is never pruned, so it does not go with --keep")
			}
			r.Source, err = backupSources.parseOne(args)
			return errors.Join(err, checkBackupName(r.Name))
		},
		ValidArgsFunction: a.completeKinds(backupSources),
		RunE: a.run(func(ctx context.Context) (err error) {
			if r.Scope, err = a.scope(); err != nil {
				return err
			}
			r.DryRun = dry.on()
			result, err := terminal.WithProgress(ctx, a.err, r.Take)
			if result.Name != "" {
				a.show(result, result.Notes, func(bool) { result.Print(a.out) })
			}
			return a.underWay(ctx, err)
		}),
	}
	command.Flags().Var(&r.Keep, "keep", "Keep this many ready backups, such as 7, or those of this age, such as 30d (default: all)")
	command.Flags().BoolVar(&r.Wait, "wait", true, "Wait until the backup is ready")
	a.addName(command, &r.Name, "name", "The backup's name (default: the object's name and the time)", nil)
	a.addName(command, &r.Series, "series", "A name for the backups that --keep counts together, such as a schedule's (default: those that have none)", nil)
	a.addName(command, &r.Class, "class", "The VolumeGroupSnapshotClass (default: the driver's default, or its only one)",
		func(ctx context.Context, s workload.Scope, typed string) ([]string, cobra.ShellCompDirective) {
			return namesOf(ctx, s.Dynamic.Resource(backup.Classes), "", typed)
		})
	addTimeout(command, &r.Timeout, time.Hour)
	addDryRun(command, &dry)
	a.addFormat(command)
	return command
}

func (a *app) backupsCommand() *cobra.Command {
	var source workload.Ref
	var all, noHeaders bool
	command := &cobra.Command{
		Use:   "backups [sts/NAME | pod/NAME | pvc/NAME]",
		Short: "List backups with their state and age",
		Example: `  kubectl cleat backups
  kubectl cleat backups sts/postgres -o wide`,
		Args: func(_ *cobra.Command, args []string) (err error) {
			if len(args) > 0 {
				source, err = backupSources.parseOne(args)
			}
			return err
		},
		ValidArgsFunction: a.completeKinds(backupSources),
		RunE: a.run(func(ctx context.Context) error {
			scope, err := a.scope()
			if err != nil {
				return err
			}
			where := "in namespace " + scope.Namespace + "; -A looks in all"
			if all {
				scope.Namespace, where = "", "in any namespace"
			}
			listing, err := terminal.WithProgress(ctx, a.err, func(ctx context.Context) (backup.Listing, error) { return backup.List(ctx, scope, source) })
			if err != nil {
				return err
			}
			a.show(listing, listing.Notes, func(wide bool) {
				if listing.Print(a.out, wide, !noHeaders); len(listing.Items) == 0 {
					a.err.Line(terminal.Plain.Textf("No backup %s.", where))
				}
			})
			return nil
		}),
	}
	command.Flags().BoolVarP(&all, "all-namespaces", "A", false, "List all namespaces")
	command.Flags().BoolVar(&noHeaders, "no-headers", false, "Leave out the table's header")
	a.addFormat(command)
	return command
}

func (a *app) restoreCommand() *cobra.Command {
	var r backup.Restore
	var to string
	var dry dryRun
	command := &cobra.Command{
		Use:   "restore (BACKUP | sts/NAME | pod/NAME | pvc/NAME)",
		Short: "Make claims from a backup, under the names that a StatefulSet will take up",
		Long: `Makes a claim from each snapshot of a backup, or of an object's newest ready backup. Then create the StatefulSet,
or scale it up, and it finds them. The volumes are made in the zone of their pod, or at once in --zone.

It never overwrites a claim: if one of the names is taken, it makes none.`,
		Example: `  kubectl cleat restore postgres-20270104-020000 --to=sts/postgres-copy
  kubectl cleat restore sts/postgres --zone=us-east-1b`,
		Args: func(command *cobra.Command, args []string) error {
			return parseRestore(&r, args, to, command.Flags().Changed("to"))
		},
		ValidArgsFunction: a.completeBackups,
		RunE: a.run(func(ctx context.Context) (err error) {
			if r.Scope, err = a.scope(); err != nil {
				return err
			}
			r.DryRun = dry.on()
			restored, err := terminal.WithProgress(ctx, a.err, r.Run)
			if err == nil {
				a.show(restored, restored.Notes, func(bool) { restored.Print(a.out) })
			}
			return err
		}),
	}
	command.Flags().StringVar(&to, "to", "", "Name the claims for this StatefulSet, pod or claim, in place of the one that was backed up")
	complete(command, "to", cobra.NoFileCompletions)
	a.addName(command, &r.Zone, "zone", "Make the volumes now, in this zone", nil)
	a.addName(command, &r.StorageClass, "storage-class", "The StorageClass of all the claims (default: the one that each had)",
		func(ctx context.Context, s workload.Scope, typed string) ([]string, cobra.ShellCompDirective) {
			return namesOf(ctx, s.StorageV1().StorageClasses(), "", typed)
		})
	addDryRun(command, &dry)
	a.addFormat(command)
	return command
}

func parseRestore(r *backup.Restore, args []string, to string, hasTo bool) (err error) {
	switch {
	case len(args) == 0:
		return errors.New("name a backup, or the object whose newest backup to restore: see kubectl cleat backups")
	case len(args) == 1 && !strings.Contains(args[0], "/"):
		if r.Backup, err = objectName(args[0]); err == nil {
			err = checkBackupName(r.Backup)
		}
	default:
		r.Source, err = backupSources.parseOne(args)
	}
	switch {
	case err != nil || !hasTo:
	case strings.Contains(to, "/"):
		r.To, err = backupSources.parseOne([]string{to})
	default:
		r.To.Name, err = objectName(to)
	}
	return err
}

func (a *app) completeBackups(command *cobra.Command, args []string, typed string) (names []string, _ cobra.ShellCompDirective) {
	scope, err := a.scope()
	if err != nil || len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	ctx, cancel := context.WithTimeout(command.Context(), completionTimeout)
	defer cancel()
	listing, _ := backup.List(ctx, scope, workload.Ref{})
	for _, b := range listing.Items {
		// A label's value is safe to give a shell, and the text of a record need not be.
		if b.State == backup.Ready {
			names = append(names, b.Name)
		}
	}
	return startingWith(typed, names), cobra.ShellCompDirectiveNoFileComp
}
