package volume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

const (
	maxParameters     = 512
	maxParameterBytes = 4096
)

// field is one parameter: its key as the docs spell it, and what to do with its trimmed value.
type field struct {
	key string
	set setter
}

type setter func(value string) error

// clean forgives the letter case and the stray spaces that people type.
func clean(s string) string { return strings.ToLower(strings.TrimSpace(s)) }

// SuspectParameter is the reason for a parameter that looks like a mistake, and is taken as aws-ebs-csi-driver takes it.
const SuspectParameter Reason = "SuspectParameter"

// suspect is what a setter returns for such a value, once it has set it.
type suspect string

func (s suspect) Error() string { return string(s) }

func suspectf(format string, args ...any) error { return suspect(fmt.Sprintf(format, args...)) }

// warnings are kept from parsing until there is a request to send them with.
type warnings []string

func (w warnings) send(ctx context.Context) {
	for _, message := range w {
		Warn(ctx, SuspectParameter, "%s", message)
	}
}

// parseFields sets the fields that params name, in key order, and hands all other keys to other.
func parseFields(params map[string]string, fields []field, other func(key, value string) error) (w warnings, err error) {
	if len(params) > maxParameters {
		return nil, Invalid.Errorf("%d parameters are too many: the limit is %d", len(params), maxParameters)
	}
	spelled := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(params)) {
		if len(key)+len(params[key]) > maxParameterBytes {
			return nil, Invalid.Errorf("parameter %.40q is too long: the limit is %d bytes", key, maxParameterBytes)
		}
		value := strings.TrimSpace(params[key])
		i := slices.IndexFunc(fields, func(f field) bool { return clean(f.key) == clean(key) })
		if i < 0 {
			err = other(key, value)
		} else if first, ok := spelled[clean(key)]; ok && strings.TrimSpace(params[first]) != value {
			return nil, Invalid.Errorf("parameters %q and %q are the same key with different values: remove one", first, key)
		} else {
			spelled[clean(key)] = key
			err = fields[i].set(value)
		}
		switch s, ok := errors.AsType[suspect](err); {
		case ok:
			w = append(w, fmt.Sprintf("%.80s: %.80q %s", strings.TrimSpace(key), value, s))
		case err != nil && i < 0:
			return nil, err
		case err != nil:
			return nil, Invalid.Errorf("%s: %q is not valid: %w", fields[i].key, value, err)
		}
	}
	return w, nil
}

func boolean(into *bool) setter {
	return func(value string) error {
		if *into = clean(value) == "true"; !*into && value != "" && clean(value) != "false" {
			return suspect(`is read as false: write "true" or "false"`)
		}
		return nil
	}
}

// optionalBoolean leaves into nil if the key is absent.
func optionalBoolean(into **bool) setter {
	return func(value string) error {
		*into = new(bool)
		return boolean(*into)(value)
	}
}

// figure is a number in a StorageClass, where aws-ebs-csi-driver ignores a negative one.
func figure(into *int32) setter {
	return func(value string) error {
		if n, err := strconv.ParseInt(value, 10, 32); err == nil && n < 0 {
			return suspect("is ignored, because it is negative")
		}
		return number(into)(value)
	}
}

func number(into *int32) setter {
	return func(value string) error {
		n, err := strconv.ParseInt(value, 10, 32)
		if err != nil || n < 0 {
			return Invalid.Errorf("use a whole number, with no unit or separator")
		}
		*into = int32(n)
		return nil
	}
}

func text(into *string) setter {
	return func(value string) error {
		*into = value
		return nil
	}
}

func ignored(string) error { return nil }

// unknownKey is the error for a key that is none of the known ones.
func unknownKey(key string, fields []field, more ...string) error {
	for _, f := range fields {
		more = append(more, f.key)
	}
	return Invalid.Errorf("parameter %.80q is not known: did you mean %q?", key, nearest(key, more))
}

func nearest(word string, known []string) string {
	word = clean(word[:min(len(word), 80)])
	return slices.MinFunc(known, func(a, b string) int {
		return levenshtein.ComputeDistance(word, clean(a)) - levenshtein.ComputeDistance(word, clean(b))
	})
}

// hasPrefix is strings.HasPrefix for a key as someone typed it.
func hasPrefix(key, prefix string) bool { return strings.HasPrefix(clean(key), clean(prefix)) }
