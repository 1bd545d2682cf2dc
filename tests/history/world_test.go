package history

import (
	"context"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing/synctest"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/cloud"
)

const (
	// bound is the flag: the least lag that Cleat allows for, and the latest that a request takes effect after its sender gave up.
	bound = cloud.DefaultMaxStaleness
	// patience is how long the workload may take. The faults end within minutes.
	patience = 30 * time.Minute
)

// world is one history being made: EC2, the two replicas, and the sidecars that call them.
type world struct {
	seed uint64
	// maxLag is the most that a read lags.
	maxLag time.Duration
	// kubernetes is set if the controller can read the cluster's objects, and so knows when work began.
	kubernetes bool
	sim        *ec2sim.Sim
	// ctx ends with the history.
	ctx   context.Context
	nodes map[string][]string // by zone
	chaos chaos

	provisioner, attacher, resizer, snapshotter *lease

	mu       sync.Mutex
	replicas [2]*controller
	flights  []flight
	paused   bool
	recorded map[string]string // the snapshot that each VolumeSnapshotContent names
	claims   map[string]*claim // by volume
	history  history
	// recordedGroups has the members that each VolumeGroupSnapshotContent names.
	recordedGroups map[string][]string
	outOfService   map[string]bool
}

// dice is a stream of random numbers. Each actor has its own, so that the order in which goroutines run changes no draw.
type dice struct{ *rand.Rand }

func (w *world) dice(format string, args ...any) dice {
	h := fnv.New64a()
	fmt.Fprintf(h, format, args...)
	return dice{rand.New(rand.NewPCG(w.seed, h.Sum64()))}
}

func (d dice) fork() dice { return dice{rand.New(rand.NewPCG(d.Uint64(), d.Uint64()))} }

func (d dice) chance(p float64) bool { return d.Float64() < p }

func (d dice) between(low, high time.Duration) time.Duration {
	return low + time.Duration(d.Int64N(int64(high-low)))
}

// pause is mostly short, since races live there.
func (d dice) pause() time.Duration {
	return d.between(0, oneOf(d, 100*time.Millisecond, time.Second, 4*time.Second, 20*time.Second))
}

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// run makes the history of a seed. It must be called in a synctest bubble.
func run(seed uint64, maxLag time.Duration) *history {
	ctx, stop := context.WithTimeout(context.Background(), patience)
	defer stop()
	w := &world{seed: seed, maxLag: maxLag, ctx: ctx, sim: ec2sim.New(ec2sim.Config{Seed: seed}), claims: map[string]*claim{}, recorded: map[string]string{}}
	w.recordedGroups, w.outOfService = map[string][]string{}, map[string]bool{}
	w.history.began, w.history.outOfServiceSince, w.history.zoneOf = time.Now(), map[string]time.Time{}, map[string]string{}
	d := w.dice("world")
	w.kubernetes = d.chance(0.7)
	w.setUpEC2(d)
	w.setUpChaos(d)
	w.startReplicas(d)
	if d.chance(0.8) {
		w.sleep(time.Minute) // a controller that has just started is more careful
	}
	if imitate != nil {
		w.history.lagShape = "the report's"
		w.sim.Update(imitate)
	} else {
		w.startLag(d)
	}

	var claims sync.WaitGroup
	if d.chance(0.15) {
		w.startBackups(d, &claims)
	} else {
		for i := range oneOf(d, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 3) {
			claims.Go(w.newClaim("pvc-" + strconv.Itoa(i)).live)
		}
	}
	claims.Wait()
	unfinished := ctx.Err() != nil
	w.sleep(2 * time.Minute) // for whatever is still on its way
	stop()
	synctest.Wait()
	_ = w.sim.Close() // it fails only with real disks
	synctest.Wait()
	return w.collect(unfinished)
}

func (w *world) setUpEC2(d dice) {
	latency := ec2sim.TypicalLatency().Scale(oneOf(d, 0.05, 0.3, 0.3, 1, 1, 3))
	latency.Optimize = oneOf(d, nil, nil, ec2sim.Uniform(0, 10*time.Second), ec2sim.Uniform(10*time.Second, 70*time.Second))
	skew := oneOf(d, 0, d.between(-2*time.Second, 2*time.Second), d.between(-4*time.Minute, 4*time.Minute), d.between(-4*time.Minute, 4*time.Minute))
	quirks := ec2sim.Quirks{
		TokenSpansZones: d.chance(0.5), NewValuesEarly: d.chance(0.5), ConvertToBaseline: d.chance(0.5), ShortPages: d.chance(0.1),
		StaleMutations: d.chance(0.3), StrictDetach: d.chance(0.5), OverLimitStalls: d.chance(0.3),
		ListsAllModifications: d.chance(0.3),
		DetachedLingers:       oneOf(d, 0, 5*time.Second),
		ModificationRateCode:  oneOf(d, "VolumeModificationRateExceeded", "VolumeModificationRateExceeded", "IncorrectModificationState", "ModificationLimitExceeded"),
		LockedSnapshotCode:    "SnapshotLocked",
		NotRunningCode:        "IncorrectState",
	}
	drawZoneQuirks(w.dice("zones"), &quirks)
	drawGroupQuirks(w.dice("groups"), &quirks)
	w.sim.Update(func(s *ec2sim.Settings) {
		s.Latency, s.ClockSkew, s.Quirks = latency, skew, quirks
		s.Throttle.PerCategory = d.chance(0.3)
		s.ModificationsPerWindow, s.ModificationWindow = oneOf(d, 1, 2, 4, 4, 4), time.Minute
	})
	w.note("EC2's clock is %v ahead, and it has the quirks %+v", skew, quirks)

	w.nodes = map[string][]string{}
	for _, zone := range w.sim.Zones()[:2] {
		for range 2 {
			node := ec2sim.Instance{Zone: zone.Name, HiddenDevices: oneOf(d, nil, nil, []string{"/dev/xvdaa"})}
			if d.chance(0.3) {
				node.Type, node.NetworkInterfaces = "d3.8xlarge", 2 // room for one volume
			}
			id := w.sim.AddInstance(node).ID
			w.nodes[zone.Name], w.history.zoneOf[id] = append(w.nodes[zone.Name], id), zone.Name
		}
	}
}

// startLag gives reads one of four shapes of lag. Within the bound they may also have none.
func (w *world) startLag(d dice) {
	set := func(staleness ec2sim.Distribution, format string, args ...any) {
		w.note("reads lag "+format, args...)
		w.sim.Update(func(s *ec2sim.Settings) { s.Staleness = staleness })
	}
	lag := oneOf(d, d.between(0, w.maxLag), w.maxLag)
	shapes := []string{"steady", "spread", "two-peaked", "sudden", "none"}
	if w.maxLag > bound {
		shapes = shapes[:4]
	}
	switch w.history.lagShape = oneOf(d, shapes...); w.history.lagShape {
	case "steady":
		set(ec2sim.Fixed(lag), "by %v", lag)
	case "spread":
		set(ec2sim.Uniform(0, lag), "by up to %v", lag)
	case "two-peaked":
		share := oneOf(d, 0.2, 0.5)
		set(ec2sim.Bimodal(ec2sim.Fixed(0), ec2sim.Fixed(lag), share), "by %v with a chance of %v", lag, share)
	case "sudden":
		lasts := d.between(10*time.Second, 5*time.Minute)
		w.after(d.between(0, 40*time.Second), func() {
			set(ec2sim.Fixed(lag), "by %v for %v", lag, lasts)
			w.after(lasts, func() { set(nil, "no more") })
		})
	}
}

// sleep reports whether the history is still going.
func (w *world) sleep(d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-w.ctx.Done():
		return false
	}
}

func (w *world) after(d time.Duration, do func()) {
	go func() {
		if w.sleep(d) {
			do()
		}
	}()
}

func (w *world) note(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.history.events = append(w.history.events, event{time.Now(), "fault   " + fmt.Sprintf(format, args...)})
}

func (w *world) collect(unfinished bool) *history {
	w.mu.Lock()
	defer w.mu.Unlock()
	h := &w.history
	h.unfinished = unfinished
	h.volumes, h.snapshots = map[string]ec2sim.History[ec2sim.Volume]{}, map[string]ec2sim.History[ec2sim.Snapshot]{}
	h.unlisted = map[string]bool{}
	w.sim.Update(func(s *ec2sim.Settings) { h.quirks = s.Quirks })
	for _, id := range w.nodes[w.sim.Zones()[0].Name] {
		h.unlisted[id] = w.sim.Instance(id).State == ec2sim.Deleted
	}
	for _, c := range w.sim.Calls() {
		h.requests = append(h.requests, request{c, w.flights[flightNumber(c)].sender.process})
		switch {
		case !c.Applied:
		case c.Action == "CreateVolume" || c.Action == "CopyVolumes":
			h.volumes[c.Resources[0]] = w.sim.VolumeHistory(c.Resources[0])
		case c.Action == "CreateSnapshot" || c.Action == "CreateSnapshots":
			for _, id := range c.Resources {
				if strings.HasPrefix(id, "snap-") {
					h.snapshots[id] = w.sim.SnapshotHistory(id)
				}
			}
		}
	}
	return h
}
