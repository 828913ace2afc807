// Package trace shows what the kernel does with real packets.
package trace

import (
	"errors"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// TableName is the nftables table, of family inet, that switches tracing on.
const TableName = "stillproxy-trace"

// Cleanup removes the table that a killed trace leaves before Linux 5.12, and
// reports whether there was one. A kernel without nftables has none.
func Cleanup() (removed bool, err error) {
	var conn nftables.Conn
	table, err := conn.ListTableOfFamily(TableName, nftables.TableFamilyINet)
	if err != nil {
		return false, nil //nolint:nilerr // no table, or no nftables
	}
	conn.DelTable(table)
	if err = conn.Flush(); errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOENT) {
		return false, nil // it belongs to a running trace, and goes with it
	}
	return err == nil, err
}
