package trace

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// TableName is the nftables table, of family inet, that switches tracing on.
const TableName = "stillproxy-trace"

// tableOwner is NFT_TABLE_F_OWNER: the table goes when its socket closes.
const tableOwner = 2

var ourTable = &nftables.Table{Name: TableName, Family: nftables.TableFamilyINet}

// table is our table in the kernel, and the socket that owns it.
type table struct {
	conn *nftables.Conn
	// started holds the chains that count the packets over the rate limit.
	started []*nftables.Chain
}

// Cleanup removes the table that a killed trace leaves before Linux 5.12, and
// reports whether there was one. A kernel without nftables has none.
func Cleanup() (removed bool, err error) {
	var conn nftables.Conn
	if found, _ := conn.ListTableOfFamily(TableName, ourTable.Family); found == nil {
		return false, nil
	}
	conn.DelTable(ourTable)
	if err = conn.Flush(); errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOENT) {
		return false, nil // it belongs to a running trace, and goes with it
	}
	return err == nil, err
}

func openTable(flags uint32) (*table, error) {
	var socket *netlink.Conn
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		socket = c
		growBuffers(c)
		return nil
	}))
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
		return &table{conn: conn}, nil
	}
	_ = conn.CloseLasting()
	if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EPERM) {
		return nil, errors.New("another trace is running on this host, or \"explain --probe\": wait for it to end")
	}
	return nil, fmt.Errorf("cannot trace without nftables in the kernel: %w", err)
}

// createTable spells out the request, as the library sends no flags.
func createTable(socket *netlink.Conn, flags uint32) error {
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte(TableName + "\x00")},
		{Type: unix.NFTA_TABLE_FLAGS, Data: binary.BigEndian.AppendUint32(nil, flags)},
	})
	if err != nil {
		return err
	}
	batch := []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}
	create := netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge | netlink.Create | netlink.Excl}
	if _, err = socket.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: batch},
		{Header: create, Data: append([]byte{unix.NFPROTO_INET, unix.NFNETLINK_V0, 0, 0}, attributes...)},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: batch},
	}); err == nil {
		_, err = socket.Receive()
	}
	return err
}

// expire empties a set ahead of its time-out.
func (t *table) expire(set string) error {
	t.conn.FlushSet(&nftables.Set{Table: ourTable, Name: set})
	return t.conn.Flush()
}

// skipped returns how many packets the rate limit kept from starting a traced connection.
func (t *table) skipped() (packets uint64) {
	for _, chain := range t.started {
		rules, _ := t.conn.GetRules(ourTable, chain)
		for _, rule := range rules {
			if counter, ok := rule.Exprs[0].(*expr.Counter); ok {
				packets += counter.Packets
			}
		}
	}
	return packets
}

func (t *table) close() {
	t.conn.DelTable(ourTable)
	_ = t.conn.Flush()
	_ = t.conn.CloseLasting()
}
