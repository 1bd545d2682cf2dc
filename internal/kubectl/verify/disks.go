package verify

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cleat/cleat/internal/sleep"
)

// Disks does I/O at the start of a volume's disk, on the instance that it is attached to. Nothing is cached.
type Disks interface {
	// Has reports whether the instance shows the disk.
	Has(volumeID string) bool
	Write(volumeID string, data []byte) error
	Read(volumeID string, length int) ([]byte, error)
	Trim(volumeID string, length int) error
}

const diskTimeout = 15 * time.Second

var (
	errNoDisks = &notAsked{"it needs I/O on a disk", "Run this as root on --instance itself, with --on-instance."}
	// probeData is long enough for a trim to cover whole blocks of any likely size.
	probeData = bytes.Repeat([]byte("cleat-verify\n\n\n\n"), 4<<20/16)
)

// onDisk does I/O once the disk shows. I/O that hangs cannot be cancelled, and ends with the detach.
func (r *run) onDisk(ctx context.Context, id string, do func(Disks) error) error {
	disks := r.options.Disks
	for began := time.Now(); !disks.Has(id); {
		if time.Since(began) > diskTimeout {
			return errors.New("this machine does not show the attached disk: --on-instance works only on --instance itself, if that is a Nitro instance")
		}
		if err := sleep.For(ctx, pollInterval); err != nil {
			return err
		}
	}
	done := make(chan error, 1)
	go func() { done <- do(disks) }()
	select {
	case err := <-done:
		return err
	case <-time.After(diskTimeout):
		return fmt.Errorf("the disk did not answer in %s", diskTimeout)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *run) writeProbe(ctx context.Context, id string) error {
	return r.onDisk(ctx, id, func(disks Disks) error { return disks.Write(id, probeData[:4096]) })
}

// withDisk attaches a volume for some I/O, and detaches it.
func (r *run) withDisk(ctx context.Context, id string, do func(Disks) error) error {
	a, err := r.attachAndAwait(ctx, id, r.instance.value)
	if err != nil {
		return err
	}
	return cmp.Or(r.onDisk(ctx, id, do), r.detachAndAwait(ctx, a))
}
