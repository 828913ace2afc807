package nftables

import (
	"encoding/binary"

	"stillproxy/internal/netfilter"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// encode appends an expression as an item of a rule's list. Those that stand in the rules
// of every endpoint are encoded here, as the library would take longer than the kernel does.
func encode(b []byte, e expr.Any) []byte {
	switch e := e.(type) {
	case *expr.Payload:
		return expression(b, "payload", e.DestRegister, uint32(e.Base), e.Offset, e.Len)
	case *expr.Cmp:
		return expression(b, "cmp", e.Register, uint32(e.Op), e.Data)
	case *expr.Bitwise:
		return expression(b, "bitwise", e.SourceRegister, e.DestRegister, e.Len, e.Mask, e.Xor)
	case *expr.Immediate:
		return expression(b, "immediate", e.Register, e.Data)
	case *expr.Verdict:
		return expression(b, "immediate", uint32(unix.NFT_REG_VERDICT), e)
	case *expr.Numgen:
		return expression(b, "numgen", e.Register, e.Modulus, e.Type)
	case *expr.Hash:
		return expression(b, "hash", e.SourceRegister, e.DestRegister, e.Length, e.Modulus, e.Seed)
	}
	// Only iptables' own expressions need the family, or can fail.
	encoded, _ := expr.Marshal(0, e)
	return netfilter.Append(b, encoded, unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED)
}

// expression takes the values in the order in which linux/netfilter/nf_tables.h numbers their attributes.
func expression(b []byte, name string, values ...any) []byte {
	data := make([]byte, 0, 128)
	for i, value := range values {
		switch kind := uint16(i + 1); value := value.(type) {
		case uint32:
			data = netfilter.Append(data, binary.BigEndian.AppendUint32(make([]byte, 0, 4), value), kind)
		case []byte:
			data = netfilter.Append(data, value, kind, unix.NFTA_DATA_VALUE)
		case *expr.Verdict:
			data = appendVerdict(data, kind, value)
		}
	}
	item := netfilter.Append(make([]byte, 0, 160), name+"\x00", unix.NFTA_EXPR_NAME)
	item = netfilter.Append(item, data, unix.NFTA_EXPR_DATA|unix.NLA_F_NESTED)
	return netfilter.Append(b, item, unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED)
}

func appendVerdict(b []byte, kind uint16, v *expr.Verdict) []byte {
	verdict := netfilter.Append(nil, be32(uint32(v.Kind)), unix.NFTA_VERDICT_CODE)
	if v.Chain != "" {
		verdict = netfilter.Append(verdict, v.Chain+"\x00", unix.NFTA_VERDICT_CHAIN)
	}
	return netfilter.Append(b, verdict, kind, unix.NFTA_DATA_VERDICT|unix.NLA_F_NESTED)
}
