package iam

import (
	"fmt"
	"slices"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// VerifyTag is on all that a run of `kubectl cleat verify` creates. Its value is the run's id.
const VerifyTag = "ebs.csi.aws.com/verify"

// verifyActions are those of the controller's actions that a run sends too.
var verifyActions = []string{
	"DescribeAvailabilityZones", "DescribeInstanceTypes", "DescribeInstances", "DescribeSnapshots", "DescribeVolumeStatus", "DescribeVolumes",
	"DescribeVolumesModifications", "AttachVolume", "CopyVolumes", "CreateSnapshot", "CreateSnapshots", "CreateTags", "CreateVolume",
	"DeleteSnapshot", "DeleteVolume", "DetachVolume", "FailoverVolumes", "LockSnapshot", "ModifyVolume",
}

// Verify describes the runs of `kubectl cleat verify`, in the user's words.
type Verify struct {
	Partition string
	// Instances are those that a run may attach its volumes to.
	Instances []string
}

// ForVerify returns the policy of whoever runs `kubectl cleat verify`. It reaches only what some run has created.
func ForVerify(actions []Action, v Verify) (_ Document, err error) {
	s := scope{tag: VerifyTag, features: []Feature{Snapshots, Tags}}
	if s.partition, err = parsePartition(v.Partition); err != nil {
		return Document{}, err
	}
	for _, typed := range v.Instances {
		id := keys.CleanID[volume.InstanceID](typed)
		if !id.Valid() {
			return Document{}, fmt.Errorf("%.40q is not the id of an instance, such as i-0123456789abcdef0", typed)
		}
		s.instances.Sid, s.instances.Resource = AttachToOwnInstances, append(s.instances.Resource, s.arns("instance/"+string(id))...)
	}
	used := slices.DeleteFunc(slices.Clone(actions), func(a Action) bool {
		return !slices.Contains(verifyActions, a.Name) || len(v.Instances) == 0 && slices.Contains(a.Statements, AttachToOwnInstances)
	})
	return s.document(append(used, Action{Name: "UnlockSnapshot", Statements: []Sid{ManageOwnSnapshots}})), nil
}
