package reloads

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// reboot leaves the kernel empty, as a new boot does.
func (n *node) reboot() {
	n.t.Helper()
	n.stop()
	labtest.Stillproxy(n.t, n.Host, "cleanup")
}

func TestStartWithInvalidOrMissingFiles(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.set(noPolls + "masquerade_all = true\nsources = [\"services.d\", \"named\"]")
		n.write(webFile, n.service(1, "b1"))
		n.write("named", n.service(2, "b2"))
		n.start()
		revision := n.reports().Revision

		n.reboot()
		n.set("masquerade_all = yes please")
		n.write(webFile, typo)
		n.remove("named")
		n.start()
		n.stillReaches(1, "b1:8080/rewritten")
		n.stillReaches(2, "b2:8080/rewritten")
		if got := n.reports("stillproxy.toml", "web.toml:2", "named:0").Revision; got != revision {
			t.Errorf("the revision is %s, want %s", got, revision)
		}

		// With nothing valid or remembered, the kernel is left as it is.
		stop := n.untouched(1, 2)
		n.daemon.Kill()
		n.check(os.RemoveAll(n.StateDir()), os.RemoveAll(n.RunDir()))
		n.set(noPolls)
		writes := n.recordWrites()
		n.start()
		n.reloadFails("web.toml:2")
		if got := writes(); len(got) > 0 {
			t.Errorf("the kernel was written to: %q", got)
		}
		stop()

		// With nothing remembered, what is valid is applied.
		n.reboot()
		n.write("services.d/valid.toml", n.service(3, "b1"))
		n.start()
		n.stillReaches(3, "b1")
		n.stillReaches(1, "refused")
	})
}

// provesRemembered wants service 1 to come back from the state directory alone.
func (n *node) provesRemembered(pod string) {
	n.t.Helper()
	n.reboot()
	n.write(webFile, typo)
	n.start()
	n.stillReaches(1, pod)
}

func TestDamagedStateIsWrittenAgain(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.service(1, "b1"))
		n.start()
		stop := n.untouched(1)
		n.stop()
		n.shell("find '" + n.StateDir() + "' -type f -exec truncate -s 30 {} +")
		n.start()
		n.reports()
		if out := labtest.Stillproxy(t, n.Host, "status", "--json"); !strings.Contains(out, "state_dir was damaged") {
			t.Errorf("no warning:\n%s", out)
		}
		stop()
		n.provesRemembered("b1")
	})
}

func TestFullOrReadOnlyStateStopsNoChange(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		labtest.NeedTools(t, "unshare", "nsenter", "mount")
		// The small file system exists for the daemon alone, and goes with it.
		n.check(os.MkdirAll(n.StateDir(), 0o700))
		n.wrapDaemon(labtest.Binary(t), fmt.Sprintf(
			`exec unshare --mount --propagation private sh -ec 'mount -t tmpfs -o size=256k tmpfs "$0"; exec "$@"' '%s' "$@"`, n.StateDir()))
		inState := func(script string) string {
			return n.shell(fmt.Sprintf(`nsenter --mount --target %d sh -ec 'cd "$0"; %s' '%s'`, n.daemon.PID(), script, n.StateDir()))
		}
		n.write(webFile, n.service(1, "b1"))
		n.start()
		defer n.steady(1)()

		for _, fault := range []struct{ cause, fix, problem, pod string }{
			{"head -c 300k /dev/zero >filler || true", "rm filler", "no space left", "b2"},
			{`mount -o remount,ro "$0"`, `mount -o remount,rw "$0"`, "read-only", "a2"},
		} {
			labtest.Stillproxy(t, n.Host, "reload")
			inState(fault.cause)
			n.write(webFile, n.service(1, fault.pod))
			n.reaches(1, fault.pod)
			n.reports("cannot be saved in state_dir", fault.problem)
			inState(fault.fix)
			n.reports()
			if stored := inState("cat content/*"); !strings.Contains(stored, n.service(1, fault.pod)) {
				t.Errorf("the change was not saved afterwards:\n%s", stored)
			}
		}
	})
}

func TestBlockOutlastsARestartWithAFullStateDirectory(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("services.d/other.toml", n.service(40, "b2"))
		n.start()
		n.stop()
		// A file in the way fails each write, as a full disk does.
		n.check(os.RemoveAll(n.StateDir()+"/content"), os.WriteFile(n.StateDir()+"/content", nil, 0o600))
		n.write(webFile, n.services(1, 30, "b1"))
		n.start()
		n.reaches(30, "b1")
		n.remove(webFile)
		n.reports("guard blocked", "cannot be saved")
		n.stop()
		n.start()
		n.reports("guard blocked", "cannot be saved")
		n.stillReaches(1, "b1")
		n.stillReaches(30, "b1")
	})
}

func TestPipesInPlaceOfStoredFilesHangNoStart(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.service(1, "b1"))
		n.start()
		n.stop()
		n.shell(fmt.Sprintf(`cd '%s'; for f in $(find . '%s' ! -type d) rollback.gz health.json names.json lookups.json; do rm -f $f; mkfifo $f; done`,
			n.StateDir(), n.RunDir()))
		n.start()
		n.write(webFile, n.service(1, "b2"))
		n.reaches(1, "b2")
	})
}
