package e2e

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/top"
	"github.com/cleat/cleat/tests/internal/cluster"
)

func TestVolumeHealth(t *testing.T) {
	c := cluster.Fresh(t, cluster.Options{Install: cluster.Install{Values: "controller: {volumeHealthInterval: 4s}"}})
	c.CreateClaim(cluster.Claim{Name: "data", Class: cluster.XFS})
	c.RunPod(cluster.Pod{Name: "app", Claim: "data", Node: cluster.Node1})
	id := c.VolumeID("data")

	c.Exec("app", "(while dd if=/dev/zero of=/data/load bs=4k count=16 conv=fsync; do sleep 0.2; done) >/dev/null 2>&1 &")
	var report top.Report
	out := c.Cleat("top", "pod/app", "-o", "json")
	c.Must(json.Unmarshal([]byte(out), &report))
	if rows := report.Items; len(rows) != 1 || string(rows[0].Volume) != id || rows[0].Rates == nil || rows[0].Rates.Write.IOPS == 0 {
		t.Errorf("top does not show the writes to %s:\n%s", id, out)
	}

	c.EC2.UpdateVolume(id, func(v *ec2sim.Volume) { v.Impaired = true })
	if event := c.WaitEvent("data", "EBS has disabled I/O on "+id); event.Reason != "IODisabled" || !strings.Contains(event.Message, "enable-volume-io") {
		t.Errorf("the Event is %s: %s", event.Reason, event.Message)
	}
	c.EC2.UpdateVolume(id, func(v *ec2sim.Volume) { v.Impaired = false })
	c.WaitEvent("data", "IODisabled has ended")
}
