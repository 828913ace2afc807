package nftables

import (
	"cmp"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Listings returns the kernel's table and the plan's.
func Listings(p *plan.Plan) (have, want []backend.Listing, err error) {
	r, err := openReader(p.Family)
	if err != nil {
		return nil, nil, err
	}
	defer r.Close()
	wanted, _ := wholeTable(p)
	found, err := r.read(wanted)
	if found != nil && !hasWatch(found) {
		// To serve with none of those rules is no difference, as the kernel may lack what they need.
		dropWatch(wanted)
	}
	return syntax{p.Family}.list(found), syntax{p.Family}.list(wanted), err
}

func (s syntax) list(objects backend.Objects) (listings []backend.Listing) {
	// Only a frontend's own element names its service. The others have the same key.
	owners := map[string]services.Name{}
	for k, e := range objects {
		owners[k.Element] = cmp.Or(backend.OwnerIn(e.Comment), owners[k.Element])
	}
	elements := elementsBySet(objects)
	for k, o := range objects {
		listing, owner := backend.Listing{Table: "table " + TableName, Name: k.Name}, ownerOf(k.Name)
		add := func(text string) { listing.Lines = append(listing.Lines, backend.Line{Owner: owner, Text: text}) }
		prefix := ""
		switch k.Kind {
		case elementKind:
			continue
		case chainKind:
			add("chain " + k.Name)
			prefix = k.Name + ": "
		case setKind:
			add("set " + k.Name)
			listing.Name = "@" + k.Name
			for _, at := range elements[k.Name] {
				owner = cmp.Or(backend.OwnerIn(objects[at].Comment), owners[at.Element])
				add(listing.Name + ": " + s.elementText(at, objects[at]))
			}
		}
		for line := range strings.Lines(o.Text) {
			add(prefix + strings.TrimSpace(line))
		}
		listings = append(listings, listing)
	}
	return listings
}

// ownerOf returns the service of a chain or set that is named "job/namespace/name...".
func ownerOf(name string) services.Name {
	if parts := strings.Split(name, "/"); len(parts) > 2 {
		return services.Name{Namespace: parts[1], Name: parts[2]}
	}
	return services.Name{}
}
