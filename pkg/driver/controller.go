package driver

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

// Cloud is EBS, as pkg/cloud provides it. To add behaviour around a call, embed a Cloud and override that method.
type Cloud interface {
	volumes
	attachments
	snapshots
}

type volumes interface {
	Create(context.Context, volume.Spec) (volume.Volume, error)
	Delete(context.Context, volume.ID) error
	Get(context.Context, volume.ID) (volume.Volume, error)
	ListVolumes(context.Context, volume.Page) ([]volume.Volume, string, error)
	Modify(ctx context.Context, id volume.ID, change volume.Change, pending func(context.Context) (volume.Change, error)) error
	Retag(context.Context, []volume.ID, volume.Retagging) error
}

type attachments interface {
	Attach(context.Context, volume.AttachRequest) (volume.Volume, error)
	Detach(context.Context, volume.ID, volume.InstanceID) error
	DetachAll(context.Context, volume.ID) error
	Instances(context.Context, []volume.InstanceID) (map[volume.InstanceID]volume.Instance, error)
}

type snapshots interface {
	CreateSnapshot(context.Context, volume.SnapshotSpec) (volume.Snapshot, error)
	DeleteSnapshot(context.Context, volume.SnapshotID) error
	GetSnapshot(context.Context, volume.SnapshotID) (volume.Snapshot, error)
	ListSnapshots(context.Context, volume.ID, volume.Page) ([]volume.Snapshot, string, error)
}

// ControllerConfig is what the Controller service needs. Only Cloud is required.
type ControllerConfig struct {
	Cloud   Cloud
	Tagging volume.Tagging
	// NodeLocalVolumes allows handles that start with volume.LocalPrefix.
	NodeLocalVolumes bool
	Notifier         volume.Notifier
	// OmitPublishedNodes leaves out the capability LIST_VOLUMES_PUBLISHED_NODES. With that capability,
	// external-attacher attaches a volume again as soon as one listing shows it detached.
	OmitPublishedNodes bool
	// Wish returns everything that a volume's claim asks for.
	//
	// Deprecated: Wrap Cloud with WithDesiredState.
	Wish func(context.Context, volume.ID) (volume.Wish, error) //nolint:staticcheck // the field keeps its type
	// RecordedSnapshot returns the snapshot that a VolumeSnapshotContent names, or "" if it has none yet.
	//
	// Deprecated: Wrap Cloud with WithRecordedSnapshots.
	RecordedSnapshot func(ctx context.Context, content string) (volume.SnapshotID, error)
	// TagNew returns the tags of a claim's new volume, given those that it gets in any case.
	//
	// Deprecated: Wrap Cloud, and change the Tags of the volume.Spec that Create is given.
	TagNew func(context.Context, volume.Claim, map[string]string) map[string]string
	// Guard says why this controller must not change anything now, or nil.
	Guard func() error
	// Health answers the health RPCs. Without it they are not offered.
	Health ControllerHealth
}

type controller struct {
	csi.UnimplementedControllerServer
	ControllerConfig
}

// NewController returns the Controller service.
func NewController(config ControllerConfig) csi.ControllerServer {
	if config.Wish != nil {
		config.Cloud = WithDesiredState(config.Cloud, config.Tagging, config.Wish)
	}
	if config.RecordedSnapshot != nil {
		config.Cloud = WithRecordedSnapshots(config.Cloud, config.RecordedSnapshot)
	}
	if config.TagNew != nil {
		config.Cloud = taggingCloud{config.Cloud, config.TagNew}
	}
	return &controller{ControllerConfig: config}
}

func (c *controller) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	reply := &csi.ControllerGetCapabilitiesResponse{}
	for _, rpc := range append([]csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES,
		csi.ControllerServiceCapability_RPC_GET_VOLUME,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_MODIFY_VOLUME,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_GET_SNAPSHOT,
		// Not SINGLE_NODE_MULTI_WRITER: the attacher would then send modes that aws-ebs-csi-driver's plugins refuse.
	}, c.healthCapabilities()...) {
		if c.OmitPublishedNodes && rpc == csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES {
			continue
		}
		reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: rpc}},
		})
	}
	return reply, nil
}

// mutate runs a request that changes something. Its warnings, and an error that has a reason, become Events on the subject.
func (c *controller) mutate(ctx context.Context, subject volume.Subject, work func(context.Context) error) error {
	if c.Guard != nil {
		if err := c.Guard(); err != nil {
			return volume.Unavailable.Errorf("%w", err)
		}
	}
	if c.Notifier == nil {
		return work(ctx)
	}
	notify := func(n volume.Notice) { c.Notifier.Notify(subject, n) }
	err := work(volume.WithListener(ctx, notify))
	if volume.ReasonOf(err) != "" && ctx.Err() == nil {
		notify(volume.NoticeOf(err))
	}
	return err
}

// answer returns the reply, or the error as a gRPC status.
func answer[Reply any](reply *Reply, err error) (*Reply, error) {
	if err != nil {
		return nil, toStatus(err)
	}
	return reply, nil
}

// existingID parses the id of a resource that must exist. A malformed id is NotFound.
func existingID[ID interface {
	~string
	Valid() bool
}](field, handle string) (ID, error) {
	id := keys.CleanID[ID](handle)
	switch {
	case id == "":
		return "", missing(field)
	case isLocal(handle):
		return "", volume.Invalid.Errorf("%s %.80q is a node-local volume, which can only be mounted", field, handle)
	case !id.Valid():
		return "", volume.NotFound.Errorf("%s %.80q is not an id that EC2 gives out", field, handle)
	}
	return id, nil
}

// ignoreNotFound makes a delete or a detach succeed when the resource does not exist.
func ignoreNotFound(err error) error {
	if volume.KindOf(err) == volume.NotFound {
		return nil
	}
	return err
}

// maxListEntries bounds the memory and the size of one reply to a list call. The rest is behind its next_token.
const maxListEntries = 5000

func parsePage(token string, maxEntries int32) (volume.Page, error) {
	if maxEntries < 0 {
		return volume.Page{}, volume.Invalid.Errorf("max_entries must not be negative")
	}
	return volume.Page{Token: token, Max: min(cmp.Or(int(maxEntries), maxListEntries), maxListEntries)}, nil
}
