package iam

import (
	"slices"

	"github.com/cleat/cleat/internal/keys"
)

// The context keys about tags. The first two are followed by a tag's key.
const (
	requestTag  = "aws:RequestTag/"
	resourceTag = "aws:ResourceTag/"
	tagKeys     = "aws:TagKeys"
)

// scope is what a policy reaches.
type scope struct {
	partition string
	// tag and value mark the role's own volumes and snapshots. An empty value stands for any.
	tag, value string
	features   []Feature
	// instances is the statement about the instances that volumes can be attached to.
	instances Statement
	kmsKeys   Values
}

func (s scope) has(f Feature) bool { return slices.Contains(s.features, f) }

func (s scope) arns(resources ...string) (arns Values) {
	for _, resource := range resources {
		arns = append(arns, "arn:"+s.partition+":ec2:*:*:"+resource)
	}
	return arns
}

// tagged is the condition that the request, or the resource, has the scope's tag.
func (s scope) tagged(prefix string) Conditions {
	if s.value == "" {
		return when("Null", prefix+s.tag, "false")
	}
	return when("StringEquals", prefix+s.tag, s.value)
}

func (s scope) document(actions []Action) Document {
	volumes, snapshots := s.arns("volume/*"), s.arns("snapshot/*")
	statements := []Statement{
		// EC2 cannot limit a read to some resources.
		{Sid: Read, Resource: Values{"*"}},
		{Sid: CreateTaggedVolumes, Resource: volumes, Condition: s.tagged(requestTag)},
		{Sid: CreateTaggedSnapshots, Resource: snapshots, Condition: s.tagged(requestTag)},
		{Sid: TagAtCreation, Resource: slices.Concat(volumes, snapshots), Condition: when("StringEquals", "ec2:CreateAction", creators(actions)...)},
	}
	switch {
	case s.has(AnySnapshot):
		statements = append(statements, Statement{Sid: RestoreAnySnapshot, Resource: snapshots})
	case s.has(Snapshots):
		statements = append(statements, Statement{Sid: RestoreOwnSnapshots, Resource: snapshots, Condition: s.tagged(resourceTag)})
	}
	statements = append(statements, s.instances, Statement{Sid: ManageOwnVolumes, Resource: volumes, Condition: s.tagged(resourceTag)})
	if s.has(InTree) {
		statements = append(statements, Statement{Sid: ManageInTreeVolumes, Resource: volumes, Condition: s.inTree()})
	}
	if s.has(GroupsBesideAnyVolume) {
		statements = append(statements, Statement{Sid: ExcludeAnyVolume, Resource: volumes})
	}
	if s.has(Tags) {
		statements = append(statements, Statement{Sid: RetagOwnVolumes, Resource: volumes, Condition: s.retagging()})
	}
	statements = append(statements, Statement{Sid: ManageOwnSnapshots, Resource: snapshots, Condition: s.tagged(resourceTag)})
	return newDocument(append(statements, s.kmsStatements()...), actions)
}

// creators names the actions that create something with tags.
func creators(actions []Action) (names []string) {
	for _, a := range actions {
		if slices.Contains(a.Statements, CreateTaggedVolumes) || slices.Contains(a.Statements, CreateTaggedSnapshots) {
			names = append(names, a.Name)
		}
	}
	return names
}

// inTree matches the volumes of the in-tree plugin, and those that a CSI driver made without the tag cluster-name.
func (s scope) inTree() Conditions {
	c := when("StringLike", resourceTag+keys.TagClaimName, "*")
	if s.tag == keys.TagClusterName {
		// IAM reads a tag's key in any case, so the first test alone would take the cluster "Prod" for "prod".
		c = c.and("StringEquals", resourceTag+keys.TagClusterPrefix+s.value, "owned").and("StringEqualsIfExists", resourceTag+s.tag, s.value)
	}
	return c
}

// retagging allows changes to an own volume's tags, but not to those by which policies give access.
func (s scope) retagging() Conditions {
	// ForAllValues is true of a DeleteTags that names no key, and that call removes every tag.
	c := s.tagged(resourceTag).and("Null", tagKeys, "false")
	protected := []string{keys.TagManaged, keys.TagClusterName, keys.TagVolumeName, keys.TagClaimName}
	if s.tag == keys.TagManaged {
		return c.and("ForAllValues:StringNotEquals", tagKeys, protected...)
	}
	if !slices.Contains(protected, s.tag) {
		protected = append(protected, s.tag)
	}
	return c.and("ForAllValues:StringNotEqualsIgnoreCase", tagKeys, protected...).and("ForAllValues:StringNotLike", tagKeys, keys.TagClusterPrefix+"*")
}

// kmsStatements let EC2 use the keys on the role's behalf. The role itself can decrypt nothing.
func (s scope) kmsStatements() []Statement {
	if len(s.kmsKeys) == 0 {
		return nil
	}
	return []Statement{
		{
			Sid: "UseKeysThroughEC2", Resource: s.kmsKeys, Condition: when("StringLike", "kms:ViaService", "ec2.*"),
			Action: []string{"kms:Decrypt", "kms:DescribeKey", "kms:GenerateDataKeyWithoutPlaintext", "kms:ReEncryptFrom", "kms:ReEncryptTo"},
		},
		{Sid: "GrantKeysToEC2", Resource: s.kmsKeys, Condition: when("Bool", "kms:GrantIsForAWSResource", "true"), Action: []string{"kms:CreateGrant"}},
	}
}
