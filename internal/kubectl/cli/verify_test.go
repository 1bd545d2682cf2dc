package cli

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/iam"
)

// newVerifyEnv has AWS credentials and no cluster. It denies the actions that it is given.
func newVerifyEnv(t *testing.T, denied ...string) *testEnv {
	env := newTestEnv(t)
	t.Setenv("KUBECONFIG", os.DevNull)
	t.Setenv("AWS_REGION", "us-east-1")
	env.ec2.Intercept(func(c ec2sim.Call) ec2sim.Fault {
		if slices.Contains(denied, c.Action) {
			return ec2sim.Fault{Code: "UnauthorizedOperation"}
		}
		return ec2sim.Fault{}
	})
	return env
}

// slowActions serve the questions that take long on the real clock. Package verify tests those.
var slowActions = []string{"CreateTags", "ModifyVolume", "CreateSnapshot", "CopyVolumes", "FailoverVolumes"}

func (env *testEnv) wantNoMutation() {
	env.t.Helper()
	for _, c := range env.ec2.Calls() {
		if c.Applied {
			env.t.Errorf("%s took effect", c.Action)
		}
	}
}

func TestVerifyRefusesMistypedFlags(t *testing.T) {
	env := newVerifyEnv(t)
	for flags, want := range map[string]string{
		"--instance=node-1":                  "not an instance's id",
		"--fill-instance":                    "--fill-instance needs --instance",
		"--second-instance=i-0123abcd":       "--second-instance needs --instance",
		"--on-instance":                      "--on-instance needs --instance",
		"--aws=off --exhaust-read-limits":    "--exhaust-read-limits does not go with --aws=off",
		"--aws=off":                          "nothing to verify",
		"--aws=off --instance=i-0123abcd":    "--instance does not go with --aws=off",
		"--image=busybox":                    "--image needs --storage-class",
		"--storage-class=":                   "--storage-class is empty",
		"--run=20260131-120000-1a2b3c":       "--run needs --cleanup",
		"--cleanup --run=":                   "--run is empty",
		"--cleanup --run=2026*":              "not a run's id",
		"--cleanup --wait=-1s":               "--wait cannot be negative",
		"--cleanup --instance=i-0123abcd":    "--instance does not go with --cleanup",
		"--terminated-instance=vol-0123abcd": "not an instance's id",
	} {
		env.run(strings.Fields("verify --yes "+flags)...).want(exitUsage, want)
	}
	if calls := env.ec2.Calls(); len(calls) > 0 {
		t.Errorf("EC2 got %s", calls[0].Action)
	}
}

func TestVerifyCreatesNothingWithoutAYes(t *testing.T) {
	env := newVerifyEnv(t)
	id := env.ec2.AddInstance(ec2sim.Instance{Zone: "us-east-1c"}).ID
	env.runWith(strings.NewReader("yes\n"), "verify", "--instance= "+strings.ToUpper(id)).want(exitFailed,
		"In us-east-1, as arn:aws:sts::"+ec2sim.Account, "nearly all in us-east-1c", "Attachments to "+id, "costs under",
		"kubectl cleat verify --cleanup --run=", "nothing was created: there is no terminal to ask on, so pass --yes")
	env.run("verify", "--yes", "--instance=i-0123abcd").want(exitFailed, "EC2 in us-east-1 does not know i-0123abcd")
	env.run("verify", "--yes", "--terminated-instance="+id).want(exitFailed, "is running: --terminated-instance needs one that is terminated")
	env.run("verify", "--yes", "--instance="+id, "--second-instance="+id).want(exitFailed, "must be in another zone")
	env.run("verify", "--yes", "--storage-class=gp3").want(exitFailed, "no cluster is configured")
	env.ec2.Update(func(s *ec2sim.Settings) { s.Callers["*"] = ec2sim.Caller{Expired: true} })
	env.run("verify", "--yes").want(exitFailed, "RequestExpired")
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	env.run("verify", "--yes").want(exitFailed, "verify needs AWS, but no AWS credentials were found")
	env.wantNoMutation()
}

func TestVerifyExitCodes(t *testing.T) {
	t.Run("no problem", func(t *testing.T) {
		env := newVerifyEnv(t, slowActions...)
		before := len(env.ec2.Volumes())
		r := env.run("verify", "--yes", "-o", "json").want(exitOK, "Nothing of this run is left in EC2.", `"answer": "same-volume"`)
		if _, err := ec2sim.ParseReport([]byte(r.out)); err != nil || strings.Contains(r.out, ec2sim.Account) || len(env.ec2.Volumes()) != before {
			t.Errorf("got the error %v and %d volumes, from %s", err, len(env.ec2.Volumes()), r.out)
		}
	})
	t.Run("a problem", func(t *testing.T) {
		env := newVerifyEnv(t, slowActions...)
		env.ec2.Update(func(s *ec2sim.Settings) { s.Quirks.RepeatsPageToken = true })
		env.run("verify", "--yes").want(exitFound, "✗ page-token-repeats asks Does a page", "assumes It does not.", "follows Every read of more than one page fails.", "1 problem;")
	})
	t.Run("no volume", func(t *testing.T) {
		newVerifyEnv(t, "CreateVolume").run("verify", "--yes").want(exitFailed,
			"seen Not asked: these credentials are denied ec2:CreateVolume.", "error: most questions got no answer")
	})
	t.Run("Ctrl-C", func(t *testing.T) {
		env := newVerifyEnv(t)
		before := len(env.ec2.Volumes())
		ctx, interrupt := context.WithCancel(t.Context())
		env.ec2.Intercept(func(c ec2sim.Call) ec2sim.Fault {
			if c.Action == "CreateVolume" {
				interrupt()
			}
			return ec2sim.Fault{}
		})
		var out, err strings.Builder
		code := Run(ctx, Process{Args: []string{"kubectl-cleat", "verify", "--yes"}, In: strings.NewReader(""), Out: &out, Err: &err})
		result{env, out.String(), err.String(), code}.want(exitInterrupted, "Nothing of this run is left in EC2.", "!assumes", "!error")
		if made := env.ec2.Calls("CreateVolume"); len(made) != 1 || !made[0].Applied || len(env.ec2.Volumes()) != before {
			t.Errorf("%d creates left %d volumes", len(made), len(env.ec2.Volumes())-before)
		}
	})
}

func TestVerifyCleanup(t *testing.T) {
	const first, second = "20200131-120000-1a2b3c", "20200131-130000-4d5e6f"
	env := newVerifyEnv(t)
	add := func(run string) string {
		return env.ec2.AddVolume(ec2sim.Volume{Tags: map[string]string{iam.VerifyTag: run}}).ID
	}
	ofFirst, ofSecond, ofNoRun := add(first), add(second), add("keep")
	exists := func(id string) bool { return env.ec2.Volume(id).State != ec2sim.Deleted }

	env.run("verify", "--cleanup").want(exitFailed, first+" us-east-1 "+ofFirst, ofSecond, "!"+ofNoRun, "nothing was removed")
	env.wantNoMutation()
	env.run("verify", "--cleanup", "--yes", "--run="+first).want(exitOK, "Nothing of "+first+" is left in us-east-1.", "!"+ofSecond)
	if exists(ofFirst) || !exists(ofSecond) {
		t.Error("--run did not remove that run's volume alone")
	}
	env.run("verify", "--cleanup", "--yes").want(exitOK, "Nothing of "+second+" is left")
	if exists(ofSecond) || !exists(ofNoRun) {
		t.Error("--cleanup did not remove the volumes of runs alone")
	}
	env.run("verify", "--cleanup", "--wait=0").want(exitOK, "Nothing is left in us-east-1.")
}
