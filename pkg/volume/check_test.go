package volume

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/internal/keys"
)

// verdict is what a check must give: nothing, or one warning or an error with these words.
type verdict struct{ warns, refuses string }

func (v verdict) want(t *testing.T, what any, notices []Notice, err error) {
	t.Helper()
	switch {
	case v.refuses != "":
		if err == nil || !KindOf(err).Final() || !strings.Contains(err.Error(), v.refuses) {
			t.Errorf("%v: got %v, want an error with %q", what, err, v.refuses)
		}
	case err != nil, v.warns == "" && len(notices) > 0, !strings.Contains(fmt.Sprint(notices), v.warns):
		t.Errorf("%v: got %v and the error %v, want the warning %q", what, notices, err, v.warns)
	}
}

func TestCheckStorageClass(t *testing.T) {
	const fsType = keys.ParameterFilesystem
	for _, c := range []struct {
		class params
		verdict
	}{
		{class: nil},
		{class: params{"type": "io2", "iopsPerGB": "500", "csi.storage.k8s.io/provisioner-secret-name": "x"}},
		{class: params{"iopsPerGB": "10", "throughput": "2000"}},
		{class: params{"type": "standard"}},
		{class: params{"type": "gp3a", "configurationType": " Multi-AZ-1", "trimOnAttach": "False"}},
		{class: params{"tagSpecification_1": `a={{ field "." 2 .PVCName }}`, "tagSpecification_2": "b={{ slice .PVCName 0 9 }}"}},
		{class: params{"kmsKeyId": "arn:aws-us-gov:kms:us-gov-west-1:111122223333:key/mrk-1234abcd12ab34cd56ef1234567890ab"}},
		{params{"type": "gp33"}, verdict{warns: "EC2 decides"}},
		{params{"kmsKeyId": "my-key"}, verdict{warns: "alias/NAME"}},
		{params{"ext4BigAlloc": "yes"}, verdict{warns: "read as false"}},
		{params{"encrypted": "no"}, verdict{warns: "read as false"}},
		{params{"encrypted": "yes", "kmsKeyId": "alias/db"}, verdict{warns: "kmsKeyId asks for encryption"}},
		{params{"iops": "-1"}, verdict{warns: "negative"}},
		{params{"iops": "100000"}, verdict{warns: "at most 80000"}},
		{params{"tagSpecification_1": "Key=stage,Value=live"}, verdict{warns: `write "stage=live"`}},
		{params{"tagSpecification_1": "a=1", "tagSpecification_2": "a=2"}, verdict{warns: "a second time"}},
		{params{"tagSpecification_1": "Kubernetes.io/x=1"}, verdict{warns: "left out"}},
		{params{"blockSize": "64k"}, verdict{warns: "--oldest-kernel"}},
		{params{"encrypted": "yes"}, verdict{refuses: `"true" or "false"`}},
		{params{"tagSpecification_1": "a={{ .Nope }}"}, verdict{refuses: "Nope"}},
		{params{"throughput": "1000"}, verdict{refuses: "125 to 750"}},
		{params{"fsType": "XFS", "bytesPerInode": "4096"}, verdict{refuses: "cannot be used with xfs"}},
		{params{fsType: "ntfs"}, verdict{refuses: "not supported"}},
		{params{"blockSize": "3000"}, verdict{refuses: "power of two"}},
		{params{"blockSize": "010000"}, verdict{refuses: "power of two"}},
		{params{"blockSize": "4x"}, verdict{refuses: "power of two"}},
		{params{"bytesPerInode": "4294971392"}, verdict{refuses: "1024 to 67108864"}},
		{params{"numberOfInodes": "1M"}, verdict{refuses: "whole number"}},
		{params{"numberOfInodes": "4294967297"}, verdict{refuses: "whole number"}},
		{params{"inodeSize": "2k", "blockSize": "1k"}, verdict{refuses: "128 to 1024"}},
		{params{"inodeSize": "256", fsType: "xfs"}, verdict{refuses: "512 to 2048"}},
		{params{"ext4BigAlloc": "true", "ext4ClusterSize": "20000"}, verdict{refuses: "power of two"}},
	} {
		notices, err := CheckStorageClass(c.class, Tagging{})
		c.want(t, c.class, notices, err)
	}
}

func TestCheckAttributesClass(t *testing.T) {
	for _, c := range []struct {
		class params
		verdict
	}{
		{class: params{"iops": "200000"}},
		{class: params{"throughput": "2000", "tagDeletion_1": "csivolumename"}},
		{class: params{"type": "io2", "trimOnAttach": "enabled"}},
		{params{"type": "gp9", "iops": "1"}, verdict{warns: "EC2 decides"}},
		{params{"type": "io2", "iops": "50"}, verdict{warns: "at least 100"}},
		{params{"type": "gp2", "iops": "500"}, verdict{refuses: "cannot have"}},
		{params{"iops": "3000", "throughput": "1000"}, verdict{refuses: "125 to 750"}},
		{params{"tagSpecification_1": "a=b", "tagDeletion_1": "a"}, verdict{refuses: "both set and deleted"}},
		{params{"configurationType": "multi-az-1"}, verdict{refuses: "not known"}},
	} {
		notices, err := CheckAttributesClass(c.class, Tagging{})
		c.want(t, c.class, notices, err)
	}
}

func TestCheckSnapshotClass(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		class, extra params
		verdict
	}{
		{class: params{"lockMode": "governance", "lockExpirationDate": "2031-01-01T00:00:00Z"}},
		{class: params{"tagSpecification_1": "a={{ .VolumeSnapshotName }}"}, extra: params{"a": "{{ .PVCName }}"}},
		{nil, params{"a": "{{ .PVCName }}"}, verdict{warns: "only on volumes"}},
		{nil, params{"a": "{{ .PVCName }}" + strings.Repeat("{{/**/}}", 40)}, verdict{warns: "left out"}},
		{params{"lockMode": "governance", "lockExpirationDate": "2029-01-01T00:00:00Z"}, nil, verdict{refuses: "has passed"}},
		{params{"tagSpecification_1": "a={{ .PVCName }}"}, nil, verdict{refuses: "PVCName"}},
	} {
		notices, err := CheckSnapshotClass(c.class, Tagging{Extra: c.extra}, now)
		c.want(t, c.class, notices, err)
	}
}

func TestTaggingIsCheckedAtStart(t *testing.T) {
	var many []string
	for i := range 46 {
		many = append(many, fmt.Sprint("key", i, "=x"))
	}
	for list, refuses := range map[string]string{
		"a=1,a=2":                                  "",
		"csivolumename=x":                          "",
		`a={{ field "." 4 .PVCName }}`:             "",
		"a={{ substring 70 80 .PVCName }}":         "",
		"a={{.Nope}}":                              "Nope",
		"a={{ .VolumeSnapshotName }}":              "VolumeSnapshotName",
		"a={{ html .PVName }}":                     "not supported",
		`a={{ field 1 "-" .PVName }}`:              "expected string",
		"a=" + strings.Repeat("x", 300):            "too long",
		"a={{.PVName}}" + strings.Repeat("x", 230): "too long",
		strings.Join(many, ","):                    "EC2 allows 50",
	} {
		var tagging Tagging
		if err := tagging.AddExtra(list); err != nil {
			t.Fatal(err)
		}
		verdict{refuses: refuses}.want(t, list, nil, tagging.Check())
	}
	verdict{refuses: "cluster id"}.want(t, "a long id", nil, Tagging{ClusterID: strings.Repeat("x", 107), WarnOnInvalid: true}.Check())
	verdict{}.want(t, "lenient", nil, Tagging{Extra: params{"a": "{{.Nope}}"}, WarnOnInvalid: true}.Check())
}

func TestFormatNumbersMeanWhatWasTyped(t *testing.T) {
	for _, c := range [][3]string{
		{"blocksize", "4Ki", "4096"}, {"blocksize", "4 KiB", "4096"}, {"blocksize", "0x1000", "4096"}, {"inodesize", "1k", "1024"},
		{"bytesperinode", "1M", "1048576"}, {"numberofinodes", "0100000", "100000"},
		// A volume that aws-ebs-csi-driver has formatted with these must still mount.
		{"blocksize", "3000", "3000"}, {"blocksize", "8s", "4096"},
	} {
		if a, err := ParseAttributes(params{c[0]: c[1]}); err != nil || a.Context()[c[0]] != c[2] || a.Check(Ext4) != nil {
			t.Errorf("%s: %q reads as %v, %v", c[0], c[1], a.Context(), err)
		}
	}
}

// The values are those that aws-ebs-csi-driver v1.64.0 gives.
func TestTagsAtTheEdges(t *testing.T) {
	for specification, want := range map[string]string{
		"Key=stage,Value=live":                                       "stage,Value=live",
		"Key={{ substring 0 63 .PVCName }}":                          "data-pg-0",
		"Key={{ substring 5 -1 .PVCName }}":                          "pg-0",
		"Key={{ substring -1 4 .PVCName }}":                          "data",
		"Key={{ substring 9 20 .PVCName }}":                          "",
		`Key={{ substring 0 (lastIndex "." .PVCName) .PVCName }}`:    "data-pg-0",
		`Key={{ substring 0 (.PVCName | lastIndex "-") .PVCName }}=`: "data-pg=",
	} {
		spec, err := specOf(t.Context(), 1, params{keys.ParameterClaimName: "data-pg-0", "tagSpecification_1": specification}, nil, Tagging{})
		if got, ok := spec.Tags["Key"]; err != nil || !ok || got != want {
			t.Errorf("%s: got %q, %v; want %q", specification, got, err, want)
		}
	}
}
