package top

import (
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/volume"
)

// readings returns two that are 2 s apart, with 3,000 IOPS of 16 KiB in between.
func readings(over usage.Exceeded) (first, last usage.VolumeIO) {
	start := time.Unix(1e9, 0)
	return usage.VolumeIO{Device: "/dev/nvme1n1", Counters: &usage.Counters{
			Time: start, Source: usage.FromEBS, Read: usage.Transfers{Ops: 10, Bytes: 10, Microseconds: 10}, Exceeded: &usage.Exceeded{},
		}}, usage.VolumeIO{Device: "/dev/nvme1n1", Counters: &usage.Counters{
			Time: start.Add(2 * time.Second), Source: usage.FromEBS, Exceeded: &over,
			Read:  usage.Transfers{Ops: 10 + 2000, Bytes: 10 + 2000<<14, Microseconds: 10 + 2000*1000},
			Write: usage.Transfers{Ops: 4000, Bytes: 4000 << 14, Microseconds: 4000 * 4000},
		}}
}

func TestRates(t *testing.T) {
	r := ratesBetween(readings(usage.Exceeded{VolumeIOPS: 500_000}))
	if r.Total != (Flow{3000, 46.875, 3}) || r.Read != (Flow{1000, 15.625, 1}) || r.Write != (Flow{2000, 31.25, 4}) || r.Exceeded[usage.AtVolumeIOPS] != 0.25 {
		t.Errorf("the rates are %+v", r)
	}
	for name, change := range map[string]func(*usage.VolumeIO){
		"another device":   func(v *usage.VolumeIO) { v.Device = "/dev/nvme2n1" },
		"another source":   func(v *usage.VolumeIO) { v.Counters.Source = usage.FromKernel },
		"a new attachment": func(v *usage.VolumeIO) { v.Counters.Read.Ops = 9 },
		"the same reading": func(v *usage.VolumeIO) { v.Counters.Time = v.Counters.Time.Add(-2 * time.Second) },
		"no disk":          func(v *usage.VolumeIO) { v.Counters = nil },
	} {
		first, last := readings(usage.Exceeded{})
		if change(&last); ratesBetween(first, last) != nil {
			t.Errorf("%s gives the rates %+v", name, ratesBetween(first, last))
		}
	}
}

func TestDiagnose(t *testing.T) {
	over := func(x usage.Exceeded) *Rates { return ratesBetween(readings(x)) }
	counted := over(usage.Exceeded{})
	uncounted, iops := &Rates{Total: counted.Total}, over(usage.Exceeded{VolumeIOPS: 1e6})
	gp3 := volume.Settings{Type: "gp3", SizeGiB: 100, IOPS: 3000, Throughput: 125}
	for name, c := range map[string]struct {
		evidence
		reasons, advice string
	}{
		"at the limit, and not over": {evidence{rates: counted, settings: gp3}, "", ""},
		"a short burst":              {evidence{rates: over(usage.Exceeded{VolumeIOPS: 1e5}), settings: gp3}, "", ""},
		"IOPS":                       {evidence{rates: iops, settings: gp3}, "VolumeIOPSExceeded", `type: gp3, iops: "6000", throughput: "125".`},
		"throughput": {evidence{rates: over(usage.Exceeded{VolumeThroughput: 1e6}), settings: gp3},
			"VolumeThroughputExceeded", `iops: "3000", throughput: "250".`},
		"a burst of gp2": {evidence{rates: iops, settings: volume.Settings{Type: "gp2", SizeGiB: 10, IOPS: 100}},
			"VolumeIOPSExceeded", `type: gp3, iops: "6000", throughput: "128". That takes a size of at least 12Gi.`},
		"the fastest": {evidence{rates: iops, settings: volume.Settings{Type: "io2", SizeGiB: 500, IOPS: 256000}}, "VolumeIOPSExceeded", "several claims"},
		"a new type":  {evidence{rates: iops, settings: volume.Settings{Type: "gp9", IOPS: 3000}}, "VolumeIOPSExceeded", "more iops"},
		"the instance too": {evidence{rates: over(usage.Exceeded{VolumeIOPS: 1e6, InstanceThroughput: 1e6}), node: "a", nodeTotal: Flow{9000, 600, 0}},
			"InstanceThroughputExceeded VolumeIOPSExceeded", "on a do 9000 IOPS and 600 MiB/s"},
		"Xen":            {evidence{rates: uncounted, settings: gp3}, "VolumeIOPSExceeded", `iops: "6000"`},
		"Xen, no limits": {evidence{rates: uncounted}, "", ""},
		"lately":         {evidence{rates: counted, settings: gp3, conditions: []usage.Condition{{Reason: usage.AtVolumeIOPS}}}, "VolumeIOPSExceeded", `iops: "6000"`},
		"a stall": {evidence{conditions: []usage.Condition{{Reason: usage.Stalled}}, status: volume.Status{Performance: volume.PerformanceStalled}},
			"IOPerformanceStalled", ""},
		"a restore": {evidence{status: volume.Status{Initializing: true, Performance: volume.PerformanceDegraded}}, "Initializing", "ends by itself"},
		"degraded":  {evidence{status: volume.Status{Performance: volume.PerformanceDegraded}}, "IOPerformanceDegraded", "in EBS"},
	} {
		findings := diagnose(c.evidence)
		var reasons []string
		for _, f := range findings {
			reasons = append(reasons, string(f.Reason))
		}
		if strings.Join(reasons, " ") != c.reasons || len(findings) > 0 && !strings.Contains(findings[0].Advice, c.advice) {
			t.Errorf("%s: %+v, want %q and %q", name, findings, c.reasons, c.advice)
		}
	}
}
