package ec2sim

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// loopDevice is held open and set to clear itself on its last close. So it cannot outlive a simulator that is killed,
// and releasing it cannot hit a device that has since become somebody else's.
type loopDevice struct {
	number  int
	name    string
	file    *os.File
	discard bool
}

// firstWithoutDiscard is where the numbers of loop devices without discard begin. Linux cannot turn it on again, even for
// a device's next user. So these are removed after use, and are the last that it would offer to others meanwhile.
const firstWithoutDiscard = 1000

func loopControl(request uintptr, number int) (int, error) {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return 0, err
	}
	defer control.Close()
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), request, uintptr(number))
	if errno != 0 {
		return 0, errno
	}
	return int(result), nil
}

func newLoopDevice(backing *os.File, discard bool) (loop *loopDevice, err error) {
	// Another process can take or remove a free device first.
	for try := range 1000 {
		loop = &loopDevice{number: firstWithoutDiscard + try, discard: discard}
		if discard {
			loop.number, err = freeLoopWithDiscard()
		} else if _, err = loopControl(unix.LOOP_CTL_ADD, loop.number); errors.Is(err, unix.EEXIST) {
			err = nil
		}
		if loop.name = fmt.Sprintf("loop%d", loop.number); err == nil {
			err = loop.configure(backing)
		}
		if err == nil {
			return loop, nil
		}
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) && !errors.Is(err, os.ErrNotExist) {
			break
		}
	}
	return nil, fmt.Errorf("making a loop device: %w", err)
}

func freeLoopWithDiscard() (int, error) {
	number, err := loopControl(unix.LOOP_CTL_GET_FREE, 0)
	if err == nil && number >= firstWithoutDiscard {
		return loopControl(unix.LOOP_CTL_ADD, -1) // That takes the lowest number that has no device.
	}
	return number, err
}

func (l *loopDevice) configure(backing *os.File) error {
	var err error
	if l.file, err = l.open(filepath.Dir(backing.Name())); err != nil {
		return err
	}
	config := unix.LoopConfig{Fd: uint32(backing.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_PARTSCAN}}
	copy(config.Info.File_name[:len(config.Info.File_name)-1], backing.Name())
	if err = unix.IoctlLoopConfigure(l.fd(), &config); err == nil {
		err = l.makeWritable()
	}
	if err == nil && !l.discard {
		err = os.WriteFile(l.sysfs()+"/queue/discard_max_bytes", []byte("0"), 0)
	}
	if err != nil {
		l.file.Close()
	}
	return err
}

// open makes a temporary device node if /dev has none, as in a container.
func (l *loopDevice) open(scratchDir string) (*os.File, error) {
	file, err := os.OpenFile("/dev/"+l.name, os.O_RDWR, 0)
	if !errors.Is(err, os.ErrNotExist) {
		return file, err
	}
	number, err := readNumber(l.sysfs(), "")
	if err != nil {
		return nil, err
	}
	node := filepath.Join(scratchDir, l.name)
	if err := makeNode(node, number); err != nil {
		return nil, err
	}
	defer os.Remove(node)
	return os.OpenFile(node, os.O_RDWR, 0)
}

func (l *loopDevice) fd() int       { return int(l.file.Fd()) }
func (l *loopDevice) sysfs() string { return "/sys/block/" + l.name }
func (l *loopDevice) flush() error  { return l.file.Sync() }
func (l *loopDevice) resize() error { return unix.IoctlSetInt(l.fd(), unix.LOOP_SET_CAPACITY, 0) }

// makeWritable clears the read-only mark, which otherwise stays on a loop device from one user to the next.
func (l *loopDevice) makeWritable() error { return unix.IoctlSetPointerInt(l.fd(), unix.BLKROSET, 0) }

func (l *loopDevice) close() error {
	err := errors.Join(l.makeWritable(), l.file.Close())
	if !l.discard {
		// One that is still open stays, for the next disk without discard.
		_, _ = loopControl(unix.LOOP_CTL_REMOVE, l.number)
	}
	return err
}

// setFenced limits the device to less than a sector, or lifts the limit. All of its I/O then fails, also that of a
// mounted filesystem, which the read-only mark would not stop. A write that is under way still lands where it should.
func (l *loopDevice) setFenced(fenced bool) error {
	info, err := unix.IoctlLoopGetStatus64(l.fd())
	if err != nil {
		return err
	}
	if info.Sizelimit = 0; fenced {
		info.Sizelimit = 1
	}
	return unix.IoctlLoopSetStatus64(l.fd(), info)
}

func (l *loopDevice) inUse() bool {
	file, err := os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", l.fd()), os.O_RDONLY|os.O_EXCL, 0)
	if err == nil {
		file.Close()
	}
	return errors.Is(err, unix.EBUSY)
}

// numbers returns the device numbers of the disk and then of its partitions.
func (l *loopDevice) numbers() ([]deviceNumber, error) {
	prefix := filepath.Join(l.sysfs(), l.name+"p")
	partitions, _ := filepath.Glob(prefix + "*")
	if len(partitions) == 0 && l.hasBootSignature() {
		// Small kernels read no partition tables. If partx finds none either, there is none.
		_ = exec.Command("partx", "--add", "/dev/"+l.name).Run()
		partitions, _ = filepath.Glob(prefix + "*")
	}
	var numbers []deviceNumber
	for _, dir := range append([]string{l.sysfs()}, partitions...) {
		partition := ""
		if dir != l.sysfs() {
			partition = strings.TrimPrefix(dir, prefix)
		}
		number, err := readNumber(dir, partition)
		if err != nil {
			return nil, err
		}
		numbers = append(numbers, number)
	}
	return numbers, nil
}

func (l *loopDevice) hasBootSignature() bool {
	var signature [2]byte
	_, err := l.file.ReadAt(signature[:], 510)
	return err == nil && signature == [2]byte{0x55, 0xaa}
}

func readNumber(sysfsDir, partition string) (deviceNumber, error) {
	number := deviceNumber{partition: partition}
	text, err := os.ReadFile(filepath.Join(sysfsDir, "dev"))
	if err == nil {
		_, err = fmt.Sscanf(string(text), "%d:%d", &number.major, &number.minor)
	}
	return number, err
}

func makeNode(path string, number deviceNumber) error {
	if err := unix.Mknod(path, unix.S_IFBLK|0o660, int(unix.Mkdev(number.major, number.minor))); err != nil {
		return &os.PathError{Op: "mknod", Path: path, Err: err}
	}
	return nil
}
