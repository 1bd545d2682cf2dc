package ec2sim

import (
	"cmp"
	"slices"
)

// FutureType is a volume type that no SDK knows. It behaves as gp3 does.
const FutureType = "gp7x"

type volumeType struct {
	minGiB, maxGiB   int
	minIOPS, maxIOPS int // Zero where IOPS cannot be set.
	iopsPerGiB       int
	// general types have a baseline, and a throughput that can be set. provisioned ones need IOPS and allow Multi-Attach.
	general, provisioned bool
	adaptive             bool
}

var volumeTypes = map[string]volumeType{
	"gp3":      {minGiB: 1, maxGiB: 65536, minIOPS: 100, maxIOPS: 80000, iopsPerGiB: 500, general: true},
	"gp3a":     {minGiB: 1, maxGiB: 65536, minIOPS: 1000, maxIOPS: 80000, iopsPerGiB: 500, general: true, adaptive: true},
	FutureType: {minGiB: 1, maxGiB: 65536, minIOPS: 100, maxIOPS: 80000, iopsPerGiB: 500, general: true},
	"gp2":      {minGiB: 1, maxGiB: 16384},
	"io1":      {minGiB: 4, maxGiB: 16384, minIOPS: 100, maxIOPS: 64000, iopsPerGiB: 50, provisioned: true},
	"io2":      {minGiB: 4, maxGiB: 65536, minIOPS: 100, maxIOPS: 256000, iopsPerGiB: 1000, provisioned: true},
	"io2a":     {minGiB: 4, maxGiB: 65536, minIOPS: 100, maxIOPS: 256000, iopsPerGiB: 1000, provisioned: true, adaptive: true},
	"st1":      {minGiB: 125, maxGiB: 16384},
	"sc1":      {minGiB: 125, maxGiB: 16384},
	"standard": {minGiB: 1, maxGiB: 1024},
}

const (
	gp3BaseIOPS       = 3000
	gp3BaseThroughput = 125
)

// withDefaults fills in the figures that a type has when nobody sets them. gp3 never has less than its baseline.
func withDefaults(shape Shape) Shape {
	switch shape.Type {
	case "gp3a":
		shape.IOPS, shape.Throughput = cmp.Or(shape.IOPS, gp3BaseIOPS), cmp.Or(shape.Throughput, gp3BaseThroughput)
	case "gp3", FutureType:
		shape.IOPS, shape.Throughput = max(shape.IOPS, gp3BaseIOPS), max(shape.Throughput, gp3BaseThroughput)
	case "gp2":
		shape.IOPS = min(max(3*shape.GiB, 100), 16000)
	}
	return shape
}

// checkShape validates a shape as it was requested, before defaults are filled in.
func (s *Sim) checkShape(shape Shape, onOutpost bool) *Error {
	limits, ok := volumeTypes[shape.Type]
	if !ok {
		return refuse("UnknownVolumeType", "Unsupported volume type '%s' for volume creation.", shape.Type)
	}
	maxThroughput := 2000
	if onOutpost && shape.Type == "gp3" {
		limits.maxGiB, limits.maxIOPS, maxThroughput = 16384, 16000, 1000
	}
	switch shape.Type {
	case "gp3a":
		limits.iopsPerGiB = cmp.Or(s.settings.Quirks.GP3aIOPSPerGiB, limits.iopsPerGiB)
	case "io2a":
		limits.iopsPerGiB = cmp.Or(s.settings.Quirks.IO2aIOPSPerGiB, limits.iopsPerGiB)
	}
	switch {
	case shape.GiB < limits.minGiB:
		return invalidValue("Volume of %d GiB is too small; minimum is %d GiB.", shape.GiB, limits.minGiB)
	case shape.GiB > limits.maxGiB:
		return invalidValue("Volume of %d GiB is too large; maximum is %d GiB.", shape.GiB, limits.maxGiB)
	case shape.IOPS != 0 && limits.maxIOPS == 0:
		return invalidCombination("The parameter iops is not supported for %s volumes.", shape.Type)
	case shape.IOPS == 0 && limits.provisioned:
		return invalidCombination("The parameter iops must be specified for %s volumes.", shape.Type)
	case shape.Throughput != 0 && !limits.general:
		return invalidCombination("The throughput parameter is not supported for %s volumes.", shape.Type)
	case shape.MultiAttach && !limits.provisioned:
		return invalidCombination("The parameter multi-attach-enabled is not supported for %s volumes.", shape.Type)
	case limits.maxIOPS == 0:
		return nil
	}
	return checkPerformance(shape, limits, maxThroughput)
}

// checkDryRun checks a request's shape, as EC2 does. aws-ebs-csi-driver learns the highest IOPS from that refusal.
func (s *Sim) checkDryRun(r *request) *Error {
	if r.action == "ModifyVolume" {
		return checkNamesAChange(r)
	}
	if r.action != "CreateVolume" || !r.has("Size") || !r.has("VolumeType") {
		return nil
	}
	return s.checkShape(requestedShape(r), r.has("OutpostArn"))
}

func (r *request) changesMoreThanTrim() bool {
	return slices.ContainsFunc([]string{"Size", "VolumeType", "Iops", "Throughput", "MultiAttachEnabled"}, r.has) || r.namesMultiAZ()
}

func checkNamesAChange(r *request) *Error {
	if !r.changesMoreThanTrim() && !r.has("TrimOnAttach") {
		return invalidValue("Invalid input: Must specify at least one of size, type, iops, throughput or multi-attach.")
	}
	return nil
}

// checkPerformance checks the IOPS as they were requested, and the throughput against the IOPS that the volume gets.
func checkPerformance(shape Shape, limits volumeType, maxThroughput int) *Error {
	actual := withDefaults(shape)
	isBaseline := limits.general && (shape.IOPS == gp3BaseIOPS || limits.adaptive && shape.IOPS < gp3BaseIOPS)
	switch {
	case shape.IOPS != 0 && shape.IOPS < limits.minIOPS:
		return invalidValue("Volume iops of %d is too low; minimum is %d.", shape.IOPS, limits.minIOPS)
	case shape.IOPS > limits.maxIOPS:
		return invalidValue("Volume iops of %d is too high; maximum is %d.", shape.IOPS, limits.maxIOPS)
	case !isBaseline && shape.IOPS > shape.GiB*limits.iopsPerGiB:
		return invalidValue("Iops to volume size ratio of %f is too high; maximum is %d.", float64(shape.IOPS)/float64(shape.GiB), limits.iopsPerGiB)
	case !limits.general:
		return nil
	case actual.Throughput < gp3BaseThroughput:
		return invalidValue("Volume throughput of %d is too low; minimum is %d.", shape.Throughput, gp3BaseThroughput)
	case shape.Throughput > maxThroughput:
		return invalidValue("Volume throughput of %d is too high; maximum is %d.", shape.Throughput, maxThroughput)
	case 4*shape.Throughput > actual.IOPS:
		return invalidValue("Throughput (MiBps) to iops ratio of %f is too high; maximum is 0.250000 MiBps per iops.", float64(shape.Throughput)/float64(actual.IOPS))
	}
	return nil
}

// usage is what counts against the quotas.
type usage struct {
	gib, iops          map[string]int
	copies             int
	initializationRate int
	snapshots          int
	fastRestores       int
}

// count adds a volume to the usage, or with the sign -1 takes it out.
func (u *usage) count(v Volume, sign int) {
	if v.State == Deleted || v.Root {
		return
	}
	shape := v.Shape
	if v.Modification.State == Modifying {
		shape = v.Modification.To
	}
	u.gib[shape.Type] += sign * shape.GiB
	u.iops[shape.Type] += sign * shape.IOPS
	if v.Initializing {
		u.initializationRate += sign * v.InitializationRate
		if v.SourceVolumeID != "" {
			u.copies += sign
		}
	}
}

// checkQuota checks that a volume may go from one shape to another. For a new volume, from is empty.
func (s *Sim) checkQuota(from, to Shape, storageCode string) *Error {
	if from.Type != to.Type {
		from = Shape{}
	}
	if quota := s.settings.Quotas.GiB[to.Type]; to.GiB > from.GiB && exceeds(quota, s.usage.gib[to.Type]+to.GiB-from.GiB) {
		return refuse(storageCode, "You have exceeded your maximum %s storage limit of %g TiB in this region. "+
			"Please contact AWS Support to request an Elastic Block Store service limit increase.", to.Type, float64(quota)/1024)
	}
	if quota := s.settings.Quotas.IOPS[to.Type]; to.IOPS > from.IOPS && exceeds(quota, s.usage.iops[to.Type]+to.IOPS-from.IOPS) {
		return refuse("MaxIOPSLimitExceeded", "You have exceeded your maximum %s IOPS limit of %d IOPS in this region. "+
			"Please contact AWS Support to request an Elastic Block Store service limit increase.", to.Type, quota)
	}
	return nil
}
