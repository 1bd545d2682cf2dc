// Package growth reads the values of auto-grow's annotations, for the controller that acts on them and for the plugin that checks them.
package growth

import (
	"errors"
	"regexp"
	"strconv"
	"strings"

	"github.com/cleat/cleat/pkg/volume"
)

// The annotations of a claim or its StorageClass.
const (
	Limit          = volume.DriverName + "/auto-grow-limit"
	Threshold      = volume.DriverName + "/auto-grow-threshold"
	InodeThreshold = volume.DriverName + "/auto-grow-inode-threshold"
	Step           = volume.DriverName + "/auto-grow-step"
	MaxStep        = volume.DriverName + "/auto-grow-max-step"
)

// Amount is a share of a volume, or a number of bytes.
type Amount struct {
	Share float64
	Bytes int64
}

// Parse reads the value of one of the annotations. Its error says what the annotation takes.
func Parse(key, text string) (Amount, error) {
	a := parseAmount(text)
	partial := a.Share > 0 && a.Share < 1
	switch {
	case key == Limit && a.Bytes < volume.GiB:
		return a, errors.New("use a size of at least 1Gi, such as 500Gi")
	case key == Threshold && !partial && a.Bytes == 0:
		return a, errors.New("use the share that may be used, such as 80%, or the space that must stay free, such as 10Gi")
	case key == InodeThreshold && !partial:
		return a, errors.New("use the share of inodes that may be used, such as 80%")
	case key == Step && a == Amount{}:
		return a, errors.New("use a share of the size, such as 25%, or a size, such as 10Gi")
	case key == MaxStep && a == Amount{}:
		return a, errors.New("use a share of the size, such as 100%, or a size, such as 50Gi")
	}
	return a, nil
}

// A bare number could be a share or a size, and to Kubernetes a bare m is a thousandth: neither is taken.
var (
	amountPattern = regexp.MustCompile(`^(\d{1,6}(?:\.\d{1,2})?) *(%|[MmGgTt][Ii]?[Bb]?)$`)
	units         = map[string]float64{"m": 1e6, "g": 1e9, "t": 1e12, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}
)

// parseAmount returns the zero Amount for text that is none.
func parseAmount(text string) Amount {
	match := amountPattern.FindStringSubmatch(strings.TrimSpace(text))
	if match == nil || match[2] == "m" {
		return Amount{}
	}
	number, _ := strconv.ParseFloat(match[1], 64)
	if match[2] == "%" {
		return Amount{Share: number / 100}
	}
	return Amount{Bytes: int64(number * units[strings.TrimSuffix(strings.ToLower(match[2]), "b")])}
}
