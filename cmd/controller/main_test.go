package main

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestFlagsAreCheckedAtStart(t *testing.T) {
	for flag, want := range map[string]string{
		`--extra-tags=a={{ .PVCName | field "-" 2 }}`:      "",
		"--extra-tags=a={{.Nope}}":                         "Nope",
		"--extra-tags=a=" + strings.Repeat("x", 300):       "the limit is 256",
		"--extra-volume-tags=aws:a=b":                      "reserved",
		"--k8s-tag-cluster-id=" + strings.Repeat("x", 128): "--k8s-tag-cluster-id",
		"--max-read-staleness=0":                           "more than zero",
		"--max-reads-per-second=NaN":                       "not possible",
	} {
		o, fs := options{features: newFeatures()}, pflag.NewFlagSet("", pflag.ContinueOnError)
		o.addFlags(fs)
		if err := fs.Parse([]string{flag}); err != nil {
			t.Fatal(err)
		}
		if err := o.validate(fs); (err == nil) != (want == "") || (err != nil && !strings.Contains(err.Error(), want)) {
			t.Errorf("%.40s: got %v, want %q", flag, err, want)
		}
	}
}
