package e2e

import (
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/cleat/cleat/internal/kubectl/backup"
)

// runSchedule runs the example's CronJob twice, under its own account, and follows the pruned backup to EC2.
func (p *postgresTest) runSchedule() {
	p.Apply(strings.NewReplacer("--keep=48", "--keep=1", "concurrencyPolicy:", "suspend: true\n  concurrencyPolicy:").Replace(p.Example("backup-schedule.yaml")))
	var job, log string
	for _, name := range []string{"first", "second"} {
		p.Kubectl("create", "job", name, "--from=cronjob/cleat-backup-postgres")
		p.Eventually("the job has a pod", func() (err error) {
			job, err = p.TryKubectl("", "get", "pods", "--selector=job-name="+name, "--output=jsonpath={.items[0].metadata.name}")
			return err
		})
		log = p.WaitSucceeded(job)
	}
	p.Eventually("the schedule's last backup and those made by hand are left", func() error {
		const separate = 2
		if live := len(p.EC2.Snapshots()); live != 2*(postgresBackups+1)+separate {
			return fmt.Errorf("EC2 has %d snapshots", live)
		}
		left := p.backups().Items
		if last := left[len(left)-1]; len(left) != postgresBackups+1 || last.State != backup.Ready || !strings.Contains(log, "backup "+last.Name+" of") {
			return fmt.Errorf("these are: %+v", left)
		}
		return nil
	})

	accountOf := func(name string) *kubernetes.Clientset {
		return clientOf(p.t, p.Cluster, *p.WaitPod(name, "exists", func(*corev1.Pod) error { return nil }))
	}
	account, anyone := accountOf(job), accountOf("client")
	p.wantRights(account, anyone, p.Namespace, "create volumegroupsnapshots", "delete volumegroupsnapshots", "get statefulsets postgres",
		"list persistentvolumeclaims", "list volumegroupsnapshots", "list volumesnapshots", "patch persistentvolumeclaims")
	p.wantRights(account, anyone, metav1.NamespaceDefault)
	p.wantOnlyBackupWrites(account)
}

// wantRights checks all that RBAC grants an account in a namespace, beyond what it grants to anyone.
func (p *postgresTest) wantRights(account, anyone *kubernetes.Clientset, namespace string, want ...string) {
	p.t.Helper()
	rightsOf := func(client *kubernetes.Clientset) (rights []string) {
		review, err := client.AuthorizationV1().SelfSubjectRulesReviews().Create(p.t.Context(),
			&authorizationv1.SelfSubjectRulesReview{Spec: authorizationv1.SelfSubjectRulesReviewSpec{Namespace: namespace}}, metav1.CreateOptions{})
		p.Must(err)
		for _, rule := range review.Status.ResourceRules {
			for _, verb := range rule.Verbs {
				rights = append(rights, strings.Join(slices.Concat([]string{verb}, rule.Resources, rule.ResourceNames), " "))
			}
		}
		return slices.Sorted(slices.Values(rights))
	}
	common := rightsOf(anyone)
	if got := slices.DeleteFunc(rightsOf(account), func(right string) bool { return slices.Contains(common, right) }); !slices.Equal(got, want) {
		p.t.Errorf("in the namespace %s, the schedule's account may %q, want %q", namespace, got, want)
	}
}

// wantOnlyBackupWrites tries the account's writes against the admission policies, as dry runs.
func (p *postgresTest) wantOnlyBackupWrites(account *kubernetes.Clientset) {
	const onlyLabels, onlyBackups = "nothing on a claim but the labels", "only VolumeGroupSnapshots with the label"
	claim := "/api/v1/namespaces/" + p.Namespace + "/persistentvolumeclaims/data-postgres-0"
	tryWrites(p.t, account, []write{
		{claim, `{"metadata": {"labels": {"backup.ebs.csi.aws.com/new": "true"}}}`, ""},
		{claim, `{"metadata": {"labels": {"new": "label"}}}`, onlyLabels},
		{claim, `{"metadata": {"annotations": {"new": "annotation"}}}`, onlyLabels},
		{claim, `{"metadata": {"finalizers": null}}`, onlyLabels},
		{claim, `{"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"}]}}`, onlyLabels},
		{claim, `{"spec": {"resources": {"requests": {"storage": "1Ti"}}}}`, onlyLabels},
	})

	const foreign = `{"apiVersion": "groupsnapshot.storage.k8s.io/v1", "kind": "VolumeGroupSnapshot", "metadata": {"name": "foreign"},
		"spec": {"source": {"volumeGroupSnapshotContentName": "none"}}}`
	groups, rest := "/apis/groupsnapshot.storage.k8s.io/v1/namespaces/"+p.Namespace+"/volumegroupsnapshots", account.CoreV1().RESTClient()
	err := rest.Post().AbsPath(groups).Param("dryRun", metav1.DryRunAll).SetHeader("Content-Type", "application/json").Body([]byte(foreign)).Do(p.t.Context()).Error()
	wantRefusal(p.t, "making a group that is no backup", err, onlyBackups)
	p.Apply(foreign)
	err = rest.Delete().AbsPath(groups, "foreign").Param("dryRun", metav1.DryRunAll).Do(p.t.Context()).Error()
	wantRefusal(p.t, "deleting a group that is no backup", err, onlyBackups)
}
