package volume

import (
	"cmp"
	"context"
	"maps"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/keys"
)

// CheckStorageClass says why no claim could be provisioned with these parameters, or else returns the warnings that one would get.
func CheckStorageClass(parameters map[string]string, tagging Tagging) ([]Notice, error) {
	class, err := ParseClass(withoutSidecarKeys(parameters), nil)
	if err != nil {
		return nil, err
	}
	fs, err := ParseFilesystem(filesystemOf(parameters))
	if err != nil {
		return nil, err
	}
	// The largest volume allows the most IOPS and throughput.
	l, _ := limitsOf(class.Type, Placement{})
	capacity := Capacity{Required: int64(l.maxGiB) * GiB}
	if class.iopsPerGiB != 0 && l.maxIOPS != 0 {
		capacity.Required = int64(min(l.maxGiB, max(l.minGiB, l.maxIOPS/class.iopsPerGiB))) * GiB
	}
	return forAnyClaim(func(ctx context.Context, o owner) error {
		class.owner = o
		_, err := Request{Name: o.PVName, Class: class, Capacity: capacity}.Spec(ctx, tagging)
		return cmp.Or(class.Attributes.Check(fs), class.Attributes.CheckValues(ctx, fs), err)
	})
}

// CheckAttributesClass is CheckStorageClass for a VolumeAttributesClass.
func CheckAttributesClass(parameters map[string]string, tagging Tagging) ([]Notice, error) {
	m, err := ParseMutation(parameters)
	if err != nil {
		return nil, err
	}
	// The volume that suits the class best.
	best := Volume{Settings: Settings{Type: cmp.Or(m.Type, gp3)}}
	if m.Type == "" && m.throughput == 0 && m.iops != 0 {
		best.Type = io2
	}
	l, _ := limitsOf(best.Type, Placement{})
	if best.SizeGiB, best.IOPS = l.maxGiB, l.maxIOPS; m.iopsPerGiB != 0 && l.maxIOPS != 0 {
		best.SizeGiB = min(l.maxGiB, max(l.minGiB, l.maxIOPS/m.iopsPerGiB))
	}
	return forAnyClaim(func(ctx context.Context, o owner) error {
		m.owner = o
		m.Warn(ctx)
		_, settings := m.Change().Target(ctx, best)
		_, tags := m.Retagging(ctx, tagging)
		return cmp.Or(settings, tags)
	})
}

// CheckSnapshotClass is CheckStorageClass for a VolumeSnapshotClass or a VolumeGroupSnapshotClass.
func CheckSnapshotClass(parameters map[string]string, tagging Tagging, now time.Time) ([]Notice, error) {
	return forAnyClaim(func(ctx context.Context, o owner) error {
		sent := withoutSidecarKeys(parameters)
		sent[keys.ParameterSnapshotName], sent[keys.ParameterSnapshotNamespace], sent[keys.ParameterSnapshotContent] = o.PVCName, o.PVCNamespace, o.PVName
		s, err := ParseSnapshot(ctx, o.PVName, "", sent, tagging)
		return cmp.Or(s.Lock.CheckAt(now), err)
	})
}

// withoutSidecarKeys drops what the sidecars keep for themselves, such as the names of Secrets.
func withoutSidecarKeys(parameters map[string]string) map[string]string {
	sent := map[string]string{}
	maps.Copy(sent, parameters)
	maps.DeleteFunc(sent, func(key, _ string) bool { return strings.HasPrefix(key, keys.SidecarPrefix) })
	return sent
}

// filesystemOf reads the fsType as the provisioner does, which also takes the old key in any letter case.
func filesystemOf(parameters map[string]string) string {
	for key, value := range parameters {
		if strings.EqualFold(key, "fstype") {
			return cmp.Or(parameters[keys.ParameterFilesystem], value)
		}
	}
	return parameters[keys.ParameterFilesystem]
}

// sampleNamesKey marks a context whose claim is made up, so that a template which does not fit its names is no error.
type sampleNamesKey struct{}

// forAnyClaim tries a request with the shortest names and with long ones, since a tag's template may work for some names only.
// It returns the outcome with the fewest complaints.
func forAnyClaim(request func(context.Context, owner) error) (notices []Notice, err error) {
	const pv = "pvc-00000000-0000-0000-0000-000000000000"
	long := strings.Repeat("a-", 31) + "a"
	for i, o := range []owner{{"a", "a", pv}, {long, long, pv}} {
		var sent []Notice
		refusal := request(WithListener(context.WithValue(context.Background(), sampleNamesKey{}, true), func(n Notice) { sent = append(sent, n) }), o)
		if i == 0 || (refusal == nil && (err != nil || len(sent) < len(notices))) {
			notices, err = sent, refusal
		}
	}
	return notices, err
}
