package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// readLag is what one controller knows of how far EC2's reads lag behind its changes.
type readLag struct {
	// measured is the longest recent lag, allowance what the controller now waits for, and floor its --max-read-staleness.
	measured, allowance, floor time.Duration
}

// checkReadLag asks every controller pod, since each measures only its own calls.
func (ch *checker) checkReadLag(ctx context.Context) {
	pods := slices.DeleteFunc(slices.Clone(ch.controllers), func(pod kubeapi.DriverPod) bool {
		return !pod.IsCleat() || pod.Status.Phase != corev1.PodRunning
	})
	if len(pods) == 0 {
		ch.record("read-lag", Skipped, "The lag of EC2's reads was not checked: no Cleat controller is running to measure it.")
		return
	}
	terminal.SetProgress(ctx, "Reading the controller's metrics")
	lags, errs := make([]readLag, len(pods)), make([]error, len(pods))
	var requests sync.WaitGroup
	for i, pod := range pods {
		requests.Go(func() { lags[i], errs[i] = ch.fetchReadLag(ctx, pod) })
	}
	requests.Wait()
	for i, pod := range pods {
		if errs[i] != nil {
			ch.record("read-lag", Skipped, "The lag of EC2's reads was not checked on pod %s: %s.", pod.Name, errs[i])
		} else {
			ch.recordReadLag(pod.Name, lags[i])
		}
	}
}

func (ch *checker) recordReadLag(pod string, lag readLag) {
	switch {
	case lag.measured > lag.floor:
		c := ch.record("read-lag", Warning, "Pod %s has recently seen EC2's reads lag by %s, which is more than --max-read-staleness (%s). "+
			"It now allows for %s, so operations that depend on a read wait longer.", pod, lag.measured, lag.floor, lag.allowance)
		c.Next = fmt.Sprintf("If this lasts, raise the controller's --max-read-staleness to at least %s. "+
			"A restarted controller allows only for that flag until it has measured the lag again.", (lag.measured + time.Second - 1).Truncate(time.Second))
	case lag.measured == 0:
		ch.record("read-lag", OK, "Pod %s has seen no lag in EC2's reads recently, and allows for %s.", pod, lag.allowance)
	default:
		ch.record("read-lag", OK, "Pod %s has recently seen EC2's reads lag by %s, and allows for %s.", pod, lag.measured, lag.allowance)
	}
}

func (ch *checker) fetchReadLag(ctx context.Context, pod kubeapi.DriverPod) (readLag, error) {
	text, err := ch.api.Metrics(ctx, pod)
	switch {
	case apierrors.IsForbidden(err):
		return readLag{}, fmt.Errorf("you need get on pods/proxy in namespace %s", pod.Namespace)
	case errors.Is(err, kubeapi.ErrNoPort):
		return readLag{}, err
	case err != nil:
		return readLag{}, fmt.Errorf("the API server could not get its metrics: %w", err)
	}
	return parseReadLag(text)
}

func parseReadLag(text []byte) (lag readLag, err error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err != nil {
		return lag, fmt.Errorf("its metrics are not in Prometheus's format: %w", err)
	}
	for _, gauge := range []struct {
		name  string
		value *time.Duration
	}{
		{"cleat_ec2_read_lag_seconds", &lag.measured},
		{"cleat_ec2_read_lag_allowance_seconds", &lag.allowance},
		{"cleat_ec2_read_lag_floor_seconds", &lag.floor},
	} {
		samples := families[gauge.name].GetMetric()
		if len(samples) == 0 || samples[0].GetGauge() == nil {
			return lag, fmt.Errorf("it has no gauge %s, so it probably runs an older version of Cleat", gauge.name)
		}
		seconds := samples[0].GetGauge().GetValue()
		if math.IsNaN(seconds) || seconds < 0 || seconds > math.MaxInt32 {
			return lag, fmt.Errorf("its gauge %s has the impossible value %g", gauge.name, seconds)
		}
		*gauge.value = time.Duration(seconds * float64(time.Second)).Round(time.Millisecond)
	}
	return lag, nil
}
