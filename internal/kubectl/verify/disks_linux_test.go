package verify

import (
	"bytes"
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/testutil/testenv"
)

func TestLocalDisksWriteReadAndTrim(t *testing.T) {
	testenv.NeedRoot(t)
	sim := ec2sim.New(ec2sim.Config{DiskDir: t.TempDir()})
	instance := sim.AddInstance(ec2sim.Instance{DevDir: t.TempDir()})
	defer func() { must(t, sim.Close()) }()
	id := sim.AddVolume(ec2sim.Volume{Shape: ec2sim.Shape{TrimOnAttach: true}}).ID
	disks, err := LocalDisks(instance.DevDir)
	must(t, err)
	if disks.Has(id) {
		t.Error("the disk shows before its attach")
	}
	must(t, sim.Attach(id, instance.ID, "/dev/sdf"))
	wantData := func(want []byte) {
		t.Helper()
		if got, err := disks.Read(id, len(want)); err != nil || !bytes.Equal(got, want) {
			t.Errorf("read %.20q with the error %v, want %.20q", got, err, want)
		}
	}
	must(t, disks.Write(id, probeData))
	wantData(probeData)
	must(t, disks.Trim(id, len(probeData)))
	wantData(make([]byte, len(probeData)))

	holder, err := os.OpenFile(localDisks(instance.DevDir).link(id), os.O_RDWR|os.O_EXCL, 0)
	must(t, err)
	defer holder.Close()
	if err := disks.Write(id, probeData); !errors.Is(err, syscall.EBUSY) {
		t.Errorf("a write to a disk in use gave %v", err)
	}
}
