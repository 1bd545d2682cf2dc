package ec2sim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// InstanceType says what an instance can attach.
type InstanceType struct {
	Name string
	// Attachments is the most volumes, the root included, with one network interface.
	Attachments int
	// Dedicated types have slots that further network interfaces do not use up.
	Dedicated bool
	// ReportsShared makes DescribeInstanceTypes call dedicated slots shared, as it does for many metal types.
	ReportsShared bool
	Xen           bool
	// Cards share the Attachments evenly. Zero means one.
	Cards int
	// Baseline and Maximum are what all of an instance's volumes can do together. They default to those of m5.large.
	Baseline, Maximum EBSLimits
}

// EBSLimits are an instance's limits for EBS.
type EBSLimits struct{ IOPS, Mbps int }

var builtInTypes = []InstanceType{
	{Name: "m5.large", Attachments: 27},
	{Name: "m5d.large", Attachments: 26},
	{Name: "g4dn.xlarge", Attachments: 25},
	{Name: "g5.48xlarge", Attachments: 9},
	{Name: "d3.8xlarge", Attachments: 3},
	{Name: "m7i.large", Attachments: 32, Dedicated: true},
	{Name: "m7i.48xlarge", Attachments: 128, Dedicated: true},
	{Name: "m7i.metal-24xl", Attachments: 39, Dedicated: true, ReportsShared: true},
	{Name: "r8gb.48xlarge", Attachments: 128, Dedicated: true, Cards: 2},
	{Name: "m4.large", Attachments: 40, Xen: true},
	{Name: "t2.medium", Attachments: 40, Xen: true},
}

const rootDevice = "/dev/xvda"

// AddInstance makes an instance with a root volume, which even the stalest read shows. It defaults to a running
// m5.large in the first zone. It panics on a type that is neither built in nor in the [Config].
func (s *Sim) AddInstance(inst Instance) Instance {
	s.lock()
	defer s.unlock()
	if inst.ID == "" {
		inst.ID = s.newID("i")
	}
	inst.State, inst.Type = cmp.Or(inst.State, Running), cmp.Or(inst.Type, "m5.large")
	if _, ok := s.types[inst.Type]; !ok {
		panic("ec2sim: unknown instance type " + inst.Type)
	}
	inst.Zone, inst.NetworkInterfaces = cmp.Or(inst.Zone, s.config.Zones[0].Name), max(1, inst.NetworkInterfaces)
	inst.Tags, inst.Launched, inst.Attachments = maps.Clone(inst.Tags), s.now, nil
	s.putInstance(inst)
	root := s.addVolume(Volume{Shape: Shape{GiB: 20}, Zone: inst.Zone, OutpostARN: inst.OutpostARN, Root: true})
	s.putAttachment(Attachment{VolumeID: root.ID, InstanceID: inst.ID, State: Attached, Device: rootDevice, Started: s.now})
	s.volumes.markConsistent(root.ID)
	s.instances.markConsistent(inst.ID)
	return s.instance(inst.ID)
}

// InstanceTypes returns the names of the instance types, sorted.
func (s *Sim) InstanceTypes() []string { return slices.Sorted(maps.Keys(s.types)) }

func (s *Sim) putInstance(inst Instance) {
	s.instances.indexTags(inst.Tags, inst.ID)
	s.instances.put(inst.ID, s.now, inst)
}

// UpdateInstance changes an instance at once: its State, NetworkInterfaces, Tags, DevDir and so on. It stays in the
// state that it is given. Stopped takes its devices away and keeps its attachments. Terminated detaches its volumes, each
// after Latency.Detach, and later drops it from the listing; Deleted does both at once. The function must not call the
// simulator.
func (s *Sim) UpdateInstance(id string, change func(*Instance)) {
	s.lock()
	defer s.unlock()
	s.updateInstance(id, change)
}

func (s *Sim) updateInstance(id string, change func(*Instance)) {
	old := s.instance(id)
	if old.State == Deleted {
		return
	}
	inst := old
	inst.Tags = cloneTags(old.Tags)
	change(&inst)
	if inst.State != Running && inst.State != Pending {
		inst.StateReason = cmp.Or(inst.StateReason, "Client.UserInitiatedShutdown")
	} else if old.State == Stopped {
		inst.StateReason, inst.Launched, inst.BootDevices = "", s.now, nil
		for _, a := range inst.Attachments {
			if a.Device != rootDevice {
				inst.BootDevices = append(inst.BootDevices, a.Device)
			}
		}
		delete(s.stuckNames, id)
	}
	s.putInstance(inst)
	if inst.DevDir != old.DevDir {
		for _, a := range inst.Attachments {
			s.disks.unplug(a)
		}
	}
	s.syncDevices(id)
	for _, a := range inst.Attachments {
		if v := s.volume(a.VolumeID); !slices.Equal(v.Writers, s.writers(v)) {
			s.putVolume(v)
		}
	}
	if inst.State != old.State && (inst.State == Terminated || inst.State == Deleted) {
		s.detachAll(inst)
	}
}

// detachAll frees the volumes of an instance that is gone.
func (s *Sim) detachAll(inst Instance) {
	for _, a := range inst.Attachments {
		switch {
		case s.volume(a.VolumeID).Root:
			s.removeVolume(a.VolumeID)
		case inst.State == Deleted:
			s.endAttachment(a)
		default:
			s.startDetach(a, false, false)
		}
	}
	s.after(s.settings.TerminatedListing, func() { s.updateInstance(inst.ID, func(i *Instance) { i.State = Deleted }) })
}

var instanceFields = fields[Instance]{
	"instance-id":         func(i Instance) []string { return one(i.ID) },
	"instance-state-name": func(i Instance) []string { return one(i.State) },
	"instance-type":       func(i Instance) []string { return one(i.Type) },
	"availability-zone":   func(i Instance) []string { return one(i.Zone) },
	"block-device-mapping.volume-id": func(i Instance) []string {
		var ids []string
		for _, a := range i.Attachments {
			ids = append(ids, a.VolumeID)
		}
		return ids
	},
}

var instanceStateCodes = map[State]int{Pending: 0, Running: 16, ShuttingDown: 32, Terminated: 48, Stopping: 64, Stopped: 80}

func (s *Sim) describeInstances(r *request) *Error {
	instances, err := listing[Instance]{
		store: &s.instances, idParameter: "InstanceId", idFilter: "instance-id", pageCap: 1000, fields: instanceFields,
		tags:   func(i Instance) map[string]string { return i.Tags },
		exists: func(i Instance) bool { return i.State != Deleted },
	}.list(s, r, r.asOf)
	w := &r.out
	writeSet(w, "reservationSet", instances, func(inst Instance) {
		w.text("reservationId", "r"+strings.TrimPrefix(inst.ID, "i"))
		w.text("ownerId", Account)
		writeSet(w, "instancesSet", []Instance{inst}, func(inst Instance) { s.writeInstance(w, inst, r.asOf) })
	})
	return err
}

func (s *Sim) writeInstance(w *xmlWriter, inst Instance, asOf time.Time) {
	w.text("instanceId", inst.ID)
	w.text("instanceType", inst.Type)
	w.element("instanceState", func() {
		w.number("code", instanceStateCodes[inst.State])
		w.text("name", string(inst.State))
	})
	if inst.StateReason != "" {
		w.element("stateReason", func() {
			w.text("code", inst.StateReason)
			w.text("message", inst.StateReason)
		})
	}
	w.time("launchTime", inst.Launched)
	w.element("placement", func() { s.writeZone(w, inst.Zone) })
	w.optionalText("outpostArn", inst.OutpostARN)
	w.element("hibernationOptions", func() { w.flag("configured", inst.Hibernation) })
	w.text("hypervisor", "xen") // DescribeInstances says so of Nitro instances too.
	w.text("rootDeviceType", "ebs")
	w.text("rootDeviceName", rootDevice)
	if inst.State == Terminated {
		inst.Attachments, inst.NetworkInterfaces = nil, 0
	}
	writeSet(w, "blockDeviceMapping", inst.Attachments, func(a Attachment) {
		w.text("deviceName", a.Device)
		w.element("ebs", func() {
			writeAttachedVolume(w, a, a.Device == rootDevice, time.Second)
			v, _ := s.volumes.byID[a.VolumeID].asOf(asOf)
			s.writeMultiAZ(w, "multiAvailabilityZoneConfiguration", v.StandbyZone)
		})
	})
	writeSet(w, "networkInterfaceSet", upTo(inst.NetworkInterfaces), func(i int) {
		w.text("networkInterfaceId", fmt.Sprintf("eni-%.15s%02x", strings.TrimPrefix(inst.ID, "i-"), i))
		w.text("macAddress", macAddress(i))
		w.text("status", "in-use")
		w.element("attachment", func() {
			w.number("deviceIndex", i)
			w.number("networkCardIndex", 0)
			w.text("status", "attached")
		})
	})
	w.tags(inst.Tags)
}

func macAddress(index int) string { return fmt.Sprintf("02:00:00:00:00:%02x", index) }

func upTo(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}

func (s *Sim) describeInstanceTypes(r *request) *Error {
	matches, err := matcher(r, fields[string]{"instance-type": one[string]}, nil)
	if err != nil {
		return err
	}
	names := r.list("InstanceType")
	if len(names) == 0 {
		names = s.InstanceTypes()
	}
	for _, name := range names {
		if _, ok := s.types[name]; !ok {
			return refuse("InvalidInstanceType", "The following supplied instance types do not exist: [%s]", name)
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool { return !matches(name) })
	writeSet(&r.out, "instanceTypeSet", names, func(name string) { writeInstanceType(&r.out, s.types[name]) })
	return nil
}

func (l EBSLimits) write(w *xmlWriter, prefix string) {
	w.number(prefix+"Iops", l.IOPS)
	w.number(prefix+"BandwidthInMbps", l.Mbps)
	w.text(prefix+"ThroughputInMBps", fmt.Sprint(float64(l.Mbps)/8))
}

func writeInstanceType(w *xmlWriter, t InstanceType) {
	hypervisor, nvme, limit, metal := "nitro", "required", "shared", strings.Contains(t.Name, ".metal")
	if t.Xen {
		hypervisor, nvme = "xen", "unsupported"
	}
	if t.Dedicated && !t.ReportsShared {
		limit = "dedicated"
	}
	w.text("instanceType", t.Name)
	w.flag("bareMetal", metal)
	if !metal {
		w.text("hypervisor", hypervisor)
	}
	w.element("ebsInfo", func() {
		w.text("nvmeSupport", nvme)
		w.element("ebsOptimizedInfo", func() {
			cmp.Or(t.Baseline, EBSLimits{IOPS: 3600, Mbps: 650}).write(w, "baseline")
			cmp.Or(t.Maximum, EBSLimits{IOPS: 18750, Mbps: 4750}).write(w, "maximum")
		})
		w.number("maximumEbsAttachments", t.Attachments)
		w.text("attachmentLimitType", limit)
		w.number("maximumEbsCards", max(1, t.Cards))
		writeSet(w, "ebsCardSet", upTo(t.Cards), func(i int) { w.number("ebsCardIndex", i) })
	})
}
