package server

import (
	"context"
	"log/slog"
	"path"
	"runtime/debug"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/protosanitizer"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/cleat/cleat/internal/kube/hold"
)

// interceptor times and logs each CSI call, and turns a panic into an error of that call.
func (p *Process) interceptor() grpc.UnaryServerInterceptor {
	durations := promauto.With(p.Metrics).NewHistogramVec(prometheus.HistogramOpts{
		Name:    "cleat_csi_call_duration_seconds",
		Help:    "Time to answer a CSI call.",
		Buckets: prometheus.ExponentialBuckets(0.025, 2, 15),
	}, []string{"method", "code"})

	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
		method, start := path.Base(info.FullMethod), time.Now()
		message, _ := request.(proto.Message)
		if p.Log.Enabled(ctx, slog.LevelDebug) {
			p.Log.Debug("call begins", "method", method, "request", withoutSecrets(message))
		}
		defer func() {
			if r := recover(); r != nil {
				p.Log.Error("panic", "method", method, "panic", r, "stack", string(debug.Stack()))
				reply, err = nil, status.Errorf(codes.Internal, "a bug in Cleat ended %s; the plugin's log has the stack", method)
			}
			took := time.Since(start)
			durations.WithLabelValues(method, status.Code(err).String()).Observe(took.Seconds())
			p.logCall(ctx, method, message, took, err)
		}()
		return handler(ctx, request)
	}
}

func (p *Process) logCall(ctx context.Context, method string, request proto.Message, took time.Duration, err error) {
	attrs := []slog.Attr{slog.String("method", method), slog.Duration("took", took.Round(time.Millisecond))}
	if r, ok := request.(interface{ GetName() string }); ok {
		attrs = append(attrs, slog.String("name", r.GetName()))
	}
	if r, ok := request.(interface{ GetVolumeId() string }); ok {
		attrs = append(attrs, slog.String("volume", r.GetVolumeId()))
	}
	if r, ok := request.(interface{ GetSnapshotId() string }); ok {
		attrs = append(attrs, slog.String("snapshot", r.GetSnapshotId()))
	}
	if r, ok := request.(interface{ GetNodeId() string }); ok {
		attrs = append(attrs, slog.String("node", r.GetNodeId()))
	}
	switch s := status.Convert(err); {
	case strings.HasPrefix(s.Message(), hold.Reason+":"): // asked for, and repeated for each held volume every few minutes
		p.Log.LogAttrs(ctx, slog.LevelDebug, "deletion held", attrs...)
	case err != nil:
		attrs = append(attrs, slog.String("code", s.Code().String()), slog.String("error", s.Message()))
		p.Log.LogAttrs(ctx, slog.LevelWarn, "call failed", attrs...)
	case method == "Probe" || strings.Contains(method, "Get") || strings.Contains(method, "List"):
		p.Log.LogAttrs(ctx, slog.LevelDebug, "call done", attrs...)
	default:
		p.Log.LogAttrs(ctx, slog.LevelInfo, "call done", attrs...)
	}
}

// withoutSecrets also hides mount flags, which the CSI spec calls sensitive but does not mark as secrets.
func withoutSecrets(request proto.Message) string {
	request = proto.Clone(request)
	var capabilities []*csi.VolumeCapability
	switch r := request.(type) {
	case interface{ GetVolumeCapability() *csi.VolumeCapability }:
		capabilities = append(capabilities, r.GetVolumeCapability())
	case interface {
		GetVolumeCapabilities() []*csi.VolumeCapability
	}:
		capabilities = r.GetVolumeCapabilities()
	}
	for _, capability := range capabilities {
		if mount := capability.GetMount(); len(mount.GetMountFlags()) > 0 {
			mount.MountFlags = []string{"***stripped***"}
		}
	}
	return protosanitizer.StripSecrets(request).String()
}
