// Package reference is for tests. It keeps the manual's tables in step with the code, in both directions.
package reference

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// root is the directory of the module.
var root = moduleRoot()

// Names are the names that the code has, each with the rest of the row to suggest for it, such as "meaning".
type Names map[string]string

// Check fails unless the tables of docs/reference.md under the headings list exactly the names, in backticks in their first column.
// A missing row is suggested for the first heading.
func Check(t testing.TB, names Names, headings ...string) {
	t.Helper()
	checkPage(t, "docs/reference.md", names, headings...)
}

func checkPage(t testing.TB, page string, names Names, headings ...string) {
	t.Helper()
	text, err := os.ReadFile(root + "/" + page)
	if err != nil {
		t.Fatal(err)
	}
	for _, problem := range compare(string(text), names, headings) {
		t.Errorf("%s: %s", page, problem)
	}
}

var quoted = regexp.MustCompile("`([^`]+)`")

func compare(text string, names Names, headings []string) (problems []string) {
	listed := map[string]bool{}
	heading := ""
	for i, line := range strings.Split(text, "\n") {
		if strings.HasPrefix(line, "##") {
			heading = strings.TrimLeft(line, "# ")
		}
		if !strings.HasPrefix(line, "|") || !slices.Contains(headings, heading) {
			continue
		}
		firstColumn, _, _ := strings.Cut(line[1:], "|")
		for _, match := range quoted.FindAllStringSubmatch(firstColumn, -1) {
			listed[match[1]] = true
			if _, ok := names[match[1]]; !ok {
				problems = append(problems, fmt.Sprintf("line %d, under %q, lists `%s`, which the code does not have: remove or correct it", i+1, heading, match[1]))
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if !listed[name] {
			problems = append(problems, fmt.Sprintf("add this row under %q:\n| `%s` | %s |", headings[0], name, names[name]))
		}
	}
	return problems
}

// moduleRoot looks upward from the test's directory for go.mod.
func moduleRoot() string {
	dir, _ := os.Getwd()
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
}
