// Package centos_test shows stillproxy the /proc and /sys of a CentOS 7 kernel, and
// watches what it asks of the real one.
package centos_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const (
	centos71 = "3.10.0-229.el7.x86_64"
	centos79 = "3.10.0-1160.el7.x86_64"

	services = `[services.web]
cluster_ip = "172.21.1.1"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.130"]
`
)

var web = lab.TCP("172.21.1.1:80")

// pretend gives the node's stillproxy a kernel release and its loaded modules. strace
// writes each netlink request to the node's files calls.*.
func pretend(t *testing.T, node *lab.Host, release string, modules ...string) {
	t.Helper()
	labtest.NeedTools(t, "unshare", "mount", "strace")
	labtest.Check(t, os.WriteFile(node.Path("osrelease"), []byte(release+"\n"), 0o644))
	for _, name := range append(modules, "nfnetlink", "br_netfilter") {
		labtest.Check(t, os.MkdirAll(node.Path("modules", name), 0o755))
		labtest.Check(t, os.WriteFile(node.Path("modules", name, "initstate"), []byte("live\n"), 0o644))
	}
	const script = `#!/bin/sh
exec unshare --mount sh -ec '
	mount --bind "$0/osrelease" /proc/sys/kernel/osrelease
	mount --bind "$0/modules" /sys/module
	exec strace -D -f --seccomp-bpf -qq -e trace=sendto,sendmsg -e signal=none -o "$0/calls.$$" "$@"
' %q %q "$@"
`
	wrapper := node.Path("stillproxy")
	labtest.Check(t, os.RemoveAll(wrapper))
	labtest.Check(t, lab.WriteProgram(wrapper, fmt.Appendf(nil, script, node.Path(), labtest.StaticBinary(t))))
	node.UseBinary(wrapper)
}

// Any request or batch for nftables makes a kernel load nf_tables.
var loadsNFTables = regexp.MustCompile(`NFNL_SUBSYS_NFTABLES.{0,40}`)

// nftablesCall returns such a call from those made so far, if any.
func nftablesCall(t *testing.T, node *lab.Host) string {
	t.Helper()
	files, _ := filepath.Glob(node.Path("calls.*"))
	for _, file := range files {
		calls, err := os.ReadFile(file)
		labtest.Check(t, err)
		if call := loadsNFTables.Find(calls); call != nil {
			return string(call)
		}
	}
	return ""
}

func says(t *testing.T, node *lab.Host, command, want string) {
	t.Helper()
	if r := node.Stillproxy(strings.Fields(command)...); !strings.Contains(r.Stdout+r.Stderr, want) {
		t.Errorf("%s: want %q in\n%s%s", command, want, r.Stdout, r.Stderr)
	}
}

func TestLegacyHostNeverLoadsNFTables(t *testing.T) {
	t.Parallel()
	l := labtest.New(t, lab.Options{Backend: lab.Legacy})
	node := l.NodeA
	pod, err := l.A1.PID()
	labtest.Check(t, err, node.WriteSource("web.toml", services))
	pretend(t, node, centos79)
	loadsNothing := func(what string) {
		t.Helper()
		if call := nftablesCall(t, node); call != "" {
			t.Fatalf("%s would load nf_tables: %s", what, call)
		}
	}
	run := func(commands ...string) {
		t.Helper()
		for _, command := range commands {
			labtest.Stillproxy(t, node, strings.Fields(command)...)
			loadsNothing(command)
		}
	}

	run("check", "render", "apply", "diff")
	daemon := labtest.Start(t, node)
	labtest.Expect(t, l.A1, web, "b1:8080/kept")
	run("reload", "status", "explain web --probe", fmt.Sprint("explain web --netns ", pod))
	says(t, node, "doctor --json", `"findings"`)
	loadsNothing("doctor")
	labtest.Check(t, daemon.Stop())
	run("cleanup --kube-proxy", "cleanup")

	pretend(t, node, centos71)
	says(t, node, "trace 172.21.1.1:80 --for 100ms", centos71+" is too old")
	loadsNothing("trace")

	// Once something else has loaded it, a table of nftables mode may be there.
	pretend(t, node, centos79, "nf_tables")
	labtest.Stillproxy(t, node, "cleanup")
	labtest.Eventually(t, func() error {
		if nftablesCall(t, node) == "" {
			return errors.New("cleanup has not looked for a table, or strace does not show it")
		}
		return nil
	})
}

func TestNFTablesModeOnAnOldKernelSaysToUseIPTables(t *testing.T) {
	t.Parallel()
	node := labtest.New(t, lab.Options{Backend: lab.Native}).NodeA
	labtest.Check(t, node.WriteSource("web.toml", services))
	pretend(t, node, centos79, "nf_tables")
	const advice = `set proxy_mode = "iptables"`
	says(t, node, "doctor", advice)

	// The errno of this refusal has other advice on a new kernel.
	_, unblock, err := node.BlockWrites()
	labtest.Check(t, err)
	says(t, node, "apply", advice)
	labtest.Check(t, unblock())

	// A vendor's kernel may have all that is needed.
	labtest.Stillproxy(t, node, "apply")
	if r := node.Stillproxy("doctor"); strings.Contains(r.Stdout, advice) {
		t.Errorf("nftables mode works, and doctor says\n%s", r.Stdout)
	}
}
