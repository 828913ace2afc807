package iptables

import (
	"os"
	"path/filepath"
	"testing"

	"stillproxy/services"
)

func TestFailingRestoreIsNotTakenForOneWithoutWait(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	for name, script := range map[string]string{"iptables": "echo iptables v1.4.21", "iptables-restore": `[ -e "$0.works" ]`} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+script+"\n"), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := new(Runner).Open(t.Context(), services.IPv4); err == nil {
		t.Error("a failure is taken for an answer")
	}
	if err := os.WriteFile(filepath.Join(dir, "iptables-restore.works"), nil, 0o644); err != nil {
		t.Fatal(err)
	}
	if tools, err := new(Runner).Open(t.Context(), services.IPv4); err != nil || !tools.restoreLocks {
		t.Errorf("got %+v, %v", tools, err)
	}
}
