package tracer

import (
	"testing"

	"stillproxy/render"
)

// Branches differ in weight, so the rules that pick among them do not take equal shares.
func TestAHashBelowAConstantTakesThatShare(t *testing.T) {
	r := &Rule{Chain: &Chain{Role: render.RolePick}}
	r.byProgram("4,32 0 0 12,53 1 0 1073741824,6 0 0 1,6 0 0 0")
	if r.spreads || r.skips != 0.75 || len(r.hashes) != 1 {
		t.Errorf("it skips %v, spreads %v, and has %d hashes", r.skips, r.spreads, len(r.hashes))
	}
}
