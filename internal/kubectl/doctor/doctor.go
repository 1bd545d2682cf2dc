// Package doctor checks an install: its pods, nodes, classes and IAM policy, the lag of EC2's reads,
// and whatever in the cluster Cleat treats differently from aws-ebs-csi-driver.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// Result is how a check came out.
type Result string

// The results.
const (
	OK      Result = "OK"
	Skipped Result = "Skipped"
	Warning Result = "Warning"
	Problem Result = "Problem"
)

// ID names a check for scripts, so it never changes. One check can have several findings.
type ID string

// Check is one finding.
type Check struct {
	ID ID `json:"id"`
	// Driver is the CSI driver name of the install that was checked.
	Driver  string `json:"driver"`
	Area    string `json:"area"`
	Result  Result `json:"result"`
	Message string `json:"message"`
	Next    string `json:"next,omitempty"`
	// Objects lists every object that the finding is about. The message names only a few.
	Objects []string `json:"objects,omitempty"`
}

// Report is all findings, by area.
type Report struct {
	Checks []Check `json:"checks"`
}

// Count is the number of checks with a result.
func (r Report) Count(result Result) (n int) {
	for _, c := range r.Checks {
		if c.Result == result {
			n++
		}
	}
	return n
}

// checker holds the state of one run of the checks.
type checker struct {
	*clusterState
	install
	api    *kubeapi.Cluster
	aws    account.Options
	area   string
	report Report
	// failure makes the command fail. It is set when --aws=on demands a check that cannot be made.
	failure error
}

// Run runs every check. It changes nothing.
func Run(ctx context.Context, api *kubeapi.Cluster, aws account.Options) (Report, error) {
	c, err := read(ctx, api)
	if err != nil {
		return Report{}, err
	}
	ch := &checker{clusterState: c, api: api, aws: aws}
	for _, ch.install = range c.installs {
		for _, area := range ch.areas() {
			ch.area = area.name
			area.check(ctx)
		}
	}
	return ch.report, cmp.Or(ctx.Err(), ch.failure)
}

type area struct {
	name  string
	check func(context.Context)
}

func (ch *checker) areas() []area {
	classes, takeover := area{"Classes", ch.checkClasses}, area{"Takeover", ch.checkTakeover}
	all := []area{{"Install", ch.checkInstall}, {"Nodes", ch.checkNodes}, classes, {"Snapshots", ch.checkSnapshots}, {"Snapshots", ch.checkGroups}, {"IAM", ch.checkIAM}, {"EC2", ch.checkReadLag}}
	if ch.driver == ch.installs[len(ch.installs)-1].driver {
		all = append(all, area{"Spelling", func(ctx context.Context) { ch.checkDriverNames(); ch.checkAnnotations(ctx) }})
	}
	switch {
	case ch.driver.IsTrial():
		return append(all, area{"Trial", ch.checkWouldMount})
	case len(ch.installs) > 1 && !ch.runsCleat():
		// Beside a trial, all that matters of the other driver is what a takeover would change.
		return []area{classes, takeover}
	}
	return append(all, takeover)
}

// record adds a finding, and returns it so that the caller can set Next.
func (ch *checker) record(id ID, result Result, format string, args ...any) *Check {
	ch.report.Checks = append(ch.report.Checks, Check{ID: id, Driver: ch.driver.String(), Area: ch.area, Result: result, Message: fmt.Sprintf(format, args...)})
	return &ch.report.Checks[len(ch.report.Checks)-1]
}

// recordObjects adds a finding about some objects, if there are any.
func (ch *checker) recordObjects(id ID, result Result, objects []string, message, next string) {
	if len(objects) > 0 {
		slices.Sort(objects)
		c := ch.record(id, result, "%s: %s.", message, terminal.Abbreviate(objects))
		c.Next, c.Objects = next, objects
	}
}

var symbols = map[Result]terminal.Span{
	OK:      terminal.Green.Text("  ✓ "),
	Skipped: terminal.Faint.Text("  · "),
	Warning: terminal.Yellow.Text("  ! "),
	Problem: terminal.Red.Text("  ✗ "),
}

// whose follows a heading, where the cluster has a trial.
func (r Report) whose(c Check) string {
	if slices.ContainsFunc(r.Checks, func(c Check) bool { return c.Driver != keys.DriverName }) {
		return " (" + c.Driver + ")"
	}
	return ""
}

// Print writes the report as text. With wide it names every object.
func (r Report) Print(s *terminal.Screen, wide bool) {
	indent := terminal.Plain.Text("").Pad(4)
	for i, c := range r.Checks {
		if i == 0 || r.Checks[i-1].Area != c.Area || r.Checks[i-1].Driver != c.Driver {
			s.Line(terminal.Bold.Text(c.Area), terminal.Faint.Text(r.whose(c)))
		}
		s.Paragraph(symbols[c.Result], terminal.Plain.Text(c.Message))
		if wide {
			for _, object := range c.Objects {
				s.Line(indent, terminal.Faint.Text("- "+object))
			}
		}
		if c.Next != "" {
			s.Paragraph(indent, terminal.Cyan.Text("→ "), terminal.Plain.Text(c.Next))
		}
	}
	s.Line()
	summary := terminal.Green.Text("No problem found")
	if n := r.Count(Problem); n > 0 {
		summary = terminal.Red.Text(terminal.Count(n, "problem"))
	}
	rest := ""
	if n := r.Count(Warning); n > 0 {
		rest += ", " + terminal.Count(n, "warning")
	}
	if n := r.Count(Skipped); n > 0 {
		rest += ", " + terminal.Count(n, "check") + " skipped"
	}
	s.Line(summary, terminal.Plain.Text(rest+"."))
}
