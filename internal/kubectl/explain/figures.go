package explain

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	dailyModifications = 4
	// autoGrowHistory lists the times of a volume's last modifications, as far as auto-grow knows them.
	autoGrowHistory = volume.DriverName + "/auto-grow-history"
)

// modificationsUsed is the least number of modifications in the last 24 hours. EC2 shows only the latest.
func (vs *volumeState) modificationsUsed() int {
	var ages []time.Duration
	if vs.claim != nil {
		for field := range strings.SplitSeq(vs.claim.Annotations[autoGrowHistory], ",") {
			if at, err := time.Parse(time.RFC3339, strings.TrimSpace(field)); err == nil {
				ages = append(ages, vs.now.Sub(at))
			}
		}
	}
	const sameChange = 5 * time.Minute
	if last := vs.modification; !last.Started.IsZero() && !slices.ContainsFunc(ages, func(age time.Duration) bool { return (age - last.Age).Abs() < sameChange }) {
		ages = append(ages, last.Age)
	}
	return min(dailyModifications, len(slices.DeleteFunc(ages, func(age time.Duration) bool { return age >= 24*time.Hour })))
}

// allowance says how many of the day's modifications are left, or nothing if none is known to be used.
func (vs *volumeState) allowance() string {
	switch used := vs.modificationsUsed(); used {
	case 0:
		return ""
	case dailyModifications:
		return "none of the day's modifications is left"
	default:
		return fmt.Sprintf("at most %d of the day's %d modifications left", dailyModifications-used, dailyModifications)
	}
}

// figuresFinding compares the volume with what its classes ask for.
func (vs *volumeState) figuresFinding() Step {
	if vs.claim == nil || vs.pv == nil || vs.modification.Unfinished || vs.resizeStep().State != Idle {
		return Step{}
	}
	var capped []string
	ctx := volume.WithListener(context.Background(), func(n volume.Notice) {
		if n.Reason == volume.ValueCapped && !strings.Contains(n.Message, "encrypted") {
			capped = append(capped, n.Message)
		}
	})
	class, want, known := vs.wantedSettings(ctx)
	if !known {
		return Step{}
	}
	step := Step{Detail: "not those of " + class}
	if v := vs.ebs; v != nil && (want.Type != v.Type || want.IOPS > v.IOPS || want.Throughput > v.Throughput) {
		return step.warned(figuresDiffer, advice{
			cause: fmt.Sprintf("%s asks for %s, but the volume is %s.", class, describe(want), describe(v.Settings)),
			next:  "If nobody changed it on purpose, create a VolumeAttributesClass with those figures under a new name, and name it in the claim. That takes one modification.",
		})
	}
	if len(capped) > 0 {
		return step.warned(volume.ValueCapped, advice{
			cause: fmt.Sprintf("The volume cannot have all that %s asks for: %s.", class, strings.Join(capped, "; ")),
			next:  "If it needs that, grow the claim, or name a VolumeAttributesClass with another type in it.",
		})
	}
	return Step{}
}

// wantedSettings is what the claim's attributes class, or else the class that made the volume, asks for at the volume's present size.
func (vs *volumeState) wantedSettings(ctx context.Context) (class string, want volume.Settings, known bool) {
	if current := ptr.Deref(vs.claim.Status.CurrentVolumeAttributesClassName, ""); current != "" {
		if vs.attributes == nil || vs.attributes.Name != current || vs.ebs == nil {
			return "", want, false
		}
		mutation, err := volume.ParseMutation(vs.attributes.Parameters)
		if err == nil {
			want, err = mutation.Change().Target(ctx, *vs.ebs)
		}
		return "VolumeAttributesClass " + current, want, err == nil
	}
	// A class that was made again says nothing about an older volume.
	if vs.class == nil || vs.class.Provisioner != kube.ProvisionedBy(vs.pv) || vs.class.Provisioner != vs.driver.String() || vs.class.CreationTimestamp.After(vs.pv.CreationTimestamp.Time) {
		return "", want, false
	}
	parameters := maps.Clone(vs.class.Parameters)
	maps.DeleteFunc(parameters, func(key, _ string) bool { return strings.HasPrefix(key, keys.SidecarPrefix) })
	parsed, err := volume.ParseClass(parameters, nil)
	if err != nil {
		return "", want, false
	}
	request := volume.Request{Class: parsed, Capacity: volume.Capacity{Required: vs.pv.Spec.Capacity.Storage().Value()}}
	spec, err := request.Spec(ctx, volume.Tagging{WarnOnInvalid: true})
	return "StorageClass " + vs.class.Name, spec.Settings, err == nil
}

func describe(s volume.Settings) string {
	var figures []string
	if s.IOPS > 0 {
		figures = append(figures, fmt.Sprintf("%d IOPS", s.IOPS))
	}
	if s.Throughput > 0 {
		figures = append(figures, fmt.Sprintf("%d MiB/s", s.Throughput))
	}
	return string(s.Type) + prefixed(" with ", strings.Join(figures, " and "), "")
}
