package source

import (
	"syscall"
	"testing"
)

func TestAsFileThatCannotBeReadIsTheOnlyFault(t *testing.T) {
	s := newHost(t, `sources = ["services.d", "named"]`, web, toml("x@1>1"), "named", toml("y@2>1"), "folder/a.toml", "")
	s.check(syscall.Mkfifo(s.path("fifo"), 0o600))
	for file, fault := range map[string]string{"nowhere": "no such file", "folder": "a directory", "fifo": "a pipe"} {
		for _, dest := range []string{web, "services.d/new.toml", "named", "stillproxy.toml"} {
			s.load(func(o *Options) { o.AsDest, o.AsFile, o.ConfigRequired = s.path(dest), s.path(file), true })
			if err := match(s.allProblems(), []string{s.path(file) + ":*" + fault}); err != nil {
				t.Errorf("%s as %s: %v", file, dest, err)
			}
		}
	}
}
