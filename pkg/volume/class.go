package volume

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"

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
	keepIOPSRatio      *bool
	encrypted          string
	kmsKey             string
	initializationRate int32
	multiAZ            bool
	tags               tagTemplates
	warnings           warnings
}

// Claim returns the claim that the sidecar named, if it named one.
func (c Class) Claim() Claim { return c.owner.claim() }

func (c *Class) fields() []field {
	return append(append(c.Attributes.fields(), c.owner.fields()...),
		field{"type", volumeType(&c.Type)},
		field{"iops", figure(&c.iops)},
		field{"iopsPerGB", figure(&c.iopsPerGiB)},
		field{"allowAutoIOPSPerGBIncrease", boolean(&c.raiseIOPS)},
		field{"allowAutoIOPSIncreaseOnModify", optionalBoolean(&c.keepIOPSRatio)},
		field{"throughput", figure(&c.throughput)},
		field{"volumeInitializationRate", figure(&c.initializationRate)},
		field{"configurationType", configurationType(&c.multiAZ)},
		field{keyTrim, trim(&c.trim)},
		field{"encrypted", text(&c.encrypted)},
		field{"kmsKeyId", kmsKey(&c.kmsKey)},
		field{keys.ParameterFilesystem, ignored},
		field{"fstype", ignored},
		field{"blockExpress", ignored},
	)
}

// ParseClass reads the parameters of a StorageClass and of a VolumeAttributesClass, which wins.
func ParseClass(parameters, mutable map[string]string) (Class, error) {
	c := Class{tags: tagTemplates{}}
	fields := c.fields()
	w, err := parseFields(parameters, fields, func(key, value string) error {
		if hasPrefix(key, keyTagSpecification) {
			return c.tags.add(key, value)
		}
		return unknownKey(key, fields, keyTagSpecification+"_1")
	})
	if err := cmp.Or(err, c.check(), c.readEncrypted()); err != nil {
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
	c.warnings = slices.Concat(w, c.warnings, m.warnings)
	maps.Copy(c.tags, m.tags)
	return c, nil
}

// readEncrypted leaves encrypted as "true", "false" or "". aws-ebs-csi-driver takes any other word for false,
// which is refused here if it would leave unencrypted what someone meant to encrypt.
func (c *Class) readEncrypted() error {
	typed := c.encrypted
	switch c.encrypted = clean(typed); {
	case c.encrypted == "", c.encrypted == "true":
	case c.kmsKey != "":
		c.encrypted = "true"
		c.warnings = append(c.warnings, fmt.Sprintf("encrypted: %.80q is ignored: kmsKeyId asks for encryption", typed))
	case slices.Contains([]string{"no", "n", "off", "0", "disabled"}, c.encrypted):
		c.encrypted = "false"
		c.warnings = append(c.warnings, fmt.Sprintf(`encrypted: %q is read as false: write "true" or "false"`, typed))
	case c.encrypted != "false":
		return Invalid.Errorf(`encrypted: %.80q is not valid: use "true" or "false"`, typed)
	}
	return nil
}

var kmsKeyForms = regexp.MustCompile(`^(arn:[a-z-]+:kms:[a-z0-9-]+:\d{12}:(key|alias)/\S+|alias/\S+|(key/)?(mrk-)?[0-9a-fA-F-]{32,36})?$`)

// kmsKey warns of what EC2 accepts, only to remove the volume a moment later.
func kmsKey(into *string) setter {
	return func(value string) error {
		if *into = value; !kmsKeyForms.MatchString(value) {
			return suspect("does not look like a KMS key: write its id, its ARN or alias/NAME")
		}
		return nil
	}
}

// settings works out the figures to send to EC2.
func (c Class) settings(ctx context.Context, sizeGiB int32, p Placement) (Settings, error) {
	s := Settings{Type: c.Type, SizeGiB: sizeGiB}
	l, known := limitsOf(s.Type, p)
	wanted := c.wantedIOPS(sizeGiB)
	if !known {
		s.IOPS, s.Throughput = int32(min(wanted, math.MaxInt32)), c.throughput
		return s, nil
	}
	err := l.checkSize(s)
	if err != nil {
		return s, err
	}
	switch {
	case wanted == 0 && l.needsIOPS():
		return s, Invalid.Errorf("type %s needs iops or iopsPerGB", s.Type)
	case wanted == 0:
	case l.maxIOPS == 0:
		Warn(ctx, ValueCapped, "iops and iopsPerGB are ignored: a %s volume has no such setting", s.Type)
	case wanted < int64(l.minIOPS) && l.needsIOPS() && !c.raiseIOPS:
		return s, Invalid.Errorf(`a %s volume needs at least %d IOPS, not %d: raise iops or iopsPerGB, or set allowAutoIOPSPerGBIncrease: "true"`, s.Type, l.minIOPS, wanted)
	default:
		s.IOPS = l.fitIOPS(ctx, s, wanted, c.iops != 0)
	}
	switch {
	case c.throughput == 0:
	case l.maxThroughput == 0:
		Warn(ctx, ValueCapped, "throughput is ignored: a %s volume has no such setting", s.Type)
	default:
		s.Throughput = l.fitThroughput(ctx, s, c.throughput, wanted)
		return s, l.checkThroughput(s)
	}
	return s, nil
}
