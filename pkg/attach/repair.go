package attach

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/pkg/volume"
)

// resolve reports the confirmed differences, and repairs those that it may.
func (d *drift) resolve(ctx context.Context, confirmed map[difference]volume.Volume) error {
	instances, err := d.instances(ctx, confirmed)
	if err != nil {
		return err
	}
	count := map[driftKind]float64{detached: 0, stray: 0, standby: 0}
	for diff, actual := range confirmed {
		c, err := d.involved(ctx, diff)
		switch {
		case err != nil || c.mode == automation.Off:
		case diff.kind == stray:
			count[stray]++
			d.reportStray(diff, c, actual)
		default:
			count[diff.kind]++
			err = d.repair(ctx, diff, c, actual, instances[diff.instance])
		}
		if kube.IgnoreNotFound(err) != nil && !apierrors.IsConflict(err) {
			d.Log.Warn("drift is left for the next check", "volume", diff.volume, "instance", diff.instance, "error", err)
		}
	}
	for kind, n := range count {
		d.found.WithLabelValues(string(kind)).Set(n)
	}
	return nil
}

func (d *drift) reportStray(diff difference, c involved, v volume.Volume) {
	effect := "no pod on another node can use it while it is attached"
	if a, _ := v.AttachmentTo(diff.instance); v.OnStandby(a) {
		effect = fmt.Sprintf("it is in the standby zone %s, so detach it before the volume moves back there", a.Zone)
	}
	d.warn(c, "StrayAttachment", "EC2 shows %s attached to %s, and no VolumeAttachment says so. Cleat leaves it there; %s", diff.volume, diff.instance, effect)
}

func (d *drift) instances(ctx context.Context, confirmed map[difference]volume.Volume) (map[volume.InstanceID]volume.Instance, error) {
	var ids []volume.InstanceID
	for diff := range confirmed {
		if diff.kind != stray {
			ids = append(ids, diff.instance)
		}
	}
	if len(ids) == 0 {
		return nil, nil
	}
	slices.Sort(ids)
	return d.Cloud.Instances(ctx, slices.Compact(ids))
}

// involved holds the objects that a difference is about, as the API server has them now.
type involved struct {
	attachment *storagev1.VolumeAttachment // nil for a stray
	objects    []kube.Object
	deleting   bool
	mode       automation.Mode // off if the difference no longer holds
}

func (d *drift) involved(ctx context.Context, diff difference) (c involved, err error) {
	client := d.Inventory.Client
	if diff.kind != stray {
		if c.attachment, err = kube.Get(ctx, client.Attachments, diff.attachment.Name); err != nil || d.Inventory.AttachmentOf(c.attachment).Meta != diff.attachment {
			return involved{}, err
		}
		c.objects = append(c.objects, c.attachment)
	}
	for v := range d.Inventory.VolumesWithID(diff.volume) {
		pv, err := kube.Get(ctx, client.Volumes, v.Name)
		if err != nil {
			return involved{}, err
		}
		c.objects = append(c.objects, pv)
		c.deleting = c.deleting || pv.DeletionTimestamp != nil
		switch claim, err := client.ClaimOf(ctx, pv); {
		case err == nil:
			c.objects = append(c.objects, claim)
		case !errors.Is(err, kube.ErrNoClaim):
			return involved{}, err
		}
	}
	c.mode = d.limiter.Mode
	for _, object := range c.objects {
		c.mode = min(c.mode, d.limiter.ModeFor(object))
	}
	return c, nil
}

// whyNotRepair says why the volume must not be published again, or returns "".
func whyNotRepair(v volume.Volume, instance volume.Instance, c involved) string {
	// A lost zone may never finish a detach. That is no obstacle in the other zone.
	others := slices.DeleteFunc(slices.Clone(v.Attachments), func(a volume.Attachment) bool {
		return a.Instance == instance.ID || a.State == volume.Detaching && v.OnStandby(a) && instance.Zone == v.Zone
	})
	switch {
	case v.ID == "":
		return "EC2 does not list the volume"
	case v.State != volume.Available && v.State != volume.InUse:
		return fmt.Sprintf("the volume is in the state %s", v.State)
	case len(others) > 0 && (!v.MultiAttach || inStandbyZone(v, instance)):
		return fmt.Sprintf("the volume is attached to %s", others[0].Instance)
	case instance.ID == "":
		return "EC2 does not list the instance"
	case instance.State != volume.InstanceRunning:
		return fmt.Sprintf("the instance is %s", instance.State)
	case c.deleting:
		return "its PersistentVolume is being deleted"
	case c.mode != automation.Act:
		return "drift-repair is report"
	}
	return ""
}

func inStandbyZone(v volume.Volume, instance volume.Instance) bool {
	return v.MultiAZ() && instance.Zone == v.Standby.Zone
}

// whyNotFailBack says why a volume must not return to the node's zone, or returns "". It may have left because the zone
// is lost, and EC2 goes on calling the instances there running.
func (d *drift) whyNotFailBack(ctx context.Context, name string) (string, error) {
	node, err := kube.Find(ctx, d.Inventory.Client.Nodes, name)
	switch {
	case err != nil:
		return "", fmt.Errorf("reading the node %s: %w", name, err)
	case node == nil:
		return fmt.Sprintf("the node %s is deleted", name), nil
	case len(d.Inventory.NodeOf(node).OutOfService) > 0:
		return fmt.Sprintf("the node %s is out of service", name), nil
	case !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	}):
		return fmt.Sprintf("the node %s is not ready", name), nil
	}
	return "", nil
}

// repair only corrects the status. The usual attach follows from that, also after a restart.
// If the reads were stale after all, that attach finds the volume in place and changes nothing.
func (d *drift) repair(ctx context.Context, diff difference, c involved, v volume.Volume, instance volume.Instance) (err error) {
	obstacle := whyNotRepair(v, instance, c)
	if obstacle == "" && (diff.kind == standby || inStandbyZone(v, instance)) {
		if obstacle, err = d.whyNotFailBack(ctx, c.attachment.Spec.NodeName); err != nil {
			return err
		}
	}
	if obstacle == "" && d.limiter.Take() > 0 {
		obstacle = "--drift-repair-per-minute allows no more repairs just now"
	}
	failedOver := fmt.Sprintf("%s has failed over to %s while attached to %s in %s, where I/O may not work", diff.volume, v.Zone, diff.instance, v.Standby.Zone)
	switch {
	case obstacle == "":
	case diff.kind == standby:
		d.warn(c, "AttachedOnStandby", "%s. Cleat does not fail it back, because %s", failedOver, obstacle)
		return nil
	default:
		d.warn(c, string(volume.AttachmentLost), "EC2 no longer shows %s attached to %s. Cleat does not attach it again, because %s", diff.volume, diff.instance, obstacle)
		return nil
	}
	if _, err := kube.Patch(ctx, d.Inventory.Client.Attachments, c.attachment, func(va *storagev1.VolumeAttachment) {
		va.Status.Attached, va.Status.AttachmentMetadata = false, nil
	}, "status"); err != nil {
		return err
	}
	if diff.kind == standby {
		d.warn(c, "FailingBack", "%s, and Cleat is failing it back. If the pod met I/O errors, it must be restarted", failedOver)
		return nil
	}
	d.warn(c, "Reattaching", "EC2 no longer shows %s attached to %s, and Cleat is attaching it again. "+
		"If it was detached, a pod that had it mounted must be restarted", diff.volume, diff.instance)
	return nil
}

func (d *drift) warn(c involved, reason, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	d.Log.Warn("drift", "reason", reason, "message", message)
	for _, object := range c.objects {
		d.Events.Event(object, corev1.EventTypeWarning, reason, message)
	}
}
