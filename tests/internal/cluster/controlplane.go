package cluster

import (
	"context"
	"embed"
	"fmt"
	"net"
	"os/exec"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

//go:embed config
var configFiles embed.FS

func config(name string) string {
	content, err := configFiles.ReadFile("config/" + name)
	if err != nil {
		panic(err)
	}
	return string(content)
}

const (
	controlPlaneIP = "10.77.0.1"
	// The address of the Service "kubernetes". The API server holds it itself, so no kube-proxy is needed.
	serviceIP = "10.96.0.1"
)

// kubeconfig is that of a user of the token file, where each name is its own token.
func kubeconfig(user, namespace, certificate string) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Config
clusters: [{name: cleat, cluster: {server: "https://%s", certificate-authority: %q}}]
users: [{name: user, user: {token: %q}}]
contexts: [{name: cleat, context: {cluster: cleat, user: user, namespace: %q}}]
current-context: cleat
`, controlPlaneIP, certificate, user, namespace)
}

// configureControlPlane makes the network, which has no route out, and the keys and accounts.
func (s *testbed) configureControlPlane() error {
	certificate, key, err := cert.GenerateSelfSignedCertKey(controlPlaneIP, []net.IP{net.ParseIP(serviceIP)}, nil)
	if err != nil {
		return err
	}
	signingKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	s.certificate = string(certificate)
	tokens := "admin,admin,admin,system:masters\n"
	files := map[string]string{
		"tls.crt": s.certificate, "tls.key": string(key), "signing.key": string(signingKey),
		"audit.yaml": config("audit.yaml"), "kubeconfig": kubeconfig("admin", "default", s.path("tls.crt")),
	}
	for _, program := range []string{"kube-controller-manager", "kube-scheduler"} {
		tokens += fmt.Sprintf("system:%[1]s,system:%[1]s,%[1]s\n", program)
		files[program+".kubeconfig"] = kubeconfig("system:"+program, "", s.path("tls.crt"))
	}
	for _, node := range s.options.nodeNames() {
		tokens += fmt.Sprintf("%[1]s,system:node:%[1]s,%[1]s,system:nodes\n", node)
	}
	files["tokens.csv"] = tokens
	if err := s.write(files); err != nil {
		return err
	}
	return s.shell(fmt.Sprintf(`
		ip link set lo up
		ip address add %s/32 dev lo
		ip link add br0 address 02:00:00:00:00:01 up type bridge
		ip address add %s/24 dev br0
		echo 1 >/proc/sys/net/ipv4/ip_forward`, serviceIP, controlPlaneIP))
}

func (s *testbed) startControlPlane(ctx context.Context) error {
	start := func(program, flags string, more ...string) error {
		return s.daemon(program, exec.Command(program, append(strings.Fields(flags), more...)...), 0)
	}
	if err := start("etcd", "--data-dir=etcd --logger=zap --heartbeat-interval=20 --election-timeout=200"); err != nil {
		return err
	}
	if err := start("kube-apiserver", `--etcd-servers=http://127.0.0.1:2379 --secure-port=443 --advertise-address=`+controlPlaneIP+`
		--service-cluster-ip-range=10.96.0.0/24 --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv
		--authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged --enable-priority-and-fairness=false
		--kubelet-preferred-address-types=InternalIP --service-account-issuer=https://kubernetes.default.svc
		--service-account-key-file=signing.key --service-account-signing-key-file=signing.key
		--audit-policy-file=audit.yaml --audit-log-path=log/audit.log --audit-log-maxsize=0`, s.options.APIServerArgs...); err != nil {
		return err
	}
	if err := s.connect(ctx); err != nil {
		return err
	}
	const common = " --leader-elect=false --secure-port=0 --kube-api-qps=200 --kube-api-burst=400"
	if err := start("kube-scheduler", "--kubeconfig=kube-scheduler.kubeconfig"+common); err != nil {
		return err
	}
	return start("kube-controller-manager", `--kubeconfig=kube-controller-manager.kubeconfig --use-service-account-credentials
		--service-account-private-key-file=signing.key --root-ca-file=tls.crt --flex-volume-plugin-dir=flex`+common, s.options.ControllerManagerArgs...)
}

func (s *testbed) connect(ctx context.Context) (err error) {
	if s.Config, err = clientcmd.BuildConfigFromFlags("", s.path("kubeconfig")); err != nil {
		return err
	}
	s.Config.Dial, s.Config.QPS = s.dial, -1
	if s.Client, err = kubernetes.NewForConfig(s.Config); err != nil {
		return err
	}
	return poll(ctx, "the API server is ready", func() error {
		return s.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
}

// waitForAccount returns when pods can be made in a namespace.
func (s *testbed) waitForAccount(ctx context.Context, namespace string) error {
	return poll(ctx, "the namespace "+namespace+" has its default account", func() error {
		_, err := s.Client.CoreV1().ServiceAccounts(namespace).Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

func (s *testbed) environment() []string {
	return []string{"KUBECONFIG=" + s.path("kubeconfig"), "KUBECACHEDIR=" + s.path("kubectl-cache"),
		"AWS_ENDPOINT_URL=http://" + ec2Address, "AWS_REGION=" + Region, "AWS_EC2_METADATA_DISABLED=true",
		"AWS_ACCESS_KEY_ID=dummy", "AWS_SECRET_ACCESS_KEY=dummy"}
}

func (s *testbed) command(ctx context.Context, stdin, program string, args ...string) (string, error) {
	return s.run(s.prepare(ctx, stdin, program, args...))
}

func (s *testbed) prepare(ctx context.Context, stdin, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env, cmd.Dir, cmd.Stdin = append(cmd.Environ(), s.environment()...), checkout, strings.NewReader(stdin)
	return cmd
}
