package source

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"

	"stillproxy/internal/source/files"
)

const web = "services.d/web.toml"

// quickSize is the largest file that is not read in the background.
const quickSize = 512 << 10

func noEvents(uint) (*fsnotify.Watcher, error) { return nil, syscall.EMFILE }

// Each way is given a new directory name at each use.
var waysOfSaving = map[string]func(s *host, text, fresh string){
	"in place":    func(s *host, text, _ string) { s.write(web, text) },
	"rename over": func(s *host, text, _ string) { s.replace(web, text) },
	"vim": func(s *host, text, _ string) {
		s.rename(web, web+"~")
		time.Sleep(5 * time.Millisecond)
		s.write(web, text)
		s.remove(web + "~")
	},
	"same size and time": func(s *host, text, _ string) {
		info, err := os.Stat(s.path(web))
		s.check(err)
		s.write(web, text)
		s.check(os.Chtimes(s.path(web), time.Time{}, info.ModTime()))
	},
	"link to a file": func(s *host, text, fresh string) {
		s.write(fresh+"/any-name", text)
		s.link(web, "../"+fresh+"/any-name")
	},
	"target of a link": func(s *host, text, _ string) {
		s.replace("elsewhere/web", text)
		if _, err := os.Readlink(s.path(web)); err != nil {
			s.link(web, s.path("elsewhere/web"))
		}
	},
	"link on the way, as in a ConfigMap": func(s *host, text, fresh string) {
		s.write("services.d/.."+fresh+"/web.toml", text)
		s.link("services.d/..data", ".."+fresh)
		if _, err := os.Readlink(s.path(web)); err != nil {
			s.link(web, "..data/web.toml")
		}
	},
	"link to the directory": func(s *host, text, fresh string) {
		s.write(fresh+"/web.toml", text)
		if _, err := os.Readlink(s.path("services.d")); err != nil {
			s.rename("services.d", "first")
		}
		s.link("services.d", fresh)
	},
	"directory made again": func(s *host, text, _ string) {
		s.remove("services.d")
		s.write(web, text)
	},
	"directory renamed into place": func(s *host, text, fresh string) {
		s.write("next/web.toml", text)
		s.rename("services.d", fresh)
		s.rename("next", "services.d")
	},
}

func TestEveryWayOfSavingIsNoticed(t *testing.T) {
	for name, save := range waysOfSaving {
		for _, events := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s, events %v", name, events), func(t *testing.T) {
				t.Parallel()
				s := newHost(t, "", web, toml("x@1>1"))
				if events {
					s.watch()
				} else {
					s.configure(`sync_period = "100ms"`)
					s.watchWith(s.options(), noEvents)
					s.check(match(s.allWarnings(), []string{"cannot watch*100ms"}))
				}
				for i := 2; i <= 4 && (events || i == 2); i++ {
					want := fmt.Sprintf("x@1>%d", i)
					began := time.Now()
					if save(s, toml(want), fmt.Sprint("v", i)); time.Since(began) >= files.MoveTime {
						// The machine stalled, and the file may have been gone long enough to count as deleted.
						s.await(func() error { return s.state(want, nil) })
					}
					s.becomes(want)
				}
				s.write(web, toml("x@1>9"))
				s.becomes("x@1>9")
			})
		}
	}
}

func TestDirectoryThatComesLate(t *testing.T) {
	s := newHost(t, `sources = "deep/er/services"`)
	s.watch()
	s.is("", "deep/er/services*no such file")
	s.write("deep/er/services/a.toml", toml("x@1>1"))
	s.becomes("x@1>1")
}

func TestFileOpenForWritingIsNotRead(t *testing.T) {
	t.Parallel()
	s := newHost(t, "", web, toml("x@1>1 y@2>1"))
	s.watch()
	f, err := os.Create(s.path(web))
	s.check(err)
	_, err = f.WriteString(toml("x@1>2"))
	s.check(err)
	s.replace("services.d/other.toml", toml("z@3>1"))
	s.becomes("x@1>1 y@2>1 z@3>1", "web.toml*still writing")
	_, err = f.WriteString(toml("y@2>2"))
	s.check(err)
	s.reload()
	s.is("x@1>1 y@2>1 z@3>1", "web.toml*still writing")
	s.check(f.Close())
	s.becomes("x@1>2 y@2>2 z@3>1")
}

func TestZeroBytesAndMissingSourcesKeepTheirContent(t *testing.T) {
	t.Parallel()
	s := newHost(t, `sources = ["services.d", "named"]`, web, toml("x@1>1"), "named", toml("y@2>1"))
	s.watch()
	s.write(web, "")
	s.remove("named")
	s.becomes("x@1>1 y@2>1", "web.toml*zero bytes", "named*no such file")
	s.link(web, "nowhere")
	s.check(syscall.Mkfifo(s.path("named"), 0o600))
	s.becomes("x@1>1 y@2>1", "web.toml*no such file", "named*a pipe")
	s.replace(web, "# nothing for now\n")
	s.becomes("y@2>1", "named*a pipe")
}

func TestFailedWritesKeepTheLastGoodContent(t *testing.T) {
	s := newHost(t, withRange, web, toml("x@1>1"), "services.d/a.yaml", exported("y@2>1"))
	s.watch()
	for _, text := range []string{"\n", " \t\r\n", "\ufeff\r\n", "\xff\xfe\r\x00\n\x00", "\x00\x00\x00"} {
		for _, name := range []string{"stillproxy.toml", web, "services.d/a.yaml"} {
			s.replace(name, text)
		}
		s.reload()
		s.is("x@1>1 y@2>1", "stillproxy.toml*failed write", "a.yaml*failed write", "web.toml*failed write")
		s.serves("[172.21.0.0/16]", "", "", "")
	}
}

func TestChangedSettingsTakeEffect(t *testing.T) {
	t.Parallel()
	s := newHost(t, "", web, toml("x@1>1"), "other/a.toml", toml("y@2>1"))
	s.watch()
	s.configure(`sources = "others"`)
	s.becomes("x@1>1", "settings are not used*others", "others*no such file")
	s.configure(`sources = "other"` + "\n" + toml("own@3>1"))
	s.becomes("own@3>1 y@2>1")
	s.write("other/a.toml", toml("y@2>2"))
	s.becomes("own@3>1 y@2>2")
	s.remove("stillproxy.toml")
	s.becomes("own@3>1 y@2>2", "stillproxy.toml*no such file")
	s.write("other/a.toml", toml("y@2>3"))
	s.becomes("own@3>1 y@2>3", "stillproxy.toml*no such file")
}

func TestWithoutWatchOnlyAReloadReads(t *testing.T) {
	t.Parallel()
	s := newHost(t, "watch = false\nsync_period = \"50ms\"", web, toml("x@1>1"))
	s.watch()
	s.write(web, toml("x@1>2"))
	select {
	case r := <-s.watcher.Updates():
		t.Fatalf("an update came unasked: %s", summary(r.Catalog))
	case <-time.After(300 * time.Millisecond):
	}
	s.reload()
	s.is("x@1>2")
	s.configure("")
	s.reload()
	s.write(web, toml("x@1>3"))
	s.becomes("x@1>3")
}

func TestSteadyStreamStarvesNoChange(t *testing.T) {
	t.Parallel()
	s := newHost(t, "", web, toml("x@1>1"))
	s.watch()
	stop := make(chan struct{})
	var writer sync.WaitGroup
	writer.Go(func() {
		for i := 0; ; i++ {
			select {
			case <-stop:
				return
			case <-time.After(time.Millisecond):
				_ = os.WriteFile(s.path("services.d/busy.toml"), []byte(toml(fmt.Sprintf("z@3>%d", 1+i%200))), 0o600)
			}
		}
	})
	defer writer.Wait()
	defer close(stop)
	for i := 2; i < 5; i++ {
		want := fmt.Sprintf("x@1>%d z@3", i)
		s.replace(web, toml(fmt.Sprintf("x@1>%d", i)))
		s.await(func() error {
			if got := summary(s.Catalog); !strings.HasPrefix(got, want) {
				return errors.New(got)
			}
			return nil
		})
	}
}

// gatedHost has a large export, whose next read waits until the gate is closed.
func gatedHost(t *testing.T) (s *host, large func(string) string, reading, gate chan struct{}) {
	t.Helper()
	large = func(summary string) string { return padded(exported(summary), quickSize) }
	s = newHost(t, "", web, toml("x@1>1"))
	reading, gate = make(chan struct{}), make(chan struct{})
	o := s.options()
	first := sync.OnceFunc(func() { close(reading); <-gate })
	o.Progress = func(string, int64, int64) { first() }
	s.watchWith(o, withEvents)
	return s, large, reading, gate
}

func TestSlowExportHoldsUpNoOtherChange(t *testing.T) {
	s, large, reading, gate := gatedHost(t)
	s.replace("services.d/big.json", large("y@2>1"))
	<-reading
	s.replace(web, toml("x@1>2"))
	s.becomes("x@1>2")
	s.replace("services.d/big.json", large("y@2>2"))
	close(gate)
	s.reload()
	s.is("x@1>2 y@2>2")
}

func TestFileThatChangesWhileItIsReadIsReadAgain(t *testing.T) {
	s, large, reading, gate := gatedHost(t)
	s.replace("services.d/big.json", large("y@2>1"))
	<-reading
	s.write("services.d/big.json", large("y@2>2"))
	close(gate)
	s.await(func() error {
		if summary(s.Catalog) == "x@1>1 y@2>1" {
			t.Fatal("what was read of a changing file is active")
		}
		return s.state("x@1>1 y@2>2", nil)
	})
}
