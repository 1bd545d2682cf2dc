package backup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/workload"
)

const (
	// memberLabelPrefix starts the label by which a group selects its claims. The rest of the key is a digest of their names,
	// so a backup of one claim and one of its whole pod never rewrite each other's label.
	memberLabelPrefix = "backup." + keys.DriverName + "/"
	// errorGrace is how long the snapshotter may retry after an error before the backup counts as failed.
	errorGrace = time.Minute
)

// unfinished matches the codes with which the driver says that it is still at work, as it does while EC2 throttles.
var unfinished = regexp.MustCompile(`code = (Unavailable|DeadlineExceeded|Aborted|Canceled)\b`)

// Request asks for a backup.
type Request struct {
	workload.Scope
	Source workload.Ref
	// Name, Series and Class are optional.
	Name, Series, Class string
	Keep                Retention
	Wait, DryRun        bool
	Timeout             time.Duration
}

// Result is the answer of `backup`.
type Result struct {
	Backup
	// Pruned are the backups that --keep deleted.
	Pruned []string       `json:"pruned"`
	DryRun bool           `json:"dryRun"`
	Notes  workload.Notes `json:"notes,omitempty"`
}

type taking struct {
	Request
	claims map[string]*corev1.PersistentVolumeClaim
	notes  workload.Notes
}

// Take takes a backup, waits for it, and prunes. If the backup was begun, the result has its name, also with an error.
func (r Request) Take(ctx context.Context) (Result, error) {
	t := &taking{Request: r}
	all, err := List(ctx, r.Scope, workload.Ref{})
	if err != nil {
		return Result{}, err
	}
	planned, err := t.plan(ctx, all.Items)
	if err != nil {
		return Result{}, err
	}
	result := Result{Backup: planned, Pruned: []string{}, DryRun: r.DryRun, Notes: t.notes}
	if r.DryRun {
		planned.State = Ready
		for _, b := range r.Keep.expired(r.own(append(all.Items, planned)), r.Now()) {
			result.Pruned = append(result.Pruned, b.Name)
		}
		return result, nil
	}
	if err := t.start(ctx, planned); err != nil {
		return Result{}, err
	}
	err = t.wait(ctx, &result.Backup)
	if ctx.Err() != nil {
		return result, err
	}
	// A failed run prunes too, or its like would pile up.
	var pruneErr error
	result.Pruned, pruneErr = r.prune(ctx)
	if pruneErr != nil && err != nil {
		result.Notes.Add("Pruning failed too: %v.", pruneErr)
	}
	return result, cmp.Or(err, pruneErr)
}

// plan returns the backup to take. Under a name that an interrupted run began, only its missing groups have an object.
func (t *taking) plan(ctx context.Context, existing []Backup) (b Backup, err error) {
	if t.claims, err = t.Claims(ctx); err != nil {
		return b, err
	}
	records, err := t.records(ctx)
	if err != nil {
		return b, err
	}
	b = Backup{Namespace: t.Namespace, Name: t.Name, Source: t.Source, Series: t.Series, Created: t.Now().UTC().Truncate(time.Second), State: Starting, Named: t.Name != ""}
	named := func(other Backup) bool { return other.Name == b.Name }
	for at := b.Created; !b.Named && (b.Name == "" || slices.ContainsFunc(existing, named)); at = at.Add(time.Second) {
		b.Name = generatedName(t.Source, at)
	}
	var begun Backup
	if i := slices.IndexFunc(existing, named); i >= 0 {
		if begun = existing[i]; begun.Source != t.Source || begun.wantGroups != len(records) || begun.State == Ready || begun.State == Deleting {
			return b, fmt.Errorf("a backup of %s named %s exists already, from %s (%s): choose another name", begun.Source, b.Name, begun.Created.Format(time.RFC3339), begun.State)
		}
		t.notes.Add("This goes on with the backup that was begun at %s.", begun.Created.Format(time.RFC3339))
	}
	classes := map[string]string{}
	for _, r := range records {
		if _, known := classes[r.Driver]; !known {
			if classes[r.Driver], err = t.classOf(ctx, r.Driver); err != nil {
				return b, err
			}
		}
		object, err := groupObject(b.Name, classes[r.Driver], r)
		if err != nil {
			return b, err
		}
		g := newGroup(object, r, nil)
		if slices.ContainsFunc(begun.Groups, func(other Group) bool { return other.Name == g.Name }) {
			g.object = nil
		}
		b.Groups = append(b.Groups, g)
	}
	return b, nil
}

// generatedName fits the 63 characters of a label's value.
func generatedName(source workload.Ref, at time.Time) string {
	return strings.TrimRight(fmt.Sprintf("%.47s", source.Name), ".-") + at.Format("-20060102-150405")
}

func (r record) claimNames() (names []string) {
	for _, claim := range r.Claims {
		names = append(names, claim.Name)
	}
	return names
}

func (r record) memberLabel() string { return memberLabelPrefix + workload.Digest(r.claimNames()...) }

func groupObject(backup, class string, r record) (*unstructured.Unstructured, error) {
	data, err := json.Marshal(r)
	// snapshot-controller ignores a selector's expressions.
	spec := map[string]any{"source": map[string]any{"selector": map[string]any{"matchLabels": map[string]any{r.memberLabel(): "true"}}}}
	if class != "" {
		spec["volumeGroupSnapshotClassName"] = class
	}
	o := &unstructured.Unstructured{Object: map[string]any{"spec": spec}}
	o.SetGroupVersionKind(groupAPI.WithKind("VolumeGroupSnapshot"))
	o.SetName(fmt.Sprint(backup, "-", r.Ordinal))
	o.SetLabels(map[string]string{NameLabel: backup})
	o.SetAnnotations(map[string]string{recordAnnotation: string(data)})
	return o, err
}

// start labels every claim first, so that the groups are cut as close together as they can be.
func (t *taking) start(ctx context.Context, b Backup) error {
	for _, g := range b.Groups {
		if err := t.labelMembers(ctx, g.record); err != nil {
			return err
		}
	}
	for _, g := range b.Groups {
		if g.object == nil {
			continue
		}
		if _, err := t.Dynamic.Resource(groups).Namespace(t.Namespace).Create(ctx, g.object, metav1.CreateOptions{}); err != nil {
			return fmt.Errorf("creating the VolumeGroupSnapshot %s: %w", g.Name, err)
		}
	}
	return nil
}

// labelMembers also sets the label to false on a claim that was copied from a member's manifest.
func (t *taking) labelMembers(ctx context.Context, r record) error {
	label, members := r.memberLabel(), r.claimNames()
	for _, name := range slices.Sorted(maps.Keys(t.claims)) {
		claim, member := t.claims[name], slices.Contains(members, name)
		if member == (claim.Labels[label] == "true") {
			continue
		}
		_, err := kube.PatchAnyVersion(ctx, t.CoreV1().PersistentVolumeClaims(t.Namespace), claim, func(claim *corev1.PersistentVolumeClaim) {
			metav1.SetMetaDataLabel(&claim.ObjectMeta, label, strconv.FormatBool(member))
		})
		if err != nil {
			return fmt.Errorf("labelling the claim %s for its group: %w", name, err)
		}
	}
	return nil
}

func (t *taking) wait(ctx context.Context, b *Backup) error {
	var failingSince time.Time
	err := workload.Wait(ctx, t.Timeout, func(ctx context.Context) (string, error) {
		current, err := find(ctx, t.Scope, b.Name)
		if err != nil {
			return "", err
		} else if current == nil {
			return "", fmt.Errorf("the backup %s was deleted before it was ready", b.Name)
		}
		*b = *current
		switch {
		case b.State == Ready || !t.Wait:
			return "", nil
		case b.State == Incomplete || b.State == Deleting:
			return "", fmt.Errorf("the backup %s was deleted before it was ready", b.Name)
		case b.State != Failed || unfinished.MatchString(b.Message):
			failingSince = time.Time{}
		case failingSince.IsZero():
			failingSince = time.Now()
		case time.Since(failingSince) >= errorGrace:
			return "", fmt.Errorf("the backup %s failed: %s", b.Name, b.Message)
		}
		return fmt.Sprintf("the backup %s, with %d of %d snapshots ready (%s)", b.Name, b.readyMembers(), len(b.members()), b.status()), nil
	})
	switch {
	case !errors.Is(err, workload.ErrUnderWay):
		return err
	case b.State == Starting:
		return fmt.Errorf("%w; check that snapshot-controller and the driver's snapshotter run with group snapshots on: kubectl cleat doctor", err)
	}
	return fmt.Errorf("%w; it goes on in the cluster: kubectl cleat backups", err)
}
