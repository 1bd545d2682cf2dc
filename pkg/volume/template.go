package volume

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"text/template"
	"text/template/parse"
)

// maxTemplateBytes bounds a template and each string that it makes. With no loops, that bounds its time too.
const maxTemplateBytes = 2048

var (
	errTemplateOutput = fmt.Errorf("the template makes too much text: the limit is %d bytes", maxTemplateBytes)
	// A width of thousands, or one taken from an argument, would allocate before the limit is checked.
	hugeWidth = regexp.MustCompile(`%[^a-zA-Z%]*(\d{4}|\*)`)
)

// unfitName is the error of a template that may work for another claim or snapshot.
type unfitName struct{ error }

var templateFuncs = template.FuncMap{
	"field": func(separator string, i int, s string) (string, error) {
		fields := strings.Split(s, separator)
		if i < 0 || i >= len(fields) {
			return "", unfitName{fmt.Errorf("%q has no field %d", s, i)}
		}
		return fields[i], nil
	},
	// As in aws-ebs-csi-driver, one of the two ends may be open: a negative start, or an end that is negative or too far.
	"substring": func(from, to int, s string) (string, error) {
		start, end := from, to
		if from < 0 {
			start = 0
		} else if to < 0 || to > len(s) {
			end = len(s)
		}
		if start > end || end > len(s) {
			return "", unfitName{fmt.Errorf("%q has no bytes %d to %d", s, from, to)}
		}
		return s[start:end], nil
	},
	"contains":  func(part, s string) bool { return strings.Contains(s, part) },
	"index":     func(part, s string) int { return strings.Index(s, part) },
	"lastIndex": func(part, s string) int { return strings.LastIndex(s, part) },
	"toUpper":   strings.ToUpper,
	"toLower":   strings.ToLower,

	"print":   func(args ...any) (string, error) { return bounded(fmt.Sprint(args...)) },
	"println": func(args ...any) (string, error) { return bounded(fmt.Sprintln(args...)) },
	"printf": func(format string, args ...any) (string, error) {
		if hugeWidth.MatchString(format) {
			return "", errTemplateOutput
		}
		return bounded(fmt.Sprintf(format, args...))
	},
	"html": unsupported, "js": unsupported, "call": unsupported, "urlquery": unsupported,
}

func unsupported(...any) (string, error) {
	return "", errors.New("this function is not supported in tags")
}

func bounded(s string) (string, error) {
	if len(s) > maxTemplateBytes {
		return "", errTemplateOutput
	}
	return s, nil
}

func parseTemplate(text string) (*template.Template, error) {
	if len(text) > maxTemplateBytes {
		return nil, fmt.Errorf("the template is too long: the limit is %d bytes", maxTemplateBytes)
	}
	t, err := template.New("value").Funcs(templateFuncs).Parse(text)
	if err != nil {
		return nil, err
	}
	if t.Tree != nil && repeats(t.Root) {
		return nil, errors.New("range, template and block are not supported in tags")
	}
	return t, nil
}

func repeats(list *parse.ListNode) bool {
	return list != nil && slices.ContainsFunc(list.Nodes, func(node parse.Node) bool {
		switch n := node.(type) {
		case *parse.RangeNode, *parse.TemplateNode:
			return true
		case *parse.IfNode:
			return repeats(n.List) || repeats(n.ElseList)
		case *parse.WithNode:
			return repeats(n.List) || repeats(n.ElseList)
		}
		return false
	})
}

func execute(text string, data templateData) (string, error) {
	if !strings.Contains(text, "{{") {
		return text, nil
	}
	t, err := parseTemplate(text)
	if err != nil {
		return "", err
	}
	var out strings.Builder
	if err := t.Execute(&out, data); err != nil {
		return "", err
	}
	return bounded(out.String())
}
