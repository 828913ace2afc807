package control

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func TestAskSaysWhyNobodyAnswers(t *testing.T) {
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		runDir := t.TempDir()
		expect := func(dir, want string) {
			t.Helper()
			if _, err := Ask(t.Context(), dir, Request{Verb: Status}); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
		expect(runDir, "not running")
		claim, err := TakeClaim()
		labtest.Check(t, err)
		defer claim.Release()
		expect(runDir, "still reading its files")
		stop, err := claim.Serve(t.Context(), runDir, func(context.Context, Request) Answer { return Answer{Error: "an answer"} })
		labtest.Check(t, err)
		defer stop()
		expect("/no/such/run_dir", "an answer")

		const nobody = 65534
		labtest.Check(t, syscall.Seteuid(nobody))
		expect(runDir, "use sudo")
		expect("/no/such/run_dir", "use sudo")
		labtest.Check(t, syscall.Seteuid(0))

		labtest.Check(t, os.Remove(filepath.Join(runDir, socketName)))
		expect(runDir, "lost its socket")
	})
}

func TestARequestEndsWithItsCommand(t *testing.T) {
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		claim, err := TakeClaim()
		labtest.Check(t, err)
		defer claim.Release()
		command, interrupt := context.WithCancel(t.Context())
		runDir, ended := t.TempDir(), make(chan error)
		stop, err := claim.Serve(t.Context(), runDir, func(ctx context.Context, _ Request) Answer {
			interrupt()
			select {
			case <-ctx.Done():
			case <-time.After(time.Minute):
			}
			ended <- ctx.Err()
			return Answer{}
		})
		labtest.Check(t, err)
		defer stop()
		if _, err := Ask(command, runDir, Request{Verb: Reload, Force: true}); err == nil || <-ended == nil {
			t.Error("the request goes on")
		}
	})
}
