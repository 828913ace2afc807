package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"strings"

	"stillproxy/internal/config"
	"stillproxy/services"
)

var plainWord = regexp.MustCompile(`^[A-Za-z0-9_./:,@+=-]+$`)

// shell joins words so that a shell reads each as it is.
func shell(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		if quoted[i] = word; !plainWord.MatchString(word) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}

// self spells a command of this very program, with this settings file.
func (e *exam) self(args ...string) string {
	program := "stillproxy"
	path, _ := exec.LookPath(program)
	onPath, _ := os.Stat(path)
	if own, err := os.Executable(); err == nil {
		if file, _ := os.Stat(own); !os.SameFile(onPath, file) {
			program = own
		}
	}
	words := append([]string{program}, args...)
	if e.Options.ConfigPath != config.DefaultPath {
		words = append(words, "--config", e.Options.ConfigPath)
	}
	return shell(words...)
}

// sync spells the command that brings the kernel up to the files.
func (e *exam) sync() string {
	if e.Daemon != nil {
		return e.self("reload")
	}
	return e.self("apply")
}

func ipProgram(family services.Family) string { return [...]string{"ip", "ip -6"}[family] }

func install(name string) fix {
	for _, manager := range []string{"dnf", "yum", "apt-get"} {
		if _, err := exec.LookPath(manager); err == nil {
			return run("%s", shell(manager, "install", "-y", name))
		}
	}
	return byHand("install the package %s", name)
}

// set returns the fix that gives a setting a new value, written as TOML. It is
// a command only where the same edit, made here in memory, gives a valid file.
func (e *exam) set(key, value string) fix {
	path, line := e.Options.ConfigPath, key+" = "+value
	if _, given := e.Options.Flags[key]; given {
		return byHand("restart the daemon without the flag that sets %s, and put %s in %s", key, line, path)
	}
	text, err := os.ReadFile(path)
	unreadable := err != nil && !errors.Is(err, fs.ErrNotExist)
	old := `^[[:blank:]]*` + key + `[[:blank:]]*=`
	edited := line + "\n" + regexp.MustCompile("(?m)"+old+".*\n?").ReplaceAllString(string(text), "")
	if _, _, problems := config.Parse(path, []byte(edited), nil); unreadable || len(problems) > 0 || strings.ContainsAny(value, "\\\n") {
		return byHand("put %s in %s, above its first table", line, path)
	}
	if len(text) == 0 {
		return run("%s >> %s && %s", shell("echo", line), shell(path), e.sync())
	}
	// The first line is above every table.
	return run("%s && %s", shell("sed", "-i", "--follow-symlinks", "-e", "1i "+line, "-e", "/"+old+"/d", path), e.sync())
}

// tomlList writes ranges as a TOML list.
func tomlList[T fmt.Stringer](items []T) string {
	words := make([]string, len(items))
	for i, item := range items {
		words[i] = `"` + item.String() + `"`
	}
	return "[" + strings.Join(words, ", ") + "]"
}
