//go:build linux

package host

import (
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/cleat/cleat/pkg/volume"
)

// sample is the result of a fixed number of reads of a disk, whatever its size.
type sample struct {
	superblocks []superblock
	// The offset of the first sector of each kind, or -1.
	zeros, noise, data int64
	// dense is set once addDense has run.
	dense bool
}

// looksBlank reports whether the disk reads as EBS delivers one: all zeros or, if it is encrypted, all noise.
// A wipe or ciphertext leaves a mixture. But AWS does not rule one out for a new volume, so it passes if a dense sample finds no data.
func (s sample) looksBlank() bool { return s.data < 0 && (!s.mixed() || s.dense) }

func (s sample) mixed() bool { return s.zeros >= 0 && s.noise >= 0 }

func (s sample) allNoise() bool { return s.data < 0 && s.zeros < 0 }

type window struct {
	offset int64
	length int
}

// windows are the places where earlier use shows, even after the start of the disk was overwritten.
func windows(size int64) []window {
	const (
		headBytes = 256 << 10
		tailBytes = 128 << 10 // RAID superblocks and the second GPT
		gib       = volume.GiB
	)
	size = pageOf(size)
	// A first partition, LUKS2's second header, the first data, btrfs's first mirror, and the
	// backups of ext in groups 1, 3, 5 and 7 for each block size.
	var offsets []int64
	for _, n := range []int64{1, 2, 4, 8, 16, 24, 32, 40, 56, 64, 96, 128, 160, 224, 384, 640, 896} {
		offsets = append(offsets, n*mib)
	}
	// XFS starts each allocation group with a superblock. It divides the disk evenly...
	for i := range int64(15) {
		offsets = append(offsets, size/16*(i+1))
	}
	// ...but by its size at mkfs time. These offsets cover a grown XFS that was made at up to 64 GiB, at a round size, or very large.
	// The backups of ext4 with bigalloc, and btrfs's second mirror, are among these too.
	for i := range int64(64) {
		offsets = append(offsets, (i+1)*gib/4)
	}
	offsets = append(offsets, 20*gib, 25*gib, 30*gib, 75*gib, 100*gib, 250*gib, 256*gib, 1024*gib-pageBytes)

	all := []window{{0, headBytes}, {size - tailBytes, tailBytes}}
	for _, offset := range offsets {
		if offset >= size {
			// Read another place instead, so that a small disk gets as many reads as a large one.
			offset = offset / 257 % size
		}
		all = append(all, window{pageOf(offset), pageBytes})
	}
	return all
}

// takeSample fails unless every read succeeds.
func takeSample(d *device) (sample, error) {
	s := sample{zeros: -1, noise: -1, data: -1}
	err := s.add(d, windows(d.size))
	return s, err
}

// addDense reads every place in the first TiB where ext or XFS, made at any whole GiB, can have a superblock.
// It stops at the first data.
func (s *sample) addDense(d *device) error {
	err := s.addEvery(d, 128*mib, 128*mib, d.size)
	s.dense = err == nil && s.data < 0
	return err
}

// addGrownXFS is for a disk that may have been trimmed, which leaves no deleted data for the windows to find.
// It reads the places that they leave out, where an XFS that was made at over 64 GiB and then grew has a superblock.
// Only data counts here: whether the disk is zeros or noise stays as the windows found it.
func (s *sample) addGrownXFS(d *device) error {
	more := sample{zeros: -1, noise: -1, data: -1}
	err := more.addEvery(d, 16*volume.GiB, volume.GiB/4, d.size/2)
	s.data, s.superblocks = more.data, append(s.superblocks, more.superblocks...)
	return err
}

// addEvery reads a page at each step, within the first TiB. It stops at the first data.
func (s *sample) addEvery(d *device, from, step, to int64) error {
	const reach, atOnce = 1024 * volume.GiB, 128
	var places []window
	for offset := from; offset < min(pageOf(to), reach); offset += step {
		places = append(places, window{offset, pageBytes})
	}
	for some := range slices.Chunk(places, atOnce) {
		if err := s.add(d, some); err != nil || s.data >= 0 {
			return err
		}
	}
	return nil
}

func (s *sample) add(d *device, places []window) error {
	const readers = 8
	pieces := make([][]byte, len(places))
	var group errgroup.Group
	group.SetLimit(readers)
	for i, w := range places {
		group.Go(func() (err error) {
			pieces[i], err = d.read(w.offset, w.length)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}

	for i, piece := range pieces {
		offset := places[i].offset
		s.superblocks = append(s.superblocks, superblocksIn(piece, offset)...)
		for sector := range slices.Chunk(piece, sectorBytes) {
			first := &s.data
			if allZero(sector) {
				first = &s.zeros
			} else if isNoise(sector) {
				first = &s.noise
			}
			if *first < 0 {
				*first = offset
			}
			offset += sectorBytes
		}
	}
	return nil
}

// isNoise reports whether a sector could be random. 512 random bytes take about 221 values, twice each;
// they miss these bounds less than once in 10^17 sectors. Text, tables and headers miss them by far.
func isNoise(sector []byte) bool {
	const minValues, maxRepeats = 170, 25
	var counts [256]int
	values := 0
	for _, b := range sector {
		if counts[b]++; counts[b] == 1 {
			values++
		} else if counts[b] > maxRepeats {
			return false
		}
	}
	return values >= minValues
}
