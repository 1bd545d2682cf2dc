package orphans

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/cleat/cleat/internal/keys"
	"github.com/cleat/cleat/internal/kubectl/account"
	"github.com/cleat/cleat/internal/kubectl/kubeapi"
	"github.com/cleat/cleat/pkg/volume"
)

// owner is the cluster whose tags a search looks for.
type owner struct {
	id string
	// warning says why resources with those tags may belong to another cluster. It is empty if the cluster confirms its id.
	warning string
	// others are the ids of the other installs in the cluster.
	others []string
}

func (s Search) findOwner(ctx context.Context, drivers kubeapi.Drivers) (owner, error) {
	if s.DialError != "" {
		return owner{id: s.ClusterID, warning: fmt.Sprintf("Nothing answers at the current context's address (%s). "+
			"If a cluster there has taken any of these over, they are in use.", s.DialError)}, nil
	}
	if s.Cluster == nil {
		return owner{id: s.ClusterID}, nil
	}
	own, unknown, others, err := s.installClusterID(ctx, drivers)
	switch {
	case err != nil:
		return owner{}, err
	case s.Gone && own == s.ClusterID:
		return owner{}, fmt.Errorf("cluster %s is not gone: the current context leads to it; leave out --cluster-gone", own)
	case s.Gone:
		return owner{id: s.ClusterID}, nil
	case s.ClusterID != "" && own != "" && own != s.ClusterID:
		return owner{}, fmt.Errorf("the current context leads to cluster %q, which does not know what %q uses: "+
			"switch --context, or if that one no longer exists pass --cluster-gone", own, s.ClusterID)
	case s.ClusterID == "" && unknown != "":
		return owner{}, fmt.Errorf("%s: check the context, and pass --cluster-id", unknown)
	}
	if _, err := s.Account.CheckNodes(ctx); err != nil && volume.ReasonOf(err) != volume.MissingPermission {
		return owner{}, errors.New(account.ErrorMessage(err))
	}
	switch {
	case own == trialSuffix:
		return owner{id: own, others: others, warning: "Every trial in a cluster with no id has the id " + trialSuffix + ". What is listed may be in use by another cluster's trial."}, nil
	case own != "":
		return owner{id: own, others: others}, nil
	case s.ClusterID != "":
		return owner{id: s.ClusterID, warning: fmt.Sprintf("Nothing confirms that the context leads to cluster %q. If it leads to another, what is listed may be in use.", s.ClusterID)}, nil
	}
	return owner{others: others, warning: "The controller has no --k8s-tag-cluster-id, so its tags do not tell this cluster from others in the account. " +
		"What is listed may be in use by another cluster that has no id."}, nil
}

// trialSuffix ends the cluster id of every trial, and is all of it in a cluster that has no id.
const trialSuffix = "cleat-trial"

// installClusterID returns the id of the install to search for: the one that has the id asked for, or else the first
// that runs. others are the ids of the rest.
func (s Search) installClusterID(ctx context.Context, drivers kubeapi.Drivers) (id, unknown string, others []string, err error) {
	var ids []string
	for _, driver := range drivers {
		id, running, err := s.controllerClusterID(ctx, driver)
		if err != nil {
			return "", "", nil, err
		}
		if running {
			ids = append(ids, id)
		}
	}
	if len(ids) == 0 {
		return "", "the cluster has no controller from which to read its id", nil, nil
	}
	// What a trial left behind is still this cluster's once the trial is removed.
	if removed := strings.TrimPrefix(ids[0]+"-"+trialSuffix, "-"); s.ClusterID == removed && !s.Gone && !slices.Contains(ids, removed) {
		return removed, "", nil, nil
	}
	i := max(0, slices.Index(ids, s.ClusterID))
	if id = ids[i]; strings.Contains(id, "$(") {
		return "", "the controller takes its cluster id from " + id, nil, nil
	}
	return id, "", slices.DeleteFunc(ids, func(other string) bool { return other == id || other == "" }), nil
}

// controllerClusterID returns the --k8s-tag-cluster-id of a driver's controller, which may be empty.
func (s Search) controllerClusterID(ctx context.Context, driver keys.Driver) (id string, running bool, err error) {
	pods, err := s.Cluster.DriverPods(ctx, driver.AppController(), "")
	// A user who may list pods only in kube-system cannot rule a trial out, and need not: its tags are its own.
	if driver.IsTrial() && apierrors.IsForbidden(err) {
		return "", false, nil
	}
	ids := map[string]bool{}
	for _, pod := range pods {
		id = pod.Flag("k8s-tag-cluster-id")
		ids[id] = true
	}
	if err == nil && len(ids) > 1 {
		err = fmt.Errorf("the controller's pods have the cluster ids %q: wait until they agree", slices.Sorted(maps.Keys(ids)))
	}
	return id, len(pods) > 0, err
}
