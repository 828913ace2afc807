package serve

import (
	"crypto/sha256"
	"fmt"

	"stillproxy/services/published"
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

func tagOf(text []byte) Tag {
	file, content := published.Head(text)
	if content == nil {
		content = text
	}
	sum := sha256.Sum256(content)
	return Tag{file.Revision, max(file.Checked.Unix(), 0), sum[:12]}
}

func (t Tag) String() string { return fmt.Sprintf(tagFormat, t.Revision, t.Checked, t.Content) }

// ParseTag reads an ETag, and reports whether it is this server's kind.
func ParseTag(etag string) (t Tag, ok bool) {
	_, err := fmt.Sscanf(etag, tagFormat, &t.Revision, &t.Checked, &t.Content)
	return t, err == nil
}
