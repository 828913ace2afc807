// Package published writes and checks the file that a web server hands to the
// nodes. It is a service file with a fixed start and end:
//
//	# Published by stillproxy. Source checked at 2026-01-02T15:04:05Z.
//	# revision 9f2c41d07be35a68
//	# lineage {"uid":"…","revision":48213,"whole":true}
//
//	[cluster]
//	source_revision = 48213
//	…
//	# End of the published file.
//
// The time is in the file so that no copy on the way can make an old export look
// new. The last line tells a whole file from one that was cut between two services.
// The lineage is a comment, since an older node refuses a key that it does not know.
package published

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

const (
	firstLine   = "# Published by stillproxy. Source checked at "
	lastLine    = "# End of the published file."
	lineageMark = "\n# lineage "
)

var start = regexp.MustCompile(`\A\x{FEFF}?` + regexp.QuoteMeta(firstLine) + `(\S+)\.\s+(?:#.*\s+)*\[cluster\]\s+source_revision = ([1-9]\d{0,17})\r?\n`)

// File is a valid service file with a source revision.
type File struct {
	Text     []byte
	Revision int64 // the source revision
	// Checked is when the source was last seen to hold this, by the publisher's
	// clock. It is zero in a file that another program wrote.
	Checked time.Time
}

// lastValid is what followed the source revision in the last valid file. A
// renewal leaves that as it was, and so needs no parsing, and a change needs little.
var lastValid struct {
	sync.Mutex
	content []byte
	parsed  tomlfile.Earlier
}

// Write returns the published file. A service that only the warnings name is written as invalid.
func Write(catalog *services.Catalog, checked time.Time, l kube.Lineage, warnings []conditions.Condition) ([]byte, error) {
	lineage, _ := json.Marshal(l) // it has only text and numbers
	text := new(bytes.Buffer)
	fmt.Fprintf(text, "%s%s.\n# revision %s%s%s\n\n", firstLine, checked.UTC().Format(time.RFC3339), catalog.Revision(), lineageMark, lineage)
	if err := tomlfile.Write(text, catalog.Services(), catalog.Cluster()); err != nil {
		return nil, err
	}
	// An invalid service keeps its name, so that nodes do not take it for deleted.
	invalid := map[services.Name]string{}
	for _, w := range warnings {
		if name, err := services.ParseName(w.Service); err == nil && catalog.Find(name) == nil {
			invalid[name], _, _ = strings.Cut(w.Message, "; until then")
		}
	}
	file := text.Bytes()
	for _, name := range slices.SortedFunc(maps.Keys(invalid), services.Name.Compare) {
		file = tomlfile.AppendInvalid(file, name, invalid[name])
	}
	file = append(file, "\n"+lastLine+"\n"...)
	if len(file) > tomlfile.MaxSize {
		return nil, fmt.Errorf("the output is past the limit of %d MiB that nodes read: publish the services as several files", tomlfile.MaxSize>>20)
	}
	return file, nil
}

// CheckEnd refuses a published file that lacks its last line. Any other text passes.
func CheckEnd(text []byte) error {
	if bytes.Contains(text[:min(len(text), 1<<10)], []byte(firstLine)) && !bytes.Contains(text, []byte("\n"+lastLine)) {
		return fmt.Errorf("the file is cut short, as it lacks the line %q: write it under another name and rename it into place", lastLine)
	}
	return nil
}

// Lineage returns the lineage of a published file with the given source revision.
func Lineage(text []byte, revision int64) (l kube.Lineage) {
	if _, rest, found := bytes.Cut(text, []byte(lineageMark)); found {
		_ = json.NewDecoder(bytes.NewReader(rest)).Decode(&l) // a damaged one matches no cluster
		return l
	}
	if bytes.Contains(text, []byte(`[services."default/kubernetes"]`)) {
		l.UID = "unknown"
	}
	l.Older, l.Whole, l.Namespaces, l.Revision = true, true, true, revision
	return l
}

// Head reads the start of a file, and checks nothing else. It also returns what follows
// the source revision, which is nil in a file that another program wrote.
func Head(text []byte) (file File, content []byte) {
	file.Text = text
	if m := start.FindSubmatch(text); m != nil {
		file.Checked, _ = time.Parse(time.RFC3339, string(m[1]))
		file.Revision, _ = strconv.ParseInt(string(m[2]), 10, 64)
		content = text[len(m[0]):]
	}
	return file, content
}

// Open checks a published file. It decodes only what differs from the last valid one.
func Open(text []byte) (File, error) {
	if err := CheckEnd(text); err != nil {
		return File{}, err
	}
	lastValid.Lock()
	defer lastValid.Unlock()
	file, content := Head(text)
	if content != nil && bytes.Equal(content, lastValid.content) {
		return file, nil
	}
	document, tables, problems := tomlfile.Reparse("", text, lastValid.parsed)
	switch file.Revision = document.Cluster.SourceRevision; {
	case content == nil && file.Revision == 0:
		return File{}, errors.New(`it is not a published file: check the address, and that "stillproxy convert --publish" wrote the file`)
	case len(problems) > 0:
		return File{}, fmt.Errorf("the file is not valid, perhaps because the server's stillproxy is newer: %s", problems[0].Message)
	}
	lastValid.content, lastValid.parsed = content, tomlfile.Earlier{Document: document, Tables: tables}
	return file, nil
}

// Guard takes other users' rights out of a file's mode, if a check in it sends what may be a password.
func Guard(mode os.FileMode, text []byte) os.FileMode {
	if bytes.Contains(text, []byte(", send = ")) {
		return mode &^ 0o007
	}
	return mode
}

// Replace writes a file in one step. The draft is a dot file, which the daemon
// skips, and has one name, so that killed writers leave no more than one.
func Replace(path string, text []byte, mode os.FileMode, modified time.Time) error {
	draft := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".tmp")
	_ = os.Remove(draft)
	f, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(text)
	if err = errors.Join(err, f.Chmod(mode), os.Chtimes(draft, modified, modified), f.Sync(), f.Close()); err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
	}
	return err
}
