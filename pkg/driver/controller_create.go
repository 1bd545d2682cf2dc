package driver

import (
	"cmp"
	"context"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/pkg/volume"
)

func (c *controller) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	r, err := parseCreate(req)
	if err != nil {
		return nil, toStatus(err)
	}
	reply := &csi.CreateVolumeResponse{}
	return answer(reply, c.mutate(ctx, volume.Subject{Claim: r.Class.Claim()}, func(ctx context.Context) error {
		if err := checkFormat(ctx, r, req.GetVolumeCapabilities()); err != nil {
			return err
		}
		spec, err := r.Spec(ctx, c.Tagging)
		if err != nil {
			return err
		}
		v, err := c.Cloud.Create(ctx, spec)
		if err != nil {
			return err
		}
		if err := c.trimClone(ctx, spec, v); err != nil {
			return err
		}
		v.Source = spec.Source
		reply.Volume = toCSIVolume(v)
		reply.Volume.VolumeContext = r.Class.Attributes.Context()
		return nil
	}))
}

// trimClone gives a clone the class's trimOnAttach. The volume exists by now, so a refusal must not fail its creation.
func (c *controller) trimClone(ctx context.Context, spec volume.Spec, v volume.Volume) error {
	if spec.Source.Volume == "" || spec.TrimOnAttach == "" || spec.TrimOnAttach == v.TrimOnAttach {
		return nil
	}
	err := c.Cloud.Modify(ctx, v.ID, spec.TrimChange(), noPendingChanges)
	switch {
	case err == nil:
	case !volume.KindOf(err).Final() || volume.KindOf(err) == volume.NotFound:
		return volume.Unavailable.Errorf("setting trimOnAttach on the clone %s: %w", v.ID, err)
	default:
		volume.Warn(ctx, volume.TrimNotSet, "the clone %s does not have trimOnAttach: %s; set it later with a VolumeAttributesClass (%v)", v.ID, spec.TrimOnAttach, err)
	}
	return nil
}

func parseCreate(req *csi.CreateVolumeRequest) (r volume.Request, err error) {
	r.Name, r.Capacity = req.GetName(), toCapacity(req.GetCapacityRange())
	if err := checkName(r.Name); err != nil {
		return r, err
	}
	if len(req.GetVolumeCapabilities()) == 0 {
		return r, missing("volume_capabilities")
	}
	if r.Class, err = volume.ParseClass(req.GetParameters(), req.GetMutableParameters()); err != nil {
		return r, err
	}
	for _, capability := range req.GetVolumeCapabilities() {
		a, err := parseAccess(capability)
		if err != nil {
			return r, err
		}
		r.MultiAttach = r.MultiAttach || a.multiNode
	}
	if r.Placements, err = parsePlacements(req.GetAccessibilityRequirements()); err != nil {
		return r, err
	}
	r.Source, err = parseSource(req.GetVolumeContentSource())
	return r, err
}

// checkFormat refuses now what the node would refuse once the volume exists.
func checkFormat(ctx context.Context, r volume.Request, capabilities []*csi.VolumeCapability) error {
	format := r.Class.Attributes.Format
	for _, capability := range capabilities {
		a, err := parseAccess(capability)
		if err := cmp.Or(err, format.Check(a.filesystem)); err != nil {
			return err
		}
		if err := format.CheckValues(ctx, a.filesystem); err != nil {
			if r.Source == (volume.Source{}) {
				return err
			}
			// A restore or a clone brings its filesystem, so a figure for mkfs must not stand in its way.
			volume.Warn(ctx, volume.SuspectParameter, "%v; this volume has its source's filesystem, but the class can make no blank one", err)
		}
	}
	return nil
}

func checkName(name string) error {
	if strings.TrimSpace(name) == "" {
		return missing("name")
	}
	return volume.CheckName(name)
}

func toCapacity(r *csi.CapacityRange) volume.Capacity {
	return volume.Capacity{Required: r.GetRequiredBytes(), Limit: r.GetLimitBytes()}
}

func parseSource(source *csi.VolumeContentSource) (s volume.Source, err error) {
	switch {
	case source == nil:
	case source.GetSnapshot() != nil:
		s.Snapshot, err = existingID[volume.SnapshotID]("volume_content_source.snapshot.snapshot_id", source.GetSnapshot().GetSnapshotId())
	case source.GetVolume() != nil:
		s.Volume, err = existingID[volume.ID]("volume_content_source.volume.volume_id", source.GetVolume().GetVolumeId())
	default:
		err = missing("volume_content_source.type")
	}
	return s, err
}

func toCSIVolume(v volume.Volume) *csi.Volume {
	converted := &csi.Volume{
		VolumeId:           string(v.ID),
		CapacityBytes:      int64(v.SizeGiB) * volume.GiB,
		AccessibleTopology: toTopologies(v),
	}
	switch {
	case v.Source.Snapshot != "":
		converted.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: string(v.Source.Snapshot)},
		}}
	case v.Source.Volume != "":
		converted.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: string(v.Source.Volume)},
		}}
	}
	return converted
}

func (c *controller) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	id, err := existingID[volume.ID]("volume_id", req.GetVolumeId())
	if err == nil {
		err = c.mutate(ctx, volume.Subject{Volume: id}, func(ctx context.Context) error { return c.Cloud.Delete(ctx, id) })
	}
	return answer(&csi.DeleteVolumeResponse{}, ignoreNotFound(err))
}
