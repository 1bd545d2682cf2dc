package volume

import (
	"cmp"
	"context"
	"errors"
	"strconv"
)

const keyTagDeletion = "tagDeletion"

// Mutation is what a VolumeAttributesClass asks for.
type Mutation struct {
	owner owner
	performance
	aliasType     Type
	keepIOPSRatio *bool
	tags          tagTemplates
	deleteTags    []string
	warnings      warnings
}

// Claim returns the claim that the sidecar named, if it named one.
func (m Mutation) Claim() Claim { return m.owner.claim() }

func (m *Mutation) fields() []field {
	return append(m.owner.fields(),
		field{"type", volumeType(&m.Type)},
		field{"volumeType", volumeType(&m.aliasType)},
		field{"iops", number(&m.iops)},
		// aws-ebs-csi-driver accepts this key only in lower case.
		field{"iopspergb", number(&m.iopsPerGiB)},
		field{"allowautoiopsincreaseonmodify", optionalBoolean(&m.keepIOPSRatio)},
		field{"throughput", number(&m.throughput)},
		field{keyTrim, trim(&m.trim)},
	)
}

// ParseMutation reads the parameters of a VolumeAttributesClass.
func ParseMutation(parameters map[string]string) (Mutation, error) {
	m := Mutation{tags: tagTemplates{}}
	fields := m.fields()
	w, err := parseFields(parameters, fields, func(key, value string) error {
		switch {
		case hasPrefix(key, keyTagSpecification):
			return m.tags.add(key, value)
		case hasPrefix(key, keyTagDeletion):
			m.deleteTags = append(m.deleteTags, value)
			if err := CheckTag(value, ""); !errors.Is(err, errReservedInAnotherCase) {
				return err
			}
			return nil
		}
		return unknownKey(key, fields, keyTagSpecification+"_1", keyTagDeletion+"_1")
	})
	m.Type, m.warnings = cmp.Or(m.Type, m.aliasType), w
	return m, cmp.Or(err, m.check())
}

// Warn sends a notice for each parameter that looks like a mistake.
func (m Mutation) Warn(ctx context.Context) { m.warnings.send(ctx) }

// Change returns the part of the mutation that takes an EBS modification.
func (m Mutation) Change() Change {
	c := Change{performance: m.performance}
	if m.keepIOPSRatio != nil {
		c.keepRatio, c.dropRatio = *m.keepIOPSRatio, !*m.keepIOPSRatio
	}
	return c
}

// Retagging is a change to a volume's tags.
type Retagging struct {
	Set    map[string]string
	Remove []string
}

// Retagging returns the part of the mutation that changes tags.
func (m Mutation) Retagging(ctx context.Context, tagging Tagging) (Retagging, error) {
	set, err := m.tags.render(ctx, m.owner, tagging.WarnOnInvalid)
	if err != nil {
		return Retagging{}, err
	}
	for _, key := range m.deleteTags {
		if _, ok := set[key]; ok {
			return Retagging{}, Invalid.Errorf("tag %q is both set and deleted: remove one of the two parameters", key)
		}
	}
	if m.iopsPerGiB != 0 {
		set[tagIOPSPerGiB] = strconv.Itoa(int(m.iopsPerGiB))
	}
	if m.keepIOPSRatio != nil {
		set[tagKeepIOPSRatio] = strconv.FormatBool(*m.keepIOPSRatio)
	}
	return Retagging{Set: set, Remove: m.deleteTags}, nil
}
