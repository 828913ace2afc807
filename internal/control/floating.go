package control

import (
	"net/netip"

	"stillproxy/internal/screen"
)

// FloatingAddress is an address that may be announced, as one node sees it.
type FloatingAddress struct {
	Address netip.Addr `json:"address"`
	Holder  string     `json:"holder"` // a node's name; empty for nobody
}

func printFloating(out *screen.Screen, list []FloatingAddress, node string, limit int) {
	if len(list) == 0 {
		return
	}
	list = worstFirst(list, func(f *FloatingAddress) []bool { return []bool{f.Holder == "", f.Holder == node} })
	out.Line("")
	table := out.Table("FLOATING ADDRESS", "ANNOUNCED BY")
	for _, f := range list[:min(len(list), limit)] {
		var holder any = f.Holder
		if f.Holder == "" {
			holder = screen.Bad.Of("nobody")
		}
		table.Row(f.Address.String(), holder)
	}
	table.Print()
	printRest(out, len(list)-limit, "floating IP")
}

// Peer is another node that may hold floating addresses.
type Peer struct {
	Address netip.Addr `json:"address"`
	Name    string     `json:"name"` // its address, until it has been in touch
	Up      bool       `json:"up"`
}
