//go:build linux

package stats

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/node"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

const data volume.ID = "vol-0123456789abcdef0"

// watched is a monitor with one volume, which has a claim.
type watched struct {
	*monitor
	t       *testing.T
	api     *kubetest.API
	service *driver.Node

	mu    sync.Mutex
	disks []host.Disk
	page  page
	reads []time.Time
}

func watch(t *testing.T) *watched {
	pv, claim := kubetest.Bound("data", data)
	va := kubetest.Attachment(pv, "worker")
	va.Name = kube.AttachmentName(keys.Driver{}, data, "worker")
	w := &watched{t: t, api: kubetest.New(t, pv, claim, va), disks: []host.Disk{{Handle: data, ID: data, Device: "/dev/nvme1n1"}}}
	source := newPages()
	source.read = func(string) (p *page, _ error) {
		w.change(func() { p, w.reads = new(w.page), append(w.reads, time.Now()) })
		return p, nil
	}
	w.monitor = newMonitor(func() (all []host.Disk, _ error) {
		w.change(func() { all = slices.Clone(w.disks) })
		return all, nil
	}, source, slog.New(slog.DiscardHandler), prometheus.NewRegistry())
	w.service = driver.NewNode(driver.NodeConfig{Health: w.monitor})
	kubetest.StartTask(t, w.recordEvents(&node.Cluster{Client: w.api.Client, Node: "worker", Events: w.api.Recorder()}))
	kubetest.StartTask(t, w.run)
	kubetest.Pass(time.Millisecond)
	return w
}

func (w *watched) change(edit func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	edit()
}

// each makes a change in every second of a time.
func (w *watched) each(duration time.Duration, edit func(*host.Activity, *page)) {
	for range duration / time.Second {
		w.change(func() { edit(&w.disks[0].Activity, &w.page) })
		kubetest.Pass(time.Second)
	}
}

// want checks that the call, the report and the metric agree on the conditions.
func (w *watched) want(conditions ...string) {
	w.t.Helper()
	reply, err := w.service.NodeGetVolumeHealth(w.t.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: string(data)})
	report, reportErr := w.report(w.t.Context())
	if err != nil || reportErr != nil {
		w.t.Fatal(err, reportErr)
	}
	var got []string
	for _, entry := range reply.GetVolumeHealth().GetHealthStatuses() {
		got = append(got, fmt.Sprint(entry.GetStatus(), " ", entry.GetReason()))
	}
	if !slices.Equal(got, conditions) || len(report.Volumes[data].Conditions) != len(got) || testutil.CollectAndCount(w.gauge) != len(got) {
		w.t.Fatalf("got %q and %+v, want %q", got, report.Volumes[data].Conditions, conditions)
	}
}

func (w *watched) wantEvents(want ...string) {
	w.t.Helper()
	kubetest.Pass(time.Millisecond)
	list, err := w.api.Client.Events("").List(context.Background(), metav1.ListOptions{})
	if err != nil {
		w.t.Fatal(err)
	}
	var got []string
	for _, e := range list.Items {
		got = append(got, fmt.Sprint(e.InvolvedObject.Kind, " ", e.Type, " ", e.Reason, " ", e.Count))
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		w.t.Fatalf("the Events are %q, want %q", got, want)
	}
}

func (w *watched) wantUnknown() {
	w.t.Helper()
	_, err := w.service.NodeGetVolumeHealth(w.t.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: string(data)})
	if series := testutil.CollectAndCount(w.gauge); status.Code(err) != codes.NotFound || series != 0 {
		w.t.Fatalf("got %v and %d series", err, series)
	}
}

const stalled, recovered = "PersistentVolumeClaim Warning IOPerformanceStalled 1", "PersistentVolumeClaim Normal VolumeRecovered 1"

func TestAQueueWithNoCompletionsIsAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t)
		w.each(time.Minute, func(*host.Activity, *page) {})
		w.want()
		// A slow disk is not a stalled one.
		for range 6 {
			w.each(time.Second, func(a *host.Activity, _ *page) { a.InFlight, a.Writes.Count = 64, a.Writes.Count+1 })
			kubetest.Pass(12 * time.Second)
		}
		w.wantEvents()

		w.each(time.Second, func(a *host.Activity, _ *page) { a.Writes.Count++ })
		kubetest.Pass(20 * time.Second)
		w.want("INACCESSIBLE IOPerformanceStalled")
		reads := len(w.reads)
		w.each(5*time.Minute, func(a *host.Activity, _ *page) { a.InFlight = 0 }) // The controller is being reset.
		w.want("INACCESSIBLE IOPerformanceStalled")
		w.wantEvents(stalled)
		if report, _ := w.report(t.Context()); len(w.reads) != reads || report.Volumes[data].Counters.Source != usage.FromKernel {
			t.Errorf("the stalled disk was asked for its log page %d times", len(w.reads)-reads)
		}

		w.each(sampleInterval, func(a *host.Activity, _ *page) { a.Flushes++ })
		w.want()
		w.wantEvents(recovered, stalled)
	})
}

func TestAStallThatEndsWithTheDiskIsNoRecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t)
		w.each(30*time.Second, func(a *host.Activity, _ *page) { a.InFlight = 1 })
		w.change(func() { w.disks[0] = host.Disk{Handle: data, ID: data} })
		kubetest.Pass(sampleInterval)
		w.want("INACCESSIBLE DeadMount")
		w.change(func() { w.disks = nil })
		kubetest.Pass(sampleInterval)
		w.wantUnknown()
		w.wantEvents(stalled)
	})
}

func TestADeadMountLastsUntilTheMountAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t)
		w.ObserveMounts([]host.Mounted{{Handle: data, Dead: "its disk fails reads"}})
		w.ObserveMounts([]host.Mounted{{Handle: data}})
		kubetest.Pass(time.Minute)
		w.want("INACCESSIBLE DeadMount")
		w.ObserveMounts([]host.Mounted{{Handle: data, Usage: host.Usage{TotalBytes: 1}}})
		w.want()
		w.wantEvents(recovered)
	})
}

func TestOnlySustainedDemandIsHeldAtALimit(t *testing.T) {
	for reason, counter := range map[string]func(*page) *uint64{
		"VolumeIOPSExceeded":         func(p *page) *uint64 { return &p.OverVolumeIOPS },
		"VolumeThroughputExceeded":   func(p *page) *uint64 { return &p.OverVolumeThroughput },
		"InstanceIOPSExceeded":       func(p *page) *uint64 { return &p.OverInstanceIOPS },
		"InstanceThroughputExceeded": func(p *page) *uint64 { return &p.OverInstanceThroughput },
	} {
		synctest.Test(t, func(t *testing.T) {
			w := watch(t)
			over := func(duration time.Duration, percent uint64) {
				w.each(duration, func(_ *host.Activity, p *page) { *counter(p) += percent * 10_000 })
			}
			for range 3 {
				over(25*time.Second, 100)
				over(45*time.Second, 0)
			}
			over(3*time.Minute, 40)
			w.wantEvents()

			over(100*time.Second, 80)
			over(3*time.Minute, 20) // It does not flap around the share at which it began.
			w.want("DEGRADED " + reason)
			storage, err := w.service.NodeGetStorageHealth(t.Context(), &csi.NodeGetStorageHealthRequest{})
			if got := storage.GetBackendHealth(); err != nil || (len(got) == 1 && got[0].GetReason() == reason) != (reason[0] == 'I') {
				t.Errorf("%s: the storage's health is %v, %v", reason, got, err)
			}
			over(100*time.Second, 5)
			w.want()
			w.wantEvents(recovered, "PersistentVolumeClaim Warning "+reason+" 1")
		})
	}
}

func TestAFailedStageIsACondition(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t)
		w.change(func() { w.disks = nil })
		w.ObserveStage(data, errors.New("no named cause"))
		w.wantUnknown()
		for _, end := range []func(){func() { w.ObserveStage(data, nil) }, func() { kubetest.Pass(failedStageTTL) }} {
			w.ObserveStage(data, volume.Blocked.Because(volume.DiskRefused, "it holds LUKS"))
			kubetest.Pass(2 * time.Minute)
			w.want("INACCESSIBLE DiskRefused")
			end()
			w.wantUnknown()
		}
		w.wantEvents()
	})
}

func TestANewStageEndsADeadMount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t)
		w.ObserveMounts([]host.Mounted{{Handle: data, ID: data, Dead: "its filesystem has shut down"}})
		w.want("INACCESSIBLE DeadMount")
		w.ObserveStage(data, nil)
		w.want()
	})
}

func TestAScrapeLeavesAStalledDiskAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t)
		c := newCollector("i-1", w.answering(func(context.Context) ([]host.Mounted, error) {
			return []host.Mounted{{Handle: data, ID: data, Device: "/dev/nvme1n1"}}, nil
		}), w.pages, w.log)
		if pages, _ := c.readAll(); len(pages) != 1 {
			t.Errorf("a working disk gives %d pages", len(pages))
		}
		w.each(stallAfter, func(a *host.Activity, _ *page) { a.InFlight = 1 })
		before := len(w.reads)
		if c.readAll(); len(w.reads) != before {
			t.Error("the scrape sent a command to the stalled disk")
		}
	})
}

func TestAllReadersShareOneLogPageASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t)
		sample, _ := parse(samplePage())
		w.change(func() { w.page = *sample })
		c := newCollector("i-1", func(context.Context) ([]host.Mounted, error) {
			return []host.Mounted{{ID: data, Device: "/dev/nvme1n1"}}, nil
		}, w.pages, w.log)
		var report usage.IOReport
		for range 200 {
			c.readAll()
			report, _ = w.report(t.Context())
			kubetest.Pass(170 * time.Millisecond)
		}
		for i := 1; i < len(w.reads); i++ {
			if gap := w.reads[i].Sub(w.reads[i-1]); gap < time.Second || gap > 2*time.Second {
				t.Fatalf("read %d came %v after the one before", i, gap)
			}
		}
		got := report.Volumes[data].Counters
		want := &usage.Counters{
			Time: got.Time, Source: usage.FromEBS, QueueLength: 7,
			Read: usage.Transfers{Ops: 10, Bytes: 4096, Microseconds: 1_500_000}, Write: usage.Transfers{Ops: 20, Bytes: 8192, Microseconds: 2_500_000},
			Exceeded: &usage.Exceeded{VolumeIOPS: 1e6, VolumeThroughput: 2e6, InstanceIOPS: 3e6, InstanceThroughput: 4e6},
		}
		if diff := cmp.Diff(want, got); diff != "" || !slices.ContainsFunc(w.reads, got.Time.Equal) {
			t.Errorf("read at %v: %s", got.Time, diff)
		}
	})
}
