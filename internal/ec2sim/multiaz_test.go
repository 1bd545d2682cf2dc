package ec2sim_test

import (
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/internal/ec2sim"
)

// Package verify flips each quirk in turn, and checks what a caller then sees.

const zoneC = "us-east-1c"

func standbyIn(zone string) []types.StandbyVolumeAvailabilityZoneRequest {
	return []types.StandbyVolumeAvailabilityZoneRequest{{AvailabilityZone: &zone}}
}

// multiAZ returns a volume that is active in zoneA, with its standby in zoneB.
func (w world) multiAZ() string {
	w.Update(func(s *ec2sim.Settings) {
		s.Latency.Failover, s.Latency.CatchUp = ec2sim.Fixed(step), ec2sim.Fixed(step)
	})
	return w.AddVolume(ec2sim.Volume{StandbyZone: zoneB}).ID
}

func (w world) failOver(volume, source string) string {
	return code(w.ec2.FailoverVolumes(w.t.Context(), &ec2.FailoverVolumesInput{VolumeId: &volume, SourceActiveAvailabilityZone: &source}))
}

// zones returns the active and the standby zone, as a read shows them.
func (w world) zones(volume string) []string {
	v := w.describe(volume)
	return []string{*v.AvailabilityZone, *v.MultiAvailabilityZoneConfiguration.StandbyAvailabilityZones[0].AvailabilityZone}
}

func (w world) status(volume string) types.VolumeStatusItem {
	return must(w.ec2.DescribeVolumeStatus(w.t.Context(), &ec2.DescribeVolumeStatusInput{VolumeIds: []string{volume}})).VolumeStatuses[0]
}

func (w world) replication(volume string) string {
	details := w.status(volume).MultiAvailabilityZoneStatusDetails
	return string(details.FailoverReadiness) + " " + string(details.ReplicationDataState)
}

func TestCreatingAMultiAZVolume(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		request := func(name, standby string) *ec2.CreateVolumeInput {
			in := gp3(name)
			in.MultiAvailabilityZoneConfiguration = &types.MultiAvailabilityZoneVolumeConfigurationRequest{
				ConfigurationType: "multi-az-1", StandbyAvailabilityZones: standbyIn(standby),
			}
			return in
		}
		id := must(w.create(request("a", zoneB)))
		equal(t, w.zones(id), []string{zoneA, zoneB})
		equal(t, must(w.create(request("a", zoneB))), id)
		equal(t, code(w.create(request("a", zoneC))), "IdempotentParameterMismatch")
		equal(t, code(w.create(request("b", zoneA))), "InvalidParameterCombination")
		w.Update(func(s *ec2sim.Settings) { s.MultiAZTypes = []string{"io2"} })
		equal(t, code(w.create(request("c", zoneB))), "InvalidParameterCombination")
		w.Update(func(s *ec2sim.Settings) { s.MultiAZTypes = nil })
		equal(t, code(w.create(request("d", zoneB))), "UnsupportedOperation")
	})
}

func TestARepeatedFailoverDoesNotSwapBack(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		id := w.multiAZ()
		equal(t, w.failOver(id, zoneA), "")
		equal(t, w.zones(id), []string{zoneA, zoneB})
		equal(t, w.failOver(id, zoneA), "IncorrectState")
		time.Sleep(step)
		equal(t, w.failOver(id, zoneA), "InvalidParameterValue")
		equal(t, w.zones(id), []string{zoneB, zoneA})
		equal(t, len(w.Failovers(id)), 1)
		equal(t, w.failOver(w.AddVolume(ec2sim.Volume{}).ID, zoneA), "InvalidParameterValue")
	})
}

func TestAnInstancesVolumesFailOverTogetherOrNotAtAll(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		_, instance := w.attached()
		first, second := w.multiAZ(), w.multiAZ()
		ok(t, w.Attach(first, instance, "/dev/sdf"))
		ok(t, w.Attach(second, instance, "/dev/sdg"))
		request := &ec2.FailoverVolumesInput{InstanceId: &instance, SourceActiveAvailabilityZone: new(zoneA)}
		w.UpdateVolume(second, func(v *ec2sim.Volume) { v.Replication = ec2sim.OutOfSync })
		equal(t, code(w.ec2.FailoverVolumes(t.Context(), request)), "IncorrectState")
		equal(t, len(w.Failovers()), 0)
		w.UpdateVolume(second, func(v *ec2sim.Volume) { v.Replication = ec2sim.InSync })
		equal(t, code(w.ec2.FailoverVolumes(t.Context(), request)), "")
		time.Sleep(step)
		equal(t, []string{w.zones(first)[0], w.zones(second)[0]}, []string{zoneB, zoneB})
	})
}

func TestMovingTheStandby(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		id := w.multiAZ()
		ok(t, w.Attach(id, w.AddInstance(ec2sim.Instance{Zone: zoneB}).ID, "/dev/sdf"))
		move := func(force bool) string {
			return code(w.ec2.ModifyVolume(t.Context(), &ec2.ModifyVolumeInput{
				VolumeId: &id, MultiAvailabilityZoneConfiguration: &types.MultiAvailabilityZoneVolumeConfigurationModifyRequest{
					ConfigurationType: "multi-az-1", StandbyAvailabilityZones: standbyIn(zoneC), ForceDetachStandby: &force,
				},
			}))
		}
		equal(t, move(false), "VolumeInUse")
		equal(t, move(true), "")
		time.Sleep(step)
		equal(t, w.replication(id), "not-ready catching-up")
		equal(t, w.failOver(id, zoneA), "IncorrectState")
		time.Sleep(step)
		equal(t, w.replication(id), "ready in-sync")
		equal(t, w.zones(id), []string{zoneA, zoneC})
		equal(t, w.shown(id), "available")
	})
}

func TestAZoneIsCutOff(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		id, instance := w.multiAZ(), w.AddInstance(ec2sim.Instance{}).ID
		ok(t, w.Attach(id, instance, "/dev/sdf"))
		restore := w.CutOff(zoneA)
		equal(t, w.detach(id, instance, true), "")
		time.Sleep(time.Hour)
		equal(t, w.shown(id), "in-use detaching")
		equal(t, w.replication(id), "insufficient-data insufficient-data")
		equal(t, w.failOver(id, zoneA), "")
		time.Sleep(step)
		equal(t, w.replication(id), "not-ready out-of-sync")
		equal(t, len(w.Volume(id).Writers), 0)
		restore()
		time.Sleep(step)
		equal(t, w.replication(id), "ready in-sync")
		equal(t, w.shown(id), "available")
	})
}

func TestEBSFailsOverUnaskedOnlyWhileTheZoneIsLost(t *testing.T) {
	simulate(t, func(t *testing.T, w world) {
		id := w.multiAZ()
		w.Update(func(s *ec2sim.Settings) { s.Quirks.FailsOverUnaskedAfter = time.Minute })
		w.CutOff(zoneA)()
		time.Sleep(time.Hour)
		equal(t, len(w.Failovers()), 0)
		w.CutOff(zoneA)
		time.Sleep(time.Minute + step)
		equal(t, w.zones(id), []string{zoneB, zoneA})
		equal(t, w.Failovers(id)[0].Unasked, true)
	})
}
