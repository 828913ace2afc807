package nftables

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// TooOld reports whether a kernel is older than nftables mode needs. Such a kernel
// is still tried, as a vendor may have added what is missing.
func TooOld(release netfilter.Release) bool { return release.Before(5, 10) }

// advise adds what an operator can do about a failed sync. err may be nil.
func advise(err error) error {
	if err == nil {
		return nil
	}
	const otherMode = `set proxy_mode = "iptables"`
	// Each old kernel refuses with an errno of its own.
	if release := netfilter.RunningRelease(); TooOld(release) {
		return fmt.Errorf("%w; nothing was changed: nftables mode needs Linux 5.10 or later, and this is %s, so %s",
			err, release, otherMode)
	}
	switch cause, _ := errors.AsType[unix.Errno](err); cause {
	case unix.ENOENT, unix.EOPNOTSUPP, unix.EINVAL, unix.EPROTONOSUPPORT, unix.EAFNOSUPPORT:
		const modules = "nft_chain_nat, nft_nat, nft_masq, nft_redir, nft_ct, nft_numgen, nft_fib and nft_reject"
		return fmt.Errorf("%w; nothing was changed: nftables mode needs the modules %s, so install them or %s",
			err, modules, otherMode)
	case unix.EPERM:
		return fmt.Errorf(`%w: another program may own the table, which "nft list tables" shows`, err)
	}
	return fmt.Errorf("%w; if this lasts, %s", err, otherMode)
}
