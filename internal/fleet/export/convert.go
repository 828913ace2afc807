// Package export fetches a cluster's services, and makes the one file that nodes pull.
//
//	settings.go  the variables
//	connect.go   etcdctl's connection flags, and the choice of a member
//	etcd.go      listing and watching our keys
//	command.go   kubectl, or a command in the place of etcdctl
//	once.go      one export into a source file
//	publish.go   the loop that keeps a published file up to date
//	edition.go   what that file holds
//	file.go      locks and directories
//	convert.go   the same file from exports that are already on disk
package export

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/export"
	"stillproxy/services/kube"
	"stillproxy/services/published"
	"stillproxy/services/tomlfile"
)

var noLastGood = conditions.Define("no-last-good", conditions.Note)

// Options say how to publish.
type Options struct {
	Revision int64  // zero for the lowest that the exports record
	Prefix   string // picks one cluster of a shared etcd
	// LastGood names a file in which to keep the exports' objects until the next
	// time, so that one that has become invalid keeps its last good definition.
	LastGood string
}

// inputs is what the files hold.
type inputs struct {
	objects   map[string]*kube.Objects
	exports   []*kube.Objects
	documents []*services.Document
	revision  int64
	checked   time.Time
	// lineage is that of the first file that names a cluster, which is at clusterPath.
	lineage     kube.Lineage
	clusterPath string
}

// Convert returns the published file for some exports and service files. It
// leaves service ranges and address conflicts to the nodes, which decide them as
// they would for the exports themselves.
func Convert(ctx context.Context, paths []string, o Options) (text []byte, warnings []conditions.Condition, err error) {
	in := inputs{objects: map[string]*kube.Objects{}, checked: time.Now()}
	for _, path := range paths {
		if err := in.read(ctx, path, o); err != nil {
			return nil, nil, err
		}
	}
	revision := cmp.Or(o.Revision, in.revision)
	if revision == 0 {
		return nil, nil, errors.New("the sources record no etcd revision: give --source-revision a number that only grows, such as $(date +%s)")
	}
	if o.LastGood != "" {
		if err := keepLastGood(o.LastGood, in.objects); err != nil {
			warnings = append(warnings, noLastGood.In(o.LastGood, "last good definitions are not available: %v", err))
		}
	}
	in.lineage.Revision = cmp.Or(o.Revision, in.lineage.Revision)
	whole := merge(append(in.documents, kube.Join(in.exports)...), &in.lineage, in.clusterPath)
	whole.Cluster.SourceRevision = revision
	warnings = append(warnings, whole.Warnings...)
	text, err = published.Write(services.NewCatalog(whole.Services, whole.Cluster), in.checked, in.lineage, warnings)
	return text, warnings, err
}

// merge makes one document of several. It notes in the lineage the services that are not from the cluster's file.
func merge(documents []*services.Document, lineage *kube.Lineage, clusterPath string) *services.Document {
	whole := services.Concat(documents...)
	all, repeats := withoutRepeats(whole.Services)
	whole.Services, whole.Warnings = all, append(whole.Warnings, repeats...)
	for _, s := range all {
		if lineage.UID != "" && s.Origin.File != clusterPath {
			lineage.Others = append(lineage.Others, s.Name)
		}
	}
	return whole
}

func (in *inputs) read(ctx context.Context, path string, o Options) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	} else if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file: name each file to publish", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	head := make([]byte, 4<<10)
	n, _ := f.ReadAt(head, 0)
	if n > 0 && !export.Recognise(path, head[:n]) {
		return in.readServiceFile(path, f, info.ModTime())
	}
	objects, format, err := export.Read(ctx, f, kube.Request{File: path, Prefix: o.Prefix})
	if err != nil {
		return err
	}
	in.objects[path], in.exports = objects, append(in.exports, objects)
	in.noteExport(path, objects.Revision, info.ModTime(), export.Lineage(objects, format, objects.Revision))
	return nil
}

func (in *inputs) readServiceFile(path string, f io.Reader, modified time.Time) error {
	text, err := io.ReadAll(io.LimitReader(f, tomlfile.MaxSize+1))
	if err != nil {
		return err
	}
	document, problems := tomlfile.Parse(path, text)
	if err := published.CheckEnd(text); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	} else if len(problems) > 0 {
		return problems[0]
	}
	// Only exports age.
	if revision := document.Cluster.SourceRevision; revision > 0 {
		in.noteExport(path, revision, modified, published.Lineage(text, revision))
	}
	in.documents = append(in.documents, document)
	return nil
}

// noteExport keeps the revision and the time of the oldest export, and the first cluster.
func (in *inputs) noteExport(path string, revision int64, checked time.Time, lineage kube.Lineage) {
	if in.clusterPath == "" && lineage.UID != "" && !lineage.Older {
		in.clusterPath, in.lineage = path, lineage
	}
	if revision > 0 && (in.revision == 0 || revision < in.revision) {
		in.revision = revision
	}
	if checked.Before(in.checked) {
		in.checked = checked
	}
}

// keepLastGood completes the exports from the file, and then saves them in it.
func keepLastGood(path string, exports map[string]*kube.Objects) error {
	previous, err := loadLastGood(path)
	for name, objects := range exports {
		objects.KeepLastGood(previous[name])
	}
	return errors.Join(err, saveLastGood(path, exports))
}

func loadLastGood(path string) (exports map[string]*kube.Objects, err error) {
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &exports)
	} else if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return exports, err
}

func saveLastGood(path string, exports map[string]*kube.Objects) error {
	before, _ := os.ReadFile(path)
	after, err := json.Marshal(exports)
	if err != nil || bytes.Equal(before, after) {
		return err
	}
	return published.Replace(path, after, 0o600, time.Now())
}

// withoutRepeats leaves out every service whose name has two different
// definitions: only a node knows which of them is active.
func withoutRepeats(all []*services.Service) (rest []*services.Service, warnings []conditions.Condition) {
	revision := func(s *services.Service) string {
		return services.NewCatalog([]*services.Service{s}, services.Cluster{}).Revision()
	}
	first, contested := make(map[services.Name]*services.Service, len(all)), map[services.Name]bool{}
	for _, s := range all {
		if other := first[s.Name]; other == nil {
			first[s.Name], rest = s, append(rest, s)
		} else if revision(other) != revision(s) {
			contested[s.Name] = true
			warnings = append(warnings, services.ExportConflict.Of(s.NameConflict(other))...)
		}
	}
	return slices.DeleteFunc(rest, func(s *services.Service) bool { return contested[s.Name] }), warnings
}
