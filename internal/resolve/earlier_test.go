package resolve

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

var someAnswers = Answers{
	"a": {Addresses: addresses("10.0.0.1")}, "b": {Addresses: addresses("10.0.0.2")}, "c": {Addresses: addresses("10.0.0.3")},
	"six": {Addresses: addresses("fd00::1")}, "typo": {Error: "no such host"}, "tpyo": {Error: "no such host"},
}

func serviceAt(t *testing.T, endpoints string) Input {
	t.Helper()
	return inputOf(t, "[services.a]\ncluster_ip = '172.21.0.1'\nports = 80\nendpoints = ["+endpoints+"]", someAnswers)
}

func usedBy(c *services.Catalog) string {
	var used []string
	for _, e := range plan.InUse(c.Services()[0], nil, nil) {
		used = append(used, e.String())
	}
	slices.Sort(used)
	return strings.Join(used, " ")
}

func TestEarlierEndpointsStayUntilANewNameResolves(t *testing.T) {
	for _, c := range []struct {
		name, edits, used string
		problem           bool
	}{
		{"every name is mistyped", "'a', 'b' | 'typo', 'tpyo'", "10.0.0.1 10.0.0.2", true},
		{"twice", "'a' | 'typo' | 'tpyo'", "10.0.0.1", true},
		{"one of two", "'a', 'b' | 'a', 'typo'", "10.0.0.1 10.0.0.2", true},
		{"in place of an address", "'10.0.0.9' | 'typo'", "10.0.0.9", true},
		{"beside a typed backup", "'a', {address = '10.0.0.9', backup = true} | 'typo', {address = '10.0.0.9', backup = true}", "10.0.0.1", true},
		{"beside a new backup", "'a' | 'typo', {address = 'b', backup = true}", "10.0.0.1", true},
		{"the new name has only the other family", "'a' | 'six'", "10.0.0.1", true},
		{"the lookup is under way", "'a' | 'slow'", "10.0.0.1", false},
		{"a slow name delays no other", "'a' | 'slow', 'b'", "10.0.0.2", false},
		{"one new name resolves", "'a' | 'typo' | 'typo', 'c'", "10.0.0.3", false},
		{"the typo is removed", "'a', 'b' | 'a', 'typo' | 'a'", "10.0.0.1", false},
		{"a bad name is only added", "'a' | 'a', 'typo'", "10.0.0.1", false},
		{"an old bad name blocks no removal", "'a', 'b', 'typo' | 'a', 'typo'", "10.0.0.1", false},
		{"an endpoint that is set down stays down", "'a' | 'typo', {address = 'a', state = 'down'}", "", true},
		{"one that was down is not brought back", "{address = 'a', state = 'down'} | 'typo'", "", true},
		{"no endpoint is meant", "'a' | 'typo' | ", "", false},
	} {
		for _, restarts := range []bool{false, true} {
			stage, dir := new(Stage), t.TempDir()
			var served *services.Catalog
			var before *services.Catalog
			for endpoints := range strings.SplitSeq(c.edits, "|") {
				in := serviceAt(t, endpoints)
				if restarts {
					if err := stage.Memory().Save(dir); err != nil {
						t.Fatal(err)
					}
					stage = new(Stage)
					in.Earlier, in.Previous = Recall(dir).Earlier, before
				}
				served = stage.Update(in)
				before = in.Catalog
			}
			problems, _ := conditions.Split(stage.Conditions(nil))
			if got := usedBy(served); got != c.used || len(problems) > 0 != c.problem {
				t.Errorf("%s, restarts %v: uses %q with %v, want %q", c.name, restarts, got, problems, c.used)
			}
		}
	}
}

func TestAnEarlierNameIsStillFollowed(t *testing.T) {
	var stage Stage
	stage.Update(serviceAt(t, "'a'"))
	in := serviceAt(t, "'typo'")
	stage.Update(in)
	in.Answers = Answers{"a": someAnswers["c"], "typo": someAnswers["typo"]}
	if got := usedBy(stage.Update(in)); got != "10.0.0.3" || !slices.Contains(stage.Hosts(), "a") {
		t.Errorf("uses %q, and follows %v", got, stage.Hosts())
	}
}

// The field names of services.Endpoint are part of this format.
func TestTheStoredFormatOpens(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"names.json": `{"db":["10.0.0.1"]}`,
		"lookups.json": `{"full_names":{"db":"db.lan."},"endpoints":{"shop/db":[{"Address":"10.0.0.2","Host":"db","Ports":{"sql":1},` +
			`"Node":"n","Hostname":"h","Port":2,"Weight":3,"Backup":true,"State":1,"Hints":{"zones":["z"]}}]}}`,
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	m := Recall(dir)
	answers, earlier := m.Answers, m.Earlier
	want := map[services.Name][]services.Endpoint{{Namespace: "shop", Name: "db"}: {{
		Address: addresses("10.0.0.2")[0], Host: "db", Ports: map[string]uint16{"sql": 1}, Node: "n", Hostname: "h",
		Port: 2, Weight: 3, Backup: true, State: services.Draining, Hints: &services.Hints{Zones: []string{"z"}},
	}}}
	if !answers["db"].equal(Answer{Addresses: addresses("10.0.0.1"), Name: "db.lan."}) || !reflect.DeepEqual(earlier, want) {
		t.Errorf("got %v and %v", answers, earlier)
	}
}

func TestAServiceThatWasDeletedKeepsNothingOfAnEarlierRun(t *testing.T) {
	var lastRun, stage Stage
	lastRun.Update(serviceAt(t, "'a'"))
	var served *services.Catalog
	for _, in := range []Input{inputOf(t, "", someAnswers), serviceAt(t, "'typo'")} {
		in.Earlier = lastRun.Memory().Earlier
		served = stage.Update(in)
	}
	if got := usedBy(served); got != "" {
		t.Errorf("uses %q", got)
	}
}
