package hold

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

var releasedAt = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

type annotations = map[string]string

func released(a annotations) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pv", Annotations: a},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: "fast", PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete, ClaimRef: &corev1.ObjectReference{UID: "claim"},
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeReleased, LastPhaseTransitionTime: &metav1.Time{Time: releasedAt}},
	}
}

func class(uid types.UID, hold ...string) *storagev1.StorageClass {
	c := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "fast", UID: uid}}
	for _, text := range hold {
		c.Annotations = annotations{Annotation: text}
	}
	return c
}

func TestOf(t *testing.T) {
	const stored = "ebs.csi.aws.com/class-deletion-hold"
	for name, c := range map[string]struct {
		pv         annotations
		class      *storagev1.StorageClass
		flag, want time.Duration
		unreadable string
	}{
		"none":                         {class: class("a")},
		"none, and no class":           {},
		"flag":                         {class: class("a"), flag: time.Hour, want: time.Hour},
		"class over flag":              {class: class("a", "0"), flag: time.Hour},
		"volume over class":            {pv: annotations{Annotation: "1h"}, class: class("a", "nonsense"), want: time.Hour},
		"another letter case":          {pv: annotations{"ebs.csi.aws.com/Deletion-Hold": " 7D "}, want: 7 * day},
		"class edited":                 {pv: annotations{stored: "a/7d"}, class: class("a", "1h"), want: time.Hour},
		"class's hold removed":         {pv: annotations{stored: "a/7d"}, class: class("a")},
		"class deleted":                {pv: annotations{stored: "a/7d"}, flag: time.Hour, want: 7 * day},
		"class made again, bare":       {pv: annotations{stored: "a/7d"}, class: class("b"), want: 7 * day},
		"class made again, shorter":    {pv: annotations{stored: "a/7d"}, class: class("b", "1h"), want: 7 * day},
		"class made again, longer":     {pv: annotations{stored: "a/7d"}, class: class("b", "8d"), want: 8 * day},
		"class made again, now valid":  {pv: annotations{stored: "a/week"}, class: class("b", "7d"), want: 7 * day},
		"bad value of a deleted class": {pv: annotations{stored: "a/week"}, unreadable: "former StorageClass fast"},
		"bad value on the class":       {class: class("a", "week"), unreadable: `StorageClass fast is "week"`},
		"empty value":                  {pv: annotations{Annotation: ""}, unreadable: "PersistentVolume pv"},
		"two spellings":                {pv: annotations{Annotation: "0", "ebs.csi.aws.com/Deletion-Hold": "7d"}, unreadable: "all but one"},
	} {
		h, err := Of(released(c.pv), c.class, c.flag)
		if (err != nil) != (c.unreadable != "") || err != nil && !strings.Contains(err.Error(), c.unreadable) {
			t.Errorf("%s: got the error %v, want %q", name, err, c.unreadable)
		}
		if end := releasedAt.Add(c.want); h.Length != c.want || h.Active(end) || h.Active(end.Add(-1)) != (c.want > 0) {
			t.Errorf("%s: got %+v, want %v", name, h, c.want)
		}
	}
}

func TestAHoldRunsOnlyFromARelease(t *testing.T) {
	pv := released(nil)
	pv.Status.LastPhaseTransitionTime = nil
	if _, err := Of(pv, nil, time.Hour); err == nil {
		t.Error("a hold with no start is readable")
	}
	if _, err := Of(pv, nil, 0); err != nil {
		t.Errorf("without a hold: %v", err)
	}
	pv.Status.Phase = corev1.VolumeBound
	if h, err := Of(pv, nil, time.Hour); err != nil || h.Length != time.Hour || !h.Until.IsZero() {
		t.Errorf("bound: got %+v, %v", h, err)
	}
}

func TestParseDuration(t *testing.T) {
	const untidy = " 72H\n"
	for text, want := range map[string]time.Duration{"0": 0, "0d": 0, "90s": 90 * time.Second, "1.5h": 90 * time.Minute, untidy: 3 * day, "1d12h": 36 * time.Hour} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "7", "d", "-1h", "1d-1h", "1.5d", "1M", "1w", "7 days", "99999d", "2000000h", "true"} {
		if got, err := ParseDuration(text); err == nil {
			t.Errorf("%q is read as %v", text, got)
		}
	}
}
