//go:build linux

package trial

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/pkg/host"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	// resultTTL is the least time from the end of one check to the start of the next. Anyone who reaches the port can ask.
	resultTTL = 30 * time.Second
	// replyWait is how long a request waits for a check, and diskWait how long the check waits for one disk.
	replyWait, diskWait = 8 * time.Second, 3 * time.Second
)

// checker looks at one volume at a time, however many ask.
type checker struct {
	client *kube.Client
	node   string
	plan   func(context.Context, host.StageRequest) (host.Plan, error)
	wanted chan *check

	mu   sync.Mutex // also guards the fields of each check
	last *check
}

// check is one pass over the volumes.
type check struct {
	started, ended time.Time
	done           chan struct{}
	verdicts       []usage.WouldMount
	err            error
}

func newChecker(client *kube.Client, node string, plan func(context.Context, host.StageRequest) (host.Plan, error)) *checker {
	return &checker{client: client, node: node, plan: plan, wanted: make(chan *check, 1)}
}

// report returns the verdicts of a recent check, or as many as the present one has in time.
func (c *checker) report(ctx context.Context) (usage.WouldMountReport, error) {
	c.mu.Lock()
	if c.last == nil || !c.last.ended.IsZero() && time.Since(c.last.ended) >= resultTTL {
		c.last = &check{started: time.Now(), done: make(chan struct{}), err: errors.New("the Kubernetes API has not answered yet")}
		c.wanted <- c.last
	}
	k := c.last
	c.mu.Unlock()

	select {
	case <-k.done:
	case <-ctx.Done():
	case <-time.After(replyWait):
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return usage.WouldMountReport{Volumes: slices.Clone(k.verdicts), AgeSeconds: int64(time.Since(k.started).Seconds())}, k.err
}

func (c *checker) run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case k := <-c.wanted:
			c.checkAll(ctx, k)
		}
	}
}

func (c *checker) checkAll(ctx context.Context, k *check) {
	update := func(change func()) {
		c.mu.Lock()
		defer c.mu.Unlock()
		change()
	}
	handles, err := OtherVolumes(ctx, c.client, c.node)
	if err != nil {
		err = fmt.Errorf("reading the Node: %w", err)
	}
	verdicts := make([]usage.WouldMount, len(handles))
	for i, handle := range handles {
		verdicts[i] = usage.WouldMount{Volume: handle, Verdict: usage.Unknown, Message: "it has not been checked yet: ask again"}
	}
	update(func() { k.verdicts, k.err = verdicts, err })
	for i, handle := range handles {
		verdict := c.checkOne(ctx, handle)
		update(func() { k.verdicts[i] = verdict })
	}
	update(func() { k.ended = time.Now() })
	close(k.done)
}

func (c *checker) checkOne(ctx context.Context, handle volume.ID) usage.WouldMount {
	v := usage.WouldMount{Volume: handle, Verdict: usage.Unknown}
	attached, err := c.lookUp(ctx, handle)
	if err != nil {
		v.Message = err.Error()
		return v
	}
	v.PersistentVolume = attached.name
	if claim := attached.spec.ClaimRef; claim != nil {
		v.Claim = claim.Namespace + "/" + claim.Name
	}
	var plan host.Plan
	request, err := attached.stageRequest()
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, diskWait)
		defer cancel()
		plan, err = c.plan(ctx, request)
	}
	switch {
	case err != nil && (volume.KindOf(err) == volume.Internal || volume.ReasonOf(err) == volume.DeviceNotReady):
		v.Message = err.Error()
	case err != nil:
		v.Verdict, v.Reason, v.Message = usage.Refuses, volume.ReasonOf(err), volume.NoticeOf(err).Message
	case plan.Format:
		v.Verdict, v.Message = usage.Formats, "the disk is blank, so Cleat would format it"
	case plan.Check:
		v.Verdict, v.Message = usage.ChecksFirst, "the filesystem records errors. Cleat would run `e2fsck -p`, and refuse it if that cannot repair them"
	default:
		v.Verdict = usage.Mounts
	}
	return v
}
