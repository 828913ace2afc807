package services

import (
	"cmp"
	"fmt"
	"strings"
	"unicode"

	"stillproxy/internal/tomlvalue"
)

// DefaultNamespace holds the services whose name has no namespace.
const DefaultNamespace = "default"

// Name identifies a service.
type Name struct {
	Namespace string
	Name      string
}

// ParseName reads "namespace/name", or a name in the default namespace.
func ParseName(text string) (Name, error) {
	name := Name{DefaultNamespace, text}
	if namespace, rest, found := strings.Cut(text, "/"); found {
		name = Name{namespace, rest}
	}
	return name, name.check()
}

func (n Name) check() error {
	for _, part := range [...]string{n.Namespace, n.Name} {
		if !isLabel(part) {
			return fmt.Errorf("%s is not a valid name: %s", quote(part), labelRule)
		}
	}
	return nil
}

func (n Name) String() string { return n.Namespace + "/" + n.Name }

// Compare orders names by namespace, then by name.
func (n Name) Compare(other Name) int {
	if c := cmp.Compare(n.Namespace, other.Namespace); c != 0 {
		return c
	}
	return cmp.Compare(n.Name, other.Name)
}

// MarshalText writes "namespace/name".
func (n Name) MarshalText() ([]byte, error) { return []byte(n.String()), nil }

// UnmarshalText reads what ParseName reads.
func (n *Name) UnmarshalText(text []byte) (err error) {
	*n, err = ParseName(string(text))
	return err
}

const labelRule = "use up to 63 lower-case letters, digits and '-', with a letter or digit at each end"

// isLabel reports whether text is a DNS label as Kubernetes knows it.
func isLabel(text string) bool {
	if text == "" || len(text) > 63 || text[0] == '-' || text[len(text)-1] == '-' {
		return false
	}
	for _, c := range []byte(text) {
		if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' {
			return false
		}
	}
	return true
}

// IsHostName reports whether text can be a host name. It is lenient about case and '_', as real host names are.
func IsHostName(text string) bool {
	// ToLower would turn the Kelvin sign into k.
	if len(text) > 253 || strings.ContainsFunc(text, func(r rune) bool { return r > unicode.MaxASCII }) {
		return false
	}
	text = strings.ReplaceAll(strings.ToLower(strings.TrimSuffix(text, ".")), "_", "x")
	for label := range strings.SplitSeq(text, ".") {
		if !isLabel(label) {
			return false
		}
	}
	return true
}

var quote = tomlvalue.Quote
