package kube

import "stillproxy/services"

// APIService is in every cluster, and keeps its UID for the cluster's life.
var APIService = services.Name{Namespace: services.DefaultNamespace, Name: "kubernetes"}

// Lineage tells whether one export is the next of another's cluster. Published
// files carry its JSON form, so that is stable across releases.
type Lineage struct {
	UID      string `json:"uid,omitempty"`      // APIService's
	Revision int64  `json:"revision,omitempty"` // etcd's, or zero where it is not known
	// Whole means that the export is known to leave nothing out. Otherwise the next two tell.
	Whole      bool `json:"whole,omitempty"`
	Endpoints  bool `json:"endpoints,omitempty"`  // it has slices or Endpoints objects
	Namespaces bool `json:"namespaces,omitempty"` // it has services outside the default namespace
	// Others are the services of a published file that are not the cluster's, such as those of service files in etcd.
	Others []services.Name `json:"others,omitempty"`
	// Older marks the file of a publisher that recorded no UID. Any UID then stands for APIService.
	Older bool `json:"-"`
}

// Lineage returns the export's. It has a revision only if the API server's lists name one.
func (o *Objects) Lineage() Lineage {
	c := &o.content
	l := Lineage{Revision: c.ListRevision, Whole: o.Whole, Endpoints: len(c.Slices)+len(c.Endpoints) > 0}
	for _, s := range c.Services {
		l.UID += s.UID
		l.Namespaces = l.Namespaces || s.Name.Namespace != services.DefaultNamespace
	}
	return l
}

// Mismatch says why l is not the next export of the cluster in before, or returns "".
func (l Lineage) Mismatch(before Lineage) string {
	older, bothOlder := l.Older || before.Older, l.Older && before.Older
	switch {
	case l.UID == "" && (before.UID != "" || !bothOlder):
		return "it has no Service default/kubernetes with a UID"
	case before.UID == "" && !bothOlder, l.UID != before.UID && !older:
		return "its Service default/kubernetes has another UID"
	case l.Revision != 0 && l.Revision < before.Revision, older && l.Revision <= before.Revision:
		return "its etcd revision has not risen"
	case !l.Whole && !l.Endpoints:
		return "it has no EndpointSlices"
	case !l.Whole && !l.Namespaces && before.Namespaces:
		return "it has only the default namespace, as without kubectl's -A"
	}
	return ""
}
