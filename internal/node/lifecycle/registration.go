//go:build linux

package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	kubelet "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/server"
)

type timing struct {
	check      time.Duration // how often to check that the socket still exists
	timeout    time.Duration // how long kubelet may take to send the registration status
	firstRetry time.Duration
	lastRetry  time.Duration
}

// registrar keeps the plugin registered with kubelet.
//
// Kubelet registers the plugin behind each socket in its registry directory, when it starts and when a socket
// appears. So the plugin asks for another attempt by creating its socket again.
type registrar struct {
	driver   keys.Driver
	socket   string
	endpoint string
	log      *slog.Logger
	timing   timing
	// problem is nil while the plugin is registered.
	problem atomic.Pointer[error]
}

// newRegistrar returns a registrar that serves in directory. endpoint is the CSI socket as kubelet sees it.
func newRegistrar(driver keys.Driver, directory, endpoint string, log *slog.Logger, metrics prometheus.Registerer) (*registrar, error) {
	if !filepath.IsAbs(endpoint) {
		return nil, fmt.Errorf("--kubelet-registration-path=%q is not an absolute path: give the CSI socket's path on the host", endpoint)
	}
	if driver.IsTrial() && filepath.Base(filepath.Dir(endpoint)) == keys.DriverName {
		return nil, fmt.Errorf("--kubelet-registration-path=%q is in the directory of %s, whose socket a trial would replace: use a directory named %s", endpoint, keys.DriverName, driver)
	}
	if info, err := os.Stat(directory); err != nil || !info.IsDir() {
		return nil, fmt.Errorf("--plugin-registration-path=%q is not a directory: mount kubelet's plugins_registry there", directory)
	}
	r := &registrar{
		driver:   driver,
		socket:   filepath.Join(directory, driver.String()+"-reg.sock"),
		endpoint: endpoint,
		log:      log,
		timing:   timing{check: time.Second, timeout: time.Minute, firstRetry: time.Second, lastRetry: 30 * time.Second},
	}
	r.fail(fmt.Errorf("kubelet has not registered the plugin yet; if this lasts, check that %s is its plugins_registry", directory))
	promauto.With(metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "cleat_node_registered",
		Help: "1 while kubelet has the node plugin registered, else 0.",
	}, func() float64 {
		if r.Ready() != nil {
			return 0
		}
		return 1
	})
	return r, nil
}

// Ready says why kubelet does not know the plugin, or nil.
func (r *registrar) Ready() error {
	if problem := r.problem.Load(); problem != nil {
		return *problem
	}
	return nil
}

func (r *registrar) fail(problem error) { r.problem.Store(&problem) }

// Run keeps the plugin registered until ctx ends, and then deregisters it.
func (r *registrar) Run(ctx context.Context) error {
	delay := r.timing.firstRetry
	for {
		registered, problem := r.attempt(ctx)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if registered {
			delay = r.timing.firstRetry
		}
		r.fail(problem)
		r.log.Warn("not registered with kubelet; trying again", "error", problem, "in", delay)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(delay):
		}
		delay = min(2*delay, r.timing.lastRetry)
	}
}

// attempt serves one socket until it is refused, ignored or removed. It returns whether kubelet ever accepted it, and why it ended.
func (r *registrar) attempt(ctx context.Context) (registered bool, problem error) {
	if r.servedByAnother(ctx) {
		return false, fmt.Errorf("another process serves %s: stop the other node plugin or its registrar", r.socket)
	}
	statuses := make(chan error)
	ours, stop, err := r.serve(&registrationService{driver: r.driver, endpoint: r.endpoint, statuses: statuses})
	if err != nil {
		return false, fmt.Errorf("making the registration socket: %w", err)
	}
	defer stop()

	check := time.NewTicker(r.timing.check)
	defer check.Stop()
	unanswered := time.After(r.timing.timeout)
	for {
		select {
		case <-ctx.Done():
			return registered, ctx.Err()
		case <-unanswered:
			return false, fmt.Errorf("kubelet has not answered in %v: check that it runs, and that %s is its plugins_registry",
				r.timing.timeout, filepath.Dir(r.socket))
		case <-check.C:
			if !r.socketIs(ours) {
				return registered, errors.New("the registration socket vanished")
			}
		case refusal := <-statuses:
			if refusal != nil {
				return registered, refusal
			}
			registered, unanswered = true, nil
			r.problem.Store(nil)
			r.log.Info("registered with kubelet")
		}
	}
}

func (r *registrar) serve(s *registrationService) (socket os.FileInfo, stop func(), err error) {
	listener, err := server.ListenUnix(r.socket)
	if err != nil {
		return nil, nil, err
	}
	socket, err = os.Lstat(r.socket)
	if err = errors.Join(err, os.Chmod(r.socket, 0o600)); err != nil {
		return nil, nil, errors.Join(err, listener.Close())
	}
	server := grpc.NewServer()
	kubelet.RegisterRegistrationServer(server, s)
	go func() { _ = server.Serve(listener) }() // it ends with the server
	return socket, func() {
		// Removing a successor's socket would deregister the successor.
		if r.socketIs(socket) {
			_ = os.Remove(r.socket)
		}
		// Let kubelet receive the reply to its last call, but do not wait long for it to disconnect.
		defer time.AfterFunc(time.Second, server.Stop).Stop()
		server.GracefulStop()
	}, nil
}

func (r *registrar) socketIs(socket os.FileInfo) bool {
	now, err := os.Lstat(r.socket)
	return err == nil && os.SameFile(socket, now)
}

// servedByAnother tells a live socket from one that a killed process left. Two plugins that took the socket
// from each other would make kubelet drop the driver again and again.
func (r *registrar) servedByAnother(ctx context.Context) bool {
	connection, err := new(net.Dialer).DialContext(ctx, "unix", r.socket)
	if err == nil {
		_ = connection.Close()
	}
	return err == nil
}

type registrationService struct {
	kubelet.UnimplementedRegistrationServer
	driver   keys.Driver
	endpoint string
	statuses chan<- error
}

func (s *registrationService) GetInfo(context.Context, *kubelet.InfoRequest) (*kubelet.PluginInfo, error) {
	return &kubelet.PluginInfo{Type: kubelet.CSIPlugin, Name: s.driver.String(), Endpoint: s.endpoint, SupportedVersions: []string{"1.0.0"}}, nil
}

func (s *registrationService) NotifyRegistrationStatus(ctx context.Context, status *kubelet.RegistrationStatus) (*kubelet.RegistrationStatusResponse, error) {
	var refusal error
	if !status.GetPluginRegistered() {
		refusal = fmt.Errorf("kubelet refused to register the plugin: %s", status.GetError())
	}
	select {
	case s.statuses <- refusal:
		return &kubelet.RegistrationStatusResponse{}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
