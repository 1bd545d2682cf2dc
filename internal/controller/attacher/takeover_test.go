package attacher

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/cleat/cleat/internal/controller/failover"
	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/controller/resize"
	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

// world is one attached volume, on a simulated EC2 and an in-memory Kubernetes.
type world struct {
	*kubetest.API
	t      *testing.T
	sim    *ec2sim.Sim
	volume string
	claim  *corev1.PersistentVolumeClaim
	va     *storagev1.VolumeAttachment
	lease  *coordinationv1.Lease
	// leader attached the volume, and standby waits for the Lease.
	leader, standby *replica
}

func inWorld(t *testing.T, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, sim: ec2sim.New(ec2sim.Config{Seed: 1})}
		t.Cleanup(func() {
			time.Sleep(5 * time.Minute) // lets calls in flight end
			_ = w.sim.Close()
		})
		w.sim.Update(func(s *ec2sim.Settings) {
			s.Latency.Attach, s.Latency.Detach = ec2sim.Fixed(time.Second), ec2sim.Fixed(time.Second)
			s.Staleness = ec2sim.Uniform(0, 500*time.Millisecond)
		})
		w.volume = w.sim.AddVolume(ec2sim.Volume{}).ID
		pv, claim := kubetest.Bound("data", volume.ID(w.volume))
		w.claim, w.va = claim, kubetest.Attachment(pv, "a")
		w.lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: leader.AttacherLease}}
		w.API = kubetest.New(t, pv, claim, w.va, w.lease, kubetest.CSINode("a", volume.InstanceID(w.sim.AddInstance(ec2sim.Instance{}).ID)))
		w.leader = w.start("first")
		w.until("attached", w.attached)
		w.standby = w.start("second")
		kubetest.Pass(time.Minute)
		test(t, w)
	})
}

func (w *world) attached() bool {
	va, ok := kubetest.Read(w.API, w.va)
	return ok && va.Status.Attached
}

func (w *world) detached() bool {
	_, ok := kubetest.Read(w.API, w.va)
	return !ok
}

func (w *world) standbyLeads() bool {
	lease, _ := kubetest.Read(w.API, w.lease)
	return *lease.Spec.HolderIdentity == "second"
}

func (w *world) detachSent() bool { return len(w.sim.Calls("DetachVolume")) > 0 }

// until returns how much virtual time passed until the condition held.
func (w *world) until(what string, holds func() bool) time.Duration {
	w.t.Helper()
	began := time.Now()
	for synctest.Wait(); !holds(); kubetest.Pass(10 * time.Millisecond) {
		if time.Since(began) > 2*time.Minute {
			w.t.Fatalf("never %s", what)
		}
	}
	return time.Since(began)
}

// replica is one controller process. While it is paused, it sends nothing to EC2 and its election is blocked.
type replica struct {
	coordination.LeaseInterface
	sim                      *ec2sim.Sim
	ec2Resumes, leaseResumes atomic.Int64
	service                  csi.ControllerServer
	stop                     func()
}

func (r *replica) RoundTrip(request *http.Request) (*http.Response, error) {
	sleepUntil(&r.ec2Resumes)
	return r.sim.RoundTrip(request)
}

func (r *replica) Leases(string) coordination.LeaseInterface { return r }

func (r *replica) Update(ctx context.Context, lease *coordinationv1.Lease, options metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	defer sleepUntil(&r.leaseResumes)
	return r.LeaseInterface.Update(ctx, lease, options)
}

func sleepUntil(t *atomic.Int64) { time.Sleep(time.Until(time.Unix(0, t.Load()))) }

// pause has the unkind order: the work resumes well before the election does.
func (r *replica) pause(d time.Duration) {
	r.ec2Resumes.Store(time.Now().Add(d).UnixNano())
	r.leaseResumes.Store(time.Now().Add(d + time.Minute).UnixNano())
}

func (w *world) start(identity string, args ...string) *replica {
	r := &replica{LeaseInterface: w.CoordinationV1().Leases(w.lease.Namespace), sim: w.sim}
	ebs := cloud.New(cloud.Config{Endpoint: "http://127.0.0.1", AWS: aws.Config{
		Region: w.sim.Region(), HTTPClient: &http.Client{Transport: r}, Credentials: credentials.NewStaticCredentialsProvider("key", "secret", ""),
	}})
	env := feature.Env{
		Inventory: inventory.New(w.Clientset, w.Client), Takeovers: &leader.Takeovers{},
		Events: w.Recorder(), Log: kubetest.Log(w.t).With("replica", identity), Metrics: prometheus.NewRegistry(),
	}
	f, resizes, flags := &Feature[*cloud.Cloud]{}, &resize.Feature[*cloud.Cloud]{}, pflag.NewFlagSet("", pflag.ContinueOnError)
	f.AddFlags(flags)
	resizes.AddFlags(flags)
	if err := flags.Parse(args); err != nil {
		w.t.Fatal(err)
	}
	notifier := kube.NewNotifier(env.Inventory.InvolvedObjects, env.Events, env.Log)
	kubetest.StartTask(w.t, notifier.Run)
	runner := feature.NewRunner(env, driver.ControllerConfig{Cloud: ebs, Notifier: notifier},
		f.Setup(env, ebs), resizes.Setup(env, ebs), (&failover.OutOfService[*cloud.Cloud]{}).Setup(env, ebs))
	candidate := leader.Candidate{Leases: r, Namespace: w.lease.Namespace, Identity: identity, Log: env.Log}
	r.service = runner.Service
	r.stop = kubetest.Start(w.t, func(ctx context.Context) {
		runner.Run(ctx, func(ctx context.Context, lease string, work func(context.Context)) { candidate.Lead(ctx, lease, work) })
	})
	return r
}

func TestSurviveRestartsAResumedLeaderSendsNothing(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.Delete(w.va)
		w.until("sent a detach", w.detachSent)
		w.leader.pause(time.Minute)
		w.until("detached", w.detached)
		w.va.UID = "second"
		w.Put(w.va)
		w.until("attached again", w.attached)

		sent := len(w.sim.Calls("DetachVolume", "AttachVolume"))
		w.Writes()
		kubetest.Pass(5 * time.Minute)
		if late := w.sim.Calls("DetachVolume", "AttachVolume")[sent:]; len(late) > 0 {
			t.Errorf("sent after the pause: %+v", late)
		}
		kubetest.Want(t, "writes", w.Writes())
	})
}

func TestADetachThatNoFormerLeaderTouchedDoesNotWait(t *testing.T) {
	for name, handOver := range map[string]func(*world){
		"asked for after a crash": func(w *world) {
			w.leader.pause(time.Minute)
			w.until("took over", w.standbyLeads)
			w.Delete(w.va)
		},
		"asked for with no leader, after a clean stop": func(w *world) {
			w.leader.stop()
			w.Delete(w.va)
			w.until("took over", w.standbyLeads)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(t *testing.T, w *world) {
				handOver(w)
				took := w.until("detached", w.detached)
				if t.Log("the detach took ", took); took >= cloud.DefaultMaxStaleness/2 {
					t.Error("it waited for the former leader")
				}
			})
		})
	}
}

// Gaining the attacher's Lease is a takeover for modifications too.
func TestOnlyAResizeThatHadBegunWaitsForAFormerLeader(t *testing.T) {
	for _, begun := range []bool{false, true} {
		inWorld(t, func(t *testing.T, w *world) {
			mark := kubetest.Resizing("2Ti", "2Ti", corev1.PersistentVolumeClaimControllerResizeInProgress)
			if begun {
				kubetest.Edit(w.API, w.claim, mark)
			}
			w.leader.pause(time.Minute)
			w.until("took over", w.standbyLeads)
			kubetest.Edit(w.API, w.claim, mark)
			asked := time.Now()
			if _, err := w.standby.service.ControllerExpandVolume(t.Context(), &csi.ControllerExpandVolumeRequest{
				VolumeId: w.volume, CapacityRange: &csi.CapacityRange{RequiredBytes: 2048 * volume.GiB},
			}); err != nil {
				t.Fatal(err)
			}
			sent := w.sim.Calls("ModifyVolume")[0].Start.Sub(asked)
			if t.Log("sent after ", sent); (sent >= cloud.DefaultMaxStaleness/2) != begun {
				t.Errorf("it had begun: %v", begun)
			}
		})
	}
}

func TestSurviveRestartsADetachThatIsLeftInFlightTakesNothingLater(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		// It reaches EC2 when a successor that did not wait would have attached the volume again.
		held := make(chan struct{})
		arrived := w.sim.Inject("DetachVolume", ec2sim.Fault{Until: held, Outlive: true})
		w.Delete(w.va)
		<-arrived
		stopping := time.Now()
		time.AfterFunc(cloud.DefaultMaxStaleness-time.Millisecond, func() { close(held) })
		w.leader.stop()
		if took := time.Since(stopping); took > quiesceTimeout {
			t.Errorf("the stop took %v", took)
		}
		if lease, _ := kubetest.Read(w.API, w.lease); len(lease.Annotations) > 0 {
			t.Errorf("the Lease records a clean stop: %v", lease.Annotations)
		}
		w.until("detached", w.detached)
		w.va.UID = "second"
		w.Put(w.va)
		w.until("attached again", w.attached)
		kubetest.Pass(10 * time.Second)
		if v := w.sim.Volume(w.volume); len(v.Attachments) != 1 {
			t.Errorf("the volume is %+v", v)
		}
	})
}

func TestExternalAttacherIsNotInvitedToRepairDrift(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		reply, err := w.start("third", "--attacher=false").service.ControllerGetCapabilities(t.Context(), nil)
		if err != nil || slices.ContainsFunc(reply.GetCapabilities(), func(c *csi.ControllerServiceCapability) bool {
			return c.GetRpc().GetType() == csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES
		}) {
			t.Errorf("the capabilities are %v, error %v", reply, err)
		}
	})
}
