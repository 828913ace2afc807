// Package packaging builds the RPM and looks inside it. test-guest.sh runs it under real systemd.
package packaging

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/internal/version"
)

// run returns all that a command prints, which must succeed.
func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return string(out)
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	labtest.Check(t, err)
	return string(text)
}

// built is a package file, and the directory into which it is unpacked.
type built struct{ file, root string }

func (b built) query(t *testing.T, format string) string {
	return run(t, "rpm", "--query", "--package", "--dbpath", t.TempDir(), "--queryformat", format, b.file)
}

func (b built) binary() string { return filepath.Join(b.root, "usr/bin/stillproxy") }

func TestRPM(t *testing.T) {
	labtest.NeedTools(t, "rpmbuild", "rpm", "rpm2cpio", "cpio", "rpmlint", "systemd-analyze", "man", "groff")
	dist := t.TempDir()
	// rpmlint refuses a change log from the future, as the last commit's date may be to this machine.
	t.Setenv("SOURCE_DATE_EPOCH", strconv.FormatInt(time.Now().Unix(), 10))
	run(t, "env", "DIST="+dist, "ARCH="+strings.TrimSpace(run(t, "uname", "-m")), "./build-rpm.sh")
	files, _ := filepath.Glob(filepath.Join(dist, "stillproxy-[0-9]*-*.rpm"))
	if len(files) != 1 {
		t.Fatalf("want one package, got %q", files)
	}
	b := built{files[0], t.TempDir()}
	run(t, "sh", "-c", `cd "$1" && rpm2cpio "$0" | cpio -id`, b.file, b.root)

	for name, test := range map[string]func(*testing.T, built){
		"holds its files":                    holdsItsFiles,
		"suits rpm 4.11":                     suitsOldRPM,
		"has a static binary of its version": hasStaticBinary,
		"upgrades the release before":        upgradesEarlierRelease,
		"has each linked module's licence":   hasLicences,
		"has valid settings":                 hasValidSettings,
		"has sound man pages":                hasSoundManPages,
		"has units that systemd accepts":     hasSoundUnits,
		"passes rpmlint":                     passesRPMLint,
	} {
		t.Run(name, func(t *testing.T) { test(t, b) })
	}
}

func holdsItsFiles(t *testing.T, b built) {
	listing := b.query(t, `[%{FILEMODES:perms} %{FILEUSERNAME} %{FILENAMES} %{FILEFLAGS:fflags}\n]`)
	for _, want := range []string{
		"-rwxr-xr-x root /usr/bin/stillproxy ",
		"-rwxr-xr-x root /usr/libexec/stillproxy/stillproxy-export ",
		"-rw-r--r-- root /etc/stillproxy/stillproxy.toml cn",
		"-rw------- root /etc/sysconfig/stillproxy cn", // it may hold etcd's password
		"drwxr-xr-x root /etc/stillproxy/services.d ",
		"drwx------ root /var/lib/stillproxy ",
		"-rw-r--r-- root /usr/lib/systemd/system/stillproxy.service ",
		"-rw-r--r-- root /usr/lib/systemd/system/stillproxy-export.service ",
		"-rw-r--r-- root /usr/lib/systemd/system/stillproxy-export.timer ",
		"-rw-r--r-- root /usr/lib/systemd/system/stillproxy-publish.service ",
		"-rw-r--r-- root /usr/lib/systemd/system/stillproxy-pull.service ",
		"drwxr-xr-x root /var/www/stillproxy ", // so that rpm gives it the label that nginx may read
		"-rwxr-xr-x root /usr/lib/systemd/system-generators/stillproxy-generator ",
		"-rw-r--r-- root /usr/lib/modules-load.d/stillproxy.conf ",
		"-rw-r--r-- root /usr/lib/modprobe.d/stillproxy.conf ",
		"-rw-r--r-- root /usr/lib/firewalld/services/stillproxy.xml ",
		"-rw-r--r-- root /usr/lib/firewalld/services/stillproxy-publish.xml ",
		"-rw-r--r-- root /usr/share/stillproxy/alerts.yml ",
		"-rw-r--r-- root /usr/share/stillproxy/dashboard.json ",
		"-rw-r--r-- root /usr/share/doc/stillproxy/CHANGELOG.md d",
		"-rw-r--r-- root /usr/share/bash-completion/completions/stillproxy ",
		"-rw-r--r-- root /usr/share/man/man8/stillproxy.8.gz d",
		"-rw-r--r-- root /usr/share/man/man8/stillproxy-run.8.gz d",
		"-rw-r--r-- root /usr/share/man/man5/stillproxy.toml.5.gz d",
		"-rw-r--r-- root /usr/share/doc/stillproxy/docs/install.md d",
	} {
		if !strings.Contains(listing, want+"\n") {
			t.Errorf("missing: %s", want)
		}
	}
	if !regexp.MustCompile(`/usr/share/doc/stillproxy/examples/.*\.toml d`).MatchString(listing) {
		t.Error("the examples are missing")
	}
}

func suitsOldRPM(t *testing.T, b built) {
	known := []string{
		"/bin/sh", "/usr/sbin/useradd", "coreutils", "systemd", "config(stillproxy)",
		"rpmlib(CompressedFileNames)", "rpmlib(FileDigests)", "rpmlib(PayloadFilesHavePrefix)", "rpmlib(TildeInVersions)",
	}
	for _, need := range strings.Fields(b.query(t, `[%{REQUIRENAME}\n]`)) {
		if !slices.Contains(known, need) {
			t.Errorf("it requires %s", need)
		}
	}
	if weak := b.query(t, "[%{RECOMMENDNAME}]"); weak != "iptables" {
		t.Errorf("it recommends %q, but the default mode needs iptables", weak)
	}
	if compressor := b.query(t, "%{PAYLOADCOMPRESSOR}"); compressor != "gzip" {
		t.Errorf("the payload is packed with %s", compressor)
	}
	// rpmbuild leaves a macro that it does not know as it is, without a word.
	if scripts := b.query(t, `%{POSTIN}\n%{PREUN}\n%{POSTUN}`); strings.Contains(scripts, "%") {
		t.Errorf("a macro is left in:\n%s", scripts)
	}
}

func hasStaticBinary(t *testing.T, b built) {
	file, err := elf.Open(b.binary())
	labtest.Check(t, err)
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		t.Error("the binary needs a dynamic loader")
	}
	if got, want := run(t, b.binary(), "version"), b.query(t, "%{VERSION}"); got != "stillproxy "+want+"\n" {
		t.Errorf("package %s holds %s", want, got)
	}
}

func upgradesEarlierRelease(t *testing.T, b built) {
	const earlier = "0.0.0+310.ge2cb9a1"
	now := b.query(t, "%{VERSION}")
	if order := run(t, "rpm", "--eval", "%{lua:print(rpm.vercmp('"+now+"', '"+earlier+"'))}"); order != "1\n" {
		t.Errorf("rpm does not take %s for newer than %s", now, earlier)
	}
}

// This test's own binary is a plain build, with no version from the linker.
func TestVersionHasOnePlace(t *testing.T) {
	if got := run(t, "./version.sh"); got != version.Version+"\n" {
		t.Errorf("version.sh prints %q, and a plain build has %q", got, version.Version)
	}
	if !strings.Contains(read(t, "../CHANGELOG.md"), "\n## "+version.Version+"\n") {
		t.Errorf("the change log has no heading for %s", version.Version)
	}
}

func hasLicences(t *testing.T, b built) {
	modules := regexp.MustCompile(`\tdep\t(\S+)`).FindAllStringSubmatch(run(t, "go", "version", "-m", b.binary()), -1)
	if len(modules) == 0 {
		t.Fatal("the binary lists no modules")
	}
	for _, module := range modules {
		if texts, _ := os.ReadDir(filepath.Join(b.root, "usr/share/licenses/stillproxy", module[1])); len(texts) == 0 {
			t.Errorf("no licence text for %s", module[1])
		}
	}
}

func hasValidSettings(t *testing.T, b built) {
	settings := filepath.Join(b.root, "etc/stillproxy/stillproxy.toml")
	run(t, b.binary(), "check", "--config", settings)
	uncommented := regexp.MustCompile(`(?m)^#([\w\[])`).ReplaceAllString(read(t, settings), "$1")
	labtest.Check(t, os.WriteFile(filepath.Join(filepath.Dir(settings), "announce.key"), []byte("the same secret on each peer"), 0o600))
	labtest.Check(t, os.WriteFile(settings, []byte(uncommented), 0o644))
	run(t, b.binary(), "check", "--config", settings)
}

func hasSoundManPages(t *testing.T, b built) {
	pages, _ := filepath.Glob(filepath.Join(b.root, "usr/share/man/*/*"))
	for _, page := range pages {
		if warnings := run(t, "sh", "-c", `gzip -dc "$0" | groff -man -k -t -Tutf8 -z -wmac`, page); warnings != "" {
			t.Errorf("%s:\n%s", filepath.Base(page), warnings)
		}
	}
}

// knownTo219 lists the directives in use that systemd 219 has. It would ignore others.
var knownTo219 = strings.Fields(`Description Documentation After Wants WantedBy Type EnvironmentFile ExecStartPre ExecStart
	ExecReload PermissionsStartOnly TimeoutStartSec WatchdogSec Restart RestartSec StartLimitInterval KillMode LimitNOFILE
	OOMScoreAdjust CapabilityBoundingSet ProtectSystem ProtectHome PrivateTmp OnActiveSec OnUnitActiveSec AccuracySec
	User NoNewPrivileges PrivateDevices ReadOnlyDirectories ReadWriteDirectories RestartPreventExitStatus`)

func hasSoundUnits(t *testing.T, b built) {
	units, _ := filepath.Glob(filepath.Join(b.root, "usr/lib/systemd/system/*"))
	for _, unit := range units {
		text := read(t, unit)
		for _, directive := range regexp.MustCompile(`(?m)^(\w+)=`).FindAllStringSubmatch(text, -1) {
			if !slices.Contains(knownTo219, directive[1]) {
				t.Errorf("%s: does systemd 219 know %s?", filepath.Base(unit), directive[1])
			}
		}
		// The check looks for the programs, which are not installed here.
		text = regexp.MustCompile(`(?m)^(ExecStart|ExecReload)=`).ReplaceAllString(text, "${1}="+b.root)
		labtest.Check(t, os.WriteFile(unit, []byte(text), 0o644))
	}
	verify := append([]string{"MANPATH=" + filepath.Join(b.root, "usr/share/man"), "systemd-analyze", "verify"}, units...)
	if complaints := run(t, "env", verify...); strings.Contains(complaints, "stillproxy") {
		t.Error(complaints)
	}
}

func passesRPMLint(t *testing.T, b built) {
	out, _ := exec.Command("rpmlint", "--rpmlintrc", "stillproxy.rpmlintrc", b.file).CombinedOutput()
	if !strings.Contains(string(out), "checked; 0 errors") {
		t.Errorf("fix each error, or explain it in stillproxy.rpmlintrc:\n%s", out)
	}
}
