package netfilter

import (
	"time"

	"github.com/vishvananda/netlink/nl"

	"stillproxy/services"
)

// EachTimedFlow is EachFlow, with the time after which conntrack forgets the connection unless a packet comes.
func EachTimedFlow(family services.Family, visit func(conn services.Flow, left time.Duration)) error {
	return eachEntry(family, func(conn services.Flow, entry []byte) {
		visit(conn, time.Duration(Uint32(entry, nl.CTA_TIMEOUT))*time.Second)
	})
}
