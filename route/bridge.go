package route

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

var bridgeOptions = [...]struct {
	name, sysctl string
	attribute    uint16
}{
	services.IPv4: {"nf_call_iptables", "net/bridge/bridge-nf-call-iptables", nl.IFLA_BR_NF_CALL_IPTABLES},
	services.IPv6: {"nf_call_ip6tables", "net/bridge/bridge-nf-call-ip6tables", nl.IFLA_BR_NF_CALL_IP6TABLES},
}

// ErrNoBridgeNetfilter means that no bridge can hand packets to iptables.
var ErrNoBridgeNetfilter = errors.New("the br_netfilter module is not loaded")

// AllBridgesFiltered reports whether the host sends the traffic of every bridge
// through iptables.
func AllBridgesFiltered(family services.Family) bool {
	on, _ := Sysctl(bridgeOptions[family].sysctl)
	return on != 0
}

// prepareBridge lets a reply between two pods of the bridge be translated back.
// It uses the bridge's own option: the global one would put every other bridge
// under the FORWARD policy too.
func (h *Host) prepareBridge(bridge *Link, families []services.Family, out *Outcome) {
	for _, family := range families {
		on, err := bridge.Filtered(family)
		if errors.Is(err, ErrNoBridgeNetfilter) {
			out.warn(bridgeNetfilter, "pods on %s cannot reach each other through a service, as %v: run \"modprobe br_netfilter\"", bridge.Name, err)
			break
		}
		if on {
			continue
		}
		if err := bridge.filter(family); err != nil {
			out.warn(bridgeNetfilter, "cannot turn on %s for %s: %v", bridgeOptions[family].name, bridge.Name, err)
			continue
		}
		out.Switched = append(out.Switched, fmt.Sprintf("%s %s=1", bridge.Name, bridgeOptions[family].name))
	}
	h.setHairpins(bridge, out)
}

// Filtered reports whether the link is a bridge, and traffic between its ports meets iptables.
func (l *Link) Filtered(family services.Family) (bool, error) {
	if !l.IsBridge() {
		return false, nil
	}
	all, err := Sysctl(bridgeOptions[family].sysctl)
	if all != 0 {
		return true, nil
	}
	if _, noModule := os.Stat("/sys/module/br_netfilter"); err != nil && noModule != nil {
		return false, ErrNoBridgeNetfilter
	}
	value, file := l.bridgeOption(family)
	if len(value) > 0 {
		return value[0] != 0, nil
	}
	on, err := readNumber(file)
	return on != 0, err
}

// FormerBridges names the other bridges that could be the pods' and whose
// traffic meets iptables, as it does for good once one has been. The further
// bridges of container runtimes count from the start, as Set filters them too.
func (h *Host) FormerBridges(family services.Family) []string {
	return h.Where(func(l *Link) bool {
		on, _ := l.Filtered(family)
		usual := l.Name == h.wanted.Bridge || slices.Contains(usualBridges, l.Name)
		return l != h.Bridge && (on && usual || h.isRuntimeBridge(l))
	}).Names()
}

func (l *Link) filter(family services.Family) error {
	if value, file := l.bridgeOption(family); len(value) == 0 {
		return os.WriteFile(file, []byte("1"), 0)
	}
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(int(bridgeOptions[family].attribute), []byte{1})
	_, err := linkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK, unix.AF_UNSPEC, l.Index, info)
	return err
}

// bridgeOption returns the option's value. Kernels before 4.4 give none, and have only the file.
// Netlink comes first, as /sys may show another network namespace.
func (l *Link) bridgeOption(family services.Family) (value []byte, file string) {
	option := bridgeOptions[family]
	value = netfilter.Get(l.attributes, unix.IFLA_LINKINFO, nl.IFLA_INFO_DATA, option.attribute)
	return value, "/sys/class/net/" + l.Name + "/bridge/" + option.name
}
