package driver

import (
	"context"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/pkg/volume"
)

// ControllerHealth knows what EC2 finds wrong with volumes.
type ControllerHealth interface {
	// Conditions fails with NotFound if the volume does not exist.
	Conditions(context.Context, volume.ID) ([]volume.Condition, error)
	// Unhealthy returns the volumes that have a condition.
	Unhealthy(context.Context) (map[volume.ID][]volume.Condition, error)
}

func (c *controller) healthCapabilities() []csi.ControllerServiceCapability_RPC_Type {
	if c.Health == nil {
		return nil
	}
	return []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH, csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH,
	}
}

func (c *controller) ControllerGetVolumeHealth(ctx context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	if c.Health == nil {
		return c.UnimplementedControllerServer.ControllerGetVolumeHealth(ctx, req)
	}
	var conditions []volume.Condition
	var err error
	// A node-local handle names another volume on each node, so only the nodes know.
	if !isLocal(req.GetVolumeId()) || !c.NodeLocalVolumes {
		var id volume.ID
		if id, err = existingID[volume.ID]("volume_id", req.GetVolumeId()); err == nil {
			conditions, err = c.Health.Conditions(ctx, id)
		}
	}
	return answer(&csi.ControllerGetVolumeHealthResponse{VolumeHealth: toCSIHealth(req.GetVolumeId(), conditions)}, err)
}

// ControllerListVolumeHealth lists by id. A token is the first id of its page, so it holds while volumes come and go.
func (c *controller) ControllerListVolumeHealth(ctx context.Context, req *csi.ControllerListVolumeHealthRequest) (*csi.ControllerListVolumeHealthResponse, error) {
	if c.Health == nil {
		return c.UnimplementedControllerServer.ControllerListVolumeHealth(ctx, req)
	}
	page, err := parsePage(req.GetStartingToken(), req.GetMaxEntries())
	if err != nil {
		return nil, toStatus(err)
	}
	if page.Token != "" && !volume.ID(page.Token).Valid() {
		return nil, toStatus(volume.BadToken.Errorf("starting_token is not one that this driver gave out: start again without it"))
	}
	unhealthy, err := c.Health.Unhealthy(ctx)
	ids, reply := slices.Sorted(maps.Keys(unhealthy)), &csi.ControllerListVolumeHealthResponse{}
	first, _ := slices.BinarySearch(ids, volume.ID(page.Token))
	if ids = ids[first:]; len(ids) > page.Max {
		ids, reply.NextToken = ids[:page.Max], string(ids[page.Max])
	}
	for _, id := range ids {
		reply.Entries = append(reply.Entries, toCSIHealth(string(id), unhealthy[id]))
	}
	return answer(reply, err)
}

var healthStatuses = map[volume.Impact]csi.VolumeHealthErrorType{
	volume.Degraded:     csi.VolumeHealthErrorType_DEGRADED,
	volume.Inaccessible: csi.VolumeHealthErrorType_INACCESSIBLE,
	volume.DataLost:     csi.VolumeHealthErrorType_DATA_LOSS,
}

func toCSIHealth(handle string, conditions []volume.Condition) *csi.VolumeHealth {
	health := &csi.VolumeHealth{VolumeId: handle}
	for _, c := range conditions {
		health.HealthStatuses = append(health.HealthStatuses, &csi.VolumeHealth_VolumeHealthEntry{
			Status: healthStatuses[c.Impact], Reason: string(c.Reason), Message: c.Message,
		})
	}
	return health
}
