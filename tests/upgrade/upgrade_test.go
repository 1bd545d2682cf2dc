// Package upgrade checks that this checkout carries on with all that the first release stored. Run it with `make upgrade-check`.
package upgrade

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/tests/internal/cluster"
)

var release = flag.String("release", "", "the directory in which scripts/upgrade-check.sh put the first release's source and image")

func TestMain(m *testing.M) { cluster.Main(m.Run) }

const (
	firstImage = "localhost/cleat:first-release"
	// values are the same before and after, as they would be for a user.
	values = `
controller:
  autoGrow: act
  labelTags: act
  labelTagsAllow: [team, cost]
  additionalArgs: [--auto-grow-interval=1s, --failover-stopped]
`
	// One node stays up throughout. The other is stopped, and has failover's taint when the upgrade begins.
	steadyNode, stoppedNode = cluster.Node1, cluster.Node2
)

// A use has the first release store something. The function that it returns goes on with that after the upgrade.
type use struct {
	name  string
	begin func(u *upgrade) (resume func())
}

// uses begin and resume in this order.
var uses = []use{
	{"a writing pod", writingPod},
	{"a raw block volume", blockVolume},
	{"a read-only block volume's loop device", readOnlyBlock},
	{"a volume with an attributes class", attributesClass},
	{"the tags that keep IOPS in step with size", iopsRatio},
	{"snapshots", snapshots},
	{"the tag synced-tags", syncedTags},
	{"the annotation auto-grow-history", autoGrowHistory},
	{"finalizers", finalizers},
	{"a client token", clientToken},
	{"the node's record of a format", interruptedFormat},
	{"the node's records of mounts", mountRecords},
	{"failover's taint", failoverTaint},
	{"Leases", leases},
}

type upgrade struct {
	*cluster.Cluster
	t *testing.T
	// releases end the work that EC2 keeps pending until the new version leads.
	releases []func()
}

func TestUpgrade(t *testing.T) {
	if *release == "" {
		t.Skip("this tier runs with `make upgrade-check`")
	}
	u := &upgrade{t: t, Cluster: cluster.Fresh(t, cluster.Options{
		NoInstall: true, Snapshots: true, Images: []string{filepath.Join(*release, "image.tar")},
	})}
	u.installFirstRelease()
	resumes := make([]func(), len(uses))
	for i, use := range uses {
		t.Log("the first release:", use.name)
		resumes[i] = use.begin(u)
	}

	t.Log("upgrading")
	u.installCheckout()
	for i, use := range uses {
		t.Log("this checkout:", use.name)
		resumes[i]()
	}

	t.Log("deleting everything")
	u.Kubectl("delete", "statefulsets,pods,pvc,volumesnapshots", "--all", "--wait=false")
	u.WaitNothingLeft()
	u.Eventually("no snapshot and no record on a node is left", func() error {
		if left := u.EC2.Snapshots(); len(left) > 0 {
			return fmt.Errorf("EC2 has %s", left[0].ID)
		}
		if left := u.records(steadyNode, "*") + u.records(stoppedNode, "*"); left != "" {
			return fmt.Errorf("the nodes have %s", left)
		}
		return nil
	})
}

// installFirstRelease also gives EC2 that release's IAM policy, which the upgrade leaves as it is.
func (u *upgrade) installFirstRelease() {
	deploy := filepath.Join(*release, "source", "deploy")
	document, err := os.ReadFile(filepath.Join(deploy, "iam", "policy.json"))
	u.Must(err)
	policy, err := ec2sim.ParsePolicy(document)
	u.Must(err)
	u.EC2.Update(func(s *ec2sim.Settings) { s.Policy = policy })

	manifest, err := u.Command(values, "helm", "template", "kustomize", filepath.Join(deploy, "chart"), "--values=-",
		"--namespace="+cluster.DriverNamespace, "--kube-version=1.34.0", "--set=sidecars.snapshotter.forceEnable=true")
	u.Must(err)
	u.Install(cluster.Install{Manifest: regexp.MustCompile(`[^"\s]+/cleat:v0\.1\.0`).ReplaceAllString(manifest, firstImage)})
	u.WaitDriver()
	u.Must(u.runs(firstImage, "", cluster.Controller, cluster.NodePlugin))
}

// installCheckout starts the stopped node only when no old controller is left, so that its taint is the new one's to remove.
func (u *upgrade) installCheckout() {
	u.Install(cluster.Install{Values: values})
	u.Eventually("the old controllers have ended", func() error { return u.runs(cluster.Image, steadyNode, cluster.Controller) })
	u.Leader("cleat-controller")
	for _, release := range u.releases {
		release()
	}
	if !u.outOfService(stoppedNode) {
		u.t.Fatal("the taint went while its node was stopped")
	}
	u.startInstance(stoppedNode)
	u.WaitDriver()
	u.Eventually("the old pods have ended", func() error { return u.runs(cluster.Image, "", cluster.Controller, cluster.NodePlugin) })
}
