package attach

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

// noticed is the longest that drift takes to be found and confirmed.
const noticed = time.Minute + confirmAfter

func (r *rig) wantDrift(kind driftKind, want float64) {
	r.t.Helper()
	if got := testutil.ToFloat64(r.attacher.drift.found.WithLabelValues(string(kind))); got != want {
		r.t.Errorf("the metric for %s is %v, want %v", kind, got, want)
	}
}

func annotate(mode string) func(kube.Object) {
	return func(o kube.Object) {
		annotations := map[string]string{"ebs.csi.aws.com/drift-repair": mode}
		for key, value := range o.GetAnnotations() {
			annotations[key] = value
		}
		o.SetAnnotations(annotations)
	}
}

func TestSurviveRestartsDriftIsRepaired(t *testing.T) {
	for name, change := range map[string]func(*rig){
		"plain":   func(*rig) {},
		"in-tree": func(r *rig) { inTree(r.pv) },
		"inline": func(r *rig) {
			r.va.Spec.Source = storagev1.VolumeAttachmentSource{InlineVolumeSpec: r.pv.Spec.DeepCopy()}
			r.pv, r.claim = kubetest.Bound("other", "vol-0000000b")
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				change(r)
				r.attached()()
				r.ec2.set(vol, instanceA, false)
				r.start()
				kubetest.Pass(confirmAfter - time.Second)
				r.wantCalls()
				kubetest.Pass(time.Second)
				r.wantCalls(attachA)
				r.wantWrites(`volumeattachments/status va {"status":{"attached":false,"attachmentMetadata":null}}`, markAttached)
				r.wantEvent("VolumeAttachment/va Reattaching", "must be restarted")
				kubetest.Pass(time.Hour)
				r.wantCalls()
				r.wantDrift(detached, 0)
			})
		})
	}
}

func TestDriftFollowsANodeToItsNewInstance(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.attached()
		r.ec2.set(vol, instanceA, false)
		r.put(kubetest.CSINode("a", instanceB))
		kubetest.Pass(noticed)
		r.wantCalls(detachA, attachB)
		r.wantEvent("PersistentVolumeClaim/data Reattaching", string(instanceB))
	})
}

func TestReadsThatDisagreeAreNotDrift(t *testing.T) {
	for _, interval := range []time.Duration{time.Second, time.Minute} {
		t.Run(interval.String(), func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.config.DriftInterval = interval
				r.attached()
				kubetest.Pass(50*time.Second + time.Millisecond)
				for range 10 {
					r.ec2.set(vol, instanceA, false)
					r.ec2.set(vol, instanceB, true)
					kubetest.Pass(confirmAfter - time.Second)
					r.ec2.set(vol, instanceB, false)
					r.ec2.set(vol, instanceA, true)
					kubetest.Pass(time.Minute - confirmAfter + time.Second)
				}
				r.wantCalls()
				r.wantWrites()
				kubetest.Want(t, "Events", r.Events())
			})
		})
	}
}

func TestDriftThatIsOnlyReported(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*rig)
		why    string
	}{
		"stopped instance": {func(r *rig) {
			r.ec2.change(func() { r.ec2.instances[instanceA] = volume.Instance{ID: instanceA, State: volume.InstanceStopped} })
		}, "the instance is stopped"},
		"unlisted instance": {func(r *rig) { r.ec2.change(func() { delete(r.ec2.instances, instanceA) }) }, "does not list the instance"},
		"unlisted volume":   {func(r *rig) { r.ec2.change(func() { delete(r.ec2.volumes, vol) }) }, "does not list the volume"},
		"failed volume": {func(r *rig) {
			r.ec2.change(func() { r.ec2.volumes[vol] = volume.Volume{ID: vol, State: volume.Failed} })
		}, "state error"},
		"taken for rescue":   {func(r *rig) { r.ec2.set(vol, instanceB, true) }, "attached to i-0000000b"},
		"deleted PV":         {func(r *rig) { r.delete(r.pv) }, "being deleted"},
		"annotated claim":    {func(r *rig) { kubetest.Edit[kube.Object](r.API, r.claim, annotate(" Report")) }, "drift-repair is report"},
		"annotation unclear": {func(r *rig) { kubetest.Edit[kube.Object](r.API, r.pv, annotate("never")) }, "drift-repair is report"},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				r.attached()
				r.ec2.set(vol, instanceA, false)
				c.change(r)
				kubetest.Pass(time.Hour)
				r.wantCalls()
				r.wantWrites()
				r.wantEvent("PersistentVolumeClaim/data AttachmentLost", c.why)
				r.wantDrift(detached, 1)
			})
		})
	}
}

func TestAnExemptVolumeIsNeitherRepairedNorReported(t *testing.T) {
	for _, on := range []string{"attachment", "volume", "claim"} {
		t.Run(on, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.attached()
				kubetest.Edit(r.API, map[string]kube.Object{"attachment": r.va, "volume": r.pv, "claim": r.claim}[on], annotate("off"))
				r.ec2.set(vol, instanceA, false)
				kubetest.Pass(time.Hour)
				r.wantCalls()
				r.wantDrift(detached, 0)
				kubetest.Want(t, "Events", r.Events())
			})
		})
	}
}

func TestDriftModes(t *testing.T) {
	for mode, reads := range map[automation.Mode]bool{automation.Off: false, automation.Report: true} {
		t.Run(mode.String(), func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.config.DriftRepair.Mode = mode
				annotate("act")(r.claim)
				r.attached()
				r.ec2.set(vol, instanceA, false)
				kubetest.Pass(time.Hour)
				r.wantCalls()
				if (r.ec2.readCount() > 0) != reads || (len(r.Events()) > 0) != reads {
					t.Errorf("%d reads, Events %q", r.ec2.readCount(), r.Events())
				}
			})
		})
	}
}

func TestAVolumeAttachedByHandIsReportedAndNeverDetached(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.put(r.pv, r.claim, r.node)
		r.start()
		r.ec2.set(vol, instanceA, true)
		kubetest.Pass(time.Hour)
		r.wantCalls()
		r.wantEvent("PersistentVolume/pv-data StrayAttachment", string(instanceA))
		r.wantEvent("PersistentVolumeClaim/data StrayAttachment", string(instanceA))
		r.wantDrift(stray, 1)
		r.ec2.set(vol, instanceA, false)
		kubetest.Pass(noticed)
		r.wantDrift(stray, 0)
	})
}

func TestASlowDetachIsNotDrift(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.attached()
		r.ec2.onCall(untilCancelled)
		r.delete(r.va)
		kubetest.Pass(2 * noticed)
		r.ec2.set(vol, instanceA, false)
		kubetest.Pass(2 * noticed)
		r.wantCalls(detachA)
		kubetest.Want(t, "Events", r.Events())
	})
}

func TestRepairsAreCapped(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.config.DriftRepair.PerMinute = 2
		r.attached()
		var ids []volume.ID
		for i := range 5 {
			ids = append(ids, volume.ID(fmt.Sprintf("vol-1%07x", i)))
			pv, _ := kubetest.Bound(fmt.Sprint("other", i), ids[i])
			r.put(pv, kubetest.Attachment(pv, "a"))
		}
		r.ec2.takeCalls()
		for _, id := range ids {
			r.ec2.set(id, instanceA, false)
		}
		var repairs []time.Time
		for range 300 {
			kubetest.Pass(time.Second)
			for _, call := range r.ec2.takeCalls() {
				if strings.HasPrefix(call, "attach") {
					repairs = append(repairs, time.Now())
				}
			}
		}
		if len(repairs) != len(ids) {
			t.Fatalf("%d repairs, want %d", len(repairs), len(ids))
		}
		for i := range repairs[2:] {
			if repairs[i+2].Sub(repairs[i]) < time.Minute {
				t.Errorf("three repairs within a minute: %v", repairs)
			}
		}
	})
}

func TestAQuietClusterCostsOneReadAnInterval(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.attached()
		before := r.ec2.readCount()
		kubetest.Pass(time.Hour)
		if reads := r.ec2.readCount() - before; reads != 60 {
			t.Errorf("%d reads in an hour", reads)
		}
	})
}

func TestAHeldVolumeIsNotReadForDrift(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.pv.Annotations = map[string]string{hold.UntilAnnotation: hold.UnknownEnd}
		r.pv.Spec.PersistentVolumeReclaimPolicy, r.pv.Status.Phase = corev1.PersistentVolumeReclaimDelete, corev1.VolumeReleased
		r.put(r.pv, r.node)
		r.start()
		kubetest.Pass(time.Hour)
		if reads := r.ec2.readCount(); reads != 0 {
			t.Errorf("%d reads in an hour", reads)
		}
	})
}

// laggingEC2 has measured how far its reads lag.
type laggingEC2 struct {
	*ec2
	allowance time.Duration
}

func (l laggingEC2) ReadLagAllowance() time.Duration { return l.allowance }

func TestDriftAllowsForTheMeasuredLag(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		const lag = 3 * time.Minute
		r.config.Cloud = laggingEC2{r.ec2, lag}
		r.attached()
		// Stale reads show the volume where it was before the attach.
		r.ec2.set(vol, instanceA, false)
		r.ec2.set(vol, instanceB, true)
		kubetest.Pass(lag)
		r.ec2.set(vol, instanceB, false)
		r.ec2.set(vol, instanceA, true)
		kubetest.Pass(time.Hour)
		kubetest.Want(t, "Events", r.Events())

		r.ec2.set(vol, instanceA, false)
		kubetest.Pass(lag)
		r.wantCalls()
		kubetest.Pass(noticed)
		r.wantCalls(attachA)
	})
}
