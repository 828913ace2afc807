package iptables

import (
	"encoding/binary"
	"errors"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/render"
	"stillproxy/services"
)

// fingerprint tells in microseconds whether the rules may have changed, where
// reading them takes up to seconds. On nftables it misses nothing. On legacy it
// misses a rule replaced by another of the same size.
type fingerprint struct {
	taken      bool
	generation uint32         // nftables: counts the commits of others
	tables     [2]legacyTable // legacy, by render.Table
}

// growth is what a write of ours should do to a fingerprint.
type growth struct {
	commits int
	entries [2]int
}

func (g *growth) add(table render.Table, entries int) {
	g.commits++
	g.entries[table] += entries
}

// follows reports whether our write explains all that differs from before.
func (f fingerprint) follows(before fingerprint, g growth, nft bool) bool {
	if nft {
		return f.generation == before.generation
	}
	for table, now := range f.tables {
		if int(now.entries) != int(before.tables[table].entries)+g.entries[table] {
			return false
		}
	}
	return true
}

// fingerprint gives the zero value where the kernel does not answer.
func (k *Kernel) fingerprint() fingerprint {
	f := fingerprint{taken: true}
	var err error
	if k.tools.nft {
		f.generation, err = k.nftGeneration()
		f.generation -= k.tools.runner.commits
	} else {
		f.tables, err = legacyTables(k.tools.family)
	}
	if err != nil {
		return fingerprint{}
	}
	return f
}

func (k *Kernel) nftGeneration() (uint32, error) {
	// The socket is kept: closing one waits for the kernel to free what the
	// last commit replaced.
	if k.netfilter == nil {
		socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
		if err != nil {
			return 0, err
		}
		k.netfilter = &nl.SocketHandle{Socket: socket}
	}
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: k.netfilter}
	request.AddData(&nl.Nfgenmsg{Version: nl.NFNETLINK_V0})
	replies, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	for _, reply := range replies {
		attributes, _ := nl.ParseRouteAttrAsMap(reply[nl.SizeofNfgenmsg:])
		if id := attributes[unix.NFTA_GEN_ID].Value; len(id) == 4 {
			return binary.BigEndian.Uint32(id), nil
		}
	}
	return 0, errors.Join(err, errors.New("no generation"))
}

func legacyTables(family services.Family) (tables [2]legacyTable, err error) {
	for _, table := range render.Tables() {
		if tables[table], err = readLegacyTable(family, table.String()); err != nil {
			break
		}
	}
	return tables, err
}
