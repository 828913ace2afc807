package route

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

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

// HasBridge reports whether the pods' device is a Linux bridge.
func (h *Host) HasBridge() bool { return h.Bridge != nil && h.Bridge.Kind == "bridge" }

// OnBridge returns the host as if a link were its pods' bridge.
func (h *Host) OnBridge(link *Link) *Host {
	view := *h
	view.Bridge = link
	return &view
}

// prepareBridge lets a reply between two pods of the bridge be translated back.
// It uses the bridge's own option: the global one would put every other bridge
// under the FORWARD policy too.
func (h *Host) prepareBridge(families []services.Family, out *Outcome) {
	if !h.HasBridge() {
		return
	}
	name := h.Bridge.Name
	for _, family := range families {
		on, err := h.BridgeFiltered(family)
		if errors.Is(err, ErrNoBridgeNetfilter) {
			out.warn("pods on %s cannot reach each other through a service, as %v: run \"modprobe br_netfilter\"", name, err)
			break
		}
		if on {
			continue
		}
		if err := h.filterBridge(family); err != nil {
			out.warn("cannot turn on %s for %s: %v", bridgeOptions[family].name, name, err)
			continue
		}
		out.Switched = append(out.Switched, fmt.Sprintf("%s %s=1", name, bridgeOptions[family].name))
	}
	h.setHairpins(out)
}

// BridgeFiltered reports whether traffic between the bridge's ports meets iptables.
func (h *Host) BridgeFiltered(family services.Family) (bool, error) {
	option := bridgeOptions[family]
	if all, err := Sysctl(option.sysctl); err == nil && all != 0 {
		return true, nil
	} else if _, noModule := os.Stat("/sys/module/br_netfilter"); err != nil && noModule != nil {
		return false, ErrNoBridgeNetfilter
	}
	value, err := h.bridgeAttribute(option.attribute)
	if err != nil || len(value) > 0 {
		return len(value) > 0 && value[0] != 0, err
	}
	text, err := os.ReadFile(h.bridgeFile(option.name))
	return strings.TrimSpace(string(text)) == "1", err
}

// FormerBridges names the other bridges that could be the pods' and whose
// traffic meets iptables, as it does for good once one has been. The further
// bridges of container runtimes count from the start, as Set filters them too.
func (h *Host) FormerBridges(family services.Family) []string {
	var names []string
	further := h.runtimeBridges()
	for _, link := range h.Links {
		if slices.Contains(further, link) {
			names = append(names, link.Name)
			continue
		}
		if link == h.Bridge || link.Kind != "bridge" || link.Name != h.wanted.Bridge && !slices.Contains(usualBridges, link.Name) {
			continue
		}
		if on, _ := h.OnBridge(link).BridgeFiltered(family); on {
			names = append(names, link.Name)
		}
	}
	return names
}

func (h *Host) filterBridge(family services.Family) error {
	option := bridgeOptions[family]
	if value, err := h.bridgeAttribute(option.attribute); err != nil {
		return err
	} else if len(value) == 0 {
		return os.WriteFile(h.bridgeFile(option.name), []byte("1"), 0)
	}
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(int(option.attribute), []byte{1})
	request := linkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK, unix.AF_UNSPEC, h.Bridge.Index)
	request.AddData(info)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// bridgeFile is for kernels before 4.4, which have the option only in sysfs.
// Netlink comes first, as /sys may show another network namespace.
func (h *Host) bridgeFile(option string) string {
	return "/sys/class/net/" + h.Bridge.Name + "/bridge/" + option
}

func (h *Host) bridgeAttribute(attribute uint16) ([]byte, error) {
	replies, err := linkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK, unix.AF_UNSPEC, h.Bridge.Index).Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil || len(replies) == 0 {
		return nil, err
	}
	return netfilter.Get(replies[0][unix.SizeofIfInfomsg:], unix.IFLA_LINKINFO, nl.IFLA_INFO_DATA, attribute), nil
}
