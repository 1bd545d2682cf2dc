package leader

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

// guardedWork counts how many of its calls are running.
type guardedWork struct{ running atomic.Int32 }

func (w *guardedWork) run(ctx context.Context) {
	w.running.Add(1)
	<-ctx.Done()
	w.running.Add(-1)
}

func (w *guardedWork) want(t *testing.T, when string, want int32) {
	t.Helper()
	synctest.Wait()
	if got := w.running.Load(); got != want {
		t.Errorf("%s: %d running, want %d", when, got, want)
	}
}

func heldLease(namespace, name, holder string, renewed time.Time) *coordinationv1.Lease {
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: &holder, LeaseDurationSeconds: new(int32(15)), RenewTime: &metav1.MicroTime{Time: renewed}},
	}
}

func clusterRole(name string, rules ...rbacv1.PolicyRule) *rbacv1.ClusterRole {
	return &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: name}, Rules: rules}
}

func coreRule(resource string, verbs ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{resource}, Verbs: verbs}
}

func binding(name, role string, subject rbacv1.Subject) *rbacv1.ClusterRoleBinding {
	return &rbacv1.ClusterRoleBinding{ObjectMeta: metav1.ObjectMeta{Name: name}, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: role}, Subjects: []rbacv1.Subject{subject}}
}

func account(namespace string) rbacv1.Subject {
	return rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Namespace: namespace, Name: "ebs-csi-controller-sa"}
}

// guarded starts a guard in a cluster whose namespace "ebs" has the rights of a storage controller.
func guarded(t *testing.T, api *kubetest.API) (*Guard, *guardedWork) {
	api.Put(clusterRole("provisioner", coreRule("persistentvolumes", "get", "create", "patch", "delete")))
	api.Put(binding("provisioner", "provisioner", account("ebs")))
	g, w := NewGuard(api.Clientset, api.Client.Driver, "kube-system", kubetest.Log(t), prometheus.NewRegistry()), &guardedWork{}
	kubetest.Start(t, func(ctx context.Context) { g.While(ctx, w.run) })
	w.want(t, "before the first check", 0)
	if volume.KindOf(g.Check()) != volume.Unavailable {
		t.Errorf("before the first check: %v", g.Check())
	}
	kubetest.StartTask(t, g.Run)
	return g, w
}

func TestTheGuardRefusesWhileAnotherControllerRenews(t *testing.T) {
	for _, name := range (keys.Driver{}).Leases() {
		synctest.Test(t, func(t *testing.T) {
			api := kubetest.New(t)
			g, w := guarded(t, api)
			w.want(t, "alone", 1)
			// Its clock is an hour behind, so only the renewals show that it lives.
			api.Put(heldLease("ebs", name, "peer-0", time.Now().Add(-time.Hour)))
			for range 10 {
				kubetest.Pass(5 * time.Second)
				api.Put(heldLease("ebs", name, "peer-0", time.Now().Add(-time.Hour)))
				w.want(t, "beside "+name, 0)
			}
			if err := g.Check(); volume.ReasonOf(err) != volume.AnotherController || !strings.Contains(err.Error(), `namespace ebs, where "peer-0" holds the Lease `+name) {
				t.Errorf("the refusal is %v", err)
			}
			kubetest.Pass(15 * time.Second)
			w.want(t, "after its Lease has expired", 1)
		})
	}
}

func TestWhatTheGuardMakesOfALease(t *testing.T) {
	for name, c := range map[string]struct {
		namespace, name, holder string
		age, refuses            time.Duration
	}{
		"live":              {"ebs", AttacherLease, "peer", 5 * time.Second, 10 * time.Second},
		"from a fast clock": {"ebs", AttacherLease, "peer", -time.Hour, 15 * time.Second},
		"long expired":      {"ebs", AttacherLease, "peer", time.Hour, 0},
		"released":          {"ebs", AttacherLease, "", 0, 0},
		"in our namespace":  {"kube-system", AttacherLease, "peer", 0, 0},
		"another driver's":  {"ebs", "efs-csi-aws-com", "peer", 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				_, w := guarded(t, kubetest.New(t, heldLease(c.namespace, c.name, c.holder, time.Now().Add(-c.age))))
				if c.refuses > 0 {
					kubetest.Pass(c.refuses - time.Second)
					w.want(t, "while it counts", 0)
					kubetest.Pass(time.Second)
				}
				w.want(t, "in the end", 1)
			})
		})
	}
}

func TestTheGuardAllowsAtOnceWhenTheOtherLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		held := heldLease("ebs", AttacherLease, "peer", time.Now())
		api := kubetest.New(t, held)
		_, w := guarded(t, api)
		api.Put(heldLease("ebs", AttacherLease, "", time.Now()))
		w.want(t, "after a release", 1)
		api.Put(held)
		w.want(t, "when it is taken again", 0)
		api.Delete(held)
		w.want(t, "after a deletion", 1)
	})
}

func TestADisabledGuardAllowsAtOnce(t *testing.T) {
	g := NewGuard(kubetest.New(t), keys.Driver{}, "kube-system", kubetest.Log(t), prometheus.NewRegistry())
	g.Disable()
	if err := g.Check(); err != nil {
		t.Error(err)
	}
}

// The role edit lets its holder write Leases, pods and service accounts in a namespace, but no ClusterRoleBinding.
func TestALeaseCountsOnlyWhereAControllerCouldRun(t *testing.T) {
	write := coreRule("persistentvolumes", "patch")
	oneVolume := write
	oneVolume.ResourceNames = []string{"pv"}
	for name, c := range map[string]struct {
		rule    rbacv1.PolicyRule
		subject rbacv1.Subject
		running int32
	}{
		"rights in another namespace": {write, account("elsewhere"), 1},
		"reading volumes":             {coreRule("persistentvolumes", "get", "list", "watch"), account("tenant"), 1},
		"writing claims":              {coreRule("persistentvolumeclaims", "*"), account("tenant"), 1},
		"writing one volume":          {oneVolume, account("tenant"), 1},
		"a person of that name":       {write, rbacv1.Subject{Kind: rbacv1.UserKind, Name: "tenant"}, 1},
		"an attacher":                 {write, account("tenant"), 0},
		"a provisioner":               {coreRule("persistentvolumes", "create"), account("tenant"), 0},
		"cluster-admin":               {rbacv1.PolicyRule{APIGroups: []string{"*"}, Resources: []string{"*"}, Verbs: []string{"*"}}, account("tenant"), 0},
		"an account named as a user":  {write, rbacv1.Subject{Kind: rbacv1.UserKind, Name: "system:serviceaccount:tenant:ebs"}, 0},
		"the namespace's accounts":    {write, rbacv1.Subject{Kind: rbacv1.GroupKind, Name: "system:serviceaccounts:tenant"}, 0},
		"all accounts":                {write, rbacv1.Subject{Kind: rbacv1.GroupKind, Name: "system:serviceaccounts"}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				api := kubetest.New(t, clusterRole("role", c.rule), binding("binding", "role", c.subject))
				for _, name := range (keys.Driver{}).Leases() {
					api.Put(heldLease("tenant", name, "ebs-csi-controller-0", time.Now()))
				}
				_, w := guarded(t, api)
				w.want(t, "beside the Leases", c.running)
			})
		})
	}
}

func TestTheGuardFollowsChangesOfRights(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := kubetest.New(t)
		_, w := guarded(t, api)
		api.Put(heldLease("tenant", ControllerLease, "someone", time.Now()))
		w.want(t, "beside a Lease alone", 1)
		granted := binding("late", "late", account("tenant"))
		api.Put(granted)
		w.want(t, "while the binding's role is missing", 1)
		api.Put(clusterRole("late", coreRule("persistentvolumes", "patch")))
		w.want(t, "once the role is there", 0)
		api.Delete(granted)
		w.want(t, "once the binding is gone", 1)
	})
}

func TestEveryLeaseCountsWhileRightsCannotBeRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := kubetest.New(t)
		allow := api.Forbid("list", "clusterrolebindings")
		g, w := guarded(t, api)
		kubetest.Pass(time.Second)
		w.want(t, "alone", 1)
		held := heldLease("tenant", ControllerLease, "someone", time.Now())
		held.Spec.LeaseDurationSeconds = new(int32(3600))
		api.Put(held)
		w.want(t, "beside a Lease", 0)
		if err := g.Check(); err == nil || !strings.Contains(err.Error(), "clusterrolebindings.rbac.authorization.k8s.io is forbidden") {
			t.Errorf("the refusal does not name the missing permission: %v", err)
		}
		allow()
		kubetest.Pass(2 * time.Minute)
		w.want(t, "once they can be read", 1)
	})
}

func TestATrialAndTheDriverBesideItDoNotStopEachOther(t *testing.T) {
	for own, other := range map[keys.Driver]keys.Driver{{}: kubetest.Trial(), kubetest.Trial(): {}} {
		synctest.Test(t, func(t *testing.T) {
			api := kubetest.New(t)
			api.Client.Driver = own
			_, w := guarded(t, api)
			for _, name := range other.Leases() {
				api.Put(heldLease("ebs", name, "other", time.Now()))
			}
			w.want(t, "beside "+other.String(), 1)
			api.Put(heldLease("ebs", LeaseOf(own, ControllerLease), "other", time.Now()))
			w.want(t, "beside another "+own.String(), 0)
		})
	}
}
