package tomlfile

import (
	"bytes"
	"testing"

	"stillproxy/services"
)

func TestNamesAndHTTPKeysAreInTheRevisionAndWrittenBack(t *testing.T) {
	revisionOf := func(text []byte) (string, *services.Document) {
		t.Helper()
		document, problems := Parse("a.toml", text)
		if len(problems)+len(document.Warnings) > 0 {
			t.Fatalf("%s: %v %v", text, problems, document.Warnings)
		}
		return services.NewCatalog(document.Services, document.Cluster).Revision(), document
	}
	seen := map[string]int{}
	for i, same := range [][]string{
		{"endpoints = ['a.lan', 'b.lan']", "endpoints = [{ address = 'B.lan' }, 'a.lan:443', 'a.lan']"},
		{"endpoints = ['a.lan', '10.0.0.1.nip.io']"},
		{"endpoints = ['a.lan:8443']", "endpoints = { address = 'a.lan', port = 8443 }"},
		{"endpoints = { address = 'a.lan:8443', weight = 2 }"},
		{"health_check = { type = 'http' }", "health_check = { type = 'http', host = '', expect_status = [] }"},
		{"health_check = { type = 'http', host = 'a.org:8443' }"},
		{"health_check = { type = 'http', expect_status = 401 }"},
		{"health_check = { type = 'http', expect_status = [200, 401] }", "health_check = { type = 'http', expect_status = [401, 200, 401] }"},
	} {
		for j, text := range same {
			revision, document := revisionOf([]byte("[services.a]\nexternal_ips = '192.0.2.1'\nports = 443\n" + text))
			if first, known := seen[revision]; known != (j > 0) || known && first != i {
				t.Errorf("%s has the revision of case %d: %v", text, first, known)
			}
			seen[revision] = i
			var written bytes.Buffer
			if err := Write(&written, document.Services, document.Cluster); err != nil {
				t.Fatal(err)
			}
			if again, _ := revisionOf(written.Bytes()); again != revision {
				t.Errorf("%s is written as %s", text, &written)
			}
		}
	}
}
