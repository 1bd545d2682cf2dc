package binaries

import (
	"bytes"
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/testutil/testenv"
	"github.com/cleat/cleat/tests/internal/rig"
)

func TestCommandLine(t *testing.T) {
	rig.Need(t)
	for program, flag := range map[string]string{"controller": "--endpoint", "node": "--endpoint", "ec2sim": "--listen"} {
		for _, c := range []struct {
			argument string
			status   int
			output   string
		}{
			{"--help", 0, `(?s)Usage: .*` + flag},
			{"--version", 0, `^\S*` + program + ` \S+\n$`},
			{"--colour=red", 2, `unknown flag: --colour\nSee --help`},
			{"dance", 2, `"dance"`},
		} {
			cmd := exec.CommandContext(t.Context(), rig.Binary(program), c.argument)
			cmd.Env = []string{}
			out, _ := cmd.CombinedOutput()
			if got := cmd.ProcessState.ExitCode(); got != c.status || !regexp.MustCompile(c.output).Match(out) {
				t.Errorf("%s %s: status %d, want %d and %s:\n%s", program, c.argument, got, c.status, c.output, out)
			}
		}
	}
}

// A feature's flags are checked without Kubernetes too, before anything is contacted.
func TestTheControllerRefusesImpossibleFlags(t *testing.T) {
	rig.Need(t)
	for argument, wayOut := range map[string]string{
		"--max-reads-per-second=0":                  "use 0.5 to 1000",
		"--max-reads-per-second=NaN":                "use 0.5 to 1000",
		"--max-reads-per-second=Inf":                "use 0.5 to 1000",
		"--max-read-staleness=0s":                   "more than zero",
		"--deletion-hold=week":                      "72h or 7d",
		"--deletion-hold=7d":                        "no Kubernetes API",
		"--lost-zone-timeout=1s":                    "use 45s or more",
		"--lost-zone-timeout=5m":                    "also set --failover=act",
		"--drift-interval=1ms":                      "less than 1s",
		"--auto-grow-interval=1h":                   "use 1s to 5m",
		"--failover-force-detach-after=1s":          "use 10s or more",
		"--failover-stopped":                        "also set --failover=act",
		"--label-tags-allow=team":                   "also set --label-tags=act",
		"--driver-name=cleat-trial.ebs.csi.aws.com": "set --k8s-tag-cluster-id to cleat-trial",
	} {
		cmd := exec.CommandContext(t.Context(), rig.Binary("controller"), argument)
		cmd.Env = []string{"AWS_EC2_METADATA_DISABLED=true"}
		if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), wayOut) {
			t.Errorf("%s: %v, want a failure that says %q:\n%s", argument, err, wayOut, out)
		}
	}
}

func TestThePeersFlagsWork(t *testing.T) {
	t.Parallel()
	r := rig.Start(t)
	controller := r.Controller("controller", "--batching=true", "--logging-format=text", "--user-agent-extra=helm", "--v=2", "--k8s-tag-cluster-id=blue")
	node := rig.NewNode(t, r, ec2sim.Instance{}, "node", "--csi-mount-point-prefix=/var/lib/kubelet/plugins/kubernetes.io/csi/ebs.csi.aws.com/", "--logging-format=text", "--v=2")
	rig.Run(t, controller, node.Plugin)

	c := newClaim("ext4")
	ok(t, c.Create(t.Context(), controller))
	contains(t, r.Sim.Calls("CreateVolume")[0].UserAgent, "helm")
	contains(t, r.Sim.Volume(c.ID).Tags["KubernetesCluster"], "blue")
	info, err := node.NodeGetInfo(t.Context(), &csi.NodeGetInfoRequest{})
	ok(t, err)
	if info.GetNodeId() != node.ID || info.GetMaxVolumesPerNode() != 26 {
		t.Errorf("an m5.large named %s reports %v", node.ID, info)
	}
}

func TestTheEndpointFlagBeatsTheVariable(t *testing.T) {
	eachPlugin(t, func(t *testing.T, r *rig.Rig, p *rig.Plugin) {
		p.Args, p.Env["CSI_ENDPOINT"] = append(p.Args, "--endpoint=unix://"+p.Socket), "unix://"+r.Dir+"/other.sock"
		rig.Run(t, p)
		if _, err := os.Stat(r.Dir + "/other.sock"); err == nil {
			t.Error("the plugin also listens on CSI_ENDPOINT")
		}
	})
}

func TestAStaleSocketIsReplaced(t *testing.T) {
	eachPlugin(t, func(t *testing.T, _ *rig.Rig, p *rig.Plugin) {
		rig.Run(t, p)
		p.Kill()
		_, err := os.Stat(p.Socket)
		ok(t, err)
		rig.Run(t, p)
	})
}

func TestLogsMetricsAndACleanStop(t *testing.T) {
	eachPlugin(t, func(t *testing.T, _ *rig.Rig, p *rig.Plugin) {
		p.Args = append(p.Args, "--logging-format=json", "--v=4")
		rig.Run(t, p)
		wantPage(t, p, "/readyz", http.StatusOK)
		contains(t, wantPage(t, p, "/metrics", http.StatusOK), `cleat_csi_call_duration_seconds_count{code="OK",method="Probe"}`)
		ok(t, p.Stop())

		contains(t, p.Log(), `"method":"Probe"`)
		for line := range strings.Lines(p.Log()) {
			var record struct{ Level, Msg string }
			if err := json.Unmarshal([]byte(line), &record); err != nil || record.Msg == "" || record.Level == "ERROR" {
				t.Errorf("logged %s", line)
			}
		}
	})
}

func TestSIGTERMDoesNotWaitForAHungCall(t *testing.T) {
	t.Parallel()
	r := rig.Start(t)
	controller := r.Controller()
	rig.Run(t, controller)
	r.Sim.Stall(ec2sim.WorkCreate, "")
	arrived, result := r.Sim.Inject("CreateVolume", ec2sim.Fault{}), make(chan error, 1)
	go func() { result <- newClaim("ext4").Create(t.Context(), controller) }()
	<-arrived
	ok(t, controller.Stop())
	// Any other code would tell the provisioner that no volume was made.
	if err := <-result; status.Code(err) != codes.Unavailable && status.Code(err) != codes.Canceled {
		t.Errorf("the call that was cut off got %v", err)
	}
}

func TestSecretsReachNoLog(t *testing.T) {
	t.Parallel()
	testenv.NeedTools(t, "mount", "mkfs.ext4")
	const csiSecret, mountSecret = "hunter2-in-a-secret", "hunter3-in-a-mount-flag"
	r := rig.Start(t)
	controller, node := r.Controller("--v=10", "--aws-sdk-debug-log", freshReads), rig.NewNode(t, r, ec2sim.Instance{}, "--v=10")
	rig.Run(t, controller, node.Plugin)

	c := newClaim("ext4")
	c.Secrets, c.MountFlags = map[string]string{"password": csiSecret}, []string{"password=" + mountSecret}
	ok(t, c.Create(t.Context(), controller))
	ok(t, c.Attach(t.Context(), controller, node.ID))
	if c.Stage(t.Context(), node) == nil {
		t.Error("ext4 was mounted with an option that it does not have")
	}
	c.MountFlags = nil
	ok(t, c.Mount(t.Context(), node))

	logs := controller.Log() + node.Log()
	contains(t, logs, "CreateVolume", "NodeStageVolume", "stripped")
	for line := range strings.Lines(logs) {
		for _, secret := range []string{csiSecret, mountSecret, rig.SecretKey, rig.SessionToken} {
			if strings.Contains(line, secret) {
				t.Errorf("logged %s", line)
			}
		}
	}
}

func TestWhatTheProgramsLink(t *testing.T) {
	t.Parallel()
	const module = "github.com/cleat/cleat/"
	const simulator, sdk, ec2Client = module + "internal/ec2sim", "github.com/aws/", "github.com/aws/aws-sdk-go-v2/service/ec2"
	rig.Need(t)
	for program, forbidden := range map[string][]string{
		"cmd/controller": {simulator, module + "tests/"},
		"cmd/node":       {simulator, module + "tests/", module + "pkg/cloud", ec2Client},
		"cmd/ec2sim":     {module + "pkg/", sdk},
		"pkg/driver":     {module + "pkg/cloud", ec2Client},
		"pkg/volume":     {sdk, "k8s.io/", "google.golang.org/"},
	} {
		cmd := exec.CommandContext(t.Context(), "go", "list", "-deps", module+program)
		cmd.Env, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), t.Output()
		out, err := cmd.Output()
		ok(t, err)
		contains(t, string(out), module+program)
		for _, prefix := range forbidden {
			if strings.Contains("\n"+string(out), "\n"+prefix) {
				t.Errorf("%s links %s", program, prefix)
			}
		}
	}
}

// The linker keeps all of them as soon as a type that holds the SDK's client goes into an interface.
func TestControllerLinksOnlyTheEC2OperationsInUse(t *testing.T) {
	rig.Need(t)
	program, err := os.ReadFile(rig.Binary("controller"))
	ok(t, err)
	for operation, want := range map[string]bool{"AttachVolume": true, "RunInstances": false} {
		if got := bytes.Contains(program, []byte("ec2.(*Client)."+operation)); got != want {
			t.Errorf("%s is linked: %v, want %v", operation, got, want)
		}
	}
}
