package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// FamilyNames has nft's word for each family of tables that can act on an IP packet.
var FamilyNames = map[uint8]string{
	unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_INET: "inet",
	unix.NFPROTO_NETDEV: "netdev", unix.NFPROTO_BRIDGE: "bridge",
}

// BaseChain is an nftables chain that hangs on a hook.
type BaseChain struct {
	Family         uint8
	Table, Name    string
	Hook, Priority int
	NAT            bool
	Drops          bool // by its policy
}

// TraceTable is that of "stillproxy trace". It only watches.
const TraceTable = "stillproxy-trace"

// BaseChains lists those that can act on an IP packet. The nft program would read every rule for this.
func BaseChains() (chains []BaseChain, _ error) {
	if !Loaded() {
		return nil, nil
	}
	request := Socket{}.request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, unix.NFPROTO_UNSPEC)
	err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		attributes := message[nl.SizeofNfgenmsg:]
		table, hook := Text(attributes, unix.NFTA_CHAIN_TABLE), Get(attributes, unix.NFTA_CHAIN_HOOK)
		if hook != nil && FamilyNames[message[0]] != "" && table != TraceTable {
			chains = append(chains, BaseChain{
				Family: message[0], Table: table, Name: Text(attributes, unix.NFTA_CHAIN_NAME),
				Hook: int(Uint32(hook, unix.NFTA_HOOK_HOOKNUM)), Priority: int(int32(Uint32(hook, unix.NFTA_HOOK_PRIORITY))),
				NAT: Text(attributes, unix.NFTA_CHAIN_TYPE) == "nat", Drops: Uint32(attributes, unix.NFTA_CHAIN_POLICY) == 0,
			})
		}
		return true
	})
	noNFTables := errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EPROTONOSUPPORT)
	if err == nil || noNFTables || errors.Is(err, nl.ErrDumpInterrupted) {
		return chains, nil
	}
	return nil, fmt.Errorf("listing nftables chains: %w", err)
}

// Rules returns the attributes of each rule of a chain.
func (s Socket) Rules(family uint8, table, chain string) ([][]byte, error) {
	rules, err := s.Dump(unix.NFT_MSG_GETRULE, family, Name(unix.NFTA_RULE_TABLE, table), Name(unix.NFTA_RULE_CHAIN, chain))
	// Old kernels list every rule.
	return slices.DeleteFunc(rules, func(rule []byte) bool {
		return Text(rule, unix.NFTA_RULE_TABLE) != table || Text(rule, unix.NFTA_RULE_CHAIN) != chain
	}), err
}

// Packets sums up the counters of a chain's rules that end in one of the expressions.
func (s Socket) Packets(family uint8, table, chain string, endings ...string) (total uint64, _ error) {
	rules, err := s.Rules(family, table, chain)
	for _, rule := range rules {
		var packets uint64
		for _, expression := range All(Get(rule, unix.NFTA_RULE_EXPRESSIONS)) {
			name := Text(expression, unix.NFTA_EXPR_NAME)
			if name == "counter" {
				packets = binary.BigEndian.Uint64(Get(expression, unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS))
			}
			if slices.Contains(endings, name) {
				total += packets
			}
		}
	}
	return total, err
}

// Refused sums up the counters of a chain's rules that reject. In a chain of
// iptables-nft, any target that is no verdict is taken for REJECT.
func Refused(family services.Family, table, chain string) (uint64, error) {
	return Socket{}.Packets(Family(family), table, chain, "reject", "target")
}
