package attach

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// confirmAfter is the least time for which every read must show a difference, since reads are eventually consistent.
	// It is also how often such a difference is read again.
	confirmAfter = 15 * time.Second
	// readBatch bounds how many of EC2's descriptions are in memory at once.
	readBatch = 1000
)

// DefaultDriftRepair returns the default settings of drift repair.
func DefaultDriftRepair() automation.Settings {
	return automation.Settings{Name: "drift-repair", Mode: automation.Act, PerMinute: 10}
}

type driftKind string

const (
	detached driftKind = "detached" // a VolumeAttachment says attached, and EC2 does not
	stray    driftKind = "stray"    // EC2 has an attachment that no VolumeAttachment explains
	standby  driftKind = "standby"  // a Multi-AZ volume has failed over, away from its attachment
)

// difference is one disagreement between Kubernetes and EC2.
type difference struct {
	kind     driftKind
	volume   volume.ID
	instance volume.InstanceID
	// attachment is the exact version that disagrees. Any change to it makes this a new difference.
	attachment inventory.Meta
}

// firstSeen maps each difference to the time since which every read has shown it.
type firstSeen map[difference]time.Time

// drift compares the attachments with EC2 periodically.
type drift struct {
	Config
	limiter *automation.Limiter
	found   *prometheus.GaugeVec
}

func newDrift(config Config) *drift {
	d := &drift{Config: config, limiter: automation.NewLimiter(config.DriftRepair, config.Log, config.Metrics)}
	d.found = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "cleat_attachment_drift",
		Help: "Volumes that EC2 shows detached though a VolumeAttachment says otherwise (detached), attached without one (stray), or active in another zone than their node (standby).",
	}, []string{"kind"})
	config.Metrics.MustRegister(d.found)
	return d
}

// lagMeasurer is a Cloud that knows how far its reads may lag.
type lagMeasurer interface{ ReadLagAllowance() time.Duration }

// confirmationTime is how long a difference must last. It grows when the cloud has seen reads lag further.
func (d *drift) confirmationTime() time.Duration {
	if cloud, ok := d.Cloud.(lagMeasurer); ok {
		return max(confirmAfter, cloud.ReadLagAllowance())
	}
	return confirmAfter
}

func (d *drift) run(ctx context.Context) {
	if d.limiter.Mode == automation.Off {
		return
	}
	defer d.found.Reset()
	var known firstSeen
	for nextFull := time.Now(); ; {
		full := !time.Now().Before(nextFull)
		began := time.Now()
		seen, err := d.pass(ctx, known, full)
		if full {
			nextFull = time.Now().Add(d.DriftInterval)
		}
		if err == nil {
			known = seen
		} else if ctx.Err() == nil {
			d.Log.Warn("the check for drift failed", "error", err)
		}
		// An unconfirmed difference is read again without waiting for the next full pass.
		wait := time.Until(nextFull)
		for _, since := range known {
			if began.Sub(since) < d.confirmationTime() {
				wait = min(wait, confirmAfter)
			}
		}
		if sleep.For(ctx, wait) != nil {
			return
		}
	}
}

// pass reads all volumes, or only those with a known difference. It resolves the confirmed differences, and returns all that it saw.
func (d *drift) pass(ctx context.Context, known firstSeen, full bool) (firstSeen, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	expected := d.expectations()
	if !full {
		differing := map[volume.ID][]*inventory.Attachment{}
		for diff := range known {
			if attachments, ok := expected[diff.volume]; ok {
				differing[diff.volume] = attachments
			}
		}
		expected = differing
	}

	seen, confirmed := firstSeen{}, map[difference]volume.Volume{}
	for ids := range slices.Chunk(slices.Sorted(maps.Keys(expected)), readBatch) {
		asked := time.Now()
		volumes, err := d.Cloud.Volumes(ctx, ids)
		if err != nil {
			return nil, err
		}
		for _, id := range ids {
			for _, diff := range d.compare(id, volumes[id], expected[id]) {
				since, ok := known[diff]
				if !ok {
					since = time.Now()
				}
				if seen[diff] = since; asked.Sub(since) >= d.confirmationTime() {
					confirmed[diff] = volumes[id]
				}
			}
		}
	}
	return seen, d.resolve(ctx, confirmed)
}

// expectations returns the attachments of every EBS volume that the cluster names.
func (d *drift) expectations() map[volume.ID][]*inventory.Attachment {
	expected := map[volume.ID][]*inventory.Attachment{}
	for v := range d.Inventory.Volumes.All() {
		attachments := slices.Collect(d.Inventory.AttachmentsOf(v.Name))
		// A held volume costs no call, once it has left its node.
		if held := v.ShowsHold && v.Reclaimable != nil; v.ID.Valid() && (!held || len(attachments) > 0) {
			expected[v.ID] = append(expected[v.ID], attachments...)
		}
	}
	for a := range d.Inventory.Attachments.All() {
		if a.Inline.Valid() {
			expected[a.Inline] = append(expected[a.Inline], a)
		}
	}
	return expected
}

func (d *drift) compare(id volume.ID, actual volume.Volume, attachments []*inventory.Attachment) (diffs []difference) {
	var explained []volume.InstanceID
	for _, a := range attachments {
		instance := a.Instance
		if node := d.Inventory.CSINodes.Get("", a.Node); node != nil && node.Instance != "" {
			instance = node.Instance
		}
		explained = append(explained, a.Instance, instance)
		switch attachment, there := actual.AttachmentTo(instance); {
		case !a.Attached || a.Deleting || !instance.Valid():
		case !there:
			diffs = append(diffs, difference{detached, id, instance, a.Meta})
		case attachment.State == volume.Attached && actual.OnStandby(attachment):
			diffs = append(diffs, difference{standby, id, instance, a.Meta})
		}
	}
	for _, a := range actual.Attachments {
		if a.State == volume.Attached && !slices.Contains(explained, a.Instance) {
			diffs = append(diffs, difference{kind: stray, volume: id, instance: a.Instance})
		}
	}
	return diffs
}
