package config

import (
	"fmt"
	"strings"

	"stillproxy/internal/tomlvalue"
)

// ProxyMode says which of the kernel's packet filters carries the services.
type ProxyMode uint8

// The proxy modes.
const (
	IPTables ProxyMode = iota
	NFTables
)

func (m ProxyMode) String() string { return [...]string{"iptables", "nftables"}[m] }

func proxyMode(v tomlvalue.Value) (ProxyMode, error) {
	for _, mode := range []ProxyMode{IPTables, NFTables} {
		if strings.EqualFold(strings.TrimSpace(v.Peek()), mode.String()) {
			return mode, nil
		}
	}
	return IPTables, fmt.Errorf(`%s is not a proxy mode: write "iptables" or "nftables"`, v)
}
