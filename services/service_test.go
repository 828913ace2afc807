package services

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
)

var ip = netip.MustParseAddr

func ips(texts ...string) (list []netip.Addr) {
	for _, text := range texts {
		list = append(list, ip(text))
	}
	return list
}

func ranges(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

type edit = func(*Service)

// web returns a valid service, after the edits.
func web(edits ...edit) *Service {
	s := &Service{
		Name:       Name{"shop", "web"},
		ClusterIPs: ips("10.0.0.1"),
		Ports:      []Port{{Name: "http", Port: 80, TargetPort: 8080}},
		Endpoints:  []Endpoint{{Address: ip("10.1.0.1")}, {Address: ip("10.1.0.2")}},
		Origin:     Origin{File: "a.toml", Line: 1},
	}
	for _, e := range edits {
		e(s)
	}
	return s
}

func withPorts(ports ...Port) edit { return func(s *Service) { s.Ports = ports } }

func withEndpoints(list ...Endpoint) edit { return func(s *Service) { s.Endpoints = list } }

func withCheck(t ProbeType, change func(*HealthCheck)) edit {
	return func(s *Service) {
		h := DefaultHealthCheck(t)
		if s.HealthCheck = &h; change != nil {
			change(&h)
		}
	}
}

func TestParseName(t *testing.T) {
	longest := strings.Repeat("a", 63)
	for text, want := range map[string]string{"web": "default/web", "shop/web-1": "shop/web-1", longest: "default/" + longest} {
		if got, err := ParseName(text); err != nil || got.String() != want {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "/", "shop/", "/web", "a/b/c", "Web", "a_b", "a.b", "-a", "a-", "é", "a b", `a"`, longest + "a"} {
		if _, err := ParseName(text); err == nil {
			t.Errorf("%q is taken", text)
		}
	}
}

func TestNamesAreJSONText(t *testing.T) {
	var back Name
	data, err := json.Marshal(Name{"shop", "web"})
	if err != nil || string(data) != `"shop/web"` || json.Unmarshal(data, &back) != nil || back != (Name{"shop", "web"}) {
		t.Errorf("got %s, %v, %v", data, back, err)
	}
}

func TestWordsAreReadInAnyCase(t *testing.T) {
	checkWords(t, ParseProtocol, TCP, UDP, SCTP)
	checkWords(t, ParsePolicy, PolicyCluster, PolicyLocal)
	checkWords(t, ParseAffinity, AffinityNone, AffinityClientIP)
	checkWords(t, ParseState, Ready, Draining, Down)
	checkWords(t, ParseProbeType, ProbeTCP, ProbeHTTP, ProbeHTTPS, ProbeDNS)
}

func checkWords[T comparable](t *testing.T, parse func(string) (T, error), words ...T) {
	t.Helper()
	_, refusal := parse("odd")
	for _, word := range words {
		if got, err := parse(" " + strings.ToUpper(fmt.Sprint(word))); err != nil || got != word {
			t.Errorf("%v is read as %v, %v", word, got, err)
		}
		if refusal == nil || !strings.Contains(refusal.Error(), fmt.Sprint(word)) {
			t.Errorf("the refusal %v does not offer %v", refusal, word)
		}
	}
}

func TestPortLabelsTellUnnamedPortsApart(t *testing.T) {
	s := web(withPorts(Port{Port: 80}, Port{Port: 81}, Port{Name: "a", Port: 82}, Port{Protocol: UDP, Port: 53}))
	if got, want := s.PortLabels(), []string{"80", "81", "a", ""}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAProblemIsOneLine(t *testing.T) {
	for want, p := range map[string]conditions.Condition{
		`"a\x9b2J.toml": wrong`:           {File: "a\x9b2J.toml", Message: "wrong"},
		"é.toml:3: service shop/web: bad": {File: "é.toml", Line: 3, Service: "shop/web", Message: "bad"},
		"a.db: bad":                       {File: "a.db", Message: "bad"},
		`"a\nb": "\x1b"`:                  {File: "a\nb", Message: "\x1b"},
	} {
		if got := p.Error(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
