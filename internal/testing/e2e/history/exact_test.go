package history

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func thirty() (text string) {
	for i := 10; i < 40; i++ {
		text += service(fmt.Sprint("s", i), i, 8080, b1)
	}
	return text
}

// startWithAGoodEdit leaves service 1 at b2. No rollback of a later change may undo that.
func (n *node) startWithAGoodEdit() {
	n.t.Helper()
	n.write("good.toml", service("good", 1, 8080, b1))
	n.start()
	n.write("good.toml", service("good", 1, 8080, b2))
	n.says("reload", 0)
}

func TestRollbackOfAForcedRemoval(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("many.toml", thirty())
		n.startWithAGoodEdit()
		for _, remove := range []func(){
			func() { labtest.Check(t, n.RemoveSource("many.toml")) },
			func() { n.write("many.toml", "# emptied\n") },
		} {
			remove()
			n.says("reload", 1, "mass-removal guard")
			n.says("rollback", 1, "was blocked")
			n.stop()
			n.start()
			n.says("reload --force", 0)
			labtest.Expect(t, n.lab.A1, flow(39), "refused")
			n.stop()
			if shown := n.says("history --show "+n.last("s39"), 0); shown != thirty() {
				t.Errorf("history --show gave:\n%s", shown)
			}
			n.start()
			n.says("rollback", 0, "default/s10: added", "!default/good")
			labtest.Expect(t, n.lab.A1, flow(39), "b1")
			labtest.Expect(t, n.lab.A1, flow(1), "b2")
			n.write("many.toml", thirty())
			n.says("reload", 0)
		}
	})
}

func TestRollbackOfAnEditThatTheDiskHadNoRoomFor(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		labtest.NeedTools(t, "unshare", "mount")
		// The small file system exists for the daemon alone, and goes with it.
		wrapper := fmt.Sprintf(`#!/bin/sh -e
[ "$1" = run ] || exec '%s' "$@"
exec unshare --mount --propagation private sh -ec 'mount -t tmpfs -o size=256k tmpfs "$0"; exec "$@"' '%s' '%[1]s' "$@"
`, labtest.Binary(t), n.StateDir())
		labtest.Check(t, os.MkdirAll(n.StateDir(), 0o700), lab.WriteProgram(n.Path("wrapper"), []byte(wrapper)))
		n.UseBinary(n.Path("wrapper"))
		n.write("web.toml", service("web", 2, 8080, b1))
		n.startWithAGoodEdit()
		filler := fmt.Sprintf("/proc/%d/root%s/filler", n.daemon.PID(), n.StateDir())
		for round, freeFirst := range []bool{true, false} {
			n.says("history", 0) // this waits until all is saved
			if err := os.WriteFile(filler, make([]byte, 300<<10), 0o600); !errors.Is(err, syscall.ENOSPC) {
				t.Fatalf("the disk is not full: %v", err)
			}
			n.write("web.toml", service("web", 2, 8001+round, b1))
			n.reaches(2, "refused")
			n.soon("status", "degraded", "no space left")
			if freeFirst {
				labtest.Check(t, os.Remove(filler))
			} else {
				n.says("history web", 0, "target_port 8080 → 8002")
			}
			n.says("rollback", 0, "→ 8080", "!default/good")
			labtest.Expect(t, n.lab.A1, flow(2), "b1")
			labtest.Expect(t, n.lab.A1, flow(1), "b2")
			labtest.Check(t, os.RemoveAll(filler))
			n.write("web.toml", service("web", 2, 8080, b1))
			n.soon("status", "state ok")
		}
	})
}

func TestRollbackRefusesWhenTheHistoryMissedTheLastChange(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("web.toml", service("web", 2, 8080, b1))
		n.startWithAGoodEdit()
		// Only the history cannot be written, and a restart loses what waits.
		blocker := filepath.Join(n.StateDir(), "history", fmt.Sprint(len(n.history())+1, ".gz"))
		labtest.Check(t, os.MkdirAll(filepath.Join(blocker, "in the way"), 0o700))
		n.write("web.toml", service("web", 2, 8008, b1))
		n.reaches(2, "refused")
		n.soon("status", "degraded", "the history cannot be saved")
		n.stop()
		labtest.Check(t, os.RemoveAll(blocker))
		n.start()
		n.says("rollback", 1, "the history missed it")
		n.says("rollback --since 10m", 1, "the history missed it")
		labtest.Expect(t, n.lab.A1, flow(1), "b2")

		n.write("good.toml", service("good", 1, 8080, b1))
		n.says("reload", 0)
		n.stop()
		n.write("web.toml", service("web", 2, 8009, b1))
		n.says("apply", 0)
		n.start()
		n.says("rollback", 1, "the history missed it")
		labtest.Expect(t, n.lab.A1, flow(1), "b1")
	})
}

func TestRollbackOfADeploy(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		deploy := func(target int, each func()) {
			for i := 1; i <= 5; i++ {
				n.write(fmt.Sprint(i, ".toml"), service(fmt.Sprint("s", i), i, target, b1))
				each()
			}
		}
		deploy(8080, func() {})
		n.write("export.json", export(b1, 10, 10))
		n.start()
		n.says("rollback --since 10m", 1, "no change to a file")
		deploy(8008, func() { n.says("reload", 0) })
		n.write("1.toml", service("s1", 1, 8009, b1))
		n.write("new.toml", service("new", 6, 8080, b1))
		n.write("export.json", export(b2, 10, 10))
		n.reaches(10, "b2")

		n.says("rollback --since 0s", 1, "no change to a file")
		for _, wrong := range []string{"--since=", "--since 10", "--since 10m 2", "--since 10m --end"} {
			n.says("rollback "+wrong, 2)
		}
		for range 2 {
			n.says("rollback --since 10m", 0, "to before change 2")
			for i := 1; i <= 5; i++ {
				labtest.Expect(t, n.lab.A1, flow(i), "b1")
			}
			labtest.Expect(t, n.lab.A1, flow(6), "refused")
			labtest.Expect(t, n.lab.A1, flow(10), "b2")
		}
		deploy(8080, func() {})
		labtest.Check(t, n.RemoveSource("new.toml"))
		n.says("reload", 0)
	})
}

func TestRollbackChangesNoOtherService(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write("web.toml", service("web", 2, 8080, b1))
		n.start()
		// An export has taken the address since.
		n.write("web.toml", service("web", 3, 8080, b1))
		n.says("reload", 0)
		n.write("export.json", export(b2, 2, 2))
		n.reaches(2, "b2")
		n.says("rollback", 1, "nothing was rolled back", "default/k2")
		n.says("status", 0)

		// An export's service waits for the address that the change took.
		n.write("new.toml", service("new", 4, 8080, b1))
		n.says("reload", 0)
		n.write("export.json", export(b2, 4, 4))
		n.says("reload", 1)
		n.says("rollback", 1, "default/k4, which it did not touch")
		labtest.Expect(t, n.lab.A1, flow(4), "b1")
		n.says("rollback "+n.last("new"), 0, "default/k4: added")
	})
}

// A daemon of the last release ignores a field that it does not know, and refuses such a verb.
func TestSinceIsNoPlainRollbackToAnOlderDaemon(t *testing.T) {
	t.Parallel()
	n := &node{t: t, Host: labtest.New(t, lab.Options{Backend: lab.Native}).NodeA}
	n.set("")
	labtest.Check(t, os.MkdirAll(n.RunDir(), 0o755))
	listener, err := net.Listen("unix", filepath.Join(n.RunDir(), "control.sock"))
	labtest.Check(t, err)
	defer func() { _ = listener.Close() }()
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			var request struct{ Verb string }
			_ = json.NewDecoder(conn).Decode(&request)
			answer := `{"report":{},"undone":{"change":1,"files":["other.toml"]}}`
			if !strings.EqualFold(request.Verb, "rollback") {
				answer = `{"error":"the running daemon does not know it: restart it"}`
			}
			_, _ = fmt.Fprintln(conn, answer)
			_ = conn.Close()
		}
	}()
	n.says("rollback", 0, "other.toml")
	n.says("rollback --since 10m", 1, "restart it")
}
