package e2e

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/cleat/cleat/tests/internal/cluster"
)

// trimsFreeSpace needs a node plugin with a short --trim-interval.
func trimsFreeSpace(t *testing.T, c *cluster.Cluster) {
	const deletedMiB = 64
	// Without the option, ext4 writes 16 MiB of inode tables at some moment after the mount.
	c.Apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: $NAMESPACE}, provisioner: ebs.csi.aws.com, parameters: {type: gp3a}, mountOptions: [noinit_itable]}`)
	c.CreateClaim(cluster.Claim{Name: "data", Class: c.Namespace})
	c.RunPod(cluster.Pod{Name: "app", Claim: "data", Node: cluster.Node1})
	disk, err := c.EC2.DiskFile(c.VolumeID("data"))
	c.Must(err)
	storedMiB := func() int64 {
		var stat syscall.Stat_t
		c.Must(syscall.Stat(disk, &stat))
		return stat.Blocks * 512 >> 20
	}

	kept := c.Exec("app", fmt.Sprintf(`cd /data; dd if=/dev/urandom of=kept bs=1M count=4; dd if=/dev/zero of=deleted bs=1M count=%d; sync -f .; sha256sum <kept`, deletedMiB))
	before := storedMiB()
	c.Exec("app", "rm /data/deleted; sync -f /data")
	c.Eventually("the volume stores less", func() error {
		if now := storedMiB(); now > before-deletedMiB*9/10 {
			return fmt.Errorf("it has gone from %d to %d MiB", before, now)
		}
		return nil
	})
	if got := c.Exec("app", "dd if=/data/kept bs=1M iflag=direct | sha256sum"); got != kept {
		t.Errorf("the file that was kept has the digest %s, want %s", got, kept)
	}
}
