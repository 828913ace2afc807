package httpserver

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const patience = time.Minute

var loopback = netip.MustParseAddr("127.0.0.1")

var portsUsed atomic.Uint32

// freeAddress counts through ports below those that the kernel hands out. One
// that the kernel picked, it could pick again before the server has bound it.
func freeAddress() netip.AddrPort {
	return netip.AddrPortFrom(loopback, uint16(21000+portsUsed.Add(1)%10000))
}

// occupy listens on a loopback port, as another program would.
func occupy(t *testing.T) (net.Listener, netip.AddrPort) {
	t.Helper()
	address := freeAddress()
	listener, err := net.Listen("tcp", address.String())
	labtest.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener, address
}

func start(t *testing.T, healthz, metrics string, onChange func()) (*Server, *conditions.Registry) {
	registry := conditions.NewRegistry(onChange)
	s := Start(healthz, metrics, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "up 1") }), registry.Reporter("ports"))
	t.Cleanup(s.Close)
	return s, registry
}

func dial(t *testing.T, address netip.AddrPort) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", address.String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(patience))
	return conn
}

// expect sends the start of a request, and looks for each piece in the answer.
func expect(t *testing.T, address netip.AddrPort, request string, pieces ...string) {
	t.Helper()
	conn := dial(t, address)
	fmt.Fprint(conn, strings.Replace(request+"\n", "\n", " HTTP/1.1\nHost: node\nConnection: close\n", 1)+"\n")
	answer, _ := io.ReadAll(conn)
	for _, piece := range pieces {
		if !strings.Contains(string(answer), piece) {
			t.Errorf("%.40q: want %q in\n%s", request, piece, answer)
		}
	}
}

func expectRefused(t *testing.T, address netip.AddrPort) {
	t.Helper()
	if _, err := net.Dial("tcp", address.String()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("%s: got %v, want a refusal", address, err)
	}
}

func viewOf(name string, port uint16, endpoints ...services.Endpoint) View {
	check := services.DefaultHealthCheck(services.ProbeTCP)
	return View{
		Healthy: true,
		Catalog: services.NewCatalog([]*services.Service{{
			Name:                services.Name{Namespace: "shop", Name: name},
			ClusterIPs:          []netip.Addr{netip.MustParseAddr("172.21.0.1"), netip.MustParseAddr("fd00:21::1")},
			Ports:               []services.Port{{Port: 80}, {Port: 443}},
			ExternalPolicy:      services.PolicyLocal,
			HealthCheckNodePort: port,
			HealthCheck:         &check,
			Endpoints:           endpoints,
		}}, services.Cluster{}),

		Locality:       &services.Locality{NodeName: "a", Addresses: []netip.Addr{loopback, loopback.Next()}},
		NodePortRanges: []netip.Prefix{netip.PrefixFrom(loopback, 32)},
	}
}

func TestPaths(t *testing.T) {
	healthz, metrics := freeAddress(), freeAddress()
	s, _ := start(t, healthz.String(), metrics.String(), func() {})
	expect(t, healthz, "GET /healthz", " 503 ")
	expect(t, healthz, "GET /node", " 200 ", `"state": "starting"`)
	for state, code := range map[control.State]string{control.OK: " 200 ", control.Degraded: " 200 ", control.Failing: " 503 "} {
		s.Update(View{Healthy: state.Healthy(), Node: control.Node{Node: "a", State: state, Revision: "abc"}})
		expect(t, healthz, "GET /healthz", code, "application/json", `"lastUpdated"`)
		expect(t, healthz, "OPTIONS /livez", code)
		expect(t, healthz, "GET /node", " 200 ", `"node": "a"`, `"revision": "abc"`, `"state": "`+string(state))
	}
	for patience, code := range map[time.Duration]string{time.Hour: " 200 ", -time.Second: " 503 "} {
		s.Update(View{Healthy: true, HealthyUntil: time.Now().Add(patience)})
		expect(t, healthz, "GET /healthz", code)
	}
	expect(t, healthz, "POST /node", " 405 ")
	expect(t, healthz, "GET /metrics", " 404 ")
	expect(t, metrics, "GET /metrics", " 200 ", "up 1")
	expect(t, metrics, "GET /proxyMode", " 200 ", "\r\n\r\niptables")
	s.Close()
	expectRefused(t, healthz)
	expectRefused(t, metrics)
}

func TestNodePortCountsLocalReadyEndpoints(t *testing.T) {
	endpoint := func(address, node string, state services.State) services.Endpoint {
		return services.Endpoint{Address: netip.MustParseAddr(address), Node: node, State: state}
	}
	one, two := endpoint("10.0.0.1", "a", services.Ready), endpoint("10.0.0.2", "A.example.com", services.Ready)
	far := endpoint("10.0.1.1", "b", services.Ready)
	oneFails := services.Failing{{Namespace: "shop", Name: "web"}: {netip.AddrPortFrom(one.Address, 80): true}}
	address := freeAddress()
	s, _ := start(t, "", "", func() {})
	for name, c := range map[string]struct {
		endpoints   []services.Endpoint
		failing     services.Failing
		state       control.State
		code, count int
	}{
		"two here":                {[]services.Endpoint{one, two, far}, nil, control.OK, 200, 2},
		"one pod in two families": {[]services.Endpoint{one, endpoint("fd00::1", "a", services.Ready)}, nil, control.OK, 200, 1},
		"only elsewhere":          {[]services.Endpoint{far}, nil, control.OK, 503, 0},
		"draining":                {[]services.Endpoint{endpoint("10.0.0.1", "a", services.Draining)}, nil, control.OK, 503, 0},
		"dead":                    {[]services.Endpoint{one, far}, oneFails, control.OK, 503, 0},
		"all dead, so all in use": {[]services.Endpoint{one}, oneFails, control.OK, 200, 1},
		"a file is rejected":      {[]services.Endpoint{one}, nil, control.Degraded, 200, 1},
		"the sync fails":          {[]services.Endpoint{one}, nil, control.Failing, 503, 1},
	} {
		t.Run(name, func(t *testing.T) {
			view := viewOf("web", address.Port(), c.endpoints...)
			view.Failing, view.Healthy = c.failing, c.state.Healthy()
			s.Update(view)
			expect(t, address, "GET /any/path", fmt.Sprintf(" %d ", c.code), "X-Content-Type-Options: nosniff",
				fmt.Sprintf("X-Load-Balancing-Endpoint-Weight: %d\r", c.count),
				fmt.Sprintf("{\n\t\"service\": {\n\t\t\"namespace\": \"shop\",\n\t\t\"name\": \"web\"\n\t},\n"+
					"\t\"localEndpoints\": %d,\n\t\"serviceProxyHealthy\": %t\n}", c.count, c.state.Healthy()))
		})
	}
}

func TestNodePortFollowsTheCatalogAndRanges(t *testing.T) {
	address := freeAddress()
	other := netip.AddrPortFrom(loopback.Next(), address.Port())
	s, _ := start(t, "", "", func() { t.Error("a free port gave a warning") })
	s.Update(viewOf("old", address.Port()))
	expectRefused(t, other)

	view := viewOf("new", address.Port())
	s.Update(view)
	expect(t, address, "GET /", `"name": "new"`)

	view.NodePortRanges = []netip.Prefix{netip.PrefixFrom(other.Addr(), 32)}
	s.Update(view)
	expect(t, other, "GET /", `"name": "new"`)
	expectRefused(t, address)

	s.Update(View{})
	expectRefused(t, other)
}

func TestBusyPortsAreTakenWhenFree(t *testing.T) {
	first, healthz := occupy(t)
	second, nodePort := occupy(t)
	changes := make(chan struct{}, 8)
	s, registry := start(t, healthz.String(), "", func() { changes <- struct{}{} })
	s.Update(viewOf("web", nodePort.Port()))
	if w := registry.All(); len(w) != 2 || !strings.Contains(w[0].Message, healthz.String()+" is in use") || w[1].Service != "shop/web" {
		t.Fatalf("warnings: %v", w)
	}
	first.Close()
	second.Close()
	for len(registry.All()) > 0 {
		select {
		case <-changes:
		case <-time.After(patience):
			t.Fatalf("still not taken: %v", registry.All())
		}
	}
	expect(t, healthz, "GET /healthz", " 200 ")
	expect(t, nodePort, "GET /", `"name": "web"`)
}

func TestSlowAndLargeRequestsAreCutOff(t *testing.T) {
	t.Parallel()
	address := freeAddress()
	start(t, address.String(), "", func() {})
	slow := dial(t, address)
	fmt.Fprint(slow, "GET /healthz HTTP/1.1\r\n")
	expect(t, address, "GET /node\nX: "+strings.Repeat("x", 4*maxHeaderBytes), " 431 ")
	expect(t, address, "POST /healthz\nContent-Length: 1000000000", " 413 ")
	if _, err := io.ReadAll(slow); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("half a request still holds its connection")
	}
}

func TestIdleClientsMakeRoomForAHealthCheck(t *testing.T) {
	const excess = 20
	address := freeAddress()
	start(t, address.String(), "", func() {})
	ends := make(chan error, maxConnections+excess)
	for range cap(ends) {
		// After one whole request, a connection would stay for idleLimit.
		conn := dial(t, address)
		fmt.Fprint(conn, "GET /node HTTP/1.1\r\nHost: node\r\n\r\n")
		if _, err := conn.Read(make([]byte, 1)); err != nil {
			t.Fatal(err)
		}
		go func() {
			_, err := io.ReadAll(conn)
			ends <- err
		}()
	}
	expect(t, address, "GET /node", " 200 ")
	// Which ones end depends on the order in which the server's goroutines fell idle.
	for ended := range excess + 1 {
		if errors.Is(<-ends, os.ErrDeadlineExceeded) {
			t.Fatalf("only %d connections were ended", ended)
		}
	}
}

func TestTheLongestQuietConnectionIsEnded(t *testing.T) {
	var tracked connections
	conns := make([]net.Conn, maxConnections+1)
	for i := range conns {
		if i == maxConnections {
			tracked.track(conns[0], http.StateActive)
		}
		conns[i], _ = net.Pipe()
		tracked.track(conns[i], http.StateNew)
	}
	for i, conn := range conns {
		if ended := conn.SetDeadline(time.Time{}) != nil; ended != (i == 1) {
			t.Errorf("connection %d is ended: %t", i, ended)
		}
	}
}
