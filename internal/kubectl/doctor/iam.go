package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/cleat/cleat/internal/iam"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
	"github.com/cleat/cleat/pkg/cloud"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	dryRunTimeout = 45 * time.Second
	// maxCandidates is how many of the cluster's volumes are looked up, to find one that the policy should cover.
	maxCandidates = 50
)

func (ch *checker) checkIAM(ctx context.Context) {
	a, err := ch.aws.Open(ctx, ch.api)
	if err != nil {
		ch.skipIAM(err)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, dryRunTimeout)
	defer cancel()
	terminal.SetProgress(ctx, "Trying each IAM action by dry run")
	caller, err := a.Identity(ctx)
	if err != nil {
		ch.skipIAM(err)
		return
	}
	// The dry runs report a missing permission to describe instances.
	if _, err := a.CheckNodes(ctx); err != nil && volume.ReasonOf(err) != volume.MissingPermission {
		ch.skipIAM(err)
		return
	}
	permissions, err := a.CheckPermissions(ctx, ch.dryRunTarget(ctx, a))
	if err != nil {
		ch.skipIAM(err)
		return
	}
	ch.reportPermissions(permissions, ch.recordCaller(ctx, caller, a.Region))
}

func (ch *checker) skipIAM(err error) {
	if ch.aws.Mode == account.On {
		ch.failure = fmt.Errorf("no IAM action could be tried: %s", account.ErrorMessage(err))
	}
	ch.record("iam-actions", Skipped, "No IAM action was tried: %s.", account.ErrorMessage(err))
}

// recordCaller reports whose credentials are used, and returns the severity of a denied action. That is Problem only if
// they are the controller's role, or if the role is unknown and --aws=on is set.
func (ch *checker) recordCaller(ctx context.Context, caller, region string) Result {
	const tried = "Dry runs were made in %s with your credentials, as %s"
	role := ch.controllerRole(ctx)
	switch {
	case role == "":
		ch.record("iam-caller", OK, tried+". The results apply to the controller only if it has the same policy.", region, caller)
		if ch.aws.Mode != account.On {
			return Warning
		}
	case isSessionOf(caller, role):
		ch.record("iam-caller", OK, tried+", which is the controller's role.", region, caller)
	default:
		ch.record("iam-caller", Warning, tried+". The controller has another role, %s.", region, caller, role).Next = "To try that one, set AWS_PROFILE to a profile that assumes it."
		return Warning
	}
	return Problem
}

// controllerRole is the role that IRSA gives the controller, or "". A Pod Identity role is not visible in Kubernetes.
func (ch *checker) controllerRole(ctx context.Context) string {
	if len(ch.controllers) == 0 {
		return ""
	}
	pod := ch.controllers[0]
	serviceAccount, err := kube.Get(ctx, ch.api.CoreV1().ServiceAccounts(pod.Namespace), pod.Spec.ServiceAccountName)
	if err != nil {
		return ""
	}
	return strings.TrimSpace(serviceAccount.Annotations["eks.amazonaws.com/role-arn"])
}

// isSessionOf compares arn:aws:sts::ACCOUNT:assumed-role/NAME/SESSION with arn:aws:iam::ACCOUNT:role/PATH/NAME.
func isSessionOf(caller, role string) bool {
	fields := strings.Split(role, ":")
	return len(fields) == 6 && strings.Contains(caller, ":"+fields[4]+":assumed-role/"+path.Base(fields[5])+"/")
}

// dryRunTarget picks resources of this cluster for the dry runs, and the tags that the controller would set.
func (ch *checker) dryRunTarget(ctx context.Context, a *account.Account) (r cloud.DryRunTarget) {
	tagging, _ := ch.tagging()
	tagging.WarnOnInvalid = true
	class, _ := volume.ParseClass(nil, nil)
	if spec, err := (volume.Request{Name: "cleat-dry-run", Class: class}).Spec(ctx, tagging); err == nil {
		r.Tags = spec.Tags
	}
	var ids []volume.ID
	for _, pv := range ch.volumes {
		if id, _ := kube.VolumeID(ch.driver, &pv.Spec); id.Valid() && kube.ProvisionedBy(pv) == ch.driver.String() && len(ids) < maxCandidates {
			ids = append(ids, id)
		}
	}
	// A deleted volume has no tags, so a policy with tag conditions would deny it.
	found, _ := a.Volumes(ctx, ids)
	for _, id := range ids {
		if v := found[id]; v.State == volume.InUse || v.State == volume.Available {
			r.Volume, r.Zone = v, v.Zone
			break
		}
	}
	for _, node := range ch.nodes {
		if id, zone := kubeapi.InstanceOf(node), kubeapi.NodeZone(node); id != "" && kubeapi.Serves(node) && (r.Instance == "" || zone == r.Zone) {
			r.Instance, r.Zone = id, cmp.Or(r.Zone, zone)
		}
	}
	for _, content := range ch.snapshots {
		if content.Driver == ch.driver.String() && content.SourceHandle == "" && content.Handle.Valid() {
			r.Snapshot = content.Handle
		}
	}
	return r
}

func (ch *checker) reportPermissions(permissions []cloud.Permission, severity Result) {
	allow := "Allow them in the role's policy, as `" + ch.policyCommand() + "` does. If they are there, the policy requires a tag that is missing."
	var allowed, denied, optional, features []string
	untried := map[string][]string{}
	for _, p := range permissions {
		switch {
		case p.Lacks != "":
			untried[p.Lacks] = append(untried[p.Lacks], p.Action)
		case p.Err == nil:
			allowed = append(allowed, p.Action)
		case volume.ReasonOf(p.Err) != volume.MissingPermission:
			ch.record("iam-actions", Skipped, "The dry run of %s was inconclusive: %s.", p.Action, account.ErrorMessage(p.Err))
		case !ch.needs(p):
			optional, features = append(optional, p.Action), append(features, p.Action+" (for "+p.Feature+")")
		default:
			denied = append(denied, p.Action)
		}
	}
	if len(allowed) > 0 {
		ch.record("iam-actions", OK, "%d of %d actions are allowed.", len(allowed), len(permissions)).Objects = allowed
	}
	if len(denied) > 0 {
		c := ch.record("iam-actions", severity, "Not allowed: %s.", strings.Join(denied, ", "))
		c.Next, c.Objects = allow, denied
	}
	if len(optional) > 0 {
		c := ch.record("iam-optional-actions", Warning, "Not allowed: %s.", strings.Join(features, ", "))
		c.Next, c.Objects = "Allow those that you need, as `"+ch.policyCommand()+"` does.", optional
	}
	for _, lacks := range slices.Sorted(maps.Keys(untried)) {
		ch.record("iam-actions", Skipped, "Not tried, for lack of a %s: %s.", lacks, strings.Join(untried[lacks], ", ")).Objects = untried[lacks]
	}
}

// needs reports whether the cluster uses the feature that an action is for.
func (ch *checker) needs(p cloud.Permission) bool {
	switch p.Action {
	case "ec2:CreateSnapshots":
		return len(ch.groupClasses) > 0
	case "ec2:FailoverVolumes":
		return slices.ContainsFunc(ch.classes, isMultiAZ) ||
			slices.ContainsFunc(ch.volumes, func(pv *corev1.PersistentVolume) bool { return len(kubeapi.VolumeZones(pv)) == 2 })
	}
	return p.Feature == "" || (p.Feature == string(iam.Snapshots) && ch.usesSnapshots())
}

func (ch *checker) policyCommand() string {
	if ch.driver.IsTrial() {
		return "kubectl cleat policy trial"
	}
	return "kubectl cleat policy"
}

func (ch *checker) usesSnapshots() bool {
	return len(ch.snapshotClasses) > 0 || slices.ContainsFunc(ch.snapshots, func(c kubeapi.SnapshotContent) bool { return c.Driver == ch.driver.String() })
}
