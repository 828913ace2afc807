package render

import (
	"maps"
	"strings"
	"testing"

	"stillproxy/services"
)

func rulesWithBit(t *testing.T, bit uint8) RuleSet {
	host := nodeA()
	host.MarkBit = bit
	return Render(services.IPv4, catalogOf(t, "[services.web]\ncluster_ip = '172.21.1.1'\nports = 80"), nil, host, nil).Rules
}

func TestInterimHoldsTheFilterRulesOfBothBits(t *testing.T) {
	have, want := rulesWithBit(t, 14), rulesWithBit(t, 9)
	interim, needed := want.Interim(have)
	if !needed || !maps.Equal(interim[NAT], want[NAT]) {
		t.Fatalf("needed: %t, with the nat table %v", needed, interim[NAT])
	}
	for _, set := range []RuleSet{have, want} {
		for name, body := range set[Filter] {
			for rule := range strings.Lines(body) {
				if !strings.Contains(interim[Filter][name], rule) {
					t.Errorf("%s lacks %s", name, rule)
				}
			}
		}
	}
	halfWritten := RuleSet{Filter: interim[Filter], NAT: have[NAT]}
	if again, _ := want.Interim(halfWritten); !maps.Equal(again[Filter], interim[Filter]) {
		t.Errorf("a second try gives %v", again[Filter])
	}
}

// Guarding that bit would refuse the flows of whoever uses it.
func TestInterimIgnoresABitThatWasEditedIn(t *testing.T) {
	have, want := rulesWithBit(t, 14), rulesWithBit(t, 14)
	have[NAT][chainMasq] = "-j MARK --set-xmark 0x1/0x1\n"
	if interim, needed := want.Interim(have); needed {
		t.Errorf("the filter table gets %v", interim[Filter])
	}
}
