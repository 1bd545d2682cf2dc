package volume

import "testing"

func TestFaster(t *testing.T) {
	for _, c := range []struct {
		from             Settings
		iops, throughput int32
		// want is zero if nothing is faster.
		want Settings
	}{
		{Settings{gp3, 100, 3000, 125}, 6000, 0, Settings{gp3, 100, 6000, 125}},
		{Settings{gp3, 1, 3000, 125}, 6000, 0, Settings{gp3, 12, 6000, 125}},
		{Settings{gp3, 1, 3000, 125}, 0, 250, Settings{gp3, 1, 3000, 250}},
		{Settings{gp3, 100, 3000, 750}, 0, 1500, Settings{gp3, 100, 6000, 1500}},
		{Settings{gp3, 500, 60000, 125}, 120000, 0, Settings{gp3, 500, 80000, 125}},
		{Settings{gp3, 500, 80000, 125}, 160000, 0, Settings{io2, 500, 160000, 0}},
		{Settings{gp3, 500, 8000, 2000}, 0, 4000, Settings{io2, 500, 16000, 0}},
		{Settings{gp2, 200, 600, 0}, 1200, 0, Settings{gp3, 200, 3000, 250}},
		{Settings{st1, 1024, 0, 0}, 0, 80, Settings{gp3, 1024, 3000, 125}},
		{Settings{io1, 100, 4000, 0}, 0, 1000, Settings{io2, 100, 4000, 0}},
		{Settings{io2, 10, 1000, 0}, 0, 500, Settings{io2, 10, 2000, 0}},
		{Settings{io2, 500, 256000, 0}, 512000, 0, Settings{}},
		{Settings{io2, 500, 16000, 0}, 0, 8000, Settings{}},
		{Settings{"gp9", 100, 3000, 125}, 6000, 0, Settings{}},
	} {
		if got, ok := c.from.Faster(c.iops, c.throughput); ok != (c.want != Settings{}) || ok && got != c.want {
			t.Errorf("%v for %d IOPS and %d MiB/s: %v, %v; want %v", c.from, c.iops, c.throughput, got, ok, c.want)
		}
	}
}
