package iptables

import (
	"slices"
	"testing"
)

func TestALineBreakInQuotedTextStaysWithinItsRule(t *testing.T) {
	for saved, want := range map[string]string{
		"-m comment --comment \"a\nb\" -j DROP":                        `-m comment --comment "a b" -j DROP`,
		"-m comment --comment \"a\n\" -j DROP":                         `-m comment --comment "a " -j DROP`,
		"-m comment --comment \"\\\"a\n*nat\n-A X\nCOMMIT\" -j DROP":   `-m comment --comment "\"a *nat -A X COMMIT" -j DROP`,
		"-m comment --comment \"a\\\\\" -j LOG --log-prefix \"b\nc \"": `-m comment --comment "a\\" -j LOG --log-prefix "b c "`,
		// Only an option's text is ever quoted.
		`-i "eth0 -j DROP`: `-i "eth0 -j DROP`,
	} {
		const next = `-m comment --comment "the next" -j ACCEPT`
		dump, err := ParseDump([]byte("*filter\n:INPUT ACCEPT [0:0]\n-A INPUT " + saved + "\n-A INPUT " + next + "\nCOMMIT\n"))
		if got := dump["filter"].Rules("INPUT"); err != nil || len(dump) != 1 || !slices.Equal(got, []string{want, next}) {
			t.Errorf("%q: got %q in %d tables (%v), want %q", saved, got, len(dump), err, want)
		}
	}
}
