package deletionhold

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

const vol volume.ID = "vol-0000000a"

// fixture has the class "fast" and its bound volume, whose claim is already gone. It is also EC2.
type fixture struct {
	*testing.T
	driver.Cloud
	api     *kubetest.API
	flag    time.Duration
	pv      *corev1.PersistentVolume
	claim   *corev1.PersistentVolumeClaim
	class   *storagev1.StorageClass
	service csi.ControllerServer
	metrics *prometheus.Registry
	stop    func()
	deletes int
	notices int
}

func withFixture(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t, class: &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "fast"}}, stop: func() {}}
		f.pv, f.claim = bound("data", vol)
		f.api = kubetest.New(t, f.pv, f.class)
		test(f)
	})
}

func bound(name string, id volume.ID) (*corev1.PersistentVolume, *corev1.PersistentVolumeClaim) {
	pv, claim := kubetest.Bound(name, id)
	pv.Annotations = map[string]string{"another": "stays"}
	pv.Spec.StorageClassName, pv.Spec.PersistentVolumeReclaimPolicy, pv.Status.Phase = "fast", corev1.PersistentVolumeReclaimDelete, corev1.VolumeBound
	return pv, claim
}

func release(pv *corev1.PersistentVolume) {
	pv.Status = corev1.PersistentVolumeStatus{Phase: corev1.VolumeReleased, LastPhaseTransitionTime: new(metav1.Now())}
}

func retain(pv *corev1.PersistentVolume) {
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
}

func (f *fixture) Delete(context.Context, volume.ID) error {
	f.deletes++
	return nil
}

func (f *fixture) Notify(volume.Subject, volume.Notice) { f.notices++ }

func (f *fixture) start() {
	f.stop()
	f.metrics = prometheus.NewRegistry()
	env := feature.Env{Inventory: inventory.New(f.api, f.api.Client), Events: f.api.Recorder(), Log: kubetest.Log(f), Metrics: f.metrics}
	runner := feature.NewRunner(env, driver.ControllerConfig{Cloud: f, Notifier: f}, (&Feature[any]{f.flag}).Setup(env, nil))
	f.service, f.stop = runner.Service, kubetest.Start(f, func(ctx context.Context) { runner.Run(ctx, kubetest.AlwaysLead) })
}

func (f *fixture) edit(change func(*corev1.PersistentVolume)) {
	kubetest.Edit(f.api, f.pv, change)
	synctest.Wait()
}

func setHold[T kube.Object](f *fixture, on T, text string) {
	kubetest.Edit(f.api, on, func(o T) { o.SetAnnotations(map[string]string{hold.Annotation: text}) })
	synctest.Wait()
}

func (f *fixture) deleteVolume(id volume.ID) error {
	_, err := f.service.DeleteVolume(f.Context(), &csi.DeleteVolumeRequest{VolumeId: string(id)})
	return err
}

func (f *fixture) wantKept(code codes.Code, text string) {
	f.Helper()
	if err := f.deleteVolume(vol); status.Code(err) != code || !strings.Contains(err.Error(), text) || f.deletes > 0 {
		f.Fatalf("got %v and %d deletes, want %v with %q", err, f.deletes, code, text)
	}
}

func (f *fixture) wantDeleted() {
	f.Helper()
	before := f.deletes
	if err := f.deleteVolume(vol); err != nil || f.deletes != before+1 {
		f.Fatalf("not deleted: %v", err)
	}
}

func (f *fixture) wantGauge(want ...string) {
	f.Helper()
	families, err := f.metrics.Gather()
	if err != nil {
		f.Fatal(err)
	}
	var got []string
	for _, family := range families {
		for _, m := range family.Metric {
			if family.GetName() == "cleat_held_volumes" && m.GetGauge().GetValue() != 0 {
				got = append(got, fmt.Sprint(m.Label[0].GetValue(), " ", m.GetGauge().GetValue()))
			}
		}
	}
	kubetest.Want(f, "held volumes", got, want...)
}

func TestAHoldLastsAcrossARestartAndEndsWithAWrite(t *testing.T) {
	withFixture(t, func(f *fixture) {
		const message = "the volume is kept until 2000-01-04T00:00:00Z, as --deletion-hold asks. To bring the claim back: kubectl cleat undelete pvc/data -n apps. " +
			"To delete it now: kubectl annotate --overwrite pv/pv-data ebs.csi.aws.com/deletion-hold=0"
		f.flag = 72 * time.Hour
		f.edit(release)
		f.start()
		f.wantKept(codes.FailedPrecondition, "DeletionHeld: "+message)
		kubetest.Want(f, "writes", f.api.Writes(), `persistentvolumes pv-data {"metadata":{"annotations":{"ebs.csi.aws.com/held-until":"2000-01-04T00:00:00Z"}}}`)
		f.stop()
		kubetest.Pass(f.flag - time.Second)
		f.start()
		f.wantKept(codes.FailedPrecondition, message)
		f.wantGauge("held 1")
		kubetest.Pass(time.Second + clockSlack)
		kubetest.Want(f, "writes", f.api.Writes(), `persistentvolumes pv-data {"metadata":{"annotations":{"ebs.csi.aws.com/held-until":null}}}`)
		kubetest.Want(f, "Events", f.api.Events(), "PersistentVolume/pv-data DeletionHeld: "+message)
		f.wantGauge()
		f.wantDeleted()
	})
}

func TestWithoutAHoldNothingIsWrittenOrDelayed(t *testing.T) {
	for name, change := range map[string]func(*fixture){
		"plain":         func(*fixture) {},
		"class deleted": func(f *fixture) { f.api.Delete(f.class) },
		"hold removed": func(f *fixture) {
			setHold(f, f.class, "7d")
			kubetest.Edit(f.api, f.class, func(c *storagev1.StorageClass) { c.Annotations = nil })
			synctest.Wait()
			f.api.Writes()
			f.api.Delete(f.class)
		},
		"claim bound elsewhere": func(f *fixture) { f.claim.Spec.VolumeName = "other"; f.api.Put(f.claim) },
		"a retained twin":       func(f *fixture) { twin, _ := bound("twin", vol); release(twin); retain(twin); f.api.Put(twin) },
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				f.start()
				change(f)
				f.edit(release)
				f.wantDeleted()
				f.api.Delete(f.pv)
				synctest.Wait()
				f.wantDeleted()
				kubetest.Want(f, "writes and Events", append(f.api.Writes(), f.api.Events()...))
			})
		})
	}
}

func TestNeverDestroyDataOnAStaleCache(t *testing.T) {
	for name, change := range map[string]func(*fixture){
		"set to Retain":    func(f *fixture) { f.edit(retain) },
		"offered again":    func(f *fixture) { f.edit(func(pv *corev1.PersistentVolume) { pv.Spec.ClaimRef.UID = "" }) },
		"bound again":      func(f *fixture) { f.edit(func(pv *corev1.PersistentVolume) { pv.Status.Phase = corev1.VolumeBound }) },
		"its claim exists": func(f *fixture) { f.api.Put(f.claim) },
		"hold on it":       func(f *fixture) { setHold(f, f.pv, "1h") },
		"hold on class":    func(f *fixture) { setHold(f, f.class, "1h") },
		"object removed":   func(f *fixture) { f.api.Delete(f.pv) },
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				f.edit(release)
				f.start()
				for _, resource := range []string{"persistentvolumes", "persistentvolumeclaims", "storageclasses"} {
					f.api.Lag(resource)
				}
				change(f)
				f.wantKept(codes.FailedPrecondition, "")
			})
		})
	}
}

func TestAVolumeThatTheCacheDoesNotName(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.flag = time.Hour
		f.api.Delete(f.pv)
		f.start()
		catchUp := f.api.Lag("persistentvolumes")
		release(f.pv)
		f.api.Put(f.pv)
		f.wantKept(codes.FailedPrecondition, "kept until")
		catchUp()
		synctest.Wait()
		f.api.Delete(f.pv)
		synctest.Wait()
		f.wantKept(codes.FailedPrecondition, "just been removed")
		f.wantGauge()
		if err := f.deleteVolume("vol-0000000b"); err != nil || f.deletes != 1 {
			f.Errorf("the provisioner cannot clean up: %v", err)
		}
	})
}

func TestAHoldOutlastsTheDeletionOfItsObject(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.flag = time.Hour
		f.start()
		f.edit(func(pv *corev1.PersistentVolume) { release(pv); pv.Finalizers = []string{"provisioner"} })
		f.api.Delete(f.pv)
		synctest.Wait()
		f.wantKept(codes.FailedPrecondition, "kept until")
		kubetest.Pass(time.Hour)
		f.wantDeleted()
	})
}

func TestARescue(t *testing.T) {
	for name, rescue := range map[string]func(*fixture){
		"Retain":          func(f *fixture) { f.edit(retain) },
		"a second object": func(f *fixture) { twin, _ := bound("twin", vol); f.api.Put(twin) },
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				f.flag = time.Hour
				f.edit(release)
				f.start()
				rescue(f)
				kubetest.Pass(2 * time.Hour)
				f.wantKept(codes.FailedPrecondition, "still wants it")
				f.wantGauge()
				if pv, _ := kubetest.Read(f.api, f.pv); len(pv.Annotations) != 1 {
					f.Errorf("the annotations are %v", pv.Annotations)
				}
			})
		})
	}
}

func TestAHoldOutlastsItsClass(t *testing.T) {
	for name, successor := range map[string]map[string]string{"deleted": nil, "made again": {}, "made again, shorter": {hold.Annotation: "1m"}} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				f.start()
				setHold(f, f.class, "1h")
				kubetest.Want(f, "writes", f.api.Writes(), `persistentvolumes pv-data {"metadata":{"annotations":{"ebs.csi.aws.com/class-deletion-hold":"uid-fast/1h"}}}`)
				f.api.Delete(f.class)
				f.edit(release)
				if successor != nil {
					f.api.Put(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "fast", UID: "second", Annotations: successor}})
				}
				f.start()
				kubetest.Pass(time.Hour - time.Second)
				f.wantKept(codes.FailedPrecondition, "the former StorageClass fast")
				kubetest.Pass(time.Second)
				f.wantDeleted()
			})
		})
	}
}

func TestAMistypedHoldWaitsUntilItIsFixed(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.start()
		setHold(f, f.class, "a week")
		f.edit(release)
		f.wantKept(codes.FailedPrecondition, `the StorageClass fast is "a week"`)
		f.wantGauge("unreadable 1")
		if events := f.api.Events(); len(events) != 2 || !strings.HasPrefix(events[1], "StorageClass/fast InvalidDeletionHold") {
			f.Errorf("the Events are %q", events)
		}
		f.api.Writes()
		setHold(f, f.class, "0")
		if !slices.ContainsFunc(f.api.Writes(), func(w string) bool { return strings.Contains(w, `held-until":null`) }) {
			f.Error("nothing woke the provisioner")
		}
		f.wantDeleted()
	})
}

func TestAMissingPermissionWaits(t *testing.T) {
	for _, denied := range [][2]string{{"list", "persistentvolumes"}, {"get", "persistentvolumes"}, {"get", "persistentvolumeclaims"}, {"get", "storageclasses"}} {
		withFixture(t, func(f *fixture) {
			f.edit(release)
			allow := f.api.Forbid(denied[0], denied[1])
			f.start()
			f.wantKept(codes.Unavailable, "until Cleat can check")
			allow()
			kubetest.Pass(2 * time.Minute)
			f.wantDeleted()
		})
	}
}

func TestAThousandHeldVolumesCostNoRequest(t *testing.T) {
	withFixture(t, func(f *fixture) {
		const held = 1000
		id := func(i int) volume.ID { return volume.ID(fmt.Sprintf("vol-1%07d", i)) }
		f.start()
		for i := range held {
			pv, _ := bound(fmt.Sprint(i), id(i))
			pv.UID, pv.Annotations[hold.Annotation] = types.UID(id(i)), "7d"
			release(pv)
			f.api.Put(pv)
			synctest.Wait()
		}
		f.wantGauge("held 1000")
		f.edit(release)
		f.api.ClearActions()
		for i := range held {
			if err := f.deleteVolume(id(i)); status.Code(err) != codes.FailedPrecondition {
				f.Fatal(err)
			}
		}
		if requests := len(f.api.Actions()); requests+f.deletes+f.notices > 0 {
			f.Errorf("a round of retries made %d requests, %d deletes and %d Events", requests, f.deletes, f.notices)
		}
		f.wantDeleted()
		if requests := len(f.api.Actions()); requests != 3 {
			f.Errorf("a deletion made %d requests, want the volume, the claim and the class", requests)
		}
	})
}
