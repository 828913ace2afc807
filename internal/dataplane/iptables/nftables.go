package iptables

import (
	"errors"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/nlattr"
	"stillproxy/services"
)

// nftSocket asks the kernel what iptables-nft cannot tell, or only slowly.
// Keep one for many questions: closing it waits for the kernel to free what the
// last commit replaced.
type nftSocket struct{ *nl.SocketHandle }

func openNFT() (nftSocket, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	return nftSocket{&nl.SocketHandle{Socket: socket}}, err
}

func nftFamily(family services.Family) uint8 {
	return [...]uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[family]
}

// ask returns the attributes of each reply.
func (s nftSocket) ask(kind, flags int, family uint8, attributes ...*nl.RtAttr) ([][]byte, error) {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: s.SocketHandle}
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	for _, attribute := range attributes {
		request.AddData(attribute)
	}
	replies, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	for i := range replies {
		replies[i] = replies[i][nl.SizeofNfgenmsg:]
	}
	return replies, err
}

// generation counts the commits of all programs, to any table.
func (s nftSocket) generation() (uint32, error) {
	replies, err := s.ask(unix.NFT_MSG_GETGEN, 0, unix.NFPROTO_UNSPEC)
	if len(replies) == 0 {
		return 0, errors.Join(err, errors.New("nftables gave no generation"))
	}
	return nlattr.Uint32(replies[0], unix.NFTA_GEN_ID), nil
}

// chains returns the names of a family's chains, by table. A commit during a
// dump can make it skip a chain, so an interrupted dump is joined with the next.
func (s nftSocket) chains(family services.Family) (map[string]map[string]bool, error) {
	tables := map[string]map[string]bool{}
	for range 3 {
		replies, err := s.ask(unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, nftFamily(family))
		for _, chain := range replies {
			table := nlattr.Text(chain, unix.NFTA_CHAIN_TABLE)
			if tables[table] == nil {
				tables[table] = map[string]bool{}
			}
			tables[table][nlattr.Text(chain, unix.NFTA_CHAIN_NAME)] = true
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
func (s nftSocket) outline(family services.Family, table, chain string) (string, error) {
	where := func(tableKind, chainKind int) []*nl.RtAttr {
		return []*nl.RtAttr{nl.NewRtAttr(tableKind, nl.ZeroTerminated(table)), nl.NewRtAttr(chainKind, nl.ZeroTerminated(chain))}
	}
	found, err := s.ask(unix.NFT_MSG_GETCHAIN, 0, nftFamily(family), where(unix.NFTA_CHAIN_TABLE, unix.NFTA_CHAIN_NAME)...)
	if errors.Is(err, unix.ENOENT) {
		return "", nil
	} else if len(found) == 0 {
		return "", fmt.Errorf("reading the chain %s: %w", chain, err)
	}
	var text strings.Builder
	switch {
	case nlattr.Get(found[0], unix.NFTA_CHAIN_HOOK) == nil:
		fmt.Fprintf(&text, "-N %s\n", chain)
	case nlattr.Uint32(found[0], unix.NFTA_CHAIN_POLICY) == verdictDrop:
		fmt.Fprintf(&text, "-P %s DROP\n", chain)
	default:
		fmt.Fprintf(&text, "-P %s ACCEPT\n", chain)
	}
	rules, err := s.ask(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP, nftFamily(family), where(unix.NFTA_RULE_TABLE, unix.NFTA_RULE_CHAIN)...)
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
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
	for _, expression := range nlattr.All(nlattr.Get(rule, unix.NFTA_RULE_EXPRESSIONS)) {
		data := nlattr.Get(expression, unix.NFTA_EXPR_DATA)
		verdict := nlattr.Get(data, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT)
		switch name := nlattr.Text(expression, unix.NFTA_EXPR_NAME); {
		case name == "counter", name == "match" && nlattr.Text(data, unix.NFTA_MATCH_NAME) == "comment":
		case name == "target":
			target = "-j " + nlattr.Text(data, unix.NFTA_TARGET_NAME)
		case name == "reject":
			target = "-j REJECT"
		case name == "immediate" && verdict != nil:
			target = map[int32]string{
				verdictDrop: "-j DROP", verdictAccept: "-j ACCEPT", unix.NFT_RETURN: "-j RETURN", unix.NFT_JUMP: "-j ", unix.NFT_GOTO: "-g ",
			}[int32(nlattr.Uint32(verdict, unix.NFTA_VERDICT_CODE))] + nlattr.Text(verdict, unix.NFTA_VERDICT_CHAIN)
		default:
			match = "-m nft "
		}
	}
	return match + target
}
