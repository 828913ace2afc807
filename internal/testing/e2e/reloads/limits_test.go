package reloads

import (
	"archive/zip"
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const capAddressSpace = "ulimit -v 4194304"

// overLimit is an input just past a limit. Its files are padded to size with a hole.
type overLimit struct {
	files map[string]string
	size  int64
	limit string // as the refusal names it
}

func overLimits(t *testing.T) []overLimit {
	t.Helper()
	snapshot, err := os.ReadFile(fixtures.Path("shop/member.db"))
	labtest.Check(t, err)
	var archive bytes.Buffer
	zipper := zip.NewWriter(&archive)
	member, err := zipper.CreateRaw(&zip.FileHeader{Name: "snapshot", CompressedSize64: uint64(len(snapshot)), UncompressedSize64: 17 << 30})
	labtest.Check(t, err)
	_, err = member.Write(snapshot)
	labtest.Check(t, err, zipper.Close())

	repeat := func(count int, format string) string {
		var text strings.Builder
		for i := range count {
			fmt.Fprintf(&text, format, i>>8, i&255)
		}
		return text.String()
	}
	headless := func(namespace string, count int) string {
		return repeat(count, `[services."`+namespace+"/s%d-%d\"]\ncluster_ip = \"None\"\n")
	}
	crowded := func(namespace string, count int) string {
		return repeat(count, `[services."`+namespace+"/s%d-%d\"]\ncluster_ip = \"None\"\nendpoints = ["+repeat(1000, `"10.0.%d.%d",`)+"]\n")
	}
	// Each of these services counts as 990,000 rules.
	square := repeat(2, "[services.square%d-%d]\ncluster_ip = \"172.21.9%[1]d.1%[2]d\"\nports = PORTS\nendpoints = ENDPOINTS\n")
	square = strings.NewReplacer("PORTS", "["+repeat(206, "1%d%03d,")+"]", "ENDPOINTS", "["+repeat(999, `"10.0.%d.%d",`)+"]").Replace(square)
	one := func(name, text string) map[string]string { return map[string]string{name: text} }
	const list = `{"apiVersion":"v1","kind":"List","items":[`
	return []overLimit{
		{one("large.toml", strings.Repeat("# large\n", 1000)), 32<<20 + 1, "32 MiB"},
		{one("large.yaml", "apiVersion: v1\nkind: List\n"+strings.Repeat("# large\n", 1000)), 32<<20 + 1, "32 MiB"},
		{one("large.json", list+strings.Repeat(" ", 8000)), 2<<30 + 1, "2 GiB"},
		{one("large.db", string(snapshot)), 16<<30 + 4096, "16 GiB"},
		{one("large.zip", archive.String()), 0, "16 GiB"},
		{one("deep.toml", "a = "+strings.Repeat("[", 3<<20)), 0, "100"},
		{one("dotted.toml", strings.Repeat("a.", 20_000)+"a = 1"), 0, "100"},
		{one("deep.json", list+`{"a":`+strings.Repeat("[", 3<<20)), 0, "100"},
		{one("deep.yaml", "apiVersion: v1\nkind: List\nitems: "+strings.Repeat("[", 1<<20)), 0, "100"},
		{one("square.toml", square), 0, "limit of 1500000"},
		{one("services.toml", headless("a", 100_001)), 0, "limit of 100"},
		{map[string]string{"a.toml": headless("a", 10), "services.toml": headless("b", 99_991)}, 0, "limit of 100"},
		{map[string]string{"a.toml": crowded("a", 1), "endpoints.toml": crowded("b", 1000)}, 0, "limit of 1"},
	}
}

// Each input goes to check and to a daemon that serves, both with little address space.
func TestInputPastALimitIsRefused(t *testing.T) {
	n := newNode(t, lab.NFT)
	binary := labtest.StaticBinary(t)
	n.wrapDaemon(binary, capAddressSpace+`; exec "$@"`)
	n.write(webFile, n.service(1, "b1"))
	n.start()
	defer n.untouched(1)()

	for _, input := range overLimits(t) {
		for name, text := range input.files {
			if n.write("input/"+name, text); input.size > 0 {
				n.check(os.Truncate(n.Path("input", name), input.size))
			}
		}
		r := n.Command("sh", "-c", capAddressSpace+`; exec "$@"`, "sh", binary, "check", "--config", n.Config(), n.Path("input")).Result()
		said := strings.ReplaceAll(r.Stderr, n.Path(), "")
		if r.Code != 1 || !strings.Contains(said, input.limit) || strings.Count(said, "\n") > 3 || len(said) > 600 {
			t.Errorf("check gave status %d, want 1 and a few lines that name %q:\n%.2000s", r.Code, input.limit, said)
		}

		n.shell("mv input/* services.d")
		n.reloadFails(input.limit)
		for name := range input.files {
			n.remove("services.d/" + name)
		}
		labtest.Stillproxy(t, n.Host, "reload", "--force")
	}
}
