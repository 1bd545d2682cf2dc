package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/top"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

// A node reads a disk's counters at most once a second, so nearer readings could be the same one.
const minTopInterval, maxTopInterval = 2 * time.Second, 5 * time.Minute

var topKinds = kinds{workload.Pod, workload.Claim}

type topOptions struct {
	top.Query
	all, noHeaders bool
}

func (a *app) topCommand() *cobra.Command {
	o := topOptions{Query: top.Query{Order: top.ByName}}
	command := &cobra.Command{
		Use:   "top [pod/NAME | pvc/NAME]",
		Short: "Show IOPS, throughput and latency against the limits, and what would make a disk faster",
		Long: `Measures the attached volumes for a few seconds, by asking the node plugins. It says which
limit holds a volume back, its own or its instance's, and the change that would help.
The limits after the slashes need AWS credentials. It exits with 3 if a volume is held back.`,
		Example: `  kubectl cleat top pod/db-0
  kubectl cleat top -A --sort-by=latency --interval=10s`,
		Args:              func(_ *cobra.Command, args []string) error { return o.parse(args) },
		ValidArgsFunction: a.completeKinds(topKinds),
		RunE:              a.run(func(ctx context.Context) error { return a.top(ctx, o) }),
	}
	flags := command.Flags()
	flags.BoolVarP(&o.all, "all-namespaces", "A", false, "Measure the claims of all namespaces")
	flags.StringVarP(&o.Selector, "selector", "l", "", "Measure only the claims with these labels")
	flags.DurationVar(&o.Interval, "interval", 3*time.Second, "How long to measure")
	flags.BoolVar(&o.noHeaders, "no-headers", false, "Print only the table's rows")
	addChoice(command, flags, &o.Order, "sort-by", "", "The order of the rows", top.ByName, top.ByIOPS, top.ByThroughput, top.ByLatency)
	a.addFormat(command)
	return command
}

func (o *topOptions) parse(args []string) error {
	switch _, err := labels.Parse(o.Selector); {
	case err != nil:
		return err
	case o.Interval < minTopInterval || o.Interval > maxTopInterval:
		return fmt.Errorf("--interval=%v is not possible: use %v to %v", o.Interval, minTopInterval, maxTopInterval)
	case len(args) == 0:
		return nil
	case o.all || o.Selector != "":
		return errors.New("a pod or claim cannot be named together with -A or -l")
	}
	ref, err := topKinds.parseOne(args)
	if ref.Kind == workload.Pod {
		o.Pod = ref.Name
	} else {
		o.Claim = ref.Name
	}
	return err
}

func (a *app) top(ctx context.Context, o topOptions) (err error) {
	if o.Cluster, o.Namespace, err = a.connect(); err != nil {
		return err
	}
	where := "in namespace " + o.Namespace + "; -A looks in all"
	switch o.AWS = a.aws; {
	case o.all:
		o.Namespace, where = "", "in any namespace"
	case o.Pod != "" || o.Claim != "":
		where = "for " + o.Pod + o.Claim + "; `kubectl cleat explain` says why"
	}
	report, err := terminal.WithProgress(ctx, a.err, o.Measure)
	if err != nil {
		return err
	}
	a.show(report, report.Notes, func(wide bool) {
		if report.Print(a.out, wide, !o.noHeaders); len(report.Items) == 0 {
			a.err.Line(terminal.Plain.Textf("No EBS volume is attached %s.", where))
		} else if !o.noHeaders {
			report.PrintFindings(a.out)
		}
	})
	if report.Slow() {
		a.exit = exitFound
	}
	return nil
}
