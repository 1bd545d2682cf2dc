// Package drill moves the pod of a Multi-AZ volume to the volume's other zone, on purpose.
// It taints the nodes of the pod's zone, evicts the pod, and removes the taints once its successor is scheduled.
// The volume follows the pod, as it does in any move.
package drill

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	volumehelper "k8s.io/component-helpers/storage/volume"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
	"github.com/cleat/cleat/pkg/volume"
)

// Request asks for a drill.
type Request struct {
	workload.Scope
	AWS   account.Options
	Claim string
	// Zone is where the pod is to go. If it is empty, that is the volume's other zone.
	Zone    string
	Timeout time.Duration
	DryRun  bool
}

// Plan is what `failover` will do, and its answer.
type Plan struct {
	Claim    string `json:"claim"`
	Pod      string `json:"pod"`
	FromZone string `json:"fromZone"`
	ToZone   string `json:"toZone"`
	// Node is where the pod runs in the end.
	Node string `json:"node,omitempty"`
	// Evicts is false if the pod has left already.
	Evicts bool `json:"evicts"`
	// Taints are the nodes that take no new pods while the pod is being scheduled.
	Taints []string `json:"taints"`
	// DowntimeSeconds is the time from the eviction until the pod is ready.
	DowntimeSeconds float64        `json:"downtimeSeconds,omitempty"`
	DryRun          bool           `json:"dryRun"`
	Notes           workload.Notes `json:"notes,omitempty"`

	request Request
	pod     *corev1.Pod
	volumes []*corev1.PersistentVolume
}

// Plan removes the taints of killed drills, and checks that this one can succeed.
func (r Request) Plan(ctx context.Context) (*Plan, error) {
	p := &Plan{Claim: r.Claim, Taints: []string{}, DryRun: r.DryRun, request: r}
	interruptedIn, err := r.removeTaints(ctx)
	if err != nil {
		return nil, err
	}
	pv, err := r.volumeOf(ctx, r.Claim)
	if err != nil {
		return nil, err
	}
	drivers, err := r.Drivers(ctx)
	if err != nil {
		return nil, err
	}
	driver, _, isEBS := drivers.OfVolume(pv)
	zones := zonesOf(pv)
	if !isEBS || len(zones) != 2 {
		return nil, fmt.Errorf("pvc/%s has no Multi-AZ volume: that takes a StorageClass with configurationType: multi-az-1", r.Claim)
	} else if r.Zone != "" && !slices.Contains(zones, r.Zone) {
		return nil, fmt.Errorf("the volume of pvc/%s is in %s, and not in %s", r.Claim, strings.Join(zones, " and "), r.Zone)
	}
	nodes, err := kubeapi.ByName[*corev1.Node](ctx, "nodes", r.CoreV1().Nodes())
	if err != nil {
		return nil, err
	}
	if err := p.findPod(ctx, nodes, zones, interruptedIn); err != nil || !p.Evicts {
		return p, err
	}
	for _, claim := range kube.ClaimsOf(p.pod) {
		if slices.ContainsFunc(p.pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil && kube.ClaimBehind(p.pod, v) == claim }) {
			continue
		}
		pv, err := r.volumeOf(ctx, claim)
		if err != nil {
			return nil, err
		}
		p.volumes = append(p.volumes, pv)
	}
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		if p.mustTaint(nodes[name]) {
			p.Taints = append(p.Taints, name)
		}
	}
	if err := p.checkNodes(ctx, nodes, driver); err != nil {
		return nil, err
	}
	if err := p.checkStandby(ctx, drivers); err != nil {
		return nil, err
	}
	return p, p.evict(ctx, metav1.DryRunAll)
}

func (r Request) volumeOf(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	switch claim, err := kube.Get(ctx, r.CoreV1().PersistentVolumeClaims(r.Namespace), name); {
	case err != nil:
		return nil, err
	case claim.DeletionTimestamp != nil:
		return nil, fmt.Errorf("the claim %s is being deleted, and would go with its pod: first run kubectl cleat undelete pvc/%[1]s", name)
	case claim.Status.Phase != corev1.ClaimBound:
		return nil, fmt.Errorf("the claim %s is not bound", name)
	default:
		return kube.Get(ctx, r.CoreV1().PersistentVolumes(), claim.Spec.VolumeName)
	}
}

// zonesOf returns the zones in a PersistentVolume's affinity.
func zonesOf(pv *corev1.PersistentVolume) (zones []string) {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return nil
	}
	for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
		for _, e := range term.MatchExpressions {
			if e.Operator == corev1.NodeSelectorOpIn && (e.Key == keys.TopologyZone || e.Key == keys.TopologyLegacyZone) {
				zones = append(zones, e.Values...)
			}
		}
	}
	slices.Sort(zones)
	return slices.Compact(zones)
}

// users returns the pods that use the claim, or will.
func (r Request) users(ctx context.Context) ([]*corev1.Pod, error) {
	pods, err := r.Pods(ctx)
	return slices.DeleteFunc(workload.Using(pods, r.Claim), kube.Finished), err
}

// findPod also settles the zones. interruptedIn is the one that a killed drill was leaving, or "".
func (p *Plan) findPod(ctx context.Context, nodes map[string]*corev1.Node, zones []string, interruptedIn string) error {
	r := p.request
	pods, err := r.users(ctx)
	if err != nil {
		return err
	}
	other := func(zone string) string { return zones[1-max(0, slices.Index(zones, zone))] }
	if p.ToZone = r.Zone; p.ToZone == "" && interruptedIn != "" {
		p.ToZone = other(interruptedIn)
		p.Notes.Add("An earlier drill was stopped on its way to %s, so this one goes there too.", p.ToZone)
	}
	switch {
	case len(pods) == 0:
		return fmt.Errorf("no pod uses pvc/%s; its volume fails over by itself when a pod starts in the standby zone", r.Claim)
	case len(pods) > 1:
		return fmt.Errorf("%d pods use pvc/%s, and its volume can follow only one", len(pods), r.Claim)
	}
	p.pod, p.Pod = pods[0], pods[0].Name
	node, owner := nodes[p.pod.Spec.NodeName], metav1.GetControllerOf(p.pod)
	if node == nil || p.pod.DeletionTimestamp != nil {
		return fmt.Errorf("the pod %s is between nodes: wait until it runs, and see kubectl cleat explain pod/%[1]s", p.Pod)
	}
	p.FromZone = kubeapi.NodeZone(node)
	if p.ToZone == "" {
		p.ToZone = other(p.FromZone)
	}
	switch p.Evicts = p.FromZone != p.ToZone; {
	case !p.Evicts:
		return nil
	case !isReady(p.pod):
		return fmt.Errorf("the pod %s is not ready, so a drill would show nothing: see kubectl cleat explain pod/%[1]s", p.Pod)
	case owner == nil || owner.Kind == "DaemonSet" || owner.Kind == "Node" || owner.Kind == "Job":
		return fmt.Errorf("nothing would carry on the pod %s in another zone: a drill needs a controller such as a StatefulSet", p.Pod)
	case scheduling.TolerationsTolerateTaint(logr.Discard(), p.pod.Spec.Tolerations, new(r.taint(time.Time{})), true):
		return fmt.Errorf("the pod %s tolerates every taint, so it cannot be kept out of %s", p.Pod, p.FromZone)
	}
	return nil
}

func isReady(pod *corev1.Pod) bool { return kubeapi.DriverPod{Pod: pod}.Ready() }

// mustTaint reports whether the pod could be scheduled to a node outside the zone that it is to go to.
func (p *Plan) mustTaint(node *corev1.Node) bool {
	return kubeapi.NodeZone(node) != p.ToZone && p.whyNotAllowed(node) == ""
}

// whyNotAllowed gives a lasting reason for which the pod cannot run on a node, or "".
func (p *Plan) whyNotAllowed(node *corev1.Node) string {
	if matches, _ := nodeaffinity.GetRequiredNodeAffinity(p.pod).Match(node); !matches {
		return "does not match the pod's node selector or affinity"
	}
	for _, pv := range p.volumes {
		if volumehelper.CheckNodeAffinity(pv, node.Labels) != nil {
			return "cannot reach the volume of pvc/" + pv.Spec.ClaimRef.Name
		}
	}
	return ""
}

// checkNodes looks for a node that the scheduler could choose. It does not know about other pods' affinities or attach limits.
func (p *Plan) checkNodes(ctx context.Context, nodes map[string]*corev1.Node, driver keys.Driver) error {
	registered, err := kubeapi.ByName[*storagev1.CSINode](ctx, "CSINodes", p.request.StorageV1().CSINodes())
	if err != nil {
		return err
	}
	var reasons []string
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		node := nodes[name]
		if kubeapi.NodeZone(node) != p.ToZone {
			continue
		}
		taint, tainted := scheduling.FindMatchingUntoleratedTaint(logr.Discard(), node.Spec.Taints, p.pod.Spec.Tolerations,
			func(t *corev1.Taint) bool { return t.Effect != corev1.TaintEffectPreferNoSchedule }, true)
		why := p.whyNotAllowed(node)
		switch {
		case why != "":
		case kubeapi.ReadyCondition(node).Status != corev1.ConditionTrue:
			why = "is not ready"
		case node.Spec.Unschedulable:
			why = "is cordoned"
		case tainted:
			why = "has the taint " + taint.Key
		case registered[name] == nil || kube.NodeDriver(driver, registered[name]) == nil:
			why = "does not run " + driver.String()
		default:
			if why, err = p.whyNoRoom(ctx, node); err != nil || why == "" {
				return err
			}
		}
		reasons = append(reasons, name+" "+why)
	}
	if len(reasons) == 0 {
		return fmt.Errorf("the cluster has no node in %s", p.ToZone)
	}
	return fmt.Errorf("no node in %s can take the pod %s: %s", p.ToZone, p.Pod, terminal.Abbreviate(reasons))
}

func (p *Plan) whyNoRoom(ctx context.Context, node *corev1.Node) (string, error) {
	needs := resourcehelper.PodRequests(p.pod, resourcehelper.PodResourcesOptions{})
	others, err := kubeapi.All[*corev1.Pod](ctx, "pods", p.request.CoreV1().Pods(metav1.NamespaceAll), metav1.ListOptions{FieldSelector: "spec.nodeName=" + node.Name})
	if apierrors.IsForbidden(err) {
		p.Notes.Add("You may not list the pods of all namespaces, so it is not known whether %s has room.", node.Name)
	} else if err != nil {
		return "", err
	}
	for _, name := range slices.Sorted(maps.Keys(needs)) {
		free := node.Status.Allocatable[name].DeepCopy()
		for _, other := range others {
			if !kube.Finished(other) {
				free.Sub(resourcehelper.PodRequests(other, resourcehelper.PodResourcesOptions{})[name])
			}
		}
		if need := needs[name]; !need.IsZero() && free.Cmp(need) < 0 {
			return "has too little " + string(name), nil
		}
	}
	return "", nil
}

// checkStandby asks EC2 whether each of the pod's volumes would fail over.
func (p *Plan) checkStandby(ctx context.Context, drivers kubeapi.Drivers) error {
	var ids []volume.ID
	for _, pv := range p.volumes {
		if _, id, ok := drivers.OfVolume(pv); ok {
			ids = append(ids, id)
		}
	}
	var statuses map[volume.ID]volume.Status
	note, err := p.request.AWS.ReadOptional(ctx, p.request.Cluster, len(ids), func(ctx context.Context, a *account.Account, _ bool) (err error) {
		statuses, err = a.Statuses(ctx, ids)
		return err
	})
	if note != "" {
		p.Notes.Add("%s", note)
	}
	for _, id := range ids {
		switch replication := statuses[id].Replication; replication.Readiness {
		case volume.FailoverNotReady:
			return fmt.Errorf("the standby of %s is not ready for a failover (its replica is %s)", id, cmp.Or(replication.State, "in an unknown state"))
		case volume.FailoverReady:
		default:
			p.Notes.Add("It is not known whether the standby is ready. If it is not, the pod waits in %s until it is.", p.ToZone)
		}
	}
	return err
}

// PrintPlan says what will happen.
func (p *Plan) PrintPlan(s *terminal.Screen) {
	if !p.Evicts {
		s.Line(terminal.Plain.Textf("pod/%s is in %s already", p.Pod, p.ToZone))
		return
	}
	s.Paragraph(terminal.Plain.Textf("pod/%s is evicted from %s and starts in %s. Until it is scheduled, these nodes take no new pods: %s",
		p.Pod, p.FromZone, p.ToZone, terminal.Abbreviate(p.Taints)))
}

// Print says what has happened.
func (p *Plan) Print(s *terminal.Screen) {
	if p.Evicts {
		s.Line(terminal.Plain.Textf("pod/%s moved from %s to %s, and was ready on %s after %.1f s", p.Pod, p.FromZone, p.ToZone, p.Node, p.DowntimeSeconds))
	} else {
		s.Line(terminal.Plain.Textf("pod/%s is ready on %s in %s", p.Pod, p.Node, p.ToZone))
	}
}
