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
	c.Apply(`{apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: $NAMESPACE}, driverName: ebs.csi.aws.com, parameters: {iops: "4000"}}`)
	apply := func(minReadySeconds int, size, more string) {
		_, err := c.TryKubectl(fmt.Sprintf(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {replicas: 2, podManagementPolicy: Parallel,
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}, selector: {matchLabels: {app: db}}, minReadySeconds: %d,
  template: {metadata: {labels: {app: db}}, spec: {terminationGracePeriodSeconds: 1, dnsPolicy: Default,
    containers: [{name: app, image: "busybox:1.37", command: [sleep, infinity], volumeMounts: [{name: data, mountPath: /data}]}]}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {storageClassName: xfs, accessModes: [ReadWriteOnce], resources: {requests: {storage: %s}}, %s}}]}}`,
			minReadySeconds, size, more), "apply", "--server-side", "--filename=-")
		c.Must(err)
	}
	identities := func() string {
		return c.Kubectl("get", "pods,pvc", "--output=jsonpath={range .items[*]}{.metadata.uid} {.metadata.deletionTimestamp} {.status.containerStatuses[*].restartCount}; {end}")
	}
	apply(0, "1Gi", "")
	c.WaitStatefulSet("db")
	before := identities()

	c.Cleat("resize", "sts/db", "--size=10Gi", "--attributes-class="+c.Namespace, "--yes")
	for _, claim := range []string{"data-db-0", "data-db-1"} {
		if v := c.EC2.Volume(c.VolumeID(claim)); v.GiB != 10 || v.IOPS != 4000 {
			t.Errorf("the volume of %s is %+v", claim, v.Shape)
		}
	}
	c.WaitStatefulSet("db")
	set := c.Kubectl("get", "sts/db", "--output=jsonpath={.metadata.uid}")
	c.Eventually("the new set owns the claims, which have grown", func() error {
		if got := c.Kubectl("get", "pvc", "--output=jsonpath={range .items[*]}{.metadata.ownerReferences[*].uid} {.status.capacity.storage};{end}"); got != strings.Repeat(set+" 10Gi;", 2) {
			return fmt.Errorf("they have %s", got)
		}
		return nil
	})
	// This also changes another field, which only its manager may do.
	apply(1, "10Gi", "volumeAttributesClassName: "+c.Namespace)
	c.WaitStatefulSet("db")
	if after := identities(); after != before {
		t.Errorf("the pods and claims were %s, and are %s", before, after)
	}
	if left := c.Kubectl("get", "configmaps", "--output=name"); strings.Contains(left, "cleat") {
		t.Errorf("the saved set is left: %s", left)
	}
}
