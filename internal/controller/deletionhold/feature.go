// Package deletionhold keeps the volume of a deleted claim for a time, so that the deletion can be undone.
//
// DeleteVolume fails until the hold ends, and the provisioner keeps trying. The leader notes each hold on its
// PersistentVolume and removes the note at the end, which makes the provisioner try again at once.
package deletionhold

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/controller/leader"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/pkg/driver"
)

// Feature is the deletion hold. It always runs, since an annotation needs no flag.
type Feature[C any] struct{ length time.Duration }

// AddFlags implements feature.Feature.
func (f *Feature[C]) AddFlags(fs *pflag.FlagSet) {
	fs.Func(hold.Flag, "keep the volume of a deleted claim for this `duration`, such as 72h or 7d, unless an annotation says otherwise", func(text string) (err error) {
		f.length, err = hold.ParseDuration(text)
		return err
	})
}

// Validate implements feature.Feature.
func (*Feature[C]) Validate(*pflag.FlagSet) error { return nil }

// WithoutKubernetes implements feature.Essential.
func (f *Feature[C]) WithoutKubernetes() error {
	if f.length > 0 {
		return errors.New("--deletion-hold counts from the release of a PersistentVolume")
	}
	return nil
}

// Setup implements feature.Feature.
func (f *Feature[C]) Setup(env feature.Env, _ C) *feature.Spec {
	holds := holds{Env: env, flag: f.length}
	gate := newGate(holds)
	return &feature.Spec{
		Name:        hold.Flag,
		Caches:      []inventory.Informer{env.Inventory.Optional.StorageClasses},
		Permissions: []feature.Permission{{Verb: "patch", Resource: "persistentvolumes"}, {Verb: "get", Group: storagev1.GroupName, Resource: "storageclasses"}},
		KeepsKey:    hold.IsAnnotation,
		Loops:       []feature.Loop{{Lease: feature.EveryReplica, Run: gate.run}, {Lease: leader.ControllerLease, Run: newAnnotator(holds).run}},
		Decorate:    func(next driver.Cloud) driver.Cloud { return gatedCloud{next, gate} },
	}
}

// holds is what the gate and the annotator share.
type holds struct {
	feature.Env
	flag time.Duration
}

// cachedClass returns nil for a class that the cache does not have.
func (h holds) cachedClass(name string) *storagev1.StorageClass {
	class := h.Inventory.Optional.StorageClasses.Get("", name)
	if class == nil {
		return nil
	}
	return &storagev1.StorageClass{ObjectMeta: *class.Object(class.Meta)}
}

// verdict is whether a reclaimable volume is kept, and why.
type verdict struct {
	hold.Hold
	unreadable error
	// kept is set while the hold is active or unreadable.
	kept bool
}

func (h holds) verdictOn(pv *corev1.PersistentVolume, class *storagev1.StorageClass) (v verdict) {
	v.Hold, v.unreadable = hold.Of(pv, class, h.flag)
	v.kept = v.unreadable != nil || v.Active(time.Now())
	return v
}

// message does not change during a hold, so that the provisioner's Events count up as one.
func (v verdict) message(pv *corev1.PersistentVolume) string {
	claim := pv.Spec.ClaimRef
	undo := fmt.Sprintf("To bring the claim back: kubectl cleat undelete pvc/%s -n %s", claim.Name, claim.Namespace)
	if v.unreadable != nil {
		return fmt.Sprintf("the volume is kept until its hold can be read: %v. %s", v.unreadable, undo)
	}
	return fmt.Sprintf("the volume is kept until %s, as %s asks. %s. To delete it now: kubectl annotate --overwrite pv/%s %s=0",
		v.Until.Format(time.RFC3339), v.Source, undo, pv.Name, hold.Annotation)
}
