//go:build linux

package lifecycle

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
	kubelet "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/server"
)

const endpoint = "/var/lib/kubelet/plugins/ebs.csi.aws.com/csi.sock"

// registry is short, as a socket's path must be.
func registry(t *testing.T) string {
	dir, err := os.MkdirTemp("", "reg")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func startRegistrar(t *testing.T, dir string, timeout time.Duration) (r *registrar, stop func()) {
	r, err := newRegistrar(keys.Driver{}, dir, endpoint, slog.New(slog.DiscardHandler), prometheus.NewRegistry())
	if err != nil {
		t.Fatal(err)
	}
	r.timing = timing{check: 5 * time.Millisecond, timeout: timeout, firstRetry: 5 * time.Millisecond, lastRetry: 20 * time.Millisecond}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = r.Run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return r, stop
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(2 * time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}

func wantProblem(t *testing.T, r *registrar, want string) {
	t.Helper()
	eventually(t, func() error {
		if err := r.Ready(); err == nil || !strings.Contains(err.Error(), want) {
			return errors.Join(errors.New("readiness does not say "+want), err)
		}
		return nil
	})
}

// register does what kubelet does when it finds the socket.
func register(t *testing.T, r *registrar, refusal string) {
	t.Helper()
	eventually(t, func() error {
		connection, err := grpc.NewClient("unix://"+r.socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err != nil {
			return err
		}
		defer connection.Close()
		client := kubelet.NewRegistrationClient(connection)
		info, err := client.GetInfo(t.Context(), &kubelet.InfoRequest{})
		if err != nil {
			return err
		}
		if want := (&kubelet.PluginInfo{Type: "CSIPlugin", Name: "ebs.csi.aws.com", Endpoint: endpoint, SupportedVersions: []string{"1.0.0"}}); !proto.Equal(info, want) {
			t.Fatalf("got %v", info)
		}
		_, err = client.NotifyRegistrationStatus(t.Context(), &kubelet.RegistrationStatus{PluginRegistered: refusal == "", Error: refusal})
		return err
	})
}

// wantNewSocket runs the cause and waits for another socket than the one that was there.
func wantNewSocket(t *testing.T, r *registrar, cause func()) {
	t.Helper()
	// The link keeps the inode's number from being used again.
	kept := r.socket + ".old"
	eventually(t, func() error { return os.Link(r.socket, kept) })
	defer os.Remove(kept)
	old, err := os.Lstat(kept)
	if err != nil {
		t.Fatal(err)
	}
	cause()
	eventually(t, func() error {
		if now, err := os.Lstat(r.socket); err != nil || os.SameFile(old, now) {
			return errors.New("there is no new socket for kubelet to notice")
		}
		return nil
	})
}

func TestRegistersAndDeregisters(t *testing.T) {
	dir := registry(t)
	leftBehind, err := server.ListenUnix(dir + "/ebs.csi.aws.com-reg.sock")
	if err != nil {
		t.Fatal(err)
	}
	_ = leftBehind.Close()

	r, stop := startRegistrar(t, dir, time.Hour)
	wantProblem(t, r, "not registered the plugin yet")
	register(t, r, "")
	eventually(t, r.Ready)
	if info, err := os.Lstat(r.socket); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v, %v", info, err)
	}
	stop()
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestRefusalShowsAndIsRetried(t *testing.T) {
	r, _ := startRegistrar(t, registry(t), time.Hour)
	// The second round is a kubelet that restarted and then failed.
	for range 2 {
		wantNewSocket(t, r, func() { register(t, r, "topology value collision") })
		wantProblem(t, r, "topology value collision")
		register(t, r, "")
		eventually(t, r.Ready)
	}
}

func TestVanishedSocketComesBack(t *testing.T) {
	dir := registry(t)
	r, _ := startRegistrar(t, dir, time.Hour)
	for _, path := range []string{r.socket, dir} {
		register(t, r, "")
		eventually(t, r.Ready)
		if err := os.Rename(path, registry(t)+"/gone"); err != nil {
			t.Fatal(err)
		}
		wantProblem(t, r, "vanished")
	}
	register(t, r, "")
	eventually(t, r.Ready)
}

func TestSilentKubeletIsAskedAgain(t *testing.T) {
	r, _ := startRegistrar(t, registry(t), 50*time.Millisecond)
	wantNewSocket(t, r, func() {})
	wantProblem(t, r, "has not answered")
}

func TestLiveSocketIsLeftToItsOwner(t *testing.T) {
	dir := registry(t)
	first, stopFirst := startRegistrar(t, dir, time.Hour)
	register(t, first, "")
	second, _ := startRegistrar(t, dir, time.Hour)
	wantProblem(t, second, "another process")
	eventually(t, first.Ready)
	stopFirst()
	register(t, second, "")
	eventually(t, second.Ready)
}

func TestStopSparesASuccessorsSocket(t *testing.T) {
	r, stop := startRegistrar(t, registry(t), time.Hour)
	register(t, r, "")
	successor, err := server.ListenUnix(r.socket + ".new")
	if err != nil {
		t.Fatal(err)
	}
	defer successor.Close()
	if err := os.Rename(r.socket+".new", r.socket); err != nil {
		t.Fatal(err)
	}
	stop()
	if _, err := os.Lstat(r.socket); errors.Is(err, fs.ErrNotExist) {
		t.Error("the successor's socket was removed")
	}
}

func TestBadPathsNameTheirFlag(t *testing.T) {
	dir := registry(t)
	for flag, paths := range map[string][2]string{
		"--kubelet-registration-path": {dir, "csi.sock"},
		"--plugin-registration-path":  {dir + "/missing", endpoint},
	} {
		if _, err := newRegistrar(keys.Driver{}, paths[0], paths[1], nil, nil); err == nil || !strings.Contains(err.Error(), flag) {
			t.Errorf("got %v, want %s", err, flag)
		}
	}
}
