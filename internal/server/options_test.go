package server

import (
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestANumberMeansWhatWasTyped(t *testing.T) {
	for text, want := range map[string]int{"010": 10, "09": 9, " 7 ": 7, "-1": -1, "0": 0, "0x10": 16} { //nolint:gocritic // the spaces are the input
		fs := pflag.NewFlagSet("", pflag.ContinueOnError)
		got := fs.Int("limit", 99, "")
		if _, err := parse(fs, []string{"node"}, []string{"--limit=" + text}); err != nil || *got != want {
			t.Errorf("%q: got %d, %v; want %d", text, *got, err, want)
		}
	}
}

func TestKlogsFlagsDoNotStopTheStart(t *testing.T) {
	var o Options
	var warnings strings.Builder
	fs := pflag.NewFlagSet("", pflag.ContinueOnError)
	fs.SetOutput(&warnings)
	o.AddFlags(fs)
	args := []string{"--logtostderr", "node", "--vmodule=cloud=5", "--log-flush-frequency", "1s", "--log-json-split-stream=false", "--v=4"}
	if _, err := parse(fs, []string{"node"}, args); err != nil || o.Verbosity != 4 || strings.Count(warnings.String(), "has no effect") != 4 {
		t.Errorf("got %v, the level %d and the warnings %q", err, o.Verbosity, &warnings)
	}
}
