package tomlvalue

import (
	"fmt"
	"strings"

	"stillproxy/services"
)

// MaxSize is the size in bytes of the largest file.
const MaxSize = 32 << 20

const (
	maxKeyLength = 1024
	maxProblems  = 100_000
	maxItems     = 2 * services.MaxEndpoints // in all lists together
	maxKeys      = services.MaxServices      // in one table
	// Every override is matched against every service.
	maxOverrides = 10_000

	// The library spells out the whole dotted name for every key and table, so
	// a small file of deep keys can take gigabytes. The costs are the bytes
	// that it allocates, roughly; real files stay far below the allowance.
	keyCost, levelCost, tableCost, itemCost = 100, 50, 700, 80
	// It also indexes each key, but the usual few of a list's items share entries.
	indexCost, usualKeys = 350, 8

	baseAllowance, allowancePerByte, maxAllowance = 16 << 20, 250, 1536 << 20
)

// usage counts what a file asks for, against the limits.
type usage struct {
	allowance                             int
	services, endpoints, overrides, items int
}

func newUsage(size int) *usage {
	return &usage{allowance: int(min(baseAllowance+allowancePerByte*int64(size), maxAllowance))}
}

func (u *usage) key(parent, n *node) error {
	if parent.depth == 1 && strings.EqualFold(parent.name, "services") {
		u.services++
	}
	if parent.depth == 1 && strings.EqualFold(parent.name, "overrides") {
		u.overrides++
	}
	switch {
	case u.overrides > maxOverrides:
		return fmt.Errorf(`the file is past the limit of %d overrides: use patterns such as "shop/*"`, maxOverrides)
	case n.depth > services.MaxNesting:
		return fmt.Errorf("nesting of lists, tables or dotted keys is past the limit of %d levels: a service needs at most 6", services.MaxNesting)
	case n.length > maxKeyLength:
		return fmt.Errorf("a key, with the names of its tables, is longer than the limit of %d bytes: shorten it", maxKeyLength)
	case u.services > services.MaxServices:
		return fmt.Errorf("the file is past the limit of %d services: remove some", services.MaxServices)
	case parent.keys > maxKeys:
		return fmt.Errorf("a table is past the limit of %d keys: remove some", maxKeys)
	case n.inList && parent.keys <= usualKeys:
		return u.spend(keyCost + int(n.depth)*levelCost/2 + int(n.length))
	}
	return u.spend(keyCost + indexCost + n.pathCost())
}

func (u *usage) path(n *node) error { return u.spend(n.pathCost()) }

func (u *usage) table(n *node) error { return u.spend(tableCost + int(n.length)) }

func (u *usage) item(list *node) error {
	if strings.EqualFold(list.name, string(services.KeyEndpoints)) {
		if u.endpoints++; u.endpoints > services.MaxEndpoints {
			return fmt.Errorf("the file is past the limit of %d endpoints: remove some", services.MaxEndpoints)
		}
	}
	if u.items++; u.items > maxItems {
		return fmt.Errorf("the file's lists are past the limit of %d items: split it into several files", maxItems)
	}
	return u.spend(itemCost)
}

func (n *node) pathCost() int { return int(n.depth)*levelCost + int(n.length) }

func (u *usage) spend(cost int) error {
	if u.allowance -= cost; u.allowance < 0 {
		return fmt.Errorf("the file has too many keys and values, or too deep ones: reading it is past the limit of %d times its size or %d MiB of memory: split it into several files", allowancePerByte, maxAllowance>>20)
	}
	return nil
}
