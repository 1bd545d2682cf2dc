// Package ec2sim simulates the parts of EC2, STS and IMDSv2 that an EBS driver uses, on their wire protocols.
//
// A [Sim] is an [net/http.Handler] for real sockets and an [net/http.RoundTripper] for use in memory, also inside a
// testing/synctest bubble:
//
//	sim := ec2sim.New(ec2sim.Config{Seed: 1})
//	defer sim.Close()
//	node := sim.AddInstance(ec2sim.Instance{})
//	sim.Update(func(s *ec2sim.Settings) { s.Latency = ec2sim.TypicalLatency() })
//	client := ec2.New(ec2.Options{Region: sim.Region(), HTTPClient: &http.Client{Transport: sim}, Credentials: anyKeys})
//
// Tests steer it with [Sim.Update] (how EC2 behaves), [Sim.Intercept] (faults in single calls) and [Sim.Stall] (work
// that does not finish). They change resources out of band with [Sim.AddVolume], [Sim.Attach], [Sim.UpdateInstance],
// [Sim.CutOff], [Sim.Do] and the like, and read the true state from [Sim.Volume], [Sim.VolumeHistory] and [Sim.Calls]. The maps and slices
// in what they read are shared, and must not be changed.
package ec2sim

import (
	"cmp"
	"container/heap"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"
)

// Account owns every resource, except the snapshots that others share with it.
const Account = "111122223333"

// Config is what cannot change while the simulator runs. The zero value works. See [Settings] for the rest.
type Config struct {
	// Seed decides all ids and latencies.
	Seed uint64
	// Region defaults to us-east-1.
	Region string
	// Zones default to the region's a, b and c, with ids such as use1-az1.
	Zones []Zone
	// InstanceTypes adds to, or replaces members of, the built-in ones.
	InstanceTypes []InstanceType
	// DiskDir, an existing directory, turns real disks on: a volume attached to an instance that has a DevDir is a loop
	// device backed by a sparse file in here. That needs root, Linux and the real clock.
	DiskDir string
}

// Zone is an availability zone.
type Zone struct{ Name, ID string }

// Sim is one account in one region. Its methods are safe for concurrent use.
type Sim struct {
	config   Config
	types    map[string]InstanceType
	closed   chan struct{}
	inFlight sync.WaitGroup

	mu       sync.Mutex
	now      time.Time // The time of the change being made. For an event, that is when it was due.
	settings Settings
	events   eventQueue
	timer    *time.Timer
	serial   int
	draws    map[drawKey]uint64

	volumes    store[Volume]
	snapshots  store[Snapshot]
	instances  store[Instance]
	meta       map[string]*volumeMetadata
	tokens     map[string][]tokenUse
	usage      usage
	stuckNames map[string][]string  // By instance, the device names that a forced detach left unusable.
	cutOff     map[string]time.Time // By zone, since when.
	failovers  []Failover
	disks      *disks

	buckets     map[string]*bucketLevel
	drained     time.Time
	hooks       []*hook
	stalls      []*stall
	stalledWork []func()
	calls       []Call
}

// New returns a simulator with no instances and no volumes. It has EC2's request limits and no latency.
func New(config Config) *Sim {
	config.Region = cmp.Or(config.Region, "us-east-1")
	if len(config.Zones) == 0 {
		config.Zones = defaultZones(config.Region)
	}
	s := &Sim{
		config:     config,
		types:      map[string]InstanceType{},
		closed:     make(chan struct{}),
		settings:   defaultSettings(),
		draws:      map[drawKey]uint64{},
		meta:       map[string]*volumeMetadata{},
		tokens:     map[string][]tokenUse{},
		usage:      usage{gib: map[string]int{}, iops: map[string]int{}},
		stuckNames: map[string][]string{},
		cutOff:     map[string]time.Time{},
		buckets:    map[string]*bucketLevel{},
		disks:      newDisks(config.DiskDir),
	}
	for _, t := range slices.Concat(builtInTypes, config.InstanceTypes) {
		s.types[t.Name] = t
	}
	return s
}

// Region returns the region's name.
func (s *Sim) Region() string { return s.config.Region }

// Zones returns the region's zones.
func (s *Sim) Zones() []Zone { return s.config.Zones }

// Close breaks the calls in flight and releases all disks. It returns what went wrong with disks during the whole run.
func (s *Sim) Close() error {
	s.lock()
	if !s.isClosed() {
		close(s.closed)
	}
	if s.timer != nil {
		s.timer.Stop()
	}
	err := s.disks.close()
	s.unlock()
	s.inFlight.Wait()
	return err
}

func (s *Sim) isClosed() bool {
	select {
	case <-s.closed:
		return true
	default:
		return false
	}
}

// lock takes the mutex and catches up with the clock. Work that has become due is finished here, with the time at which
// it was due. So the simulator needs no goroutine of its own.
func (s *Sim) lock() {
	s.mu.Lock()
	now := time.Now()
	for len(s.events) > 0 && !s.events[0].due.After(now) {
		e := heap.Pop(&s.events).(event)
		s.now = e.due
		e.run()
	}
	s.now = now
}

// unlock releases the mutex. With real disks it also sets a timer, because devices must come and go between calls.
func (s *Sim) unlock() {
	defer s.mu.Unlock()
	if !s.disks.enabled() || len(s.events) == 0 {
		return
	}
	wait := time.Until(s.events[0].due)
	if s.timer == nil {
		s.timer = time.AfterFunc(wait, func() {
			s.lock()
			defer s.unlock()
		})
		return
	}
	s.timer.Reset(wait)
}

// onEC2Clock converts a time of the test's clock. It takes the mutex.
func (s *Sim) onEC2Clock(t time.Time) time.Time {
	s.lock()
	defer s.unlock()
	return t.Add(s.settings.ClockSkew)
}

func (s *Sim) dateHeader() string { return s.onEC2Clock(time.Now()).UTC().Format(http.TimeFormat) }

func (s *Sim) after(d time.Duration, run func()) {
	heap.Push(&s.events, event{due: s.now.Add(d), serial: s.next(), run: run})
}

func (s *Sim) next() int {
	s.serial++
	return s.serial
}

func (s *Sim) newID(prefix string) string {
	return fmt.Sprintf("%s-0%016x", prefix, s.random("id", prefix).Uint64())
}

type event struct {
	due    time.Time
	serial int
	run    func()
}

type eventQueue []event

func (q eventQueue) Len() int      { return len(q) }
func (q eventQueue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *eventQueue) Push(e any)   { *q = append(*q, e.(event)) }

func (q eventQueue) Less(i, j int) bool {
	return cmp.Or(q[i].due.Compare(q[j].due), q[i].serial-q[j].serial) < 0
}

func (q *eventQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}
