package config

import (
	"fmt"
	"net/netip"
	"strings"

	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
)

// Machine is an entry of maintenance: a node's or an endpoint's name, or else a range of addresses.
type Machine struct {
	Name  string       `json:"name,omitempty"`
	Range netip.Prefix `json:"range,omitzero"`
}

// ParseMachine reads an entry of maintenance from the command line.
func ParseMachine(text string) (Machine, error) {
	return machine(tomlvalue.FromFlags(Flags{"": text}).Root().Entries()[0])
}

func machine(v tomlvalue.Value) (Machine, error) {
	text := v.Peek()
	if tomlvalue.IsHostName(text) && services.IsHostName(text) {
		return Machine{Name: strings.ToLower(text)}, nil
	}
	r, err := tomlvalue.Range(v)
	if err != nil {
		err = fmt.Errorf(`%s is not an address, a range or a node's name: write one such as "10.0.0.1", "10.0.0.0/26" or "node-b"`, v)
	}
	return Machine{Range: r}, err
}

func (m Machine) String() string {
	switch {
	case m.Name != "":
		return m.Name
	case m.Range.IsSingleIP():
		return m.Range.Addr().String()
	}
	return m.Range.String()
}
