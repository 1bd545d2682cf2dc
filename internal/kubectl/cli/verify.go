package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/verify"
	"github.com/cleat/cleat/internal/kubectl/verify/cluster"
	"github.com/cleat/cleat/internal/kubectl/verify/report"
	"github.com/cleat/cleat/internal/server/version"
)

// verifier holds the flags of `verify`.
type verifier struct {
	*app
	ec2          verify.Options
	cluster      cluster.Options
	yes, cleanup bool
	onInstance   bool
	runID        string
	wait         time.Duration
	// logsProgress is set where a progress line cannot be redrawn.
	logsProgress bool
}

func (a *app) verifyCommand() *cobra.Command {
	v := &verifier{app: a}
	command := &cobra.Command{
		Use:   "verify",
		Short: "Test what Cleat assumes of EC2 in your account, and a StorageClass with real data",
		Long: `Asks EC2 each question that Cleat's safety rests on, with a few small volumes of its own. That needs
AWS credentials and no cluster. With --storage-class it also takes data through write, grow, snapshot,
restore and a move to another node, with any CSI driver.

It shows what it will create and asks first. It changes nothing else, and removes what it made,
also after Ctrl-C. After a kill, --cleanup does that.

Exit codes: 0 no problem was found, 1 it could not ask or could not clean up, 3 it found a problem.`,
		Example: `  kubectl cleat verify --region=eu-west-1 --instance=i-0123456789abcdef0 -o json >report.json
  kubectl cleat verify --aws=off --storage-class=gp3
  kubectl cleat verify --cleanup`,
		Args: cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
		PreRunE: func(command *cobra.Command, _ []string) error {
			v.logsProgress = !isTerminal(command.ErrOrStderr())
			return v.checkFlags(command.Flags().Changed)
		},
		RunE: a.run(func(ctx context.Context) error {
			if v.cleanup {
				return v.cleanUp(ctx)
			}
			return v.verify(ctx)
		}),
	}
	flags := command.Flags()
	flags.StringVar(&v.ec2.Instance, "instance", "", "An instance to attach empty volumes to, for the questions on attaching and on group snapshots")
	flags.StringVar(&v.ec2.SecondInstance, "second-instance", "", "An instance in another zone, to attach a Multi-AZ volume in both")
	flags.BoolVar(&v.onInstance, "on-instance", false, "This machine is --instance: write to the run's own disks, for the questions on fencing and TRIM")
	flags.BoolVar(&v.ec2.FillInstance, "fill-instance", false, "Also take all the free attach slots of that instance, for a minute or two")
	flags.BoolVar(&v.ec2.ExhaustReadLimits, "exhaust-read-limits", false, "Also read until EC2 throttles, three times; the account's other callers feel that for a moment")
	flags.StringVar(&v.ec2.TerminatedInstance, "terminated-instance", "", "An instance that was terminated in the last hour, to see how EC2 refuses an attach")
	flags.StringVar(&v.cluster.Class, "storage-class", "", "Also test this StorageClass, in a scratch namespace")
	flags.StringVar(&v.cluster.SnapshotClass, "snapshot-class", "", "The VolumeSnapshotClass for that test (default: the driver's)")
	flags.StringVar(&v.cluster.Size, "size", cluster.DefaultSize, "The first size of that test's claim")
	flags.StringVar(&v.cluster.Image, "image", cluster.DefaultImage, "The image of that test's pods")
	flags.DurationVar(&v.cluster.StepTimeout, "step-timeout", cluster.DefaultStepTimeout, "How long each step of that test may take")
	flags.BoolVar(&v.yes, "yes", false, "Confirm without being asked")
	flags.BoolVar(&v.cleanup, "cleanup", false, "Only remove what killed runs left")
	flags.StringVar(&v.runID, "run", "", "With --cleanup: the one run to clean up after")
	flags.DurationVar(&v.wait, "wait", verify.DefaultWait, "With --cleanup: how long to look for what EC2's reads do not show yet")
	a.addFormat(command)
	return command
}

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

func (v *verifier) checkFlags(given func(name string) bool) (err error) {
	v.cluster.Class, v.runID = cleanName(v.cluster.Class), cleanName(v.runID)
	ec2Flags := []string{"instance", "fill-instance", "second-instance", "on-instance", "terminated-instance", "exhaust-read-limits"}
	for _, rule := range []struct {
		flags   []string
		allowed bool
		needs   string
	}{
		{append([]string{"storage-class", "output"}, ec2Flags...), !v.cleanup, "does not go with --cleanup"},
		{[]string{"run", "wait"}, v.cleanup, "needs --cleanup"},
		{ec2Flags, v.aws.Mode != account.Off, "does not go with --aws=off"},
		{[]string{"snapshot-class", "size", "image", "step-timeout"}, v.cluster.Class != "", "needs --storage-class"},
		{[]string{"on-instance"}, v.ec2.Instance != "" || !v.onInstance, "needs --instance"},
		// An unset shell variable must not widen a cleanup, or skip a test unnoticed.
		{[]string{"run"}, v.runID != "", "is empty"},
		{[]string{"storage-class"}, v.cluster.Class != "", "is empty"},
		{[]string{"wait"}, v.wait >= 0, "cannot be negative"},
	} {
		if i := slices.IndexFunc(rule.flags, given); i >= 0 && !rule.allowed {
			return fmt.Errorf("--%s %s", rule.flags[i], rule.needs)
		}
	}
	if v.runID != "" {
		return verify.CheckRunID(v.runID)
	}
	if v.aws.Mode == account.Off && v.cluster.Class == "" && !v.cleanup {
		return errors.New("with --aws=off there is nothing to verify: add --storage-class")
	}
	if v.ec2, err = v.ec2.Clean(); err == nil && v.onInstance {
		v.ec2.Disks, err = verify.LocalDisks("/dev")
	}
	return err
}

// verification is a run that waits for its yes. Either of its plans may be nil.
type verification struct {
	runID, region, identity string
	ec2                     *verify.Plan
	cluster                 *cluster.Plan
	notes                   []string
}

// openAccount returns the reason instead of an account, if the command can do without one.
func (v *verifier) openAccount(ctx context.Context, api *kubeapi.Cluster, optional bool) (acct *account.Account, notes []string, err error) {
	if v.aws.Mode == account.Off {
		return nil, nil, nil
	}
	if v.aws.Region != "" {
		// Whoever names a region means EC2, and needs no cluster to name it.
		api, optional = nil, false
	}
	switch acct, err = v.aws.Open(ctx, api); {
	case err == nil:
		return acct, nil, nil
	case optional && v.aws.Mode == account.Auto && ctx.Err() == nil:
		return nil, []string{fmt.Sprintf("EC2 is left out, because %v.", err)}, nil
	}
	return nil, nil, fmt.Errorf("verify needs AWS, but %w", err)
}

func (v *verifier) plan(ctx context.Context) (p verification, err error) {
	api, _, err := v.connect()
	if err != nil && v.cluster.Class != "" {
		return p, err
	}
	acct, notes, err := v.openAccount(ctx, api, v.cluster.Class != "" && v.ec2 == verify.Options{})
	if err != nil {
		return p, err
	}
	p.runID, p.notes = verify.NewRunID(time.Now()), notes
	if acct != nil {
		terminal.SetProgress(ctx, "Asking EC2 for its zones")
		if p.ec2, err = verify.NewPlan(ctx, acct.EC2(), v.ec2); err != nil {
			return p, err
		}
		p.runID, p.region, p.identity = p.ec2.RunID, acct.Region, identityOf(ctx, acct)
	}
	if v.cluster.Class != "" {
		v.cluster.RunID = p.runID
		p.cluster, err = cluster.NewPlan(ctx, api, v.cluster)
	}
	return p, err
}

// identityOf tells the user which account a yes is for. A network may reach EC2 and not STS.
func identityOf(ctx context.Context, acct *account.Account) string {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if identity, err := acct.Identity(ctx); err == nil {
		return identity
	}
	return "an identity that STS did not name"
}

func (v *verifier) printPlan(p verification) {
	list := func(heading string, items []string) {
		v.err.Paragraph(terminal.Bold.Text(heading))
		for _, item := range items {
			v.err.Paragraph(terminal.Plain.Text("  - "), terminal.Plain.Text(item))
		}
	}
	if p.ec2 != nil {
		list(fmt.Sprintf("In %s, as %s, this run creates:", p.region, p.identity), p.ec2.Creates())
		v.err.Paragraph(terminal.Plain.Text(p.ec2.Terms()))
		v.err.Line()
	}
	if p.cluster != nil {
		list("In the cluster, this run creates:", p.cluster.Creates())
		v.err.Line()
	}
	v.err.Line(terminal.Plain.Text("It removes all that, also after Ctrl-C. If it is killed, run:"))
	v.err.Line(terminal.Cyan.Text("  " + v.cleanupCommand(p)))
	v.showNotes(p.notes)
	v.err.Line()
}

func (v *verifier) cleanupCommand(p verification) string {
	words := []string{"kubectl cleat verify --cleanup --run=" + p.runID, "--region=" + p.region}
	if p.ec2 == nil {
		words[1] = "--aws=off"
	} else if v.aws.Mode == account.On {
		words = append(words, "--aws=on")
	}
	return strings.Join(append(words, v.clusterFlags()...), " ")
}

// agree takes a yes only from a person or from --yes, and never from a pipe.
func (v *verifier) agree(ctx context.Context, question, otherwise string) error {
	if v.yes {
		return nil
	}
	if !isTerminal(v.in) {
		return fmt.Errorf("%s: there is no terminal to ask on, so pass --yes", otherwise)
	}
	ctx, cancel := context.WithTimeout(ctx, verify.PlanLifetime)
	defer cancel()
	if !v.confirm(ctx, question) {
		return fmt.Errorf(`%s: answer "yes", or pass --yes`, otherwise)
	}
	return nil
}

func (v *verifier) verify(ctx context.Context) error {
	p, err := terminal.WithProgress(ctx, v.err, v.plan)
	if err != nil {
		return err
	}
	v.printPlan(p)
	if err := v.agree(ctx, "Go ahead?", "nothing was created"); err != nil {
		return err
	}
	found := report.New(version.String(), p.region)
	var failures []error
	if p.ec2 != nil {
		var outcome verify.Outcome
		_ = v.withStatus(ctx, func(ctx context.Context, progress verify.Progress) error {
			outcome = p.ec2.Run(ctx, progress)
			return nil
		})
		found.Add(outcome.Findings...)
		if outcome.Failure != nil && ctx.Err() == nil {
			failures = append(failures, outcome.Failure)
		}
		if outcome.CleanupFailure != nil {
			failures = append(failures, fmt.Errorf("%w; when that is fixed, run: %s", outcome.CleanupFailure, v.cleanupCommand(p)))
		} else {
			v.err.Line(terminal.Plain.Text("Nothing of this run is left in EC2."))
		}
	}
	if p.cluster != nil && ctx.Err() == nil {
		steps, err := terminal.WithProgress(ctx, v.err, p.cluster.Run)
		// An interruption alone is not a failure, but what its cleanup left is.
		if found.Add(steps...); err != nil && err.Error() != context.Canceled.Error() {
			failures = append(failures, onOneLine(err))
		}
	}
	if ctx.Err() == nil {
		v.err.Line()
		v.show(found, nil, func(wide bool) { found.Print(v.out, wide) })
	}
	for _, err := range failures {
		v.printError(err)
	}
	switch {
	case len(failures) > 0:
		v.exit = exitFailed
	case found.Count(report.Problem) > 0:
		v.exit = exitFound
	}
	return ctx.Err()
}

// onOneLine is for joined errors, since the screen escapes a line break.
func onOneLine(err error) error { return errors.New(strings.ReplaceAll(err.Error(), "\n", "; ")) }

// withStatus shows the progress of long work: on one line of a terminal, and otherwise as a line now and then.
func (v *verifier) withStatus(ctx context.Context, work func(context.Context, verify.Progress) error) error {
	var status atomic.Pointer[string]
	if v.logsProgress {
		done := make(chan struct{})
		var logging sync.WaitGroup
		logging.Go(func() { v.logStatus(&status, done) })
		defer logging.Wait()
		defer close(done)
	}
	_, err := terminal.WithProgress(ctx, v.err, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, work(ctx, func(text string) {
			status.Store(&text)
			terminal.SetProgress(ctx, "%s", text)
		})
	})
	return err
}

func (v *verifier) logStatus(status *atomic.Pointer[string], done <-chan struct{}) {
	const interval = 10 * time.Second
	for {
		select {
		case <-done:
			return
		case <-time.After(interval):
		}
		if text := status.Swap(nil); text != nil {
			v.err.Line(terminal.Plain.Text(*text))
		}
	}
}
