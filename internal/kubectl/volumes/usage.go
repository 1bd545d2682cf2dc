package volumes

import (
	"context"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// usageTimeout bounds all requests to the nodes together: one column is not worth a longer wait.
const usageTimeout = 5 * time.Second

// addUsage gets the state and usage of each mount from the node plugins. It needs pods/proxy, and not nodes/proxy.
func (l *Listing) addUsage(ctx context.Context, cluster *kubeapi.Cluster, drivers kubeapi.Drivers) {
	ctx, cancel := context.WithTimeout(ctx, usageTimeout)
	defer cancel()
	unanswered, forbidden := 0, false
	for _, driver := range drivers {
		onNode := map[string][]*Row{}
		for i, row := range l.Items {
			if len(row.Nodes) > 0 && row.driver == driver && row.NodeStates[row.Nodes[0]] == "" {
				onNode[row.Nodes[0]] = append(onNode[row.Nodes[0]], &l.Items[i])
			}
		}
		if len(onNode) == 0 {
			continue
		}
		pods, err := cluster.DriverPods(ctx, driver.AppNodePlugin(), "")
		pods = slices.DeleteFunc(pods, func(pod kubeapi.DriverPod) bool { return onNode[pod.Spec.NodeName] == nil || !pod.IsCleat() })
		terminal.SetProgress(ctx, "Asking %s how full their volumes are", terminal.Count(len(onNode), "node"))
		reports, refusal := kubeapi.AskNodes[usage.Report](ctx, cluster, pods, usage.Path)
		for node, report := range reports {
			for _, row := range onNode[node] {
				row.applyUsage(report)
			}
		}
		pods = slices.DeleteFunc(pods, func(pod kubeapi.DriverPod) bool { _, answered := reports[pod.Spec.NodeName]; return !answered })
		conditions, _ := kubeapi.AskNodes[usage.IOReport](ctx, cluster, pods, usage.IOPath)
		for node, report := range conditions {
			for _, row := range onNode[node] {
				stalled := slices.ContainsFunc(report.Volumes[row.Volume].Conditions, func(c usage.Condition) bool { return c.Reason == usage.Stalled })
				if stalled && slices.Contains(inUseStates, row.State) {
					row.State = Stalled
				}
			}
		}
		unanswered, forbidden = unanswered+len(onNode)-len(reports), forbidden || apierrors.IsForbidden(err) || refusal != nil
	}
	switch {
	case forbidden:
		l.Notes = append(l.Notes, "To see USE you need list on the node plugin's pods, and get on their pods/proxy.")
	case unanswered > 0:
		l.Notes = append(l.Notes, fmt.Sprintf("USE has gaps: Cleat's node plugin did not answer on %s. The API server must reach its health port.", terminal.Count(unanswered, "node")))
	}
}

func (r *Row) applyUsage(report usage.Report) {
	switch filesystem, measured := report.Volumes[r.Volume]; {
	case measured:
		r.Use = &filesystem
	case slices.Contains(report.Dead, r.Volume) && slices.Contains(inUseStates, r.State):
		r.State = DeadMount
	// Only one of a shared volume's nodes is asked, and a node-local volume's id is not known here.
	case r.State == Attached && len(r.Nodes) == 1 && r.Volume.Valid() && !slices.Contains(report.Unmeasured, r.Volume):
		r.State = NotMounted
	}
}
