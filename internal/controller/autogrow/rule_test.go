package autogrow

import (
	"strings"
	"testing"
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

type metadata = map[string]string

func TestRuleAsTyped(t *testing.T) {
	class := metadata{keyLimit: "1Ti", keyStep: "10 %", "unrelated.csi.example.com/limit": "x"}
	claim := metadata{"ebs.csi.aws.com/Auto-Grow-Limit": " 100.5 gib", keyThreshold: "2GB", keyInodeThreshold: "90%", keyMode: "act", keyHistory: ""}
	want := rule{limit: 100 * volume.GiB, threshold: amount{bytes: 2e9}, inodeThreshold: 0.9, step: amount{share: 0.1}}
	if got, err := parseRule(class, claim); err != nil || *got != want {
		t.Errorf("got %+v, %v", got, err)
	}
	if got, err := parseRule(nil, metadata{keyMode: "off"}); got != nil || err != nil {
		t.Errorf("with no rule: got %+v, %v", got, err)
	}
}

func TestMistypedRuleIsNeverGuessed(t *testing.T) {
	for _, c := range []struct{ key, value, says string }{
		{keyThreshold, "80", "such as 80%"},
		{keyThreshold, "0.8", "such as 80%"},
		{keyThreshold, "100%", "such as 80%"},
		{keyThreshold, "500m", "such as 10Gi"},
		{keyInodeThreshold, "1Gi", "inodes"},
		{keyStep, "-10%", "such as 25%"},
		{keyStep, "1.000Gi", "such as 25%"},
		{keyMaxStep, "2", "such as 100%"},
		{"ebs.csi.aws.com/auto-grow-maxstep", "2Gi", "did you mean " + keyMaxStep},
		{keyLimit, "1,5Ti", "at least 1Gi"},
		{keyLimit, "200%", "at least 1Gi"},
		{keyMode, "true", "off, report or act"},
		{keyLimit, "", "at least 1Gi"},
		{"ebs.csi.aws.com/autogrow-limit", "1Ti", "did you mean " + keyLimit},
		{"ebs.csi.aws.com/auto-grow-treshold", "80%", "did you mean " + keyThreshold},
		{"ebs.csi.aws.io/auto-grow-step", "10%", "did you mean " + keyStep},
		{"auto-grow-step", "10%", "did you mean " + keyStep},
	} {
		if _, err := parseRule(metadata{keyLimit: "1Ti"}, metadata{c.key: c.value}); err == nil || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s: %q: got %v, want %q", c.key, c.value, err, c.says)
		}
	}
	for _, noLimit := range []metadata{{keyStep: "10%"}, {keyMode: "act"}} {
		if _, err := parseRule(nil, noLimit); err == nil || !strings.Contains(err.Error(), keyLimit+" is required") {
			t.Errorf("%v: got %v", noLimit, err)
		}
	}
}

// Claims hold annotations like this one, so every later version must read it as it is spelled here.
func TestStoredHistory(t *testing.T) {
	const stored = "2020-01-02T03:04:05Z,2020-01-02T09:00:00Z"
	h := parseHistory(metadata{"ebs.csi.aws.com/auto-grow-history": stored}[keyHistory])
	if len(h) != 2 || !h[0].Equal(time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC)) || h.String() != stored {
		t.Errorf("%s reads as %v", stored, h)
	}
}
