//go:build linux

package driver

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

// deadMountReminder is how often the Event is repeated: Kubernetes drops one after an hour.
const deadMountReminder = 10 * time.Minute

func newDeadMountGauge(metrics prometheus.Registerer) *prometheus.GaugeVec {
	return promauto.With(metrics).NewGaugeVec(prometheus.GaugeOpts{
		Name: "cleat_dead_mount",
		Help: "1 for each volume whose mount is dead under a running pod, which must restart.",
	}, []string{"volume_id"})
}

// WatchMounts reports the dead mounts that pods still use, until the context ends.
func (n *Node) WatchMounts(ctx context.Context, every time.Duration) error {
	ticker := time.NewTicker(every)
	defer ticker.Stop()
	var notifiedAt map[volume.ID]time.Time
	for {
		// On an error, keep the last result. The CSI calls that need the mount table report the cause.
		if volumes, err := n.config.Host.Volumes(ctx); err == nil {
			notifiedAt = n.reportDead(volumes, notifiedAt)
			if n.config.Health != nil {
				n.config.Health.ObserveMounts(volumes)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

// reportDead takes and returns the time of the last Event for each dead mount.
func (n *Node) reportDead(volumes []host.Mounted, notifiedAt map[volume.ID]time.Time) map[volume.ID]time.Time {
	dead := map[volume.ID]time.Time{}
	for _, v := range volumes {
		if v.Dead == "" || !v.Published {
			continue
		}
		n.deadMounts.WithLabelValues(string(v.Handle)).Set(1)
		if dead[v.Handle] = notifiedAt[v.Handle]; time.Since(notifiedAt[v.Handle]) >= deadMountReminder {
			dead[v.Handle] = time.Now()
			n.notify(v.Handle, volume.Notice{Reason: volume.DeadMount, Message: host.DeadMountMessage(v.Handle, v.Dead)})
		}
	}
	for handle := range notifiedAt {
		if _, still := dead[handle]; !still {
			n.deadMounts.DeleteLabelValues(string(handle))
		}
	}
	return dead
}
