package cluster

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The names of the nodes. The first two are in Zone. Node3 is in Zone2, if Options.SecondZone asks for it.
const (
	Node1 = "node1"
	Node2 = "node2"
	Node3 = "node3"
)

var nodeZones = map[string]string{Node1: Zone, Node2: Zone, Node3: Zone2}

func (o Options) nodeNames() []string {
	if o.SecondZone {
		return []string{Node1, Node2, Node3}
	}
	return []string{Node1, Node2}
}

// A machine is a node's namespaces, in which containerd and kubelet run.
type machine struct {
	sandbox
	Name       string
	Zone       string
	IP         string
	InstanceID string

	instanceType string
	imds         atomic.Pointer[http.Handler]
	pid          atomic.Int64
}

func (s *testbed) addMachine(number int, name string) (*machine, error) {
	where, err := newSandbox(s.network + "-" + name)
	if err != nil {
		return nil, err
	}
	m := &machine{sandbox: where, Name: name, Zone: nodeZones[name], IP: fmt.Sprintf("10.77.0.1%d", number)}
	s.machines = append(s.machines, m)
	pods := fmt.Sprintf("10.78.%d.0/24", number)
	return m, errors.Join(
		s.shell(fmt.Sprintf(`
			ip link add %[1]s master br0 up type veth peer eth0 netns %[2]s
			ip route add %[3]s via %[4]s`, name, m.network, pods, m.IP)),
		m.shell(fmt.Sprintf(`
			ip link set lo up
			ip link set eth0 up
			ip address add %s/24 dev eth0
			ip route add default via %s
			echo 1 >/proc/sys/net/ipv4/ip_forward`, m.IP, controlPlaneIP)),
		m.write(map[string]string{
			"node.sh":                        config("node.sh"),
			"lib/config/containerd.toml":     config("containerd.toml"),
			"lib/config/kubelet.yaml":        config("kubelet.yaml"),
			"lib/config/kubelet.d/test.conf": "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n" + s.options.Kubelet,
			"lib/config/tls.crt":             s.certificate,
			"lib/config/kubeconfig":          kubeconfig(name, "", "tls.crt"),
			"lib/config/cni/pods.conflist": fmt.Sprintf(`{"cniVersion": "0.4.0", "name": "pods", "plugins": [
				{"type": "ptp", "ipam": {"type": "host-local", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}]}}]}`, pods),
		}),
		m.makeLoopNodes(),
		linkStore(imageStore, m.path("lib/containerd")),
	)
}

// makeLoopNodes covers whichever number the kernel gives to kubelet's next loop device.
func (m *machine) makeLoopNodes() error {
	const loopMajor, count = 7, 256
	err := os.Mkdir(m.path("dev"), 0o755)
	for minor := uint32(0); minor < count && err == nil; minor++ {
		err = unix.Mknod(m.path(fmt.Sprint("dev/loop", minor)), unix.S_IFBLK|0o600, int(unix.Mkdev(loopMajor, minor)))
	}
	return err
}

// linkStore gives a node its own containerd store without copying an image: layers and blobs never change, so they are links.
func linkStore(from, to string) error {
	return fs.WalkDir(os.DirFS(from), ".", func(name string, entry fs.DirEntry, err error) error {
		source, target := filepath.Join(from, name), filepath.Join(to, name)
		switch parent := filepath.Base(filepath.Dir(name)); {
		case err != nil:
			return err
		case parent == "snapshots" && entry.IsDir():
			if err := os.Symlink(source, target); err != nil {
				return err
			}
			return fs.SkipDir
		case parent == "sha256":
			return os.Symlink(source, target)
		case entry.IsDir():
			return os.MkdirAll(target, 0o711)
		}
		content, err := os.ReadFile(source)
		if err != nil {
			return err
		}
		return os.WriteFile(target, content, 0o600)
	})
}

// boot starts containerd. Kubelet waits for startKubelet, so that it need not back off while the API server starts.
func (m *machine) boot() error {
	cmd := exec.Command("bash", "node.sh", m.Name, "--node-ip="+m.IP, "--provider-id=aws:///"+m.Zone+"/"+m.InstanceID,
		fmt.Sprintf("--node-labels=%s=%s,%s=%s,%s=%s", corev1.LabelTopologyRegion, Region, corev1.LabelTopologyZone, m.Zone, corev1.LabelInstanceTypeStable, m.instanceType))
	if err := m.daemon("boot", cmd, unix.CLONE_NEWPID|unix.CLONE_NEWNS|unix.CLONE_NEWUTS|unix.CLONE_NEWIPC|unix.CLONE_NEWCGROUP); err != nil {
		return err
	}
	m.pid.Store(int64(cmd.Process.Pid))
	return nil
}

func (m *machine) startKubelet() error {
	return m.write(map[string]string{"lib/config/start-kubelet": ""})
}

func (m *machine) ctr(ctx context.Context, args ...string) error {
	flags := []string{"--address", m.path("run/containerd/containerd.sock"), "--namespace", "k8s.io"}
	cmd := exec.CommandContext(ctx, "ctr", append(flags, args...)...)
	cmd.Dir = checkout
	_, err := m.run(cmd)
	return err
}

func (m *machine) loadImages(ctx context.Context, archives []string) error {
	err := poll(ctx, "containerd runs on "+m.Name, func() error { return m.ctr(ctx, "version") })
	for _, archive := range archives {
		if err == nil {
			err = m.ctr(ctx, "images", "import", archive)
		}
	}
	return err
}

func (s *testbed) waitForNode(ctx context.Context, name string) error {
	return poll(ctx, name+" is ready", func() error {
		node, err := s.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		for _, taint := range node.Spec.Taints {
			if strings.HasPrefix(taint.Key, "node.kubernetes.io/") {
				return fmt.Errorf("it has the taint %s", taint.Key)
			}
		}
		return nil
	})
}

func (m *machine) enter(ctx context.Context, script string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "nsenter", "--all", "--target", strconv.FormatInt(m.pid.Load(), 10), "sh", "-ec", script)
	cmd.Env = append(cmd.Environ(), "TMPDIR=/run")
	return cmd
}

// A Node is one machine of a cluster. It shares the host's files but for /dev, /run, /var/lib and /var/log.
type Node struct {
	*machine
	c *Cluster
}

// Node returns the node of a name.
func (c *Cluster) Node(name string) Node {
	c.t.Helper()
	for _, m := range c.machines {
		if m.Name == name {
			return Node{m, c}
		}
	}
	c.t.Fatalf("there is no node %q", name)
	return Node{}
}

// OtherNode returns Node2 for Node1, and Node1 for any other.
func OtherNode(name string) string {
	if name == Node1 {
		return Node2
	}
	return Node1
}

// Run runs a shell script on the node and returns its output.
func (n Node) Run(script string) string {
	n.c.t.Helper()
	out, err := n.TryRun(script)
	n.c.Must(err)
	return out
}

// TryRun is Run for a script that may fail, or for another goroutine than the test's.
func (n Node) TryRun(script string) (string, error) {
	return n.run(n.enter(n.c.t.Context(), script))
}

// LoadImage gives the node an image archive, whose path starts at the checkout.
func (n Node) LoadImage(archive string) {
	n.c.t.Helper()
	n.c.Must(n.loadImages(n.c.t.Context(), []string{archive}))
}

// Spawn starts a shell script on the node, and returns when it has printed a line. It runs until kill is called.
func (n Node) Spawn(script string) (kill func()) {
	n.c.t.Helper()
	cmd := n.enter(context.Background(), script)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	n.c.Must(err)
	n.c.Must(n.start(cmd, 0))
	kill = sync.OnceFunc(func() {
		_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL)
		_ = cmd.Wait() // it was killed
	})
	n.c.t.Cleanup(kill)
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		kill()
		n.c.t.Fatalf("the script on %s ended before it printed a line: %s", n.Name, &stderr)
	}
	return kill
}

// RestartKubelet kills kubelet, which comes back at once. Containers keep running.
func (n Node) RestartKubelet() {
	n.c.t.Helper()
	n.c.mustBeFresh()
	n.Run("kill -KILL $(cat /run/kubelet.pid)")
}

// Kill ends every process of the node at once. The simulator's instance is left as it is.
func (n Node) Kill() {
	n.c.t.Helper()
	n.c.mustBeFresh()
	n.c.Must(removeCgroup(n.cgroup))
}

// Terminate kills the node and terminates its instance.
func (n Node) Terminate() {
	n.c.t.Helper()
	n.c.mustBeFresh()
	n.c.Must(n.c.terminate(n.machine))
}

// Log returns a file of the node's /var/log, or nothing if it has none. The node may be dead or cut off.
func (n Node) Log(name string) string {
	n.c.t.Helper()
	content, err := os.ReadFile(n.path("log", name))
	if !errors.Is(err, fs.ErrNotExist) {
		n.c.Must(err)
	}
	return string(content)
}

// Boot starts a killed node again, with its disks and its /var.
func (n Node) Boot() {
	n.c.t.Helper()
	n.c.Must(n.boot())
}

// Replace starts a killed node again as a new instance with the same name. Its Node object is left as it is.
func (n Node) Replace() {
	n.c.t.Helper()
	n.c.Must(os.RemoveAll(n.path("lib/kubelet")))
	n.c.launch(n.machine)
	n.Boot()
}

// Disconnect silently drops all packets between the node and the rest, EC2 included, until reconnect is called.
func (n Node) Disconnect() (reconnect func()) {
	n.c.t.Helper()
	n.c.mustBeFresh()
	n.c.Must(n.c.shell("ip link set " + n.Name + " nomaster"))
	return func() { n.c.Must(n.c.shell("ip link set " + n.Name + " master br0")) }
}
