//go:build linux

package stats

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	sampleInterval = 5 * time.Second
	// failedStageTTL ends the condition of a stage that kubelet has stopped trying. It tries every two minutes, and may send no unstage.
	failedStageTTL = 5 * time.Minute
)

// monitor keeps the conditions of the node's volumes, and reports each change. It implements driver.NodeHealth.
type monitor struct {
	disks  func() ([]host.Disk, error)
	pages  *pages
	notify func(volume.ID, volume.Notice)
	log    *slog.Logger
	gauge  *prometheus.GaugeVec

	mu sync.Mutex
	// Each is by handle. The conditions follow from the other three.
	mounted      map[volume.ID]*diskHealth
	dead         map[volume.ID]string
	failedStages map[volume.ID]failedStage
	conditions   map[volume.ID][]condition
}

type failedStage struct {
	volume.Notice
	at time.Time
}

type condition struct {
	volume.Notice
	since, notified time.Time
}

func newMonitor(disks func() ([]host.Disk, error), source *pages, log *slog.Logger, metrics prometheus.Registerer) *monitor {
	return &monitor{
		disks: disks, pages: source, notify: func(volume.ID, volume.Notice) {}, log: log,
		gauge: promauto.With(metrics).NewGaugeVec(prometheus.GaugeOpts{
			Name: "cleat_node_volume_condition",
			Help: "1 for each thing that is wrong with a volume, as its node sees it.",
		}, []string{"volume_id", "reason"}),
		dead: map[volume.ID]string{}, failedStages: map[volume.ID]failedStage{}, conditions: map[volume.ID][]condition{},
	}
}

func (m *monitor) run(ctx context.Context) error {
	for ctx.Err() == nil {
		// On an error, keep the last result. The CSI calls that need the mount table report the cause.
		if all, err := m.disks(); err == nil {
			m.sample(all)
		}
		_ = sleep.For(ctx, sampleInterval) // It fails only when ctx ends.
	}
	return nil
}

func (m *monitor) sample(all []host.Disk) {
	m.mu.Lock()
	defer m.mu.Unlock()
	mounted := make(map[volume.ID]*diskHealth, len(all))
	for _, disk := range all {
		d, now := m.mounted[disk.Handle], attachment{disk.ID, disk.Device}
		if d != nil && d.device != "" && now.device == "" {
			m.dead[disk.Handle] = "its disk is gone" // ObserveMounts would say so later, and a stall would seem to have ended.
		}
		if d == nil || d.attachment != now {
			d = &diskHealth{attachment: now}
		}
		d.observe(disk.Activity)
		d.followLimits(m.pages)
		mounted[disk.Handle] = d
	}
	m.mounted = mounted
	maps.DeleteFunc(m.dead, func(handle volume.ID, _ string) bool { return mounted[handle] == nil })
	maps.DeleteFunc(m.failedStages, func(_ volume.ID, f failedStage) bool { return time.Since(f.at) >= failedStageTTL })
	for handle := range m.conditions {
		if mounted[handle] == nil {
			m.update(handle)
		}
	}
	for handle := range mounted {
		m.update(handle)
	}
}

// answering wraps a list of volumes, and leaves out those whose log page must not be asked for.
func (m *monitor) answering(list func(context.Context) ([]host.Mounted, error)) func(context.Context) ([]host.Mounted, error) {
	return func(ctx context.Context) ([]host.Mounted, error) {
		volumes, err := list(ctx)
		m.mu.Lock()
		defer m.mu.Unlock()
		return slices.DeleteFunc(slices.Clone(volumes), func(v host.Mounted) bool {
			d := m.mounted[v.Handle]
			return d != nil && !d.answers()
		}), err
	}
}

// ObserveMounts implements driver.NodeHealth.
func (m *monitor) ObserveMounts(volumes []host.Mounted) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range volumes {
		// A mount that did not answer stays as it was.
		if v.Dead != "" {
			m.dead[v.Handle] = v.Dead
		} else if v.Usage.TotalBytes > 0 {
			delete(m.dead, v.Handle)
		}
		if m.mounted[v.Handle] != nil {
			m.update(v.Handle)
		}
	}
}

// ObserveStage implements driver.NodeHealth. A wait, or a failure with no named cause, says nothing of the volume.
func (m *monitor) ObserveStage(handle volume.ID, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil {
		delete(m.failedStages, handle)
		delete(m.dead, handle) // It may have been mounted afresh between two samples.
	} else if reason := volume.ReasonOf(err); reason != "" && reason != volume.WaitingForDisk {
		m.failedStages[handle] = failedStage{volume.NoticeOf(err), time.Now()}
	}
	m.update(handle)
}

// update works out a volume's conditions, and reports those that began or ended.
func (m *monitor) update(handle volume.ID) {
	var counted []volume.Notice
	if d := m.mounted[handle]; d != nil {
		counted = d.conditions()
	}
	// The Node service records the Events of these two itself.
	all := slices.Clone(counted)
	if cause, dead := m.dead[handle]; dead {
		all = append(all, volume.Notice{Reason: usage.DeadMount, Message: host.DeadMountMessage(handle, cause)})
	}
	if f, failed := m.failedStages[handle]; failed && !slices.ContainsFunc(all, func(n volume.Notice) bool { return n.Reason == f.Reason }) {
		all = append(all, f.Notice)
	}

	ended := m.conditions[handle]
	delete(m.conditions, handle)
	for i, notice := range all {
		c := condition{since: time.Now()}
		if at := slices.IndexFunc(ended, func(old condition) bool { return old.Reason == notice.Reason }); at >= 0 {
			c = ended[at]
			ended = slices.Delete(ended, at, at+1)
		}
		if c.Notice = notice; i < len(counted) && time.Since(c.notified) >= kube.RepeatEventAfter {
			c.notified = time.Now()
			m.log.Warn("a volume is unhealthy", "volume", handle, "reason", notice.Reason)
			m.notify(handle, notice)
		}
		m.gauge.WithLabelValues(string(handle), string(notice.Reason)).Set(1)
		m.conditions[handle] = append(m.conditions[handle], c)
	}
	for _, c := range ended {
		m.gauge.DeleteLabelValues(string(handle), string(c.Reason))
		// A volume that has left, or whose mount has died, has not recovered.
		if _, dead := m.dead[handle]; m.mounted[handle] != nil && !dead && (!c.notified.IsZero() || c.Reason == usage.DeadMount) {
			m.log.Info("a volume has recovered", "volume", handle, "reason", c.Reason)
			m.notify(handle, volume.Notice{Reason: usage.Recovered,
				Message: fmt.Sprintf("%s has ended for %s, after %s", c.Reason, handle, time.Since(c.since).Round(time.Second))})
		}
	}
}

// VolumeConditions implements driver.NodeHealth.
func (m *monitor) VolumeConditions(handle volume.ID) (found []driver.NodeCondition, _ error) {
	all, err := m.disks()
	if err != nil {
		return nil, volume.Unavailable.Errorf("%w", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, failed := m.failedStages[handle]; !failed && !slices.ContainsFunc(all, func(d host.Disk) bool { return d.Handle == handle }) {
		return nil, volume.NotFound.Errorf("%.60q is not mounted on this node", handle)
	}
	for _, c := range m.conditions[handle] {
		found = append(found, driver.NodeCondition{Notice: c.Notice, Usable: isLimit(c.Reason)})
	}
	return found, nil
}

// InstanceConditions implements driver.NodeHealth.
func (m *monitor) InstanceConditions() (found []driver.NodeCondition) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, limit := range limits {
		held := slices.ContainsFunc(slices.Collect(maps.Values(m.mounted)), func(d *diskHealth) bool { return d.limits[i].held })
		if held && (limit.reason == usage.AtInstanceIOPS || limit.reason == usage.AtInstanceThroughput) {
			message := fmt.Sprintf("the volumes' demand is over %s. %s", limit.name, limit.advice)
			found = append(found, driver.NodeCondition{Notice: volume.Notice{Reason: limit.reason, Message: message}, Usable: true})
		}
	}
	return found
}

func isLimit(reason volume.Reason) bool {
	for _, limit := range limits {
		if limit.reason == reason {
			return true
		}
	}
	return false
}
