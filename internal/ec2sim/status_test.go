package ec2sim_test

import (
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

func TestStatusChecksShowTrouble(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		id, _ := w.attached()
		equal(t, w.status(id).VolumeStatus.Status, "ok")
		w.UpdateVolume(id, func(v *ec2sim.Volume) { v.Performance = ec2sim.Degraded })
		equal(t, w.status(id).VolumeStatus.Status, "warning")
		equal(t, *w.status(id).Events[0].EventType, "io-performance:degraded")
		w.UpdateVolume(id, func(v *ec2sim.Volume) { v.Impaired = true })
		status := w.status(id)
		equal(t, []string{string(status.VolumeStatus.Status), *status.VolumeStatus.Details[0].Status, *status.Events[0].EventType, *status.Actions[0].Code},
			[]string{"impaired", "failed", "potential-data-inconsistency", "enable-volume-io"})
	})
}

func TestStatusChecksComeLate(t *testing.T) {
	for name, set := range map[string]func(*ec2sim.Settings){
		"by their interval": func(s *ec2sim.Settings) { s.StatusInterval = 5 * time.Minute },
		"by their lag":      func(s *ec2sim.Settings) { s.StatusLag = 4 * time.Minute },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w world) {
				id, _ := w.attached()
				w.Update(set)
				time.Sleep(11 * time.Minute)
				w.UpdateVolume(id, func(v *ec2sim.Volume) { v.Impaired = true })
				time.Sleep(4*time.Minute - step)
				equal(t, w.status(id).VolumeStatus.Status, "ok")
				time.Sleep(step)
				equal(t, w.status(id).VolumeStatus.Status, "impaired")
			})
		})
	}
}
