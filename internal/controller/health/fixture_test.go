package health

import (
	"context"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/record"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

type fixture struct {
	t   *testing.T
	api *kubetest.API
	sim *ec2sim.Sim
	// lease is held by the replica that has put into it.
	lease       chan struct{}
	events, log *lines
}

type replica struct {
	csi.ControllerServer
	metrics *prometheus.Registry
	stop    func()
}

// lines collects Events, in their order, or a log.
type lines struct {
	record.EventRecorder
	mu  sync.Mutex
	all []string
}

func (l *lines) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all = append(l.all, string(line))
	return len(line), nil
}

func (l *lines) Event(object runtime.Object, eventType, reason, message string) {
	name, _ := meta.NewAccessor().Name(object)
	_, _ = l.Write([]byte(name + " " + eventType + " " + reason + ": " + message))
}

func (l *lines) take() (all []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	all, l.all = l.all, nil
	return all
}

func withFixture(t *testing.T, test func(f *fixture)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, api: kubetest.New(t), sim: ec2sim.New(ec2sim.Config{}), lease: make(chan struct{}, 1), events: &lines{}, log: &lines{}}
		t.Cleanup(func() { _ = f.sim.Close() })
		test(f)
	})
}

func (f *fixture) cloud() *cloud.Cloud {
	return cloud.New(cloud.Config{Endpoint: "http://127.0.0.1", AWS: aws.Config{
		Region: f.sim.Region(), HTTPClient: &http.Client{Transport: f.sim}, Credentials: credentials.NewStaticCredentialsProvider("key", "secret", ""),
	}})
}

func (f *fixture) start(interval time.Duration) replica {
	r, ebs := replica{metrics: prometheus.NewPedanticRegistry()}, f.cloud()
	env := feature.Env{
		Inventory: inventory.New(f.api.Clientset, f.api.Client), Events: f.events, Log: slog.New(slog.NewTextHandler(f.log, nil)), Metrics: r.metrics,
	}
	runner := feature.NewRunner(env, driver.ControllerConfig{Cloud: ebs}, (&Feature[*cloud.Cloud]{interval}).Setup(env, ebs))
	r.ControllerServer, r.stop = runner.Service, kubetest.Start(f.t, func(ctx context.Context) { runner.Run(ctx, f.lead) })
	kubetest.Pass(time.Second)
	return r
}

func (f *fixture) lead(ctx context.Context, _ string, work func(context.Context)) {
	select {
	case f.lease <- struct{}{}:
		work(ctx)
		<-f.lease
	case <-ctx.Done():
	}
}

func (f *fixture) bind(name, id string) (*corev1.PersistentVolume, *corev1.PersistentVolumeClaim) {
	pv, claim := kubetest.Bound(name, volume.ID(id))
	f.api.Put(pv)
	f.api.Put(claim)
	return pv, claim
}

// add makes a claim with an attached volume.
func (f *fixture) add(name string, v ec2sim.Volume) string {
	id := f.sim.AddVolume(v).ID
	f.must(f.sim.Attach(id, f.sim.AddInstance(ec2sim.Instance{}).ID, "/dev/xvdaa"))
	f.bind(name, id)
	return id
}

func (f *fixture) addMultiAZ(name string) string {
	return f.add(name, ec2sim.Volume{StandbyZone: f.sim.Zones()[1].Name, Replication: ec2sim.InSync})
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// wantEvents lets time pass, and checks how each Event since the last check begins.
func (f *fixture) wantEvents(after time.Duration, want ...string) {
	f.t.Helper()
	kubetest.Pass(after)
	if got := f.events.take(); !slices.EqualFunc(got, want, strings.HasPrefix) {
		f.t.Errorf("the Events are %q, want %q", got, want)
	}
}

// series returns the values of a metric by its labels' values, in the order of their names. It leaves out zeros.
func (f *fixture) series(r replica, name string) map[string]float64 {
	families, err := r.metrics.Gather()
	f.must(err)
	values := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			var labels []string
			for _, label := range m.GetLabel() {
				labels = append(labels, label.GetValue())
			}
			if value := m.GetGauge().GetValue(); family.GetName() == name && value != 0 {
				values[strings.Join(labels, " ")] = value
			}
		}
	}
	return values
}

func describeHealth(all ...*csi.VolumeHealth) (described []string) {
	for _, health := range all {
		for _, entry := range health.GetHealthStatuses() {
			described = append(described, health.GetVolumeId()+" "+entry.GetStatus().String()+" "+entry.GetReason())
		}
	}
	return described
}

func (f *fixture) list(service csi.ControllerServer) []string {
	f.t.Helper()
	reply, err := service.ControllerListVolumeHealth(f.t.Context(), &csi.ControllerListVolumeHealthRequest{})
	f.must(err)
	return describeHealth(reply.GetEntries()...)
}
