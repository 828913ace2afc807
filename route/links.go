package route

import (
	"errors"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Links lists the links of the calling thread's network namespace. With
// netlink.ErrDumpInterrupted it returns those that it got.
//
// Use it and LinkByIndex in place of the library's calls. Those also ask for each
// SR-IOV function, and about 222 on one card overflow the reply's 16-bit lengths.
func Links() ([]netlink.Link, error) { return getLinks(unix.NLM_F_DUMP, 0) }

// LinkByIndex returns one link of the calling thread's network namespace.
func LinkByIndex(index int) (netlink.Link, error) {
	links, err := getLinks(unix.NLM_F_ACK, index)
	if len(links) == 0 {
		return nil, errors.Join(unix.ENODEV, err)
	}
	return links[0], err
}

// skipStats is RTEXT_FILTER_SKIP_STATS. With any filter, the kernel makes room in
// a dump for the largest link, such as one with many alternative names.
const skipStats = 1 << 3

func getLinks(flags, index int) (links []netlink.Link, err error) {
	request := linkRequest(unix.RTM_GETLINK, flags, unix.AF_UNSPEC, index)
	request.AddData(nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStats)))
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	for _, reply := range replies {
		link, err := netlink.LinkDeserialize(nil, reply)
		if err != nil {
			return nil, err
		}
		links = append(links, link)
	}
	return links, err
}

func linkRequest(kind, flags, family, index int) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(kind, flags)
	header := nl.NewIfInfomsg(family)
	header.Index = int32(index)
	request.AddData(header)
	return request
}
