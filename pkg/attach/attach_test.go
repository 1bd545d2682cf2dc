package attach

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/testing/protocmp"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	attachA = "attach vol-0000000a i-0000000a"
	attachB = "attach vol-0000000a i-0000000b"
	detachA = "detach vol-0000000a i-0000000a"
	detachB = "detach vol-0000000a i-0000000b"
)

func TestAVolumesLifeInExternalAttachersWrites(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.start()
		r.ec2.onCall(only("attach", func(context.Context, string) error {
			r.wantWrites(addVolumeFinalizer, addAttachmentFinalizer)
			return nil
		}))
		r.put(r.pv, r.node, r.va)
		r.wantCalls(attachA)
		r.wantWrites(markAttached)

		kubetest.Pass(time.Hour)
		r.delete(r.pv)
		r.wantCalls()
		r.wantWrites()

		r.delete(r.va)
		r.wantCalls(detachA)
		r.wantWrites(removeAttachmentFinalizer, removeVolumeFinalizer)
		r.wantGone(r.va)
		r.wantGone(r.pv)
		kubetest.Want(t, "Events", r.Events())
	})
}

// No virtual time passes here, so neither a retry nor a periodic pass can have done the work.
func TestSurviveRestartsEventsInAnyOrder(t *testing.T) {
	for _, order := range []string{"vna", "van", "nva", "nav", "avn", "anv"} {
		for started := range len(order) + 1 {
			t.Run(order[:started]+"|"+order[started:], func(t *testing.T) {
				withRig(t, func(t *testing.T, r *rig) {
					objects := map[rune]kube.Object{'v': r.pv, 'n': r.node, 'a': r.va}
					for _, step := range order[:started] + "|" + order[started:] {
						if step == '|' {
							r.start()
						} else {
							r.put(objects[step])
						}
					}
					r.wantCalls(attachA)
					if s := r.status(); !s.Attached || s.AttachError != nil {
						t.Errorf("status is %+v", s)
					}
				})
			})
		}
	}
}

func TestAnAttachWaitsForTheNodePluginAndSaysSo(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		unregistered := r.node.DeepCopy()
		unregistered.Spec.Drivers[0].Name = "efs.csi.aws.com"
		r.put(r.pv, unregistered, r.va)
		r.start()
		r.wantEvent("VolumeAttachment/va NodeNotRegistered", "CSINode a")
		if e := r.status().AttachError; e == nil || e.ErrorCode != nil || !strings.HasPrefix(e.Message, "NodeNotRegistered: ") {
			t.Errorf("attachError is %+v", e)
		}
		r.put(r.node)
		r.wantCalls(attachA)
	})
}

func TestSurviveRestartsInTheMidstOfACall(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.ec2.onCall(untilCancelled)
		r.put(r.pv, r.node, r.va)
		r.start()()
		r.wantWrites(addVolumeFinalizer, addAttachmentFinalizer)

		r.ec2.onCall(nil)
		r.start()()
		r.wantCalls(attachA, attachA)
		r.wantWrites(markAttached)

		r.delete(r.va)
		r.ec2.onCall(untilCancelled)
		r.start()()
		r.wantWrites()

		r.ec2.onCall(nil)
		r.start()
		r.wantCalls(detachA, detachA)
		r.wantGone(r.va)
	})
}

func TestSurviveRestartsWhenAnyWriteFails(t *testing.T) {
	for failing := range 5 {
		t.Run(fmt.Sprint("write ", failing), func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				writes := 0
				r.PrependReactor("patch", "*", func(a clienttesting.Action) (bool, runtime.Object, error) {
					if a.GetResource().Resource != "events" {
						writes++
					}
					return writes == failing+1, nil, errors.New("etcd is away")
				})
				r.put(r.pv, r.node, r.va)
				r.start()
				kubetest.Pass(2 * time.Second)
				if s := r.status(); !s.Attached || s.AttachError != nil {
					t.Errorf("status is %+v", s)
				}
				r.delete(r.pv)
				r.delete(r.va)
				kubetest.Pass(2 * time.Second)
				r.wantGone(r.va)
				r.wantGone(r.pv)
				if writes <= failing || len(r.ec2.volumes[vol].Attachments) != 0 {
					t.Errorf("after %d writes, EC2 has %+v", writes, r.ec2.volumes[vol])
				}
			})
		})
	}
}

func TestNothingIsDoneBeforeTheCachesAreFull(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.pv.Finalizers = []string{kubetest.AttacherFinalizer}
		r.va.Status.Attached = true
		r.put(r.pv, r.node, r.va)
		r.delete(r.pv)
		r.PrependReactor("list", "volumeattachments", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, nil, errors.New("not yet")
		})
		r.start()
		kubetest.Pass(time.Minute)
		r.wantWrites()
		if r.config.Inventory.Ready() == nil {
			t.Error("the inventory says that it is ready")
		}
	})
}

func TestAStaleCacheDetachesNothing(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.attached()()
		r.delete(r.va)
		// Another leader finishes the detach, and the pod comes back to the same node.
		r.Lag("volumeattachments")
		kubetest.Edit(r.API, r.va, func(va *storagev1.VolumeAttachment) { va.Finalizers = nil })
		r.va.UID, r.va.Status.Attached, r.va.Finalizers = "second", true, []string{kubetest.AttacherFinalizer}
		r.put(r.va)
		r.start()
		r.wantCalls()
		r.wantWrites()
	})
}

func TestADeletionCancelsTheAttachAtOnce(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.ec2.onCall(only("attach", untilCancelled))
		r.put(r.pv, r.node, r.va)
		r.start()
		r.delete(r.va)
		r.wantCalls(attachA, detachA)
		r.wantWrites(addVolumeFinalizer, addAttachmentFinalizer, removeAttachmentFinalizer)
		kubetest.Want(t, "Events", r.Events())
	})
}

func TestADetachIsNotBlockedByWaitingAttaches(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.attached()
		r.ec2.onCall(only("attach", untilCancelled))
		for i := range workers + 1 {
			pv, _ := kubetest.Bound(fmt.Sprint("other", i), volume.ID(fmt.Sprintf("vol-1%07x", i)))
			r.put(pv, kubetest.Attachment(pv, "a"))
		}
		if n := len(r.ec2.takeCalls()); n != workers {
			t.Errorf("%d attaches are under way, want %d", n, workers)
		}
		r.delete(r.va)
		r.wantCalls(detachA)
	})
}

// rpcError is an error as pkg/driver returns it.
type rpcError struct {
	code codes.Code
	error
}

func (e rpcError) GRPCStatus() *status.Status { return status.New(e.code, e.Error()) }
func (e rpcError) Unwrap() error              { return e.error }

func TestAMessageIsNotTakenForAReason(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.ec2.onCall(failWith(rpcError{codes.Unavailable, volume.Unavailable.Errorf("AttachVolume: the connection broke")}))
		r.put(r.pv, r.node, r.va)
		r.start()
		r.wantEvent("VolumeAttachment/va AttachFailed", "the connection broke")
	})
}

func TestErrorsAreShownAndBackOff(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.ec2.onCall(failWith(rpcError{codes.ResourceExhausted, volume.Exhausted.Because(volume.InstanceFull, "no room")}))
		r.put(r.pv, r.node, r.va)
		r.start()
		r.wantWrites(addVolumeFinalizer, addAttachmentFinalizer, `volumeattachments/status va {"status":{"attachError":{"errorCode":8,"message":"InstanceFull: no room"}}}`)
		r.wantEvent("VolumeAttachment/va InstanceFull", "no room")
		r.wantCalls(attachA)
		for _, wait := range []time.Duration{1, 2, 4, 8, 16, 32, 60, 60} {
			kubetest.Pass(wait*time.Second - time.Millisecond)
			r.wantCalls()
			kubetest.Pass(time.Millisecond)
			r.wantCalls(attachA)
		}

		r.ec2.onCall(failWith(status.Error(codes.Unavailable, "the connection broke")))
		r.Writes()
		r.delete(r.va)
		r.wantWrites(`volumeattachments/status va {"status":{"detachError":{"message":"the connection broke"}}}`)
		r.wantEvent("VolumeAttachment/va DetachFailed", "the connection broke")
		r.ec2.onCall(nil)
		kubetest.Pass(time.Second)
		r.wantGone(r.va)
	})
}

func TestALongErrorIsCutToWhatTheAPIAccepts(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.ec2.onCall(failWith(status.Error(codes.PermissionDenied, "x"+strings.Repeat("é", 2000))))
		r.put(r.pv, r.node, r.va)
		r.start()
		if m := r.status().AttachError.Message; len(m) != 1023 || !utf8.ValidString(m) {
			t.Errorf("the message has %d bytes: %q", len(m), m)
		}
	})
}

func TestAFailedAttachIsRetriedWhenWhatBlockedItIsDetached(t *testing.T) {
	for name, second := range map[string]func(*rig) *storagev1.VolumeAttachment{
		"the same volume": func(r *rig) *storagev1.VolumeAttachment {
			r.put(kubetest.CSINode("b", instanceB))
			return kubetest.Attachment(r.pv, "b")
		},
		"the same node": func(r *rig) *storagev1.VolumeAttachment {
			pv, _ := kubetest.Bound("logs", "vol-0000000b")
			r.put(pv)
			return kubetest.Attachment(pv, "a")
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.attached()
				r.ec2.onCall(failWith(status.Error(codes.FailedPrecondition, "not now")))
				waiting := second(r)
				r.put(waiting)
				r.ec2.onCall(nil)
				r.delete(r.va)
				if va, _ := kubetest.Read(r.API, waiting); !va.Status.Attached {
					t.Errorf("status is %+v", va.Status)
				}
			})
		})
	}
}

// An error in the status would start Kubernetes' backoff, which outlasts the wait.
func TestAWaitIsShownInEventsAndNotInTheStatus(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.ec2.onCall(func(ctx context.Context, call string) error {
			volume.Warn(ctx, volume.Throttled, "cannot %s", call)
			time.Sleep(30 * time.Second)
			return nil
		})
		pod := kubetest.Pod("waiting", "a", r.claim.Name)
		r.put(r.pv, r.claim, r.node, pod, kubetest.Pod("elsewhere", "b", r.claim.Name), r.va)
		r.start()
		r.wantWrites(addVolumeFinalizer, addAttachmentFinalizer)
		kubetest.Pass(30 * time.Second)
		r.wantWrites(markAttached)

		r.delete(pod)
		r.delete(r.va)
		r.wantWrites()
		kubetest.Want(t, "Events", r.Events(),
			`Pod/waiting Throttled: Volume "pv-data": cannot `+attachA,
			"VolumeAttachment/va Throttled: cannot "+attachA,
			"VolumeAttachment/va Throttled: cannot "+detachA)
		kubetest.Pass(30 * time.Second)
		r.wantWrites(removeAttachmentFinalizer)
	})
}

func TestACallThatHangsIsTriedAgain(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.ec2.onCall(untilCancelled)
		r.put(r.pv, r.node, r.va)
		r.start()
		kubetest.Pass(callTimeout + time.Second)
		r.wantCalls(attachA, attachA)
	})
}

func TestWhatIsPublished(t *testing.T) {
	mount := func(mode csi.VolumeCapability_AccessMode_Mode, fsType string, flags ...string) *csi.VolumeCapability {
		return &csi.VolumeCapability{
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fsType, MountFlags: flags}},
		}
	}
	const writer = csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	for name, c := range map[string]struct {
		change     func(*rig)
		capability *csi.VolumeCapability
		context    map[string]string
	}{
		"attributes and options, never read-only": {func(r *rig) {
			r.pv.Spec.CSI.ReadOnly, r.pv.Spec.CSI.VolumeAttributes, r.pv.Spec.MountOptions = true, map[string]string{"partition": "2"}, []string{"noatime"}
		}, mount(writer, "ext4", "noatime"), map[string]string{"partition": "2"}},
		"ReadWriteOncePod": {func(r *rig) { r.pv.Spec.AccessModes[0] = corev1.ReadWriteOncePod }, mount(writer, "ext4"), nil},
		"ReadOnlyMany": {
			func(r *rig) { r.pv.Spec.AccessModes[0] = corev1.ReadOnlyMany },
			mount(csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY, "ext4"), nil,
		},
		"shared block": {func(r *rig) {
			r.pv.Spec.VolumeMode, r.pv.Spec.AccessModes = new(corev1.PersistentVolumeBlock), append(r.pv.Spec.AccessModes, corev1.ReadWriteMany)
		}, &csi.VolumeCapability{
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
			AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
		}, nil},
		"in-tree": {func(r *rig) { inTree(r.pv) }, mount(writer, "xfs"), map[string]string{"partition": "1"}},
		"inline": {func(r *rig) {
			r.va.Spec.Source = storagev1.VolumeAttachmentSource{InlineVolumeSpec: r.pv.Spec.DeepCopy()}
			r.pv, _ = kubetest.Bound("other", "vol-0000000b")
		}, mount(writer, "ext4"), nil},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				c.change(r)
				r.attached()
				want := []*csi.ControllerPublishVolumeRequest{{VolumeId: string(vol), NodeId: string(instanceA), VolumeCapability: c.capability, VolumeContext: c.context}}
				if diff := cmp.Diff(want, r.ec2.requests, protocmp.Transform()); diff != "" {
					t.Error(diff)
				}
				r.delete(r.va)
				r.wantCalls(detachA)
			})
		})
	}
}

func inTree(pv *corev1.PersistentVolume) {
	pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{
		AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://us-east-1a/" + string(vol), FSType: "xfs", Partition: 1},
	}
}

func TestWhatIsRefused(t *testing.T) {
	for want, change := range map[string]func(*rig){
		"is being deleted": func(r *rig) {
			r.pv.Finalizers = []string{"kubernetes.io/pv-protection"}
			r.put(r.pv)
			r.delete(r.pv)
		},
		"ReadOnlyMany and ReadWriteOnce": func(r *rig) {
			r.pv.Spec.AccessModes = append(r.pv.Spec.AccessModes, corev1.ReadOnlyMany)
			r.put(r.pv)
		},
		"not a volume of ebs.csi.aws.com": func(r *rig) {
			r.pv.Spec.CSI.Driver = "efs.csi.aws.com"
			r.put(r.pv)
		},
		"pv-data does not exist": func(*rig) {},
	} {
		t.Run(want, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				change(r)
				r.put(r.node, r.va)
				r.start()
				if e := r.status().AttachError; e == nil || !strings.Contains(e.Message, want) {
					t.Errorf("attachError is %+v", e)
				}
				r.delete(r.va)
				r.wantGone(r.va)
				r.wantCalls()
			})
		})
	}
}

func TestOtherDriversAttachmentsAreLeftAlone(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.va.Spec.Attacher, r.va.Finalizers = "efs.csi.aws.com", []string{"external-attacher/efs-csi-aws-com"}
		r.put(r.pv, r.node, r.va)
		r.start()
		r.delete(r.va)
		r.wantCalls()
		r.wantWrites()
	})
}

func TestWhichInstanceIsDetachedFrom(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*rig)
		want   []string
	}{
		"the node is gone":       {func(r *rig) { r.delete(r.node) }, []string{detachA}},
		"the annotation is gone": {func(r *rig) { kubetest.Edit(r.API, r.va, dropAnnotations) }, []string{detachA}},
		"the name was reused":    {func(r *rig) { r.put(kubetest.CSINode("a", instanceB)) }, []string{detachB, detachA}},
		"the instance has it under another name": {func(r *rig) {
			r.delete(r.node)
			r.put(kubetest.CSINode("renamed", instanceA), kubetest.Attachment(r.pv, "renamed"))
		}, []string{attachA}},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				r.attached()
				c.change(r)
				r.delete(r.va)
				r.wantCalls(c.want...)
				r.wantGone(r.va)
			})
		})
	}
}

func dropAnnotations(va *storagev1.VolumeAttachment) { va.Annotations = nil }

func TestADetachWithNoKnownInstanceIsNotCalledDone(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.attached()
		kubetest.Edit(r.API, r.va, dropAnnotations)
		r.delete(r.node)
		r.delete(r.va)
		r.wantEvent("VolumeAttachment/va NodeNotRegistered", inventory.NodeIDAnnotation)
		r.put(r.node)
		r.wantCalls(detachA)
		r.wantGone(r.va)
	})
}

func TestANewInstanceUnderTheSameNameLeavesNothingOnTheOld(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.ec2.onCall(failWith(status.Error(codes.Unavailable, "the reply was lost")))
		r.put(r.pv, r.node, r.va)
		r.start()
		r.ec2.onCall(nil)
		r.put(kubetest.CSINode("a", instanceB))
		r.wantCalls(attachA, detachA, attachB)
	})
}

func TestOtherFinalizersAreKeptAndTheStatusIsClearedAfterOurs(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.va.Finalizers = []string{"example.com/audit"}
		r.attached()
		r.delete(r.va)
		r.wantCalls(detachA)
		r.wantWrites(
			`volumeattachments va {"metadata":{"finalizers":["example.com/audit"]}}`,
			`volumeattachments/status va {"status":{"attached":false,"attachmentMetadata":null}}`,
		)
	})
}

func TestAConflictCostsNoBackoffAndLosesNoFinalizer(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		raced := false
		r.PrependReactor("patch", "persistentvolumes", func(clienttesting.Action) (bool, runtime.Object, error) {
			if !raced {
				raced = true
				kubetest.Edit(r.API, r.pv, func(pv *corev1.PersistentVolume) { pv.Finalizers = []string{"kubernetes.io/pv-protection"} })
			}
			return false, nil, nil
		})
		r.put(r.pv, r.node, r.va)
		r.start()
		kubetest.Pass(100 * time.Millisecond)
		pv, _ := kubetest.Read(r.API, r.pv)
		kubetest.Want(t, "finalizers", pv.Finalizers, "kubernetes.io/pv-protection", kubetest.AttacherFinalizer)
		r.wantCalls(attachA)
		kubetest.Want(t, "Events", r.Events())
	})
}

func TestWhenAVolumesFinalizerGoes(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*corev1.PersistentVolume)
		want   []string
	}{
		"a live volume keeps it": {func(*corev1.PersistentVolume) {}, []string{removeAttachmentFinalizer}},
		"in-tree":                {inTree, []string{removeAttachmentFinalizer, removeVolumeFinalizer}},
		"in-tree and migrated": {func(pv *corev1.PersistentVolume) {
			inTree(pv)
			pv.Annotations = map[string]string{"pv.kubernetes.io/migrated-to": volume.DriverName}
		}, []string{removeAttachmentFinalizer}},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				c.change(r.pv)
				r.attached()
				r.delete(r.va)
				r.wantWrites(c.want...)
				r.Delete(r.pv)
				synctest.Wait()
				r.wantGone(r.pv)
			})
		})
	}
}
