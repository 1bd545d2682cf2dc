//go:build linux

package trial

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

func id(n int) volume.ID { return volume.ID(fmt.Sprintf("vol-%017x", n)) }

// start gives the other driver one attached volume for each change.
func start(t *testing.T, plan func(context.Context, host.StageRequest) (host.Plan, error), changes ...func(*corev1.PersistentVolumeSpec)) *checker {
	api, node := kubetest.New(t), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "worker"}}
	list := func(driver string, handle volume.ID) {
		node.Status.VolumesAttached = append(node.Status.VolumesAttached, corev1.AttachedVolume{Name: corev1.UniqueVolumeName("kubernetes.io/csi/" + driver + "^" + string(handle))})
	}
	for n, change := range changes {
		pv, _ := kubetest.Bound(fmt.Sprint("data", n), id(n))
		va := kubetest.Attachment(pv, node.Name)
		va.Name = kube.AttachmentName(keys.Driver{}, id(n), node.Name)
		va.Status.Attached, va.Status.AttachmentMetadata = true, map[string]string{"devicePath": "/dev/xvdaa"}
		change(&pv.Spec)
		api.Put(pv)
		api.Put(va)
		list(keys.DriverName, id(n))
	}
	list(keys.TrialDriverName, id(100))
	api.Put(node)
	api.Client.Driver = kubetest.Trial()
	c := newChecker(api.Client, node.Name, plan)
	kubetest.StartTask(t, c.run)
	return c
}

func unchanged(*corev1.PersistentVolumeSpec) {}

func verdicts(t *testing.T, c *checker) (list []string) {
	report, err := c.report(t.Context())
	if err != nil {
		t.Error(err)
	}
	for _, v := range report.Volumes {
		list = append(list, strings.TrimSpace(string(v.Verdict)+" "+string(v.Reason)))
	}
	return list
}

func TestEachVolumeIsPlannedAsKubeletWouldStageIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var asked []string
		c := start(t, func(_ context.Context, r host.StageRequest) (host.Plan, error) {
			asked = append(asked, fmt.Sprintf("%q %d %v %s", r.Filesystem, r.Partition, r.Options, r.DevicePath))
			if r.ID == id(3) {
				return host.Plan{}, volume.Blocked.Because(volume.DiskRefused, "no")
			}
			return host.Plan{Format: r.ID == id(0), Check: r.ID == id(1)}, nil
		},
			unchanged,
			func(s *corev1.PersistentVolumeSpec) { s.CSI.FSType, s.MountOptions = "xfs", []string{"noatime"} },
			func(s *corev1.PersistentVolumeSpec) { s.VolumeMode = new(corev1.PersistentVolumeBlock) },
			func(s *corev1.PersistentVolumeSpec) {
				s.CSI, s.AWSElasticBlockStore = nil, &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://us-east-1a/" + string(id(3)), FSType: "ext3", Partition: 2}
			},
			func(s *corev1.PersistentVolumeSpec) { s.CSI.FSType = "ntfs" },
			func(s *corev1.PersistentVolumeSpec) {
				s.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
			},
		)
		if diff := cmp.Diff([]string{"formats", "checks", "mounts", "refuses DiskRefused", "refuses", "refuses"}, verdicts(t, c)); diff != "" {
			t.Error(diff)
		}
		if diff := cmp.Diff([]string{`"ext4" 0 [] /dev/xvdaa`, `"xfs" 0 [noatime] /dev/xvdaa`, `"" 0 [] /dev/xvdaa`, `"ext3" 2 [] /dev/xvdaa`}, asked); diff != "" {
			t.Error(diff)
		}
	})
}

func TestADiskThatIsLeavingIsNoRefusal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := start(t, func(context.Context, host.StageRequest) (host.Plan, error) {
			return host.Plan{}, volume.Unavailable.Because(volume.DeviceNotReady, "no disk")
		}, unchanged)
		if diff := cmp.Diff([]string{string(usage.Unknown)}, verdicts(t, c)); diff != "" {
			t.Error(diff)
		}
	})
}

func TestAskingCannotLoadTheNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var plans atomic.Int32
		c := start(t, func(ctx context.Context, r host.StageRequest) (host.Plan, error) {
			if plans.Add(1); r.ID != id(3) {
				<-ctx.Done() // The disk hangs.
			}
			return host.Plan{}, ctx.Err()
		}, unchanged, unchanged, unchanged, unchanged)

		var askers sync.WaitGroup
		began := time.Now()
		for range 50 {
			askers.Go(func() {
				if got := verdicts(t, c); len(got) != 4 || got[3] != string(usage.Unknown) || time.Since(began) != replyWait {
					t.Errorf("after %v: %v", time.Since(began), got)
				}
			})
		}
		askers.Wait()
		for range 20 {
			time.Sleep(time.Second)
			if got := verdicts(t, c); !cmp.Equal(got, []string{"unknown", "unknown", "unknown", "mounts"}) || plans.Load() != 4 {
				t.Fatalf("got %v from %d plans", got, plans.Load())
			}
		}
		time.Sleep(resultTTL)
		if verdicts(t, c); plans.Load() == 4 {
			t.Error("the old result was served again")
		}
	})
}
