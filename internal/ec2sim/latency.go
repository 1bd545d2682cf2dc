package ec2sim

import (
	"hash/fnv"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// Distribution draws a duration. Nil always gives zero.
type Distribution func(*rand.Rand) time.Duration

// Fixed always gives d.
func Fixed(d time.Duration) Distribution {
	return func(*rand.Rand) time.Duration { return d }
}

// Uniform gives any duration from low to high.
func Uniform(low, high time.Duration) Distribution {
	return func(r *rand.Rand) time.Duration { return low + time.Duration(r.Float64()*float64(high-low)) }
}

// LogNormal has the given median and 99th percentile.
func LogNormal(median, p99 time.Duration) Distribution {
	const z99 = 2.3263478740
	sigma := math.Log(float64(p99)/float64(median)) / z99
	return func(r *rand.Rand) time.Duration {
		return time.Duration(float64(median) * math.Exp(sigma*r.NormFloat64()))
	}
}

// Bimodal draws from rare with the probability share, and otherwise from usual.
func Bimodal(usual, rare Distribution, share float64) Distribution {
	return func(r *rand.Rand) time.Duration {
		if r.Float64() < share {
			return rare(r)
		}
		return usual(r)
	}
}

// Scale multiplies what d gives.
func (d Distribution) Scale(factor float64) Distribution {
	if d == nil {
		return nil
	}
	return func(r *rand.Rand) time.Duration { return time.Duration(float64(d(r)) * factor) }
}

// Latency says how long things take. A draw depends only on the seed, the kind of work, the resource's name (its
// CSIVolumeName or CSIVolumeSnapshotName tag) and how often that work was done on it before, so two drivers get the
// same latencies, in whatever order they call.
type Latency struct {
	// Request is a call's round trip. The call takes effect halfway.
	Request Distribution
	// RequestByAction replaces Request for single actions.
	RequestByAction map[string]Distribution

	Create     Distribution // creating to available
	Attach     Distribution // attaching to attached
	Detach     Distribution // detaching to detached
	Delete     Distribution // deleting to gone
	Modify     Distribution // modifying to optimizing, when the new size is usable
	Optimize   Distribution // optimizing to completed
	Snapshot   Distribution // pending to completed
	Initialize Distribution // available to initialized, for restores and copies
	Failover   Distribution // accepted to the zones swapped
	CatchUp    Distribution // catching-up to in-sync
}

// TypicalLatency is the model that the benchmark uses: requests take 30-80 ms, a create has a median of 1.5 s and a p99
// of 4 s, and attach, detach, modify, delete and snapshot take 1-4 s. A failover, and a standby's catching up, take 2-5 s.
func TypicalLatency() Latency {
	seconds := Uniform(time.Second, 4*time.Second)
	return Latency{
		Request: Uniform(30*time.Millisecond, 80*time.Millisecond),
		Create:  LogNormal(1500*time.Millisecond, 4*time.Second),
		Attach:  seconds, Detach: seconds, Modify: seconds, Delete: seconds, Snapshot: seconds,
		Failover: Uniform(2*time.Second, 5*time.Second), CatchUp: Uniform(2*time.Second, 5*time.Second),
	}
}

// RecordedLatency is [TypicalLatency] with the request times seen in recordings of AWS: 0.43-0.87 s for CreateVolume and
// about 0.15 s for a read. It assumes that CopyVolumes is like CreateVolume, and that other mutations take 0.3-0.7 s.
func RecordedLatency() Latency {
	l := TypicalLatency()
	l.Request, l.RequestByAction = Uniform(120*time.Millisecond, 180*time.Millisecond), map[string]Distribution{}
	for action := range actions {
		switch {
		case action == "CreateVolume", action == "CopyVolumes":
			l.RequestByAction[action] = Uniform(430*time.Millisecond, 870*time.Millisecond)
		case !isRead(action):
			l.RequestByAction[action] = Uniform(300*time.Millisecond, 700*time.Millisecond)
		}
	}
	return l
}

func (l Latency) request(action string) Distribution {
	if d, ok := l.RequestByAction[action]; ok {
		return d
	}
	return l.Request
}

// Scale multiplies every latency.
func (l Latency) Scale(factor float64) Latency {
	l.RequestByAction = maps.Clone(l.RequestByAction)
	for action, d := range l.RequestByAction {
		l.RequestByAction[action] = d.Scale(factor)
	}
	for _, d := range []*Distribution{&l.Request, &l.Create, &l.Attach, &l.Detach, &l.Delete, &l.Modify, &l.Optimize, &l.Snapshot, &l.Initialize, &l.Failover, &l.CatchUp} {
		*d = d.Scale(factor)
	}
	return l
}

type drawKey struct{ purpose, name string }

// random returns the next generator of the sequence that belongs to a purpose and a name.
func (s *Sim) random(purpose, name string) *rand.Rand {
	key := drawKey{purpose, name}
	s.draws[key]++
	h := fnv.New64a()
	h.Write([]byte(purpose + "\x00" + name))
	return rand.New(rand.NewPCG(scramble(h.Sum64()^scramble(s.config.Seed)), scramble(s.draws[key])))
}

// scramble is SplitMix64's output function. It keeps similar names and counts from giving similar draws.
func scramble(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func (s *Sim) draw(d Distribution, purpose, name string) time.Duration {
	if d == nil {
		return 0
	}
	return max(0, d(s.random(purpose, name)))
}

// Work is something that EC2 goes on doing after it has answered.
type Work string

// The kinds of work, as in [Latency].
const (
	WorkCreate     Work = "create"
	WorkAttach     Work = "attach"
	WorkDetach     Work = "detach"
	WorkDelete     Work = "delete"
	WorkModify     Work = "modify"
	WorkOptimize   Work = "optimize"
	WorkSnapshot   Work = "snapshot"
	WorkInitialize Work = "initialize"
	WorkFailover   Work = "failover"
	WorkCatchUp    Work = "catch-up"
)

type stall struct {
	work   Work
	volume string
}

// Stall keeps one kind of work from finishing until release is called. The volume is an id, a CSIVolumeName, or empty
// for all; for snapshots it is their source. A stalled detach shows as busy, and a forced detach still ends it.
func (s *Sim) Stall(work Work, volume string) (release func()) {
	s.lock()
	defer s.unlock()
	added := &stall{work, volume}
	s.stalls = append(s.stalls, added)
	return func() {
		s.lock()
		defer s.unlock()
		s.stalls = slices.DeleteFunc(s.stalls, func(other *stall) bool { return other == added })
		s.retryStalledWork()
	}
}

func (s *Sim) retryStalledWork() {
	stalledWork := s.stalledWork
	s.stalledWork = nil
	for _, retry := range stalledWork {
		retry()
	}
}

func (s *Sim) stalled(work Work, volumeID string) bool {
	return slices.ContainsFunc(s.stalls, func(st *stall) bool {
		return st.work == work && (st.volume == "" || st.volume == volumeID || st.volume == s.meta[volumeID].name)
	})
}

// drawDuration draws the duration of work on a volume.
func (s *Sim) drawDuration(d Distribution, work Work, volumeID string) time.Duration {
	return s.draw(d, string(work), s.meta[volumeID].name)
}

// finishAfter calls done after d, or when the work is no longer stalled and the volume's zone no longer cut off.
func (s *Sim) finishAfter(work Work, volumeID string, d time.Duration, done func()) {
	s.finishUnless(func() bool { return s.stalled(work, volumeID) || s.isCutOff(s.volume(volumeID).Zone) }, d, done)
}

func (s *Sim) finishUnless(stalled func() bool, d time.Duration, done func()) {
	var try func()
	try = func() {
		if stalled() {
			s.stalledWork = append(s.stalledWork, try)
			return
		}
		done()
	}
	s.after(d, try)
}
