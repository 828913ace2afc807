package tracer

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
	"stillproxy/services"
)

// nft joins its arguments into a script, in which any other name could be a command.
var plainName = regexp.MustCompile(`^[\w./ -]+$`)

// Traffic is a kind of packets, for a rule that lets them by. Zero fields match any.
type Traffic struct {
	Mark     uint32 // connections that stillproxy translated, which have this bit
	Replies  bool
	In, Out  string
	From, To netip.Prefix
	Protocol services.Protocol // of Port
	Port     uint16
	Carrier  uint8 // as in a Walk
}

// spell returns the matches in the words of iptables, or of nft.
func (t Traffic) spell(native bool) (words []string) {
	add := func(given bool, iptables, nft string, args ...any) {
		if native {
			iptables = nft
		}
		if given {
			words = append(words, strings.Fields(fmt.Sprintf(iptables, args...))...)
		}
	}
	family := func(r netip.Prefix) string { return nftFamily(services.FamilyOf(r.Addr())) }
	add(t.Mark != 0, "-m connmark --mark %#x/%#[1]x -m conntrack --ctstate DNAT", "ct mark and %#x == %#[1]x ct status dnat", t.Mark)
	add(t.Replies, "-m conntrack --ctstate ESTABLISHED", "ct state established")
	add(t.In != "", "-i %s", "iifname %q", t.In)
	add(t.Out != "", "-o %s", "oifname %q", t.Out)
	add(t.From.IsValid(), "-s %s", family(t.From)+" saddr %s", t.From)
	add(t.To.IsValid(), "-d %s", family(t.To)+" daddr %s", t.To)
	add(t.Carrier != 0, "-p %d", "meta l4proto %d", t.Carrier)
	add(t.Port != 0, "-p %s --dport %d", "%s dport %d", t.Protocol, t.Port)
	return words
}

// AcceptAhead returns the command that accepts traffic ahead of the rule, or nil
// where the chain's name cannot be put into one.
func (r *Rule) AcceptAhead(t Traffic) []string {
	c := r.Chain
	if !c.Table.Native() {
		return slices.Concat([]string{c.Table.Program, "-w", "-t", c.Table.Name, "-I", c.Name, strconv.Itoa(r.Position)}, t.spell(false), []string{"-j", "ACCEPT"})
	} else if !plainName.MatchString(c.Table.Name + c.Name) {
		return nil
	}
	place := "insert"
	if r.Text == "" {
		place = "add"
	}
	return []string{"nft", strings.Join(slices.Concat([]string{place, "rule", c.Table.Name, c.Name}, t.spell(true), []string{"accept"}), " ")}
}

// Removal returns the command that deletes the rule, or makes the policy accept.
// It is nil where the chain's name cannot be put into one.
func (r *Rule) Removal() []string {
	switch c := r.Chain; {
	case !c.Table.Native() && r.Text == "":
		return []string{c.Table.Program, "-w", "-t", c.Table.Name, "-P", c.Name, "ACCEPT"}
	case !c.Table.Native():
		return append([]string{c.Table.Program, "-w", "-t", c.Table.Name, "-D", c.Name}, iptables.Words(r.Text)...)
	case !plainName.MatchString(c.Table.Name + c.Name):
		return nil
	case r.Text == "":
		return []string{"nft", "chain " + c.Table.Name + " " + c.Name + " { policy accept; }"}
	default:
		return []string{"nft", "delete rule " + c.Table.Name + " " + c.Name + " " + strings.TrimPrefix(r.Text, "the rule with ")}
	}
}

// Masquerading returns the command that masquerades traffic which nothing else does.
func Masquerading(t Traffic) []string {
	return slices.Concat([]string{Program(services.FamilyOf(t.From.Addr())), "-w", "-t", "nat", "-A", "POSTROUTING"}, t.spell(false), []string{"-j", "MASQUERADE"})
}

// Early reports whether the packet's way ended before translation, where nothing
// tells a service's traffic from any other.
func (p *Packet) Early() bool { return p.before(dnatPriority + 1) }

// OfDocker reports whether the rule is one with which Docker 28 shields containers.
func (r *Rule) OfDocker() bool {
	return r.Action == Drop && (r.Chain.Name == "DOCKER" || r.Chain.Table.Name == "raw" && (strings.Contains(r.Text, "! -i docker") || strings.Contains(r.Text, "! -i br-")))
}

// RemovalOfOurs returns a shell command that takes all our rules out of an iptables variant.
func (s *Ruleset) RemovalOfOurs() string {
	return s.Program + "-save -c | grep -v " + render.ChainPrefix + " | " + s.Program + "-restore -c"
}
