package inventory

import (
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

// populated returns an inventory whose volumes each have a claim, a pod and an attachment.
func populated(t testing.TB, volumes int) *Inventory {
	api := kubetest.New(t)
	inv := New(api, api.Client)
	for i := range volumes {
		name, node := fmt.Sprintf("data-database-%05d", i), fmt.Sprint("node-", i/10)
		pv, claim := kubetest.Bound(name, volume.ID(fmt.Sprintf("vol-%017d", i)))
		add(t, inv.Volumes, inv.VolumeOf(pv))
		add(t, inv.Claims, inv.claimOf(claim))
		add(t, inv.Pods, podOf(kubetest.Pod(name, node, name)))
		add(t, inv.Attachments, inv.AttachmentOf(kubetest.Attachment(pv, node)))
	}
	return inv
}

func add[T Summary](t testing.TB, c *Cache[T], summary T) {
	if err := c.informer.GetStore().Add(&item[T]{summary}); err != nil {
		t.Fatal(err)
	}
}

func TestKeysThatShareABucketStayApart(t *testing.T) {
	inv := populated(t, 1100) // more than there are buckets
	for v := range inv.Volumes.All() {
		volumes, pods, attachments := slices.Collect(inv.VolumesWithID(v.ID)), slices.Collect(inv.PodsUsing(v.Claim)), slices.Collect(inv.AttachmentsOf(v.Name))
		if len(volumes) != 1 || len(pods) != 1 || len(attachments) != 1 || volumes[0] != v || pods[0].Name != v.Claim.Name || attachments[0].VolumeName != v.Name {
			t.Fatalf("%s has %d volumes, %d pods and %d attachments, or another's", v.Name, len(volumes), len(pods), len(attachments))
		}
	}
}

func BenchmarkCacheMemory(b *testing.B) {
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc) / (1 << 20)
	}
	for b.Loop() {
		before := heap()
		inv := populated(b, 10_000)
		b.ReportMetric(heap()-before, "MiB")
		runtime.KeepAlive(inv)
	}
}
