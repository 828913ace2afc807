package export

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"os"
	"regexp"
	"strconv"

	"stillproxy/services/etcd"
	"stillproxy/services/internal/jsonstream"
	"stillproxy/services/kube"
)

// Lineage returns the lineage of what Read and Revision gave. A revision that a deletion can lower is left out.
func Lineage(objects *kube.Objects, format string, revision int64) kube.Lineage {
	l := objects.Lineage()
	if format == formatDatabase.name || format == formatZip.name || format == formatDumpV3.name {
		l.Revision = revision
	}
	return l
}

// Revision returns the etcd revision that an export has reached at least, or
// zero if it records none. Check the file with Read first.
//
// Snapshots and v3 dumps record it. For the other formats it is the last write to
// any object in them, which a deletion does not raise.
func Revision(ctx context.Context, file string, f *os.File) (int64, error) {
	head := make([]byte, headSize)
	n, _ := f.ReadAt(head, 0)
	kind := formatOf(file, head[:n])
	key, ends := `"resourceVersion"`, ",{}\n"
	switch kind {
	case formatDatabase, formatZip:
		return etcd.Revision(ctx, f)
	case formatDumpV3:
		key = `"revision"`
	case formatDumpV2:
		key = `"modifiedIndex"`
	case formatYAML:
		key, ends = "resourceVersion", "\n"
	}
	field := regexp.MustCompile(`\A\s*` + key + `\s*:\s*["']?(\d+)["']?\s*\z`)
	fields := bufio.NewScanner(jsonstream.Text(io.NewSectionReader(f, 0, maxJSON)))
	fields.Buffer(nil, maxJSON-1)
	fields.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		if end := bytes.IndexAny(data, ends); end >= 0 {
			return end + 1, data[:end], nil
		}
		return bufio.ScanLines(data, atEOF)
	})
	var revision int64
	name := []byte(key)
	for fields.Scan() {
		if !bytes.Contains(fields.Bytes(), name) {
			continue
		}
		if m := field.FindSubmatch(fields.Bytes()); m != nil {
			found, err := strconv.ParseInt(string(m[1]), 10, 64)
			// Of several dumps, the oldest says what all have reached.
			if err == nil && (revision == 0 || found > revision != (kind == formatDumpV3)) {
				revision = found
			}
		}
	}
	return revision, fields.Err()
}
