package netfilter

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The parts that all our nftables rules are built from. Like nft, a rule loads
// what it looks at into the first register, and then tests or changes that.

// Field is something of a packet or its connection that a rule can load.
type Field struct {
	Size uint32 // in bytes
	Load func(register uint32) expr.Any
}

// Payload is bytes of a header.
func Payload(base expr.PayloadBase, offset, size uint32) Field {
	return Field{size, func(r uint32) expr.Any { return &expr.Payload{DestRegister: r, Base: base, Offset: offset, Len: size} }}
}

// Meta is what the kernel knows of a packet, such as its mark.
func Meta(key expr.MetaKey) Field {
	return Field{4, func(r uint32) expr.Any { return &expr.Meta{Register: r, Key: key} }}
}

// Register numbers the 32-bit words as the kernel lists them.
func Register(word uint32) uint32 {
	if word%4 == 0 {
		return unix.NFT_REG_1 + word/4
	}
	return unix.NFT_REG32_00 + word
}

// Load joins fields in the first register and those after it.
func Load(fields ...Field) (code []expr.Any) {
	var word uint32
	for _, f := range fields {
		code = append(code, f.Load(Register(word)))
		word += (f.Size + 3) / 4
	}
	return code
}

// Compare ends the rule unless the first register compares with data as op says.
func Compare(op expr.CmpOp, data []byte) expr.Any { return &expr.Cmp{Register: 1, Op: op, Data: data} }

// Bitwise changes the first register.
func Bitwise(and, xor []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(and)), Mask: and, Xor: xor}
}
