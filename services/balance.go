package services

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Balance says how a new connection gets its endpoint.
type Balance uint8

// The ways to balance.
const (
	BalanceRandom Balance = iota
	BalanceRoundRobin
	BalanceSource
)

var balanceWords = []string{"random", "round_robin", "source"}

// ParseBalance reads a way to balance in any letter case.
func ParseBalance(text string) (Balance, error) {
	b, err := parseWord[Balance](text, balanceWords)
	if err != nil {
		err = fmt.Errorf(`%w (rr and wrr are "round_robin"; sh and mh are "source"; there is no least connections)`, err)
	}
	return b, err
}

func (b Balance) String() string { return balanceWords[b] }

// MaxSourcePool is the longest list that source_address may be.
const MaxSourcePool = 64

// SourceAddress says whom an endpoint sees, in a connection to an external IP, a load
// balancer IP or a node port. The zero value is the node.
type SourceAddress struct {
	Client bool
	// Pool is sorted, and may hold both families.
	Pool []netip.Addr
}

// IsNode reports whether the key has its default.
func (a SourceAddress) IsNode() bool { return !a.Client && len(a.Pool) == 0 }

// Equal reports whether both are written alike.
func (a SourceAddress) Equal(b SourceAddress) bool {
	return a.Client == b.Client && slices.Equal(a.Pool, b.Pool)
}

// String gives "node", "client", or the addresses.
func (a SourceAddress) String() string {
	switch {
	case a.Client:
		return "client"
	case a.IsNode():
		return "node"
	}
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(a.Pool), "[]"), " ", ", ")
}
