package autogrow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/record"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	gib = volume.GiB
	id  = volume.ID("vol-0000000a")
)

// fixture is a claim on a disk that fills, with a resizer that keeps EBS's rules.
type fixture struct {
	t      *testing.T
	api    *kubetest.API
	claim  *corev1.PersistentVolumeClaim
	config config
	stop   func()

	mu            sync.Mutex
	size, used    int64
	inodes        int64
	volumeType    volume.Type
	unreachable   bool
	modifications []time.Time
	optimized     time.Time
	wasFull       bool
	// others are more volumes on the node, which are just as full.
	others []volume.ID
	// skew is how far EC2's clock is ahead.
	skew    time.Duration
	latency time.Duration
	// requests holds the action and time of each request to EC2. Calls at the same moment share one.
	requests map[string]bool
}

func withFixture(t *testing.T, size, used int64, class, annotations metadata, test func(f *fixture)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		pv, claim := kubetest.Bound("data", id)
		claim.Annotations, claim.Spec.StorageClassName = annotations, new("class")
		claim.Spec.Resources.Requests, claim.Status.Capacity = kubetest.Size(quantity(size).String()), kubetest.Size(quantity(size).String())
		attachment := kubetest.Attachment(pv, "node")
		attachment.Status.Attached = true
		f := &fixture{t: t, claim: claim, size: size, used: used, volumeType: "gp3", requests: map[string]bool{}, stop: func() {}}
		f.api = kubetest.New(t, pv, claim, attachment, kubetest.Pod("db", "node", "data"),
			&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "class", Annotations: class}})
		f.config = config{
			Settings: defaultSettings(), Interval: time.Minute, Usage: f.usage, Cloud: f,
			Env: feature.Env{Events: f.api.Recorder(), Log: kubetest.Log(t)},
		}
		f.config.Settings.Mode = automation.Act
		f.restart()
		test(f)
	})
}

func (f *fixture) restart() {
	f.stop()
	f.config.Inventory = inventory.New(f.api.Clientset, f.api.Client)
	runner := feature.NewRunner(f.config.Env, driver.ControllerConfig{}, newGrower(f.config).spec())
	f.stop = kubetest.Start(f.t, func(ctx context.Context) { runner.Run(ctx, kubetest.AlwaysLead) })
}

func (f *fixture) usage(context.Context, string) (usage.Report, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.unreachable {
		return usage.Report{}, errors.New("connection refused")
	}
	report := usage.Report{Volumes: map[volume.ID]usage.Filesystem{id: {
		Bytes:  usage.Amount{Used: f.used, Available: f.size*97/100 - f.used},
		Inodes: usage.Amount{Used: f.inodes, Available: f.size/16384 - f.inodes},
	}}}
	for _, other := range f.others {
		report.Volumes[other] = report.Volumes[id]
	}
	return report, nil
}

func (f *fixture) request(action string) {
	f.set(func() { f.requests[fmt.Sprint(action, time.Now())] = true })
	time.Sleep(f.latency)
}

func (f *fixture) LastModification(context.Context, volume.ID) (m volume.Modification, _ error) {
	f.request("DescribeVolumesModifications")
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := len(f.modifications); n > 0 {
		m.Started, m.Unfinished = f.modifications[n-1], time.Now().Before(f.optimized)
		m.Percent = int(100 * time.Since(m.Started) / f.optimized.Sub(m.Started))
		m.Age, m.Started = time.Since(m.Started), m.Started.Add(f.skew)
	}
	return m, nil
}

func (f *fixture) Volumes(_ context.Context, ids []volume.ID) (map[volume.ID]volume.Volume, error) {
	f.request("DescribeVolumes")
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.volumeType == "" {
		return nil, errors.New("throttled")
	}
	found := map[volume.ID]volume.Volume{}
	for _, id := range ids {
		found[id] = volume.Volume{Settings: volume.Settings{Type: f.volumeType, SizeGiB: int32(f.size / gib)}}
	}
	return found, nil
}

func (f *fixture) set(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fixture) requested() int64 {
	claim, _ := kubetest.Read(f.api, f.claim)
	return claim.Spec.Resources.Requests.Storage().Value()
}

// fill writes so many GiB an hour, and resizes whenever EBS would allow it.
func (f *fixture) fill(perHour float64, period time.Duration) {
	for range period / time.Minute {
		kubetest.Pass(time.Minute)
		f.set(func() {
			if f.used += int64(perHour * float64(gib) / 60); f.used >= f.size*97/100 {
				f.used, f.wasFull = f.size*97/100, true
			}
			n := len(f.modifications)
			if want := f.requested(); want > f.size && !time.Now().Before(f.optimized) && (n < 4 || time.Since(f.modifications[n-4]) >= 24*time.Hour) {
				f.modifications, f.size = append(f.modifications, time.Now()), want
				f.optimized = time.Now().Add(10*time.Minute + time.Duration(f.used/gib)*6*time.Hour/1024)
				kubetest.Edit(f.api, f.claim, func(c *corev1.PersistentVolumeClaim) { c.Status.Capacity = c.Spec.Resources.Requests })
			}
		})
	}
}

func (f *fixture) wantRequest(size int64, writes int) {
	f.t.Helper()
	if got, all := f.requested(), f.api.Writes(); got != size || len(slices.DeleteFunc(all, func(w string) bool { return !strings.HasPrefix(w, "persistent") })) != writes {
		f.t.Errorf("the claim asks for %s after %q, want %s after %d writes", quantity(got), all, quantity(size), writes)
	}
}

func (f *fixture) wantEvent(text string) {
	f.t.Helper()
	if events := f.api.Events(); !slices.ContainsFunc(events, func(e string) bool { return strings.Contains(e, text) }) {
		f.t.Errorf("no Event says %q: %q", text, events)
	}
}

func TestOneCrossingMakesOneResize(t *testing.T) {
	withFixture(t, 100*gib, 70*gib, metadata{keyLimit: "1Ti"}, nil, func(f *fixture) {
		kubetest.Pass(2 * time.Hour)
		f.wantRequest(100*gib, 0)
		f.stop()
		f.used = 80 * gib
		// Neither a cache that lags, nor a resize that is slow, nor a new leader makes a second.
		f.restart()
		catchUp := f.api.Lag("persistentvolumeclaims")
		kubetest.Pass(10 * time.Minute)
		catchUp()
		f.restart()
		kubetest.Pass(10 * time.Minute)
		f.fill(0, time.Hour)
		f.wantRequest(125*gib, 1)
		f.wantEvent("AutoGrown: Cleat raised the request from 100Gi to 125Gi")
	})
}

func TestADiskNeverFillsOverDays(t *testing.T) {
	for name, c := range map[string]struct {
		size    int64
		perHour float64
		rule    metadata
	}{
		"slow":                     {100 * gib, 1, metadata{}},
		"a step lasts minutes":     {50 * gib, 20, metadata{keyStep: "1Gi"}},
		"optimizing takes all day": {4096 * gib, 50, metadata{keyStep: "1%", keyThreshold: "90%"}},
		"free space":               {100 * gib, 10, metadata{keyThreshold: "5Gi", keyStep: "5Gi"}},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, c.size, c.size/2, metadata{keyLimit: "64Ti"}, c.rule, func(f *fixture) {
				for range 9 {
					f.fill(c.perHour, 8*time.Hour)
					f.restart()
				}
				if f.wasFull || len(f.modifications) == 0 {
					t.Errorf("full: %v, after modifications at %v", f.wasFull, f.modifications)
				}
				if f.size > 2*f.used {
					t.Errorf("grew to %s for %d GiB of data", quantity(f.size), f.used/gib)
				}
			})
		})
	}
}

func TestGrowthStopsAtTheLimit(t *testing.T) {
	withFixture(t, 10*gib, 7*gib, metadata{keyLimit: "1Ti"}, metadata{keyLimit: "12Gi"}, func(f *fixture) {
		f.fill(1, 6*time.Hour)
		f.wantRequest(12*gib, 1)
		f.wantEvent("AutoGrowAtLimit")
	})
}

func TestGrowthStopsAtTheTypesMaximum(t *testing.T) {
	withFixture(t, 15360*gib, 14000*gib, metadata{keyLimit: "64Ti"}, nil, func(f *fixture) {
		f.set(func() { f.volumeType = "gp2" })
		f.fill(0, 5*time.Minute)
		f.wantRequest(16384*gib, 1)

		f.set(func() { f.optimized = time.Now() })
		f.fill(0, 5*time.Minute)
		f.wantRequest(16384*gib, 0)
		f.wantEvent("AutoGrowAtLimit: The volume is 88% full, and a gp2 volume can have no more than 16Ti")

		reported := f.api.Events()
		f.set(func() { f.volumeType = "" })
		f.fill(0, 5*time.Minute)
		kubetest.Want(f.t, "Events once EC2 does not answer about a known volume", f.api.Events(), reported...)
		f.restart()
		f.fill(0, 5*time.Minute)
		f.wantRequest(16384*gib, 0)
		f.wantEvent("AutoGrowFailed: The volume is 88% full, but EC2 has not said")

		f.set(func() { f.volumeType = "gp3" })
		f.fill(0, 5*time.Minute)
		f.wantRequest(20480*gib, 1)
	})
}

func TestGrowsThoughTheTypeIsNotKnown(t *testing.T) {
	for name, volumeType := range map[string]volume.Type{"EC2 does not answer": "", "a new type": "gp9", "an adaptive type": "gp3a"} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, 100*gib, 80*gib, metadata{keyLimit: "1Ti"}, nil, func(f *fixture) {
				f.set(func() { f.volumeType = volumeType })
				f.fill(0, 5*time.Minute)
				f.wantRequest(125*gib, 1)
			})
		})
	}
}

func TestAVolumeOfUnknownTypeStopsWhereAnyTypeDoes(t *testing.T) {
	withFixture(t, 15360*gib, 14000*gib, metadata{keyLimit: "64Ti"}, nil, func(f *fixture) {
		f.set(func() { f.volumeType = "" })
		f.fill(0, 5*time.Minute)
		f.wantRequest(16384*gib, 1)
	})
}

func TestAFastWriterGetsWhatLastsUntilTheNextChanceAndNoMore(t *testing.T) {
	const perHour = 125 * 3600.0 / 1024 // gp3's baseline
	withFixture(t, 100*gib, 0, metadata{keyLimit: "64Ti"}, nil, func(f *fixture) {
		f.fill(perHour, 15*time.Minute)
		// 100 GiB optimize for 35 minutes, in which 257 GiB are written.
		if got := f.requested(); got < 400*gib || got > 440*gib {
			t.Errorf("the claim asks for %s, want about 420Gi", quantity(got))
		}
		if f.fill(perHour, 12*time.Hour); f.wasFull {
			t.Errorf("it was full, after modifications at %v", f.modifications)
		}
	})
}

func TestOneBurstMakesOneStep(t *testing.T) {
	for name, c := range map[string]struct{ idle, lasts time.Duration }{
		"in its first minute":   {20 * time.Second, 0},
		"all through a minute":  {0, time.Minute},
		"after a quiet hour":    {time.Hour, 0},
		"slow, after some time": {6 * time.Minute, 90 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, gib, 60e6, metadata{keyLimit: "500Gi"}, nil, func(f *fixture) {
				f.config.Interval = 15 * time.Second
				f.restart()
				kubetest.Pass(c.idle)
				for range 10 {
					f.set(func() { f.used += 78e6 })
					kubetest.Pass(c.lasts / 10)
				}
				f.fill(0, 20*time.Minute)
				f.wantRequest(2*gib, 1)
			})
		})
	}
}

// Such a volume is full before its rate has lasted, and four plain steps would use up the day's modifications.
func TestASmallVolumeThatKeepsFillingUpGetsLargerSteps(t *testing.T) {
	withFixture(t, 10*gib, 0, metadata{keyLimit: "64Ti"}, nil, func(f *fixture) {
		f.fill(200, 3*time.Hour)
		if f.set(func() { f.wasFull = false }); len(f.modifications) > modificationQuota {
			t.Fatalf("modifications at %v", f.modifications)
		}
		if f.fill(200, 6*time.Hour); f.wasFull {
			t.Errorf("it is still full at %s, after modifications at %v", quantity(f.size), f.modifications)
		}
	})
}

func TestAnAnnotationCapsTheStep(t *testing.T) {
	for maxStep, want := range map[string]int64{"50%": 150 * gib, "10.5Gi": 110 * gib, "100Mi": 101 * gib} {
		t.Run(maxStep, func(t *testing.T) {
			withFixture(t, 100*gib, 0, metadata{keyLimit: "64Ti"}, metadata{keyMaxStep: maxStep}, func(f *fixture) {
				f.fill(400, 15*time.Minute)
				f.wantRequest(want, 1)
			})
		})
	}
}

func TestAClaimWithAStaleResizeStatusGrows(t *testing.T) {
	withFixture(t, 100*gib, 85*gib, metadata{keyLimit: "1Ti"}, nil, func(f *fixture) {
		kubetest.Edit(f.api, f.claim, kubetest.Resizing("100Gi", "100Gi", corev1.PersistentVolumeClaimNodeResizePending))
		kubetest.Pass(5 * time.Minute)
		f.wantRequest(125*gib, 1)
	})
}

func TestAVolumeThatIsAheadOfItsClaim(t *testing.T) {
	for limit, want := range map[string]int64{"1Ti": 375 * gib, "200Gi": 100 * gib} {
		t.Run(limit, func(t *testing.T) {
			withFixture(t, 100*gib, 0, metadata{keyLimit: limit}, nil, func(f *fixture) {
				f.stop()
				f.size, f.used = 300*gib, 250*gib
				f.restart()
				f.fill(0, time.Hour)
				if want == 100*gib {
					f.wantRequest(want, 0)
					f.wantEvent("AutoGrowAtLimit")
				} else {
					f.wantRequest(want, 1)
				}
			})
		})
	}
}

func TestARefusedRequestIsNotRepeatedAtEveryPass(t *testing.T) {
	withFixture(t, 100*gib, 85*gib, metadata{keyLimit: "1Ti"}, nil, func(f *fixture) {
		f.stop()
		var tries atomic.Int32
		var relented atomic.Bool
		f.api.PrependReactor("patch", "persistentvolumeclaims", func(clienttesting.Action) (bool, runtime.Object, error) {
			tries.Add(1)
			return !relented.Load(), nil, apierrors.NewForbidden(corev1.Resource("persistentvolumeclaims"), "data", errors.New("exceeded quota"))
		})
		f.config.Interval = 15 * time.Second
		f.restart()
		kubetest.Pass(10 * time.Minute)
		if got, events := tries.Load(), f.api.Events(); got != 5 || len(events) != 1 {
			t.Errorf("%d tries made the Events %q, want 5 and one Event", got, events)
		}
		f.wantEvent("exceeded quota")
		relented.Store(true)
		kubetest.Pass(retryRefused)
		f.wantRequest(125*gib, 1)
	})
}

func TestARefusalIsNotReportedAgainAfterAWaitForTheCap(t *testing.T) {
	withFixture(t, 100*gib, 85*gib, metadata{keyLimit: "1Ti"}, nil, func(f *fixture) {
		f.stop()
		for _, name := range []string{"second", "third"} {
			pv, claim := kubetest.Bound(name, id)
			claim.Spec.StorageClassName, claim.Spec.Resources, claim.Status.Capacity = f.claim.Spec.StorageClassName, f.claim.Spec.Resources, f.claim.Status.Capacity
			attachment := kubetest.Attachment(pv, name)
			attachment.Status.Attached = true
			f.api.Put(pv)
			f.api.Put(claim)
			f.api.Put(attachment)
			f.api.Put(kubetest.Pod(name, name, name))
		}
		f.api.PrependReactor("patch", "persistentvolumeclaims", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, nil, apierrors.NewForbidden(corev1.Resource("persistentvolumeclaims"), "", errors.New("exceeded quota"))
		})
		events := record.NewFakeRecorder(100) // the real one folds repeats into one Event
		f.config.Settings.PerMinute, f.config.Interval, f.config.Events = 1, 15*time.Second, events
		f.restart()
		kubetest.Pass(kube.RepeatEventAfter - time.Minute)
		if got := len(events.Events); got < 2 || got > 3 {
			t.Errorf("%d Events, want one for each claim that had a turn", got)
		}
	})
}

func TestInodesGrowAVolume(t *testing.T) {
	withFixture(t, 16*gib, gib, nil, metadata{keyLimit: "1Ti", keyInodeThreshold: "90%"}, func(f *fixture) {
		f.stop()
		f.inodes = 1_000_000
		f.restart()
		f.fill(0, time.Hour)
		f.wantRequest(20*gib, 1)
	})
}

func TestWarnsWhenItCannotActInTime(t *testing.T) {
	withFixture(t, 1024*gib, 900*gib, nil, metadata{keyLimit: "8Ti"}, func(f *fixture) {
		f.set(func() {
			f.modifications, f.optimized = []time.Time{time.Now().Add(-time.Hour)}, time.Now().Add(5*time.Hour)
		}) // someone else's
		f.fill(50, time.Hour)
		f.wantRequest(1024*gib, 0)
		f.wantEvent("but EBS allows its next modification only in about 5h")
		f.fill(50, 4*time.Hour+2*time.Minute)
		if f.requested() == 1024*gib {
			t.Error("it did not grow once EBS allowed it")
		}
	})
}

func TestClaimsThatAreLeftAlone(t *testing.T) {
	for event, annotations := range map[string]metadata{
		"AutoGrowInvalid":  {keyThreshold: "80"},
		"AutoGrowReported": {keyMode: "report"},
		"":                 {"resize.topolvm.io/storage_limit": "100Gi"},
		" ":                {keyMode: "off"},
		"  ":               {"ebs.csi.aws.com/Auto-Grow": "Off"},
	} {
		t.Run(event, func(t *testing.T) {
			withFixture(t, 10*gib, 9*gib, metadata{keyLimit: "1Ti"}, annotations, func(f *fixture) {
				f.fill(0, 10*time.Minute)
				f.wantRequest(10*gib, 0)
				if strings.TrimSpace(event) == "" {
					kubetest.Want(t, "Events", f.api.Events())
				} else {
					f.wantEvent(event)
				}
			})
		})
	}
}

func TestWarnsWhenItCannotMeasure(t *testing.T) {
	withFixture(t, 10*gib, gib, metadata{keyLimit: "1Ti"}, nil, func(f *fixture) {
		f.set(func() { f.unreachable = true })
		kubetest.Pass(2 * time.Minute)
		kubetest.Want(t, "Events during a short gap", f.api.Events())
		kubetest.Pass(unmeasuredGrace)
		f.wantEvent("AutoGrowUnmeasured: Auto-grow cannot see how full the volume is: connection refused")
	})
}
