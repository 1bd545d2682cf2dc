package keys

import (
	"slices"
	"strings"
	"testing"
)

// namesOf marks the workloads' names, which cannot collide with a Lease's.
func namesOf(d Driver) []string {
	return append(d.Leases(), d.String(), d.AttacherFinalizer(), d.StartupTaint(), "app="+d.AppController(), "app="+d.AppNodePlugin())
}

func TestTheDefaultDriverKeepsItsNames(t *testing.T) {
	want := []string{
		"ebs-csi-aws-com", "external-resizer-ebs-csi-aws-com", "external-snapshotter-leader-ebs-csi-aws-com",
		"external-attacher-leader-ebs-csi-aws-com", "cleat-controller", "ebs.csi.aws.com", "external-attacher/ebs-csi-aws-com",
		"ebs.csi.aws.com/agent-not-ready", "app=ebs-csi-controller", "app=ebs-csi-node",
	}
	d, err := ParseDriver(" EBS.csi.aws.com ")
	if got := namesOf(d); err != nil || d.IsTrial() || !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestATrialSharesNoNameWithTheDefaultDriver(t *testing.T) {
	for _, name := range []string{TrialDriverName, "cleat.example.com", "ebs.csi.aws.com.trial"} {
		d, err := ParseDriver(name)
		if err != nil || !d.IsTrial() {
			t.Fatalf("%s: %v", name, err)
		}
		for _, own := range namesOf(d) {
			if slices.Contains(namesOf(Driver{}), own) {
				t.Errorf("%s shares %s", name, own)
			}
		}
	}
}

func TestBadDriverNamesAreRefused(t *testing.T) {
	for _, name := range []string{"", "cleat", "a_b.com", "a..com", "-a.com", "a.com/x", "ebs-csi.example.com", "ebs.csi-aws.com", "a." + strings.Repeat("b", 62)} {
		if d, err := ParseDriver(name); err == nil {
			t.Errorf("%q was read as %s", name, d)
		}
	}
}
