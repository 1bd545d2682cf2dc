package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
)

// A testbed is a running cluster with its simulator. Several tests may share one.
type testbed struct {
	sandbox
	// Client and Config are an administrator's. Config also serves to make other clients.
	Client *kubernetes.Clientset
	Config *rest.Config
	// EC2 is the simulator, which enforces deploy/iam/policy.json.
	EC2 *ec2sim.Sim

	options     Options
	certificate string
	machines    []*machine
	servers     []*http.Server

	stopPredecessor func()
	// restoreZones has the zones that a person has cut off.
	restoreZones map[string]func() error
}

var testbeds atomic.Int64

// startTestbed also returns the testbed with an error, so that its logs can be kept. The caller stops it.
func startTestbed(ctx context.Context, options Options) (*testbed, error) {
	s := &testbed{options: options, stopPredecessor: func() {}, restoreZones: map[string]func() error{}}
	var err error
	if s.sandbox, err = newSandbox(fmt.Sprint("cluster", testbeds.Add(1))); err != nil {
		return s, err
	}
	if err := s.configureControlPlane(); err != nil {
		return s, err
	}
	for i, name := range options.nodeNames() {
		if _, err := s.addMachine(i+1, name); err != nil {
			return s, err
		}
	}
	if err := s.startCloud(); err != nil {
		return s, err
	}

	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.startControlPlane(groupCtx) })
	for _, m := range s.machines {
		group.Go(func() error {
			if err := m.boot(); err != nil {
				return err
			}
			return m.loadImages(groupCtx, append([]string{imageArchive}, options.Images...))
		})
	}
	if err := group.Wait(); err != nil {
		return s, err
	}
	return s, s.bootstrap(ctx)
}

func (s *testbed) bootstrap(ctx context.Context) error {
	for _, m := range s.machines {
		if err := m.startKubelet(); err != nil {
			return err
		}
	}
	if _, err := s.command(ctx, config("fixtures.yaml"), "kubectl", "create", "--validate=false", "--filename=-"); err != nil {
		return err
	}
	if s.options.Snapshots {
		if err := s.startSnapshotController(ctx); err != nil {
			return err
		}
	}
	// The nodes come first, or the scheduler would put both controllers on the earliest one.
	for _, m := range s.machines {
		if err := s.waitForNode(ctx, m.Name); err != nil {
			return err
		}
	}
	switch {
	case s.options.Predecessor:
		if err := s.installPredecessor(ctx); err != nil {
			return err
		}
	case !s.options.NoInstall:
		if err := s.install(ctx, s.options.Install); err != nil {
			return err
		}
		if err := s.waitForDriver(ctx, keys.Driver{}); err != nil {
			return err
		}
	}
	return s.waitForAccount(ctx, "default")
}

func (s *testbed) startSnapshotController(ctx context.Context) error {
	create := []string{"create", "--validate=false", "--kustomize=" + snapshotCRDs}
	flags := []string{"--kubeconfig=kubeconfig", "--v=2", "--kube-api-qps=200", "--kube-api-burst=400"}
	if s.options.NoGroupSnapshots {
		create = create[:2]
		for _, kind := range []string{"volumesnapshotclasses", "volumesnapshotcontents", "volumesnapshots"} {
			create = append(create, "--filename="+filepath.Join(snapshotCRDs, "snapshot.storage.k8s.io_"+kind+".yaml"))
		}
		flags = append(flags, "--feature-gates=CSIVolumeGroupSnapshot=false") // or it waits 30 s for them
	}
	if _, err := s.command(ctx, "", "kubectl", create...); err != nil {
		return err
	}
	program := filepath.Join(os.Getenv("CLEAT_CACHE"), "sidecars", "snapshot-controller")
	return s.daemon("snapshot-controller", exec.Command(program, flags...), 0)
}

func (s *testbed) stop() error {
	s.stopPredecessor()
	var err error
	for _, m := range s.machines {
		err = errors.Join(err, removeCgroup(m.cgroup))
	}
	err = errors.Join(err, s.stopCloud())
	for _, m := range s.machines {
		err = errors.Join(err, m.remove())
	}
	return errors.Join(err, s.remove())
}

// cpuTime is what the cluster has cost. Unlike a test's duration, it hardly depends on what else runs.
func (s *testbed) cpuTime() time.Duration {
	total := s.sandbox.cpuTime()
	for _, m := range s.machines {
		total += m.cpuTime()
	}
	return total
}

// keepLogs copies all logs, the objects' last state and the calls to EC2 into out/e2e/NAME, and returns that path.
func (s *testbed) keepLogs(name string) (string, error) {
	dir := filepath.Join(checkout, "out", "e2e", name)
	if err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir, 0o755)); err != nil {
		return dir, err
	}
	keep := func(from sandbox, as string) error {
		_, err := s.run(exec.Command("cp", "-r", "--no-preserve=mode", from.path("log"), filepath.Join(dir, as)))
		return err
	}
	err := keep(s.sandbox, "control-plane")
	for _, m := range s.machines {
		err = errors.Join(err, keep(m.sandbox, m.Name))
	}
	for file, args := range map[string][]string{
		"objects.yaml": {"nodes,csinodes,pods,pvc,pv,volumeattachments,leases", "--output=yaml"},
		"events.txt":   {"events", "--sort-by=.metadata.creationTimestamp", "--output=wide"},
	} {
		out, getErr := s.command(context.Background(), "", "kubectl", append([]string{"get", "--all-namespaces", "--request-timeout=20s"}, args...)...)
		err = errors.Join(err, getErr, os.WriteFile(filepath.Join(dir, file), []byte(out), 0o644))
	}
	return dir, errors.Join(err, os.WriteFile(filepath.Join(dir, "ec2-calls.txt"), s.callLog(), 0o644))
}
