package autogrow

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/pkg/volume"
)

// The annotations of a claim or its StorageClass.
const (
	keyMode           = volume.DriverName + "/auto-grow"
	keyLimit          = volume.DriverName + "/auto-grow-limit"
	keyThreshold      = volume.DriverName + "/auto-grow-threshold"
	keyInodeThreshold = volume.DriverName + "/auto-grow-inode-threshold"
	keyStep           = volume.DriverName + "/auto-grow-step"
	keyMaxStep        = volume.DriverName + "/auto-grow-max-step"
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
		if want := r.set(key, parseAmount(values[key])); want != "" {
			return nil, fmt.Errorf("%s: %.40q is not valid: use %s", key, values[key], want)
		}
	}
	return r, nil
}

// set returns what the key takes, if that is not what it got.
func (r *rule) set(key string, a amount) (want string) {
	partial := a.share > 0 && a.share < 1
	switch key {
	case keyLimit:
		// EBS would round up, and so past the limit.
		if r.limit = a.bytes / volume.GiB * volume.GiB; r.limit == 0 {
			return "a size of at least 1Gi, such as 500Gi"
		}
	case keyThreshold:
		if r.threshold = a; !partial && a.bytes == 0 {
			return "the share that may be used, such as 80%, or the space that must stay free, such as 10Gi"
		}
	case keyInodeThreshold:
		if r.inodeThreshold = a.share; !partial {
			return "the share of inodes that may be used, such as 80%"
		}
	case keyStep:
		if r.step = a; a == (amount{}) {
			return "a share of the size, such as 25%, or a size, such as 10Gi"
		}
	case keyMaxStep:
		if r.maxStep = a; a == (amount{}) {
			return "a share of the size, such as 100%, or a size, such as 50Gi"
		}
	}
	return ""
}

// A bare number could be a share or a size, and to Kubernetes a bare m is a thousandth: neither is taken.
var (
	amountPattern = regexp.MustCompile(`^(\d{1,6}(?:\.\d{1,2})?) *(%|[MmGgTt][Ii]?[Bb]?)$`)
	units         = map[string]float64{"m": 1e6, "g": 1e9, "t": 1e12, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}
)

// parseAmount returns the zero amount for text that is none.
func parseAmount(text string) amount {
	match := amountPattern.FindStringSubmatch(strings.TrimSpace(text))
	if match == nil || match[2] == "m" {
		return amount{}
	}
	number, _ := strconv.ParseFloat(match[1], 64)
	if match[2] == "%" {
		return amount{share: number / 100}
	}
	return amount{bytes: int64(number * units[strings.TrimSuffix(strings.ToLower(match[2]), "b")])}
}
