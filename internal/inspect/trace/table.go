package trace

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// TableName is the nftables table, of family inet, that switches tracing on.
const TableName = netfilter.TraceTable

// tableOwner is NFT_TABLE_F_OWNER: the table goes when its socket closes.
const tableOwner = 2

var ourTable = &nftables.Table{Name: TableName, Family: nftables.TableFamilyINet}

// table is our table in the kernel, and the socket that owns it.
type table struct {
	socket netfilter.Socket
	// started holds the chains that count the packets over the rate limit.
	started []*nftables.Chain
}

// Cleanup removes the table that a killed trace leaves before Linux 5.12, and
// reports whether there was one. A kernel without nftables has none.
func Cleanup() (removed bool, err error) {
	if !netfilter.Loaded() {
		return false, nil
	}
	socket, err := netfilter.Open()
	if err != nil {
		return false, nil
	}
	defer socket.Close()
	found, _ := socket.Ask(unix.NFT_MSG_GETTABLE, 0, unix.NFPROTO_INET, netfilter.Name(unix.NFTA_TABLE_NAME, TableName))
	if len(found) == 0 {
		return false, nil
	}
	if err = deleteTable(socket); errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOENT) {
		return false, nil // it belongs to a running trace, and goes with it
	}
	return err == nil, err
}

func deleteTable(socket netfilter.Socket) error {
	var batch nftables.Conn
	batch.DelTable(ourTable)
	return socket.Commit(&batch)
}

func openTable(flags uint32) (*table, error) {
	socket, err := netfilter.Open()
	if err != nil {
		return nil, err
	}
	if _, err = Cleanup(); err == nil {
		err = createTable(socket, flags)
	}
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) {
		err = createTable(socket, 0) // before Linux 5.12
	}
	if err == nil {
		return &table{socket: socket}, nil
	}
	socket.Close()
	if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EPERM) {
		return nil, errors.New("another trace is running on this host, or \"explain --probe\": wait for it to end")
	}
	return nil, fmt.Errorf("cannot trace, as the kernel refuses the table %s; "+
		"are its modules nf_tables and, before Linux 4.16, nf_tables_inet installed? %w", TableName, err)
}

// createTable spells out the request, as the library sends no flags.
func createTable(socket netfilter.Socket, flags uint32) error {
	data := netfilter.Append([]byte{unix.NFPROTO_INET, unix.NFNETLINK_V0, 0, 0}, TableName+"\x00", unix.NFTA_TABLE_NAME)
	data = netfilter.Append(data, binary.BigEndian.AppendUint32(nil, flags), unix.NFTA_TABLE_FLAGS)
	create := netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Create | netlink.Excl}
	return socket.Send(netlink.Message{Header: create, Data: data})
}

// expire empties a set ahead of its time-out.
func (t *table) expire(set string) error {
	var batch nftables.Conn
	batch.FlushSet(&nftables.Set{Table: ourTable, Name: set})
	return t.socket.Commit(&batch)
}

// skipped returns how many packets the rate limit kept from starting a traced connection.
func (t *table) skipped() (packets uint64) {
	for _, chain := range t.started {
		n, _ := t.socket.Packets(unix.NFPROTO_INET, TableName, chain.Name, "counter")
		packets += n
	}
	return packets
}

func (t *table) close() {
	_ = deleteTable(t.socket)
	t.socket.Close()
}
