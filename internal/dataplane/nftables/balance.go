package nftables

import (
	"fmt"
	"strconv"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"stillproxy/internal/plan"
)

// passing matches what passes all tests.
func (s syntax) passing(tests []plan.Test) (r rule) {
	for _, t := range tests {
		of, n := uint32(t.Of), uint32(t.N)
		counter := &expr.Numgen{Register: 1, Modulus: of, Type: unix.NFT_NG_INCREMENTAL}
		switch {
		case t.Seed != 0:
			r = join(r, part(fmt.Sprintf("jhash %s mod %d seed %#x", s.source().text, of, t.Seed), s.source().Load(2),
				&expr.Hash{SourceRegister: 2, DestRegister: 1, Length: s.addressSize(), Modulus: of, Seed: t.Seed}), below(t.N))
		case t.Not:
			r = join(r, part(fmt.Sprintf("numgen inc mod %d != %d", of, n), counter, compare(expr.CmpOpNeq, native(n))))
		default:
			r = join(r, part(fmt.Sprintf("numgen inc mod %d %d", of, n), counter, compare(expr.CmpOpEq, native(n))))
		}
	}
	return r
}

var toNetworkOrder = part("", &expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 4, Size: 4})

// below compares the number that has just been made.
func below(n int) rule {
	return join(toNetworkOrder, part("< "+strconv.Itoa(n), compare(expr.CmpOpLt, be32(uint32(n)))))
}
