package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/ec2sim"
	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/backup"
	"github.com/cleat/cleat/tests/internal/cluster"
)

const (
	postgresBackups = 10
	postgresPod     = "postgres-0"
)

// postgresTest runs examples/postgres.yaml, on the image of scripts/postgres-image.sh.
type postgresTest struct {
	*cluster.Cluster
	t *testing.T
	// guide has the blocks of docs/database.md that have yet to run.
	guide []string
	// committed counts the transactions whose commit pgbench has seen.
	committed atomic.Int64
}

// TestPostgres follows docs/database.md under pgbench, and checks the database after each of its steps.
func TestPostgres(t *testing.T) {
	p := &postgresTest{t: t, Cluster: cluster.Fresh(t, cluster.Options{
		Snapshots: true, SecondZone: true, Images: []string{"out/cluster/postgres.tar"},
		// At EC2's 15 s between two snapshots of a volume, the backups alone would take minutes.
		EC2: func(s *ec2sim.Settings) { s.SnapshotInterval = time.Second },
	})}
	began := time.Now()
	step := func(name string, run func()) {
		run()
		t.Logf("%s: done at %s, with %d transactions", name, time.Since(began).Round(time.Second), p.committed.Load())
	}
	step("start", p.start)

	var atLeast []int64
	stopLoad := p.startLoad()
	step("backups", func() { atLeast = p.backUp() })
	step("separate snapshots", p.snapshotSeparately)
	stopLoad()
	step("restores", func() { p.checkRestores(atLeast) })

	stopLoad = p.startLoad()
	step("resize", p.resize)
	step("undelete under the pod", p.undeleteUnderPod)
	step("undelete after a restart", p.deleteAndUndelete)
	step("failover", p.moveBetweenZones)
	stopLoad()
	p.wantSound(postgresPod, p.committed.Load())
	step("schedule", p.runSchedule)
	if len(p.guide) > 0 {
		t.Errorf("these blocks of the guide were not run: %q", p.guide)
	}
}

var shellBlock = regexp.MustCompile("(?ms)^```sh\n(.*?)^```$")

// followGuide runs the guide's next block, which must have the command, and returns its output.
func (p *postgresTest) followGuide(command string) string {
	p.t.Helper()
	if len(p.guide) == 0 || !strings.Contains(p.guide[0], command) {
		p.t.Fatalf("the guide should go on with %q, and has %q", command, p.guide)
	}
	out, err := p.Command("", "bash", "-e", "-o", "pipefail", "-c", p.guide[0])
	p.Must(err)
	p.t.Logf("%s\n%s", p.guide[0], out)
	p.guide = p.guide[1:]
	return out
}

func (p *postgresTest) start() {
	page, err := p.Command("", "cat", "docs/database.md")
	p.Must(err)
	for _, block := range shellBlock.FindAllStringSubmatch(page, -1) {
		p.guide = append(p.guide, block[1])
	}
	p.followGuide("examples/postgres.yaml")
	p.CreatePod(cluster.Pod{Name: "client", Edit: func(pod *corev1.Pod) {
		password := &corev1.SecretKeySelector{LocalObjectReference: corev1.LocalObjectReference{Name: "postgres"}, Key: "password"}
		pod.Spec.Containers[0].Image = "postgres:15"
		pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "PGPASSWORD", ValueFrom: &corev1.EnvVarSource{SecretKeyRef: password}}}
	}})
	p.Exec(postgresPod, "pgbench --initialize --scale=1 --quiet")
	p.WaitReady("client")
}

var pgbenchProcessed = regexp.MustCompile(`transactions actually processed: (\d+)`)

// startLoad runs pgbench from another pod, with a checkpoint every half second, and finds the server again whenever it moves.
func (p *postgresTest) startLoad() (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for !stopped.Load() {
			pod, err := p.Client.CoreV1().Pods(p.Namespace).Get(p.t.Context(), postgresPod, metav1.GetOptions{})
			if err != nil || cluster.Ready(pod) != nil {
				time.Sleep(250 * time.Millisecond)
				continue
			}
			// pgbench prints its count also when the server shuts down under it.
			out, _ := p.TryExec("client", fmt.Sprintf(`export PGHOST=%s PGUSER=postgres PGCONNECT_TIMEOUT=5
				printf 'CHECKPOINT \\watch 0.5\n' | psql --quiet >/dev/null &
				timeout 30 pgbench --no-vacuum --client=2 --rate=30 --time=3 || true
				kill $!`, pod.Status.PodIP))
			if match := pgbenchProcessed.FindStringSubmatch(out); match != nil {
				count, _ := strconv.ParseInt(match[1], 10, 64)
				p.committed.Add(count)
			}
		}
	})
	stop = func() { stopped.Store(true); running.Wait() }
	p.t.Cleanup(stop)
	p.waitForCommits()
	return stop
}

func (p *postgresTest) waitForCommits() {
	p.t.Helper()
	before := p.committed.Load()
	p.Eventually("pgbench commits more", func() error {
		if p.committed.Load() == before {
			return errors.New("it has not")
		}
		return nil
	})
}

func (p *postgresTest) backups() (listing backup.Listing) {
	p.Must(json.Unmarshal([]byte(p.Cleat("backups", "--output=json")), &listing))
	return listing
}

// backUp returns, for each backup, how many transactions were committed before it. The first is the guide's, which also restores it.
func (p *postgresTest) backUp() (atLeast []int64) {
	for i := range postgresBackups {
		atLeast = append(atLeast, p.committed.Load())
		if i == 0 {
			p.followGuide("--to=sts/postgres-copy")
			continue
		}
		p.Cleat("backup", "sts/postgres", "--wait=false")
		p.waitForSnapshots(2 * (i + 1))
	}
	return atLeast
}

func (p *postgresTest) waitForSnapshots(want int) {
	p.t.Helper()
	p.Eventually(fmt.Sprint("EC2 has ", want, " snapshots"), func() error {
		if got := len(p.EC2.Snapshots()); got != want {
			return fmt.Errorf("it has %d", got)
		}
		return nil
	})
}

// snapshotSeparately takes the log, then a checkpoint, then the data, which so names a checkpoint that the log lacks.
func (p *postgresTest) snapshotSeparately() {
	p.Apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: separate}, driver: ebs.csi.aws.com, deletionPolicy: Delete}`)
	for _, claim := range []struct{ template, size string }{{"wal", "5Gi"}, {"data", "20Gi"}} {
		want := len(p.EC2.Snapshots()) + 1
		p.Apply(fmt.Sprintf(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: %s},
  spec: {volumeSnapshotClassName: separate, source: {persistentVolumeClaimName: %[1]s-postgres-0}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %[1]s-separate-0}, spec: {storageClassName: postgres, accessModes: [ReadWriteOnce],
  resources: {requests: {storage: %s}}, dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: %[1]s}}}`, claim.template, claim.size))
		p.waitForSnapshots(want)
		p.Exec(postgresPod, "psql --command=CHECKPOINT")
	}
}

// startCopy makes the example's StatefulSet under another name, to take up restored claims.
func (p *postgresTest) startCopy(name string) {
	sets := p.Client.AppsV1().StatefulSets(p.Namespace)
	set, err := sets.Get(p.t.Context(), "postgres", metav1.GetOptions{})
	p.Must(err)
	set.ObjectMeta = metav1.ObjectMeta{Name: name}
	set.Spec.Selector.MatchLabels["app"], set.Spec.Template.Labels["app"] = name, name
	// A dozen copies must fit on a small machine, and go with their set.
	set.Spec.Template.Spec.Containers[0].Resources = corev1.ResourceRequirements{}
	set.Spec.PersistentVolumeClaimRetentionPolicy.WhenDeleted = "Delete"
	_, err = sets.Create(p.t.Context(), set, metav1.CreateOptions{})
	p.Must(err)
}

// checkRestores starts all the copies at once. atLeast is as backUp returns it.
func (p *postgresTest) checkRestores(atLeast []int64) {
	listing := p.waitForBackups()
	if _, err := p.TryCleat("", "restore", "sts/postgres"); err == nil || !strings.Contains(err.Error(), "never overwrites") {
		p.t.Errorf("a restore over the live claims says %v", err)
	}
	otherZone := p.EC2.Volume(p.VolumeID("data-postgres-0")).StandbyZone
	copies := []string{"postgres-copy", "elsewhere"}
	p.Cleat("restore", listing.Items[1].Name, "--to=sts/elsewhere", "--zone="+otherZone)
	p.startCopy("postgres-copy")
	p.startCopy("separate")
	for i := len(copies); i < postgresBackups; i++ {
		copies = append(copies, fmt.Sprint("copy", i))
		p.Cleat("restore", listing.Items[i].Name, "--to=sts/"+copies[i])
		p.startCopy(copies[i])
	}
	if zone := p.EC2.Volume(p.VolumeID("data-elsewhere-0")).Zone; zone != otherZone {
		p.t.Errorf("with no pod yet, the restore to %s made a volume in %s", otherZone, zone)
	}
	p.startCopy("elsewhere")

	var counts []int64
	for i, name := range copies {
		counts = append(counts, p.wantSound(name+"-0", atLeast[i]))
		p.DeleteStatefulSet(name)
	}
	p.t.Log("the restores have these numbers of transactions:", counts)
	if !slices.IsSorted(counts) || len(slices.Compact(counts)) < postgresBackups/2 {
		p.t.Error("the backups are not of successive moments under load")
	}
	p.WaitPod("separate-0", "fails to recover", func(pod *corev1.Pod) error {
		if log, _ := p.TryKubectl("", "logs", pod.Name); !strings.Contains(log, "could not locate a valid checkpoint record") {
			return fmt.Errorf("it has logged: %s", log)
		}
		return nil
	})
	p.DeleteStatefulSet("separate")
}

func (p *postgresTest) waitForBackups() (listing backup.Listing) {
	p.Eventually("every backup is ready", func() error {
		listing = p.backups()
		for _, b := range listing.Items {
			if b.State != backup.Ready {
				return fmt.Errorf("%s is %s: %s", b.Name, b.State, b.Message)
			}
		}
		return nil
	})
	if len(listing.Items) != postgresBackups {
		p.t.Fatalf("there are %d backups", len(listing.Items))
	}
	for _, snapshot := range p.EC2.Snapshots() {
		if claim := snapshot.Tags[keys.TagClaimName]; snapshot.Group != "" && (claim == "" || p.VolumeID(claim) != snapshot.VolumeID) {
			p.t.Errorf("%s of %s names the claim %q", snapshot.ID, snapshot.VolumeID, claim)
		}
	}
	return listing
}

// wantSound checks a database with pg_amcheck and by pgbench's balances, and returns its number of transactions.
func (p *postgresTest) wantSound(pod string, atLeast int64) (transactions int64) {
	p.t.Helper()
	p.WaitReady(pod)
	out := p.Exec(pod, `pg_amcheck --install-missing --heapallindexed postgres
		psql --no-align --tuples-only --field-separator=' ' --command='SELECT count(*), coalesce(sum(delta), 0), (SELECT sum(abalance) FROM pgbench_accounts),
		  (SELECT sum(tbalance) FROM pgbench_tellers), (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history'`)
	var history, accounts, tellers, branches int64
	if _, err := fmt.Sscan(out, &transactions, &history, &accounts, &tellers, &branches); err != nil {
		p.t.Fatalf("the check of %s printed %q", pod, out)
	}
	if accounts != history || tellers != history || branches != history || transactions < atLeast {
		p.t.Errorf("%s has the transactions and balances %s, want at least %d transactions and four equal balances", pod, strings.TrimSpace(out), atLeast)
	}
	return transactions
}

func (p *postgresTest) resize() {
	before := p.WaitReady(postgresPod)
	p.followGuide("kubectl cleat resize")
	if v := p.EC2.Volume(p.VolumeID("data-postgres-0")); v.GiB != 40 {
		p.t.Errorf("the volume is %+v", v.Shape)
	}
	if gib, _ := strconv.Atoi(p.Exec(postgresPod, `echo $(($(stat -f -c '%b * %S' $PGDATA) >> 30))`)); gib < 39 {
		p.t.Errorf("the filesystem has %d GiB", gib)
	}
	// The set takes the manifest with the same change, which it would refuse with its old template.
	p.Apply(strings.Replace(p.Example("postgres.yaml"), "storage: 20Gi", "storage: 40Gi", 1))
	p.WaitStatefulSet("postgres")
	p.wantNoRestart(before)
}

func (p *postgresTest) wantNoRestart(before *corev1.Pod) {
	p.t.Helper()
	if after := p.WaitReady(postgresPod); after.UID != before.UID || after.Status.ContainerStatuses[0].RestartCount > 0 {
		p.t.Errorf("the pod restarted: %+v", after.Status)
	}
}

func (p *postgresTest) undeleteUnderPod() {
	before := p.WaitReady(postgresPod)
	p.followGuide("kubectl cleat undelete")
	p.wantNoRestart(before)
}

// deleteAndUndelete lets the StatefulSet start an empty database, as it would before anyone noticed.
func (p *postgresTest) deleteAndUndelete() {
	data := p.PV("data-postgres-0").Name
	p.Kubectl("delete", "pvc", "data-postgres-0", "wal-postgres-0", "--wait=false")
	p.DeletePod(postgresPod)
	waitHeld(p.t, p.Cluster, data)
	p.WaitReady(postgresPod)
	if out, err := p.TryExec(postgresPod, "psql --command='TABLE pgbench_branches'"); err == nil {
		p.t.Fatalf("the new claims are not empty: %s", out)
	}
	p.Cleat("undelete", "pvc/data-postgres-0", "pvc/wal-postgres-0", "--yes")
	p.WaitReady(postgresPod)
	p.waitForCommits()
}

func (p *postgresTest) moveBetweenZones() {
	from := p.Node(p.WaitReady(postgresPod).Spec.NodeName).Zone
	waitInSync(p.Cluster, "data-postgres-0", "wal-postgres-0")
	p.Apply(`{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: postgres}, spec: {maxUnavailable: 0, selector: {matchLabels: {app: postgres}}}}`)
	if _, err := p.TryCleat("", "failover", "pvc/data-postgres-0", "--yes"); err == nil || !strings.Contains(err.Error(), "may not be evicted") {
		p.t.Fatalf("under a budget that allows nothing, the drill says %v", err)
	}
	p.Kubectl("delete", "pdb", "postgres")
	if out := p.followGuide("kubectl cleat failover"); !strings.Contains(out, "hello") {
		p.t.Errorf("the guide's first row is gone: %s", out)
	}
	to := p.Node(p.WaitReady(postgresPod).Spec.NodeName).Zone
	for _, claim := range []string{"data-postgres-0", "wal-postgres-0"} {
		if v := p.EC2.Volume(p.VolumeID(claim)); to == from || v.Zone != to {
			p.t.Errorf("the pod went from %s to %s, and the volume of %s is active in %s", from, to, claim, v.Zone)
		}
	}
	if traces := p.Kubectl("get", "nodes", "--output=jsonpath={.items[*].spec.taints}{.items[*].spec.unschedulable}"); strings.TrimSpace(traces) != "" {
		p.t.Errorf("the nodes are left with %s", traces)
	}
	p.waitForCommits()
}
