//go:build linux

package driver

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cleat/cleat/internal/testutil/testenv"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

func TestMain(m *testing.M) { testenv.RunInMountNamespace(m) }

const nodeVolume = "vol-0123456789abcdef0"

type heardNotice struct {
	volume.Subject
	volume.Notice
}

// nodeFixture is the Node service over a real Host with a /dev of its own.
type nodeFixture struct {
	*Node
	t        *testing.T
	dir      string
	metrics  *prometheus.Registry
	notices  chan heardNotice
	expanded map[volume.ID]int64
}

func newNodeFixture(t *testing.T) *nodeFixture {
	w := &nodeFixture{t: t, dir: t.TempDir(), metrics: prometheus.NewRegistry(), notices: make(chan heardNotice, 100), expanded: map[volume.ID]int64{}}
	h, err := host.New(host.Config{StateDir: w.dir + "/state", DevDir: w.dir + "/dev", DeviceWait: time.Millisecond})
	w.must(err)
	w.Node = NewNode(NodeConfig{
		Host: h, Notifier: w, Metrics: w.metrics,
		Expanded: func(id volume.ID, bytes int64) { w.expanded[id] = bytes },
	})
	return w
}

func (w *nodeFixture) Notify(s volume.Subject, n volume.Notice) { w.notices <- heardNotice{s, n} }

func (w *nodeFixture) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *nodeFixture) wantCode(err error, code codes.Code, phrase string) {
	w.t.Helper()
	if s := status.Convert(err); s.Code() != code || !strings.Contains(s.Message(), phrase) {
		w.t.Errorf("got %v, want %s with %q", err, code, phrase)
	}
}

func (w *nodeFixture) wantNotice(reason volume.Reason, phrase string) {
	w.t.Helper()
	select {
	case n := <-w.notices:
		if n.Volume != nodeVolume || n.Reason != reason || !strings.Contains(n.Message, phrase) || strings.HasPrefix(n.Message, string(reason)) {
			w.t.Fatalf("heard %+v, want %s with %q", n, reason, phrase)
		}
	case <-time.After(time.Minute):
		w.t.Fatalf("heard nothing, want %s", reason)
	}
}

// attach gives the node an empty disk for nodeVolume.
func (w *nodeFixture) attach() *os.File {
	testenv.NeedRoot(w.t)
	testenv.NeedTools(w.t, "mount", "blkid", "mkfs.ext4")
	image, link := w.dir+"/image", w.dir+"/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_vol0123456789abcdef0"
	w.must(errors.Join(os.WriteFile(image, nil, 0o600), os.Truncate(image, 64<<20), os.MkdirAll(filepath.Dir(link), 0o755)))
	loop, err := testenv.NewLoopDevice(image)
	w.must(err)
	w.must(errors.Join(os.Symlink(loop.Name(), link), os.Symlink(loop.Name(), w.dir+loop.Name())))
	w.t.Cleanup(func() {
		for _, path := range []string{"/a", "/b", "/staging"} {
			_ = unix.Unmount(w.dir+path, unix.MNT_DETACH)
		}
		loop.Close()
	})
	return loop
}

// stageObserver is a NodeHealth that only hears of stages.
type stageObserver struct {
	NodeHealth
	reasons []volume.Reason
}

func (o *stageObserver) ObserveStage(_ volume.ID, err error) {
	o.reasons = append(o.reasons, volume.ReasonOf(err))
}

func TestNodeHealthHearsOfAFailedStageAndOfItsEnd(t *testing.T) {
	w, observer := newNodeFixture(t), &stageObserver{}
	w.config.Health = observer
	stage := &csi.NodeStageVolumeRequest{
		VolumeId: nodeVolume, StagingTargetPath: w.dir + "/staging", VolumeCapability: nodeCapability(csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, false),
	}
	_, err := w.NodeStageVolume(t.Context(), stage)
	w.wantCode(err, codes.Unavailable, "DeviceNotReady")
	_, _ = w.NodeUnstageVolume(t.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: nodeVolume, StagingTargetPath: stage.GetStagingTargetPath()}) // It takes root.
	if len(observer.reasons) != 2 || observer.reasons[0] != volume.DeviceNotReady || observer.reasons[1] != "" {
		t.Errorf("it heard of %q", observer.reasons)
	}
}

func nodeCapability(mode csi.VolumeCapability_AccessMode_Mode, block bool) *csi.VolumeCapability {
	c := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode}, AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}}}
	if block {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	return c
}

func (w *nodeFixture) publishRequest(pod string) *csi.NodePublishVolumeRequest {
	return &csi.NodePublishVolumeRequest{
		VolumeId: nodeVolume, StagingTargetPath: w.dir + "/staging", TargetPath: w.dir + "/" + pod,
		VolumeCapability: nodeCapability(csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER, false),
	}
}

func (w *nodeFixture) stage(r *csi.NodePublishVolumeRequest) error {
	_, err := w.NodeStageVolume(w.t.Context(), &csi.NodeStageVolumeRequest{
		VolumeId: r.GetVolumeId(), StagingTargetPath: r.GetStagingTargetPath(), VolumeCapability: r.GetVolumeCapability(),
		VolumeContext: r.GetVolumeContext(), PublishContext: r.GetPublishContext(),
	})
	return err
}

func (w *nodeFixture) publish(r *csi.NodePublishVolumeRequest) error {
	_, err := w.NodePublishVolume(w.t.Context(), r)
	return err
}

func TestNodeRefusesBadRequests(t *testing.T) {
	type request = csi.NodePublishVolumeRequest
	for phrase, c := range map[string]struct {
		damage func(*request)
		code   codes.Code
	}{
		"volume_id is required":     {func(r *request) { r.VolumeId = " " }, codes.InvalidArgument},
		"not the id of an EBS":      {func(r *request) { r.VolumeId = "../../etc" }, codes.NotFound},
		"volume_capability":         {func(r *request) { r.VolumeCapability = nil }, codes.InvalidArgument},
		`"relative" is not valid`:   {func(r *request) { r.StagingTargetPath = "relative" }, codes.InvalidArgument},
		`"/.." is not valid`:        {func(r *request) { r.StagingTargetPath = "/.." }, codes.InvalidArgument},
		"at most 4095 bytes":        {func(r *request) { r.StagingTargetPath = strings.Repeat("/a", 3000) }, codes.InvalidArgument},
		`fsType "ntfs"`:             {func(r *request) { r.VolumeCapability.GetMount().FsType = "ntfs" }, codes.InvalidArgument},
		`mount option "bind"`:       {func(r *request) { r.VolumeCapability.GetMount().MountFlags = []string{"bind"} }, codes.InvalidArgument},
		"partition's number":        {func(r *request) { r.VolumeContext = map[string]string{"partition": "p1"} }, codes.InvalidArgument},
		"publish_context.volumeID":  {func(r *request) { r.VolumeId = "local-ebs://dev/xvdbz" }, codes.InvalidArgument},
		"DeviceNotReady: vol-01234": {func(*request) {}, codes.Unavailable},
		"would corrupt ext4": {func(r *request) {
			r.VolumeCapability = nodeCapability(csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER, false)
		}, codes.InvalidArgument},
	} {
		t.Run(phrase, func(t *testing.T) {
			w := newNodeFixture(t)
			r := w.publishRequest("a")
			c.damage(r)
			w.wantCode(w.stage(r), c.code, phrase)
			w.wantCode(w.publish(r), c.code, phrase)
		})
	}

	w := newNodeFixture(t)
	unstaged := w.publishRequest("a")
	unstaged.StagingTargetPath = ""
	w.wantCode(w.publish(unstaged), codes.FailedPrecondition, "staging_target_path")
	w.wantCode(w.publish(w.publishRequest("staging")), codes.InvalidArgument, "must differ")
	_, err := w.NodeExpandVolume(t.Context(), &csi.NodeExpandVolumeRequest{
		VolumeId: nodeVolume, VolumePath: w.dir, CapacityRange: &csi.CapacityRange{RequiredBytes: 2, LimitBytes: 1},
	})
	w.wantCode(err, codes.OutOfRange, "limit_bytes")
}

func TestNodeTranslatesAllOfARequest(t *testing.T) {
	capability := nodeCapability(csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER, false)
	capability.GetMount().FsType, capability.GetMount().MountFlags = " XFS", []string{"noatime"}
	got, err := parsePublish("local-ebs://dev/xvdbz", &csi.NodePublishVolumeRequest{
		StagingTargetPath: "/staging", TargetPath: "/target", VolumeCapability: capability, Readonly: true,
		VolumeContext:  map[string]string{"partition": "2", "blocksize": "4096", "storage.kubernetes.io/csiProvisionerIdentity": "1"},
		PublishContext: map[string]string{"devicePath": "/dev/xvdbz", "volumeID": nodeVolume, "copiedFrom": "snap-1"},
	})
	want := host.PublishRequest{
		StageRequest: host.StageRequest{
			Source:      host.Source{Handle: "local-ebs://dev/xvdbz", ID: nodeVolume, DevicePath: "/dev/xvdbz", Partition: 2, CopiedFrom: "snap-1", Provisioned: true},
			StagingPath: "/staging", Filesystem: volume.XFS, Format: volume.Format{BlockSize: "4096"}, Options: []string{"noatime"},
		},
		Target: "/target", TargetReadOnly: true,
	}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Fatal(err, diff)
	}
}

func TestNodeAccessModes(t *testing.T) {
	for _, c := range []struct {
		mode      csi.VolumeCapability_AccessMode_Mode
		block     bool
		secondPod codes.Code
	}{
		{csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, false, codes.OK},
		{csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER, false, codes.OK},
		{csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER, false, codes.FailedPrecondition},
		{csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER, true, codes.OK},
	} {
		t.Run(c.mode.String(), func(t *testing.T) {
			w := newNodeFixture(t)
			w.attach()
			a, b := w.publishRequest("a"), w.publishRequest("b")
			a.VolumeCapability, b.VolumeCapability = nodeCapability(c.mode, c.block), nodeCapability(c.mode, c.block)
			w.must(errors.Join(w.stage(a), w.publish(a)))
			w.wantCode(w.publish(b), c.secondPod, "")

			stats, err := w.NodeGetVolumeStats(t.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: nodeVolume, VolumePath: a.GetTargetPath()})
			if usage := stats.GetUsage(); err != nil || usage[0].GetTotal() < 50<<20 || c.block != (len(usage) == 1) {
				t.Fatalf("the usage is %v (%v)", usage, err)
			}
		})
	}
}

func TestNodeReportsRefusalsAndVerifiedSizes(t *testing.T) {
	w := newNodeFixture(t)
	disk, r := w.attach(), w.publishRequest("a")
	r.VolumeId = " VOL-0123456789ABCDEF0 "
	r.VolumeCapability.AccessMode.Mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY
	w.wantCode(w.stage(r), codes.FailedPrecondition, "DiskRefused: ")
	w.wantNotice(volume.DiskRefused, "never formatted")

	r.VolumeCapability = nodeCapability(csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, false)
	w.must(errors.Join(w.stage(r), w.publish(r)))
	expand := &csi.NodeExpandVolumeRequest{VolumeId: r.GetVolumeId(), VolumePath: r.GetTargetPath(), CapacityRange: &csi.CapacityRange{RequiredBytes: 1 << 30}}
	_, err := w.NodeExpandVolume(t.Context(), expand)
	w.wantCode(err, codes.Unavailable, "DeviceNotReady")
	w.wantNotice(volume.DeviceNotReady, "rescan")
	if len(w.expanded) > 0 {
		t.Fatalf("a failed expansion was reported as done: %v", w.expanded)
	}
	expand.CapacityRange.RequiredBytes = 60 << 20
	if reply, err := w.NodeExpandVolume(t.Context(), expand); err != nil || reply.GetCapacityBytes() != 64<<20 || w.expanded[nodeVolume] != 64<<20 {
		t.Fatalf("the reply is %v (%v), and the callback had %v", reply, err, w.expanded)
	}

	_, err = w.NodeUnstageVolume(t.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: nodeVolume, StagingTargetPath: r.GetStagingTargetPath()})
	w.wantCode(err, codes.FailedPrecondition, "VolumeBusy")
	w.wantNotice(volume.VolumeBusy, r.GetTargetPath())

	// A tool that cannot grow the filesystem makes a warning, and the stage succeeds.
	w.must(errors.Join(os.Truncate(w.dir+"/image", 1<<30), unix.IoctlSetInt(int(disk.Fd()), unix.LOOP_SET_CAPACITY, 0)))
	w.must(os.WriteFile(w.dir+"/resize2fs", []byte("#!/bin/sh\nexit 1\n"), 0o700))
	t.Setenv("PATH", w.dir+":"+os.Getenv("PATH"))
	w.must(w.stage(r))
	w.wantNotice(volume.GrowthImpossible, "smaller than its disk")
}

func TestNodeReportsADeadMountUnderAPodOnce(t *testing.T) {
	w := newNodeFixture(t)
	disk, r := w.attach(), w.publishRequest("a")
	w.must(errors.Join(w.stage(r), w.publish(r)))
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error)
	go func() { stopped <- w.WatchMounts(ctx, 5*time.Millisecond) }()

	w.must(errors.Join(os.Truncate(w.dir+"/image", 0), unix.IoctlSetInt(int(disk.Fd()), unix.LOOP_SET_CAPACITY, 0)))
	w.wantNotice(volume.DeadMount, "The pod must restart")
	if got := testutil.ToFloat64(w.deadMounts); got != 1 {
		t.Fatalf("the metric is %v", got)
	}
	stop()
	w.must(<-stopped)

	dead := []host.Mounted{{Handle: nodeVolume, Published: true, Dead: "its disk is gone"}}
	w.reportDead(dead, map[volume.ID]time.Time{nodeVolume: time.Now()})
	if len(w.notices) > 0 {
		t.Fatalf("it was told twice: %v", <-w.notices)
	}
	told := w.reportDead(dead, map[volume.ID]time.Time{nodeVolume: time.Now().Add(-deadMountReminder)})
	w.wantNotice(volume.DeadMount, "its disk is gone")

	dead[0].Published = false
	if w.reportDead(dead, told); testutil.CollectAndCount(w.deadMounts) != 0 {
		t.Fatal("the metric outlived the pod")
	}
}
