package iptables

import (
	"errors"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// nftChains returns the names of a family's chains, by table. A commit during a
// dump can make it skip a chain, so an interrupted dump is joined with the next.
func nftChains(s netfilter.Socket, family services.Family) (map[string]map[string]bool, error) {
	tables := map[string]map[string]bool{}
	for range 3 {
		replies, err := s.Ask(unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, netfilter.Family(family))
		for _, chain := range replies {
			table := netfilter.Text(chain, unix.NFTA_CHAIN_TABLE)
			if tables[table] == nil {
				tables[table] = map[string]bool{}
			}
			tables[table][netfilter.Text(chain, unix.NFTA_CHAIN_NAME)] = true
		}
		if !errors.Is(err, nl.ErrDumpInterrupted) {
			return tables, err
		}
	}
	return tables, nil
}

// outline lists a chain that iptables cannot, as it has a rule written with nft.
// Only the targets are shown, which is enough to place our jumps. It is empty
// for a chain that has gone.
func outline(s netfilter.Socket, family services.Family, table, chain string) (string, error) {
	found, err := s.Ask(unix.NFT_MSG_GETCHAIN, 0, netfilter.Family(family),
		netfilter.Name(unix.NFTA_CHAIN_TABLE, table), netfilter.Name(unix.NFTA_CHAIN_NAME, chain))
	if errors.Is(err, unix.ENOENT) {
		return "", nil
	} else if len(found) == 0 {
		return "", fmt.Errorf("reading the chain %s: %w", chain, err)
	}
	var text strings.Builder
	switch {
	case netfilter.Get(found[0], unix.NFTA_CHAIN_HOOK) == nil:
		fmt.Fprintf(&text, "-N %s\n", chain)
	case netfilter.Uint32(found[0], unix.NFTA_CHAIN_POLICY) == verdictDrop:
		fmt.Fprintf(&text, "-P %s DROP\n", chain)
	default:
		fmt.Fprintf(&text, "-P %s ACCEPT\n", chain)
	}
	rules, err := s.Rules(netfilter.Family(family), table, chain)
	if err != nil {
		return "", fmt.Errorf("reading the chain %s: %w", chain, err)
	}
	for _, rule := range rules {
		fmt.Fprintf(&text, "-A %s %s\n", chain, outlineRule(rule))
	}
	return text.String(), nil
}

const (
	verdictDrop   = 0
	verdictAccept = 1
)

// outlineRule spells all of a rule's conditions as "-m nft".
func outlineRule(rule []byte) string {
	var match, target string
	for _, expression := range netfilter.All(netfilter.Get(rule, unix.NFTA_RULE_EXPRESSIONS)) {
		data := netfilter.Get(expression, unix.NFTA_EXPR_DATA)
		verdict := netfilter.Get(data, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT)
		switch name := netfilter.Text(expression, unix.NFTA_EXPR_NAME); {
		case name == "counter", name == "match" && netfilter.Text(data, unix.NFTA_MATCH_NAME) == "comment":
		case name == "target":
			target = "-j " + netfilter.Text(data, unix.NFTA_TARGET_NAME)
		case name == "reject":
			target = "-j REJECT"
		case name == "immediate" && verdict != nil:
			target = map[int32]string{
				verdictDrop: "-j DROP", verdictAccept: "-j ACCEPT", unix.NFT_RETURN: "-j RETURN", unix.NFT_JUMP: "-j ", unix.NFT_GOTO: "-g ",
			}[int32(netfilter.Uint32(verdict, unix.NFTA_VERDICT_CODE))] + netfilter.Text(verdict, unix.NFTA_VERDICT_CHAIN)
		default:
			match = "-m nft "
		}
	}
	return match + target
}
