package route

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// BaseChain is an nftables chain that hangs on a hook, named as nft names it.
type BaseChain struct{ Family, Table, Name string }

// traceTable is that of "stillproxy trace". It only watches.
const traceTable = "stillproxy-trace"

// BaseChains lists those of any family but arp that can act on a packet. The nft
// program would read every rule for this.
func BaseChains() ([]BaseChain, error) {
	if !netfilter.Loaded() {
		return nil, nil
	}
	families := map[byte]string{unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_INET: "inet", unix.NFPROTO_NETDEV: "netdev", unix.NFPROTO_BRIDGE: "bridge"}
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP)
	request.AddData(&nl.Nfgenmsg{Version: nl.NFNETLINK_V0})
	var chains []BaseChain
	err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		family, attributes := families[message[0]], message[nl.SizeofNfgenmsg:]
		if table := netfilter.Text(attributes, unix.NFTA_CHAIN_TABLE); family != "" && table != traceTable && netfilter.Get(attributes, unix.NFTA_CHAIN_HOOK) != nil {
			chains = append(chains, BaseChain{family, table, netfilter.Text(attributes, unix.NFTA_CHAIN_NAME)})
		}
		return true
	})
	switch {
	case err == nil, errors.Is(err, netlink.ErrDumpInterrupted):
		return chains, nil
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, unix.EPROTONOSUPPORT):
		return nil, nil // a kernel without nftables
	}
	return nil, fmt.Errorf("listing nftables chains: %w", err)
}
