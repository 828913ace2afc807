// Package export is the one entry point for every input that is not TOML: etcd
// databases and key dumps, and Kubernetes objects in JSON or YAML.
package export

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"stillproxy/internal/conditions"
	"stillproxy/services/etcd"
	"stillproxy/services/kube"
)

const (
	headSize = 4 << 10
	maxJSON  = 2 << 30
)

// Recognise reports whether a file that starts with head, its first 4 KiB, is
// for Read. If not, it is to be read as TOML. The bytes count before the name.
func Recognise(file string, head []byte) bool { return formatOf(file, head) != formatTOML }

// Read reads the export in f from its start, and names its format. It never
// changes the file, and no error quotes it. file is for messages; an error
// about the content is a conditions.Condition. progress may be nil.
func Read(ctx context.Context, file string, f *os.File, progress func(done, total int64)) (objects *kube.Objects, format string, err error) {
	return ReadCluster(ctx, file, f, "", progress)
}

// ReadCluster is Read for an etcd that several clusters may share. The prefix
// means nothing to an export that is not of etcd.
func ReadCluster(ctx context.Context, file string, f *os.File, prefix etcd.Prefix, progress func(done, total int64)) (objects *kube.Objects, format string, err error) {
	refuse := func(message string) error { return conditions.Condition{File: file, Message: message} }
	defer func() {
		// A decoder's panic must not end the daemon, and its text could quote the file.
		if recover() != nil {
			objects, err = nil, refuse("the file is too damaged to decode: export it again")
		}
	}()
	if progress == nil {
		progress = func(int64, int64) {}
	}
	info, err := f.Stat()
	switch {
	case err != nil:
		return nil, "", err
	case !info.Mode().IsRegular():
		return nil, "", refuse("this is not a regular file: save the export in one")
	case info.Size() == 0:
		return nil, "", refuse("the file is empty: check that the command that made it succeeded")
	}
	head := make([]byte, headSize)
	n, err := f.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, "", err
	}

	kind := formatOf(file, head[:n])
	text := &progressReader{io.NewSectionReader(f, 0, info.Size()), progress, 0}
	switch {
	case kind.refusal != "":
		err = refuse(kind.refusal)
	case kind == formatDatabase:
		objects, err = prefix.ReadDatabase(ctx, file, f, progress)
	case kind == formatZip:
		objects, err = prefix.ReadZip(ctx, file, f, progress)
	case kind == formatYAML:
		objects, err = kube.ReadYAML(ctx, file, text)
	case info.Size() > maxJSON:
		err = refuse(fmt.Sprintf("the JSON is past the limit of %d GiB: export only services, endpointslices and nodes", maxJSON>>30))
	case kind == formatJSON:
		objects, err = kube.ReadJSON(ctx, file, text)
	default:
		objects, err = prefix.ReadDump(ctx, file, text)
	}
	if err == nil {
		objects.Whole = kind == formatDatabase || kind == formatZip || hasExporterMark(f, info.Size())
	}
	return objects, kind.name, err
}

// hasExporterMark looks for the field with which stillproxy-export ends its JSON.
func hasExporterMark(f *os.File, size int64) bool {
	const mark = `,"exportedBy":"stillproxy-export"}` + "\n"
	end := make([]byte, len(mark))
	_, _ = f.ReadAt(end, size-int64(len(end)))
	return string(end) == mark
}

type progressReader struct {
	file     *io.SectionReader
	progress func(done, total int64)
	done     int64
}

func (r *progressReader) Read(p []byte) (int, error) {
	const step = 1 << 20
	n, err := r.file.Read(p)
	before := r.done
	if r.done += int64(n); r.done/step > before/step || n > 0 && r.done == r.file.Size() {
		r.progress(r.done, r.file.Size())
	}
	return n, err
}
