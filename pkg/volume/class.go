package volume

import (
	"cmp"
	"context"
	"maps"

	"github.com/cleat/cleat/internal/keys"
)

// performance is what both a StorageClass and a VolumeAttributesClass can set.
type performance struct {
	Type       Type
	iops       int32
	iopsPerGiB int32
	throughput int32
	trim       Trim
}

func (p performance) check() error {
	if p.iops != 0 && p.iopsPerGiB != 0 {
		return Invalid.Errorf("iops and iopsPerGB contradict each other: remove one")
	}
	return nil
}

// overlay returns p with all that top sets.
func (p performance) overlay(top performance) performance {
	p.Type, p.throughput = cmp.Or(top.Type, p.Type), cmp.Or(top.throughput, p.throughput)
	p.trim = cmp.Or(top.trim, p.trim)
	if top.iops != 0 || top.iopsPerGiB != 0 {
		p.iops, p.iopsPerGiB = top.iops, top.iopsPerGiB
	}
	return p
}

func (p performance) wantedIOPS(sizeGiB int32) int64 {
	return cmp.Or(int64(p.iops), int64(p.iopsPerGiB)*int64(sizeGiB))
}

// owner names the Kubernetes objects that a volume is for. Tag templates see its fields.
type owner struct{ PVCName, PVCNamespace, PVName string }

func (o *owner) fields() []field {
	return []field{{keys.ParameterClaimName, text(&o.PVCName)}, {keys.ParameterClaimNamespace, text(&o.PVCNamespace)}, {keys.ParameterPVName, text(&o.PVName)}}
}

func (o owner) claim() Claim { return Claim{Namespace: o.PVCNamespace, Name: o.PVCName} }

// Class is what a StorageClass, and a VolumeAttributesClass on top of it, ask of a new volume.
type Class struct {
	Attributes Attributes

	owner owner
	performance
	raiseIOPS          bool
	keepIOPSRatio      bool
	encrypted          *bool
	kmsKey             string
	initializationRate int32
	multiAZ            bool
	tags               tagTemplates
}

// Claim returns the claim that the sidecar named, if it named one.
func (c Class) Claim() Claim { return c.owner.claim() }

func (c *Class) fields() []field {
	encrypted := func(value string) error {
		if value == "" {
			return nil
		}
		c.encrypted = new(bool)
		return boolean(c.encrypted)(value)
	}
	return append(append(c.Attributes.fields(), c.owner.fields()...),
		field{"type", volumeType(&c.Type)},
		field{"iops", number(&c.iops)},
		field{"iopsPerGB", number(&c.iopsPerGiB)},
		field{"allowAutoIOPSPerGBIncrease", boolean(&c.raiseIOPS)},
		field{"allowAutoIOPSIncreaseOnModify", boolean(&c.keepIOPSRatio)},
		field{"throughput", number(&c.throughput)},
		field{"volumeInitializationRate", number(&c.initializationRate)},
		field{"configurationType", configurationType(&c.multiAZ)},
		field{keyTrim, trim(&c.trim)},
		field{"encrypted", encrypted},
		field{"kmsKeyId", text(&c.kmsKey)},
		field{keys.ParameterFilesystem, ignored},
		field{"fstype", ignored},
		field{"blockExpress", ignored},
	)
}

// ParseClass reads the parameters of a StorageClass and of a VolumeAttributesClass, which wins.
func ParseClass(parameters, mutable map[string]string) (Class, error) {
	c := Class{tags: tagTemplates{}}
	fields := c.fields()
	err := parseFields(parameters, fields, func(key, value string) error {
		if hasPrefix(key, keyTagSpecification) {
			return c.tags.add(key, value)
		}
		return unknownKey(key, fields, keyTagSpecification+"_1")
	})
	if err := cmp.Or(err, c.check()); err != nil {
		return Class{}, err
	}

	m, err := ParseMutation(mutable)
	if err != nil {
		return Class{}, err
	}
	if m.iopsPerGiB != 0 || m.keepIOPSRatio != nil || len(m.deleteTags) > 0 {
		return Class{}, Invalid.Errorf("iopsPerGB, allowAutoIOPSIncreaseOnModify and tagDeletion in a VolumeAttributesClass only change an existing volume: " +
			"name that class once the claim is bound")
	}
	c.performance = c.overlay(m.performance)
	c.Type = cmp.Or(c.Type, gp3)
	maps.Copy(c.tags, m.tags)
	return c, nil
}

// settings works out the figures to send to EC2.
func (c Class) settings(ctx context.Context, sizeGiB int32, p Placement) (Settings, error) {
	s := Settings{Type: c.Type, SizeGiB: sizeGiB}
	l, _ := limitsOf(s.Type, p)
	err := l.checkSize(s)
	if err != nil {
		return s, err
	}
	switch wanted := c.wantedIOPS(sizeGiB); {
	case wanted == 0 && l.needsIOPS():
		return s, Invalid.Errorf("type %s needs iops or iopsPerGB", s.Type)
	case wanted == 0:
	case l.maxIOPS == 0:
		Warn(ctx, ValueCapped, "iops and iopsPerGB are ignored: a %s volume has no such setting", s.Type)
	default:
		if s.IOPS, err = l.fitIOPS(ctx, s, wanted, c.raiseIOPS); err != nil {
			return s, err
		}
	}
	switch {
	case c.throughput == 0:
	case l.maxThroughput == 0:
		Warn(ctx, ValueCapped, "throughput is ignored: a %s volume has no such setting", s.Type)
	default:
		s.Throughput = c.throughput
		return s, l.checkThroughput(s)
	}
	return s, nil
}
