package diff

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"stillproxy/render"
	"stillproxy/services"
)

// aspect is one kind of thing that rules say of a service.
type aspect uint8

const (
	clusterIPs aspect = iota
	externalIPs
	ports
	nodePorts
	openPorts
	allowFrom
	sourceRanges
	// Each of the rest has one value.
	internalPolicy
	externalPolicy
	affinity
	aspects
)

var aspectNames = [aspects]string{
	"cluster IP", "external addresses", "ports", "node ports", "opened ports", "allow_from",
	"load_balancer_source_ranges", "internal_traffic_policy", "external_traffic_policy", "session_affinity",
}

type set map[string]bool

func (s set) sorted() []string { return slices.Sorted(maps.Keys(s)) }

// pick is a chain that picks an endpoint for one port.
type pick struct {
	family services.Family
	chain  string
}

// facts is a service as one side's rules describe it, in both families.
type facts struct {
	exists bool
	values [aspects]set
	shares map[pick]map[string]float64 // by endpoint
	strays []string                    // rules that no render would have written
}

func newFacts() *facts {
	f := &facts{shares: map[pick]map[string]float64{}}
	for i := range f.values {
		f.values[i] = set{}
	}
	return f
}

func (f *facts) note(a aspect, value string) { f.values[a][value] = true }

func (f *facts) read(family services.Family, leaves []rule, names []string, chains render.Chains) {
	for _, leaf := range leaves {
		f.exists = true
		f.readLeaf(leaf)
	}
	for _, name := range names {
		body, exists := chains[name]
		if !exists {
			continue
		}
		// A chain that someone else's rule points at stays behind, empty.
		f.exists = f.exists || body != ""
		rules := rulesOf(body)
		role, _ := render.RoleOf(name)
		for _, r := range rules {
			target := r.target()
			if target != "DNAT" && !strings.HasPrefix(target, render.ChainPrefix) && (target != "RETURN" || role != render.RoleAllow) {
				f.strays = append(f.strays, "-A "+name+" "+string(r))
			}
		}
		switch role {
		case render.RolePick, render.RolePickLocal:
			f.shares[pick{family, name}] = f.readPick(rules, chains)
		case render.RoleExternal:
			local := slices.ContainsFunc(rules, func(r rule) bool { return r.role() == render.RolePickLocal })
			f.note(externalPolicy, policy(local))
		case render.RoleAllow:
			f.readSources(allowFrom, rules)
		case render.RoleFirewall:
			f.readSources(sourceRanges, rules)
		}
	}
}

func policy(local bool) string {
	if local {
		return services.PolicyLocal.String()
	}
	return services.PolicyCluster.String()
}

func (f *facts) readLeaf(leaf rule) {
	address := leaf.address("-d")
	switch role := leaf.role(); {
	case role == render.RoleCluster:
	case role == render.RoleForeign:
		f.note(openPorts, leaf.port())
	case address == "":
		f.note(nodePorts, leaf.port())
	case role == render.RolePick || role == render.RolePickLocal:
		f.note(clusterIPs, address)
		f.note(internalPolicy, policy(role == render.RolePickLocal))
		port := leaf.port()
		// An unnamed port's label is its number.
		if _, label, _ := strings.Cut(leaf.value("--comment"), ":"); strings.Trim(label, "0123456789") != "" {
			port += "(" + label + ")"
		}
		f.note(ports, port)
	default:
		f.note(externalIPs, address)
	}
}

func (f *facts) readSources(a aspect, rules []rule) {
	for _, r := range rules {
		if source := r.value("-s"); source != "" {
			f.note(a, source)
		}
	}
}

// readPick turns a run of probabilities back into shares.
func (f *facts) readPick(rules []rule, chains render.Chains) map[string]float64 {
	shares, left, sticky := map[string]float64{}, 1.0, services.AffinityNone.String()
	for _, r := range rules {
		if seconds, err := strconv.Atoi(r.value("--seconds")); err == nil {
			sticky = services.AffinityClientIP.String() + " for " + shortDuration(time.Duration(seconds)*time.Second)
			continue
		}
		endpoint := r.value("--to-destination")
		if endpoint == "" && r.role() == render.RoleEndpoint {
			endpoint = rule(strings.ReplaceAll(chains[r.target()], "\n", " ")).value("--to-destination")
		}
		if endpoint == "" {
			continue
		}
		chance, _ := strconv.ParseFloat(cmp.Or(r.value("--probability"), "1"), 64)
		shares[endpoint] += left * chance
		left -= left * chance
	}
	if len(shares) > 0 {
		f.note(affinity, sticky)
	}
	return shares
}

// shortDuration gives "3h" for "3h0m0s".
func shortDuration(d time.Duration) string {
	return strings.Replace(strings.Replace(d.String(), "m0s", "m", 1), "h0m", "h", 1)
}

// hosts returns the addresses of the endpoints, without their ports.
func (f *facts) hosts() set {
	hosts := set{}
	for _, shares := range f.shares {
		for endpoint := range shares {
			if host, _, bracketed := strings.Cut(endpoint, "]"); bracketed {
				endpoint = strings.TrimPrefix(host, "[")
			} else if strings.Count(endpoint, ":") == 1 {
				endpoint, _, _ = strings.Cut(endpoint, ":")
			}
			hosts[endpoint] = true
		}
	}
	return hosts
}
