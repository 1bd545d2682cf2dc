package volume

import (
	"context"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/cleat/cleat/internal/keys"
)

const (
	tagIOPSPerGiB    = DriverName + "/IOPSPerGb"
	tagKeepIOPSRatio = DriverName + "/AllowAutoIOPSIncreaseOnModify"

	keyTagSpecification = "tagSpecification"

	// MaxTags is how many tags EC2 keeps on one resource.
	MaxTags     = 50
	maxTagKey   = 128
	maxTagValue = 256
)

// CheckTag says why a user may not set this tag, or nil. IAM reads tag keys in any case, so this does too.
func CheckTag(key, value string) error {
	switch {
	case key == "":
		return Invalid.Because(InvalidTag, "a tag needs a key")
	case utf8.RuneCountInString(key) > maxTagKey:
		return Invalid.Because(InvalidTag, "tag key %.40q... is too long: the limit is %d characters", key, maxTagKey)
	case utf8.RuneCountInString(value) > maxTagValue:
		return Invalid.Because(InvalidTag, "the value of tag %q is too long: the limit is %d characters", key, maxTagValue)
	case !printable(key) || !printable(value):
		return Invalid.Because(InvalidTag, "tag %q holds a control character or broken text: remove it", key)
	case key == keys.TagVolumeName || key == keys.TagSnapshotName,
		strings.HasPrefix(key, "kubernetes.io") || strings.HasPrefix(key, DriverName+"/") || hasPrefix(key, "aws:"):
		return Invalid.Because(InvalidTag, "tag key %q is reserved: use another", key)
	case clean(key) == clean(keys.TagVolumeName) || clean(key) == clean(keys.TagSnapshotName),
		hasPrefix(key, "kubernetes.io") || hasPrefix(key, DriverName+"/"):
		return Invalid.Because(InvalidTag, "tag key %q is %w: use another", key, errReservedInAnotherCase)
	}
	return nil
}

// aws-ebs-csi-driver sets such a tag, so a class that has one must work. It could pass for the driver's own in an IAM policy, so it is left out.
var errReservedInAnotherCase = errors.New("reserved in any letter case")

// CheckName says why a name cannot go into the tag by which it is found again, or nil.
func CheckName(name string) error {
	if utf8.RuneCountInString(name) > maxTagValue || !printable(name) {
		return Invalid.Errorf("name must be at most %d characters, and hold no control character", maxTagValue)
	}
	return nil
}

func printable(s string) bool {
	return utf8.ValidString(s) && !strings.ContainsFunc(s, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) })
}

// Tagging is how this cluster tags what it makes.
type Tagging struct {
	ClusterID string
	// Extra goes on everything. On volumes its values are templates, and it wins over a class's tags.
	Extra map[string]string
	// WarnOnInvalid leaves out a tag that cannot be set, where otherwise the request fails.
	WarnOnInvalid bool
}

// AddExtra adds extra tags from a list such as "team=db,env=prod". Of two values for one key, the later wins.
func (t *Tagging) AddExtra(list string) error {
	if t.Extra == nil {
		t.Extra = map[string]string{}
	}
	for pair := range strings.SplitSeq(list, ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		key, value, err := cutTag("the list", pair)
		if err != nil {
			return err
		}
		t.Extra[key] = value
	}
	return nil
}

// Check refuses a cluster id or extra tags with which no volume could be made.
func (t Tagging) Check() error {
	if most := maxTagKey - len(keys.TagClusterPrefix); utf8.RuneCountInString(t.ClusterID) > most || !printable(t.ClusterID) {
		return Invalid.Because(InvalidTag, "the cluster id goes into a tag's key, so it must be at most %d characters, and hold no control character", most)
	}
	_, err := forAnyClaim(func(ctx context.Context, o owner) error {
		_, err := t.forVolume(ctx, o.PVName, Class{owner: o})
		return err
	})
	return err
}

// ExtraFor returns the extra tags of the volume behind a claim and its PersistentVolume.
// A tag that cannot be set is left out, with a warning.
func (t Tagging) ExtraFor(ctx context.Context, claim Claim, pv string) map[string]string {
	tags, _ := tagTemplates(t.Extra).render(ctx, owner{PVCName: claim.Name, PVCNamespace: claim.Namespace, PVName: pv}, true) // lenient, so it never fails
	return tags
}

func (t Tagging) common(nameTag, name string) map[string]string {
	tags := map[string]string{nameTag: name, keys.TagManaged: "true"}
	if t.ClusterID != "" {
		tags[keys.TagClusterPrefix+t.ClusterID] = "owned"
		tags[keys.TagClusterName] = t.ClusterID
		display := []rune(t.ClusterID + "-dynamic-" + name)
		tags["Name"] = string(display[:min(len(display), maxTagValue)])
	}
	return tags
}

func (t Tagging) forVolume(ctx context.Context, name string, c Class) (map[string]string, error) {
	tags := t.common(keys.TagVolumeName, name)
	for key, value := range map[string]string{
		keys.TagLegacyCluster:  t.ClusterID,
		keys.TagClaimName:      c.owner.PVCName,
		keys.TagClaimNamespace: c.owner.PVCNamespace,
		keys.TagPVName:         c.owner.PVName,
	} {
		if value != "" {
			tags[key] = value
		}
	}
	if c.iopsPerGiB != 0 {
		tags[tagIOPSPerGiB] = strconv.Itoa(int(c.iopsPerGiB))
	}
	if c.keepIOPSRatio != nil {
		tags[tagKeepIOPSRatio] = strconv.FormatBool(*c.keepIOPSRatio)
	}
	templates := tagTemplates{}
	maps.Copy(templates, c.tags)
	maps.Copy(templates, t.Extra)
	users, err := templates.render(ctx, c.owner, t.WarnOnInvalid)
	if err != nil {
		return nil, err
	}
	maps.Copy(tags, users)
	return tags, checkCount(tags)
}

func checkCount(tags map[string]string) error {
	if len(tags) > MaxTags {
		return Invalid.Because(InvalidTag, "that makes %d tags with the driver's own, and EC2 allows %d: remove some", len(tags), MaxTags)
	}
	return nil
}

// tagTemplates maps tag keys to the templates of their values.
type tagTemplates map[string]string

func cutTag(parameter, specification string) (key, value string, err error) {
	key, value, ok := strings.Cut(specification, "=")
	if !ok {
		return "", "", Invalid.Because(InvalidTag, "%s: %q is not valid: write key=value", parameter, specification)
	}
	return strings.TrimSpace(key), strings.TrimSpace(value), nil
}

// cliTag is a tag as the AWS CLI takes it, which some guides put into classes.
var cliTag = regexp.MustCompile(`(?i)^key\s*=\s*(.*?)\s*,\s*value\s*=\s*(.*)$`)

// add takes one tagSpecification. Of two values for one key aws-ebs-csi-driver picks either, and this the later.
func (t tagTemplates) add(parameter, specification string) error {
	key, value, err := cutTag(parameter, specification)
	if err != nil {
		return err
	}
	earlier, twice := t[key]
	t[key] = value
	if meant := cliTag.FindStringSubmatch(specification); meant != nil {
		return suspectf("sets a tag whose key is %q: write %q", key, meant[1]+"="+meant[2])
	}
	if twice && earlier != value {
		return suspectf("sets tag %q a second time, and replaces the value %.80q: remove one of the two", key, earlier)
	}
	return nil
}

// templateData is what a template can name.
type templateData interface{ isTemplateData() }

func (owner) isTemplateData()         {}
func (snapshotOwner) isTemplateData() {}

func (t tagTemplates) render(ctx context.Context, data templateData, lenient bool) (map[string]string, error) {
	return t.each(ctx, lenient, func(text string) (string, error) { return execute(text, data) })
}

func (t tagTemplates) each(ctx context.Context, lenient bool, valueOf func(string) (string, error)) (map[string]string, error) {
	tags := make(map[string]string, len(t))
	for _, key := range slices.Sorted(maps.Keys(t)) {
		value, err := valueOf(t[key])
		if _, unfit := errors.AsType[unfitName](err); err != nil && (!unfit || ctx.Value(sampleNamesKey{}) == nil) {
			err = Invalid.Because(InvalidTag, "tag %q: %w", key, err)
		} else {
			err = CheckTag(key, value)
		}
		switch {
		case err == nil:
			tags[key] = value
		case lenient, errors.Is(err, errReservedInAnotherCase):
			Warn(ctx, InvalidTag, "a tag is left out: %s", NoticeOf(err).Message)
		default:
			return nil, err
		}
	}
	return tags, nil
}
