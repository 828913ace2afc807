// Package publish writes and checks the file that a web server hands to the
// nodes. It is a service file with a fixed start and end:
//
//	# Published by stillproxy. Source checked at 2026-01-02T15:04:05Z.
//	# revision 9f2c41d07be35a68
//
//	[cluster]
//	source_revision = 48213
//	…
//	# End of the published file.
//
// The time is in the file so that no copy on the way can make an old export look
// new. The last line tells a whole file from one that was cut between two services.
package publish

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"time"
)

const (
	firstLine = "# Published by stillproxy. Source checked at "
	lastLine  = "# End of the published file."
)

var start = regexp.MustCompile(`\A\x{FEFF}?` + regexp.QuoteMeta(firstLine) + `(\S+)\.\s+(?:#.*\s+)*\[cluster\]\s+source_revision = (\d+)\r?\n`)

// File is a whole published file. Its services may still be invalid.
type File struct {
	Text     []byte
	Checked  time.Time // when the source was last seen to hold this, by the publisher's clock
	Revision int64     // the source revision
	// Content is the end of Text, which a renewal leaves as it was.
	Content []byte
}

// Open checks that text is a whole published file.
func Open(text []byte) (File, error) {
	notPublished := errors.New(`it is not a published file: check the address, and that "stillproxy convert --publish" wrote the file`)
	m := start.FindSubmatch(text)
	if m == nil {
		return File{}, notPublished
	}
	checked, timeErr := time.Parse(time.RFC3339, string(m[1]))
	revision, err := strconv.ParseInt(string(m[2]), 10, 64)
	switch {
	case timeErr != nil || err != nil || revision == 0:
		return File{}, notPublished
	case !bytes.HasSuffix(bytes.TrimSpace(text), []byte("\n"+lastLine)):
		return File{}, errors.New("the file is cut short: on the server, write it under another name and rename it into place")
	}
	return File{text, checked, revision, text[len(m[0]):]}, nil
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
