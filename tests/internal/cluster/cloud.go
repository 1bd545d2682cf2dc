package cluster

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
)

// Where the instances are. Only Node3 is in Zone2.
const (
	Region = "us-east-1"
	Zone   = "us-east-1a"
	Zone2  = "us-east-1b"
)

// TrialAccessKey tells a trial's calls to EC2 from all others. It is also in config/fixtures.yaml.
const TrialAccessKey = "dummy-trial"

// MaxReadLag is how far EC2's reads lag at most, unless Options.EC2 changes that.
const MaxReadLag = 2 * time.Second

// These two are also in config/endpoints.yaml and config/redirect.yaml.
const (
	ec2Address = controlPlaneIP + ":8080"
	imdsPort   = ":1338"
)

func (s *testbed) startCloud() error {
	document, err := os.ReadFile(filepath.Join(checkout, "deploy", "iam", "policy.json"))
	if err != nil {
		return err
	}
	policy, err := ec2sim.ParsePolicy(document)
	if err != nil {
		return err
	}
	if err := os.Mkdir(s.path("disks"), 0o700); err != nil {
		return err
	}
	s.EC2 = ec2sim.New(ec2sim.Config{Seed: 1, Region: Region, DiskDir: s.path("disks")})
	s.EC2.Update(func(settings *ec2sim.Settings) {
		settings.Policy, settings.Latency = policy, ec2sim.TypicalLatency().Scale(0.25)
		settings.Latency.Optimize = ec2sim.Uniform(3*time.Second, 6*time.Second)
		settings.Staleness = ec2sim.Uniform(0, MaxReadLag)
		if s.options.EC2 != nil {
			s.options.EC2(settings)
		}
	})
	for _, m := range s.machines {
		s.launch(m)
		imds := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*m.imds.Load()).ServeHTTP(w, r) })
		if err := s.serve(m.sandbox, m.IP+imdsPort, imds); err != nil {
			return err
		}
	}
	return s.serve(s.sandbox, ec2Address, s.EC2)
}

// launch gives the machine a new instance.
func (s *testbed) launch(m *machine) {
	model := s.options.Instance
	model.Zone, model.DevDir = m.Zone, m.path("dev")
	instance := s.EC2.AddInstance(model)
	m.InstanceID, m.instanceType = instance.ID, instance.Type
	m.imds.Store(new(s.EC2.IMDS(instance.ID)))
}

func (s *testbed) serve(where sandbox, address string, handler http.Handler) error {
	listener, err := where.listen(address)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: handler}
	s.servers = append(s.servers, server)
	go func() { _ = server.Serve(listener) }() // until stopCloud
	return nil
}

func (s *testbed) stopCloud() (err error) {
	for _, server := range s.servers {
		err = errors.Join(err, server.Close())
	}
	if s.EC2 != nil {
		err = errors.Join(err, s.EC2.Close())
	}
	return err
}

func (s *testbed) callLog() (log []byte) {
	if s.EC2 == nil {
		return nil
	}
	for _, call := range s.EC2.Calls() {
		log = fmt.Appendf(log, "%s %s %v %s\n", call.Start.UTC().Format(time.StampMilli), call.Action, call.Resources, call.Code)
	}
	return log
}

// CallsFor returns the calls to EC2 that name a resource: all, or those of some actions.
func (c *Cluster) CallsFor(id string, actions ...string) []ec2sim.Call {
	return slices.DeleteFunc(c.EC2.Calls(actions...), func(call ec2sim.Call) bool { return !call.Names(id) })
}

// WaitNothingLeft waits until EC2 has no volume of the test's namespace, and Kubernetes no PV or VolumeAttachment of one.
func (c *Cluster) WaitNothingLeft() {
	c.t.Helper()
	c.Eventually("nothing is left of the test's volumes", func() error {
		for _, volume := range c.EC2.VolumesTagged("kubernetes.io/created-for/pvc/namespace", c.Namespace) {
			name := volume.Tags["CSIVolumeName"]
			if volume.State != ec2sim.Deleted {
				return fmt.Errorf("EC2 has %s of %s, which is %s", volume.ID, name, volume.State)
			}
			if err := Gone(c.Client.CoreV1().PersistentVolumes().Get(c.t.Context(), name, metav1.GetOptions{})); err != nil {
				return fmt.Errorf("the PV %s: %w", name, err)
			}
			if attachments := c.Attachments(name); len(attachments) > 0 {
				return fmt.Errorf("the PV %s has the VolumeAttachment %s", name, attachments[0].Name)
			}
		}
		return nil
	})
}
