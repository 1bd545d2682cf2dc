// Package cluster runs real Kubernetes clusters of two or three nodes, with Cleat installed against the simulator, for tests/e2e.
//
// A test takes a namespace of the [Shared] cluster, or a [Fresh] cluster if it disturbs or counts anything
// cluster-wide. Both make the test parallel. Methods fail the test, unless they return an error.
// A failed test keeps the cluster's logs under out/e2e.
//
//	c := cluster.Shared(t)
//	c.CreateClaim(cluster.Claim{Name: "data"})
//	c.RunPod(cluster.Pod{Name: "app", Claim: "data"})
//	c.Exec("app", "echo hello >/data/file")
package cluster

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
)

// Options describe a fresh cluster. The zero value is the shipped install.
type Options struct {
	Install Install
	// NoInstall leaves installing to the test: see Cluster.Install.
	NoInstall bool
	// Predecessor installs a stand-in for aws-ebs-csi-driver in place of Cleat. It makes, attaches and mounts volumes while its pods run.
	Predecessor bool
	// SecondZone adds Node3 in Zone2.
	SecondZone bool
	// Snapshots adds the CRDs of snapshots and group snapshots, and snapshot-controller. The shared cluster has them.
	Snapshots bool
	// NoGroupSnapshots leaves the CRDs of group snapshots out, as most clusters do.
	NoGroupSnapshots bool
	// Kubelet is YAML that overrides fields of the kubelets' configuration, such as "syncFrequency: 1h".
	Kubelet               string
	APIServerArgs         []string
	ControllerManagerArgs []string
	// EC2 edits the simulator's settings before the driver starts. By default its latencies are a quarter of the
	// typical ones, each read lags by up to MaxReadLag, and a modification optimizes for 3 to 6 s.
	EC2 func(*ec2sim.Settings)
	// Instance is the model of the nodes' instances, for their Type, Metadata and so on.
	Instance ec2sim.Instance
	// Images are further image archives for all nodes. Paths start at the checkout.
	Images []string
}

// DefaultKubeletTimers is a value for Options.Kubelet that undoes the shorter waits that the test cluster has.
const DefaultKubeletTimers = `
nodeStatusUpdateFrequency: 10s
crashLoopBackOff: {maxContainerRestartPeriod: 5m}
`

// A Cluster is one test's view of a cluster: names without a namespace are in the test's own.
type Cluster struct {
	*testbed
	Namespace string

	t     testing.TB
	fresh bool
}

// slots bounds the clusters that run at once. CLEAT_CLUSTERS sets their number.
var slots = sync.OnceValue(func() chan struct{} {
	count, err := strconv.Atoi(os.Getenv("CLEAT_CLUSTERS"))
	if err != nil || count < 1 {
		count = min(runtime.NumCPU()+1, 6)
	}
	return make(chan struct{}, count)
})

// A testbedRef starts a testbed for its first user and stops it after the last.
type testbedRef struct {
	options Options

	mu      sync.Mutex
	users   int
	testbed *testbed
	err     error
}

var shared = &testbedRef{options: Options{Snapshots: true}}

// Shared gives the test a namespace in the cluster that undisruptive tests use together.
func Shared(t *testing.T) *Cluster {
	t.Helper()
	return Cluster{testbed: shared.acquire(t)}.inNewNamespace(t)
}

// Fresh gives the test a cluster of its own, when there is room for one.
func Fresh(t *testing.T, options Options) *Cluster {
	t.Helper()
	return Cluster{testbed: (&testbedRef{options: options}).acquire(t), fresh: true}.inNewNamespace(t)
}

// ForBenchmark gives a benchmark a cluster of its own. Run it with `make e2e-bench`.
// Options.EC2 starts from the EC2 of `make bench`: typical latencies, and reads that do not lag.
func ForBenchmark(b *testing.B, options Options) *Cluster {
	b.Helper()
	edit := options.EC2
	options.EC2 = func(s *ec2sim.Settings) {
		s.Latency, s.Staleness = ec2sim.TypicalLatency(), nil
		if edit != nil {
			edit(s)
		}
	}
	return Cluster{testbed: (&testbedRef{options: options}).acquire(b), fresh: true}.inNewNamespace(b)
}

// Run runs a subtest in a new namespace of the same cluster. The subtest may call t.Parallel.
func (c *Cluster) Run(name string, test func(t *testing.T, c *Cluster)) {
	c.t.Helper()
	c.t.(*testing.T).Run(name, func(t *testing.T) { test(t, c.inNewNamespace(t)) })
}

func (r *testbedRef) acquire(t testing.TB) *testbed {
	t.Helper()
	if imageArchive == "" {
		t.Skip("this tier runs with `make e2e`")
	}
	// Counting before t.Parallel lets all users sign up before the first can finish.
	r.mu.Lock()
	r.users++
	r.mu.Unlock()
	t.Cleanup(func() { r.release(t) })
	if test, ok := t.(*testing.T); ok {
		test.Parallel()
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.testbed == nil {
		slots() <- struct{}{}
		began := time.Now()
		r.testbed, r.err = startTestbed(context.Background(), r.options)
		t.Logf("starting the cluster took %s", time.Since(began).Round(100*time.Millisecond))
	}
	if r.err != nil {
		keepLogs(t, r.testbed)
		t.Fatal(r.err)
	}
	return r.testbed
}

func (r *testbedRef) release(t testing.TB) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.users--; r.users > 0 {
		return
	}
	t.Logf("the cluster used %s of CPU", r.testbed.cpuTime().Round(time.Second))
	if err := r.testbed.stop(); err != nil {
		t.Errorf("stopping the cluster: %v", err)
	}
	r.testbed = nil
	<-slots()
}

var (
	namespaces atomic.Int64
	notInName  = regexp.MustCompile(`[^a-z0-9]+`)
)

func slug(t testing.TB) string {
	return notInName.ReplaceAllString(strings.ToLower(strings.TrimPrefix(t.Name(), "Test")), "-")
}

func (c Cluster) inNewNamespace(t testing.TB) *Cluster {
	t.Helper()
	c.t, c.Namespace = t, fmt.Sprintf("%.40s-%d", slug(t), namespaces.Add(1))
	t.Cleanup(func() {
		if t.Failed() || os.Getenv("CLEAT_KEEP_LOGS") != "" {
			keepLogs(t, c.testbed)
		}
		c.Must(c.Client.CoreV1().Namespaces().Delete(context.Background(), c.Namespace, metav1.DeleteOptions{}))
	})
	_, err := c.Client.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: c.Namespace}}, metav1.CreateOptions{})
	c.Must(err)
	c.Must(c.write(map[string]string{"kubeconfigs/" + c.Namespace: kubeconfig("admin", c.Namespace, c.path("tls.crt"))}))
	c.Must(c.waitForAccount(t.Context(), c.Namespace))
	return &c
}

func keepLogs(t testing.TB, s *testbed) {
	dir, err := s.keepLogs(slug(t))
	t.Log("the cluster's logs are in", dir)
	if err != nil {
		t.Log("some are missing:", err)
	}
}

// Must fails the test on an error.
func (c *Cluster) Must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *Cluster) mustBeFresh() {
	c.t.Helper()
	if !c.fresh {
		c.t.Fatal("this would disturb other tests: use cluster.Fresh")
	}
}

// Command runs a program in the checkout, with an environment that leads to the test's namespace and the simulator.
// It returns the standard output, also with an error.
func (c *Cluster) Command(stdin, program string, args ...string) (string, error) {
	cmd := c.prepare(c.t.Context(), stdin, program, args...)
	cmd.Env = append(cmd.Env, "KUBECONFIG="+c.path("kubeconfigs", c.Namespace))
	return c.run(cmd)
}

// TryKubectl is Kubectl for a command that reads input or may fail.
func (c *Cluster) TryKubectl(stdin string, args ...string) (string, error) {
	return c.Command(stdin, "kubectl", args...)
}

// Kubectl runs kubectl and returns its output. Paths start at the checkout.
func (c *Cluster) Kubectl(args ...string) string {
	c.t.Helper()
	out, err := c.TryKubectl("", args...)
	c.Must(err)
	return out
}

// TryCleat is Cleat for a command that reads input or may fail. The error of a failure wraps an *exec.ExitError.
func (c *Cluster) TryCleat(stdin string, args ...string) (string, error) {
	return c.TryKubectl(stdin, append([]string{"cleat"}, args...)...)
}

// Cleat runs this checkout's `kubectl cleat`, as an administrator and with the simulator as EC2, and returns its output.
func (c *Cluster) Cleat(args ...string) string {
	c.t.Helper()
	out, err := c.TryCleat("", args...)
	c.Must(err)
	return out
}

// Apply applies YAML, in which $NAMESPACE stands for the test's: use it in the names of cluster-wide objects.
func (c *Cluster) Apply(manifest string) {
	c.t.Helper()
	_, err := c.TryKubectl(strings.ReplaceAll(manifest, "$NAMESPACE", c.Namespace), "apply", "--filename=-")
	c.Must(err)
}

// TryExec runs a shell script in a pod and returns its output.
func (c *Cluster) TryExec(pod, script string) (string, error) {
	return c.TryKubectl("", "exec", pod, "--", "sh", "-ec", script)
}

// Exec is TryExec for a script that must succeed.
func (c *Cluster) Exec(pod, script string) string {
	c.t.Helper()
	out, err := c.TryExec(pod, script)
	c.Must(err)
	return out
}
