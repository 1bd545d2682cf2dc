//go:build linux

package trim

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	listInterval = 30 * time.Second
	// After each piece the disk rests restFactor times as long as the piece took, and at least leastRest.
	restFactor, leastRest = 9, 100 * time.Millisecond
	// A piece that takes longer than this is left to end by itself, so that a stalled disk holds up no other.
	piecePatience = time.Minute
	// A frozen filesystem is tried again each frozenRest, for frozenPatience.
	frozenRest, frozenPatience = time.Second, 15 * time.Minute
)

type disks interface {
	Disks() ([]host.Disk, error)
	Trim(ctx context.Context, handle volume.ID, path string, offset int64) (next int64, err error)
}

// trimmer trims one piece of one volume at a time.
type trimmer struct {
	host     disks
	interval time.Duration
	log      *slog.Logger
	metrics  *metrics

	listed time.Time
	queue  []*pass
	// running has the handles whose piece has not returned.
	running sync.Map
}

// pass is one trim of a whole filesystem.
type pass struct {
	disk        host.Disk
	offset      int64
	frozenSince time.Time
}

func (t *trimmer) run(ctx context.Context) {
	every := min(listInterval, t.interval)
	t.listed = time.Now()
	for {
		if time.Since(t.listed) >= every {
			t.queueDue()
		}
		rest := every
		if len(t.queue) > 0 {
			rest = t.trimPiece(ctx)
		}
		if sleep.For(ctx, rest) != nil {
			return
		}
	}
}

// period numbers a volume's intervals. Each volume's start at a time of their own, which follows from its id and
// the clock alone. So volumes are spread over the interval, and neither a restart nor a move to another node shifts one.
func period(d host.Disk, at time.Time, interval time.Duration) uint64 {
	sum := sha256.Sum256([]byte(d.ID))
	return (uint64(at.UnixNano()) + binary.BigEndian.Uint64(sum[:])%uint64(interval)) / uint64(interval)
}

func (t *trimmer) queueDue() {
	now := time.Now()
	all, err := t.host.Disks()
	if err != nil {
		t.log.Warn("listing the volumes to trim", "error", err)
		return
	}
	for _, d := range all {
		queued := slices.ContainsFunc(t.queue, func(p *pass) bool { return p.disk.Handle == d.Handle })
		if d.TrimPath != "" && !queued && period(d, now, t.interval) > period(d, t.listed, t.interval) {
			t.queue = append(t.queue, &pass{disk: d})
		}
	}
	t.listed = now
}

// trimPiece works on the first pass in the queue, and returns how long to rest.
func (t *trimmer) trimPiece(ctx context.Context) time.Duration {
	p, start := t.queue[0], time.Now()
	next, err := t.trimOrLeave(ctx, *p)
	rest := max(restFactor*time.Since(start), leastRest)
	if err == nil && next != 0 {
		p.offset, p.frozenSince = next, time.Time{}
		return rest
	}
	t.queue = t.queue[1:]
	if errors.Is(err, host.ErrFrozen) && p.frozenSince.IsZero() {
		p.frozenSince = start
	}
	switch {
	case err == nil:
		t.log.Info("trimmed", "volume", p.disk.Handle)
	case errors.Is(err, host.ErrFrozen) && time.Since(p.frozenSince) < frozenPatience:
		t.queue = append(t.queue, p)
		return frozenRest
	case ctx.Err() == nil && volume.KindOf(err) != volume.NotFound:
		t.log.Warn("a trim was given up until its next time", "volume", p.disk.Handle, "error", err)
		t.metrics.countError(p.disk.ID)
	}
	return rest
}

var errStalled = errors.New("the disk has not finished a piece")

// trimOrLeave does not wait for a stalled disk, where no signal ends the call. It leaves at most one call on each.
func (t *trimmer) trimOrLeave(ctx context.Context, p pass) (next int64, err error) {
	if _, running := t.running.LoadOrStore(p.disk.Handle, true); running {
		return 0, errStalled
	}
	type result struct {
		next int64
		err  error
	}
	done := make(chan result, 1)
	go func() {
		next, err := t.host.Trim(ctx, p.disk.Handle, p.disk.TrimPath, p.offset)
		t.running.Delete(p.disk.Handle)
		done <- result{next, err}
	}()
	select {
	case r := <-done:
		return r.next, r.err
	case <-time.After(piecePatience):
		return 0, errStalled
	}
}
