package poll

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

// follow waits for n pieces of work as a poller would. It returns the reads per piece, and the delay as a share of their time.
func follow(f *Forecast, n int, takes func() float64) (reads, delay float64) {
	var total float64
	for range n {
		done, notYet := takes(), time.Duration(0)
		for {
			at := f.next(notYet, 0, false)
			if reads++; at.Seconds() >= done {
				f.observe(notYet, at)
				delay, total = delay+at.Seconds()-done, total+done
				break
			}
			notYet = at
		}
	}
	return reads / float64(n), delay / total
}

func TestForecastLearnsAnyShapeAtAnyScale(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	shapes := []struct {
		name         string
		takes        func() float64
		reads, delay float64
	}{
		{"steady", func() float64 { return 1 }, 2.2, 0.11},
		{"uniform", func() float64 { return 0.5 + r.Float64() }, 3.2, 0.13},
		{"long tail", func() float64 { return math.Exp(r.NormFloat64()) }, 5.5, 0.2},
		{"two peaks", func() float64 { return []float64{1, 1, 1, 6}[r.IntN(4)] }, 3.5, 0.13},
	}
	for _, shape := range shapes {
		for _, scale := range []float64{0.3, 1, 3.3, 8} {
			var f Forecast
			takes := func() float64 { return scale * shape.takes() }
			follow(&f, 30, takes)
			if reads, delay := follow(&f, 200, takes); reads > shape.reads || delay > shape.delay {
				t.Errorf("%s × %v: %.2f reads and a delay of %.3f, want at most %v and %v", shape.name, scale, reads, delay, shape.reads, shape.delay)
			}
		}
	}
}

func TestForecastUnlearns(t *testing.T) {
	for _, shift := range [][2]float64{{10, 1}, {1, 10}, {2, 3}, {3, 2}} {
		var f Forecast
		follow(&f, 500, func() float64 { return shift[0] })
		follow(&f, 60, func() float64 { return shift[1] })
		if reads, delay := follow(&f, 20, func() float64 { return shift[1] }); reads > 3 || delay > 0.2 {
			t.Errorf("from %v s to %v s: still %.2f reads and a delay of %.3f", shift[0], shift[1], reads, delay)
		}
	}
}

func TestForecastReadsLessOftenBehindABacklog(t *testing.T) {
	var f Forecast
	if alone, behind := f.next(time.Second, 0, false), f.next(time.Second, 20*time.Second, false); behind <= alone {
		t.Errorf("the next read is at %v alone, and at %v behind a backlog", alone, behind)
	}
}

func TestForecastReadsUrgentWorkSoonerExceptBehindABacklog(t *testing.T) {
	var f Forecast
	ratio := func(backlog time.Duration) float64 {
		return float64(f.next(time.Second, backlog, true)-time.Second) / float64(f.next(time.Second, backlog, false)-time.Second)
	}
	if alone, behind := ratio(0), ratio(time.Minute); alone > 0.6 || behind < 0.9 {
		t.Errorf("urgent work has %.2f of the usual gap alone, and %.2f behind a backlog", alone, behind)
	}
}

func TestForecastAlwaysNamesALaterReadAndNotTooLate(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	// From a microsecond to days, and sometimes none.
	some := func() time.Duration {
		return seconds(math.Pow(10, 12*r.Float64()-6)) * time.Duration(min(r.IntN(8), 1))
	}
	for range 200 {
		var f Forecast
		for range 50 {
			f.observe(some(), some())
			elapsed, backlog := some(), some()
			if gap := f.next(elapsed, backlog, false) - elapsed; gap <= 0 || gap > longestGap {
				t.Fatalf("after %v, with a backlog of %v, the next read comes in %v", elapsed, backlog, gap)
			}
		}
	}
}
