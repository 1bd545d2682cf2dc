package cloud

import (
	"context"
	"slices"
	"sync"

	"github.com/cleat/cleat/pkg/cloud/internal/operation"
	"github.com/cleat/cleat/pkg/volume"
)

// pendingChanges are the changes that calls under way ask of each volume. Whichever call gets to send a modification
// sends them all, so changes that arrive together cost one, and a lone one waits for nobody.
type pendingChanges struct {
	mu       sync.Mutex
	byVolume map[volume.ID][]*pendingChange
}

type pendingChange struct {
	change volume.Change
	op     *operation.Operation
	// recheck fails if the change is no longer wanted.
	recheck func(context.Context) (volume.Change, error)
}

func (p *pendingChanges) add(id volume.ID, added *pendingChange) (withdraw func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.byVolume == nil {
		p.byVolume = map[volume.ID][]*pendingChange{}
	}
	p.byVolume[id] = append(p.byVolume[id], added)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.byVolume[id] = slices.DeleteFunc(p.byVolume[id], func(x *pendingChange) bool { return x == added }); len(p.byVolume[id]) == 0 {
			delete(p.byVolume, id)
		}
	}
}

// stillWanted returns the changes of other calls that may go along with own's. A claim can withdraw a change while its call waits.
func (p *pendingChanges) stillWanted(ctx context.Context, id volume.ID, own *operation.Operation) []*pendingChange {
	p.mu.Lock()
	all := slices.Clone(p.byVolume[id])
	p.mu.Unlock()
	return slices.DeleteFunc(all, func(other *pendingChange) bool {
		if other.op == own {
			return true
		}
		_, err := other.recheck(ctx)
		return err != nil
	})
}

// merge adds to change each of the others that fits with it and that someone still waits for, and then alsoWanted if that fits.
// It returns the operations behind those changes, which it has committed to the modification.
func (p *pendingChanges) merge(v volume.Volume, change, alsoWanted volume.Change, others []*pendingChange) (volume.Change, []*operation.Operation) {
	with := func(other volume.Change) (volume.Change, bool) {
		both, ok := change.And(other)
		_, err := both.Target(context.Background(), v)
		return both, ok && err == nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	var coalesced []*operation.Operation
	for _, other := range p.byVolume[v.ID] {
		if both, ok := with(other.change); ok && slices.Contains(others, other) && other.op.Commit() {
			change, coalesced = both, append(coalesced, other.op)
		}
	}
	if both, ok := with(alsoWanted); ok {
		change = both
	}
	return change, coalesced
}
