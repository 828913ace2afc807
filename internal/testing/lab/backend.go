package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// Backend is the way by which a host's stillproxy reaches the kernel.
type Backend string

const (
	// Legacy and NFT are iptables mode on the two variants of iptables 1.8.
	Legacy Backend = "legacy"
	NFT    Backend = "nft"
	// Native is nftables mode. Other programs use iptables-nft there.
	Native Backend = "native"
)

// Backends lists every back end, and Variants those of iptables mode.
var (
	Variants = []Backend{Legacy, NFT}
	Backends = []Backend{Legacy, NFT, Native}
)

var toolNames = []string{
	"iptables", "iptables-save", "iptables-restore",
	"ip6tables", "ip6tables-save", "ip6tables-restore",
}

// Program returns the path of the program behind all of the back end's tools.
func (b Backend) Program() (string, error) {
	if b == Native {
		return NFT.Program()
	}
	if b != Legacy && b != NFT {
		return "", fmt.Errorf("unknown iptables back end %q", b)
	}
	path, err := LookPath("xtables-" + string(b) + "-multi")
	if err != nil && b == Legacy {
		// Its name before iptables 1.8.
		if old, oldErr := LookPath("xtables-multi"); oldErr == nil {
			return old, nil
		}
	}
	return path, err
}

// LookPath finds a program on PATH or in the sbin directories, which sudo may leave out of it.
func LookPath(name string) (string, error) { return lookPath(name, searchPath()) }

func searchPath() string { return os.Getenv("PATH") + ":/usr/sbin:/sbin" }

func lookPath(name, dirs string) (string, error) {
	if strings.Contains(name, "/") {
		return filepath.Abs(name)
	}
	for _, dir := range filepath.SplitList(dirs) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil && filepath.IsAbs(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed", name)
}

// linkTools fills "bin", which leads the host's PATH, and "real", which ReplaceTool leaves alone.
func (h *Host) linkTools() error {
	program, err := h.Backend.Program()
	if err != nil {
		return err
	}
	for _, dir := range []string{"bin", "real"} {
		if err := os.Mkdir(h.Path(dir), 0o755); err != nil {
			return err
		}
		for _, name := range toolNames {
			if err := os.Symlink(program, h.Path(dir, name)); err != nil {
				return err
			}
		}
	}
	return nil
}

// RealTool returns the path of an iptables tool that no ReplaceTool affects.
func (h *Host) RealTool(name string) string { return h.Path("real", name) }

// ReplaceTool puts a shell script in the place of one iptables tool on this host, at once, also
// for a running daemon. In the script, $REAL is the tool that it replaces:
//
//	h.ReplaceTool("iptables-restore", `sleep 1; exec "$REAL" "$@"`)
func (h *Host) ReplaceTool(name, script string) error {
	text := fmt.Sprintf("#!/bin/sh\nREAL='%s'\n%s\n", h.RealTool(name), script)
	return WriteProgram(h.Path("bin", name), []byte(text))
}

// RestoreTool undoes ReplaceTool.
func (h *Host) RestoreTool(name string) error {
	link := h.Path("bin", "."+name)
	if err := os.Symlink(h.RealTool(name), link); err != nil {
		return err
	}
	return os.Rename(link, h.Path("bin", name))
}

// BlockWrites makes every write of IPv4 rules fail until unblock is called. In
// nftables mode another program takes the table over, so its rules go too.
func (h *Host) BlockWrites() (cause string, unblock func() error, err error) {
	if h.Backend != Native {
		err := h.ReplaceTool("iptables-restore", `case $* in *--noflush*) echo "out of order" >&2; exit 1; esac; exec "$REAL" "$@"`)
		return "out of order", func() error { return h.RestoreTool("iptables-restore") }, err
	}
	owner := h.Command("nft", "--interactive")
	input, keys, err := os.Pipe()
	if err != nil {
		return "", nil, err
	}
	defer input.Close()
	owner.Stdin = input
	_, err = keys.WriteString("add table ip stillproxy; delete table ip stillproxy; add table ip stillproxy { flags owner; }\n")
	if err = errors.Join(err, owner.Start()); err == nil {
		err = Await(func() error { return h.Run("sh", "-c", "nft list table ip stillproxy | grep 'flags owner'") })
	}
	return "another program may own the table", func() error { return errors.Join(keys.Close(), owner.Wait()) }, err
}

// WriteProgram writes an executable file that can be run at once.
func WriteProgram(path string, content []byte) error {
	// A child forked meanwhile would hold the file open for writing, and exec would give ETXTBSY.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return replaceFile(path, content, 0o755)
}

// replaceFile renames a whole file into place, from a dot file that the daemon does not read.
func replaceFile(path string, content []byte, mode os.FileMode) error {
	draft := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".tmp")
	if err := os.WriteFile(draft, content, mode); err != nil {
		return err
	}
	return os.Rename(draft, path)
}
