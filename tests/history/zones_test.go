package history

import (
	"slices"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	twoWriters       violation = "two instances could write"
	earlyFailover    violation = "failover under a writer"
	needlessFailover violation = "failover that no move asked for"
	leftOnStandby    violation = "left on standby"

	shownEarly limit = "(an EC2 that shows a failover as complete before it is)"
)

func drawZoneQuirks(d dice, q *ec2sim.Quirks) {
	q.StandbyAttachRefused, q.AttachesInOneZone, q.StandbyTakesIO = d.chance(0.3), d.chance(0.3), d.chance(0.5)
	q.FailoverDoesNotFence, q.FailoverRepliesLate, q.FailoverShownEarly, q.AttachFailsOver = d.chance(0.5), d.chance(0.3), d.chance(0.1), d.chance(0.2)
	q.WrongSourceCode = oneOf(d, "InvalidParameterValue", "IncorrectState", "InvalidVolume.ZoneMismatch")
	q.NotReadyCode, q.FailingOverCode = oneOf(d, "IncorrectState", "VolumeNotReady"), oneOf(d, "IncorrectState", "VolumeInUse")
}

// movePods runs pods in both zones: mostly one after the other, as Kubernetes does, and sometimes two at once, as it must not.
func (c *claim) movePods(d dice) {
	zones := c.sim.Zones()
	here, there := c.nodes[zones[0].Name][0], c.nodes[zones[1].Name][0]
	if d.chance(0.3) {
		other, done := d.fork(), make(chan struct{})
		go func() {
			defer close(done)
			c.runPods(other, there)
		}()
		c.runPods(d, here)
		<-done
		return
	}
	for i := range 2 + d.IntN(3) {
		c.runPods(d, oneOf(d, []string{here, there}[i%2], []string{here, there}[i%2], here, there))
	}
}

// loseZone cuts the first zone off for a while. Its nodes may be declared out of service meanwhile.
func (w *world) loseZone(d dice) {
	zone, lasts := w.sim.Zones()[0].Name, d.between(5*time.Second, 80*time.Second)
	w.note("%s is cut off for %v", zone, lasts)
	restore, declared := w.sim.CutOff(zone), d.chance(0.7)
	declare := func(outOfService bool) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, node := range w.nodes[zone] {
			w.outOfService[node] = outOfService
			if _, before := w.history.outOfServiceSince[node]; !before {
				w.history.outOfServiceSince[node] = time.Now()
			}
		}
	}
	if declared {
		w.after(d.between(0, lasts), func() {
			w.note("the nodes of %s are out of service", zone)
			declare(true)
		})
	}
	w.after(lasts, func() {
		if restore(); declared {
			declare(false)
		}
	})
}

func (w *world) isOutOfService(id volume.InstanceID) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.outOfService[string(id)]
}

// detachAbandoned is the person who, once the zone is back, detaches what EC2 never agreed to detach.
func (c *claim) detachAbandoned() {
	for _, a := range c.sim.Volume(c.volume).Attachments {
		c.mu.Lock()
		_, declared := c.history.outOfServiceSince[a.InstanceID]
		c.mu.Unlock()
		if declared && c.multiAZ && a.State != ec2sim.Detaching && c.countPods(a.InstanceID, 0) == 0 {
			_ = c.sim.Detach(c.volume, a.InstanceID) // tried again while it fails
		}
	}
}

// desyncStandby keeps every Multi-AZ volume from failing over for a while.
func (w *world) desyncStandby(d dice) {
	lasts := d.between(time.Second, 40*time.Second)
	set := func(state ec2sim.State) {
		for _, v := range w.sim.Volumes() {
			if v.StandbyZone != "" {
				w.sim.UpdateVolume(v.ID, func(v *ec2sim.Volume) { v.Replication = state })
			}
		}
	}
	w.note("standbys are out of sync for %v", lasts)
	set(ec2sim.OutOfSync)
	w.after(lasts, func() { set(ec2sim.InSync) })
}

// hadWord reports whether a person had said by then that the instance is out of service, and the volume is one that this frees.
func (k *checker) hadWord(id, instance string, at time.Time) bool {
	since, ok := k.outOfServiceSince[instance]
	v, _ := k.volumes[id].At(at)
	return ok && !since.After(at) && v.StandbyZone != ""
}

func (k *checker) checkZones() {
	for _, id := range sortedKeys(k.volumes) {
		for _, version := range k.volumes[id] {
			v := version.Value
			writers := slices.DeleteFunc(slices.Clone(v.Writers), func(instance string) bool { return k.hadWord(id, instance, version.Since) })
			apart := slices.ContainsFunc(writers, func(instance string) bool { return v.Attachment(instance).Zone != v.Attachment(writers[0]).Zone })
			if len(writers) > 1 && (!v.MultiAttach || apart) {
				k.report(twoWriters, "", version.Since, "%s", volumeText(v))
				break
			}
		}
	}
	for _, r := range k.requests {
		if r.Action == "FailoverVolumes" && r.Applied {
			k.checkFailover(r)
		}
	}
}

func (k *checker) checkFailover(r request) {
	id := r.Params.Get("VolumeId")
	v, _ := k.volumes[id].At(r.Handled)
	source := r.Params.Get("SourceActiveAvailabilityZone")
	for _, a := range v.Attachments {
		if a.Zone == source && !k.hadWord(id, a.InstanceID, r.Handled) {
			k.report(earlyFailover, "", r.Handled, "%s, of %s", r, volumeText(v))
		}
	}
	if !slices.ContainsFunc(k.calls, func(c *call) bool { return k.callsBehind(r, c) && k.zoneOf[c.node] != source }) {
		k.report(needlessFailover, "", r.Handled, "%s", r)
	}
}

// checkStaysActive looks for a failover out of the zone of a publish that succeeded, before any unpublish.
func (k *checker) checkStaysActive(c *call) {
	until := k.next(c, unpublish)
	for _, version := range k.volumes[c.volume] {
		v := version.Value
		attached := v.Attachment(c.node).State != ec2sim.Detached // It is not once the instance has died.
		if version.Since.After(c.end) && version.Since.Before(until) && exists(v) && attached && v.Zone != k.zoneOf[c.node] && !k.hadWord(c.volume, c.node, version.Since) {
			k.report(leftOnStandby, limitIf(k.quirks.FailoverShownEarly, shownEarly), version.Since, "%s, after %s", volumeText(v), c)
			return
		}
	}
}
