//go:build linux

package stats

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// Listing the volumes and reading the disks each get this long, which keeps a scrape under Prometheus's usual ten seconds.
const stepTimeout = 4 * time.Second

type series struct {
	desc   *prometheus.Desc
	metric func(desc *prometheus.Desc, p *page, labels ...string) prometheus.Metric
}

func newSeries(name, help string, metric func(*prometheus.Desc, *page, ...string) prometheus.Metric) series {
	return series{prometheus.NewDesc(name, help, []string{"instance_id", "volume_id"}, nil), metric}
}

func scalar(name, help string, kind prometheus.ValueType, value func(*page) float64) series {
	return newSeries(name, help, func(desc *prometheus.Desc, p *page, labels ...string) prometheus.Metric {
		return prometheus.MustNewConstMetric(desc, kind, value(p), labels...)
	})
}

func counter(name, help string, value func(*page) float64) series {
	return scalar(name, help, prometheus.CounterValue, value)
}

func latency(name, help string, value func(*page) (h *histogram, sum uint64)) series {
	return newSeries(name, help, func(desc *prometheus.Desc, p *page, labels ...string) prometheus.Metric {
		h, sum := value(p)
		total, buckets := h.cumulative()
		return prometheus.MustNewConstHistogram(desc, total, seconds(sum), buckets, labels...)
	})
}

var volumeSeries = []series{
	counter("aws_ebs_csi_read_ops_total", "Completed reads.", func(p *page) float64 { return float64(p.ReadOps) }),
	counter("aws_ebs_csi_write_ops_total", "Completed writes.", func(p *page) float64 { return float64(p.WriteOps) }),
	counter("aws_ebs_csi_read_bytes_total", "Bytes read.", func(p *page) float64 { return float64(p.ReadBytes) }),
	counter("aws_ebs_csi_write_bytes_total", "Bytes written.", func(p *page) float64 { return float64(p.WriteBytes) }),
	counter("aws_ebs_csi_read_seconds_total", "Time that completed reads took.", func(p *page) float64 { return seconds(p.ReadTime) }),
	counter("aws_ebs_csi_write_seconds_total", "Time that completed writes took.", func(p *page) float64 { return seconds(p.WriteTime) }),
	counter("aws_ebs_csi_exceeded_iops_seconds_total", "Time that demand was over the volume's IOPS.",
		func(p *page) float64 { return seconds(p.OverVolumeIOPS) }),
	counter("aws_ebs_csi_exceeded_tp_seconds_total", "Time that demand was over the volume's throughput.",
		func(p *page) float64 { return seconds(p.OverVolumeThroughput) }),
	counter("aws_ebs_csi_ec2_exceeded_iops_seconds_total", "Time that demand was over the instance's IOPS.",
		func(p *page) float64 { return seconds(p.OverInstanceIOPS) }),
	counter("aws_ebs_csi_ec2_exceeded_tp_seconds_total", "Time that demand was over the instance's throughput.",
		func(p *page) float64 { return seconds(p.OverInstanceThroughput) }),
	scalar("aws_ebs_csi_volume_queue_length", "Reads and writes that wait to complete.", prometheus.GaugeValue,
		func(p *page) float64 { return float64(p.QueueLength) }),
	latency("aws_ebs_csi_read_io_latency_seconds", "Time that a read took.",
		func(p *page) (*histogram, uint64) { return &p.ReadLatency, p.ReadTime }),
	latency("aws_ebs_csi_write_io_latency_seconds", "Time that a write took.",
		func(p *page) (*histogram, uint64) { return &p.WriteLatency, p.WriteTime }),
}

// collector exports the I/O statistics that EBS keeps in each NVMe disk, under the names that
// aws-ebs-csi-driver gives them. It reads the disks of the mounted volumes on each scrape.
type collector struct {
	instance volume.InstanceID
	volumes  func(context.Context) ([]host.Mounted, error)
	pages    *pages
	log      *slog.Logger

	scrapes, failures prometheus.Counter
	duration          prometheus.Histogram

	// scrape lets one scrape run at a time, and guards the rest.
	scrape      sync.Mutex
	lastFailure string
}

// newCollector returns a collector for the volumes that are listed.
func newCollector(instance volume.InstanceID, volumes func(context.Context) ([]host.Mounted, error), source *pages, log *slog.Logger) *collector {
	labels := prometheus.Labels{"instance_id": string(instance)}
	return &collector{
		instance: instance, volumes: volumes, pages: source, log: log,
		scrapes: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "aws_ebs_csi_nvme_collector_scrapes_total", Help: "Scrapes of the NVMe statistics.", ConstLabels: labels,
		}),
		failures: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "aws_ebs_csi_nvme_collector_errors_total", Help: "Failures to list the volumes or to read one's statistics.", ConstLabels: labels,
		}),
		duration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "aws_ebs_csi_nvme_collector_duration_seconds", Help: "Time to read the statistics of all volumes.", ConstLabels: labels,
			Buckets: append([]float64{0.001, 0.0025}, prometheus.DefBuckets...),
		}),
	}
}

// Describe is part of prometheus.Collector.
func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, s := range volumeSeries {
		out <- s.desc
	}
	out <- c.scrapes.Desc()
	out <- c.failures.Desc()
	out <- c.duration.Desc()
}

// Collect is part of prometheus.Collector. A disk that fails or hangs loses only its own series.
func (c *collector) Collect(out chan<- prometheus.Metric) {
	c.scrape.Lock()
	defer c.scrape.Unlock()
	start := time.Now()
	pages, failures := c.readAll()
	for id, p := range pages {
		for _, s := range volumeSeries {
			out <- s.metric(s.desc, p, string(c.instance), string(id))
		}
	}

	failure := ""
	if err := errors.Join(failures...); err != nil {
		if failure = err.Error(); failure != c.lastFailure {
			c.log.Warn("reading NVMe statistics", "error", err)
		}
	}
	c.lastFailure = failure
	c.scrapes.Inc()
	c.failures.Add(float64(len(failures)))
	c.duration.Observe(time.Since(start).Seconds())
	out <- c.scrapes
	out <- c.failures
	out <- c.duration
}

func (c *collector) readAll() (pages map[volume.ID]*page, failures []error) {
	ctx, cancel := context.WithTimeout(context.Background(), stepTimeout)
	defer cancel()
	volumes, err := c.volumes(ctx)
	if err != nil {
		return nil, []error{fmt.Errorf("listing the volumes: %w", err)}
	}

	var ids []volume.ID
	reads := map[volume.ID]*reading{}
	for _, v := range volumes {
		if a := (attachment{v.ID, v.Device}); a.hasPage() && reads[v.ID] == nil {
			ids, reads[v.ID] = append(ids, v.ID), c.pages.start(a)
		}
	}
	ctx, cancel = context.WithTimeout(context.Background(), stepTimeout)
	defer cancel()
	pages = map[volume.ID]*page{}
	for _, id := range ids {
		p, err := reads[id].wait(ctx)
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", id, err))
			continue
		}
		pages[id] = p
	}
	return pages, failures
}
