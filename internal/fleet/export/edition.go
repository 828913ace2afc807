package export

import (
	"reflect"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/kube"
	"stillproxy/services/published"
)

// edition is what the published file holds. Each is made from the one before, so
// that only the services that changed are joined and hashed.
type edition struct {
	objects  *kube.Objects
	joined   map[*kube.Objects]*services.Document
	catalog  *services.Catalog
	lineage  kube.Lineage
	warnings []conditions.Condition
}

// advance takes the next objects, which are from the named file, and reports whether nodes would see a difference.
func (e *edition) advance(objects *kube.Objects, file string) (changed bool) {
	objects.KeepLastGood(e.objects)
	documents, lineage := kube.Rejoin([]*kube.Objects{objects}, e.joined), objects.Lineage()
	if lineage.UID == "" {
		lineage = kube.Lineage{} // the rest says nothing without a cluster
	}
	whole := merge(documents, &lineage, file)

	var set []*services.Service
	var remove []services.Name
	present := make(map[services.Name]bool, len(whole.Services))
	for _, s := range whole.Services {
		present[s.Name] = true
		if was := e.catalog.Find(s.Name); was != s && !reflect.DeepEqual(was, s) {
			set = append(set, s)
		}
	}
	for _, s := range e.catalog.Services() {
		if !present[s.Name] {
			remove = append(remove, s.Name)
		}
	}
	changed = len(set)+len(remove) > 0 ||
		!reflect.DeepEqual([]any{e.catalog.Cluster(), e.lineage, e.warnings}, []any{whole.Cluster, lineage, whole.Warnings})
	*e = edition{
		objects: objects, joined: map[*kube.Objects]*services.Document{objects: documents[0]},
		catalog: e.catalog.With(set, remove).WithCluster(whole.Cluster), lineage: lineage, warnings: whole.Warnings,
	}
	return changed
}

func (e *edition) text(revision int64, checked time.Time) ([]byte, error) {
	cluster, lineage := e.catalog.Cluster(), e.lineage
	cluster.SourceRevision, lineage.Revision = revision, revision
	return published.Write(e.catalog.WithCluster(cluster), checked, lineage, e.warnings)
}
