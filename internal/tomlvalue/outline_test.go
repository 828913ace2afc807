package tomlvalue

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const sample = `a = 1979-05-27 07:32:00 # [
b.c = """
x = \""""
[t]
'd.e' = [1, [2, { f = '\' }],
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
	switch v.raw.(type) {
	case map[string]any:
		v.Entries(func(field Value) {
			visit(path+"."+field.Key, field)
			walk(field, path+"."+field.Key, visit)
		})
	case []any, []map[string]any:
		v.Items(func(item Value) { walk(item, path, visit) })
	}
}

func TestEveryKeyKnowsItsLine(t *testing.T) {
	f := Parse("a.toml", []byte(sample))
	var got []string
	walk(f.Root(), "", func(path string, v Value) { got = append(got, fmt.Sprint(path[1:], ":", v.Line)) })
	want := []string{"a:1", "b:2", "b.c:2", "t:4", "t.d.e:5", "t.d.e.f:5", "t.d.e.g:6", "t.d.e.h:8", "t.d.e.h.i:8", "t.n:17", "l:11", "l.j:12", "l.m:15", "l.m.\x1b:15"}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q\nfaults %v", got, want, f.Faults)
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

// FuzzOutline checks that the scan and the library see the same file, since the
// limits hold only if they do.
func FuzzOutline(f *testing.F) {
	f.Add(sample)
	f.Add("a = { b = [{ c = 1 }, { c.d = 2 }] }\r\n[[e.f]]\n[[e.f.g]]\n")
	f.Fuzz(func(t *testing.T, text string) {
		file := Parse("a.toml", []byte(text))
		lines := strings.Split(text, "\n")
		plain := !strings.ContainsAny(text, "\\\ufeff\ufffd")
		walk(file.Root(), "", func(path string, v Value) {
			if plain && len(file.Faults) == 0 && !strings.Contains(lines[v.Line-1], v.Key) {
				t.Errorf("%q is not on line %d", path, v.Line)
			}
		})
		if len(text) > 100 || strings.ContainsAny(text, "\ufeff\ufffd") {
			return // too long to be safe for the library by itself, or recoded
		}
		if _, err := values(text); (err == nil) != (len(file.Faults) == 0) {
			t.Errorf("the library says %v, and Parse %v", err, file.Faults)
		}
	})
}
