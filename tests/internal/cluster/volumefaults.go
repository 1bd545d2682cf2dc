package cluster

import (
	"context"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
)

// volumeNamed finds a volume by its id, or by its claim as NAME, pvc/NAME or NAMESPACE/NAME.
func (s *testbed) volumeNamed(ctx context.Context, name string) (ec2sim.Volume, error) {
	name = strings.ToLower(strings.TrimSpace(name))
	if v := s.EC2.Volume(name); v.State != ec2sim.Deleted {
		return v, nil
	}
	namespace, claimName := metav1.NamespaceDefault, strings.TrimPrefix(name, "pvc/")
	if before, after, found := strings.Cut(claimName, "/"); found {
		namespace, claimName = before, after
	}
	claim, err := s.Client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, claimName, metav1.GetOptions{})
	if err != nil {
		return ec2sim.Volume{}, fmt.Errorf("%w: give a claim as NAME or NAMESPACE/NAME, or a volume's id", err)
	}
	if pv, err := s.Client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{}); err == nil && pv.Spec.CSI != nil {
		if v := s.EC2.Volume(pv.Spec.CSI.VolumeHandle); v.State != ec2sim.Deleted {
			return v, nil
		}
	}
	return ec2sim.Volume{}, fmt.Errorf("the claim %s has no volume in EC2", name)
}

func (s *testbed) setImpaired(ctx context.Context, name string, impaired bool) (id string, _ error) {
	v, err := s.volumeNamed(ctx, name)
	if err == nil {
		s.EC2.UpdateVolume(v.ID, func(v *ec2sim.Volume) { v.Impaired = impaired })
	}
	return v.ID, err
}

func (s *testbed) disableIO(ctx context.Context, name string) (string, error) {
	id, err := s.setImpaired(ctx, name, true)
	return fmt.Sprintf("EBS has disabled the I/O of %s. Undo: enable-io %s", id, name), err
}

func (s *testbed) enableIO(ctx context.Context, name string) (string, error) {
	id, err := s.setImpaired(ctx, name, false)
	return id + " takes I/O.", err
}

func (s *testbed) setReplication(ctx context.Context, name string, state ec2sim.State) (id string, _ error) {
	v, err := s.volumeNamed(ctx, name)
	switch {
	case err != nil:
		return "", err
	case v.StandbyZone == "":
		return "", fmt.Errorf("%s has no standby: use a class with configurationType: multi-az-1", v.ID)
	case s.restoreZones[v.StandbyZone] != nil:
		return "", fmt.Errorf("the standby of %s is out of sync until restore-zone %s", v.ID, v.StandbyZone)
	}
	s.EC2.UpdateVolume(v.ID, func(v *ec2sim.Volume) { v.Replication = state })
	return v.ID, nil
}

func (s *testbed) desyncStandby(ctx context.Context, name string) (string, error) {
	id, err := s.setReplication(ctx, name, ec2sim.OutOfSync)
	return fmt.Sprintf("The standby of %s is out of sync. Writes go on, and EC2 refuses a failover. Undo: sync-standby %s", id, name), err
}

func (s *testbed) syncStandby(ctx context.Context, name string) (string, error) {
	id, err := s.setReplication(ctx, name, ec2sim.InSync)
	return "The standby of " + id + " is in sync.", err
}
