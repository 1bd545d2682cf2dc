package kubeapi

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/kube/hold"
)

// HoldOf returns the hold that a driver's controller gives a volume. An error says that the hold is unreadable, so the volume is kept.
// classKnown is false if the user may not read the class. Without the class or a controller's flag, only what the controller
// has written on a held PersistentVolume is known.
func HoldOf(pv *corev1.PersistentVolume, class *storagev1.StorageClass, classKnown bool, controllers []DriverPod) (hold.Hold, error) {
	i := slices.IndexFunc(controllers, DriverPod.IsCleat)
	if i < 0 && len(controllers) > 0 {
		return hold.Hold{}, nil // aws-ebs-csi-driver holds nothing
	}
	if i >= 0 && classKnown {
		if flag, err := hold.ParseDuration(cmp.Or(controllers[i].Flag(hold.Flag), "0")); err == nil {
			return hold.Of(pv, class, flag)
		}
	}
	switch text := pv.Annotations[hold.UntilAnnotation]; {
	case text == "" || !hold.Reclaimable(pv):
		return hold.Hold{}, nil
	case text == hold.UnknownEnd:
		return hold.Hold{}, errors.New("the controller cannot read the hold, and says why in an Event on the PersistentVolume")
	default:
		until, err := time.Parse(time.RFC3339, text)
		if err != nil {
			return hold.Hold{}, fmt.Errorf("reading the annotation %s: %w", hold.UntilAnnotation, err)
		}
		return hold.Hold{Until: until}, nil
	}
}
