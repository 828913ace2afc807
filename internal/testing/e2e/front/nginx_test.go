package front

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const nginxConfig = `daemon off; master_process off; error_log stderr; pid %[1]s/nginx.pid;
events {}
http {
	log_format client '$remote_addr $request_uri';
	access_log %[1]s/access.log client;
	server {
		listen 443 ssl;
		ssl_certificate %[1]s/tls.crt;
		ssl_certificate_key %[1]s/tls.key;
		keepalive_timeout 1h;
		return 200 "%[2]s $connection";
	}
}
`

// serveWith runs a server on a host until the test ends, and waits until it listens at the address.
func serveWith(t testing.TB, h *lab.Host, address netip.AddrPort, program string, args ...string) {
	t.Helper()
	ended := make(chan error, 1)
	go func() { ended <- h.Run(program, args...) }()
	labtest.Eventually(t, func() error {
		select {
		case err := <-ended:
			t.Fatalf("%s has ended: %v", program, err)
		default:
		}
		conn, err := h.Dial("tcp", address.String())
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func nginxOn(t testing.TB, h *lab.Host) {
	labtest.Shell(t, h, "cd "+h.Path()+"; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"+
		" -nodes -subj /CN=web -keyout tls.key -out tls.crt")
	labtest.Check(t, os.WriteFile(h.Path("nginx.conf"), fmt.Appendf(nil, nginxConfig, h.Path(), h.Name), 0o600))
	serveWith(t, h, netip.AddrPortFrom(h.IP, 443), "nginx", "-c", h.Path("nginx.conf"))
}

// nginxClient is a browser at one address, which keeps its connection open.
type nginxClient struct {
	http.Client
	address netip.Addr
}

func newNginxClient(t testing.TB, h *lab.Host, address netip.Addr) *nginxClient {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: address.AsSlice()}}
	c := &nginxClient{http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, // Each server has made its own certificate.
		DialContext: func(ctx context.Context, network, to string) (conn net.Conn, err error) {
			err = h.Do(func() error { conn, err = dialer.DialContext(ctx, network, to); return err })
			return conn, err
		},
	}}, address}
	t.Cleanup(c.CloseIdleConnections)
	return c
}

// get asks for a path that holds the client's address. It returns who answered, and nginx's number for the connection.
func (c *nginxClient) get(t testing.TB) (server, connection string) {
	t.Helper()
	response, err := c.Get("https://10.62.66.100/" + c.address.String())
	labtest.Check(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	labtest.Check(t, err)
	server, connection, _ = strings.Cut(string(body), " ")
	return server, connection
}

// nginxLogged waits until a server's log has a client's request, as coming from the address.
func nginxLogged(t testing.TB, h *lab.Host, c *nginxClient, from string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		log, err := os.ReadFile(h.Path("access.log"))
		if line := fmt.Sprintf("%s /%s\n", from, c.address); err == nil && !strings.Contains(string(log), line) {
			return fmt.Errorf("the log of %s lacks %q:\n%s", h.Name, line, log)
		}
		return err
	})
}

func TestTheExampleInFrontOfNginx(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "nginx", "openssl")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newSite(t, backend, "", "")
		for _, h := range s.nodes {
			labtest.Check(t, h.RemoveSource("services.toml"), h.CopyConfig(labtest.Root("examples", "balancer")))
			// As on a host that was just installed.
			labtest.Check(t, h.SetSysctls("net.ipv4.ip_forward=0", "net.ipv6.conf.all.forwarding=0"))
		}
		servers := map[string]*lab.Host{"s1": s.S1, "s2": s.S2}
		for _, h := range servers {
			nginxOn(t, h)
		}
		s.start(vips[0], gateways[0])

		type session struct{ server, connection string }
		sessions, used := map[*nginxClient]session{}, map[string]bool{}
		for n := range 20 {
			c := newNginxClient(t, s.Outside, web(vips[0]).FromClient(n).Source.Addr())
			server, connection := c.get(t)
			nginxLogged(t, servers[server], c, c.address.String())
			sessions[c], used[server] = session{server, connection}, true
		}
		if len(used) != len(servers) {
			t.Errorf("all clients went to %v", used)
		}
		everyClientKeepsItsServer := func() {
			t.Helper()
			for c, first := range sessions {
				// Go would connect again by itself after a reset, but nginx would give that another number.
				if server, connection := c.get(t); (session{server, connection}) != first {
					t.Errorf("the connection of %s was %v, and is now %s %s", c.address, first, server, connection)
				}
				if server, _ := newNginxClient(t, s.Outside, c.address).get(t); server != first.server {
					t.Errorf("%s went from %s to %s", c.address, first.server, server)
				}
			}
		}
		everyClientKeepsItsServer()

		// A server would answer a client on its own subnet directly.
		neighbour := newNginxClient(t, s.Rack, s.Rack.IP)
		server, _ := neighbour.get(t)
		nginxLogged(t, servers[server], neighbour, "10.70.0.223")

		s.kill(s.NodeA)
		s.awaitHolder(s.NodeB, vips[0], gateways[0])
		everyClientKeepsItsServer()
	})
}
