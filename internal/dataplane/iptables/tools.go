// Package iptables runs the iptables programs, reads the kernel's rules back,
// and notices when someone else has changed them. Every wait is bounded.
package iptables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strconv"
	"strings"

	goiptables "github.com/coreos/go-iptables/iptables"

	"stillproxy/services"
)

// lockSeconds is how long one call waits for the xtables lock.
const lockSeconds = 3

// Tools are one family's iptables programs, as found on PATH.
type Tools struct {
	family services.Family
	runner *Runner
	ipt    *goiptables.IPTables

	nft          bool
	restoreLocks bool // iptables-restore takes "-w SECONDS"
}

// Open finds the family's programs and learns what they can do. It needs no privilege.
func (r *Runner) Open(ctx context.Context, family services.Family) (*Tools, error) {
	t := &Tools{family: family, runner: r}
	protocol := [...]goiptables.Protocol{goiptables.ProtocolIPv4, goiptables.ProtocolIPv6}[family]
	var ipt *goiptables.IPTables
	err := r.call(ctx, t.program(""), func() (err error) {
		ipt, err = goiptables.New(goiptables.IPFamily(protocol), goiptables.Timeout(lockSeconds))
		return err
	})
	if errors.Is(err, exec.ErrNotFound) {
		return nil, fmt.Errorf("%w: install the iptables package (iptables-nft from CentOS Stream 9 on)", err)
	} else if err != nil {
		return nil, err
	}
	t.ipt = ipt
	if major, minor, _ := ipt.GetIptablesVersion(); major > 1 || minor >= 8 {
		var version bytes.Buffer
		err := r.run(ctx, nil, &version, t.program(""), "--version")
		t.nft, t.restoreLocks = strings.Contains(version.String(), "nf_tables"), true
		return t, err
	}
	makeLockFile()
	// CentOS 7 gave 1.4.21 the option without a new version number. A program
	// that fails without it too says nothing about it.
	if err = r.run(ctx, nil, nil, t.program("-restore"), "--noflush"); err != nil {
		return nil, err
	}
	if err = r.run(ctx, nil, nil, t.program("-restore"), "-w", strconv.Itoa(lockSeconds), "--noflush"); refused(err) {
		return t, nil
	}
	t.restoreLocks = true
	return t, err
}

func (t *Tools) program(suffix string) string {
	return [...]string{"iptables", "ip6tables"}[t.family] + suffix
}

// NFT reports whether the programs use the nftables back end.
func (t *Tools) NFT() bool { return t.nft }

// refused reports whether a program ran, and ended with an error.
func refused(err error) bool {
	var exit *exec.ExitError
	return errors.As(err, &exit)
}

func (t *Tools) restoreText(ctx context.Context, input []byte, listed io.Writer) error {
	if len(input) == 0 {
		return nil
	}
	if !t.nft {
		loadLegacyModule(t.family)
		freeLockFile()
	}
	args := []string{"--noflush"}
	if t.restoreLocks {
		args = append([]string{"-w", strconv.Itoa(lockSeconds)}, args...)
	} else {
		unlock, err := lockXtables(ctx)
		if err != nil {
			return err
		}
		defer unlock()
	}
	return withFailedLine(t.runner.run(ctx, input, listed, t.program("-restore"), args...), input)
}
