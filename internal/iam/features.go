package iam

import (
	"fmt"
	"slices"
	"strings"
)

// Feature is a part of Cleat that needs permissions of its own.
type Feature string

// The features.
const (
	Snapshots      Feature = "snapshots"
	AnySnapshot    Feature = "any-snapshot"
	SnapshotLocks  Feature = "snapshot-locks"
	FastRestore    Feature = "fast-restore"
	Clones         Feature = "clones"
	Tags           Feature = "tags"
	Initialization Feature = "initialization"
	InTree         Feature = "in-tree"
	MultiAZ        Feature = "multi-az"
	GroupSnapshots Feature = "group-snapshots"
	// GroupsBesideAnyVolume is for an EC2 that also checks the volumes which a group snapshot excludes.
	// It lets the role take snapshots of any volume, so it is never a default.
	GroupsBesideAnyVolume Feature = "groups-beside-any-volume"
	// Health needs the same read as Initialization.
	Health Feature = "health"
)

// Features lists every feature.
var Features = []Feature{Snapshots, AnySnapshot, SnapshotLocks, FastRestore, Clones, Tags, Initialization, InTree, MultiAZ, GroupSnapshots, GroupsBesideAnyVolume, Health}

var buildsOn = map[Feature]Feature{
	AnySnapshot: Snapshots, SnapshotLocks: Snapshots, FastRestore: Snapshots, GroupSnapshots: Snapshots,
	GroupsBesideAnyVolume: GroupSnapshots, Health: Initialization,
}

// allBut returns the features other than those.
func allBut(unwanted ...Feature) []Feature {
	return slices.DeleteFunc(slices.Clone(Features), func(f Feature) bool { return slices.Contains(unwanted, f) })
}

// The words that stand for several features, or for none.
const (
	wordDefault = "default"
	wordNone    = "none"
)

// FeatureWords lists the words that a list of features may hold.
func FeatureWords() []string {
	words := []string{wordDefault, wordNone}
	for _, f := range Features {
		words = append(words, string(f))
	}
	return words
}

// parseFeatures reads a list of features, and adds those that they build on. No list means the defaults.
func parseFeatures(words []string, defaults []Feature) ([]Feature, error) {
	if words == nil {
		return defaults, nil
	}
	words = strings.Fields(strings.Join(words, " "))
	if len(words) == 0 {
		return nil, fmt.Errorf("the list of features is empty: write %q if you use none", wordNone)
	}
	var features []Feature
	for _, typed := range words {
		switch word := cleanWord(typed); {
		case word == wordDefault:
			features = append(features, defaults...)
		case word == wordNone && len(words) > 1:
			return nil, fmt.Errorf("the list of features has %q beside other words: leave one or the other out", wordNone)
		case word == wordNone:
		case slices.Contains(Features, Feature(word)):
			features = append(features, Feature(word))
		default:
			return nil, fmt.Errorf("%.40q is not a feature: use %s", typed, strings.Join(FeatureWords(), ", "))
		}
	}
	for i := 0; i < len(features); i++ {
		if base, ok := buildsOn[features[i]]; ok {
			features = append(features, base)
		}
	}
	return features, nil
}
