package volumes

import (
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
	if header = header[first:end]; !headers {
		header = nil
	}
	rows := make([][]terminal.Span, len(l.Items))
	for i, row := range l.Items {
		rows[i] = row.cells(l.now)[first:end]
	}
	s.Table(header, rows)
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
	return []terminal.Span{
		text(r.Namespace), text(r.Claim), text(string(r.Volume)), text(string(r.Type)),
		text(resource.NewQuantity(r.SizeBytes, resource.BinarySI).String()), useCell(r.Use),
		text(r.Zone), text(strings.Join(r.Nodes, ",")), stateStyles[r.State].Text(string(r.State)),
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
