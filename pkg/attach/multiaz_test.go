package attach

import (
	"context"
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

const zoneA, zoneB = "us-east-1a", "us-east-1b"

var (
	outOfService = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
	onA          = volume.Attachment{Instance: instanceA, Zone: zoneA, State: volume.Attached}
)

func readyNode() *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "a"},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}
}

// place makes the volume Multi-AZ. The rig's node is in zoneA.
func (r *rig) place(active, standby string, attachments ...volume.Attachment) {
	r.ec2.change(func() {
		r.ec2.instances[instanceA] = volume.Instance{ID: instanceA, State: volume.InstanceRunning, Zone: zoneA}
		r.ec2.volumes[vol] = volume.Volume{
			ID: vol, State: volume.InUse, Placement: volume.Placement{Zone: active}, Standby: volume.Placement{Zone: standby}, Attachments: attachments,
		}
	})
}

func TestAFailoverThatNobodyAskedForIsUndone(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		r.put(readyNode())
		r.attached()
		r.place(zoneB, zoneA, onA)
		kubetest.Pass(noticed)
		r.wantCalls(attachA)
		r.wantEvent("PersistentVolumeClaim/data FailingBack", "has failed over to us-east-1b")
		r.place(zoneA, zoneB, onA)
		kubetest.Pass(time.Hour)
		r.wantCalls()
		r.wantDrift(standby, 0)
	})
}

func TestAVolumeIsNotFailedBack(t *testing.T) {
	for why, change := range map[string]func(*rig, *corev1.Node) []volume.Attachment{
		"drift-repair is report": func(r *rig, _ *corev1.Node) []volume.Attachment {
			r.config.DriftRepair.Mode = automation.Report
			return nil
		},
		"is not ready": func(_ *rig, n *corev1.Node) []volume.Attachment {
			n.Status.Conditions[0].Status = corev1.ConditionUnknown
			return nil
		},
		"is out of service": func(_ *rig, n *corev1.Node) []volume.Attachment { n.Spec.Taints = outOfService; return nil },
		"is attached to i-0000000b": func(*rig, *corev1.Node) []volume.Attachment {
			return []volume.Attachment{{Instance: instanceB, Zone: zoneB, State: volume.Attached}}
		},
	} {
		for reason, own := range map[string][]volume.Attachment{"AttachedOnStandby": {onA}, "AttachmentLost": nil} {
			t.Run(reason+" "+why, func(t *testing.T) {
				withRig(t, func(_ *testing.T, r *rig) {
					node := readyNode()
					others := change(r, node)
					r.put(node)
					r.attached()
					r.place(zoneB, zoneA, append(others, own...)...)
					kubetest.Pass(noticed)
					r.wantCalls()
					r.wantEvent("PersistentVolumeClaim/data "+reason, why)
					r.wantDrift(standby, float64(len(own)))
				})
			})
		}
	}
}

func TestADetachThatALostZoneNeverEndsIsNoDrift(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		left := volume.Attachment{Instance: instanceB, Zone: zoneB, State: volume.Detaching}
		r.attached()
		r.place(zoneA, zoneB, left, onA)
		kubetest.Pass(time.Hour)
		kubetest.Want(t, "Events", r.Events())
		r.place(zoneA, zoneB, left)
		kubetest.Pass(noticed)
		r.wantCalls(attachA)
	})
}

func TestNeverWaitForAResyncAfterTheOutOfServiceTaint(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		inv, node := r.config.Inventory, readyNode()
		r.attacher = New(r.config)
		kubetest.Start(t, func(ctx context.Context) {
			inv.RunWith(ctx, inventory.Needs{Caches: []inventory.Informer{inv.Optional.Nodes}})
		})
		r.put(node)
		r.attached()
		r.ec2.onCall(failWith(errors.New("the zone is lost")))
		r.delete(r.va)
		kubetest.Pass(10 * time.Minute)
		r.ec2.onCall(nil)
		node.Spec.Taints = outOfService
		r.put(node)
		r.wantGone(r.va)
	})
}
