package packaging

import (
	"os"
	"path/filepath"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestTheExportScriptFindsTheBinary(t *testing.T) {
	for name, directory := range map[string]string{
		"beside itself":      "libexec/stillproxy",
		"in the same prefix": "bin",
		"on PATH":            "elsewhere",
	} {
		t.Run(name, func(t *testing.T) {
			prefix := filepath.Join(t.TempDir(), "a prefix")
			script, binary := prefix+"/libexec/stillproxy/stillproxy-export", filepath.Join(prefix, directory, "stillproxy")
			link := filepath.Join(t.TempDir(), "link")
			labtest.Check(t,
				os.MkdirAll(filepath.Dir(script), 0o755), lab.WriteProgram(script, []byte(read(t, "stillproxy-export"))),
				os.MkdirAll(filepath.Dir(binary), 0o755), lab.WriteProgram(binary, []byte("#!/bin/sh\nprintf '<%s>' \"$@\"\n")),
				os.Symlink(script, link))
			got := run(t, "env", "PATH="+prefix+"/elsewhere:/usr/bin:/bin", link, "--to", "a file")
			if got != "<export><--to><a file>" {
				t.Errorf("got %s", got)
			}
		})
	}
}
