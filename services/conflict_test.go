package services

import (
	"fmt"
	"strings"
	"testing"
)

// at reads "name clusterIP externalIP...", with only the last byte of each address. "" is nil.
func at(text string) *Service {
	words := strings.Fields(text)
	if len(words) == 0 {
		return nil
	}
	s := &Service{Name: Name{DefaultNamespace, words[0]}, ClusterIPs: ips("10.0.0." + words[1]), Ports: []Port{{Port: 80}}}
	for _, last := range words[2:] {
		s.ExternalIPs = append(s.ExternalIPs, ip("10.0.0."+last))
	}
	return s
}

func spell(s *Service) string {
	if s == nil {
		return ""
	}
	text := fmt.Sprint(s.Name.Name, s.ClusterIPs, s.ExternalIPs)
	return strings.Join(strings.Fields(strings.NewReplacer("10.0.0.", "", "[", " ", "]", " ").Replace(text)), " ")
}

func TestResolve(t *testing.T) {
	type row struct{ active, wanted, served string }
	for name, test := range map[string]struct {
		kind SourceKind
		rows []row
	}{
		"the first wins":             {FromServiceFile, []row{{"", "a 1", "a 1"}, {"", "b 1", ""}, {"", "a 2", ""}}},
		"the active one stays":       {FromServiceFile, []row{{"", "a 1", ""}, {"b 1", "", "b 1"}}},
		"also while it changes":      {FromServiceFile, []row{{"a 1", "a 2", "a 1"}, {"b 2", "b 2 9", "b 2 9"}}},
		"two swap addresses":         {FromServiceFile, []row{{"a 1", "a 2", "a 2"}, {"b 2", "b 1", "b 1"}}},
		"a chain falls back":         {FromServiceFile, []row{{"a 1", "a 2", "a 1"}, {"b 2", "b 3", "b 2"}, {"c 3", "c 4", "c 3"}, {"d 4", "", "d 4"}}},
		"a freed address is taken":   {FromServiceFile, []row{{"", "b 1", "b 1"}, {"a 1", "a 2", "a 2"}}},
		"a file's loser goes whole":  {FromServiceFile, []row{{"", "a 1 9", "a 1 9"}, {"", "b 2 8 9", ""}}},
		"an export's keeps the rest": {FromExport, []row{{"a 1 9", "", "a 1 9"}, {"b 3", "b 2 8 9", "b 2 8"}, {"", "c 3 7 9", "c 3 7"}}},
		"but not without its own IP": {FromExport, []row{{"a 1", "", "a 1"}, {"b 2", "b 1 9", "b 2"}, {"", "c 2 8", ""}}},
	} {
		all := make([]Contender, len(test.rows))
		for i, r := range test.rows {
			all[i] = Contender{Kind: test.kind, Active: at(r.active), Wanted: at(r.wanted)}
		}
		new(Claims).Resolve(all)
		for i, r := range test.rows {
			lost := r.wanted != "" && r.wanted != r.served
			if got := all[i]; spell(got.Served) != r.served || lost != (got.Holder != nil) || lost != (got.Problem.Code == Conflict) {
				t.Errorf("%s: %+v is served as %q, with the problem %v", name, r, spell(got.Served), got.Problem)
			}
		}
	}
}

func TestAnUnchangedPartKeepsItsPointer(t *testing.T) {
	all := []Contender{{Active: at("a 1 9")}, {Kind: FromExport, Wanted: at("b 2 8 9")}}
	new(Claims).Resolve(all)
	part := all[1].Served
	all = []Contender{{Active: all[0].Active}, {Kind: FromExport, Wanted: all[1].Wanted, Active: part}}
	new(Claims).Resolve(all)
	if part == nil || all[1].Served != part {
		t.Errorf("%v, then %v", part, all[1].Served)
	}
}

func TestWithinAnExportTheKindOfAddressCountsBeforeTheOrder(t *testing.T) {
	list := []*Service{at("a 1 3 8 9"), at("b 2"), at("c 3")}
	list[1].LoadBalancerIPs = ips("10.0.0.3", "10.0.0.9")
	warnings := ResolveExport(list)
	if spell(list[0]) != "a 1 8" || fmt.Sprint(list[1].LoadBalancerIPs) != "[10.0.0.9]" || len(warnings) != 3 || warnings[0].Code != ExportConflict {
		t.Errorf("%s, %v, warnings %v", spell(list[0]), list[1].LoadBalancerIPs, warnings)
	}
}
