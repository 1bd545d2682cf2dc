// Package conformance runs Kubernetes's external storage suite against the test cluster. Run it with `make conformance`.
package conformance

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/onsi/ginkgo/v2/types"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/tests/internal/cluster"
)

var (
	tools = flag.String("tools", "", "the directory that scripts/conformance.sh built tools/conformance into")
	focus = flag.String("focus", "", "run only the specs whose names match this regular expression")
)

func TestMain(m *testing.M) { cluster.Main(m.Run) }

// standIns gives the names that the suite pulls to images that the nodes have.
var standIns = map[string]string{
	"registry.k8s.io/pause:3.10.1":                        "localhost/pause:e2e",
	"registry.k8s.io/e2e-test-images/busybox:1.37.0-1":    "docker.io/library/busybox:1.37",
	"registry.k8s.io/e2e-test-images/agnhost:2.56":        "localhost/agnhost:e2e",
	"registry.k8s.io/e2e-test-images/jessie-dnsutils:1.7": "localhost/agnhost:e2e",
	"registry.k8s.io/e2e-test-images/nginx:1.14-4":        "localhost/agnhost:e2e",
}

// A part of the suite has a cluster of its own, so that the serial specs need not wait for the others.
type part struct {
	name      string
	labels    string
	processes int
	binding   storagev1.VolumeBindingMode
	// twoZones takes the specs of topologyFile, which the other parts leave.
	twoZones bool
}

// topologyFile selects the specs about zones, which have no label.
const topologyFile = "/testsuites/topology.go"

// modifyStress selects the stress specs for attributes classes. They start no pod, so their claims must bind without one.
const modifyStress = "(Slow && /VolumeAttributesClass/)"

var parts = []part{
	{"parallel", "!Serial && !" + modifyStress, 6, storagev1.VolumeBindingWaitForFirstConsumer, false},
	{"serial", "Serial", 1, storagev1.VolumeBindingWaitForFirstConsumer, false},
	{"immediate", "!Serial && " + modifyStress, 4, storagev1.VolumeBindingImmediate, false},
	{"zones", "", 2, storagev1.VolumeBindingWaitForFirstConsumer, true},
}

// The suite's expansions use the class's filesystem, and growing a mounted ext4 needs CAP_SYS_RESOURCE.
const classes = `
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: conformance}
provisioner: ebs.csi.aws.com
volumeBindingMode: %s
parameters: {csi.storage.k8s.io/fstype: xfs}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata: {name: conformance}
driverName: ebs.csi.aws.com
parameters: {throughput: "200"}
`

func TestConformance(t *testing.T) {
	if *tools == "" {
		t.Skip("this tier runs with `make conformance`")
	}
	results := make([]types.SpecReports, len(parts))
	t.Run("suite", func(t *testing.T) {
		for i, p := range parts {
			t.Run(p.name, func(t *testing.T) { results[i] = p.run(t) })
		}
	})

	specs := slices.Concat(results...)
	passed, failed := specs.CountWithState(types.SpecStatePassed), specs.WithState(types.SpecStateFailureStates)
	for _, spec := range failed {
		t.Errorf("%s: %s", spec.State, spec.FullText())
	}
	if passed+len(failed) == 0 {
		t.Error("no spec ran: FOCUS must match the name of one that is not skipped, as out/conformance/*.json has it")
	}
	whole := *focus == "" && !slices.ContainsFunc(results, func(r types.SpecReports) bool { return len(r) == 0 })
	checkSkips(t, specs.WithState(types.SpecStateSkipped|types.SpecStatePending), whole)
	t.Logf("%d specs passed and %d failed", passed, len(failed))
}

func (p part) run(t *testing.T) types.SpecReports {
	c := cluster.Fresh(t, cluster.Options{Snapshots: true, SecondZone: p.twoZones, Images: []string{filepath.Join(*tools, "agnhost.tar")}})
	for name, image := range standIns {
		for _, node := range strings.Fields(c.Kubectl("get", "nodes", "--output=jsonpath={.items[*].metadata.name}")) {
			c.Node(node).Run("ctr --namespace k8s.io images tag " + image + " " + name)
		}
	}
	c.Apply(fmt.Sprintf(classes, p.binding))

	driver, err := filepath.Abs("testdata/driver.yaml")
	c.Must(err)
	output, err := filepath.Abs("../../out/conformance")
	c.Must(err)
	report := filepath.Join(output, p.name+".json")
	c.Must(os.RemoveAll(report))
	files := "--skip-file=" + topologyFile
	if p.twoZones {
		files = "--focus-file=" + topologyFile
	}
	// With no key, the suite skips what needs SSH. It would otherwise take the user's.
	err = c.Stream(os.Stdout, "env", "KUBE_SSH_KEY_PATH=/dev/null", filepath.Join(*tools, "ginkgo"),
		"--no-color", "--silence-skips", "--timeout=1h", fmt.Sprint("--procs=", p.processes), "--label-filter="+p.labels,
		"--focus="+*focus, "--skip="+leftOut, files, "--output-dir="+output, "--json-report="+p.name+".json",
		filepath.Join(*tools, "suite.test"), "--", "--storage.testdriver="+driver, "--provider=skeleton")
	if err != nil {
		t.Errorf("the suite: %v", err)
	}
	specs, err := readSpecs(report)
	c.Must(err)
	if !t.Failed() {
		waitAllDeleted(c)
	}
	inPart := types.MustParseLabelFilter(p.labels)
	return slices.DeleteFunc(specs, func(spec types.SpecReport) bool {
		return !inPart(spec.Labels()) || strings.HasSuffix(spec.LeafNodeLocation.FileName, topologyFile) != p.twoZones
	})
}

func readSpecs(file string) (specs types.SpecReports, err error) {
	content, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var reports []types.Report
	if err := json.Unmarshal(content, &reports); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	for _, report := range reports {
		specs = append(specs, report.SpecReports.WithLeafNodeType(types.NodeTypeIt)...)
	}
	return specs, nil
}

// waitAllDeleted checks what the suite cannot see: that EC2 has nothing left of what it made.
func waitAllDeleted(c *cluster.Cluster) {
	c.Eventually("EC2 has none of the suite's volumes and snapshots", func() error {
		if volumes := c.EC2.Volumes(); len(volumes) > 0 {
			return fmt.Errorf("it has %d volumes, such as %s with the tags %v", len(volumes), volumes[0].ID, volumes[0].Tags)
		}
		if snapshots := c.EC2.Snapshots(); len(snapshots) > 0 {
			return fmt.Errorf("it has %d snapshots, such as %s with the tags %v", len(snapshots), snapshots[0].ID, snapshots[0].Tags)
		}
		return nil
	})
}
