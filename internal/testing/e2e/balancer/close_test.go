package balancer

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// The role is asked at a port of its own, so a demoted server goes on answering as before.
const (
	roleCheck = `health_check = { port = 7000, send = "AUTH hunter2", expect = "master", interval = "100ms", timeout = "10s"`
	closing   = roleCheck + ", close_connections = true"

	closingServices = `
[services.pair]
cluster_ip = ["172.21.1.1", "fd00:21::101"]
external_ips = ["10.62.66.100"]
ports = [{ port = 80, target_port = 8080, node_port = 30080 }]
endpoints = ["172.20.10.66", "fd00:20:64::66", "172.20.10.130", "fd00:20:128::130"]
` + closing + ` }

[services.hashed]
external_ips = ["192.0.2.2"]
ports = [8080]
endpoints = ["172.20.10.66", "172.20.10.67"]
balance = "source"
source_address = "client"
` + closing + ` }

[services.only]
cluster_ip = "172.21.1.3"
external_ips = ["192.0.2.3"]
ports = [8080]
endpoints = ["172.20.10.66"]
balance = "source"
source_address = "client"
` + closing + `, when_all_fail = "use" }

[services.here]
external_ips = ["192.0.2.4"]
ports = [8080]
endpoints = ["10.62.66.223"]
` + closing + ` }

[services.sorry]
external_ips = ["192.0.2.5"]
ports = [8080]
endpoints = ["172.20.10.66", { address = "172.20.10.131", backup = true, health_check = false }]
` + closing + ` }

[services.kept]
external_ips = ["192.0.2.6"]
ports = [8080]
endpoints = ["172.20.10.66"]
` + roleCheck + ` }
`
)

// serveRole answers probes at a host. A replica quotes the request, as Redis does one that it does not know.
func serveRole(t *testing.T, h *lab.Host, primary func() bool) {
	listener, err := h.Listen("tcp", "[::]:7000")
	labtest.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			reply := make([]byte, len("AUTH hunter2"))
			_, _ = io.ReadFull(conn, reply)
			if primary() {
				reply = []byte("master")
			}
			_, _ = conn.Write(reply)
			conn.Close()
		}
	}()
}

// withRoles runs a test in which a1 and node-a are primaries until demoted is set, and then a2 and b1 are.
func withRoles(t *testing.T, test func(t *testing.T, l *lab.Lab, demoted *atomic.Bool)) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, demoted := labtest.New(t, lab.Options{Backend: backend}), new(atomic.Bool)
		for h, first := range map[*lab.Host]bool{l.A1: true, l.NodeA: true, l.A2: false, l.B1: false} {
			serveRole(t, h, func() bool { return demoted.Load() != first })
		}
		labtest.Check(t, l.NodeA.Echo.Serve(8080), l.NodeA.WriteSource("db.toml", closingServices),
			l.NodeA.WriteSettings(lab.Ranges+"[announce]\naddresses = [\"10.62.66.100\"]\npeers = [\"10.62.66.223\"]\n"))
		labtest.Start(t, l.NodeA)
		test(t, l, demoted)
	})
}

// holdAnswered returns an open connection that a backend has answered.
func holdAnswered(t *testing.T, client *lab.Host, address, backend string) net.Conn {
	t.Helper()
	conn, err := client.Dial("tcp", address)
	labtest.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	if reply, err := exchange(conn, "hello\n"); !strings.HasPrefix(reply, backend+" ") {
		t.Fatalf("%s to %s: %q, %v; want %s", client.Name, address, reply, err, backend)
	}
	return conn
}

// exchange sends a request, which may be empty, and reads the reply.
func exchange(conn net.Conn, request string) (string, error) {
	_ = conn.SetDeadline(time.Now().Add(lab.Patience / 4))
	if _, err := io.WriteString(conn, request); err != nil {
		return "", err
	}
	reply := make([]byte, 1000)
	n, err := conn.Read(reply)
	return string(reply[:n]), err
}

func expectReset(t *testing.T, conn net.Conn, request string) {
	t.Helper()
	if reply, err := exchange(conn, request); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("%s to %s: %q, %v; want a reset", conn.LocalAddr(), conn.RemoteAddr(), reply, err)
	}
}

func expectOpen(t *testing.T, conns ...net.Conn) {
	t.Helper()
	for _, conn := range conns {
		if _, err := exchange(conn, "hello\n"); err != nil {
			t.Errorf("an open connection was ended: %v", err)
		}
	}
}

// awaitHealth waits until the status of a service shows a text, and the kernel has followed.
func awaitHealth(t *testing.T, l *lab.Lab, service, text string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if status := l.NodeA.Stillproxy("status", service).Stdout; !strings.Contains(status, text) {
			return fmt.Errorf("%q is not in:\n%s", text, status)
		}
		return nil
	})
	labtest.Stillproxy(t, l.NodeA, "reload")
}

func TestDemotedEndpointLosesItsConnections(t *testing.T) {
	withRoles(t, func(t *testing.T, l *lab.Lab, demoted *atomic.Bool) {
		hold := func(client *lab.Host) (conns []net.Conn) {
			addresses := []string{"172.21.1.1:80", "[fd00:21::101]:80", "172.21.1.3:8080"}
			if client == l.Outside {
				addresses = []string{"10.62.66.100:80", "192.0.2.2:8080", "192.0.2.3:8080", "192.0.2.5:8080"}
			}
			for _, address := range append(addresses, "10.62.66.223:30080") {
				conns = append(conns, holdAnswered(t, client, address, "a1"))
			}
			return append(conns, holdAnswered(t, client, "192.0.2.4:8080", "node-a"))
		}
		waiting := append(hold(l.NodeA), hold(l.A2)...)
		labtest.Await(t, l.Outside, lab.TCP("10.62.66.100:80"), "a1:8080/rewritten")
		writing := hold(l.Outside)
		kept, direct := holdAnswered(t, l.Outside, "192.0.2.6:8080", "a1"), holdAnswered(t, l.NodeA, "172.20.10.66:8080", "a1")
		// This client misses what would prompt it, so its own data is the next packet.
		const deaf = " INPUT -p tcp --tcp-flags SYN,ACK SYN,ACK -j DROP"
		labtest.Shell(t, l.Outside, "iptables -w -A"+deaf)

		demoted.Store(true)
		for _, conn := range waiting {
			expectReset(t, conn, "")
		}
		awaitHealth(t, l, "only", "traffic is still sent")
		for _, conn := range writing {
			expectReset(t, conn, "a write\n")
		}
		expectOpen(t, kept, direct)
		labtest.Shell(t, l.Outside, "iptables -w -D"+deaf)

		// Only the change closes connections to an endpoint that stays in use, and a backup is never down.
		later := holdAnswered(t, l.Outside, "192.0.2.3:8080", "a1")
		sorry := holdAnswered(t, l.Outside, "192.0.2.5:8080", "b2")
		promoted := holdAnswered(t, l.A2, "172.21.1.1:80", "b1")
		labtest.Expect(t, l.Outside, lab.TCP("192.0.2.4:8080"), "refused")
		expectTruthfulReports(t, l)
		labtest.Check(t, l.NodeA.Daemons()[0].Stop())
		labtest.Start(t, l.NodeA)
		expectOpen(t, later, promoted)
		demoted.Store(false)
		expectReset(t, promoted, "")
		awaitHealth(t, l, "sorry", " up ")
		expectOpen(t, later, sorry, kept)
	})
}

// expectTruthfulReports is for while a1 and node-a are demoted.
func expectTruthfulReports(t *testing.T, l *lab.Lab) {
	t.Helper()
	all := l.NodeA.Daemons()[0].Log() + labtest.Stillproxy(t, l.NodeA, "diff")
	for command, parts := range map[string][]string{
		"status sorry":                 {"unchecked", "only those with health_check = false", `expect "master"`, "wrong reply"},
		"status here":                  {"cannot answer", "closes connections"},
		"explain 192.0.2.5:8080":       {"sent to 172.20.10.131:8080", "closes connections"},
		"status sorry --json":          {`"unchecked"`},
		"history":                      {"wrong reply"},
		"explain 172.21.1.1:80 --json": nil,
	} {
		result := l.NodeA.Stillproxy(strings.Fields(command)...)
		all += result.Stdout + result.Stderr
		for _, part := range parts {
			if !strings.Contains(result.Stdout, part) {
				t.Errorf("%s lacks %q:\n%s", command, part, result.Stdout)
			}
		}
		if command == "status sorry" && strings.Contains(result.Stdout, "cannot answer") {
			t.Errorf("the sorry server answers:\n%s", result.Stdout)
		}
	}
	if strings.Contains(all, "hunter2") {
		t.Errorf("the password shows:\n%s", all)
	}
}

func TestConnectionsCloseAfterARestartOrAFailedSync(t *testing.T) {
	withRoles(t, func(t *testing.T, l *lab.Lab, demoted *atomic.Bool) {
		conn := holdAnswered(t, l.A2, "172.21.1.1:80", "a1")
		labtest.Check(t, l.NodeA.Daemons()[0].Stop())
		demoted.Store(true)
		daemon := labtest.Start(t, l.NodeA)
		expectReset(t, conn, "")

		conn = holdAnswered(t, l.A2, "172.21.1.1:80", "b1")
		_, unblock, err := l.NodeA.BlockWrites()
		labtest.Check(t, err)
		demoted.Store(false)
		_, err = daemon.WaitState("failing")
		labtest.Check(t, err, unblock())
		expectReset(t, conn, "")
	})
}
