package driver_test

import (
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

func TestPublishCutShortThenUnpublish(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		for _, strict := range []bool{false, true} {
			w.sim.Update(func(s *ec2sim.Settings) { s.Quirks.StrictDetach = strict })
			for _, cut := range []time.Duration{0, 20, 60, 100, 150, 200, 900, 2500} {
				for _, fault := range []ec2sim.Fault{{}, {After: true, Drop: true}, {Delay: 12 * time.Second, Outlive: true}} {
					id := w.oldVolume()
					remove := w.sim.Intercept(func(c ec2sim.Call) ec2sim.Fault {
						if c.Action == "AttachVolume" {
							return fault
						}
						return ec2sim.Fault{}
					})
					_ = w.publish(w.cutAfter(cut*time.Millisecond), id, w.a)
					w.ok(w.unpublish(w.ctx(), id, w.a))
					remove()
					equal(w, "attachments at the reply", len(w.sim.Volume(id).Attachments), 0)
					time.Sleep(time.Minute)
					equal(w, "attachments later", len(w.sim.Volume(id).Attachments), 0)
				}
			}
		}
	})
}

func TestPublishWhileAnotherInstanceHasTheVolume(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.oldVolume()
		w.ok(w.publish(w.ctx(), id, w.a))
		time.Sleep(time.Minute)
		w.fails(w.publish(w.ctx(), id, w.b), codes.FailedPrecondition, w.a)
		w.ok(w.unpublish(w.ctx(), id, w.b))
		equal(w, "after an unpublish from the other", w.sim.Volume(id).Attachment(w.a).State, ec2sim.Attached)

		w.byHand("DetachVolume", map[string]string{"VolumeId": id})
		w.ok(w.publish(w.ctx(), id, w.b))
		equal(w, "attachment", w.sim.Volume(id).Attachment(w.b).State, ec2sim.Attached)
		equal(w, "detaches", w.applied("DetachVolume"), 0)
	})
}

func TestPublishFillsAnInstance(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		node := w.sim.AddInstance(ec2sim.Instance{Type: "r8gb.48xlarge", HiddenDevices: []string{"/dev/xvdab"}}).ID
		w.together(127, func(int) error { return w.publish(w.ctx(), w.oldVolume(), node) })
		var names []string
		for _, a := range w.sim.Instance(node).Attachments {
			names = append(names, a.Device)
		}
		slices.Sort(names)
		equal(w, "device names", len(slices.Compact(names)), 128)
		equal(w, "calls refused for their name", len(slices.DeleteFunc(slices.Clone(w.sim.Calls("AttachVolume")),
			func(c ec2sim.Call) bool { return c.Code != "InvalidParameterValue" })), 1)
		w.fails(w.publish(w.ctx(), w.oldVolume(), node), codes.ResourceExhausted, "InstanceFull")
	})
}

func TestPublishExplainsRefusals(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fails(w.publish(w.ctx(), w.sim.AddVolume(ec2sim.Volume{Zone: zoneB}).ID, w.a), codes.FailedPrecondition, "ZoneMismatch", "nodeAffinity")
		w.wantNotice(volume.ZoneMismatch, "zone")
		w.fails(w.publish(w.ctx(), absentVolume, w.a), codes.NotFound, absentVolume)
		w.fails(w.publish(w.ctx(), w.oldVolume(), "i-0123456789abcdef0"), codes.NotFound, "i-0123456789abcdef0")
		w.fails(w.publish(w.ctx(), w.oldVolume(), "hyperpod-c-i-0123456789abcdef0"), codes.InvalidArgument, "HyperPod")
	})
}

func TestPublishToAnInstanceThatIsNotRunning(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.UpdateInstance(w.a, func(i *ec2sim.Instance) { i.State = ec2sim.ShuttingDown })
		for _, code := range []string{"IncorrectState", "IncorrectInstanceState"} {
			w.sim.Update(func(s *ec2sim.Settings) { s.Quirks.NotRunningCode = code })
			w.fails(w.publish(w.within(3*time.Second), w.oldVolume(), w.a), codes.FailedPrecondition, "is not 'running'")
		}
		equal(w, "AttachVolume calls", len(w.sim.Calls("AttachVolume")), 2)
	})
}

func TestRefusalThatNoReadExplainsReachesTheCaller(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Inject("AttachVolume", ec2sim.Fault{Code: "IncorrectState"})
		id := w.oldVolume()
		w.fails(w.publish(w.ctx(), id, w.a), codes.Unavailable, "IncorrectState", "as free")
		w.ok(w.publish(w.ctx(), id, w.a))
	})
}

func TestStuckAttachIsTriedUnderAnotherName(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		id := w.oldVolume()
		w.sim.Inject("AttachVolume", ec2sim.Fault{Stall: true})
		w.fails(w.publish(w.ctx(), id, w.a), codes.Unavailable, "waiting for EC2 to attach")
		stuck := w.sim.Volume(id).Attachment(w.a)
		equal(w, "after a minute", stuck.State, ec2sim.Attaching)

		w.restart()
		w.ok(w.publish(w.within(6*time.Minute), id, w.a))
		if now := w.sim.Volume(id).Attachment(w.a); now.State != ec2sim.Attached || now.Device == stuck.Device {
			t.Errorf("got %+v after %+v", now, stuck)
		}
		w.wantNotice(volume.AttachStuck, stuck.Device)
	})
}

func TestBusyDetachIsExplainedAndNeverForced(t *testing.T) {
	const metric = "aws_ebs_csi_ec2_detach_pending_seconds_total"
	inWorld(t, func(w *world) {
		id := w.oldVolume()
		w.ok(w.publish(w.ctx(), id, w.a))
		release := w.sim.Stall(ec2sim.WorkDetach, id)
		w.fails(w.unpublish(w.ctx(), id, w.a), codes.Unavailable, "DetachBusy", w.a, "unmount")
		w.wantNotice(volume.DetachBusy, id)
		equal(w, "pending detaches", testutil.CollectAndCount(w.metrics, metric), 1)
		release()
		w.ok(w.unpublish(w.ctx(), id, w.a))
		equal(w, "pending detaches", testutil.CollectAndCount(w.metrics, metric), 0)
		for _, call := range w.sim.Calls("DetachVolume") {
			equal(w, "Force", call.Params.Get("Force"), "")
		}
	})
}

func TestUnpublishFromAnInstanceThatIsGone(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		for node, state := range map[string]ec2sim.State{w.a: ec2sim.Terminated, w.b: ec2sim.Deleted} {
			id := w.oldVolume()
			w.ok(w.publish(w.ctx(), id, node))
			w.sim.UpdateInstance(node, func(i *ec2sim.Instance) { i.State = state })
			w.ok(w.unpublish(w.ctx(), id, node))
			equal(w, "attachments", len(w.sim.Volume(id).Attachments), 0)
		}
	})
}

func TestMultiAttach(t *testing.T) {
	inStaleWorlds(t, func(w *world) {
		shared := accessAs(csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER, "block")
		req := createRequest("pvc", 4, map[string]string{"type": "io2", "iops": "100"})
		req.VolumeCapabilities[0] = shared
		id := w.mustCreate(req)
		for _, node := range []string{w.a, w.b, w.a} {
			_, err := w.ControllerPublishVolume(w.ctx(), &csi.ControllerPublishVolumeRequest{VolumeId: id, NodeId: node, VolumeCapability: shared})
			w.ok(err)
		}
		equal(w, "attachments", len(w.sim.Volume(id).Attachments), 2)
		w.ok(w.unpublish(w.ctx(), id, w.a))
		equal(w, "attachments", len(w.sim.Volume(id).Attachments), 1)
		equal(w, "the other", w.sim.Volume(id).Attachment(w.b).State, ec2sim.Attached)
		w.ok(w.unpublish(w.ctx(), id, ""))
		equal(w, "attachments after an unpublish from all", len(w.sim.Volume(id).Attachments), 0)
	})
}

func TestPublishOfARestoredVolume(t *testing.T) {
	inWorld(t, func(w *world) {
		w.sim.Update(func(s *ec2sim.Settings) { s.Latency.Initialize = ec2sim.Fixed(3 * time.Minute) })
		snapshot := w.sim.AddSnapshot(ec2sim.Snapshot{GiB: 1}).ID
		created, err := w.CreateVolume(w.ctx(), restoreOf(snapshot, "pvc", 1,
			map[string]string{"blockAttachUntilInitialized": "true", "volumeInitializationRate": "200"}))
		w.ok(err)
		id := created.GetVolume().GetVolumeId()
		reply, err := w.ControllerPublishVolume(w.within(6*time.Minute), &csi.ControllerPublishVolumeRequest{
			VolumeId: id, NodeId: w.a, VolumeCapability: oneWriter(), VolumeContext: created.GetVolume().GetVolumeContext(),
		})
		w.ok(err)
		v := w.sim.Volume(id)
		equal(w, "initializing", v.Initializing, false)
		equal(w, "rate", v.InitializationRate, 200)
		equal(w, "origin", reply.GetPublishContext()[keys.PublishCopiedFrom], snapshot)
		equal(w, "device", reply.GetPublishContext()["devicePath"], v.Attachment(w.a).Device)
	})
}

func TestNodeLocalVolume(t *testing.T) {
	const handle = "local-ebs://dev/xvdbz"
	inWorld(t, func(w *world) {
		id := w.oldVolume()
		w.ok(w.sim.Attach(id, w.a, "/dev/xvdbz"))
		w.fails(w.publish(w.ctx(), handle, w.a), codes.InvalidArgument, "--enable-node-local-volumes")

		w.config.NodeLocalVolumes = true
		w.restart()
		reply, err := w.ControllerPublishVolume(w.ctx(), &csi.ControllerPublishVolumeRequest{
			VolumeId: handle, NodeId: w.a, VolumeCapability: accessAs(csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER, "xfs"),
		})
		w.ok(err)
		equal(w, "volume", reply.GetPublishContext()["volumeID"], id)
		w.ok(w.unpublish(w.ctx(), handle, w.a))
		equal(w, "detaches", len(w.sim.Calls("DetachVolume")), 0)
		w.fails(w.delete(w.ctx(), handle), codes.InvalidArgument, "node-local")

		w.fails(w.publish(w.ctx(), handle, w.b), codes.NotFound, "/dev/xvdbz")
		w.ok(w.sim.Attach(w.mustCreate(createRequest("a claim", 1, nil)), w.b, "/dev/xvdbz"))
		w.fails(w.publish(w.ctx(), handle, w.b), codes.FailedPrecondition, "a claim")
	})
}
