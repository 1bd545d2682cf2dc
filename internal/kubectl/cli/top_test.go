package cli

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/kubectl/top"
)

// ioAfter is a node's report after some seconds of 3,000 writes a second, of 16 KiB and 8 ms each.
func ioAfter(seconds int, conditions string) string {
	return fmt.Sprintf(`{"volumes": {"$VOL": {"device": "/dev/nvme1n1", "conditions": [%s], "counters": {"time": "2026-01-01T00:00:%02dZ", "source": "ebs",
  "write": {"ops": %d, "bytes": %d, "microseconds": %d}, "queueLength": 24, "exceeded": {"volumeIOPS": %d}}}}}`,
		conditions, seconds, 3000*seconds, 3000*seconds<<14, 3000*seconds*8000, 900_000*seconds)
}

// measure runs top, while node a gives one report and then the other.
func (env *testEnv) measure(first, last string, args ...string) result {
	env.podReplies["node-a/v1/io"], env.requests = first, nil
	done := make(chan result)
	go func() { done <- env.run(append([]string{"top", "--interval=2s"}, args...)...) }()
	for {
		select {
		case r := <-done:
			return r
		case <-time.After(time.Millisecond):
			env.mu.Lock()
			if slices.ContainsFunc(env.requests, func(r string) bool { return strings.Contains(r, "node-a") && strings.Contains(r, "/v1/io") }) {
				env.podReplies["node-a/v1/io"] = last
			}
			env.mu.Unlock()
		}
	}
}

func TestTopNamesTheLimitAndTheChange(t *testing.T) {
	env := newTestEnv(t)
	env.bind("wal", "pv-wal", env.addVolume(nil))
	env.bind("idle", "pv-idle", env.addVolume(nil))
	env.put("VolumeAttachment wal", "spec: {attacher: ebs.csi.aws.com, nodeName: b, source: {persistentVolumeName: pv-wal}}, status: {attached: true}")
	r := env.measure(ioAfter(1, ""), ioAfter(4, ""), "-A", "--sort-by= IOPS").want(exitFound,
		"NAMESPACE CLAIM NODE TYPE IOPS MIB/S LATENCY QUEUE LIMITED-BY\nshop data a gp3 3000/3000 46.9/125 8.0ms 24 VolumeIOPS\nshop wal b gp3 - - - - -\n",
		"shop/data: Demand was over the volume's IOPS for 90% of the time.", `iops: "6000"`, "did not answer on b.", "!idle")
	t.Log(r.out)

	var report top.Report
	env.must(json.Unmarshal([]byte(env.measure(ioAfter(1, ""), ioAfter(4, ""), "pod/db", "--aws=off", "-o", "json").want(exitFound, "!iopsLimit").out), &report))
	if len(report.Items) != 1 || report.Items[0].Rates.Write.IOPS != 3000 || !strings.Contains(report.Items[0].Findings[0].Advice, "more iops") {
		t.Errorf("without AWS the report is %+v", report)
	}
}

func TestTopKeepsANodesWordsAsText(t *testing.T) {
	env := newTestEnv(t)
	stalled := ioAfter(1, `{"reason": "IOPerformanceStalled", "message": "hangs \u001b[2J"}`)
	env.measure(stalled, stalled, "PVC", " Data").want(exitFound, "24 IOPerformanceStalled", "data: hangs", "!\x1b")
}

func TestTopWithNothingToMeasure(t *testing.T) {
	env := newTestEnv(t)
	env.run("top", "--interval=1s").want(exitUsage, "use 2s to 5m")
	env.run("top", "pvc/data", "-A").want(exitUsage, "together with -A")
	env.run("top", "--sort-by=size").want(exitUsage, "latency")
	env.run("top", "-l", "a b").want(exitUsage)
	env.run("top", "pvc/none").want(exitFailed, "claim none in namespace shop")
	env.run("top", "-n", "other").want(exitOK, "No EBS volume is attached in namespace other")
	env.run("top", "-l", "app=none", "-o", "json").want(exitOK, `"items": []`)
	env.run("top").want(exitFailed, "no node plugin answered")
	env.apiErrors["/proxy/"] = http.StatusForbidden
	env.run("top").want(exitFailed, "get on their pods/proxy")
}
