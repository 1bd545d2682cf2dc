package volume

import (
	"context"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleat/cleat/internal/keys"
)

type params = map[string]string

func specOf(ctx context.Context, gib int64, parameters, mutable params, tagging Tagging) (Spec, error) {
	class, err := ParseClass(parameters, mutable)
	if err != nil {
		return Spec{}, err
	}
	if err := class.Attributes.Check(Ext4); err != nil {
		return Spec{}, err
	}
	return Request{Name: "pvc-1", Class: class, Capacity: Capacity{Required: gib * GiB}}.Spec(ctx, tagging)
}

func TestSettings(t *testing.T) {
	for name, c := range map[string]struct {
		gib            int64
		class, mutable params
		want           Settings
		capped         bool
	}{
		"defaults":                       {want: Settings{gp3, 100, 0, 0}},
		"default size of st1":            {class: params{"type": "st1"}, want: Settings{"st1", 125, 0, 0}},
		"as typed":                       {gib: 10, class: params{" TYPE ": " IO2", "IOPS": "500 "}, want: Settings{io2, 10, 500, 0}}, //nolint:gocritic // the spaces are the point
		"capped by ratio":                {gib: 10, class: params{"type": "io1", "iops": "9000"}, want: Settings{io1, 10, 500, 0}, capped: true},
		"capped by type":                 {gib: 9000, class: params{"iopsPerGB": "2000000000"}, want: Settings{gp3, 9000, 80000, 0}, capped: true},
		"gp3 keeps a baseline":           {gib: 1, class: params{"iops": "4000"}, want: Settings{gp3, 1, 3000, 0}, capped: true},
		"raised":                         {gib: 4, class: params{"type": "io2", "iopsPerGB": "1", "allowAutoIOPSPerGBIncrease": "True"}, want: Settings{io2, 4, 100, 0}},
		"gp2 has no IOPS":                {gib: 4, class: params{"type": "gp2", "iops": "100"}, want: Settings{gp2, 4, 0, 0}, capped: true},
		"attributes class wins":          {gib: 20, class: params{"type": "io1", "iopsPerGB": "10"}, mutable: params{"volumeType": "gp2", "type": "gp3", "iops": "4000", "throughput": "1000"}, want: Settings{gp3, 20, 4000, 1000}},
		"gp3a goes under the baseline":   {gib: 1, class: params{"type": "gp3a", "iops": "1000", "throughput": "250"}, want: Settings{gp3a, 1, 1000, 250}},
		"gp3a has the baseline":          {gib: 1, class: params{"type": "gp3a", "throughput": "750"}, want: Settings{gp3a, 1, 0, 750}},
		"io2a":                           {gib: 4, class: params{"type": "io2a", "iops": "5000"}, want: Settings{io2a, 4, 4000, 0}, capped: true},
		"a newer type":                   {gib: 70000, class: params{"type": "gp9", "iopsPerGB": "2", "throughput": "9000"}, want: Settings{"gp9", 70000, 140000, 9000}},
		"throughput under the baseline":  {gib: 1, class: params{"throughput": "100"}, want: Settings{gp3, 1, 0, 125}, capped: true},
		"throughput follows capped IOPS": {gib: 1, class: params{"iops": "6000", "throughput": "1000"}, want: Settings{gp3, 1, 3000, 750}, capped: true},
		"a leading zero is decimal":      {gib: 10, class: params{"iops": "04000"}, want: Settings{gp3, 10, 4000, 0}},
		"accepted and ignored":           {gib: 1, class: params{"fsType": "xfs", "blockExpress": "true"}, want: Settings{gp3, 1, 0, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			capped := false
			ctx := WithListener(t.Context(), func(n Notice) { capped = n.Reason == ValueCapped })
			spec, err := specOf(ctx, c.gib, c.class, c.mutable, Tagging{})
			if err != nil || spec.Settings != c.want || capped != c.capped {
				t.Errorf("got %+v, capped %v, error %v; want %+v, capped %v", spec.Settings, capped, err, c.want, c.capped)
			}
		})
	}
}

func TestEncryptionAsTyped(t *testing.T) {
	for _, class := range []params{{"encrypted": "True"}, {"Encrypted ": " TRUE"}, {"kmskeyid": "alias/db"}, {"kmsKeyId": "alias/db", "encrypted": "false"}} {
		if spec, err := specOf(t.Context(), 1, class, nil, Tagging{}); err != nil || !spec.Encrypted {
			t.Errorf("%v: encrypted %v, error %v", class, spec.Encrypted, err)
		}
	}
}

var refusedClasses = map[string]params{
	`did you mean "encrypted"`:          {"encrypt": "true"},
	`did you mean "tagSpecification_1"`: {"tagSpecifcation_1": "a=b"},
	`"true" or "false"`:                 {"encrypted": "yes"},
	"whole number":                      {"iops": "3,000"},
	"no unit":                           {"throughput": "250MiB"},
	"gp3":                               {"type": "gp3, io2"},
	"use multi-az-1":                    {"configurationType": "multi-az"},
	"enabled or disabled":               {"trimOnAttach": "yes"},
	"same key":                          {"type": "gp2", "Type": "gp3"},
	"iops and iopsPerGB":                {"iops": "3000", "iopsPerGB": "10"},
	"needs iops":                        {"type": "io2"},
	"allowAutoIOPSPerGBIncrease":        {"type": "io2", "iopsPerGB": "1"},
	"125 to 750":                        {"throughput": "1000"},
	"100 to 300":                        {"volumeInitializationRate": "50"},
	"as mkfs takes it":                  {"blockSize": "4096 -F"},
	"needs ext4BigAlloc":                {"ext4ClusterSize": "16384"},
	"too long":                          {"type": strings.Repeat("x", 5000)},
	"key=value":                         {"tagSpecification_1": "team"},
	`"CSIVolumeName" is reserved`:       {"tagSpecification_1": "CSIVolumeName=x"},
	`cluster" is reserved`:              {"tagSpecification_1": "ebs.csi.aws.com/cluster=x"},
	"256 characters":                    {"tagSpecification_1": "a=" + strings.Repeat("x", 257)},
	"control character":                 {"tagSpecification_1": "a=\x1b[2J"},
	"PVCNmae":                           {"tagSpecification_1": "a={{ .PVCNmae }}"},
	"not supported in tags":             {"tagSpecification_1": "a={{ html .PVName }}"},
	"range, template and block":         {"tagSpecification_1": "a={{ if 1 }}{{ range 9999999999 }}{{ end }}{{ end }}"},
	"too much text":                     {"tagSpecification_1": `a={{ $a := "x" }}` + strings.Repeat(`{{ $a = print $a $a }}`, 60)},
	"2048 bytes":                        {"tagSpecification_1": `a={{ printf "%999999d" 1 }}`},
	"has no field 3":                    {"tagSpecification_1": `a={{ field "-" 3 .PVName }}`},
}

func TestRefusedClassSaysWhy(t *testing.T) {
	for says, class := range refusedClasses {
		if _, err := specOf(t.Context(), 10, class, nil, Tagging{}); KindOf(err) != Invalid || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want an Invalid error with %q", err, says)
		}
	}
	if _, err := ParseClass(nil, params{"tagDeletion_1": "a"}); KindOf(err) != Invalid {
		t.Errorf("tagDeletion at creation: got %v", err)
	}
}

func TestVolumeTags(t *testing.T) {
	tagging := Tagging{ClusterID: "prod"}
	if err := tagging.AddExtra(" env = {{ .PVCNamespace }},,shared=extra"); err != nil {
		t.Fatal(err)
	}
	spec, err := specOf(t.Context(), 10, params{
		keys.ParameterClaimName: "data-pg-0", keys.ParameterClaimNamespace: "db", keys.ParameterPVName: "pvc-1",
		"iopsPerGB": "400", "allowAutoIOPSIncreaseOnModify": "true",
		"tagSpecification_1": "shared=class",
		"TAGSPECIFICATION_2": `app={{ .PVCName | field "-" 1 | toUpper }}={{ .PVCName | substring 0 4 }}`,
		"tagSpecification_3": `at={{ index "-" .PVCName }},{{ lastIndex "-" .PVCName }},{{ contains "pg" .PVCName }}`,
	}, nil, tagging)
	want := params{
		"CSIVolumeName": "pvc-1", "ebs.csi.aws.com/cluster": "true", "ebs.csi.aws.com/cluster-name": "prod",
		"kubernetes.io/cluster/prod": "owned", "KubernetesCluster": "prod", "Name": "prod-dynamic-pvc-1",
		"kubernetes.io/created-for/pvc/name": "data-pg-0", "kubernetes.io/created-for/pvc/namespace": "db", "kubernetes.io/created-for/pv/name": "pvc-1",
		"ebs.csi.aws.com/IOPSPerGb": "400", "ebs.csi.aws.com/AllowAutoIOPSIncreaseOnModify": "true",
		"env": "db", "shared": "extra", "app": "PG=data", "at": "4,7,true",
	}
	if diff := cmp.Diff(want, spec.Tags); err != nil || diff != "" {
		t.Errorf("error %v; tags (-want +got):\n%s", err, diff)
	}
}

func TestWarnOnInvalidTagLeavesItOut(t *testing.T) {
	var notices []Notice
	ctx := WithListener(t.Context(), func(n Notice) { notices = append(notices, n) })
	spec, err := specOf(ctx, 1, params{"tagSpecification_1": "aws:x=1", "tagSpecification_2": "ok=1"}, nil, Tagging{WarnOnInvalid: true})
	if err != nil || len(spec.Tags) != 3 || spec.Tags["ok"] != "1" || len(notices) != 1 {
		t.Errorf("tags %v, notices %v, error %v", spec.Tags, notices, err)
	}
}

func TestSnapshotClass(t *testing.T) {
	tagging := Tagging{ClusterID: "prod", Extra: params{"literal": "{{ .PVName }}", "shared": "extra"}}
	spec, err := ParseSnapshot(t.Context(), "s", "vol-1", params{
		"csi.storage.k8s.io/volumesnapshot/name": "nightly", "tagSpecification_1": "shared={{ .VolumeSnapshotName }}",
	}, tagging)
	want := params{
		"CSIVolumeSnapshotName": "s", "ebs.csi.aws.com/cluster": "true", "ebs.csi.aws.com/cluster-name": "prod",
		"kubernetes.io/cluster/prod": "owned", "Name": "prod-dynamic-s", "literal": "{{ .PVName }}", "shared": "nightly",
	}
	if diff := cmp.Diff(want, spec.Tags); err != nil || diff != "" {
		t.Errorf("error %v; tags (-want +got):\n%s", err, diff)
	}
	for says, class := range map[string]params{
		"needs lockMode":       {"lockDuration": "1"},
		"one of lockDuration":  {"lockMode": "governance"},
		"lockMode: compliance": {"lockMode": "governance", "lockDuration": "1", "lockCoolOffPeriod": "1"},
		"RFC 3339":             {"lockMode": "governance", "lockExpirationDate": "01/02/2030"},
		`"lockMode"?`:          {"lockMod": "governance"},
	} {
		if _, err := ParseSnapshot(t.Context(), "s", "vol-1", class, tagging); KindOf(err) != Invalid || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want an Invalid error with %q", err, says)
		}
	}
}

func TestAttributesReachTheNode(t *testing.T) {
	class, err := ParseClass(params{"BlockSize": "4096", "ext4BigAlloc": "TRUE", "ext4ClusterSize": "16k", "blockAttachUntilInitialized": "true"}, nil)
	if err != nil {
		t.Fatal(err)
	}
	context := class.Attributes.Context()
	want := params{"blocksize": "4096", "ext4bigalloc": "true", "ext4clustersize": "16384", "blockattachuntilinitialized": "true"}
	if diff := cmp.Diff(want, context); diff != "" {
		t.Error(diff)
	}
	context["storage.kubernetes.io/csiProvisionerIdentity"] = "someone else's"
	if got, err := ParseAttributes(context); err != nil || got != class.Attributes {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, fs := range []Filesystem{"", XFS} {
		if class.Attributes.Check(fs) == nil {
			t.Errorf("ext4 options pass for %q", fs)
		}
	}
}

// FuzzParameters holds that a parameter is refused as invalid or gives a volume that EBS can make, and that case and spaces change nothing.
func FuzzParameters(f *testing.F) {
	for _, class := range refusedClasses {
		for key, value := range class {
			f.Add(key, value, int64(10))
		}
	}
	f.Add("iopsPerGB", "2147483647", int64(65536))
	f.Fuzz(func(t *testing.T, key, value string, gib int64) {
		gib = 1 + (gib&0xffff)%16384
		spec, err := specOf(t.Context(), gib, params{key: value}, nil, Tagging{})
		if kind := KindOf(err); err != nil && kind != Invalid && kind != OutOfRange {
			t.Fatalf("error %v has kind %v", err, kind)
		}
		if l, known := typeLimits[spec.Type]; known && err == nil && (int64(spec.SizeGiB) != gib || spec.IOPS < 0 || spec.IOPS > l.maxIOPS || spec.Throughput > l.maxThroughput) {
			t.Fatalf("%q=%q gives %+v", key, value, spec.Settings)
		}
		if err == nil && len(key)+len(value) < maxParameterBytes/2 {
			typed, err := specOf(t.Context(), gib, params{" " + strings.ToLower(key): value + " "}, nil, Tagging{})
			if err != nil || typed.Settings != spec.Settings || typed.Encrypted != spec.Encrypted {
				t.Fatalf("as typed: %+v, %v; clean: %+v", typed, err, spec)
			}
		}
		_, mutation := ParseMutation(params{key: value})
		_, snapshot := ParseSnapshot(t.Context(), "s", "vol-1", params{key: value}, Tagging{})
		_, attributes := ParseAttributes(params{key: value})
		for _, err := range []error{mutation, snapshot, attributes} {
			if err != nil && KindOf(err) != Invalid {
				t.Fatalf("error %v is not Invalid", err)
			}
		}
	})
}

func FuzzTemplate(f *testing.F) {
	for _, seed := range []string{`{{ .PVName }}`, `{{ substring 3 1 .PVName }}`, `{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}`,
		`{{ define "value" }}{{ range 9 }}{{ end }}{{ end }}`, `{{ printf "%[1]*d" 99999 }}`, `{{ with 1 }}{{ else }}{{ range 1 }}{{ end }}{{ end }}`, `{{`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		tags, err := tagTemplates{"key": text}.render(t.Context(), owner{PVName: "pvc-1"}, false)
		if err == nil {
			err = CheckTag("key", tags["key"])
		} else if ReasonOf(err) == InvalidTag {
			return
		}
		if err != nil {
			t.Fatal(err)
		}
	})
}
