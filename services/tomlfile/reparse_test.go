package tomlfile

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"stillproxy/services"
)

func plainService(n int) string {
	return fmt.Sprintf("[services.s%d]\ncluster_ip = '10.0.0.%[1]d'\nports = [\n  80,\n]\nendpoints = ['10.1.0.%[1]d']\n", n)
}

func TestReparseGivesWhatParseGives(t *testing.T) {
	oddLines := []string{
		"", "# a remark", "\ufeff", "]", "endpoints = [", "x = '''", "'''", "[cluster]\nsource_revision = 7", "[services]", "[Services.s90]\ncluster_ip = '10.0.0.90'\nports = 1",
		"[services.s2.health_check]\ntype = 'tcp'", "  [services.s3.health_check]\ntype = 'tcp'\ninterval = 500", "[[services.s4.endpoints]]\naddress = '10.1.0.9'",
		"session_affinity = 'ClientIP'", "health_check.type = 'tcp'", "weight = 1", `[services."default/s5"]`, plainService(6), plainService(91), "services.s1.ports = 81",
	}
	r, compared := rand.New(rand.NewPCG(1, 2)), 0
	for round := range 90 {
		var text string
		if round%3 == 0 {
			text = publishedHead
		}
		for n := range 8 {
			text += plainService(1 + n)
		}
		earlier := reparsed(t, text, Earlier{})
		for range 12 {
			lines := strings.Split(text, "\n")
			for range 1 + r.IntN(2) {
				if at := r.IntN(len(lines)); r.IntN(4) == 0 {
					lines = slices.Delete(lines, at, min(len(lines)-1, at+1+5*r.IntN(2)))
				} else {
					if r.IntN(2) == 0 {
						at = len(lines) - 1
					}
					lines = slices.Insert(lines, at, oddLines[r.IntN(len(oddLines))])
				}
			}
			next := strings.Join(lines, "\n")
			want, wantProblems := Parse("a.toml", []byte(next))
			for _, s := range want.Services {
				if want.Cluster.SourceRevision > 0 {
					s.Origin = services.Origin{File: "a.toml"}
				}
			}
			got, tables, problems := Reparse("a.toml", []byte(next), earlier)
			if !reflect.DeepEqual(got, want) || !reflect.DeepEqual(problems, wantProblems) {
				t.Fatalf("from\n%s\nto\n%s\ngot %v %v, want %v %v", text, next, got.Warnings, problems, want.Warnings, wantProblems)
			}
			if len(problems) == 0 {
				text, earlier, compared = next, Earlier{got, tables}, compared+1
			}
		}
	}
	if compared < 80 {
		t.Errorf("only %d edits were valid", compared)
	}
}

func TestReparseKeepsTheServicesThatDidNotChange(t *testing.T) {
	text := "\n" + plainService(1) + plainService(2) + plainService(3)
	earlier := reparsed(t, text, Earlier{})
	got := reparsed(t, strings.Replace(text, "10.1.0.2", "10.1.0.9", 1), earlier)
	if got.Services[2] != earlier.Services[2] || got.Services[1].Endpoints[0].String() != "10.1.0.9" {
		t.Errorf("got %v", got.Services)
	}
}

func TestAPublishedServiceThatOnlyMovesIsKept(t *testing.T) {
	text := publishedHead + plainService(1) + plainService(2) + plainService(3)
	earlier := reparsed(t, text, Earlier{})
	got := reparsed(t, strings.Replace(text, "'10.1.0.2'", "'10.1.0.2',\n'10.1.0.9'", 1), earlier)
	if got.Services[2] != earlier.Services[2] || len(got.Services[1].Endpoints) != 2 {
		t.Errorf("got %v", got.Services)
	}
	byHand := reparsed(t, strings.TrimPrefix(text, publishedHead), got)
	if line := byHand.Services[2].Origin.Line; line != 13 {
		t.Errorf("once the file is not published, the third service is on line %d", line)
	}
}

func reparsed(t *testing.T, text string, earlier Earlier) Earlier {
	t.Helper()
	document, tables, problems := Reparse("a.toml", []byte(text), earlier)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	return Earlier{document, tables}
}
