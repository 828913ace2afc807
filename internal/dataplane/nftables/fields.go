package nftables

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// field is one part of an element's key or data. Each fills whole 32-bit words.
type field uint8

const (
	addressField field = iota
	protocolField
	portField
	markField
	verdictField
)

func (s syntax) datatype(fields []field) nftables.SetDatatype {
	var types []nftables.SetDatatype
	for _, f := range fields {
		address := [...]nftables.SetDatatype{nftables.TypeIPAddr, nftables.TypeIP6Addr}[s.family]
		types = append(types, [...]nftables.SetDatatype{address, nftables.TypeInetProto, nftables.TypeInetService, nftables.TypeMark, nftables.TypeVerdict}[f])
	}
	if len(types) == 1 {
		return types[0]
	}
	return nftables.MustConcatSetType(types...)
}

func appendPort(b []byte, port uint16) []byte {
	return append(binary.BigEndian.AppendUint16(b, port), 0, 0)
}

func socketKey(at plan.Socket) string {
	var room [48]byte
	b := append(room[:0], at.Address.AsSlice()...)
	if at.Last > at.First {
		b = appendPort(append(appendPort(b, at.First), b...), at.Last)
	} else {
		b = appendPort(append(b, protocolNumbers[at.Protocol], 0, 0, 0), at.First)
	}
	return string(b)
}

func targetData(target netip.AddrPort) string {
	var room [20]byte
	return string(appendPort(append(room[:0], target.Addr().AsSlice()...), target.Port()))
}

// parseTarget undoes targetData.
func parseTarget(data []byte) netip.AddrPort {
	if len(data) < 4 {
		return netip.AddrPort{}
	}
	addr, _ := netip.AddrFromSlice(data[:len(data)-4])
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(data[len(data)-4:]))
}

func parseProtocol(number byte) services.Protocol {
	return services.Protocol(max(0, slices.Index(protocolNumbers[:], number)))
}

// fieldsText spells a key or data as nft does. Only the last field of an interval is a range.
func (s syntax) fieldsText(fields []field, data string) string {
	var words []string
	for _, f := range fields {
		size := 4
		if f == addressField {
			size = int(s.addressSize())
		}
		if f != verdictField && len(data) < size {
			// Only another program writes such an element: a wildcard, or data of another kind.
			return "*"
		}
		switch f {
		case addressField:
			addr, _ := netip.AddrFromSlice([]byte(data[:size]))
			words = append(words, addr.String())
		case protocolField:
			words = append(words, parseProtocol(data[0]).String())
		case portField:
			words = append(words, strconv.Itoa(int(data[0])<<8|int(data[1])))
		case markField:
			words = append(words, fmt.Sprintf("%#x", wordIn(data)))
		case verdictField:
			return "goto " + data
		}
		data = data[size:]
	}
	text := strings.Join(words, " . ")
	if data != "" {
		text += "-" + s.fieldsText(fields[len(fields)-1:], data[len(data)-4:])
	}
	return text
}
