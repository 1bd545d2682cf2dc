package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
)

// newVolume is a volume that EC2 has accepted.
type newVolume struct {
	id      string
	request *ec2.CreateVolumeInput
	reply[ec2.CreateVolumeOutput]
	// took is the time until a read showed it available, once one has.
	took time.Duration
}

func (r *run) tags(kind types.ResourceType) []types.TagSpecification {
	return []types.TagSpecification{{ResourceType: kind, Tags: []types.Tag{{Key: new(runTag), Value: &r.RunID}}}}
}

func (r *run) newToken() *string { return new("cleat-verify-" + r.RunID + "-" + randomHex(8)) }

// smallVolume is the request for the cheapest volume. It is encrypted, since many accounts allow no other.
func (r *run) smallVolume() *ec2.CreateVolumeInput {
	return &ec2.CreateVolumeInput{
		ClientToken: r.newToken(), AvailabilityZone: &r.zone, VolumeType: types.VolumeTypeGp3, Size: new(int32(1)),
		Encrypted: new(true), TagSpecifications: r.tags(types.ResourceTypeVolume),
	}
}

// sendCreate is the only sender of CreateVolume, so that the inventory misses nothing.
func (r *run) sendCreate(ctx context.Context, request *ec2.CreateVolumeInput) (newVolume, error) {
	created, err := mutate(ctx, r.client, "CreateVolume", r.ec2.CreateVolume, request)
	v := newVolume{request: request, reply: created}
	if err == nil {
		v.id = aws.ToString(created.out.VolumeId)
	}
	return v, r.created.record(v.id, created.exchange, err)
}

// create makes a volume, once the first one has shown that volumes can be found and deleted.
func (r *run) create(ctx context.Context, request *ec2.CreateVolumeInput) (newVolume, error) {
	if _, err := firstVolume(ctx, r); err != nil {
		return newVolume{}, err
	}
	return r.sendCreate(ctx, request)
}

func (r *run) createAvailable(ctx context.Context, request *ec2.CreateVolumeInput) (newVolume, error) {
	v, err := r.create(ctx, request)
	if err != nil {
		return v, err
	}
	return r.awaitAvailable(ctx, v)
}

// createMany makes small volumes, and waits for them side by side.
func (r *run) createMany(ctx context.Context, count int) ([]newVolume, error) {
	results := make(chan lookup[newVolume])
	for range count {
		go func() {
			v, err := r.createAvailable(ctx, r.smallVolume())
			results <- lookup[newVolume]{v, err}
		}()
	}
	var volumes []newVolume
	var err error
	for range count {
		result := <-results
		if volumes = append(volumes, result.value); result.err != nil {
			err = result.err
		}
	}
	return volumes, err
}

// firstVolume stands before all others. A policy that goes by tags answers a dry run only for a volume that exists.
var firstVolume = once(func(ctx context.Context, r *run) (newVolume, error) {
	if _, err := r.readVolumes(ctx, r.byRunTag()); err != nil {
		return newVolume{}, err
	}
	v, err := r.sendCreate(ctx, r.smallVolume())
	if err != nil {
		return v, err
	}
	if v, err = r.awaitAvailable(ctx, v); err != nil {
		return v, err
	}
	_, err = mutate(ctx, r.client, "DeleteVolume", r.ec2.DeleteVolume, &ec2.DeleteVolumeInput{VolumeId: &v.id, DryRun: new(true)})
	return v, allowed(err)
})

// use is what one of the run's standing volumes is for. Together they fill more than a page of five.
type use int

const (
	forCounting use = iota // the first volume
	forModifications
	forOverlappingModifications
	forSnapshots
	forClones
	forAttaching
	forNameClash
	uses
)

var standingVolumes = once(func(ctx context.Context, r *run) ([]newVolume, error) {
	first, err := firstVolume(ctx, r)
	if err != nil {
		return nil, err
	}
	others, err := r.createMany(ctx, int(uses)-1)
	return append([]newVolume{first}, others...), err
})

func (r *run) volume(ctx context.Context, u use) (id string, err error) {
	volumes, err := standingVolumes(ctx, r)
	if err != nil {
		return "", err
	}
	return volumes[u].id, nil
}

func findVolume(o observation[types.Volume], id string) (types.Volume, bool) {
	i := slices.IndexFunc(o.items, func(v types.Volume) bool { return aws.ToString(v.VolumeId) == id })
	if i < 0 {
		return types.Volume{}, false
	}
	return o.items[i], true
}

var errVanished = errors.New("EC2 accepted a volume and then removed it, as it does when these credentials cannot use the account's default KMS key for EBS")

// askTokenAfter is how long to go by reads before asking the client token whether a volume still exists.
const askTokenAfter = 30 * time.Second

func (r *run) awaitAvailable(ctx context.Context, v newVolume) (newVolume, error) {
	var shown types.Volume
	for askedToken := false; ; askedToken = true {
		o, err := r.volumes.await(ctx, v.id, v.answered, func(o observation[types.Volume]) phase {
			var found bool
			switch shown, found = findVolume(o, v.id); {
			case !found && !askedToken && time.Since(v.answered) > askTokenAfter:
				return givenUp
			case !found:
				return notShown
			case shown.State == types.VolumeStateCreating:
				return underWay
			}
			return finished
		})
		switch {
		case err != nil:
			return v, err
		case shown.State == types.VolumeStateAvailable:
			v.took = o.sent.Sub(v.answered)
			return v, nil
		case shown.State != "":
			return v, fmt.Errorf("a new volume ended in the state %s", shown.State)
		}
		if _, err := r.sendCreate(ctx, v.request); hasCode(err, codeTokenMismatch) {
			r.created.markRemoved(v.id)
			return v, errVanished
		}
	}
}

func (r *run) deleteVolume(ctx context.Context, id string) error {
	_, err := mutate(ctx, r.client, "DeleteVolume", r.ec2.DeleteVolume, &ec2.DeleteVolumeInput{VolumeId: &id})
	if err == nil {
		r.created.markRemoved(id)
	}
	return err
}
