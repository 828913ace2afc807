package iptables

import (
	"os"
	"path/filepath"
	"testing"

	"stillproxy/internal/testing/lab"
)

func TestTimeLimitGrowsWithTheRulesOfOthers(t *testing.T) {
	dir := t.TempDir()
	script := "#!/bin/sh\necho '*nat'; yes -- '-A KUBE-SERVICES -j RETURN' | head -n 5000; echo COMMIT\n"
	if err := lab.WriteProgram(filepath.Join(dir, "iptables-save"), []byte(script)); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	tools := &Tools{runner: &Runner{Rules: 10}}
	if _, err := tools.Save(t.Context()); err != nil || tools.runner.Rules < 5000 {
		t.Errorf("the limit is that of %d rules, %v", tools.runner.Rules, err)
	}
}
