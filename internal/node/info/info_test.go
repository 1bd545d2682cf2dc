//go:build linux

package info

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/server/instance"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

// lateSource knows the instance from a point in time on.
type lateSource struct{ from time.Time }

func (lateSource) String() string { return "late" }

func (s lateSource) Identity(context.Context) (instance.Identity, error) {
	if time.Now().Before(s.from) {
		return instance.Identity{}, errors.New("no providerID")
	}
	return instance.Identity{
		ID: "i-0123456789abcdef0", Type: "m5.large", Zone: "us-west-2a", Region: "us-west-2",
		OutpostARN: "arn:aws:outposts:us-west-2:111122223333:outpost/op-0123456789abcdef0",
	}, nil
}

func TestInstanceThatIsKnownLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := slog.New(slog.DiscardHandler)
		sys := newMachine()
		sys.addInterface(0)
		sys.addInterface(1)
		counter, err := newCounter(limitConfig{fixed: unset, reserved: unset, sys: sys, log: log})
		if err != nil {
			t.Fatal(err)
		}
		p := newProvider(instance.Sources{lateSource{time.Now().Add(time.Hour)}}, counter, log, prometheus.NewRegistry())
		go p.Run(t.Context()) //nolint:errcheck // Ready and Info show the outcome

		_, err = p.Info(t.Context())
		if volume.KindOf(err) != volume.Unavailable || !strings.Contains(err.Error(), "late: no providerID") || p.Ready() == nil {
			t.Fatalf("too early: got %v, readiness %v", err, p.Ready())
		}

		start := time.Now()
		if id, err := p.WaitForInstance(t.Context()); err != nil || id != "i-0123456789abcdef0" || time.Since(start) > time.Hour+lastRetry {
			t.Fatalf("after %v the instance is %q, %v", time.Since(start), id, err)
		}
		got, err := p.Info(t.Context())
		want := driver.NodeInfo{Instance: "i-0123456789abcdef0", MaxVolumes: 25, Topology: map[string]string{
			"topology.kubernetes.io/zone":         "us-west-2a",
			"topology.ebs.csi.aws.com/zone":       "us-west-2a",
			"kubernetes.io/os":                    "linux",
			"topology.ebs.csi.aws.com/partition":  "aws",
			"topology.ebs.csi.aws.com/region":     "us-west-2",
			"topology.ebs.csi.aws.com/account-id": "111122223333",
			"topology.ebs.csi.aws.com/outpost-id": "op-0123456789abcdef0",
		}}
		if diff := cmp.Diff(want, got); err != nil || p.Ready() != nil || diff != "" {
			t.Errorf("got %v, readiness %v (-want +got)\n%s", err, p.Ready(), diff)
		}
	})
}

func TestANodeThatMayBeOnAnOutpostSaysSo(t *testing.T) {
	t.Setenv("CSI_NODE_NAME", "worker")
	for outpost, labels := range map[string]map[string]string{
		"":     nil,
		"op-1": {keys.TopologyOutpostID: "op-1", keys.TopologyAccountID: "111122223333", keys.TopologyPartition: "aws"},
	} {
		var log strings.Builder
		p, err := New(Config{
			trialVolumes: defaultTrialVolumes,
			Log:          slog.New(slog.NewTextHandler(&log, nil)), limit: limitConfig{fixed: 1, reserved: unset},
			Instance: instance.Config{Sources: []string{"kubernetes"}, GetNode: func(context.Context, string) (*corev1.Node, error) {
				return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.NodeSpec{ProviderID: "aws:///us-west-2a/i-0123456789abcdef0"}}, nil
			}},
		})
		if err == nil {
			err = p.Run(t.Context())
		}
		if err != nil {
			t.Fatal(err)
		}
		got, err := p.Info(t.Context())
		if warned := strings.Contains(log.String(), keys.TopologyOutpostID); err != nil || got.Topology[keys.TopologyOutpostID] != outpost || warned != (outpost == "") {
			t.Errorf("got %+v, %v, and the log %s", got, err, &log)
		}
	}
}
