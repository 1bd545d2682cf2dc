package ec2sim_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"github.com/aws/smithy-go"
	"github.com/google/go-cmp/cmp"

	"github.com/cleat/cleat/internal/ec2sim"
)

const (
	zoneA, zoneB   = "us-east-1a", "us-east-1b"
	unknownVolume  = "vol-0123456789abcdef0"
	unknownMachine = "i-0123456789abcdef0"
	// step is how long all work takes in these tests.
	step = time.Second
)

type world struct {
	*ec2sim.Sim
	t   *testing.T
	ec2 *ec2.Client
}

func newWorld(t *testing.T, config ec2sim.Config) world {
	sim := ec2sim.New(config)
	t.Cleanup(func() { ok(t, sim.Close()) })
	return world{sim, t, ec2.NewFromConfig(clientConfig(sim, "driver"))}
}

func clientConfig(sim *ec2sim.Sim, accessKey string) aws.Config {
	return aws.Config{
		Region: sim.Region(), BaseEndpoint: new("http://127.0.0.1"), HTTPClient: &http.Client{Transport: sim},
		Credentials: credentials.NewStaticCredentialsProvider(accessKey, "secret", ""),
		Retryer:     func() aws.Retryer { return aws.NopRetryer{} },
	}
}

// simulate runs a test on the virtual clock.
func simulate(t *testing.T, test func(*testing.T, world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, ec2sim.Config{Seed: 1})
		w.Update(func(s *ec2sim.Settings) {
			d := ec2sim.Fixed(step)
			s.Latency = ec2sim.Latency{Create: d, Attach: d, Detach: d, Delete: d, Modify: d, Optimize: d, Snapshot: d, Initialize: d}
		})
		test(t, w)
	})
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("(-want +got):\n%s", diff)
	}
}

func contains(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got the error %v, want one with %q", err, text)
	}
}

// code returns a call's error code, which is empty for success.
func code[T any](_ T, err error) string {
	if api, isAPI := errors.AsType[smithy.APIError](err); isAPI {
		return api.ErrorCode()
	}
	if err != nil {
		return ec2sim.NoReply
	}
	return ""
}

func filter(name string, values ...string) []types.Filter {
	return []types.Filter{{Name: &name, Values: values}}
}

func tagged(kind types.ResourceType, key, value string) []types.TagSpecification {
	return []types.TagSpecification{{ResourceType: kind, Tags: []types.Tag{{Key: &key, Value: &value}}}}
}

func gp3(name string) *ec2.CreateVolumeInput {
	return &ec2.CreateVolumeInput{
		AvailabilityZone: new(zoneA), VolumeType: "gp3", Size: new(int32(1)), ClientToken: &name,
		TagSpecifications: tagged("volume", "CSIVolumeName", name),
	}
}

func (w world) create(in *ec2.CreateVolumeInput) (string, error) {
	out, err := w.ec2.CreateVolume(w.t.Context(), in)
	if err != nil {
		return "", err
	}
	return *out.VolumeId, nil
}

func (w world) attach(volume, instance, device string) string {
	return code(w.ec2.AttachVolume(w.t.Context(), &ec2.AttachVolumeInput{VolumeId: &volume, InstanceId: &instance, Device: &device}))
}

func (w world) detach(volume, instance string, force bool) string {
	return code(w.ec2.DetachVolume(w.t.Context(), &ec2.DetachVolumeInput{VolumeId: &volume, InstanceId: &instance, Force: &force}))
}

func (w world) resize(volume string, gib int32) string {
	return code(w.ec2.ModifyVolume(w.t.Context(), &ec2.ModifyVolumeInput{VolumeId: &volume, Size: &gib}))
}

func (w world) delete(volume string) string {
	return code(w.ec2.DeleteVolume(w.t.Context(), &ec2.DeleteVolumeInput{VolumeId: &volume}))
}

func (w world) snapshot(volume string) (string, error) {
	out, err := w.ec2.CreateSnapshot(w.t.Context(), &ec2.CreateSnapshotInput{VolumeId: &volume})
	if err != nil {
		return "", err
	}
	return *out.SnapshotId, nil
}

func (w world) list(filters []types.Filter) ([]types.Volume, error) {
	out, err := w.ec2.DescribeVolumes(w.t.Context(), &ec2.DescribeVolumesInput{Filters: filters})
	if err != nil {
		return nil, err
	}
	return out.Volumes, nil
}

func (w world) describe(id string) types.Volume { return must(w.list(filter("volume-id", id)))[0] }

// shown is a volume's state as DescribeVolumes shows it, followed by those of its attachments.
func (w world) shown(id string) string {
	volumes := must(w.list(filter("volume-id", id)))
	if len(volumes) == 0 {
		return "absent"
	}
	text := string(volumes[0].State)
	for _, a := range volumes[0].Attachments {
		text += " " + string(a.State)
	}
	return text
}

// attached returns a new volume on a new instance.
func (w world) attached() (volume, instance string) {
	volume, instance = w.AddVolume(ec2sim.Volume{}).ID, w.AddInstance(ec2sim.Instance{}).ID
	ok(w.t, w.Attach(volume, instance, "/dev/xvdaa"))
	return volume, instance
}

// snapshotGroup snapshots an instance's volumes, apart from its root.
func (w world) snapshotGroup(instance string, excluded ...string) ([]types.SnapshotInfo, error) {
	out, err := w.ec2.CreateSnapshots(w.t.Context(), &ec2.CreateSnapshotsInput{
		InstanceSpecification: &types.InstanceSpecification{InstanceId: &instance, ExcludeBootVolume: new(true), ExcludeDataVolumeIds: excluded},
		TagSpecifications:     tagged("snapshot", "group", "a"), CopyTagsFromSource: "volume",
	})
	if err != nil {
		return nil, err
	}
	return out.Snapshots, nil
}
