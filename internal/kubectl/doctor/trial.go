package doctor

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/cleat/cleat/internal/kube/usage"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// checkWouldMount asks a trial's node plugins what they would do with the volumes that the other driver has on their nodes.
func (ch *checker) checkWouldMount(ctx context.Context) {
	const id, what = "would-mount", "Whether Cleat would mount the other driver's volumes"
	pods := filter(ch.nodePlugins, kubeapi.DriverPod.PluginReady)
	terminal.SetProgress(ctx, "Asking %s about the other driver's volumes", terminal.Count(len(pods), "node"))
	reports, err := kubeapi.AskNodes[usage.WouldMountReport](ctx, ch.api, pods, usage.WouldMountPath)
	if err != nil {
		ch.record(id, Skipped, "%s was not checked: you need get on pods/proxy in namespace %s.", what, pods[0].Namespace)
		return
	}
	var mounts, silent []string
	total := 0
	for _, node := range slices.Sorted(maps.Keys(reports)) {
		for _, v := range reports[node].Volumes {
			total++
			if name := cmp.Or(v.Claim, v.PersistentVolume, string(v.Volume)); v.Verdict == usage.Mounts {
				mounts = append(mounts, name)
			} else {
				ch.recordVerdict(id, name, node, v).Objects = []string{name}
			}
		}
	}
	for _, node := range ch.nodes {
		if _, answered := reports[node.Name]; !answered && kubeapi.Serves(node) {
			silent = append(silent, node.Name)
		}
	}
	if slices.Sort(mounts); len(mounts) > 0 {
		ch.record(id, OK, "Cleat would mount %d of the other driver's %s. Those that are not attached cannot be checked.",
			len(mounts), terminal.Count(total, "attached volume")).Objects = mounts
	} else if total == 0 && len(reports) > 0 {
		ch.record(id, Skipped, "%s was not checked: it has none on the nodes that answered.", what)
	}
	ch.recordObjects(id, Skipped, silent, what+" is not known where the trial's node plugin did not answer", "The API server must reach the plugin's health port.")
}

func (ch *checker) recordVerdict(id ID, name, node string, v usage.WouldMount) *Check {
	const which = "%s (%s on %s): %s"
	switch v.Verdict {
	case usage.Refuses:
		return ch.record(id, Problem, "Cleat would not mount "+which, name, v.Volume, node, v.Message)
	case usage.ChecksFirst:
		return ch.record(id, Warning, "Cleat would run a check before it mounts "+which, name, v.Volume, node, v.Message)
	case usage.Formats:
		return ch.record(id, Warning, "Cleat would format "+which, name, v.Volume, node, v.Message)
	default:
		return ch.record(id, Skipped, "There is no verdict yet on "+which, name, v.Volume, node, v.Message)
	}
}
