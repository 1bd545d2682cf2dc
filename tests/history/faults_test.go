package history

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

const kmsKey = "alias/histories"

// chaos deals out a history's faults. Each is set off by a call or a request, so that it strikes in the middle of something.
type chaos struct {
	// rate is the chance that a mutation, or a call, meets a fault of the kinds that this history has.
	rate    float64
	mishaps []mishap
	upsets  []upset

	mu   sync.Mutex
	left int
	seen map[string]int // requests, by action
}

// mishap befalls one request.
type mishap struct {
	name  string
	fault func(*world, dice, flight) ec2sim.Fault
}

// upset befalls the world, close to a request or a call of this process.
type upset func(w *world, d dice, l *lease, c *controller)

var mishaps = []mishap{
	{"fails with a 5xx", func(_ *world, d dice, _ flight) ec2sim.Fault {
		return ec2sim.Fault{Code: oneOf(d, "InternalFailure", "ServerInternal"), After: d.chance(0.5)}
	}},
	{"loses its connection", func(_ *world, d dice, _ flight) ec2sim.Fault { return ec2sim.Fault{Drop: true, After: d.chance(0.7)} }},
	{"gets no answer", func(_ *world, d dice, _ flight) ec2sim.Fault { return ec2sim.Fault{Hang: true, After: d.chance(0.5)} }},
	{"is answered by a proxy", func(_ *world, d dice, _ flight) ec2sim.Fault {
		return ec2sim.Fault{Body: new(oneOf(d, "", "<html><body>Welcome</body></html>", "{}")), Status: oneOf(d, 200, 200, 403, 502), After: d.chance(0.3)}
	}},
	{"is slow", func(_ *world, d dice, _ flight) ec2sim.Fault {
		return ec2sim.Fault{Delay: d.between(0, bound-time.Second), After: d.chance(0.3), Outlive: true}
	}},
	{"arrives after its sender's timeout", arriveLate},
	{"arrives after its connection broke", func(w *world, d dice, f flight) ec2sim.Fault {
		w.after(d.pause()/4, f.reset)
		return arriveLate(w, d, f)
	}},
	{"begins work that fails", func(*world, dice, flight) ec2sim.Fault { return ec2sim.Fault{FailWork: true} }},
}

// arriveLate holds a request until its sender has given up or stopped leading, and then for up to the bound.
func arriveLate(w *world, d dice, f flight) ec2sim.Fault {
	latest := bound - 200*time.Millisecond // the rest is its way to EC2
	arrives, lateness := make(chan struct{}), d.between(oneOf(d, 0, bound/2), latest)
	countDown := sync.OnceFunc(func() { w.after(lateness, func() { close(arrives) }) })
	context.AfterFunc(f.waiting, countDown)
	context.AfterFunc(f.term.Context, countDown)
	context.AfterFunc(f.term.fenced, countDown)
	return ec2sim.Fault{Until: arrives, Outlive: true}
}

var upsets = []upset{
	func(w *world, d dice, _ *lease, c *controller) { w.after(d.pause()/4, func() { w.crash(d, c) }) },
	func(w *world, d dice, l *lease, c *controller) { w.after(d.pause()/4, func() { w.moveLease(d, l, c) }) },
	func(w *world, d dice, _ *lease, c *controller) { w.after(d.pause()/4, func() { w.pause(d, c) }) },
	func(w *world, d dice, _ *lease, _ *controller) { w.throttle(d) },
	func(w *world, d dice, l *lease, c *controller) {
		// The leader changes while its mutations queue in the pacer.
		lasts := w.throttle(d)
		w.after(d.between(0, lasts), func() { w.moveLease(d, l, c) })
	},
	func(w *world, d dice, _ *lease, _ *controller) { w.after(d.pause(), func() { w.loseVolume(d) }) },
	func(w *world, d dice, _ *lease, _ *controller) { w.after(d.pause(), func() { w.loseInstance(d) }) },
	func(w *world, d dice, _ *lease, _ *controller) { w.after(d.pause()/4, func() { w.refuseWork(d) }) },
	func(w *world, d dice, _ *lease, _ *controller) { w.after(d.pause(), func() { w.loseZone(d) }) },
	func(w *world, d dice, _ *lease, _ *controller) { w.after(d.pause()/4, func() { w.desyncStandby(d) }) },
	func(w *world, d dice, _ *lease, _ *controller) {
		work := oneOf(d, ec2sim.WorkCreate, ec2sim.WorkAttach, ec2sim.WorkDetach, ec2sim.WorkModify, ec2sim.WorkSnapshot)
		lasts := d.between(time.Second, oneOf(d, 20*time.Second, 20*time.Second, 110*time.Second))
		w.note("every %s stalls for %v", work, lasts)
		w.after(lasts, w.sim.Stall(work, ""))
	},
}

// setUpChaos gives each history only some kinds of fault, which finds more than all kinds in all.
func (w *world) setUpChaos(d dice) {
	c := &w.chaos
	c.rate, c.left, c.seen = oneOf(d, 0.1, 0.3, 0.6), 1+d.IntN(8), map[string]int{}
	c.mishaps = slices.DeleteFunc(slices.Clone(mishaps), func(mishap) bool { return d.chance(0.5) })
	c.upsets = slices.DeleteFunc(slices.Clone(upsets), func(upset) bool { return d.chance(0.6) })
	w.sim.Intercept(w.intercept)
}

// strikes reports whether there is a fault now.
func (c *chaos) strikes(d dice, share float64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !d.chance(c.rate*share) || c.left == 0 {
		return false
	}
	c.left--
	return true
}

func (w *world) beforeCall(d dice, l *lease, c *controller) {
	if d = d.fork(); len(w.chaos.upsets) > 0 && w.chaos.strikes(d, 0.4) {
		oneOf(d, w.chaos.upsets...)(w, d, l, c)
	}
}

func (w *world) intercept(c ec2sim.Call) ec2sim.Fault {
	w.chaos.mu.Lock()
	w.chaos.seen[c.Action]++
	d := w.dice("%s %d", c.Action, w.chaos.seen[c.Action])
	w.chaos.mu.Unlock()
	w.mu.Lock()
	f := w.flights[flightNumber(c)]
	f.term = w.sidecarBehind(c.Action).term
	w.mu.Unlock()

	share := 0.05
	if !strings.HasPrefix(c.Action, "Describe") {
		if share = 1; c.Action == "CreateVolume" {
			share = 0.5 // or it would use up the faults, since it always comes first
		}
		if len(w.chaos.upsets) > 0 && w.chaos.strikes(d, 0.5) {
			oneOf(d, w.chaos.upsets...)(w, d.fork(), w.sidecarBehind(c.Action), f.sender)
		}
	}
	if len(w.chaos.mishaps) == 0 || !w.chaos.strikes(d, share) {
		return ec2sim.Fault{}
	}
	if c.Action == "AttachVolume" && d.chance(0.1) {
		w.note("an attach never finishes")
		return ec2sim.Fault{Stall: true}
	}
	m := oneOf(d, w.chaos.mishaps...)
	w.note("%s of %s %s", c.Action, f.sender.process, m.name)
	return m.fault(w, d, f)
}

func (w *world) sidecarBehind(action string) *lease {
	switch action {
	case "AttachVolume", "DetachVolume", "FailoverVolumes":
		return w.attacher
	case "ModifyVolume":
		return w.resizer
	case "CreateSnapshot", "CreateSnapshots", "DeleteSnapshot":
		return w.snapshotter
	}
	return w.provisioner
}

// throttle lets a neighbour empty the buckets: all of them, or only those of mutations, so that reads grow old in the queue.
func (w *world) throttle(d dice) time.Duration {
	lasts, all := d.between(time.Second, oneOf(d, 10*time.Second, 40*time.Second)), d.chance(0.4)
	w.note("EC2 throttles for %v; reads too: %v", lasts, all)
	w.sim.Update(func(s *ec2sim.Settings) {
		if all {
			s.Throttle.Neighbour = oneOf(d, 0.95, 1)
			return
		}
		for _, action := range []string{"CreateVolume", "DeleteVolume", "AttachVolume", "DetachVolume", "ModifyVolume", "CreateSnapshot", "CreateSnapshots", "FailoverVolumes"} {
			s.Throttle.Buckets[action] = ec2sim.Bucket{}
		}
	})
	if all {
		w.sim.Drain()
	}
	w.after(lasts, func() {
		w.sim.Update(func(s *ec2sim.Settings) {
			s.Throttle.Neighbour = 0
			clear(s.Throttle.Buckets)
		})
	})
	return lasts
}

// refuseWork fills the quota and a zone, or disables the KMS key, for a while.
func (w *world) refuseWork(d dice) {
	zone := w.sim.Zones()[d.IntN(2)].Name
	what, lasts := oneOf(d, "the quota", "the zone", "the key"), d.between(time.Second, 40*time.Second)
	w.note("%s stands in the way for %v", what, lasts)
	set := func(on bool, quota int) {
		w.sim.Update(func(s *ec2sim.Settings) {
			switch what {
			case "the quota":
				s.Quotas.GiB["gp3"], s.Quotas.GiB["gp2"], s.Quotas.GiB["io2"], s.Quotas.Snapshots = quota, quota, quota, quota
			case "the zone":
				s.FullZones[zone] = on
			default:
				s.BadKMSKeys[kmsKey] = on
			}
		})
	}
	set(true, oneOf(d, 1, firstGiB))
	w.after(lasts, func() { set(false, 0) })
}

func (w *world) loseVolume(d dice) {
	if volumes := w.sim.Volumes(); len(volumes) > 0 {
		id := oneOf(d, volumes...).ID
		w.note("%s vanishes", id)
		w.sim.UpdateVolume(id, func(v *ec2sim.Volume) { v.State = ec2sim.Deleted })
	}
}

func (w *world) loseInstance(d dice) {
	id := oneOf(d, w.nodes[w.sim.Zones()[0].Name]...)
	become := func(state ec2sim.State) {
		if now := w.sim.Instance(id).State; now != ec2sim.Terminated && now != ec2sim.Deleted {
			w.note("%s is %s", id, state)
			w.sim.UpdateInstance(id, func(i *ec2sim.Instance) { i.State = state })
		}
	}
	become(oneOf(d, ec2sim.ShuttingDown, ec2sim.Stopping))
	w.after(d.pause(), func() { become(oneOf(d, ec2sim.Terminated, ec2sim.Terminated, ec2sim.Stopped, ec2sim.Deleted)) })
}
