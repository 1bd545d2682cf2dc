// Package top shows the I/O of mounted volumes against their limits, from two readings of the node plugins' counters.
package top

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/volume"
)

// Order is what the rows are sorted by. For a figure, the largest comes first.
type Order string

// The values of Order.
const (
	ByName       Order = "name"
	ByIOPS       Order = "iops"
	ByThroughput Order = "throughput"
	ByLatency    Order = "latency"
)

// Query says what to measure.
type Query struct {
	Cluster *kubeapi.Cluster
	AWS     account.Options
	// Namespace is empty for all.
	Namespace string
	// At most one of these is set.
	Selector, Pod, Claim string
	Interval             time.Duration
	Order                Order
}

// Report is the result of a query.
type Report struct {
	Items []Row    `json:"items"`
	Notes []string `json:"notes,omitempty"`

	allNamespaces bool
}

// Row is one volume on one node. What is not known is left out.
type Row struct {
	Namespace string      `json:"namespace"`
	Claim     string      `json:"claim"`
	Volume    volume.ID   `json:"volume"`
	Node      string      `json:"node"`
	Type      volume.Type `json:"type,omitempty"`
	// The limits are those that the volume can keep up. Some types burst above them.
	IOPSLimit       int32 `json:"iopsLimit,omitempty"`
	ThroughputLimit int32 `json:"throughputLimit,omitempty"`
	// Rates is nil if the two readings cannot be compared.
	Rates       *Rates    `json:"rates,omitempty"`
	QueueLength *uint64   `json:"queueLength,omitempty"`
	Findings    []Finding `json:"findings,omitempty"`
}

// Finding is one reason why a volume is slow, and what would help.
type Finding struct {
	Reason  volume.Reason `json:"reason"`
	Message string        `json:"message"`
	Advice  string        `json:"advice,omitempty"`
}

// Slow reports whether anything holds a volume back.
func (r Report) Slow() bool {
	return slices.ContainsFunc(r.Items, func(row Row) bool { return len(row.Findings) > 0 })
}

// Measure takes two readings, and asks EC2 for the limits in between.
func (q Query) Measure(ctx context.Context) (Report, error) {
	report := Report{Items: []Row{}, allNamespaces: q.Namespace == ""}
	mounts, err := q.mounts(ctx)
	if err != nil || len(mounts) == 0 {
		return report, err
	}
	plugins, err := q.plugins(ctx, mounts)
	if err != nil {
		return report, err
	}
	first, err := q.ask(ctx, plugins)
	if err != nil {
		return report, err
	}
	due := time.Now().Add(q.Interval)
	ec2, err := q.readEC2(ctx, mounts)
	if err != nil {
		return report, err
	}
	terminal.SetProgress(ctx, "Measuring for %s", q.Interval)
	if err := sleep.For(ctx, time.Until(due)); err != nil {
		return report, err
	}
	last, err := q.ask(ctx, plugins)
	if err != nil {
		return report, err
	}
	report.Notes = ec2.notes
	report.addRows(mounts, first, last, ec2)
	slices.SortFunc(report.Items, q.Order.compare)
	return report, nil
}

var errNoAnswer = errors.New("no node plugin answered. The nodes must run a version of Cleat that has this command, " +
	"and the API server must reach their health port. To check the install: kubectl cleat doctor")

func (r *Report) addRows(mounts []mount, first, last map[plugin]usage.IOReport, ec2 fromEC2) {
	var silent []string
	for _, m := range mounts {
		now, answered := last[m.plugin]
		if !answered {
			silent = append(silent, m.node)
		}
		settings, io := ec2.volumes[m.id].Settings, now.Volumes[m.id]
		row := Row{
			Namespace: m.claim.Namespace, Claim: m.claim.Name, Volume: m.id, Node: m.node,
			Type: settings.Type, IOPSLimit: settings.IOPS, ThroughputLimit: settings.SustainedThroughput(),
			Rates: ratesBetween(first[m.plugin].Volumes[m.id], io),
		}
		if io.Counters != nil {
			row.QueueLength = &io.Counters.QueueLength
		}
		row.Findings = diagnose(evidence{
			rates: row.Rates, conditions: io.Conditions, settings: settings, status: ec2.statuses[m.id],
			node: m.node, nodeTotal: total(first[m.plugin], now),
		})
		r.Items = append(r.Items, row)
	}
	if slices.Sort(silent); len(silent) > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("Cleat's node plugin did not answer on %s.", terminal.Abbreviate(slices.Compact(silent))))
	}
}

func (o Order) compare(a, b Row) int {
	return cmp.Or(cmp.Compare(o.figure(b.Rates), o.figure(a.Rates)),
		cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Claim, b.Claim), cmp.Compare(a.Node, b.Node))
}

func (o Order) figure(r *Rates) float64 {
	switch {
	case r == nil:
	case o == ByIOPS:
		return r.Total.IOPS
	case o == ByThroughput:
		return r.Total.Throughput
	case o == ByLatency:
		return r.Total.LatencyMillis
	}
	return -1
}
