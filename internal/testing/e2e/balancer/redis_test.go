package balancer

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// startRedis returns a function that gives a command to the new server.
func startRedis(t *testing.T, l *lab.Lab, n byte, flags ...string) func(command string) string {
	h, err := l.AddHost(fmt.Sprint("redis", n), n)
	labtest.Check(t, err)
	flags = append(flags, "--dir", h.Path(), "--save", "", "--protected-mode", "no", "--repl-diskless-sync-delay", "0")
	labtest.Check(t, h.Command("redis-server", flags...).Start())
	var conn net.Conn
	labtest.Eventually(t, func() (err error) {
		conn, err = h.Dial("tcp", "127.0.0.1:6379")
		return err
	})
	t.Cleanup(func() { conn.Close() })
	return func(command string) string {
		reply, err := exchange(conn, command+"\r\n")
		labtest.Check(t, err)
		return strings.TrimSpace(reply)
	}
}

func TestRedisExampleFollowsThePrimary(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "redis-server")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		first, second := startRedis(t, l, 60), startRedis(t, l, 61, "--replicaof", "10.62.66.60", "6379")
		labtest.Check(t, l.NodeA.CopyConfig(labtest.Root("examples", "redis")))
		labtest.Start(t, l.NodeA)
		acknowledged := 0
		write := func() net.Conn {
			conn, err := l.NodeA.Dial("tcp", "172.21.1.1:6379")
			labtest.Check(t, err)
			t.Cleanup(func() { conn.Close() })
			acknowledged++
			if reply, err := exchange(conn, "INCR rows\r\n"); reply != fmt.Sprintf(":%d\r\n", acknowledged) {
				t.Fatalf("write %d: %q, %v", acknowledged, reply, err)
			}
			return conn
		}
		// From the first moment, none reaches the replica.
		for range 20 {
			write()
		}
		open := write()
		labtest.Eventually(t, func() error {
			if rows := second("GET rows"); !strings.HasSuffix(rows, "\n21") {
				return fmt.Errorf("the replica has %q", rows)
			}
			return nil
		})

		first("REPLICAOF 10.62.66.61 6379")
		// Redis itself turns these away, and would for ever.
		turnedAway := 0
		labtest.Eventually(t, func() error {
			reply, err := exchange(open, "INCR rows\r\n")
			if errors.Is(err, syscall.ECONNRESET) {
				return nil
			}
			turnedAway++
			return fmt.Errorf("the old primary's client got %q, %w", reply, err)
		})
		t.Logf("%d writes met the demoted primary", turnedAway)
		labtest.Expect(t, l.NodeA, lab.TCP("172.21.1.1:6379"), "refused")
		second("REPLICAOF NO ONE")
		awaitHealth(t, l, "redis", " up ")
		// The count goes on, so no acknowledged write was lost.
		for range 20 {
			write()
		}
	})
}
