//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cleat/cleat/pkg/volume"
)

const (
	sectorBytes = 512
	// pageBytes is the unit and the alignment of direct reads and writes.
	pageBytes = 4 << 10
	mib       = 1 << 20
)

var errUnreadable = errors.New("cannot read")

// device is an open block device. While it is open the kernel gives its name and number to no other disk.
// Its reads bypass the page cache, which may still hold the data of a disk that has failed.
type device struct {
	devNode
	file *os.File
	size int64
}

// waitForDevice waits for the source's device to be there and to answer a read.
func (h *Host) waitForDevice(ctx context.Context, s Source) (*device, error) {
	var d *device
	err := poll(ctx, h.config.DeviceWait, func() (err error) {
		d, err = h.openDevice(s)
		return err
	})
	if err != nil {
		return nil, notReady(s.ID, err)
	}
	return d, nil
}

func (h *Host) openDevice(s Source) (*device, error) {
	d, err := h.disks.open(s)
	if err != nil {
		return nil, err
	}
	if err := h.checkNotOtherVolume(d.devNode, s.ID); err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func notReady(id volume.ID, err error) error {
	return volume.Unavailable.Because(volume.DeviceNotReady, "%s: %w. Nothing was written. If this lasts, check the volume's attachment and status in EC2", id, err)
}

func (ds disks) open(s Source) (*device, error) {
	found, err := ds.locate(s)
	if err != nil {
		return nil, err
	}
	d, err := openNode(found)
	if err != nil {
		return nil, err
	}
	// The number could have passed to another disk before the open. It cannot now, so look the volume up again.
	if again, lookErr := ds.locate(s); lookErr != nil || again != found {
		err = fmt.Errorf("%s changed while it was being opened", found.path)
	} else if d.size < mib {
		err = fmt.Errorf("%s has a size of %d bytes", found.path, d.size)
	} else if _, err = d.read(0, pageBytes); fenced(err) {
		err = nil
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

// fenced reports whether a read failed on another node's NVMe reservation. The disk itself works, and a
// standby needs the device in order to take over the reservation.
func fenced(err error) bool { return errors.Is(err, unix.EBADE) }

func openNode(n devNode) (*device, error) {
	file, err := os.OpenFile(n.path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return nil, err
	}
	d := &device{devNode: n, file: file}
	if number, ok := blockNumber(d.self()); !ok || number != n.number {
		err = fmt.Errorf("%s is no longer device %s", n.path, n.number)
	} else {
		d.size, err = file.Seek(0, io.SeekEnd)
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *device) close() { d.file.Close() }

// self is a path that opens this very device again, even if its name has been removed or reused.
func (d *device) self() string { return fmt.Sprintf("/proc/self/fd/%d", d.file.Fd()) }

// read returns the bytes at an offset. Both arguments are multiples of pageBytes.
func (d *device) read(offset int64, length int) ([]byte, error) {
	buffer := alignedBuffer(length)
	if _, err := d.file.ReadAt(buffer, offset); err != nil {
		return nil, fmt.Errorf("%w %s at byte %d: %w", errUnreadable, d.path, offset, withoutPath(err))
	}
	return buffer, nil
}

// writePage durably writes content, padded to a page.
func (d *device) writePage(offset int64, content []byte) error {
	file, err := os.OpenFile(d.self(), os.O_WRONLY|unix.O_DIRECT|unix.O_DSYNC, 0)
	if err == nil {
		defer file.Close()
		page := alignedBuffer(pageBytes)
		copy(page, content)
		_, err = file.WriteAt(page, offset)
	}
	if err != nil {
		return fmt.Errorf("cannot write to %s: %w", d.path, withoutPath(err))
	}
	return nil
}

// heldExclusively reports whether a filesystem, in any mount namespace, or another exclusive user has the device.
func (d *device) heldExclusively() (bool, error) {
	// A child forked meanwhile would keep the device open until it execs, and fail the mount that comes next.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := unix.Open(d.self(), unix.O_RDONLY|unix.O_EXCL|unix.O_CLOEXEC, 0)
	switch {
	case errors.Is(err, unix.EBUSY):
		return true, nil
	case err != nil:
		return false, fmt.Errorf("open %s exclusively: %w", d.path, err)
	}
	return false, unix.Close(fd)
}

func alignedBuffer(length int) []byte {
	buffer := make([]byte, length+pageBytes)
	skip := int(-uintptr(unsafe.Pointer(&buffer[0])) % pageBytes)
	return buffer[skip : skip+length]
}

func pageOf(offset int64) int64 { return offset &^ (pageBytes - 1) }

func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
