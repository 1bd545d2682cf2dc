package iam

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cleat/cleat/internal/keys"
)

// Controller describes an install in the user's words. The zero value is the shipped policy.
type Controller struct {
	Partition string
	// ClusterID is the controller's --k8s-tag-cluster-id. Without one, the policy reaches every cluster's volumes.
	ClusterID string
	// Features holds words of FeatureWords. Nil means the default.
	Features []string
	// InstanceTag, as KEY=VALUE, limits the instances that volumes can be attached to.
	InstanceTag string
	// KMSKeys are the ARNs of the keys that classes name.
	KMSKeys []string
}

// ForController returns the policy of the controller's role.
func ForController(actions []Action, c Controller) (_ Document, err error) {
	s := scope{tag: keys.TagManaged, value: "true"}
	if s.partition, err = parsePartition(c.Partition); err != nil {
		return Document{}, err
	}
	defaults := allBut(GroupsBesideAnyVolume)
	if c.ClusterID = strings.TrimSpace(c.ClusterID); c.ClusterID != "" {
		if err := checkTagText("the cluster id", c.ClusterID, maxClusterID); err != nil {
			return Document{}, err
		}
		s.tag, s.value = keys.TagClusterName, c.ClusterID
		// A role that can restore another cluster's snapshot can read its data.
		defaults = allBut(GroupsBesideAnyVolume, AnySnapshot)
	}
	if s.features, err = parseFeatures(c.Features, defaults); err != nil {
		return Document{}, err
	}
	s.instances = Statement{Sid: AttachToAnyInstance, Resource: s.arns("instance/*")}
	if c.InstanceTag != "" {
		s.instances.Sid = AttachToOwnInstances
		if s.instances.Condition, err = parseInstanceTag(c.InstanceTag); err != nil {
			return Document{}, err
		}
	}
	if s.kmsKeys, err = parseKeys(c.KMSKeys, s.partition); err != nil {
		return Document{}, err
	}
	return s.document(slices.DeleteFunc(slices.Clone(actions), func(a Action) bool { return a.Feature != "" && !s.has(a.Feature) })), nil
}

// ForTrial returns the policy of a trial's role, which reaches only what the trial has made. c.ClusterID may be empty, or the real cluster's.
func ForTrial(actions []Action, c Controller) (Document, error) {
	c.ClusterID = keys.TrialClusterID(c.ClusterID)
	othersOwn := []Feature{AnySnapshot, InTree, GroupsBesideAnyVolume}
	features, err := parseFeatures(c.Features, allBut(othersOwn...))
	if err != nil {
		return Document{}, err
	}
	c.Features = nil
	for _, f := range features {
		if slices.Contains(othersOwn, f) {
			return Document{}, fmt.Errorf("the feature %s reaches what a trial did not make: leave it out", f)
		}
		c.Features = append(c.Features, string(f))
	}
	if c.Features == nil {
		c.Features = []string{wordNone}
	}
	return ForController(actions, c)
}
