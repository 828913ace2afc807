package services

import (
	"math/rand/v2"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

func override(pattern string, line int, change edit, keys ...Key) Override {
	o := Override{Pattern: pattern, Values: Service{Origin: Origin{File: "settings.toml", Line: line}}}
	change(&o.Values)
	for _, key := range keys {
		o.Values.Origin.Keys = append(o.Values.Origin.Keys, KeyLine{key, line})
	}
	return o
}

func TestPatterns(t *testing.T) {
	for text, want := range map[string]bool{
		"*": true, "*/*": true, "shop/*": true, "*/web": true, "s*p/w*": true, "shop/web": true, "shop/web*": true,
		"web": false, "shop*": false, "shop/we": false, "sho/*": false,
	} {
		pattern, err := ParsePattern(text)
		found := IndexOverrides([]Override{{Pattern: pattern}}).matching(Name{"shop", "web"})
		if err != nil || (len(found) == 1) != want {
			t.Errorf("%q: %v, want a match to be %v", text, err, want)
		}
	}
	for _, text := range []string{"", "shop/", "*/*/*", "shop/we?", "shop/[a-z]", "Shop/*"} {
		if _, err := ParsePattern(text); err == nil {
			t.Errorf("%q is taken", text)
		}
	}
}

func TestTheIndexFindsWhatAGlobMatches(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(letters string) (text string) {
		for range 1 + random.IntN(5) {
			text += string(letters[random.IntN(len(letters))])
		}
		return text
	}
	list := make([]Override, 500)
	for i := range list {
		list[i].Pattern = word("ab*") + "/" + word("ab*")
	}
	index := IndexOverrides(list)
	for range 300 {
		name := Name{word("ab"), word("ab")}
		times := map[*Override]int{}
		for _, o := range index.matching(name) {
			times[o]++
		}
		for i, o := range list {
			if want, _ := path.Match(o.Pattern, name.String()); times[&list[i]] > 1 || (times[&list[i]] == 1) != want {
				t.Fatalf("%s is found %d times for %s", o.Pattern, times[&list[i]], name)
			}
		}
	}
	// A search that tried every way to place the stars would not end.
	stars := IndexOverrides([]Override{{Pattern: "a/" + strings.Repeat("*a", 30)}})
	if found := stars.matching(Name{"a", strings.Repeat("a", 63)}); len(found) != 1 {
		t.Errorf("found %d", len(found))
	}
}

func TestWithoutAMatchTheServiceKeepsItsPointer(t *testing.T) {
	if s := web(); s.WithOverrides(IndexOverrides([]Override{override("other/*", 1, headless, KeyClusterIP)})) != s {
		t.Error("it was copied")
	}
}

func TestEveryKeyCanBeOverriddenAndTheOriginalStays(t *testing.T) {
	s := &Service{Name: web().Name}
	values := web(everything, func(s *Service) { s.Headless, s.ExternalName = true, "a" })
	laid := s.WithOverrides(IndexOverrides([]Override{override("shop/web", 1, func(v *Service) { *v = *values }, allKeys[1:]...)}))
	laid.Origin = values.Origin
	if !reflect.DeepEqual(laid, values) || !reflect.DeepEqual(s, &Service{Name: web().Name}) {
		t.Errorf("got %+v from %+v", laid, s)
	}
}

func TestTheMoreExactOverrideWinsKeyByKey(t *testing.T) {
	timeout := func(d time.Duration) edit {
		return func(s *Service) { s.AffinityTimeout, s.Affinity = d, AffinityClientIP }
	}
	all := []Override{
		override("*/*", 1, timeout(1), KeyAffinityTimeout, KeyAffinity),
		override("shop/*", 2, timeout(2), KeyAffinityTimeout),
		override("shop/web*", 3, timeout(3), KeyAffinityTimeout),
		override("shop/web", 4, timeout(4), KeyAffinityTimeout),
	}
	for strongest := 1; strongest <= len(all); strongest++ {
		list := slices.Clone(all[:strongest])
		for range 2 {
			laid := web().WithOverrides(IndexOverrides(list))
			file, line := laid.Origin.At(KeyAffinityTimeout)
			if laid.AffinityTimeout != time.Duration(strongest) || laid.Affinity != AffinityClientIP || len(laid.Ports) != 1 || file != "settings.toml" || line != strongest {
				t.Errorf("with %d overrides: %+v", strongest, laid)
			}
			slices.Reverse(list)
		}
	}
}

func TestAPatternsCheckIsOnlyForServicesThatItSuits(t *testing.T) {
	dns := override("*/*", 1, withCheck(ProbeDNS, nil), KeyHealthCheck)
	laid := web(withCheck(ProbeTCP, nil)).WithOverrides(IndexOverrides([]Override{dns}))
	if file, _ := laid.Origin.At(KeyHealthCheck); laid.HealthCheck.Type != ProbeTCP || file != "a.toml" {
		t.Errorf("got %+v from %s, want the service's own check", laid.HealthCheck, file)
	}
	udp := override("shop/web", 2, withPorts(Port{Protocol: UDP, Port: 53}), KeyPorts)
	if web().WithOverrides(IndexOverrides([]Override{dns, udp})).HealthCheck == nil {
		t.Error("the check was not judged by the overridden ports")
	}
	dns.Pattern = "shop/web"
	if problems, _ := web().WithOverrides(IndexOverrides([]Override{dns})).Validate(); len(problems) != 1 || problems[0].File != "settings.toml" {
		t.Errorf("an exact override that cannot probe gives %v", problems)
	}
}
