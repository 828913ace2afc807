package services

import (
	"reflect"
	"slices"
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
		if o := (Override{Pattern: pattern}); err != nil || o.covers(Name{"shop", "web"}) != want {
			t.Errorf("%q: %v, want a match to be %v", text, err, want)
		}
	}
	for _, text := range []string{"", "shop/", "*/*/*", "shop/we?", "shop/[a-z]", "Shop/*"} {
		if _, err := ParsePattern(text); err == nil {
			t.Errorf("%q is taken", text)
		}
	}
}

func TestWithoutAMatchTheServiceKeepsItsPointer(t *testing.T) {
	if s := web(); s.WithOverrides([]Override{override("other/*", 1, headless, KeyClusterIP)}) != s {
		t.Error("it was copied")
	}
}

func TestEveryKeyCanBeOverriddenAndTheOriginalStays(t *testing.T) {
	s := &Service{Name: web().Name}
	values := web(everything, func(s *Service) { s.Headless, s.ExternalName = true, "a" })
	laid := s.WithOverrides([]Override{override("shop/web", 1, func(v *Service) { *v = *values }, allKeys[1:]...)})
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
			laid := web().WithOverrides(list)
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
	laid := web(withCheck(ProbeTCP, nil)).WithOverrides([]Override{dns})
	if file, _ := laid.Origin.At(KeyHealthCheck); laid.HealthCheck.Type != ProbeTCP || file != "a.toml" {
		t.Errorf("got %+v from %s, want the service's own check", laid.HealthCheck, file)
	}
	udp := override("shop/web", 2, withPorts(Port{Protocol: UDP, Port: 53}), KeyPorts)
	if web().WithOverrides([]Override{dns, udp}).HealthCheck == nil {
		t.Error("the check was not judged by the overridden ports")
	}
	dns.Pattern = "shop/web"
	if problems, _ := web().WithOverrides([]Override{dns}).Validate(); len(problems) != 1 || problems[0].File != "settings.toml" {
		t.Errorf("an exact override that cannot probe gives %v", problems)
	}
}
