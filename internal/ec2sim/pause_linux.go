package ec2sim

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/userfaultfd.h.
const (
	uffdAPI             = 0xaa
	uffdioAPI           = 0xc018aa3f
	uffdioRegister      = 0xc020aa00
	uffdRegisterMissing = 1
)

// pauseWrites makes every write to a file wait, and so every write to its loop devices, until resume is called.
//
// Linux has no call that pauses a loop device, and freezing the filesystem on it would flush what a crash loses. But a
// write holds the file's lock while it waits for its buffer. So this starts one, past the file's end, from a page whose
// fault nobody answers. If the process is killed, the write ends and the lock is free.
func pauseWrites(file *os.File) (resume func(), err error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	faults, err := catchFaults(page)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("userfaultfd: %w", err), unix.Munmap(page))
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		// It ends with EFAULT. If it ends before the fault, closing tells the reader below.
		_, _ = unix.Pwrite(int(file.Fd()), page[:1], info.Size())
		faults.Close()
	}()
	resume = func() {
		_ = unix.Mprotect(page, unix.PROT_NONE)
		faults.Close()
		<-ended
		_ = unix.Munmap(page)
	}
	if _, err := faults.Read(make([]byte, 32)); err != nil {
		resume()
		return nil, fmt.Errorf("pausing writes: %w", err)
	}
	return resume, nil
}

// catchFaults returns a file that reports a fault on a page, which then waits until the file is closed.
func catchFaults(page []byte) (*os.File, error) {
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK, 0, 0)
	if errno != 0 {
		return nil, errno
	}
	api := [3]uint64{uffdAPI}
	register := [4]uint64{uint64(uintptr(unsafe.Pointer(&page[0]))), uint64(len(page)), uffdRegisterMissing}
	if err := errors.Join(ioctl(fd, uffdioAPI, &api), ioctl(fd, uffdioRegister, &register)); err != nil {
		return nil, errors.Join(err, unix.Close(int(fd)))
	}
	return os.NewFile(fd, "userfaultfd"), nil
}

func ioctl[T any](fd, request uintptr, argument *T) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, request, uintptr(unsafe.Pointer(argument))); errno != 0 {
		return errno
	}
	return nil
}
