package ec2sim_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/ec2sim"
)

// Package verify has the tests that feed its real output to ParseReport.

func reportOf(findings string) []byte {
	return []byte(`{"format": "cleat-verify/v1", "findings": [` + findings + `]}`)
}

func TestAReportSetsOnlyWhatItAnswers(t *testing.T) {
	report, err := ec2sim.ParseReport(reportOf(`{"id": "short-pages", "answer": "no"}, {"id": "strict-detach", "result": "NotAsked"},
		{"id": "locked-snapshot", "answer": "accepted"}, {"id": "a-later-question", "answer": "maybe"},
		{"id": "read-lag", "seconds": {"min": 0, "median": 1, "max": 12.5}}`))
	ok(t, err)
	settings := ec2sim.Settings{Quirks: ec2sim.Quirks{ShortPages: true, StrictDetach: true, LockedSnapshotCode: "Locked"}}
	report.Apply(&settings)
	if want := (ec2sim.Quirks{StrictDetach: true, LockedSnapshotCode: "Locked"}); settings.Quirks != want || report.ReadLag() != 12500*time.Millisecond {
		t.Errorf("got %+v and the lag %s", settings.Quirks, report.ReadLag())
	}
}

// The file is the output of verify before it asked about Multi-AZ volumes.
func TestAnEarlierReportStillLoads(t *testing.T) {
	report := must(ec2sim.ParseReport(must(os.ReadFile("testdata/first-report.json"))))
	settings := ec2sim.Settings{Quirks: ec2sim.Quirks{ShortPages: true, StandbyTakesIO: true}, MultiAZTypes: []string{"io2"}}
	report.Apply(&settings)
	q := settings.Quirks
	equal(t, []bool{q.TokenSpansZones, q.ListsAllModifications, q.ShortPages, q.StandbyTakesIO}, []bool{true, true, false, true})
	equal(t, settings.MultiAZTypes, []string{"io2"})
}

func TestABadReportIsRefused(t *testing.T) {
	for want, data := range map[string][]byte{
		"not the output":         []byte("Reads\n  ✓ read-lag"),
		"format is":              []byte(`{"checks": []}`),
		"no answer from EC2":     reportOf(`{"id": "cluster-write", "seconds": {"max": 1}}`),
		"not yes or no":          reportOf(`{"id": "short-pages", "answer": "true"}`),
		"a list of volume types": reportOf(`{"id": "multi-az-types", "answer": "gp3,GP2"}`),
		"unchanged or noise":     reportOf(`{"id": "trimmed-reads", "answer": "ones"}`),
		"not an error code":      reportOf(`{"id": "second-clone", "answer": "it failed"}`),
		"not a whole number":     reportOf(`{"id": "clock-skew", "answer": "1s"}`),
		"read-lag: its secon":    reportOf(`{"id": "read-lag", "answer": "3"}`),
	} {
		if _, err := ec2sim.ParseReport(data); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", data, err, want)
		}
	}
}

func TestOnlyAGovernanceLockCanBeRemoved(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		for mode, removable := range map[string]bool{"governance": true, "compliance": false} {
			id := w.AddSnapshot(ec2sim.Snapshot{}).ID
			_, err := w.Do("LockSnapshot", map[string]string{"SnapshotId": id, "LockMode": mode, "LockDuration": "1"})
			ok(t, err)
			_, unlockErr := w.Do("UnlockSnapshot", map[string]string{"SnapshotId": id})
			_, deleteErr := w.Do("DeleteSnapshot", map[string]string{"SnapshotId": id})
			if (unlockErr == nil) != removable || (deleteErr == nil) != removable {
				t.Errorf("with a %s lock, unlocking gave %v and deleting %v", mode, unlockErr, deleteErr)
			}
		}
	})
}
