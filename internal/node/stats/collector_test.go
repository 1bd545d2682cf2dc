//go:build linux

package stats

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"unsafe"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

const readHistogramAt, writeHistogramAt = 512, 2056

func with(data []byte, offset int, words ...uint64) []byte {
	for i, word := range words {
		binary.LittleEndian.PutUint64(data[offset+8*i:], word)
	}
	return data
}

// samplePage is laid out by offset, apart from the struct that reads it.
func samplePage() []byte {
	data := with(make([]byte, pageSize), 0, 0x3C23B510, 10, 20, 4096, 8192, 1_500_000, 2_500_000, 1e6, 2e6, 3e6, 4e6, 7)
	with(data, readHistogramAt, 2, 0, 500, 6, 500, 1000, 4)
	return with(data, writeHistogramAt, 1, 0, 2000, 20)
}

// collectorOf has one volume for each device, named after it.
func collectorOf(read func(string) (*page, error), devices ...string) *collector {
	c := newCollector("i-1", func(context.Context) (volumes []host.Mounted, _ error) {
		for _, device := range devices {
			volumes = append(volumes, host.Mounted{ID: volume.ID("vol-" + device), Device: "/dev/" + device})
		}
		return volumes, nil
	}, newPages(), slog.New(slog.DiscardHandler))
	c.pages.read = read
	return c
}

// scrape returns each series of the volumes as text, by name and volume.
func scrape(t *testing.T, c *collector) map[string]string {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	got := map[string]string{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			if len(m.GetLabel()) < 2 {
				continue
			}
			text := fmt.Sprint(m.GetCounter().GetValue() + m.GetGauge().GetValue())
			if h := m.GetHistogram(); h != nil {
				text = fmt.Sprint(h.GetSampleCount(), " in ", h.GetSampleSum())
				for _, bucket := range h.GetBucket() {
					text += fmt.Sprint(", ", bucket.GetCumulativeCount(), " by ", bucket.GetUpperBound())
				}
			}
			got[strings.TrimPrefix(family.GetName(), "aws_ebs_csi_")+" "+m.GetLabel()[1].GetValue()] = text
		}
	}
	return got
}

func TestSeries(t *testing.T) {
	c := collectorOf(func(string) (*page, error) { return parse(samplePage()) }, "nvme1n1", "nvme1n1", "xvdaa", "")
	want := map[string]string{}
	for name, text := range map[string]string{
		"read_ops_total": "10", "write_ops_total": "20", "read_bytes_total": "4096", "write_bytes_total": "8192",
		"read_seconds_total": "1.5", "write_seconds_total": "2.5", "volume_queue_length": "7",
		"exceeded_iops_seconds_total": "1", "exceeded_tp_seconds_total": "2",
		"ec2_exceeded_iops_seconds_total": "3", "ec2_exceeded_tp_seconds_total": "4",
		"read_io_latency_seconds":  "10 in 1.5, 6 by 0.0005, 10 by 0.001",
		"write_io_latency_seconds": "20 in 2.5, 20 by 0.002",
	} {
		want[name+" vol-nvme1n1"] = text
	}
	if diff := cmp.Diff(want, scrape(t, c)); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
	if scrapes, failures := testutil.ToFloat64(c.scrapes), testutil.ToFloat64(c.failures); scrapes != 1 || failures != 0 {
		t.Errorf("counted %v scrapes and %v failures", scrapes, failures)
	}
}

func TestBadDiskCostsOnlyItsOwnSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hungReads atomic.Int32
		recovered := make(chan struct{})
		c := collectorOf(func(device string) (*page, error) {
			switch device {
			case "/dev/nvme1n1":
				hungReads.Add(1)
				<-recovered
			case "/dev/nvme2n1":
				return nil, unix.EIO
			}
			return parse(samplePage())
		}, "nvme1n1", "nvme2n1", "nvme3n1")

		for range 20 {
			if got := scrape(t, c); len(got) != len(volumeSeries) || got["read_ops_total vol-nvme3n1"] != "10" {
				t.Fatalf("got %v", got)
			}
		}
		if reads, failures := hungReads.Load(), testutil.ToFloat64(c.failures); reads != 1 || failures != 40 {
			t.Errorf("the hung disk was asked %d times, and %v failures were counted", reads, failures)
		}
		close(recovered)
		synctest.Wait()
		if got := scrape(t, c); got["read_ops_total vol-nvme1n1"] != "10" || hungReads.Load() != 2 {
			t.Errorf("the disk was not read anew once it answered: %v", got)
		}
	})
}

func TestAdminCommandIsTheKernels(t *testing.T) {
	var c adminCommand
	got := []uintptr{unsafe.Offsetof(c.namespace), unsafe.Offsetof(c.address), unsafe.Offsetof(c.length), unsafe.Offsetof(c.dword10), unsafe.Sizeof(c)}
	if want := []uintptr{4, 24, 36, 40, adminIoctl >> 16 & 0x3fff}; !cmp.Equal(got, want) {
		t.Errorf("offsets and size are %v, want %v", got, want)
	}

	file := filepath.Join(t.TempDir(), "nvme1n1")
	if err := os.WriteFile(file, samplePage(), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := readPage(file); !errors.As(err, new(unix.Errno)) {
		t.Errorf("a file that is no NVMe disk gave %v", err)
	}
}

var badPages = map[string][]byte{
	"only 0 bytes":    nil,
	"only 3599 bytes": samplePage()[:3599],
	"starts with 0x0": make([]byte, pageSize),
	"claims 65 bins":  with(samplePage(), readHistogramAt, 65),
	"out of order":    with(samplePage(), writeHistogramAt, 2, 0, 9, 1, 9, 8, 1),
	"overflows":       with(samplePage(), writeHistogramAt, 2, 0, 1, math.MaxUint64, 1, 2, 1),
}

func TestBadPagesAreRefused(t *testing.T) {
	for want, data := range badPages {
		if _, err := parse(data); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// FuzzPage holds that whatever is accepted makes histograms that Prometheus can use.
func FuzzPage(f *testing.F) {
	f.Add(samplePage())
	f.Add(with(samplePage(), readHistogramAt, 0))
	f.Add(with(samplePage(), readHistogramAt, 3, 0, 1, 5, 1, math.MaxUint64-1, 6, 1, math.MaxUint64, 7))
	for _, data := range badPages {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := parse(data)
		if err != nil {
			return
		}
		for _, h := range []*histogram{&p.ReadLatency, &p.WriteLatency} {
			total, buckets := h.cumulative()
			for bound, count := range buckets {
				for higher, more := range buckets {
					if count > total || higher > bound && more < count {
						t.Fatalf("not cumulative: %v of %d", buckets, total)
					}
				}
			}
		}
		if got := scrape(t, collectorOf(func(string) (*page, error) { return p, nil }, "nvme1n1")); len(got) != len(volumeSeries) {
			t.Fatalf("got %d series", len(got))
		}
	})
}
