// Package group tells the GroupController service what Kubernetes has recorded about a group snapshot.
package group

import (
	"context"
	"encoding/json"

	"k8s.io/client-go/rest"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

// Recorded returns a function that reads the members in the status of a VolumeGroupSnapshotContent.
// It has no cache, since the kind may not exist and is seldom needed.
func Recorded(api rest.Interface) func(ctx context.Context, content string) ([]volume.SnapshotID, error) {
	return func(ctx context.Context, content string) (members []volume.SnapshotID, _ error) {
		ctx, cancel := context.WithTimeout(ctx, kube.RequestTimeout)
		defer cancel()
		body, err := api.Get().AbsPath("/apis/groupsnapshot.storage.k8s.io/v1").Resource("volumegroupsnapshotcontents").Name(content).
			SetHeader("Accept", "application/json").Do(ctx).Raw()
		if err != nil {
			return nil, kube.IgnoreNotFound(err)
		}
		var object struct {
			Status struct {
				VolumeSnapshotInfoList []struct{ SnapshotHandle string }
			}
		}
		err = json.Unmarshal(body, &object)
		for _, member := range object.Status.VolumeSnapshotInfoList {
			members = append(members, kube.HandleID[volume.SnapshotID](member.SnapshotHandle))
		}
		return members, err
	}
}
