package verify

import (
	"context"
	"encoding/json"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/iam"
	"github.com/cleat/cleat/internal/kubectl/verify/report"
	"github.com/cleat/cleat/pkg/cloud"
)

// world is an account with instances to ask about, and a bystander's resources.
type world struct {
	*ec2sim.Sim
	t       *testing.T
	options Options
	// only, if set, has the areas and ids of the questions that the next plan asks.
	only []string
	// transport is between the next client and the simulator.
	transport func(*http.Request) (*http.Response, error)

	bystanderVolumes   []ec2sim.Volume
	bystanderSnapshots []ec2sim.Snapshot
}

// simulatedDisks do for the instance what the simulator's state allows, without loop devices.
type simulatedDisks struct{ *world }

func (d *simulatedDisks) attachment(id string) ec2sim.Attachment {
	return d.Volume(id).Attachment(d.options.Instance)
}
func (d *simulatedDisks) Has(id string) bool { return d.attachment(id).Plugged }

func (d *simulatedDisks) Write(id string, _ []byte) error {
	if d.isBystanders(id) || !slices.Contains(d.Volume(id).Writers, d.options.Instance) {
		return syscall.EIO
	}
	return nil
}

func (d *simulatedDisks) Trim(id string, _ int) error {
	if !d.attachment(id).Trim {
		return syscall.EOPNOTSUPP
	}
	return nil
}

func (d *simulatedDisks) Read(_ string, length int) ([]byte, error) {
	data := make([]byte, length)
	d.Update(func(s *ec2sim.Settings) {
		if s.Quirks.TrimmedReadsNoise {
			copy(data, "noise")
		}
	})
	return data, nil
}

const otherRun = "20000101-000000-abcdef"

// simulate runs a test on the virtual clock, and then checks that the bystander's resources were left alone.
func simulate(t *testing.T, test func(*testing.T, *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{Sim: ec2sim.New(ec2sim.Config{Seed: 1}), t: t}
		defer func() { must(t, w.Close()) }()
		w.transport = w.RoundTrip
		w.Update(func(s *ec2sim.Settings) {
			s.Latency = ec2sim.TypicalLatency()
			s.Latency.Optimize, s.Latency.Initialize = ec2sim.Fixed(time.Second), ec2sim.Fixed(time.Minute)
		})
		w.options.Instance = w.AddInstance(ec2sim.Instance{Type: "g5.48xlarge", Zone: "us-east-1b", HiddenDevices: []string{"/dev/xvdcz"}}).ID
		w.options.TerminatedInstance = w.AddInstance(ec2sim.Instance{State: ec2sim.Terminated}).ID
		w.options.SecondInstance = w.AddInstance(ec2sim.Instance{Zone: "us-east-1c"}).ID
		w.options.Disks = &simulatedDisks{world: w}
		w.addBystander()
		test(t, w)
		w.checkBystander()
	})
}

// skipIfShort is for the tests that make a whole run for each of many cases, which takes minutes under the race detector.
func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("too slow for -short, which `make test RACE=1` sets; `make test` runs it")
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (w *world) addBystander() {
	for _, tags := range []map[string]string{nil, {runTag: otherRun}, {runTag: "*"}, {runTag + "-counter": "1"}} {
		snapshot := w.AddSnapshot(ec2sim.Snapshot{Tags: tags})
		w.AddVolume(ec2sim.Volume{Tags: tags, SnapshotID: snapshot.ID, Zone: "us-east-1b"})
	}
	must(w.t, w.Attach(w.AddVolume(ec2sim.Volume{Zone: "us-east-1b"}).ID, w.options.Instance, "/dev/xvdcy"))
	time.Sleep(2 * worstLag) // Every read shows that attachment.
	w.bystanderVolumes, w.bystanderSnapshots = w.Volumes(), w.Snapshots()
}

func (w *world) isBystanders(id string) bool {
	return slices.ContainsFunc(w.bystanderVolumes, func(v ec2sim.Volume) bool { return v.ID == id }) ||
		slices.ContainsFunc(w.bystanderSnapshots, func(s ec2sim.Snapshot) bool { return s.ID == id }) || w.Volume(id).Root
}

func (w *world) checkBystander() {
	w.t.Helper()
	for _, c := range w.Calls() {
		for _, id := range c.Resources {
			ours := id == w.options.Instance || id == w.options.SecondInstance || id == w.options.TerminatedInstance ||
				(!w.isBystanders(id) && len(w.VolumeHistory(id))+len(w.SnapshotHistory(id)) > 0)
			if !isRead(c.Action) && !ours {
				w.t.Errorf("%s named %s, which is not the run's", c.Action, id)
			}
		}
	}
	for _, v := range w.bystanderVolumes {
		if now := w.Volume(v.ID); !reflect.DeepEqual(now, v) {
			w.t.Errorf("the bystander's volume became %+v", now)
		}
	}
}

// left returns what exists, apart from the bystander's, once EC2 has finished whatever is under way.
func (w *world) left() (ids []string) {
	time.Sleep(10 * time.Minute)
	for _, v := range w.Volumes() {
		ids = append(ids, v.ID)
	}
	for _, s := range w.Snapshots() {
		ids = append(ids, s.ID)
	}
	return slices.DeleteFunc(ids, w.isBystanders)
}

func (w *world) wantNothingLeft() {
	w.t.Helper()
	if left := w.left(); len(left) > 0 {
		w.t.Errorf("%v are left", left)
	}
}

func (w *world) client() *ec2.Client {
	return ec2.New(ec2.Options{
		Region: w.Region(), BaseEndpoint: new("http://127.0.0.1"), HTTPClient: smithyhttp.ClientDoFunc(w.transport),
		Credentials: credentials.NewStaticCredentialsProvider("user", "secret", ""), HTTPSignerV4: keyOnly{},
	})
}

// keyOnly saves the time of signing, since the simulator reads only the key's id.
type keyOnly struct{}

func (keyOnly) SignHTTP(_ context.Context, c aws.Credentials, r *http.Request, _, _, _ string, _ time.Time, _ ...func(*v4.SignerOptions)) error {
	r.Header.Set("Authorization", "Credential="+c.AccessKeyID+"/")
	return nil
}

func quiet(string) {}

func (w *world) plan() *Plan {
	w.t.Helper()
	plan, err := NewPlan(w.t.Context(), w.client(), w.options)
	must(w.t, err)
	plan.questions = slices.DeleteFunc(plan.questions, func(q question) bool {
		return w.only != nil && !slices.Contains(w.only, q.area) && !slices.Contains(w.only, q.id)
	})
	return plan
}

// verify makes a whole run, which must clean up after itself.
func (w *world) verify() findings {
	w.t.Helper()
	outcome := w.plan().Run(w.t.Context(), quiet)
	must(w.t, outcome.CleanupFailure)
	w.wantNothingLeft()
	return w.findings(outcome)
}

func (w *world) cleanUp(ctx context.Context, run string) error {
	return NewCleaner(w.client(), DefaultWait).Remove(ctx, []string{run}, quiet)
}

// enforceOwnPolicy gives the caller what `kubectl cleat policy verify` prints.
func (w *world) enforceOwnPolicy() {
	document, err := iam.ForVerify(cloud.IAMActions(), iam.Verify{Partition: "aws", Instances: []string{w.options.Instance, w.options.SecondInstance, w.options.TerminatedInstance}})
	must(w.t, err)
	data, err := json.Marshal(document)
	must(w.t, err)
	policy, err := ec2sim.ParsePolicy(data)
	must(w.t, err)
	w.Update(func(s *ec2sim.Settings) { s.Policy = policy })
}

// deny gives the caller every permission but some.
func (w *world) deny(actions ...string) {
	policy, err := ec2sim.ParsePolicy([]byte(`{"Statement": {"Effect": "Allow", "Resource": "*", "NotAction": ["ec2:` + strings.Join(actions, `", "ec2:`) + `"]}}`))
	must(w.t, err)
	w.Update(func(s *ec2sim.Settings) { s.Policy = policy })
}

func (w *world) applied(action string) (n int) {
	for _, c := range w.Calls(action) {
		if c.Applied {
			n++
		}
	}
	return n
}

// findings are a run's report.
type findings struct {
	t *testing.T
	report.Report
}

func (w *world) findings(o Outcome) findings {
	f := findings{w.t, report.New("test", w.Region())}
	f.Add(o.Findings...)
	return f
}

func (f findings) get(id string) report.Finding {
	f.t.Helper()
	i := slices.IndexFunc(f.Findings, func(found report.Finding) bool { return found.ID == id })
	if i < 0 {
		f.t.Fatalf("the report has no finding %s", id)
	}
	return f.Findings[i]
}

func (f findings) want(id string, result report.Result, answer string) {
	f.t.Helper()
	if got := f.get(id); got.Result != result || got.Answer != answer {
		f.t.Errorf("%s is %s with the answer %q, want %s with %q. Seen: %s", id, got.Result, got.Answer, result, answer, got.Seen)
	}
}

// with returns the ids of the findings that have a result.
func (f findings) with(result report.Result) (ids []string) {
	for _, found := range f.Findings {
		if found.Result == result {
			ids = append(ids, found.ID)
		}
	}
	return ids
}

func (f findings) json() []byte {
	data, err := json.Marshal(f.Report)
	must(f.t, err)
	return data
}

// settings returns what a new simulator makes of the report.
func (f findings) settings() (settings ec2sim.Settings) {
	f.t.Helper()
	parsed, err := ec2sim.ParseReport(f.json())
	must(f.t, err)
	sim := ec2sim.New(ec2sim.Config{})
	sim.Update(parsed.Apply)
	sim.Update(func(s *ec2sim.Settings) { settings = *s })
	must(f.t, sim.Close())
	return settings
}
