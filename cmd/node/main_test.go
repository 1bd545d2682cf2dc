//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/pflag"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	kubelet "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/testutil/testenv"
)

const (
	taintedNode = `{"apiVersion":"v1","kind":"Node",
		"metadata":{"name":"worker","uid":"u","labels":{"node.kubernetes.io/instance-type":"m7i.large"}},
		"spec":{"providerID":"aws:///us-east-1b/i-0123456789abcdef0","taints":[{"key":"ebs.csi.aws.com/agent-not-ready","effect":"NoExecute"},
			{"key":"cleat-trial.ebs.csi.aws.com/agent-not-ready","effect":"NoExecute"}]},
		"status":{"volumesAttached":[{"name":"kubernetes.io/csi/ebs.csi.aws.com^vol-0123456789abcdef0"},
			{"name":"kubernetes.io/csi/ebs.csi.aws.com^local-ebs://dev/xvdbz"},{"name":"kubernetes.io/csi/cleat-trial.ebs.csi.aws.com^vol-0123456789abcdef1"}]}}`
	registeredCSINode = `{"apiVersion":"storage.k8s.io/v1","kind":"CSINode","spec":{"drivers":[{"name":"ebs.csi.aws.com","allocatable":{"count":30}},
		{"name":"cleat-trial.ebs.csi.aws.com","allocatable":{"count":2}}]}}`
)

func serve(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// serveAPI writes a kubeconfig for an API that knows one tainted Node, and hands over the patches that it gets.
func serveAPI(t *testing.T, kubeconfig string) <-chan string {
	patches := make(chan string, 10)
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch r.Method + " " + r.URL.Path {
		case "PATCH /api/v1/nodes/worker":
			body, _ := io.ReadAll(r.Body)
			patches <- string(body)
			fmt.Fprint(w, taintedNode)
		case "GET /api/v1/nodes/worker":
			fmt.Fprint(w, taintedNode)
		case "GET /apis/storage.k8s.io/v1/csinodes/worker":
			fmt.Fprint(w, registeredCSINode)
		case "GET /api/v1/nodes":
			_ = json.NewEncoder(w).Encode(map[string]json.RawMessage{"type": []byte(`"ADDED"`), "object": []byte(taintedNode)})
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		default:
			http.NotFound(w, r)
		}
	})
	config := fmt.Sprintf("current-context: c\ncontexts: [{name: c, context: {cluster: c}}]\nclusters: [{name: c, cluster: {server: %q}}]", url)
	if err := os.WriteFile(kubeconfig, []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	return patches
}

func parse(t *testing.T, args ...string) options {
	var o options
	fs := pflag.NewFlagSet(program, pflag.ContinueOnError)
	o.addFlags(fs)
	if err := fs.Parse(args); err != nil {
		t.Fatal(err)
	}
	return o
}

func dial(t *testing.T, socket string) *grpc.ClientConn {
	connection, err := grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = connection.Close() })
	return connection
}

// isolate returns a directory for sockets, and the count of requests to an IMDS that never answers.
func isolate(t *testing.T) (string, *atomic.Int32) {
	dir, err := os.MkdirTemp("", "node")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	var requests atomic.Int32
	t.Setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", serve(t, func(_ http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		<-r.Context().Done()
	}))
	t.Setenv("CSI_NODE_NAME", "worker")
	for _, name := range []string{"AWS_REGION", "AWS_EC2_METADATA_DISABLED", "DISABLE_TAINT_WATCHER", "KUBERNETES_SERVICE_HOST"} {
		t.Setenv(name, "")
	}
	return dir, &requests
}

func TestJoinsTheClusterWhileIMDSIsSilent(t *testing.T) {
	joinCluster(t, keys.DriverName, 30, 0)
}

// Of the 30 slots, the other driver has one.
func TestATrialJoinsUnderItsOwnName(t *testing.T) {
	joinCluster(t, keys.TrialDriverName, 29, 1, "--driver-name="+keys.TrialDriverName, "--trial-volumes=100")
}

func joinCluster(t *testing.T, driver string, limit int64, taintIndex int, args ...string) {
	dir, imdsRequests := isolate(t)
	socket, kubeconfig := filepath.Join(dir, "csi.sock"), filepath.Join(dir, "kubeconfig")
	patches := serveAPI(t, kubeconfig)
	o := parse(t, append(args, "--endpoint=unix://"+socket, "--kubeconfig="+kubeconfig, "--reserved-volume-attachments=2",
		"--kubelet-registration-path="+socket, "--plugin-registration-path="+dir, "--windows-host-process=false", "--v=2")...)

	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		defer cancel()
		if err := run(ctx, "node", o); err != nil && !errors.Is(err, context.Canceled) {
			t.Error(err)
		}
	})
	defer running.Wait()
	defer cancel()

	registrar := kubelet.NewRegistrationClient(dial(t, filepath.Join(dir, driver+"-reg.sock")))
	plugin, err := registrar.GetInfo(ctx, &kubelet.InfoRequest{})
	if err != nil || plugin.GetName() != driver {
		t.Fatalf("got %v, %v", plugin, err)
	}
	node := csi.NewNodeClient(dial(t, plugin.GetEndpoint()))
	for range 3 {
		info, err := node.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
		if err != nil || info.GetNodeId() != "i-0123456789abcdef0" || info.GetMaxVolumesPerNode() != limit ||
			info.GetAccessibleTopology().GetSegments()["topology.kubernetes.io/zone"] != "us-east-1b" {
			t.Fatalf("got %v, %v", info, err)
		}
	}
	if n := imdsRequests.Load(); n > 1 || len(patches) > 0 {
		t.Fatalf("before registration: %d requests to IMDS and %d patches", n, len(patches))
	}
	if _, err := registrar.NotifyRegistrationStatus(ctx, &kubelet.RegistrationStatus{PluginRegistered: true}); err != nil {
		t.Fatal(err)
	}
	if patch := <-patches; strings.Count(patch, "remove") != 1 || !strings.Contains(patch, fmt.Sprintf(`{"op":"remove","path":"/spec/taints/%d"}`, taintIndex)) {
		t.Errorf("the patch is %s", patch)
	}
}

func TestBadSettingsStopTheStart(t *testing.T) {
	dir, _ := isolate(t)
	kubeconfig := filepath.Join(dir, "kubeconfig")
	serveAPI(t, kubeconfig)
	t.Setenv("DISABLE_TAINT_WATCHER", "perhaps")
	for want, args := range map[string][]string{
		"--state-dir is required":         {"node", "--endpoint=tcp://127.0.0.1:0"},
		"DISABLE_TAINT_WATCHER":           {"node", "--endpoint=" + dir + "/csi.sock", "--kubeconfig=" + kubeconfig},
		"needs the Kubernetes API":        {preStopHook},
		"--max-concurrent-formats=0":      {"node", "--max-concurrent-formats=0", "--endpoint=" + dir + "/csi.sock"},
		"--device-wait=0s":                {"node", "--device-wait=0", "--endpoint=" + dir + "/csi.sock"},
		"--trim-interval=-1h0m0s":         {"node", "--trim-interval=-1h", "--endpoint=" + dir + "/csi.sock"},
		"--trial-volumes=0":               {"node", "--trial-volumes=0", "--endpoint=" + dir + "/csi.sock"},
		"give a trial its own --endpoint": {"node", "--driver-name=" + keys.TrialDriverName, "--endpoint=" + dir + "/plugins/ebs.csi.aws.com/csi.sock"},
		"whose socket a trial would replace": {"node", "--driver-name=" + keys.TrialDriverName, "--endpoint=" + dir + "/csi.sock",
			"--plugin-registration-path=" + dir, "--kubelet-registration-path=" + dir + "/plugins/ebs.csi.aws.com/csi.sock"},
	} {
		if err := run(t.Context(), args[0], parse(t, args[1:]...)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want %q", args, err, want)
		}
	}
}

// Each of these costs megabytes on every node, and one careless import anywhere brings it in.
func TestLinksNothingHeavy(t *testing.T) {
	testenv.NeedTools(t, "go")
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	if err != nil {
		t.Fatal(err)
	}
	heavy := regexp.MustCompile(`(?m)^(k8s.io/client-go/(kubernetes|informers|discovery)|github.com/aws/aws-sdk-go-v2/(config|service/\w+))$`)
	if found := heavy.FindAllString(string(out), -1); len(found) > 0 {
		t.Errorf("the node plugin links %v; use internal/kube and internal/server/instance", found)
	}
}
