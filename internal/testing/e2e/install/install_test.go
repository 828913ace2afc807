// Package install_test runs "make install" as someone would who has just fetched the source.
package install_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/internal/version"
)

func sh(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	cmd := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...)
	// An outer make would hand down its variables.
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "MAKEFLAGS=")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func TestMakeInstall(t *testing.T) {
	labtest.NeedTools(t, "make", "git", "tar")
	// A repository of the files as they are now, committed or not.
	repository := t.TempDir()
	sh(t, labtest.Root(), `export GIT_DIR="$1/.git"; git init -q; git --work-tree=. add -A
		git --work-tree=. -c user.name=test -c user.email=test@example.org -c commit.gpgsign=false commit -qm source`, repository)

	for _, c := range []struct{ name, fetch, arguments, prefix, system string }{
		{"clone", `git clone -q "$1" .`, "", "/usr/local", "/etc"},
		{"tarball", `git -C "$1" archive HEAD | tar -x`, "PREFIX=/usr", "/usr", "/usr/lib"},
	} {
		t.Run(c.name, func(t *testing.T) {
			source, root := t.TempDir(), filepath.Join(t.TempDir(), "stage area")
			install := `umask 077; make install DESTDIR="$1" ` + c.arguments
			sh(t, source, c.fetch, repository)
			sh(t, source, install, root)

			settings := root + "/etc/stillproxy/stillproxy.toml"
			sh(t, root, `"$1" version | grep -Fx "stillproxy $3"; "$1" check --config "$2"`,
				root+c.prefix+"/bin/stillproxy", settings, version.Version)
			sh(t, root, `PATH=/usr/bin:/bin "$1" --help | grep -e --publish`, root+c.prefix+"/libexec/stillproxy/stillproxy-export")
			for _, path := range []string{
				c.prefix + "/share/man/man8/stillproxy-run.8", c.prefix + "/share/man/man5/stillproxy.toml.5",
				c.prefix + "/share/bash-completion/completions/stillproxy", c.prefix + "/share/doc/stillproxy/examples/tour/stillproxy.toml",
				c.prefix + "/lib/systemd/system/stillproxy-export.timer", "/etc/stillproxy/services.d", c.prefix + "/share/stillproxy/alerts.yml",
				c.prefix + "/lib/systemd/system-generators/stillproxy-generator", "/var/www/stillproxy", c.prefix + "/share/stillproxy/dashboard.json",
				c.system + "/modules-load.d/stillproxy.conf", c.system + "/modprobe.d/stillproxy.conf", c.system + "/firewalld/services/stillproxy.xml",
				c.system + "/firewalld/services/stillproxy-publish.xml",
			} {
				if info, err := os.Stat(root + path); err != nil || info.Mode()&0o044 != 0o044 {
					t.Errorf("%s is missing, or not for all to read: %v", path, err)
				}
			}
			units, _ := filepath.Glob(labtest.Root("packaging", "*.service"))
			for _, unit := range units {
				text, err := os.ReadFile(root + c.prefix + "/lib/systemd/system/" + filepath.Base(unit))
				labtest.Check(t, err)
				program := regexp.MustCompile(`(?m)^ExecStart=(\S+)`).FindStringSubmatch(string(text))[1]
				if _, err := exec.LookPath(root + program); err != nil {
					t.Errorf("%s: %v", filepath.Base(unit), err)
				}
			}

			// An upgrade, under a sudo whose PATH has no go.
			labtest.Check(t, os.WriteFile(settings, []byte("# edited\n"), 0o600))
			sh(t, source, "PATH=/usr/bin:/bin; "+install, root)
			if text, _ := os.ReadFile(settings); string(text) != "# edited\n" {
				t.Error("a second install replaced the settings")
			}
			if out := sh(t, source, `! make install DESTDIR="$1" PREFIX=local -o build`, root); !strings.Contains(out, "absolute path") {
				t.Errorf("a relative PREFIX: %s", out)
			}
		})
	}
}
