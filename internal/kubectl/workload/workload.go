// Package workload has what the commands that change a user's claims share: the object that a command is given,
// a StatefulSet's claims, and waiting.
package workload

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kube"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/internal/kubectl/terminal"
)

// Kind is a kind of object, by kubectl's short name. Backups store it.
type Kind string

// The kinds.
const (
	StatefulSet Kind = "sts"
	Pod         Kind = "pod"
	Claim       Kind = "pvc"
	Volume      Kind = "pv"
)

// Ref names an object, such as sts/db.
type Ref struct {
	Kind Kind   `json:"kind"`
	Name string `json:"name"`
}

func (r Ref) String() string { return string(r.Kind) + "/" + r.Name }

// Scope is one namespace of a cluster.
type Scope struct {
	*kubeapi.Cluster
	Namespace string
}

// Claims returns the namespace's claims, by name.
func (s Scope) Claims(ctx context.Context) (map[string]*corev1.PersistentVolumeClaim, error) {
	return kubeapi.ByName[*corev1.PersistentVolumeClaim](ctx, "claims", s.CoreV1().PersistentVolumeClaims(s.Namespace))
}

// Pods returns the namespace's pods.
func (s Scope) Pods(ctx context.Context) ([]*corev1.Pod, error) {
	return kubeapi.All[*corev1.Pod](ctx, "pods", s.CoreV1().Pods(s.Namespace), kubeapi.Everything)
}

// Using returns those of the pods that name a claim.
func Using(pods []*corev1.Pod, claim string) []*corev1.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !slices.Contains(kube.ClaimsOf(pod), claim) })
}

// PodName is the name of a StatefulSet's pod.
func PodName(set string, ordinal int) string { return fmt.Sprint(set, "-", ordinal) }

// ClaimName is the name that a StatefulSet gives a pod's claim.
func ClaimName(template, pod string) string { return template + "-" + pod }

// Ordinals returns those of the pods that a StatefulSet asks for.
func Ordinals(set *appsv1.StatefulSet) (ordinals []int) {
	start, replicas := 0, 1
	if set.Spec.Ordinals != nil {
		start = int(set.Spec.Ordinals.Start)
	}
	if set.Spec.Replicas != nil {
		replicas = int(*set.Spec.Replicas)
	}
	for i := range replicas {
		ordinals = append(ordinals, start+i)
	}
	return ordinals
}

// ClaimedOrdinals returns the ordinals that have a claim of a template, including those that the set has scaled away.
func ClaimedOrdinals(claims map[string]*corev1.PersistentVolumeClaim, set, template string) (ordinals []int) {
	for name := range claims {
		ordinal, err := strconv.Atoi(name[strings.LastIndex(name, "-")+1:])
		if err == nil && name == ClaimName(template, PodName(set, ordinal)) {
			ordinals = append(ordinals, ordinal)
		}
	}
	slices.Sort(ordinals)
	return ordinals
}

// HistoryAnnotation holds, on a claim, when its volume was last modified. Auto-grow and resize both add to it.
const HistoryAnnotation = keys.DriverName + "/auto-grow-history"

// UserAnnotations returns a claim's annotations without those that describe its present volume.
func UserAnnotations(claim *corev1.PersistentVolumeClaim) map[string]string {
	annotations := maps.Clone(claim.Annotations)
	maps.DeleteFunc(annotations, func(key, _ string) bool {
		domain, _, _ := strings.Cut(key, "/")
		return strings.HasSuffix(domain, ".kubernetes.io") || key == HistoryAnnotation
	})
	return annotations
}

// Digest stands for a list of names where a label or a taint has no room for them.
func Digest(names ...string) string {
	return fmt.Sprintf("%.10x", sha256.Sum256([]byte(strings.Join(names, "/"))))
}

// Only limits a delete to the object that was read, and not another of its name.
func Only(object metav1.Object) metav1.DeleteOptions {
	return *metav1.NewPreconditionDeleteOptions(string(object.GetUID()))
}

// OverQuota reports whether a ResourceQuota refused an object. A quota counts a deleted object until it next syncs,
// and in a dry run it counts the one that will be replaced. Only the message tells this refusal from others.
func OverQuota(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), "exceeded quota")
}

// ErrUnderWay says that a command's time ran out while the cluster was still at work.
var ErrUnderWay = errors.New("gave up waiting")

const (
	shortestPause = 250 * time.Millisecond
	longestPause  = 5 * time.Second
)

// Wait calls step until it waits for nothing, and shows what it waits for. A step reads what it needs anew,
// so it is repeated after a conflict, and while the API server does not answer.
func Wait(ctx context.Context, timeout time.Duration, step func(context.Context) (waitingFor string, err error)) error {
	// The steps' reads would make the progress line flicker.
	quiet, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	for began := time.Now(); ctx.Err() == nil; {
		waitingFor, err := step(quiet)
		switch {
		case isTransient(err):
			waitingFor = fmt.Sprintf("the API server (%v)", err)
		case err != nil || waitingFor == "":
			return err
		}
		waited := time.Since(began)
		if waited >= timeout {
			return fmt.Errorf("%w for %s", ErrUnderWay, waitingFor)
		}
		terminal.SetProgress(ctx, "Waiting for %s", waitingFor)
		select {
		case <-ctx.Done():
		case <-time.After(min(max(waited/20, shortestPause), longestPause)):
		}
	}
	return ctx.Err()
}

func isTransient(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsTooManyRequests(err) || apierrors.IsServiceUnavailable(err) || apierrors.IsInternalError(err) ||
		apierrors.IsServerTimeout(err) || apierrors.IsTimeout(err) || utilnet.IsTimeout(err) || utilnet.IsConnectionRefused(err) || utilnet.IsProbableEOF(err)
}

// Notes are remarks that are not part of a command's result.
type Notes []string

// Add appends a note, unless it is there already.
func (n *Notes) Add(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(*n, note) {
		*n = append(*n, note)
	}
}
