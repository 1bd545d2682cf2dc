package cloud

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/cloud/internal/ttlcache"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// rereadDevicesAfter bounds how long names that others freed stay unused.
	rereadDevicesAfter = 10 * time.Minute
	// reserveFor outlasts an attach's wait in the queue and its first showing in reads.
	reserveFor    = 10 * time.Minute
	quarantineFor = time.Hour
)

// preferredNames have no sdX twin to clash with on Xen. spareNames serve the largest instances.
var (
	preferredNames = slices.Concat(letters("/dev/xvda", 'a', 'z'), letters("/dev/xvdb", 'a', 'z'), letters("/dev/xvdd", 'a', 'x'))
	spareNames     = slices.Concat(letters("/dev/xvdc", 'a', 'z'), letters("/dev/xvd", 'b', 'z'), letters("/dev/sd", 'b', 'z'))
)

func letters(prefix string, first, last rune) (names []string) {
	for letter := first; letter <= last; letter++ {
		names = append(names, prefix+string(letter))
	}
	return names
}

// devicePath spells a name in full. EC2 also takes and shows names without /dev/.
func devicePath(name string) string { return "/dev/" + strings.TrimPrefix(name, "/dev/") }

// instance adds its root device, the EBS card of each device, and the volumes that are on their way in or out.
type instance struct {
	volume.Instance
	rootDevice   string
	cards        map[string]int32
	inTransition []volume.ID
}

// slot is a device name and the EBS card that it is on.
type slot struct {
	name string
	card int32
	// reused is set if an earlier try has the name already.
	reused bool
}

// deviceNames keeps attaches to one instance from picking the same name. EC2 has the last word, so a wrong guess costs one call.
type deviceNames struct {
	mu     sync.Mutex
	tables ttlcache.Cache[volume.InstanceID, *deviceTable]
}

type deviceTable struct {
	read  time.Time
	cards int32
	inUse map[string]deviceUse
	// next rotates through the names, since a guest may still hold one that was just freed.
	next int
	// heldByGuest says until when a name is avoided that EC2 would accept, and then never finish attaching.
	heldByGuest map[string]time.Time
}

func newDeviceTable() *deviceTable {
	return &deviceTable{inUse: map[string]deviceUse{}, heldByGuest: map[string]time.Time{}}
}

func (t *deviceTable) isHeldByGuest(name string) bool { return time.Now().Before(t.heldByGuest[name]) }

type deviceUse struct {
	volume volume.ID
	card   int32
	// until is how long the use holds whatever reads say.
	until time.Time
}

func (c *Cloud) reserveDevice(ctx context.Context, key attachmentKey) (slot, error) {
	if s, ok := c.devices.reserve(key); ok {
		return s, nil
	}
	operation.WaitingFor(ctx, "waiting for EC2 to show instance %s", key.instance)
	s, err := c.instances.Read(ctx, key.instance, c.beforeQueueing(attachVolume).Next(time.Time{}))
	if err != nil {
		return slot{}, err
	}
	// An instance that is not listed may only be new. AttachVolume will say.
	c.devices.update(key.instance, s.Value, c.cardsOf(ctx, s.Value.Type))
	if s, ok := c.devices.reserve(key); ok {
		return s, nil
	}
	return slot{}, volume.Exhausted.Because(volume.InstanceFull, "instance %s has no free device name: move the pod to another node", key.instance)
}

// cardsOf returns how many EBS cards the type has. Attaching works without knowing, so a failure means one.
func (c *Cloud) cardsOf(ctx context.Context, instanceType string) int32 {
	if cards, ok := c.cards.Get(instanceType); ok || instanceType == "" {
		return max(1, cards)
	}
	cards, _ := operation.Run(ctx, &c.operations, operation.Job{Request: "cards of " + instanceType}, func(ctx context.Context) (int32, error) {
		out, err := call(ctx, c, describeInstanceTypes, c.ec2.DescribeInstanceTypes,
			&ec2.DescribeInstanceTypesInput{InstanceTypes: []types.InstanceType{types.InstanceType(instanceType)}})
		cards, keep := int32(1), rereadDevicesAfter
		if err == nil && len(out.InstanceTypes) == 1 && out.InstanceTypes[0].EbsInfo != nil {
			cards, keep = aws.ToInt32(out.InstanceTypes[0].EbsInfo.MaximumEbsCards), 24*time.Hour
		}
		if ctx.Err() == nil {
			c.cards.Put(instanceType, cards, keep)
		}
		return cards, nil
	})
	return max(1, cards)
}

// change runs f on the instance's table, if there is one.
func (d *deviceNames) change(id volume.InstanceID, f func(*deviceTable)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if table, ok := d.tables.Get(id); ok {
		f(table)
	}
}

func (d *deviceNames) update(id volume.InstanceID, i instance, cards int32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	table, ok := d.tables.Get(id)
	if !ok {
		table = newDeviceTable()
	}
	table.read, table.cards = time.Now(), cards
	maps.DeleteFunc(table.inUse, func(_ string, use deviceUse) bool { return table.read.After(use.until) })
	for name, attached := range i.Devices {
		if use := table.inUse[name]; use.volume == "" { // free, or in quarantine
			table.inUse[name] = deviceUse{volume: attached, card: i.cards[name], until: use.until}
		}
	}
	d.tables.Put(id, table, quarantineFor)
}

// reserve picks a free name on the emptiest card. It fails if the table is due for a read, or full.
func (d *deviceNames) reserve(key attachmentKey) (s slot, ok bool) {
	d.change(key.instance, func(t *deviceTable) {
		// A retry keeps its name. With a new one each time, an outage of AttachVolume would use them all up.
		for name, use := range t.inUse {
			if use.volume == key.volume && time.Now().Before(use.until) && !t.isHeldByGuest(name) {
				s, ok = slot{name, use.card, true}, true
				return
			}
		}
		if time.Since(t.read) > rereadDevicesAfter {
			return
		}
		names := slices.Concat(preferredNames[t.next:], preferredNames[:t.next], spareNames)
		i := slices.IndexFunc(names, func(name string) bool {
			_, used := t.inUse[name]
			return !used && !t.isHeldByGuest(name)
		})
		if ok = i >= 0; !ok {
			return
		}
		load := make([]int, t.cards)
		for _, use := range t.inUse {
			if use.volume != "" && use.card < t.cards {
				load[use.card]++
			}
		}
		s = slot{name: names[i], card: int32(slices.Index(load, slices.Min(load)))}
		t.next = (t.next + i + 1) % len(preferredNames)
		t.inUse[s.name] = deviceUse{volume: key.volume, card: s.card, until: time.Now().Add(reserveFor)}
	})
	return s, ok
}

func (d *deviceNames) unreserve(id volume.InstanceID, name string) {
	d.change(id, func(t *deviceTable) { delete(t.inUse, name) })
}

func (d *deviceNames) release(key attachmentKey) {
	d.change(key.instance, func(t *deviceTable) {
		maps.DeleteFunc(t.inUse, func(_ string, use deviceUse) bool { return use.volume == key.volume })
	})
}

// reread has the instance read again before the next name is picked.
func (d *deviceNames) reread(id volume.InstanceID) {
	d.change(id, func(t *deviceTable) { t.read = time.Time{} })
}

// quarantine sets a name aside that did not work. The table was wrong, so it is read again.
func (d *deviceNames) quarantine(id volume.InstanceID, name string) {
	d.change(id, func(t *deviceTable) {
		t.inUse[devicePath(name)] = deviceUse{until: time.Now().Add(quarantineFor)}
		t.read = time.Time{}
	})
}

// markHeldByGuest sets aside a name whose attach got stuck, or whose detach was forced. A former leader may have
// forced its neighbours off too, so the next name is picked far from it.
func (d *deviceNames) markHeldByGuest(id volume.InstanceID, name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	table, ok := d.tables.Get(id)
	if !ok {
		table = newDeviceTable()
	}
	name = devicePath(name)
	delete(table.inUse, name)
	table.heldByGuest[name], table.read = time.Now().Add(quarantineFor), time.Time{}
	if i := slices.Index(preferredNames, name); i >= 0 {
		table.next = (i + len(preferredNames)/2) % len(preferredNames)
	}
	d.tables.Put(id, table, quarantineFor)
}
