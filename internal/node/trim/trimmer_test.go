//go:build linux

package trim

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

const day, pieceTime, pieces = 24 * time.Hour, time.Second, 3

type piece struct {
	id     volume.ID
	offset int64
	at     time.Time
}

// machine has volumes of three pieces, each of which takes a second.
type machine struct {
	disks []host.Disk

	mu      sync.Mutex
	trimmed []piece
	fail    func(piece) error
}

func newMachine(volumes int) *machine {
	m := &machine{fail: func(piece) error { return nil }}
	for n := range volumes {
		id := volume.ID(fmt.Sprintf("vol-%017x", n))
		m.disks = append(m.disks, host.Disk{Handle: id, ID: id, TrimPath: "/staging"})
	}
	return m
}

func (m *machine) Disks() ([]host.Disk, error) { return m.disks, nil }

func (m *machine) Trim(_ context.Context, id volume.ID, _ string, offset int64) (int64, error) {
	p := piece{id, offset, time.Now()}
	if err := m.fail(p); err != nil {
		return 0, err
	}
	time.Sleep(pieceTime)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.trimmed = append(m.trimmed, p)
	return (offset + 1) % pieces, nil
}

func (m *machine) runFor(t *testing.T, interval, duration time.Duration) *metrics {
	tr := &trimmer{host: m, interval: interval, log: slog.New(slog.DiscardHandler), metrics: newMetrics("i-1", m.Disks)}
	stop := kubetest.Start(t, tr.run)
	time.Sleep(duration)
	stop()
	return tr.metrics
}

func (m *machine) offsets(n int) (offsets []int64) {
	for _, p := range m.trimmed {
		if p.id == m.disks[n].ID {
			offsets = append(offsets, p.offset)
		}
	}
	return offsets
}

func TestVolumesAreSpreadOverTheIntervalAlsoAcrossRestarts(t *testing.T) {
	for _, restarts := range []int{1, 8} {
		synctest.Test(t, func(t *testing.T) {
			m := newMachine(25)
			m.disks[0].TrimPath = ""
			for range restarts {
				m.runFor(t, day, day/time.Duration(restarts))
			}
			for n := range m.disks {
				if got := m.offsets(n); n == 0 && got != nil || n > 0 && !slices.Equal(got, []int64{0, 1, 2}) {
					t.Errorf("%d starts: volume %d was trimmed at %v", restarts, n, got)
				}
			}
			hours := map[int]bool{}
			for i, p := range m.trimmed {
				hours[p.at.Hour()] = true
				if i > 0 && p.at.Sub(m.trimmed[i-1].at) < 10*pieceTime {
					t.Errorf("piece %d follows the one before after %v", i, p.at.Sub(m.trimmed[i-1].at))
				}
			}
			if len(hours) < 12 {
				t.Errorf("24 volumes were trimmed in only %d different hours", len(hours))
			}
		})
	}
}

func TestAFrozenOrFailingVolumeHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMachine(5)
		var thaw time.Time
		m.fail = func(p piece) error {
			if p.id == m.disks[0].ID && p.offset == 1 && thaw.IsZero() {
				thaw = p.at.Add(time.Minute)
			}
			switch {
			case p.id == m.disks[0].ID && p.at.Before(thaw), p.id == m.disks[1].ID:
				return host.ErrFrozen
			case p.id == m.disks[2].ID:
				return unix.EIO
			case p.id == m.disks[3].ID:
				return volume.NotFound.Errorf("it was unstaged")
			}
			return nil
		}
		m.disks[4].Activity.Discards = host.Requests{Count: 7, Bytes: 4096}
		metrics := m.runFor(t, day, day)
		for _, n := range []int{0, 4} {
			if got := m.offsets(n); !slices.Equal(got, []int64{0, 1, 2}) {
				t.Errorf("volume %d was trimmed at %v", n, got)
			}
		}
		if got := fmt.Sprint(metrics.errors); got != "map[vol-00000000000000001:1 vol-00000000000000002:1]" {
			t.Errorf("the errors are %s", got)
		}

		m.disks = m.disks[4:]
		if err := testutil.CollectAndCompare(metrics, strings.NewReader(`# HELP aws_ebs_csi_trim_ops_total Completed TRIM commands.
# TYPE aws_ebs_csi_trim_ops_total counter
aws_ebs_csi_trim_ops_total{instance_id="i-1",volume_id="vol-00000000000000004"} 7
`), "aws_ebs_csi_trim_ops_total"); err != nil || len(metrics.errors) != 1 {
			t.Errorf("%v, with the errors of %v", err, metrics.errors)
		}
	})
}

func TestAStalledDiskHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, recovers := newMachine(5), make(chan struct{})
		defer close(recovers)
		var calls atomic.Int32
		m.fail = func(p piece) error {
			if p.id != m.disks[0].ID {
				return nil
			}
			calls.Add(1)
			<-recovers
			return unix.EIO
		}
		m.runFor(t, day, 2*day)
		for n := 1; n < len(m.disks); n++ {
			if got := m.offsets(n); !slices.Equal(got, []int64{0, 1, 2, 0, 1, 2}) {
				t.Errorf("volume %d was trimmed at %v", n, got)
			}
		}
		if calls.Load() != 1 {
			t.Errorf("%d calls wait for the stalled disk", calls.Load())
		}
	})
}
