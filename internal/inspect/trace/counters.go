package trace

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"stillproxy/services"
)

// Counter is one of the kernel's counts of lost packets that rose during the trace.
// It counts all of the host's traffic, so it is evidence and no proof.
type Counter struct {
	Name    string `json:"name"` // as nstat or "conntrack -S" has it
	Rise    uint64 `json:"rise"`
	Meaning string `json:"meaning"`
}

// knownCounters has, for each stage, its counters by their IPv4 and IPv6 names.
var knownCounters = []struct {
	stages  []stage
	names   [2]string
	meaning string
}{
	{[]stage{stageRouting}, [2]string{"TcpExtIPReversePathFilter"}, "the reverse-path filter (rp_filter): the route back to the source uses another link"},
	{[]stage{stageRouting}, [2]string{"IpInAddrErrors", "Ip6InAddrErrors"}, "the address is not this host's, and forwarding is off"},
	{[]stage{stageRouting}, [2]string{"IpExtInNoRoutes", "Ip6InNoRoutes"}, "no route to the destination"},
	{[]stage{stageRouting}, [2]string{"IpInHdrErrors", "Ip6InHdrErrors"}, "the time to live ran out, or the header is invalid"},
	{[]stage{stageRouting, stageSent}, [2]string{"IpFragFails", "Ip6FragFails"}, "the packet is larger than the next link's MTU"},
	{[]stage{"raw"}, [2]string{"IpReasmFails", "Ip6ReasmFails"}, "a fragment of the packet is missing"},
	{[]stage{"nat"}, [2]string{"IpOutNoRoutes", "Ip6OutNoRoutes"}, "no route to the translated address"},
	{[]stage{stageConntrack}, [2]string{"conntrack drop", "conntrack drop"}, "the conntrack table is full (nf_conntrack_max)"},
	{[]stage{stageSent, stageReceived}, [2]string{"conntrack insert_failed", "conntrack insert_failed"}, "two connections were given the same addresses and ports"},
	{[]stage{stageReceived}, [2]string{"TcpExtListenOverflows", "TcpExtListenOverflows"}, "a server does not accept its connections fast enough"},
	{[]stage{stageReceived}, [2]string{"UdpRcvbufErrors", "Udp6RcvbufErrors"}, "a server does not read its datagrams fast enough"},
	{[]stage{stageReceived}, [2]string{"UdpNoPorts", "Udp6NoPorts"}, "nothing listens on a UDP port"},
	{[]stage{stageReceived}, [2]string{"TcpInCsumErrors", "TcpInCsumErrors"}, "a bad TCP checksum"},
	{[]stage{stageReceived}, [2]string{"UdpInCsumErrors", "Udp6InCsumErrors"}, "a bad UDP checksum"},
}

type counters map[string]uint64

func readCounters() counters {
	all := counters{}
	all.readLinks()
	count := func(name, value string, base int) {
		n, _ := strconv.ParseUint(value, base, 64)
		all[name] += n
	}
	// A line of names, then one of values, both after the same label.
	for pair := range slices.Chunk(slices.Concat(procRows("snmp"), procRows("netstat")), 2) {
		for i := 1; len(pair) == 2 && i < min(len(pair[0]), len(pair[1])); i++ {
			count(strings.TrimSuffix(pair[0][0], ":")+pair[0][i], pair[1][i], 10)
		}
	}
	for _, row := range procRows("snmp6") {
		if len(row) == 2 {
			count(row[0], row[1], 10)
		}
	}
	// A line of names, then one for each CPU.
	rows := procRows("stat/nf_conntrack")
	for _, row := range rows[min(1, len(rows)):] {
		for i := range min(len(row), len(rows[0])) {
			count("conntrack "+rows[0][i], row[i], 16)
		}
	}
	return all
}

// ReversePathDrops counts the packets that the reverse-path filter has ever dropped.
func ReversePathDrops() uint64 { return readCounters()["TcpExtIPReversePathFilter"] }

// procRows returns the words of each line. A missing file, as for a module that is not loaded, has none.
func procRows(name string) (rows [][]string) {
	text, _ := os.ReadFile("/proc/net/" + name)
	for line := range strings.Lines(string(text)) {
		rows = append(rows, strings.Fields(line))
	}
	return rows
}

func (c counters) since(before counters) counters {
	for name, n := range c {
		c[name] = n - min(n, before[name])
	}
	return c
}

func (c counters) of(s stage, family services.Family) (risen []Counter) {
	for _, known := range knownCounters {
		if name := known.names[family]; c[name] > 0 && slices.Contains(known.stages, s) {
			risen = append(risen, Counter{name, c[name], known.meaning})
		}
	}
	return risen
}
