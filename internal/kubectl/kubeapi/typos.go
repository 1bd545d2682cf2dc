package kubeapi

import (
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/cleat/cleat/internal/keys"
)

// Nearest returns the known word that typed is a likely typo for: in another letter case, or at most some edits away.
func Nearest(typed string, known []string, edits int) (string, bool) {
	const longest = 320 // of an annotation's key
	if len(known) == 0 || len(typed) > longest {
		return "", false
	}
	distance := func(word string) int {
		return levenshtein.ComputeDistance(keys.CleanID[string](typed), strings.ToLower(word))
	}
	nearest := slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
	return nearest, distance(nearest) <= edits
}

// Suggest ends a sentence about a mistyped word.
func Suggest(typed string, known []string) string {
	if nearest, ok := Nearest(typed, known, 3); ok {
		return ": did you mean " + nearest + "?"
	}
	return "."
}

// realNeighbours are other drivers, whose names are close to ours.
var realNeighbours = []string{"efs.csi.aws.com", "fsx.csi.aws.com", "s3.csi.aws.com"}

// Mistyped returns the driver that a name is a typo for.
func (drivers Drivers) Mistyped(name string) (keys.Driver, bool) {
	if _, exact := drivers.Named(name); exact || name == inTreeProvisioner || slices.Contains(realNeighbours, name) {
		return keys.Driver{}, false
	}
	names := append(slices.Clone(realNeighbours), inTreeProvisioner, "aws-ebs-csi-driver", "ebs.csi.amazonaws.com", "ebs.aws.csi.com", "csi.ebs.aws.com")
	var ours []string
	for _, d := range drivers {
		ours = append(ours, d.String())
	}
	nearest, near := Nearest(name, append(ours, names...), 2)
	d, _ := drivers.Named(nearest)
	return d, near && !slices.Contains(realNeighbours, nearest)
}

// zoneName matches an availability zone, a Local Zone and a Wavelength Zone.
var zoneName = regexp.MustCompile(`^[a-z]{2,4}(-[a-z]+)+-\d+([a-z]|(-[a-z0-9]+)+-\d+[a-z]?)$`)

// IsZone reports whether a name has the form of an AWS zone's.
func IsZone(name string) bool { return zoneName.MatchString(name) }
