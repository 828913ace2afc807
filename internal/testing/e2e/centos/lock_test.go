package centos_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// A kernel without SELinux keeps a label as any other attribute.
func TestTheLockFileGetsThePolicysLabel(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat("/sys/fs/selinux/enforce"); err == nil {
		t.Skip("under SELinux, a new file inherits the label of the test's directory")
	}
	const (
		attribute = "security.selinux"
		policys   = "system_u:object_r:iptables_var_run_t:s0"
		chosen    = "system_u:object_r:container_file_t:s0"
	)
	for _, c := range []struct {
		name, before, want string
		heldByUser         bool
	}{
		{name: "missing", want: policys},
		{name: "left by an earlier release", before: "system_u:object_r:var_run_t:s0", want: policys},
		{name: "labelled by the operator", before: chosen, want: chosen},
		{name: "replaced", before: chosen, want: policys, heldByUser: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			node := labtest.NewHost(t, lab.Legacy)
			lock := node.LockFile()
			labtest.Check(t, os.RemoveAll(lock), node.WriteSource("web.toml", services))
			if c.before != "" {
				labtest.Check(t, os.WriteFile(lock, nil, 0o644), unix.Setxattr(lock, attribute, []byte(c.before), 0))
			}
			if c.heldByUser {
				holdAsNobody(t, node, lock)
			}
			labtest.Stillproxy(t, node, "apply")
			label := make([]byte, 256)
			_, _ = unix.Getxattr(lock, attribute, label)
			if got := unix.ByteSliceToString(label); got != c.want {
				t.Errorf("the label is %q, want %q", got, c.want)
			}
		})
	}
}

func holdAsNobody(t *testing.T, node *lab.Host, lock string) {
	labtest.NeedTools(t, "setpriv", "flock")
	labtest.Check(t, os.Chmod(lock, 0o644))
	holder := node.Command("sh", "-c", `exec setpriv --reuid 65534 flock --no-fork /dev/stdin sleep 600 <"$0"`, lock)
	labtest.Check(t, holder.Start())
	t.Cleanup(func() { _, _ = holder.Process.Kill(), holder.Wait() })
	labtest.Eventually(t, func() error { return node.Run("sh", "-c", `! flock --nonblock "$0" true`, lock) })
}
