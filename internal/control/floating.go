package control

import (
	"stillproxy/internal/announce"
	"stillproxy/internal/screen"
)

func printFloating(out *screen.Screen, list []announce.FloatingAddress, node string, limit int) {
	if len(list) == 0 {
		return
	}
	list = worstFirst(list, func(f *announce.FloatingAddress) []bool { return []bool{f.Holder == "", f.Holder == node} })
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
