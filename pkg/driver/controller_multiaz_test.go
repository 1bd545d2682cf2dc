package driver_test

import (
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
)

// twoZones returns a Multi-AZ volume that is in use on w.a, and an instance in its standby zone.
func (w *world) twoZones() (id, standby string) {
	w.t.Helper()
	id, standby = w.sim.AddVolume(ec2sim.Volume{Zone: zoneA, StandbyZone: zoneB}).ID, w.sim.AddInstance(ec2sim.Instance{Zone: zoneB}).ID
	w.ok(w.publish(w.ctx(), id, w.a))
	return id, standby
}

func (w *world) wantOnlyWriter(id, instance string, failovers int) {
	w.t.Helper()
	if writers := w.sim.Volume(id).Writers; len(writers) != 1 || writers[0] != instance {
		w.t.Errorf("the writers are %v, want %s", writers, instance)
	}
	equal(w, "failovers", len(w.sim.Failovers(id)), failovers)
}

func (w *world) setQuirks(change func(*ec2sim.Quirks)) {
	w.sim.Update(func(s *ec2sim.Settings) { change(&s.Quirks) })
}

func TestMultiAZVolumeFollowsItsPod(t *testing.T) {
	for name, quirk := range map[string]func(*ec2sim.Quirks){
		"default":                func(*ec2sim.Quirks) {},
		"no standby attachments": func(q *ec2sim.Quirks) { q.StandbyAttachRefused = true },
		"late replies":           func(q *ec2sim.Quirks) { q.FailoverRepliesLate, q.AttachesInOneZone = true, true },
	} {
		t.Run(name, func(t *testing.T) {
			inStaleWorlds(t, func(w *world) {
				w.setQuirks(quirk)
				id, standby := w.twoZones()
				for i, from := range []string{w.a, standby, w.a} {
					to := map[string]string{w.a: standby, standby: w.a}[from]
					w.ok(w.unpublish(w.ctx(), id, from))
					w.ok(w.publish(w.ctx(), id, to))
					w.ok(w.publish(w.ctx(), id, to))
					w.wantOnlyWriter(id, to, i+1)
				}
			})
		})
	}
}

func TestNoFailoverWhileTheActiveZoneHasTheVolume(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		w.setQuirks(func(q *ec2sim.Quirks) { q.StandbyTakesIO = true })
		id, standby := w.twoZones()
		for range 2 {
			w.fails(w.publish(w.ctx(), id, standby), codes.FailedPrecondition, "AttachedElsewhere", w.a)
			w.restart()
		}
		w.wantOnlyWriter(id, w.a, 0)
	})
}

func TestLostFailoverReplyDoesNotSwapTheZonesBack(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id, standby := w.twoZones()
		w.ok(w.unpublish(w.ctx(), id, w.a))
		w.sim.Inject("FailoverVolumes", ec2sim.Fault{After: true, Hang: true})
		w.fails(w.publish(w.cutAfter(6*time.Second), id, standby), codes.Canceled)
		w.restart()
		w.ok(w.publish(w.ctx(), id, standby))
		time.Sleep(time.Minute)
		w.wantOnlyWriter(id, standby, 1)
		for _, call := range w.sim.Calls("FailoverVolumes") {
			equal(w, "source", call.Params.Get("SourceActiveAvailabilityZone"), zoneA)
		}
	})
}

func TestPodThatComesBackDuringAFailoverKeepsItsVolume(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.Latency.Failover = ec2sim.Fixed(25 * time.Second) })
		id, standby := w.twoZones()
		w.ok(w.unpublish(w.ctx(), id, w.a))
		w.fails(w.publish(w.cutAfter(6*time.Second), id, standby), codes.Canceled)
		w.ok(w.unpublish(w.ctx(), id, standby))
		w.ok(w.publish(w.within(6*time.Minute), id, w.a))
		time.Sleep(time.Minute)
		w.wantOnlyWriter(id, w.a, 2)
	})
}

func TestStandbyThatIsNotReadyIsNamedAndWaitedFor(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id, standby := w.twoZones()
		w.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.Replication, v.CatchUpPercent = ec2sim.CatchingUp, 40 })
		w.ok(w.unpublish(w.ctx(), id, w.a))
		w.fails(w.publish(w.within(15*time.Second), id, standby), codes.Unavailable, "StandbyNotReady")
		w.wantNotice(volume.StandbyNotReady, "catching-up at 40%")
		time.AfterFunc(20*time.Second, func() { w.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.Replication = ec2sim.InSync }) })
		w.ok(w.publish(w.ctx(), id, standby))
		w.wantOnlyWriter(id, standby, 1)
	})
}

func TestPublishInNeitherZoneNamesBoth(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.sim.AddVolume(ec2sim.Volume{Zone: zoneB, StandbyZone: w.sim.Zones()[2].Name}).ID
		w.fails(w.publish(w.ctx(), id, w.a), codes.FailedPrecondition, "ZoneMismatch", zoneB, w.sim.Zones()[2].Name, "nodeAffinity")
		equal(w, "mutations", w.applied("FailoverVolumes")+w.applied("AttachVolume"), 0)
	})
}

func TestRepeatedPublishUndoesAnUnaskedFailover(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id, _ := w.twoZones()
		w.ok(w.sim.FailOver(id))
		time.Sleep(time.Minute)
		w.ok(w.publish(w.ctx(), id, w.a))
		w.wantOnlyWriter(id, w.a, 2)
	})
}

func TestLostZoneIsLeftOnlyOnAPersonsWord(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		var word atomic.Bool
		w.cloud.SetOutOfService(func(id volume.InstanceID) bool { return word.Load() && string(id) == w.a })
		id, standby := w.twoZones()
		plain := w.oldVolume()
		w.ok(w.publish(w.ctx(), plain, w.a))
		restore := w.sim.CutOff(zoneA)
		w.fails(w.unpublish(w.ctx(), id, w.a), codes.Unavailable)
		w.fails(w.publish(w.ctx(), id, standby), codes.Unavailable, w.a)
		w.wantOnlyWriter(id, w.a, 0)

		word.Store(true)
		w.fails(w.unpublish(w.ctx(), plain, w.a), codes.Unavailable)
		w.ok(w.unpublish(w.ctx(), id, w.a))
		w.wantNotice(volume.AttachmentAbandoned, w.a)
		w.fails(w.publish(w.ctx(), id, w.b), codes.Unavailable, w.a) // the same zone has no room
		w.ok(w.publish(w.ctx(), id, standby))
		w.wantOnlyWriter(id, standby, 1)

		restore()
		time.Sleep(time.Minute)
		w.wantOnlyWriter(id, standby, 1)
		equal(w, "attachments", len(w.sim.Volume(id).Attachments), 1)
	})
}

// leaveLostZone moves the volume from w.a to the standby instance, and leaves an attachment that cannot end.
func (w *world) leaveLostZone(standby string, ids ...string) (restore func()) {
	w.t.Helper()
	var word atomic.Bool
	word.Store(true)
	w.cloud.SetOutOfService(func(id volume.InstanceID) bool { return word.Load() && string(id) == w.a })
	reconnect := w.sim.CutOff(zoneA)
	for _, id := range ids {
		w.ok(w.unpublish(w.within(6*time.Minute), id, w.a))
		w.ok(w.publish(w.within(6*time.Minute), id, standby))
	}
	return func() {
		reconnect()
		word.Store(false)
	}
}

func TestNoFailoverOntoAnAbandonedAttachment(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id, standby := w.twoZones()
		// The forced detach does not end, even once the zone is back. The old mount may still be there.
		allow := w.sim.Intercept(func(c ec2sim.Call) ec2sim.Fault { return ec2sim.Fault{Stall: c.Action == "DetachVolume"} })
		restore := w.leaveLostZone(standby, id)
		allow()
		restore()
		time.Sleep(time.Minute)
		w.ok(w.unpublish(w.ctx(), id, standby))

		w.fails(w.publish(w.ctx(), id, w.a), codes.Unavailable, "detach", w.a)
		equal(w, "writers", len(w.sim.Volume(id).Writers), 0)
		equal(w, "failovers", len(w.sim.Failovers(id)), 1)
	})
}

func TestASuddenLagDoesNotHideTheWriterFromAFailover(t *testing.T) {
	inWorld(t, func(w *world) {
		id, standby := w.twoZones()
		time.Sleep(30 * time.Second)
		w.sim.Update(func(s *ec2sim.Settings) { s.Staleness = ec2sim.Fixed(time.Minute) })
		if err := w.publish(w.within(6*time.Minute), id, standby); err == nil {
			t.Error("the volume was published to a second instance")
		}
		equal(w, "failovers", len(w.sim.Failovers(id)), 0)
	})
}

func TestALostNodesDeletionDoesNotStrandTheVolume(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id, standby := w.twoZones()
		w.leaveLostZone(standby, id)
		w.cloud.SetOutOfService(func(volume.InstanceID) bool { return false })
		w.ok(w.unpublish(w.ctx(), id, standby))
		w.ok(w.publish(w.ctx(), id, standby))
		equal(w, "failovers", len(w.sim.Failovers(id)), 1)
	})
}

func TestDeviceNameOfAForcedDetachIsNotUsedAgain(t *testing.T) {
	for name, restarts := range map[string]bool{"forced by the process that attached": false, "forced by the next": true} {
		t.Run(name, func(t *testing.T) {
			inStaleWorlds(t, func(w *world) {
				id, standby := w.twoZones()
				forced := w.sim.Volume(id).Attachment(w.a).Device
				if restarts {
					w.restart()
				}
				var word atomic.Bool
				word.Store(true)
				w.cloud.SetOutOfService(func(id volume.InstanceID) bool { return word.Load() && string(id) == w.a })
				restore := w.sim.CutOff(zoneA)
				w.ok(w.unpublish(w.within(6*time.Minute), id, w.a))
				w.ok(w.publish(w.within(6*time.Minute), id, standby))
				restore()
				word.Store(false)
				time.Sleep(time.Minute)

				w.ok(w.unpublish(w.ctx(), id, standby))
				w.ok(w.publish(w.within(6*time.Minute), id, w.a))
				if w.sim.Volume(id).Attachment(w.a).Device == forced {
					w.t.Errorf("%s was used again", forced)
				}
			})
		})
	}
}
