package promises

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// packages returns the types of the product's own packages, as the compiler exports them.
func packages(t *testing.T, patterns ...string) (own []*types.Package) {
	t.Helper()
	list := exec.Command("go", append([]string{"list", "-buildvcs=false", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, patterns...)...)
	list.Dir, list.Stderr = tree(), os.Stderr
	out, err := list.Output()
	labtest.Check(t, err)
	files := map[string]string{}
	for line := range strings.Lines(string(out)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		files[path] = file
	}
	from := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) })
	for path := range files {
		if strings.HasPrefix(path, "stillproxy/") {
			p, err := from.Import(path)
			labtest.Check(t, err)
			own = append(own, p)
		}
	}
	return own
}

// TestJSONObjects covers the fields that only some faults bring out, which
// TestRunningDaemon does not see: some struct, of any name, has each set of them.
func TestJSONObjects(t *testing.T) {
	// These hold input, or the state directory, which has tests of its own.
	private := regexp.MustCompile(`^stillproxy/services/|/(state|store|health)$`)
	found := lines{}
	var objects [][]string
	for _, p := range packages(t, ".") {
		for _, name := range p.Scope().Names() {
			if fields := jsonFields(p.Scope().Lookup(name).Type()); len(fields) > 0 && !private.MatchString(p.Path()) {
				objects = append(objects, fields)
				found.add("%s", strings.Join(slices.Sorted(slices.Values(fields)), " "))
			}
		}
	}
	labtest.Check(t, keeps(t, "json-objects.txt", found, func(line string) bool {
		return slices.ContainsFunc(objects, func(fields []string) bool {
			return !slices.ContainsFunc(strings.Fields(line), func(field string) bool { return !slices.Contains(fields, field) })
		})
	}))
}

func jsonFields(t types.Type) (names []string) {
	if pointer, ok := t.(*types.Pointer); ok {
		t = pointer.Elem()
	}
	fields, _ := t.Underlying().(*types.Struct)
	for i := 0; fields != nil && i < fields.NumFields(); i++ {
		switch name, _, _ := strings.Cut(reflect.StructTag(fields.Tag(i)).Get("json"), ","); {
		case name == "" && fields.Field(i).Embedded():
			names = append(names, jsonFields(fields.Field(i).Type())...)
		case name != "" && name != "-":
			names = append(names, name)
		}
	}
	return names
}
