package failover

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/controller/feature"
	"github.com/cleat/cleat/internal/controller/inventory"
	"github.com/cleat/cleat/internal/kube/automation"
	"github.com/cleat/cleat/internal/sleep"
	"github.com/cleat/cleat/internal/testutil/kubetest"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	zoneA, zoneB, zoneC = "us-east-1a", "us-east-1b", "us-east-1c"
	zoneTimeout         = 2 * time.Minute
	taintCommand        = "kubectl taint node a node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
)

func placed(active, standby string) volume.Volume {
	return volume.Volume{Placement: volume.Placement{Zone: active}, Standby: volume.Placement{Zone: standby}}
}

// addRenewing adds a machine that renews its Lease until it is told to be silent.
func (f *fixture) addRenewing(name, zone string) (silent *atomic.Bool) {
	m, silent := f.add(name), &atomic.Bool{}
	kubetest.Edit(f.api, m.node, func(n *corev1.Node) { n.Labels = map[string]string{corev1.LabelTopologyZone: zone} })
	kubetest.Start(f, func(ctx context.Context) {
		for sleep.For(ctx, 10*time.Second) == nil {
			if !silent.Load() {
				kubetest.Edit(f.api, m.lease, func(l *coordinationv1.Lease) { l.Spec.RenewTime.Time = time.Now() })
			}
		}
	})
	return silent
}

// loseZone leaves "a" silent in its zone, with a Multi-AZ volume whose standby zone is well.
func (f *fixture) loseZone() (standbySilent *atomic.Bool) {
	f.config.LostZoneTimeout = zoneTimeout
	f.volumes = map[volume.ID]volume.Volume{"vol-a": placed(zoneA, zoneB)}
	return f.addRenewing("b", zoneB)
}

// addSingleZoneVolume attaches vol-single to "a".
func (f *fixture) addSingleZoneVolume() {
	pv, claim := kubetest.Bound("single", "vol-single")
	f.volumes["vol-single"] = placed(zoneA, "")
	f.api.Put(pv)
	f.api.Put(claim)
	f.api.Put(kubetest.Attachment(pv, "a"))
}

func TestALostZoneIsLeftAfterTheTimeout(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.loseZone()
		f.addSingleZoneVolume()
		f.api.Put(kubetest.Pod("single", "a", "single"))
		f.add("c") // in the same zone, with nothing that could leave it
		f.config.ForceAfter = minForceAfter
		f.start()
		f.within(zoneTimeout - time.Second)
		f.wantEvent("PersistentVolumeClaim/a ZoneLost", "has not passed yet")
		f.within(2*time.Second, failedOver...)
		f.wantEvent("Node/a NodeOutOfService", "no node of the zone us-east-1a")
		f.api.Delete(f.attachment)
		f.within(long)
		f.renew()
		f.within(time.Second, "untaint a")
	})
}

func TestALostZoneWhoseDetachIsAlreadyWaiting(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.loseZone()
		f.volumes["vol-a"] = placed(zoneB, zoneA)
		f.api.Delete(f.pod)
		f.api.Delete(f.attachment)
		f.start()
		f.within(long, "taint a")
	})
}

func TestALostZoneIsOnlyReported(t *testing.T) {
	for why, change := range map[string]func(*fixture){
		"--lost-zone-timeout is not set": func(f *fixture) { f.config.LostZoneTimeout = 0 },
		"failover is report":             func(f *fixture) { f.config.Settings.Mode = automation.Report },
		"exempts a pod or claim": func(f *fixture) {
			f.api.Put(kubetest.Pod("exempt", "a"))
			annotate(f, kubetest.Pod("exempt", "a"), modeKey, "off")
		},
	} {
		t.Run(why, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				f.loseZone()
				change(f)
				f.start()
				f.within(2 * zoneTimeout)
				f.wantEvent("Node/a ZoneLost", why)
				f.wantEvent("PersistentVolumeClaim/a ZoneLost", taintCommand)
			})
		})
	}
}

func TestAZoneIsNotLeft(t *testing.T) {
	for name, change := range map[string]func(f *fixture, standbySilent *atomic.Bool){
		"another of its nodes lives": func(f *fixture, _ *atomic.Bool) { f.addRenewing("c", zoneA) },
		"every zone is silent":       func(_ *fixture, silent *atomic.Bool) { silent.Store(true) },
		"the standby zone is silent": func(f *fixture, silent *atomic.Bool) { silent.Store(true); f.addRenewing("c", zoneC) },
		"a single-zone volume":       func(f *fixture, _ *atomic.Bool) { f.volumes["vol-a"] = placed(zoneA, "") },
		"a stopped instance":         func(f *fixture, _ *atomic.Bool) { f.set(f.machine, volume.InstanceStopped) },
		"the pod has a single-zone volume too": func(f *fixture, _ *atomic.Bool) {
			f.addSingleZoneVolume()
			f.api.Put(kubetest.Pod("a", "a", "a", "single"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				change(f, f.loseZone())
				f.start()
				f.within(2 * zoneTimeout)
				if events := f.api.Events(); slices.ContainsFunc(events, func(e string) bool { return strings.Contains(e, "ZoneLost") }) {
					f.Errorf("the Events are %q", events)
				}
			})
		})
	}
}

func TestTheLastZoneToReturnFromAnOutageIsNotLost(t *testing.T) {
	withFixture(t, func(f *fixture) {
		silent := f.loseZone()
		f.start()
		silent.Store(true)
		f.within(2*zoneTimeout + 5*time.Second)
		silent.Store(false)
		f.within(zoneTimeout)
		f.within(10*time.Second, failedOver...)
	})
}

func TestAZoneThatReturnsBetweenStepsKeepsItsPods(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.loseZone()
		f.after = func(step string) {
			if step == "taint a" {
				f.renew()
			}
		}
		f.start()
		f.within(zoneTimeout+10*time.Second, "taint a", "untaint a")
	})
}

func TestTheCapHoldsForALostZone(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.loseZone()
		f.add("c")
		f.volumes["vol-c"], f.config.Settings.PerMinute = placed(zoneA, zoneB), 1
		f.start()
		for _, d := range []time.Duration{zoneTimeout + 50*time.Second, time.Minute} {
			if steps := f.taken(d); len(steps) != 2 {
				f.Errorf("got %q, want the steps of one node", steps)
			}
		}
	})
}

type outOfServiceCloud struct{ outOfService func(volume.InstanceID) bool }

func (c *outOfServiceCloud) SetOutOfService(f func(volume.InstanceID) bool) { c.outOfService = f }

func TestOutOfService(t *testing.T) {
	byHand := corev1.Taint{Key: corev1.TaintNodeOutOfService, Value: "nodeshutdown", Effect: corev1.TaintEffectNoExecute}
	edit := func(f *fixture, change func(*corev1.NodeSpec)) {
		kubetest.Edit(f.api, f.node, func(n *corev1.Node) { change(&n.Spec) })
	}
	ours := func(f *fixture) {
		edit(f, func(s *corev1.NodeSpec) { s.Taints[0] = taintFor(f.lease.Spec.RenewTime.Time) })
	}
	for name, c := range map[string]struct {
		change func(*fixture)
		want   bool
	}{
		"by hand":                  {func(f *fixture) { f.renew() }, true},
		"no providerID":            {func(f *fixture) { edit(f, func(s *corev1.NodeSpec) { s.ProviderID = "" }) }, true},
		"by failover":              {ours, true},
		"by failover, and renewed": {func(f *fixture) { ours(f); f.renew() }, false},
		"removed, unseen":          {func(f *fixture) { f.api.Lag("nodes"); edit(f, func(s *corev1.NodeSpec) { s.Taints = nil }) }, false},
		"unconfirmed":              {func(f *fixture) { f.api.Forbid("get", "nodes") }, false},
		"rejoined":                 {func(f *fixture) { f.node.Name = "again"; f.api.Put(f.node) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			withFixture(t, func(f *fixture) {
				edit(f, func(s *corev1.NodeSpec) { s.Taints = []corev1.Taint{byHand} })
				inv, cloud := inventory.New(f.api, f.api.Client), &outOfServiceCloud{}
				spec := (&OutOfService[*outOfServiceCloud]{}).Setup(feature.Env{Inventory: inv, Log: f.config.Log}, cloud)
				kubetest.Start(f, func(ctx context.Context) { inv.RunWith(ctx, inventory.Needs{Caches: spec.Caches}) })
				c.change(f)
				synctest.Wait()
				if got, other := cloud.outOfService(f.instance), cloud.outOfService("i-other"); got != c.want || other {
					f.Errorf("got %v, and %v for another instance", got, other)
				}
			})
		})
	}
}
