package history

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

const firstGiB = 10

// claim is a PersistentVolumeClaim, with its user and the sidecars' work on it.
type claim struct {
	*world
	name, zone string
	class      map[string]string
	shared     bool
	multiAZ    bool
	source     *csi.VolumeContentSource
	volume     string

	// desired is what the claim shows of a resize and a class that are under way. The world's mutex guards it.
	desired ec2sim.Shape
	// pods counts the VolumeAttachments on each node. The same mutex guards it.
	pods map[string]int

	// provisioned is closed once volume is final. backedUp is nil unless the claim is in groups, and is closed when they are gone.
	provisioned, backedUp chan struct{}
}

func (w *world) newClaim(name string) *claim {
	d := w.dice("claim %s", name)
	c := &claim{world: w, name: name, zone: w.sim.Zones()[0].Name, class: map[string]string{"type": oneOf(d, "gp3", "gp3", "gp2")}}
	if c.shared = d.chance(0.15); c.shared {
		c.class = map[string]string{"type": "io2", "iops": "1000"}
	}
	if d.chance(0.3) {
		c.class["kmsKeyId"] = kmsKey
	}
	if c.multiAZ = d.chance(0.25); c.multiAZ {
		c.class["configurationType"] = "multi-az-1"
		if !c.shared {
			c.class["type"] = "gp3"
		}
	}
	c.pods, c.provisioned = map[string]int{}, make(chan struct{})
	return c
}

// live takes the claim from creation to deletion. Between the two it does a few of the things that it could, all at once.
func (c *claim) live() {
	d := c.dice("life %s", c.name)
	provisioned := c.sleep(d.pause()/4) && c.provision(d)
	if close(c.provisioned); !provisioned {
		return
	}
	var uses sync.WaitGroup
	const attach, resize, copies = 1, 2, 4
	does := oneOf(d, attach, attach, attach, attach, resize, resize, resize, resize, copies, copies, attach|resize|copies, 0)
	if c.source != nil {
		does = 0
	}
	switch {
	case c.backedUp != nil:
		does = 0
		c.serveBackups(c.dice("pods %s", c.name))
	case c.multiAZ && c.source == nil:
		uses.Go(func() { c.movePods(c.dice("moves %s", c.name)) })
	case does&attach != 0:
		for _, node := range c.nodes[c.zone][:oneOf(d, 1, 1, 2)] {
			uses.Go(func() { c.runPods(c.dice("pods %s %s", c.name, node), node) })
		}
	}
	if does&resize != 0 {
		uses.Go(func() { c.edit(c.dice("edits %s", c.name)) })
	}
	if does&copies != 0 {
		uses.Go(func() { c.copy(c.dice("copies %s", c.name)) })
	}
	if d.chance(0.2) {
		c.sleep(d.pause()) // the delete races whatever is going on
	} else {
		uses.Wait()
	}
	c.retry(d, c.provisioner, call{rpc: remove, volume: c.volume}, func(*call, *call) bool {
		c.detachAbandoned()
		return false
	}, func(ctx context.Context, s csi.ControllerServer, _ *call) error {
		_, err := s.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: c.volume})
		return err
	})
	uses.Wait()
}

// retry calls until the answer is OK and the sidecar has saved it, or until giveUp says so. It returns the last call.
// giveUp may also change the request.
func (c *claim) retry(d dice, l *lease, request call, giveUp func(failed, next *call) bool, send func(context.Context, csi.ControllerServer, *call) error) *call {
	for backoff := time.Second; ; backoff = min(2*backoff, time.Minute) {
		last := c.try(l, d, request, 0, send)
		if last.code == codes.OK && d.chance(0.9) {
			return last
		}
		if last.code != codes.OK && giveUp != nil && giveUp(last, &request) {
			return last
		}
		// An event, a new leader or a failed write can bring the next try sooner.
		if !c.sleep(d.between(0, backoff)) {
			return last
		}
	}
}

// work is an attachment, an edit or a snapshot. Its object in Kubernetes is marked just before the first call.
type work struct {
	kubernetes  bool
	untouchedAt atomic.Pointer[time.Time]
}

func (w *world) newWork() *work { return &work{kubernetes: w.kubernetes} }

// begin stands in for the controller's reading of that object.
func (w *work) begin(ctx context.Context) context.Context {
	if !w.kubernetes {
		return ctx
	}
	w.untouchedAt.CompareAndSwap(nil, new(time.Now()))
	return handover.WithUntouchedAt(ctx, *w.untouchedAt.Load())
}

// recordedSnapshot stands in for the controller's reading of a VolumeSnapshotContent.
func (w *world) recordedSnapshot(_ context.Context, content string) (volume.SnapshotID, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return volume.SnapshotID(w.recorded[content]), nil
}

func (c *claim) gone() bool {
	state := c.sim.Volume(c.volume).State
	return state == ec2sim.Deleting || state == ec2sim.Deleted
}

func (c *claim) capability() *csi.VolumeCapability {
	mode := csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
	if c.shared {
		mode = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	}
	return &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
	}
}

func gib(n int) *csi.CapacityRange { return &csi.CapacityRange{RequiredBytes: int64(n) * volume.GiB} }

// provision reports whether the claim got a volume. The provisioner forgets a deleted claim after a final error.
func (c *claim) provision(d dice) bool {
	request := call{rpc: create, name: c.name, zone: c.zone, source: c.source.GetVolume().GetVolumeId(), want: ec2sim.Shape{GiB: firstGiB}}
	if c.source != nil {
		request.want.GiB *= 10
	}
	last := c.retry(d, c.provisioner, request, func(failed, next *call) bool {
		for _, v := range c.sim.VolumesTagged(keys.TagVolumeName, c.name) {
			if v.State == ec2sim.Errored {
				_, _ = c.sim.Do("DeleteVolume", map[string]string{"VolumeId": v.ID}) // as the error asks the user to
			}
		}
		// The pod is scheduled anew after ResourceExhausted, and when its node goes.
		if c.source == nil && (failed.code == codes.ResourceExhausted || d.chance(0.05)) {
			next.zone = c.sim.Zones()[d.IntN(2)].Name
		}
		return failed.final() && d.chance(0.3) || failed.code == codes.AlreadyExists || failed.code == codes.NotFound
	}, func(ctx context.Context, s csi.ControllerServer, record *call) error {
		zones := []*csi.Topology{{Segments: map[string]string{keys.TopologyZone: record.zone}}}
		for zone := range c.nodes {
			if zone != record.zone {
				zones = append(zones, &csi.Topology{Segments: map[string]string{keys.TopologyZone: zone}})
			}
		}
		reply, err := s.CreateVolume(ctx, &csi.CreateVolumeRequest{
			Name: c.name, CapacityRange: gib(record.want.GiB), Parameters: c.class, VolumeContentSource: c.source,
			VolumeCapabilities:        []*csi.VolumeCapability{c.capability()},
			AccessibilityRequirements: &csi.TopologyRequirement{Requisite: zones, Preferred: zones},
		})
		record.volume = reply.GetVolume().GetVolumeId()
		return err
	})
	if last.code != codes.OK {
		return false
	}
	c.volume, c.zone = last.volume, c.sim.Volume(last.volume).Zone
	c.mu.Lock()
	defer c.mu.Unlock()
	c.claims[c.volume] = c
	return true
}

// runPods has one VolumeAttachment after another on a node. Each is unpublished, however its publish went.
func (c *claim) runPods(d dice, node string) {
	request := call{rpc: publish, volume: c.volume, node: node}
	for pod := range oneOf(d, 1, 2, 2) {
		attachment := c.newWork()
		c.countPods(node, +1)
		send := func(ctx context.Context, s csi.ControllerServer, record *call) error {
			reply, err := s.ControllerPublishVolume(attachment.begin(ctx), &csi.ControllerPublishVolumeRequest{VolumeId: c.volume, NodeId: node, VolumeCapability: c.capability()})
			record.device = reply.GetPublishContext()[keys.PublishDevicePath]
			return err
		}
		// A StatefulSet's next pod comes at once.
		if pod == 0 || d.chance(0.3) {
			c.sleep(d.pause() / 2)
		}
		if d.chance(0.25) {
			c.try(c.attacher, d, request, d.pause()/4+1, send) // the pod is deleted while its volume attaches
		} else if c.retry(d, c.attacher, request, func(*call, *call) bool {
			c.detachAbandoned()
			return c.gone() || c.sim.Instance(node).State != ec2sim.Running || d.chance(0.1)
		}, send).code == codes.OK {
			c.sleep(d.pause())
			// The VolumeAttachment showed as attached until now.
			attachment.untouchedAt.Store(new(time.Now()))
		}
		c.retry(d, c.attacher, call{rpc: unpublish, volume: c.volume, node: node}, nil, func(ctx context.Context, s csi.ControllerServer, _ *call) error {
			_, err := s.ControllerUnpublishVolume(attachment.begin(ctx), &csi.ControllerUnpublishVolumeRequest{VolumeId: c.volume, NodeId: node})
			return err
		})
		c.countPods(node, -1)
	}
}

// countPods returns how many VolumeAttachments the node has after the change.
func (c *claim) countPods(node string, change int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pods[node] += change
	return c.pods[node]
}

// edit changes the claim's size, its class or both, a few times. The resizer has a loop for each.
func (c *claim) edit(d dice) {
	size := firstGiB
	for range oneOf(d, 1, 2, 2, 3) {
		c.sleep(d.pause())
		grows, changes := d.chance(0.65), d.chance(0.5)
		var class ec2sim.Shape
		if changes || !grows {
			class = c.drawClass(d)
		}
		var loops sync.WaitGroup
		edit := c.newWork()
		if grows {
			size += 1 + d.IntN(3)
			c.setDesired(func(desired *ec2sim.Shape) { desired.GiB = size })
			d := d.fork()
			loops.Go(func() { size = c.grow(d, edit, size) })
		}
		if class != (ec2sim.Shape{}) {
			if d.chance(0.3) {
				c.sleep(d.pause()) // a separate edit
			}
			c.setDesired(func(desired *ec2sim.Shape) {
				desired.Type, desired.IOPS, desired.Throughput = class.Type, class.IOPS, class.Throughput
			})
			c.change(d, edit, class)
		}
		loops.Wait()
	}
}

func (c *claim) drawClass(d dice) ec2sim.Shape {
	if c.shared {
		return ec2sim.Shape{IOPS: oneOf(d, 1000, 2000, 3000)}
	}
	return ec2sim.Shape{Type: "gp3", IOPS: oneOf(d, 0, 3000, 4000), Throughput: oneOf(d, 0, 125, 200)}
}

// grow returns the last size asked for. Only a final error lets the user raise or lower it.
func (c *claim) grow(d dice, edit *work, size int) int {
	defer c.setDesired(func(desired *ec2sim.Shape) { desired.GiB = 0 })
	c.sleep(d.pause() / 20)
	return c.retry(d, c.resizer, call{rpc: expand, volume: c.volume, want: ec2sim.Shape{GiB: size}}, func(failed, next *call) bool {
		if failed.final() && d.chance(0.6) {
			next.want.GiB = max(firstGiB+1, next.want.GiB+oneOf(d, -2, -1, 2))
			c.setDesired(func(desired *ec2sim.Shape) { desired.GiB = next.want.GiB })
		}
		return c.gone()
	}, func(ctx context.Context, s csi.ControllerServer, record *call) error {
		_, err := s.ControllerExpandVolume(edit.begin(ctx), &csi.ControllerExpandVolumeRequest{VolumeId: c.volume, CapacityRange: gib(record.want.GiB)})
		return err
	}).want.GiB
}

func (c *claim) change(d dice, edit *work, class ec2sim.Shape) {
	defer c.setDesired(func(desired *ec2sim.Shape) { *desired = ec2sim.Shape{GiB: desired.GiB} })
	c.sleep(d.pause() / 20)
	c.retry(d, c.resizer, call{rpc: modify, volume: c.volume, want: class}, func(failed, _ *call) bool {
		return c.gone() || failed.final() && d.chance(0.3)
	}, func(ctx context.Context, s csi.ControllerServer, _ *call) error {
		_, err := s.ControllerModifyVolume(edit.begin(ctx), &csi.ControllerModifyVolumeRequest{VolumeId: c.volume, MutableParameters: parameters(class)})
		return err
	})
}

func parameters(class ec2sim.Shape) map[string]string {
	p := map[string]string{}
	for key, value := range map[string]string{"type": class.Type, "iops": strconv.Itoa(class.IOPS), "throughput": strconv.Itoa(class.Throughput)} {
		if value != "" && value != "0" {
			p[key] = value
		}
	}
	return p
}

func (c *claim) setDesired(change func(*ec2sim.Shape)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.desired)
	c.history.desired = append(c.history.desired, desiredState{c.volume, time.Now(), c.desired})
}

// desiredState stands in for the controller's reading of a claim.
func (w *world) desiredState(_ context.Context, id volume.ID) (volume.DesiredState, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	desired := w.claims[string(id)].desired
	return volume.DesiredState{SizeBytes: int64(desired.GiB) * volume.GiB, Parameters: parameters(desired)}, nil
}

// copy clones the claim, or takes a snapshot and perhaps restores it.
func (c *claim) copy(d dice) {
	c.sleep(d.pause())
	child := &claim{world: c.world, name: c.name + "-copy", zone: c.zone, class: c.class, shared: c.shared, multiAZ: c.multiAZ, provisioned: make(chan struct{})}
	if d.chance(0.15) && !c.multiAZ {
		child.source = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: c.volume}}}
		child.live()
		return
	}
	for i := range oneOf(d, 1, 1, 2) {
		id, ready := c.takeSnapshot(d, "snapshot-"+strconv.Itoa(i)+"-"+c.name)
		if ready && i == 0 && d.chance(0.3) {
			child.source = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: id}}}
			child.live()
		}
		if id != "" {
			c.deleteSnapshot(d, id)
		}
	}
}

func (c *claim) deleteSnapshot(d dice, id string) {
	c.retry(d, c.snapshotter, call{rpc: removeSnapshot, snapshot: id}, nil, func(ctx context.Context, s csi.ControllerServer, _ *call) error {
		_, err := s.DeleteSnapshot(ctx, &csi.DeleteSnapshotRequest{SnapshotId: id})
		return err
	})
}

// takeSnapshot calls until the snapshot is ready, or the user gives up after a final error.
func (c *claim) takeSnapshot(d dice, name string) (id string, ready bool) {
	for content := c.newWork(); !ready; {
		last := c.retry(d, c.snapshotter, call{rpc: snapshot, name: name, volume: c.volume}, func(failed, _ *call) bool {
			return failed.final() && d.chance(0.6)
		}, func(ctx context.Context, s csi.ControllerServer, record *call) error {
			reply, err := s.CreateSnapshot(content.begin(ctx), &csi.CreateSnapshotRequest{
				Name: name, SourceVolumeId: c.volume, Parameters: map[string]string{keys.ParameterSnapshotContent: name},
			})
			record.snapshot, record.ready = reply.GetSnapshot().GetSnapshotId(), reply.GetSnapshot().GetReadyToUse()
			return err
		})
		if last.code != codes.OK {
			return id, false
		}
		id, ready = last.snapshot, last.ready
		c.mu.Lock()
		c.recorded[name] = id
		c.mu.Unlock()
		if !c.sleep(d.between(0, 4*time.Second)) {
			break
		}
	}
	return id, ready
}
