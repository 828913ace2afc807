package front

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// By default vsftpd refuses a data connection from another address than that of the control connection.
const vsftpdConfig = `run_as_launching_user=YES
background=NO
seccomp_sandbox=NO
anonymous_enable=YES
no_anon_password=YES
ftp_username=nobody
pasv_min_port=30000
pasv_max_port=30099
anon_root=%s
%s
`

const ftpService = `[services.ftp]
external_ips = ["10.62.66.100", "fd00:62::100"]
ports = [21, "30000-30099"]
endpoints = ["10.70.0.50", "10.70.0.51", "fd00:70::50", "fd00:70::51"]
balance = "source"
source_address = `

// vsftpdOn serves a file that holds the host's name, in both families.
func vsftpdOn(t testing.TB, h *lab.Host) {
	labtest.Check(t, os.Mkdir(h.Path("ftp"), 0o755), os.WriteFile(h.Path("ftp", "name"), []byte(h.Name), 0o644))
	for addr, listen := range map[netip.Addr]string{
		h.IP:  "listen=YES\npasv_address=10.62.66.100",
		h.IP6: "listen=NO\nlisten_ipv6=YES\nlisten_address6=" + h.IP6.String(),
	} {
		config := h.Path(fmt.Sprintf("vsftpd-%d.conf", addr.BitLen()))
		labtest.Check(t, os.WriteFile(config, fmt.Appendf(nil, vsftpdConfig, h.Path("ftp"), listen), 0o600))
		serveWith(t, h, netip.AddrPortFrom(addr, 21), "vsftpd", config)
	}
}

// ftpFetch downloads that file with curl, as the nth client.
func (s *site) ftpFetch(vip netip.Addr, n int, options ...string) (string, error) {
	client := web(vip).FromClient(n).Source.Addr().String()
	url := fmt.Sprintf("ftp://%s/name", netip.AddrPortFrom(vip, 21))
	return s.Outside.Output("curl", append(options, "-gsS", "--noproxy", "*", "-m", "30", "--interface", client, url)...)
}

func TestFTPWithEachSourceAddress(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "vsftpd", "curl")
	pool := []string{"10.70.0.113", "10.70.0.114", "10.70.0.120", "fd00:70::113", "fd00:70::114", "fd00:70::11a"}
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		s := newSite(t, backend, announceAll, ftpService+`"node"`)
		vsftpdOn(t, s.S1)
		vsftpdOn(t, s.S2)
		labtest.Check(t, s.NodeA.SetSysctls("net.ipv4.ip_forward=0", "net.ipv6.conf.all.forwarding=0"))
		// Active mode needs the kernel's helper. Only one client gets it, as it would steer passive connections too.
		const active = 100
		for i, tool := range []string{"iptables", "ip6tables"} {
			labtest.Shell(t, s.NodeA, fmt.Sprintf("%s -t raw -A PREROUTING -s %s -d %s -p tcp --dport 21 -j CT --helper ftp",
				tool, web(vips[i]).FromClient(active).Source.Addr(), vips[i]))
		}
		labtest.Start(t, s.NodeA)
		s.awaitHolder(s.NodeA, slices.Concat(vips, gateways)...)
		list, _ := json.Marshal(pool)
		for _, value := range []string{`"node"`, `"client"`, string(list)} {
			s.write(ftpService + value)
			labtest.Stillproxy(t, s.NodeA, "reload")
			if value == string(list) {
				for _, addr := range pool {
					s.awaitHolder(s.NodeA, netip.MustParseAddr(addr))
				}
			}
			for _, vip := range vips {
				used := map[string]bool{}
				for n := range 12 {
					// In IPv4 this is the older PASV, whose reply names an address. IPv6 has only EPSV.
					server, err := s.ftpFetch(vip, n, "--disable-epsv", "--no-ftp-skip-pasv-ip")
					if err != nil {
						t.Fatalf("with source_address = %s: %v", value, err)
					}
					used[server] = true
				}
				if !used["s1"] || !used["s2"] {
					t.Errorf("with source_address = %s, the clients of %s got %v", value, vip, used)
				}
				if _, err := s.ftpFetch(vip, active, "--ftp-port", "-"); err != nil {
					t.Errorf("in active mode, with source_address = %s: %v", value, err)
				}
			}
		}
	})
}
