package reference

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
)

func TestLinksLeadSomewhere(t *testing.T) {
	problems, err := brokenLinks(os.DirFS(root))
	if err != nil {
		t.Fatal(err)
	}
	for _, problem := range problems {
		t.Error(problem)
	}
}

var (
	fencedCode   = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	markdownLink = regexp.MustCompile(`\]\(([^():\s]+)\)`) // a colon would make it a URL
	namedPage    = regexp.MustCompile(`(?:^|[^\w/]|\.\./)(docs/[\w-]+\.md(?:#[\w-]+)?)`)
	headingLine  = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation  = regexp.MustCompile(`[^\pL\pN _-]`)
)

// brokenLinks checks the relative links in Markdown, and the pages of the manual that any other file names.
func brokenLinks(tree fs.FS) (problems []string, _ error) {
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case slices.Contains([]string{".git", "bin", "dist", "out"}, name) && entry.IsDir():
			return fs.SkipDir
		case err != nil || !entry.Type().IsRegular():
			return err
		}
		text, err := fs.ReadFile(tree, name)
		for _, target := range linksOf(name, text) {
			if problem := follow(tree, target); problem != "" {
				problems = append(problems, fmt.Sprintf("%s names %s, but %s", name, target, problem))
			}
		}
		return err
	})
	return problems, err
}

// linksOf returns a file's links as paths from the root, each with its anchor.
func linksOf(name string, text []byte) (targets []string) {
	switch {
	case path.Ext(name) == ".md":
		for _, match := range markdownLink.FindAllSubmatch(fencedCode.ReplaceAll(text, nil), -1) {
			if link := string(match[1]); strings.HasPrefix(link, "#") {
				targets = append(targets, name+link)
			} else {
				targets = append(targets, path.Join(path.Dir(name), link))
			}
		}
	case bytes.Contains(text, []byte(".md")):
		for _, match := range namedPage.FindAllSubmatch(text, -1) {
			targets = append(targets, string(match[1]))
		}
	}
	return targets
}

func follow(tree fs.FS, target string) (problem string) {
	name, anchor, hasAnchor := strings.Cut(target, "#")
	if _, err := fs.Stat(tree, name); err != nil {
		return "there is no such file"
	}
	if !hasAnchor {
		return ""
	}
	text, err := fs.ReadFile(tree, name)
	if err != nil {
		return err.Error()
	}
	for _, match := range headingLine.FindAllSubmatch(fencedCode.ReplaceAll(text, nil), -1) {
		if anchorOf(string(match[1])) == anchor {
			return ""
		}
	}
	return "that page has no such heading"
}

// anchorOf spells a heading's anchor as GitHub does.
func anchorOf(heading string) string {
	return strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
}

func TestBrokenLinksAreFound(t *testing.T) {
	const docs = "docs" // in pieces, or this file would name pages that do not exist
	problems, err := brokenLinks(fstest.MapFS{
		docs + "/a.md": {Data: []byte("## Off, `report` and act\n```sh\n# comment\n```\n" +
			"[ok](#off-report-and-act) [ok](../main.go) [ok](https://example.com/x) [bad](#comment) [bad](b.md)\n")},
		"main.go":      {Data: []byte(`"see ` + docs + `/a.md#off-report-and-act, or ` + docs + `/a.md#gone"`)},
		"out/stale.md": {Data: []byte("[ignored](b.md)")},
	})
	if err != nil {
		t.Fatal(err)
	}
	want := []string{
		docs + "/a.md names " + docs + "/a.md#comment, but that page has no such heading",
		docs + "/a.md names " + docs + "/b.md, but there is no such file",
		"main.go names " + docs + "/a.md#gone, but that page has no such heading",
	}
	if diff := cmp.Diff(want, problems); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}
