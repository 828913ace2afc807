package config

// ProxyMode says which of the kernel's packet filters carries the services.
type ProxyMode uint8

// The proxy modes.
const (
	IPTables ProxyMode = iota
	NFTables
)

func (m ProxyMode) String() string { return [...]string{"iptables", "nftables"}[m] }
