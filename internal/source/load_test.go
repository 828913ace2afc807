package source

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/services/tomlfile"
)

func (s *host) names(paths []string) (names []string) {
	for _, path := range paths {
		names = append(names, filepath.Base(path))
	}
	return names
}

func TestDirectoryIsReadByName(t *testing.T) {
	skipped := []string{".hidden.toml", "a.toml.rpmnew", "a.toml~", "b.part", "notes", "sub.toml"}
	s := newHost(t, "", "services.d/A.TOML", toml("x@1>1"), "services.d/café.Json", exported("y@2>1"), "services.d/sub.toml/deep.toml", typo)
	for _, name := range skipped[:5] {
		s.write("services.d/"+name, typo)
	}
	s.load(nil)
	s.is("x@1>1 y@2>1")
	if got := s.names(s.Skipped); !slices.Equal(got, skipped) {
		t.Errorf("skipped %q", got)
	}
}

func TestFileReachedTwiceIsReadOnce(t *testing.T) {
	s := newHost(t, `sources = [".", "services.d", "services.d/web.toml", "services.d/../services.d", "services.d/snapshot"]`+"\n"+toml("own@3>1"),
		web, toml("x@1>1"), "services.d/snapshot", exported("y@2>1"))
	s.link("services.d/zalias.toml", "web.toml")
	s.link("services.d/settings.toml", "../stillproxy.toml")
	s.load(nil)
	s.is("own@3>1 x@1>1 y@2>1")
	if got := s.names(s.Skipped); len(s.Sources) != 3 || !slices.Equal(got, []string{"services.d"}) {
		t.Errorf("read %v, skipped %q", s.Sources, got)
	}
}

func TestSourcesOfACommandReplaceTheConfiguredOnes(t *testing.T) {
	s := newHost(t, toml("own@3>1")+"[overrides.y]\nendpoints = \"10.0.0.9\"", web, toml("x@1>1"), "other", toml("y@2>1"))
	s.load(func(o *Options) { o.Sources = []string{s.path("other")} })
	s.is("y@2>9")
	s.check(s.Remember())
	if _, err := os.Stat(s.path("state")); err == nil {
		t.Error("they were remembered as last good content")
	}
	s.load(func(o *Options) {
		o.Sources, o.NoOverrides = []string{s.path("other"), s.path("stillproxy.toml")}, true
	})
	s.is("own@3>1 y@2>1")

	s.remove("stillproxy.toml")
	s.load(func(o *Options) { o.Sources = []string{s.path("other")} })
	s.is("y@2>1")
	s.load(func(o *Options) { o.ConfigRequired = true })
	s.is("x@1>1", "stillproxy.toml*no such file")
}

func TestSpecialFilesAreRefused(t *testing.T) {
	s := newHost(t, "", web, toml("x@1>1"))
	s.check(syscall.Mkfifo(s.path("services.d/a.toml"), 0o600))
	s.link("services.d/b.json", "/dev/zero")
	t.Chdir(s.path("services.d")) // a socket's path is short
	socket, err := net.Listen("unix", "c.db")
	s.check(err)
	defer func() { _ = socket.Close() }()
	s.link("services.d/d.yaml", "d.yaml")
	s.write("services.d/e.toml", "# large")
	s.check(os.Truncate(s.path("services.d/e.toml"), tomlfile.MaxSize+1))
	s.load(nil)
	s.is("x@1>1", "a.toml*a pipe", "b.json*a device", "c.db*a socket", "d.yaml*symbolic links", "e.toml*32 MiB")

	s.remove("stillproxy.toml")
	s.check(syscall.Mkfifo(s.path("stillproxy.toml"), 0o600))
	s.load(func(o *Options) { o.Sources = []string{s.path(web)} })
	s.is("x@1>1", "stillproxy.toml*a pipe")
}

func TestOneRunReportsEveryFault(t *testing.T) {
	s := newHost(t, withRange+"brige = \"x\"", "services.d/a.toml", toml("x@1>1"),
		"services.d/b.toml", toml("y@1>1 z@10.9.9.9>1 w@127.0.0.1>1 v@5>1"), "services.d/c.toml", toml("u@5>1 t@0.0.0.0>1"))
	s.load(nil)
	s.is("x@1>1", "stillproxy.toml:5*bridge", "b.toml:2*already used", "b.toml:6*outside", "b.toml:10*loopback", "c.toml:2*already used", "c.toml:6*unspecified")
}

func TestEveryFormatOfAnExportGivesOneRevision(t *testing.T) {
	s := newHost(t, "")
	revisions := map[string]bool{}
	for _, name := range []string{"snapshot.db", "snapshot.zip", "member.db", "etcdctl-get.json", "kubectl.json", "kubectl.yaml"} {
		s.load(func(o *Options) { o.Sources = []string{fixtures.Path("shop/" + name)} })
		if revisions[s.Catalog.Revision()] = true; len(s.allProblems()) > 0 || len(s.Catalog.Services()) == 0 || len(revisions) > 1 {
			t.Errorf("%s: %d services, revisions %v, problems %v", name, len(s.Catalog.Services()), revisions, s.allProblems())
		}
	}
}

func TestLoadThatIsCutShortAppliesNothing(t *testing.T) {
	s := newHost(t, "", web, toml("x@1>1"))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if s.Result = Load(ctx, s.options()); !s.Nothing {
		t.Error("the result may be applied")
	}
	s.is("", "cut short")
}
