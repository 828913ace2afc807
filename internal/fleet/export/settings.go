package export

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// Exporter is what the STILLPROXY_EXPORT_* and STILLPROXY_PUBLISH_* variables ask for.
type Exporter struct {
	File string
	// Warnings name the variables that have no effect.
	Warnings []string

	from               string // "etcd" or "kubectl"
	timeout            time.Duration
	prefix, tomlPrefix string
	resources          string
	// Either command is run on an interval, or etcd is asked directly.
	command []string
	etcd    connection
	// interval is the pause between two runs of the command, or the shortest between two publications.
	interval time.Duration
	stateDir string
}

// New reads the variables. file, if it is not empty, beats them. Any error is a wrong setting.
func New(file string, publishing bool) (e *Exporter, err error) {
	e = &Exporter{
		File:       cmp.Or(file, os.Getenv("STILLPROXY_EXPORT_FILE"), "/etc/stillproxy/services.d/export.json"),
		prefix:     unlessSet("STILLPROXY_EXPORT_PREFIX", "/registry"),
		tomlPrefix: unlessSet("STILLPROXY_EXPORT_TOML_PREFIX", "/stillproxy/"),
		resources:  os.Getenv("STILLPROXY_EXPORT_RESOURCES"),
		command:    strings.Fields(os.Getenv("STILLPROXY_EXPORT_COMMAND")),
		stateDir:   cmp.Or(os.Getenv("STILLPROXY_PUBLISH_STATE_DIR"), "/var/lib/stillproxy-publish"),
	}
	if e.timeout, err = seconds("STILLPROXY_EXPORT_TIMEOUT", 30*time.Second); err != nil {
		return nil, err
	}
	if err := e.chooseSource(); err != nil {
		return nil, err
	}
	setting := "STILLPROXY_EXPORT_FILE"
	if publishing {
		setting = "STILLPROXY_PUBLISH_FILE"
		e.File = cmp.Or(file, os.Getenv(setting), "/var/www/stillproxy/services.toml")
		if e.interval, err = seconds("STILLPROXY_PUBLISH_INTERVAL", e.interval); err != nil {
			return nil, err
		}
	}
	if file != "" {
		setting = "--to"
	}
	old, _ := os.Stat(e.File)
	directory, _ := os.Stat(filepath.Dir(e.File))
	// The publisher makes its directory.
	usable := directory == nil && publishing || directory != nil && directory.IsDir()
	if !usable || old != nil && !old.Mode().IsRegular() || strings.HasSuffix(e.File, "/") {
		return nil, fmt.Errorf("%s is %q: name a file in a directory that exists", setting, e.File)
	}
	return e, nil
}

func (e *Exporter) chooseSource() error {
	options := strings.Fields(os.Getenv("STILLPROXY_EXPORT_OPTIONS"))
	switch from := os.Getenv("STILLPROXY_EXPORT_FROM"); strings.ToLower(strings.TrimSpace(from)) {
	case "kubectl":
		e.from, e.interval = "kubectl", 10*time.Second
		if len(e.command) == 0 {
			e.command = []string{"kubectl"}
		}
	case "", "etcd", "etcdctl":
		e.from, e.interval = "etcd", time.Second
		if e.prefix+e.tomlPrefix == "" {
			return errors.New("both prefixes are empty: set STILLPROXY_EXPORT_PREFIX or STILLPROXY_EXPORT_TOML_PREFIX")
		}
		// Any other command may be the only way to etcd, as with "docker exec".
		if len(e.command) == 0 || len(e.command) == 1 && filepath.Base(e.command[0]) == "etcdctl" {
			e.command, e.interval = nil, 20*time.Millisecond
			return e.etcd.parse(options, &e.Warnings)
		}
	default:
		return fmt.Errorf("STILLPROXY_EXPORT_FROM is %q: use etcdctl or kubectl", from)
	}
	if _, err := exec.LookPath(e.command[0]); err != nil {
		return fmt.Errorf("%s is not installed: install it, or set STILLPROXY_EXPORT_COMMAND", e.command[0])
	}
	e.command = append(e.command, options...)
	return nil
}

// unlessSet is for a variable that may be set to nothing.
func unlessSet(name, usual string) string {
	if value, set := os.LookupEnv(name); set {
		return strings.TrimSpace(value)
	}
	return usual
}

func seconds(name string, usual time.Duration) (time.Duration, error) {
	text := strings.TrimSpace(os.Getenv(name))
	if text == "" {
		return usual, nil
	}
	d, err := time.ParseDuration(text)
	if err != nil {
		d, _ = time.ParseDuration(text + "s")
	}
	if d <= 0 {
		return 0, fmt.Errorf("%s is %q: give a number of seconds", name, text)
	}
	return d, nil
}
