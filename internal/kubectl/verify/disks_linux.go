package verify

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// LocalDisks returns the disks of this machine, which has its devices in a directory such as /dev.
func LocalDisks(devDir string) (Disks, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("--on-instance needs root, to write to the run's own disks")
	}
	return localDisks(devDir), nil
}

type localDisks string

// link is udev's, which goes by the disk's serial number.
func (d localDisks) link(volumeID string) string {
	return filepath.Join(string(d), "disk/by-id", "nvme-Amazon_Elastic_Block_Store_"+strings.Replace(volumeID, "-", "", 1))
}

func (d localDisks) Has(volumeID string) bool {
	_, err := os.Stat(d.link(volumeID))
	return err == nil
}

// use opens a disk, and gives it with a buffer that suits direct I/O.
func (d localDisks) use(volumeID string, length int, do func(disk *os.File, buffer []byte) error) error {
	// O_EXCL fails for a disk that is mounted.
	disk, err := os.OpenFile(d.link(volumeID), os.O_RDWR|os.O_SYNC|os.O_EXCL|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer disk.Close()
	if err := checkSerial(disk, volumeID); err != nil {
		return err
	}
	buffer, err := unix.Mmap(-1, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	return errors.Join(do(disk, buffer), unix.Munmap(buffer))
}

// checkSerial guards against a link that has outlived its disk, since the kernel gives the name to the next one.
func checkSerial(disk *os.File, volumeID string) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(disk.Fd()), &stat); err != nil {
		return err
	}
	serial, err := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/device/serial", unix.Major(stat.Rdev), unix.Minor(stat.Rdev)))
	if err == nil && strings.TrimSpace(string(serial)) != strings.Replace(volumeID, "-", "", 1) {
		return fmt.Errorf("%s leads to another volume's disk", disk.Name())
	}
	if errors.Is(err, os.ErrNotExist) {
		return nil // It is no NVMe disk, so no other volume's either.
	}
	return err
}

func (d localDisks) Write(volumeID string, data []byte) error {
	return d.use(volumeID, len(data), func(disk *os.File, buffer []byte) error {
		copy(buffer, data)
		_, err := disk.WriteAt(buffer, 0)
		return err
	})
}

func (d localDisks) Read(volumeID string, length int) ([]byte, error) {
	data := make([]byte, length)
	return data, d.use(volumeID, length, func(disk *os.File, buffer []byte) error {
		_, err := disk.ReadAt(buffer, 0)
		copy(data, buffer)
		return err
	})
}

func (d localDisks) Trim(volumeID string, length int) error {
	return d.use(volumeID, length, func(disk *os.File, _ []byte) error {
		span := [2]uint64{0, uint64(length)}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, disk.Fd(), unix.BLKDISCARD, uintptr(unsafe.Pointer(&span))); errno != 0 {
			return os.NewSyscallError("discard", errno)
		}
		return nil
	})
}
