// Package export is the one entry point for every input that is not TOML: etcd
// databases and key dumps, and Kubernetes objects in JSON or YAML.
package export

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/etcd"
	"stillproxy/services/internal/progress"
	"stillproxy/services/kube"
)

const (
	headSize = 4 << 10
	maxJSON  = 2 << 30
)

// Recognise reports whether a file that starts with head, its first 4 KiB, is
// for Read. If not, it is to be read as TOML. The bytes count before the name.
func Recognise(file string, head []byte) bool { return formatOf(file, head) != formatTOML }

// Read reads the export in f from its start, and names its format. It never changes the
// file, and no error quotes it. An error about the content is a conditions.Condition.
func Read(ctx context.Context, f *os.File, r kube.Request) (objects *kube.Objects, format string, err error) {
	defer func() {
		// A decoder's panic must not end the daemon, and its text could quote the file.
		if recover() != nil {
			err = errors.New("the file is too damaged to decode: export it again")
		}
		if err != nil {
			problem := conditions.Condition{Message: err.Error()}
			errors.As(err, &problem)
			problem.Code, problem.File = services.Invalid, r.File
			objects, err = nil, cmp.Or[error](ctx.Err(), problem)
		}
	}()
	if r.Progress == nil {
		r.Progress = func(int64, int64) {}
	}
	info, err := f.Stat()
	if err != nil {
		return nil, "", err
	}
	size := info.Size()
	head, err := io.ReadAll(io.NewSectionReader(f, 0, headSize))
	kind := formatOf(r.File, head)
	text := progress.Reader(ctx, io.NewSectionReader(f, 0, size), func(done int64) { r.Progress(done, size) })
	switch {
	case err != nil:
	case size == 0:
		err = errors.New("the file is empty: check that the command that made it succeeded")
	case kind.refusal != "":
		err = errors.New(kind.refusal)
	case kind == formatDatabase:
		objects, err = etcd.ReadDatabase(ctx, f, r)
	case kind == formatZip:
		objects, err = etcd.ReadZip(ctx, f, r)
	case kind == formatYAML:
		objects, err = kube.ReadYAML(ctx, r.File, text)
	case size > maxJSON:
		err = fmt.Errorf("the JSON is past the limit of %d GiB: export only services, endpointslices and nodes", maxJSON>>30)
	case kind == formatJSON:
		objects, err = kube.ReadJSON(ctx, r.File, text)
	default:
		objects, err = etcd.ReadDump(ctx, text, r)
	}
	if err == nil {
		objects.Whole = objects.Whole || hasExporterMark(f, size)
	}
	return objects, kind.name, err
}

// Lineage returns the lineage of what Read gave. A revision that a deletion can lower is left out.
func Lineage(objects *kube.Objects, format string, revision int64) kube.Lineage {
	l := objects.Lineage()
	if format == formatDatabase.name || format == formatZip.name || format == formatDumpV3.name {
		l.Revision = revision
	}
	return l
}

// WholeMark ends the JSON of "stillproxy export". It tells the mass-removal guard
// that nothing is left out, even if only the default namespace has services.
const WholeMark = `,"exportedBy":"stillproxy-export"}` + "\n"

func hasExporterMark(f *os.File, size int64) bool {
	end := make([]byte, len(WholeMark))
	_, _ = f.ReadAt(end, size-int64(len(end)))
	return string(end) == WholeMark
}
