package reference

import (
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestEventReasons(t *testing.T) {
	files, err := pluginSource()
	if err != nil {
		t.Fatal(err)
	}
	checkPage(t, "docs/events.md", reasonsIn(files), "Reasons")
}

// reasonsIn finds each string that is declared, assigned or passed as a reason, going by the name or the type of what takes it.
func reasonsIn(files []*ast.File) Names {
	positions := reasonParameters(files)
	names := Names{}
	add := func(value ast.Expr) {
		if text := literal(value); token.IsIdentifier(text) && token.IsExported(text) {
			names[text] = "meaning"
		}
	}
	for _, file := range files {
		for node := range ast.Preorder(file) {
			switch n := node.(type) {
			case *ast.ValueSpec:
				for i, value := range n.Values {
					if isReason(n.Type) || isReason(n.Names[i]) {
						add(value)
					}
				}
			case *ast.AssignStmt:
				for i, value := range n.Rhs {
					if isReason(n.Lhs[i]) {
						add(value)
					}
				}
			case *ast.KeyValueExpr:
				if isReason(n.Key) {
					add(n.Value)
				}
			case *ast.CallExpr:
				for i, argument := range n.Args {
					if slices.Contains(positions[identifier(n.Fun)], i) {
						add(argument)
					}
				}
			}
		}
	}
	return names
}

func isReason(node ast.Node) bool {
	return strings.Contains(strings.ToLower(identifier(node)), "reason")
}

// reasonParameters gives, by a function's name, the positions at which it takes a reason.
func reasonParameters(files []*ast.File) map[string][]int {
	// Those of client-go's recorder, and the conversion to volume.Reason.
	positions := map[string][]int{"Event": {2}, "Eventf": {2}, "Reason": {0}}
	for _, file := range files {
		for _, declaration := range file.Decls {
			function, ok := declaration.(*ast.FuncDecl)
			if !ok {
				continue
			}
			position := 0
			for _, field := range function.Type.Params.List {
				for _, name := range field.Names {
					if isReason(name) || isReason(field.Type) {
						positions[function.Name.Name] = append(positions[function.Name.Name], position)
					}
					position++
				}
			}
		}
	}
	return positions
}

func TestAReasonIsFoundHoweverItIsWritten(t *testing.T) {
	const source = `package p
const typed volume.Reason = "Typed"
const reasonNamed, other = "Named", "NoReason"
func warn(on object, kind, reason string) {}
func f() {
	warn(nil, "NoReason", "Passed")
	events.Eventf(nil, "Warning", "Recorded", "NoReason")
	n := notice{Reason: "Field", Message: "NoReason"}
	n.Reason = "Assigned"
	use(volume.Reason("Converted"))
}`
	file, err := parser.ParseFile(token.NewFileSet(), "", source, parser.SkipObjectResolution)
	if err != nil {
		t.Fatal(err)
	}
	want := []string{"Assigned", "Converted", "Field", "Named", "Passed", "Recorded", "Typed"}
	if diff := cmp.Diff(want, slices.Sorted(maps.Keys(reasonsIn([]*ast.File{file})))); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}
