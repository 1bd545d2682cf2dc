package failover

import (
	"sync"
	"time"
)

// zones tracks the heartbeats of each zone as a whole. All its times are on this process's clock.
type zones struct {
	mu     sync.Mutex
	byName map[string]zoneHeartbeats
}

type zoneHeartbeats struct {
	// last is when any of the zone's nodes last renewed its Lease. There has been no gap between since and last.
	since, last time.Time
	// leaseDuration is that of the last renewal.
	leaseDuration time.Duration
}

// hasGap reports whether a renewal is missing. Kubelet renews after a quarter of the duration.
func (h zoneHeartbeats) hasGap() bool { return time.Since(h.last) > h.leaseDuration/2 }

func (z *zones) observe(zone string, leaseDuration time.Duration) {
	z.mu.Lock()
	defer z.mu.Unlock()
	h := z.byName[zone]
	if h.hasGap() {
		h.since = time.Now()
	}
	h.last, h.leaseDuration = time.Now(), leaseDuration
	z.byName[zone] = h
}

// survivors returns the zones whose heartbeats have come without a gap for d, if none of the zone's own has for that long.
//
// After an outage of the API server or of the watch, some zone is the last to be heard from again. The others then
// have a gap too, so it does not count as lost.
func (z *zones) survivors(zone string, d time.Duration) (names []string) {
	z.mu.Lock()
	defer z.mu.Unlock()
	lost, known := z.byName[zone]
	// An outage too short to leave a gap can hide a zone for a little more than a Lease's duration.
	if d = max(d, lost.leaseDuration*9/8); !known || time.Since(lost.last) < d {
		return nil
	}
	for name, h := range z.byName {
		if !h.hasGap() && time.Since(h.since) >= d {
			names = append(names, name)
		}
	}
	return names
}
