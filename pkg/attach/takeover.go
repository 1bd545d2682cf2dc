package attach

import (
	"context"
	"sync"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/handover"
	"github.com/cleat/cleat/pkg/volume"
)

// takeover knows for which VolumeAttachments a former leader may have a request in flight.
// Only their calls wait for such a request to take effect.
type takeover struct {
	Config
	// allUntouchedAt is set if Run's caller knows that the former leader left nothing in flight.
	allUntouchedAt time.Time
	inherited      *leader.Inherited
	// untouched holds the UIDs that this leader has found free of a former leader's requests, whatever inherited says.
	untouched sync.Map
}

func newTakeover(ctx context.Context, config Config) *takeover {
	at, _ := handover.UntouchedAt(ctx)
	return &takeover{Config: config, allUntouchedAt: at, inherited: leader.NewInherited()}
}

// load lists the attaches and detaches that are in progress.
func (t *takeover) load(ctx context.Context) {
	if !t.allUntouchedAt.IsZero() {
		return
	}
	t.inherited.Load(ctx, leader.WorkSource{
		Kind: "VolumeAttachment",
		List: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return t.Inventory.Client.Attachments.List(ctx, options)
		},
		InProgress: func(object runtime.Object) (string, bool) {
			a := t.Inventory.AttachmentOf(object.(*storagev1.VolumeAttachment))
			return string(a.UID), a.HasFinalizer && (a.Deleting || !a.Attached)
		},
	}, t.Log)
}

func (t *takeover) markUntouched(uid types.UID) { t.untouched.Store(uid, struct{}{}) }

func (t *takeover) forget(uid types.UID) { t.untouched.Delete(uid) }

// untouchedAt returns the time for handover.WithUntouchedAt, for a call about the attachment's volume on the instance.
func (t *takeover) untouchedAt(ctx context.Context, a inventory.Attachment, instance volume.InstanceID) time.Time {
	if !t.allUntouchedAt.IsZero() {
		return t.allUntouchedAt
	}
	var unknown []string
	consider := func(uid types.UID) {
		if _, ok := t.untouched.Load(uid); !ok {
			unknown = append(unknown, string(uid))
		}
	}
	consider(a.UID)
	// An instance that has rejoined under another node name has a second VolumeAttachment for the volume.
	for other := range t.Inventory.AttachmentsOf(a.VolumeName) {
		if other.Instance == instance {
			consider(other.UID)
		}
	}
	if len(unknown) == 0 {
		return time.Now()
	}
	return t.inherited.UntouchedAt(ctx, unknown...)
}
