package attach

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"

	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/testutil/kubetest"
)

// takeOver starts a new leader a minute from now. The function that it returns lists the
// calls since, each with " waits" if the cloud would wait for the former leader's requests.
func (r *rig) takeOver(with func(context.Context) context.Context) (calls func() []string) {
	kubetest.Pass(time.Minute)
	tookOver := time.Now()
	var made []string
	r.ec2.onCall(func(ctx context.Context, call string) error {
		if at, known := handover.UntouchedAt(ctx); !known {
			call += " says nothing"
		} else if at.Before(tookOver) {
			call += " waits"
		}
		r.ec2.change(func() { made = append(made, call) })
		return nil
	})
	kubetest.Start(r.t, func(ctx context.Context) { r.attacher.Run(with(ctx)) })
	return func() (calls []string) {
		r.ec2.change(func() { calls = made })
		return calls
	}
}

func afterACrash(ctx context.Context) context.Context { return ctx }

func afterACleanStop(ctx context.Context) context.Context {
	return handover.WithUntouchedAt(ctx, time.Now())
}

func TestWhichCallsWaitForAFormerLeader(t *testing.T) {
	var (
		idle      = func(r *rig) { r.put(r.pv, r.node); r.start()() }
		attached  = func(r *rig) { r.attached()() }
		attaching = func(r *rig) { r.ec2.onCall(untilCancelled); r.put(r.pv, r.node, r.va); r.start()() }
		detaching = func(r *rig) { attached(r); r.delete(r.va) }
		remove    = func(r *rig) { r.delete(r.va) }
		nothing   = func(*rig) {}
		catchUp   func()
	)
	for name, c := range map[string]struct {
		before, after func(*rig)
		clean         bool
		want          []string
	}{
		"a new attachment":                  {before: idle, after: func(r *rig) { r.put(r.va); remove(r) }, want: []string{attachA, detachA}},
		"one that was made with no leader":  {before: func(r *rig) { idle(r); r.put(r.va) }, after: remove, want: []string{attachA, detachA}},
		"an attach that had begun":          {before: attaching, after: remove, want: []string{attachA + " waits", detachA}},
		"an attach that was then withdrawn": {before: func(r *rig) { attaching(r); remove(r) }, after: nothing, want: []string{detachA + " waits"}},
		"a detach that is asked for later":  {before: attached, after: remove, want: []string{detachA}},
		"a detach that may have begun":      {before: detaching, after: nothing, want: []string{detachA + " waits"}},
		"a detach that the cache shows late": {
			before: func(r *rig) { attached(r); catchUp = r.Lag("volumeattachments"); remove(r) },
			after:  func(*rig) { kubetest.Pass(time.Second); catchUp() },
			want:   []string{detachA + " waits"},
		},
		"a list that fails": {
			before: func(r *rig) {
				attached(r)
				r.PrependReactor("list", "volumeattachments", func(clienttesting.Action) (bool, runtime.Object, error) {
					return true, nil, errors.New("etcd is away")
				})
			},
			after: remove, want: []string{detachA + " waits"},
		},
		"a detach from the same instance under its old name": {
			before: func(r *rig) {
				r.va.Finalizers = []string{"example.com/audit"}
				detaching(r)
				r.PrependReactor("get", "volumeattachments", func(a clienttesting.Action) (bool, runtime.Object, error) {
					return a.(clienttesting.GetAction).GetName() == r.va.Name, nil, errors.New("not yet")
				})
			},
			after: func(r *rig) { r.put(kubetest.CSINode("renamed", instanceA), kubetest.Attachment(r.pv, "renamed")) },
			want:  []string{attachA + " waits"},
		},
		"an attach after a clean stop": {before: attaching, after: nothing, clean: true, want: []string{attachA}},
		"a detach after a clean stop":  {before: detaching, after: nothing, clean: true, want: []string{detachA}},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				c.before(r)
				how := afterACrash
				if c.clean {
					how = afterACleanStop
				}
				calls := r.takeOver(how)
				c.after(r)
				kubetest.Pass(time.Millisecond)
				kubetest.Want(t, "calls", calls(), c.want...)
			})
		})
	}
}

// startFenced runs the attacher under a fence that fails once lost is set. Its context goes on, as after a pause.
func (r *rig) startFenced(lost *atomic.Bool) {
	r.attacher = New(r.config)
	kubetest.StartTask(r.t, r.config.Inventory.Run)
	kubetest.Start(r.t, func(ctx context.Context) {
		r.attacher.Run(handover.WithFence(ctx, func() error {
			if lost.Load() {
				return errors.New("the Lease is lost")
			}
			return nil
		}))
	})
}

func TestALeaderThatWasPausedInACallWritesNothing(t *testing.T) {
	for _, verb := range []string{"attach", "detach"} {
		for name, result := range map[string]error{"succeeds": nil, "fails": errors.New("too late")} {
			t.Run(verb+" "+name, func(t *testing.T) {
				withRig(t, func(t *testing.T, r *rig) {
					var lost atomic.Bool
					r.ec2.onCall(only(verb, func(context.Context, string) error {
						r.Writes()
						lost.Store(true)
						return result
					}))
					r.put(r.pv, r.node, r.va)
					r.startFenced(&lost)
					r.delete(r.va)
					kubetest.Pass(10 * time.Second)
					r.wantWrites()
					if va, ok := kubetest.Read(r.API, r.va); !ok || !slices.Contains(va.Finalizers, kubetest.AttacherFinalizer) {
						t.Error("the finalizer is gone")
					}
					kubetest.Want(t, "Events", r.Events())
				})
			})
		}
	}
}

// pausingClient calls pause between the check of the fence and a write of the status.
type pausingClient struct {
	kube.Resource[*storagev1.VolumeAttachment, *storagev1.VolumeAttachmentList]
	pause func()
}

func (c pausingClient) Patch(ctx context.Context, name string, pt types.PatchType, data []byte, o metav1.PatchOptions, sub ...string) (*storagev1.VolumeAttachment, error) {
	if len(sub) > 0 {
		c.pause()
	}
	return c.Resource.Patch(ctx, name, pt, data, o, sub...)
}

func TestALeaderThatWasPausedInAWriteKeepsItsSuccessorsStatus(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		var lost atomic.Bool
		r.Client.Attachments = pausingClient{r.Client.Attachments, func() {
			lost.Store(true)
			kubetest.Edit(r.API, r.va, func(va *storagev1.VolumeAttachment) {
				va.Status.Attached, va.Status.AttachmentMetadata = true, map[string]string{"devicePath": "/dev/xvdzz"}
			})
		}}
		r.put(r.pv, r.node, r.va)
		r.startFenced(&lost)
		kubetest.Pass(10 * time.Second)
		if device := r.status().AttachmentMetadata["devicePath"]; device != "/dev/xvdzz" {
			t.Errorf("the device is %s", device)
		}
	})
}

func TestAnEditDuringTheAttachCostsNoSecondCall(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.ec2.onCall(func(context.Context, string) error {
			kubetest.Edit[kube.Object](r.API, r.va, annotate("off"))
			return nil
		})
		r.put(r.pv, r.node, r.va)
		r.start()
		kubetest.Pass(100 * time.Millisecond)
		r.wantCalls(attachA)
		if !r.status().Attached {
			t.Errorf("status is %+v", r.status())
		}
	})
}
