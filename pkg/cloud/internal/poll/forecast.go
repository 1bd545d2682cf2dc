package poll

import (
	"math"
	"sync"
	"time"
)

const (
	// Durations from 20 ms to 11 minutes, in bins that each are 11% longer than the last.
	forecastBins = 100
	shortestBin  = 0.02
	binGrowth    = 1.11

	// decay is the weight that the past keeps at each new completion.
	decay = 0.97
	// priorWeight is the weight, in completions, of the belief that anything can happen.
	priorWeight = 0.6
	// readPrice is the delay that one read is worth, as a share of the time that the work takes.
	readPrice = 0.04
	// urgency divides that price for urgent work, which gives about half the delay for twice the reads.
	urgency = 4
	// longestGap bounds the time between two reads.
	longestGap = 15 * time.Second
)

// binEnd[i] is where bin i ends, in seconds. prior is the belief before anything was seen: a few seconds, give or take a lot.
var binEnd, prior = func() (ends, weights [forecastBins]float64) {
	var sum float64
	for i := range ends {
		ends[i] = shortestBin * math.Pow(binGrowth, float64(i))
		spread := math.Log(ends[i] / 2)
		weights[i] = math.Pow(1+spread*spread/2, -2.5)
		sum += weights[i]
	}
	for i := range weights {
		weights[i] /= sum
	}
	return ends, weights
}()

func binStart(i int) float64 {
	if i == 0 {
		return 0
	}
	return binEnd[i-1]
}

// Forecast learns how long one kind of work takes, and from that when a read is worth making. The zero value is ready.
type Forecast struct {
	mu   sync.Mutex
	seen [forecastBins]float64
}

func (f *Forecast) weight(i int) float64 { return f.seen[i] + priorWeight*prior[i] }

// weightBetween is the part of bin i's weight that lies between two times.
func (f *Forecast) weightBetween(i int, from, to float64) float64 {
	overlap := min(to, binEnd[i]) - max(from, binStart(i))
	return f.weight(i) * max(0, overlap) / (binEnd[i] - binStart(i))
}

// observe records work that was not done after one time and was done after another.
func (f *Forecast) observe(notYet, done time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var shares [forecastBins]float64
	var sum float64
	for i := range shares {
		// The root keeps the old belief from explaining every observation its own way.
		if w := f.weightBetween(i, notYet.Seconds(), done.Seconds()); w > 0 {
			shares[i] = w / math.Sqrt(f.weight(i)/(binEnd[i]-binStart(i)))
			sum += shares[i]
		}
	}
	if sum == 0 {
		return
	}
	for i := range f.seen {
		// The next one will not take just as long, so the neighbours get a part.
		near := shares[max(i-1, 0)] + shares[min(i+1, forecastBins-1)]
		f.seen[i] = decay*f.seen[i] + (0.7*shares[i]+0.15*near)/sum
	}
}

// next says how long after its start to read about work that was not done after elapsed: when the
// delay to expect from not looking reaches the price of a read. A backlog of such work
// raises that price: callers then spend their time in the queue, and the same delay matters less.
func (f *Forecast) next(elapsed, backlog time.Duration, urgent bool) time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	now, typical := elapsed.Seconds(), f.median()
	var ahead float64
	for i := range forecastBins {
		ahead += f.weightBetween(i, now, math.Inf(1))
	}
	// Work that is far overdue is no longer typical work, and its own age sets the scale.
	scale := max(typical, now/3)
	if urgent {
		scale /= urgency
	}
	price := readPrice * (scale + backlog.Seconds()/2) * ahead
	latest := elapsed + min(seconds(max(2*typical, now/2)), longestGap)

	var done, delay float64
	for i := range forecastBins {
		from := max(now, binStart(i))
		width, weight := binEnd[i]-from, f.weightBetween(i, now, math.Inf(1))
		if width <= 0 {
			continue
		}
		// Within a bin the delay grows by done·x + density·x²/2.
		if after := delay + (done+weight/2)*width; after < price {
			done, delay = done+weight, after
			continue
		}
		density := weight / width
		x := (math.Sqrt(done*done+2*density*(price-delay)) - done) / density
		return min(seconds(from+x), latest)
	}
	return latest
}

func (f *Forecast) median() float64 {
	var total, sum float64
	for i := range forecastBins {
		total += f.weight(i)
	}
	for i := range forecastBins {
		if sum += f.weight(i); sum >= total/2 {
			return binEnd[i]
		}
	}
	return binEnd[forecastBins-1]
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
