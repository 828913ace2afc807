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

var (
	parameterName = regexp.MustCompile(`(\(|, )\w+ `)
	qualifiedName = regexp.MustCompile(`stillproxy/[\w/]+\.\w+`)
	internalPath  = regexp.MustCompile(`.*/internal/.*\.`)
)

func spell(t types.Type) string {
	return parameterName.ReplaceAllString(types.TypeString(t, nil), "$1")
}

func TestExportedNames(t *testing.T) {
	found, aliases := lines{}, map[string]string{}
	for _, p := range packages(t, "./services/...", "./render", "./route") {
		for _, short := range p.Scope().Names() {
			object, name := p.Scope().Lookup(short), p.Path()+"."+short
			if alias, ok := object.(*types.TypeName); ok && alias.IsAlias() {
				aliases[name] = spell(types.Unalias(alias.Type()))
			}
			if object.Exported() && !strings.Contains(p.Path(), "/internal/") {
				describe(found, name, object)
			}
		}
	}
	// A type may move, if an alias stays in its place. Callers cannot name an internal package, so that may too.
	resolve := func(line string) string {
		return qualifiedName.ReplaceAllStringFunc(line, func(name string) string {
			if actual, ok := aliases[name]; ok {
				name = actual
			}
			return internalPath.ReplaceAllString(name, "internal.")
		})
	}
	resolved := lines{}
	for line := range found {
		resolved[resolve(line)] = true
	}
	labtest.Check(t, keeps(t, "go.txt", found, func(line string) bool { return resolved[resolve(line)] }))
}

func describe(found lines, name string, object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		found.add("%s const %s = %s", name, spell(object.Type()), object.Val().ExactString())
	case *types.Var:
		found.add("%s var %s", name, spell(object.Type()))
	case *types.Func:
		found.add("%s %s", name, spell(object.Type()))
	case *types.TypeName:
		found.add("%s type", name)
		if types.Comparable(object.Type()) {
			found.add("%s is comparable", name)
		}
		if fields, ok := object.Type().Underlying().(*types.Struct); ok {
			for field := range fields.Fields() {
				if field.Exported() {
					found.add("%s field %s %s", name, field.Name(), spell(field.Type()))
				}
			}
		} else {
			found.add("%s is %s", name, spell(object.Type().Underlying()))
		}
		for kind, receiver := range map[string]types.Type{"method": object.Type(), "pointer method": types.NewPointer(object.Type())} {
			for method := range types.NewMethodSet(receiver).Methods() {
				if method.Obj().Exported() {
					found.add("%s %s %s %s", name, kind, method.Obj().Name(), spell(method.Type()))
				}
			}
		}
	}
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
