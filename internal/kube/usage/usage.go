// Package usage carries what a node plugin knows of its volumes to whoever asks over HTTP: how full they are,
// their I/O and health, and a trial's verdicts.
package usage

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

const (
	// Path is served on the node plugin's HTTP and health endpoints.
	Path = "/v1/usage"
	// PortName names the health endpoint's port in the node plugin's pod.
	PortName = "healthz"

	timeout  = 5 * time.Second
	maxReply = 1 << 20
)

// Amount is how much of something is used, and how much a pod can still use.
type Amount struct {
	Used      int64 `json:"used"`
	Available int64 `json:"available"`
}

// Total leaves out what is reserved for root.
func (a Amount) Total() int64 { return a.Used + a.Available }

// Filesystem is how full one mounted volume is.
type Filesystem struct {
	Bytes  Amount `json:"bytes"`
	Inodes Amount `json:"inodes"`
}

// Report holds every volume that is mounted on one node, each in one field.
type Report struct {
	// Volumes are the working filesystems.
	Volumes map[volume.ID]Filesystem `json:"volumes"`
	Dead    []volume.ID              `json:"dead,omitempty"`
	// Unmeasured are block volumes, and filesystems that did not answer in time.
	Unmeasured []volume.ID `json:"unmeasured,omitempty"`
}

// Handler serves what measure returns.
func Handler[R Report | IOReport | WouldMountReport](measure func(context.Context) (R, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		report, err := measure(r.Context())
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(report) // fails only if the caller has left
	})
}

// direct goes through no proxy, follows no redirect, and keeps no connection to each of a thousand nodes.
var direct = &http.Transport{DisableKeepAlives: true}

// fetch asks the node plugin at host:port.
func fetch(ctx context.Context, address string) (Report, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+Path, nil)
	if err != nil {
		return Report{}, err
	}
	response, err := direct.RoundTrip(request)
	if err != nil {
		return Report{}, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return Report{}, fmt.Errorf("%s answered with status %d", request.URL, response.StatusCode)
	}
	var report Report
	err = json.NewDecoder(io.LimitReader(response.Body, maxReply)).Decode(&report)
	return report, err
}
