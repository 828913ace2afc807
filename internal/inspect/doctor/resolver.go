package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"stillproxy/route"
	"stillproxy/services"
)

func readResolvConf(path string) (*dns.ClientConfig, error) {
	text, err := route.ReadSmallFile(path)
	if err != nil {
		return nil, err
	}
	return dns.ClientConfigFromReader(strings.NewReader(text))
}

// checkResolvConf asks from this host, which is let in wherever a pod is.
func checkResolvConf(e *exam) {
	if e.ResolvConf == "" {
		return
	}
	config, err := readResolvConf(e.ResolvConf)
	if err != nil {
		e.found(byHand("name the container's file, such as /proc/PID/root/etc/resolv.conf"), "%v", err)
		return
	}
	service := e.serviceToAskFor()
	if service == nil {
		e.note("%s was not tried, as no service has a cluster IP", e.ResolvConf)
		return
	}
	suffix := "svc." + e.Settings.DNS.Domain
	if !slices.ContainsFunc(config.Search, func(s string) bool { return strings.EqualFold(strings.TrimSuffix(s, "."), suffix) }) {
		e.note("%s does not search %s, so a short name such as %s.%s is not found", e.ResolvConf, suffix, service.Name.Name, service.Name.Namespace)
	}
	name := service.Name.Name + "." + service.Name.Namespace + "." + suffix
	ask := func(server netip.Addr) error { return e.resolve(server, name, service) }
	if len(config.Servers) == 0 {
		e.found(e.resolverFix(ask), "%s names no name server", e.ResolvConf)
	}
	// libc knows three, and asks a later one only when the first is silent.
	for i, text := range config.Servers[:min(len(config.Servers), 3)] {
		server, err := netip.ParseAddr(text)
		switch {
		case err != nil:
			err = errors.New("is not an address")
		case server == dockerResolver:
			e.note("%s names Docker's own name server, which only the container can ask; try the file of the host, or of Docker's --dns", e.ResolvConf)
			return
		case server.IsLoopback() || server.IsUnspecified():
			err = errors.New("is the container itself, not this host")
		default:
			err = ask(server)
		}
		if err != nil && i == 0 {
			e.found(e.resolverFix(ask), "the name server %s in %s %v, so service names do not resolve there", text, e.ResolvConf, err)
			return
		} else if err != nil {
			e.note("the spare name server %s in %s %v", text, e.ResolvConf, err)
		}
	}
}

var dockerResolver = netip.MustParseAddr("127.0.0.11")

// serviceToAskFor prefers the one that every Kubernetes cluster's DNS knows.
func (e *exam) serviceToAskFor() *services.Service {
	list := append([]*services.Service{e.Catalog.Find(services.Name{Namespace: services.DefaultNamespace, Name: "kubernetes"})}, e.Catalog.Services()...)
	if i := slices.IndexFunc(list, func(s *services.Service) bool { return s != nil && len(s.ClusterIPs) > 0 }); i >= 0 {
		return list[i]
	}
	return nil
}

// resolve returns what is wrong with a server's answer, worded to follow its name.
func (e *exam) resolve(server netip.Addr, name string, s *services.Service) error {
	kind := [...]uint16{dns.TypeA, dns.TypeAAAA}[services.FamilyOf(s.ClusterIPs[0])]
	client, query := dns.Client{Timeout: 2 * time.Second}, new(dns.Msg).SetQuestion(dns.Fqdn(name), kind)
	var (
		reply *dns.Msg
		err   error
	)
	for try := 0; try < 2 && reply == nil; try++ {
		reply, _, err = client.ExchangeContext(e.ctx, query, netip.AddrPortFrom(server, 53).String())
	}
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return errors.New("has nothing on port 53")
	case err != nil:
		return errors.New("does not answer")
	}
	var got string
	for _, record := range reply.Answer {
		if record.Header().Rrtype == kind {
			got = dns.Field(record, 1)
			if addr, _ := netip.ParseAddr(got); addr == s.ClusterIPs[0] {
				return nil
			}
		}
	}
	if reply.Rcode != dns.RcodeSuccess {
		got = dns.RcodeToString[reply.Rcode]
	}
	return fmt.Errorf("answers %s for %s, which is at %s", cmp.Or(got, "nothing"), name, s.ClusterIPs[0])
}

// resolverFix names a server that was seen to answer.
func (e *exam) resolverFix(ask func(netip.Addr) error) fix {
	servers := slices.Clone(e.Settings.DNS.Addresses)
	for _, s := range e.Catalog.Services() {
		if len(s.Endpoints) > 0 && slices.ContainsFunc(s.Ports, func(p services.Port) bool { return p.Protocol == services.UDP && p.Port == 53 }) {
			servers = append(servers, s.ClusterIPs...)
		}
	}
	for _, server := range servers[:min(len(servers), 3)] {
		if ask(server) != nil {
			continue
		}
		flags := fmt.Sprintf("give kubelet --cluster-dns=%[1]s or Docker --dns=%[1]s", server)
		if !e.mayRewrite(e.ResolvConf) {
			return byHand("%s, and make the containers again", flags)
		}
		// In place, as the file is often mounted into the container.
		return run(`rest=$(sed /nameserver/d %[1]s) && printf '%%s\n' 'nameserver %[2]s' "$rest" > %[1]s`, shell(e.ResolvConf), server).
			and("For new containers, %s.", flags)
	}
	if len(e.Settings.DNS.Addresses) > 0 && e.Daemon == nil {
		return byHand("start the daemon, and name %s as the name server", e.Settings.DNS.Addresses[0])
	}
	return byHand("set address under [dns] in %s to a free service address, and name that as the name server", e.Options.ConfigPath)
}

// mayRewrite spares the host's own file, where cluster DNS finds its upstream
// servers, and a link, which can lead out of a container to any file of the host.
func (e *exam) mayRewrite(resolvConf string) bool {
	file, err := os.Lstat(resolvConf)
	own, _ := fs.Stat(e.machine, "etc/resolv.conf")
	return err == nil && file.Mode().IsRegular() && !os.SameFile(file, own)
}
