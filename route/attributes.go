package route

import "github.com/vishvananda/netlink/nl"

// nested returns the value at a path of netlink attributes, or nil.
func nested(data []byte, path ...uint16) []byte {
	for _, kind := range path {
		attributes, _ := nl.ParseRouteAttr(data)
		data = nil
		for _, a := range attributes {
			if a.Attr.Type&nl.NLA_TYPE_MASK == kind {
				data = a.Value
			}
		}
	}
	return data
}
