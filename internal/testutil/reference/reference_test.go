package reference

import (
	"go/ast"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleat/cleat/pkg/volume"
)

// The parameters are checked in pkg/volume, which alone knows their keys.

func flagsOf(t *testing.T, program string) Names {
	help, err := goCommand("run", "-tags=grpcnotrace", "./cmd/"+program, "--help")
	if err != nil {
		t.Fatal(err)
	}
	usage := regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[\w-]+)\S*(?: \S+)?  +(.*?)(?: \(default:? (.*)\))?$`)
	names := Names{}
	for _, match := range usage.FindAllStringSubmatch(help, -1) {
		names[match[1]] = strings.TrimSuffix(match[2]+" ("+match[3]+")", " ()")
	}
	return names
}

func TestFlags(t *testing.T) {
	Check(t, flagsOf(t, "controller"), "Controller flags", "Flags of both plugins")
	Check(t, flagsOf(t, "node"), "Node flags", "Flags of both plugins")
}

func literalsLike(t *testing.T, row, pattern string) Names {
	whole := regexp.MustCompile("^(" + pattern + ")$")
	return inSource(t, row, func(node ast.Node) string { return whole.FindString(literal(node)) })
}

// A metric is found by its name, which must be one whole string literal.
const metricName = `(cleat|aws_ebs_csi|cloudprovider_aws)_\w+`

func metrics(t *testing.T) Names { return literalsLike(t, "meaning", metricName) }

func TestMetrics(t *testing.T) {
	Check(t, metrics(t), "Controller metrics", "Node metrics", "Metrics of both plugins")
}

func TestEnvironment(t *testing.T) {
	Check(t, literalsLike(t, "meaning", `(AWS|CLEAT|CSI|DISABLE|OTEL|POD)_[A-Z0-9_]*[A-Z0-9]`), "Environment variables")
}

func TestKeysUnderTheDriversName(t *testing.T) {
	const row, prefix = "meaning", volume.DriverName + "/"
	keys := literalsLike(t, row, regexp.QuoteMeta(prefix)+`[\w.-]+`)
	maps.Copy(keys, inSource(t, row, func(node ast.Node) string {
		switch n := node.(type) {
		case *ast.BinaryExpr:
			if name, ok := strings.CutPrefix(literal(n.Y), "/"); ok && name != "" && identifier(n.X) == "DriverName" {
				return prefix + name
			}
		case *ast.CompositeLit:
			if name := automationName(n); name != "" {
				return prefix + name
			}
		}
		return ""
	}))
	Check(t, keys, "Annotations, labels and taints", "Tags under the driver's name")
}

// automationName returns the Name in an automation.Settings literal, which is also an annotation.
func automationName(lit *ast.CompositeLit) string {
	if kind, ok := lit.Type.(*ast.SelectorExpr); !ok || identifier(kind.X) != "automation" {
		return ""
	}
	for _, element := range lit.Elts {
		if field, ok := element.(*ast.KeyValueExpr); ok && identifier(field.Key) == "Name" {
			return literal(field.Value)
		}
	}
	return ""
}

func TestMonitoringNamesRealMetrics(t *testing.T) {
	known := metrics(t)
	ofHistogram := regexp.MustCompile(`_(bucket|count|sum)$`)
	for _, path := range []string{"deploy/monitoring/alerts.yaml", "deploy/monitoring/dashboard.json", "docs/monitoring.md"} {
		text, err := os.ReadFile(root + "/" + path)
		if err != nil {
			t.Fatal(err)
		}
		used := regexp.MustCompile(metricName).FindAllString(string(text), -1)
		if len(used) == 0 {
			t.Errorf("%s names no metric", path)
		}
		for _, name := range used {
			if known[name] == "" && known[ofHistogram.ReplaceAllString(name, "")] == "" {
				t.Errorf("%s names %s, which no plugin exports", path, name)
			}
		}
	}
}

func TestProblemsSayWhatToDo(t *testing.T) {
	const text = "## Flags\n| Flag | Meaning |\n|---|---|\n| `--a`, `--old` | like `--new` |\n## Others\n| `--b` | |\n"
	got := compare(text, Names{"--a": "", "--new": "does more"}, []string{"Flags"})
	want := []string{
		"line 4, under \"Flags\", lists `--old`, which the code does not have: remove or correct it",
		"add this row under \"Flags\":\n| `--new` | does more |",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

func TestEveryAlertIsDocumented(t *testing.T) {
	var names [2][]string
	for i, path := range []string{"deploy/monitoring/alerts.yaml", "docs/monitoring.md"} {
		text, err := os.ReadFile(root + "/" + path)
		if err != nil {
			t.Fatal(err)
		}
		names[i] = slices.Compact(slices.Sorted(slices.Values(regexp.MustCompile(`\bCleat[A-Z]\w+`).FindAllString(string(text), -1))))
	}
	if len(names[0]) == 0 || !slices.Equal(names[0], names[1]) {
		t.Errorf("the alerts are %q, and the page names %q", names[0], names[1])
	}
}
