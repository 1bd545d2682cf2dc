//go:build linux

package host

import (
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/volume"
)

func asTrial(c *Config) { c.DriverName = keys.TrialDriverName }

func (d *disk) plan(changes ...change) (Plan, error) {
	return d.m.PlanStage(d.m.t.Context(), d.request("", changes...).StageRequest)
}

func TestATrialCountsNoMountOfTheOtherDriver(t *testing.T) {
	m := newMachine(t)
	theirs, ours := m.newDisk(volume.Ext4, tinyDisk), m.newDisk(volume.Ext4, tinyDisk)
	m.writeVolData(theirs, theirs.staging())
	theirs.use() // This leaves a record too.
	m.restart(asTrial, func(c *Config) { c.MountPointPrefix = m.path("kubelet") })
	ours.use()
	if volumes, err := m.Volumes(t.Context()); err != nil || len(volumes) != 1 || volumes[0].ID != ours.id {
		t.Fatalf("listed %+v (%v)", volumes, err)
	}
}

func TestThePlanIsWhatAStageThenDoes(t *testing.T) {
	mkfs := func(command string) func(*disk) {
		return func(d *disk) { d.m.run(append(strings.Fields(command), d.path)...) }
	}
	ext4, blank := mkfs("mkfs.ext4 -q"), func(*disk) {}
	for title, c := range map[string]struct {
		fill    func(*disk)
		change  change
		plan    Plan
		refusal volume.Reason
	}{
		"ext4":              {ext4, options("noatime", "data=ordered"), Plan{}, ""},
		"xfs":               {mkfs("mkfs.xfs -q"), as(volume.XFS), Plan{}, ""},
		"block":             {ext4, as(""), Plan{}, ""},
		"blank":             {blank, provisioned, Plan{Format: true}, ""},
		"blank, read-only":  {blank, readOnlyStage, Plan{}, volume.DiskRefused},
		"another type":      {ext4, as(volume.XFS), Plan{}, volume.DiskRefused},
		"a mistyped option": {ext4, options("noatmie"), Plan{}, volume.InvalidMountOption},
		"a partition table": {func(d *disk) { d.partition("gpt") }, provisioned, Plan{}, volume.DiskRefused},
		"no such partition": {ext4, partition(1), Plan{}, volume.DeviceNotReady},
		"no such disk":      {ext4, func(r *PublishRequest) { r.ID = "vol-0123456789abcdef0" }, Plan{}, volume.DeviceNotReady},
		"recorded errors": {func(d *disk) {
			ext4(d)
			d.m.run("tune2fs", "-E", "force_fsck", d.path)
		}, provisioned, Plan{Check: true}, ""},
	} {
		t.Run(title, func(t *testing.T) {
			m := newMachine(t, asTrial)
			d := m.newDisk(volume.Ext4, smallDisk)
			c.fill(d)
			var plan Plan
			err := d.untouchedBy(func() (err error) {
				plan, err = d.plan(c.change)
				return err
			})
			if plan != c.plan || volume.ReasonOf(err) != c.refusal || (err == nil) != (c.refusal == "") {
				t.Fatalf("got %+v, %v", plan, err)
			}
			m.wantGone(d.staging())
			if staged := d.stage(c.change); volume.ReasonOf(staged) != c.refusal || (staged == nil) != (err == nil) {
				t.Fatalf("the plan gave %v, and the stage %v", err, staged)
			}
		})
	}
}

// Without a journal, a mounted ext4 is marked as not clean.
func TestThePlanForAVolumeThatTheOtherDriverHasMounted(t *testing.T) {
	for command, fs := range map[string]volume.Filesystem{"mkfs.ext4 -q -O ^has_journal": volume.Ext4, "mkfs.xfs -q": volume.XFS, "mkfs.btrfs -q": volume.Btrfs} {
		t.Run(string(fs), func(t *testing.T) {
			m := newMachine(t, asTrial)
			d := m.newDisk(fs, smallDisk)
			m.run(append(strings.Fields(command), d.path)...)
			m.peerStages(d)
			if plan, err := d.plan(); plan != (Plan{}) || err != nil {
				t.Errorf("got %+v, %v", plan, err)
			}
		})
	}
}

func TestFeaturesAreHeldAgainstTheKernel(t *testing.T) {
	for _, c := range []struct {
		mkfs, feature string
		lacks, has    version
		readOnly      bool
	}{
		{"mkfs.ext4 -q -O casefold", "casefold", version{4, 19}, version{5, 2}, false},
		{"mkfs.xfs -q -m bigtime=1,inobtcount=0 -i nrext64=0", "bigtime", version{5, 4}, version{6, 13}, false},
		{"mkfs.xfs -q -m bigtime=0,inobtcount=1 -i nrext64=0", "inobtcount", version{5, 4}, version{6, 13}, true},
		{"mkfs.xfs -q -i nrext64=1", "nrext64", version{5, 15}, version{6, 13}, false},
	} {
		m := newMachine(t)
		d := m.newDisk("", smallDisk)
		m.run(append(strings.Fields(c.mkfs), d.path)...)
		sb := superblocksIn(d.readAt(0, primaryBytes), 0)[0]
		old, _ := sb.featureNewerThan(c.lacks, false)
		readOnly, _ := sb.featureNewerThan(c.lacks, true)
		newer, _ := sb.featureNewerThan(c.has, false)
		if old != c.feature || newer != "" || (readOnly == "") != c.readOnly {
			t.Errorf("%s: the old kernel lacks %q, or read-only %q; the new one %q", c.mkfs, old, readOnly, newer)
		}
	}
}
