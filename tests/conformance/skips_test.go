package conformance

import (
	"regexp"
	"slices"
	"testing"

	"github.com/onsi/ginkgo/v2/types"
)

// leftOut matches the specs that the suite is told not to run. It decides on all other skips itself.
const leftOut = "should provision storage with any volume data source"

// A skip explains some skipped specs.
type skip struct {
	// match is a regular expression for "NAME: MESSAGE". A spec that was left out has no message.
	match  string
	count  int
	reason string
}

// skips are tried in order.
var skips = []skip{
	{`support volume type "PreprovisionedPV"`, 60,
		"the suite cannot make a volume in advance for an external driver"},
	{`support volume type "(CSI)?InlineVolume"`, 34,
		"Cleat has no inline volumes; generic ephemeral volumes are tested"},
	{`doesn't support ntfs`, 49,
		"Cleat does not run on Windows"},
	{`No SSH Key`, 10,
		"they stop kubelet through SSH and systemd, which the nodes lack"},
	{`doesn't support RWX`, 4,
		"only io2 block volumes can be on two nodes, and the suite would expect that of filesystems too"},
	{`does not support ROX`, 4,
		"Cleat has no ReadOnlyMany"},
	{`does not support group snapshots`, 2,
		"the suite cannot be given a group snapshot class for an external driver; TestPostgres takes groups"},
	{`doesn't publish storage capacity`, 1,
		"EBS reports no free capacity"},
	{`doesn't specify performance test options`, 2,
		"they assert speed, which `make bench` measures"},
	{`immediate is not compatible with a multi-topology|ephemeral volumes with immediate binding`, 5,
		"the suite binds no ephemeral volume at once for a driver that has zones"},
	{leftOut + `.*: $`, 3,
		"left out: they need the images of a volume populator and its validator"},
	{`Block volumes do not support mount options|not valid for Block volume mode|raw block volumes cannot be read-only|multiple PV mount test for block mode`, 4,
		"the spec does not apply to block volumes"},
	{`is (not )?ephemeral$|"volumeLimits" does not support GenericEphemeralVolume|covered by block volume case|\(filesystem volmode\)\] multiVolume .* does not support snapshots`, 11,
		"the spec does not apply to that test pattern, and runs under another"},
}

// checkSkips fails for a skip that has no reason. After a whole run it also fails if a reason covers more or fewer specs than it should.
func checkSkips(t *testing.T, specs types.SpecReports, whole bool) {
	counts := make([]int, len(skips))
	for _, spec := range specs {
		if spec.Failure.Message == "" && !whole {
			continue // not in focus
		}
		text := spec.FullText() + ": " + spec.Failure.Message
		if i := slices.IndexFunc(skips, func(s skip) bool { return regexp.MustCompile(s.match).MatchString(text) }); i >= 0 {
			counts[i]++
		} else {
			t.Errorf("skips_test.go gives no reason for skipping %s", text)
		}
	}
	for i, s := range skips {
		switch {
		case whole && counts[i] != s.count:
			t.Errorf("%d specs were skipped, want %d: %s", counts[i], s.count, s.reason)
		case counts[i] > 0:
			t.Logf("%3d skipped: %s", counts[i], s.reason)
		}
	}
}
