package cli

import (
	"encoding/json"
	"os"
	"reflect"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/kubectl/explain"
)

func TestArgumentSpellingsAndUsageErrors(t *testing.T) {
	env := newTestEnv(t)
	want := env.run("explain", "pod/db", "-o", "json").out
	for _, line := range []string{"explain pod db -ojson", "explain pods.v1./db -ojson", "explain Pods/DB -o JSON", "-n Shop explain po/db --output=json --context=other"} {
		if got := env.run(strings.Fields(line)...).want(exitOK).out; got != want {
			t.Errorf("%s printed %s, want %s", line, got, want)
		}
	}
	for line, message := range map[string]string{
		"explain":                   "as pod/NAME, pvc/NAME,",
		"explain db":                "as pod/NAME, pvc/NAME,",
		"explain pod/shop/db":       "a namespace goes after -n",
		"explain deploy/db":         `"deploy" is not a kind`,
		"explain pods.apps/db":      `"pods.apps" is not a kind`,
		"explain pod/a_b":           "cannot be the name",
		"volumes -o name":           "use one of wide, json, yaml",
		"volumes -l a===b":          "identifier",
		"volumes --aws=maybe":       "use one of auto, on, off",
		"docter":                    "Did you mean this? doctor",
		"orphans --cluster-gone":    "needs --cluster-id",
		"orphans delete":            "list the ids",
		"orphans delete all":        `"all" is not the id`,
		"orphans vol-0123456789abc": "unknown command",
	} {
		env.run(strings.Fields(line)...).want(exitUsage, message, "--help")
	}
	env.run("explain", "pod/db", "--context=other").want(exitFailed, "in namespace other")
	env.run("volumes", "--context=third").want(exitFailed, `"third"`)
	env.run("--help").want(exitOK, "kubectl cleat", "--kubeconfig", "Exit codes")
}

func TestJSONAndYAMLSayTheSame(t *testing.T) {
	env := newTestEnv(t)
	env.remove(claim)
	var fromJSON, fromYAML explain.Report
	env.must(json.Unmarshal([]byte(env.run("explain", "pod/db", "-o", "json").want(exitFound).out), &fromJSON))
	env.must(yaml.UnmarshalStrict([]byte(env.run("explain", "pod/db", "-o", "yaml").want(exitFound).out), &fromYAML))
	if !reflect.DeepEqual(fromJSON, fromYAML) || fromJSON.Reason != "ClaimMissing" || fromJSON.State != explain.Blocked {
		t.Errorf("JSON says %+v, and YAML %+v", fromJSON, fromYAML)
	}
}

func TestCompletion(t *testing.T) {
	env := newTestEnv(t)
	env.put("Namespace shop", "")
	for line, want := range map[string]string{
		"explain p":           "pod/\npvc/\npv/\n",
		"explain pv/":         "pv/pv\n",
		"explain pod/d":       "pod/db\n",
		"explain pvc d":       "data\n",
		"explain -n x pod/":   "",
		"volumes -n s":        "shop\n",
		"volumes --context o": "other\n",
		"volumes -o y":        "wide\njson\nyaml\n",
	} {
		var out strings.Builder
		Run(t.Context(), Process{Args: append([]string{"/bin/" + completer}, strings.Fields(line)...), Out: &out, Err: &strings.Builder{}})
		if got, _, _ := strings.Cut(out.String(), ":"); got != want {
			t.Errorf("%q is completed by %q, want %q", line, got, want)
		}
	}
}

func TestNothingFromOutsideControlsTheTerminal(t *testing.T) {
	const tricky = "\x1b[2J\u009b1m\r\u202e"
	env := newTestEnv(t)
	env.unmounted()
	env.warn(claim, "a", "1s", "DiskRefused", tricky)
	env.put("StorageClass odd", `provisioner: ebs.csi.aws.com, parameters: {"\e[2J": x}`)
	env.bind("odd", "odd", "\x1b[2J")
	env.addVolume(clusterTags("prod", "\u009b1m\r\u202e"))
	for _, line := range []string{"explain pod/db", "volumes", "doctor", "orphans", "explain pod/" + tricky} {
		for _, format := range []string{"wide", "json"} {
			r := env.run(append(strings.Split(line, " "), "-o", format)...)
			if all := r.out + r.err; strings.ContainsAny(all, "\x1b\u009b\r\u202e") || !strings.Contains(all, `\`) {
				t.Errorf("%q -o %s printed %q", line, format, all)
			}
		}
	}
}

func TestMetadataServiceIsCalledOnlyOnEC2(t *testing.T) {
	env := newTestEnv(t)
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	env.run("explain", "pod/db").want(exitOK, "$VOL in us-east-1a", "With AWS credentials")
	env.run("volumes").want(exitOK, "data $VOL gp3 1Gi")
	env.run("doctor").want(exitOK, "No IAM action was tried: no AWS credentials")
	env.run("orphans").want(exitFailed, "orphans needs AWS")
	if calls := env.metadataCalls.Load(); calls > 0 {
		t.Errorf("it got %d requests", calls)
	}

	// On an instance the plugin calls the metadata service, and gives up if it does not answer.
	env.onEC2 = true
	env.run("explain", "pod/db").want(exitOK, "With AWS credentials")
}

func TestAWSErrorsFallBackToKubernetesAlone(t *testing.T) {
	env := newTestEnv(t)
	env.run("volumes", "--aws=off").want(exitOK, "!Note")
	if calls := env.ec2.Calls(); len(calls) > 0 {
		t.Errorf("--aws=off called %s", calls[0].Action)
	}
	answerAgain := env.ec2.Intercept(func(c ec2sim.Call) ec2sim.Fault { return ec2sim.Fault{Hang: c.Action == "DescribeVolumes"} })
	env.run("explain", "pod/db").want(exitOK, "in pod db", "because EC2 did not answer in time.")
	answerAgain()
	env.ec2.Update(func(s *ec2sim.Settings) { s.Callers["dummy"] = ec2sim.Caller{Expired: true} })
	env.run("explain", "pod/db").want(exitOK, "Kubernetes alone", "RequestExpired", "!controller")
	env.run("explain", "pod/db", "--aws=on").want(exitFailed, "RequestExpired", "!controller")
}

func TestAnotherAccountDoesNotMakeVolumesMissing(t *testing.T) {
	env := newTestEnv(t)
	for _, node := range []string{"Node a", "Node b"} {
		env.put(node, `spec: {providerID: "aws:///us-east-1a/i-0000000000000dead"}`)
	}
	env.put(pv, "spec: {csi: {volumeHandle: vol-0000000000000dead}}")
	env.podReplies["node-a/v1/usage"] = `{"unmeasured": ["vol-0000000000000dead"]}`
	env.run("explain", "pod/db").want(exitOK, "for another account")
	env.run("volumes").want(exitOK, "Attached", "for another account")
	env.run("doctor").want(exitOK, "for another account")
	env.run("orphans").want(exitFailed, "for another account")
}

func TestWithNoKubeconfig(t *testing.T) {
	env := newTestEnv(t)
	env.must(os.Remove(os.Getenv("KUBECONFIG")))
	env.run("doctor").want(exitFailed, "no cluster is configured")
}
