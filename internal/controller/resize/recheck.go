package resize

import (
	"context"

	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/expand"
	"github.com/cleat/cleat/pkg/volume"
)

// recheckingCloud gives the claim the last word on each modification.
type recheckingCloud struct {
	driver.Cloud
	claims *expand.Controller
}

func (c recheckingCloud) Modify(ctx context.Context, id volume.ID, change volume.Change, pending func(context.Context) (volume.Change, error)) error {
	return c.Cloud.Modify(ctx, id, change, func(ctx context.Context) (volume.Change, error) {
		// This may wait for the resizer, so it comes first.
		wanted, err := pending(ctx)
		if err != nil {
			return volume.Change{}, err
		}
		catchUp, err := c.claims.Recheck(ctx, id, change)
		wanted, _ = wanted.And(catchUp) // which names no figure of its own, and so contradicts none
		return wanted, err
	})
}
