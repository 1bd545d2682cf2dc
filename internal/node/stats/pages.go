//go:build linux

package stats

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/cleat/cleat/pkg/volume"
)

// pageInterval is the least time between two reads of one disk's log page, as EBS asks.
const pageInterval = time.Second

// pages shares the reads of log pages among all who want them, so a hung disk holds one thread and no more.
type pages struct {
	read func(device string) (*page, error)

	mu   sync.Mutex
	last map[attachment]*reading
}

// attachment has the volume too, since a device's name can pass to another.
type attachment struct {
	id     volume.ID
	device string
}

// hasPage is false for a Xen disk, which keeps no statistics.
func (a attachment) hasPage() bool {
	return a.id != "" && strings.HasPrefix(filepath.Base(a.device), "nvme")
}

// reading is one read of a log page. The fields after done are set once it is closed.
type reading struct {
	started time.Time
	done    chan struct{}
	ended   time.Time
	page    *page
	err     error
}

func newPages() *pages { return &pages{read: readPage, last: map[attachment]*reading{}} }

// start returns the read that is under way or has just been made, or else begins one.
func (p *pages) start(a attachment) *reading {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.last, func(_ attachment, r *reading) bool { return r.answered() && time.Since(r.started) >= pageInterval })
	if r := p.last[a]; r != nil {
		return r
	}
	r := &reading{started: time.Now(), done: make(chan struct{})}
	p.last[a] = r
	go func() {
		defer close(r.done)
		r.page, r.err = p.read(a.device)
		r.ended = time.Now()
	}()
	return r
}

func (r *reading) answered() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

// wait takes a result that is there even when the time is up.
func (r *reading) wait(ctx context.Context) (*page, error) {
	select {
	case <-r.done:
	case <-ctx.Done():
	}
	if !r.answered() {
		return nil, errors.New("the disk does not answer")
	}
	return r.page, r.err
}
