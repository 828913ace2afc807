package source

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/config"
	"stillproxy/internal/testing/fixtures"
)

func (s *host) restart(gateway string, flags config.Flags) {
	if s.watcher != nil {
		s.stop()
	}
	o := s.options()
	o.Flags, o.Gateways = flags, func() (map[netip.Addr]string, error) {
		return map[netip.Addr]string{netip.MustParseAddr(gateway): "the gateway"}, nil
	}
	s.watchWith(o, withEvents)
}

func (s *host) serves(ranges string, problems ...string) {
	s.t.Helper()
	s.check(match(s.allProblems(), problems))
	if got := fmt.Sprint(s.ServiceCIDRs); got != ranges || len(s.Catalog.Services()) == 0 {
		s.t.Fatalf("%d services in %s, want some in %s", len(s.Catalog.Services()), got, ranges)
	}
}

func TestOnlyANewRangeOverTheGatewayIsRejected(t *testing.T) {
	const good, wide = "service_cidr = '172.21.0.0/16'\n", "service_cidr = '172.0.0.0/8'\n"
	s := newHost(t, wide, web, "[services.x]\ncluster_ip = '172.21.0.5'\nports = [80]")
	s.restart("172.1.0.1", nil)
	s.serves("[]", "stillproxy.toml*covers 172.1.0.1")
	s.configure(good)
	s.reload()
	s.serves("[172.21.0.0/16]")
	s.restart("172.1.0.1", config.Flags{"service_cidr": "172.0.0.0/8"})
	s.serves("[172.21.0.0/16]", "command line*covers 172.1.0.1")

	s.stop()
	s.configure(good + "masquerade_all = true")
	s.restart("172.21.0.1", nil)
	s.serves("[172.21.0.0/16]")
}

func TestARecordedRangeOverTheGatewayCostsOnlyItself(t *testing.T) {
	s := newHost(t, "", web, "[cluster]\nservice_cidr = ['172.21.0.0/16', '10.9.0.0/16']\n[services.x]\ncluster_ip = '172.21.0.5'\nports = [80]")
	for range 2 {
		s.restart("172.21.0.1", nil)
		s.serves("[10.9.0.0/16]", "web.toml*covers 172.21.0.1")
	}
}

// padded makes a JSON object larger. White space would be slow to decode.
func padded(object string, size int) string {
	return strings.TrimSuffix(object, "}") + `,"padding":"` + strings.Repeat("x", size) + `"}`
}

func TestChangingEtcdPrefixReadsExportsAgain(t *testing.T) {
	const node = `{"key":"/%s/services/specs/default/x","value":"{\"kind\":\"Service\",\"spec\":{\"clusterIP\":\"%s\",\"ports\":[{\"port\":80}]}}"}`
	for _, padding := range []int{0, quickSize} {
		s := newHost(t, "", "services.d/a.json", padded(fmt.Sprintf(`{"node":{"dir":true,"nodes":[`+node+","+node+"]}}", "prod", "10.1.0.1", "test", "10.2.0.1"), padding))
		s.watch()
		s.is("", `a.json*"/prod" and "/test"`)
		s.configure("etcd_prefix = '/prod'\nservice_cidr = '10.1.0.0/16'")
		s.reload()
		s.serves("[10.1.0.0/16]")
		s.configure("etcd_prefix = '/test'\nservice_cidr = '10.2.0.0/16'")
		s.reload()
		s.serves("[10.2.0.0/16]")
		s.configure("etcd_prefix = '/typo'\nservice_cidr = '10.2.0.0/16'")
		s.reload()
		s.restart("192.0.2.1", nil)
		s.serves("[10.2.0.0/16]", "a.json*correct etcd_prefix")
	}
}

func TestWhatIsNoSourceIsNamed(t *testing.T) {
	snapshot, err := os.ReadFile(fixtures.Path("shop/snapshot.db"))
	s := newHost(t, "", "services.d/on-demand-a.example.com-1700000000", string(snapshot), "services.d/next.db.part", string(snapshot), "services.d/README", "words")
	s.load(nil)
	s.check(err, match(s.allWarnings(), []string{"on-demand*end in .db"}))
	s.load(func(o *Options) { o.Sources = []string{"https://etcd.example:2379"} })
	s.is("", "is a URL")
	s.configure("sources = ['http://etcd.example/a.json']")
	s.load(nil)
	s.is("", "stillproxy.toml*is a URL")
}

func TestAHungReadDoesNotBlockTheStart(t *testing.T) {
	t.Parallel()
	s := newHost(t, "", web, toml("x@1>1"), "services.d/a.json", exported("y@2>1"))
	released := make(chan struct{})
	o := s.options()
	o.Progress = func(string, int64, int64) { <-released }
	s.watchWith(o, withEvents)
	s.is("x@1>1", "a.json*does not end")
	close(released)
	s.becomes("x@1>1 y@2>1")
}

func TestALargeExportThatFailedIsTriedAgain(t *testing.T) {
	s := newHost(t, "sync_period = '50ms'", "services.d/a.json", padded(exported("y@2>1"), quickSize))
	o, failed := s.options(), false
	o.Progress = func(string, int64, int64) {
		if !failed {
			failed = true
			panic("a passing error")
		}
	}
	s.watchWith(o, withEvents)
	s.is("", "a.json")
	s.becomes("y@2>1")
}
