package backup

import (
	"cmp"
	"strconv"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/cleat/cleat/internal/kubectl/terminal"
)

var stateStyles = map[State]terminal.Style{Ready: terminal.Green, Incomplete: terminal.Red, Failed: terminal.Red}

// Print prints the backups as a table.
func (l Listing) Print(s *terminal.Screen, wide, headers bool) {
	header := []string{"NAMESPACE", "NAME", "SOURCE", "STATE", "SNAPSHOTS", "SIZE", "AGE", "SERIES", "NAMED", "MESSAGE"}
	from, to := 1, len(header)-3
	if l.allNamespaces {
		from = 0
	}
	if wide {
		to = len(header)
	}
	text := terminal.Plain.Text
	var rows [][]terminal.Span
	for _, b := range l.Items {
		var size resource.Quantity
		for _, m := range b.members() {
			size.Add(m.Size)
		}
		rows = append(rows, []terminal.Span{
			text(b.Namespace), text(b.Name), text(b.Source.String()), stateStyles[b.State].Text(string(b.State)),
			terminal.Plain.Textf("%d/%d", b.readyMembers(), len(b.members())), text(size.String()), text(terminal.Age(b.Created, l.now)),
			text(cmp.Or(b.Series, "<none>")), text(strconv.FormatBool(b.Named)), text(b.Message),
		}[from:to])
	}
	if header = header[from:to]; !headers || len(rows) == 0 {
		header = nil
	}
	s.Table(header, rows)
}

// Print prints what was taken and what was pruned.
func (r Result) Print(s *terminal.Screen) {
	state := stateStyles[r.State].Text(string(r.State))
	if r.DryRun {
		state = terminal.Plain.Text("dry run")
	}
	s.Line(terminal.Plain.Textf("backup %s of %s: ", r.Name, r.Source), state)
	for _, g := range r.Groups {
		s.Line(terminal.Plain.Textf("  volumegroupsnapshot/%s: %s", g.Name, terminal.Abbreviate(g.record.claimNames())))
	}
	for _, name := range r.Pruned {
		s.Line(terminal.Plain.Textf("backup %s pruned%s", name, dryRunSuffix(r.DryRun)))
	}
}

// Print prints a line for each claim, as kubectl does.
func (r Restored) Print(s *terminal.Screen) {
	for _, c := range r.Claims {
		if c.Existed {
			s.Line(terminal.Plain.Textf("persistentvolumeclaim/%s unchanged", c.Name))
		} else {
			s.Line(terminal.Plain.Textf("persistentvolumeclaim/%s created from %s%s", c.Name, r.Backup, dryRunSuffix(r.DryRun)))
		}
	}
}

func dryRunSuffix(dryRun bool) string {
	if dryRun {
		return " (dry run)"
	}
	return ""
}
