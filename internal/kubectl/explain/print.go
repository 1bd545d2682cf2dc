package explain

import (
	"cmp"
	"path"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/kubectl/terminal"
)

var symbols = map[State]terminal.Span{
	Done:    terminal.Green.Text("  ✓ "),
	Idle:    terminal.Faint.Text("  · "),
	Working: terminal.Yellow.Text("  … "),
	Blocked: terminal.Red.Text("  ✗ "),
}

// Print writes the report as text. With wide it quotes the evidence in full.
func (r Report) Print(s *terminal.Screen, wide bool) {
	s.Line(terminal.Bold.Textf("%s %s: ", strings.Replace(r.Kind, kindClaim, "Claim", 1), path.Join(r.Namespace, r.Name)), r.summary())
	for _, vr := range r.Volumes {
		s.Line()
		if len(r.Volumes) > 1 {
			s.Line(terminal.Bold.Text(cmp.Or(vr.Snapshot, vr.Claim, string(vr.Volume), vr.Pod)))
		}
		for _, step := range vr.Steps {
			step.printLine(s, r.now)
		}
		for _, step := range vr.Steps {
			step.printAdvice(s, r.now, wide)
		}
		for _, remark := range vr.Remarks {
			s.Line()
			remark.print(s, "Also", r.now, wide)
		}
	}
}

func (r Report) summary() terminal.Span {
	switch {
	case len(r.Volumes) == 0:
		return terminal.Plain.Text("no EBS volume")
	case r.byFinding:
		return terminal.Red.Textf("needs attention (%s)", r.Reason)
	case r.State == Blocked:
		return terminal.Red.Textf("blocked (%s)", r.Reason)
	case r.State == Working:
		return terminal.Yellow.Text("under way")
	case r.warnings() > 0:
		return terminal.Yellow.Text("not blocked, with " + terminal.Count(r.warnings(), "warning"))
	}
	return terminal.Green.Text("nothing is wrong")
}

func (step Step) printLine(s *terminal.Screen, now time.Time) {
	style, detail := terminal.Plain, step.Detail
	if step.State == Idle {
		style = terminal.Faint
	}
	if !step.Since.IsZero() {
		detail += " (" + terminal.Age(step.Since, now) + ")"
	}
	symbol := symbols[step.State]
	if step.Warning {
		symbol = terminal.Yellow.Text("  ! ")
	}
	s.Paragraph(symbol, style.Text(step.Name).Pad(12), style.Text(detail))
}

func label(name string) terminal.Span { return terminal.Bold.Text("  " + name).Pad(9) }

func (step Step) printAdvice(s *terminal.Screen, now time.Time, wide bool) {
	if step.Cause+step.Next == "" {
		return
	}
	s.Line()
	if step.Cause != "" {
		s.Paragraph(label("Cause"), terminal.Plain.Text(step.Cause))
	}
	s.Paragraph(label("Next"), terminal.Plain.Text(step.Next))
	if step.Command != "" {
		// Never wrapped, so that it can be copied.
		s.Line(label(""), terminal.Cyan.Text(step.Command))
	}
	// The cause already quotes a short error in full.
	if step.Evidence != nil && (wide || !strings.Contains(step.Cause, step.Evidence.Message)) {
		step.Evidence.print(s, "Seen", now, wide)
	}
}

func (e Evidence) print(s *terminal.Screen, name string, now time.Time, wide bool) {
	const longest = 600
	source, message := e.Source, []rune(strings.Join(strings.Fields(e.Message), " "))
	if !e.Time.IsZero() {
		source += ", " + terminal.Age(e.Time, now) + " ago"
	}
	if !wide && len(message) > longest {
		message = append(message[:longest], []rune("… (-o wide shows the rest)")...)
	}
	s.Paragraph(label(name), terminal.Plain.Text(source+":"))
	s.Paragraph(label(""), terminal.Faint.Text(string(message)))
}
