package health

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/pkg/volume"
)

// maxSeries bounds the conditions that are exported with their volume. The counts are always whole.
const maxSeries = 500

var (
	unhealthyDesc = prometheus.NewDesc("cleat_unhealthy_volumes",
		"Volumes with which EC2 finds something wrong.", []string{"reason"}, nil)
	conditionDesc = prometheus.NewDesc("cleat_volume_condition",
		"1 for each thing that EC2 finds wrong with a volume, up to the worst 500.", []string{"volume_id", "claim_namespace", "claim", "reason"}, nil)
	multiAZDesc = prometheus.NewDesc("cleat_multi_az_volumes",
		"Multi-AZ volumes, by the state of their standby and their readiness for a failover.", []string{"replication", "readiness"}, nil)
)

// collector exports nothing on a replica that does not lead.
type collector struct{ *watcher }

func (collector) Describe(descs chan<- *prometheus.Desc) {
	descs <- unhealthyDesc
	descs <- conditionDesc
	descs <- multiAZDesc
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	if !c.leading.Load() {
		return
	}
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	counts := make([]int, len(kinds))
	for i, condition := range c.checker.all() {
		if counts[condition.rank]++; i < maxSeries {
			claim := c.claimOf(condition.id)
			gauge(conditionDesc, 1, string(condition.id), claim.Namespace, claim.Name, string(kinds[condition.rank].reason))
		}
	}
	for rank, count := range counts {
		gauge(unhealthyDesc, count, string(kinds[rank].reason))
	}
	for r, count := range c.checker.countStandbys() {
		gauge(multiAZDesc, count, cmp.Or(string(r.State), "unknown"), cmp.Or(string(r.Readiness), "unknown"))
	}
}

// claimOf is the same at each scrape, also if several PersistentVolumes name the volume.
func (c collector) claimOf(id volume.ID) (claim volume.Claim) {
	first := ""
	for v := range c.env.Inventory.VolumesWithID(id) {
		if c.env.Inventory.ClaimFor(v) != nil && (first == "" || v.Name < first) {
			first, claim = v.Name, v.Claim
		}
	}
	return claim
}
