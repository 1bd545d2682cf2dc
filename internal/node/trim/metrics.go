//go:build linux

package trim

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

var (
	labels     = []string{"instance_id", "volume_id"}
	opsDesc    = prometheus.NewDesc("aws_ebs_csi_trim_ops_total", "Completed TRIM commands.", labels, nil)
	bytesDesc  = prometheus.NewDesc("cleat_node_trimmed_bytes_total", "Bytes that completed TRIM commands covered. Free space may be trimmed more than once.", labels, nil)
	errorsDesc = prometheus.NewDesc("cleat_node_trim_errors_total", "Trims of the filesystem that were given up.", labels, nil)
)

// metrics has the kernel's counts of what reached each disk. What FITRIM returns is only an upper bound.
type metrics struct {
	instance volume.InstanceID
	disks    func() ([]host.Disk, error)

	mu     sync.Mutex
	errors map[volume.ID]float64
}

func newMetrics(instance volume.InstanceID, disks func() ([]host.Disk, error)) *metrics {
	return &metrics{instance: instance, disks: disks, errors: map[volume.ID]float64{}}
}

func (m *metrics) countError(id volume.ID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.errors[id]++
}

// Describe is part of prometheus.Collector.
func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	out <- opsDesc
	out <- bytesDesc
	out <- errorsDesc
}

// Collect is part of prometheus.Collector. It forgets the volumes that have left.
func (m *metrics) Collect(out chan<- prometheus.Metric) {
	all, err := m.disks()
	if err != nil {
		out <- prometheus.NewInvalidMetric(opsDesc, err)
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	present := map[volume.ID]float64{}
	for _, d := range all {
		discards := d.Activity.Discards
		if _, twice := present[d.ID]; twice || d.ID == "" || d.TrimPath == "" && discards.Count == 0 {
			continue
		}
		present[d.ID] = m.errors[d.ID]
		for desc, value := range map[*prometheus.Desc]float64{opsDesc: float64(discards.Count), bytesDesc: float64(discards.Bytes), errorsDesc: present[d.ID]} {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value, string(m.instance), string(d.ID))
		}
	}
	m.errors = present
}
