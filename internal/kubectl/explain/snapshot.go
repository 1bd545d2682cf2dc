package explain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

const (
	snapshotStep = "snapshot"
	groupStep    = "group"
)

// snapshotState is what is known about a VolumeSnapshot or a VolumeGroupSnapshot.
type snapshotState struct {
	// common has the driver, the time and what goes into commands.
	common *volumeState
	// object is nil if it does not exist. content is nil if there is none yet, or it may not be read.
	object, content *unstructured.Unstructured
	group           bool
	events          []*corev1.Event
	otherDriver     string
	id              volume.SnapshotID
	ec2             account.SnapshotStatus
	ec2Missing      bool
}

// untyped lets get read a custom resource.
type untyped struct {
	rd        *reader
	resource  schema.GroupVersionResource
	namespace string
}

func (u untyped) Get(ctx context.Context, name string, options metav1.GetOptions) (*unstructured.Unstructured, error) {
	return u.rd.Cluster.Dynamic.Resource(u.resource).Namespace(u.namespace).Get(ctx, name, options)
}

var snapshots = kubeapi.SnapshotAPI.WithResource("volumesnapshots")

// Snapshot explains a VolumeSnapshot.
func (e Explainer) Snapshot(ctx context.Context, name string) (Report, error) {
	rd := e.newReader(ctx)
	object, err := kube.Get(ctx, untyped{rd, snapshots, e.Namespace}, name)
	if err != nil {
		return Report{}, e.inNamespace(err)
	}
	return rd.explainSnapshots(ctx, Report{Kind: kindSnapshot, Name: name}, rd.readSnapshot(ctx, object))
}

// GroupSnapshot explains a VolumeGroupSnapshot and its members.
func (e Explainer) GroupSnapshot(ctx context.Context, name string) (Report, error) {
	api, served, err := e.Cluster.GroupSnapshotAPI(ctx)
	if err != nil || !served {
		return Report{}, cmp.Or(err, errors.New("the cluster has no VolumeGroupSnapshots: install the CRDs of groupsnapshot.storage.k8s.io from kubernetes-csi/external-snapshotter"))
	}
	rd := e.newReader(ctx)
	object, err := kube.Get(ctx, untyped{rd, api.WithResource("volumegroupsnapshots"), e.Namespace}, name)
	if err != nil {
		return Report{}, e.inNamespace(err)
	}
	all := []*snapshotState{rd.readSnapshot(ctx, object)}
	client := e.Cluster.Dynamic.Resource(snapshots).Namespace(e.Namespace)
	rd.checkRead("VolumeSnapshots", kubeapi.Each(ctx, "VolumeSnapshots", client, kubeapi.Everything, func(member *unstructured.Unstructured) {
		if slices.ContainsFunc(member.GetOwnerReferences(), func(ref metav1.OwnerReference) bool { return ref.UID == object.GetUID() }) {
			all = append(all, rd.readSnapshot(ctx, member))
		}
	}))
	return rd.explainSnapshots(ctx, Report{Kind: kindGroup, Name: name}, all...)
}

func (rd *reader) explainSnapshots(ctx context.Context, report Report, all ...*snapshotState) (Report, error) {
	report.Namespace, report.Volumes = rd.Namespace, []VolumeReport{}
	all = slices.DeleteFunc(all, func(s *snapshotState) bool { return s.otherDriver != "" })
	if rd.err != nil {
		return report, rd.err
	}
	note, err := rd.readEC2(ctx, nil, all)
	report.now, report.Notes = rd.Cluster.Now(), rd.notes(note)
	for _, s := range all {
		steps := []Step{s.common.finish(s.step())}
		report.Volumes = append(report.Volumes, VolumeReport{
			Snapshot: s.object.GetName(), Claim: kubeapi.Text(s.object, "spec", "source", "persistentVolumeClaimName"),
			Steps: steps, Remarks: s.common.remarks(s.events, steps),
		})
	}
	report.conclude()
	return report, err
}

func (rd *reader) readSnapshot(ctx context.Context, object *unstructured.Unstructured) *snapshotState {
	s := &snapshotState{object: object, group: object.GetKind() == kindGroup, events: rd.readEvents(ctx, object)}
	s.common = &volumeState{namespace: rd.Namespace, kubectlFlags: shellWords(rd.Flags), now: rd.Cluster.Now()}
	contents := object.GroupVersionKind().GroupVersion().WithResource(strings.ToLower(object.GetKind()) + "contents")
	if s.content, _ = get(ctx, rd, object.GetKind()+"Contents", untyped{rd, contents, ""}, s.contentName()); s.content == nil {
		return s
	}
	name := kubeapi.Text(s.content, "spec", "driver")
	driver, ours := rd.drivers.Named(name)
	if !ours {
		s.otherDriver = name
		return s
	}
	s.common.driver, s.common.controllerDown = driver, rd.controllerDown(ctx, driver)
	s.id = kube.HandleID[volume.SnapshotID](cmp.Or(kubeapi.Text(s.content, "status", "snapshotHandle"), kubeapi.Text(s.content, "spec", "source", "snapshotHandle")))
	return s
}

func (s *snapshotState) contentName() string {
	return kubeapi.Text(s.object, "status", "bound"+s.object.GetKind()+"ContentName")
}

func (s *snapshotState) readEC2(ctx context.Context, a *account.Account, sameAccount bool) (err error) {
	if s.ec2, err = a.ConfirmedSnapshot(ctx, s.id); err == nil {
		s.ec2Missing = s.ec2.State == "" && sameAccount && !account.TooRecent(s.content.GetCreationTimestamp().Time, s.common.now)
	}
	return err
}

// lostSnapshot matches the errors, of Cleat and of aws-ebs-csi-driver, after which a snapshot never becomes ready.
var lostSnapshot = regexp.MustCompile(`failed in EC2|was deleted in EC2|does not exist in this region|InvalidSnapshot\.NotFound|can not find snapshot`)

func (s *snapshotState) step() (step Step) {
	name := snapshotStep
	if s.group {
		name = groupStep
	}
	defer func() { step.Name = name }()
	ready, _, _ := unstructured.NestedBool(s.object.Object, "status", "readyToUse")
	e, failing := s.common.currentError(s.errors())
	step = waiting(s.object.GetCreationTimestamp().Time, "EC2 to complete it%s", prefixed(", now at ", s.ec2.Progress, ""))
	step.Name = name
	lost := advice{next: "It will never be ready, and nothing can be restored from it. Take a new snapshot, or use an earlier one."}
	switch {
	case s.ec2.State == volume.SnapshotFailed:
		lost.cause = fmt.Sprintf("Snapshot %s failed in EC2%s.", s.id, prefixed(": ", s.ec2.Message, ""))
		return Step{Detail: "failed"}.blocked(snapshotFailed, lost)
	case s.ec2Missing:
		lost.cause = fmt.Sprintf("EC2 does not have snapshot %s in this account and region.", s.id)
		lost.next = "Nothing can be restored from it. If it was deleted, look in the Recycle Bin. If its content was written by hand, check the snapshotHandle."
		return Step{Detail: "gone"}.blocked(snapshotFailed, lost)
	case s.object.GetDeletionTimestamp() != nil:
		step = waiting(s.object.GetDeletionTimestamp().Time, "its deletion, which waits for any restore from it and for its group")
	case ready:
		return done("%s is ready", cmp.Or(string(s.id), s.object.GetName()))
	case failing && s.ec2.State == "" && lostSnapshot.MatchString(e.Message):
		lost.cause = "The snapshot is lost: " + firstClause(e.Message)
		return Step{Detail: "failed", Evidence: &e.Evidence}.blocked(snapshotFailed, lost)
	default:
		step = s.pending(step)
	}
	if failing && s.ec2.State != "" && lostSnapshot.MatchString(e.Message) {
		return s.common.controllerStep(step, "") // EC2 has shown it since
	}
	return s.common.controllerStep(step, "", s.errors())
}

// pending says whose turn it is. A component that lacks the feature ignores the object, with no error.
func (s *snapshotState) pending(step Step) Step {
	taken := kubeapi.Text(s.object, "status", "creationTime") != "" || s.id != ""
	slow := s.common.now.Sub(step.Since) > slowAfter
	var a advice
	switch {
	case taken:
		step.Next = "Wait: the data is as it was when the snapshot began, and a first snapshot can take hours."
		return step
	case s.contentName() == "":
		step.Detail = "waits for snapshot-controller to take it up"
		a = advice{cause: "snapshot-controller has not taken it up.", next: "Check that snapshot-controller runs.", command: doctor}
		if s.group {
			a.next = "Check that snapshot-controller runs, with --feature-gates=CSIVolumeGroupSnapshot=true, and was started after the group CRDs were installed."
		}
	default:
		step.Detail = "waits for the controller to begin it"
		a = advice{cause: "The controller's csi-snapshotter has not taken it up.", next: "Check that the controller has that sidecar.", command: doctor}
		if s.group {
			a.next = "The sidecar looks for the group CRDs only when it starts, and needs its gate CSIVolumeGroupSnapshot on. aws-ebs-csi-driver may have no group snapshots."
		}
	}
	if a.next += " To check the install:"; slow {
		return step.blocked(snapshotIgnored, a)
	}
	return step
}

func (s *snapshotState) errors() (errs []reportedError) {
	for _, o := range []*unstructured.Unstructured{s.object, s.content} {
		if o == nil {
			continue
		}
		// The snapshot controllers retry a conflict at once, and leave its error behind.
		if message := kubeapi.Text(o, "status", "error", "message"); message != "" && !strings.Contains(message, "the object has been modified") {
			at, _ := time.Parse(time.RFC3339, kubeapi.Text(o, "status", "error", "time"))
			errs = append(errs, parseError("The "+o.GetKind()+"'s status", at, "", message))
		}
	}
	if len(errs) > 0 || s.contentName() != "" {
		return errs
	}
	// Until there is a content, some errors are only in Events.
	for _, e := range s.events {
		if e.Type == corev1.EventTypeWarning {
			errs = append(errs, eventError(e))
		}
	}
	return errs
}

// readSource reads the snapshot that a pending claim is to be restored from.
func (rd *reader) readSource(ctx context.Context, vs *volumeState) {
	source, ref := vs.claim.Spec.DataSource, vs.claim.Spec.DataSourceRef
	if source == nil || source.Kind != kindSnapshot || (ref != nil && ref.Namespace != nil) {
		return
	}
	if object, missing := get(ctx, rd, "VolumeSnapshots", untyped{rd, snapshots, rd.Namespace}, source.Name); object != nil {
		vs.source = rd.readSnapshot(ctx, object)
	} else if missing {
		vs.source = &snapshotState{}
	}
}

// restoring is the volume's step while its snapshot stands in the way.
func (vs *volumeState) restoring() (Step, bool) {
	if vs.source == nil {
		return Step{}, false
	}
	s, name := vs.source, vs.claim.Spec.DataSource.Name
	step := waiting(vs.claim.CreationTimestamp.Time, "its source, VolumeSnapshot %s, to be ready", name)
	impossible := func(reason volume.Reason, how, format string, args ...any) (Step, bool) {
		step.Detail = "cannot be restored from " + name
		return step.blocked(reason, advice{cause: fmt.Sprintf(format, args...), next: vs.remakeClaim(how)}), true
	}
	if s.object == nil {
		return impossible(snapshotFailed, "from a snapshot that exists", "Namespace %s has no VolumeSnapshot %s.", vs.namespace, name)
	}
	size, _ := resource.ParseQuantity(kubeapi.Text(s.object, "status", "restoreSize"))
	switch own, asked := s.step(), vs.claim.Spec.Resources.Requests.Storage(); {
	case own.Reason == snapshotFailed:
		step.Evidence = own.Evidence
		return impossible(snapshotFailed, "from another snapshot", "The restore cannot succeed. %s", own.Cause)
	case s.object.GetDeletionTimestamp() != nil:
		return impossible(snapshotFailed, "from another snapshot", "The restore cannot succeed: VolumeSnapshot %s is being deleted.", name)
	case asked.Cmp(size) < 0:
		return impossible(invalidRequest, "with at least "+size.String(), "The restore cannot succeed: the claim asks for %s, and the snapshot needs %s.", asked, &size)
	case s.otherDriver != "" || (s.content != nil && s.common.driver != vs.driver):
		return impossible(invalidRequest, "with a class of that driver", "The restore cannot succeed: the snapshot belongs to the driver %s, and the claim's class to %s.",
			cmp.Or(s.otherDriver, s.common.driver.String()), vs.driver)
	case own.State == Done:
		return Step{}, false
	default:
		own.Name, own.Detail, own.Since = "", step.Detail, step.Since
		return own, true
	}
}
