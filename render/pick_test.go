package render

import (
	"math/rand/v2"
	"strings"
	"testing"

	"stillproxy/internal/plan"
	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/services"
)

// Listing a chain that is not there fails, and with it the whole count.
func TestPicksNameEveryChainAndRuleThatCounts(t *testing.T) {
	catalog := churn.NewWorld(rand.New(rand.NewPCG(5, 5)), 200).Step()
	for _, family := range services.Families() {
		p := plan.New(family, catalog, nil, nodeA())
		nat := New(p, Options{}).Rules()[NAT]
		for s := range p.Services() {
			for chain, targets := range Picks(s) {
				if nat[chain] == "" {
					t.Errorf("%s of %s is not in the %s rules", chain, s.Name, family)
				}
				for rule := range strings.Lines(nat[chain]) {
					if strings.HasPrefix(rule, "-p ") && !strings.Contains(rule, chainRefuse) && !targets[LastWord(rule)].IsValid() {
						t.Errorf("no target is known for %s", rule)
					}
				}
				delete(nat, chain)
			}
		}
		for chain := range nat {
			if role, _ := RoleOf(chain); role == RolePick || role == RolePickLocal {
				t.Errorf("%s is not counted", chain)
			}
		}
	}
}
