package serve

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"regexp"
	"time"
)

// Tag is what the server's ETag says of a file. A node that has the file from
// one master reads another's tag to see whether it is missing anything.
type Tag struct {
	Revision int64  // the source revision
	Checked  int64  // when the source was checked, in Unix time
	Content  []byte // a hash of all that follows the source revision, which a renewal leaves as it is
}

// The tag is weak, since it also stands for the compressed file.
const tagFormat = `W/"%d-%d-%x"`

var checkedAt = regexp.MustCompile(`checked at (\S+)\.`)

func tagOf(text []byte) (t Tag) {
	head, rest, _ := bytes.Cut(text, []byte("\nsource_revision = "))
	revision, content, _ := bytes.Cut(rest, []byte("\n"))
	_, _ = fmt.Sscan(string(revision), &t.Revision) // every published file has one
	if m := checkedAt.FindSubmatch(head); m != nil {
		checked, _ := time.Parse(time.RFC3339, string(m[1]))
		t.Checked = checked.Unix()
	}
	sum := sha256.Sum256(content)
	t.Content = sum[:12]
	return t
}

func (t Tag) String() string { return fmt.Sprintf(tagFormat, t.Revision, t.Checked, t.Content) }

// ParseTag reads an ETag, and reports whether it is this server's kind.
func ParseTag(etag string) (t Tag, ok bool) {
	_, err := fmt.Sscanf(etag, tagFormat, &t.Revision, &t.Checked, &t.Content)
	return t, err == nil
}
