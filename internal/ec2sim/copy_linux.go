package ec2sim

import (
	"bytes"
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// copyChunk is the unit in which a copy keeps or leaves out data.
const copyChunk = 64 << 10

// sparseCopy is the copy of one file.
type sparseCopy struct {
	source *os.File
	target string
	size   int64
	// chunks are the offsets at which the source may have data.
	chunks map[int64]bool
}

// copyFiles copies the file at each key to its value, without filling its holes. The copies show all files as of one
// moment, also while loop devices write to them.
func copyFiles(paths map[string]string) error {
	var copies []*sparseCopy
	for from, to := range paths {
		source, err := os.OpenFile(from, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		defer source.Close()
		c := &sparseCopy{source: source, target: to, chunks: map[int64]bool{}}
		// Looking for data takes the file's lock, so it cannot wait for the pause.
		if err := c.findData(); err != nil {
			return err
		}
		copies = append(copies, c)
	}
	// A write that depends on a paused one is never sent, so pausing one file after the other keeps their order.
	for _, c := range copies {
		resume, err := pauseWrites(c.source)
		if err != nil {
			return err
		}
		defer resume()
	}
	for _, c := range copies {
		if err := c.write(); err != nil {
			return err
		}
	}
	return nil
}

func (c *sparseCopy) findData() error {
	info, err := c.source.Stat()
	if err != nil {
		return err
	}
	c.size = info.Size()
	found, err := extents(c.source)
	for _, data := range found {
		for at := data.start - data.start%copyChunk; at < data.end; at += copyChunk {
			c.chunks[at] = true
		}
		_ = unix.Fadvise(int(c.source.Fd()), data.start, data.end-data.start, unix.FADV_WILLNEED) // It only shortens the pause.
	}
	return err
}

// findCached adds what is in the page cache. That covers what was written in the moment since findData.
func (c *sparseCopy) findCached(mapped []byte) error {
	const window = 1 << 30
	pageSize := int64(os.Getpagesize())
	cached := make([]byte, window/pageSize)
	for start := int64(0); start < c.size; start += window {
		length := min(window, c.size-start)
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[start])), uintptr(length), uintptr(unsafe.Pointer(&cached[0])))
		if errno != 0 {
			return errno
		}
		for page, state := range cached[:length/pageSize] {
			if at := start + int64(page)*pageSize; state&1 != 0 {
				c.chunks[at-at%copyChunk] = true
			}
		}
	}
	return nil
}

func (c *sparseCopy) write() error {
	target, err := os.OpenFile(c.target, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer target.Close()
	// On XFS, read would wait for the file's lock.
	mapped, err := unix.Mmap(int(c.source.Fd()), 0, int(c.size), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	// Reading ahead would fill the cache with holes, for the next copy to look at.
	err = errors.Join(unix.Madvise(mapped, unix.MADV_RANDOM), target.Truncate(c.size), c.findCached(mapped))
	zeros := make([]byte, copyChunk)
	for at := range c.chunks {
		if chunk := mapped[at:min(at+copyChunk, c.size)]; err == nil && !bytes.Equal(chunk, zeros) {
			_, err = target.WriteAt(chunk, at)
		}
	}
	return errors.Join(err, unix.Munmap(mapped))
}

// extents returns the parts of a file that are not holes.
func extents(file *os.File) ([]extent, error) {
	var found []extent
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return found, nil
		}
		if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return nil, err
		}
		found = append(found, extent{start, end})
	}
}
