package tomlvalue

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/BurntSushi/toml"
	gotoml "github.com/pelletier/go-toml/v2"
)

const sample = `a = 1_000 # [
b.c = """
x = \""""
[t]
'd.e' = [1, [2, { f = '' }],
  { g = [] }, # }
  {
    h.i = "\"]",
  },
]
[[l]]
j = '''
''''
[[l]]
[l.m]
"\e" = true
[t.n]
`

// walk visits every key below v.
func walk(v Value, path string, visit func(path string, v Value)) {
	for _, field := range v.Entries() {
		visit(path+"."+field.Key, field)
		walk(field, path+"."+field.Key, visit)
	}
	if v.isList() {
		for _, item := range v.Items() {
			walk(item, path, visit)
		}
	}
}

func TestEveryKeyKnowsItsLine(t *testing.T) {
	f := Parse("a.toml", []byte(sample))
	var got []string
	walk(f.Root(), "", func(path string, v Value) { got = append(got, fmt.Sprint(path[1:], ":", v.Line)) })
	want := []string{"a:1", "b:2", "b.c:2", "t:4", "t.d.e:5", "t.d.e.f:5", "t.d.e.g:6", "t.d.e.h:8", "t.d.e.h.i:8", "t.n:17", "l:11", "l.j:12", "l.m:15", "l.m.\x1b:16"}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q\nfaults %v", got, want, f.Fault)
	}
}

func TestProblemsPastTheLimitAreCounted(t *testing.T) {
	f := Parse("a.toml", nil)
	for range maxProblems + 7 {
		f.Root().Fail("bad")
	}
	if got := f.Problems(); len(got) != maxProblems+1 || !strings.Contains(got[maxProblems].Message, "7 more") {
		t.Errorf("%d problems, the last %v", len(got), got[len(got)-1])
	}
}

// plainOf gives a tree as another library would, with every single value as text.
func plainOf(v any) any {
	switch v := v.(type) {
	case Value:
		switch {
		case v.IsTable():
			table := map[string]any{}
			for _, field := range v.Entries() {
				table[field.Key] = plainOf(field)
			}
			return table
		case v.isList():
			return plainList(v.Items())
		}
		return v.node.text
	case map[string]any:
		for key, field := range v {
			v[key] = plainOf(field)
		}
		return v
	case []any:
		return plainList(v)
	case []map[string]any:
		return plainList(v)
	case float64:
		return strconv.FormatFloat(v, 'f', -1, 64)
	}
	return fmt.Sprint(v)
}

func plainList[T any](items []T) (list []any) {
	for _, item := range items {
		list = append(list, plainOf(item))
	}
	return list
}

// The other library read the files of release e2cb9a1, so what it takes must mean the same.
func TestTablesMeanWhatAnotherLibraryReads(t *testing.T) {
	statements := []string{
		"[a]", "[a.b]", "[a.b.c]", "[[a]]", "[[a.b]]", "[b]", "['a'.\"b\"]", "a = 1", "b = 0x1_0", "c = +1_0.5e1", "a.b = 'x'", "b.c = true",
		"a.b.c = \"\\u00e9\\t\"", "b = {}", "a = { b = -0, c.a = inf }", "b = [{ a = 1 }, [0o7]]", "c = '''\n x'''", "c = { a = 1,\n}",
	}
	random, compared := rand.New(rand.NewPCG(1, 2)), 0
	for range 20_000 {
		var text string
		for range 1 + random.IntN(5) {
			text += statements[random.IntN(len(statements))] + "\n"
		}
		var want any
		_, err := toml.Decode(text, &want)
		f := Parse("a.toml", []byte(text))
		if f.Fault != nil || err != nil {
			// That library lets some second definitions silently replace the first.
			if err == nil && gotoml.Unmarshal([]byte(text), new(any)) == nil || f.Fault == nil && strings.Count(text, "\n") == 1 {
				t.Fatalf("%s: the library says %v, and Parse %v", text, err, f.Fault)
			}
			continue
		}
		compared++
		if got := plainOf(f.Root()); !reflect.DeepEqual(got, plainOf(want)) {
			t.Fatalf("%s: got %v, want %v", text, got, want)
		}
	}
	if compared < 5000 {
		t.Errorf("only %d files were valid", compared)
	}
}

func TestASecondDefinitionIsRefused(t *testing.T) {
	for _, text := range []string{
		"a = 1\na = 1", "[a]\n[a]", "a = 1\n[a]", "a = {}\n[a]", "a = 1\na.b = 1", "a.b = 1\na = 1", "a = []\n[[a]]",
		"[a]\n[[a]]", "[[a]]\n[a]", "[a.b]\n[[a]]", "a = [{}]\n[a.b]", "x = 1\na = { b = 1, b = 2 }",
	} {
		if f := Parse("a.toml", []byte(text)); f.Fault == nil || f.Fault.Line != 2 || !strings.Contains(f.Fault.Message, "twice") {
			t.Errorf("%q: got %v", text, f.Fault)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample)
	f.Add("a = { b = [{ c = 1 }, { c.d = 2 }] }\r\n[[e.f]]\n[[e.f.g]]\n")
	f.Fuzz(func(t *testing.T, text string) {
		file := Parse("a.toml", []byte(text))
		lines := strings.Split(text, "\n")
		plain := !strings.ContainsAny(text, "\\\ufeff\ufffd")
		walk(file.Root(), "", func(path string, v Value) {
			if plain && file.Fault == nil && !strings.Contains(lines[v.Line-1], v.Key) {
				t.Errorf("%q is not on line %d", path, v.Line)
			}
		})
	})
}
