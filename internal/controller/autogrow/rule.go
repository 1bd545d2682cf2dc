package autogrow

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/kube/growth"
	"github.com/cleat/cleat/pkg/volume"
)

// The annotations of a claim or its StorageClass.
const (
	keyMode           = volume.DriverName + "/auto-grow"
	keyLimit          = growth.Limit
	keyThreshold      = growth.Threshold
	keyInodeThreshold = growth.InodeThreshold
	keyStep           = growth.Step
	keyMaxStep        = growth.MaxStep
	// keyHistory is Cleat's own: when it last raised the claim's request.
	keyHistory = volume.DriverName + "/auto-grow-history"

	// autoresizerPrefix starts the annotations of pvc-autoresizer.
	autoresizerPrefix = "resize.topolvm.io/"
)

var ruleKeys = []string{keyLimit, keyThreshold, keyInodeThreshold, keyStep, keyMaxStep}

// intendedKey returns the key that an annotation is, or is a typo for, or "".
func intendedKey(key string) string {
	key = strings.ToLower(key)
	if key == keyMode || key == keyHistory || len(key) > 2*len(keyInodeThreshold) {
		return ""
	}
	distance := func(known string) int { return levenshtein.ComputeDistance(key, known) }
	ours := strings.HasPrefix(key, volume.DriverName+"/") && strings.Contains(key, "grow")
	if !ours && !strings.HasPrefix(key, "auto-grow-") && !strings.Contains(key, "csi") {
		return "" // spares most keys the comparison
	}
	nearest := slices.MinFunc(ruleKeys, func(a, b string) int { return distance(a) - distance(b) })
	if ours || strings.HasPrefix(key, "auto-grow-") || distance(nearest) <= 3 {
		return nearest
	}
	return ""
}

// amount is a share of a volume, or a number of bytes.
type amount struct {
	share float64
	bytes int64
}

// of returns the amount in bytes, for a volume of that size.
func (a amount) of(size int64) float64 { return float64(a.bytes) + a.share*float64(size) }

// rule is when and how far a claim grows.
type rule struct {
	limit int64
	// threshold is the share that may be used, or the bytes that must stay free.
	threshold amount
	// inodeThreshold is zero if inodes are not watched.
	inodeThreshold float64
	step           amount
	// maxStep is zero if a step may be as large as the fill rate calls for.
	maxStep amount
}

// parseRule reads a StorageClass's annotations and a claim's, which win key by key. It returns nil if they ask for nothing.
func parseRule(class, claim map[string]string) (*rule, error) {
	values, mode := map[string]string{}, automation.Off
	for _, annotations := range []map[string]string{class, claim} {
		own := map[string]string{}
		for _, key := range slices.Sorted(maps.Keys(annotations)) {
			if strings.EqualFold(key, keyMode) {
				if err := mode.Set(annotations[key]); err != nil {
					return nil, fmt.Errorf("%s: %.40q is not valid: %w, or remove it: %s alone turns auto-grow on", keyMode, annotations[key], err, keyLimit)
				}
			}
			known := intendedKey(key)
			if known == "" {
				continue
			}
			if _, twice := own[known]; twice || !strings.EqualFold(key, known) {
				return nil, fmt.Errorf("the annotation %q is not known, or is there twice: did you mean %s?", key, known)
			}
			own[known] = annotations[key]
		}
		maps.Copy(values, own)
	}
	if len(values) == 0 && mode != automation.Act {
		return nil, nil
	}
	if _, ok := values[keyLimit]; !ok {
		return nil, fmt.Errorf("%s is required: set it to the largest size that the claim may reach, such as 500Gi", keyLimit)
	}
	r := &rule{threshold: amount{share: 0.8}, step: amount{share: 0.25}}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		a, err := growth.Parse(key, values[key])
		if err != nil {
			return nil, fmt.Errorf("%s: %.40q is not valid: %w", key, values[key], err)
		}
		r.set(key, amount{a.Share, a.Bytes})
	}
	return r, nil
}

func (r *rule) set(key string, a amount) {
	switch key {
	case keyLimit:
		// EBS would round up, and so past the limit.
		r.limit = a.bytes / volume.GiB * volume.GiB
	case keyThreshold:
		r.threshold = a
	case keyInodeThreshold:
		r.inodeThreshold = a.share
	case keyStep:
		r.step = a
	case keyMaxStep:
		r.maxStep = a
	}
}
