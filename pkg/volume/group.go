package volume

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"github.com/cleat/cleat/internal/keys"
)

// MaxGroupSize is the most volumes that a group may have. No instance takes more.
const MaxGroupSize = 128

// GroupSpec is a request for snapshots of several volumes that are crash-consistent with each other.
type GroupSpec struct {
	// Member is what each snapshot is asked to be. Its Name is the group's, and its Volume is empty.
	Member SnapshotSpec
	// Volumes are sorted.
	Volumes []ID
	// Recorded are the snapshots that an earlier reply gave the caller, if known. When it is set, no others are taken or returned.
	Recorded []SnapshotID
}

// ParseGroup reads the parameters of a VolumeGroupSnapshotClass, which are those of a VolumeSnapshotClass.
// In tag templates, the names of the snapshot and its content are those of the group.
func ParseGroup(ctx context.Context, name string, volumes []ID, parameters map[string]string, tagging Tagging) (g GroupSpec, err error) {
	g.Volumes = slices.Compact(slices.Sorted(slices.Values(volumes)))
	parameters = maps.Clone(parameters)
	for ofGroup, ofSnapshot := range map[string]string{
		keys.ParameterGroupName: keys.ParameterSnapshotName, keys.ParameterGroupNamespace: keys.ParameterSnapshotNamespace,
		keys.ParameterGroupContent: keys.ParameterSnapshotContent,
	} {
		if value, ok := parameters[ofGroup]; ok {
			parameters[ofSnapshot] = value
			delete(parameters, ofGroup)
		}
	}
	if g.Member, err = ParseSnapshot(ctx, name, "", parameters, tagging); err != nil {
		return g, err
	}
	g.Member.Content = parameters[keys.ParameterSnapshotContent]
	g.Member.Tags[keys.TagGroupVolumes] = GroupDigest(g.Volumes)
	return g, nil
}

// GroupDigest stands for a set of volumes in a tag, which is too short to list them.
func GroupDigest(volumes []ID) string {
	sum := sha256.New()
	for _, id := range slices.Sorted(slices.Values(volumes)) {
		sum.Write([]byte(id + "\n"))
	}
	return fmt.Sprintf("%d-%.8x", len(volumes), sum.Sum(nil))
}
