package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// Ranges are the settings that describe the cluster. A new host's settings file holds them.
const Ranges = `service_cidr = ["172.21.0.0/16", "fd00:21::/112"]
cluster_cidr = ["172.20.0.0/16", "fd00:20::/32"]
`

// Config returns the path of the host's settings file.
func (h *Host) Config() string { return h.Path("stillproxy.toml") }

// SourceDir returns the path of the host's services.d.
func (h *Host) SourceDir() string { return h.Path("services.d") }

// StateDir returns the host's state_dir.
func (h *Host) StateDir() string { return h.Path("state") }

// RunDir returns the host's run_dir.
func (h *Host) RunDir() string { return h.Path("run") }

// FlannelEnv returns the host's flannel_env.
func (h *Host) FlannelEnv() string { return h.Path("subnet.env") }

// WriteSettings replaces the settings file. Before the text it puts a line for each of state_dir,
// run_dir and flannel_env that the text does not set, since their defaults are the machine's own, and
// one for the proxy_mode of its back end.
// There is no need for node_name: commands see the host's name as their host name.
func (h *Host) WriteSettings(text string) error {
	var own string
	settings := [][2]string{{"state_dir", h.StateDir()}, {"run_dir", h.RunDir()}, {"flannel_env", h.FlannelEnv()}}
	if h.Backend == Native {
		settings = append(settings, [2]string{"proxy_mode", "nftables"})
	}
	for _, s := range settings {
		if !regexp.MustCompile(`(?m)^\s*` + s[0] + `\s*=`).MatchString(text) {
			own += fmt.Sprintf("%s = %q\n", s[0], s[1])
		}
	}
	return replaceFile(h.Config(), []byte(own+text+"\n"), 0o644)
}

// WriteSource puts a whole file into services.d, by renaming it into place.
func (h *Host) WriteSource(name, text string) error {
	return replaceFile(filepath.Join(h.SourceDir(), name), []byte(text), 0o644)
}

// CopySource is WriteSource with the name and content of another file.
func (h *Host) CopySource(path string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return h.WriteSource(filepath.Base(path), string(content))
}

// RemoveSource deletes a file from services.d.
func (h *Host) RemoveSource(name string) error {
	return os.Remove(filepath.Join(h.SourceDir(), name))
}

// CopyConfig gives the host the settings file and the services.d of a directory such as an example.
// Where the settings spell out a default path, the host's own is used instead.
func (h *Host) CopyConfig(dir string) error {
	settings, err := os.ReadFile(filepath.Join(dir, "stillproxy.toml"))
	if err != nil {
		return err
	}
	own := strings.NewReplacer(`proxy_mode = "iptables"`, "",
		"/run/flannel/subnet.env", h.FlannelEnv(), "/var/lib/stillproxy", h.StateDir(), "/run/stillproxy", h.RunDir())
	if err := h.WriteSettings(own.Replace(string(settings))); err != nil {
		return err
	}
	return os.CopyFS(h.SourceDir(), os.DirFS(filepath.Join(dir, "services.d")))
}
