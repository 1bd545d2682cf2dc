package deploy

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/cleat/cleat/internal/kubectl/backup"
)

func TestTheBackupExampleIsWhatTheChartMakes(t *testing.T) {
	text, err := os.ReadFile("../../examples/backup-schedule.yaml")
	if err != nil {
		t.Fatal(err)
	}
	example := split(t, text)
	chart := render(t, "ebs", `backupSchedules: [{name: postgres, namespace: db, target: " StatefulSet/postgres", schedule: "17 * * * *", keep: 48, class: postgres}]`)
	const name = "/cleat-backup-postgres"
	job := decode[batchv1.CronJob](t, chart, "CronJob"+name)
	wantEqual(t, "the namespace", job.Namespace, "db")
	wantEqual(t, "the CronJob", job.Spec, decode[batchv1.CronJob](t, example, "CronJob"+name).Spec)
	wantEqual(t, "the rights", decode[rbacv1.Role](t, chart, "Role"+name).Rules, decode[rbacv1.Role](t, example, "Role"+name).Rules)
	wantEqual(t, "the subjects", decode[rbacv1.RoleBinding](t, chart, "RoleBinding"+name).Subjects, decode[rbacv1.RoleBinding](t, example, "RoleBinding"+name).Subjects)

	dockerfile, err := os.ReadFile("../../Dockerfile")
	if err != nil {
		t.Fatal(err)
	}
	if program := job.Spec.JobTemplate.Spec.Template.Spec.Containers[0].Command[0]; !bytes.Contains(dockerfile, []byte(" "+program+"\n")) {
		t.Errorf("the image has no %s", program)
	}
}

// Every run of the CronJob would fail on an age that the command refuses.
func TestTheChartAndTheCommandAgreeOnKeep(t *testing.T) {
	ages := []string{"48", "36h", "30d", "1d12h", "0d5h", "0", "6m", "1h30m", "0h", "0d", "12h1d"}
	var entries []string
	for i, keep := range ages {
		entries = append(entries, fmt.Sprintf(`{name: b%d, namespace: db, target: pvc/a, schedule: "@daily", keep: %q}`, i, keep))
	}
	_, err := tryRender(t, "ebs", "backupSchedules: ["+strings.Join(entries, ", ")+"]")
	for i, keep := range ages {
		refused := strings.Contains(fmt.Sprint(err), fmt.Sprintf("[%d].keep must be", i))
		wantEqual(t, "whether the chart refuses "+keep, refused, new(backup.Retention).Set(keep) != nil)
	}
}

func TestASchedulesTextStaysText(t *testing.T) {
	wantRefused(t, map[string][]string{
		`backupSchedules: [{name: a, namespace: "db\nkind: x", target: "sts/a; rm", schedule: hourly, keep: "7 --all", class: "$(HOME)", timeout: "1h\n- x"}]`: {
			"[0].namespace must be", "[0].target must be sts/NAME", "[0].schedule must be a cron", "[0].keep must be a count", "[0].class must be", "[0].timeout must be",
		},
		`backupSchedules: [&a {name: a, namespace: db, target: pvc/a, schedule: "@daily", keep: 7}, *a,
			{name: a-name-that-is-much-too-long-for-any-cronjob, namespace: db, target: deploy/a, schedule: "@daily", keep: 0, timezone: UTC}]`: {
			"[1].name is also that of backupSchedules[0]", "[2].name is too long", "[2].target must be", "[2].keep must be", "did you mean timeZone?",
		},
	})
}
