package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	// taintPrefix starts the key of a drill's taint, and a digest of its claim ends it. Unlike a cordon, it cannot be taken
	// for a person's. Its value is expiryPrefix and the Unix time after which any drill may remove it.
	taintPrefix  = "failover." + keys.DriverName + "/"
	expiryPrefix = "until-"
	// unschedulableGrace is how long the pod may find no node before it is let back into its zone.
	unschedulableGrace = 30 * time.Second
	cleanupTimeout     = time.Minute
)

func (r Request) taint(expiry time.Time) corev1.Taint {
	return corev1.Taint{Key: taintPrefix + workload.Digest(r.Namespace, r.Claim), Value: fmt.Sprint(expiryPrefix, expiry.Unix()), Effect: corev1.TaintEffectNoSchedule}
}

// removeTaints removes this claim's taints, and those that killed drills of other claims have left.
// It returns the zone in which it found this claim's, or "". Ctrl-C does not stop it.
func (r Request) removeTaints(ctx context.Context) (zone string, err error) {
	own := func(t corev1.Taint) bool { return t.Key == r.taint(time.Time{}).Key }
	stale := func(t corev1.Taint) bool {
		expiry, err := strconv.ParseInt(strings.TrimPrefix(t.Value, expiryPrefix), 10, 64)
		return own(t) || strings.HasPrefix(t.Key, taintPrefix) && err == nil && r.Now().Unix() > expiry
	}
	err = workload.Wait(context.WithoutCancel(ctx), cleanupTimeout, func(ctx context.Context) (string, error) {
		nodes, err := kubeapi.All[*corev1.Node](ctx, "nodes", r.CoreV1().Nodes(), kubeapi.Everything)
		for _, node := range nodes {
			if slices.ContainsFunc(node.Spec.Taints, own) {
				zone = kubeapi.NodeZone(node)
			}
			if !r.DryRun && slices.ContainsFunc(node.Spec.Taints, stale) {
				_, patchErr := kube.Patch(ctx, r.CoreV1().Nodes(), node, func(node *corev1.Node) { node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, stale) })
				err = cmp.Or(err, kube.IgnoreNotFound(patchErr))
			}
		}
		return "", err
	})
	if err != nil {
		return zone, fmt.Errorf("looking for the drill's taints to remove them: %w", err)
	}
	return zone, nil
}

// Apply moves the pod, and waits until it is ready.
func (p *Plan) Apply(ctx context.Context) error {
	r, began := p.request, time.Now()
	var evicted time.Time
	if p.Evicts {
		var err error
		evicted, err = p.move(ctx)
		if _, cleanupErr := r.removeTaints(ctx); cleanupErr != nil {
			return fmt.Errorf("%w; run this again, or: kubectl taint nodes --all %s-", cleanupErr, r.taint(time.Time{}).Key)
		} else if err != nil {
			return err
		}
	}
	err := workload.Wait(ctx, r.Timeout-time.Since(began), func(ctx context.Context) (string, error) {
		pods, err := r.users(ctx)
		for _, pod := range pods {
			if pod.UID == p.pod.UID && pod.DeletionTimestamp == nil {
				if p.Node = pod.Spec.NodeName; isReady(pod) {
					return "", nil
				}
				return fmt.Sprintf("the pod %s to be ready on %s in %s", pod.Name, p.Node, p.ToZone), nil
			}
		}
		return "", cmp.Or(err, fmt.Errorf("the pod %s was deleted before it was ready", p.Pod))
	})
	if errors.Is(err, workload.ErrUnderWay) {
		return fmt.Errorf("%w; see kubectl cleat explain pod/%s", err, p.Pod)
	}
	if p.Evicts {
		p.DowntimeSeconds = time.Since(evicted).Round(100 * time.Millisecond).Seconds()
	}
	return err
}

// move ends once the pod's successor has a node, and makes that the plan's pod.
func (p *Plan) move(ctx context.Context) (evicted time.Time, err error) {
	r := p.request
	taint := r.taint(r.Now().Add(r.Timeout + cleanupTimeout))
	var unschedulableSince time.Time
	err = workload.Wait(ctx, r.Timeout, func(ctx context.Context) (string, error) {
		// Nodes may join while the pod shuts down.
		nodes, err := p.addTaints(ctx, taint)
		if err != nil {
			return "", err
		}
		if evicted.IsZero() {
			if err := p.evict(ctx); err != nil {
				return "", err
			}
			evicted = time.Now()
		}
		pods, err := r.users(ctx)
		i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return pod.UID != p.pod.UID && pod.DeletionTimestamp == nil })
		if err != nil || i < 0 {
			return "the pod " + p.Pod + " to stop and be made again", err
		}
		pod := pods[i]
		switch why := whyUnschedulable(pod); {
		case pod.Spec.NodeName != "":
			if node := nodes[pod.Spec.NodeName]; node != nil && kubeapi.NodeZone(node) != p.ToZone {
				return "", fmt.Errorf("the pod %s was put on %s in %s again, so nothing failed over", pod.Name, node.Name, kubeapi.NodeZone(node))
			} else if node != nil {
				p.pod, p.Pod = pod, pod.Name
				return "", nil
			}
		case why == "":
		case unschedulableSince.IsZero():
			unschedulableSince = time.Now()
		case time.Since(unschedulableSince) >= unschedulableGrace:
			return "", fmt.Errorf("the pod %s found no node in %s, and may now go back to %s: %s", pod.Name, p.ToZone, p.FromZone, why)
		}
		return "the pod " + pod.Name + " to be scheduled in " + p.ToZone, nil
	})
	return evicted, err
}

func (p *Plan) addTaints(ctx context.Context, taint corev1.Taint) (map[string]*corev1.Node, error) {
	client := p.request.CoreV1().Nodes()
	nodes, err := kubeapi.ByName[*corev1.Node](ctx, "nodes", client)
	if err != nil {
		return nil, err
	}
	for _, node := range nodes {
		if !p.mustTaint(node) || slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == taint.Key }) {
			continue
		}
		_, err := kube.Patch(ctx, client, node, func(node *corev1.Node) { node.Spec.Taints = append(node.Spec.Taints, taint) })
		if kube.IgnoreNotFound(err) != nil {
			return nil, fmt.Errorf("tainting the node %s: %w", node.Name, err)
		}
	}
	return nodes, nil
}

// evict goes through the eviction API, which holds it to the pod's disruption budget.
func (p *Plan) evict(ctx context.Context, dryRun ...string) error {
	options := workload.Only(p.pod)
	options.DryRun = dryRun
	// A budget's refusal has a Retry-After, for which the typed client would wait ten times over.
	err := p.request.CoreV1().RESTClient().Post().Namespace(p.pod.Namespace).Resource("pods").Name(p.Pod).SubResource("eviction").MaxRetries(0).
		Body(&policyv1.Eviction{
			TypeMeta: metav1.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"}, ObjectMeta: metav1.ObjectMeta{Namespace: p.pod.Namespace, Name: p.Pod}, DeleteOptions: &options,
		}).Do(ctx).Error()
	cause, byBudget := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause)
	switch {
	case byBudget:
		return fmt.Errorf("the pod %s may not be evicted now: %s", p.Pod, cause.Message)
	// The pod has gone already, perhaps by an eviction whose reply was lost.
	case err == nil || dryRun == nil && (apierrors.IsNotFound(err) || apierrors.IsConflict(err) && p.replaced(ctx)):
		return nil
	}
	return fmt.Errorf("evicting the pod %s: %w", p.Pod, err)
}

func (p *Plan) replaced(ctx context.Context) bool {
	pod, err := kube.Get(ctx, p.request.CoreV1().Pods(p.pod.Namespace), p.Pod)
	return err == nil && pod.UID != p.pod.UID
}

func whyUnschedulable(pod *corev1.Pod) string {
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable {
			return cmp.Or(c.Message, c.Reason)
		}
	}
	return ""
}
