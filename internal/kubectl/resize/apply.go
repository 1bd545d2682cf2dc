package resize

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

var dryRun = []string{metav1.DryRunAll}

// Apply changes the claims, and then the template: settings that EBS refuses never reach it, unless the user does not wait.
func (p *Plan) Apply(ctx context.Context) error {
	r := p.request
	if p.missing {
		if err := r.replaceSet(ctx, Settings{}); err != nil {
			return err
		}
	}
	err := workload.Wait(ctx, r.Timeout, p.changeClaims)
	if errors.Is(err, workload.ErrUnderWay) {
		return fmt.Errorf("%w; kubectl cleat explain pvc/NAME says why, and the same command goes on to change the template", err)
	} else if err != nil {
		return err
	}
	if err := r.replaceSet(ctx, r.Settings); err != nil {
		return err
	}
	// A replica that was added meanwhile got its claim from the old template.
	return workload.Wait(ctx, r.Timeout, p.changeClaims)
}

func (p *Plan) changeClaims(ctx context.Context) (waitingFor string, err error) {
	r := p.request
	now := &Plan{Template: p.Template, request: r}
	if err := now.planClaims(ctx); err != nil {
		return "", err
	}
	for _, note := range now.Notes {
		p.Notes.Add("%s", note)
	}
	pods, err := r.Pods(ctx)
	if err != nil {
		return "", err
	}
	var unfinished []string
	for _, c := range now.Claims {
		if err := r.patchClaim(ctx, c, nil); err != nil {
			return "", err
		}
		if !r.Wait || c.claim.Status.Phase != corev1.ClaimBound {
			continue
		}
		if c.needed() {
			unfinished = append(unfinished, c.Name)
			continue
		}
		mounted := slices.ContainsFunc(workload.Using(pods, c.Name), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" && !kube.Finished(pod) })
		if done, err := p.finished(c.claim, mounted); err != nil {
			return "", err
		} else if !done {
			unfinished = append(unfinished, c.Name)
		}
	}
	if len(unfinished) > 0 {
		return fmt.Sprintf("%d of %s: %s", len(unfinished), terminal.Count(len(now.Claims), "claim"), terminal.Abbreviate(unfinished)), nil
	}
	return "", nil
}

// finished reports whether a claim has what it asks for. It fails if EBS has refused that.
func (p *Plan) finished(claim *corev1.PersistentVolumeClaim, mounted bool) (bool, error) {
	wanted, status := settingsOf(claim.Spec), claim.Status
	// The state is about an earlier request until the resizer has allocated this one.
	var state corev1.ClaimResourceStatus
	if status.AllocatedResources.Storage().Equal(wanted.Size) {
		state = status.AllocatedResourceStatuses[corev1.ResourceStorage]
	}
	modifying := ptr.Deref(status.ModifyVolumeStatus, corev1.ModifyVolumeStatus{})
	switch {
	case state == corev1.PersistentVolumeClaimControllerResizeInfeasible || state == corev1.PersistentVolumeClaimNodeResizeInfeasible,
		modifying.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible && modifying.TargetVolumeAttributesClassName == wanted.AttributesClass:
		return false, fmt.Errorf("the change of the claim %s was refused (%s); run this again with settings that EBS allows", claim.Name, refusal(claim))
	case wanted.AttributesClass != "" && wanted.AttributesClass != ptr.Deref(status.CurrentVolumeAttributesClassName, ""):
		return false, nil
	case state == corev1.PersistentVolumeClaimNodeResizePending && !mounted:
		p.Notes.Add("The filesystem of %s grows when a pod next mounts it.", claim.Name)
		return true, nil
	}
	return status.Capacity.Storage().Cmp(wanted.Size) >= 0, nil
}

func refusal(claim *corev1.PersistentVolumeClaim) string {
	for _, condition := range claim.Status.Conditions {
		if strings.HasSuffix(string(condition.Type), "Error") {
			return condition.Message
		}
	}
	return "see kubectl cleat explain pvc/" + claim.Name
}

// patchClaim asks for the size and the class in one write, so that they cost one modification.
func (r Request) patchClaim(ctx context.Context, c Change, dryRun []string) error {
	if !c.needed() {
		return nil
	}
	spec := map[string]any{"resources": map[string]any{"requests": map[string]any{"storage": c.To.Size}}}
	if c.To.AttributesClass != "" {
		spec["volumeAttributesClassName"] = c.To.AttributesClass
	}
	metadata := map[string]any{"uid": c.claim.UID, "annotations": map[string]string{workload.HistoryAnnotation: historyWith(c.claim, r.Now())}}
	// Auto-grow may have raised the request since it was read, and this must not lower it again.
	if dryRun == nil {
		metadata["resourceVersion"] = c.claim.ResourceVersion
	}
	patch, err := json.Marshal(map[string]any{"metadata": metadata, "spec": spec})
	if err == nil {
		_, err = r.CoreV1().PersistentVolumeClaims(r.Namespace).Patch(ctx, c.Name, types.MergePatchType, patch, metav1.PatchOptions{DryRun: dryRun})
	}
	if err != nil {
		return fmt.Errorf("changing the claim %s: %w", c.Name, err)
	}
	return nil
}
