package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/cleat/cleat/internal/kubectl/drill"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/resize"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/undelete"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

func (a *app) undeleteCommand() *cobra.Command {
	var r undelete.Request
	var c consent
	targets := kinds{workload.Claim, workload.Volume}
	command := &cobra.Command{
		Use:   "undelete (pvc/NAME | pv/NAME)...",
		Short: "Bring back a deleted claim with its data",
		Long: `Brings back a claim whose volume is held or retained, and its namespace if that is gone too.
A claim that is being deleted under a running pod is rescued, and the pod runs on.

If a StatefulSet has made a new claim of that name, it asks before it replaces that claim and deletes its pod.
Both volumes are kept. Name all of a pod's claims at once, so that it restarts with all of them.`,
		Example:           "  kubectl cleat undelete pvc/data-postgres-0 pvc/wal-postgres-0",
		Args:              func(_ *cobra.Command, args []string) (err error) { r.Targets, err = targets.parse(args); return err },
		ValidArgsFunction: a.completeKinds(targets),
		RunE: a.run(func(ctx context.Context) (err error) {
			if r.Scope, err = a.scope(); err != nil {
				return err
			}
			p, err := terminal.WithProgress(ctx, a.err, r.Plan)
			if err != nil {
				return err
			}
			question := ""
			if p.DryRun = c.dryRun.on(); p.Replaces() {
				question = "Replace what has taken the name?"
			}
			return a.carryOut(ctx, p, &p.Notes, c, question)
		}),
	}
	addTimeout(command, &r.Timeout, 10*time.Minute)
	c.addFlags(command)
	a.addFormat(command)
	return command
}

// formerClaims completes the names of claims that may be gone, from their volumes.
func formerClaims(ctx context.Context, s workload.Scope, prefix, typed string) (names []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(ctx, completionTimeout)
	defer cancel()
	_ = kubeapi.Each(ctx, "names", s.CoreV1().PersistentVolumes(), kubeapi.Everything, func(pv *corev1.PersistentVolume) {
		if ref := pv.Spec.ClaimRef; ref != nil && ref.Namespace == s.Namespace {
			if name, err := objectName(ref.Name); err == nil {
				names = append(names, prefix+name)
			}
		}
	})
	slices.Sort(names)
	return startingWith(typed, slices.Compact(names)), cobra.ShellCompDirectiveNoFileComp
}

func (a *app) resizeCommand() *cobra.Command {
	var r resize.Request
	var c consent
	var size string
	targets := kinds{workload.StatefulSet}
	command := &cobra.Command{
		Use:   "resize sts/NAME",
		Short: "Change the size or attributes class of a StatefulSet's claims and template",
		Long: `Changes every replica's claim, waits for them, and then changes the template. No pod restarts.

Kubernetes does not let a template be edited, so the set is saved in a ConfigMap, deleted without its pods
and claims, and created again. If this command is killed, run it again.

For a set that an operator or a GitOps tool manages, it says what to change there, and the exit code is 3.`,
		Example: `  kubectl cleat resize sts/postgres --claim-template=data --size=200Gi
  kubectl cleat resize sts/kafka --attributes-class=fast --dry-run`,
		Args: func(command *cobra.Command, args []string) error {
			set, err := targets.parseOne(args)
			switch r.Set = set.Name; {
			case err != nil:
			case command.Flags().Changed("size"):
				r.Size, err = parseSize(size)
			case r.AttributesClass == "":
				err = errors.New("pass --size, --attributes-class, or both")
			}
			return err
		},
		ValidArgsFunction: a.completeKinds(targets),
		RunE:              a.run(func(ctx context.Context) error { return a.resize(ctx, r, c) }),
	}
	command.Flags().StringVar(&size, "size", "", "The new size, such as 200Gi")
	complete(command, "size", cobra.NoFileCompletions)
	a.addName(command, &r.AttributesClass, "attributes-class", "The new VolumeAttributesClass",
		func(ctx context.Context, s workload.Scope, typed string) ([]string, cobra.ShellCompDirective) {
			return namesOf(ctx, s.StorageV1().VolumeAttributesClasses(), "", typed)
		})
	a.addName(command, &r.Template, "claim-template", "The name of the claim template, if the set has several", nil)
	command.Flags().BoolVar(&r.IgnoreOwner, "ignore-owner", false, "Go ahead although an operator or a GitOps tool manages the set")
	command.Flags().BoolVar(&r.Wait, "wait", true, "Wait for the claims before the template is changed")
	addTimeout(command, &r.Timeout, 15*time.Minute)
	c.addFlags(command)
	a.addFormat(command)
	return command
}

// parseSize refuses a size that Kubernetes would read as bytes or as thousandths of them.
func parseSize(typed string) (resource.Quantity, error) {
	size, err := resource.ParseQuantity(strings.TrimSpace(typed))
	if err != nil || size.Cmp(resource.MustParse("1G")) < 0 || size.Cmp(resource.MustParse("64Ti")) > 0 {
		return size, fmt.Errorf("%.40q is not a size from 1Gi to 64Ti, written as in 200Gi", typed)
	}
	return size, nil
}

func (a *app) resize(ctx context.Context, r resize.Request, c consent) (err error) {
	if r.Scope, err = a.scope(); err != nil {
		return err
	}
	r.AWS = a.aws
	p, err := terminal.WithProgress(ctx, a.err, r.Plan)
	if err != nil {
		return err
	}
	question := ""
	switch p.DryRun = c.dryRun.on(); {
	case p.Blocked():
		a.show(p, p.Notes, func(bool) { p.PrintPlan(a.out) })
		a.exit = exitFound
		return nil
	case p.Changes():
		question = "A volume cannot shrink again. Go ahead?"
	}
	return a.carryOut(ctx, p, &p.Notes, c, question)
}

func (a *app) failoverCommand() *cobra.Command {
	var r drill.Request
	var c consent
	targets := kinds{workload.Claim}
	command := &cobra.Command{
		Use:   "failover pvc/NAME",
		Short: "Move a Multi-AZ volume's pod to the standby zone, as a drill",
		Long: `Checks that the pod can run in the standby zone, and evicts it, if its disruption budget allows.
The volume follows the pod. With AWS credentials it also checks that the standby is ready.

Until the pod is scheduled, a taint keeps new pods off the nodes of its old zone. The taint is removed
also after Ctrl-C. If this command is killed, run it again, which removes the taint before it asks.`,
		Example: `  kubectl cleat failover pvc/data-postgres-0
  kubectl cleat failover pvc/data-postgres-0 --zone=us-east-1b --yes`,
		Args: func(_ *cobra.Command, args []string) error {
			claim, err := targets.parseOne(args)
			r.Claim = claim.Name
			return err
		},
		ValidArgsFunction: a.completeKinds(targets),
		RunE:              a.run(func(ctx context.Context) error { return a.failover(ctx, r, c) }),
	}
	a.addName(command, &r.Zone, "zone", "The zone to move to, so that nothing happens if the pod is there (default: the other one)", nil)
	addTimeout(command, &r.Timeout, 10*time.Minute)
	c.addFlags(command)
	a.addFormat(command)
	return command
}

func (a *app) failover(ctx context.Context, r drill.Request, c consent) (err error) {
	if r.Scope, err = a.scope(); err != nil {
		return err
	}
	r.AWS, r.DryRun = a.aws, c.dryRun.on()
	p, err := terminal.WithProgress(ctx, a.err, r.Plan)
	if err != nil {
		return err
	}
	question := ""
	if p.Evicts {
		question = "The pod is down while it moves. Go ahead?"
	}
	return a.carryOut(ctx, p, &p.Notes, c, question)
}
