package volume

import (
	"context"
	"slices"
)

const keyTrim = "trimOnAttach"

// Reasons for a trimOnAttach that a volume's disk does not have.
const (
	TrimAtNextAttach Reason = "TrimAtNextAttach"
	TrimNotSet       Reason = "TrimNotSet"
)

func trim(into *Trim) setter {
	return func(value string) error {
		switch clean(value) {
		case "":
		case string(TrimEnabled), "true":
			*into = TrimEnabled
		case string(TrimDisabled), "false":
			*into = TrimDisabled
		default:
			return Invalid.Errorf("use enabled or disabled")
		}
		return nil
	}
}

// TrimOnAttach returns the setting that the change asks for, or "".
func (c Change) TrimOnAttach() Trim { return c.trim }

// TrimChange returns the change that gives a volume the spec's TrimOnAttach. A clone needs it, since CopyVolumes takes none.
func (s Spec) TrimChange() Change { return Change{performance: performance{trim: s.TrimOnAttach}} }

// WarnOfNextAttach says when a change of trimOnAttach takes effect, unless v's attachments all have it already.
func (c Change) WarnOfNextAttach(ctx context.Context, v Volume) {
	lacksIt := func(a Attachment) bool { return a.Trim != c.trim }
	switch {
	case c.trim == "":
	case len(v.Attachments) == 0:
		Warn(ctx, TrimAtNextAttach, "trimOnAttach is %s, which takes effect at the next attach", c.trim)
	case slices.ContainsFunc(v.Attachments, lacksIt):
		Warn(ctx, TrimAtNextAttach, "trimOnAttach is %s, which takes effect at the next attach: "+
			"move the pod to another node, or stop it until the volume is detached", c.trim)
	}
}
