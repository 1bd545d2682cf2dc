// Package hold says for how long the volume of a deleted claim is kept. The controller and the kubectl plugin both ask it.
package hold

import (
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
)

const (
	// Flag is the controller's flag, without its dashes.
	Flag = "deletion-hold"
	// Annotation sets the hold of a PersistentVolume, or of a StorageClass's volumes.
	Annotation = keys.DriverName + "/deletion-hold"
	// CopyAnnotation is the controller's copy, on a PersistentVolume, of its class's hold: CLASS-UID/VALUE. It outlasts the class.
	CopyAnnotation = keys.DriverName + "/class-deletion-hold"
	// UntilAnnotation shows, on a held PersistentVolume, when the hold ends, or UnknownEnd. The controller writes it, and no decision rests on it.
	UntilAnnotation = keys.DriverName + "/held-until"
	// UnknownEnd is the value of UntilAnnotation while the hold is unreadable.
	UnknownEnd = "unknown"
	// Reason is that of the Event about a held volume, and starts DeleteVolume's error.
	Reason = "DeletionHeld"
)

// Hold is how long a volume is kept once its claim is gone.
type Hold struct {
	// Length is zero if there is no hold.
	Length time.Duration
	// Source says where Length is set, such as "the StorageClass fast".
	Source string
	// Until is when the hold ends or ended. It is zero if there is no hold, or the PersistentVolume is not Reclaimable.
	Until time.Time
}

// Active reports whether the hold has begun and not ended.
func (h Hold) Active(now time.Time) bool { return now.Before(h.Until) }

// Reclaimable reports whether Kubernetes wants the volume deleted: it is Released, with the policy Delete,
// and nobody has offered it to a new claim.
func Reclaimable(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete &&
		pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID != ""
}

// ClassName returns the name of a PersistentVolume's StorageClass, or "".
func ClassName(pv *corev1.PersistentVolume) string {
	if name, ok := pv.Annotations[corev1.BetaStorageClassAnnotation]; ok {
		return name
	}
	return pv.Spec.StorageClassName
}

// Trim returns only what this package reads of a Reclaimable PersistentVolume, for a cache to keep.
func Trim(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	annotations := map[string]string{}
	for key, value := range pv.Annotations {
		if IsAnnotation(key) || key == CopyAnnotation || key == UntilAnnotation {
			annotations[key] = value
		}
	}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: pv.Name, Annotations: annotations},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: ClassName(pv), ClaimRef: pv.Spec.ClaimRef, PersistentVolumeReclaimPolicy: pv.Spec.PersistentVolumeReclaimPolicy,
		},
		Status: pv.Status,
	}
}

// Of returns a volume's hold: that of its own annotation, else its class's, else the flag's. class is nil if it does not exist.
// An error says that the hold is unreadable, and the volume is then kept until that is fixed.
func Of(pv *corev1.PersistentVolume, class *storagev1.StorageClass, flag time.Duration) (Hold, error) {
	h, err := lengthOf(pv, class, flag)
	switch {
	case err != nil:
		return Hold{}, err
	case h.Length == 0 || !Reclaimable(pv):
		return h, nil
	case pv.Status.LastPhaseTransitionTime.IsZero():
		return Hold{}, fmt.Errorf("the PersistentVolume %s has no status.lastPhaseTransitionTime to count its hold from; "+
			"set its annotation %s to 0 to let it go", pv.Name, Annotation)
	}
	h.Until = pv.Status.LastPhaseTransitionTime.Add(h.Length).UTC()
	return h, nil
}

func lengthOf(pv *corev1.PersistentVolume, class *storagev1.StorageClass, flag time.Duration) (Hold, error) {
	if text, set := Text(pv); set {
		return parse(text, "the PersistentVolume "+pv.Name)
	}
	present, classSets := Hold{Length: flag, Source: "--" + Flag}, false
	if class != nil {
		var text string
		var err error
		if text, classSets = Text(class); classSets {
			if present, err = parse(text, "the StorageClass "+class.Name); err != nil {
				return Hold{}, err
			}
		}
	}
	uid, text, copied := strings.Cut(pv.Annotations[CopyAnnotation], "/")
	if !copied || class != nil && string(class.UID) == uid || classSets && !Reclaimable(pv) {
		return present, nil
	}
	// The class was deleted, and perhaps made again. That never shortens a hold.
	former, err := parse(text, "the former StorageClass "+ClassName(pv))
	switch {
	case err != nil && classSets:
		return present, nil
	case err != nil:
		return Hold{}, fmt.Errorf("%w; set the annotation on the PersistentVolume or on a new class of that name", err)
	case former.Length > present.Length:
		return former, nil
	}
	return present, nil
}

// Copy returns what CopyAnnotation should be, given what it is. The empty string stands for no annotation.
// A class that replaces the one that was copied counts only if it sets a hold, and only until the claim is deleted.
func Copy(current string, class metav1.Object, reclaimable bool) string {
	text, set := Text(class)
	uid, _, _ := strings.Cut(current, "/")
	switch replaced := current != "" && uid != string(class.GetUID()); {
	case replaced && (!set || reclaimable):
		return current
	case !set:
		return ""
	}
	return string(class.GetUID()) + "/" + text
}

// IsAnnotation reports whether key is Annotation, in any letter case.
func IsAnnotation(key string) bool { return strings.EqualFold(key, Annotation) }

// Text returns the value of an object's Annotation. Spellings of the key that disagree give a text that does not parse.
func Text(object metav1.Object) (text string, set bool) {
	for key, value := range object.GetAnnotations() {
		switch {
		case !IsAnnotation(key):
		case set && value != text:
			return ambiguous, true
		default:
			text, set = value, true
		}
	}
	return text, set
}

const ambiguous = "(set twice)"

func parse(text, source string) (Hold, error) {
	length, err := ParseDuration(text)
	if text == ambiguous {
		err = errors.New("remove all but one spelling of the key")
	}
	if err != nil {
		return Hold{}, fmt.Errorf("the annotation %s of %s is %.40q: %w", Annotation, source, text, err)
	}
	return Hold{Length: length, Source: source}, nil
}
