package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/term"

	"github.com/cleat/cleat/internal/ec2sim"
)

// Interactive starts a cluster and writes out/cluster/enter, which runs a command in it. It then runs a shell,
// or with no terminal waits for a signal. Call it through Main.
func Interactive(options Options) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	fmt.Println("Starting the cluster")
	options.APIServerArgs = append(options.APIServerArgs, "--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true")
	s, err := startTestbed(ctx, options)
	if err != nil {
		dir, _ := s.keepLogs("interactive")
		return fmt.Errorf("%w\nThe logs are in %s", err, dir)
	}
	enter := filepath.Join(checkout, "out", "cluster", "enter")
	defer func() { err = errors.Join(err, os.Remove(enter), s.stop()) }()
	_, err = s.command(ctx, config("redirect.yaml"), "kubectl", "create", "--filename=-")
	if err := errors.Join(err, s.addAdministrator(), s.writeScripts(enter), s.serveFaults()); err != nil {
		return err
	}
	fmt.Printf("The cluster is ready, with node1 and node2 in %s and node3 in %s.\nIn it, kubectl, kubectl cleat and helm work, and so do these:\n", Zone, Zone2)
	const row = "  %-26s %s\n"
	fmt.Printf(row, "on-node NODE [COMMAND]", "runs a command or a shell on node1, node2 or node3")
	fmt.Printf(row, "load-image ARCHIVE", "gives every node an image")
	for _, command := range faultCommands {
		fmt.Printf(row, command.usage(), command.help)
	}
	fmt.Printf(`The manifests, the chart and the examples work as they are: pods get this checkout's image, and the simulator as EC2.
Logs are in %s. From another terminal or a script: %s [COMMAND]
`, s.path("log"), enter)

	if !term.IsTerminal(int(os.Stdin.Fd())) {
		fmt.Println("Interrupt this process to remove the cluster.")
		<-ctx.Done()
		return nil
	}
	fmt.Println("Try `kubectl apply -f examples/claim.yaml`. Leaving this shell removes the cluster.")
	ctx, stop = signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	shell := exec.CommandContext(ctx, s.path("inside"))
	shell.Stdin, shell.Stdout, shell.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := s.inNetwork(shell.Start); err != nil {
		return err
	}
	_ = shell.Wait() // that is only the status of the user's last command
	return nil
}

// adminAccessKey is the person's. The controller's policy would not let them run `kubectl cleat verify`.
const adminAccessKey = "dummy-admin"

func (s *testbed) addAdministrator() error {
	policy, err := ec2sim.ParsePolicy([]byte(`{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}`))
	s.EC2.Update(func(settings *ec2sim.Settings) { settings.Callers[adminAccessKey] = ec2sim.Caller{Policy: policy} })
	return err
}

func (s *testbed) writeScripts(enter string) error {
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
	const start = "#!/bin/sh\nset -e\n"
	inside := start
	for _, variable := range append(s.environment(), "AWS_ACCESS_KEY_ID="+adminAccessKey, "PATH="+s.path("bin")+":"+os.Getenv("PATH"), `PS1=cleat \w\$ `) {
		inside += "export " + quote(variable) + "\n"
	}
	onNode, loadImage := start+"case $1 in\n", start
	for _, m := range s.machines {
		onNode += fmt.Sprintf("%s) file=%s ;;\n", m.Name, m.pidFile())
		loadImage += fmt.Sprintf("on-node %s ctr --namespace k8s.io images import - <\"$1\"\n", m.Name)
	}
	onNode += `*) echo 'Usage: on-node node1|node2|node3 [COMMAND]' >&2; exit 2 ;;
esac
[ -e $file ] || { echo "$1 is down: start-node $1 starts it" >&2; exit 1; }
shift
exec nsenter --all --target "$(cat $file)" env TMPDIR=/run "${@:-bash}"
`
	return errors.Join(
		s.write(map[string]string{"inside": inside + "[ $# -gt 0 ] || set -- bash --norc\nexec \"$@\"\n", "bin/on-node": onNode, "bin/load-image": loadImage}),
		os.WriteFile(enter, fmt.Appendf(nil, "%sexec nsenter --target %s --mount --pid env --chdir=\"$PWD\" nsenter --net=/run/netns/%s %s \"$@\"\n",
			start, workerPID, s.network, s.path("inside")), 0o755),
	)
}
