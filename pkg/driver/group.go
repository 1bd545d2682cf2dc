package driver

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/pkg/volume"
)

// GroupCloud takes group snapshots, as pkg/cloud does. A group's id is its name.
type GroupCloud interface {
	CreateGroup(context.Context, volume.GroupSpec) ([]volume.Snapshot, error)
	GetGroup(ctx context.Context, name string, members []volume.SnapshotID) ([]volume.Snapshot, error)
	DeleteGroup(ctx context.Context, name string, members []volume.SnapshotID) error
}

// GroupConfig is what the GroupController service needs. Only Cloud is required.
type GroupConfig struct {
	Cloud   GroupCloud
	Tagging volume.Tagging
	// Recorded returns the members that a VolumeGroupSnapshotContent names, if it has any yet.
	Recorded func(ctx context.Context, content string) ([]volume.SnapshotID, error)
	// Notifier and Guard are as in ControllerConfig.
	Notifier volume.Notifier
	Guard    func() error
}

type groupController struct {
	csi.UnimplementedGroupControllerServer
	GroupConfig
	mutate func(context.Context, volume.Subject, func(context.Context) error) error
}

// NewGroupController returns the GroupController service.
func NewGroupController(config GroupConfig) csi.GroupControllerServer {
	shared := &controller{ControllerConfig: ControllerConfig{Notifier: config.Notifier, Guard: config.Guard}}
	return &groupController{GroupConfig: config, mutate: shared.mutate}
}

func (*groupController) GroupControllerGetCapabilities(context.Context, *csi.GroupControllerGetCapabilitiesRequest) (*csi.GroupControllerGetCapabilitiesResponse, error) {
	rpc := &csi.GroupControllerServiceCapability_RPC{Type: csi.GroupControllerServiceCapability_RPC_CREATE_DELETE_GET_VOLUME_GROUP_SNAPSHOT}
	return &csi.GroupControllerGetCapabilitiesResponse{
		Capabilities: []*csi.GroupControllerServiceCapability{{Type: &csi.GroupControllerServiceCapability_Rpc{Rpc: rpc}}},
	}, nil
}

func (g *groupController) CreateVolumeGroupSnapshot(ctx context.Context, req *csi.CreateVolumeGroupSnapshotRequest) (*csi.CreateVolumeGroupSnapshotResponse, error) {
	if err := checkName(req.GetName()); err != nil {
		return nil, toStatus(err)
	}
	volumes, err := existingIDs[volume.ID]("source_volume_ids", req.GetSourceVolumeIds())
	if err != nil {
		return nil, toStatus(err)
	} else if len(volumes) == 0 {
		return nil, toStatus(missing("source_volume_ids"))
	}
	reply := &csi.CreateVolumeGroupSnapshotResponse{}
	return answer(reply, g.mutate(ctx, volume.Subject{Volume: volumes[0]}, func(ctx context.Context) error {
		spec, err := volume.ParseGroup(ctx, req.GetName(), volumes, req.GetParameters(), g.Tagging)
		if err != nil {
			return err
		}
		members, err := g.create(ctx, spec)
		reply.GroupSnapshot = toCSIGroup(req.GetName(), members)
		return err
	}))
}

func (g *groupController) create(ctx context.Context, spec volume.GroupSpec) (members []volume.Snapshot, err error) {
	content := spec.Member.Content
	if g.Recorded == nil || content == "" {
		return g.Cloud.CreateGroup(ctx, spec)
	}
	if spec.Recorded, err = g.Recorded(ctx, content); err != nil {
		return nil, volume.Unavailable.Errorf("reading the VolumeGroupSnapshotContent %q, to take no second group for it: %w", content, err)
	}
	members, err = g.Cloud.CreateGroup(ctx, spec)
	if err != nil && len(spec.Recorded) == 0 && len(members) > 0 {
		// The sidecar records members only from a success, and deletes only what it has recorded.
		// Its next call gets the error, which can then be final.
		members, err = slices.Clone(members), nil
		members[0].State = volume.SnapshotPending
	}
	return members, err
}

func (g *groupController) GetVolumeGroupSnapshot(ctx context.Context, req *csi.GetVolumeGroupSnapshotRequest) (*csi.GetVolumeGroupSnapshotResponse, error) {
	ids, err := parseGroupID(req.GetGroupSnapshotId(), req.GetSnapshotIds())
	if err != nil {
		return nil, toStatus(err)
	}
	members, err := g.Cloud.GetGroup(ctx, req.GetGroupSnapshotId(), ids)
	return answer(&csi.GetVolumeGroupSnapshotResponse{GroupSnapshot: toCSIGroup(req.GetGroupSnapshotId(), members)}, err)
}

func (g *groupController) DeleteVolumeGroupSnapshot(ctx context.Context, req *csi.DeleteVolumeGroupSnapshotRequest) (*csi.DeleteVolumeGroupSnapshotResponse, error) {
	ids, err := parseGroupID(req.GetGroupSnapshotId(), req.GetSnapshotIds())
	if err == nil {
		err = g.mutate(ctx, volume.Subject{}, func(ctx context.Context) error { return g.Cloud.DeleteGroup(ctx, req.GetGroupSnapshotId(), ids) })
	}
	return answer(&csi.DeleteVolumeGroupSnapshotResponse{}, err)
}

func parseGroupID(id string, members []string) ([]volume.SnapshotID, error) {
	if id == "" {
		return nil, missing("group_snapshot_id")
	}
	if err := volume.CheckName(id); err != nil {
		return nil, err
	}
	ids, err := existingIDs[volume.SnapshotID]("snapshot_ids", members)
	if err != nil {
		return nil, volume.Invalid.Errorf("%w", err) // NotFound would say that the group is gone
	}
	return ids, nil
}

// existingIDs is existingID for a set.
func existingIDs[ID interface {
	~string
	Valid() bool
}](field string, handles []string) (ids []ID, _ error) {
	if len(handles) > volume.MaxGroupSize {
		return nil, volume.Invalid.Errorf("%s has %d entries, and a group has at most %d: take one group for each pod", field, len(handles), volume.MaxGroupSize)
	}
	for _, handle := range handles {
		id, err := existingID[ID](field, handle)
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// toCSIGroup alone gives members the group's id. Listed singly they have none, which says that each can be deleted by itself.
func toCSIGroup(name string, members []volume.Snapshot) *csi.VolumeGroupSnapshot {
	group := &csi.VolumeGroupSnapshot{GroupSnapshotId: name, ReadyToUse: true}
	for _, s := range members {
		member := toCSISnapshot(s)
		member.GroupSnapshotId = name
		group.Snapshots, group.ReadyToUse = append(group.Snapshots, member), group.GetReadyToUse() && member.GetReadyToUse()
		if group.GetCreationTime() == nil || s.Started.Before(group.GetCreationTime().AsTime()) {
			group.CreationTime = member.GetCreationTime()
		}
	}
	return group
}
