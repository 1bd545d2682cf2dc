package iam_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"
	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/iam"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/driver"
	"github.com/cleat/cleat/pkg/volume"
)

const zone = "us-east-1a"

var oneWriter = &csi.VolumeCapability{
	AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
}

// role is a Controller service, and a bare EC2 client, under one policy.
type role struct {
	csi.ControllerServer
	cloud        *cloud.Cloud
	t            *testing.T
	sim          *ec2sim.Sim
	ec2          *ec2.Client
	id, instance string
	names        int
}

func inAccount(t *testing.T, name string, test func(t *testing.T, sim *ec2sim.Sim)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			sim := ec2sim.New(ec2sim.Config{Seed: 1})
			sim.Update(func(s *ec2sim.Settings) {
				s.Latency, s.Staleness = ec2sim.TypicalLatency(), ec2sim.Uniform(0, 2*time.Second)
				s.Latency.Optimize = ec2sim.Fixed(time.Minute)
			})
			defer func() {
				time.Sleep(time.Minute) // lets calls in flight end
				_ = sim.Close()
			}()
			test(t, sim)
		})
	})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func controllerPolicy(c iam.Controller) iam.Document {
	return must(iam.ForController(cloud.IAMActions(), c))
}

func newRole(t *testing.T, sim *ec2sim.Sim, clusterID string, document iam.Document) *role {
	key := "key-" + clusterID
	sim.Update(func(s *ec2sim.Settings) {
		s.Callers[key] = ec2sim.Caller{Policy: must(ec2sim.ParsePolicy(must(json.Marshal(document))))}
	})
	config := aws.Config{
		Region: sim.Region(), HTTPClient: &http.Client{Transport: sim}, BaseEndpoint: new("http://127.0.0.1"),
		Credentials: credentials.NewStaticCredentialsProvider(key, "secret", ""),
	}
	r := &role{
		t: t, sim: sim, id: clusterID, ec2: ec2.NewFromConfig(config),
		instance: sim.AddInstance(ec2sim.Instance{Tags: map[string]string{"eks:cluster-name": clusterID}}).ID,
		cloud:    cloud.New(cloud.Config{AWS: config}),
	}
	r.ControllerServer = driver.NewController(driver.ControllerConfig{Cloud: r.cloud, Tagging: volume.Tagging{ClusterID: clusterID}})
	time.Sleep(time.Minute)
	return r
}

// ctx first waits out the simulator's lag and EC2's pause between two snapshots or modifications.
func (r *role) ctx() context.Context {
	time.Sleep(5 * time.Minute)
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Hour)
	r.t.Cleanup(cancel)
	return ctx
}

func (r *role) newName() string { r.names++; return fmt.Sprint("of-", r.id, "-", r.names) }

func (r *role) create(source *csi.VolumeContentSource, parameters map[string]string) (string, error) {
	all := map[string]string{keys.ParameterClaimName: "data"}
	maps.Copy(all, parameters)
	reply, err := r.CreateVolume(r.ctx(), &csi.CreateVolumeRequest{
		Name: r.newName(), Parameters: all, VolumeContentSource: source,
		CapacityRange: &csi.CapacityRange{RequiredBytes: 4 * volume.GiB}, VolumeCapabilities: []*csi.VolumeCapability{oneWriter},
		AccessibilityRequirements: &csi.TopologyRequirement{Requisite: []*csi.Topology{{Segments: map[string]string{keys.TopologyZone: zone}}}},
	})
	return reply.GetVolume().GetVolumeId(), err
}

func (r *role) restore(snapshot string, parameters map[string]string) (string, error) {
	return r.create(&csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: snapshot}}}, parameters)
}

func (r *role) clone(id string) (string, error) {
	return r.create(&csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: id}}}, nil)
}

func (r *role) snapshot(id string, parameters map[string]string) (string, error) {
	request := &csi.CreateSnapshotRequest{Name: r.newName(), SourceVolumeId: id, Parameters: parameters}
	for {
		if reply, err := r.CreateSnapshot(r.ctx(), request); err != nil || reply.GetSnapshot().GetReadyToUse() {
			return reply.GetSnapshot().GetSnapshotId(), err
		}
	}
}

func errOf[T any](_ T, err error) error { return err }

func (r *role) attach(id, instance string, volumeContext map[string]string) error {
	return errOf(r.ControllerPublishVolume(r.ctx(), &csi.ControllerPublishVolumeRequest{VolumeId: id, NodeId: instance, VolumeCapability: oneWriter, VolumeContext: volumeContext}))
}

func (r *role) detach(id, instance string) error {
	return errOf(r.ControllerUnpublishVolume(r.ctx(), &csi.ControllerUnpublishVolumeRequest{VolumeId: id, NodeId: instance}))
}

func (r *role) grow(id string) error {
	return errOf(r.ControllerExpandVolume(r.ctx(), &csi.ControllerExpandVolumeRequest{VolumeId: id, CapacityRange: &csi.CapacityRange{RequiredBytes: 8 * volume.GiB}}))
}

func (r *role) modify(id, key, value string) error {
	return errOf(r.ControllerModifyVolume(r.ctx(), &csi.ControllerModifyVolumeRequest{VolumeId: id, MutableParameters: map[string]string{key: value}}))
}

func (r *role) delete(id string) error {
	return errOf(r.DeleteVolume(r.ctx(), &csi.DeleteVolumeRequest{VolumeId: id}))
}

func (r *role) deleteSnapshot(id string) error {
	return errOf(r.DeleteSnapshot(r.ctx(), &csi.DeleteSnapshotRequest{SnapshotId: id}))
}

// group takes a group of two volumes, which it attaches to a new instance beside one that is not the role's.
func (r *role) group(volumes ...string) error {
	instance := r.sim.AddInstance(ec2sim.Instance{Tags: map[string]string{"eks:cluster-name": r.id}}).ID
	for i, id := range append(volumes, r.sim.AddVolume(ec2sim.Volume{}).ID) {
		must(0, r.sim.Attach(id, instance, fmt.Sprintf("/dev/xvd%c", 'f'+i)))
	}
	service := driver.NewGroupController(driver.GroupConfig{Cloud: r.cloud, Tagging: volume.Tagging{ClusterID: r.id}})
	return errOf(service.CreateVolumeGroupSnapshot(r.ctx(), &csi.CreateVolumeGroupSnapshotRequest{Name: r.newName(), SourceVolumeIds: volumes}))
}

// failOver publishes a Multi-AZ volume with the tags of the given one, in its standby zone.
func (r *role) failOver(like string) error {
	id := r.sim.AddVolume(ec2sim.Volume{Zone: "us-east-1b", StandbyZone: zone, Tags: r.sim.Volume(like).Tags}).ID
	return r.attach(id, r.instance, nil)
}

// live takes a volume through the steps that every policy allows.
func (r *role) live(id string) error {
	return cmp.Or(r.attach(id, r.instance, nil), r.grow(id), r.modify(id, "throughput", "200"), r.detach(id, r.instance), r.delete(id))
}

func (r *role) addInTreeVolume(clusterID string) string {
	return r.sim.AddVolume(ec2sim.Volume{Shape: ec2sim.Shape{GiB: 4}, Tags: map[string]string{keys.TagClaimName: "old", keys.TagClusterPrefix + clusterID: "owned"}}).ID
}

// uses holds, for each feature, requests that need it. They start from a volume of the role's own.
var uses = map[iam.Feature]func(r *role, id string) error{
	iam.Snapshots: func(r *role, id string) error {
		snapshot, err := r.snapshot(id, nil)
		if err != nil {
			return err
		}
		restored, err := r.restore(snapshot, nil)
		return cmp.Or(err, r.live(restored), r.deleteSnapshot(snapshot))
	},
	iam.AnySnapshot: func(r *role, _ string) error {
		return errOf(r.restore(r.sim.AddSnapshot(ec2sim.Snapshot{GiB: 1}).ID, nil))
	},
	iam.SnapshotLocks: func(r *role, id string) error {
		return errOf(r.snapshot(id, map[string]string{"lockMode": "governance", "lockDuration": "1"}))
	},
	iam.FastRestore: func(r *role, id string) error {
		return errOf(r.snapshot(id, map[string]string{"fastSnapshotRestoreAvailabilityZones": zone}))
	},
	iam.Clones: func(r *role, _ string) error {
		clone, err := r.clone(must(r.create(nil, map[string]string{"encrypted": "true"})))
		return cmp.Or(err, r.attach(clone, r.instance, nil))
	},
	iam.Tags: func(r *role, id string) error {
		return cmp.Or(r.modify(id, "tagSpecification_1", "team=db"), r.modify(id, "tagDeletion_1", "team"), r.modify(id, "iopspergb", "800"))
	},
	iam.Initialization: func(r *role, _ string) error {
		id, err := r.sim.Do("CreateVolume", map[string]string{
			"AvailabilityZone": zone, "SnapshotId": r.sim.AddSnapshot(ec2sim.Snapshot{GiB: 1}).ID, "TagSpecification.1.ResourceType": "volume",
			"TagSpecification.1.Tag.1.Key": keys.TagManaged, "TagSpecification.1.Tag.1.Value": "true",
			"TagSpecification.1.Tag.2.Key": keys.TagClusterName, "TagSpecification.1.Tag.2.Value": r.id,
		})
		return r.attach(must(id, err), r.instance, map[string]string{"blockattachuntilinitialized": "true"})
	},
	iam.MultiAZ:        (*role).failOver,
	iam.GroupSnapshots: func(r *role, id string) error { return r.group(id, must(r.create(nil, nil))) },
	iam.GroupsBesideAnyVolume: func(r *role, id string) error {
		r.sim.Update(func(s *ec2sim.Settings) { s.Quirks.AuthorizesExcluded = true })
		defer r.sim.Update(func(s *ec2sim.Settings) { s.Quirks.AuthorizesExcluded = false })
		return r.group(id, must(r.create(nil, nil)))
	},
	iam.Health: func(r *role, id string) error { return errOf(r.cloud.Statuses(r.ctx(), []volume.ID{volume.ID(id)})) },
	iam.InTree: func(r *role, _ string) error { return r.live(r.addInTreeVolume(r.id)) },
}

func wantDenied(t *testing.T, what string, err error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), "UnauthorizedOperation") {
		t.Errorf("%s: got %v, want a denial", what, err)
	}
}

func TestPolicyAllowsAVolumesLifeWithItsFeaturesAndNoOthers(t *testing.T) {
	type testCase struct {
		id       string
		document iam.Document
		allowed  []iam.Feature
	}
	ofTrial := []iam.Feature{iam.Snapshots, iam.SnapshotLocks, iam.FastRestore, iam.Clones, iam.Tags, iam.Initialization, iam.Health, iam.MultiAZ, iam.GroupSnapshots}
	ofCluster := append(slices.Clone(ofTrial), iam.InTree)
	shipped := append(slices.Clone(ofCluster), iam.AnySnapshot)
	cases := map[string]testCase{
		"trial":         {"prod-cleat-trial", must(iam.ForTrial(cloud.IAMActions(), iam.Controller{ClusterID: "prod"})), ofTrial},
		"shipped":       {"", controllerPolicy(iam.Controller{}), shipped},
		"shipped, id":   {"prod", controllerPolicy(iam.Controller{}), shipped},
		"no id, none":   {"", controllerPolicy(iam.Controller{Features: []string{"none"}}), nil},
		"cluster, none": {"prod", controllerPolicy(iam.Controller{ClusterID: "prod", Features: []string{"none"}}), nil},
		"cluster":       {"prod", controllerPolicy(iam.Controller{ClusterID: "prod", InstanceTag: "eks:cluster-name=prod"}), ofCluster},
	}
	for _, f := range iam.Features {
		implied := map[iam.Feature][]iam.Feature{
			iam.AnySnapshot: {iam.Snapshots}, iam.SnapshotLocks: {iam.Snapshots}, iam.FastRestore: {iam.Snapshots}, iam.GroupSnapshots: {iam.Snapshots},
			iam.GroupsBesideAnyVolume: {iam.GroupSnapshots, iam.Snapshots}, iam.Health: {iam.Initialization}, iam.Initialization: {iam.Health},
		}[f]
		cases["only "+string(f)] = testCase{"prod", controllerPolicy(iam.Controller{ClusterID: "prod", Features: []string{string(f)}}), append(implied, f)}
	}
	for name, c := range cases {
		inAccount(t, name, func(t *testing.T, sim *ec2sim.Sim) {
			r := newRole(t, sim, c.id, c.document)
			if err := r.live(must(r.create(nil, nil))); err != nil {
				t.Errorf("a volume's life: %v", err)
			}
			for _, f := range iam.Features {
				if err := uses[f](r, must(r.create(nil, nil))); !slices.Contains(c.allowed, f) {
					wantDenied(t, string(f), err)
				} else if err != nil {
					t.Errorf("%s: %v", f, err)
				}
			}
		})
	}
}

func (r *role) tag(id, key, value string) error {
	return errOf(r.ec2.CreateTags(r.ctx(), &ec2.CreateTagsInput{Resources: []string{id}, Tags: []types.Tag{{Key: &key, Value: &value}}}))
}

func (r *role) untag(id string, tags ...types.Tag) error {
	return errOf(r.ec2.DeleteTags(r.ctx(), &ec2.DeleteTagsInput{Resources: []string{id}, Tags: tags}))
}

func TestRoleCannotTouchAnotherClustersVolumes(t *testing.T) {
	for name, c := range map[string]struct {
		id, otherID string
		document    iam.Document
	}{
		"another cluster":       {"dev", "prod", controllerPolicy(iam.Controller{ClusterID: "dev"})},
		"a cluster with no id":  {"dev", "", controllerPolicy(iam.Controller{ClusterID: "dev"})},
		"a longer id":           {"prod", "prod-2", controllerPolicy(iam.Controller{ClusterID: "prod"})},
		"an id in another case": {"Prod", "prod", controllerPolicy(iam.Controller{ClusterID: "Prod"})},
		"a trial":               {"prod-cleat-trial", "prod", must(iam.ForTrial(cloud.IAMActions(), iam.Controller{ClusterID: "prod"}))},
		"a trial with no id":    {"cleat-trial", "", must(iam.ForTrial(cloud.IAMActions(), iam.Controller{}))},
		"verify":                {"", "prod", must(iam.ForVerify(cloud.IAMActions(), iam.Verify{}))},
	} {
		inAccount(t, name, func(t *testing.T, sim *ec2sim.Sim) {
			r, other := newRole(t, sim, c.id, c.document), newRole(t, sim, c.otherID, controllerPolicy(iam.Controller{ClusterID: c.otherID}))
			encrypted := map[string]string{"encrypted": "true"}
			idle, attached := must(other.create(nil, encrypted)), must(other.create(nil, encrypted))
			snapshot := must(other.snapshot(idle, nil))
			must(0, other.attach(attached, other.instance, nil))
			volumes := []string{idle}
			if !strings.EqualFold(c.id, c.otherID) {
				volumes = append(volumes, other.addInTreeVolume(c.otherID))
			}
			spare := []string{must(other.create(nil, nil)), must(other.create(nil, nil))}
			before := len(sim.Calls())

			for _, id := range volumes {
				wantDenied(t, "attach", r.attach(id, r.instance, nil))
				wantDenied(t, "grow", r.grow(id))
				wantDenied(t, "modify", r.modify(id, "throughput", "200"))
				wantDenied(t, "set a tag", r.modify(id, "tagSpecification_1", "team=db"))
				wantDenied(t, "remove a tag", r.untag(id, types.Tag{Key: new("Name")}))
				wantDenied(t, "snapshot", errOf(r.snapshot(id, nil)))
				wantDenied(t, "delete", r.delete(id))
			}
			wantDenied(t, "fail over", r.failOver(idle))
			wantDenied(t, "group", r.group(spare...))
			wantDenied(t, "clone", errOf(r.clone(idle)))
			wantDenied(t, "detach", r.detach(attached, other.instance))
			wantDenied(t, "restore", errOf(r.restore(snapshot, nil)))
			wantDenied(t, "delete the snapshot", r.deleteSnapshot(snapshot))
			wantDenied(t, "lock the snapshot", errOf(r.ec2.LockSnapshot(r.ctx(), &ec2.LockSnapshotInput{
				SnapshotId: &snapshot, LockMode: types.LockModeGovernance, LockDuration: new(int32(1)),
			})))
			wantDenied(t, "fast restore", errOf(r.ec2.EnableFastSnapshotRestores(r.ctx(), &ec2.EnableFastSnapshotRestoresInput{
				SourceSnapshotIds: []string{snapshot}, AvailabilityZones: []string{zone},
			})))
			for _, id := range append(volumes, snapshot) {
				wantDenied(t, "tag it as its own", r.tag(id, keys.TagClusterName, c.id))
				wantDenied(t, "tag it as a run's", r.tag(id, iam.VerifyTag, "run"))
				wantDenied(t, "tag it as its own in-tree volume", r.tag(id, keys.TagClusterPrefix+c.id, "owned"))
			}
			for _, call := range sim.Calls()[before:] {
				if call.Applied {
					t.Errorf("%s changed something", call.Action)
				}
			}
		})
	}
}

func TestRoleCannotMoveItsOwnVolumeToAnotherCluster(t *testing.T) {
	inAccount(t, "dev", func(t *testing.T, sim *ec2sim.Sim) {
		r := newRole(t, sim, "dev", controllerPolicy(iam.Controller{ClusterID: "dev", InstanceTag: "eks:cluster-name=dev"}))
		id := must(r.create(nil, nil))
		for _, key := range []string{keys.TagClusterName, strings.ToUpper(keys.TagClusterName), keys.TagClusterPrefix + "prod"} {
			wantDenied(t, "set "+key, r.tag(id, key, "prod"))
		}
		wantDenied(t, "remove the cluster's tag", r.untag(id, types.Tag{Key: new(keys.TagClusterName)}))
		wantDenied(t, "remove all tags", r.untag(id))
		misconfigured := newRole(t, sim, "prod", controllerPolicy(iam.Controller{ClusterID: "dev"}))
		wantDenied(t, "create under another id", errOf(misconfigured.create(nil, nil)))
		wantDenied(t, "attach to another cluster's node", r.attach(id, misconfigured.instance, nil))
	})
}

func TestRestoreToAnotherKeyNeedsBothKeys(t *testing.T) {
	const prefix = "arn:aws:kms:us-east-1:" + ec2sim.Account + ":key/"
	from, to := prefix+"11111111-1111-1111-1111-111111111111", prefix+"22222222-2222-2222-2222-222222222222"
	for name, named := range map[string][]string{"both": {from, to}, "one": {from}} {
		inAccount(t, name, func(t *testing.T, sim *ec2sim.Sim) {
			r := newRole(t, sim, "prod", controllerPolicy(iam.Controller{ClusterID: "prod", KMSKeys: named}))
			snapshot := must(r.snapshot(must(r.create(nil, map[string]string{"encrypted": "true", "kmsKeyId": from})), nil))
			if _, err := r.restore(snapshot, map[string]string{"encrypted": "true", "kmsKeyId": to}); (err == nil) != (name == "both") {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestVerifyPolicyAllowsARunAndOnlyItsInstance(t *testing.T) {
	inAccount(t, "verify", func(t *testing.T, sim *ec2sim.Sim) {
		named, other := sim.AddInstance(ec2sim.Instance{}).ID, sim.AddInstance(ec2sim.Instance{}).ID
		r := newRole(t, sim, "", must(iam.ForVerify(cloud.IAMActions(), iam.Verify{Instances: []string{" " + strings.ToUpper(named)}})))
		wantDenied(t, "create without a run's tag", errOf(r.create(nil, nil)))
		id := *must(r.ec2.CreateVolume(r.ctx(), &ec2.CreateVolumeInput{
			AvailabilityZone: new(zone), Size: new(int32(4)), VolumeType: types.VolumeTypeGp3,
			TagSpecifications: []types.TagSpecification{{ResourceType: types.ResourceTypeVolume, Tags: []types.Tag{{Key: new(iam.VerifyTag), Value: new("run")}}}},
		})).VolumeId
		wantDenied(t, "attach to another instance", r.attach(id, other, nil))
		wantDenied(t, "hand it to a cluster", r.tag(id, keys.TagClusterName, "prod"))
		wantDenied(t, "hand it to another run", r.tag(id, iam.VerifyTag, "other"))
		bystander := sim.AddVolume(ec2sim.Volume{}).ID
		wantDenied(t, "attach a bystander's volume", r.attach(bystander, named, nil))
		multiAZ := sim.AddVolume(ec2sim.Volume{StandbyZone: "us-east-1b"}).ID
		must(0, sim.Attach(multiAZ, named, "/dev/sdz"))
		for _, request := range []ec2.FailoverVolumesInput{{VolumeId: &multiAZ}, {InstanceId: &named}} {
			request.SourceActiveAvailabilityZone = new(zone)
			wantDenied(t, "fail a bystander's volume over", errOf(r.ec2.FailoverVolumes(r.ctx(), &request)))
		}
		for _, instance := range []string{named, other} {
			wantDenied(t, "take a bystander's volume into a group", errOf(r.ec2.CreateSnapshots(r.ctx(), &ec2.CreateSnapshotsInput{
				InstanceSpecification: &types.InstanceSpecification{InstanceId: &instance, ExcludeBootVolume: new(true)},
				TagSpecifications:     []types.TagSpecification{{ResourceType: types.ResourceTypeSnapshot, Tags: []types.Tag{{Key: new(iam.VerifyTag), Value: new("run")}}}},
			})))
		}
		r.instance = named
		if err := cmp.Or(r.tag(id, iam.VerifyTag+"-step", "1"), r.live(id)); err != nil {
			t.Error(err)
		}
	})
}
