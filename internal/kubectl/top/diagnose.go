package top

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// heldShare is the least share of the time over a limit that is worth a word.
	heldShare = 0.1
	// nearLimit is how close a figure must be to the volume's limit, where EBS does not count the time over it.
	nearLimit = 0.05
)

// evidence is all that is known of one mount.
type evidence struct {
	rates      *Rates
	conditions []usage.Condition
	settings   volume.Settings
	status     volume.Status
	node       string
	nodeTotal  Flow
}

type limit struct {
	reason volume.Reason
	name   string
}

// The instance's come first: while one of them is hit, a faster volume alone does not help.
var limits = []limit{
	{usage.AtInstanceIOPS, "the instance's IOPS for EBS"},
	{usage.AtInstanceThroughput, "the instance's throughput for EBS"},
	{usage.AtVolumeIOPS, "the volume's IOPS"},
	{usage.AtVolumeThroughput, "the volume's throughput"},
}

// diagnose puts faults before limits, since no setting mends them.
func diagnose(e evidence) (findings []Finding) {
	for _, c := range e.conditions {
		if !slices.ContainsFunc(limits, func(l limit) bool { return l.reason == c.Reason }) {
			findings = append(findings, Finding{Reason: c.Reason, Message: c.Message})
		}
	}
	if f, found := ec2Finding(e.status); found && !slices.ContainsFunc(findings, func(other Finding) bool { return other.Reason == f.Reason }) {
		findings = append(findings, f)
	}
	for _, l := range limits {
		if message := e.hit(l); message != "" {
			findings = append(findings, Finding{l.reason, message, e.advice(l.reason)})
		}
	}
	return findings
}

func ec2Finding(s volume.Status) (Finding, bool) {
	inEBS := func(reason volume.Reason) (Finding, bool) {
		return Finding{reason, fmt.Sprintf("EC2's check of its performance says %s.", s.Performance),
			"The cause is in EBS. If it lasts, ask AWS Support, or restore a snapshot to a new claim."}, true
	}
	switch {
	case s.IO == volume.IODisabled:
		return Finding{"IODisabled", "EBS has disabled its I/O, because the data may be inconsistent.", "`kubectl cleat explain` has the way out."}, true
	case s.Performance == volume.PerformanceStalled:
		return inEBS(usage.Stalled)
	case s.Initializing:
		return Finding{volume.Initializing, "It is still fetching its blocks, so the first read of each is slow.",
			"That ends by itself. The StorageClass parameter volumeInitializationRate makes later restores quicker."}, true
	case s.Performance == volume.PerformanceSeverelyDegraded:
		return inEBS("IOPerformanceSeverelyDegraded")
	case s.Performance == volume.PerformanceDegraded:
		return inEBS("IOPerformanceDegraded")
	}
	return Finding{}, false
}

// hit says what shows that the limit holds the volume back, or "".
func (e evidence) hit(l limit) string {
	near := func(figure float64, limit int32) bool {
		return limit > 0 && figure >= (1-nearLimit)*float64(limit) && figure <= (1+nearLimit)*float64(limit)
	}
	switch r := e.rates; {
	case r == nil:
	case r.Exceeded[l.reason] >= heldShare:
		return fmt.Sprintf("Demand was over %s for %.0f%% of the time.", l.name, 100*r.Exceeded[l.reason])
	case r.Exceeded != nil:
	case l.reason == usage.AtVolumeIOPS && near(r.Total.IOPS, e.settings.IOPS),
		l.reason == usage.AtVolumeThroughput && near(r.Total.Throughput, e.settings.SustainedThroughput()):
		return fmt.Sprintf("It ran at %s, so it probably wants more.", l.name)
	}
	if slices.ContainsFunc(e.conditions, func(c usage.Condition) bool { return c.Reason == l.reason }) {
		return fmt.Sprintf("Demand has been over %s in the last minutes.", l.name)
	}
	return ""
}

// advice doubles the limit that is hit, since EBS does not say how much more is wanted.
func (e evidence) advice(reason volume.Reason) string {
	var measured Flow
	if e.rates != nil {
		measured = e.rates.Total
	}
	double := func(limit int32, figure float64) int32 {
		// Only a burst goes far over the limit. A mean can be a little over it.
		if figure < (1+2*nearLimit)*float64(limit) {
			return 2 * limit
		}
		return 2 * int32(min(figure, 1e6))
	}
	switch reason {
	case usage.AtVolumeIOPS:
		return e.change("iops", double(e.settings.IOPS, measured.IOPS), 0)
	case usage.AtVolumeThroughput:
		return e.change("throughput", 0, double(e.settings.SustainedThroughput(), measured.Throughput))
	default:
		return fmt.Sprintf("A faster volume will not lift this limit. The driver's volumes on %s do %.0f IOPS and %.0f MiB/s together: "+
			"use an instance type with more EBS bandwidth, or move a busy pod to another node.", e.node, e.nodeTotal.IOPS, e.nodeTotal.Throughput)
	}
}

func (e evidence) change(parameter string, iops, throughput int32) string {
	now := e.settings
	next, faster := now.Faster(iops, throughput)
	switch {
	case (volume.Volume{Settings: now}).MaxGiB() == 0: // the type is not known
		return fmt.Sprintf("Give the claim a VolumeAttributesClass with more %s. That may take another type, or a larger size.", parameter)
	case !faster:
		return "No EBS volume is faster. Spread the data over several claims."
	}
	parameters := []string{fmt.Sprintf("type: %s", next.Type), fmt.Sprintf(`iops: "%d"`, next.IOPS)}
	if next.Throughput != 0 {
		parameters = append(parameters, fmt.Sprintf(`throughput: "%d"`, next.Throughput))
	}
	advice := "Give the claim a VolumeAttributesClass with " + strings.Join(parameters, ", ") + "."
	if next.SizeGiB > now.SizeGiB {
		advice += fmt.Sprintf(" That takes a size of at least %dGi.", next.SizeGiB)
	}
	return advice
}
