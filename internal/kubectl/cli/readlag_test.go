package cli

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/cleat/cleat/internal/ec2sim"
)

func lagMetrics(measured, allowance, floor float64) string {
	return fmt.Sprintf(`# TYPE cleat_ec2_read_lag_allowance_seconds gauge
cleat_ec2_read_lag_allowance_seconds %g
# TYPE cleat_ec2_read_lag_floor_seconds gauge
cleat_ec2_read_lag_floor_seconds %g
# TYPE cleat_ec2_read_lag_seconds gauge
cleat_ec2_read_lag_seconds %g
`, allowance, floor, measured)
}

func TestDoctorShowsTheReadLag(t *testing.T) {
	metrics := func(text string) func(*testEnv) {
		return func(env *testEnv) { env.podReplies["controller/metrics"] = text }
	}
	const notChecked = "· The lag of EC2's reads was not checked"
	for name, c := range map[string]struct {
		arrange func(*testEnv)
		want    []string
	}{
		"no lag":          {metrics(lagMetrics(0, 8, 8)), []string{"✓ Pod controller has seen no lag", "allows for 8s"}},
		"within the flag": {metrics(lagMetrics(1.2504, 8, 8)), []string{"✓ Pod controller has recently seen EC2's reads lag by 1.25s", "!raise"}},
		"at the flag":     {metrics(lagMetrics(8, 12, 8)), []string{"✓ Pod controller has recently seen", "allows for 12s", "!raise"}},
		"beyond the flag": {metrics(lagMetrics(30.2, 45, 8)), []string{
			" ! Pod controller has recently seen EC2's reads lag by 30.2s, which is more than --max-read-staleness (8s)",
			"allows for 45s", "wait longer", "raise the controller's --max-read-staleness to at least 31s", "1 warning",
		}},
		"within a raised flag": {metrics(lagMetrics(30, 60, 60)), []string{"✓ Pod controller has recently seen", "!raise"}},
		"only the second replica has seen it": {func(env *testEnv) {
			env.put("Pod kube-system/leader", driverPod("ebs-csi-controller", "b", ""))
			env.podReplies["leader/metrics"] = lagMetrics(20, 30, 8)
		}, []string{"✓ Pod controller", " ! Pod leader", "at least 20s"}},
		"one replica does not answer": {func(env *testEnv) { env.put("Pod kube-system/leader", driverPod("ebs-csi-controller", "b", "")) },
			[]string{"✓ Pod controller", notChecked + " on pod leader: the API server could not get its metrics"}},
		"no right to pods/proxy": {func(env *testEnv) { env.apiErrors["/proxy"] = http.StatusForbidden },
			[]string{notChecked, "get on pods/proxy in namespace kube-system"}},
		"no metrics port": {func(env *testEnv) {
			env.put(controller, "spec: {containers: [{name: ebs-plugin, command: [cleat-controller]}, {name: csi-snapshotter}]}")
		}, []string{notChecked, "no port named metrics"}},
		"aws-ebs-csi-driver": {func(env *testEnv) {
			env.put(controller, "spec: {containers: [{name: ebs-plugin}, {name: csi-snapshotter}]}")
		}, []string{notChecked, "no Cleat controller"}},
		"an older Cleat":      {metrics("# TYPE go_goroutines gauge\ngo_goroutines 9\n"), []string{notChecked, "no gauge cleat_ec2_read_lag_seconds"}},
		"a proxy's page":      {metrics("<html>Sign in</html>\n"), []string{notChecked, "not in Prometheus's format"}},
		"an impossible value": {metrics(lagMetrics(-1, 8, 8)), []string{notChecked, "impossible value -1"}},
	} {
		t.Run(name, func(t *testing.T) {
			env := newTestEnv(t)
			env.put("VolumeGroupSnapshotClass g", "driver: ebs.csi.aws.com")
			c.arrange(env)
			env.run("doctor", "--aws=off").want(exitOK, c.want...)
		})
	}
}

func TestDoctorUsesTheMetricsPortAndItsTLS(t *testing.T) {
	for args, want := range map[string]string{
		"": "/pods/http:controller:3302/proxy/metrics",
		"--metrics-cert-file=/tls/crt, --metrics-key-file=/tls/key": "/pods/https:controller:3302/proxy/metrics",
	} {
		env := newTestEnv(t)
		env.put(controller, driverPod("ebs-csi-controller", "a", args))
		env.run("doctor", "--aws=off").want(exitOK, "has seen no lag")
		if !slices.ContainsFunc(env.requests, func(r string) bool { return strings.Contains(r, want) }) {
			t.Errorf("with the flags %q, no request is for %s: %q", args, want, env.requests)
		}
	}
}

func TestExplainStaleReads(t *testing.T) {
	const message = "EC2's reads lag by 31s"
	waiting := func(arrange func(*testEnv), step string) explainCase {
		return explainCase{
			func(env *testEnv) { arrange(env); env.warn(claim, "", "5s", "StaleReads", message) },
			exitFound, []string{"(StaleReads)", step, message, "--max-read-staleness", "kubectl cleat doctor"},
		}
	}
	runExplain(t, "pod/db", map[string]explainCase{
		"a create":  waiting((*testEnv).unprovisioned, "EC2 to create it"),
		"an attach": waiting((*testEnv).unattached, "EC2 to attach it"),
		"a detach": waiting(func(env *testEnv) {
			env.moved()
			env.put(attachment, "metadata: {deletionTimestamp: @ago(1m)}")
		}, "EC2 to detach it"),
		"a resize": waiting(func(env *testEnv) { env.resized("1m") }, "EC2 to grow it"),
		"a resize that the user's own read shows": waiting(func(env *testEnv) {
			env.resized("1m")
			env.ec2.UpdateVolume(env.vars["$VOL"], func(v *ec2sim.Volume) { v.GiB = 2 })
		}, "EC2 has grown it"),
		"in a sidecar's error": {func(env *testEnv) {
			env.unprovisioned()
			env.warn(claim, "", "5s", "ProvisioningFailed", failedCreate+"StaleReads: "+message)
		}, exitFound, []string{"(StaleReads)"}},
		"no longer repeated": {func(env *testEnv) { env.unattached(); env.warn(claim, "", "30m", "StaleReads", message) }, exitUnderWay, []string{"!StaleReads"}},
		"the step is done":   {func(env *testEnv) { env.warn(claim, "", "5s", "StaleReads", message) }, exitOK, []string{"!StaleReads"}},
	})
}
