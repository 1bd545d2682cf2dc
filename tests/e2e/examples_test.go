package e2e

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
	"github.com/cleat/cleat/tests/internal/cluster"
)

func TestExamples(t *testing.T) {
	c := cluster.Shared(t)

	c.Run("claim and snapshot", func(t *testing.T, c *cluster.Cluster) {
		t.Parallel()
		c.Apply(c.Example("claim.yaml"))
		written := firstOutput(c, "hello")
		if made := c.EC2.Volume(c.VolumeID("hello")); made.Type != "gp3" || !made.Encrypted {
			t.Errorf("the shipped class made %+v, want an encrypted gp3", made)
		}
		c.Apply(c.Example("snapshot.yaml"))
		if restored := firstOutput(c, "restored"); restored != written {
			t.Errorf("the restored volume holds %q, want %q", restored, written)
		}
	})

	c.Run("statefulset", func(t *testing.T, c *cluster.Cluster) {
		t.Parallel()
		c.Apply(c.Example("statefulset.yaml"))
		c.WaitStatefulSet("journal")
		c.Exec("journal-1", "test -s /data/journal")
		made := c.EC2.Volume(c.VolumeID("data-journal-1"))
		if want := (ec2sim.Shape{Type: "gp3", GiB: 10, IOPS: 4000, Throughput: 250}); made.Shape != want || made.Tags["namespace"] != c.Namespace {
			t.Errorf("the class made %+v, want %+v with the namespace as a tag", made, want)
		}
	})

	c.Run("block", func(t *testing.T, c *cluster.Cluster) {
		t.Parallel()
		c.Apply(c.Example("block.yaml"))
		if size := firstOutput(c, "raw"); size != "1073741824\n" {
			t.Errorf("the device has the size %q, want 1 GiB", size)
		}
	})

	// 1 and 2 are how e2fsck and btrfs say that they repaired something.
	for filesystem, repair := range map[string]string{"ext4": "%s -y || test $? = 1", "xfs": "%s", "btrfs": "echo y | %s || test $? = 2"} {
		c.Run("repair "+filesystem, func(t *testing.T, c *cluster.Cluster) {
			t.Parallel()
			repairFromAPod(t, c, filesystem, repair)
		})
	}
}

// repairFromAPod follows the steps of docs/refusals.md.
func repairFromAPod(t *testing.T, c *cluster.Cluster, filesystem, repair string) {
	// Classes and PersistentVolumes have no namespace to keep the tests apart.
	own := "repair-" + filesystem
	c.Apply(fmt.Sprintf(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s}, provisioner: ebs.csi.aws.com,
  volumeBindingMode: WaitForFirstConsumer, parameters: {csi.storage.k8s.io/fstype: %s}}`, own, filesystem))
	c.CreateClaim(cluster.Claim{Name: "data", Class: own})
	c.CreatePod(cluster.Pod{Name: "writer", Claim: "data", Script: "echo precious >/data/file"})
	c.WaitSucceeded("writer")
	c.DeletePod("writer")
	pv, id := c.PV("data").Name, c.VolumeID("data")
	c.WaitDetached(pv)

	path, err := c.EC2.DiskFile(id)
	c.Must(err)
	disk, err := os.OpenFile(path, os.O_WRONLY, 0)
	c.Must(err)
	_, err = disk.WriteAt(make([]byte, 4096), map[string]int64{"btrfs": 64 << 10}[filesystem]) // the first superblock
	c.Must(errors.Join(err, disk.Close()))

	reader := cluster.Pod{Name: "reader", Claim: "data", Script: "cat /data/file"}
	c.CreatePod(reader)
	refusal := c.WaitEvent("data", string(volume.DiskRefused)).Message
	command := regexp.MustCompile("`([^`]*) DEVICE`").FindStringSubmatch(refusal)
	if command == nil {
		t.Fatalf("the refusal names no command: %s", refusal)
	}
	c.DeletePod("reader")
	c.WaitDetached(pv)

	example := strings.NewReplacer("vol-0123456789abcdef0", id, "namespace: default", "namespace: "+c.Namespace, ": repair\n", ": "+own+"\n").
		Replace(c.Example("repair-pod.yaml"))
	c.Apply(example)
	c.WaitReady(own)
	c.Exec(own, fmt.Sprintf(repair, command[1]+" /dev/volume"))
	_, err = c.TryKubectl(example, "delete", "--filename=-")
	c.Must(err)
	c.WaitDetached(own)

	c.CreatePod(reader)
	if got := c.WaitSucceeded("reader"); got != "precious\n" {
		t.Errorf("the repaired volume holds %q", got)
	}
}

func firstOutput(c *cluster.Cluster, name string) (output string) {
	pod := c.WaitReady(name)
	c.Eventually("the pod "+name+" prints something", func() error {
		if output = c.Logs(*pod, ""); output == "" {
			return errors.New("its log is empty")
		}
		return nil
	})
	return output
}
