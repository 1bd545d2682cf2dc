package cloud

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/cleat/cleat/pkg/cloud/internal/lag"
)

func TestAMissIsLagOnlyOnceTheVolumeIsKnownToHaveOutlivedIt(t *testing.T) {
	const id, floor, age = "vol-0123456789abcdef0", 8 * time.Second, 5 * time.Minute
	synctest.Test(t, func(t *testing.T) {
		l := existenceLog{lag: lag.New(floor, nil), clock: &ec2Clock{}}
		l.seen(id, time.Time{})
		time.Sleep(age)
		l.known.Update(id, rememberFacts, func(e *existence) { e.lastMissed = time.Now() })

		time.Sleep(floor / 2)
		if l.seen(id, time.Time{}); l.lag.Measured() != 0 {
			t.Errorf("what may be a stale read of a deleted volume counts as a lag of %v", l.lag.Measured())
		}
		time.Sleep(floor)
		if l.seen(id, time.Time{}); l.lag.Measured() != age {
			t.Errorf("the miss of a volume that still exists counts as a lag of %v, want %v", l.lag.Measured(), age)
		}
	})
}
