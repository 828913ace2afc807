package export

import (
	"bytes"
	"io"
	"path/filepath"
	"regexp"
	"strings"
	"sync"

	"stillproxy/services/etcd"
	"stillproxy/services/internal/jsonstream"
	"stillproxy/services/internal/slip"
)

// format is a kind of file. One that cannot be read says what to do instead.
type format struct {
	name    string
	refusal string
}

var (
	formatDatabase = format{name: "etcd snapshot"}
	formatZip      = format{name: "zipped etcd snapshot"}
	formatDumpV3   = format{name: "etcd v3 dump"}
	formatDumpV2   = format{name: "etcd v2 dump"}
	formatJSON     = format{name: "Kubernetes JSON"}
	formatYAML     = format{name: "Kubernetes YAML"}

	formatTOML     = format{"TOML", "this is TOML, not an export: give it a name that ends in .toml"}
	formatPlain    = format{"etcdctl text", "this is etcdctl's plain output, in which keys and values cannot be told apart: add -w json to the command"}
	formatOther    = format{"text", slip.NoObjects}
	formatPage     = format{"HTML", "this is a web page, not an export: check the address, and that the command that made the file succeeded"}
	formatSQLite   = format{"SQLite", "this is an SQLite database, as k3s keeps without etcd: export with kubectl get services,endpointslices,nodes -A -o json"}
	formatArchived = format{"archive", "this file is compressed in a way other than zip: unpack it, and name the snapshot or export inside"}
)

var marks = []struct {
	start  string
	format format
}{
	{"PK\x03\x04", formatZip}, {"PK\x05\x06", formatZip}, {"SQLite format 3\x00", formatSQLite},
	{"\x1f\x8b", formatArchived}, {"\xfd7zXZ", formatArchived}, {"\x28\xb5\x2f\xfd", formatArchived},
}

type opening struct {
	pattern *regexp.Regexp
	format  format
}

// openings tell text by its start, after blank lines and comments. The first match counts.
var openings = sync.OnceValue(func() []opening {
	starts := func(pattern string) *regexp.Regexp {
		return regexp.MustCompile(`\A(?:\s*#.*\n)*\s*(?:` + pattern + `)`)
	}
	return []opening{
		{starts(`\{\s*"(header|kvs|count|more|error)"`), formatDumpV3},
		{starts(`\{\s*"(action|node|errorCode|cause)"`), formatDumpV2},
		{starts(`\{\s*"|\[\s*\{\s*"`), formatJSON},
		{starts(`---|%YAML|(- +)?(apiVersion|kind|items|metadata|spec|addressType) *:`), formatYAML},
		// A shell's prompt, [root@host ~]#, is no table header.
		{starts(`\[[\[ \t]*["']?[A-Za-z][\w-]*([^\w@-]|\z)|["']?(services|cluster)["']?[ \t]*[.=]`), formatTOML},
		{starts(`/\w\S*\r?\n`), formatPlain},
		{starts(`(NAMESPACE|NAME) {2,}[A-Z]`), formatOther},
		{starts(`(?i)<(!doctype|html|head|body|\?xml)`), formatPage},
	}
})

var byExtension = map[string]format{
	".toml": formatTOML, ".json": formatJSON, ".yaml": formatYAML, ".yml": formatYAML, ".db": formatDatabase, ".zip": formatZip,
}

func formatOf(file string, head []byte) format {
	if etcd.IsDatabase(head) {
		return formatDatabase
	}
	for _, mark := range marks {
		if bytes.HasPrefix(head, []byte(mark.start)) {
			return mark.format
		}
	}
	text, _ := io.ReadAll(jsonstream.Text(bytes.NewReader(head)))
	for _, o := range openings() {
		if o.pattern.Match(text) {
			return o.format
		}
	}
	named, known := byExtension[strings.ToLower(filepath.Ext(file))]
	switch {
	case known && (named != formatJSON || likeJSON.Match(text)):
		return named
	case !known && bytes.IndexByte(text, 0) >= 0:
		return formatDatabase
	case bytes.Contains(text, []byte("apiVersion:")):
		return formatYAML
	case !known && likeTOML.Match(text):
		return formatTOML
	case likeJSON.Match(text):
		return formatJSON
	}
	return formatOther
}

// These take in faulty files too, whose reader then names the line.
var (
	likeJSON = regexp.MustCompile(`\A\s*(\z|\{|\[\s*[\]{]|/[/*])`)
	likeTOML = regexp.MustCompile(`\A(\s*#.*\n)*\s*((#.*)?\z|[\w.-]+[ \t]*=)|(?im:^[ \t]*\[+[ \t"']*(services|cluster|overrides)\b)`)
)
