package explain

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/pkg/volume"
)

func (rd *reader) readEC2(ctx context.Context, all []*volumeState, snapshots []*snapshotState) (note string, err error) {
	all = slices.DeleteFunc(slices.Clone(all), func(vs *volumeState) bool { return !vs.id.Valid() })
	snapshots = slices.DeleteFunc(slices.Clone(snapshots), func(s *snapshotState) bool { return !s.id.Valid() })
	if len(all)+len(snapshots) == 0 {
		return "", nil
	}
	var statusNote string
	note, err = rd.AWS.ReadOptional(ctx, rd.Cluster, len(all), func(ctx context.Context, a *account.Account, sameAccount bool) (err error) {
		for _, s := range snapshots {
			if err := s.readEC2(ctx, a, sameAccount); err != nil {
				return err
			}
		}
		if err := readVolumes(ctx, a, all, sameAccount); err != nil {
			return err
		}
		for _, vs := range all {
			if err := vs.readInstances(ctx, a); err != nil {
				return err
			}
		}
		statusNote, err = readProgress(ctx, a, all)
		return err
	})
	return cmp.Or(note, statusNote), err
}

func readVolumes(ctx context.Context, a *account.Account, all []*volumeState, sameAccount bool) error {
	byID := map[volume.ID]*volumeState{}
	for _, vs := range all {
		byID[vs.id], vs.region = vs, a.Region
	}
	ids := slices.Sorted(maps.Keys(byID))
	found, err := a.Volumes(ctx, ids)
	if err == nil {
		err = a.ConfirmVolumes(ctx, found, ids, func(v volume.Volume) bool { return byID[v.ID].agreesWith(v) })
	}
	if err != nil {
		return err
	}
	for _, vs := range all {
		switch v, ok := found[vs.id]; {
		case ok:
			vs.ebs = &v
		case !sameAccount:
		case account.TooRecent(vs.referencedSince(), vs.now):
			vs.noteUnconfirmed(string(vs.id))
		default:
			vs.ebsMissing = true
		}
	}
	return nil
}

// readProgress reads the modifications and the status checks of the volumes that EC2 has.
func readProgress(ctx context.Context, a *account.Account, all []*volumeState) (note string, err error) {
	var group errgroup.Group
	var ids []volume.ID
	for _, vs := range all {
		if vs.ebs != nil {
			ids = append(ids, vs.id)
			group.Go(func() (err error) { vs.modification, err = a.LastModification(ctx, vs.id); return err })
		}
	}
	statuses, note, err := a.OptionalStatuses(ctx, ids)
	for _, vs := range all {
		vs.status = statuses[vs.id]
	}
	return note, cmp.Or(group.Wait(), err)
}

// agreesWith reports whether EC2's volume has every attachment that Kubernetes reports, in its active zone.
func (vs *volumeState) agreesWith(v volume.Volume) bool {
	return !slices.ContainsFunc(vs.attachments, func(va *storagev1.VolumeAttachment) bool {
		instance := vs.nodes[va.Spec.NodeName].instance
		a, attached := v.AttachmentTo(instance)
		return va.Status.Attached && instance != "" && (!attached || v.OnStandby(a))
	})
}

// referencedSince is when the object that holds the volume's id was created: its PersistentVolume, or the pod of an inline volume.
func (vs *volumeState) referencedSince() time.Time {
	if vs.pv != nil {
		return vs.pv.CreationTimestamp.Time
	}
	return vs.pod.CreationTimestamp.Time
}

// noteUnconfirmed tells the user of something that EC2 does not show, but that is too recent to be called missing.
func (vs *volumeState) noteUnconfirmed(what string) {
	vs.notes = append(vs.notes, fmt.Sprintf("EC2 does not show %s yet. Its reads can lag by minutes, so run this again later.", what))
}

// readInstances reads the instances of the unreachable nodes that have the volume.
func (vs *volumeState) readInstances(ctx context.Context, a *account.Account) error {
	for _, va := range vs.attachments {
		if n := vs.nodes[va.Spec.NodeName]; n.unreachable() && n.instance.Valid() && n.ec2.State == "" {
			instance, err := a.ConfirmedInstance(ctx, n.instance)
			if err != nil {
				return err
			}
			n.ec2 = instance
		}
	}
	return nil
}
