package render

import (
	"maps"
	"strings"
	"testing"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

func TestFirstStepHoldsTheFilterRulesOfBothBits(t *testing.T) {
	withBit := func(bit uint8) *Renderer {
		host := nodeA()
		host.MarkBit = bit
		return rendererOf(services.IPv4, catalogOf(t, "[services.web]\ncluster_ip = '172.21.1.1'\nports = 80"), host)
	}
	old, r := withBit(14), withBit(9)
	first, _ := r.Split(Change{old.Rules(), r.Rules()})
	if !maps.Equal(first.After[NAT], r.Rules()[NAT]) {
		t.Fatalf("the nat table is %v", first.After[NAT])
	}
	for _, set := range []RuleSet{old.Rules(), r.Rules()} {
		for name, body := range set[Filter] {
			for rule := range strings.Lines(body) {
				if !strings.Contains(first.After[Filter][name], rule) {
					t.Errorf("%s lacks %s", name, rule)
				}
			}
		}
	}
	halfWritten := RuleSet{Filter: first.After[Filter], NAT: old.Rules()[NAT]}
	if again, _ := r.Split(Change{halfWritten, r.Rules()}); !maps.Equal(again.After[Filter], first.After[Filter]) {
		t.Errorf("a second try gives %v", again.After[Filter])
	}
}

// Guarding that bit would refuse the connections of whoever uses it.
func TestFirstStepIgnoresABitThatWasEditedIn(t *testing.T) {
	r := rendererOf(services.IPv4, nil, nodeA())
	have := r.Rules()
	have[NAT][chainMasq] = "-j MARK --set-xmark 0x1/0x1\n"
	if _, second := r.Split(Change{have, r.Rules()}); len(second.After[Filter]) > 0 {
		t.Errorf("the second step writes %v", second.After[Filter])
	}
}

func TestFirewallStaysOpenForAnOldNodePortUntilTheSecondStep(t *testing.T) {
	at := func(port string) *plan.Plan {
		text := "[services.web]\ncluster_ip = '172.21.1.1'\nports = [{ port = 80, node_port = " + port + " }]"
		return plan.New(services.IPv4, catalogOf(t, text), nil, nodeA())
	}
	from := at("30001")
	r := New(from, Options{OpeningsOnly: true})
	kernel := r.Rules()
	first, second := r.Split(r.Apply(at("30002").Since(from)))
	for i, step := range []Change{first, second} {
		apply(t, kernel, step)
		if text := string(kernel.Text()); !strings.Contains(text, "30002") || strings.Contains(text, "30001") != (i == 0) {
			t.Errorf("step %d leaves\n%s", i+1, text)
		}
	}
}
