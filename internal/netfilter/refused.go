package netfilter

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// Refused sums up the counters of a chain's rules that reject. In a chain of
// iptables-nft, any target that is no verdict is taken for REJECT.
func Refused(family services.Family, table, chain string) (total uint64, err error) {
	socket, err := Open()
	if err != nil {
		return 0, err
	}
	defer socket.Close()
	rules, err := socket.Dump(unix.NFT_MSG_GETRULE, Family(family), Name(unix.NFTA_RULE_TABLE, table), Name(unix.NFTA_RULE_CHAIN, chain))
	for _, rule := range rules {
		if Text(rule, unix.NFTA_RULE_TABLE) != table || Text(rule, unix.NFTA_RULE_CHAIN) != chain {
			continue // old kernels list every rule
		}
		var packets uint64
		for _, expression := range All(Get(rule, unix.NFTA_RULE_EXPRESSIONS)) {
			switch Text(expression, unix.NFTA_EXPR_NAME) {
			case "counter":
				packets = binary.BigEndian.Uint64(Get(expression, unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS))
			case "reject", "target":
				total += packets
			}
		}
	}
	return total, err
}
