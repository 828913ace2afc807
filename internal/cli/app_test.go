package cli

import (
	"strings"
	"testing"
)

func TestNoCommandTakesAnEmptySource(t *testing.T) {
	tried := 0
	for _, cmd := range rootCommand(new(app)).Commands() {
		if !strings.Contains(cmd.Use, "SOURCE") {
			continue
		}
		if tried++; cmd.ValidateArgs([]string{"web.toml", ""}) == nil || cmd.ValidateArgs([]string{"web.toml"}) != nil {
			t.Errorf("%s does not refuse just the empty SOURCE", cmd.Name())
		}
	}
	if tried == 0 {
		t.Error("no command takes a SOURCE")
	}
}
