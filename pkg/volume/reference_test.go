package volume

import (
	"testing"

	"github.com/cleat/cleat/internal/testutil/reference"
)

func TestReferenceListsEveryParameter(t *testing.T) {
	keysOf := func(fields []field, prefixes ...string) reference.Names {
		const row = "meaning"
		names := reference.Names{}
		for _, f := range fields {
			names[f.key] = row
		}
		for _, prefix := range prefixes {
			names[prefix+"*"] = row
		}
		return names
	}
	reference.Check(t, keysOf(new(Class).fields(), keyTagSpecification), "StorageClass")
	reference.Check(t, keysOf(new(Mutation).fields(), keyTagSpecification, keyTagDeletion), "VolumeAttributesClass")
	reference.Check(t, keysOf(new(SnapshotSpec).fields(new(snapshotOwner)), keyTagSpecification), "VolumeSnapshotClass")
}
