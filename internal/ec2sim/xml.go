package ec2sim

import (
	"bytes"
	"encoding/xml"
	"maps"
	"slices"
	"strconv"
	"time"
)

// xmlWriter builds a reply without reflection, which would dominate long simulations.
type xmlWriter struct {
	bytes.Buffer
	skew time.Duration // Settings.ClockSkew
}

func (w *xmlWriter) element(name string, content func()) {
	w.WriteByte('<')
	w.WriteString(name)
	w.WriteByte('>')
	content()
	w.WriteString("</")
	w.WriteString(name)
	w.WriteByte('>')
}

func (w *xmlWriter) text(name, value string) {
	w.element(name, func() { _ = xml.EscapeText(&w.Buffer, []byte(value)) })
}

func (w *xmlWriter) number(name string, value int) { w.text(name, strconv.Itoa(value)) }
func (w *xmlWriter) flag(name string, value bool)  { w.text(name, strconv.FormatBool(value)) }

// enabled spells a setting of TRIM.
func enabled(on bool) string {
	if on {
		return "enabled"
	}
	return "disabled"
}

func (w *xmlWriter) optionalText(name, value string) {
	if value != "" {
		w.text(name, value)
	}
}

func (w *xmlWriter) optionalNumber(name string, value int) {
	if value != 0 {
		w.number(name, value)
	}
}

func (w *xmlWriter) time(name string, t time.Time) { w.truncatedTime(name, t, time.Millisecond) }

// truncatedTime is for the times that EC2 cuts to whole seconds in some replies.
func (w *xmlWriter) truncatedTime(name string, t time.Time, precision time.Duration) {
	if !t.IsZero() {
		w.text(name, formatTime(t.Add(w.skew).Truncate(precision)))
	}
}

// formatTime spells a moment as EC2's clock shows it.
func (w *xmlWriter) formatTime(t time.Time) string { return formatTime(t.Add(w.skew)) }

func formatTime(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }

func (w *xmlWriter) tags(tags map[string]string) {
	if len(tags) == 0 {
		return
	}
	writeSet(w, "tagSet", slices.Sorted(maps.Keys(tags)), func(key string) {
		w.text("key", key)
		w.text("value", tags[key])
	})
}

func writeSet[T any](w *xmlWriter, name string, items []T, write func(T)) {
	w.element(name, func() {
		for _, item := range items {
			w.element("item", func() { write(item) })
		}
	})
}
