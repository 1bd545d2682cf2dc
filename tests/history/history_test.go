package history

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

var (
	firstSeed = flag.Uint64("first", 1, "the seed of the first history")
	histories = flag.Uint64("histories", 100, "how many histories to run")
	replay    = flag.Uint64("seed", 0, "print the history of this seed")
	twice     = flag.Bool("twice", false, "run each seed twice, and count those that give the very same history")
	maxLag    = flag.Duration("lag", bound, "the most that a read lags")
	reportAt  = flag.String("report", "", "a JSON report of `kubectl cleat verify`, whose account the simulator then imitates")
	reads     = flag.Bool("reads", false, "print the reads too")
)

func TestMain(m *testing.M) {
	// On one thread the scheduler has the least to choose, and a history has no use for a second.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(800)
	flag.Parse()
	if *reportAt != "" {
		if err := loadReport(*reportAt); err != nil {
			fmt.Fprintf(os.Stderr, "reading %s: %v\n", *reportAt, err)
			os.Exit(2)
		}
	}
	os.Exit(m.Run())
}

// imitate gives the simulator the behaviour that a report has seen. It is nil without one.
var imitate func(*ec2sim.Settings)

func loadReport(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	report, err := ec2sim.ParseReport(text)
	if err != nil {
		return err
	}
	imitate, *maxLag = report.Apply, max(*maxLag, report.ReadLag())
	return nil
}

func replayCommand(seed uint64, lag time.Duration) string {
	command := fmt.Sprintf("make histories SEED=%d LAG=%v", seed, lag)
	if *reportAt != "" {
		command += fmt.Sprintf(" REPORT=%q", *reportAt)
	}
	return command
}

func record(t *testing.T, seed uint64, lag time.Duration) (h *history) {
	defer func() {
		if r := recover(); r != nil {
			t.Fatalf("seed %d: %v\nreplay it with: %s", seed, r, replayCommand(seed, lag))
		}
	}()
	synctest.Test(t, func(*testing.T) { h = run(seed, lag) })
	return h
}

// describe returns the findings that fail a history, or with limits all of them.
func describe(h *history, findings []finding, withLimits bool) string {
	var text strings.Builder
	for _, f := range findings {
		if f.limit == "" || withLimits {
			fmt.Fprintf(&text, "%8.3f %s: %s\n", f.at.Sub(h.began).Seconds(), f.violation, words(f.detail, string(f.limit)))
		}
	}
	return text.String()
}

// failureBudget is the share of histories that may fail. Beyond the flag, a process that has yet to see a stale read can be misled by its first.
func failureBudget(lag time.Duration) float64 {
	switch {
	case lag <= bound:
		return 0
	case lag <= 30*time.Second:
		return 0.02
	}
	return 0.05
}

func TestHistories(t *testing.T) { checkHistories(t, *firstSeed, *histories, *maxLag) }

func TestLagBeyondTheFlag(t *testing.T) {
	for _, lag := range []time.Duration{30 * time.Second, 2 * time.Minute} {
		t.Run(lag.String(), func(t *testing.T) { checkHistories(t, 1, 100, lag) })
	}
}

func checkHistories(t *testing.T, first, n uint64, lag time.Duration) {
	tally := map[string]int{}
	for seed := first; seed < first+n; seed++ {
		h := record(t, seed, lag)
		findings := check(h)
		failures := slices.DeleteFunc(slices.Clone(findings), func(f finding) bool { return f.limit != "" })
		if len(failures) > 0 {
			report := t.Logf
			if failureBudget(lag) == 0 || slices.ContainsFunc(failures, func(f finding) bool { return slices.Contains(never, f.violation) }) {
				report = t.Errorf
			}
			report("seed %d, %s lag:\n%sreplay it with: %s", seed, h.lagShape, describe(h, findings, false), replayCommand(seed, lag))
			tally["histories that failed"]++
			tally["histories that failed under "+h.lagShape+" lag"]++
			tally["histories that failed first as: "+string(failures[0].violation)]++
		}
		tally["histories"]++
		tally["CSI calls"] += len(h.calls)
		tally["EC2 requests"] += len(h.requests)
		for _, r := range h.requests {
			if r.Applied && (r.Action == "FailoverVolumes" || r.Action == "CreateSnapshots") {
				tally["calls of "+r.Action+" that took effect"]++
			}
		}
		tally["faults"] += len(h.events) - 1
		if *twice && record(t, seed, lag).timeline(true) == h.timeline(true) {
			tally["histories that came out the same twice"]++
		}
		met := map[limit]bool{}
		for _, f := range findings {
			if f.limit != "" && !met[f.limit] {
				met[f.limit] = true
				tally["histories that met the limit "+string(f.limit)]++
			}
		}
	}
	for _, what := range sortedKeys(tally) {
		t.Logf("%8d %s", tally[what], what)
	}
	if failed := tally["histories that failed"]; float64(failed) > failureBudget(lag)*float64(n) {
		t.Errorf("%d of %d histories failed, and at most %.0f%% may", failed, n, 100*failureBudget(lag))
	}
}

// TestReplay tries a seed several times, since Go orders at random what happens at the same instant.
func TestReplay(t *testing.T) {
	if *replay == 0 {
		t.Skip("needs -seed")
	}
	const tries = 200
	var h *history
	for try := range tries {
		h = record(t, *replay, *maxLag)
		if findings := check(h); describe(h, findings, false) != "" {
			t.Fatalf("try %d:\n%s\n%s", try+1, h.timeline(*reads), describe(h, findings, true))
		}
	}
	t.Logf("no failure in %d tries; the last:\n%s\n%s", tries, h.timeline(*reads), describe(h, check(h), true))
}
