// Package iam builds the IAM policies of the controller and of `kubectl cleat verify`.
// The table in pkg/cloud says which statements allow an action, and this package says what each statement reaches.
package iam

import (
	"encoding/json"
	"slices"
)

// Action is an action of EC2, with what a policy needs to know of it.
type Action struct {
	// Name has no "ec2:" before it.
	Name string
	// Feature is the only one that uses the action, or empty if every cluster does.
	Feature Feature
	// Statements are those that list the action.
	Statements []Sid
}

// Sid names a statement.
type Sid string

// The statements that allow EC2's actions. A policy leaves out those that its features do not need.
const (
	Read                  Sid = "Read"
	CreateTaggedVolumes   Sid = "CreateTaggedVolumes"
	CreateTaggedSnapshots Sid = "CreateTaggedSnapshots"
	TagAtCreation         Sid = "TagAtCreation"
	RestoreAnySnapshot    Sid = "RestoreAnySnapshot"
	RestoreOwnSnapshots   Sid = "RestoreOwnSnapshots"
	AttachToAnyInstance   Sid = "AttachToAnyInstance"
	AttachToOwnInstances  Sid = "AttachToOwnInstances"
	ManageOwnVolumes      Sid = "ManageOwnVolumes"
	ManageInTreeVolumes   Sid = "ManageInTreeVolumes"
	ExcludeAnyVolume      Sid = "ExcludeAnyVolume"
	RetagOwnVolumes       Sid = "RetagOwnVolumes"
	ManageOwnSnapshots    Sid = "ManageOwnSnapshots"
)

// Document is an IAM policy.
type Document struct {
	Version   string
	Statement []Statement
}

// Statement allows some actions on some resources.
type Statement struct {
	Sid       Sid
	Effect    string
	Action    []string
	Resource  Values
	Condition Conditions `json:",omitempty"`
}

// Conditions hold the wanted values by operator and context key. All must be met.
type Conditions map[string]map[string]Values

func (c Conditions) and(operator, key string, values ...string) Conditions {
	if c == nil {
		c = Conditions{}
	}
	if c[operator] == nil {
		c[operator] = map[string]Values{}
	}
	c[operator][key] = values
	return c
}

func when(operator, key string, values ...string) Conditions {
	return Conditions{}.and(operator, key, values...)
}

// Values is an element of a policy that holds one string or several.
type Values []string

// MarshalJSON writes a single value without brackets, as AWS's own policies do.
func (v Values) MarshalJSON() ([]byte, error) {
	if len(v) == 1 {
		return json.Marshal(v[0])
	}
	return json.Marshal([]string(v))
}

// newDocument adds the actions to the statements that list them, and drops the statements that stay empty.
func newDocument(statements []Statement, actions []Action) Document {
	document := Document{Version: "2012-10-17"}
	for _, s := range statements {
		for _, a := range actions {
			if slices.Contains(a.Statements, s.Sid) {
				s.Action = append(s.Action, "ec2:"+a.Name)
			}
		}
		if len(s.Action) > 0 {
			slices.Sort(s.Action)
			s.Effect = "Allow"
			document.Statement = append(document.Statement, s)
		}
	}
	return document
}
