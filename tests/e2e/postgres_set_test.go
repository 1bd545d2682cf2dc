package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cleat/cleat/tests/internal/cluster"
)

// TestResizeStatefulSet has the set that is the easiest to harm: it owns its claims, and a server-side apply manages it.
func TestResizeStatefulSet(t *testing.T) {
	c := cluster.Shared(t)
	apply := func(size string) {
		_, err := c.TryKubectl(fmt.Sprintf(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {replicas: 2, podManagementPolicy: Parallel,
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}, selector: {matchLabels: {app: db}}, minReadySeconds: %d,
  template: {metadata: {labels: {app: db}}, spec: {terminationGracePeriodSeconds: 1, dnsPolicy: Default,
    containers: [{name: app, image: "busybox:1.37", command: [sleep, infinity], volumeMounts: [{name: data, mountPath: /data}]}]}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {storageClassName: xfs, accessModes: [ReadWriteOnce], resources: {requests: {storage: %sGi}}}}]}}`,
			len(size), size), "apply", "--server-side", "--filename=-")
		c.Must(err)
	}
	identities := func() string {
		return c.Kubectl("get", "pods,pvc", "--output=jsonpath={range .items[*]}{.metadata.uid} {.metadata.deletionTimestamp} {.status.containerStatuses[*].restartCount}; {end}")
	}
	apply("1")
	c.WaitStatefulSet("db")
	before := identities()

	c.Cleat("resize", "sts/db", "--size=10Gi", "--yes")
	c.WaitStatefulSet("db")
	set := c.Kubectl("get", "sts/db", "--output=jsonpath={.metadata.uid}")
	c.Eventually("the new set owns the claims, which have grown", func() error {
		if got := c.Kubectl("get", "pvc", "--output=jsonpath={range .items[*]}{.metadata.ownerReferences[*].uid} {.status.capacity.storage};{end}"); got != strings.Repeat(set+" 10Gi;", 2) {
			return fmt.Errorf("they have %s", got)
		}
		return nil
	})
	// This also changes another field, which only its manager may do.
	apply("10")
	c.WaitStatefulSet("db")
	if after := identities(); after != before {
		t.Errorf("the pods and claims were %s, and are %s", before, after)
	}
	if left := c.Kubectl("get", "configmaps", "--output=name"); strings.Contains(left, "cleat") {
		t.Errorf("the saved set is left: %s", left)
	}
}
