package explain

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestEachWarningHasItsCodeBesideIt(t *testing.T) {
	var f Flow
	f.warn(foreignRule, "one")
	f.warn(foreignRule, "one")
	f.warn(unjudgedRules, "two")
	const want = `"warnings":["one","two"],"warning_codes":["foreign-rule","unjudged"]`
	if text, err := json.Marshal(f); err != nil || !strings.Contains(string(text), want) {
		t.Errorf("got %s, %v", text, err)
	}
}
