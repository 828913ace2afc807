package source

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/source/files"
)

var oddThings = map[string]func(path string) error{
	"pipe":          func(path string) error { return unix.Mkfifo(path, 0o600) },
	"socket":        func(path string) error { return unix.Mknod(path, unix.S_IFSOCK|0o600, 0) },
	"device":        func(path string) error { return os.Symlink("/dev/zero", path) },
	"directory":     func(path string) error { return os.Mkdir(path, 0o700) },
	"link loop":     func(path string) error { return os.Symlink(path, path) },
	"dangling link": func(path string) error { return os.Symlink("nowhere", path) },
	"empty file":    func(path string) error { return os.WriteFile(path, nil, 0o600) },
}

func TestOddThingAtAnyPathLosesNoService(t *testing.T) {
	receipt := ReceiptDir("run")
	content := filepath.Join("content", files.Sum([]byte(toml("x@1>1"))))
	for _, name := range []string{
		"stillproxy.toml", "services.d", web, "named.toml",
		"state", "state/index.json", "state/rollback.gz", "state/content", "state/" + content, "state/.new-index.json",
		"run", receipt + "/index.json", receipt + "/rollback.gz", receipt + "/" + content,
	} {
		for kind, put := range oddThings {
			if name == "services.d" && kind == "directory" {
				continue // that is deleting its files
			}
			t.Run(kind+" at "+name, func(t *testing.T) {
				t.Parallel()
				const all = "n@2>1 own@3>1 x@1>1"
				s := newHost(t, "sources = ['services.d', 'named.toml']\n"+toml("own@3>1"), web, toml("x@1>1"), "named.toml", toml("n@2>1"))
				o := s.options()
				o.Flags = map[string]string{"state_dir": s.path("state"), "run_dir": s.path("run")}
				s.watchWith(o, withEvents)
				s.synced()
				s.stop()
				s.write(web, typo) // so that what is stored is needed
				s.remove(name)
				s.check(put(s.path(name)))
				for range 2 {
					s.watchWith(o, withEvents)
					s.reload()
					if got := summary(s.Catalog); got != all || s.Nothing || len(s.allProblems()) == 0 {
						t.Fatalf("active: %q; conditions: %v", got, s.Conditions)
					}
					s.stop()
				}
			})
		}
	}
}

func TestAnyBytesInANameSurviveARestart(t *testing.T) {
	for _, stem := range []string{"caf\xe9", "\"quoted\"", "two\nlines", "100%s"} {
		own, export := "services.d/"+stem+".toml", "services.d/"+stem+".json"
		s := newHost(t, "", own, toml("x@101>1"), export, cluster{uid: "a", services: many(1, 30, ">1"), namespace: true}.kubectl())
		s.watch()
		s.stop()
		s.write(own, typo)
		s.write(export, cluster{uid: "a", namespace: true}.kubectl())
		s.watch()
		s.is("kubernetes@200>1 x@101>1 kube-dns@201>1", ".toml*:1")
	}
}

func TestDeletedExportThatIsBackAtARestartIsServed(t *testing.T) {
	w := newWorld(t, "", "a.json", exported("x@1>1"), "b.toml", toml("y@2>1"))
	w.edit("a.json", "")
	w.restart(t.TempDir(), func() { w.put("a.json", exported("x@1>1")) })
	w.serves("x@1>1 y@2>1")
}
