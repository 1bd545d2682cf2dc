package backup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/hold"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

// Retention is the value of --keep: a number of ready backups, or an age. The zero value keeps everything.
type Retention struct {
	count int
	age   time.Duration
}

// Set implements pflag.Value.
func (r *Retention) Set(text string) error {
	if count, err := strconv.Atoi(strings.TrimSpace(text)); err == nil && count > 0 {
		*r = Retention{count: count}
		return nil
	}
	// Someone who types 6m may mean months, and would lose all but the newest backup.
	age, err := hold.ParseDuration(text)
	if err != nil || age < time.Hour || strings.ContainsAny(text, "mM") {
		return errors.New("give a number of backups such as 7, or an age in hours or days such as 36h or 30d")
	}
	*r = Retention{age: age}
	return nil
}

func (r *Retention) String() string {
	switch {
	case r.count > 0:
		return strconv.Itoa(r.count)
	case r.age > 0:
		return r.age.String()
	}
	return ""
}

// Type implements pflag.Value.
func (*Retention) Type() string { return "COUNT|AGE" }

// own returns the backups that the request may prune.
func (r Request) own(all []Backup) []Backup {
	return slices.DeleteFunc(slices.Clone(all), func(b Backup) bool { return b.Source != r.Source || b.Series != r.Series || b.Named })
}

// expired returns the backups to delete, given those of one series, oldest first.
//
// Only ready backups count, and the newest of them always stays. Of those that are not ready and are newer than that,
// the pending ones stay, since a first snapshot can take hours, and so does the last failure, to show its cause.
// While none is ready, every backup with a ready group stays: it may be all that a replica has.
func (r *Retention) expired(all []Backup, now time.Time) (expired []Backup) {
	if *r == (Retention{}) {
		return nil
	}
	ready, failed := 0, 0
	noneReady := !slices.ContainsFunc(all, func(b Backup) bool { return b.State == Ready })
	for _, b := range slices.Backward(all) {
		var keep bool
		switch b.State {
		case Ready:
			ready++
			keep = ready == 1 || ready <= r.count || now.Sub(b.Created) < r.age
		case Deleting:
			// A run that was killed while it pruned has left the other groups.
			keep = !slices.ContainsFunc(b.Groups, func(g Group) bool { return g.State != Deleting })
		case Pending:
			keep = ready == 0
		default:
			failed++
			keep = ready == 0 && failed == 1 || noneReady && slices.ContainsFunc(b.Groups, func(g Group) bool { return g.State == Ready })
		}
		if !keep {
			expired = append(expired, b)
		}
	}
	slices.Reverse(expired)
	return expired
}

// prune deletes groups. snapshot-controller deletes their members, and waits while a claim is being restored from one.
func (r Request) prune(ctx context.Context) (pruned []string, err error) {
	pruned = []string{}
	if r.Keep == (Retention{}) {
		return pruned, nil
	}
	listing, err := List(ctx, r.Scope, r.Source)
	if err != nil {
		return pruned, err
	}
	for _, b := range r.Keep.expired(r.own(listing.Items), r.Now()) {
		for _, g := range b.Groups {
			err := r.Dynamic.Resource(groups).Namespace(r.Namespace).Delete(ctx, g.Name, workload.Only(g.object))
			if kube.IgnoreNotFound(err) != nil {
				return pruned, fmt.Errorf("pruning the backup %s: %w", b.Name, err)
			}
		}
		pruned = append(pruned, b.Name)
	}
	return pruned, nil
}
