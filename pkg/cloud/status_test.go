package cloud

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/pkg/volume"
)

func TestStatusesAreBatchedAndSurviveDeletedVolumes(t *testing.T) {
	for name, c := range map[string]struct {
		// message words the refusal of the unknown ids. If nil, it names them all.
		message   func(first string) string
		mostCalls int
	}{
		"all are named": {nil, 3},
		"one is named":  {func(first string) string { return fmt.Sprintf("The volume '%s' does not exist.", first) }, 9},
		"none is named": {func(string) string { return "A volume does not exist." }, 9},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				sim, metrics := ec2sim.New(ec2sim.Config{}), prometheus.NewRegistry()
				defer sim.Close()
				var ids []volume.ID
				var deleted []string
				for i := range 50 {
					deleted = append(deleted, sim.AddVolume(ec2sim.Volume{}).ID)
					sim.UpdateVolume(deleted[i], func(v *ec2sim.Volume) { v.State = ec2sim.Deleted })
					ids = append(ids, volume.ID(deleted[i]))
				}
				for range 1100 {
					ids = append(ids, volume.ID(sim.AddVolume(ec2sim.Volume{Impaired: true}).ID))
				}
				sim.Intercept(func(call ec2sim.Call) ec2sim.Fault {
					if i := slices.IndexFunc(deleted, call.Names); i >= 0 && c.message != nil && call.Action == "DescribeVolumeStatus" {
						return ec2sim.Fault{Code: string(codeNoVolume), Message: c.message(deleted[i])}
					}
					return ec2sim.Fault{}
				})
				ebs := New(Config{Endpoint: "http://127.0.0.1", Metrics: metrics, AWS: aws.Config{
					Region: sim.Region(), HTTPClient: &http.Client{Transport: sim}, Credentials: credentials.NewStaticCredentialsProvider("key", "secret", ""),
				}})
				turns := 0
				found, err := ebs.PacedStatuses(t.Context(), ids, func(context.Context) error { turns++; return nil })
				if last := found[ids[len(ids)-1]]; err != nil || len(found) != 1100 || last.IO != volume.IODisabled {
					t.Errorf("it found %d, the last as %+v: %v", len(found), last, err)
				}
				if calls := len(sim.Calls()); calls > c.mostCalls || calls != turns {
					t.Errorf("it made %d calls in %d turns, want at most %d", calls, turns, c.mostCalls)
				}
				if got := readPriorities(t, metrics); !slices.Equal(got, []string{"background"}) {
					t.Errorf("the reads had the priorities %q", got)
				}
			})
		})
	}
}

func readPriorities(t *testing.T, metrics prometheus.Gatherer) (priorities []string) {
	families, err := metrics.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			for _, label := range m.GetLabel() {
				if label.GetName() == "priority" && !slices.Contains(priorities, label.GetValue()) {
					priorities = append(priorities, label.GetValue())
				}
			}
		}
	}
	return priorities
}
