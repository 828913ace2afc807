package cli

import (
	"os"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"stillproxy/internal/testing/fixtures"
)

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"stillproxy": func() { os.Exit(Main()) }})
}

// The scripts run on the machine itself, so they use only commands that leave the kernel alone.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script",
		Setup: func(env *testscript.Env) error {
			env.Setenv("FIXTURES", fixtures.Path(""))
			return nil
		},
	})
}
