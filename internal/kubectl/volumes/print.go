package volumes

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

var stateStyles = map[State]terminal.Style{
	Attached: terminal.Green,
	Pending:  terminal.Yellow, Attaching: terminal.Yellow, NotMounted: terminal.Yellow, Detaching: terminal.Yellow, Resizing: terminal.Yellow, Terminating: terminal.Yellow,
	AttachFailed: terminal.Red, DeadMount: terminal.Red, DetachFailed: terminal.Red, ResizeFailed: terminal.Red, Lost: terminal.Red, Missing: terminal.Red, "Failed": terminal.Red,
	NodeNotReady: terminal.Red, ZoneMismatch: terminal.Red, VolumeFailed: terminal.Red, IODisabled: terminal.Red, Stalled: terminal.Red, Degraded: terminal.Yellow, Held: terminal.Yellow,
}

// Print writes the table.
func (l Listing) Print(s *terminal.Screen, wide, headers bool) {
	if len(l.Items) == 0 {
		return
	}
	header := []string{"NAMESPACE", "CLAIM", "VOLUME", "TYPE", "SIZE", "USE", "ZONE", "NODE", "STATE", "IOPS", "MIB/S", "ENCRYPTED", "CLASS", "PV", "AGE", "DRIVER"}
	first, end := 1, 9
	if l.allNamespaces {
		first = 0
	}
	if wide {
		end = len(header)
	}
	header = header[first:end:end]
	rows := make([][]terminal.Span, len(l.Items))
	for i, row := range l.Items {
		rows[i] = row.cells(l.now)[first:end:end]
	}
	// These columns are there only if a row needs them.
	for _, column := range []struct {
		name string
		cell func(Row) string
	}{{"STANDBY", func(r Row) string { return r.Standby.text() }}, {"HELD-UNTIL", Row.heldUntil}} {
		if slices.ContainsFunc(l.Items, func(r Row) bool { return column.cell(r) != "" }) {
			header = append(header, column.name)
			for i, row := range l.Items {
				rows[i] = append(rows[i], terminal.Plain.Text(column.cell(row)))
			}
		}
	}
	if !headers {
		header = nil
	}
	s.Table(header, rows)
}

func (r Row) heldUntil() string {
	switch {
	case r.State != Held:
		return ""
	case r.HeldUntil.IsZero():
		return "unknown"
	}
	return r.HeldUntil.UTC().Format(time.RFC3339)
}

func (r Row) cells(now time.Time) []terminal.Span {
	text := terminal.Plain.Text
	number := func(n int32) terminal.Span {
		if n == 0 {
			return text("")
		}
		return terminal.Plain.Textf("%d", n)
	}
	encrypted := ""
	if r.Encrypted != nil {
		encrypted = strconv.FormatBool(*r.Encrypted)
	}
	namespace, claim := text(r.Namespace), text(r.Claim)
	if former, name, was := strings.Cut(r.FormerClaim, "/"); was {
		namespace, claim = text(former), terminal.Faint.Text("("+name+")")
	}
	var nodes []string
	for _, node := range r.Nodes {
		if state := r.NodeStates[node]; state != "" {
			node += "(" + state + ")"
		}
		nodes = append(nodes, node)
	}
	return []terminal.Span{
		namespace, claim, text(string(r.Volume)), text(string(r.Type)),
		text(resource.NewQuantity(r.SizeBytes, resource.BinarySI).String()), useCell(r.Use),
		text(cmp.Or(strings.Join(r.Zones, ","), r.Zone)), text(strings.Join(nodes, ",")), stateStyles[r.State].Text(string(r.State)),
		number(r.IOPS), number(r.Throughput), text(encrypted), text(r.Class), text(r.PersistentVolume), text(terminal.Age(r.Created, now)), text(r.Driver),
	}
}

// useCell rounds up, as df does, so that 100% means full.
func useCell(u *usage.Filesystem) terminal.Span {
	if u == nil || u.Bytes.Total() <= 0 {
		return terminal.Plain.Text("")
	}
	total := u.Bytes.Total()
	percent, style := (100*u.Bytes.Used+total-1)/total, terminal.Plain
	switch {
	case percent >= 90:
		style = terminal.Red
	case percent >= 80:
		style = terminal.Yellow
	}
	return style.Textf("%d%%", percent)
}
