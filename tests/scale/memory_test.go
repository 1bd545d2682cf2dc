// Package scale measures the built controller in a large cluster: go test -run '^$' -bench . ./tests/scale
package scale

import (
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/rig"
)

const (
	volumes = 10_000
	nodes   = 1_000
	pods    = 3 * volumes // one with each volume, and twenty more on each node
	moves   = 500
)

// BenchmarkControllerMemory fills the caches, changes every object once, and detaches and
// attaches many volumes at once, all under drift checks and health checks that follow one another closely.
func BenchmarkControllerMemory(b *testing.B) {
	for name, streams := range map[string]bool{"streamed lists": true, "paged lists": false} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				measure(b, streams)
			}
		})
	}
}

func measure(b *testing.B, streamsLists bool) {
	r := rig.Start(b)
	r.Sim.Update(func(s *ec2sim.Settings) { s.Throttle.Scale, s.Latency = 10, ec2sim.TypicalLatency() })
	volumeIDs, instanceIDs := populate(b, r.Sim)
	kubernetes := newAPI(b, volumeIDs, instanceIDs, streamsLists)
	server := httptest.NewServer(kubernetes)
	defer server.Close()
	kubeconfig := filepath.Join(r.Dir, "kubeconfig")
	must(b, os.WriteFile(kubeconfig, fmt.Appendf(nil,
		`{"current-context":"c","contexts":[{"name":"c","context":{"cluster":"c"}}],"clusters":[{"name":"c","cluster":{"server":%q}}]}`, server.URL), 0o600))

	controller := r.Controller("--kubeconfig="+kubeconfig, "--drift-interval=5s", "--failover=act", "--volume-health-interval=4s")
	controller.Env["POD_NAMESPACE"] = "kube-system"
	defer controller.Kill()
	rig.Run(b, controller)
	waitForNoDrift := func() {
		await(b, "a drift check has found all volumes in place", func() bool {
			_, metrics := controller.Get(b.Context(), "/metrics")
			return strings.Contains(metrics, `cleat_attachment_drift{kind="detached"} 0`) && strings.Contains(metrics, `cleat_attachment_drift{kind="stray"} 0`)
		})
	}
	waitForNoDrift()
	close(kubernetes.change)
	kubernetes.changed.Wait()
	move(b, controller, volumeIDs, instanceIDs)

	last := slices.Max(volumeIDs)
	checks := func() int {
		return len(slices.DeleteFunc(r.Sim.Calls("DescribeVolumes"), func(c ec2sim.Call) bool { return !c.Names(last) }))
	}
	earlier := checks()
	await(b, "two more drift checks have run", func() bool { return checks() >= earlier+2 })
	await(b, "the health of every volume has been read", func() bool {
		return slices.ContainsFunc(r.Sim.Calls("DescribeVolumeStatus"), func(c ec2sim.Call) bool { return c.Names(last) && c.Code == "" && !c.End.IsZero() })
	})
	waitForNoDrift()
	b.ReportMetric(mebibytes(b, controller.Pid(), "VmHWM"), "MiB-peak")
	b.ReportMetric(mebibytes(b, controller.Pid(), "VmRSS"), "MiB-resident")
	b.ReportMetric(0, "ns/op")
}

func populate(b *testing.B, sim *ec2sim.Sim) (volumeIDs, instanceIDs []string) {
	for range nodes {
		instanceIDs = append(instanceIDs, sim.AddInstance(ec2sim.Instance{}).ID)
	}
	for i := range volumes {
		name := fmt.Sprintf("pvc-22222222-0000-4000-8000-0000000%05d", i)
		v := sim.AddVolume(ec2sim.Volume{Tags: map[string]string{
			"CSIVolumeName": name, "ebs.csi.aws.com/cluster": "true", "kubernetes.io/created-for/pv/name": name,
			"kubernetes.io/created-for/pvc/name": fmt.Sprintf("data-database-%05d", i), "kubernetes.io/created-for/pvc/namespace": fmt.Sprint("team-", i%100),
		}})
		must(b, sim.Attach(v.ID, instanceIDs[i%nodes], fmt.Sprintf("/dev/xvda%c", 'a'+i/nodes)))
		volumeIDs = append(volumeIDs, v.ID)
	}
	return volumeIDs, instanceIDs
}

func move(b *testing.B, controller *rig.Plugin, volumeIDs, instanceIDs []string) {
	capability := &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
	}
	var all errgroup.Group
	for i := range moves {
		all.Go(func() error {
			_, err := controller.ControllerUnpublishVolume(b.Context(), &csi.ControllerUnpublishVolumeRequest{VolumeId: volumeIDs[i], NodeId: instanceIDs[i]})
			if err == nil {
				_, err = controller.ControllerPublishVolume(b.Context(), &csi.ControllerPublishVolumeRequest{VolumeId: volumeIDs[i], NodeId: instanceIDs[i], VolumeCapability: capability})
			}
			return err
		})
	}
	must(b, all.Wait())
}

func mebibytes(b *testing.B, pid int, field string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	must(b, err)
	kibibytes, err := strconv.ParseFloat(string(regexp.MustCompile(field + `:\s*(\d+) kB`).FindSubmatch(status)[1]), 64)
	must(b, err)
	return kibibytes / 1024
}

func await(b *testing.B, what string, done func() bool) {
	for deadline := time.Now().Add(10 * time.Minute); !done(); time.Sleep(time.Second) {
		if time.Now().After(deadline) {
			b.Fatal("gave up waiting until " + what)
		}
	}
}

func must(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func TestMain(m *testing.M) {
	// There are only benchmarks here, so a plain test run need not build the programs.
	if slices.ContainsFunc(os.Args, func(arg string) bool { return strings.HasPrefix(arg, "-test.bench=") }) {
		rig.Main(m.Run)
	}
	m.Run()
}
